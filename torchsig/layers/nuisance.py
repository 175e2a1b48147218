"""Attenuation of the feature directions that respond to label-preserving perturbations of the image."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor

from torchsig.functional.primitives.bases import get_constant_tensors
from torchsig.functional.primitives.statistics import compute_column_statistics
from torchsig.functional.tensors import compute_exact_bmm
from torchsig.layers.base import Fittable
from torchsig.types import Array

# A direction is halved when its perturbation variance is three times this fraction of its block's total variance.
_TOLERANCE = 0.01
# Shorter blocks, such as a mean color, are skipped, because shrinking a direction would only mix their features.
_MIN_BLOCK_LENGTH = 4


class NuisanceProjection(Fittable):
    """Shrinkage of features ``(N, F)`` along ``rank`` directions of each block, fitted in standardized units.

    A direction in which the perturbations have the variance v is scaled by ``1 / √(1 + v / t)``, with t a small
    tolerance. For a ridge regression, this approximates training on the perturbed images too. The map is invertible, so
    classes that differ only in these directions remain separable. The output has the units of the input.

    Args:
        blocks: The lengths of consecutive feature blocks. Blocks are not mixed, so their feature names remain valid.
        rank: The number of directions in each block.
    """

    fixed_shapes = ("mean", "probes", "directions")
    mean: Tensor
    # `probes` maps features to direction coefficients, and `directions` maps the coefficients back to features.
    probes: Tensor
    directions: Tensor

    def __init__(self, blocks: Sequence[int], rank: int) -> None:
        super().__init__(blocks=list(blocks), rank=rank)
        self.block_lengths = list(blocks)
        # All blocks are padded to the same length, so that one batched matrix product processes them.
        padded_length = max(blocks)
        self.register_buffer("mean", torch.zeros(sum(blocks)))
        self.register_buffer("probes", torch.zeros(len(blocks) * padded_length, rank))
        self.register_buffer("directions", torch.zeros(len(blocks) * rank, padded_length))

    def fit(self, features: Tensor, perturbed_features: Tensor) -> Self:
        """Fit the principal directions of ``perturbed_features - features``. Both are ``(N, F)``."""
        features = features.cpu().double()
        perturbed_features = perturbed_features.cpu().double()
        statistics = compute_column_statistics(torch.cat([features, perturbed_features]))
        scale = torch.where(statistics.is_varying, 1 / statistics.std, 0)
        block_differences = ((perturbed_features - features) * scale).split(self.block_lengths, 1)

        rank = self.probes.shape[1]
        axes = features.new_zeros(len(self.block_lengths), rank, max(self.block_lengths))
        for differences, block_axes in zip(block_differences, axes, strict=True):
            block_length = differences.shape[1]
            if block_length < _MIN_BLOCK_LENGTH:
                continue
            _, singular_values, right_vectors = torch.linalg.svd(differences, full_matrices=False)
            leading_singular_values = singular_values[:rank, None]
            gains = (1 + leading_singular_values.square() / (differences.numel() * _TOLERANCE)).rsqrt()
            block_axes[: len(gains), :block_length] = right_vectors[:rank] * (1 - gains).sqrt()

        padding_indices = self._get_padding_indices(features)[0].view(len(self.block_lengths), 1, -1)
        probes = (axes * scale[padding_indices]).mT
        directions = axes * torch.where(statistics.is_varying, statistics.std, 0)[padding_indices]
        self.set_fitted(mean=features.mean(0), probes=probes.flatten(0, 1), directions=directions.flatten(0, 1))
        return self

    def forward(self, features: Tensor) -> Tensor:
        """Shrink features along the fitted directions.

        Args:
            features: ``(N, F)``, where ``F = sum(blocks)``.

        Returns:
            Features ``(N, F)``, in the units of the input.
        """
        block_count = len(self.block_lengths)
        padded_length = self.directions.shape[1]
        probes = self.probes.to(features.dtype).view(block_count, padded_length, -1)
        directions = self.directions.to(features.dtype).view(block_count, -1, padded_length)
        padding_indices, unpadding_indices = self._get_padding_indices(features)
        padded_features = (features - self.mean.to(features.dtype)).index_select(1, padding_indices)
        coefficients = compute_exact_bmm(padded_features.view(-1, block_count, padded_length).transpose(0, 1), probes)
        correction = compute_exact_bmm(directions.mT, coefficients.mT)
        return features - correction.flatten(0, 1).index_select(0, unpadding_indices).T

    def _get_padding_indices(self, like: Tensor) -> tuple[Tensor, ...]:
        return get_constant_tensors(_build_padding_indices, *self.block_lengths, like=like)

    def _reset_own_state(self) -> None:
        super()._reset_own_state()
        for buffer in (self.mean, self.probes, self.directions):
            buffer.zero_()


def _build_padding_indices(*block_lengths: int) -> tuple[Array, Array]:
    """Return the indices that pad every block to the maximum length, and the indices that remove that padding."""
    is_feature = (np.arange(max(block_lengths)) < np.array(block_lengths)[:, None]).flatten()
    return is_feature.cumsum() - 1, np.flatnonzero(is_feature)
