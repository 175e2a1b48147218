"""Batches of images that differ in size, and the rows that a function computes from them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from torchsig.types import Array

StackFunction = Callable[[list[Tensor]], Tensor]


class DescriptorInput(NamedTuple):
    """An ``image`` ``(..., C, H, W)`` and its boolean ``region_mask`` ``(..., 1, H, W)``, outside which it is zero."""

    image: Tensor
    region_mask: Tensor | None = None

    @property
    def arguments(self) -> tuple[Tensor, ...]:
        """The positional arguments of a descriptor, which omit a mask of None."""
        return (self.image,) if self.region_mask is None else (self.image, self.region_mask)

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> DescriptorInput:
        """Apply ``function`` to ``image``, and to ``region_mask`` unless it is None."""
        image = function(self.image)
        region_mask = None if self.region_mask is None else function(self.region_mask)
        return DescriptorInput(image, region_mask)


class ImageStacks(NamedTuple):
    """A batch as ``stacks`` of one shape and dtype each. ``positions`` has the batch index of each of their rows."""

    stacks: Iterable[DescriptorInput]
    positions: Sequence[int] | Array


@dataclass(frozen=True)
class RowBatch[Values]:
    """The images, objects or tiles of a batch, or the values computed from them.

    Attributes:
        image_indices: The index of each row's image.
        values: The pixels or the computed values, with one row for each image, object or tile.
        failures: The error message of each unreadable image, by its index.
        region_columns: The columns that identify each row's object or tile.
        content_hashes: The hash of the decoded files by image index, for images that were read from snapshots.
        region_notes: The description and the region name of each note.
        dark_image_indices: The images with objects or tiles that are far darker than the training images.
    """

    image_indices: list[int]
    values: Values
    failures: dict[int, str] = field(default_factory=dict)
    region_columns: dict[str, Array] = field(default_factory=dict)
    content_hashes: Mapping[int, str | None] = field(default_factory=dict)
    region_notes: list[tuple[str, str]] = field(default_factory=list)
    dark_image_indices: Sequence[int] = ()

    def replace_values[NewValues](self, values: NewValues) -> RowBatch[NewValues]:
        """Return a copy of this batch with ``values`` replaced."""
        return replace(cast(RowBatch[NewValues], self), values=values)


def concatenate_row_batches(batches: Sequence[RowBatch[Array]], column_count: int) -> RowBatch[Array]:
    """Concatenate ``batches``, whose rows have ``column_count`` values each."""
    return RowBatch(
        image_indices=[index for batch in batches for index in batch.image_indices],
        values=np.concatenate([batch.values.reshape(len(batch.image_indices), column_count) for batch in batches]),
        failures={index: message for batch in batches for index, message in batch.failures.items()},
        region_columns={
            name: np.concatenate([batch.region_columns[name] for batch in batches])
            for name in batches[0].region_columns
        },
        content_hashes={index: value for batch in batches for index, value in batch.content_hashes.items()},
        region_notes=[note for batch in batches for note in batch.region_notes],
        dark_image_indices=[index for batch in batches for index in batch.dark_image_indices],
    )


def stack_images_by_shape(inputs: Sequence[DescriptorInput], stack_tensors: StackFunction = torch.stack) -> ImageStacks:
    """Stack the ``inputs`` that have the same shape and dtype, and that either all have a mask or all have none."""
    positions_by_shape: defaultdict[object, list[int]] = defaultdict(list)
    for position, (image, region_mask) in enumerate(inputs):
        positions_by_shape[image.shape, image.dtype, region_mask is None].append(position)
    stacks = []
    for positions in positions_by_shape.values():
        images = [inputs[position].image for position in positions]
        masks = [mask for position in positions if (mask := inputs[position].region_mask) is not None]
        stacks.append(DescriptorInput(stack_tensors(images), stack_tensors(masks) if masks else None))
    return ImageStacks(stacks, [position for positions in positions_by_shape.values() for position in positions])
