"""The fastest matrix rate and memory bandwidth that this machine shows, and the floor they set."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from speedgap import frameworks
from speedgap.display import ShownAsTable, Table, quantity
from speedgap.timing.sampling import calibrate, settle, time_calls

# Working sets that fit a core's own cache, the shared cache, and neither.
_WORKING_SETS = (2**20, 2**23, 2**29)
_MATRIX_SIZES, _LONGEST_PRODUCT_SECONDS = (1024, 2048, 4096, 8192), 0.1


@dataclass(frozen=True, repr=False)
class Ceilings(ShownAsTable):
    matrix_rates: dict[str, dict[str, float]]  # FLOP/s by dtype, then by library
    bandwidths: dict[int, float]  # bytes read and written a second, by working set

    def matrix_rate(self, dtype: str = "float32") -> float:
        if dtype not in self.matrix_rates:
            raise ValueError(f"no matrix rate was measured for {dtype}, only for {list(self.matrix_rates)}")
        return max(self.matrix_rates[dtype].values())

    def floor(self, flops: float, *, bytes_moved: float = 0, dtype: str = "float32") -> float:
        """The seconds needed for the arithmetic or the memory traffic, whichever is more."""
        # The next smaller working set is the faster one, which keeps this a lower bound.
        fitting = max((size for size in self.bandwidths if size <= bytes_moved), default=min(self.bandwidths))
        bandwidth = max(rate for size, rate in self.bandwidths.items() if size >= fitting)
        return max(flops / self.matrix_rate(dtype), bytes_moved / bandwidth)

    def table(self) -> Table:
        rows = [
            (f"{dtype} matrix product", library, quantity(rate, "FLOP/s"))
            for dtype, rates in self.matrix_rates.items()
            for library, rate in rates.items()
        ]
        rows += [
            ("In-place update", f"{size >> 20} MiB", quantity(rate, "B/s"))
            for size, rate in self.bandwidths.items()
        ]
        return Table(("Ceiling", "With", "Best rate"), rows)


def measure_ceilings(*, threads: int | None = None, device: str = "cpu", seconds: float = 0.25) -> Ceilings:
    """Measure each rate for about `seconds`, and keep its best block."""

    def best_rate(amount: float, call: Callable[[], object]) -> float:
        settle()
        calls, _ = calibrate(call, seconds / 10, time_calls(call, 1))
        return amount * calls / min(time_calls(call, calls) for _ in range(8))

    with frameworks.thread_budget(threads or frameworks.default_threads()):
        rates = {}
        for dtype in (torch.float32, torch.float64):
            matrix = _large_matrix(dtype, device)
            rates[frameworks.dtype_name(dtype)] = {
                library: best_rate(2 * len(matrix) ** 3, product) for library, product in _products(matrix)
            }
        bandwidths = {
            size: best_rate(2 * size, torch.ones(size // 4, device=device).neg_) for size in _WORKING_SETS
        }
    return Ceilings(rates, bandwidths)


def _large_matrix(dtype: torch.dtype, device: str) -> torch.Tensor:
    """A fast GPU needs a large product to show its rate, and a slow one would take seconds over it."""
    for size in _MATRIX_SIZES:
        matrix = torch.full((size, size), 0.7, dtype=dtype, device=device)
        if device == "cpu":
            break
        seconds = min(time_calls(partial(torch.mm, matrix, matrix), 1) for _ in range(2))
        if 8 * seconds > _LONGEST_PRODUCT_SECONDS:  # at the next size
            break
    return matrix


def _products(left: torch.Tensor) -> list[tuple[str, Callable[[], object]]]:
    right, out = left.clone(), left.clone()
    products: dict[str, Callable[[], object]] = {"PyTorch": partial(torch.mm, left, right, out=out)}
    if left.is_cpu:
        products["NumPy"] = partial(np.matmul, left.numpy(), right.numpy(), out=out.numpy())
    if left.is_cpu and left.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        products["PyTorch's oneDNN"] = partial(
            torch.nn.functional.linear, left.to_mkldnn(), right.to_mkldnn()
        )
    return list(products.items())
