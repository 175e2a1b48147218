"""The ``DataLoader`` of ``ImageData``, whose global batches are independent of the process count."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, default_collate

from torchsig.data.decode import UnreadableImageError
from torchsig.data.images.batches import DescriptorInput
from torchsig.data.images.dataset import ImageDataset
from torchsig.data.loading.loader import BatchLoader, WorkerCounts
from torchsig.data.loading.processes import ProcessGroup
from torchsig.data.loading.workers import get_fork_options, map_in_threads, raise_if_error, start_iterator
from torchsig.errors import InputError
from torchsig.functional.masks import zero_background
from torchsig.functional.primitives.statistics import Rows
from torchsig.model.preprocess import Preprocess
from torchsig.randomness import seed_global_generator
from torchsig.training.batches import Batch, MaskedBatch
from torchsig.types import Array

# The exclusive upper bound of an augmentation seed.
_SEED_LIMIT = 1 << 32


class ExampleKey(NamedTuple):
    """The ``position`` of an example, or None for padding, and the ``seed`` of its augmentation."""

    position: int | None
    seed: int


class Example(NamedTuple):
    """One row of a ``MaskedBatch``."""

    image: Tensor
    target: Tensor
    region_mask: Tensor | None = None


@dataclass
class ExampleDataset(Dataset[tuple[Tensor, ...]]):
    """Images or their features, each with its target.

    Attributes:
        inputs: Images, or a row of features for each.
        indices: The index in ``inputs`` of each example.
        targets: The encoded target of each example.
        padding_target: The target of a padding row.
        model_preprocess: The ``Preprocess`` of the model, which converts each image to a model input.
        augmentation: Transforms for each image.
        processes: The processes that iterate over the examples in lockstep.
        thread_count: The number of reader threads of an ``ExampleLoader`` without worker processes.
    """

    inputs: ImageDataset | Rows
    indices: Array
    targets: Tensor
    padding_target: float = 0
    model_preprocess: Preprocess | None = None
    augmentation: Sequence[nn.Module] = ()
    processes: ProcessGroup = field(default_factory=ProcessGroup)
    thread_count: int = 0

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, key: int | ExampleKey) -> tuple[Tensor, ...]:
        """Return ``(image, target)``, followed by the region mask if the example has a mask."""
        example = self.build_example(key, self.read_input(key))
        return tuple(tensor for tensor in example if tensor is not None)

    def __getitems__(self, keys: list[int | ExampleKey]) -> list[tuple[Tensor, ...]] | InputError:
        """Return a batch's examples, or the error that ``collate_examples`` forwards and ``ExampleLoader`` raises."""
        try:
            return [self[key] for key in keys]
        except InputError as error:
            return error

    def read_input(self, key: int | ExampleKey) -> DescriptorInput:
        """Read the image or the features at ``key``. This method is thread-safe."""
        # A padding row repeats the first example.
        index = self.indices[_normalize_key(key).position or 0]
        if not isinstance(self.inputs, ImageDataset):
            return DescriptorInput(self.inputs[index])
        try:
            return self.inputs[index].map_tensors(Tensor.contiguous)
        except UnreadableImageError as error:
            raise InputError(f"Image {error.filename}: {error}") from error

    def build_example(self, key: int | ExampleKey, descriptor_input: DescriptorInput) -> Example:
        """Augment ``descriptor_input``, and combine the result with the target at ``key``."""
        position, seed = _normalize_key(key)
        if self.augmentation:
            # A per-example seed makes the augmentation independent of the worker count and of resuming.
            with seed_global_generator(seed):
                descriptor_input = _apply_transform(nn.Sequential(*self.augmentation), descriptor_input)
        image, region_mask = descriptor_input
        if self.model_preprocess:
            image = zero_background(self.model_preprocess.as_input(image), region_mask)
        target = torch.full_like(self.targets[0], self.padding_target) if position is None else self.targets[position]
        return Example(image, target, region_mask)


class ExampleLoader(DataLoader[tuple[Tensor, ...]]):
    """A ``DataLoader`` that can read in threads, and raises a read error in all processes of its data set."""

    dataset: ExampleDataset

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if self.dataset.thread_count:
            batches = self._iterate_in_threads()
        else:
            batches = map(raise_if_error, start_iterator(super().__iter__, self.num_workers))
        while (batch := self.dataset.processes.run_on_all_ranks(partial(next, batches, None))) is not None:
            yield batch

    def _iterate_in_threads(self) -> Iterator[Any]:
        examples = self.dataset

        def read_inputs(keys: list[ExampleKey]) -> list[tuple[ExampleKey, DescriptorInput]]:
            return [(key, examples.read_input(key)) for key in keys]

        for inputs in map_in_threads(read_inputs, self.batch_sampler or (), examples.thread_count):
            batch = self.collate_fn([examples.build_example(key, descriptor_input) for key, descriptor_input in inputs])
            if self.pin_memory and isinstance(batch.image, Tensor):
                batch = batch._replace(image=batch.image.pin_memory())
            yield batch


class PaddedSampler(DistributedSampler[Any]):
    """This process's partition of each batch, padded instead of repeating examples. A ``seed`` enables shuffling."""

    def __init__(self, examples: ExampleDataset, batch_size: int, processes: ProcessGroup, seed: int | None) -> None:
        super().__init__(examples, processes.world_size, processes.rank, shuffle=seed is not None, seed=seed or 0)
        self.example_count = len(examples)
        self.batch_size = batch_size
        self.local_batch_size = math.ceil(batch_size / processes.world_size)

    def __len__(self) -> int:
        full_batch_count, remainder = divmod(self.example_count, self.batch_size)
        return full_batch_count * self.local_batch_size + math.ceil(remainder / self.num_replicas)

    def __iter__(self) -> Iterator[ExampleKey]:
        generator = np.random.default_rng([self.seed, self.epoch])
        order = generator.permutation(self.example_count).tolist() if self.shuffle else list(range(self.example_count))
        for start in range(0, self.example_count, self.batch_size):
            positions = order[start : start + self.batch_size]
            padding_count = -len(positions) % self.num_replicas
            positions += [None] * padding_count
            seeds = generator.integers(_SEED_LIMIT, size=len(positions)).tolist()
            keys = [ExampleKey(position, seed) for position, seed in zip(positions, seeds, strict=True)]
            yield from keys[self.rank :: self.num_replicas]


def build_example_loader(
    examples: ExampleDataset, loader: BatchLoader, sampler: PaddedSampler | None = None
) -> ExampleLoader:
    """Build a loader of ``examples`` with the workers of ``loader``. ``sampler`` overrides the batch size."""
    batch_size = sampler.local_batch_size if sampler else loader.batch_size
    workers = WorkerCounts()
    if isinstance(examples.inputs, ImageDataset):
        workers = loader.plan_workers(examples.inputs, len(examples), batch_size, sends_pixels=True)
    return ExampleLoader(
        replace(examples, thread_count=workers.thread_count),
        batch_size=batch_size,
        sampler=sampler,
        collate_fn=collate_examples,
        pin_memory=loader.processes.device.type == "cuda",
        persistent_workers=workers.process_count > 0,
        **get_fork_options(workers.process_count),
    )


def collate_examples(rows: list[tuple[Tensor, ...]] | InputError) -> Batch | MaskedBatch | InputError:
    """Stack the ``rows`` of an ``ExampleDataset`` into a batch, or forward an error."""
    if isinstance(rows, InputError):
        return rows
    examples = [Example(*row) for row in rows]
    images = [example.image for example in examples]
    masks = [example.region_mask for example in examples]
    targets = torch.stack([example.target for example in examples])
    is_stackable = len({(image.shape, image.dtype, mask is None) for image, _, mask in examples}) == 1
    batch_images = default_collate(images) if is_stackable else images
    if all(mask is None for mask in masks):
        return Batch(batch_images, targets)
    return MaskedBatch(batch_images, targets, default_collate(masks) if is_stackable else masks)


def _normalize_key(key: int | ExampleKey) -> ExampleKey:
    """Convert an integer ``key`` from a standard sampler to ``ExampleKey(position=key, seed=key)``."""
    return key if isinstance(key, ExampleKey) else ExampleKey(position=key, seed=key)


def _apply_transform(transform: nn.Module, descriptor_input: DescriptorInput) -> DescriptorInput:
    if descriptor_input.region_mask is None:
        return DescriptorInput(transform(descriptor_input.image))
    from torchvision.tv_tensors import Mask

    # Torchvision applies geometric transforms to a Mask as well, and skips photometric transforms.
    image, region_mask = transform((descriptor_input.image, Mask(descriptor_input.region_mask.byte())))
    return DescriptorInput(image, region_mask.as_subclass(Tensor) != 0)
