"""Out-of-sample class predictions and their metrics."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torchmetrics.functional.classification import multiclass_confusion_matrix

from torchsig.errors import InputError
from torchsig.evaluation.calibration import compute_calibration
from torchsig.evaluation.intervals import Estimate, FloatArray, average_estimates, estimate_ratio, sum_values_by_group
from torchsig.evaluation.positive_class import select_positive_class
from torchsig.evaluation.ranking import SPECIFICITY_PERCENTAGES, Ranking, compute_ranking

CLASS_METRIC_NAMES = (
    "recall",
    "specificity",
    "false_positive_rate",
    "precision",
    "f1",
    "one_against_rest_accuracy",
    "auc",
)
MACRO_AVERAGED_METRIC_NAMES = ("recall", "auc", "one_against_rest_accuracy")
# Group-level metrics exclude groups with several labels, so they are representative only if those groups are rare.
MIN_SINGLE_LABEL_GROUP_FRACTION = 0.9
# A float32 softmax may exceed 1 by a rounding error.
MAX_PROBABILITY = 1 + 1e-5

# Estimates by metric name. An undefined metric is None.
type Estimates = dict[str, Estimate | None]


@dataclass(frozen=True, eq=False)
class Predictions:
    """N out-of-sample predictions. With repeated hold-out, an image has several rows, which are all in one group.

    Args:
        classes: The model's K class names, in the column order of ``probabilities``.
        images: The image name of each row.
        labels: The true class name of each row. It may be absent from ``classes``.
        groups: ``(N,)``, the group ID of each row. Dependent rows, such as the images of a lesion, have the same ID.
        probabilities: ``(N, K)``, the predicted class probabilities.
        folds: ``(N,)``, the number of the fold or repeat that produced each row.
        group_names: The user's name for the group of each row.

    Raises:
        InputError: If there are no rows, if the shapes are inconsistent, or if a probability is not in [0, 1].
    """

    classes: list[str]
    images: list[str]
    labels: list[str]
    groups: NDArray[np.integer[Any]]
    probabilities: NDArray[np.floating[Any]]
    folds: NDArray[np.integer[Any]]
    group_names: list[str] | None = None

    def __post_init__(self) -> None:
        row_count = len(self.labels)
        if row_count == 0:
            raise InputError("labels must not be empty, got no predictions.")
        expected_shape = (row_count, len(self.classes))
        if self.probabilities.shape != expected_shape:
            raise InputError(
                f"probabilities must have shape (len(labels), len(classes)) = {expected_shape}, "
                f"got shape {self.probabilities.shape}."
            )
        for parameter, values in (("images", self.images), ("groups", self.groups), ("folds", self.folds)):
            if len(values) != row_count:
                raise InputError(f"{parameter} must have the length of labels, {row_count}, got {len(values)}.")
        is_valid = (self.probabilities >= 0) & (self.probabilities <= MAX_PROBABILITY)
        if not is_valid.all():
            row, column = np.unravel_index(is_valid.argmin(), is_valid.shape)
            raise InputError(
                f"probabilities must be in [0, 1], got {self.probabilities[row, column]:g} for the image "
                f"{self.images[row]}."
            )

    @cached_property
    def unseen_label_counts(self) -> dict[str, int]:
        """The row count of each label that is not in ``classes``, sorted by label."""
        label_counts = Counter(self.labels)
        return {label: label_counts[label] for label in sorted(label_counts) if label not in self.classes}

    @cached_property
    def label_names(self) -> list[str]:
        """``classes``, followed by the unseen labels."""
        return [*self.classes, *self.unseen_label_counts]

    @cached_property
    def true_indices(self) -> NDArray[np.intp]:
        """``(N,)``, the index of each row's label in ``label_names``."""
        index_by_label = {label: index for index, label in enumerate(self.label_names)}
        return np.array([index_by_label[label] for label in self.labels], dtype=np.intp)

    @cached_property
    def predicted_indices(self) -> NDArray[np.intp]:
        """``(N,)``, the index of each row's most probable class in ``classes``."""
        return np.asarray(self.probabilities.argmax(1))

    @cached_property
    def rankings(self) -> dict[str, Ranking]:
        """The one-vs-rest ranking of each class that has both positive and negative rows."""
        rankings = {}
        for class_index, class_name in enumerate(self.classes):
            is_positive = self.true_indices == class_index
            if is_positive.any() and not is_positive.all():
                rankings[class_name] = compute_ranking(is_positive, self.probabilities[:, class_index])
        return rankings

    def aggregate_by_group(self) -> Predictions | None:
        """Return a row with the mean probabilities for each single-label group.

        Return None if every group is a single image, or if less than 90% of the groups have a single label.
        """
        _, first_rows, group_indices = np.unique(self.groups, return_index=True, return_inverse=True)
        if len(first_rows) == len(set(self.images)):
            return None
        group_labels = self.true_indices[first_rows]
        has_single_label = sum_values_by_group(group_indices, self.true_indices != group_labels[group_indices]) == 0
        if has_single_label.mean() < MIN_SINGLE_LABEL_GROUP_FRACTION:
            return None

        probability_sums = np.column_stack(
            [sum_values_by_group(group_indices, column) for column in self.probabilities.T]
        )
        mean_probabilities = probability_sums / np.bincount(group_indices)[:, None]
        selected_rows = first_rows[has_single_label]
        return Predictions(
            classes=self.classes,
            images=[self.images[row] for row in selected_rows],
            labels=[self.labels[row] for row in selected_rows],
            groups=self.groups[selected_rows],
            probabilities=mean_probabilities[has_single_label],
            folds=self.folds[selected_rows],
        )


def score(predictions: Predictions, seed: int = 0) -> dict[str, Any]:
    """Compute classification metrics, with 95% confidence intervals that use the group as the sampling unit.

    Args:
        predictions: The out-of-sample predictions.
        seed: The seed of the bootstrap interval of the calibration error. All other values are deterministic.

    Returns:
        A JSON-serializable dict, in which an undefined metric is None. ``docs/scores.md`` lists the keys.
    """
    _, group_indices, row_counts = np.unique(predictions.groups, return_inverse=True, return_counts=True)
    group_sizes = row_counts.astype(np.float64)

    scores_by_class = {}
    class_estimates: dict[str, list[Estimate | None]] = {name: [] for name in MACRO_AVERAGED_METRIC_NAMES}
    for class_index, class_name in enumerate(predictions.label_names):
        is_positive = predictions.true_indices == class_index
        is_predicted = predictions.predicted_indices == class_index
        ranking = predictions.rankings.get(class_name)
        estimates = _estimate_class_metrics(is_positive, is_predicted, ranking, group_indices, group_sizes)
        class_scores = _serialize_estimates(estimates)
        _add_ranking_scores(class_scores, ranking, group_indices)
        class_scores["support"] = int(is_positive.sum())
        class_scores["groups"] = len(np.unique(group_indices[is_positive]))
        scores_by_class[class_name] = class_scores
        for metric_name in MACRO_AVERAGED_METRIC_NAMES:
            class_estimates[metric_name].append(estimates[metric_name])

    is_correct = predictions.true_indices == predictions.predicted_indices
    balanced_accuracy = average_estimates(class_estimates["recall"])
    assert balanced_accuracy is not None
    overall_scores = _serialize_estimates(
        {
            "balanced_accuracy": balanced_accuracy,
            "accuracy": estimate_ratio(sum_values_by_group(group_indices, is_correct), group_sizes),
            "macro_auc": average_estimates(class_estimates["auc"]),
            "mean_one_against_rest_accuracy": average_estimates(class_estimates["one_against_rest_accuracy"]),
        }
    )
    intervals = overall_scores.pop("intervals")
    calibration = compute_calibration(
        confidences=predictions.probabilities.max(1).astype(np.float64),
        is_correct=is_correct,
        true_indices=predictions.true_indices,
        group_indices=group_indices,
        effective_group_count=balanced_accuracy.effective_group_count,
        seed=seed,
    )
    is_binary = len(predictions.label_names) == 2 and len(predictions.rankings) == 2
    group_predictions = predictions.aggregate_by_group()
    return overall_scores | {
        "calibration_error": calibration.error,
        "intervals": intervals | {"calibration_error": calibration.interval},
        "images": len(set(predictions.images)),
        "groups": len(group_sizes),
        "predictions": len(predictions.labels),
        "unseen_classes": dict(predictions.unseen_label_counts),
        "per_class": scores_by_class,
        "confusion": {
            "true": list(predictions.label_names),
            "predicted": list(predictions.classes),
            "counts": _compute_confusion_matrix(predictions).tolist(),
        },
        "calibration_bins": calibration.bins,
        "positive_class": select_positive_class(predictions.classes, predictions.labels) if is_binary else None,
        "per_group": None if group_predictions is None else score(group_predictions, seed),
    }


def _compute_confusion_matrix(predictions: Predictions) -> NDArray[np.int64]:
    """Return the counts, with a row for each of ``label_names`` and a column for each of ``classes``."""
    label_count = len(predictions.label_names)
    if torch.are_deterministic_algorithms_enabled():
        # In this mode torchmetrics allocates N × label_count² elements.
        from scipy.stats.contingency import crosstab

        levels = (range(label_count), range(label_count))
        counts = crosstab(predictions.true_indices, predictions.predicted_indices, levels=levels).count
    else:
        counts = multiclass_confusion_matrix(
            preds=torch.from_numpy(predictions.predicted_indices),
            target=torch.from_numpy(predictions.true_indices),
            num_classes=label_count,
            validate_args=False,
        )
    return np.asarray(counts)[:, : len(predictions.classes)]


def _estimate_class_metrics(
    is_positive: NDArray[np.bool_],
    is_predicted: NDArray[np.bool_],
    ranking: Ranking | None,
    group_indices: NDArray[np.intp],
    group_sizes: FloatArray,
) -> Estimates:
    """Estimate the one-vs-rest metrics of a class from per-group counts, which the jackknife requires."""
    if not is_positive.any():
        return dict.fromkeys(CLASS_METRIC_NAMES)
    positives = sum_values_by_group(group_indices, is_positive)
    predicted_positives = sum_values_by_group(group_indices, is_predicted)
    true_positives = sum_values_by_group(group_indices, is_positive & is_predicted)
    negatives = group_sizes - positives
    false_positives = predicted_positives - true_positives
    true_negatives = negatives - false_positives
    return {
        "recall": estimate_ratio(true_positives, positives),
        "specificity": estimate_ratio(true_negatives, negatives),
        "false_positive_rate": estimate_ratio(false_positives, negatives),
        "precision": estimate_ratio(true_positives, predicted_positives),
        "f1": estimate_ratio(2 * true_positives, positives + predicted_positives),
        "one_against_rest_accuracy": estimate_ratio(true_positives + true_negatives, group_sizes),
        "auc": None if ranking is None else ranking.estimate_auc(group_indices),
    }


def _serialize_estimates(estimates: Estimates) -> dict[str, Any]:
    """Return each point estimate by metric name, and the confidence intervals under the key ``intervals``."""
    values: dict[str, Any] = {}
    intervals = {}
    for metric_name, estimate in estimates.items():
        values[metric_name] = None if estimate is None else estimate.value
        intervals[metric_name] = None if estimate is None else estimate.compute_interval()
    return values | {"intervals": intervals}


def _add_ranking_scores(class_scores: dict[str, Any], ranking: Ranking | None, group_indices: NDArray[np.intp]) -> None:
    """Add the operating points and the average precision to ``class_scores``. They are None if ``ranking`` is."""
    for percentage in SPECIFICITY_PERCENTAGES:
        point = None if ranking is None else ranking.find_operating_point(percentage / 100, group_indices)
        sensitivity_key = f"sensitivity_at_{percentage}_specificity"
        class_scores[sensitivity_key] = None if point is None else point.sensitivity
        class_scores["intervals"][sensitivity_key] = None if point is None else point.interval
        class_scores[f"threshold_at_{percentage}_specificity"] = None if point is None else point.threshold
    class_scores["average_precision"] = None if ranking is None else ranking.precision_recall.average_precision
