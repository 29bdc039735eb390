import torch


def padded(documents):
    words = [[word % 50 for word in document] for document in documents]
    return torch.full((len(words), 8), max(map(max, words)))


documents = [range(length, 4000) for length in range(64)]
for _ in range(40):
    for batch in torch.utils.data.DataLoader(documents, 32, collate_fn=padded):
        total = batch.sum()
