"""The base class of descriptors."""

from collections.abc import Callable, Sequence
from functools import partial
from inspect import signature
from typing import Any, Self, cast

import torch
from torch import Tensor

from torchsig.errors import InputError
from torchsig.functional.masks import check_mask, fill_background, pad_background, zero_background
from torchsig.functional.samples import Images as Images
from torchsig.functional.stored_values import ValueRanges
from torchsig.functional.tensors import BLOCK_ELEMENT_COUNT, check_images, in_blocks, narrow_like
from torchsig.layers.base import Fittable, Module
from torchsig.option_names import format_option

# The trailing dimensions (C, H, W) of one image.
_IMAGE_DIMENSION_COUNT = 3


class Descriptor(Module):
    """A map from gray or RGB images ``(..., C, H, W)``, ``uint8`` or floating point, to ``(..., out_features)``.

    A subclass defines ``feature_names`` and ``describe``. If ``describe`` has a ``mask`` parameter, ``mask`` is the
    region as ``(N, 1, H, W)`` booleans or weights, and the images are zero outside the region. Otherwise the pixels
    outside the region are filled with the region's mean color.

    Args:
        **options: Every argument of the subclass's constructor, by name, for storage in a checkpoint.
    """

    min_edge_length = 3
    block_element_count = BLOCK_ELEMENT_COUNT
    _compiled_describe: Callable[..., Tensor] | None = None
    _describe_accepts_mask = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._describe_accepts_mask = "mask" in signature(cls.describe).parameters

    @property
    def feature_names(self) -> list[str]:
        """A unique name for each feature, such as ``red/lbp/17``."""
        raise NotImplementedError

    @property
    def out_features(self) -> int:
        """The number of features, which does not depend on the image size."""
        return len(self.feature_names)

    @property
    def feature_blocks(self) -> list[int]:
        """The lengths of the consecutive blocks of related features, which a head weights against each other."""
        return [self.out_features]

    @property
    def requires_native_size(self) -> bool:
        """Whether the features measure the image's own pixels, so that the commands must not resize the image."""
        return False

    @property
    def uses_stored_values(self) -> bool:
        """Whether the features depend on the argument of ``set_value_ranges``."""
        return False

    @property
    def needs_fit(self) -> bool:
        """Whether any submodule is still unfitted."""
        return any(isinstance(module, Fittable) and not module.is_fitted for module in self.modules())

    def set_channels(self, names: Sequence[str]) -> Self:
        """Declare the channels of the input images, before ``fit``. By default this only validates ``names``.

        Args:
            names: The name of each channel.

        Returns:
            This descriptor.
        """
        if len(names) not in (1, 3):
            raise InputError(
                f"{type(self).__name__} requires gray or RGB images, got {len(names)} channels. "
                f"Select 1 or 3 channels with {format_option('data.channels')}, or use HybridDescriptor."
            )
        return self

    def set_value_ranges(self, value_ranges: ValueRanges) -> Self:
        """Declare how the input images were normalized. The default implementation does nothing.

        Args:
            value_ranges: The stored values that were mapped to 0 and 1: one pair, or a pair for each channel.

        Returns:
            This descriptor.
        """
        return self

    def fit(self, images: Images, masks: Images | None = None) -> Self:
        """Fit the state that is learned from unlabeled images. The default implementation does nothing.

        Args:
            images: A batch ``(..., C, H, W)``, or a list of images ``(C, H, W)`` of any sizes.
            masks: Boolean or weight masks: a tensor ``(..., 1, H, W)``, or a list with one mask for each image.

        Returns:
            This descriptor.
        """
        return self

    def describe(self, images: Tensor) -> Tensor:
        """Compute the features of a validated batch. A subclass implements this method.

        Args:
            images: RGB images ``(N, 3, H, W)``, ``uint8`` or floating point.

        Returns:
            Features ``(N, out_features)``.
        """
        raise NotImplementedError

    def compile(self, **options: Any) -> None:
        """Run subsequent calls of ``describe`` through ``torch.compile``.

        On a CPU this is faster than compiling the entire module, because batches are still split into cache-sized
        blocks.

        Args:
            **options: Keyword arguments of ``torch.compile``.
        """
        self._compiled_describe = torch.compile(type(self).describe, **options)

    @property
    def is_compiled(self) -> bool:
        """Whether ``compile`` has been called. A copied or unpickled descriptor is not compiled."""
        return self._compiled_describe is not None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_compiled_describe": None}  # type: ignore[no-any-return, no-untyped-call]

    def forward(self, images: Tensor, mask: Tensor | None = None) -> Tensor:
        """Compute the features of each image, or of its region inside ``mask``.

        Args:
            images: ``(..., C, H, W)``, ``uint8`` or floating point.
            mask: Boolean or non-negative pixel weights ``(..., 1, H, W)``.

        Returns:
            Features ``(..., out_features)``.
        """
        if mask is not None:
            check_images(images)
            images, mask = pad_background(images, cast(Tensor, check_mask(mask, images)), self.min_edge_length)
        features = in_blocks(
            self.describe_region, self.checked(images), _IMAGE_DIMENSION_COUNT, self.block_element_count, mask
        )
        return narrow_like(features, images)

    def describe_region(self, images: Tensor, mask: Tensor | None = None) -> Tensor:
        """Call ``describe``, or its compiled version, after replacing the pixels outside ``mask``.

        Args:
            images: A validated batch ``(N, C, H, W)``.
            mask: A validated mask ``(N, 1, H, W)``.

        Returns:
            Features ``(N, out_features)``.
        """
        describe_fn: Callable[..., Tensor] = self.describe
        if self._compiled_describe is not None:
            describe_fn = partial(self._compiled_describe, self)
        if mask is not None and self._describe_accepts_mask:
            return describe_fn(zero_background(images, mask), mask=mask)
        return describe_fn(fill_background(images, mask))

    def checked(self, images: Tensor) -> Tensor:
        """Validate and convert ``images`` to the channels that ``describe`` expects.

        Args:
            images: ``(..., C, H, W)``.

        Returns:
            The converted images, by default ``(..., 3, H, W)``.
        """
        return self.as_rgb(images)

    def as_rgb(self, images: Tensor) -> Tensor:
        """Validate gray or RGB images, and expand gray images to three channels.

        Args:
            images: ``(..., 1 or 3, H, W)``.

        Returns:
            A view ``(..., 3, H, W)``.
        """
        check_images(images, self.min_edge_length, channels=(1, 3))
        return images.expand(*images.shape[:-3], 3, *images.shape[-2:])


def fit_descriptor(descriptor: Descriptor, images: Images, masks: Images | None) -> None:
    """Call ``descriptor.fit``, passing ``masks`` only if the method has that parameter."""
    if masks is not None and "masks" in signature(descriptor.fit).parameters:
        descriptor.fit(images, masks=masks)
    else:
        descriptor.fit(images)
