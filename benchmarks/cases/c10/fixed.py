import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset


def get_loader(n=40_000, batch_size=512):
    x = torch.randn(n, 12)
    y = ((x[:, 0] * x[:, 1] + x[:, 2]) > 0).float()
    dataset = TensorDataset(x, y)
    loader = DataLoader(
        dataset, batch_size=None, sampler=BatchSampler(RandomSampler(dataset), batch_size, False)
    )
    return loader


def train_epoch(model, loader, opt):
    total = 0.0
    for xb, yb in loader:
        loss = nn.functional.binary_cross_entropy_with_logits(model(xb).squeeze(1), yb)
        opt.zero_grad()
        loss.backward()
        opt.step()
        total += loss.item()
    return total / len(loader)


def main():
    torch.manual_seed(9)
    loader = get_loader()
    model = nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 1))
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    for epoch in range(16):
        avg = train_epoch(model, loader, opt)
        if epoch % 5 == 0:
            print(f"epoch {epoch} loss {avg:.4f}")
    print(f"result: {avg:.6f}")


if __name__ == "__main__":
    main()
