import argparse

import torch
import torch.nn as nn

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--width", type=int, default=256)
parser.add_argument("--batch-size", type=int, default=128)
args = parser.parse_args()

torch.manual_seed(10)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
dtype = torch.float16 if device.type == "cuda" else torch.float32

features = torch.randn(4096, 128)
labels = (features @ torch.randn(128, 10)).argmax(dim=1).to(device)
features = features.to(device, dtype)

model = nn.Sequential(
    nn.Linear(128, args.width),
    nn.ReLU(),
    nn.Linear(args.width, args.width),
    nn.ReLU(),
    nn.Linear(args.width, 10),
).to(device, dtype)
optimizer = torch.optim.SGD(model.parameters(), lr=0.2)

for step in range(args.steps):
    idx = torch.randint(len(features), (args.batch_size,))
    loss = nn.functional.cross_entropy(model(features[idx]).float(), labels[idx])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 20 == 0:
        print(f"step {step}: loss {loss.item():.4f}")

print(f"result: {loss.item():.6f}")
