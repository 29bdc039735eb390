import torch
from torch import nn

embed, cell = nn.Linear(8, 64), nn.GRUCell(64, 16)
optimizer = torch.optim.SGD([*embed.parameters(), *cell.parameters()], lr=0.1)
for _ in range(10):
    x = embed(torch.randn(64, 200, 8))
    h = None
    for t in range(x.shape[1]):
        h = cell(x[:, t, :], h)  # indexing-backward
    loss = (h - 1).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
