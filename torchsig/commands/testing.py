"""The commands ``test`` and ``validate``, which score a trained model on images outside its training set."""

from typing import Any, NamedTuple

import numpy as np

from torchsig.commands.job import Job, start_job
from torchsig.commands.options import CommandOptions
from torchsig.commands.restarts import run_on_dataset
from torchsig.commands.run_files import RunDirectory
from torchsig.commands.run_logger import RunLogger, open_run_logger
from torchsig.commands.runs import Run
from torchsig.commands.scoring import ModelPredictions, RunDescription, format_model_name, score_run
from torchsig.data.dataset import SampleDataset
from torchsig.data.notes import format_list_note
from torchsig.data.samples import SampleTable
from torchsig.data.sampling import interleave_strata
from torchsig.data.splitting.provenance import (
    HeldOutPredictions,
    OverlapMasks,
    read_held_out_predictions,
    read_provenance,
)
from torchsig.errors import InputError
from torchsig.model.classifier import Classifier
from torchsig.option_names import format_option
from torchsig.outputs.paths import StrPath
from torchsig.training.inference import compute_model_output
from torchsig.types import Array


class _RequestedRows(NamedTuple):
    """A ``mask`` of the rows to score, and a ``description`` of the predefined split, if any."""

    mask: Array
    description: str


class _TestPredictions(NamedTuple):
    predictions: HeldOutPredictions
    description: str
    notes: list[str]
    ood_fraction: float | None = None


def run_test(options: CommandOptions, model_source: Any, output: StrPath | None) -> Run:
    """Run ``test`` or ``validate``. See ``torchsig.test``."""
    with start_job(options, output) as job:
        model = job.load_model(model_source)
        run_directory = RunDirectory(job)
        with open_run_logger(job, model, run_directory.log_directory) as logger:
            run = run_on_dataset(job, model, lambda dataset, _: _score_model(job, dataset, model, logger))
            run_directory.publish_run(run)
            return run


def _score_model(job: Job, dataset: SampleDataset, model: Classifier, logger: RunLogger) -> Run:
    samples = dataset.samples
    # Reject targets that the model cannot predict before any feature is computed.
    job.task.encode_targets(model, samples)
    split = "val" if job.options.command == "validate" else "test"
    overlap = read_provenance(model.records).find_overlapping_rows(samples)
    requested_rows = _select_requested_rows(samples, overlap, split)
    is_excluded = overlap.in_training | overlap.in_validation if split == "test" else overlap.in_training
    candidate_indices = np.flatnonzero(requested_rows.mask & ~is_excluded)
    if len(candidate_indices):
        row_count = job.limit_sample_count(split, len(candidate_indices))
        indices = np.sort(
            interleave_strata(candidate_indices, samples.strata, job.data_options.splits.seed)[:row_count]
        )
        test_predictions = _predict_rows(job, dataset, model, indices, overlap)
        test_predictions.notes.extend(
            _format_exclusion_notes(samples, model, np.flatnonzero(requested_rows.mask & is_excluded))
        )
    else:
        test_predictions = _read_recorded_predictions(samples, model, np.flatnonzero(requested_rows.mask))
    job.processes.print_lines(*test_predictions.notes)
    predictions = ModelPredictions(
        format_model_name(model.descriptor, type(model.head).__name__),
        [test_predictions.predictions],
        extra_scores={"unfamiliar_share": test_predictions.ood_fraction},
    )
    description = RunDescription(requested_rows.description + test_predictions.description, test_predictions.notes)
    return score_run(job, dataset, model, [predictions], description, logger)


def _select_requested_rows(samples: SampleTable, overlap: OverlapMasks, split: str) -> _RequestedRows:
    if samples.predefined_splits:
        existing_split = next(name for name in (split, "val", "test", "train") if name in samples.predefined_splits)
        mask = np.array(samples.predefined_splits) == existing_split
        return _RequestedRows(mask, f"The predefined {existing_split} split. ")
    is_validation_only = overlap.in_validation & ~overlap.in_training
    if split == "val" and is_validation_only.any():
        return _RequestedRows(is_validation_only, "")
    return _RequestedRows(np.ones(len(samples), bool), "")


def _predict_rows(
    job: Job, dataset: SampleDataset, model: Classifier, indices: Array, overlap: OverlapMasks
) -> _TestPredictions:
    test_samples = dataset.samples.select_rows(indices)
    unit = test_samples.unit
    model_output = compute_model_output(model, dataset, indices)
    description = f"The score is on {test_samples.format_size()} outside the training set. "
    if overlap.in_validation[indices].any():
        description += "The score is optimistic because the epoch was selected on this data. Report `test` instead. "
    description += test_samples.format_grouping()
    notes = []
    unfamiliar_names = test_samples.select_rows(np.flatnonzero(model_output.unfamiliar.numpy())).names
    ood_fraction = len(unfamiliar_names) / len(indices) if model.head.knows_distances else None
    if unfamiliar_names:
        notes.append(f"{ood_fraction:.1%} of the scored {unit} are unfamiliar (far from the training {unit}).")
        notes += format_list_note(f"Unfamiliar {unit}, whose probabilities are closer to uniform", unfamiliar_names)
    predictions = HeldOutPredictions(indices, job.task.convert_outputs(model_output.logits).numpy())
    return _TestPredictions(predictions, description, notes, ood_fraction)


def _format_exclusion_notes(samples: SampleTable, model: Classifier, excluded_indices: Array) -> list[str]:
    subject = f"{samples.unit.title()} excluded for overlapping the model's training data or groups"
    notes = format_list_note(subject, samples.select_rows(excluded_indices).names)
    id_sources = read_provenance(model.records).id_sources
    if id_sources and samples.group_source is None:
        notes.append(
            f"The model was trained with groups from {' and '.join(sorted(id_sources))}, but these images have none. "
            "Images that share a group with a training image inflate the score."
        )
    return notes


def _read_recorded_predictions(samples: SampleTable, model: Classifier, indices: Array) -> _TestPredictions:
    """Return the held-out predictions that ``fit`` recorded for the rows at ``indices``."""
    predictions = read_held_out_predictions(model.records, samples, indices)
    if not len(predictions.indices):
        raise InputError(
            f"All {len(indices):,} requested {samples.unit} overlap the model's training data or groups, so the score "
            f"would leak. If the group ids match by coincidence, pass {format_option('data.group_column', 'none')}."
        )
    description = (
        f"All requested {samples.unit} overlap the training data or groups, so the model cannot be scored. The scores "
        f"use the held-out predictions that `fit` recorded for {len(predictions.indices):,} {samples.unit}."
    )
    return _TestPredictions(predictions, description, [])
