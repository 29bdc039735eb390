"""Stock PyTorch's remedy for the cost of launching kernels."""

from collections.abc import Callable, Iterable
from typing import Any

import torch


def as_cuda_graph(
    step: Callable[[], Any], weights: Iterable[torch.Tensor], optimizers: Iterable[Any] = ()
) -> Callable[[], Any]:
    """Record a fresh training step's kernels once, and replay them all with one launch.

    The optimizers must be `capturable`. Each replay overwrites the result of the one before.
    """
    saved = {weight: weight.detach().clone() for weight in weights}
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):  # whatever is set up lazily must exist before the capture
            step()
    with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
        result = step()
    with torch.no_grad():  # undo those three steps
        for weight, value in saved.items():
            weight.copy_(value)
        slots = [x for optimizer in optimizers for state in optimizer.state.values() for x in state.values()]
        for tensor in (*slots, *(weight.grad for weight in saved if weight.grad is not None)):
            tensor.zero_()

    def replay(_alive: object = step) -> Any:
        graph.replay()
        return result

    return replay
