import torch

critic = torch.nn.Sequential(torch.nn.Linear(12, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
optimizer = torch.optim.SGD(critic.parameters(), lr=0.01)
for _ in range(120):
    states, rewards, targets = torch.randn(128, 3, 4), torch.randn(128, 1), []
    for state, reward in zip(states, rewards, strict=True):
        with torch.no_grad():
            value = critic(state.view(1, -1))  # per-sample-loop
        targets.append(reward + 0.9 * value.squeeze(0))
    optimizer.zero_grad()
    (critic(states.flatten(1)) - torch.stack(targets)).square().mean().backward()
    optimizer.step()
