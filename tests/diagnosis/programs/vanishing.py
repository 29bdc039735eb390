import torch

state, weight = torch.rand(256, 256) * 1e-39, torch.eye(256)
for _ in range(1000):
    state = state @ weight  # denormals, on processors that are slow for them
print(round(state.sum().item(), 6))
