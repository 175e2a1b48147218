"""The spatial weights with which the blocks of a ``PooledDescriptor`` pool the grid."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchsig.functional.grid import GridCoordinates, compute_weighted_mean
from torchsig.functional.scene import compute_gaussian_weights

# The rings are about 2 sigma apart, so that they cover the image evenly from the center to near the edge.
_RING_SIGMA = 0.12
_RING_SPACING = 0.225
_RING_COUNT = 5
_RING_RADII = {f"ring_{index}": _RING_SPACING * index for index in range(_RING_COUNT)}
# Offsets that prevent a division by zero in an image with no dark area.
_DARKNESS_WEIGHT_EPSILON = 1e-4
_TYPICAL_DARKNESS_EPSILON = 1e-3
# The sigmoid of lesion membership, as a function of darkness divided by typical darkness.
_MEMBERSHIP_SLOPE = 6
_MEMBERSHIP_BIAS = 3
# Offsets that make the total weight of each lesion region positive.
_INSIDE_WEIGHT_OFFSET = 0.01
_BORDER_WEIGHT_OFFSET = 0.002
_MAX_OUTSIDE_WEIGHT = 1.01
LESION_REGIONS = ("inside", "border", "outside")
REGIONS = ("frame", "salient", "centre", *_RING_RADII, *LESION_REGIONS)


def compute_region_weights(
    regions: Sequence[str],
    coordinates: GridCoordinates,
    visible_coverage: Tensor,
    relative_luminance: Tensor,
    focus: float,
) -> dict[str, Tensor]:
    """Return unnormalized weights ``(N or 1, 1, H, W)`` for at least each of ``regions``.

    ``focus`` is the sigma of the ``centre`` window. Only ``LESION_REGIONS`` read ``relative_luminance``. The weights of
    ``salient`` are those of ``frame``, which a block then multiplies by the saliency of its inputs.
    """
    weights = {"frame": coordinates.coverage, "salient": coordinates.coverage}
    has_lesion_region = any([region in regions for region in LESION_REGIONS])
    if has_lesion_region or "centre" in regions:
        weights["centre"] = visible_coverage * compute_gaussian_weights(coordinates.radius, focus)
    if has_lesion_region:
        weights |= compute_lesion_weights(relative_luminance, weights["centre"])
    for region, ring_radius in _RING_RADII.items():
        if region in regions:
            weights[region] = visible_coverage * compute_gaussian_weights(coordinates.radius - ring_radius, _RING_SIGMA)
    return weights


def compute_lesion_weights(relative_luminance: Tensor, weights: Tensor) -> dict[str, Tensor]:
    """Split ``weights`` softly into the inside, border and outside of the area that is darker than the background.

    The border is at half of the lesion's typical darkness. Every region has a positive total weight.
    """
    darkness = -relative_luminance
    typical_darkness = compute_weighted_mean(darkness.relu(), weights * (darkness.relu() + _DARKNESS_WEIGHT_EPSILON))
    membership_logits = _MEMBERSHIP_SLOPE * darkness / (typical_darkness + _TYPICAL_DARKNESS_EPSILON) - _MEMBERSHIP_BIAS
    membership = torch.sigmoid(membership_logits)
    return {
        "inside": weights * (membership + _INSIDE_WEIGHT_OFFSET),
        "border": weights * (membership * (1 - membership) + _BORDER_WEIGHT_OFFSET),
        "outside": weights * (_MAX_OUTSIDE_WEIGHT - membership),
    }
