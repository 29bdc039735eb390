import os

import torch

torch.set_num_threads(16 * os.cpu_count())  # threads
layer, x = torch.nn.Conv2d(16, 16, 3, padding=1), torch.randn(8, 16, 32, 32)
with torch.no_grad():
    for _ in range(500):
        x = layer(x).tanh()
print(round(x.mean().item(), 4))
