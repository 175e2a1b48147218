"""Operations on partitions of images, each given as a nonnegative group index for every image."""

import numpy as np

from torchsig.data.groups.candidates import MISSING_CODE
from torchsig.types import Array


def merge_partitions(groups: Array, codes: Array) -> Array:
    """Return the partition in which images with the same element of ``groups`` or of ``codes`` are one group."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    has_code = codes != MISSING_CODE
    code_offset = int(groups.max()) + 1
    node_count = code_offset + int(codes.max()) + 1
    edges = (groups[has_code], code_offset + codes[has_code])
    _, components = connected_components(coo_array((np.ones(len(edges[0])), edges), (node_count,) * 2), directed=False)
    return np.asarray(components[groups], np.int64)


def count_groups(groups: Array) -> int:
    """Return the number of distinct elements of ``groups``."""
    return int(np.count_nonzero(np.bincount(groups)))


def count_class_groups(groups: Array, labels: Array) -> Array:
    """Return the number of groups that contain each of the class indices ``labels``."""
    class_count = int(labels.max()) + 1
    return np.bincount(np.unique(groups * class_count + labels) % class_count)


def compute_group_means(features: Array, groups: Array) -> Array:
    """Return the mean of the rows of ``features`` for each value of ``groups``."""
    sums = np.stack([np.bincount(groups, column) for column in features.T], 1)
    return np.asarray(sums / np.bincount(groups)[:, None])


def compute_largest_group_fractions(groups: Array, labels: Array) -> Array:
    """Return for each class the fraction of its images that are in its largest group."""
    class_sizes = np.bincount(labels)
    keys, counts = np.unique_counts(groups * len(class_sizes) + labels)
    largest_counts = np.zeros_like(class_sizes)
    np.maximum.at(largest_counts, keys % len(class_sizes), counts)
    return np.asarray(largest_counts / class_sizes)


def compute_class_agreement(codes: Array, labels: Array) -> float:
    """Return Cohen's kappa for two images with the same code having the same label: 1 if codes determine labels."""
    has_siblings = (codes != MISSING_CODE) & (np.bincount(codes + 1)[codes + 1] > 1)
    chance_rate = np.square(np.bincount(labels) / len(labels)).sum()
    if not has_siblings.any() or chance_rate == 1:
        return 0.0
    codes = codes[has_siblings].astype(np.int64)
    _, _, cell_indices, cell_sizes = np.unique_all(codes * (labels.max() + 1) + labels[has_siblings])
    rate = ((cell_sizes[cell_indices] - 1) / (np.bincount(codes)[codes] - 1)).mean()
    return float((rate - chance_rate) / (1 - chance_rate))
