"""The style and the grid layout of an inspection figure."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.font_manager import get_font_names
from matplotlib.patches import Circle

from torchsig.evaluation.charts import PALETTE
from torchsig.evaluation.inspection.panels import Panel, Section
from torchsig.evaluation.inspection.saving import save_figure

FIGURE_WIDTH_INCHES = 13.5
DEFAULT_COLUMN_COUNT = 5
MAX_TITLE_LENGTH = 56
MIN_PANEL_ASPECT_RATIO = 0.6
MAX_PANEL_ASPECT_RATIO = 1.2
PANEL_TITLE_HEIGHT_INCHES = 0.3
SECTION_TITLE_HEIGHT_INCHES = 0.35
# The width of a panel as a fraction of its column.
PANEL_WIDTH_FRACTION = 0.9
# matplotlib's default font has no CJK glyphs, and it falls back only to the fonts that are listed in font.family.
FONT_FAMILIES = (
    "DejaVu Sans",
    "Noto Sans CJK JP",
    "Hiragino Sans",
    "Arial Unicode MS",
    "Microsoft YaHei",
    "Malgun Gothic",
)


class SectionLayout(NamedTuple):
    """The grid of a section, and its height in inches."""

    row_count: int
    column_count: int
    height: float


def write_figure(sections: Sequence[Section], image_shape: Sequence[int], output_path: Path) -> None:
    """Write a figure of ``sections`` without a header to ``output_path``. ``image_shape`` is ``(C, H, W)``."""
    with matplotlib.rc_context(_build_style()):
        figure, _ = _build_figure(sections, image_shape, header_height=0)
        save_figure(figure, output_path)


@contextmanager
def write_figure_with_header(
    sections: Sequence[Section], image_shape: Sequence[int], header_height: float, output_path: Path
) -> Iterator[SubFigure]:
    """Yield an empty header above ``sections`` for the caller to draw in, and write the figure on exit.

    Args:
        sections: The sections, from top to bottom.
        image_shape: ``(C, H, W)``, which determines the aspect ratio of the panels.
        header_height: The height of the header in inches.
        output_path: The file to write.
    """
    with matplotlib.rc_context(_build_style()):
        figure, header = _build_figure(sections, image_shape, header_height)
        yield header
        save_figure(figure, output_path)


def draw_panel(axes: Axes, panel: Panel) -> None:
    """Draw ``panel`` on ``axes``, as a bar chart or an image depending on the dimensions of its values."""
    values = panel.values.float()
    axes.set_title(truncate_text(panel.title, MAX_TITLE_LENGTH))
    if values.ndim == 1:
        bar_edges = np.arange(len(values) + 1) - 0.5
        axes.stairs(values.numpy(), bar_edges, fill=True, color=PALETTE[0], linewidth=0.3)
        axes.set_box_aspect(0.7)
        return

    min_value, max_value = panel.value_range or (None, None)
    pixels = values.movedim(0, -1).clamp(0, 1) if values.ndim == 3 else values
    axes.imshow(pixels.numpy(), cmap=panel.colormap, vmin=min_value, vmax=max_value)
    axes.set_axis_off()
    center = len(values) // 2
    for radius in panel.circle_radii:
        axes.add_patch(Circle((center, center), radius, fill=False, color="white", linewidth=0.6))


def truncate_text(text: str, max_length: int) -> str:
    """Truncate ``text`` to ``max_length`` characters, including a trailing ellipsis."""
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def _build_style() -> dict[Any, Any]:
    installed_fonts = get_font_names()
    return {
        "font.family": [family for family in FONT_FAMILIES if family in installed_fonts],
        "font.size": 8,
        "text.parse_math": False,
        "axes.titlesize": 9,
        "axes.spines.top": False,
        "axes.spines.right": False,
    }


def _build_figure(
    sections: Sequence[Section], image_shape: Sequence[int], header_height: float
) -> tuple[Figure, SubFigure]:
    """Draw ``sections`` below an empty header, and return the figure and the header."""
    image_height, image_width = image_shape[1:]
    aspect_ratio = min(max(image_height / image_width, MIN_PANEL_ASPECT_RATIO), MAX_PANEL_ASPECT_RATIO)
    layouts = [_compute_section_layout(len(section.panels), aspect_ratio) for section in sections]
    section_heights = [layout.height for layout in layouts]
    figure = Figure((FIGURE_WIDTH_INCHES, header_height + sum(section_heights)), dpi=110, layout="constrained")
    # Height ratios must be positive.
    grid = figure.add_gridspec(1 + len(sections), height_ratios=[max(header_height, 1e-3), *section_heights])
    header = figure.add_subfigure(grid[0])
    for row, (section, layout) in enumerate(zip(sections, layouts, strict=True), start=1):
        _draw_section(figure.add_subfigure(grid[row]), section, layout)
    return figure, header


def _compute_section_layout(panel_count: int, aspect_ratio: float) -> SectionLayout:
    if panel_count == DEFAULT_COLUMN_COUNT + 1:
        # Avoid a second row with a single panel.
        column_count = panel_count
    elif panel_count <= 4 * DEFAULT_COLUMN_COUNT:
        column_count = DEFAULT_COLUMN_COUNT
    else:
        column_count = 2 * DEFAULT_COLUMN_COUNT
    row_count = math.ceil(panel_count / column_count)
    row_height = PANEL_TITLE_HEIGHT_INCHES + PANEL_WIDTH_FRACTION * aspect_ratio * FIGURE_WIDTH_INCHES / column_count
    return SectionLayout(row_count, column_count, height=SECTION_TITLE_HEIGHT_INCHES + row_count * row_height)


def _draw_section(subfigure: SubFigure, section: Section, layout: SectionLayout) -> None:
    subfigure.suptitle(section.title, x=0.005, ha="left", fontsize=11, fontweight="bold")
    axes_grid = subfigure.subplots(layout.row_count, layout.column_count, squeeze=False)
    for index, axes in enumerate(axes_grid.flat):
        if index < len(section.panels):
            draw_panel(axes, section.panels[index])
        else:
            axes.set_axis_off()
