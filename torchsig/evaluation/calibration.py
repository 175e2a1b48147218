"""The class-balanced expected calibration error. torchmetrics' version supports neither class weights nor groups."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from torchsig.evaluation.intervals import TAIL_PROBABILITY, FloatArray, compute_lower_bound

BIN_COUNT = 10
BOOTSTRAP_SAMPLE_COUNT = 500
BOOTSTRAP_BATCH_SIZE = 50


@dataclass(frozen=True)
class Calibration:
    """The expected calibration error and the reliability diagram.

    Args:
        error: The expected calibration error.
        interval: The 95% confidence interval of ``error``.
        bins: The mean ``confidence``, the ``accuracy`` and the ``weight`` of each non-empty bin.
    """

    error: float
    interval: list[float]
    bins: list[dict[str, float]]


def compute_calibration(
    confidences: FloatArray,
    is_correct: NDArray[np.bool_],
    true_indices: NDArray[np.intp],
    group_indices: NDArray[np.intp],
    effective_group_count: float,
    seed: int,
) -> Calibration:
    """Compute ``Σ_b weight_b |accuracy_b - confidence_b|`` over ten equal-width bins, with equal class weights.

    Args:
        confidences: ``(N,)``, the probability of the predicted class.
        is_correct: ``(N,)``, whether the predicted class is the true class.
        true_indices: ``(N,)``, the index of the true class.
        group_indices: ``(N,)``, consecutive group indices from 0.
        effective_group_count: The effective group count of the balanced accuracy, which has the same row weights.
        seed: The seed of the bootstrap.
    """
    _, class_indices, class_sizes = np.unique(true_indices, return_inverse=True, return_counts=True)
    row_weights = 1 / (len(class_sizes) * class_sizes[class_indices])
    bin_indices = np.minimum((confidences * BIN_COUNT).astype(np.intp), BIN_COUNT - 1)
    bin_weights = np.bincount(bin_indices, row_weights, BIN_COUNT)
    confidence_sums = np.bincount(bin_indices, row_weights * confidences, BIN_COUNT)
    accuracy_sums = np.bincount(bin_indices, row_weights * is_correct, BIN_COUNT)
    bin_gaps = accuracy_sums - confidence_sums
    error = min(1.0, float(np.abs(bin_gaps).sum()))

    noise = _resample_bin_gaps(is_correct - confidences, bin_indices, class_indices, group_indices, seed) - bin_gaps
    # Noise of either sign increases a sum of absolute gaps, so the lower bound subtracts the total absolute noise. It
    # also subtracts the weight of a pseudo-group, because the bootstrap variance is 0 if every prediction is correct.
    noise_quantile = float(np.quantile(np.abs(noise).sum(1), 1 - TAIL_PROBABILITY))
    lower_bound = max(0.0, error - noise_quantile - 1 / (effective_group_count + 1))
    variance = float((noise @ np.sign(bin_gaps)).var())
    upper_bound = 1 - compute_lower_bound(1 - error, variance, effective_group_count)

    bins = [
        {
            "confidence": float(confidence_sums[index] / bin_weights[index]),
            "accuracy": float(accuracy_sums[index] / bin_weights[index]),
            "weight": float(bin_weights[index]),
        }
        for index in np.flatnonzero(bin_weights)
    ]
    return Calibration(error, [lower_bound, upper_bound], bins)


def _resample_bin_gaps(
    residuals: FloatArray,
    bin_indices: NDArray[np.intp],
    class_indices: NDArray[np.intp],
    group_indices: NDArray[np.intp],
    seed: int,
) -> FloatArray:
    """Return the bin gaps ``(BOOTSTRAP_SAMPLE_COUNT, BIN_COUNT)`` of a Bayesian bootstrap over groups."""
    class_count = int(class_indices.max()) + 1
    group_count = int(group_indices.max()) + 1
    class_bin_indices = class_indices * BIN_COUNT + bin_indices
    residual_sums = csr_array(
        (residuals, (class_bin_indices, group_indices)), shape=(class_count * BIN_COUNT, group_count)
    )
    row_counts = csr_array((np.ones(len(residuals)), (class_indices, group_indices)), shape=(class_count, group_count))

    generator = np.random.default_rng(seed)
    gap_batches = []
    for _ in range(BOOTSTRAP_SAMPLE_COUNT // BOOTSTRAP_BATCH_SIZE):
        # Unlike resampling with replacement, exponential weights never leave a class empty.
        group_weights = generator.standard_exponential((group_count, BOOTSTRAP_BATCH_SIZE))
        weighted_residuals = (residual_sums @ group_weights).reshape(class_count, BIN_COUNT, -1)
        class_weights = (row_counts @ group_weights)[:, None]
        gap_batches.append((weighted_residuals / class_weights).mean(0).T)
    return np.concatenate(gap_batches)
