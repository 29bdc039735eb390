import numpy as np
import torch
from torch import nn


def main():
    rng = np.random.default_rng(42)
    x = rng.normal(size=(4096, 256)).astype("float32")
    y = np.tanh(x[:, :4] + x[:, 4:8])
    x, y = torch.from_numpy(x), torch.from_numpy(y)

    torch.manual_seed(42)
    model = nn.Sequential(nn.Linear(256, 768), nn.ReLU(), nn.Linear(768, 768), nn.ReLU(), nn.Linear(768, 4))
    opt = torch.optim.SGD(model.parameters(), lr=0.05)
    for _epoch in range(15):
        for xb, yb in zip(x.split(256), y.split(256), strict=False):
            loss = nn.functional.mse_loss(model(xb), yb)
            opt.zero_grad()
            loss.backward()
            opt.step()
    print(f"result: {loss.item():.6f}")


if __name__ == "__main__":
    main()
