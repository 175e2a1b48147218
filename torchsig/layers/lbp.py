"""A layer that computes histograms of local binary patterns."""

from torch import Tensor

from torchsig.functional.lbp import DEFAULT_TEMPERATURE, lbp_histogram
from torchsig.functional.patterns import LBPMapping, check_lbp_options, count_lbp_bins
from torchsig.functional.primitives.options import check_positive
from torchsig.functional.primitives.separable import Padding, PaddingMode
from torchsig.layers.base import Module
from torchsig.layers.bounded import BoundedParameter

_MAX_TEMPERATURE_RATIO = 100


class LBPHistogram(Module):
    """Computes each channel's histogram of local binary patterns: ``(..., C, H, W)`` to ``(..., C, bins)``.

    If ``window`` is set, the output is ``(..., C * bins, H', W')``. See ``lbp_histogram``.

    Args:
        points: The number of sampling points on the circle.
        radius: The radius of the circle, in pixels.
        mapping: The mapping from patterns to bins: ``none``, ``u2``, ``ri``, ``riu2`` or ``fourier``.
        soft: Whether to compute bits with sigmoids instead of step functions. The exact histogram also uses their
            gradient.
        temperature: The width of the sigmoids, on a scale where white is 1.
        window: The edge length of the square windows, with one histogram per window. None uses the entire image.
        stride: The step between windows, in pixels. The default is ``window``.
        padding: As for a ``Conv2d`` whose kernel size is ``window + 2 ⌈radius⌉``.
        padding_mode: As for ``Conv2d``.
        learnable: Whether to train ``temperature``, within a factor of 100 of its initial value.
    """

    def __init__(
        self,
        points: int = 8,
        radius: float = 1,
        mapping: LBPMapping = "u2",
        soft: bool = False,
        temperature: float = DEFAULT_TEMPERATURE,
        window: int | None = None,
        stride: int | None = None,
        padding: Padding = 0,
        padding_mode: PaddingMode = "reflect",
        learnable: bool = False,
    ) -> None:
        super().__init__(
            points=points,
            radius=radius,
            mapping=mapping,
            soft=soft,
            temperature=temperature,
            window=window,
            stride=stride,
            padding=padding,
            padding_mode=padding_mode,
            learnable=learnable,
        )
        check_lbp_options(points, radius, mapping)
        check_positive(temperature=temperature)
        self.points = points
        self.radius = radius
        self.mapping = mapping
        self.soft = soft
        self.window = window
        self.stride = stride
        self.padding = padding
        self.padding_mode = padding_mode
        self.bins = count_lbp_bins(points, mapping)
        self.softness = (
            BoundedParameter(
                "temperature", temperature, temperature / _MAX_TEMPERATURE_RATIO, temperature * _MAX_TEMPERATURE_RATIO
            )
            if learnable
            else temperature
        )

    @property
    def temperature(self) -> float | Tensor:
        """The current value of ``temperature``, which is a tensor if it is learnable."""
        return self.softness() if isinstance(self.softness, BoundedParameter) else self.softness

    def out_channels(self, in_channels: int) -> int:
        """Return the number of output channels when ``window`` is set.

        Args:
            in_channels: The number of input channels, ``C``.

        Returns:
            ``C * bins``.
        """
        return in_channels * self.bins

    def forward(self, images: Tensor, mask: Tensor | None = None) -> Tensor:
        """Compute the pattern histogram of each channel, globally or in windows if ``window`` is set.

        Args:
            images: ``(..., C, H, W)``, ``uint8`` or floating point.
            mask: Boolean or non-negative pixel weights ``(..., 1, H, W)``. The weight of a pattern is the minimum
                weight of its pixels.

        Returns:
            Histograms ``(..., C, bins)``, or ``(..., C * bins, H', W')`` if ``window`` is set.
        """
        return lbp_histogram(
            images,
            points=self.points,
            radius=self.radius,
            mapping=self.mapping,
            soft=self.soft,
            temperature=self.temperature,
            window=self.window,
            stride=self.stride,
            padding=self.padding,
            padding_mode=self.padding_mode,
            mask=mask,
        )
