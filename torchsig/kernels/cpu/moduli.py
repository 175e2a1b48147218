"""The modulus of complex numbers in one pass over memory, where torch needs three, and its gradient."""

import numpy as np
import torch
from torch import Tensor

from torchsig.kernels.cpu.arrays import Real
from torchsig.kernels.cpu.compilation import compile_helper, compile_kernel
from torchsig.kernels.cpu.threads import run_parallel_loop
from torchsig.types import Array


def compute_pair_moduli(pairs: Tensor) -> Tensor:
    """Return ``√(real² + imaginary²)`` for floating-point ``pairs`` of shape ``(..., 2)``."""
    flat_pairs = pairs.contiguous().numpy(force=True).reshape(-1)
    moduli = np.empty(len(flat_pairs) // 2, flat_pairs.dtype)

    def process_range(start: int, stop: int) -> None:
        _compute_unscaled_moduli(flat_pairs[2 * start :], moduli[start:stop])

    run_parallel_loop(process_range, len(moduli), item_cost=1)
    return torch.from_numpy(moduli.reshape(pairs.shape[:-1]))


@compile_kernel
def _compute_unscaled_moduli(flat_pairs: Array, moduli: Array) -> None:
    compute_row_moduli(flat_pairs, moduli, np.float32(1))


@compile_helper
def compute_row_moduli(flat_pairs: Array, moduli: Array, scale: Real) -> None:
    """Fill ``moduli`` with ``scale`` times the moduli of the interleaved real and imaginary parts in ``flat_pairs``."""
    for x in range(len(moduli)):
        real, imaginary = flat_pairs[2 * x], flat_pairs[2 * x + 1]
        moduli[x] = scale * np.sqrt(real * real + imaginary * imaginary)


@compile_helper
def compute_modulus_gradient_factor(grad_modulus: Real, real: Real, imaginary: Real, threshold: float) -> Real:
    """Return ``grad_modulus / modulus``, or 0 if the squared modulus is below ``threshold``.

    The input gradients are ``real * factor`` and ``imaginary * factor``.
    """
    squared_modulus = real * real + imaginary * imaginary
    return np.float32(0) if squared_modulus < threshold else grad_modulus / np.sqrt(squared_modulus)
