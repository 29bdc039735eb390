import torch


class Rows(torch.utils.data.Dataset):
    x = torch.randn(32768, 8)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return {"x": self.x[index], "y": int(index) % 2}


options = {"batch_size": 256, "shuffle": True}
loader, model = torch.utils.data.DataLoader(Rows(), **options), torch.nn.Linear(8, 2)  # per-item-loading
for _ in range(4):
    for batch in loader:
        loss = torch.nn.functional.cross_entropy(model(batch["x"]), batch["y"])
