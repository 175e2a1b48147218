"""The commands ``extract`` and ``predict``, which output one row for each image, object or tile."""

import copy
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from torchsig.commands.options import CommandOptions
from torchsig.commands.row_jobs import RowJob, start_row_job
from torchsig.commands.run_logger import RunLogger, open_run_logger
from torchsig.data.extraction.color_modes import ColorImageError
from torchsig.data.extraction.partitions import parse_partition
from torchsig.data.extraction.tracker import RowTracker
from torchsig.data.feature_files import OutputTable, write_table
from torchsig.data.hashing import compute_module_hash
from torchsig.data.images.boxes import get_region_column_types
from torchsig.data.images.regions import format_region_notes
from torchsig.data.notes import format_count, format_list_note
from torchsig.data.scanning import report_unreadable_images
from torchsig.descriptors.base import Descriptor
from torchsig.errors import InputError
from torchsig.layers.base import Module
from torchsig.model.classifier import Classifier
from torchsig.model.defaults import build_unfitted_descriptor
from torchsig.model.preprocess import Preprocess
from torchsig.model.serialization import get_module_config
from torchsig.option_names import format_option
from torchsig.outputs.paths import StrPath, parse_local_path
from torchsig.outputs.urls import redact_urls
from torchsig.tasks.base import PredictionWriter


class FeatureWriter:
    """The ``PredictionWriter`` of ``extract``, whose table is the output of ``descriptor`` with its metadata."""

    def __init__(self, descriptor: Descriptor, preprocess: Preprocess) -> None:
        self.module: Module = descriptor
        self.column_names = descriptor.feature_names
        self.map_paths: list[Path] = []
        self._metadata = {
            "descriptor": get_module_config(descriptor),
            "preprocess": get_module_config(preprocess),
            "fingerprint": compute_module_hash(descriptor),
            "region_columns": list(get_region_column_types(preprocess)),
        }

    def build_table(self, rows: OutputTable) -> OutputTable:
        return replace(rows, metadata=self._metadata)

    def draw_maps(self, table: OutputTable) -> None:
        """Draw nothing, since ``map_paths`` is empty."""

    def write_table(self, path: Path, table: OutputTable) -> None:
        write_table(path, table)

    def format_notes(self, table: OutputTable) -> list[str]:
        return []


def run_extract(
    options: CommandOptions,
    model_source: Any,
    output: StrPath | None,
    return_table: bool,
    num_shards: int | None = None,
    shard_index: int | None = None,
    executor: Executor | None = None,
) -> pd.DataFrame | None:
    """Run ``extract``. See ``torchsig.extract``."""
    if model_source is None and options.values.get("descriptor") is None:
        options = replace(options, values={**options.values, "descriptor": build_unfitted_descriptor()})
    with start_row_job(options, output, parse_partition(num_shards, shard_index), executor) as row_job:
        job = row_job.job
        if model_source is None:
            job.processes.print_lines(*options.check_unused_options(["head"], "in `extract`"))
            model, descriptor = job.module.classifier, job.module.descriptor
        else:
            model = job.load_model(model_source)
            descriptor = model.descriptor
        if descriptor.needs_fit:
            raise InputError(
                f"{type(descriptor).__name__} is not fitted. Run `torchsig fit` and pass --ckpt_path "
                f"(model= in Python), or omit {format_option('model.descriptor')} to extract the features that "
                "require no fitting."
            )
        # The first attempt sets the channels of an untrained descriptor irreversibly.
        restart_model = model if model.is_trained else copy.deepcopy(model)
        with suppress(ColorImageError):
            return _extract_features(row_job, model, return_table)
        if descriptor.is_compiled:
            restart_model.descriptor.compile()
        return _extract_features(row_job, restart_model, return_table)


def run_predict(
    options: CommandOptions,
    model_source: Any,
    output: StrPath | None,
    format: str,
    maps: StrPath | None,
    return_table: bool,
    num_shards: int | None = None,
    shard_index: int | None = None,
    executor: Executor | None = None,
) -> pd.DataFrame | None:
    """Run ``predict``. See ``torchsig.predict``."""
    maps_directory = None if maps is None else parse_local_path(maps, "maps")
    with start_row_job(options, output, parse_partition(num_shards, shard_index), executor) as row_job:
        job = row_job.job
        model = job.load_model(model_source)
        # Maps and other formats validate the names of all images before any is read.
        images = row_job.open_images(model, lists_all_images=maps is not None or format != "table")
        output_path = None if output is None else Path(redact_urls(str(output)))
        writer = job.task.build_prediction_writer(model, images, output_path, format, maps_directory)
        if writer.map_paths:
            job.check_outputs(writer.map_paths, images.files)
        return _run_writer(row_job, model, writer, images.preprocess, return_table)


def _extract_features(row_job: RowJob, model: Classifier, return_table: bool) -> pd.DataFrame | None:
    preprocess = row_job.open_images(model, lists_all_images=False).preprocess
    return _run_writer(row_job, model, FeatureWriter(model.descriptor, preprocess), preprocess, return_table)


def _run_writer(
    row_job: RowJob, model: Classifier, writer: PredictionWriter, preprocess: Preprocess, return_table: bool
) -> pd.DataFrame | None:
    """Compute and publish the rows of every readable image, and then report the unreadable images."""
    job = row_job.job
    if not job.options.values.get("logger"):
        unused_names = job.options.find_active_options(["default_root_dir"])
        job.processes.print_lines(*job.options.format_unused_note(unused_names, "without a logger"))
    with open_run_logger(job, model, job.trainer_options.get("default_root_dir")) as logger:
        tracker = row_job.compute_rows(writer, preprocess, check_range=model.is_trained)
        publish_output = partial(_publish_output, row_job, tracker, writer, preprocess, logger, return_table)
        return job.processes.run_on_rank_zero(publish_output)


def _publish_output(
    row_job: RowJob,
    tracker: RowTracker,
    writer: PredictionWriter,
    preprocess: Preprocess,
    logger: RunLogger,
    return_table: bool,
) -> pd.DataFrame | None:
    destination, print_lines = row_job.destination, row_job.job.processes.print_lines
    summary = tracker.summarize_images()
    failures = list(tracker.failures.items())
    # The other tasks of a job array may have readable images.
    may_have_rows = summary.image_count > 0 or row_job.partition.shard_count > 1
    skips_failures = row_job.job.data_options.skip_unreadable and may_have_rows
    has_failed = bool(failures) and not skips_failures
    if tracker.reused_count:
        print_lines(f"Reusing the rows of {tracker.reused_count:,} images from a previous run.")

    data_frame = None
    output_notes = []
    if summary.image_count or not has_failed:
        table = replace(tracker.store.schema, iterate_chunks=partial(tracker.iterate_chunks, preprocess.cuts_frames))
        # The table is written last, so a failure while drawing leaves an earlier table unchanged.
        writer.draw_maps(table)
        print_lines(*writer.format_notes(table))
        data_frame = table.build_frame() if return_table and not has_failed else None
        output_notes = destination.publish_rows(tracker, table, writer.write_table, has_failed)
        output_notes += destination.publish_failures(tracker.failures)

    print_lines(*format_list_note(f"Images with no {preprocess.unit} and no output rows", summary.empty_names))
    print_lines(*format_region_notes(summary.region_notes))
    if destination.row_location:
        print_lines(f"Wrote {format_count(summary.row_count, preprocess.unit)} to {destination.row_location}")
        if has_failed:
            output_notes.insert(0, f"Wrote {summary.image_count:,} readable images to {destination.row_location}.")
    logger.log_metrics({"images": summary.image_count, "unreadable_images": len(failures)})
    output_note = "".join(f"{note} " for note in output_notes)
    print_lines(*report_unreadable_images(failures, summary.image_count + len(failures), skips_failures, output_note))
    print_lines(*output_notes)
    return data_frame
