"""The map between stored values and a model's range of about 0 to 1, and the checks of images against that range."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchsig.functional.primitives.bases import get_constant_tensor
from torchsig.functional.tensors import as_float
from torchsig.model import intensity
from torchsig.types import Array

_UINT16_WHITE_LEVEL = 65535
_WIDE_INTEGER_DTYPES = (torch.int16, torch.int32, torch.int64, torch.uint32, torch.uint64)


class ValueRange(NamedTuple):
    """The arguments of ``Preprocess`` that describe values. All images are ``(..., C, H, W)``."""

    white_level: float | None
    ranges: Sequence[Sequence[float]] | None
    floats: bool
    familiar: Sequence[float] | None
    bit_depth: int | None
    nodata: float | None

    @property
    def statistics(self) -> intensity.IntensityStatistics:
        """The statistics of the normalized training images."""
        return intensity.IntensityStatistics(*(self.familiar or intensity.DEFAULT_INTENSITY_STATISTICS))

    def needs_normalization(self, images: Tensor) -> bool:
        """Return whether ``images`` may hold stored values other than the bytes that a descriptor takes."""
        if images.is_floating_point():
            return self.white_level is not None and (self.floats or bool(self.familiar))
        return images.dtype != torch.uint8 or bool(self.ranges)

    def normalize_values(self, values: Tensor, source_dtype: torch.dtype) -> Tensor:
        """Map float ``values``, which were cast from ``source_dtype``, to about 0 to 1."""
        is_float = source_dtype.is_floating_point
        default_white_level = _UINT16_WHITE_LEVEL if is_float else torch.iinfo(source_dtype).max
        offset, scale = self._get_offset_and_scale(values, default_white_level)
        normalized_values = (values - offset) / scale
        if self._may_hold_bytes(source_dtype):
            normalized_values = torch.where(intensity.has_byte_values(values), values / 255, normalized_values)
        if is_float and not self.floats:
            # A model of integer images accepts both normalized floats and raw integers that were cast to float.
            is_unnormalized = intensity.is_unnormalized(values, self.statistics)
            normalized_values = torch.where(is_unnormalized, normalized_values, values)
        return intensity.clamp_magnitude(normalized_values).to(source_dtype if is_float else torch.float32)

    def restore_values(self, images: Tensor) -> Tensor:
        """Map normalized float ``images`` to stored values."""
        offset, scale = self._get_offset_and_scale(images, default_white_level=1)
        return images * scale + offset

    def compute_logit_scale(self, images: Tensor, normalized_images: Tensor, is_crop: bool) -> Tensor:
        """Return 1 for each valid image, 0 for one that is out of range, and NaN for one with non-finite values."""
        is_out_of_range = self.is_out_of_range(
            normalized_images, is_stored=not images.is_floating_point(), is_crop=is_crop
        )
        if self._may_hold_bytes(images.dtype):
            is_out_of_range = is_out_of_range & ~intensity.has_byte_values(images.float())[..., 0, 0, 0]
        logit_scale = torch.where(is_out_of_range, 0.0, 1.0)
        if not images.is_floating_point():
            return logit_scale
        return torch.where(images.isfinite().flatten(-3).all(-1), logit_scale, math.nan)

    def is_out_of_range(
        self, images: Tensor, is_stored: bool = False, allows_dark: bool = False, is_crop: bool = False
    ) -> Tensor:
        """Return whether each normalized image is far outside the training range, as ``Preprocess.is_far`` does."""
        images = as_float(images.detach())
        if self.white_level is None:
            return intensity.is_outside_8bit_range(images, from_high_bit_depth=is_stored)
        if is_crop:
            return intensity.is_crop_outside_range(images, self.statistics)
        has_hard_minimum = bool(self.familiar) and not self.ranges
        is_outside = intensity.is_image_outside_range(images, self.statistics, has_hard_minimum=has_hard_minimum)
        return is_outside if allows_dark else is_outside | intensity.is_below_exposure_limit(images, self.statistics)

    def has_unused_bits(self, images: Tensor) -> Tensor:
        """Return whether the stored values of each normalized image leave the top two bits of ``bit_depth`` unused."""
        if self.bit_depth is None or images.dtype == torch.uint8:
            return images.new_zeros(images.shape[:-3], dtype=torch.bool)
        return self.restore_values(as_float(images.detach())).amax((-3, -2, -1)) < 2.0 ** (self.bit_depth - 2)

    def is_too_dark(self, images: Tensor) -> Tensor:
        """Return whether each normalized image is an empty field, or has a lower bit depth than the training images."""
        if not self.familiar or images.dtype == torch.uint8:
            return images.new_zeros(images.shape[:-3], dtype=torch.bool)
        values = as_float(images.detach())
        has_lower_bit_depth = self.has_unused_bits(values) & intensity.is_darker_than_training(values, self.statistics)
        return has_lower_bit_depth | intensity.is_below_exposure_limit(values, self.statistics)

    def find_valid_pixels(self, images: Tensor) -> Tensor | None:
        """Return the mask ``(..., 1, H, W)`` of pixels other than ``nodata``, if ``images`` are stored values."""
        if self.nodata is None or (images.is_floating_point() and not self.floats):
            return None
        values = images if images.is_floating_point() else images.float()
        is_nodata = (values == self.nodata) | values.isnan()
        # As in a file, a single channel of a valid 8-bit pixel may reach 0 or 255.
        return ~(is_nodata.all(-3, keepdim=True) if images.dtype == torch.uint8 else is_nodata.any(-3, keepdim=True))

    def _may_hold_bytes(self, dtype: torch.dtype) -> bool:
        """Return whether values of 0 to 255 in ``dtype`` are 8-bit pixels in a wider integer type."""
        return dtype in _WIDE_INTEGER_DTYPES and self.white_level is None

    def _get_offset_and_scale(self, images: Tensor, default_white_level: float) -> tuple[Tensor, Tensor]:
        """Return the black level and the width of the range, each ``(C, 1, 1)`` in the dtype of ``images``."""
        ranges = self.ranges or [(0.0, self.white_level or default_white_level)]
        offsets_and_scales = tuple((float(low), float(high - low)) for low, high in ranges)
        coefficients = get_constant_tensor(_build_coefficients, offsets_and_scales, like=images).to(images.dtype)
        return coefficients[:, 0], coefficients[:, 1]


def _build_coefficients(offsets_and_scales: tuple[tuple[float, float], ...]) -> Array:
    return np.array(offsets_and_scales)[..., None, None]
