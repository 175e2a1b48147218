"""Sorting with NumPy, whose vectorized sort is much faster than torch's, which also computes indices."""

from torch import Tensor

from torchsig.kernels.cpu.arrays import flatten_to_array, unflatten_to_tensor
from torchsig.kernels.cpu.threads import run_parallel_loop


def sort_rows(values: Tensor) -> Tensor:
    """Return ``values`` sorted in ascending order along the last dimension."""
    rows = flatten_to_array(values, item_dims=1).copy()
    row_count, length = rows.shape
    run_parallel_loop(lambda start, stop: rows[start:stop].sort(), row_count, item_cost=length * length.bit_length())
    return unflatten_to_tensor(rows, values.shape[:-1])
