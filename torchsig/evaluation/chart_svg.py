"""Rendering of a ``LineChart`` as inline SVG with matplotlib.

This module uses neither pyplot nor ``rc_context``, whose state is global, so several threads can render concurrently.
"""

import io
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from torchsig.evaluation.charts import Line, LineChart
from torchsig.evaluation.intervals import FloatArray

FIGURE_SIZE_INCHES = (4.9, 3.8)
# The left, bottom, width and height of the axes, as fractions of the figure size.
AXES_RECTANGLE = (0.115, 0.09, 0.845, 0.875)
LABEL_COLOR = "#5b6675"
GRID_COLOR = "#e2e5e9"
# These colors are replaced by variables of report.css, so that the charts follow the page's light or dark theme.
CSS_VARIABLE_BY_COLOR = {LABEL_COLOR: "var(--muted-text)", GRID_COLOR: "var(--border)"}
LINES_GROUP_ID = "lines"
XLINK_HREF = "{http://www.w3.org/1999/xlink}href"


def render_chart_svg(chart: LineChart, id_prefix: str) -> str:
    """Render the grid, tick labels and lines of ``chart`` as an ``<svg>`` element for an HTML page.

    Args:
        chart: The chart. Its title, axis labels and legend are rendered by the HTML template.
        id_prefix: The prefix of the element IDs. It must be unique in the page.

    Returns:
        Escaped markup, which is identical for identical arguments.
    """
    lines = [line for line in reversed(chart.lines) if len(line.x) > 0]
    buffer = io.StringIO()
    FigureCanvasSVG(_build_figure(chart, lines)).print_svg(buffer)  # type: ignore[no-untyped-call]
    document = buffer.getvalue()
    for color, css_variable in CSS_VARIABLE_BY_COLOR.items():
        document = document.replace(color, css_variable)

    svg = ElementTree.fromstring(document)
    _convert_to_inline_element(svg, chart.title)
    _add_tooltips(svg, lines)
    _renumber_ids(svg, id_prefix)
    return ElementTree.tostring(svg, encoding="unicode")


def _build_figure(chart: LineChart, lines: list[Line]) -> Figure:
    figure = Figure(FIGURE_SIZE_INCHES, frameon=False)
    figure.set_layout_engine("none")
    axes = figure.add_axes(AXES_RECTANGLE, frameon=False, xmargin=0.03, ymargin=0.05)
    if chart.has_unit_axes:
        axes.set(xlim=(0, 1), ylim=(0, 1))
    if chart.has_diagonal:
        axes.plot([0, 1], [0, 1], color=LABEL_COLOR, linewidth=1, linestyle=(0, (4, 4)), marker="", clip_on=False)

    # A logarithmic axis is plotted as exponents. matplotlib's log scale has no major tick for a range within a decade.
    point_arrays = [np.column_stack([np.log10(line.x) if chart.log_x else line.x, line.y]) for line in lines]
    _draw_lines(axes, lines, point_arrays)
    _configure_ticks(axes, chart, np.concatenate([np.empty((0, 2)), *point_arrays]))
    return figure


def _draw_lines(axes: Axes, lines: list[Line], point_arrays: list[FloatArray]) -> None:
    # With hundreds of classes, a single collection is much faster than an artist for each line.
    collection = LineCollection(
        point_arrays,
        colors=[line.color for line in lines],
        linewidths=1.6,
        linestyles="solid",
        joinstyle="round",
        clip_on=False,
        gid=LINES_GROUP_ID,
    )
    axes.add_collection(collection, autolim=axes.get_autoscale_on())
    for line, points in zip(lines, point_arrays, strict=True):
        if line.marker_radii:
            sizes = (2 * np.array(line.marker_radii)) ** 2
            x, y = points.T
            axes.scatter(x, y, sizes, color=line.color, marker="o", linewidths=0, clip_on=False)
    axes.autoscale_view()


def _configure_ticks(axes: Axes, chart: LineChart, points: FloatArray) -> None:
    """Set the tick positions, tick labels and grid for data ``points`` of shape ``(L, 2)``."""
    x, y = points.T
    for axis, values, is_logarithmic in ((axes.xaxis, x, chart.log_x), (axes.yaxis, y, False)):
        has_integer_ticks = not chart.has_unit_axes and (is_logarithmic or bool((values % 1 == 0).all()))
        axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=has_integer_ticks))
        axis.set_major_formatter(FuncFormatter(_format_exponent_tick if is_logarithmic else _format_linear_tick))
    axes.minorticks_off()
    axes.set_axisbelow(True)
    axes.grid(color=GRID_COLOR, linewidth=0.8, linestyle="solid", alpha=1)
    axes.tick_params(
        bottom=False, left=False, length=0, pad=6, labelcolor=LABEL_COLOR, labelsize=13, labelfontfamily="DejaVu Sans"
    )
    for label in axes.get_xticklabels() + axes.get_yticklabels():
        # The calling program may have enabled text.usetex, which requires a LaTeX installation.
        label.set_usetex(False)


def _format_linear_tick(value: float, _position: int | None) -> str:
    return f"{round(value, 12):g}"


def _format_exponent_tick(exponent: float, _position: int | None) -> str:
    return f"{10**exponent:.3g}"


def _convert_to_inline_element(svg: Element, title: str) -> None:
    """Remove the namespaces, the fixed size, the dated metadata and the style sheet, which would apply to the page."""
    for element in svg.iter():
        _namespace, _separator, element.tag = element.tag.rpartition("}")
        if XLINK_HREF in element.attrib:
            element.set("href", element.attrib.pop(XLINK_HREF))
    for element in svg.findall("metadata") + svg.findall("defs[style]"):
        svg.remove(element)
    svg.attrib = {"viewBox": svg.attrib["viewBox"], "role": "img", "aria-label": title}


def _add_tooltips(svg: Element, lines: list[Line]) -> None:
    """Add the class ``line`` and a ``<title>`` to the path of each line."""
    paths = svg.findall(f".//g[@id='{LINES_GROUP_ID}']//path")
    for path, line in zip(paths, lines, strict=True):
        path.set("class", "line")
        ElementTree.SubElement(path, "title").text = f"{line.name} {line.annotation}"


def _renumber_ids(svg: Element, id_prefix: str) -> None:
    """Replace matplotlib's IDs, which are random or repeat in every chart, by sequential IDs."""
    new_id_by_old_id: dict[str, str] = {}
    for index, element in enumerate(svg.findall(".//*[@id]")):
        new_id = f"{id_prefix}-{index}"
        new_id_by_old_id[element.attrib["id"]] = new_id
        element.set("id", new_id)
    for element in svg.findall(".//*[@href]"):
        old_id = element.attrib["href"].removeprefix("#")
        element.set("href", f"#{new_id_by_old_id[old_id]}")
    for element in svg.findall(".//*[@clip-path]"):
        old_id = element.attrib["clip-path"].removeprefix("url(#").removesuffix(")")
        element.set("clip-path", f"url(#{new_id_by_old_id[old_id]})")
