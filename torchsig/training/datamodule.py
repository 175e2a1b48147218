"""``ImageData``, which declares the options for locating, reading and splitting images."""

from collections.abc import Iterable
from dataclasses import replace
from os import PathLike
from typing import Any, Literal, Protocol, get_args

import numpy as np
import torch

from torchsig.data.dataset import SampleDataset
from torchsig.data.disk_cache import DEFAULT_GIGABYTES, DiskCache, get_default_cache_directory
from torchsig.data.files import ImageFile, get_listing_notes
from torchsig.data.images.dataset import ImageDataset
from torchsig.data.images.options import ImageOptions
from torchsig.data.images.regions import open_image_dataset
from torchsig.data.images.snapshots import StaleImagesError
from torchsig.data.images.views import PAPER_VIEWS_PER_CLASS
from torchsig.data.loading.loader import BatchLoader
from torchsig.data.scanning import check_unreadable_images
from torchsig.data.splitting.protocols import (
    DEFAULT_FOLD_COUNT,
    Fold,
    SplitOptions,
    SplitProtocol,
    ensure_validation_split,
    plan_predefined_split,
    plan_splits,
)
from torchsig.data.splitting.provenance import read_provenance
from torchsig.data.splitting.reuse import plan_reused_folds
from torchsig.errors import InputError
from torchsig.model.classifier import match_channels
from torchsig.model.preprocess import DEFAULT_IMAGE_SIZE, Preprocess
from torchsig.model.preprocess_options import MaskOrientation, ObjectIds, parse_nodata, parse_number_option
from torchsig.model.resizing import ResizeMode
from torchsig.option_names import format_option
from torchsig.outputs.paths import parse_local_path
from torchsig.randomness import get_default_seed, normalize_seed
from torchsig.training.examples import ExampleDataset, build_example_loader
from torchsig.training.fold_datamodule import BaseFoldDataModule
from torchsig.training.reading import DataOptions, read_dataset, read_samples
from torchsig.training.trainers import get_process_group, is_fast_dev_run
from torchsig.training.training_data import FoldData

# A path, or the data itself as a sequence, an array, a dict or a DataFrame.
PathOrData = str | PathLike[str] | Iterable[object]


class ScoredRun(Protocol):
    """The part of a ``Run`` whose folds can be reused."""

    @property
    def held_out(self) -> Iterable[object]: ...


class ImageData(BaseFoldDataModule):
    """A ``LightningDataModule`` of images in a directory for each class, or with labels.

    Under a Trainer, the module uses a predefined split, or else draws grouped training, validation and test splits
    from ``seed``. The test split of a trained model excludes its training images. A batch is ``(images, labels)``,
    followed by any masks. For an ``ImageModel`` with a frozen descriptor, cached features replace the images.

    Args:
        root: A directory of images, an image, a glob, a tar, zip or Parquet file of images, a .txt, .csv or .parquet
            list of paths, or a list of these. A path may be an fsspec URL. In Python, also arrays or tensors, in a
            sequence or in a dict by name.
        labels: A table of labels: CSV, TSV or .xlsx. By default, each directory is a class. In Python, also a
            DataFrame or a class for each image.
        metadata: A second table, joined on the image, that contains groups or a split.
        image_column: The column of image names.
        label_column: The column of classes, or the one-hot columns separated by commas.
        group_column: The columns of lesion or patient ids, separated by commas, or 'none' for no groups. By default
            they are detected.
        group_pattern: A regular expression that extracts a group id from each file name or path, or 'runs' to group
            consecutive similar images.
        image_size: Images are resized to the area of a square with this edge length.
        resize: 'whole' resizes the entire image, 'crop' its central square, 'pad' adds black padding, and 'native'
            disables resizing.
        white_level: The value of white in files of more than 8 bits. By default the range is measured from the data.
        protocol: 'auto' uses a predefined split, and otherwise cross-validates, or in `fit` holds out part of a large
            data set. 'paper' is the papers' leaking protocol, for `evaluate` only.
        folds: The number of folds of cross-validation.
        test_fraction: The fraction of the images in a hold-out.
        repeats: The number of hold-outs that `evaluate` draws.
        val_fraction: The fraction of the training split that selects the best epoch in gradient descent.
        copies_per_class: The number of the papers' rotated and scaled views that `evaluate` draws from each class.
        skip_unreadable: Whether to list unreadable images and continue without them, rather than fail.
        batch_size: The number of images in a batch. Each training batch is partitioned among the processes.
        num_workers: The number of workers that read images. By default, one for each core.
        cache_dir: The directory of the feature cache. By default $TORCHSIG_CACHE, or ~/.cache/torchsig.
        cache_gigabytes: The size limit of the cache. 0 disables it.
        channels: Selects channels by name or by index from 0, or names all channels, separated by commas.
        channel_pattern: A regular expression that extracts the channel from a file name, for one file per channel.
        masks: A directory with a mask for each image, of the same name. Only its nonzero pixels are measured. In
            Python, also a path or an array for each image.
        objects: Label images, in the formats of `masks`. Each object is a row, at the image's native resolution.
        tile: The edge length of the tiles into which images are split, at native resolution. Each tile is a row.
        groups: A lesion or patient id for each image, in Python.
        split_column: The column that assigns each image to a split, a selector such as fold=2 for a table with several
            splits, or 'none' to ignore any predefined split.
        class_level: The level of directories that contains the classes, from 1, if the layout is ambiguous.
        missing_labels: The labels to treat as missing, such as unknown,nan. With 'none', every label is a class.
        unmarked_class: The class of the one-hot rows that set no column.
        seed: The seed of the splits and the fitting. The default is the seed of seed_everything, or else 0.
        reuse_folds: The directory or held_out.csv of an earlier run, whose test splits are reused even if labels
            have changed. In Python, also a `Run` or its `held_out` table.
        nodata: The stored value of pixels that hold no measurement, such as -9999 or nan. They are not measured. With
            'none', a value that only looks like such a marker is measured.
        pixel_size: A pixel's edge length in meters, such as 0.5e-6. For a new model, files that declare another size
            are resampled to it. With a trained model, it is the size in the new files. 'none' ignores pixel sizes.
        mask_value: The stored value, or a list of values, that is inside a mask with several classes.
        mask_threshold: The stored value above which a mask's pixel is inside its region.
        mask_orientation: Whether a mask without an EXIF orientation matches its image as 'displayed', or as 'stored' in
            the file.
        object_ids: 'stored' makes each value of a label image one object, and 'connected' each connected area of one
            value.
    """

    def __init__(
        self,
        root: PathOrData | None = None,
        labels: PathOrData | None = None,
        metadata: PathOrData | None = None,
        image_column: str | None = None,
        label_column: str | None = None,
        group_column: str | None = None,
        group_pattern: str | None = None,
        image_size: int = DEFAULT_IMAGE_SIZE,
        resize: ResizeMode = "whole",
        white_level: float | None = None,
        protocol: SplitProtocol = "auto",
        folds: int = DEFAULT_FOLD_COUNT,
        test_fraction: float = 0.2,
        repeats: int = 5,
        val_fraction: float = 0.1,
        copies_per_class: int | None = None,
        skip_unreadable: bool = False,
        batch_size: int = 64,
        num_workers: int | None = None,
        cache_dir: str | PathLike[str] | None = None,
        cache_gigabytes: float = DEFAULT_GIGABYTES,
        channels: int | str | list[int | str] | None = None,
        channel_pattern: str | None = None,
        masks: PathOrData | None = None,
        objects: PathOrData | None = None,
        tile: int | None = None,
        groups: Iterable[object] | None = None,
        split_column: str | None = None,
        class_level: int | None = None,
        missing_labels: str = "",
        unmarked_class: str | None = None,
        seed: int | None = None,
        reuse_folds: PathOrData | ScoredRun | None = None,
        nodata: float | Literal["nan", "none"] | None = None,
        pixel_size: float | Literal["none"] | None = None,
        mask_value: int | list[int] | None = None,
        mask_threshold: float | None = None,
        mask_orientation: MaskOrientation | None = None,
        object_ids: ObjectIds | None = None,
    ) -> None:
        super().__init__()
        _check_option("protocol", protocol, protocol in get_args(SplitProtocol), "auto, kfold, holdout or paper")
        _check_option("folds", folds, folds >= 2, "2 or more")
        _check_option("test_fraction", test_fraction, 0 < test_fraction < 1, "above 0 and below 1")
        _check_option("val_fraction", val_fraction, 0 <= val_fraction < 1, "at least 0 and below 1")
        _check_option("repeats", repeats, repeats >= 1, "1 or more")
        _check_option(
            "copies_per_class", copies_per_class, copies_per_class is None or copies_per_class >= 2, "2 or more"
        )
        _check_option("class_level", class_level, class_level is None or class_level >= 1, "1 or more")
        _check_option("cache_gigabytes", cache_gigabytes, cache_gigabytes >= 0, "0 or more")
        if masks is not None and objects is not None:
            raise InputError(
                f"{format_option('data.masks')} and {format_option('data.objects')} are mutually exclusive."
            )
        regions: Literal["masks", "objects"] | None = None
        if masks is not None:
            regions = "masks"
        elif objects is not None:
            regions = "objects"
        views_per_class = copies_per_class or (PAPER_VIEWS_PER_CLASS if protocol == "paper" else 0)
        if views_per_class and (regions or tile is not None):
            raise InputError(
                f"{format_option('data.copies_per_class')} and {format_option('data.protocol', 'paper')} are "
                f"incompatible with masks, objects or tiles, got {format_option(f'data.{regions or "tile"}')}."
            )
        preprocess = Preprocess(
            image_size,
            resize,
            white_level,
            channel_pattern=channel_pattern,
            regions=regions,
            tile=tile,
            nodata=parse_nodata(nodata),
            pixel_size=parse_number_option("pixel_size", pixel_size),
            mask_value=None if mask_value is None else np.ravel(mask_value).tolist(),
            mask_threshold=None if mask_threshold is None else float(mask_threshold),
            mask_orientation=mask_orientation,
            object_ids=object_ids,
        )
        cache_directory = parse_local_path(cache_dir, "cache_dir") if cache_dir else get_default_cache_directory()
        self.options = DataOptions(
            images=ImageOptions(root, preprocess, channels, objects if masks is None else masks, image_column),
            labels={
                "labels": labels,
                "metadata": metadata,
                "groups": groups,
                "image_column": image_column,
                "label_column": label_column,
                "group_column": group_column,
                "group_pattern": group_pattern,
                "split_column": split_column,
                "class_level": class_level,
                "missing_labels": missing_labels or None,
                "unmarked_class": unmarked_class,
            },
            splits=SplitOptions(
                protocol=protocol,
                fold_count=folds,
                test_fraction=test_fraction,
                repeat_count=repeats,
                validation_fraction=val_fraction,
                reused_run=reuse_folds,
                seed=get_default_seed() if seed is None else normalize_seed(seed),
            ),
            loader=BatchLoader(batch_size, num_workers),
            cache=DiskCache(cache_directory, cache_gigabytes),
            skip_unreadable=skip_unreadable,
            views_per_class=views_per_class,
        )
        self._dataset: SampleDataset | None = None
        self._fold: Fold | None = None
        # The `preprocess` of the model for which `_dataset` was read.
        self._model_preprocess = preprocess
        self._skipped_names: set[str] = set()

    @property
    def classes(self) -> list[str]:
        """The name of each class index in the batches, for a module other than ``ImageModel``."""
        data = self.get_fold_data()
        return data.dataset.samples.select_rows(data.fold.training_indices).classes

    def files(self) -> list[ImageFile]:
        """List the images, labeled or not, in the order of ``predict_dataloader``.

        Returns:
            An ``ImageFile`` with a ``name`` and a ``path`` for each image, except the images that the last
            ``predict_dataloader`` skipped as unreadable.
        """
        return [file for file in self.options.images.list_files(self._model) if file.name not in self._skipped_names]

    def get_fold_data(self) -> FoldData:
        dataset = self._get_dataset()
        if self._fold is None:
            self._fold = self._split_dataset(dataset)
        fold = self._fold
        if self.trainer is not None and self.trainer.max_epochs == 0:
            # With max_epochs=0, the validation split is used only for scoring, so exclude it from the descriptor fit.
            fold = replace(fold, descriptor_indices=fold.training_indices)
        return FoldData(self._task, dataset, fold, self.options.splits)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if self.trainer is None:
            return
        if self.options.is_fast_dev_run != is_fast_dev_run(self.trainer):
            self._dataset = None
        self.options = self.options.bind_processes(get_process_group(self.trainer), is_fast_dev_run(self.trainer))
        if self._dataset is not None:
            self._dataset = replace(self._dataset, loader=self.options.loader)

    def on_exception(self, exception: BaseException) -> None:
        if isinstance(exception, StaleImagesError):
            # Invalidate the data set, so that the Trainer's next run rescans the modified files.
            self._dataset = None

    def val_dataloader(self) -> Any:
        if self._model is None or self.trainer is None or self.trainer.state.fn == "fit":
            return super().val_dataloader()
        data = self.get_fold_data()
        indices = data.fold.validation_indices
        overlap = read_provenance(self._model.records).find_overlapping_rows(data.dataset.samples)
        if overlap.in_training[indices].any():
            # The model was trained with a different split, so use the validation rows recorded in its checkpoint.
            indices = np.flatnonzero(overlap.in_validation & ~overlap.in_training)
        return self._build_loader(data.dataset, indices) if len(indices) else []

    def test_dataloader(self) -> Any:
        dataset = self._get_dataset()
        provenance = read_provenance(self._model.records if self._model else {})
        if dataset.samples.predefined_splits or not provenance.training.keys:
            indices = self.get_fold_data().fold.test_indices
        else:
            indices = np.arange(len(dataset.samples))
        overlap = provenance.find_overlapping_rows(dataset.samples)
        is_overlapping = overlap.in_training | overlap.in_validation
        candidate_count = len(indices)
        indices = indices[~is_overlapping[indices]]
        if not len(indices):
            raise InputError(
                f"The test split is empty after excluding {candidate_count} images that overlap the model's training "
                "or validation data by image or by group."
            )
        return self._build_loader(dataset, indices)

    def predict_dataloader(self) -> Any:
        model = self._model
        files = self.options.images.list_files(model)
        self.options.loader.processes.print_lines(*get_listing_notes(files))
        preprocess = self.options.images.resolve_preprocess(files, model)
        if preprocess.cuts_frames:
            raise InputError(
                f"predict_dataloader requires one row for each image, got rows of {preprocess.unit}. "
                "Call torchsig.predict(model.classifier, …)."
            )
        images = open_image_dataset(files, preprocess, check_range=model is not None)
        skipped_indices = self._find_unreadable_images(images) if self.options.skip_unreadable else []
        self._skipped_names = {files[index].name for index in skipped_indices}
        indices = np.setdiff1d(np.arange(len(files)), skipped_indices).astype(np.int64)
        model_preprocess = model.preprocess if model else preprocess
        examples = ExampleDataset(images, indices, torch.arange(len(indices)), model_preprocess=model_preprocess)
        return build_example_loader(examples, self.options.loader)

    def _get_dataset(self) -> SampleDataset:
        """Return the cached data set, and reload it if the preprocessing options of ``self._model`` have changed."""
        model = self._model
        if self._dataset is not None and model:
            required_preprocess = (
                model.preprocess if model.is_trained else match_channels(model.descriptor, self._model_preprocess)
            )
            if required_preprocess.options != self._model_preprocess.options:
                self._dataset = None
        if self._dataset is None:
            samples = read_samples(self.options, self._task, model)
            self._dataset = read_dataset(self.options, self._task, model, samples, known_failures={})
            self._model_preprocess = model.preprocess if model and model.is_trained else self._dataset.images.preprocess
            self._fold = None
        return self._dataset

    def _split_dataset(self, dataset: SampleDataset) -> Fold:
        samples, split_options = dataset.samples, self.options.splits
        if split_options.reused_run is not None:
            plan = plan_reused_folds(samples, split_options.reused_run)
            if len(plan.folds) > 1:
                raise InputError(f"reuse_folds must have one fold under a Trainer, got {len(plan.folds)} folds.")
        elif samples.predefined_splits:
            plan = plan_predefined_split(samples, requires_test_split=False)
            dataset.loader.processes.print_lines(*plan.notes)
        else:
            self._task.check_training_samples(samples, samples)
            plan = plan_splits(samples, replace(split_options, protocol="holdout", repeat_count=1))
        return ensure_validation_split(samples, plan.folds[0], split_options)

    def _find_unreadable_images(self, images: ImageDataset) -> list[int]:
        """Read all ``images`` once, print the failures, and return the indices of the unreadable images."""
        loader = self.options.loader
        batches = loader.map_dataset("Reading", lambda stack, *_: np.zeros(len(stack)), images)
        failures = {index: cause for batch in batches for index, cause in batch.failures.items()}
        loader.processes.print_lines(*check_unreadable_images(failures, images.files, len(failures) < len(images)))
        return list(failures)


def _check_option(option_name: str, option_value: object, is_valid: bool, requirement: str) -> None:
    if not is_valid:
        raise InputError(f"{format_option(f'data.{option_name}')} must be {requirement}, got {option_value!r}.")
