"""``|FFT|`` and its gradient. Torch computes the FFT of a block of planes, and one kernel does the remaining steps."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numba import uintp
from torch import Tensor

from torchsig.kernels.cpu.arrays import flatten_to_array, get_output_dtype, get_pixel_scale, unflatten_to_tensor
from torchsig.kernels.cpu.compilation import compile_helper, compile_kernel
from torchsig.kernels.cpu.moduli import compute_modulus_gradient_factor, compute_row_moduli
from torchsig.kernels.cpu.threads import run_parallel_loop
from torchsig.types import Array

_PIXELS_PER_BLOCK = 1 << 17


def compute_magnitude(planes: Tensor, shift: bool) -> Tensor:
    """Return ``|FFT|`` of real ``planes`` ``(..., H, W)``, with the zero frequency at the center if ``shift``."""
    pixels = flatten_to_array(planes)
    scale = get_pixel_scale(planes)
    magnitudes = np.empty(pixels.shape, get_output_dtype(planes))

    def process_block(block: slice, half_spectra: Array) -> None:
        _expand_magnitudes(half_spectra, scale, shift, magnitudes[block])

    _process_half_spectra(pixels, magnitudes.dtype, process_block)
    return unflatten_to_tensor(magnitudes, planes.shape[:-2])


def compute_magnitude_gradient(grad_output: Tensor, threshold: float, planes: Tensor, shift: bool) -> Tensor:
    """Return the gradient of ``compute_magnitude`` with respect to ``planes``.

    A magnitude whose square is below ``threshold`` has a zero gradient.
    """
    pixels = flatten_to_array(planes)
    grad_magnitudes = flatten_to_array(grad_output)
    grad_planes = np.empty(pixels.shape, pixels.dtype)

    def process_block(block: slice, half_spectra: Array) -> None:
        _backpropagate_magnitudes(np.ascontiguousarray(grad_magnitudes[block]), threshold, shift, half_spectra)
        grad_spectra = torch.view_as_complex(torch.from_numpy(half_spectra).unflatten(-1, (-1, 2)))
        grad_planes[block] = torch.fft.irfft2(grad_spectra, pixels.shape[1:], norm="forward").numpy()

    _process_half_spectra(pixels, grad_planes.dtype, process_block)
    return unflatten_to_tensor(grad_planes, planes.shape[:-2])


def _process_half_spectra(planes: Array, dtype: np.dtype[Any], process_block: Callable[[slice, Array], None]) -> None:
    """Call ``process_block`` with each block's slice and its real FFT, interleaved as ``(n, H, 2 (W // 2 + 1))``."""
    plane_count, height, width = planes.shape
    block_size = max(1, _PIXELS_PER_BLOCK // (height * width))

    def process_range(start: int, stop: int) -> None:
        for block_start in range(start, stop, block_size):
            block = slice(block_start, min(block_start + block_size, stop))
            half_spectra = torch.fft.rfft2(torch.from_numpy(np.ascontiguousarray(planes[block], dtype)))
            process_block(block, np.ascontiguousarray(half_spectra.numpy()).view(dtype))

    if plane_count < 2 * torch.get_num_threads():
        # Outside a parallel loop, the FFT itself uses all threads for each plane.
        process_range(0, plane_count)
    else:
        run_parallel_loop(process_range, plane_count, item_cost=8 * height * width)


@compile_kernel
def _expand_magnitudes(half_spectra: Array, scale: float, shift: bool, magnitudes: Array) -> None:
    """Fill ``magnitudes`` with ``scale * |half_spectra|``, and derive the other half by Hermitian symmetry."""
    plane_count, height, width = magnitudes.shape
    dc_row = height // 2 if shift else 0
    dc_column = width // 2 if shift else 0
    # Horizontal frequency -x is in column `mirror_origin - x`.
    mirror_origin = dc_column if shift else width
    # The number of non-negative horizontal frequencies, excluding the Nyquist frequency of an even width.
    frequency_count = (width + 1) // 2
    for plane_index in range(plane_count):
        for y in range(height):
            coefficients = half_spectra[plane_index, y]
            row = magnitudes[plane_index, (dc_row + y) % height]
            mirrored_row = magnitudes[plane_index, (dc_row - y) % height]
            half_row = row[dc_column : dc_column + frequency_count]
            compute_row_moduli(coefficients, half_row, scale)
            if width % 2 == 0:
                nyquist_column = (dc_column + frequency_count) % width
                compute_row_moduli(coefficients[2 * frequency_count :], row[nyquist_column : nyquist_column + 1], scale)
            for x in range(1, frequency_count):
                mirrored_row[uintp(mirror_origin - x)] = half_row[uintp(x)]


@compile_kernel
def _backpropagate_magnitudes(grad_magnitudes: Array, threshold: float, shift: bool, half_spectra: Array) -> None:
    """Replace each coefficient by its unit phasor times the mean gradient of its two symmetric magnitudes."""
    plane_count, height, width = grad_magnitudes.shape
    dc_row = height // 2 if shift else 0
    dc_column = width // 2 if shift else 0
    mirror_origin = dc_column if shift else width
    frequency_count = (width + 1) // 2
    for plane_index in range(plane_count):
        for y in range(height):
            coefficients = half_spectra[plane_index, y]
            row = grad_magnitudes[plane_index, (dc_row + y) % height]
            mirrored_row = grad_magnitudes[plane_index, (dc_row - y) % height]
            _backpropagate_coefficient(coefficients, 0, row[dc_column] + mirrored_row[dc_column], threshold)
            for x in range(1, frequency_count):
                grad_sum = row[uintp(dc_column + x)] + mirrored_row[uintp(mirror_origin - x)]
                _backpropagate_coefficient(coefficients, x, grad_sum, threshold)
            if width % 2 == 0:
                nyquist_column = (dc_column + frequency_count) % width
                grad_sum = row[nyquist_column] + mirrored_row[nyquist_column]
                _backpropagate_coefficient(coefficients, frequency_count, grad_sum, threshold)


@compile_helper
def _backpropagate_coefficient(coefficients: Array, x: int, grad_sum: float, threshold: float) -> None:
    real, imaginary = coefficients[uintp(2 * x)], coefficients[uintp(2 * x + 1)]
    factor = compute_modulus_gradient_factor(grad_sum * np.float32(0.5), real, imaginary, threshold)
    coefficients[uintp(2 * x)] = factor * real
    coefficients[uintp(2 * x + 1)] = factor * imaginary
