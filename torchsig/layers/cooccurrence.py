"""A layer that computes gray-level co-occurrence matrices."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from torchsig.functional.cooccurrence import (
    DEFAULT_TEMPERATURE,
    DistanceMetric,
    check_cooccurrence_options,
    check_level_options,
    cooccurrence_matrix,
)
from torchsig.functional.levels import LevelRange
from torchsig.layers.base import Module


class CooccurrenceMatrix(Module):
    """Computes gray-level co-occurrence matrices: ``(..., C, H, W)`` to ``(..., C, D, 4, levels, levels)``.

    For each of the ``D`` distances, there is a symmetric matrix that sums to 1 for the neighbor to the right,
    below right, below and below left. See ``cooccurrence_matrix``.

    Args:
        levels: The number of gray levels, at most 256.
        distances: The ``D`` distances between the pixels of a pair, in pixels.
        soft: Whether to quantize with sigmoids instead of step functions. The exact matrix also uses their gradient.
        temperature: The width of the sigmoids, in gray levels.
        level_range: With ``full``, an 8-bit value ``v`` has level ``v * levels // 256``. ``region`` spreads the levels
            from the minimum to the maximum of each channel inside the mask.
        bin_width: A fixed width for the levels, which then start at 0 for ``full`` and at the minimum for ``region``.
        metric: How a diagonal distance is measured: ``euclidean`` or ``chebyshev``.
    """

    def __init__(
        self,
        levels: int = 16,
        distances: Sequence[int] = (1,),
        soft: bool = False,
        temperature: float = DEFAULT_TEMPERATURE,
        level_range: LevelRange = "full",
        bin_width: float | None = None,
        metric: DistanceMetric = "euclidean",
    ) -> None:
        distances = np.asarray(distances).tolist()
        super().__init__(
            levels=levels,
            distances=distances,
            soft=soft,
            temperature=temperature,
            level_range=level_range,
            bin_width=bin_width,
            metric=metric,
        )
        check_cooccurrence_options(levels, distances, temperature)
        check_level_options(level_range, bin_width, metric)
        self.levels = int(levels)
        self.distances = tuple(distances)
        self.soft = soft
        self.temperature = temperature
        self.level_range = level_range
        self.bin_width = bin_width
        self.metric = metric

    def forward(self, images: Tensor, mask: Tensor | None = None) -> Tensor:
        """Compute the co-occurrence matrices of each channel.

        Args:
            images: ``(..., C, H, W)``, ``uint8`` or floating point.
            mask: Boolean or non-negative pixel weights ``(..., 1, H, W)``. The weight of a pixel pair is the minimum of
                its two weights.

        Returns:
            Matrices ``(..., C, D, 4, levels, levels)``.
        """
        return cooccurrence_matrix(
            images,
            self.levels,
            self.distances,
            self.soft,
            self.temperature,
            mask,
            self.level_range,
            self.bin_width,
            self.metric,
        )
