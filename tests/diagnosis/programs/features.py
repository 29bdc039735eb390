import argparse

import torch
from package.bank import Bank

parser = argparse.ArgumentParser()
parser.add_argument("--batches", type=int, default=500)
encoder, bank = torch.nn.Linear(16, 128).requires_grad_(False), Bank()
for _ in range(parser.parse_args().batches):
    bank.add(encoder(torch.randn(64, 16)))
print(bank.rows.shape, bank.spread())
