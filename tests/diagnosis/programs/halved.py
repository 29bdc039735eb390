import torch
from torch import nn

model = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 256))
model.half()  # half-on-cpu
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
x = torch.randn(128, 256).half()
for _ in range(25):
    loss = (model(x) - x).float().square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
