"""The commands ``fit`` and ``evaluate``."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from lightning.pytorch.callbacks import Checkpoint

from torchsig.commands.cross_validation import (
    UNUSED_OPTIONS_BY_PROTOCOL,
    copy_for_scoring,
    copy_module_with_head,
    copy_with_fitted_descriptor,
    create_fold_data,
    cross_validate,
    plan_folds,
    predict_test_rows,
)
from torchsig.commands.job import Job, start_job
from torchsig.commands.options import GRADIENT_DESCENT_OPTIONS, CommandOptions
from torchsig.commands.restarts import run_on_dataset
from torchsig.commands.run_files import RunDirectory
from torchsig.commands.run_logger import RunLogger, open_run_logger
from torchsig.commands.runs import Run
from torchsig.commands.scoring import ModelPredictions, RunDescription, concatenate_folds, format_model_name, score_run
from torchsig.data.dataset import SampleDataset
from torchsig.data.samples import NO_INDICES, SampleTable
from torchsig.data.splitting.protocols import SplitOptions, SplitPlan, create_fold
from torchsig.data.splitting.provenance import serialize_held_out_predictions
from torchsig.errors import InputError
from torchsig.heads.base import Head
from torchsig.option_names import format_option
from torchsig.outputs.paths import StrPath
from torchsig.training.fitting import FitResult, TrainingSettings, fit_model, get_max_epochs

# Below these row and group counts, the score of a single holdout split has too much variance.
MIN_HOLDOUT_ROWS = 2000
MIN_HOLDOUT_GROUPS = 200


def run_fit(options: CommandOptions, output: StrPath | None, resume_path: StrPath | None) -> Run:
    """Run ``fit``. See ``torchsig.fit``."""
    with start_job(options, output) as job:
        if job.data_options.views_per_class:
            raise InputError(
                f"{format_option('data.protocol', 'paper')} is supported by `evaluate` only, not by `fit`."
            )
        _check_unused_options(job, [job.module.classifier.head])
        run_directory = RunDirectory(job)
        with open_run_logger(job, job.module.classifier, run_directory.log_directory) as logger:

            def run_attempt(dataset: SampleDataset, is_restart: bool) -> Run:
                # A restart changes the splits, so the new test images may be training images of the checkpoint.
                checkpoint_path = Path(resume_path).expanduser() if resume_path and not is_restart else None
                return _fit_and_score_model(job, dataset, run_directory, logger, checkpoint_path)

            run = run_on_dataset(job, job.module.classifier, run_attempt)
            run_directory.publish_run(run)
            return run


def run_evaluate(options: CommandOptions, output: StrPath | None) -> Run:
    """Run ``evaluate``. See ``torchsig.evaluate``."""
    with start_job(options, output) as job:
        heads = [job.module.classifier.head, *job.module.compare]
        for head in heads:
            if isinstance(head, str):
                job.task.check_baseline_name(head)
        _check_unused_options(job, heads)
        if any(isinstance(callback, Checkpoint) for callback in job.callbacks):
            job.processes.print_lines("`evaluate` saves no model, so checkpoint callbacks are ignored.")
        run_directory = RunDirectory(job)
        with open_run_logger(job, job.module.classifier, run_directory.log_directory) as logger:
            run = run_on_dataset(
                job,
                job.module.classifier,
                lambda dataset, _: _compare_heads(job, dataset, heads, run_directory, logger),
            )
            run_directory.publish_run(run)
            return run


def _fit_and_score_model(
    job: Job, dataset: SampleDataset, run_directory: RunDirectory, logger: RunLogger, resume_path: Path | None
) -> Run:
    samples = dataset.samples
    plan = _plan_folds(job, dataset, _resolve_fit_protocol(job.data_options.splits, samples))
    settings = _get_training_settings(job, run_directory, logger)
    writes_checkpoints = not run_directory.is_temporary and job.trainer_options.get("enable_checkpointing") is not False
    saved_model_settings = replace(
        settings,
        checkpoint_path=run_directory.last_checkpoint_path if writes_checkpoints else None,
        resume_path=resume_path,
        prepare_directory=partial(run_directory.back_up_checkpoints, resume_path),
    )
    full_data = create_fold_data(job, dataset, create_fold(np.arange(len(samples)), NO_INDICES, samples.groups))

    if len(plan.folds) > 1:
        # Only the saved model reports its epochs to the logger. Copy the callbacks before training mutates them.
        fold_settings = copy_for_scoring(replace(settings, logger=False))
        fit_result = fit_model(job.module, full_data, saved_model_settings)
        cross_validation = cross_validate(job, dataset, plan, [job.module.classifier.head], fold_settings)
        (predictions,) = cross_validation.predictions
        folds = predictions.folds
        training_description = (
            f"{_format_training_rows(fit_result, samples.unit)} The score comes from cross-validation with "
            "the same settings."
        )
    else:
        fold_data = create_fold_data(job, dataset, plan.folds[0])
        module = job.module if resume_path else copy_with_fitted_descriptor(job.module, fold_data)
        fit_result = fit_model(module, fold_data, saved_model_settings)
        folds = [predict_test_rows(fit_result.model, fold_data)]
        training_description = f"{_format_training_rows(fit_result, samples.unit)} The same model was scored."
        # The test rows of a predefined split must never train a model.
        if module.refit and plan.protocol != "predefined" and not get_max_epochs(module, job.trainer_options):
            scored_row_count = len(fit_result.fold.training_indices)
            fit_result = fit_model(module, full_data, settings)
            training_description = (
                f"The scored model was fitted on {scored_row_count:,} {samples.unit}. "
                f"{_format_training_rows(fit_result, samples.unit)} Its head was refitted."
            )

    model = fit_result.model.cpu()
    model.records |= serialize_held_out_predictions(samples, concatenate_folds(folds))
    predictions = ModelPredictions(
        format_model_name(model.descriptor, type(model.head).__name__), folds, fit_result.curves
    )
    description = RunDescription(plan.description, plan.notes, training_description)
    return replace(score_run(job, dataset, model, [predictions], description, logger), model=model)


def _compare_heads(
    job: Job, dataset: SampleDataset, heads: Sequence[Head | str], run_directory: RunDirectory, logger: RunLogger
) -> Run:
    split_options = job.data_options.splits
    if views_per_class := job.data_options.views_per_class:
        dataset = dataset.draw_augmented_views(views_per_class, split_options.seed)
    plan = _plan_folds(job, dataset, split_options)
    settings = _get_training_settings(job, run_directory, logger)
    predictions, reference_model = cross_validate(job, dataset, plan, heads, settings)
    description = RunDescription(plan.description, plan.notes, is_leaking=plan.protocol == "paper")
    return score_run(job, dataset, reference_model, predictions, description, logger)


def _check_unused_options(job: Job, heads: Sequence[Head | str]) -> None:
    """Raise ``InputError`` if an explicit option of ``job`` has no effect for ``heads``, regardless of the data."""
    options, split_options = job.options, job.data_options.splits
    notes = []
    if split_options.reused_run is not None:
        notes += options.check_unused_options(UNUSED_OPTIONS_BY_PROTOCOL["reused"], "with reuse_folds")
    elif split_options.protocol != "auto" or options.command == "evaluate":
        # Unless the data has a predefined split, `evaluate` cross-validates by default.
        effective_protocol = "kfold" if split_options.protocol == "auto" else split_options.protocol
        unused_names = UNUSED_OPTIONS_BY_PROTOCOL[effective_protocol]
        notes += options.check_unused_options(unused_names, f"with protocol {split_options.protocol}")
    modules = [copy_module_with_head(job.module, head) for head in heads if isinstance(head, Head)]
    if not any(get_max_epochs(module, job.trainer_options) for module in modules):
        condition = "without gradient descent, which this model runs only if max_epochs is set"
        notes += options.check_unused_options(GRADIENT_DESCENT_OPTIONS, condition)
        # val_fraction describes a split that is drawn only on demand, so it produces a note instead of an error.
        notes += options.format_unused_note(options.find_active_options(["val_fraction"]), condition)
    elif job.module.build_optimizer:
        notes += options.check_unused_options(("learning_rate", "weight_decay"), "with the option optimizer")
    job.processes.print_lines(*notes)


def _resolve_fit_protocol(split_options: SplitOptions, samples: SampleTable) -> SplitOptions:
    """Resolve ``auto`` to ``holdout`` if ``samples`` is large, because each fold costs a full training run."""
    is_large = len(samples) >= MIN_HOLDOUT_ROWS and len(np.unique(samples.groups)) >= MIN_HOLDOUT_GROUPS
    if split_options.protocol == "auto" and is_large and not samples.predefined_splits:
        split_options = replace(split_options, protocol="holdout")
    return replace(split_options, repeat_count=1)


def _plan_folds(job: Job, dataset: SampleDataset, split_options: SplitOptions) -> SplitPlan:
    """Call ``plan_folds``, and print a note on the options that the protocol chosen by ``auto`` does not use."""
    plan = plan_folds(job, dataset, split_options)
    if job.data_options.splits.protocol != "auto" or plan.protocol == "reused":
        return plan
    # `repeats` never applies under `auto`, so _check_unused_options has already reported that option.
    unused_names = job.options.find_active_options(set(UNUSED_OPTIONS_BY_PROTOCOL[plan.protocol]) - {"repeats"})
    job.processes.print_lines(
        *job.options.format_unused_note(unused_names, f"on this data, whose split is {plan.protocol}")
    )
    return plan


def _get_training_settings(job: Job, run_directory: RunDirectory, logger: RunLogger) -> TrainingSettings:
    # Without the option `logger`, Lightning's default logger records the epochs in the run directory.
    uses_default_logger = job.options.values.get("logger") is None and not run_directory.is_temporary
    return TrainingSettings(
        trainer_options=job.trainer_options | {"default_root_dir": run_directory.path},
        callbacks=job.callbacks,
        logger=None if uses_default_logger else logger.loggers or False,
        prepare_directory=run_directory.back_up_cluster_checkpoints,
    )


def _format_training_rows(fit_result: FitResult, unit: str) -> str:
    sentence = f"The saved model was trained on {len(fit_result.fold.training_indices):,} {unit}"
    if validation_count := len(fit_result.fold.validation_indices):
        sentence += f", and {validation_count:,} more were used for epoch selection and calibration"
    return f"{sentence}."
