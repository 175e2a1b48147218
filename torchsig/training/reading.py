"""Building a data set from the options of ``ImageData``: file listing, labeling and pixel scanning."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torchsig.data.dataset import SampleDataset, scan_dataset
from torchsig.data.disk_cache import DiskCache
from torchsig.data.images.calibration import detect_range_mismatch
from torchsig.data.images.calibration_check import CalibrationCheck, CalibrationError
from torchsig.data.images.options import ImageOptions
from torchsig.data.loading.loader import BatchLoader
from torchsig.data.loading.processes import ProcessGroup
from torchsig.data.samples import SampleTable
from torchsig.data.sampling import select_fast_dev_run_samples
from torchsig.data.splitting.protocols import SplitOptions
from torchsig.data.splitting.provenance import read_provenance
from torchsig.data.tables.label_spelling import match_model_classes
from torchsig.model.classifier import Classifier, match_channels
from torchsig.model.preprocess import Preprocess
from torchsig.randomness import fork_generator
from torchsig.tasks import Task


@dataclass(frozen=True)
class DataOptions:
    """The arguments of ``ImageData``, grouped by pipeline stage."""

    images: ImageOptions
    labels: Mapping[str, Any]
    splits: SplitOptions
    loader: BatchLoader
    cache: DiskCache
    skip_unreadable: bool
    views_per_class: int
    is_fast_dev_run: bool = False

    def bind_processes(self, processes: ProcessGroup, is_fast_dev_run: bool) -> DataOptions:
        """Return the options for a run in ``processes``."""
        return replace(self, loader=replace(self.loader, processes=processes), is_fast_dev_run=is_fast_dev_run)


def read_samples(options: DataOptions, task: Task, model: Classifier | None) -> SampleTable:
    """List the images and read their targets, without decoding. A trained ``model`` overrides the tiling."""
    preprocess = options.images.requested_preprocess
    known_id_sources: frozenset[str] = frozenset()
    if model and model.is_trained:
        known_id_sources = read_provenance(model.records).id_sources
        preprocess = model.preprocess if model.preprocess.tile else preprocess
    label_options = {**options.labels, "known_groups": known_id_sources, "unit": preprocess.unit}
    samples = options.loader.processes.run_on_all_ranks(
        lambda: task.read_samples(options.images.list_files(model), label_options)
    )
    if model and model.is_trained:
        samples = match_model_classes(samples, model.classes)
    samples = replace(samples, strata=task.compute_strata(samples.targets))
    return select_fast_dev_run_samples(samples) if options.is_fast_dev_run else samples


def read_dataset(
    options: DataOptions, task: Task, model: Classifier | None, samples: SampleTable, known_failures: Mapping[str, str]
) -> SampleDataset:
    """Resolve the preprocessing for the images of ``samples``, and scan each image.

    A new model is calibrated on a sample. If the scan meets an image that contradicts the result, the calibration is
    repeated on all images.

    Args:
        options: The arguments of ``ImageData``.
        task: Stratifies the targets of objects.
        model: A trained model determines the size and range. An untrained model is configured for the channels.
        samples: The result of ``read_samples``.
        known_failures: The error message of each image to treat as unreadable, keyed by image name.
    """
    processes = options.loader.processes
    is_trained = model is not None and model.is_trained
    training_files, held_out_files = samples.files, []
    if samples.predefined_splits and not is_trained:
        files_and_splits = list(zip(samples.files, samples.predefined_splits, strict=True))
        training_files = [file for file, split in files_and_splits if split == "train"]
        held_out_files = [file for file, split in files_and_splits if split != "train"]

    def scan_with_preprocess(preprocess: Preprocess, check: CalibrationCheck | None) -> SampleDataset:
        notes = []
        if mismatch := detect_range_mismatch(preprocess, held_out_files):
            notes.append(f"Held-out images have a different intensity range: {mismatch}.")
        annotated_samples = samples.append_notes(notes + options.images.format_notes(samples.files, preprocess, model))
        processes.print_lines(*annotated_samples.notes, preprocess.summary)
        return scan_dataset(
            annotated_samples,
            preprocess,
            options.loader,
            options.cache,
            check_range=is_trained,
            skip_unreadable=options.skip_unreadable,
            known_failures=known_failures,
            calibration_check=check,
        )

    def calibrate_and_scan(reads_all: bool) -> SampleDataset:
        preprocess = processes.run_on_all_ranks(
            lambda: options.images.calibrate_preprocess(training_files, model, reads_all)
        )
        held_out_names = {file.name for file in held_out_files}
        check = None if reads_all else CalibrationCheck(preprocess, options.images.channels is None, held_out_names)
        if model is None:
            return scan_with_preprocess(preprocess, check)
        # A descriptor keeps the first channels that it receives, so it is configured only after the scan succeeds.
        with fork_generator():
            matched_preprocess = match_channels(copy.deepcopy(model.descriptor), preprocess)
        dataset = scan_with_preprocess(matched_preprocess, check)
        match_channels(model.descriptor, preprocess)
        return dataset

    if is_trained:
        preprocess = processes.run_on_all_ranks(lambda: options.images.resolve_preprocess(training_files, model))
        dataset = scan_with_preprocess(preprocess, None)
    else:
        try:
            dataset = calibrate_and_scan(reads_all=False)
        except CalibrationError as error:
            processes.print_lines(f"Calibrating on all images, because {error} differs from the sampled images.")
            dataset = calibrate_and_scan(reads_all=True)
    # The scan replaces each image's row by its objects' rows, so recompute the strata.
    strata = task.compute_strata(dataset.samples.targets)
    return replace(dataset, samples=replace(dataset.samples, strata=strata))
