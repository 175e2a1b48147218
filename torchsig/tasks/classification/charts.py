"""The ROC, precision-recall and calibration charts of a classification report."""

from typing import Any, NamedTuple

import numpy as np

from torchsig.evaluation.charts import MUTED_COLOR, PALETTE, Line, LineChart
from torchsig.evaluation.intervals import FloatArray
from torchsig.evaluation.scores import Predictions

# The number of sampling intervals per unit of L1 arc length when a curve is downsampled.
SAMPLES_PER_UNIT_LENGTH = 100
MIN_MARKER_RADIUS = 1.5
MARKER_RADIUS_SCALE = 8


class PlottedClass(NamedTuple):
    """A class's name, line color and formatted metric."""

    name: str
    color: str
    annotation: str


def build_roc_chart(predictions: Predictions, scores: dict[str, Any]) -> LineChart:
    """Build the chart of sensitivity against false-positive rate. ``scores`` is ``score(predictions)``."""
    lines = []
    for plotted_class in _select_plotted_classes(scores, "auc"):
        roc = predictions.rankings[plotted_class.name].roc
        lines.append(_build_downsampled_line(plotted_class, roc.false_positive_rates, roc.true_positive_rates))

    caption = "The legend gives the AUC. The dashed line is the chance level."
    if scores["positive_class"] is None:
        caption = f"One-vs-rest curves, in ascending order of AUC. {caption}"
    return LineChart(
        "ROC curve", "False-positive rate", "Sensitivity", lines, caption, has_unit_axes=True, has_diagonal=True
    )


def build_precision_recall_chart(predictions: Predictions, scores: dict[str, Any]) -> LineChart:
    """Build the chart of precision against recall, as step functions whose areas are the average precisions."""
    lines = []
    for plotted_class in _select_plotted_classes(scores, "average_precision"):
        curve = predictions.rankings[plotted_class.name].precision_recall
        # Each step is a horizontal segment from the previous recall to the current recall.
        step_edges = np.concatenate([[0], curve.recalls])
        vertex_recalls = step_edges.repeat(2)[1:-1]
        lines.append(_build_downsampled_line(plotted_class, vertex_recalls, curve.precisions.repeat(2)))

    caption = "The legend gives the average precision. Its chance level is the prevalence of the class."
    return LineChart("Precision–recall curve", "Sensitivity (recall)", "Precision", lines, caption, has_unit_axes=True)


def build_calibration_chart(scores: dict[str, Any]) -> LineChart:
    """Build the reliability diagram of accuracy against confidence. A marker's size increases with its bin's weight."""
    bins = scores["calibration_bins"]
    # The area of a marker is approximately proportional to the weight of its bin.
    marker_radii = [MIN_MARKER_RADIUS + MARKER_RADIUS_SCALE * bin_scores["weight"] ** 0.5 for bin_scores in bins]
    line = Line(
        name="",
        x=np.array([calibration_bin["confidence"] for calibration_bin in bins]),
        y=np.array([calibration_bin["accuracy"] for calibration_bin in bins]),
        color=PALETTE[0],
        marker_radii=marker_radii,
    )
    return LineChart(
        title="Calibration",
        x_label="Confidence in the predicted class",
        y_label="Accuracy",
        lines=[line],
        caption=(
            "Bins below the dashed line are overconfident. Larger markers represent more predictions. "
            "All classes have equal weight."
        ),
        has_unit_axes=True,
        has_diagonal=True,
    )


def _select_plotted_classes(scores: dict[str, Any], metric_name: str) -> list[PlottedClass]:
    """Return the positive class of a binary problem, or else every class with an AUC, in ascending metric order."""
    scores_by_class = scores["per_class"]
    if scores["positive_class"] is not None:
        class_names = [scores["positive_class"]]
    else:
        class_names = [name for name in scores_by_class if scores_by_class[name]["auc"] is not None]

    # A class has the same color in every chart. ``PALETTE`` is assigned to the classes with the lowest AUC.
    class_names.sort(key=lambda name: scores_by_class[name]["auc"])
    color_by_class = dict(zip(class_names, PALETTE, strict=False))
    class_names.sort(key=lambda name: scores_by_class[name][metric_name])
    return [
        PlottedClass(name, color_by_class.get(name, MUTED_COLOR), f"{scores_by_class[name][metric_name]:.3f}")
        for name in class_names
    ]


def _build_downsampled_line(plotted_class: PlottedClass, x: FloatArray, y: FloatArray) -> Line:
    """Build a line from the endpoints of the curve and of each segment that crosses into a new sampling interval."""
    segment_lengths = np.abs(np.diff(x)) + np.abs(np.diff(y))
    arc_lengths = np.concatenate([[0], segment_lengths.cumsum()])
    crosses_interval = np.diff(np.floor(arc_lengths * SAMPLES_PER_UNIT_LENGTH)) > 0
    is_selected = np.ones(len(x), dtype=bool)
    is_selected[1:-1] = crosses_interval[:-1] | crosses_interval[1:]
    return Line(plotted_class.name, x[is_selected], y[is_selected], plotted_class.color, plotted_class.annotation)
