"""Stratified, grouped folds for the cross-validation inside a head's ``fit``."""

import torch
from torch import Tensor

from torchsig.folds import assign_groups_to_folds
from torchsig.randomness import get_generator

VALIDATION_FOLD_COUNT = 4
# The fold index of a row that is never held out.
TRAIN_ONLY_FOLD = -1
_SEED_LIMIT = 1 << 31


def draw_seed() -> int:
    """Draw a 31-bit seed from the current random number generator."""
    return int(torch.randint(_SEED_LIMIT, (), generator=get_generator()))


def count_class_groups(labels: Tensor, groups: Tensor) -> Tensor:
    """Return the number of distinct ``groups`` in each class, indexed by class."""
    pair_labels, _ = torch.stack([labels, groups]).unique(dim=1)
    group_counts: Tensor = pair_labels.bincount()
    return group_counts


def assign_validation_folds(labels: Tensor, groups: Tensor, fold_count: int) -> Tensor:
    """Return a random fold index for each row, stratified by ``labels``, with the rows of a group in the same fold.

    The rows of a single-group class are assigned individually. The row of a single-row class is assigned to
    ``TRAIN_ONLY_FOLD``.
    """
    _, group_indices = groups.unique(return_inverse=True)
    has_multiple_groups = count_class_groups(labels, group_indices)[labels] > 1
    singleton_groups = len(labels) + torch.arange(len(labels))
    group_indices = torch.where(has_multiple_groups, group_indices, singleton_groups)
    fold_fractions = [1 / fold_count] * fold_count
    folds = assign_groups_to_folds(
        labels.tolist(), group_indices.numpy(), fold_fractions, draw_seed(), cross_validation=True
    )
    has_multiple_rows = labels.bincount()[labels] > 1
    return torch.where(has_multiple_rows, torch.from_numpy(folds), TRAIN_ONLY_FOLD)
