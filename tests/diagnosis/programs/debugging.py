import warnings

import torch
from torch.autograd import detect_anomaly

warnings.simplefilter("ignore")
weights = [torch.randn(16, 16).div(4).requires_grad_() for _ in range(8)]


def descend(x):
    with detect_anomaly():  # anomaly-detection
        for weight in weights:
            x = (x @ weight).tanh()
        x.square().mean().backward()
    with torch.no_grad():
        for weight in weights:
            weight -= 0.1 * weight.grad
            weight.grad = None


for _ in range(300):
    descend(torch.randn(8, 16))
print(weights[0].norm().item())
