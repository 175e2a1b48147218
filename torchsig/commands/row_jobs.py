"""The part of ``extract`` and ``predict`` that lists the images, decides which to read, and stores their rows."""

import copy
import os
from collections.abc import Generator, Iterator
from concurrent.futures import Executor
from contextlib import closing, contextmanager
from functools import partial
from itertools import chain

from torchsig.commands.destinations import Destination, parse_destination
from torchsig.commands.job import Job, start_job
from torchsig.commands.options import CommandOptions
from torchsig.data.extraction import runners
from torchsig.data.extraction.color_modes import ColorImageError, apply_color_mode, contains_color_image
from torchsig.data.extraction.partitions import Partition
from torchsig.data.extraction.parts import MemoryStore, PartStore
from torchsig.data.extraction.shards import PendingImage, ShardOptions, ShardResult
from torchsig.data.extraction.streams import ImageStream, MapFunction, is_lazy_iterable
from torchsig.data.extraction.tracker import RowTracker
from torchsig.data.feature_files import OutputTable
from torchsig.data.files import FileGroup, ImageFile, get_listing_notes
from torchsig.data.hashing import compute_external_source_hash, compute_hash, compute_module_hash
from torchsig.data.images.boxes import get_region_column_types
from torchsig.data.images.dataset import ImageDataset
from torchsig.data.images.regions import open_image_dataset
from torchsig.data.storage.blocks import use_sequential_access
from torchsig.errors import InputError
from torchsig.functional.channels import GRAY_CHANNEL_NAMES, RGB_CHANNEL_NAMES
from torchsig.model.classifier import Classifier, match_channels
from torchsig.model.preprocess import Preprocess
from torchsig.option_names import format_option
from torchsig.outputs.paths import StrPath
from torchsig.tasks.base import PredictionWriter

# Workers are started for each window of images. At this size, their startup and their last batches are negligible.
MIN_WINDOW_SIZE = max(8192, 1024 * (os.process_cpu_count() or 1))


class RowJob:
    """A ``job`` that writes the rows of the images in ``partition`` to ``destination``.

    Every rank lists the images and computes some of the shards. Rank 0 alone accesses ``destination``.
    """

    def __init__(self, job: Job, destination: Destination, partition: Partition, executor: Executor | None) -> None:
        self.job = job
        self.destination = destination
        self.partition = partition
        self._executor = executor
        self._has_color_image = False
        self._groups: Iterator[FileGroup] = iter(())
        self._has_sample_limit = job.has_sample_limit("predict")

    def open_images(self, model: Classifier, lists_all_images: bool) -> ImageDataset:
        """Resolve the preprocessing, and return this task's first group of images, unless ``lists_all_images``."""
        image_options, processes = self.job.data_options.images, self.job.processes
        map_function: MapFunction = map
        if self._executor is not None:
            map_function = partial(runners.map_on_executor, self._executor, runners.MAX_PENDING_LARGE_TASKS)
        if not self._has_color_image:
            self._stream = ImageStream(image_options, model)
        stream = self._stream
        group = processes.run_on_all_ranks(stream.list_first_group)
        preprocess = self._resolve_preprocess(group.files, model)
        processes.print_lines(*image_options.format_notes(group.files, preprocess, model), preprocess.summary)

        listed_partition = Partition() if self._has_sample_limit else self.partition
        remaining_groups = self._iterate_later_groups(stream.iterate_later_groups(listed_partition, map_function))
        if lists_all_images or self._has_sample_limit:
            for files, failures in remaining_groups:
                group.files.extend(files)
                group.failures.update(failures)
        image_count = self.job.limit_sample_count("predict", len(group.files))
        if image_count < len(group.files):
            processes.print_lines(
                f"The Trainer's flags limit this run to the first {image_count:,} of {len(group.files):,} images."
            )
        group = self._select_partition(FileGroup(group.files[:image_count], group.failures))
        # Unlike the list, its iterator releases the group once it is exhausted.
        self._groups = chain(iter([group]), map(self._select_partition, remaining_groups))
        return open_image_dataset(group.files, preprocess, check_range=model.is_trained)

    def compute_rows(self, writer: PredictionWriter, preprocess: Preprocess, check_range: bool) -> RowTracker:
        """Store the table of ``writer`` for each image that has no valid rows. Only rank 0's tracker has entries.

        Raises:
            ColorImageError: If the job must restart from ``open_images`` with a new model, to select RGB.
        """
        processes = self.job.processes
        options = ShardOptions(
            writer.module.eval(), writer.column_names, preprocess, check_range, self.destination.is_persistent
        )
        processes.check_consistency(lambda: compute_module_hash(writer.module), "model")
        leading_columns = {"image": str} | get_region_column_types(preprocess)
        module_schema = OutputTable(leading_columns, writer.column_names, partial(iter, ()))
        tracker = processes.run_on_all_ranks(partial(self._open_tracker, options, writer.build_table(module_schema)))

        def store_result(result: ShardResult) -> None:
            table = writer.build_table(module_schema.replace_rows(result.rows))
            tracker.add_results(result.images, table.concatenate_chunks(list(table.iterate_chunks())))

        with closing(self._run_shards(options, self._iterate_windows(tracker))) as results:
            for result in results:
                if preprocess.rejects_color:
                    self._check_no_color(result, tracker, preprocess)
                processes.run_on_rank_zero(partial(store_result, result))
        processes.run_on_rank_zero(tracker.flush_rows)
        return tracker

    def _resolve_preprocess(self, files: list[ImageFile], model: Classifier) -> Preprocess:
        """Return the preprocessing of the job, and set the channels of the descriptor of an untrained ``model``."""
        image_options, processes = self.job.data_options.images, self.job.processes
        resolve_preprocess = partial(image_options.resolve_extraction_preprocess, files)
        if model.is_trained or image_options.channels is not None:
            return processes.run_on_all_ranks(partial(resolve_preprocess, model))
        # A descriptor retains the first channels that it receives, and those of the sample are provisional.
        preprocess = processes.run_on_all_ranks(partial(resolve_preprocess, copy.deepcopy(model)))
        if not (preprocess.rejects_color or preprocess.channels == RGB_CHANNEL_NAMES):
            return match_channels(model.descriptor, preprocess)
        channel_names = processes.run_on_rank_zero(partial(self._choose_color_mode, preprocess))
        return apply_color_mode(model.descriptor, preprocess, channel_names)

    def _choose_color_mode(self, preprocess: Preprocess) -> list[str]:
        """Return the gray or RGB channel names of the job, where ``preprocess`` has those of the sampled images."""
        if self._has_color_image:
            return RGB_CHANNEL_NAMES
        stored_names = self.destination.read_channels()
        if stored_names is not None and stored_names in (GRAY_CHANNEL_NAMES, RGB_CHANNEL_NAMES):
            return stored_names
        if preprocess.channels == RGB_CHANNEL_NAMES:
            return RGB_CHANNEL_NAMES
        # A task cannot restart the others, so each must select the same channels in advance.
        if self.partition.shard_count > 1 and self._stream.is_repeatable:
            self.job.processes.print_lines(
                "The sampled images are gray, so the images of all tasks are searched for color. "
                f"{format_option('data.channels', 'gray')} skips this search."
            )
            if contains_color_image(self._stream.iterate_all_files(), preprocess):
                return RGB_CHANNEL_NAMES
        return GRAY_CHANNEL_NAMES

    def _check_no_color(self, result: ShardResult, tracker: RowTracker, preprocess: Preprocess) -> None:
        """Raise ``ColorImageError`` if an image in ``result`` failed because of its color, and the job can restart."""
        processes = self.job.processes
        failed_names = [image.name for image in result.images if image.failure is not None]
        if not failed_names or self.partition.shard_count > 1 or not self._stream.is_repeatable:
            return
        failed_files = map(tracker.get_requested_file, failed_names)
        if processes.run_on_rank_zero(partial(contains_color_image, failed_files, preprocess)):
            processes.print_lines("An image has color, so all images are read again as RGB.")
            processes.run_on_rank_zero(self.destination.discard_gray_rows)
            self._has_color_image = True
            raise ColorImageError

    def _open_tracker(self, options: ShardOptions, schema: OutputTable) -> RowTracker:
        if self.job.processes.rank > 0:
            store: PartStore = MemoryStore(schema)
        else:
            # Parts persist across runs, so editing the source of a user-defined class must invalidate them.
            job_hash = compute_hash(
                compute_module_hash(options.module),
                compute_external_source_hash(options.module),
                repr(options.preprocess.replace(rejects_color=False)),
            )
            store = self.destination.open_store(schema, job_hash)
        tracker = RowTracker(store, tracks_versions=options.hashes_content, has_all_images=not self._has_sample_limit)
        self.job.exit_stack.callback(tracker.close)
        tracker.load_records()
        return tracker

    def _run_shards(self, options: ShardOptions, windows: Iterator[list[PendingImage]]) -> Generator[ShardResult]:
        loader = self.job.data_options.loader
        if self._executor is None:
            return runners.run_in_processes(options, windows, loader)
        allows_gpu = self.job.options.values.get("accelerator") != "cpu"
        # The tasks of a generator contain its arrays, and those of any other root only refer to the images.
        has_large_tasks = is_lazy_iterable(self.job.data_options.images.root)
        max_pending_count = runners.MAX_PENDING_LARGE_TASKS if has_large_tasks else runners.MAX_PENDING_TASKS
        return runners.run_on_executor(
            options, windows, self._executor, loader.batch_size, allows_gpu, max_pending_count
        )

    def _iterate_later_groups(self, groups: Iterator[FileGroup]) -> Iterator[FileGroup]:
        processes = self.job.processes
        while group := processes.run_on_all_ranks(lambda: next(groups, None)):
            processes.print_lines(*get_listing_notes(group.files))
            yield group

    def _select_partition(self, group: FileGroup) -> FileGroup:
        """Validate ``group``, and return those of its files and failures that belong to this task."""
        self.job.check_outputs(self.destination.local_paths, group.files)
        self.job.processes.check_consistency(lambda: compute_hash(*(file.name for file in group.files)), "images")
        files = [file for file in group.files if file.name in self.partition]
        return FileGroup(files, {name: cause for name, cause in group.failures.items() if name in self.partition})

    def _iterate_windows(self, tracker: RowTracker) -> Iterator[list[PendingImage]]:
        """Yield the images that must be read, in lists that each contain entire groups."""
        window: list[PendingImage] = []
        for files, failures in self._groups:
            tracker.failures |= failures
            stored_hashes = self.job.processes.run_on_rank_zero(partial(tracker.request_images, files))
            window += [PendingImage(files[index], stored_hash) for index, stored_hash in stored_hashes.items()]
            if len(window) >= MIN_WINDOW_SIZE or (window and window[-1].file.array is not None):
                yield window
                window = []
        if window:
            yield window


@contextmanager
def start_row_job(
    options: CommandOptions, output: StrPath | None, partition: Partition, executor: Executor | None
) -> Iterator[RowJob]:
    """Yield a job whose ``output`` is locked before any input is read."""
    if executor is not None and not hasattr(executor, "submit"):
        raise InputError(f"executor must be a concurrent.futures.Executor, got {type(executor).__name__}.")
    destination = parse_destination(output, partition)
    shares_output = output is not None and partition.shard_count == 1
    with start_job(options, None, writes_run=False, shares_output=shares_output) as job, use_sequential_access():
        if executor is not None and job.processes.world_size > 1:
            raise InputError(
                f"executor requires one process, but {format_option('trainer.devices')} and "
                f"{format_option('trainer.num_nodes')} start {job.processes.world_size}."
            )
        job.acquire_lock(destination.lock_output())
        yield RowJob(job, destination, partition, executor)
