"""Finding duplicates that show the entire image: re-encoded, resized, stretched, mirrored or rotated by 90°.

Perceptual hashes propose the nearest neighbors of each image, and the pixels of its icon verify them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchsig.data.duplicates.components import Components, compute_ranks
from torchsig.data.duplicates.neighbors import Forest, Neighbors
from torchsig.data.duplicates.summaries import stack_images
from torchsig.data.duplicates.verification import (
    CONCLUSIVE_CELL_COUNT,
    MIN_COVERAGE,
    Verification,
    estimate_baseline,
    verify_pairs,
)
from torchsig.types import Array

# The last neighbor is no candidate, and only provides a scale of distance.
_NEIGHBOR_COUNT = 3
# The distance between the hashes of random photographs. The nearest distinct photograph is at about 0.4.
_UNRELATED_DISTANCE = 0.53
_MAX_RADIUS = 0.335
# The probability that a distinct image is within the radius of another image.
_FALSE_MATCH_RATE = 5e-4
_MAX_RADIUS_RATIO = 0.86
# At a smaller distance, quantization error makes duplicates indistinguishable from distinct images.
_MIN_DISTINCT_DISTANCE = 0.02
# Distinct images are at least at this factor times this quantile of the distances to a sample of the data set.
_SCALE_FACTOR = 0.4
_SCALE_QUANTILE = 1 / 6
_SCALE_SAMPLE_SIZE = 128
# The agreement that suffices for images with little detail, if their hashes are not close by chance.
_CLOSE_PAIR_CELL_COUNT = 2
# A component that is this many times smaller than its neighbor in the same class may consist of degraded copies.
_FRAGMENT_SIZE_RATIO = 3
_FRAGMENT_COVERAGE = 0.55
_CANDIDATES_PER_COMPONENT = 16
_BATCH_SIZE = 64


class _Candidates(NamedTuple):
    """The pairs to verify by ascending distance, and the ``(P,)`` masks that describe them.

    Args:
        pairs: The ``(P, 2)`` image indices.
        is_close: Whether the hashes are closer than distinct images of the class are likely to be.
        is_isolated: Whether the hashes are far closer to each other than to their other neighbors.
        is_fragment: Whether one component is much larger than the other, and the images have the same class.
    """

    pairs: Array
    is_close: Array
    is_isolated: Array
    is_fragment: Array


def merge_aligned_duplicates(
    forest: Forest, icons: Sequence[Array], class_indices: Array, components: Components
) -> Array:
    """Merge the ``components`` of duplicates, and return the ``(N,)`` radius of each hash in ``forest``."""
    image_indices = np.arange(len(icons))
    baseline = estimate_baseline(icons)
    min_scales = _estimate_min_scales(forest.points)
    is_query = np.ones(len(icons), bool)
    distances = np.empty((len(icons), _NEIGHBOR_COUNT), np.float32)
    # Each round searches outside the components of the previous round, so the number of duplicates has no limit.
    while is_query.any():
        labels = components.get_labels(image_indices)
        neighbors = forest.find_neighbors(labels, is_query, _NEIGHBOR_COUNT)
        distances[is_query] = neighbors.distances[is_query]
        candidates = _select_candidates(neighbors, distances, min_scales, labels, class_indices)
        for start in range(0, len(candidates.pairs), _BATCH_SIZE):
            indices = start + np.flatnonzero(components.find_unconnected_pairs(candidates.pairs[start:][:_BATCH_SIZE]))
            if len(indices):
                batch = _Candidates(*(values[indices] for values in candidates))
                components.merge_pairs(batch.pairs[_find_matches(batch, _verify_icons(icons, batch.pairs, baseline))])
        is_query = components.find_changed_images(image_indices, labels)
    return _compute_radii(distances[:, 0], _estimate_radius_ratios(distances, class_indices))


def _estimate_min_scales(points: Tensor) -> Array:
    """Return a lower bound of each hash's distance to distinct images, in case all its neighbors are duplicates."""
    sample = points[np.random.default_rng(0).permutation(len(points))[:_SCALE_SAMPLE_SIZE]]
    rank = int(_SCALE_QUANTILE * len(sample))
    quantiles = [np.partition(torch.cdist(batch, sample).numpy(), rank)[:, rank].copy() for batch in points.split(4096)]
    return np.asarray(_SCALE_FACTOR * np.concatenate(quantiles))


def _estimate_radius_ratios(distances: Array, class_indices: Array) -> Array:
    """Return the ``(N,)`` fraction of a neighbor's distance within which a distinct image is unlikely.

    Among hashes of intrinsic dimension D, a distinct image is closer than the fraction r with the probability r ** D.
    D is about 50 for photographs, and about 3 for a class of simple shapes that differ only in size and position.
    """
    import pandas as pd

    # The log ratio of the distances of the neighbors k + 1 and k is exponential, with the median log(2) / (k D).
    log_ratios = np.diff(np.log(distances.clip(1e-3, 1))) * np.arange(1, _NEIGHBOR_COUNT) / np.log(2)
    # The gap between duplicates and distinct images can inflate one of the two estimates.
    inverse_dimensions = pd.DataFrame(log_ratios).groupby(class_indices).median().to_numpy().min(1)[class_indices]
    return np.asarray((_FALSE_MATCH_RATE**inverse_dimensions).clip(1e-3, _MAX_RADIUS_RATIO))


def _select_candidates(
    neighbors: Neighbors, distances: Array, min_scales: Array, labels: Array, class_indices: Array
) -> _Candidates:
    """Select among ``neighbors``, given the neighbor ``distances`` and the component ``labels`` of all images."""
    component_sizes = np.bincount(labels)[labels]
    # A distant neighbor is worth a verification only if it has duplicates, and is therefore likely to have more.
    larger_sizes = np.maximum(component_sizes[:, None], component_sizes[neighbors.indices])
    max_distances = np.where(larger_sizes > 1, np.inf, _MAX_RADIUS)
    query_indices, ranks = np.nonzero((neighbors.distances < max_distances)[:, :-1])
    positions = neighbors.distances[query_indices, ranks].argsort(kind="stable")
    positions = positions[compute_ranks(labels[query_indices[positions]]) < _CANDIDATES_PER_COMPONENT]
    query_indices, ranks = query_indices[positions], ranks[positions]
    pairs = np.column_stack([query_indices, neighbors.indices[query_indices, ranks]])
    pair_distances = neighbors.distances[query_indices, ranks]

    radius_ratios = _estimate_radius_ratios(distances, class_indices)
    smaller_sizes, larger_sizes = np.sort(component_sizes[pairs]).T
    has_equal_classes = class_indices[pairs[:, 0]] == class_indices[pairs[:, 1]]
    return _Candidates(
        pairs,
        is_close=pair_distances < radius_ratios[query_indices] * _UNRELATED_DISTANCE,
        is_isolated=pair_distances
        < _compute_radii(np.maximum(distances[:, -1], min_scales), radius_ratios)[pairs].min(1),
        is_fragment=has_equal_classes & (larger_sizes >= _FRAGMENT_SIZE_RATIO * (smaller_sizes + 1)),
    )


def _find_matches(candidates: _Candidates, verification: Verification) -> Array:
    """Return the mask of duplicates. The less likely a pair is by chance, the less evidence its pixels must add."""
    min_cell_counts = np.where(candidates.is_close, _CLOSE_PAIR_CELL_COUNT, CONCLUSIVE_CELL_COUNT)
    has_evidence = candidates.is_isolated | (verification.matching_cell_counts > min_cell_counts)
    is_degraded_copy = candidates.is_fragment & (verification.coverages > _FRAGMENT_COVERAGE)
    return np.asarray((has_evidence & (verification.coverages > MIN_COVERAGE)) | is_degraded_copy)


def _compute_radii(distinct_distances: Array, radius_ratios: Array) -> Array:
    radii = (radius_ratios * distinct_distances).clip(max=_MAX_RADIUS)
    return np.where(distinct_distances > _MIN_DISTINCT_DISTANCE, radii, 0).astype(np.float32)


def _verify_icons(icons: Sequence[Array], pairs: Array, baseline: Tensor) -> Verification:
    """Verify each of the ``(P, 2)`` ``pairs`` in the best of the 8 orientations of its second icon."""
    first_icons, second_icons = (stack_images(icons, indices) for indices in pairs.T)
    size = first_icons.shape[1]
    # The sign of the Laplacian gives each pixel the same weight, whatever its contrast.
    first_signs, second_signs = (_compute_laplacian(images).sign() for images in (first_icons, second_icons))
    scores = torch.stack(
        [
            (first * second_signs.flip(dimensions)).sum((1, 2))
            for first in (first_signs, first_signs.mT.contiguous())
            for dimensions in ((), (1,), (2,), (1, 2))
        ]
    )
    pixel_indices = torch.arange(size * size).view(size, size)
    flipped_indices = [pixel_indices.flip(dimensions) for dimensions in ((), (0,), (1,), (0, 1))]
    orientations = torch.stack([*flipped_indices, *(indices.T for indices in flipped_indices)]).flatten(1)
    aligned_icons = second_icons.flatten(1).gather(1, orientations[scores.argmax(0)]).view_as(first_icons)
    return verify_pairs(first_icons, aligned_icons, baseline)


def _compute_laplacian(images: Tensor) -> Tensor:
    """Return the Laplacian of the inner pixels, with a step of 2 pixels that ignores most compression noise."""
    neighbor_sums = images[:, 4:, 2:-2] + images[:, :-4, 2:-2] + images[:, 2:-2, 4:] + images[:, 2:-2, :-4]
    return neighbor_sums - 4 * images[:, 2:-2, 2:-2]
