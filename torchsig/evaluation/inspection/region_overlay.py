"""An image with each tile or object colored by its category."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from torchsig.data.images.source_image import SourceImage
from torchsig.functional.tensors import as_float
from torchsig.types import Array

MAX_OVERLAY_SIZE = 1600
OVERLAY_OPACITY = 0.45
MAX_LEGEND_ENTRIES = 20
WHITE_LEVEL_QUANTILE = 0.999


class LegendEntries(NamedTuple):
    """The arguments of matplotlib's ``legend``."""

    handles: list[Patch]
    labels: list[str]


def draw_region_overlay(
    axes: Axes, source_image: SourceImage, category_indices: Array, category_names: Sequence[str]
) -> LegendEntries:
    """Draw ``source_image`` in grayscale, with each of its R regions in the color of its category.

    Args:
        axes: The axes to draw on, in pixel coordinates of ``source_image``.
        source_image: The image and its regions.
        category_indices: ``(R,)``, each region's index into ``category_names``.
        category_names: The names for the legend.

    Returns:
        The legend entries of the most frequent categories, with their region counts.
    """
    height, width = source_image.shape
    colormap = matplotlib.colormaps["tab10" if len(category_names) <= 10 else "tab20"]
    stride = math.ceil(max(height, width) / MAX_OVERLAY_SIZE)
    intensities = as_float(source_image.prepare_overview(stride)).mean(0).clamp(min=0).numpy()
    white_level = np.quantile(intensities, WHITE_LEVEL_QUANTILE) or 1
    gray_image = (intensities / white_level).clip(0, 1)[..., None]

    region_indices = _build_region_index_map(source_image, stride)
    region_colors = colormap(category_indices % colormap.N)
    overlay_rgb = region_colors[region_indices, :3]
    blended_image = (1 - OVERLAY_OPACITY) * gray_image + OVERLAY_OPACITY * overlay_rgb
    is_background = region_indices[..., None] < 0
    axes.imshow(np.where(is_background, gray_image, blended_image.clip(0, 1)), extent=(0, width, height, 0))

    region_counts = np.bincount(category_indices)
    legend = LegendEntries(handles=[], labels=[])
    for index in np.argsort(-region_counts, kind="stable")[:MAX_LEGEND_ENTRIES]:
        if region_counts[index] > 0:
            legend.handles.append(Patch(color=colormap(index % colormap.N)))
            legend.labels.append(f"{category_names[index]} ({region_counts[index]:,})")
    return legend


def _build_region_index_map(source_image: SourceImage, stride: int) -> Array:
    """Return the region index of every ``stride``-th pixel along each axis, or -1 for the background."""
    boxes = source_image.boxes
    labels = None if source_image.labels is None else source_image.labels[::stride, ::stride]
    if labels is not None and source_image.preprocess.regions == "objects":
        return np.where(labels != 0, np.searchsorted(boxes.ids, labels.astype(np.int64)), -1)

    region_indices = np.full([math.ceil(length / stride) for length in source_image.shape], -1)
    starts = np.ceil(boxes.corners / stride).astype(np.intp)
    stops = np.ceil((boxes.corners + boxes.sizes) / stride).astype(np.intp)
    for region_index, ((top, left), (bottom, right)) in enumerate(zip(starts, stops, strict=True)):
        region_indices[top:bottom, left:right] = region_index
    return region_indices if labels is None else np.where(labels, region_indices, -1)
