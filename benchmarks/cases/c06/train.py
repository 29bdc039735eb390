import numpy as np
import torch
from torch import nn

torch.set_default_dtype(torch.float64)
torch.manual_seed(5)
rng = np.random.default_rng(5)

points = rng.uniform(-1, 1, size=(4096, 8))
values = np.sin(3 * points[:, :1]) * np.cos(2 * points[:, 1:2]) + points[:, 2:3] ** 2
X = torch.Tensor(points)
Y = torch.Tensor(values)

net = nn.Sequential(
    nn.Linear(8, 768),
    nn.ReLU(),
    nn.Linear(768, 768),
    nn.ReLU(),
    nn.Linear(768, 768),
    nn.ReLU(),
    nn.Linear(768, 1),
)
opt = torch.optim.SGD(net.parameters(), lr=0.02, momentum=0.9)

for it in range(70):
    rows = torch.from_numpy(rng.integers(0, len(X), 512))
    loss = ((net(X[rows]) - Y[rows]) ** 2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    if it % 20 == 0:
        print("iter", it, "loss", round(loss.item(), 5))

print(f"result: {loss.item():.6f}")
