"""The coarse grid on which local features are sampled. It is centered, so that mirroring an image mirrors its grid."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchsig.functional.primitives.banks import FilterTerm, apply_filter_bank
from torchsig.functional.primitives.bases import get_constant_tensor, get_constant_tensors
from torchsig.functional.primitives.separable import resample_planes
from torchsig.types import Array

DEFAULT_STEP = 8
# The minimum and maximum point count along the shorter edge. The maximum bounds the cost of pooling a large image.
DEFAULT_GRID_LIMITS = (2, 128)
# In grid steps. With this sigma, a pixel's total weight is nearly independent of its position between two points.
_AVERAGING_SIGMA = 0.375
# The lower bound of the standard deviation of the averaging Gaussian, in pixels.
_MIN_PIXEL_SIGMA = 0.85
# Truncating the Gaussian at this exponent excludes subnormal numbers, which are slow, from the matrix product.
_MAX_GAUSSIAN_EXPONENT = 12
# The coverage of a point outside the mask, so that the means over an empty mask are finite.
_MIN_COVERAGE = 1e-12
# Binomial low-pass filters. The even filter is padded to the length of the odd filter.
_EVEN_BINOMIAL_TAPS = np.array([0, 1, 3, 3, 1]) / 8
_ODD_BINOMIAL_TAPS = np.array([1, 4, 6, 4, 1]) / 16


class GridCoordinates(NamedTuple):
    """The position of each grid point in a region, and the fraction of its cell that the region covers.

    All fields are ``(N or 1, 1, H, W)``. The origin is the region's centroid, and a square with the region's area
    extends from -1 to 1.
    """

    x: Tensor
    y: Tensor
    radius: Tensor
    coverage: Tensor


def compute_grid_shape(height: int, width: int, step: int, limits: Sequence[int]) -> tuple[int, int]:
    """Return the grid shape for a spacing of about ``step`` pixels. ``limits`` bounds its shorter dimension."""
    min_point_count, max_point_count = limits
    shorter_edge = min(height, width)
    point_count = min(max(shorter_edge // step, min_point_count), max_point_count)
    return height * point_count // shorter_edge, width * point_count // shorter_edge


def compute_grid_coordinates(maps: Tensor, mask: Tensor | None = None) -> GridCoordinates:
    """Return the coordinates of the points of ``maps`` ``(N, C, H, W)`` in the image, or in a pixel-level ``mask``."""
    x, y, radius, ones = get_constant_tensor(_build_image_coordinates, *maps.shape[-2:], like=maps).unbind()
    if mask is None:
        return GridCoordinates(x, y, radius, ones)
    coverage = average_onto_grid(mask, maps.shape[-2:]) + _MIN_COVERAGE
    area_fraction = coverage.mean((2, 3), keepdim=True)
    unit_length = torch.where(area_fraction > 2 * _MIN_COVERAGE, area_fraction, 1.0).sqrt()
    x = (x - compute_weighted_mean(x, coverage)) / unit_length
    y = (y - compute_weighted_mean(y, coverage)) / unit_length
    return GridCoordinates(x, y, (x * x + y * y + _MIN_COVERAGE).sqrt(), coverage)


def compute_weighted_mean(maps: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted mean of ``maps`` ``(..., H, W)`` as ``(..., 1, 1)``."""
    return (maps * weights).sum((-2, -1), keepdim=True) / weights.sum((-2, -1), keepdim=True)


def average_onto_grid(planes: Tensor, grid_shape: Sequence[int], sigma: float = _AVERAGING_SIGMA) -> Tensor:
    """Return the Gaussian mean of ``planes`` ``(..., H, W)`` around each grid point. ``sigma`` is in grid steps."""
    vertical_matrix, horizontal_matrix = get_averaging_matrices(planes, grid_shape, sigma)
    return resample_planes(planes, vertical_matrix, horizontal_matrix)


def get_averaging_matrices(
    planes: Tensor, grid_shape: Sequence[int], sigma: float = _AVERAGING_SIGMA
) -> tuple[Tensor, ...]:
    """Return the vertical and the horizontal resampling matrix of ``average_onto_grid``."""
    return get_constant_tensors(_build_averaging_matrices, *planes.shape[-2:], *grid_shape, sigma, like=planes)


def smooth_maps(maps: Tensor, sigma: float, coverage: Tensor | None = None) -> Tensor:
    """Apply a Gaussian filter of ``sigma`` grid steps to ``maps``, weighting each point by its ``coverage``."""
    if coverage is None:
        return average_onto_grid(maps, maps.shape[-2:], sigma)
    sums = smooth_maps(torch.cat([maps * coverage, coverage], dim=1), sigma)
    weighted_sums = sums[:, :-1]
    coverage_sums = sums[:, -1:]
    return weighted_sums / coverage_sums


def downsample_images(images: Tensor) -> Tensor:
    """Low-pass filter ``images`` ``(N, C, H, W)`` and subsample them by 2, symmetrically for odd and even sizes."""
    taps = get_constant_tensor(_build_binomial_taps, images.shape[-2] % 2, images.shape[-1] % 2, like=images)
    low_pass_terms = ((FilterTerm(horizontal=1, vertical=0),),)
    stride = 2
    padding_width = 2
    return apply_filter_bank(images, [taps], [low_pass_terms], stride, padding_width, "replicate").flatten(1, 3)


def _build_image_coordinates(height: int, width: int) -> Array:
    unit_length = np.sqrt(height * width)
    row_positions = np.arange(1 - height, height, 2) / unit_length
    column_positions = np.arange(1 - width, width, 2) / unit_length
    y, x = np.meshgrid(row_positions, column_positions, indexing="ij")
    coordinate_planes = np.stack([x, y, np.hypot(x, y), np.ones_like(x)])
    return coordinate_planes[:, None, None]


def _build_averaging_matrices(
    height: int, width: int, row_count: int, column_count: int, sigma: float
) -> tuple[Array, Array]:
    return _build_averaging_matrix(height, row_count, sigma), _build_averaging_matrix(width, column_count, sigma)


def _build_averaging_matrix(pixel_count: int, point_count: int, sigma: float) -> Array:
    step = pixel_count / point_count
    distances = np.arange(pixel_count)[:, None] + 0.5 - (np.arange(point_count) + 0.5) * step
    exponents = 0.5 * (distances / max(sigma * step, _MIN_PIXEL_SIGMA)) ** 2
    weights = np.where(exponents < _MAX_GAUSSIAN_EXPONENT, np.exp(-exponents), 0)
    return np.asarray(weights / weights.sum(0)).T


def _build_binomial_taps(height_parity: int, width_parity: int) -> Array:
    """Return five taps centered on a pixel for an odd size, and four centered on its trailing edge for an even size."""
    vertical_taps = _ODD_BINOMIAL_TAPS if height_parity == 1 else _EVEN_BINOMIAL_TAPS
    horizontal_taps = _ODD_BINOMIAL_TAPS if width_parity == 1 else _EVEN_BINOMIAL_TAPS
    return np.stack([vertical_taps, horizontal_taps])
