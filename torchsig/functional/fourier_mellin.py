"""Fourier–Mellin invariants: the magnitude spectrum of the log-polar power spectrum."""

import numpy as np
import torch
from torch import Tensor

from torchsig.functional.fourier import build_dft_matrix
from torchsig.functional.gradients import attenuate_low_contrast_gradient
from torchsig.functional.primitives.bases import get_constant_tensor, specialize_value
from torchsig.functional.primitives.dynamic_sizes import run_size_specific
from torchsig.functional.primitives.options import check_integer
from torchsig.functional.primitives.sampling import Taps, apply_taps, build_bilinear_taps
from torchsig.functional.tensors import (
    as_float,
    check_images,
    compute_exact_matmul,
    compute_safe_ratio,
    compute_safe_sqrt,
    in_blocks,
    narrow_like,
)
from torchsig.types import Array

MAX_MELLIN_ORDER = 16

# Frequencies are in cycles per pixel, so padding an image does not change the result. The grids below cover images up
# to _BASE_IMAGE_SIZE, and extend one octave lower for each doubling of the image size.
_BASE_IMAGE_SIZE = 512
_MIN_FREQUENCY = 1e-4
_MAX_FREQUENCY = 0.35
# The spectrum is sampled at `_TRANSITION_FREQUENCY * sinh(t)` for equally spaced t: linearly below the transition
# frequency and logarithmically above it.
_TRANSITION_FREQUENCY = 0.008
_FREQUENCY_COUNT = 80
_RADIUS_COUNT = 128
_ANGLE_COUNT = 48
_SAMPLES_PER_OCTAVE = 11
# The Gaussian window on the log radius: its offset above the object's log frequency, and its standard deviation.
_WINDOW_OFFSET = 1.5
_WINDOW_SIGMA = 0.5
# Clamping the squared z-score to this value avoids subnormal window weights, which are slow.
_MAX_SQUARED_Z_SCORE = 80


def check_mellin_orders(radial_order: int, angular_order: int) -> None:
    """Raise ``InputError`` unless ``radial_order`` and ``angular_order`` are integers up to ``MAX_MELLIN_ORDER``."""
    check_integer(0, MAX_MELLIN_ORDER, radial_order=radial_order, angular_order=angular_order)


def fourier_mellin(images: Tensor, radial_order: int = 3, angular_order: int = 4) -> Tensor:
    """Compute Fourier–Mellin magnitudes, which are invariant to translation, rotation and scale.

    The object must be on a background of zeros. With P the power spectrum of a channel at frequency ρ and angle φ, and
    ``t = ln ρ``, the magnitudes are::

        M[k, m] = |∬ P(t, φ) w(t - t₀) exp(-2i (k t + m φ)) dt dφ|

    M is divided by the sum of ``M[0, 0]`` over the channels. The Gaussian window w is positioned relative to
    ``t₀``, the object's characteristic log frequency, so w selects the same content at any scale.

    Args:
        images: ``(..., C, H, W)``, ``uint8`` or floating point, with the background already subtracted.
        radial_order: The maximum ``|k|``, written p below. From 0 to 16.
        angular_order: The maximum m, written q below. From 0 to 16.

    Returns:
        ``(..., C, 2p + 1, q + 1)``, with k from -p to p and m from 0 to q.
    """
    check_mellin_orders(radial_order, angular_order)
    check_images(images)
    output_shape = (*images.shape[:-2], 2 * radial_order + 1, angular_order + 1)
    magnitudes = run_size_specific(
        _compute_magnitudes, output_shape, images, radial_order=radial_order, angular_order=angular_order
    )
    return narrow_like(magnitudes, images)


def _compute_magnitudes(images: Tensor, radial_order: int, angular_order: int) -> Tensor:
    image_size = specialize_value(max(images.shape[-2], images.shape[-1]))
    extra_octaves = ((image_size - 1) // _BASE_IMAGE_SIZE).bit_length()

    def compute_block_magnitudes(block: Tensor) -> Tensor:
        power = _compute_log_polar_power(attenuate_low_contrast_gradient(as_float(block)), extra_octaves)
        power = _normalize_sum(power * _compute_adaptive_window(power, extra_octaves))
        radial_dft = get_constant_tensor(_build_radial_dft_matrix, radial_order, extra_octaves, like=power)
        angular_dft = get_constant_tensor(_build_angular_dft_matrix, angular_order, like=power)
        projections = compute_exact_matmul(radial_dft, compute_exact_matmul(power, angular_dft.T))
        return compute_safe_sqrt(_compute_power(projections))

    return in_blocks(compute_block_magnitudes, images)


def _compute_log_polar_power(images: Tensor, extra_octave_count: int) -> Tensor:
    """Return the log-polar power spectrum ``(N, C, radii, angles)``, up to a factor per image."""
    height, width = images.shape[-2:]
    # DFT matrices evaluate the lowest frequencies exactly, where an FFT would need very wide padding.
    horizontal_dft = get_constant_tensor(_build_spatial_dft_matrix, width, extra_octave_count, like=images)
    vertical_dft = get_constant_tensor(_build_spatial_dft_matrix, height, extra_octave_count, like=images)
    row_projections = compute_exact_matmul(images, horizontal_dft.T)
    projections = compute_exact_matmul(vertical_dft, row_projections)
    # Rescale, because the squares of sums over a large image could overflow.
    scale = projections.abs().sum((1, 2, 3), keepdim=True) / _FREQUENCY_COUNT**2
    projections = compute_safe_ratio(projections, scale)
    return apply_taps(_compute_power(projections), _build_log_polar_taps, extra_octave_count).contiguous()


def _compute_adaptive_window(power: Tensor, extra_octave_count: int) -> Tensor:
    """Return a Gaussian ``(N, 1, radii, 1)`` at ``_WINDOW_OFFSET`` above the log-radius centroid of ``(ρ P)²``."""
    log_radii = get_constant_tensor(_compute_log_radii, extra_octave_count, like=power)[:, None]
    radial_profile = _normalize_sum(power.sum((1, 3), keepdim=True) * log_radii.exp())
    centroid_weights = _normalize_sum(radial_profile.square())
    centroid = (centroid_weights * log_radii).sum(2, keepdim=True)
    z_scores = (log_radii - centroid - _WINDOW_OFFSET) / _WINDOW_SIGMA
    return (-z_scores.square().clamp_max(_MAX_SQUARED_Z_SCORE) / 2).exp()


def _normalize_sum(values: Tensor) -> Tensor:
    """Scale each item of the batch ``values`` ``(N, C, H, W)`` to sum to 1."""
    return compute_safe_ratio(values, values.sum((1, 2, 3), keepdim=True))


def _compute_power(projections: Tensor) -> Tensor:
    """Convert real DFT projections ``(..., 2 F, 2 G)`` to power ``(..., 2 F - 1, G)`` at signed row frequencies."""
    cosine_rows, sine_rows = projections.chunk(2, -2)
    cos_cos, cos_sin = cosine_rows.chunk(2, -1)
    sin_cos, sin_sin = sine_rows.chunk(2, -1)
    negative_half = (cos_cos + sin_sin).square() + (sin_cos - cos_sin).square()
    positive_half = (cos_cos - sin_sin).square() + (sin_cos + cos_sin).square()
    negative_half_without_dc = negative_half[..., 1:, :]
    return torch.cat([negative_half_without_dc.flip(-2), positive_half], dim=-2)


def _build_spatial_dft_matrix(length: int, extra_octave_count: int) -> Array:
    return build_dft_matrix(2 * np.pi * _compute_frequencies(extra_octave_count), np.arange(length) - (length - 1) / 2)


def _build_radial_dft_matrix(order: int, extra_octave_count: int) -> Array:
    return build_dft_matrix(2 * np.arange(order + 1), _compute_log_radii(extra_octave_count))


def _build_angular_dft_matrix(order: int) -> Array:
    return build_dft_matrix(2 * np.arange(order + 1), _compute_angles())


def _compute_frequencies(extra_octave_count: int) -> Array:
    transition_frequency = _TRANSITION_FREQUENCY / 2**extra_octave_count
    frequency_count = _FREQUENCY_COUNT + _SAMPLES_PER_OCTAVE * extra_octave_count
    sinh_arguments = np.linspace(0, np.arcsinh(_MAX_FREQUENCY / transition_frequency), frequency_count)
    frequencies: Array = transition_frequency * np.sinh(sinh_arguments)
    return frequencies


def _compute_log_radii(extra_octave_count: int) -> Array:
    radius_count = _RADIUS_COUNT + _SAMPLES_PER_OCTAVE * extra_octave_count
    return np.linspace(np.log(_MIN_FREQUENCY / 2**extra_octave_count), np.log(_MAX_FREQUENCY), radius_count)


def _compute_angles() -> Array:
    """Return angles in (0, π), because the power spectrum of a real image has period π."""
    return (np.arange(_ANGLE_COUNT) + 0.5) * np.pi / _ANGLE_COUNT


def _build_log_polar_taps(extra_octave_count: int) -> Taps:
    radii = np.exp(_compute_log_radii(extra_octave_count))[:, None]
    angles = _compute_angles()
    column_frequencies = _compute_frequencies(extra_octave_count)
    negative_frequencies = -column_frequencies[:0:-1]
    row_frequencies = np.concatenate([negative_frequencies, column_frequencies])
    rows = np.interp(-radii * np.cos(angles), row_frequencies, np.arange(len(row_frequencies)))
    columns = np.interp(radii * np.sin(angles), column_frequencies, np.arange(len(column_frequencies)))
    return build_bilinear_taps(rows, columns, len(row_frequencies), len(column_frequencies))
