"""Operations on binary masks that the intensity, shape and co-occurrence features share."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

_MIN_FOREGROUND_WEIGHT = 0.5


class Extrema(NamedTuple):
    """The minimum and the maximum value in a region."""

    minimum: Tensor
    maximum: Tensor


def binarize_mask(mask: Tensor) -> Tensor:
    """Return ``uint8`` ones where the normalized ``mask`` is true or at least 0.5, and zeros elsewhere."""
    return (mask >= _MIN_FOREGROUND_WEIGHT if mask.is_floating_point() else mask).to(torch.uint8)


def find_edge_pixels(foreground: Tensor) -> Tensor:
    """Return the pixels of the ``uint8`` ``foreground`` with a 4-connected neighbor that is not in ``foreground``."""
    height, width = foreground.shape[-2:]
    # In a flattened plane, each neighbor is one long slice, which vectorizes better than many short rows.
    pitch = width + 1
    pixels = F.pad(foreground, (0, 1, 1, 1)).flatten(-2)
    above, left, center, right, below = [
        pixels[..., start : start + height * pitch] for start in (0, pitch - 1, pitch, pitch + 1, 2 * pitch)
    ]
    edge = center - center * (above * below) * (left * right)
    return torch.unflatten(edge, -1, (height, pitch))[..., :width]


def compute_exclusion_offsets(foreground: Tensor) -> Tensor:
    """Return 0 where the float ``foreground`` is 1, and half of the dtype's maximum where it is 0.

    Adding these offsets excludes the background from a minimum, and is faster than ``torch.where`` on a CPU.
    """
    return (1 - foreground) * (torch.finfo(foreground.dtype).max / 2)


def compute_extrema(values: Tensor, foreground: Tensor | None) -> Extrema:
    """Return the extrema of finite ``values`` along the last dimension, or zeros where ``foreground`` is all zeros."""
    if foreground is None:
        return Extrema(values.amin(-1), values.amax(-1))
    foreground = foreground.to(values.dtype)
    if values.dtype == torch.uint8:
        minimum = torch.maximum(values, (1 - foreground) * torch.iinfo(torch.uint8).max).amin(-1)
        maximum = (values * foreground).amax(-1)
    else:
        offsets = compute_exclusion_offsets(foreground)
        minimum = (values + offsets).amin(-1)
        maximum = (values - offsets).amax(-1)
    is_empty = minimum > maximum
    return Extrema(torch.where(is_empty, 0, minimum), torch.where(is_empty, 0, maximum))
