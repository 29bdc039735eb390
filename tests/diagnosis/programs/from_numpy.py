import numpy as np
import torch

x = torch.from_numpy(np.random.default_rng(0).normal(size=(512, 768)))
model = torch.nn.Sequential(torch.nn.Linear(768, 768), torch.nn.ReLU(), torch.nn.Linear(768, 768))
model = model.double()  # float64
with torch.no_grad():
    errors = [(model(x * scale) - x).square().mean().item() for scale in range(60)]
print(sum(errors))
