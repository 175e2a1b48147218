"""Deciding whether the groups that the pixels show are enough for a split without leaks."""

from collections.abc import Sequence

import numpy as np

from torchsig.data.duplicates.components import Components
from torchsig.data.duplicates.search import DERIVED_ALIGNED_FRACTION, DERIVED_OVERLAP_FRACTION, DuplicateSearchResult
from torchsig.data.duplicates.surfaces import find_dominated_images
from torchsig.option_names import format_option
from torchsig.types import Array

# In a derived data set, a component with one image or this fraction of the median size is probably a missed match.
_FRAGMENT_FRACTION = 0.4
# A data set is also derived if most images are in components of this size, which only augmentation produces.
_MIN_AUGMENTED_COUNT = 10
# The fraction of the images that may leak.
_MAX_LEAKED_FRACTION = 0.05
# Fewer overlaps, such as a few repeated photographs in a small data set, are no evidence of how it was made.
_MIN_OVERLAP_COUNT = 10


def format_overlap_question(
    result: DuplicateSearchResult, id_groups: Array, names: Sequence[str], labels: Sequence[str]
) -> str | None:
    """Return a message that asks for group ids if many images overlap and their groups remain unknown, or None.

    Args:
        result: The result of ``find_duplicates`` for N images.
        id_groups: The group index of each image by its ids alone. Overlaps within such a group do not leak.
        names: The name of each image.
        labels: The class of each image.
    """
    if result.scene_pairs is not None:
        return _format_scene_question(result.scene_pairs, id_groups, names)
    if not result.searched_count or not len(result.pairs):
        return None
    image_count = len(id_groups)
    _, first_indices, group_indices = np.unique(id_groups, return_index=True, return_inverse=True)
    components = Components(image_count)
    components.merge_pairs(np.column_stack([first_indices[group_indices], np.arange(image_count)]))
    boundaries = [result.identical_count, len(result.pairs) - result.overlap_count]
    identical_pairs, aligned_pairs, overlap_pairs = np.split(result.pairs, boundaries)
    # Identical images are never missed, so they are no evidence of missed matches.
    components.merge_pairs(identical_pairs)
    certain_pair_count = len(components.pairs)
    components.merge_pairs(aligned_pairs)
    overlap_start = len(components.pairs)
    components.merge_pairs(overlap_pairs)
    duplicate_count = len(components.pairs) - certain_pair_count
    overlap_count = len(components.pairs) - overlap_start
    if duplicate_count < _MIN_OVERLAP_COUNT:
        return None

    component_labels = components.get_labels(np.arange(image_count))
    component_sizes = np.bincount(component_labels)[component_labels]
    unmatched_count = np.count_nonzero(component_sizes <= max(1, _FRAGMENT_FRACTION * np.median(component_sizes)))
    aligned_count = duplicate_count - overlap_count
    is_derived = overlap_count / DERIVED_OVERLAP_FRACTION + aligned_count / DERIVED_ALIGNED_FRACTION >= image_count
    is_derived |= 2 * duplicate_count >= image_count and int(np.median(component_sizes)) >= _MIN_AUGMENTED_COUNT
    # A pair is in the sample with the square of the probability that an image is.
    sampled_fraction = result.searched_count / image_count
    max_sampled_count = max(_MIN_OVERLAP_COUNT, _MAX_LEAKED_FRACTION * image_count * sampled_fraction**2)
    if sampled_fraction < 1 and overlap_count >= max_sampled_count:
        cause = f"Only {result.searched_count:,} of the {image_count:,} images were searched"
    elif is_derived and result.has_several_originals and unmatched_count > _MAX_LEAKED_FRACTION * image_count:
        cause = f"The pixels do not show the original of {unmatched_count:,} images"
    elif is_derived and len(find_dominated_images(np.unique_inverse(labels).inverse_indices, component_labels)):
        cause = "Most images of a class form one group"
    else:
        return None
    example = " and ".join(names[index] for index in components.pairs[-1])
    return (
        f"{duplicate_count:,} images show the same pixels as another image, such as {example}, as augmented copies, "
        f"video frames and overlapping patches do. {cause}, so a split would leak. Identify each image's original with "
        f"{format_option('data.group_pattern')} or {format_option('data.group_column')}. Without ids, use only the "
        f"originals, or pass {format_option('data.group_column', 'none')} to accept the leak."
    )


def _format_scene_question(pairs: Array, id_groups: Array, names: Sequence[str]) -> str | None:
    """Return a message that asks for regions, unless the overlapping ``pairs`` are within ``id_groups``."""
    pairs = pairs[np.not_equal(*id_groups[pairs].T)]
    if len(pairs) < _MIN_OVERLAP_COUNT:
        return None
    example = " and ".join(names[index] for index in pairs[0])
    return (
        f"The images are overlapping patches of one scene, such as {example}, and adjacent patches share their label, "
        f"so a random split would leak. Assign each patch to a large region of the scene with "
        f"{format_option('data.group_pattern')} or {format_option('data.group_column')}, or pass "
        f"{format_option('data.group_column', 'none')} to accept the leak."
    )
