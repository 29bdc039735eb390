import torch
import torch.nn as nn
import torch.nn.functional as F


class Classifier(nn.Module):
    def __init__(self, width=1024, classes=20):
        super().__init__()
        self.fc1 = nn.Linear(512, width)
        self.fc2 = nn.Linear(width, width)
        self.fc3 = nn.Linear(width, width)
        self.out = nn.Linear(width, classes)

    def forward(self, x):
        x = F.relu(self.fc1(x))
        x = F.relu(self.fc2(x))
        x = F.relu(self.fc3(x))
        return self.out(x)


def main():
    torch.manual_seed(2)
    x = torch.randn(8192, 512)
    y = (x @ torch.randn(512, 20)).argmax(1)
    model = Classifier()
    opt = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for epoch in range(4):
        for xb, yb in zip(x.split(512), y.split(512), strict=False):
            opt.zero_grad()
            loss = F.cross_entropy(model(xb), yb)
            loss.backward()
            opt.step()
        print(f"epoch {epoch} loss {loss.item():.4f}")
    print(f"result: {loss.item():.6f}")


if __name__ == "__main__":
    main()
