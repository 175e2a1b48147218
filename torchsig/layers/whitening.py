"""Partial whitening of the channels of a feature map."""

from typing import Self

import torch
from torch import Tensor, nn

from torchsig.functional.primitives.products import compute_small_matmul
from torchsig.functional.primitives.statistics import compute_column_statistics
from torchsig.layers.base import Fittable
from torchsig.randomness import get_generator

# The fraction of the largest standard deviation that is added to each channel's standard deviation.
_STD_REGULARIZATION = 1e-3
# Components with a lower variance are zeroed.
_MIN_COMPONENT_VARIANCE = 1e-6
_VARIANCE_REGULARIZATION = 0.01
_MIN_OUTPUT_VARIANCE = 1e-12


class Whitening(Fittable):
    """Standardization of points ``(..., P, channels)``, and projection onto partially whitened principal components.

    Args:
        channels: The initial dimension of a point. ``fit`` uses the dimension of its ``points``.
        components: The maximum number of principal components.
        power: The degree of whitening. 0 only rotates, and 1 equalizes the variances of the components.
        learnable: Whether the projection is a trainable parameter.
    """

    mean: Tensor
    scale: Tensor
    projection: Tensor

    def __init__(self, channels: int, components: int, power: float, learnable: bool = False) -> None:
        super().__init__(channels=channels, components=components, power=power, learnable=learnable)
        self.components = components
        self.power = power
        self.register_buffer("mean", torch.empty(0))
        self.register_buffer("scale", torch.empty(0))
        self.register_state("projection", torch.empty(0), learnable)
        self._reset_own_state()

    def fit(self, points: Tensor) -> Self:
        """Fit on ``points`` ``(P, channels)``, so that the mean variance of the components is 1."""
        points = points.detach().cpu().double()
        mean, standard_deviation, is_variable = compute_column_statistics(points)
        scale = torch.where(is_variable, 1 / (standard_deviation + _STD_REGULARIZATION * standard_deviation.max()), 0)
        standardized_points = (points - mean) * scale
        variances, axes = torch.linalg.eigh(standardized_points.T @ standardized_points / len(points))
        variances = variances.flip(0)[: self.components]
        axes = axes.flip(1)[:, : self.components]
        gains = torch.where(
            variances > _MIN_COMPONENT_VARIANCE, (variances + _VARIANCE_REGULARIZATION) ** (-self.power / 2), 0
        )
        output_rms = (variances * gains.square()).mean().clamp(min=_MIN_OUTPUT_VARIANCE).sqrt()
        self.set_fitted(mean=mean, scale=scale, projection=axes * gains / output_rms)
        return self

    def forward(self, points: Tensor) -> Tensor:
        """Standardize and project each point.

        Args:
            points: ``(..., P, channels)``.

        Returns:
            Whitened points ``(..., P, min(channels, components))``.
        """
        single_column_maps = points.mT[..., None]
        whitened_columns = self.whiten_maps(single_column_maps)[..., 0]
        return whitened_columns.mT

    def whiten_maps(self, maps: Tensor) -> Tensor:
        """Whiten each position of ``maps`` ``(..., channels, H, W)``, and return ``(..., components, H, W)``."""
        *batch_shape, channel_count, height, width = maps.shape
        matrix = self.projection.to(maps.dtype).T * self.scale.to(maps.dtype)
        centered_maps = maps.reshape(-1, channel_count, height * width) - self.mean.to(maps.dtype)[:, None]
        whitened_maps = compute_small_matmul(matrix, centered_maps)
        return whitened_maps.view(*batch_shape, whitened_maps.shape[1], height, width)

    def _reset_own_state(self) -> None:
        super()._reset_own_state()
        channel_count = self.options["channels"]
        projection = torch.empty(channel_count, min(channel_count, self.components), device="cpu")
        nn.init.orthogonal_(projection, generator=get_generator())
        mean, scale = projection.new_zeros(channel_count), projection.new_ones(channel_count)
        self._assign_state(mean=mean, scale=scale, projection=projection)
