import numpy as np
import torch

table = np.random.default_rng(0).random((40_000, 128), dtype=np.float32)
model, total = torch.nn.Linear(128, 1).requires_grad_(False), 0.0
for _ in range(300):
    everything = torch.tensor(table)  # host-copy
    total += model(everything[torch.randint(40_000, (64,))]).mean().item()
print(total)
