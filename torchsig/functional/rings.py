"""Hilbert ring pooling: the moduli of angular harmonics summed over rings, which are invariant to rotation."""

import math
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from torchsig.errors import InputError
from torchsig.functional.masks import check_mask, fill_background
from torchsig.functional.polar import CenterMode, compute_center, compute_inscribed_radius
from torchsig.functional.primitives.dynamic_sizes import run_size_specific
from torchsig.functional.primitives.options import check_integer, check_positive
from torchsig.functional.primitives.sampling import Taps, apply_taps, build_pooling_taps
from torchsig.functional.tensors import (
    check_images,
    compute_exact_matmul,
    disable_autocast,
    get_float_dtype,
    get_widest_dtype,
    modulus,
    narrow_like,
)

Spacing = Literal["linear", "log"]

MAX_RINGS = 4096
MAX_HARMONIC = 64
# The ratio of the largest radius to the smallest radius with logarithmic spacing, in the limit of many rings.
_LOG_RADIUS_RATIO = 32
# The sum over a white disc of this diameter overflows float16.
_FLOAT16_OVERFLOW_DIAMETER = 289


def ring_radii(rings: int, spacing: Spacing = "linear", device: torch.device | str = "cpu") -> Tensor:
    """Compute the outer radii of concentric rings for ``hilbert_ring_pool``.

    For k from 1 to K, the radius is ``k / K`` with linear spacing and ``32^(k/K - 1)`` with logarithmic spacing.

    Args:
        rings: The number of rings K, from 1 to 4096.
        spacing: ``"linear"`` or ``"log"``.
        device: The device of the result.

    Returns:
        Increasing radii ``(K,)`` as fractions of the inscribed radius, in float64 on a CPU and otherwise float32.
    """
    check_integer(1, MAX_RINGS, rings=rings)
    if spacing not in ("linear", "log"):
        raise InputError(f"spacing must be 'linear' or 'log', got {spacing!r}.")
    fractions = torch.arange(1, rings + 1, dtype=get_widest_dtype(device), device=device) / rings
    return fractions if spacing == "linear" else _LOG_RADIUS_RATIO ** (fractions - 1)


def hilbert_ring_pool(
    images: Tensor,
    radii: Tensor,
    order: int = 0,
    softness: float = 0.5,
    centre: CenterMode = "image",
    mask: Tensor | None = None,
) -> Tensor:
    """Compute the modulus of each angular harmonic p on each ring k, ``y[k, p] = |Σ_{ring k} f exp(ipθ)|``.

    The result is invariant to rotation around the center. Harmonic 0 is the sum over the ring.

    Args:
        images: ``(..., C, H, W)``, ``uint8`` or floating point.
        radii: The increasing outer radii ``(K,)`` of the rings, as fractions of the inscribed radius. The result is
            differentiable with respect to them.
        order: The maximum harmonic p, from 0 to 64.
        softness: The width in pixels of the sigmoid transition between two rings.
        centre: ``"image"`` for the center ``((H-1)/2, (W-1)/2)``, or ``"spectrum"`` for ``(H//2, W//2)``.
        mask: ``(..., 1, H, W)`` booleans or weights. Pixels outside the region are filled with its mean color.

    Returns:
        ``(..., C, K, order + 1)``. For float16 input with H, W ≥ 289 the result is float32, to avoid overflow.
    """
    check_images(images, min_side=2)
    check_integer(0, MAX_HARMONIC, order=order)
    check_positive(softness=softness)
    filled_images = fill_background(images, check_mask(mask, images))
    output_shape = (*images.shape[:-2], radii.shape[0], order + 1)
    ring_features = run_size_specific(
        _pool_rings, output_shape, filled_images, radii, order=order, softness=softness, centre=centre
    )
    can_overflow = images.dtype == torch.float16 and min(images.shape[-2:]) >= _FLOAT16_OVERFLOW_DIAMETER
    return ring_features if can_overflow else narrow_like(ring_features, images)


def _pool_rings(images: Tensor, radii: Tensor, order: int, softness: float, centre: CenterMode) -> Tensor:
    height, width = images.shape[-2:]
    # Sum once over circles that are one pixel apart, so that `radii` only weights short radial profiles.
    radial_profiles = apply_taps(images, _build_circle_sum_taps, height, width, order, centre)
    with disable_autocast(images):
        circle_radii = torch.arange(radial_profiles.shape[-1], dtype=get_float_dtype(images), device=images.device)
        outer_radii = radii.to(circle_radii) * (compute_inscribed_radius(height, width, centre) + 0.5)
        disc_weights = torch.sigmoid((outer_radii[:, None] - circle_radii) / softness)
        ring_weights = disc_weights.diff(dim=0, prepend=torch.zeros_like(disc_weights[:1]))
        ring_sums = compute_exact_matmul(radial_profiles, ring_weights.T).mT
        cosine_sums = ring_sums[..., 1::2]
        sine_sums = ring_sums[..., 2::2]
        harmonic_moduli = modulus(cosine_sums, sine_sums)
        dc_sums = ring_sums[..., :1]
        return torch.cat([dc_sums.abs(), harmonic_moduli], dim=-1)


def _build_circle_sum_taps(height: int, width: int, order: int, center_mode: CenterMode) -> Taps:
    """Build taps with outputs ``(1 + 2 order, circles)``: the sum, then a cosine and a sine sum for each harmonic."""
    center = np.reshape(compute_center(height, width, center_mode), (2, 1))
    row_offsets, column_offsets = np.indices((height, width)).reshape(2, -1) - center
    pixel_radii = np.hypot(row_offsets, column_offsets)
    circle_count = math.ceil(compute_inscribed_radius(height, width, center_mode)) + 2
    # Each pixel contributes to its two nearest circles, with linear interpolation weights.
    circle_indices = np.floor(pixel_radii).astype(np.int64) + np.array([[0], [1]])
    interpolation_weights = 1 - np.abs(pixel_radii - circle_indices)
    is_in_range = (circle_indices < circle_count) & (pixel_radii < circle_count - 1)
    _neighbor_indices, pixel_indices = np.nonzero(is_in_range)
    taps = build_pooling_taps(
        circle_indices[is_in_range], pixel_indices, interpolation_weights[is_in_range], circle_count
    )

    angles = np.arctan2(row_offsets, column_offsets)[taps.index]
    # The angle of the center pixel is undefined, so that pixel contributes only to harmonic 0.
    is_off_center = pixel_radii[taps.index] > 0
    angular_weights = [np.ones_like(angles)]
    for harmonic in range(1, order + 1):
        angular_weights.append(np.cos(harmonic * angles) * is_off_center)
        angular_weights.append(np.sin(harmonic * angles) * is_off_center)
    weights = taps.weight * np.stack(angular_weights)
    return Taps(np.broadcast_to(taps.index, weights.shape), weights)
