import torch
import torch.nn as nn
from metrics import TopK


def run(steps=800, batch_size=64, classes=100):
    torch.manual_seed(6)
    centres = torch.randn(classes, 32)
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, classes))
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    metric = TopK(classes, k=5)

    for step in range(steps):
        target = torch.randint(classes, (batch_size,))
        inputs = centres[target] + 1.5 * torch.randn(batch_size, 32)
        logits = model(inputs)
        loss = nn.functional.cross_entropy(logits, target)
        opt.zero_grad()
        loss.backward()
        opt.step()
        metric.update(logits.detach(), target)
        if step % 200 == 0:
            print(f"step {step} loss {loss.item():.3f}")
    return metric.compute()


if __name__ == "__main__":
    print(f"result: {run():.6f}")
