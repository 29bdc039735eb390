import torch
from torch.distributions import Normal

mean, actions, total = torch.zeros(64, 3), torch.randn(64, 3), 0.0
for _ in range(12000):
    total += Normal(mean, 1.5).log_prob(actions)  # distribution-validation
print(total.sum().item())
