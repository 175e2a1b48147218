"""Learning the weight of each feature block in a Gaussian kernel, by grouped cross-validation."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from torchsig.functional.clustering import compute_squared_distances
from torchsig.heads.calibration import compute_sample_weights, temper_sample_weights
from torchsig.heads.validation import VALIDATION_FOLD_COUNT, assign_validation_folds, count_class_groups
from torchsig.randomness import get_generator

# Each block stores an (N, N) distance matrix, so both N and the total number of distances are limited.
_MAX_ROW_COUNT = 1200
_MAX_DISTANCE_COUNT = 1 << 25
# With more classes, the sample would have too few rows per class for validation.
_MAX_CLASS_COUNT = 100
# The nominal size of the additional block of individually discriminative features.
_DISCRIMINATIVE_FEATURE_COUNT = 6
_STEP_COUNT = 24
_LEARNING_RATE = 0.25
_INITIAL_WEIGHT_SUM = 0.25
_INITIAL_RIDGE_STRENGTH = 0.03
_INITIAL_LOGIT_GAIN = 8.0
# The precision of the Gaussian prior on the change of each logarithm, in units of the loss of a single row. The prior
# dominates when there are few rows.
_PRIOR_PRECISION = 5.0
# The assumed correlation between the losses within a group, which reduces the effective sample size.
_LOSS_CORRELATION = 0.05
# The strength of the prior on the scalar hyperparameters, relative to the prior on the block weights.
_SCALAR_PRIOR_WEIGHT = 0.1
_MIN_LOG_KERNEL = -50
# Bounds the effect size of a feature that is constant within each class.
_VARIANCE_EPSILON = 1e-3


class _Hyperparameters(NamedTuple):
    block_weights: Tensor
    ridge_strength: Tensor
    logit_gain: Tensor


def sample_balanced_rows(labels: Tensor, block_count: int) -> Tensor:
    """Return the indices of a random sample of rows for ``fit_feature_weights``, drawn round-robin from the classes."""
    class_sizes = labels.bincount()
    # Classes with at least two rows are preferred, and ties are broken randomly.
    class_priorities = class_sizes.clamp(max=2) + torch.rand(len(class_sizes), generator=get_generator())
    selected_classes = class_priorities.argsort(descending=True)[:_MAX_CLASS_COUNT]
    row_indices = torch.isin(labels, selected_classes).nonzero()[:, 0]
    row_indices = row_indices[torch.randperm(len(row_indices), generator=get_generator())]
    row_indices = row_indices[labels[row_indices].argsort(stable=True)]
    sorted_labels = labels[row_indices]
    ranks_within_class = torch.arange(len(row_indices)) - torch.searchsorted(sorted_labels, sorted_labels)
    sample_count = min(_MAX_ROW_COUNT, int((_MAX_DISTANCE_COUNT / block_count) ** 0.5))
    return row_indices[ranks_within_class.argsort(stable=True)[:sample_count]]


def fit_feature_weights(
    standardized_features: Tensor, labels: Tensor, groups: Tensor, block_sizes: Sequence[int]
) -> Tensor:
    """Return the weights ``w`` ``(F,)`` of the kernel ``exp(-Σ wⱼ (xⱼ - yⱼ)²)`` for features ``(N, F)``.

    The weight of a block is divided equally among its features. An additional block contains the few features that best
    separate a class from the others, whose contribution to a large block would be negligible. ``labels`` and
    ``groups`` are on the CPU, and the result is on the device of ``standardized_features``.
    """
    with torch.inference_mode(False), torch.enable_grad():
        features = standardized_features.float().clone()
        _, labels = labels.unique(return_inverse=True)
        block_weights = _optimize_block_weights(features, labels, groups, block_sizes)
    repeat_counts = torch.tensor(block_sizes, device=features.device)
    input_block_weights = block_weights[:-1]
    discriminative_weight = block_weights[-1]
    feature_weights = (input_block_weights / repeat_counts).repeat_interleave(repeat_counts)
    selected_columns = _select_discriminative_features(features, labels, groups)
    additional_weights = discriminative_weight.expand(len(selected_columns)) / max(1, len(selected_columns))
    return feature_weights.index_add(0, selected_columns, additional_weights)


def _optimize_block_weights(features: Tensor, labels: Tensor, groups: Tensor, block_sizes: Sequence[int]) -> Tensor:
    """Minimize the validation loss of kernel ridge regression with Adam, holding out a different fold at each step."""
    row_count = len(labels)
    blocks = features.split(list(block_sizes), dim=1)
    block_distances = torch.stack([_compute_mean_squared_distances(block) for block in blocks])
    # The initial weights are proportional to the fourth root of the block sizes.
    initial_log_weights = features.new_tensor([*block_sizes, _DISCRIMINATIVE_FEATURE_COUNT]).log() / 4
    initial_scalars = features.new_tensor([_INITIAL_WEIGHT_SUM, _INITIAL_RIDGE_STRENGTH, _INITIAL_LOGIT_GAIN])
    log_weight_offsets = torch.zeros_like(initial_log_weights, requires_grad=True)
    log_scalar_offsets = torch.zeros_like(initial_scalars, requires_grad=True)
    mean_group_size = row_count / len(groups.unique())
    effective_sample_size = row_count / (1 + _LOSS_CORRELATION * (mean_group_size - 1))
    optimizer = torch.optim.Adam([log_weight_offsets, log_scalar_offsets], _LEARNING_RATE, betas=(0.8, 0.99))

    def compute_hyperparameters() -> _Hyperparameters:
        weight_sum, ridge_strength, logit_gain = initial_scalars * log_scalar_offsets.exp()
        block_weights = weight_sum * (initial_log_weights + log_weight_offsets).softmax(0)
        return _Hyperparameters(block_weights, ridge_strength, logit_gain)

    for step in range(_STEP_COUNT):
        held_out_fold = step % VALIDATION_FOLD_COUNT
        if held_out_fold == 0:
            folds = assign_validation_folds(labels, groups, VALIDATION_FOLD_COUNT)
        is_training = folds != held_out_fold
        (parameter_group,) = optimizer.param_groups
        # The learning rate is constant for half of the steps, then decays linearly.
        parameter_group["lr"] = _LEARNING_RATE * min(1, 2 * (1 - step / _STEP_COUNT))
        optimizer.zero_grad()
        block_weights, ridge_strength, logit_gain = compute_hyperparameters()
        # Feature selection excludes the held-out fold, which would otherwise leak into the validation loss.
        columns = _select_discriminative_features(features[is_training], labels[is_training], groups[is_training])
        discriminative_distances = _compute_mean_squared_distances(features[:, columns])
        # The last weight belongs to the block of discriminative features.
        log_kernel = -block_weights[:-1] @ block_distances - block_weights[-1] * discriminative_distances
        kernel = log_kernel.clamp(min=_MIN_LOG_KERNEL).exp().view(row_count, -1)
        loss = _compute_validation_loss(kernel, labels, is_training, ridge_strength, logit_gain)
        squared_offsets = log_weight_offsets.square().mean() + _SCALAR_PRIOR_WEIGHT * log_scalar_offsets.square().sum()
        torch.autograd.backward(loss + _PRIOR_PRECISION * squared_offsets / effective_sample_size)
        optimizer.step()
    return compute_hyperparameters().block_weights.detach()


def _compute_mean_squared_distances(features: Tensor) -> Tensor:
    """Return the squared distance per column between all pairs of rows, flattened to ``(N * N,)``."""
    return compute_squared_distances(features, features).flatten() / max(1, features.shape[1])


def _select_discriminative_features(features: Tensor, labels: Tensor, groups: Tensor) -> Tensor:
    """Return the columns in which a class mean deviates most, relative to the within-class variance."""
    _, labels = labels.unique(return_inverse=True)
    one_hot = F.one_hot(labels).to(features)
    class_sizes = one_hot.sum(0)[:, None]
    class_means = one_hot.T @ features / class_sizes
    class_count = len(class_means)
    residual_sum_of_squares = features.square().sum(0) - (class_sizes * class_means.square()).sum(0)
    within_class_variance = residual_sum_of_squares.clamp(min=0) / len(features)
    squared_effect_sizes = (class_means - class_means.mean(0)).square() / (within_class_variance + _VARIANCE_EPSILON)

    # The independent observations are the groups, not the rows.
    group_counts = count_class_groups(labels, groups)[:, None].to(features.device)
    total_group_count = int(group_counts.sum())
    sampling_variance = (1 - 2 / class_count) / group_counts + (1 / group_counts).sum() / class_count**2
    # This converts the square of Student's t to the square of a standard normal deviate.
    log_variance_ratios = (squared_effect_sizes / (sampling_variance * total_group_count)).log1p()
    squared_z_scores = (total_group_count - class_count - 0.5) * log_variance_ratios

    # Two classes are symmetric about their mean, so both select the same columns.
    columns_per_class = _DISCRIMINATIVE_FEATURE_COUNT
    if class_count > 2:
        columns_per_class = math.ceil(_DISCRIMINATIVE_FEATURE_COUNT / class_count)
    candidates = squared_z_scores.topk(min(columns_per_class, features.shape[1]), dim=1)
    # A column must exceed the expected maximum under the null hypothesis. False positives would inflate the validation
    # scores, and so make the probabilities overconfident.
    is_significant = candidates.values > 2 * math.log(class_means.numel())
    selected_columns: Tensor = candidates.indices[is_significant].unique()
    return selected_columns


def _compute_validation_loss(
    kernel: Tensor, labels: Tensor, is_training: Tensor, ridge_strength: Tensor, logit_gain: Tensor
) -> Tensor:
    """Return the class-balanced cross-entropy of the held-out fold, scaled to estimate the mean over all rows."""
    training_indices = is_training.nonzero()[:, 0].to(kernel.device)
    held_out_indices = (~is_training).nonzero()[:, 0].to(kernel.device)
    loss_weights = compute_sample_weights(labels, is_balanced=True).to(kernel)
    labels = labels.to(kernel.device)
    ridge_weights = temper_sample_weights(loss_weights)
    one_hot = F.one_hot(labels).float()
    centered_targets = one_hot - ridge_weights @ one_hot / len(labels)
    training_kernel = kernel.index_select(0, training_indices)
    system_matrix = training_kernel.index_select(1, training_indices)
    system_matrix = system_matrix + torch.diag(ridge_strength / ridge_weights[training_indices])
    held_out_kernel = training_kernel.index_select(1, held_out_indices).T
    scores = held_out_kernel @ torch.linalg.solve(system_matrix, centered_targets[training_indices])
    losses = F.cross_entropy(logit_gain * scores, labels[held_out_indices], reduction="none")
    return losses @ loss_weights[held_out_indices] * VALIDATION_FOLD_COUNT / len(labels)
