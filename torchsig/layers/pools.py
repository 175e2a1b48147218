"""Layers that pool a feature map over its positions."""

import logging
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from torchsig.functional.clustering import fit_kmeans
from torchsig.functional.covariance import get_covariance_names, pool_covariances
from torchsig.functional.pooling import WeightedPoints, pool_maps
from torchsig.functional.primitives.options import check_integer
from torchsig.functional.primitives.products import compute_small_matmul
from torchsig.functional.tensors import check_images
from torchsig.layers.base import Fittable, Module

_MAX_OUTLIER_POOL_SIZE = 1 << 12
# `OutlierPool` fits its directions on one point in this many.
_POINTS_PER_OUTLIER = 100
# Bounds the gradient of the fourth root at zero.
_RESPONSE_EPSILON = 1e-4
# Avoids the logarithm of a zero weight.
_MIN_POINT_WEIGHT = 1e-30
# The `state_dict` entry of a `CovariancePool` with `exact=True` that has loaded a state of version 1.
_TRUNCATED_ROOT_KEY = "truncated_root"

_logger = logging.getLogger(__name__)


class Pool(Module):
    """A reduction of maps ``(..., C, H, W)`` to a vector that is invariant to permutations of the positions."""

    def pool(self, points: Tensor, shares: Tensor) -> Tensor:
        """Pool a batch of weighted point sets.

        Args:
            points: ``(N, P, C)``.
            shares: The weights of the points, ``(N or 1, P)``. Each row sums to 1.

        Returns:
            Features ``(N, F)``.
        """
        raise NotImplementedError

    def get_feature_names(self, channel_names: Sequence[str]) -> list[str]:
        """Return the names of the pooled features.

        Args:
            channel_names: The name of each input channel.

        Returns:
            One name for each feature.
        """
        raise NotImplementedError

    def fit_points(self, points: Tensor) -> Self:
        """Fit the pool's state on ``points``. The default implementation does nothing.

        Args:
            points: A sample ``(P, C)``.

        Returns:
            This module.
        """
        return self

    def forward(self, maps: Tensor, mask: Tensor | None = None) -> Tensor:
        """Pool feature maps over their positions.

        Args:
            maps: ``(..., C, H, W)``.
            mask: Boolean or non-negative position weights ``(..., 1, H, W)``. By default all weights are equal.

        Returns:
            Features ``(..., F)``.
        """
        check_images(maps)
        return pool_maps(self.pool, maps, mask)


class CovariancePool(Pool):
    """The channel means and covariances of a feature map: ``(..., C, H, W)`` to ``(..., C + C (C + 1) / 2)``.

    The output is the mean, then the upper triangle of ``(covariance + 0.001 I)^¼`` in row-major order. The matrix root
    compresses the largest eigenvalues. The input's standard deviations should be between 0.1 and 3. From about 10,
    float32 cannot resolve the term 0.001 beside the largest variances, which inflates the smallest eigenvalues.

    Args:
        exact: If False, the root is a truncated iteration that shrinks the smallest eigenvalues.
            ``HybridDescriptor`` uses it, and so does a layer that loads the state of release 0.2.0.
    """

    # Torch stores this number in the metadata of a `state_dict`. Version 1 had no exact root.
    _version = 2

    def __init__(self, exact: bool = True) -> None:
        super().__init__(exact=exact)
        self.exact = exact

    def pool(self, points: Tensor, shares: Tensor) -> Tensor:
        (features,) = pool_covariances([WeightedPoints(points, shares)], self.exact)
        return features

    def get_feature_names(self, channel_names: Sequence[str]) -> list[str]:
        return get_covariance_names(channel_names)

    def _reset_own_state(self) -> None:
        self.exact = self.options["exact"]

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if self.options["exact"] and not self.exact:
            destination[prefix + _TRUNCATED_ROOT_KEY] = torch.ones(())

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *arguments: Any
    ) -> None:
        # `load_state_dict` passes a copy, so this does not modify the caller's dictionary.
        has_truncated_root = state_dict.pop(prefix + _TRUNCATED_ROOT_KEY, None) is not None
        version = local_metadata.get("version")
        if self.exact and version == 1:
            _logger.warning(
                "The state_dict of CovariancePool %r predates the exact matrix root, so the layer uses exact=False. "
                "If the other weights were not trained with this layer, set its attribute exact to True.",
                prefix.removesuffix("."),
            )
        if has_truncated_root or version == 1:
            self.exact = False
        elif version is not None:
            self.exact = self.options["exact"]
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *arguments)


class MeanPool(Pool):
    """The weighted mean of each channel."""

    def pool(self, points: Tensor, shares: Tensor) -> Tensor:
        return _average_points(points, shares)

    def get_feature_names(self, channel_names: Sequence[str]) -> list[str]:
        return list(channel_names)


class ExtremePool(Pool):
    """The maximum and the minimum of each channel, minus its mean. Both respond to a single outlying point."""

    def pool(self, points: Tensor, shares: Tensor) -> Tensor:
        # A point with a lower weight requires a larger deviation to become the extreme.
        log_weights = shares.clamp(min=_MIN_POINT_WEIGHT).log()
        relative_log_weights = (log_weights - log_weights.amax(1, keepdim=True))[:, None]
        maxima = (points.mT + relative_log_weights).amax(2)
        minima = (points.mT - relative_log_weights).amin(2)
        extremes = torch.stack([maxima, minima], dim=1)
        means = _average_points(points, shares)[:, None]
        return (extremes - means).flatten(1)

    def get_feature_names(self, channel_names: Sequence[str]) -> list[str]:
        return [f"{extreme}/{name}" for extreme in ("max", "min") for name in channel_names]


class OutlierPool(Pool, Fittable):
    """The response ``⟨max(x · dₖ, 0)⁴⟩^¼`` along each of several outlier directions, which a few points can dominate.

    ``fit_points`` finds the directions ``dₖ`` by k-means on the 1% of the points that have the largest norms.

    Args:
        channels: The dimension of a point.
        directions: The number of directions.
    """

    directions: Tensor

    def __init__(self, channels: int, directions: int) -> None:
        super().__init__(channels=channels, directions=directions)
        check_integer(1, _MAX_OUTLIER_POOL_SIZE, channels=channels, directions=directions)
        self.register_buffer("directions", torch.zeros(directions, channels))

    def fit_points(self, points: Tensor) -> Self:
        outlier_indices = points.norm(dim=1).topk(1 + len(points) // _POINTS_PER_OUTLIER).indices
        outliers = F.normalize(points[outlier_indices])
        centers = fit_kmeans(
            outliers, len(self.directions), outliers.new_ones(len(outliers)), iteration_count=8, seed=0
        )
        self.set_fitted(directions=F.normalize(centers))
        return self

    def pool(self, points: Tensor, shares: Tensor) -> Tensor:
        responses = compute_small_matmul(self.directions.to(points.dtype), points.mT).relu_().mT
        return (_average_points(responses.square().square(), shares) + _RESPONSE_EPSILON) ** 0.25

    def get_feature_names(self, channel_names: Sequence[str]) -> list[str]:
        return [str(index) for index in range(len(self.directions))]

    def _reset_own_state(self) -> None:
        super()._reset_own_state()
        self.directions.zero_()


def _average_points(points: Tensor, weights: Tensor) -> Tensor:
    return (points * weights[..., None]).sum(1)
