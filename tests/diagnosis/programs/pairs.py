import torch

encoder = torch.nn.Linear(32, 64)
for _ in range(60):
    codes, labels, loss = encoder(torch.randn(128, 32)), torch.randint(2, (128,)), 0
    for i in range(len(codes)):
        distance = torch.nn.functional.pairwise_distance(codes[i : i + 1], encoder.bias)  # per-sample-loop
        if labels[i] == 1:
            loss += distance
        else:
            loss += distance * -0.5
    loss.sum().backward()
