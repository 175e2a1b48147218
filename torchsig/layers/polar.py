"""Layers for log-polar sampling and the Mellin magnitude."""

import torch
from torch import Tensor, nn

from torchsig.functional.polar import CenterMode, log_polar, mellin_magnitude
from torchsig.layers.base import Module


class _PolarLayer(Module):
    """Stores the options of a log-polar grid, and the learnable offset of its center."""

    def __init__(
        self,
        angles: int = 128,
        radii: int = 128,
        min_radius: float = 1.0,
        max_radius: float | None = None,
        centre: CenterMode = "image",
        learnable: bool = False,
    ) -> None:
        super().__init__(
            angles=angles, radii=radii, min_radius=min_radius, max_radius=max_radius, centre=centre, learnable=learnable
        )
        self.angle_count = angles
        self.radius_count = radii
        self.min_radius = min_radius
        self.max_radius = max_radius
        self.center_mode = centre
        self.raw_offset = nn.Parameter(torch.zeros(2)) if learnable else None

    @property
    def offset(self) -> Tensor | None:
        """The learned (vertical, horizontal) offset of the center, in (-1, 1) times half the image size, or None."""
        return None if self.raw_offset is None else self.raw_offset.tanh()

    def _reset_own_state(self) -> None:
        if self.raw_offset is not None:
            nn.init.zeros_(self.raw_offset)


class LogPolar(_PolarLayer):
    """Resamples images on a log-polar grid: ``(..., C, H, W)`` to ``(..., C, angles, radii)``. See ``log_polar``.

    Args:
        angles: The number of output rows, which span 360°.
        radii: The number of output columns, which are spaced logarithmically.
        min_radius: The smallest radius, in pixels.
        max_radius: The upper bound of the radii, in pixels. The default is the radius of the inscribed circle.
        centre: ``"image"``, or ``"spectrum"`` for the output of ``FFTMagnitude``.
        learnable: Whether to train an offset of the center, constrained to the image.
    """

    def forward(self, images: Tensor) -> Tensor:
        """Resample each channel on the log-polar grid.

        Args:
            images: ``(..., C, H, W)``, ``uint8`` or floating point.

        Returns:
            Floating-point samples ``(..., C, angles, radii)``.
        """
        return log_polar(
            images, self.angle_count, self.radius_count, self.min_radius, self.max_radius, self.center_mode, self.offset
        )


class MellinMagnitude(_PolarLayer):
    """Computes the FFT magnitude of the log-polar image: ``(..., C, H, W)`` to ``(..., C, angles, radii)``.

    The result is invariant to rotation and scaling about the center. See ``mellin_magnitude``.

    Args:
        angles: The number of rows of the log-polar grid, which span 360°.
        radii: The number of columns of the log-polar grid, which are spaced logarithmically.
        min_radius: The smallest radius, in pixels.
        max_radius: The upper bound of the radii, in pixels. The default is the radius of the inscribed circle.
        centre: ``"image"``, or ``"spectrum"`` for the output of ``FFTMagnitude``.
        learnable: Whether to train an offset of the center, constrained to the image.
    """

    def forward(self, images: Tensor, mask: Tensor | None = None) -> Tensor:
        """Compute the Mellin magnitude of each channel.

        Args:
            images: ``(..., C, H, W)``, ``uint8`` or floating point.
            mask: Boolean or non-negative pixel weights ``(..., 1, H, W)``. Pixels outside the region are filled with
                the region's mean color.

        Returns:
            Magnitudes ``(..., C, angles, radii)``.
        """
        return mellin_magnitude(
            images,
            self.angle_count,
            self.radius_count,
            self.min_radius,
            self.max_radius,
            self.center_mode,
            self.offset,
            mask,
        )
