"""Bounds on the gradients of features that are normalized by an image's contrast."""

import torch
from torch import Tensor

from torchsig.functional.tensors import requires_gradient

# Four levels of an 8-bit image, on the scale where white is 1.
MIN_CONTRAST = 4 / 255


def attenuate_gradient(values: Tensor, divisors: Tensor, min_divisors: Tensor | float) -> Tensor:
    """Return ``values``, with its gradient multiplied by ``min(divisors / min_divisors, 1)``.

    The gradient of a ratio is inversely proportional to its divisor. This factor bounds that gradient, and preserves
    its direction. ``divisors`` and ``min_divisors`` broadcast to ``values``.
    """
    if not requires_gradient(values):
        return values
    return torch.lerp(values.detach(), values, (divisors.detach() / min_divisors).clamp(max=1))


def attenuate_low_contrast_gradient(foreground: Tensor) -> Tensor:
    """Apply ``attenuate_gradient`` to the images ``(N, C, H, W)`` whose largest magnitude is below ``MIN_CONTRAST``."""
    if not requires_gradient(foreground):
        return foreground
    contrast = foreground.detach().abs().amax((1, 2, 3), keepdim=True)
    return attenuate_gradient(foreground, contrast, MIN_CONTRAST)
