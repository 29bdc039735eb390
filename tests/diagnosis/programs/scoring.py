import torch

net = torch.nn.Sequential(torch.nn.Linear(30, 64), torch.nn.GELU(), torch.nn.Linear(64, 5)).eval()
inputs, labels = torch.randn(300, 256, 30), torch.randint(5, (300, 256))
correct = 0
with torch.no_grad():
    for rows, answers in zip(inputs[:80], labels[:80], strict=True):
        for row, answer in zip(rows, answers, strict=True):
            scores = net(row.unsqueeze(0))  # per-sample-loop
            correct += (scores.argmax(-1) == answer).sum().item()
print(f"{correct} correct")
