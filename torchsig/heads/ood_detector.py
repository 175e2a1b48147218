"""Out-of-distribution (OOD) detection by the distance to prototypes of the training features."""

from typing import Self

import torch
from torch import Tensor

from torchsig.functional.clustering import compute_principal_axes, compute_squared_distances, fit_kmeans
from torchsig.functional.tensors import compute_exact_matmul
from torchsig.layers.base import Fittable

_MAX_COMPONENT_COUNT = 48
_MAX_PROTOTYPE_COUNT = 64
# The fraction of held-out, in-distribution rows whose distance is below the threshold.
_THRESHOLD_QUANTILE = 0.98
# Bounds the residual weight of a feature that is constant in the training data.
_RESIDUAL_VARIANCE_FLOOR = 0.05
_MIN_MEAN_RESIDUAL_VARIANCE = 1e-12
# At most one principal component and one prototype are fitted for this many rows.
_MIN_ROWS_PER_PROTOTYPE = 4
# The threshold from N distances is multiplied by 1 + _SMALL_SAMPLE_CORRECTION / N.
_SMALL_SAMPLE_CORRECTION = 10
_MIN_THRESHOLD = 1e-3
_BUFFER_NAMES = ("axes", "prototypes", "emphasis", "limit")


class OODDetector(Fittable):
    """Maps standardized features ``(..., F)`` to their squared distance ``(...)``, divided by the OOD threshold.

    The distance has two terms: the distance to the nearest prototype in the PCA subspace, and the weighted PCA
    residual. The prototypes are k-means centers in that subspace, so they retain no detail of an individual training
    image.

    Attributes:
        axes: The principal axes, ``(F, D)``.
        prototypes: The k-means centers, ``(M, D)``.
        emphasis: The weight of each feature's residual, ``(F,)``, which is largest where PCA reconstructs best.
        limit: The OOD threshold, a scalar.
    """

    axes: Tensor
    prototypes: Tensor
    emphasis: Tensor
    limit: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in _BUFFER_NAMES:
            self.register_buffer(name, torch.zeros(0))

    def _reset_own_state(self) -> None:
        super()._reset_own_state()
        self._assign_state(**dict.fromkeys(_BUFFER_NAMES, torch.zeros(0)))

    def fit(self, standardized_features: Tensor, folds: Tensor) -> Self:
        """Fit the prototypes to ``standardized_features`` ``(N, F)``, and the threshold to out-of-fold distances."""
        self.to(standardized_features.device)
        out_of_fold_distances = []
        for fold in folds.unique():
            is_held_out = folds == fold
            self._fit_prototypes(standardized_features if is_held_out.all() else standardized_features[~is_held_out])
            out_of_fold_distances.append(self._compute_distances(standardized_features[is_held_out]))
        self._fit_prototypes(standardized_features)
        self.set_fitted(limit=_estimate_threshold(torch.cat(out_of_fold_distances)))
        return self

    def forward(self, standardized_features: Tensor) -> Tensor:
        """Compute the distance of each row to the training data.

        Args:
            standardized_features: Standardized features ``(..., F)``.

        Returns:
            Squared distances ``(...)`` divided by the threshold. A value above 1 is out of distribution.
        """
        return self._compute_distances(standardized_features) / self.limit.to(standardized_features.dtype)

    def _fit_prototypes(self, features: Tensor) -> None:
        size_limit = max(1, len(features) // _MIN_ROWS_PER_PROTOTYPE)
        _, axes = compute_principal_axes(features, min(_MAX_COMPONENT_COUNT, size_limit))
        projected_features = features @ axes
        prototype_count = min(_MAX_PROTOTYPE_COUNT, size_limit)
        prototypes = fit_kmeans(
            projected_features, prototype_count, features.new_ones(len(features)), iteration_count=5, seed=0
        )
        residual_variance = torch.addmm(features, projected_features, axes.T, alpha=-1).square_().mean(0)
        relative_variance = residual_variance / residual_variance.mean().clamp(min=_MIN_MEAN_RESIDUAL_VARIANCE)
        self.set_fitted(axes=axes, prototypes=prototypes, emphasis=1 / (relative_variance + _RESIDUAL_VARIANCE_FLOOR))

    def _compute_distances(self, features: Tensor) -> Tensor:
        axes = self.axes.to(features.dtype)
        projected_features = compute_exact_matmul(features, axes)
        prototype_distances = compute_squared_distances(
            projected_features.unsqueeze(-2), self.prototypes.to(features.dtype)
        )
        nearest_distance = prototype_distances.squeeze(-2).amin(-1)
        residuals = features - compute_exact_matmul(projected_features, axes.T)
        residual_distance = (residuals.square() * self.emphasis.to(features.dtype)).sum(-1)
        return (nearest_distance + residual_distance) / features.shape[-1]


def _estimate_threshold(distances: Tensor) -> Tensor:
    # The empirical quantile of a small sample underestimates the tail.
    small_sample_factor = 1 + _SMALL_SAMPLE_CORRECTION / len(distances)
    return (distances.quantile(_THRESHOLD_QUANTILE) * small_sample_factor).clamp(min=_MIN_THRESHOLD)
