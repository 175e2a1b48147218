"""The labeled data sets of the accuracy benchmark, and their evaluation protocols."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchsig.data.decode import decode_image
from torchsig.data.files import find_images
from torchsig.data.samples import SampleTable
from torchsig.data.sampling import interleave_strata
from torchsig.data.splits import TrainTestSplit, join_groups, k_fold
from torchsig.data.tables.reader import read_sample_table
from torchsig.functional.channels import GRAY_CHANNEL_NAMES, RGB_CHANNEL_NAMES
from torchsig.model.preprocess import Preprocess

SUITE_DATASETS = ("kather", "blood_cells", "eurosat", "ucmerced", "kth_tips2b", "kolektor", "magnetic_tile")
CROSS_VALIDATED_DATASETS = ("ham10000", "breakhis", *SUITE_DATASETS)

type ResizeMode = Literal["whole", "crop"]


class IndexedBatch(NamedTuple):
    indices: list[int]
    images: Tensor


class LabeledDataset:
    """A sample table with all of its images in memory, resized to the default size."""

    def __init__(self, name: str, samples: SampleTable, resize: ResizeMode = "whole") -> None:
        self.name = name
        self.samples = samples
        self.classes = samples.classes
        self.labels = torch.tensor([self.classes.index(target) for target in samples.targets])
        self.groups = join_groups(samples.group_ids, samples.names)
        preprocess = Preprocess(resize=resize)
        images = [preprocess.scale(decode_image(file.path)).contiguous() for file in samples.files]
        self.channels = GRAY_CHANNEL_NAMES if all(len(image) == 1 for image in images) else RGB_CHANNEL_NAMES
        self.images = [image.expand(len(self.channels), -1, -1) for image in images]

    def __len__(self) -> int:
        return len(self.samples)

    def iterate_batches(self, indices: np.ndarray, batch_size: int = 8) -> Iterator[IndexedBatch]:
        """Yield the images at ``indices``, reordered so that each batch has one shape."""
        indices_by_shape = defaultdict(list)
        for index in indices.tolist():
            indices_by_shape[self.images[index].shape].append(index)
        for bucket in indices_by_shape.values():
            for start in range(0, len(bucket), batch_size):
                batch_indices = bucket[start : start + batch_size]
                yield IndexedBatch(batch_indices, torch.stack([self.images[index] for index in batch_indices]))


class EvaluationProtocol(NamedTuple):
    dataset_name: str
    create_splits: Callable[[LabeledDataset], list[TrainTestSplit]]


@lru_cache(maxsize=2)
def load_dataset(name: str, data_directory: Path, resize: ResizeMode = "whole") -> LabeledDataset:
    directory = data_directory / "suite" / name if name in SUITE_DATASETS else data_directory / name
    if name == "outex_tc10":
        return LabeledDataset(name, read_sample_table(find_images(directory)))
    table_path = directory / ("HAM10000_metadata.csv" if name == "ham10000" else "labels.csv")
    label_column = {"ham10000": "dx", "breakhis": "tumour"}.get(name, "label")
    samples = read_sample_table(find_images(directory / "images"), table_path, label_column=label_column)
    return LabeledDataset(name, samples, resize)


def draw_balanced_sample(dataset: LabeledDataset, indices: np.ndarray, images_per_class: int) -> np.ndarray:
    """Draw at most ``images_per_class`` of ``indices`` from each class."""
    sample_size = int(dataset.labels[indices].bincount().clamp(max=images_per_class).sum())
    return interleave_strata(indices, dataset.labels.numpy(), seed=0)[:sample_size]


def create_five_fold_splits(dataset: LabeledDataset) -> list[TrainTestSplit]:
    # BreaKHis has only 27 slides, so the score of a single partition has too high a variance.
    repetition_count = 3 if dataset.name == "breakhis" else 1
    splits = []
    for seed in range(repetition_count):
        splits += k_fold(dataset.samples.targets, dataset.groups, 5, seed)
    return splits


def create_few_shot_splits(dataset: LabeledDataset, images_per_class: int) -> list[TrainTestSplit]:
    return [
        split._replace(train=draw_balanced_sample(dataset, split.train, images_per_class))
        for split in create_five_fold_splits(dataset)
    ]


def get_predefined_splits(dataset: LabeledDataset) -> list[TrainTestSplit]:
    split_names = np.array(dataset.samples.predefined_splits)
    return [TrainTestSplit(np.flatnonzero(split_names == "train"), np.flatnonzero(split_names == "test"))]


PROTOCOLS = {name: EvaluationProtocol(name, create_five_fold_splits) for name in CROSS_VALIDATED_DATASETS} | {
    "outex": EvaluationProtocol("outex_tc10", get_predefined_splits),
    "10-a-class": EvaluationProtocol("ham10000", partial(create_few_shot_splits, images_per_class=10)),
}
