"""Scoring the held-out predictions of one or more models, and building the ``Run``."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from torchsig.commands.job import Job
from torchsig.commands.run_logger import RunLogger
from torchsig.commands.runs import Run, format_result_name
from torchsig.data.dataset import SampleDataset
from torchsig.data.feature_files import OutputTable, TableChunk, create_table
from torchsig.data.images.boxes import get_region_column_types
from torchsig.data.splitting.provenance import HeldOutPredictions
from torchsig.data.thumbnails import ThumbnailLoader
from torchsig.descriptors.base import Descriptor
from torchsig.descriptors.concat import get_descriptor_parts
from torchsig.evaluation.curves import Curve
from torchsig.evaluation.report import Report, Result
from torchsig.model.classifier import Classifier
from torchsig.training.metrics import compute_metric_values


@dataclass(frozen=True)
class ModelPredictions:
    """The predictions in each of the ``folds`` and the training ``curves`` of the model ``name``."""

    name: str
    folds: list[HeldOutPredictions]
    curves: list[Curve] = field(default_factory=list)
    extra_scores: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class RunDescription:
    """The sentences of a report on the ``split`` and on the ``training`` of the saved model, and further ``notes``."""

    split: str
    notes: list[str]
    training: str = ""
    is_leaking: bool = False


def format_model_name(descriptor: Descriptor, head_name: str) -> str:
    """Return a name such as ``HybridDescriptor + RBFHead``."""
    return " + ".join([*(type(part).__name__ for part in get_descriptor_parts(descriptor)), head_name])


def format_log_prefix(model_index: int) -> str:
    """Return the prefix of the logged metrics of a model. Index 0 is the main model, and the rest are compared."""
    return f"compared_{model_index}/" if model_index else ""


def concatenate_folds(folds: Sequence[HeldOutPredictions]) -> HeldOutPredictions:
    """Concatenate the indices and the values of ``folds``."""
    indices = np.concatenate([fold.indices for fold in folds])
    return HeldOutPredictions(indices, np.concatenate([fold.values for fold in folds]))


def score_run(
    job: Job,
    dataset: SampleDataset,
    model: Classifier,
    all_predictions: Sequence[ModelPredictions],
    description: RunDescription,
    logger: RunLogger,
) -> Run:
    """Score and log ``all_predictions``, whose columns match the outputs of ``model``. ``Run.model`` is None."""
    results = []
    for model_index, predictions in enumerate(all_predictions):
        prefix = format_log_prefix(model_index)
        if logger.loggers:
            for fold_number, fold in enumerate(predictions.folds, start=1):
                fold_values = _compute_metrics(job, dataset, model, fold)
                logger.log_metrics({"number": fold_number, **fold_values}, fold_number, prefix=f"{prefix}fold_")
        model_result = _score_predictions(job, dataset, model, predictions)
        stage = "val" if job.options.command == "validate" else "test"
        final_values = model_result.scores | model_result.scores.get("metrics", {})
        logger.log_metrics(final_values, len(predictions.folds), prefix=f"{prefix}{stage}_")
        results.append(model_result)
    samples, preprocess = dataset.samples, dataset.images.preprocess
    report = Report(
        title=f"torchsig {job.options.command}",
        results=results,
        split_description=description.split,
        training_description=description.training,
        notes=samples.notes + description.notes,
        is_leaking=description.is_leaking,
        load_thumbnail=ThumbnailLoader(samples, preprocess, dataset.cache).load_thumbnail,
        preprocess=preprocess,
        duplicates=samples.duplicates,
    )
    held_out_table = _build_held_out_table(job, dataset, model, all_predictions, description.is_leaking)
    return Run(None, report, job.task, held_out_table)


def _score_predictions(job: Job, dataset: SampleDataset, model: Classifier, predictions: ModelPredictions) -> Result:
    seed = job.data_options.splits.seed
    result = job.task.score_predictions(predictions.name, model, dataset.samples, predictions.folds, seed)
    scores = result.scores | predictions.extra_scores
    metric_values = _compute_metrics(job, dataset, model, concatenate_folds(predictions.folds))
    # result.scores already includes most of the task's default metrics.
    extra_values = {
        name: value for name, value in metric_values.items() if name in job.module.extra_metrics or name not in scores
    }
    if extra_values:
        scores["metrics"] = extra_values
    return replace(result, scores=scores, curves=predictions.curves)


def _compute_metrics(job: Job, dataset: SampleDataset, model: Classifier, fold: HeldOutPredictions) -> dict[str, float]:
    targets = job.task.encode_targets(model, dataset.samples)[fold.indices]
    return compute_metric_values(job.task, model, job.module.extra_metrics, torch.from_numpy(fold.values), targets)


def _build_held_out_table(
    job: Job, dataset: SampleDataset, model: Classifier, all_predictions: Sequence[ModelPredictions], is_leaking: bool
) -> OutputTable:
    model_names: list[str] = []
    fold_numbers: list[int] = []
    for predictions in all_predictions:
        for fold_number, fold in enumerate(predictions.folds, start=1):
            model_names += [format_result_name(predictions.name, is_leaking)] * len(fold.indices)
            fold_numbers += [fold_number] * len(fold.indices)
    indices, predicted_values = concatenate_folds(
        [fold for predictions in all_predictions for fold in predictions.folds]
    )
    samples = dataset.samples.select_rows(indices)
    group_names = dataset.samples.get_group_names()
    region_types = get_region_column_types(dataset.images.preprocess)
    columns: dict[str, list[Any]] = {
        "image": [file.name for file in samples.files],
        **{name: [region.columns[name] for region in samples.regions] for name in region_types},
        "model": model_names,
        "fold": fold_numbers,
        "group": [group_names[index] for index in indices],
    }
    column_types = {"image": str, **region_types, "model": str, "fold": int, "group": str}
    empty_values = predicted_values[:, :0]
    identifying_columns = create_table(column_types, [], TableChunk(columns, empty_values))
    return job.task.build_held_out_table(model, samples, predicted_values, identifying_columns)
