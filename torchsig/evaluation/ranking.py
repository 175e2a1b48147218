"""One-vs-rest ROC and precision-recall curves from torchmetrics, and confidence intervals over groups for them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import ndtri
from torch import Tensor
from torchmetrics.functional.classification import binary_average_precision, binary_precision_recall_curve, binary_roc

from torchsig.evaluation.intervals import TAIL_PROBABILITY, Estimate, FloatArray, estimate_ratio, sum_values_by_group

SPECIFICITY_PERCENTAGES = (90, 95)


class RocCurve(NamedTuple):
    """The origin, followed by a point for each threshold in descending order."""

    false_positive_rates: FloatArray
    true_positive_rates: FloatArray


class PrecisionRecallCurve(NamedTuple):
    """A point for each threshold at which the recall increases, and the area under that step function."""

    recalls: FloatArray
    precisions: FloatArray
    average_precision: float


class OperatingPoint(NamedTuple):
    """A sensitivity, its 95% interval and its threshold, which is None if no row is predicted positive."""

    sensitivity: float
    interval: list[float]
    threshold: float | None


@dataclass(frozen=True)
class Ranking:
    """N rows ranked by the probability of a class, with at least one positive and one negative row.

    Args:
        is_positive: ``(N,)``, whether the row belongs to the class.
        thresholds: The distinct probabilities in descending order.
        threshold_indices: ``(N,)``, the index of each row's probability in ``thresholds``.
        roc: The ROC curve.
        precision_recall: The precision-recall curve.
    """

    is_positive: NDArray[np.bool_]
    thresholds: NDArray[np.floating[Any]]
    threshold_indices: NDArray[np.intp]
    roc: RocCurve
    precision_recall: PrecisionRecallCurve

    def estimate_auc(self, group_indices: NDArray[np.intp]) -> Estimate:
        """Estimate the area under the ROC curve as the mean of DeLong's placement values.

        A row's placement value is the fraction of the opposite class that it is ranked correctly against. A tie counts
        as 0.5.
        """
        false_positive_rates, true_positive_rates = self.roc
        positive_placements = 1 - (false_positive_rates[:-1] + false_positive_rates[1:]) / 2
        negative_placements = (true_positive_rates[:-1] + true_positive_rates[1:]) / 2
        positive_mean = _estimate_mean(positive_placements[self.threshold_indices], self.is_positive, group_indices)
        negative_mean = _estimate_mean(negative_placements[self.threshold_indices], ~self.is_positive, group_indices)
        return Estimate(
            value=positive_mean.value,
            deviations=positive_mean.deviations + negative_mean.deviations,
            group_weights=np.maximum(positive_mean.group_weights, negative_mean.group_weights),
        )

    def find_operating_point(self, specificity: float, group_indices: NDArray[np.intp]) -> OperatingPoint:
        """Find the maximum sensitivity among the thresholds whose specificity is at least ``specificity``.

        The threshold is an estimate too. Each bound therefore adds, in quadrature, the change in sensitivity over the
        95% range of the false-positive rate at the true threshold, for the effective number of negative groups.
        """
        max_false_positive_rate = 1 - specificity
        sensitivity = self._get_sensitivity(max_false_positive_rate)
        # The highest threshold with this sensitivity, or -1 for the origin of the ROC curve.
        threshold_index = int(np.searchsorted(self.roc.true_positive_rates, sensitivity)) - 1
        is_predicted = self.threshold_indices <= threshold_index

        lower_bound, upper_bound = _estimate_mean(is_predicted, self.is_positive, group_indices).compute_interval()
        negative_group_count = _estimate_mean(is_predicted, ~self.is_positive, group_indices).effective_group_count
        rate_margin = -ndtri(TAIL_PROBABILITY) * np.sqrt(max_false_positive_rate * specificity / negative_group_count)
        min_sensitivity = self._get_sensitivity(max_false_positive_rate - rate_margin)
        max_sensitivity = self._get_sensitivity(max_false_positive_rate + rate_margin)
        lower_margin = float(np.hypot(sensitivity - lower_bound, sensitivity - min_sensitivity))
        upper_margin = float(np.hypot(upper_bound - sensitivity, max_sensitivity - sensitivity))
        interval = [max(0.0, sensitivity - lower_margin), min(1.0, sensitivity + upper_margin)]

        if threshold_index < 0:
            return OperatingPoint(sensitivity, interval, threshold=None)
        # Use the midpoint between adjacent probabilities, so that rounding either of them changes no prediction.
        threshold = float(self.thresholds[threshold_index : threshold_index + 2].mean(dtype=np.float64))
        return OperatingPoint(sensitivity, interval, threshold)

    def _get_sensitivity(self, max_false_positive_rate: float) -> float:
        """Return the maximum sensitivity on the ROC curve up to ``max_false_positive_rate``."""
        index = np.searchsorted(self.roc.false_positive_rates[1:], max_false_positive_rate + 1e-12, side="right")
        return float(self.roc.true_positive_rates[index])


def compute_ranking(is_positive: NDArray[np.bool_], probabilities: NDArray[np.floating[Any]]) -> Ranking:
    """Rank N rows by ``probabilities`` ``(N,)``. ``is_positive`` ``(N,)`` must contain both True and False."""
    # The intervals require the sort order, and torchmetrics is three times as fast on sorted input.
    order = np.argsort(-probabilities)
    sorted_probabilities = probabilities[order]
    is_new_threshold = np.concatenate([[True], sorted_probabilities[1:] != sorted_probabilities[:-1]])
    ranks = is_new_threshold.cumsum()
    threshold_indices = np.empty_like(order)
    threshold_indices[order] = ranks - 1

    # The curves depend only on the ranks. torchmetrics would treat the probabilities as logits if any was rounded to
    # more than 1, whereas reciprocal ranks are always in [0, 1].
    scores = torch.from_numpy(1 / ranks)
    targets = torch.from_numpy(is_positive[order])
    # Rows that rank below every positive row do not affect the precision-recall curve.
    last_positive_rank = threshold_indices[is_positive].max() + 1
    end = int(np.searchsorted(ranks, last_positive_rank, side="right"))
    with _avoid_half_precision():
        roc = _compute_roc_curve(scores, targets)
        precision_recall = _compute_precision_recall_curve(scores[:end], targets[:end])
    return Ranking(is_positive, sorted_probabilities[is_new_threshold], threshold_indices, roc, precision_recall)


@contextmanager
def _avoid_half_precision() -> Iterator[None]:
    """Replace a 16-bit default dtype by float32, because torchmetrics counts rows in the default dtype."""
    default_dtype = torch.get_default_dtype()
    if default_dtype.itemsize >= 4:
        yield
        return
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(default_dtype)


def _compute_roc_curve(scores: Tensor, targets: Tensor) -> RocCurve:
    false_positive_rates, true_positive_rates, _ = binary_roc(scores, targets, validate_args=False)
    positive_count = int(targets.count_nonzero())
    return RocCurve(
        false_positive_rates=_round_to_fractions(false_positive_rates, len(targets) - positive_count),
        true_positive_rates=_round_to_fractions(true_positive_rates, positive_count),
    )


def _round_to_fractions(rates: Tensor, denominator: int) -> FloatArray:
    """Round ``rates`` to multiples of ``1 / denominator`` in float64. In float32, a rate of 1/10 exceeds 0.1."""
    return np.rint(rates.numpy().astype(np.float64) * denominator) / denominator


def _compute_precision_recall_curve(scores: Tensor, targets: Tensor) -> PrecisionRecallCurve:
    precision_tensor, recall_tensor, _ = binary_precision_recall_curve(scores, targets, validate_args=False)
    # torchmetrics returns descending recalls that end at 0.
    precisions = precision_tensor.numpy()[::-1]
    recalls = recall_tensor.numpy()[::-1]
    step_indices = np.flatnonzero(np.diff(recalls)) + 1
    return PrecisionRecallCurve(
        recalls=recalls[step_indices].astype(np.float64),
        precisions=precisions[step_indices].astype(np.float64),
        average_precision=min(1.0, float(binary_average_precision(scores, targets, validate_args=False))),
    )


def _estimate_mean(values: NDArray[Any], row_mask: NDArray[np.bool_], group_indices: NDArray[np.intp]) -> Estimate:
    """Estimate the mean of ``values[row_mask]``, which must not be empty."""
    estimate = estimate_ratio(
        sum_values_by_group(group_indices, values * row_mask), sum_values_by_group(group_indices, row_mask)
    )
    assert estimate is not None
    return estimate
