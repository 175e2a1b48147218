"""Lower convex envelopes of sampled functions, by Andrew's monotone chain algorithm."""

import numpy as np
from torch import Tensor

from torchsig.kernels.cpu.arrays import flatten_to_array, unflatten_to_tensor
from torchsig.kernels.cpu.compilation import compile_kernel
from torchsig.kernels.cpu.threads import run_parallel_loop
from torchsig.types import Array

# The approximate number of operations for one sample.
_SAMPLE_COST = 16


def compute_convex_envelope(values: Tensor) -> Tensor:
    """Return the greatest convex function that is nowhere above ``values``, along the last dimension.

    An infinite value is a missing sample. The result is infinite before the first finite sample and after the last.
    """
    rows = np.ascontiguousarray(flatten_to_array(values, item_dims=1))
    row_count, length = rows.shape
    envelopes = np.full_like(rows, np.inf)

    def process_range(start: int, stop: int) -> None:
        _fill_envelopes(rows, np.empty(length, np.int64), envelopes, start, stop)

    run_parallel_loop(process_range, row_count, item_cost=_SAMPLE_COST * length)
    return unflatten_to_tensor(envelopes, values.shape[:-1])


@compile_kernel
def _fill_envelopes(rows: Array, vertices: Array, envelopes: Array, start: int, stop: int) -> None:
    for row_index in range(start, stop):
        row = rows[row_index]
        envelope = envelopes[row_index]
        vertex_count = 0
        for index in range(len(row)):
            if row[index] == np.inf:
                continue
            while vertex_count >= 2:
                origin, middle = vertices[vertex_count - 2], vertices[vertex_count - 1]
                if (row[middle] - row[origin]) * (index - origin) < (row[index] - row[origin]) * (middle - origin):
                    break
                vertex_count -= 1
            vertices[vertex_count] = index
            vertex_count += 1
            envelope[index] = row[index]
        for vertex_index in range(1, vertex_count):
            left, right = vertices[vertex_index - 1], vertices[vertex_index]
            for index in range(left + 1, right):
                envelope[index] = row[left] + (row[right] - row[left]) * (index - left) / (right - left)
