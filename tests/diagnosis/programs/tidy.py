from gc import collect as sweep

import torch


def free_memory():
    sweep()  # gc-in-loop
    if torch.cuda.is_available():
        torch.cuda.empty_cache()


model, total = torch.nn.Conv2d(3, 8, 3), 0.0
for _ in range(12):
    total += model(torch.randn(4, 3, 32, 32)).mean().item()
    free_memory()
print(total)
