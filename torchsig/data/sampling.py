"""Stratified subsets of samples: for fitting a descriptor, for batch limits and for ``fast_dev_run``."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchsig.data.images.batches import DescriptorInput
from torchsig.data.images.dataset import ImageDataset
from torchsig.data.samples import SampleTable
from torchsig.types import Array

MAX_FIT_SAMPLE_SIZE = 512
# A sample of regions above this size limit is read on demand.
MAX_FIT_SAMPLE_BYTES = 1 << 28
FAST_DEV_RUN_GROUPS = 10


class FitSample(NamedTuple):
    """The ``images`` ``(C, H, W)`` on which a descriptor is fitted, and their optional ``masks``."""

    images: Sequence[Tensor]
    masks: Sequence[Tensor] | None = None


def interleave_strata(indices: Array, strata: Sequence[object] | Array, seed: int) -> Array:
    """Shuffle ``indices`` so that every prefix is balanced. ``strata`` has the stratum of every possible index."""
    shuffled_indices = np.random.default_rng(seed).permutation(indices)
    shuffled_strata = np.asarray(strata)[shuffled_indices]
    ranks = np.empty(len(indices))
    for stratum in np.unique(shuffled_strata):
        is_member = shuffled_strata == stratum
        ranks[is_member] = np.arange(is_member.sum())
    return shuffled_indices[np.argsort(ranks, kind="stable")]


def draw_fit_sample(images: ImageDataset, indices: Array, strata: Sequence[object] | Array, seed: int) -> FitSample:
    """Draw at most ``MAX_FIT_SAMPLE_SIZE`` of the ``images`` at ``indices``, balanced over their ``strata``."""
    sample_indices = interleave_strata(indices, strata, seed)[:MAX_FIT_SAMPLE_SIZE]
    read_input = images.__getitem__
    if images.preprocess.regions or images.preprocess.tile:
        # In sorted order, each image is decoded only once for all its regions.
        sample_indices = np.sort(sample_indices)
        if (preloaded_inputs := _preload_inputs(images, sample_indices)) is not None:
            read_input = preloaded_inputs.__getitem__
    sample_images = _LazyTensors(lambda index: read_input(index).image, sample_indices)
    if not images.has_masks:
        return FitSample(sample_images)

    def read_mask(index: int) -> Tensor:
        image, region_mask = read_input(index)
        return torch.ones_like(image[:1], dtype=torch.bool) if region_mask is None else region_mask

    return FitSample(sample_images, _LazyTensors(read_mask, sample_indices))


def select_fast_dev_run_samples(samples: SampleTable) -> SampleTable:
    """Select one image from each of the first ``FAST_DEV_RUN_GROUPS`` groups of every stratum and split."""
    first_indices: defaultdict[object, dict[object, int]] = defaultdict(dict)
    for index, (stratum, group_id) in enumerate(zip(samples.strata, samples.group_ids, strict=True)):
        split = samples.predefined_splits[index] if samples.predefined_splits else None
        first_indices[stratum, split].setdefault(group_id or index, index)
    selected_indices = sorted(
        index
        for index_by_group in first_indices.values()
        for index in islice(index_by_group.values(), FAST_DEV_RUN_GROUPS)
    )
    note = f"fast_dev_run uses only {len(selected_indices):,} images, so its score is unreliable."
    return samples.select_rows(selected_indices).append_notes([note])


def _preload_inputs(images: ImageDataset, indices: Array) -> dict[int, DescriptorInput] | None:
    """Read the items at ``indices``, or return None if they exceed ``MAX_FIT_SAMPLE_BYTES``."""
    inputs = {}
    byte_count = 0
    for index in indices.tolist():
        inputs[index] = images[index]
        byte_count += sum(tensor.nbytes for tensor in inputs[index].arguments)
        if byte_count > MAX_FIT_SAMPLE_BYTES:
            return None
    return inputs


class _LazyTensors(Sequence[Tensor]):
    """Tensors that are read one at a time, since at native resolution a sample may not fit in memory."""

    def __init__(self, read_tensor: Callable[[int], Tensor], indices: Array) -> None:
        self.read_tensor = read_tensor
        self.indices = indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, position: Any) -> Any:
        if isinstance(position, slice):
            return _LazyTensors(self.read_tensor, self.indices[position])
        return self.read_tensor(int(self.indices[position]))
