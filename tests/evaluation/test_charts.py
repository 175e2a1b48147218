import re
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest

from torchsig.evaluation.chart_svg import render_chart_svg
from torchsig.evaluation.charts import build_training_chart
from torchsig.evaluation.curves import Curve
from torchsig.evaluation.scores import score
from torchsig.tasks.classification.charts import build_precision_recall_chart, build_roc_chart

LOG_CURVE = Curve("Score", "Ridge", [0.01, 0.1, 1, 10], {"validation": [0, 2, np.nan, 1]}, log_x=True)


def render_curve(curve):
    return render_chart_svg(build_training_chart(curve), id_prefix="chart")


def parse_line_points(svg):
    """Return the vertices ``(L, 2)`` of all data lines in an ``<svg>`` element."""
    path_data = " ".join(path.get("d") for path in svg.findall(".//path[@class='line']"))
    return np.array(re.findall(r"[^\sML]+", path_data), dtype=float).reshape(-1, 2)


@pytest.mark.parametrize(
    ("build_chart", "metric_name"), [(build_roc_chart, "auc"), (build_precision_recall_chart, "average_precision")]
)
def test_downsampled_curves_preserve_area(make_noisy_predictions, build_chart, metric_name):
    predictions = make_noisy_predictions("abc", row_count=5000)
    scores = score(predictions)
    lines = build_chart(predictions, scores).lines
    assert len(lines) == 3
    for line in lines:
        assert np.trapezoid(line.y, line.x) == pytest.approx(scores["per_class"][line.name][metric_name], abs=2e-3)
        assert len(line.x) <= 402


def test_log_axis_spaces_decades_evenly_and_skips_nan():
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        svg = ElementTree.fromstring(render_curve(LOG_CURVE))
    x_tick_labels = [label.text for label in svg.iter("text") if "text-anchor: middle" in label.get("style")]
    assert x_tick_labels == ["0.01", "0.1", "1", "10"]
    points = parse_line_points(svg)
    normalized_points = (points - points.min(0)) / np.ptp(points, axis=0)
    # The y axis of SVG points down.
    np.testing.assert_allclose(normalized_points, [(0, 1), (1 / 3, 0), (1, 0.5)], atol=1e-6)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("x", "y"), [([], []), ([1], [0.5]), ([1, 2], [np.inf, np.nan]), ([0, 1], [3e-9, 1e-9])])
@pytest.mark.parametrize("log_x", [False, True])
def test_degenerate_curve_is_within_view_box(x, y, log_x):
    svg = ElementTree.fromstring(render_curve(Curve("", "", x, {"loss": y}, log_x)))
    width, height = np.array(svg.get("viewBox").split()[2:], dtype=float)
    points = parse_line_points(svg)
    assert ((points >= 0) & (points <= [width, height])).all()


def test_svg_is_identical_across_threads_and_leaves_rc_params_unchanged():
    expected_rc_params = matplotlib.rcParams.copy()
    expected_svg = render_curve(LOG_CURVE)
    with ThreadPoolExecutor(2) as executor:
        assert set(executor.map(render_curve, [LOG_CURVE] * 4)) == {expected_svg}
    # Reading the `backend` entry through the public interface would select a backend.
    assert dict.__eq__(matplotlib.rcParams, expected_rc_params)


def test_svg_is_independent_of_text_and_savefig_rc_params():
    expected_svg = render_curve(LOG_CURVE)
    rc_params = {"text.usetex": True, "font.family": "serif", "savefig.bbox": "tight", "figure.autolayout": True}
    with matplotlib.rc_context(rc_params):
        assert render_curve(LOG_CURVE) == expected_svg
