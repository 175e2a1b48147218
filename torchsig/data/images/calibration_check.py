"""Verifying a calibration that was made on a sample against every image, during the first pass over the images."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from torchsig.data.decode import UnreadableImageError
from torchsig.data.decode.decoded_image import DecodedImage
from torchsig.data.files import ImageFile
from torchsig.data.images.channels import has_color, has_unused_channels, select_channels
from torchsig.data.images.intensity import render_summary
from torchsig.data.images.pixel_size import match_pixel_size
from torchsig.data.images.profiles import build_profile
from torchsig.errors import InputError
from torchsig.functional.channels import GRAY_CHANNEL_NAMES
from torchsig.model.preprocess import Preprocess

_MAX_CHECKED_VALUES = 1 << 14


class CalibrationError(InputError):
    """An image contradicts a calibration that was made on a sample. The message is the name of the image."""


@dataclass(frozen=True)
class CalibrationCheck:
    """A calibration that holds only if no image contradicts it.

    Attributes:
        preprocess: The result of the calibration.
        has_inferred_channels: Whether the channels come from the sample rather than from an option.
        held_out_names: The images that must not affect the calibration.
    """

    preprocess: Preprocess
    has_inferred_channels: bool
    held_out_names: Collection[str] = frozenset()

    def verify_image(self, file: ImageFile, image: DecodedImage) -> None:
        """Raise ``CalibrationError`` if a calibration that includes ``image``, the content of ``file``, may differ."""
        if file.name in self.held_out_names:
            return
        try:
            match_pixel_size(image, self.preprocess)
            select_channels(image, self.preprocess)
        except UnreadableImageError as error:
            raise CalibrationError(file.name) from error
        has_unexpected_pixel_size = image.pixel_size is not None and self.preprocess.pixel_size is None
        if has_unexpected_pixel_size or self._contradicts_channels(image) or self._contradicts_range(file, image):
            raise CalibrationError(file.name)

    def _contradicts_channels(self, image: DecodedImage) -> bool:
        if not self.has_inferred_channels:
            return False
        if self.preprocess.channels == GRAY_CHANNEL_NAMES and has_color(image):
            return True
        return has_unused_channels(image, self.preprocess)

    def _contradicts_range(self, file: ImageFile, image: DecodedImage) -> bool:
        preprocess = self.preprocess
        if not image.has_high_bit_depth:
            return bool(preprocess.ranges)
        # The limits have wide margins, so a coarse grid suffices. Its step is odd, to include every color of a mosaic.
        step = math.isqrt(image.samples.size // _MAX_CHECKED_VALUES) | 1
        is_subsampled = file.mask is None and image.valid_mask is None
        try:
            profile = build_profile(file, image.subsample_grid(step) if is_subsampled else image, preprocess)
        except UnreadableImageError:
            # Calibration excludes unreadable images.
            return False
        if not preprocess.familiar:
            return not profile.has_byte_values
        if image.is_floating_point != preprocess.floats:
            return True
        values = render_summary(select_channels(profile.summary, preprocess), preprocess)
        return bool(preprocess.is_far(values) | preprocess.value_range.is_too_dark(values))
