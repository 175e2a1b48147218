"""The HTML report of a classification run."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from torchsig.evaluation.ranking import SPECIFICITY_PERCENTAGES
from torchsig.evaluation.report import Report, encode_thumbnail, render_report_template
from torchsig.evaluation.scores import Predictions
from torchsig.tasks.classification.charts import build_calibration_chart, build_precision_recall_chart, build_roc_chart

MAX_GALLERY_ERRORS = 12
MAX_LISTED_CONFUSIONS = 6
MAX_CONFUSION_MATRIX_CLASSES = 120
# The report warns about a class with fewer test groups.
MIN_RELIABLE_GROUP_COUNT = 10


class Confusion(NamedTuple):
    """An off-diagonal cell of the confusion matrix. ``fraction`` is relative to the support of ``true_class``."""

    true_class: str
    predicted_class: str
    row_count: int
    fraction: float


class Misclassification(NamedTuple):
    """An entry in the gallery of errors."""

    image_name: str
    true_class: str
    predicted_class: str
    confidence: float
    thumbnail_url: str


def render_classification_report(report: Report) -> str:
    """Render ``report`` as a self-contained HTML page, which needs no script and no network access.

    Args:
        report: The contents. Each result has ``Predictions`` and the scores that ``score`` computed from them.

    Returns:
        The HTML document.
    """
    result = report.results[0]
    predictions: Predictions = result.predictions
    scores = result.scores
    scores_by_class = scores["per_class"]
    tested_classes = [name for name in scores_by_class if scores_by_class[name]["support"] > 0]
    # The expected recall of a random prediction is 1/K for each of the model's K classes, and 0 for an unseen class.
    seen_class_fraction = 1 - len(scores["unseen_classes"]) / len(tested_classes)

    positive_class = scores["positive_class"]
    is_binary = positive_class is not None
    negative_class = next(name for name in scores_by_class if name != positive_class) if is_binary else None

    variables = {
        "primary_result": result,
        "scores": scores,
        "is_binary": is_binary,
        "positive_class": positive_class,
        "negative_class": negative_class,
        "tested_classes": tested_classes,
        "untested_classes": [name for name in scores_by_class if scores_by_class[name]["support"] == 0],
        "rare_classes": [name for name in tested_classes if scores_by_class[name]["groups"] < MIN_RELIABLE_GROUP_COUNT],
        "min_reliable_group_count": MIN_RELIABLE_GROUP_COUNT,
        "chance_level": seen_class_fraction / len(predictions.classes),
        "majority_class_fraction": max(scores_by_class[name]["support"] for name in scores_by_class)
        / scores["predictions"],
        "specificity_percentages": SPECIFICITY_PERCENTAGES,
        "shows_confusion_matrix": len(scores_by_class) <= MAX_CONFUSION_MATRIX_CLASSES,
        "top_confusions": [] if is_binary else _find_top_confusions(scores["confusion"]),
        "roc_chart": build_roc_chart(predictions, scores),
        "precision_recall_chart": build_precision_recall_chart(predictions, scores),
        "calibration_chart": build_calibration_chart(scores),
        "misclassifications": _find_most_confident_errors(predictions, report.load_thumbnail),
    }
    return render_report_template(report, "torchsig.tasks.classification", "classification.html", variables)


def _find_top_confusions(confusion_matrix: dict[str, Any]) -> list[Confusion]:
    """Return the nonzero off-diagonal cells with the largest row-normalized values, in descending order."""
    counts = np.array(confusion_matrix["counts"])
    fractions = counts / np.maximum(1, counts.sum(1, keepdims=True))
    np.fill_diagonal(fractions, 0)
    top_indices = np.argsort(-fractions, axis=None, kind="stable")[:MAX_LISTED_CONFUSIONS]
    rows, columns = np.unravel_index(top_indices, fractions.shape)
    return [
        Confusion(
            true_class=confusion_matrix["true"][row],
            predicted_class=confusion_matrix["predicted"][column],
            row_count=int(counts[row, column]),
            fraction=float(fractions[row, column]),
        )
        for row, column in zip(rows, columns, strict=True)
        if fractions[row, column] > 0
    ]


def _find_most_confident_errors(
    predictions: Predictions, load_thumbnail: Callable[[str], Image.Image]
) -> list[Misclassification]:
    """Return the most confident errors, at most one per group so that a single group cannot fill the gallery."""
    confidences = predictions.probabilities.max(1)
    error_rows = np.flatnonzero(predictions.true_indices != predictions.predicted_indices)
    error_rows = error_rows[np.argsort(-confidences[error_rows], kind="stable")]
    _, first_occurrences = np.unique(predictions.groups[error_rows], return_index=True)
    selected_rows = error_rows[np.sort(first_occurrences)[:MAX_GALLERY_ERRORS]]
    return [
        Misclassification(
            image_name=predictions.images[row],
            true_class=predictions.labels[row],
            predicted_class=predictions.classes[predictions.predicted_indices[row]],
            confidence=float(confidences[row]),
            thumbnail_url=encode_thumbnail(load_thumbnail(predictions.images[row])),
        )
        for row in selected_rows
    ]
