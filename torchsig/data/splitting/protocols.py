"""The protocols that split a table of samples into folds."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from torchsig.data.notes import format_truncated_list
from torchsig.data.samples import NO_INDICES, SampleTable
from torchsig.data.splits import apply_predefined_split, format_scarce_class_notes, k_fold, split_holdout
from torchsig.errors import InputError
from torchsig.folds import count_groups_per_class
from torchsig.option_names import format_option
from torchsig.types import Array

SplitProtocol = Literal["auto", "kfold", "holdout", "paper"]

MAX_REPEATS = 1000
# The limit on the fold count times the row count, since each fold stores an index for every row.
MAX_SPLIT_INDICES = 50_000_000
DEFAULT_FOLD_COUNT = 5


@dataclass(frozen=True)
class SplitOptions:
    """The arguments of ``ImageData`` that control the splits."""

    protocol: SplitProtocol
    fold_count: int
    test_fraction: float
    repeat_count: int
    validation_fraction: float
    reused_run: Any
    seed: int


@dataclass(frozen=True)
class Fold:
    """The row indices of each split of one fold.

    Attributes:
        training_indices: The rows on which the model is trained.
        validation_indices: The rows for epoch selection and calibration.
        test_indices: The rows on which the model is scored.
        descriptor_indices: The rows on which the descriptor is fitted, without targets. These rows are the training
            rows before validation rows are held out, so all heads of a fold can share the descriptor.
        groups: The group of every row of the table, which any further split must respect.
    """

    training_indices: Array
    validation_indices: Array
    test_indices: Array
    descriptor_indices: Array
    groups: Array


@dataclass(frozen=True)
class SplitPlan:
    """The ``folds`` to score, their ``protocol``, and a ``description`` and ``notes`` for reports."""

    protocol: Literal["kfold", "holdout", "paper", "predefined", "reused"]
    folds: list[Fold]
    description: str
    notes: list[str] = field(default_factory=list)


def create_fold(
    training_indices: Array, test_indices: Array, groups: Array, validation_indices: Array = NO_INDICES
) -> Fold:
    """Return a fold whose descriptor is fitted on ``training_indices``."""
    return Fold(training_indices, validation_indices, test_indices, training_indices, groups)


def plan_splits(samples: SampleTable, split_options: SplitOptions) -> SplitPlan:
    """Return the predefined split of ``samples``, or else split ``samples`` by ``split_options.protocol``."""
    if samples.predefined_splits:
        if split_options.protocol != "auto":
            raise InputError(
                f"This data has a predefined split, "
                f"so {format_option('data.protocol', split_options.protocol)} does not apply."
            )
        return plan_predefined_split(samples, requires_test_split=True)
    if split_options.protocol != "paper":
        _check_groups_unambiguous(samples)
    if split_options.protocol in ("auto", "kfold"):
        return _plan_cross_validation(samples, split_options)
    return _plan_holdouts(samples, split_options)


def plan_predefined_split(samples: SampleTable, requires_test_split: bool) -> SplitPlan:
    """Return the predefined split. With ``requires_test_split``, the validation rows replace missing test rows."""
    _check_groups_unambiguous(samples)
    training_indices, validation_indices, test_indices, notes = apply_predefined_split(
        samples.predefined_splits, samples.groups, samples.names
    )
    scored_split = "test"
    if requires_test_split and not len(test_indices):
        # The scored rows must not also be used for epoch selection.
        validation_indices, test_indices, scored_split = NO_INDICES, validation_indices, "validation"
    grouping = samples.select_rows(
        np.concatenate([training_indices, validation_indices, test_indices])
    ).format_grouping()
    description = (
        f"The predefined split: {len(training_indices):,} training {samples.unit}, and {len(test_indices):,} "
        f"{scored_split} {samples.unit} for the score. {grouping}"
    )
    fold = create_fold(training_indices, test_indices, samples.groups, validation_indices)
    return SplitPlan("predefined", [fold], description, notes)


def ensure_validation_split(samples: SampleTable, fold: Fold, split_options: SplitOptions) -> Fold:
    """Retain the validation rows of ``fold`` whose strata occur in training, or else hold out some training rows."""
    strata = np.asarray(samples.strata)
    training_strata = strata[fold.training_indices]
    validation_indices = fold.validation_indices[np.isin(strata[fold.validation_indices], training_strata)]
    if len(validation_indices):
        return replace(fold, validation_indices=validation_indices)
    training_positions, validation_positions = split_holdout(
        training_strata.tolist(),
        fold.groups[fold.training_indices],
        split_options.validation_fraction,
        split_options.seed,
    )
    return replace(
        fold,
        training_indices=fold.training_indices[training_positions],
        validation_indices=fold.training_indices[validation_positions],
    )


def _check_groups_unambiguous(samples: SampleTable) -> None:
    if samples.group_question:
        raise InputError(samples.group_question)


def _plan_cross_validation(samples: SampleTable, split_options: SplitOptions) -> SplitPlan:
    _check_images_per_stratum(samples)
    max_fold_count = _get_max_fold_count(samples)
    if min(split_options.fold_count, len(np.unique(samples.groups))) > max_fold_count:
        raise InputError(
            f"folds={split_options.fold_count} is over the limit of {max_fold_count:,} for {samples.format_size()}."
        )
    folds = [
        create_fold(training_indices, test_indices, samples.groups)
        for training_indices, test_indices in k_fold(
            samples.strata, samples.groups, split_options.fold_count, split_options.seed
        )
    ]
    description = (
        f"Stratified {len(folds)}-fold cross-validation of {samples.format_size()}. {samples.format_grouping()}"
    )
    return SplitPlan(
        "kfold", folds, description, format_scarce_class_notes(samples.strata, samples.groups, split_options.fold_count)
    )


def _plan_holdouts(samples: SampleTable, split_options: SplitOptions) -> SplitPlan:
    repeat_count, test_fraction = split_options.repeat_count, split_options.test_fraction
    max_repeat_count = min(MAX_REPEATS, _get_max_fold_count(samples))
    if repeat_count > max_repeat_count:
        raise InputError(
            f"repeats={repeat_count} is over the limit of {max_repeat_count:,} for {samples.format_size()}."
        )
    is_leaking = split_options.protocol == "paper"
    groups = np.arange(len(samples)) if is_leaking else samples.groups
    folds = []
    for repeat_index in range(repeat_count):
        training_indices, test_indices = split_holdout(
            samples.strata, groups, test_fraction, split_options.seed + repeat_index
        )
        if not len(test_indices):
            _check_images_per_stratum(samples)
            raise InputError(
                f"There are too few groups ({len(np.unique(groups)):,}) to hold out {test_fraction:.0%} of the images."
            )
        folds.append(create_fold(training_indices, test_indices, groups))
    repetition = "once" if repeat_count == 1 else f"{repeat_count} times"
    description = f"A stratified {test_fraction:.0%} of {samples.format_size()} was held out, {repetition}. "
    if is_leaking:
        description += "LEAKING: the views were made before the split, so one image is in both training and test."
    else:
        description += samples.format_grouping()
    notes = format_scarce_class_notes(samples.strata, groups, round(1 / test_fraction))
    return SplitPlan("paper" if is_leaking else "holdout", folds, description, notes)


def _get_max_fold_count(samples: SampleTable) -> int:
    return max(DEFAULT_FOLD_COUNT, MAX_SPLIT_INDICES // len(samples))


def _check_images_per_stratum(samples: SampleTable) -> None:
    """Raise ``InputError`` if all regions of a stratum are in one image. ``k_fold`` reports single-row strata."""
    if not samples.regions or min(Counter(samples.strata).values()) == 1:
        return
    image_counts = count_groups_per_class(samples.strata, np.array(samples.image_indices))
    single_image_strata = [str(stratum) for stratum, image_count in image_counts.items() if image_count == 1]
    if single_image_strata:
        raise InputError(
            f"An image's {samples.unit} belong to one split, so each class requires at least 2 images. "
            f"Classes with only one image: {format_truncated_list(single_image_strata)}. Add images, or split an image "
            "into separate files."
        )
