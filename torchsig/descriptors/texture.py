"""Classical per-channel texture features, for entire images and for regions such as cells."""

import math
from collections.abc import Sequence
from itertools import product

import torch
from torch import Tensor

from torchsig.descriptors.per_channel import PerChannelDescriptor, StoredValueDescriptor
from torchsig.functional.channels import Channels
from torchsig.functional.cooccurrence import MAX_LEVELS, DistanceMetric
from torchsig.functional.haralick import (
    HARALICK_STATISTIC_NAMES,
    HaralickConvention,
    check_convention,
    haralick_statistics,
)
from torchsig.functional.levels import LevelRange
from torchsig.functional.patterns import LBPMapping
from torchsig.functional.stored_values import ValueRanges, restore_stored_values
from torchsig.functional.tensors import BLOCK_ELEMENT_COUNT
from torchsig.layers.cooccurrence import CooccurrenceMatrix
from torchsig.layers.lbp import LBPHistogram

_DEFAULT_LEVEL_COUNT = 16
_ANGLES_DEGREES = (0, 45, 90, 135)
# The index of each of Haralick's angles among the directions of `CooccurrenceMatrix`.
_HARALICK_DIRECTION_INDICES = (0, 3, 2, 1)
# `HaralickDescriptor` uses blocks of `BLOCK_ELEMENT_COUNT` at this number of matrix entries per channel and direction.
_REFERENCE_MATRIX_ENTRY_COUNT = 1024
_MIN_MATRIX_ENTRY_COUNT = 256


class LBPDescriptor(PerChannelDescriptor):
    """Each channel's histogram of local binary patterns: ``(..., C, H, W)`` to ``(..., C * bins)``.

    Features are named as in ``red/lbp/7``. A region that contains no complete sampling circle yields zeros. See
    ``lbp_histogram``.

    Args:
        points: The number of sampling points on the circle.
        radius: The radius of the circle, in pixels.
        mapping: The mapping from patterns to bins: ``u2``, ``none``, or the rotation-invariant ``riu2``, ``ri`` or
            ``fourier``.
        channels: The number of channels, or their names. If None, ``fit`` and the commands infer the channels. RGB is
            assumed before ``fit``.
    """

    def __init__(
        self, points: int = 8, radius: float = 1, mapping: LBPMapping = "riu2", channels: Channels | None = None
    ) -> None:
        super().__init__(channels, points=points, radius=radius, mapping=mapping)
        self.histogram = LBPHistogram(points, radius, mapping)
        self.channel_feature_names = [f"lbp/{index}" for index in range(self.histogram.bins)]
        self.min_edge_length = 2 * math.ceil(radius) + 1

    def describe(self, images: Tensor, mask: Tensor | None = None) -> Tensor:
        histograms: Tensor = self.histogram(images, mask)
        return histograms.flatten(1)


class HaralickDescriptor(StoredValueDescriptor):
    """Haralick's 13 statistics of each channel's co-occurrence matrices: ``(..., C, H, W)`` to ``(..., out_features)``.

    The defaults follow the Image Biomarker Standardisation Initiative (IBSI), with a fixed bin number. Features are
    named as in ``red/haralick/1/contrast``, where 1 is the distance. A region without a pixel pair at that distance
    yields zeros. See ``haralick_statistics``.

    Args:
        levels: The number of gray levels, at most 256. The default is 16, or 256 with ``bin_width``.
        distances: The distances between the pixels of a pair, in pixels.
        average: Whether to average each statistic over the directions that have a pixel pair, for invariance
            to flips and 90° rotations. Otherwise the names include the angle, as in ``red/haralick/1/45/contrast``.
        channels: The number of channels, or their names. If None, ``fit`` and the commands infer the channels. RGB is
            assumed before ``fit``.
        level_range: ``region`` spreads the levels from the minimum to the maximum of each channel in each image or
            region. ``full`` spreads them from black to white, so an 8-bit value ``v`` has level ``v * levels // 256``.
        bin_width: The width of a level in the unit of ``value_ranges``, for IBSI's fixed bin size. The levels then
            start at the minimum for ``region`` and at 0 for ``full``, and the last level includes all greater values.
        metric: A diagonal neighbor at distance d is d rows and columns away for ``chebyshev``, and ``round(d / √2)``
            for ``euclidean``, as in scikit-image.
        convention: With ``ibsi``, 45° points up and to the right, as in Haralick's paper. ``mahotas`` swaps 45° and
            135°, as that library and scikit-image do, and selects its ``sum_average`` and ``difference_variance``.
        value_ranges: The stored values that correspond to the inputs 0 and 1, which only ``bin_width`` needs. The
            commands set them, so that ``bin_width`` is in the files' stored unit.
    """

    def __init__(
        self,
        levels: int | None = None,
        distances: Sequence[int] = (1,),
        average: bool = True,
        channels: Channels | None = None,
        level_range: LevelRange = "region",
        bin_width: float | None = None,
        metric: DistanceMetric = "chebyshev",
        convention: HaralickConvention = "ibsi",
        value_ranges: ValueRanges | None = None,
    ) -> None:
        check_convention(convention)
        if levels is None:
            levels = _DEFAULT_LEVEL_COUNT if bin_width is None else MAX_LEVELS
        matrix = CooccurrenceMatrix(levels, distances, level_range=level_range, bin_width=bin_width, metric=metric)
        super().__init__(
            channels,
            value_ranges,
            levels=levels,
            distances=list(matrix.distances),
            average=average,
            level_range=level_range,
            bin_width=bin_width,
            metric=metric,
            convention=convention,
        )
        self.matrix = matrix
        self.average = average
        self.convention = convention
        self.min_edge_length = max(matrix.distances) + 1
        angle_prefixes = [""] if average else [f"{angle}/" for angle in _ANGLES_DEGREES]
        self.channel_feature_names = [
            f"haralick/{distance}/{angle_prefix}{statistic}"
            for distance, angle_prefix, statistic in product(matrix.distances, angle_prefixes, HARALICK_STATISTIC_NAMES)
        ]
        # Large blocks amortize the overhead of the statistics' many small operations. The divisor bounds memory use,
        # because the matrices of a small crop can be larger than the crop.
        matrix_entry_count = max(_MIN_MATRIX_ENTRY_COUNT, len(matrix.distances) * levels**2)
        self.block_element_count = BLOCK_ELEMENT_COUNT * _REFERENCE_MATRIX_ENTRY_COUNT // matrix_entry_count

    @property
    def uses_stored_values(self) -> bool:
        return self.options["bin_width"] is not None

    def compute_matrices(self, images: Tensor, mask: Tensor | None = None) -> Tensor:
        """Compute the co-occurrence matrices whose statistics are the features.

        Args:
            images: ``(..., C, H, W)``, with the descriptor's channels.
            mask: Boolean or non-negative pixel weights ``(..., 1, H, W)``.

        Returns:
            The output of ``CooccurrenceMatrix``.
        """
        values = restore_stored_values(images, self.value_ranges) if self.uses_stored_values else images
        matrices: Tensor = self.matrix(values, mask)
        return matrices

    def describe(self, images: Tensor, mask: Tensor | None = None) -> Tensor:
        statistics = haralick_statistics(self.compute_matrices(images, mask), self.convention)
        if self.average:
            # Statistic 0 is the angular second moment, which is zero only for a direction without pixel pairs.
            angular_second_moments = statistics[..., :1]
            direction_counts = (angular_second_moments > 0).sum(-2)
            statistics = statistics.sum(-2) / direction_counts.clamp_min(1)
        elif self.convention == "ibsi":
            statistics = torch.stack([statistics[..., index, :] for index in _HARALICK_DIRECTION_INDICES], dim=-2)
        return statistics.flatten(1)
