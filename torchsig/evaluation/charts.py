"""The data of the report's line charts. ``chart_svg`` renders them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle

import numpy as np

from torchsig.evaluation.curves import Curve
from torchsig.evaluation.intervals import FloatArray

PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7b52ab", "#8c613c")
# The legend has a single entry for all lines of this color.
MUTED_COLOR = "#b4bcc6"
MAX_MARKER_COUNT = 30
MARKER_RADIUS = 2.5


@dataclass(frozen=True)
class Line:
    """A data series of a line chart.

    Args:
        name: The text in the legend and the tooltip. A line with an empty name has no legend entry.
        x: ``(L,)``, finite x coordinates.
        y: ``(L,)``, finite y coordinates.
        color: A hex color.
        annotation: The text after ``name``, such as the area under the line.
        marker_radii: The radius in points of a marker at each coordinate, or an empty sequence for no markers.
    """

    name: str
    x: FloatArray
    y: FloatArray
    color: str
    annotation: str = ""
    marker_radii: Sequence[float] = ()


@dataclass(frozen=True)
class LineChart:
    """A line chart. Its strings are rendered as HTML text, so matplotlib never parses them or needs their glyphs.

    Args:
        title: The chart title.
        x_label: The label of the x axis.
        y_label: The label of the y axis.
        lines: The series in legend order. Earlier lines are drawn over later lines.
        caption: The text below the legend.
        has_unit_axes: Whether both axes span [0, 1]. Otherwise they are scaled to the data.
        has_diagonal: Whether to draw the reference line y = x on unit axes.
        log_x: Whether the x axis is logarithmic. The x coordinates must then be positive.
    """

    title: str
    x_label: str
    y_label: str
    lines: list[Line]
    caption: str = ""
    has_unit_axes: bool = False
    has_diagonal: bool = False
    log_x: bool = False


def build_training_chart(curve: Curve) -> LineChart:
    """Build a chart with a line for each series of ``curve``, omitting the points that cannot be plotted."""
    x = np.array(curve.x, dtype=np.float64)
    is_valid_x = np.isfinite(x)
    if curve.log_x:
        is_valid_x &= x > 0

    lines = []
    for (name, values), color in zip(curve.series.items(), cycle(PALETTE)):
        y = np.array(values, dtype=np.float64)
        is_valid = is_valid_x & np.isfinite(y)
        point_count = int(is_valid.sum())
        marker_radii = np.full(point_count, MARKER_RADIUS).tolist() if point_count <= MAX_MARKER_COUNT else []
        lines.append(Line(name, x[is_valid], y[is_valid], color, marker_radii=marker_radii))
    return LineChart(curve.title, curve.x_label, y_label="", lines=lines, caption=curve.caption, log_x=curve.log_x)
