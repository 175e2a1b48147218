"""Analysis of a photograph's layout from its log colors: the vignette, the background and the foreground object."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from torchsig.functional.grid import GridCoordinates, compute_weighted_mean, smooth_maps
from torchsig.functional.primitives.bases import get_constant_tensor
from torchsig.functional.primitives.operators import dispatch_kernel, register_operator
from torchsig.functional.primitives.products import compute_small_matmul
from torchsig.functional.tensors import as_float, compute_exact_bmm
from torchsig.types import Array

# Added before the logarithm, because values near black are mostly noise.
_BLACK_LEVEL = 8 / 255
_WEISZFELD_ITERATIONS = 3
# The lower bound of the color distances in Weiszfeld's iteration.
_MIN_COLOR_DISTANCE = 0.05
# The lower bound of the exponent of a Gaussian weight, so that sums of weights are positive.
_MIN_GAUSSIAN_EXPONENT = -20
# Gaussian windows on the radius, in grid coordinates.
_CENTER_SIGMA = 0.4
_FOREGROUND_SIGMA = 0.5
_BORDER_RADIUS = 0.9
_BORDER_SIGMA = 0.12
# The thresholds and slopes of the two sigmoids that detect a vignette.
_VIGNETTE_MAX_BRIGHTNESS = 0.3
_VIGNETTE_BRIGHTNESS_SLOPE = 30
_VIGNETTE_MIN_RADIUS = 0.6
_VIGNETTE_RADIUS_SLOPE = 20
# The smoothing of the vignette in grid steps, and the negative logarithm of the attenuation inside the vignette.
_VIGNETTE_SMOOTHING_SIGMA = 1.0
_VIGNETTE_ATTENUATION = 8
# Added to the squared color contrast, so that the centroid of a constant image is defined.
_CONTRAST_EPSILON = 1e-4


def compute_log_color(images: Tensor) -> Tensor:
    """Return the logarithm of ``images`` ``(N, C, H, W)``, in which a change of exposure is an additive constant.

    The curve is extended point-symmetrically to negative values. RGB is converted to luminance, red-green and
    yellow-blue.
    """
    values = as_float(images)
    if images.dtype == torch.uint8:
        offset_values = values.add_(_BLACK_LEVEL)
    else:
        positive_part = values.clamp(min=0).add_(_BLACK_LEVEL)
        offset_values = (positive_part / (positive_part - values)).mul_(_BLACK_LEVEL)
    log_images = dispatch_kernel(offset_values, torch.log, _compute_logarithms)
    if images.shape[1] != 3:
        return log_images
    opponent_matrix = get_constant_tensor(_build_opponent_matrix, like=log_images)
    return compute_small_matmul(opponent_matrix, log_images.flatten(2)).view(log_images.shape)


def _build_opponent_matrix() -> Array:
    luminance_weights = [1 / 3, 1 / 3, 1 / 3]
    red_green_weights = [1, -1, 0]
    yellow_blue_weights = [0.5, 0.5, -1]
    return np.array([luminance_weights, red_green_weights, yellow_blue_weights])


@register_operator("logarithms", "compute_logarithms")
def _compute_logarithms(values: Tensor) -> Tensor:
    return values.new_empty(values.shape)


def compute_gaussian_weights(distance: Tensor, sigma: float) -> Tensor:
    """Return ``exp(-distance² / 2 sigma²)``, with the exponent clamped to at least ``_MIN_GAUSSIAN_EXPONENT``."""
    return (distance.square() * (-0.5 / sigma**2)).clamp(min=_MIN_GAUSSIAN_EXPONENT).exp()


def compute_visible_coverage(color_maps: Tensor, coordinates: GridCoordinates) -> Tensor:
    """Return ``coordinates.coverage``, attenuated to almost 0 where the log ``color_maps`` have a black vignette.

    A vignette has a radius above 0.6 and less than 30% of the brightness of the center. These conditions exclude a
    dark central object and a uniformly dark image.
    """
    log_luminance = color_maps[:, :1]
    brightness = log_luminance.exp()
    center_weights = coordinates.coverage * compute_gaussian_weights(coordinates.radius, _CENTER_SIGMA)
    relative_brightness = brightness / compute_weighted_mean(brightness, center_weights)
    darkness_score = torch.sigmoid(_VIGNETTE_BRIGHTNESS_SLOPE * (_VIGNETTE_MAX_BRIGHTNESS - relative_brightness))
    periphery_score = torch.sigmoid(_VIGNETTE_RADIUS_SLOPE * (coordinates.radius - _VIGNETTE_MIN_RADIUS))
    vignette = darkness_score * periphery_score
    # Smoothing also excludes the edge of the vignette.
    smoothed_vignette = smooth_maps(vignette * coordinates.coverage, _VIGNETTE_SMOOTHING_SIGMA)
    return coordinates.coverage * torch.exp(-_VIGNETTE_ATTENUATION * smoothed_vignette)


def estimate_background_color(color_maps: Tensor, visible_coverage: Tensor, coordinates: GridCoordinates) -> Tensor:
    """Return the color ``(N, C, 1, 1)`` near the border: a smoothed geometric median, by Weiszfeld's iteration."""
    border_weights = visible_coverage * compute_gaussian_weights(coordinates.radius - _BORDER_RADIUS, _BORDER_SIGMA)
    log_luminance = color_maps[:, :1]
    border_weights = border_weights.expand_as(log_luminance).flatten(2)
    colors = color_maps.flatten(2).mT
    # In homogeneous coordinates, one product sums both the weighted colors and the weights. Separate means make the
    # default descriptor 2% slower on a batch, and round differently, which its whitening amplifies.
    points = F.pad(colors, (0, 1), value=1.0)
    # This offset in the last coordinate is the lower bound of each distance.
    offset_points = F.pad(colors, (0, 1), value=1.0 + _MIN_COLOR_DISTANCE)
    weighted_sums = compute_exact_bmm(border_weights, points)
    for _ in range(_WEISZFELD_ITERATIONS):
        total_weight = weighted_sums[..., -1:]
        differences = torch.addcdiv(offset_points, weighted_sums, total_weight, value=-1)
        distances = torch.linalg.vector_norm(differences, dim=2)
        weighted_sums = compute_exact_bmm(border_weights / distances[:, None], points)
    color_sums = weighted_sums[..., :-1]
    total_weight = weighted_sums[..., -1:]
    median_color = color_sums / total_weight
    return median_color.mT[..., None]


def compute_foreground_centroid(
    color_maps: Tensor, visible_coverage: Tensor, coordinates: GridCoordinates, image_coordinates: GridCoordinates
) -> tuple[Tensor, Tensor]:
    """Return ``x`` and ``y`` ``(N, 1, 1, 1)``, in ``image_coordinates``, of the centroid of the color contrast."""
    background_color = estimate_background_color(color_maps, visible_coverage, coordinates)
    contrast = (color_maps - background_color).square().sum(1, keepdim=True) + _CONTRAST_EPSILON
    weights = contrast * visible_coverage * compute_gaussian_weights(coordinates.radius, _FOREGROUND_SIGMA)
    return compute_weighted_mean(image_coordinates.x, weights), compute_weighted_mean(image_coordinates.y, weights)


def magnify_images(images: Tensor, x: Tensor, y: Tensor, zoom: float) -> Tensor:
    """Magnify floating-point ``images`` ``(N, C, H, W)`` about ``(x, y)`` in grid coordinates, at the same size."""
    unit_length = (images.shape[-2] * images.shape[-1]) ** 0.5 / 2
    transposed_images = _magnify_vertical_axis(images, y * unit_length, zoom).mT.contiguous()
    return _magnify_vertical_axis(transposed_images, x * unit_length, zoom).mT


def _magnify_vertical_axis(images: Tensor, offset: Tensor, zoom: float) -> Tensor:
    """Interpolate the rows linearly about ``offset`` pixels from the center, with reflection padding."""
    last_row = images.shape[-2] - 1
    output_rows = torch.arange(last_row + 1, dtype=images.dtype, device=images.device)[:, None]
    source_rows = last_row / 2 + offset + (output_rows - last_row / 2) / zoom
    reflected_rows = last_row - (last_row - source_rows.abs()).abs()
    upper_indices = reflected_rows.detach().long().clamp(0, last_row - 1)
    upper_values = images.gather(2, upper_indices.expand_as(images))
    lower_values = images.gather(2, (upper_indices + 1).expand_as(images))
    return torch.lerp(upper_values, lower_values, reflected_rows - upper_indices)
