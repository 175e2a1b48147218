"""The connected components that pairs of duplicates form."""

import numpy as np

from torchsig.types import Array


class Components:
    """A disjoint-set forest over ``image_count`` images.

    Attributes:
        pairs: The pairs of image indices that merged two components, each with the lower index first.
    """

    def __init__(self, image_count: int) -> None:
        from scipy.cluster.hierarchy import DisjointSet

        self._disjoint_set = DisjointSet(range(image_count))
        self.pairs: list[tuple[int, int]] = []

    def merge_pairs(self, pairs: Array) -> None:
        """Merge the components of each of the ``(P, 2)`` ``pairs`` of image indices."""
        for lower_index, upper_index in np.sort(pairs, axis=1).tolist():
            if self._disjoint_set.merge(lower_index, upper_index):
                self.pairs.append((lower_index, upper_index))

    def get_pairs(self) -> Array:
        """Return ``pairs`` as a ``(P, 2)`` array."""
        return np.array(self.pairs, np.int64).reshape(-1, 2)

    def get_labels(self, image_indices: Array) -> Array:
        """Return the index of the image that represents the component of each of ``image_indices``."""
        labels = [self._disjoint_set[index] for index in image_indices.ravel().tolist()]
        return np.array(labels, np.int64).reshape(image_indices.shape)

    def find_unconnected_pairs(self, pairs: Array) -> Array:
        """Return the mask of the ``(P, 2)`` ``pairs`` whose images are in different components."""
        labels = self.get_labels(pairs)
        return np.asarray(labels[:, 0] != labels[:, 1])

    def find_changed_images(self, image_indices: Array, previous_labels: Array) -> Array:
        """Return the mask of ``image_indices`` whose component has grown since it had ``previous_labels``."""
        labels = self.get_labels(image_indices)
        return np.isin(labels, labels[labels != previous_labels])


def compute_ranks(keys: Array) -> Array:
    """Return for each of the integer ``keys`` the number of equal keys that precede it."""
    sort_order = keys.argsort(kind="stable")
    sorted_keys = keys[sort_order]
    ranks = np.empty(len(keys), np.int64)
    ranks[sort_order] = np.arange(len(keys)) - sorted_keys.searchsorted(sorted_keys)
    return ranks
