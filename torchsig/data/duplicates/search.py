"""Finding the images that show the same pixels: identical images, aligned duplicates and overlapping images."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from torchsig.data.duplicates.aligned import merge_aligned_duplicates
from torchsig.data.duplicates.components import Components
from torchsig.data.duplicates.neighbors import Forest
from torchsig.data.duplicates.overlaps import merge_overlapping_images
from torchsig.data.duplicates.perceptual_hashes import HASH_SIZE, embed_hashes
from torchsig.data.duplicates.summaries import ImageSummary
from torchsig.data.duplicates.surfaces import GroupedImages
from torchsig.types import Array

TREE_COUNT = 8
LEAF_SIZE = 1024
# A data set was derived from fewer originals if its matches number these fractions of its images, or a mix of both.
# Aligned duplicates are rarely missed, so it takes more of them.
DERIVED_OVERLAP_FRACTION = 0.22
DERIVED_ALIGNED_FRACTION = 0.8
# An image is blank if its standard deviation is below this fraction of the median image's.
_BLANK_CONTRAST = 0.05


@dataclass(frozen=True)
class DuplicatePair:
    """The names and the labels of two images that are duplicates."""

    images: tuple[str, str]
    labels: tuple[str, str]

    @property
    def has_label_conflict(self) -> bool:
        """Whether the two labels differ."""
        return self.labels[0] != self.labels[1]


@dataclass(frozen=True, eq=False)
class PerceptualHashes:
    """The perceptual hashes of N images, with the thresholds that identify their duplicates.

    Args:
        values: The ``(N, HASH_SIZE)`` ``uint8`` hashes.
        radii: The ``(N,)`` distances below which another hash is a duplicate.
    """

    values: Array
    radii: Array

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, indices: Array) -> PerceptualHashes:
        return PerceptualHashes(self.values[indices], self.radii[indices])

    def __or__(self, operand: PerceptualHashes) -> PerceptualHashes:
        values, unique_indices = np.unique(np.concatenate([self.values, operand.values]), axis=0, return_index=True)
        return PerceptualHashes(values, np.concatenate([self.radii, operand.radii])[unique_indices])

    def match_duplicates(self, query_hashes: Array) -> Array:
        """Return an ``(M,)`` mask of the ``(M, HASH_SIZE)`` ``query_hashes`` that are duplicates of a stored hash."""
        is_query = np.arange(len(self) + len(query_hashes)) >= len(self)
        is_duplicate = np.zeros_like(is_query)
        forest = _build_forest(np.concatenate([self.values, query_hashes]))
        for query_indices, reference_indices, squared_distances in forest.iterate_leaf_distances(is_query, ~is_query):
            is_duplicate[query_indices] |= (squared_distances.clip(min=0) < self.radii[reference_indices] ** 2).any(1)
        return is_duplicate[len(self) :]


EMPTY_PERCEPTUAL_HASHES = PerceptualHashes(np.empty((0, HASH_SIZE), np.uint8), np.empty(0, np.float32))


class DuplicateSearchResult(NamedTuple):
    """The result of ``find_duplicates``.

    Args:
        perceptual_hashes: The hashes with their radii.
        pairs: The ``(P, 2)`` image indices of a minimal set of pairs that connects all duplicates, with the most
            similar pairs first.
        identical_count: The number of initial ``pairs`` whose pixels are equal.
        overlap_count: The number of final ``pairs`` that only the search for overlaps found.
        searched_count: The number of images that were searched for overlaps, or 0 if overlaps are not in ``pairs``.
        has_several_originals: Whether a class has several originals, whose images are alike even without an overlap.
        has_single_surfaces: Whether each class is part of one surface, so that overlaps are not in ``pairs``.
        scene_pairs: The overlaps in a scene with spatial labels, which are not in ``pairs``, or None.
    """

    perceptual_hashes: PerceptualHashes
    pairs: Array
    identical_count: int
    overlap_count: int = 0
    searched_count: int = 0
    has_several_originals: bool = False
    has_single_surfaces: bool = False
    scene_pairs: Array | None = None


def find_duplicates(
    summaries: Sequence[ImageSummary], pixel_hashes: Sequence[str], labels: Sequence[str], search_overlaps: bool = True
) -> DuplicateSearchResult:
    """Find the duplicates among N images in O(N log N) time.

    Args:
        summaries: The summary of each image.
        pixel_hashes: An exact hash of each image. Equal values also link constant images, whose hashes are zero.
        labels: The class of each image.
        search_overlaps: Whether to link images that show a common area after any rotation, shift or zoom.
    """
    components = Components(len(summaries))
    first_indices: dict[str, int] = {}
    original_indices = [first_indices.setdefault(pixel_hash, index) for index, pixel_hash in enumerate(pixel_hashes)]
    components.merge_pairs(np.column_stack([original_indices, np.arange(len(summaries))]))
    identical_count = len(components.pairs)

    hashes = np.stack([summary.perceptual_hash for summary in summaries])
    icons = [summary.icon for summary in summaries]
    _, class_indices = np.unique(labels, return_inverse=True)
    radii = merge_aligned_duplicates(_build_forest(hashes), icons, class_indices, components)
    statistics = np.stack([summary.statistics for summary in summaries]).astype(np.float64)
    if len(components.pairs) >= DERIVED_ALIGNED_FRACTION * len(summaries):
        components.merge_pairs(_pair_blank_images(statistics, class_indices))
    result = DuplicateSearchResult(PerceptualHashes(hashes, radii), components.get_pairs(), identical_count)
    thumbnail_by_index = {
        index: summary.thumbnail for index, summary in enumerate(summaries) if summary.thumbnail is not None
    }
    if not search_overlaps or len(thumbnail_by_index) < 2:
        return result

    searched_indices = np.array(list(thumbnail_by_index))
    thumbnails = list(thumbnail_by_index.values())
    merge_overlapping_images(thumbnails, searched_indices, components)
    images = GroupedImages(
        thumbnails,
        statistics=statistics[searched_indices],
        class_indices=np.unique_inverse(class_indices[searched_indices]).inverse_indices,
        component_labels=components.get_labels(searched_indices),
    )
    overlap_pairs = components.get_pairs()[len(result.pairs) :]
    if len(overlap_pairs) and images.are_classes_single_surfaces():
        has_spatial_labels = images.has_spatial_labels(searched_indices.searchsorted(overlap_pairs))
        return result._replace(has_single_surfaces=True, scene_pairs=overlap_pairs if has_spatial_labels else None)
    can_be_derived = len(components.pairs) >= DERIVED_OVERLAP_FRACTION * len(summaries)
    return result._replace(
        pairs=components.get_pairs(),
        overlap_count=len(overlap_pairs),
        searched_count=len(searched_indices),
        has_several_originals=can_be_derived and images.has_several_originals_per_class(),
    )


def _pair_blank_images(statistics: Array, class_indices: Array) -> Array:
    """Return pairs that connect the blank images of one class and intensity, such as overexposed copies."""
    means, deviations = statistics[:, 0], np.exp(statistics[:, 1])
    tolerance = _BLANK_CONTRAST * np.median(deviations)
    indices = np.lexsort((means, class_indices))
    indices = indices[deviations[indices] < tolerance]
    is_pair = (np.diff(class_indices[indices]) == 0) & (np.diff(means[indices]) < tolerance)
    return np.asarray(np.column_stack([indices[:-1], indices[1:]])[is_pair])


def _build_forest(hashes: Array) -> Forest:
    """Return the search index of ``hashes``, without the zero hashes of constant images."""
    return Forest(embed_hashes(hashes), hashes.any(1), TREE_COUNT, LEAF_SIZE)
