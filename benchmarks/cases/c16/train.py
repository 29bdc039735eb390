import torch
import torch.nn as nn


class Controller:
    def __init__(self, width=16):
        self.net = nn.Sequential(
            nn.Linear(3, width),
            nn.ReLU(),
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Linear(width, 1),
        )
        self.opt = torch.optim.Adam(self.net.parameters(), lr=1e-3)

    def learn(self, states, torques, epochs=70, batch_size=16):
        batches = list(zip(states.split(batch_size), torques.split(batch_size), strict=False))
        for epoch in range(epochs):
            for s, u in batches:
                loss = nn.functional.mse_loss(self.net(s), u)
                self.opt.zero_grad()
                loss.backward()
                self.opt.step()
            if epoch % 20 == 0:
                print(f"epoch {epoch} loss {loss.item():.5f}")
        with torch.no_grad():
            return nn.functional.mse_loss(self.net(states), torques).item()


if __name__ == "__main__":
    torch.manual_seed(15)
    states = torch.randn(2048, 3)
    torques = -torch.sin(states[:, :1]) - 0.3 * states[:, 1:2] + 0.1 * torch.randn(2048, 1)
    print(f"result: {Controller().learn(states, torques):.6f}")
