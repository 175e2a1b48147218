"""Class-balancing sample weights, and the calibration of scores by vector scaling."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

# The precisions of weak Gaussian priors, in units of the loss of a single row. The priors affect only small samples.
_SHARED_GAIN_PRECISION = 0.1
_CLASS_GAIN_PRECISION = 30.0
_CLASS_BIAS_PRECISION = 4.0
_MAX_LOG_GAIN = 12


class VectorScaling(NamedTuple):
    """A fitted calibration: the logits are ``gain * scores + bias``, and ``loss`` is their mean cross-entropy."""

    gain: Tensor
    bias: Tensor
    loss: float


def compute_sample_weights(labels: Tensor, is_balanced: bool) -> Tensor:
    """Return float64 weights ``(N,)`` with mean 1, inversely proportional to class frequency if ``is_balanced``."""
    weights = 1 / labels.bincount()[labels].double() if is_balanced else torch.ones(len(labels), dtype=torch.float64)
    return weights / weights.mean()


def temper_sample_weights(sample_weights: Tensor) -> Tensor:
    """Return the square roots of ``sample_weights``, normalized to mean 1.

    Full class weights let a few rows of a rare class dominate a ridge fit, so calibration applies half of the
    balancing.
    """
    sqrt_weights = sample_weights.sqrt()
    return sqrt_weights / sqrt_weights.mean()


def compute_balanced_accuracy(logits: Tensor, labels: Tensor) -> float:
    """Return the mean recall over the classes that occur in ``labels``."""
    is_correct = logits.argmax(-1) == labels
    return float((is_correct * compute_sample_weights(labels, is_balanced=True)).mean())


def fit_calibration(scores: Tensor, labels: Tensor, is_balanced: bool) -> VectorScaling:
    """Fit a positive gain and a bias for each class to held-out ``scores`` ``(N, K)`` on the CPU.

    Label smoothing of ``1 / (N + 2)`` bounds the gains when ``scores`` separate the classes perfectly.
    """
    with torch.inference_mode(False), torch.enable_grad():
        # Autograd cannot save tensors that were created in inference mode, so both are cloned.
        scores = scores.detach().double().clone()
        labels = labels.clone()
        row_count, class_count = scores.shape
        loss_weights = compute_sample_weights(labels, is_balanced) / row_count
        # A class that is absent from `labels` uses the shared gain and a zero bias, so that the head can predict it.
        is_class_present = labels.bincount(minlength=class_count) > 0
        shared_log_gain = scores.new_zeros(1, requires_grad=True)
        class_log_gains = scores.new_zeros(class_count, requires_grad=True)
        class_biases = scores.new_zeros(class_count, requires_grad=True)
        optimizer = torch.optim.LBFGS(
            [shared_log_gain, class_log_gains, class_biases],
            max_iter=40,
            tolerance_change=1e-6,
            line_search_fn="strong_wolfe",
        )

        def compute_gain() -> Tensor:
            return (shared_log_gain + class_log_gains * is_class_present).clamp(-_MAX_LOG_GAIN, _MAX_LOG_GAIN).exp()

        def compute_bias() -> Tensor:
            return class_biases * is_class_present

        def compute_cross_entropy() -> Tensor:
            logits = compute_gain() * scores + compute_bias()
            return F.cross_entropy(logits, labels, reduction="none", label_smoothing=1 / (row_count + 2)) @ loss_weights

        def backpropagate_loss() -> Tensor:
            optimizer.zero_grad()
            gain_penalty = (
                _SHARED_GAIN_PRECISION * shared_log_gain @ shared_log_gain
                + _CLASS_GAIN_PRECISION * class_log_gains @ class_log_gains
            )
            cross_entropy = compute_cross_entropy()
            bias_penalty = _CLASS_BIAS_PRECISION * class_biases @ class_biases
            loss = cross_entropy + (gain_penalty + bias_penalty) / (2 * row_count)
            loss.backward()
            return loss.detach()

        optimizer.step(backpropagate_loss)
    with torch.no_grad():
        return VectorScaling(compute_gain(), compute_bias(), float(compute_cross_entropy()))
