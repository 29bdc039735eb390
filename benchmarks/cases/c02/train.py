import gc

import torch
from torch import nn


def make_data(n=1536, d=64):
    x = torch.randn(n, d)
    y = torch.tanh(x @ torch.randn(d, 1) / 8) + 0.05 * torch.randn(n, 1)
    return x, y


def train(model, x, y, epochs=2, batch_size=128):
    opt = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for epoch in range(epochs):
        for start in range(0, len(x), batch_size):
            xb, yb = x[start : start + batch_size], y[start : start + batch_size]
            pred = model(xb)
            loss = nn.functional.mse_loss(pred, yb)
            opt.zero_grad()
            loss.backward()
            opt.step()
            last = loss.item()
            del pred, loss
            gc.collect()
        print(f"epoch {epoch}: loss {last:.4f}")
    return last


if __name__ == "__main__":
    torch.manual_seed(1)
    x, y = make_data()
    net = nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 512), nn.GELU(), nn.Linear(512, 1))
    print(f"result: {train(net, x, y):.6f}")
