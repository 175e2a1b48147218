"""Log-polar sampling, which converts rotation and scaling to translation, and the Mellin magnitude."""

from typing import Any, Literal

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from torchsig.errors import InputError
from torchsig.functional.fourier import compute_full_magnitude
from torchsig.functional.masks import check_mask, fill_background
from torchsig.functional.primitives.bases import get_constant_tensor, specialize_value
from torchsig.functional.primitives.dynamic_sizes import run_size_specific
from torchsig.functional.primitives.options import check_integer, check_positive
from torchsig.functional.primitives.sampling import Taps, apply_taps, build_bilinear_taps
from torchsig.functional.tensors import (
    as_float,
    check_images,
    get_float_dtype,
    in_blocks,
    narrow_like,
    promote_float_dtype,
)
from torchsig.types import Array

CenterMode = Literal["image", "spectrum"]

MAX_SAMPLE_COUNT = 1 << 24


def compute_center(height: int, width: int, center_mode: CenterMode) -> tuple[float, float]:
    """Return the (row, column) of an image's center of rotation, or of the zero frequency of a shifted spectrum."""
    if center_mode == "image":
        return (height - 1) / 2, (width - 1) / 2
    if center_mode == "spectrum":
        return height // 2, width // 2
    raise InputError(f"centre must be 'image' or 'spectrum', got {center_mode!r}.")


def compute_inscribed_radius(height: int, width: int, center_mode: CenterMode) -> float:
    """Return the radius of the largest circle around ``compute_center`` that is within the pixel grid."""
    center_row, center_column = compute_center(height, width, center_mode)
    return min(height - 1 - center_row, width - 1 - center_column)


def compute_log_polar_offsets(angle_count: int, radius_count: int, min_radius: float, max_radius: float) -> Array:
    """Return the row and column offsets ``(2, angle_count, radius_count)`` of a grid that excludes ``max_radius``."""
    angles = 2 * np.pi * np.arange(angle_count)[:, None] / angle_count
    radii = min_radius * (max_radius / min_radius) ** (np.arange(radius_count) / radius_count)
    return np.stack([radii * np.sin(angles), radii * np.cos(angles)])


def log_polar(
    images: Tensor,
    angles: int = 128,
    radii: int = 128,
    min_radius: float = 1.0,
    max_radius: float | None = None,
    centre: CenterMode = "image",
    offset: Tensor | None = None,
) -> Tensor:
    """Sample images bilinearly on the grid of scikit-image's ``warp_polar(scaling="log")``, with zero padding.

    Row i and column j of the result are sampled at the (row, column) offset ``(r sin θ, r cos θ)`` from the center::

        θ = 2π i / angles        r = min_radius (max_radius / min_radius)^(j / radii)

    On screen, θ increases clockwise from the positive x axis. Rotating an image counterclockwise by 30° therefore
    shifts the result up by ``angles / 12`` rows, and enlarging it shifts the result to the right.

    Args:
        images: ``(..., C, H, W)``, ``uint8`` or floating point, with H, W ≥ 3.
        angles: The number of angles over 360°, which is the output height.
        radii: The number of radii, which is the output width.
        min_radius: The smallest radius in pixels.
        max_radius: The exclusive upper bound of the radii in pixels. The default is the inscribed radius.
        centre: ``"image"`` for the center ``((H-1)/2, (W-1)/2)``, or ``"spectrum"`` for ``(H//2, W//2)``.
        offset: A differentiable (row, column) translation ``(2,)`` of the center, in units of half the image size.

    Returns:
        Floating-point samples ``(..., C, angles, radii)``.
    """
    check_images(images, min_side=3)
    check_integer(1, angles=angles, radii=radii)
    if angles * radii > MAX_SAMPLE_COUNT:
        raise InputError(f"angles * radii must be at most {MAX_SAMPLE_COUNT:,}, got angles={angles}, radii={radii}.")
    output_shape = (*images.shape[:-2], angles, radii)
    options: dict[str, Any] = {
        "angles": angles,
        "radii": radii,
        "min_radius": min_radius,
        "max_radius": max_radius,
        "centre": centre,
    }
    return narrow_like(run_size_specific(_sample_log_polar, output_shape, images, offset=offset, **options), images)


def _sample_log_polar(
    images: Tensor,
    offset: Tensor | None,
    angles: int,
    radii: int,
    min_radius: float,
    max_radius: float | None,
    centre: CenterMode,
) -> Tensor:
    height, width = images.shape[-2:]
    if max_radius is None:
        max_radius = compute_inscribed_radius(specialize_value(height), specialize_value(width), centre)
    check_positive(min_radius=min_radius, max_radius=max_radius)
    if min_radius > max_radius:
        raise InputError(
            f"min_radius must not exceed max_radius, got min_radius={min_radius}, max_radius={max_radius}."
        )
    grid_arguments = (height, width, centre, angles, radii, min_radius, max_radius)
    if offset is None:
        return apply_taps(images, _build_log_polar_taps, *grid_arguments)
    # `grid_sample` expects coordinates in (x, y) order.
    grid_offset = offset.flip(0).to(get_float_dtype(images))
    grid = get_constant_tensor(_build_normalized_grid, *grid_arguments, like=images) + grid_offset

    def sample_block(planes: Tensor) -> Tensor:
        batch_grid = grid.expand(planes.shape[0], -1, -1, -1)
        single_channel_images = as_float(planes)[:, None]
        single_channel_samples = F.grid_sample(single_channel_images, batch_grid, align_corners=True)
        return single_channel_samples[:, 0]

    return in_blocks(sample_block, images, item_dims=2)


def mellin_magnitude(
    images: Tensor,
    angles: int = 128,
    radii: int = 128,
    min_radius: float = 1.0,
    max_radius: float | None = None,
    centre: CenterMode = "image",
    offset: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """Compute the Mellin magnitude ``|FFT(log_polar(images))|`` of each channel, with the zero frequency centered.

    The result is invariant to rotation around the center, and to scaling if the content remains in the radial range.
    For the output of ``fft_magnitude`` and ``centre="spectrum"``, the result is the Fourier–Mellin magnitude.

    Args:
        images: ``(..., C, H, W)``, ``uint8`` or floating point, with H, W ≥ 3.
        angles: The number of angles over 360°, which is the output height.
        radii: The number of radii, which is the output width.
        min_radius: The smallest radius in pixels.
        max_radius: The exclusive upper bound of the radii in pixels. The default is the inscribed radius.
        centre: ``"image"`` for the center ``((H-1)/2, (W-1)/2)``, or ``"spectrum"`` for ``(H//2, W//2)``.
        offset: A differentiable (row, column) translation ``(2,)`` of the center, in units of half the image size.
        mask: ``(..., 1, H, W)`` booleans or weights. Pixels outside the region are filled with its mean color.

    Returns:
        ``(..., C, angles, radii)`` in float32, or float64 for float64 input.
    """
    check_images(images, min_side=3)
    filled_images = promote_float_dtype(fill_background(images, check_mask(mask, images)))
    samples = log_polar(filled_images, angles, radii, min_radius, max_radius, centre, offset)
    return compute_full_magnitude(samples, shift=True)


def _compute_sample_coordinates(
    height: int,
    width: int,
    center_mode: CenterMode,
    angle_count: int,
    radius_count: int,
    min_radius: float,
    max_radius: float,
) -> Array:
    """Return the row and column coordinates ``(2, angle_count, radius_count)`` of the log-polar grid in pixels."""
    offsets = compute_log_polar_offsets(angle_count, radius_count, min_radius, max_radius)
    center = np.reshape(compute_center(height, width, center_mode), (2, 1, 1))
    return np.asarray(offsets + center)


def _build_log_polar_taps(height: int, width: int, *grid_options: Any) -> Taps:
    """Build bilinear taps at ``_compute_sample_coordinates(height, width, *grid_options)``."""
    rows, columns = _compute_sample_coordinates(height, width, *grid_options)
    return build_bilinear_taps(rows, columns, height, width)


def _build_normalized_grid(height: int, width: int, *grid_options: Any) -> Array:
    """Normalize ``_compute_sample_coordinates(height, width, *grid_options)`` to [-1, 1] for ``grid_sample``."""
    rows, columns = _compute_sample_coordinates(height, width, *grid_options)
    return np.stack([2 * columns / (width - 1) - 1, 2 * rows / (height - 1) - 1], axis=-1)
