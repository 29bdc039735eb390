"""A tiny network called on one vector at a time, with the fixes marked.

python 02_tiny_forward.py                 needs only PyTorch
python 02_tiny_forward.py --accelerate    also needs speedgap
"""

import sys
import time

import torch
from torch import nn


class TinyNet(nn.Module):
    def __init__(self, width=20):
        super().__init__()
        self.first = nn.Linear(width, width)
        self.second = nn.Linear(width, width)
        self.head = nn.Linear(width, 1)

    def forward(self, x):
        return self.head(self.second(self.first(x).relu()).relu()).exp()


def for_one_vector(model):
    """The same network, for inference on one vector."""
    # FIX: fetch the weights once, and call no modules.
    w1, b1, w2, b2, w3, b3 = (weight.detach() for weight in model.parameters())
    h1, h2 = torch.empty_like(b1), torch.empty_like(b2)

    def forward(x):
        # FIX: addmv is a whole layer in one operation. With `out=` and `relu_`, it allocates nothing.
        torch.addmv(b1, w1, x, out=h1).relu_()
        torch.addmv(b2, w2, h1, out=h2).relu_()
        return torch.addmv(b3, w3, h2).exp_()

    return forward


@torch.inference_mode()  # FIX: no autograd bookkeeping. Entering costs time too, so it goes around the loop.
def call_repeatedly(forward, x, calls):
    for _ in range(calls):
        y = forward(x)
    return y


@torch.inference_mode()
def call_once(model, inputs):
    # FIX, the best of all if the inputs are known in advance: one call for all the rows.
    return model(inputs)


if __name__ == "__main__":
    torch.manual_seed(0)
    model, x = TinyNet().double(), torch.ones(20, dtype=torch.float64)
    forward = for_one_vector(model)
    if "--accelerate" in sys.argv:
        import speedgap

        forward = speedgap.accelerate(model)

    started = time.perf_counter()
    y = call_repeatedly(forward, x, 100_000)
    print(f"output {y.item():.6f} from 100,000 calls, in {time.perf_counter() - started:.2f} s")

    started = time.perf_counter()
    y = call_once(model, x.repeat(100_000, 1))
    print(
        f"output {y[-1].item():.6f} from one call on 100,000 rows, in {time.perf_counter() - started:.2f} s"
    )
