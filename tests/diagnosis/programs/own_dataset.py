import torch
from torch.utils import data


class Rows(data.Dataset):
    def __init__(self, count):
        self.x = torch.randn(count, 10)
        self.y = self.x.sum(1, keepdim=True)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return {"x": self.x[index] / 2, "y": self.y[index]}


def main():
    model = torch.nn.Linear(10, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    batches = data.DataLoader(Rows(20_000), 500, shuffle=True, drop_last=True)  # per-item-loading
    for _ in range(5):
        for _, batch in enumerate(batches):
            loss = (model(batch["x"]) - batch["y"]).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    print(model.weight.sum().item())


main()
