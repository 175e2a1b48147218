"""The data of a training curve. Training code imports this module, so it must not import matplotlib."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Curve:
    """A metric recorded during training, such as the loss by epoch or the validation score by ridge strength.

    Args:
        title: The name of the metric.
        x_label: The label of the x axis.
        x: The x coordinates of every series.
        series: The values at ``x``, by series name. NaN and infinite values are not plotted.
        log_x: Whether the x axis is logarithmic.
        caption: The text below the chart.
    """

    title: str
    x_label: str
    x: list[float]
    series: dict[str, list[float]]
    log_x: bool = False
    caption: str = ""
