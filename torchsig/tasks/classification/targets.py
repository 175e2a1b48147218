"""Converting class names, and the labels of a user's ``DataLoader``, to a model's class indices."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchsig.data.notes import format_truncated_list
from torchsig.errors import InputError

# Torch's cross-entropy ignores this class index, so custom modules also ignore padding rows.
PADDING_INDEX = -100


def encode_class_names(names: Sequence[str], model_classes: Sequence[str]) -> Tensor:
    """Return the index of each of ``names`` in ``model_classes``. Unknown names are indexed after those classes."""
    class_names = dict.fromkeys([*model_classes, *sorted(set(names))])
    index_by_name = {name: index for index, name in enumerate(class_names)}
    return torch.tensor([index_by_name[name] for name in names], dtype=torch.int64)


def convert_to_class_indices(labels: Tensor) -> Tensor:
    """Return the ``labels`` of a batch as int64 ``(N,)``. The input may be ``(N, 1)`` or floating point."""
    if labels.numel() != len(labels):
        raise InputError(f"Expected one class index for each image, got labels of shape {tuple(labels.shape)}.")
    labels = labels.flatten()
    if labels.is_floating_point():
        invalid_labels = labels[~labels.isfinite() | (labels != labels.round())]
        if len(invalid_labels):
            raise InputError(
                f"task='classification' requires integer class indices, got the DataLoader label "
                f"{float(invalid_labels[0]):g}. Bin continuous values into classes. For regression, "
                "torchsig.extract returns the features."
            )
    return labels.long()


def get_dataset_classes(source: object) -> list[str]:
    """Return ``source.classes``, unwrapping any ``DataLoader``, ``Subset`` or ``ConcatDataset``, or an empty list."""
    if hasattr(source, "classes"):
        return [str(name) for name in source.classes]
    if hasattr(source, "dataset"):
        return get_dataset_classes(source.dataset)
    class_lists = {tuple(get_dataset_classes(dataset)) for dataset in getattr(source, "datasets", ())}
    class_lists.discard(())
    if len(class_lists) > 1:
        descriptions = [str(list(names)) for names in sorted(class_lists)]
        raise InputError(
            f"The data sets of a ConcatDataset must have identical classes, got different classes: "
            f"{format_truncated_list(descriptions, 2):.400}."
        )
    return list(class_lists.pop()) if class_lists else []


def remap_class_indices(indices: Tensor, dataset_classes: list[str], model_classes: list[str]) -> Tensor:
    """Convert ``indices`` into ``dataset_classes`` to indices into ``model_classes``, matching classes by name.

    Return ``indices`` unchanged if either list is empty, or if ``model_classes`` is only the indices 0 to K - 1.
    """
    index_names = [str(index) for index in range(len(model_classes))]
    has_offset_numbers = model_classes != index_names and all(name.isdecimal() for name in model_classes)
    if not dataset_classes and has_offset_numbers and indices.max() >= len(model_classes):
        raise InputError(
            f"The DataLoader has the label {int(indices.max())}, but its labels must be indices into the model's "
            f"classes {format_truncated_list(model_classes)}, from 0 to {len(model_classes) - 1}."
        )
    if not dataset_classes or not model_classes or dataset_classes == model_classes:
        return indices
    if set(dataset_classes).isdisjoint(model_classes):
        if model_classes == index_names and len(dataset_classes) == len(model_classes):
            return indices
        raise InputError(
            f"The data set's classes are {format_truncated_list(dataset_classes)}, but the model's classes are "
            f"{format_truncated_list(model_classes)}. Classes are matched by name."
        )
    if indices.min() < 0 or indices.max() >= len(dataset_classes):
        raise InputError(
            f"The labels of a data set with {len(dataset_classes)} classes must be in [0, {len(dataset_classes) - 1}], "
            f"got labels from {int(indices.min())} to {int(indices.max())}."
        )
    model_index_by_dataset_index = encode_class_names(dataset_classes, model_classes).to(indices.device)
    return model_index_by_dataset_index[indices]
