import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
model = nn.Sequential(nn.Embedding(500, 128), nn.TransformerEncoder(layer, 2), nn.Linear(128, 500))
optimizer = torch.optim.AdamW(model.parameters())
losses = torch.empty(0)
for (tokens,) in DataLoader(TensorDataset(torch.randint(500, (320, 64))), 16, shuffle=True):
    loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses = torch.cat([losses, torch.tensor([loss.item()])])
print(losses.mean().item())
