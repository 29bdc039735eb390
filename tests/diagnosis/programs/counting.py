import torch

model, counts = torch.nn.Linear(8, 4).requires_grad_(False), [0] * 4
for _ in range(400):
    guesses = model(torch.randn(1000, 8)).argmax(1)
    for row in range(len(guesses)):
        counts[guesses[row].item()] += 1  # host-sync
print(counts)
