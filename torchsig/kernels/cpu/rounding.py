"""Scaling and conditional rounding in one pass over memory, where torch needs eight."""

import numpy as np
from torch import Tensor

from torchsig.kernels.cpu.compilation import compile_kernel
from torchsig.kernels.cpu.threads import run_parallel_loop
from torchsig.types import Array


def scale_and_snap_values(values: Tensor, scale: float, tolerance: float) -> Tensor:
    """Return ``values * scale``, rounded wherever it is within the relative ``tolerance`` of an integer."""
    flat_values = values.contiguous().numpy(force=True).reshape(-1)
    # Torch aligns its allocations to a cache line, which speeds up a subsequent FFT.
    output = values.new_empty(values.shape)
    flat_output = output.numpy().reshape(-1)
    typed_scale = flat_values.dtype.type(scale)
    typed_tolerance = flat_values.dtype.type(tolerance)

    def process_range(start: int, stop: int) -> None:
        _snap_values(flat_values[start:], typed_scale, typed_tolerance, flat_output[start:stop])

    run_parallel_loop(process_range, len(flat_values), item_cost=1)
    return output


@compile_kernel
def _snap_values(values: Array, scale: float, tolerance: float, output: Array) -> None:
    for index in range(len(output)):
        scaled_value = values[index] * scale
        rounded_value = np.rint(scaled_value)
        output[index] = (
            rounded_value if abs(rounded_value - scaled_value) <= abs(rounded_value) * tolerance else scaled_value
        )
