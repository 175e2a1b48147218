"""Codebook pooling as a layer."""

import math
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from torchsig.functional.clustering import compute_squared_distances, fit_kmeans
from torchsig.functional.codebook import assign_points, pool_points
from torchsig.functional.masks import check_mask, zero_background
from torchsig.functional.pooling import flatten_to_points, pool_maps
from torchsig.functional.primitives.options import check_integer, check_padding, check_window
from torchsig.functional.primitives.separable import (
    Padding,
    PaddingMode,
    get_min_input_size,
    get_padding_width,
    pad_for_kernel,
)
from torchsig.functional.samples import Images, iterate_shuffled_images, sample_points
from torchsig.functional.tensors import (
    as_float,
    check_images,
    compute_safe_ratio,
    disable_autocast,
    in_blocks,
    narrow_like,
)
from torchsig.layers.base import Fittable
from torchsig.layers.pools import Pool
from torchsig.layers.whitening import Whitening
from torchsig.randomness import get_generator

_MAX_CODEBOOK_SIZE = 1 << 16
# Scales the squared widths. Widely overlapping units reduce the variance of the features between images of a class.
_SOFTNESS = 0.7
_MAX_LOG_WIDTH_RATIO = math.log(100)
_MIN_QUANTIZATION_ERROR = 1e-2


class CodebookPool(Pool, Fittable):
    """Soft-assignment pooling through RBF units: ``(..., C, H, W)`` to ``(..., codes * (1 + D))``.

    The channels are standardized and partially whitened to ``D = min(C, components)`` values, to which
    ``codebook_pool`` is applied. ``fit`` sets the projection, the centers and the widths. With ``learnable=True`` and
    ``channels``, the layer also works from its random initialization.

    Args:
        channels: The number of input channels, C. If None, ``fit`` infers C.
        codes: The number of units.
        components: The maximum number of principal components.
        window: If set, the output is each unit's mean assignment in square windows of this size,
            ``(..., codes, H', W')``. A size of 1 produces a soft segmentation.
        stride: The distance between windows. The default is ``window``.
        padding: As for a ``Conv2d`` whose kernel size is ``window``.
        padding_mode: As for ``Conv2d``.
        learnable: Whether the projection, the centers and the widths are trainable. The widths are limited to a factor
            of 100 of their initial value.
    """

    fixed_shapes = ("log_widths",)
    centres: Tensor
    start_width: Tensor
    log_widths: Tensor

    def __init__(
        self,
        channels: int | None = None,
        codes: int = 16,
        components: int = 64,
        window: int | None = None,
        stride: int | None = None,
        padding: Padding = 0,
        padding_mode: PaddingMode = "reflect",
        learnable: bool = False,
    ) -> None:
        super().__init__(
            channels=channels,
            codes=codes,
            components=components,
            window=window,
            stride=stride,
            padding=padding,
            padding_mode=padding_mode,
            learnable=learnable,
        )
        if channels is not None:
            check_integer(1, _MAX_CODEBOOK_SIZE, channels=channels)
        check_integer(1, _MAX_CODEBOOK_SIZE, codes=codes, components=components)
        check_window(window, stride)
        check_padding(padding, padding_mode)
        self.window = window
        self.stride = stride
        self.padding = padding
        self.padding_mode = padding_mode
        self.whitening = Whitening(channels or 0, components, power=0.6, learnable=learnable)
        self.register_state("centres", torch.empty(0), learnable)
        self.register_buffer("start_width", torch.empty(()))
        self.register_state("log_widths", torch.empty(codes), learnable)
        self._reset_own_state()

    @property
    def out_features(self) -> int:
        """The length of the pooled vector."""
        return self.centres.numel() + len(self.centres)

    @property
    def widths(self) -> Tensor:
        """The current width of each unit, ``(codes,)``."""
        return self.start_width * torch.exp(_MAX_LOG_WIDTH_RATIO * torch.tanh(self.log_widths / _MAX_LOG_WIDTH_RATIO))

    def fit(self, maps: Images, masks: Images | None = None) -> Self:
        """Fit the projection, the centers and the widths. The result is deterministic.

        Args:
            maps: A batch ``(..., C, H, W)``, or a list of maps ``(C, H, W)`` of any sizes.
            masks: Boolean or weight masks: a tensor ``(..., 1, H, W)``, or a list with one mask for each map.

        Returns:
            This module.
        """
        batches = list(iterate_shuffled_images(maps, masks))
        for batch in batches:
            channel_count = self.options["channels"] or batches[0].images.shape[1]
            check_images(batch.images, channels=(channel_count,))
        return self.fit_points(sample_points(batches, len(batches)))

    def fit_points(self, points: Tensor) -> Self:
        """Fit the projection, the centers and the widths on a sample of points.

        Args:
            points: ``(P, C)``.

        Returns:
            This module.
        """
        with torch.no_grad(), disable_autocast(points.cpu()):
            self.whitening.fit(points)
            whitened_points = self.whitening(points.to(self.centres.device)).cpu()
            centers = fit_kmeans(
                whitened_points, len(self.centres), whitened_points.new_ones(len(points)), iteration_count=12, seed=0
            )
            nearest_distances = compute_squared_distances(whitened_points, centers).amin(1)
            quantization_error = nearest_distances.mean().clamp(min=_MIN_QUANTIZATION_ERROR)
        width = (_SOFTNESS * quantization_error / math.sqrt(centers.shape[1])).sqrt()
        self.set_fitted(centres=centers, start_width=width, log_widths=centers.new_zeros(len(centers)))
        return self

    def pool(self, points: Tensor, shares: Tensor) -> Tensor:
        """Pool a batch of weighted point sets.

        Args:
            points: ``(N, P, C)``.
            shares: The weights of the points, ``(N or 1, P)``. Each row sums to 1.

        Returns:
            Features ``(N, out_features)``.
        """
        return pool_points(self.whitening(points), shares, self.centres, self.widths)

    def get_feature_names(self, channel_names: Sequence[str]) -> list[str]:
        code_count, dimension = self.centres.shape
        suffixes = ["share", *range(dimension)]
        return [f"{code}/{suffix}" for code in range(code_count) for suffix in suffixes]

    def forward(self, maps: Tensor, mask: Tensor | None = None) -> Tensor:
        """Pool feature maps globally, or in windows if ``window`` is set.

        Args:
            maps: ``(..., C, H, W)``.
            mask: Boolean or non-negative pixel weights ``(..., 1, H, W)``. By default all weights are equal.

        Returns:
            Features ``(..., out_features)``, or mean assignments ``(..., codes, H', W')`` if ``window`` is set.
        """
        self.check_fitted()
        padding_width = get_padding_width(self.padding, self.window or 1)
        min_size = 1 if self.window is None else get_min_input_size(self.window, padding_width)
        check_images(maps, min_size, channels=(len(self.whitening.mean),))
        if self.window is None:
            return pool_maps(self.pool, maps, mask)
        return narrow_like(in_blocks(self._pool_windows, maps, mask=check_mask(mask, maps)), maps)

    def _reset_own_state(self) -> None:
        super()._reset_own_state()
        code_count = len(self.log_widths)
        dimension = self.whitening.projection.shape[1]
        centers = torch.randn(code_count, dimension, device="cpu", generator=get_generator()) / 2
        width = centers.new_tensor(math.sqrt(_SOFTNESS * math.sqrt(dimension)))
        self._assign_state(centres=centers, start_width=width, log_widths=centers.new_zeros(code_count))
        if self.options["learnable"] and self.options["channels"] is not None:
            self.whitening.set_fitted()
            self.set_fitted()

    def _pool_windows(self, maps: Tensor, mask: Tensor | None = None) -> Tensor:
        assert self.window is not None
        window = self.window

        def pad_maps(planes: Tensor) -> Tensor:
            padded_planes = pad_for_kernel(planes.flatten(0, 1), window, self.padding, self.padding_mode)
            return torch.unflatten(padded_planes, 0, planes.shape[:2])

        padded_maps = pad_maps(as_float(zero_background(maps, mask)))
        assignments = assign_points(self.whitening(flatten_to_points(padded_maps)), self.centres, self.widths)
        assignments = assignments.unflatten(-1, padded_maps.shape[2:])
        if mask is None:
            return F.avg_pool2d(assignments, window, self.stride)
        # The complement of `mask` is padded, so that zero-padded pixels have weight 1, as in the unmasked case.
        weights = 1 - pad_maps(1 - mask.to(padded_maps.dtype))
        weighted_means = F.avg_pool2d(assignments * weights, window, self.stride)
        return compute_safe_ratio(weighted_means, F.avg_pool2d(weights, window, self.stride))
