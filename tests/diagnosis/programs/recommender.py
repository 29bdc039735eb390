import torch
from torch.nn import Embedding, Module


class Factors(Module):
    def __init__(self, users, items):
        super().__init__()
        self.items = Embedding(num_embeddings=items, embedding_dim=32)
        self.users = Embedding(num_embeddings=users, embedding_dim=32)  # dense-embedding-grad

    def forward(self, user, item):
        return (self.users(user) * self.items(item)).sum(1)


model = Factors(300_000, 20_000)
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
for _ in range(60):
    loss = (model(torch.randint(300_000, (128,)), torch.randint(20_000, (128,))) - 1).abs().mean()
    model.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
