import torch

model = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(12)))
fast = torch.compile(lambda x: model(x).sum(), backend="aot_eager", dynamic=False)
total = 0.0
for step in range(60):
    total += fast(torch.ones(2 + step % 8, 16)).item()  # recompiles
print(round(total, 2))
