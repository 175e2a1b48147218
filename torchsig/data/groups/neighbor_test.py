"""The test of whether an image's nearest neighbor within its class is one of its siblings under a candidate."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from torchsig.data.groups.appearance import standardize_statistics
from torchsig.data.groups.candidates import MISSING_CODE
from torchsig.types import Array

SAMPLE_SIZE = 768
# A sample takes at least this many images of a value, and of a class, if there are as many.
MIN_SAMPLED_SIBLINGS = 16
MIN_SAMPLED_CLASS_SIZE = 64
# The length of the parts of the file order that a sample for runs consists of.
RUN_BLOCK_SIZE = 128


class NeighborAgreement(NamedTuple):
    """The result of one test.

    Attributes:
        log_p_value: The logarithm of the probability of at least this ``rate`` if the candidate is irrelevant.
        rate: The fraction of images whose nearest neighbor is a sibling, among the images that have siblings.
        chance_rate: That fraction for random neighbors.
        embedding_index: The embedding with the lowest p-value.
    """

    log_p_value: float = 0.0
    rate: float = 0.0
    chance_rate: float = 0.0
    embedding_index: int = 0

    @property
    def excess(self) -> float:
        """The rate on a scale where chance is 0 and always is 1."""
        return (self.rate - self.chance_rate) / (1 - self.chance_rate)

    def has_odds_ratio(self, min_ratio: float) -> bool:
        """Return whether the odds of a sibling as the neighbor are at least ``min_ratio`` times the odds by chance."""
        return self.rate * (1 - self.chance_rate) >= min_ratio * self.chance_rate * (1 - self.rate)


@dataclass(frozen=True)
class NeighborTest:
    """Tests candidates on the ``embeddings`` of images with the class indices ``labels``.

    The neighbor of an image is never from its own element of ``known_groups``, so a test measures only the
    similarity that a split by those groups would leave.
    """

    embeddings: list[Array]
    labels: Array

    def measure_ids(self, codes: Array, known_groups: Array) -> NeighborAgreement:
        """Test the hypothesis that images with equal ``codes`` are siblings."""
        indices = self._draw_sibling_sample(codes, known_groups)
        sampled_codes = codes[indices]
        is_sibling = (sampled_codes[:, None] == sampled_codes) & (sampled_codes != MISSING_CODE)
        return self._measure_agreement(indices, is_sibling, known_groups)

    def measure_order(
        self, positions: Array, window: int, known_groups: Array, splits: Array | None
    ) -> NeighborAgreement:
        """Test the hypothesis that images of a class whose ``positions`` are within ``window`` are siblings.

        With the predefined ``splits``, only the neighbors in another split count.
        """
        block_priorities = self._shuffled_indices[positions // RUN_BLOCK_SIZE]
        indices = np.argsort(block_priorities, kind="stable")[:SAMPLE_SIZE]
        sampled_positions, labels = positions[indices].astype(np.int32), self.labels[indices]
        is_sibling = (np.abs(sampled_positions[:, None] - sampled_positions) <= window) & (labels[:, None] == labels)
        return self._measure_agreement(indices, is_sibling, known_groups, splits)

    def stratify_by(self, codes: Array) -> NeighborTest:
        """Return the test in which a neighbor must have the same code, as well as the same class."""
        strata = self.labels * (codes.max() + 2) + codes - MISSING_CODE
        return NeighborTest(self.embeddings, np.unique_inverse(strata).inverse_indices)

    @cached_property
    def _shuffled_indices(self) -> Array:
        return np.random.default_rng(0).permutation(len(self.labels))

    def _draw_sibling_sample(self, codes: Array, known_groups: Array) -> Array:
        """Draw at most ``SAMPLE_SIZE`` images, preferring sets of siblings that span several known groups."""
        indices = self._shuffled_indices
        # The last element, which MISSING_CODE indexes, is reset below.
        any_group = np.zeros(codes.max() + 2, known_groups.dtype)
        any_group[codes] = known_groups
        spans_groups = np.zeros(len(any_group), bool)
        spans_groups[codes[any_group[codes] != known_groups]] = True
        spans_groups[MISSING_CODE] = False
        sibling_indices = indices[spans_groups[codes[indices]]]
        if not len(sibling_indices):
            return sibling_indices
        if len(indices) <= SAMPLE_SIZE:
            return indices

        # With few images of each class, every neighbor would be a sibling.
        class_sizes = np.bincount(self.labels[sibling_indices], minlength=self.labels.max() + 1)
        shuffled_classes = np.random.default_rng(0).permutation(np.flatnonzero(class_sizes))
        quotas = class_sizes[shuffled_classes].clip(max=MIN_SAMPLED_CLASS_SIZE)
        is_in_sampled_class = np.isin(self.labels, shuffled_classes[quotas.cumsum() - quotas < SAMPLE_SIZE])
        sibling_indices = sibling_indices[is_in_sampled_class[sibling_indices]]

        value_priorities = np.random.default_rng(0).permutation(len(any_group))[codes[sibling_indices]]
        order = np.argsort(value_priorities, kind="stable")
        ranks = np.arange(len(order)) - np.searchsorted(value_priorities[order], value_priorities[order])
        max_sibling_count = max(MIN_SAMPLED_SIBLINGS, SAMPLE_SIZE // int(np.count_nonzero(ranks == 0)))
        other_indices = indices[is_in_sampled_class[indices] & ~spans_groups[codes[indices]]]
        return np.concatenate([sibling_indices[order[ranks < max_sibling_count]], other_indices])[:SAMPLE_SIZE]

    def _measure_agreement(
        self, indices: Array, is_sibling: Array, known_groups: Array, splits: Array | None = None
    ) -> NeighborAgreement:
        """Test the ``(M, M)`` relation ``is_sibling`` among the images at ``indices``."""
        labels, groups = self.labels[indices], known_groups[indices]
        is_allowed = groups[:, None] != groups
        if splits is not None:
            is_allowed &= splits[indices, None] != splits[indices]
        is_sibling = is_sibling & is_allowed
        if not is_sibling.any():
            return NeighborAgreement()
        # An image whose siblings are all in other classes searches one of those classes.
        has_class_sibling = (is_sibling & (labels[:, None] == labels)).any(1)
        is_allowed &= np.where(has_class_sibling, labels, labels[is_sibling.argmax(1)])[:, None] == labels
        chance_rates = np.count_nonzero(is_sibling & is_allowed, 1) / np.count_nonzero(is_allowed, 1).clip(1)
        queries = np.flatnonzero((chance_rates > 0) & (chance_rates < 1))
        if not len(queries):
            return NeighborAgreement()

        chance_rate = float(chance_rates[queries].mean())
        penalties = np.where(is_allowed[queries], np.float32(0), np.float32(np.inf))
        agreements = []
        for embedding_index, embedding in enumerate(self.embeddings):
            neighbors = _find_nearest_points(embedding[indices], queries, penalties)
            rate = float(is_sibling[queries, neighbors].mean())
            trial_count = _count_independent_trials(groups[queries], groups[neighbors])
            log_p_value = _compute_log_binomial_tail(rate * trial_count, trial_count, chance_rate)
            log_p_value += math.log(len(self.embeddings))
            agreements.append(NeighborAgreement(log_p_value, rate, chance_rate, embedding_index))
        return min(agreements)


def measure_held_out_recall(features: Array, labels: Array, groups: Array) -> float:
    """Return the fraction of a sample of images whose nearest image outside their group has the same label.

    A class with one group cannot be held out and is not counted. Without any other class the result is 1.
    """
    indices = np.random.default_rng(0).permutation(len(labels))[:SAMPLE_SIZE]
    labels, groups = labels[indices], groups[indices]
    is_allowed = groups[:, None] != groups
    queries = np.flatnonzero((is_allowed & (labels[:, None] == labels)).any(1))
    points = standardize_statistics(features[indices])
    neighbors = _find_nearest_points(points, queries, np.where(is_allowed[queries], 0, np.inf))
    return float((labels[neighbors] == labels[queries]).mean()) if len(queries) else 1.0


def _find_nearest_points(points: Array, queries: Array, penalties: Array) -> Array:
    """Return the nearest of M ``points`` to each of Q ``queries``, after adding the ``(Q, M)`` ``penalties``."""
    return np.asarray((penalties + np.square(points).sum(1) - 2 * points[queries] @ points.T).argmin(1))


def _count_independent_trials(query_groups: Array, neighbor_groups: Array) -> float:
    """Return Kish's effective sample size, since mutual neighbors, and the queries of one group, are one trial."""
    pair_keys = (np.minimum(query_groups, neighbor_groups).astype(np.int64) << 32) + np.maximum(
        query_groups, neighbor_groups
    )
    squared_sizes = [np.square(np.unique_counts(keys).counts).sum() for keys in (pair_keys, query_groups)]
    return float(len(query_groups) ** 2 / max(squared_sizes))


def _compute_log_binomial_tail(hit_count: float, trial_count: float, chance_rate: float) -> float:
    """Return the log probability of at least ``hit_count`` hits. Where that underflows, return Chernoff's bound."""
    from scipy.special import betainc, rel_entr

    if hit_count <= trial_count * chance_rate:
        return 0.0
    if probability := betainc(hit_count, trial_count - hit_count + 1, chance_rate):
        return math.log(probability)
    rate = hit_count / trial_count
    return float(-trial_count * (rel_entr(rate, chance_rate) + rel_entr(1 - rate, 1 - chance_rate)))
