"""Sending the options and the metrics of a command to the user's Lightning loggers."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger

from torchsig.commands.job import Job
from torchsig.commands.options import OPTIONS_BY_COMMAND, PARAMETERS
from torchsig.layers.base import Module
from torchsig.model.classifier import Classifier
from torchsig.model.serialization import get_module_config
from torchsig.outputs.urls import redact_urls
from torchsig.training.trainers import create_trainer

# MLflow rejects longer values.
_MAX_VALUE_LENGTH = 500
_DATA_OPTIONS = ("root", "labels", "groups", "masks", "objects")
_MAX_LIST_LENGTH = 16


class RunLogger:
    """Forwards metrics to ``loggers``, which write only on rank 0."""

    def __init__(self, loggers: list[Logger]) -> None:
        self.loggers = loggers

    def log_metrics(self, values: Mapping[str, Any], step: int = 0, prefix: str = "") -> None:
        """Log the numeric entries of ``values`` at ``step``, with ``prefix`` prepended to each name."""
        numbers = {f"{prefix}{name}": value for name, value in values.items() if isinstance(value, int | float)}
        for logger in self.loggers:
            logger.log_metrics(numbers, step)


class PrefixedLogger(Logger):
    """Forwards the metrics of one Trainer to ``loggers`` with a ``prefix``, so that several Trainers can share them."""

    def __init__(self, loggers: Sequence[Logger], prefix: str) -> None:
        super().__init__()
        self._run_logger = RunLogger(list(loggers))
        self._prefix = prefix

    @property
    def name(self) -> None:
        return None

    @property
    def version(self) -> None:
        return None

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self._run_logger.log_metrics(metrics, step or 0, self._prefix)

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        """Ignore the call, since ``open_run_logger`` has logged the options."""


@contextmanager
def open_run_logger(job: Job, model: Classifier, root_directory: Path | None) -> Iterator[RunLogger]:
    """Log the options of ``job`` and of ``model`` to the user's loggers, and finalize the loggers on exit.

    ``root_directory`` is the log directory for ``logger=True``.
    """
    loggers = []
    if requested_logger := job.options.values.get("logger"):
        loggers = create_trainer(job.trainer_options, logger=requested_logger, default_root_dir=root_directory).loggers
    for logger in loggers:
        logger.log_hyperparams(_list_hyperparameters(job, model))
    status = "failed"
    try:
        yield RunLogger(loggers)
        status = "success"
    finally:
        for logger in loggers:
            logger.save()
            logger.finalize(status)


def _list_hyperparameters(job: Job, model: Classifier) -> dict[str, Any]:
    """Return all data and model options that the command uses, and the Trainer options that were passed."""
    defaults = {name: parameter.default for name, parameter in {**PARAMETERS["data"], **PARAMETERS["model"]}.items()}
    option_values = defaults | dict(job.options.values) | {"descriptor": model.descriptor, "head": model.head}
    option_values["seed"] = job.data_options.splits.seed
    if model.is_trained:
        option_values |= {"image_size": model.preprocess.image_size, "resize": model.preprocess.resize}
    # The user's data is never sent to a logger.
    option_values |= {
        name: type(option_values[name]).__name__
        for name in _DATA_OPTIONS
        if isinstance(option_values[name], list | tuple)
    }
    used_names = OPTIONS_BY_COMMAND[job.options.command]
    hyperparameters = {name: _summarize_value(value) for name, value in option_values.items() if name in used_names}
    return {"command": job.options.command} | hyperparameters


def _summarize_value(value: object) -> bool | int | float | str | None:
    """Convert an option to a scalar. Images, labels and other objects are logged only by their type."""
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, str | os.PathLike):
        return redact_urls(str(value))[:_MAX_VALUE_LENGTH]
    if isinstance(value, Module):
        return str(get_module_config(value))[:_MAX_VALUE_LENGTH]
    if isinstance(value, list | tuple) and len(value) <= _MAX_LIST_LENGTH:
        return str([_summarize_value(element) for element in value])[:_MAX_VALUE_LENGTH]
    return type(value).__name__
