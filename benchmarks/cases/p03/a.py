import numpy as np
import torch
import torch.nn as nn


class Critic:
    def __init__(self, passes=5):
        self.net = nn.Sequential(
            nn.Linear(128, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 1)
        )
        self.opt = torch.optim.SGD(self.net.parameters(), lr=0.01)
        self.passes = passes

    def learn(self, states, returns):
        states, returns = torch.from_numpy(states), torch.from_numpy(returns)
        for _ in range(self.passes):
            loss = (self.net(states) - returns).pow(2).mean()
            self.opt.zero_grad()
            loss.backward()
            self.opt.step()
        return loss.item()


torch.manual_seed(43)
rng = np.random.default_rng(43)
critic = Critic()
for _iteration in range(90):
    states = rng.standard_normal((512, 128), dtype=np.float32)
    loss = critic.learn(states, np.tanh(states[:, :1] - states[:, 1:2]))
print(f"result: {loss:.6f}")
