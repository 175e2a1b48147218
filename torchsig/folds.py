"""Stratified assignment of groups to folds, for data splits and for the cross-validation inside a head."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from torchsig.types import Array

# The range of the random factor that perturbs the size of each group before sorting.
_MIN_SIZE_FACTOR = 0.5
_MAX_SIZE_FACTOR = 1.5


class _AssignmentCost(NamedTuple):
    """The cost of adding a group to a fold. The fields are compared lexicographically."""

    violation_count: int
    relative_load: float
    fold_size: int


def count_groups_per_class(labels: Sequence[Any], groups: Array) -> Counter[Any]:
    """Return the number of distinct ``groups`` that contain each label, in sorted label order."""
    label_group_pairs = set(zip(labels, np.asarray(groups).tolist(), strict=True))
    return Counter(sorted(label for label, _ in label_group_pairs))


def assign_groups_to_folds(
    labels: Sequence[Any], groups: Array, fold_fractions: list[float], seed: int, *, cross_validation: bool
) -> Array:
    """Assign each group greedily to the fold with the fewest rows of its classes, relative to ``fold_fractions``.

    scikit-learn's ``StratifiedGroupKFold`` is also greedy, but is slow for many groups, supports only equal
    fractions, and can confine a class to a single fold.

    Args:
        labels: The class of each row.
        groups: ``(N,)`` group ids. The rows of a group are assigned to the same fold.
        fold_fractions: The target fraction of rows in each fold.
        seed: Randomizes the order in which groups are assigned.
        cross_validation: If true, each class occurs in at least two folds if the grouping permits.
            Otherwise each class occurs in fold 0, the training split.

    Returns:
        ``(N,)`` int64 fold indices.
    """
    row_groups = np.asarray(groups).tolist()
    group_label_counts: defaultdict[int, Counter[Any]] = defaultdict(Counter)
    for label, group in zip(labels, row_groups, strict=True):
        group_label_counts[group][label] += 1
    class_sizes = Counter(labels)
    unassigned_group_counts = count_groups_per_class(labels, groups)
    # Rounding by the mean group size instead of the current group's avoids a bias of small groups toward small folds.
    rounding_offsets = {label: class_sizes[label] / unassigned_group_counts[label] / 2 for label in class_sizes}
    fold_count = len(fold_fractions)
    class_fold_sizes = {label: [0] * fold_count for label in class_sizes}
    fold_sizes = [0] * fold_count

    def compute_cost(fold: int, label_counts: Counter[Any]) -> _AssignmentCost:
        violation_count = 0
        load = 0.0
        for label, row_count in label_counts.items():
            assigned_counts = class_fold_sizes[label]
            is_last_group = unassigned_group_counts[label] == 1
            if is_last_group and _violates_class_coverage(assigned_counts, fold, cross_validation):
                violation_count += 1
            load += (assigned_counts[fold] + rounding_offsets[label]) * row_count / class_sizes[label] ** 2
        return _AssignmentCost(violation_count, load / fold_fractions[fold], fold_sizes[fold])

    group_folds = {}
    for group in _sort_groups(group_label_counts, unassigned_group_counts, seed):
        label_counts = group_label_counts[group]
        costs = [compute_cost(fold, label_counts) for fold in range(fold_count)]
        best_fold = costs.index(min(costs))
        group_folds[group] = best_fold
        for label, row_count in label_counts.items():
            class_fold_sizes[label][best_fold] += row_count
            fold_sizes[best_fold] += row_count
            unassigned_group_counts[label] -= 1
    return np.array([group_folds[group] for group in row_groups], dtype=np.int64)


def _sort_groups(group_label_counts: dict[int, Counter[Any]], class_group_counts: Counter[Any], seed: int) -> list[int]:
    """Return the group ids with the most constrained first: by rarest class, then by randomly perturbed size."""
    generator = np.random.default_rng(seed)
    size_factors = generator.uniform(_MIN_SIZE_FACTOR, _MAX_SIZE_FACTOR, len(group_label_counts)).tolist()
    sort_keys = {}
    for (group, label_counts), size_factor in zip(group_label_counts.items(), size_factors, strict=True):
        min_group_count = min(class_group_counts[label] for label in label_counts)
        sort_keys[group] = (min_group_count, -label_counts.total() * size_factor)
    return sorted(sort_keys, key=lambda group: sort_keys[group])


def _violates_class_coverage(assigned_counts: list[int], fold: int, cross_validation: bool) -> bool:
    """Return whether adding a class's last group to ``fold`` leaves the class absent from a training split."""
    if cross_validation:
        return assigned_counts[fold] == sum(assigned_counts)
    return fold > 0 and assigned_counts[0] == 0
