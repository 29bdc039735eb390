import numpy as np
import torch
import torch.nn as nn

rng = np.random.default_rng(41)
labels = rng.integers(0, 10, 512)
images = (rng.normal(size=(512, 3, 32, 32)) + 0.3 * rng.normal(size=(10, 3, 1, 1))[labels]).astype("float32")

torch.manual_seed(41)
model = nn.Sequential(
    nn.Conv2d(3, 32, 3, padding=1),
    nn.ReLU(),
    nn.Conv2d(32, 64, 3, padding=1),
    nn.ReLU(),
    nn.Conv2d(64, 64, 3, padding=1),
    nn.ReLU(),
    nn.AdaptiveAvgPool2d(1),
    nn.Flatten(),
    nn.Linear(64, 10),
)
opt = torch.optim.Adam(model.parameters(), lr=1e-3)
x, y = torch.from_numpy(images), torch.from_numpy(labels)

for epoch in range(3):
    for i in range(0, len(x), 32):
        loss = nn.functional.cross_entropy(model(x[i : i + 32]), y[i : i + 32])
        opt.zero_grad()
        loss.backward()
        opt.step()
    print(f"epoch {epoch} loss {loss.item():.4f}")
print(f"result: {loss.item():.6f}")
