"""Measuring whether two aligned gray images show the same pixels.

The images are compared in a grid of cells, each with its own contrast, so that a scale bar or a caption counts only by
its area. A cell is evidence only if its gradients agree in two directions, which excludes edges and stripes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from torchsig.data.duplicates.summaries import stack_images
from torchsig.types import Array

# The agreement in cells that proves a match by itself. Unrelated images reach about 1.5 at their best alignment.
CONCLUSIVE_CELL_COUNT = 5
# The number of cells along each axis.
_GRID_SIZE = 8
# The variance that is added to each gradient direction: a fraction of both variances, and the quantization noise.
_EDGE_REGULARIZATION = 0.15
_NOISE_VARIANCE = 0.1
# A match has at least this fraction of the possible agreement.
_MIN_AGREEMENT_FRACTION = 0.35
# A cell above this correlation is covered, as about a quarter of the cells of unrelated images are.
_MIN_CELL_CORRELATION = 0.2
# Different images with one caption have a lower coverage than this.
MIN_COVERAGE = 0.78
# Frames with a moving object can also have less, but more than half of their cells have this agreement.
_EQUAL_CELL_AGREEMENT = 0.15
# An alignment is unique if no shift beyond `_PEAK_RADIUS` pixels reaches this fraction of its phase correlation.
_MAX_SIDELOBE_RATIO = 0.35
_PEAK_RADIUS = 2
# The agreement by chance is estimated from one random pair for each image, within these bounds.
_BASELINE_PAIR_COUNT_BOUNDS = (32, 128)


class Verification(NamedTuple):
    """The ``(P,)`` results for P pairs.

    Args:
        matching_cell_counts: The agreement, summed over the cells. It is 0 unless the agreement is strong and
            widespread, and the alignment is unique.
        coverages: The fraction of the detail of both images that correlates, however weakly.
    """

    matching_cell_counts: Array
    coverages: Array


class _CellStatistics(NamedTuple):
    """The ``(P, _GRID_SIZE ** 2)`` statistics of the gradients of P pairs.

    Args:
        agreements: The product of the two canonical correlations.
        weights: The value that ``agreements`` would have for a perfect match. It is 0 for an edge or a flat cell.
        correlations: The correlation over both directions.
        mean_weights: The mean of each image's ``weights`` with itself, which is positive if either has detail.
    """

    agreements: Tensor
    weights: Tensor
    correlations: Tensor
    mean_weights: Tensor


def estimate_baseline(images: Sequence[Array]) -> Tensor:
    """Return the agreement from 0 to 1 of each cell between random ``images``, such as that of a fixed background."""
    generator = np.random.default_rng(0)
    pair_count = int(np.clip(len(images), *_BASELINE_PAIR_COUNT_BOUNDS))
    first_indices = generator.integers(len(images), size=pair_count)
    second_indices = (first_indices + generator.integers(1, max(2, len(images)), pair_count)) % len(images)
    gradients = _compute_gradients(stack_images(images, first_indices), stack_images(images, second_indices))
    cells = _compute_cell_statistics(*gradients)
    return (cells.agreements.sum(0) / cells.mean_weights.sum(0)).nan_to_num(0, 0, 0).clamp(0, 1)


def verify_pairs(first_images: Tensor, second_images: Tensor, baseline: Tensor) -> Verification:
    """Compare ``(P, S, S)`` float images from 0 to 255. Only agreement above ``baseline`` is evidence."""
    first_gradients, second_gradients = _compute_gradients(first_images, second_images)
    agreements, weights, correlations, mean_weights = _compute_cell_statistics(first_gradients, second_gradients)
    own_weights = mean_weights * (1 - baseline)
    coverages = (own_weights * (correlations > _MIN_CELL_CORRELATION)).sum(1) / own_weights.sum(1)
    is_widespread = (coverages > MIN_COVERAGE) | (agreements.median(1).values > _EQUAL_CELL_AGREEMENT)
    matching_cell_counts = (agreements - baseline * weights).sum(1)
    possible_cell_counts = (weights * (1 - baseline)).sum(1)
    is_match = is_widespread & (matching_cell_counts > _MIN_AGREEMENT_FRACTION * possible_cell_counts)
    if is_match.any():
        is_match[is_match.clone()] = _has_unique_alignment(first_gradients[is_match], second_gradients[is_match])
    return Verification((matching_cell_counts * is_match).numpy(), coverages.nan_to_num(0).numpy())


def _compute_gradients(first_images: Tensor, second_images: Tensor) -> tuple[Tensor, Tensor]:
    """Return ``(P, 2, S, S)`` gradients, which are 0 at the border and next to the fill value 0 in either image."""
    is_valid = (torch.minimum(first_images, second_images) > 0).float()
    is_valid = is_valid[:, 1:-1, 2:] * is_valid[:, 1:-1, :-2] * is_valid[:, 2:, 1:-1] * is_valid[:, :-2, 1:-1]
    gradients = []
    for images in (first_images, second_images):
        differences = [images[:, 1:-1, 2:] - images[:, 1:-1, :-2], images[:, 2:, 1:-1] - images[:, :-2, 1:-1]]
        gradients.append(F.pad(torch.stack(differences, 1) * is_valid[:, None], (1, 1, 1, 1)))
    return gradients[0], gradients[1]


def _compute_cell_statistics(first_gradients: Tensor, second_gradients: Tensor) -> _CellStatistics:
    cell_size = first_gradients.shape[2] // _GRID_SIZE
    gradients = torch.cat([first_gradients, second_gradients], 1)
    # With the cells as the last dimension, each sum over the pixels of a cell is vectorized.
    cells = gradients.view(-1, 4, _GRID_SIZE, cell_size, _GRID_SIZE, cell_size).permute(1, 0, 3, 5, 2, 4)
    cells = cells.reshape(4, -1, cell_size**2, _GRID_SIZE**2)
    first_x, first_y, second_x, second_y = (cells - cells.mean(2, keepdim=True)) / cell_size
    variances, determinants, regularized_determinants = [], [], []
    for x, y in ((first_x, first_y), (second_x, second_y)):
        xx, yy, xy = (x * x).sum(1), (y * y).sum(1), (x * y).sum(1)
        added_variances = _EDGE_REGULARIZATION * (xx + yy) + _NOISE_VARIANCE
        variances.append(xx + yy + _NOISE_VARIANCE)
        determinants.append((xx * yy - xy * xy).clamp(min=0))
        regularized_determinants.append((xx + added_variances) * (yy + added_variances) - xy * xy)
    xx, xy, yx, yy = ((first * second).sum(1) for first in (first_x, first_y) for second in (second_x, second_y))
    first_weights, second_weights = torch.stack(determinants) / torch.stack(regularized_determinants)
    return _CellStatistics(
        agreements=(xx * yy - xy * yx) * (regularized_determinants[0] * regularized_determinants[1]).rsqrt(),
        weights=(first_weights * second_weights).sqrt(),
        correlations=(xx + yy) * (variances[0] * variances[1]).rsqrt(),
        mean_weights=(first_weights + second_weights) / 2,
    )


def _has_unique_alignment(first_gradients: Tensor, second_gradients: Tensor) -> Tensor:
    """Return whether the phase correlation has one peak. Different samples of a periodic pattern have many."""
    cross_spectra = (torch.fft.rfft2(first_gradients) * torch.fft.rfft2(second_gradients).conj()).sum(1)
    magnitudes = (cross_spectra.real.square() + cross_spectra.imag.square()).sqrt()
    whitened_spectra = cross_spectra * (magnitudes + magnitudes.mean((1, 2), keepdim=True)).reciprocal()
    correlations = torch.fft.irfft2(whitened_spectra).roll((_PEAK_RADIUS, _PEAK_RADIUS), (1, 2))
    peak_regions = correlations[:, : 2 * _PEAK_RADIUS + 1, : 2 * _PEAK_RADIUS + 1]
    peaks = peak_regions.amax((1, 2))
    peak_regions.zero_()
    return torch.lt(correlations.amax((1, 2)), _MAX_SIDELOBE_RATIO * peaks)
