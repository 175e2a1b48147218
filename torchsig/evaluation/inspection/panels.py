"""The panels of an inspection figure, and the builders that several figures use."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from torchsig.functional.tensors import as_float
from torchsig.layers.moments import QuaternionMoments

# A panel cannot display more pixels along an axis.
MAX_PANEL_SIZE = 448


class Panel(NamedTuple):
    """The contents of a subplot.

    Attributes:
        title: The subplot's title.
        values: A bar chart ``(L,)``, a scalar map ``(H, W)`` in which NaN is transparent, or RGB ``(3, H, W)``.
        colormap: The name of the matplotlib colormap for a scalar map.
        value_range: The values at both ends of ``colormap``. The default is the range of ``values``.
        circle_radii: The radii in pixels of circles to draw around the center.
    """

    title: str
    values: Tensor
    colormap: str = "magma"
    value_range: tuple[float, float] | None = None
    circle_radii: Sequence[float] = ()


class Section(NamedTuple):
    """A grid of panels under a heading."""

    title: str
    panels: list[Panel]


def build_channel_panels(image: Tensor, channel_names: Sequence[str]) -> list[Panel]:
    """Build a grayscale panel for each channel of a preprocessed ``image`` ``(C, H, W)``.

    The displayed range is [0, 1 / gain], for the largest integer gain that clips no value. The title states a gain
    above 1.
    """
    panels = []
    for name, channel in zip(channel_names, as_float(image), strict=True):
        max_value = float(channel.max())
        gain = max(1, int(1 / max_value)) if max_value > 0 else 1
        title = f"{name}, gain {gain:,}×" if gain > 1 else name
        panels.append(Panel(title, channel, "gray", (0, 1 / gain)))
    return panels


def build_signed_panel(title: str, values: Tensor) -> Panel:
    """Build a panel with a diverging colormap that saturates at the 99.5th percentile of ``abs(values)``."""
    percentile_rank = 1 + values.numel() * 199 // 200
    limit = max(1e-4, float(values.abs().flatten().kthvalue(percentile_rank).values))
    return Panel(title, values, "RdBu_r", (-limit, limit))


def build_reconstruction_panel(moments: QuaternionMoments, image: Tensor, mask: Tensor | None = None) -> Panel:
    """Build a panel with the reconstruction of an RGB ``image`` ``(3, H, W)`` from its ``moments``."""
    size = min(MAX_PANEL_SIZE, *image.shape[1:])
    reconstruction = moments.reconstruct(moments(image, mask), size)
    return Panel(f"Moment reconstruction, order {moments.radial_order}", reconstruction)
