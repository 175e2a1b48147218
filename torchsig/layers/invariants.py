"""A layer that computes rotation-invariant Hermite responses."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from torchsig.errors import InputError
from torchsig.functional.hermite import compute_hermite_radius
from torchsig.functional.invariants import hermite_invariants
from torchsig.functional.primitives.separable import Padding, PaddingMode
from torchsig.layers.base import Module
from torchsig.layers.bounded import BoundedParameter

_RESPONSES_PER_SCALE = 4
_MAX_DERIVATIVE_ORDER = 2
_MAX_SIGMA_RATIO = 2


class HermiteInvariants(Module):
    """Computes 4 steered Hermite responses per channel and scale: ``(..., C, H, W)`` to ``(..., C * S * 4, H', W')``.

    See ``hermite_invariants``.

    Args:
        sigmas: The ``S`` scales, in pixels.
        stride: The sampling step of the output, in pixels.
        padding: As for a ``Conv2d`` whose kernel is the widest filter, except that ``"same"`` supports any ``stride``.
        padding_mode: As for ``Conv2d``.
        learnable: Whether to train each scale, within a factor of 2 of its initial value.
    """

    def __init__(
        self,
        sigmas: Sequence[float] = (1.5, 3.0, 6.0),
        stride: int = 1,
        padding: Padding = "same",
        padding_mode: PaddingMode = "reflect",
        learnable: bool = False,
    ) -> None:
        if np.ndim(sigmas) != 1 or len(sigmas) == 0:
            raise InputError(f"sigmas must be a non-empty list of scales, got {sigmas!r}.")
        sigmas = [float(sigma) for sigma in sigmas]
        super().__init__(sigmas=sigmas, stride=stride, padding=padding, padding_mode=padding_mode, learnable=learnable)
        self.radii = [
            compute_hermite_radius(_MAX_DERIVATIVE_ORDER, _MAX_SIGMA_RATIO * sigma if learnable else sigma)
            for sigma in sigmas
        ]
        self.stride = stride
        self.padding = padding
        self.padding_mode = padding_mode
        self.initial_sigmas = tuple(sigmas)
        self.scales = (
            nn.ModuleList(
                [
                    BoundedParameter("sigma", sigma, sigma / _MAX_SIGMA_RATIO, _MAX_SIGMA_RATIO * sigma)
                    for sigma in sigmas
                ]
            )
            if learnable
            else None
        )

    @property
    def sigmas(self) -> Sequence[float] | Tensor:
        """The current values of ``sigmas``, which are a tensor ``(S,)`` if they are learnable."""
        return self.initial_sigmas if self.scales is None else torch.stack([scale() for scale in self.scales])

    def out_channels(self, in_channels: int) -> int:
        """Return the number of output channels.

        Args:
            in_channels: The number of input channels, ``C``.

        Returns:
            ``C * S * 4``.
        """
        return in_channels * len(self.initial_sigmas) * _RESPONSES_PER_SCALE

    def forward(self, images: Tensor) -> Tensor:
        """Compute the rotation-invariant responses of each channel at each scale.

        Args:
            images: ``(..., C, H, W)``, ``uint8`` or floating point.

        Returns:
            Responses ``(..., C * S * 4, H', W')``, where ``stride`` and ``padding`` determine ``H'`` and ``W'``.
        """
        return hermite_invariants(images, self.sigmas, self.stride, self.padding, self.padding_mode, self.radii)
