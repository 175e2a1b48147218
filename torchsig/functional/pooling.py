"""Conversion of feature maps to the weighted point sets on which pools operate."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchsig.functional.masks import check_mask, zero_background
from torchsig.functional.tensors import as_float, in_blocks, narrow_like

_BLOCK_ELEMENT_COUNT = 1 << 17
# The lower bound of the divisor, so that the weights of an empty mask are zero instead of NaN.
_MIN_WEIGHT_SUM = 1e-12


class WeightedPoints(NamedTuple):
    """``points`` ``(N, P, C)``, and their ``weights`` ``(N or 1, P)``, which sum to 1 in each row."""

    points: Tensor
    weights: Tensor


def flatten_to_points(maps: Tensor) -> Tensor:
    """Convert ``maps`` ``(..., C, H, W)`` to floating-point rows ``(..., H * W, C)``."""
    return as_float(maps).flatten(-2).mT


def compute_point_weights(maps: Tensor, mask: Tensor | None) -> Tensor:
    """Return the weights ``(..., H * W)`` of the points of ``maps``: ``mask`` ``(..., 1, H, W)`` scaled to sum to 1."""
    template = as_float(maps[..., :1, :, :])
    weights = torch.ones_like(template) if mask is None else mask.to(template.dtype).expand_as(template)
    weights = weights.flatten(-3)
    return weights / weights.sum(-1, keepdim=True).clamp(min=_MIN_WEIGHT_SUM)


def pool_maps(pool_fn: Callable[[Tensor, Tensor], Tensor], maps: Tensor, mask: Tensor | None) -> Tensor:
    """Apply ``pool_fn(points, weights)`` to validated ``maps`` ``(..., C, H, W)``, in cache-sized blocks."""

    def pool_block(block: Tensor, block_mask: Tensor | None = None) -> Tensor:
        points = flatten_to_points(zero_background(block, block_mask))
        return pool_fn(points, compute_point_weights(block, block_mask))

    return narrow_like(
        in_blocks(pool_block, maps, block_element_count=_BLOCK_ELEMENT_COUNT, mask=check_mask(mask, maps)), maps
    )
