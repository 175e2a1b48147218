"""Planning the folds of a data set, and fitting and predicting in each fold."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from lightning.pytorch.callbacks import Checkpoint

from torchsig.commands.job import Job
from torchsig.commands.run_logger import PrefixedLogger
from torchsig.commands.scoring import ModelPredictions, format_log_prefix, format_model_name
from torchsig.data.dataset import SampleDataset
from torchsig.data.splitting.protocols import Fold, SplitOptions, SplitPlan, plan_splits
from torchsig.data.splitting.provenance import HeldOutPredictions
from torchsig.data.splitting.reuse import plan_reused_folds
from torchsig.errors import InputError
from torchsig.evaluation.curves import Curve
from torchsig.heads.base import Head
from torchsig.model.classifier import Classifier
from torchsig.training import ImageModel
from torchsig.training.fitting import TrainingSettings, fit_model
from torchsig.training.inference import compute_model_output
from torchsig.training.stages import ensure_fitted_descriptor
from torchsig.training.training_data import FoldData

# The options that each kind of plan does not use.
UNUSED_OPTIONS_BY_PROTOCOL = {
    "kfold": ("test_fraction", "repeats"),
    "holdout": ("folds",),
    "paper": ("folds",),
    "predefined": ("folds", "test_fraction", "repeats"),
    "reused": ("protocol", "folds", "test_fraction", "repeats"),
}


class CrossValidationResult(NamedTuple):
    """The ``predictions`` of each head or baseline, and a ``reference_model`` with the same outputs."""

    predictions: list[ModelPredictions]
    reference_model: Classifier


def plan_folds(job: Job, dataset: SampleDataset, split_options: SplitOptions) -> SplitPlan:
    """Split the samples of ``dataset``, validate the training samples for ``job.task``, and print the notes."""
    samples = dataset.samples
    job.task.check_training_samples(samples, samples)
    if split_options.reused_run is None:
        plan = plan_splits(samples, split_options)
    else:
        plan = plan_reused_folds(samples, split_options.reused_run)
    training_samples = samples.select_rows(plan.folds[0].training_indices)
    try:
        plan = replace(plan, notes=plan.notes + job.task.check_training_samples(training_samples, samples))
    except InputError as error:
        raise InputError(" ".join([str(error), *plan.notes])) from error
    job.processes.print_lines(job.task.summarize_targets(samples), *plan.notes)
    return plan


def create_fold_data(job: Job, dataset: SampleDataset, fold: Fold) -> FoldData:
    """Return the training data of ``fold``."""
    return FoldData(job.task, dataset, fold, job.data_options.splits)


def copy_with_fitted_descriptor(module: ImageModel, fold_data: FoldData) -> ImageModel:
    """Return a copy of ``module`` with its descriptor fitted on ``fold_data``, for reuse across ``fit_model`` calls."""
    module = copy.deepcopy(module)
    ensure_fitted_descriptor(module.descriptor, fold_data)
    return module


def copy_module_with_head(module: ImageModel, head: Head) -> ImageModel:
    """Return a copy of ``module`` that has ``head``."""
    module = copy.deepcopy(module)
    module.classifier.head = head
    return module


def copy_for_scoring(settings: TrainingSettings) -> TrainingSettings:
    """Return ``settings`` for a model that is only scored, with copied callbacks and checkpointing disabled."""
    callbacks = copy.deepcopy([callback for callback in settings.callbacks if not isinstance(callback, Checkpoint)])
    return replace(settings, callbacks=callbacks, checkpoint_path=None, resume_path=None)


def predict_test_rows(model: Classifier, fold_data: FoldData) -> HeldOutPredictions:
    """Return the predictions of ``model`` for the test rows of ``fold_data``."""
    outputs = compute_model_output(model, fold_data.dataset, fold_data.fold.test_indices).logits
    return HeldOutPredictions(fold_data.fold.test_indices, fold_data.task.convert_outputs(outputs).numpy())


def cross_validate(
    job: Job, dataset: SampleDataset, plan: SplitPlan, heads: Sequence[Head | str], settings: TrainingSettings
) -> CrossValidationResult:
    """Fit each head or named baseline in ``heads`` on every fold of ``plan``, and predict the fold's test rows."""
    predictions_by_head: list[list[HeldOutPredictions]] = [[] for _ in heads]
    curves_by_head: dict[int, list[Curve]] = {}
    for fold_number, fold in enumerate(plan.folds, start=1):
        job.processes.print_lines(f"Split {fold_number} of {len(plan.folds)}")
        fold_data = create_fold_data(job, dataset, fold)
        module = copy_with_fitted_descriptor(job.module, fold_data)
        reference_model = fold_data.build_model(module.descriptor, module.classifier.head)
        for head_index, head in enumerate(heads):
            if isinstance(head, str):
                predictions_by_head[head_index].append(_predict_with_baseline(head, reference_model, fold_data))
                continue
            fold_settings = copy_for_scoring(settings)
            if isinstance(settings.logger, list):
                prefix = f"{format_log_prefix(head_index)}fold_{fold_number}/"
                fold_settings = replace(fold_settings, logger=[PrefixedLogger(settings.logger, prefix)])
            fit_result = fit_model(copy_module_with_head(module, head), fold_data, fold_settings)
            predictions_by_head[head_index].append(predict_test_rows(fit_result.model, fold_data))
            curves_by_head.setdefault(head_index, fit_result.curves)
    predictions = [
        ModelPredictions(model_name, predictions_by_head[head_index], curves_by_head.get(head_index, []))
        for head_index, model_name in enumerate(_format_model_names(job.module, heads))
    ]
    return CrossValidationResult(predictions, reference_model)


def _predict_with_baseline(baseline_name: str, model: Classifier, fold_data: FoldData) -> HeldOutPredictions:
    training_features = fold_data.extract_training_features(model)
    test_features = fold_data.dataset.get_features(model.descriptor, fold_data.fold.test_indices)[:]
    predicted_values = fold_data.processes.run_on_rank_zero(
        lambda: fold_data.task.predict_with_baseline(
            baseline_name, model, training_features, test_features, fold_data.seed
        )
    )
    return HeldOutPredictions(fold_data.fold.test_indices, predicted_values)


def _format_model_names(module: ImageModel, heads: Sequence[Head | str]) -> list[str]:
    """Return a model name for each of ``heads``. Duplicate names are suffixed with the 1-based index of the head."""
    head_names = [head if isinstance(head, str) else type(head).__name__ for head in heads]
    model_names = []
    for position, head_name in enumerate(head_names, start=1):
        suffix = f" {position}" if head_names.count(head_name) > 1 else ""
        model_names.append(format_model_name(module.descriptor, head_name) + suffix)
    return model_names
