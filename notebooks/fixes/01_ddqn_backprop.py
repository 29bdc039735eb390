"""A DDQN's training step, with the fixes marked.

python 01_ddqn_backprop.py                 needs only PyTorch
python 01_ddqn_backprop.py --accelerate    also needs speedgap
"""

import sys
import time

import torch
from torch import nn
from torch.nn import functional as F


def make_network():
    return nn.Sequential(
        nn.Linear(500, 400),
        nn.LeakyReLU(0.01),
        nn.Linear(400, 200),
        nn.LeakyReLU(0.01),
        nn.Linear(200, 200),
        nn.LeakyReLU(0.01),
        nn.Linear(200, 24),
    )


def make_optimizer(network):
    # FIX: fused Adam passes over each weight once, not once for each term of its formula.
    return torch.optim.Adam(network.parameters(), lr=1e-4, fused=True)


def train_step(network, optimizer, states, actions, targets):
    optimizer.zero_grad()  # FIX: before backward. Between backward and step, it discards the gradients.
    loss = F.mse_loss(network(states).gather(1, actions), targets)
    loss.backward()
    optimizer.step()
    return loss


if __name__ == "__main__":
    if "--accelerate" in sys.argv:
        import speedgap

        train_step = speedgap.accelerate(train_step)

    torch.manual_seed(0)
    network = make_network()
    optimizer = make_optimizer(network)
    states, actions = torch.rand(64, 500), torch.randint(24, (64, 1))
    targets = torch.rand(64, 1)  # FIX: one target a row. With 64 × 500, the loss broadcasts.

    started = time.perf_counter()
    for _ in range(1000):
        loss = train_step(network, optimizer, states, actions, targets)
    print(f"loss {loss.item():.6f} after 1,000 steps, in {time.perf_counter() - started:.2f} s")
