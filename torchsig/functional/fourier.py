"""Fourier magnitude spectra, which are invariant to translation, and real DFT matrices."""

import numpy as np
import torch
from torch import Tensor

from torchsig.functional.masks import check_mask, fill_background
from torchsig.functional.primitives.operators import dispatch_kernel, register_operator
from torchsig.functional.tensors import (
    as_float,
    check_images,
    get_float_dtype,
    get_sqrt_threshold,
    in_blocks,
    modulus,
    promote_float_dtype,
)
from torchsig.types import Array


def fft_magnitude(images: Tensor, shift: bool = True, mask: Tensor | None = None) -> Tensor:
    """Compute the magnitude of the 2D discrete Fourier transform of each channel, unnormalized as in NumPy::

        |F[u, v]| = |Σ f[y, x] exp(-2πi (u y / H + v x / W))|

    Args:
        images: ``(..., C, H, W)``, ``uint8`` or floating point.
        shift: Whether to move the zero frequency to ``(H // 2, W // 2)``.
        mask: ``(..., 1, H, W)`` booleans or weights. Pixels outside the region are filled with its mean color.

    Returns:
        ``(..., C, H, W)`` in float32, or float64 for float64 input.
    """
    check_images(images)
    return compute_full_magnitude(fill_background(images, check_mask(mask, images)), shift)


def compute_full_magnitude(planes: Tensor, shift: bool) -> Tensor:
    """Compute ``fft_magnitude`` of ``planes`` ``(..., H, W)`` without validating them."""

    def compute_magnitude_with_torch(values: Tensor) -> Tensor:
        return in_blocks(lambda block: _compute_magnitude_by_symmetry(block, shift), values, item_dims=2)

    def compute_magnitude_with_kernel(values: Tensor) -> Tensor:
        return _run_magnitude_kernel(values, shift)

    def compute_gradient(grad_output: Tensor, values: Tensor) -> Tensor:
        return _run_magnitude_gradient_kernel(grad_output, get_sqrt_threshold(values), values, shift)

    return dispatch_kernel(
        promote_float_dtype(planes), compute_magnitude_with_torch, compute_magnitude_with_kernel, compute_gradient
    )


def compute_half_spectrum(planes: Tensor) -> Tensor:
    """Return the real and imaginary parts ``(..., H, W // 2 + 1, 2)`` of the FFT of real ``planes`` ``(..., H, W)``."""
    return torch.view_as_real(torch.fft.rfft2(as_float(planes)))


def compute_complex_modulus(complex_pairs: Tensor) -> Tensor:
    """Return the modulus ``(...)`` of complex numbers stored as real and imaginary parts ``(..., 2)``."""

    def compute_modulus_with_torch(values: Tensor) -> Tensor:
        real, imaginary = values.unbind(-1)
        return modulus(real, imaginary)

    return dispatch_kernel(complex_pairs, compute_modulus_with_torch, _run_modulus_kernel)


def compute_half_magnitude(planes: Tensor) -> Tensor:
    """Return the FFT magnitude ``(..., H, W // 2 + 1)`` of real ``planes`` ``(..., H, W)``."""
    return compute_complex_modulus(compute_half_spectrum(planes))


def map_to_half_spectrum_index(index: Array, height: int, width: int) -> Array:
    """Map flat indices of a real plane's unshifted spectrum to flat half-spectrum indices of the same magnitude."""
    row, column = np.divmod(index, width)
    is_conjugate = column > width // 2
    row = np.where(is_conjugate, -row % height, row)
    column = np.where(is_conjugate, width - column, column)
    return np.asarray(row * (width // 2 + 1) + column)


def build_dft_matrix(frequencies: Array, positions: Array) -> Array:
    """Build a real DFT matrix ``(2 F, L)``: the cosine rows of F angular frequencies, then the sine rows."""
    phases = np.outer(frequencies, positions)
    return np.concatenate([np.cos(phases), np.sin(phases)])


def build_circular_dft_matrix(order: int, angle_count: int) -> Array:
    """Build the real DFT matrix of the harmonics 0 to ``order`` at ``angle_count`` equally spaced angles.

    For a low ``order``, a product with this matrix is faster than an FFT.
    """
    return build_dft_matrix(np.arange(order + 1), np.arange(angle_count) * (2 * np.pi / angle_count))


def _compute_magnitude_by_symmetry(planes: Tensor, shift: bool) -> Tensor:
    """Compute the half spectrum's magnitude, and fill in the negative frequencies by Hermitian symmetry."""
    height, width = planes.shape[-2:]
    half_magnitude = compute_half_magnitude(planes)
    if not shift:
        negative_half = half_magnitude[..., 1 : (width + 1) // 2].flip(-2, -1).roll(1, -2)
        return torch.cat([half_magnitude, negative_half], dim=-1)
    negative_half = half_magnitude[..., 1:].flip(-2, -1).roll(height // 2 + 1, -2)
    positive_half = half_magnitude[..., : (width + 1) // 2].roll(height // 2, -2)
    return torch.cat([negative_half, positive_half], dim=-1)


@register_operator("moduli", "compute_pair_moduli")
def _run_modulus_kernel(complex_pairs: Tensor) -> Tensor:
    return complex_pairs.new_empty(complex_pairs.shape[:-1])


@register_operator("spectrum", "compute_magnitude")
def _run_magnitude_kernel(planes: Tensor, shift: bool) -> Tensor:
    return planes.new_empty(planes.shape, dtype=get_float_dtype(planes))


@register_operator("spectrum", "compute_magnitude_gradient")
def _run_magnitude_gradient_kernel(grad_output: Tensor, sqrt_threshold: float, planes: Tensor, shift: bool) -> Tensor:
    return planes.new_empty(planes.shape)
