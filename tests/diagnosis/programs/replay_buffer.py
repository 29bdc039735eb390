import random

import numpy as np
from torch import FloatTensor, nn, optim


class Agent:
    def __init__(self):
        self.memory = [(np.random.rand(600), np.random.rand(600)) for _ in range(200)]
        self.net = nn.Sequential(nn.Linear(600, 16), nn.ReLU(), nn.Linear(16, 1))
        self.optimizer = optim.SGD(self.net.parameters(), lr=1e-3)

    def learn(self):
        states, following = zip(*random.sample(self.memory, 96), strict=True)
        now = self.net(FloatTensor(states))  # list-to-tensor
        then = self.net(FloatTensor(following[:48])).detach()
        loss = (now - 0.9 * then.mean() - 1).square().mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.item()


agent, frame = Agent(), 0
while frame < 120:
    frame += 1
    loss = agent.learn()
print("loss", loss)
