"""Discretization of pixel values into gray levels, as the Image Biomarker Standardisation Initiative defines it."""

import math
from typing import Literal

import torch
from torch import Tensor

from torchsig.functional.gradients import MIN_CONTRAST, attenuate_gradient
from torchsig.functional.region_masks import compute_extrema
from torchsig.functional.stored_values import ROUNDING_TOLERANCE
from torchsig.functional.tensors import get_float_dtype, promote_float_dtype

LevelRange = Literal["region", "full"]

_UINT8_MAX = 255
# The gradient of a level is inversely proportional to the spread of the values, and must fit in float32.
_MIN_SPREAD = 1e-30


def scale_to_bins(
    planes: Tensor, mask: Tensor | None, level_count: int, level_range: LevelRange, bin_width: float | None
) -> Tensor:
    """Map ``planes`` ``(N, H, W)``, which are zero outside ``mask``, to floats whose integer part is the gray level.

    The first bin starts at the region's minimum, or at 0 if ``level_range`` is ``full``. Without ``bin_width``,
    ``level_count`` bins end at the region's maximum.
    """
    # The passes over `uint8` pixels are faster, so the factor that normalizes them is applied to `bin_width` instead.
    values = promote_float_dtype(planes)
    white_value = _UINT8_MAX if planes.dtype == torch.uint8 else 1
    dtype = get_float_dtype(planes)
    foreground = None if mask is None else (mask > 0 if mask.is_floating_point() else mask.byte()).flatten(1)
    minimum, maximum = [extremum.to(dtype) for extremum in compute_extrema(values.flatten(1), foreground)]
    # Integer data often lies exactly on a bin edge, where rounding error must not move it to the previous bin.
    tolerance = ROUNDING_TOLERANCE * torch.maximum(minimum.abs(), maximum.abs()).detach()
    origin = minimum - tolerance if level_range == "region" else -tolerance
    shifted_values = values.to(dtype, copy=True).sub_(origin[:, None, None])
    if bin_width is not None:
        return shifted_values.div_(bin_width * white_value)
    spread = maximum - minimum
    is_constant = spread <= tolerance.clamp_min(_MIN_SPREAD)
    bin_widths = torch.where(is_constant, math.inf, spread / level_count)
    return attenuate_gradient(shifted_values.div_(bin_widths[:, None, None]), spread[:, None, None], MIN_CONTRAST)
