"""Finding images that show a common area after any rotation, reflection or shift, and a moderate zoom.

Keypoints vote for a few candidates of each image, which are registered by keypoints and verified by pixels.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torchsig.data.duplicates.components import Components, compute_ranks
from torchsig.data.duplicates.keypoints import KEYPOINT_COUNT, Keypoints, detect_keypoints
from torchsig.data.duplicates.neighbors import Forest, Neighbors
from torchsig.data.duplicates.registration import register_keypoints, warp_thumbnails
from torchsig.data.duplicates.summaries import stack_images
from torchsig.data.duplicates.verification import CONCLUSIVE_CELL_COUNT, estimate_baseline, verify_pairs
from torchsig.types import Array

_TREE_COUNT = 2
_LEAF_SIZE = 512
# The number of candidates in one round of the search.
_CANDIDATES_PER_IMAGE = 2
_CANDIDATES_PER_COMPONENT = 16
_MAX_ROUND_COUNT = 16
_MIN_INLIER_COUNT = 4
_REGISTRATION_BATCH_SIZE = 128
_VERIFICATION_BATCH_SIZE = 16


def merge_overlapping_images(thumbnails: Sequence[Array], image_indices: Array, components: Components) -> None:
    """Merge the ``components`` of overlapping images. ``image_indices`` has the index of each of ``thumbnails``."""
    keypoints = detect_keypoints(thumbnails)
    descriptors = keypoints.descriptors.flatten(0, 1)
    forest = Forest(descriptors, descriptors.any(1).numpy(), _TREE_COUNT, _LEAF_SIZE)
    baseline = estimate_baseline(thumbnails)
    is_query = np.ones(len(thumbnails), bool)
    tried_keys = np.empty(0, np.int64)
    # Each round searches outside the components of the previous round, so the number of duplicates has no limit.
    for _ in range(_MAX_ROUND_COUNT):
        labels = components.get_labels(image_indices)
        neighbors = forest.find_neighbors(labels.repeat(KEYPOINT_COUNT), is_query.repeat(KEYPOINT_COUNT), 1)
        pair_keys = _select_candidates(neighbors, labels, tried_keys)
        tried_keys = np.concatenate([tried_keys, pair_keys])
        pairs = np.column_stack(np.divmod(pair_keys, len(thumbnails)))
        for start in range(0, len(pairs), _REGISTRATION_BATCH_SIZE):
            batch_pairs = pairs[start : start + _REGISTRATION_BATCH_SIZE]
            batch_pairs = batch_pairs[components.find_unconnected_pairs(image_indices[batch_pairs])]
            if len(batch_pairs):
                components.merge_pairs(image_indices[_select_matches(batch_pairs, thumbnails, keypoints, baseline)])
        is_query = components.find_changed_images(image_indices, labels)
        if not is_query.any():
            return


def measure_overlap_rate(first_thumbnails: Sequence[Array], second_thumbnails: Sequence[Array]) -> float:
    """Return the fraction of ``first_thumbnails`` that overlap the corresponding one of ``second_thumbnails``."""
    thumbnails = [*first_thumbnails, *second_thumbnails]
    pairs = np.arange(len(thumbnails)).reshape(2, -1).T
    return len(
        _select_matches(pairs, thumbnails, detect_keypoints(thumbnails), torch.zeros((), dtype=torch.float32))
    ) / len(pairs)


def _select_candidates(neighbors: Neighbors, labels: Array, tried_keys: Array) -> Array:
    """Return the new pairs with the most votes, in descending order, as ``lower_index * N + upper_index``."""
    image_count = len(labels)
    keypoint_indices = np.flatnonzero(np.isfinite(neighbors.distances[:, 0]))
    voting_pairs = np.sort([keypoint_indices, neighbors.indices[keypoint_indices, 0]], axis=0) // KEYPOINT_COUNT
    keys, key_indices = np.unique(voting_pairs[0] * image_count + voting_pairs[1], return_inverse=True)
    # The probability that unrelated unit vectors are close falls steeply with their distance.
    votes = np.bincount(key_indices, np.exp(-3 * neighbors.distances[keypoint_indices, 0]))
    keys = keys[np.argsort(-votes, kind="stable")]
    keys = keys[~np.isin(keys, tried_keys)]
    endpoints = np.column_stack(np.divmod(keys, image_count)).ravel()
    positions = np.flatnonzero(compute_ranks(endpoints) < _CANDIDATES_PER_IMAGE)
    positions = positions[compute_ranks(labels[endpoints[positions]]) < _CANDIDATES_PER_COMPONENT]
    return np.asarray(keys[np.unique(positions // 2)])


def _select_matches(pairs: Array, thumbnails: Sequence[Array], keypoints: Keypoints, baseline: Tensor) -> Array:
    """Return the ``(P, 2)`` ``pairs`` of ``thumbnails`` that show the same pixels after their registration."""
    is_match = np.zeros(len(pairs), bool)
    for transforms, inlier_counts in register_keypoints(keypoints, torch.from_numpy(pairs)):
        registered_indices = np.flatnonzero((inlier_counts.numpy() >= _MIN_INLIER_COUNT) & ~is_match)
        for start in range(0, len(registered_indices), _VERIFICATION_BATCH_SIZE):
            indices = registered_indices[start : start + _VERIFICATION_BATCH_SIZE]
            fixed, moving = (stack_images(thumbnails, column) for column in pairs[indices].T)
            verification = verify_pairs(fixed, warp_thumbnails(moving, transforms[indices]), baseline)
            is_match[indices] = verification.matching_cell_counts > CONCLUSIVE_CELL_COUNT
    return np.asarray(pairs[is_match])
