"""The intensity and shape measurements of a table of cells."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from torchsig.descriptors.base import Descriptor
from torchsig.descriptors.per_channel import StoredValueDescriptor
from torchsig.functional.channels import Channels
from torchsig.functional.region_intensity import (
    INTENSITY_BLOCK_ELEMENT_COUNT,
    INTENSITY_STATISTIC_NAMES,
    compute_batch_statistics,
)
from torchsig.functional.region_shape import SHAPE_BLOCK_ELEMENT_COUNT, SHAPE_PROPERTY_NAMES, compute_batch_properties
from torchsig.functional.stored_values import ValueRanges, restore_stored_values
from torchsig.functional.tensors import check_images, get_float_dtype


class IntensityDescriptor(StoredValueDescriptor):
    """15 statistics of each channel's values in an image or region: ``(..., C, H, W)`` to ``(..., C * 15)``.

    Features are named as in ``red/intensity_mean``. In the commands they are in the files' stored unit, and the images
    are not resized. See ``compute_intensity_statistics``.

    Args:
        channels: The number of channels, or their names. If None, ``fit`` and the commands infer the channels. RGB is
            assumed before ``fit``.
        value_ranges: The stored values that correspond to the inputs 0 and 1, such as ``[[0, 255]]``, or a pair for
            each channel. The commands set them. If None, ``uint8`` is scaled to [0, 1] and floats keep their unit.
    """

    min_edge_length = 1
    block_element_count = INTENSITY_BLOCK_ELEMENT_COUNT

    def __init__(self, channels: Channels | None = None, value_ranges: ValueRanges | None = None) -> None:
        super().__init__(channels, value_ranges)
        self.channel_feature_names = list(INTENSITY_STATISTIC_NAMES)

    @property
    def requires_native_size(self) -> bool:
        return True

    @property
    def uses_stored_values(self) -> bool:
        return True

    def describe(self, images: Tensor, mask: Tensor | None = None) -> Tensor:
        values = restore_stored_values(images, self.value_ranges)
        return compute_batch_statistics(values, _get_region_mask(images, mask)).flatten(1)


class ShapeDescriptor(Descriptor):
    """24 size and shape properties of the region in ``mask``: ``(..., C, H, W)`` to ``(..., 24)``.

    Features are named as in ``shape/solidity``, and do not depend on the pixel values. Without a mask, the region is
    the entire image. Lengths are in pixels, and the commands do not resize the images. See
    ``compute_shape_properties``.
    """

    min_edge_length = 1
    block_element_count = SHAPE_BLOCK_ELEMENT_COUNT

    def __init__(self) -> None:
        super().__init__()

    @property
    def feature_names(self) -> list[str]:
        return [f"shape/{name}" for name in SHAPE_PROPERTY_NAMES]

    @property
    def requires_native_size(self) -> bool:
        return True

    def set_channels(self, names: Sequence[str]) -> Self:
        return self

    def checked(self, images: Tensor) -> Tensor:
        check_images(images)
        return images[..., :1, :, :]

    def describe(self, images: Tensor, mask: Tensor | None = None) -> Tensor:
        return compute_batch_properties(_get_region_mask(images, mask), get_float_dtype(images))


def _get_region_mask(images: Tensor, mask: Tensor | None) -> Tensor:
    """Return ``mask``, or an all-true mask for ``images`` ``(N, C, H, W)`` if ``mask`` is None."""
    return torch.ones_like(images[:, :1], dtype=torch.bool) if mask is None else mask
