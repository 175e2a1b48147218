"""A radial basis function network, fitted in closed form with cross-validated hyperparameters."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from torchsig.errors import InputError
from torchsig.functional.clustering import compute_principal_axes, compute_squared_distances, fit_kmeans
from torchsig.functional.primitives.options import check_integer
from torchsig.functional.primitives.statistics import CHUNK_ROW_COUNT
from torchsig.functional.tensors import compute_exact_matmul
from torchsig.heads.base import Head
from torchsig.heads.calibration import (
    compute_balanced_accuracy,
    compute_sample_weights,
    fit_calibration,
    temper_sample_weights,
)
from torchsig.heads.feature_weights import fit_feature_weights, sample_balanced_rows
from torchsig.heads.ridge import KernelRidgeSolver
from torchsig.heads.validation import (
    TRAIN_ONLY_FOLD,
    VALIDATION_FOLD_COUNT,
    assign_validation_folds,
    count_class_groups,
    draw_seed,
)
from torchsig.randomness import get_generator

RIDGE_STRENGTHS = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0)
_MAX_PCA_ROW_COUNT = 4096
# The maximum number of validation scores (rows × classes) that calibrate each ridge strength.
_MAX_VALIDATION_SCORE_COUNT = 1 << 20
# Ridge regression on one-hot targets estimates probabilities with about this standard error.
_PROBABILITY_ERROR = 0.1
# The width of each Gaussian unit of a head that is not fitted.
_INITIAL_WIDTH = 0.7
# Below this input, `log(softplus(x))` is extrapolated linearly.
_MIN_SOFTPLUS_INPUT = -5


@dataclass(frozen=True)
class OneHotTargets:
    """The one-hot matrix ``(N, class_count)`` of ``labels``, whose rows are built on demand to bound memory use."""

    labels: Tensor
    class_count: int

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.labels), self.class_count

    def __getitem__(self, row_indices: Tensor) -> Tensor:
        return F.one_hot(self.labels[row_indices], self.class_count)


class RBFHead(Head):
    """Gaussian units ``exp(-‖z - cₖ‖² / 2σₖ²)`` and a linear layer, from features ``(..., F)`` to logits ``(..., K)``.

    The logits are the calibrated ``log softplus`` of the linear layer's output, because ridge regression estimates
    probabilities. ``z`` is the standardized input after block weighting, PCA and a soft bound on its norm.

    ``fit`` computes the centers by k-means and the weights by ridge regression, and uses grouped cross-validation to
    learn the block weights and the kernel width, select the ridge strength and calibrate the logits. The centers,
    widths and weights are parameters, so gradient descent can fine-tune them.

    Args:
        in_features: ``F``, for use without ``fit``.
        num_classes: ``K``, for use without ``fit``.
        units: The maximum number of centers. If there are no more training rows than this, every row is a center.
        components: The maximum number of principal components.
        balanced: Whether to weight all classes equally. The probabilities then assume a uniform class prior.

    Attributes:
        selection: The ridge strengths that ``fit`` evaluated, under ``"ridge"``, and the validation score of each,
            under ``"balanced accuracy"``.
        block_shares: The fitted weight of each feature block. The weights sum to 1.
    """

    default_epochs = 0
    supports_lazy_features = True
    # Training starts from the closed-form solution, which larger steps degrade.
    default_learning_rate = 1e-4
    projection: Tensor
    centres: Tensor
    log_widths: Tensor
    weight: Tensor
    bias: Tensor

    def __init__(
        self,
        in_features: int | None = None,
        num_classes: int | None = None,
        units: int = 2000,
        components: int = 768,
        balanced: bool = True,
    ) -> None:
        super().__init__(in_features, num_classes, balanced, units=units, components=components)
        check_integer(1, units=units, components=components)
        self.units = units
        self.components = components
        self.selection: dict[str, list[float]] = {}
        self.block_shares: list[float] = []
        for state_name, initial_tensor in self._create_initial_state(in_features or 0, num_classes or 0).items():
            self.register_state(state_name, initial_tensor, learnable=state_name != "projection")

    def _create_initial_state(self, feature_count: int, class_count: int) -> dict[str, Tensor]:
        center_count = self.units if feature_count else 0
        embedding_size = min(feature_count, self.components)
        generator = get_generator()
        return {
            "projection": nn.init.orthogonal_(torch.empty(feature_count, embedding_size), generator=generator),
            "centres": F.normalize(torch.randn(center_count, embedding_size, generator=generator)),
            "log_widths": torch.full((center_count,), math.log(_INITIAL_WIDTH)),
            "weight": torch.randn(center_count, class_count, generator=generator),
            "bias": torch.zeros(class_count),
        }

    def embed(self, standardised: Tensor) -> Tensor:
        """Compute the embedding ``z`` at which the Gaussian units are evaluated.

        Args:
            standardised: ``(..., F)``, the output of ``standardise``.

        Returns:
            ``z``, ``(..., D)``, where ``D`` is at most ``components``.
        """
        projected_features = compute_exact_matmul(standardised, self.projection.to(standardised.dtype))
        # This preserves a typical norm of 1 and bounds the norm by 2, so that outliers still activate some units.
        return projected_features * (0.75 + 0.25 * projected_features.square().sum(-1, keepdim=True)).rsqrt()

    def score(self, standardised: Tensor) -> Tensor:
        dtype = standardised.dtype
        embeddings = self.embed(standardised).unsqueeze(-2)
        distances = compute_squared_distances(embeddings, self.centres.to(dtype)).squeeze(-2)
        activations = torch.exp(-0.5 * distances * torch.exp(-2 * self.log_widths.to(dtype)))
        # Dividing by √M, for M centers, lets the weights, the centers and a descriptor use the same learning rate.
        outputs = compute_exact_matmul(activations, self.weight.to(dtype)) / len(self.centres) ** 0.5
        return _compute_log_softplus(outputs + self.bias.to(dtype))

    def fit_scores(self, features: Tensor, labels: Tensor, groups: Tensor, blocks: list[int], classes: int) -> None:
        folds = assign_validation_folds(labels, groups, VALIDATION_FOLD_COUNT)
        validation_indices = (folds != TRAIN_ONLY_FOLD).nonzero()[:, 0]
        if len(validation_indices) == 0:
            raise InputError(
                "RBFHead requires a class with at least 2 images to cross-validate its kernel width, "
                f"got labels with 1 image in each of {len(labels)} classes."
            )
        indices = sample_balanced_rows(labels, len(blocks))
        sampled_features = self.standardise(features[indices]).to(self.fit_device)
        feature_weights = fit_feature_weights(sampled_features, labels[indices], groups[indices], blocks).cpu()
        del sampled_features
        normalized_weights = feature_weights / feature_weights.sum()
        self.block_shares = [float(block.sum()) for block in normalized_weights.split(blocks)]
        width = float(2 * feature_weights.sum()) ** -0.5

        sample_weights = compute_sample_weights(labels, self.balanced)
        points = self._fit_embedding(features, normalized_weights.sqrt(), sample_weights)
        centers = _select_centers(points, self.units, sample_weights)
        ridge_weights = temper_sample_weights(sample_weights)
        solver = KernelRidgeSolver(
            points,
            OneHotTargets(labels, classes),
            ridge_weights,
            groups=_select_residual_groups(labels, groups),
            folds=folds,
            centers=centers,
            width=width,
            intercept=labels.bincount(ridge_weights, minlength=classes) / len(labels),
        )

        permutation = torch.randperm(len(validation_indices), generator=get_generator())
        validation_indices = validation_indices[permutation[: _MAX_VALIDATION_SCORE_COUNT // classes]]
        ridge_strength = self._tune_ridge_strength(solver, validation_indices, labels[validation_indices])
        (coefficients,) = solver.solve_coefficients([ridge_strength])
        self.set_fitted(
            centres=centers,
            log_widths=torch.full((len(centers),), math.log(width)),
            weight=coefficients * len(centers) ** 0.5 / _PROBABILITY_ERROR,
            bias=solver.intercept / _PROBABILITY_ERROR,
        )

    def _fit_embedding(self, features: Tensor, feature_scales: Tensor, sample_weights: Tensor) -> Tensor:
        """Fit ``projection`` by PCA on a weighted sample of rows, and return all embeddings on ``fit_device``."""
        sample_count = min(len(sample_weights), _MAX_PCA_ROW_COUNT)
        indices = torch.multinomial(sample_weights, sample_count, generator=get_generator())
        device = self.fit_device
        _, axes = compute_principal_axes(
            self.standardise(features[indices]).mul_(feature_scales).to(device), self.components
        )
        self.set_fitted(projection=feature_scales.to(device)[:, None] * axes)
        self.to(device)
        points = axes.new_empty(len(features), axes.shape[1])
        for chunk, output in zip(features.split(CHUNK_ROW_COUNT), points.split(CHUNK_ROW_COUNT), strict=True):
            output.copy_(self.embed(self.standardise(chunk.to(device))))
        return points

    def _tune_ridge_strength(self, solver: KernelRidgeSolver, row_indices: Tensor, labels: Tensor) -> float:
        """Return the ridge strength with the lowest out-of-fold loss, and store its calibration and ``selection``."""
        candidate_scores = _compute_log_softplus(
            solver.predict_out_of_fold(RIDGE_STRENGTHS, row_indices).cpu() / _PROBABILITY_ERROR
        )
        calibrations = []
        accuracies = []
        for scores in candidate_scores:
            calibration = fit_calibration(scores, labels, self.balanced)
            calibrations.append(calibration)
            accuracies.append(compute_balanced_accuracy(scores * calibration.gain + calibration.bias, labels))
        self.selection = {"ridge": list(RIDGE_STRENGTHS), "balanced accuracy": accuracies}
        # Cross-entropy ranks the candidates, because accuracy is too coarse when a class has few rows.
        best_index = min(range(len(calibrations)), key=lambda index: calibrations[index].loss)
        best_calibration = calibrations[best_index]
        self.set_fitted(gain=best_calibration.gain, offset=best_calibration.bias)
        return RIDGE_STRENGTHS[best_index]


def _select_centers(points: Tensor, max_center_count: int, sample_weights: Tensor) -> Tensor:
    # The seed is drawn in both cases, so that later random numbers do not depend on the branch.
    seed = draw_seed()
    if len(points) <= max_center_count:
        return points
    return fit_kmeans(points, max_center_count, sample_weights, iteration_count=3, seed=seed)


def _select_residual_groups(labels: Tensor, groups: Tensor) -> Tensor:
    """Return ``groups``, or singleton groups if a class has too few groups to separate group and class effects."""
    if count_class_groups(labels, groups)[labels].min() >= VALIDATION_FOLD_COUNT:
        return groups
    return torch.arange(len(labels))


def _compute_log_softplus(values: Tensor) -> Tensor:
    """Return ``log(softplus(values))``, extrapolated linearly below ``_MIN_SOFTPLUS_INPUT`` to avoid underflow."""
    clamped_values = values.clamp(min=_MIN_SOFTPLUS_INPUT)
    return F.softplus(clamped_values).log() + (values - clamped_values)
