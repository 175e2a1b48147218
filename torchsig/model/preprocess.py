"""Conversion of images of any size and value range to a model's input size and range."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from torchsig.functional.channels import GRAY_CHANNEL_NAMES, RGB_CHANNEL_NAMES
from torchsig.functional.color import compute_scaled_luma, gray
from torchsig.functional.tensors import (
    BLOCK_ELEMENT_COUNT,
    as_float,
    check_images,
    get_float_dtype,
    in_blocks,
    requires_gradient,
)
from torchsig.layers.base import Module
from torchsig.model import intensity, preprocess_options
from torchsig.model.preprocess_options import MaskOrientation, ObjectIds
from torchsig.model.resizing import ResizeMode, compute_enlargement_limit, compute_target_shape, resize_batch
from torchsig.model.value_range import ValueRange

DEFAULT_IMAGE_SIZE = 224
# The number of values that a CPU resizes as one batch.
_RESIZE_BLOCK_ELEMENT_COUNT = 1 << 24


class Preprocess(Module):
    """Normalizes images ``(..., C, H, W)`` and resizes them, with anti-aliasing and without changing the aspect ratio.

    Integer inputs are raw sample values. Float inputs are in [0, 1], unless the model was trained on raw floats.
    ``fit`` infers all arguments except ``image_size`` and ``resize`` from the training images.

    Args:
        image_size: The edge length of the output, or of a square with the same area.
        resize: ``whole`` scales the entire image to about ``image_size``² pixels. ``crop`` extracts the central square,
            ``pad`` fits the image into a black square, and ``native`` does not resize.
        white_level: The raw value of white in images of more than 8 bits, or None for a model of 8-bit images.
        channels: The channel names. None accepts any channels, and reads gray files as RGB.
        planes: The index of each channel in a file, if the channel names do not determine the indices.
        channel_pattern: A pattern that extracts the channel from a file name, if each channel is a separate file.
        ranges: For each channel, the raw values that map to 0 and 1. The default is 0 and ``white_level``.
        floats: Whether the training images were stored as floats.
        familiar: The minimum and maximum value of the normalized training images, then their minimum and maximum mean.
        regions: ``masks`` if each image has a mask, or ``objects`` if each has a label image.
        tile: The edge length of the tiles that images are split into.
        nodata: The stored value of pixels that hold no measurement, or ``none`` if every value is a measurement. A
            non-finite value is a string, such as ``"nan"``.
        pixel_size: The edge length in meters of a pixel of the training images, or ``none`` to ignore pixel sizes.
        mask_value: The stored values of a mask that are inside its region.
        mask_threshold: The stored value above which a mask's pixel is inside its region.
        mask_orientation: Whether a mask without an EXIF orientation matches its image as displayed or as stored.
        object_ids: Whether an object is a ``stored`` value of a label image, or a ``connected`` area of one value.
        crops_small_regions: Whether a masked region that resizing would reduce to a few pixels is cropped at a higher
            resolution.
        source_channels: The names that the training files declare for ``planes``, by which other files are matched.
        rejects_color: Whether a color file is an error instead of being converted to gray.
        bit_depth: The number of bits that integer training images used, if it is over 8.
        has_dtype_range: Whether each file has the fixed range of its dtype, as in ``extract`` without a model.
        field_size: The edge length in meters of a square with the area of a training image.
        source_pixel_size: The pixel size in meters of the files to read, which overrides their metadata.
        allows_upsampling: Whether files with larger pixels than ``pixel_size`` are resampled rather than rejected.
        has_legacy_decoding: Whether files are decoded as for checkpoint formats 1 and 2, which ignore nodata and
            calibrations, and apply display colormaps.
    """

    def __init__(
        self,
        image_size: int = DEFAULT_IMAGE_SIZE,
        resize: ResizeMode = "whole",
        white_level: float | None = None,
        channels: Sequence[str] | None = None,
        planes: Sequence[int] | None = None,
        channel_pattern: str | None = None,
        ranges: Sequence[Sequence[float]] | None = None,
        floats: bool = False,
        familiar: Sequence[float] | None = None,
        regions: Literal["masks", "objects"] | None = None,
        tile: int | None = None,
        nodata: float | str | None = None,
        pixel_size: float | Literal["none"] | None = None,
        mask_value: Sequence[int] | None = None,
        mask_threshold: float | None = None,
        mask_orientation: MaskOrientation | None = None,
        object_ids: ObjectIds | None = None,
        crops_small_regions: bool = False,
        source_channels: Sequence[str] | None = None,
        rejects_color: bool = False,
        bit_depth: int | None = None,
        has_dtype_range: bool = False,
        field_size: float | None = None,
        source_pixel_size: float | None = None,
        allows_upsampling: bool = False,
        has_legacy_decoding: bool = False,
    ) -> None:
        super().__init__(
            image_size=image_size,
            resize=resize,
            white_level=white_level,
            channels=channels,
            planes=planes,
            channel_pattern=channel_pattern,
            ranges=ranges,
            floats=floats,
            familiar=familiar,
            regions=regions,
            tile=tile,
            nodata=nodata,
            pixel_size=pixel_size,
            mask_value=mask_value,
            mask_threshold=mask_threshold,
            mask_orientation=mask_orientation,
            object_ids=object_ids,
            crops_small_regions=crops_small_regions,
            source_channels=source_channels,
            rejects_color=rejects_color,
            bit_depth=bit_depth,
            has_dtype_range=has_dtype_range,
            field_size=field_size,
            source_pixel_size=source_pixel_size,
            allows_upsampling=allows_upsampling,
            has_legacy_decoding=has_legacy_decoding,
        )
        self.image_size = image_size
        self.resize = resize
        self.white_level = white_level
        self.channels = None if channels is None else list(channels)
        self.planes = planes
        self.channel_pattern = channel_pattern
        self.ranges = ranges
        self.floats = floats
        self.familiar = familiar
        self.regions = regions
        self.tile = tile
        self.nodata = nodata
        self.pixel_size = pixel_size
        self.mask_value = mask_value
        self.mask_threshold = mask_threshold
        self.mask_orientation = mask_orientation
        self.object_ids = object_ids
        self.crops_small_regions = crops_small_regions
        self.source_channels = source_channels
        self.rejects_color = rejects_color
        self.bit_depth = bit_depth
        self.has_dtype_range = has_dtype_range
        self.field_size = field_size
        self.source_pixel_size = source_pixel_size
        self.allows_upsampling = allows_upsampling
        self.has_legacy_decoding = has_legacy_decoding
        preprocess_options.check_options(self)

    @property
    def cuts_frames(self) -> bool:
        """Whether each image is split into objects or tiles, with a row for each."""
        return self.regions == "objects" or self.tile is not None

    @property
    def unit(self) -> str:
        """The unit of a row: ``images``, ``objects`` or ``tiles``."""
        if self.regions == "objects":
            return "objects"
        return "tiles" if self.tile else "images"

    @property
    def nodata_value(self) -> float | None:
        """``nodata`` as a number, if it declares one."""
        return None if self.nodata is None or self.nodata == "none" else float(self.nodata)

    @property
    def value_range(self) -> ValueRange:
        """The arguments that map stored values to about [0, 1], with the checks of images against that range."""
        return ValueRange(self.white_level, self.ranges, self.floats, self.familiar, self.bit_depth, self.nodata_value)

    @property
    def channel_text(self) -> str:
        """The channel names, formatted for messages."""
        return ", ".join(self.channels) if self.channels else "gray or RGB"

    @property
    def range_text(self) -> str:
        """The value range, formatted for messages, such as ``range is 0 to 4095``."""
        return preprocess_options.format_value_range(self)

    @property
    def summary(self) -> str:
        """A description of the resizing, the channels and the value range, for logs and reports."""
        summary = f"{preprocess_options.format_geometry(self)}. Channels: {self.channel_text}. The {self.range_text}."
        nodata = self.nodata_value
        return summary if nodata is None else f"{summary} Pixels of {nodata:.10g} are ignored."

    def replace(self, **options: Any) -> Preprocess:
        """Copy this module, overriding some constructor arguments.

        Args:
            **options: The new argument values.

        Returns:
            The new ``Preprocess``.
        """
        return type(self)(**self.options | options)

    def for_whole_frames(self) -> Preprocess:
        """Copy this module for reading entire images.

        Returns:
            A ``Preprocess`` without ``regions`` or ``tile``, whose output size is bounded.
        """
        resize = "whole" if self.resize == "native" else self.resize
        image_size = min(self.image_size, compute_enlargement_limit(len(self.channels or RGB_CHANNEL_NAMES)))
        # An undeclared nodata value matters only inside a region.
        nodata = "none" if self.nodata is None else self.nodata
        return self.replace(
            image_size=image_size, resize=resize, regions=None, tile=None, nodata=nodata, pixel_size=None
        )

    def forward(self, images: Tensor) -> Tensor:
        """Normalize and resize images.

        Args:
            images: ``(..., C, H, W)``, integer or float.

        Returns:
            The descriptor's input ``(..., C', H', W')``, ``uint8`` or float, where ``(H', W')`` is ``shape_for(H, W)``.
        """
        return self.prepare(self.normalise(images))

    def normalise(self, images: Tensor) -> Tensor:
        """Map raw values to about [0, 1]. Normalized floats, and ``uint8`` without ``ranges``, are not changed.

        Args:
            images: ``(..., C, H, W)``, integer or float.

        Returns:
            Images of the same shape, ``uint8`` or float.
        """
        if not isinstance(images, Tensor) or images.dtype == torch.bool or images.is_complex():
            # This raises the error for the unsupported type.
            check_images(images)
        if not self.value_range.needs_normalization(images):
            check_images(images)
            return images
        values = as_float(images) if images.is_floating_point() else images.float()
        check_images(values)
        self._check_channels(values)
        return self.value_range.normalize_values(values, images.dtype)

    def prepare(self, images: Tensor) -> Tensor:
        """Resize normalized images exactly as the training images were resized.

        Args:
            images: ``(..., C, H, W)``, the output of ``normalise``.

        Returns:
            The descriptor's input, ``(..., C', H', W')``, in the dtype of ``images``.
        """
        is_prepared = self._has_target_shape(images) and images.shape[-3] == self._get_output_channel_count(images)
        if self.white_level is not None or images.dtype == torch.uint8 or is_prepared:
            return self.scale(images)
        # The model was trained on 8-bit pixels, and LBP is sensitive to their ties, so floats are resized as uint8.
        quantized_images = (images.detach() * 255).round().clamp(0, 255).to(torch.uint8)
        resized_images = as_float(self.scale(quantized_images)).to(images.dtype)
        if not requires_gradient(images):
            return resized_images
        # A straight-through estimator: the gradient is that of the unquantized resize.
        differentiable = self.scale(images)
        return resized_images + (differentiable - differentiable.detach())

    def scale(self, images: Tensor) -> Tensor:
        """Resize images without changing their dtype, and convert between gray and RGB to match ``channels``.

        Args:
            images: ``(..., C, H, W)``, ``uint8`` or float.

        Returns:
            ``(..., C', H', W')``, where ``(H', W')`` is ``shape_for(H, W)``.
        """
        self._check_channels(images)
        if not self._has_target_shape(images):
            block_element_count = _RESIZE_BLOCK_ELEMENT_COUNT if images.is_cpu else BLOCK_ELEMENT_COUNT
            images = in_blocks(self._resize_batch, images, block_element_count=block_element_count)
        channel_count = self._get_output_channel_count(images)
        if images.shape[-3] <= channel_count:
            return images.expand(*images.shape[:-3], channel_count, -1, -1)
        return _convert_to_uint8_gray(images) if images.dtype == torch.uint8 else gray(images).to(images.dtype)

    def scale_mask(self, mask: Tensor) -> Tensor:
        """Resize a mask to match its resized image.

        Args:
            mask: ``(..., 1, H, W)`` booleans or float weights.

        Returns:
            ``(..., 1, H', W')``. A boolean pixel is true if its coverage exceeds half of the mask's maximum coverage.
        """
        if self._has_target_shape(mask):
            return mask
        coverage = in_blocks(self._resize_batch, mask.to(get_float_dtype(mask)))
        if mask.is_floating_point():
            return coverage
        max_coverage = coverage.amax((-2, -1), keepdim=True)
        return coverage > max_coverage / 2

    def shape_for(self, height: int, width: int) -> tuple[int, int]:
        """Compute the shape of an image after resizing. An image of that shape is not resized again.

        Args:
            height: The input height in pixels.
            width: The input width in pixels.

        Returns:
            The output height and width.
        """
        return compute_target_shape(height, width, self.resize, self.image_size)

    def screen(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        """Normalize images, replace NaN by 0, and check each image against the training range.

        Args:
            images: ``(..., C, H, W)``, integer or float.

        Returns:
            The normalized images, and a logit scale ``(..., 1)``: 1 for a valid image, 0 for an out-of-range image,
            and NaN for an image with non-finite values. The scale is None if the normalized images are ``uint8``.
        """
        normalized_values = self.normalise(images)
        if normalized_values.dtype == torch.uint8:
            return normalized_values, None
        logit_scale = self.value_range.compute_logit_scale(images, normalized_values, is_crop=self.cuts_frames)
        return self.bounded(torch.where(normalized_values.isnan(), 0, normalized_values)), logit_scale[..., None]

    def bounded(self, images: Tensor) -> Tensor:
        """Clamp extreme float values, such as a nodata value, that would overflow in a descriptor.

        Args:
            images: Normalized images of any shape.

        Returns:
            Float images clamped to ±1e4, or integer images unchanged.
        """
        return intensity.clamp_magnitude(images)

    def as_input(self, images: Tensor) -> Tensor:
        """Invert the normalization of a model that was trained on raw floats.

        Args:
            images: Preprocessed images ``(..., C, H, W)``.

        Returns:
            The input for which ``forward`` returns ``images``.
        """
        return self.value_range.restore_values(images) if self.floats and images.dtype != torch.uint8 else images

    def is_far(self, images: Tensor, stored: bool = False, may_be_empty: bool = False, is_part: bool = False) -> Tensor:
        """Test whether each image is far outside the value range of the training images.

        Args:
            images: Normalized float images ``(..., C, H, W)``.
            stored: Whether ``images`` were normalized from high-bit-depth integers. Only an 8-bit model uses this.
            may_be_empty: Whether a high-bit-depth model accepts dark images, which are probably empty fields of view.
            is_part: Whether ``images`` are objects or tiles, for which a high-bit-depth model accepts any brightness in
                its training range.

        Returns:
            Booleans ``(...)``.
        """
        return self.value_range.is_out_of_range(images, stored, may_be_empty, is_part)

    def _get_output_channel_count(self, images: Tensor) -> int:
        return images.shape[-3] if self.channels is None else len(self.channels)

    def _check_channels(self, images: Tensor) -> None:
        if self.channels in (GRAY_CHANNEL_NAMES, RGB_CHANNEL_NAMES):
            check_images(images, channels=(1, 3))
        elif self.channels is not None:
            check_images(images, channels=(len(self.channels),))

    def _has_target_shape(self, images: Tensor) -> bool:
        return images.shape[-2:] == self.shape_for(images.shape[-2], images.shape[-1])

    def _resize_batch(self, images: Tensor) -> Tensor:
        return resize_batch(images, self.resize, self.image_size)


def _convert_to_uint8_gray(images: Tensor) -> Tensor:
    """Return the rounded luma of RGB ``images``. The divisors are tensors, because CUDA inverts a Python scalar."""
    red, green, blue = (images.float() / images.new_full((), 255, dtype=torch.float32)).split(1, dim=-3)
    luma: Tensor = compute_scaled_luma(red, green, blue) / red.new_full((), 1000)
    return (luma * 255).round().byte()
