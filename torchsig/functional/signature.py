"""The ring features of the 444-value signatures that ``docs/methods.md`` describes."""

import numpy as np
import torch
from torch import Tensor

from torchsig.functional.color import LUMA_SCALE, compute_scaled_luma
from torchsig.functional.fourier import (
    compute_complex_modulus,
    compute_half_magnitude,
    compute_half_spectrum,
    map_to_half_spectrum_index,
)
from torchsig.functional.gradients import attenuate_gradient
from torchsig.functional.polar import compute_log_polar_offsets
from torchsig.functional.primitives.bases import get_constant_tensor
from torchsig.functional.primitives.dynamic_sizes import run_size_specific
from torchsig.functional.primitives.sampling import Taps, apply_taps, build_bilinear_taps, build_pooling_taps
from torchsig.functional.tensors import compute_safe_ratio, requires_gradient
from torchsig.types import Array

# The number of angles, and of radii, of the log-polar plane.
LOG_POLAR_SIZE = 320
# The number of bands in each of the two ring masks on the spectrum of that plane.
BAND_COUNT = 26
_HALF_SIZE = LOG_POLAR_SIZE // 2
# A band sum below this fraction of the zero-frequency magnitude is rounding error.
_RELATIVE_NOISE_FLOOR = 1e-5


def compute_signature_rings(images: Tensor, sigma: float | None) -> Tensor:
    """Compute band sums of the Fourier–Mellin magnitude of R, G, B and gray, divided by the maximum of each mask.

    Args:
        images: Floating-point ``(N, 3, H, W)``, on the scale where white is 255.
        sigma: The scale of the Hermite (1, 1) prefilter, or None for no filter.

    Returns:
        ``(N, 4, 2 * 26)``: the bands where ``sin r > 0``, then those where ``cos r > 0``.
    """
    return run_size_specific(_compute_normalized_bands, (images.shape[0], 4, 2 * BAND_COUNT), images, sigma=sigma)


def _compute_normalized_bands(images: Tensor, sigma: float | None) -> Tensor:
    height, width = images.shape[-2:]
    planes = compute_channel_spectra(images)
    # The filter reduces a constant image to rounding error, which must not be normalized to 1.
    noise_floor = _RELATIVE_NOISE_FLOOR * _select_dc_magnitude(planes)
    # Rebinding `planes` frees the memory of each stage, so the next stage reuses it while it is in the CPU cache.
    planes = apply_taps(planes, build_spectrum_taps, height, width, sigma)
    planes = compute_half_magnitude(planes)
    band_sums = apply_taps(planes, _build_band_taps).unflatten(-1, (2, BAND_COUNT))
    max_sums = band_sums.amax(-1, keepdim=True)
    normalized_sums = compute_safe_ratio(band_sums, max_sums * (max_sums > noise_floor))
    if requires_gradient(images):
        impulse_sums = get_constant_tensor(_compute_impulse_sums, height, width, sigma, like=images)
        normalized_sums = attenuate_gradient(normalized_sums, max_sums, impulse_sums)
    return normalized_sums.flatten(-2)


def compute_channel_spectra(images: Tensor) -> Tensor:
    """Return the half-spectrum magnitudes ``(N, 4, H, W // 2 + 1)`` of R, G, B and 1000 times gray."""
    spectra = compute_half_spectrum(images)
    rgb_magnitudes = compute_complex_modulus(spectra)
    red, green, blue = spectra.split(1, dim=1)
    gray_magnitude = compute_complex_modulus(compute_scaled_luma(red, green, blue))
    return torch.cat([rgb_magnitudes, gray_magnitude], dim=1)


def build_spectrum_taps(height: int, width: int, sigma: float | None) -> Taps:
    """Build taps that sample a half spectrum on the log-polar grid, weighted by the prefilter's gain.

    The magnitude spectrum of a real image has period π in the angle, so only half of the angles are sampled.
    """
    offsets = compute_log_polar_offsets(LOG_POLAR_SIZE, LOG_POLAR_SIZE, 1, _HALF_SIZE - 1)
    half_circle_offsets = offsets[:, :_HALF_SIZE]
    row_frequencies, column_frequencies = half_circle_offsets / LOG_POLAR_SIZE
    indices, weights = build_bilinear_taps(
        row_frequencies * height, column_frequencies * width, height, width, is_periodic=True
    )
    if sigma is not None:
        row_gains = compute_first_order_gain(height, sigma)[indices // width]
        column_gains = compute_first_order_gain(width, sigma)[indices % width]
        weights = weights * row_gains * column_gains
    return Taps(map_to_half_spectrum_index(indices, height, width), weights)


def compute_first_order_gain(size: int, sigma: float) -> Array:
    """Return the gain of the Hermite filter ``D_1`` at each frequency of an FFT of length ``size``, up to a factor.

    The gain includes the two nearest aliases, which result from sampling the filter.
    """
    alias_shifts = np.array([[-1], [0], [1]])
    angular_frequencies = 2 * np.pi * (np.fft.fftfreq(size) + alias_shifts)
    responses = angular_frequencies * np.exp(-((angular_frequencies * sigma) ** 2) / 4)
    return np.asarray(np.abs(responses.sum(0)))


def _compute_impulse_sums(height: int, width: int, sigma: float | None) -> Array:
    """Return the sum ``(4, 1, 1)`` of each channel's log-polar plane, for an impulse of one 8-bit level."""
    channel_scales = np.array([1.0, 1.0, 1.0, LUMA_SCALE])
    return np.asarray(build_spectrum_taps(height, width, sigma).weight.sum() * channel_scales[:, None, None])


def _select_dc_magnitude(spectra: Tensor) -> Tensor:
    return spectra[..., :1, :1]


def _build_band_taps() -> Taps:
    """Build taps that sum the bands of the masks ``sin r > 0`` and ``cos r > 0`` on the shifted 320×320 spectrum."""
    # The FFT over half of the angles yields the even rows of that spectrum. The odd rows are zero.
    rows, columns = np.mgrid[-_HALF_SIZE:_HALF_SIZE:2, -_HALF_SIZE:_HALF_SIZE]
    radii = np.hypot(rows, columns)
    unshifted_indices = (rows // 2 % _HALF_SIZE) * LOG_POLAR_SIZE + columns % LOG_POLAR_SIZE
    spectrum_indices = map_to_half_spectrum_index(unshifted_indices, _HALF_SIZE, LOG_POLAR_SIZE)
    # `cos r = sin(r + π/2)`, so the two masks differ only in phase.
    mask_phase_shifts = np.array([0, np.pi / 2])
    phases = radii + mask_phase_shifts[:, None, None]
    is_in_band = (np.sin(phases) > 0) & (radii <= _HALF_SIZE)
    mask_indices, row_indices, column_indices = np.nonzero(is_in_band)
    band_indices = mask_indices * BAND_COUNT + (phases[is_in_band] // (2 * np.pi)).astype(np.int64)
    pixel_indices = spectrum_indices[row_indices, column_indices]
    return build_pooling_taps(band_indices, pixel_indices, np.ones(len(band_indices)), 2 * BAND_COUNT)
