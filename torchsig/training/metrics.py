"""Computing a task's metrics, and custom metrics, with torchmetrics."""

from collections.abc import Mapping

from torch import Tensor
from torchmetrics import Metric, MetricCollection

from torchsig.errors import InputError
from torchsig.model.classifier import Classifier
from torchsig.tasks import Task

_RESERVED_NAMES = ("loss", "score")


def validate_metrics(metrics: Mapping[str, Metric] | MetricCollection | None) -> dict[str, Metric]:
    """Return the argument ``metrics`` of ``ImageModel`` as a dict, or raise ``InputError``."""
    if metrics is None:
        return {}
    if not isinstance(metrics, Mapping | MetricCollection):
        raise InputError(f"metrics must be a dict of torchmetrics metrics or a MetricCollection, got {metrics!r:.100}.")
    metric_by_name = {str(name): metric for name, metric in metrics.items()}
    for name, metric in metric_by_name.items():
        if not isinstance(metric, Metric):
            raise InputError(f"metrics[{name!r}] must be a torchmetrics.Metric, got {metric!r:.100}.")
        if name in _RESERVED_NAMES:
            raise InputError(f"The keys {_RESERVED_NAMES} of metrics are reserved, got {name!r}.")
    return metric_by_name


def compute_metric_values(
    task: Task, model: Classifier, extra_metrics: Mapping[str, Metric], predictions: Tensor, targets: Tensor
) -> dict[str, float]:
    """Compute the metrics of ``task`` and ``extra_metrics`` on the CPU tensors of an entire split."""
    metrics = task.build_metrics(model)
    for name, metric in extra_metrics.items():
        if name in metrics:
            raise InputError(f"A key of metrics must not duplicate a metric of the task, got {name!r}.")
        metrics.add_metrics({name: metric.clone().cpu()})
    # Unlike `compute`, `forward` does not synchronize the processes. Each process already has the entire split.
    try:
        value_by_name = metrics(predictions, targets)
    except (IndexError, ValueError, RuntimeError) as error:
        raise InputError(
            f"The metrics {list(metrics)} must accept predictions of shape {tuple(predictions.shape)} and targets of "
            f"shape {tuple(targets.shape)}, but a metric raised: {error}"
        ) from error
    for name, value in value_by_name.items():
        if not isinstance(value, Tensor) or value.numel() != 1:
            actual = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            raise InputError(
                f"The metric {name!r} must return a scalar, got {actual}. Set an argument such as average='macro'."
            )
    return {name: float(value) for name, value in value_by_name.items()}
