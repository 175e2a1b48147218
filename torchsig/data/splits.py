"""Stratified data splits that never divide a group of images."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchsig.data.notes import MAX_LISTED_NAMES, format_list_note, format_truncated_list
from torchsig.errors import InputError
from torchsig.folds import assign_groups_to_folds, count_groups_per_class
from torchsig.option_names import format_option

Indices = NDArray[np.int64]

# Numeric labels with more distinct values, of which any occurs only once, are reported as continuous.
_MAX_NUMERIC_CLASS_COUNT = 15


class TrainTestSplit(NamedTuple):
    """The indices of the training images and of the held-out images."""

    train: Indices
    test: Indices


class PredefinedSplit(NamedTuple):
    """The image indices of each split, and notes that list the images that were excluded to prevent leakage."""

    train: Indices
    val: Indices
    test: Indices
    notes: list[str]


def label_connected_components(item_count: int, edges: Iterable[tuple[int, Hashable]]) -> Indices:
    """Label the connected components of the graph in which items with a common key are adjacent.

    Args:
        item_count: The number of items.
        edges: Pairs of an item index and one of the keys of that item.

    Returns:
        The ``(item_count,)`` component ids, numbered from 0 in order of first occurrence.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    representatives: dict[Hashable, int] = {}
    edge_list = []
    for item_index, key in edges:
        representative_index = representatives.setdefault(key, item_index)
        edge_list.append((item_index, representative_index))
    edges = np.array(edge_list, dtype=np.int64).reshape(-1, 2)
    source_indices, target_indices = edges.T
    graph = coo_array((np.ones(len(edges)), (source_indices, target_indices)), shape=(item_count, item_count))
    _, component_ids = connected_components(graph, directed=False)
    return np.asarray(component_ids, dtype=np.int64)


def join_groups(groups: Sequence[str], digests: Sequence[str]) -> Indices:
    """Merge images that have the same group id or the same content hash into groups, transitively.

    Args:
        groups: The group id of each of N images, or ``""`` if it is unknown.
        digests: The content hash of each image.

    Returns:
        The ``(N,)`` integer group ids, numbered from 0 in order of first occurrence.
    """
    edges = []
    for index, (group_id, content_hash) in enumerate(zip(groups, digests, strict=True)):
        if group_id:
            edges.append((index, ("group", group_id)))
        if content_hash:
            edges.append((index, ("content", content_hash)))
    return label_connected_components(len(groups), edges)


def k_fold(labels: Sequence[str], groups: Indices, folds: int, seed: int) -> list[TrainTestSplit]:
    """Split images for stratified group k-fold cross-validation, with every class in every training split.

    Args:
        labels: The class of each of N images.
        groups: The ``(N,)`` integer group ids.
        folds: The number of folds. If there are fewer groups, each group is one fold.
        seed: The random seed, which determines the folds.

    Returns:
        A named tuple ``(train, test)`` of image indices for each fold.

    Raises:
        InputError: If ``folds`` is less than 2, or a class cannot occur in both a training and a test split.
    """
    if folds < 2:
        raise InputError(f"Cross-validation requires at least 2 folds, got folds={folds}.")
    _check_multiple_groups_per_class(labels, groups)
    fold_count = min(folds, len(np.unique(groups)))
    fold_ids = assign_groups_to_folds(labels, groups, [1 / fold_count] * fold_count, seed, cross_validation=True)
    single_fold_classes = [
        str(label) for label, count in count_groups_per_class(labels, fold_ids).items() if count == 1
    ]
    if single_fold_classes:
        raise InputError(
            f"These classes have too many groups in common to occur in at least 2 of the {fold_count} folds: "
            f"{format_truncated_list(single_fold_classes)}."
        )
    return [
        TrainTestSplit(train=np.flatnonzero(fold_ids != fold_id), test=np.flatnonzero(fold_ids == fold_id))
        for fold_id in np.unique(fold_ids)
    ]


def split_holdout(labels: Sequence[str], groups: Indices, fraction: float, seed: int) -> TrainTestSplit:
    """Create one stratified, grouped split, with every class in the training split.

    Args:
        labels: The class of each of N images.
        groups: The ``(N,)`` integer group ids.
        fraction: The fraction of each class to hold out, as closely as the group sizes allow.
        seed: The random seed, which determines the split.

    Returns:
        The image indices. ``test`` may be empty for a very small dataset.
    """
    if not 0 <= fraction < 1:
        raise InputError(f"The held-out fraction must be at least 0 and below 1, got {fraction}.")
    split_fractions = [1 - fraction, fraction] if fraction else [1.0]
    split_ids = assign_groups_to_folds(labels, groups, split_fractions, seed, cross_validation=False)
    return TrainTestSplit(train=np.flatnonzero(split_ids == 0), test=np.flatnonzero(split_ids == 1))


def apply_predefined_split(predefined_split: Sequence[str], groups: Indices, names: Sequence[str]) -> PredefinedSplit:
    """Return the indices of a predefined split, excluding each image whose group also occurs in a later split.

    Args:
        predefined_split: ``"train"``, ``"val"`` or ``"test"`` for each of N images.
        groups: The ``(N,)`` integer group ids.
        names: The name of each image, for the notes.
    """
    split_names = np.asarray(predefined_split)
    group_ids = np.asarray(groups)
    selected_indices = {}
    notes = []
    for split_name, title, later_splits in (("train", "Training", ["val", "test"]), ("val", "Validation", ["test"])):
        is_in_split = split_names == split_name
        is_leaked = np.isin(group_ids, group_ids[np.isin(split_names, later_splits)])
        selected_indices[split_name] = np.flatnonzero(is_in_split & ~is_leaked)
        excluded_names = [names[index] for index in np.flatnonzero(is_in_split & is_leaked).tolist()]
        notes += format_list_note(
            f"{title} images excluded because their group or a duplicate is in {' or '.join(later_splits)}",
            excluded_names,
        )
    test_indices = np.flatnonzero(split_names == "test")
    return PredefinedSplit(selected_indices["train"], selected_indices["val"], test_indices, notes)


def format_scarce_class_notes(labels: Sequence[str], groups: Indices, fold_count: int) -> list[str]:
    """Return a note that lists the classes with fewer than ``fold_count`` groups, or ``[]`` if there are none."""
    group_counts = count_groups_per_class(labels, groups)
    descriptions = [f"{label} has {count}" for label, count in group_counts.items() if count < fold_count]
    return format_list_note(
        f"Classes with fewer groups than the {fold_count} folds, whose scores have high variance", descriptions
    )


def _check_multiple_groups_per_class(labels: Sequence[str], groups: Indices) -> None:
    """Raise ``InputError`` with the most likely cause if a class has only one group."""
    image_counts = Counter(labels)
    class_count = len(image_counts)
    single_group_classes = [label for label, count in count_groups_per_class(labels, groups).items() if count == 1]
    single_image_classes = [str(label) for label in single_group_classes if image_counts[label] == 1]
    are_numeric = all(re.fullmatch(r"[-+\d.,e]+", str(label)) for label in image_counts)
    are_mostly_unique = len(single_image_classes) > max(class_count / 2, MAX_LISTED_NAMES)
    if single_image_classes and (are_mostly_unique or (are_numeric and class_count > _MAX_NUMERIC_CLASS_COUNT)):
        label_type = "continuous values" if are_numeric else "names or ids"
        raise InputError(
            f"The labels appear to be {label_type}, not classes: {len(single_image_classes):,} of {class_count:,} "
            f"distinct values occur once ({format_truncated_list(single_image_classes)}). Bin them into classes, or "
            f"check {format_option('data.label_column')}."
        )
    if single_image_classes:
        raise InputError(
            "These classes have only one image, so they cannot occur in both a training and a test split: "
            f"{format_truncated_list(single_image_classes)}. Add images, correct the label if it is misspelled, or "
            f"exclude the classes with {format_option('data.missing_labels')}."
        )
    if single_group_classes:
        raise InputError(
            "These classes have only one group of images, so they cannot occur in both a training and a test split: "
            f"{format_truncated_list([str(label) for label in single_group_classes])}. Add images from another lesion, "
            f"patient or source, exclude the classes with {format_option('data.missing_labels')}, or check "
            f"{format_option('data.group_column')}."
        )
