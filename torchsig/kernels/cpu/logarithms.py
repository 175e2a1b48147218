"""NumPy's logarithm, which is three times as fast as torch's on some processors."""

import numpy as np
from torch import Tensor

from torchsig.kernels.cpu.threads import run_parallel_loop


def compute_logarithms(values: Tensor) -> Tensor:
    """Return the natural logarithm of the positive ``values``."""
    flat_values = values.numpy(force=True).ravel()
    output = values.new_empty(values.shape)
    flat_output = output.numpy().ravel()

    def process_range(start: int, stop: int) -> None:
        np.log(flat_values[start:stop], out=flat_output[start:stop])

    run_parallel_loop(process_range, len(flat_values), item_cost=1)
    return output
