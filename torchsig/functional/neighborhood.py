"""The circular neighborhood of local binary patterns: sampling stencils, and comparisons with the center pixel."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchsig.functional.primitives.bases import get_constant_tensor, specialize_value
from torchsig.functional.primitives.operators import dispatch_kernel, register_operator
from torchsig.functional.primitives.sampling import Taps, build_bilinear_taps
from torchsig.functional.tensors import compute_indicator, get_float_dtype, is_eager
from torchsig.internals import assume_constant_result
from torchsig.types import Array

BITS_PER_BYTE = 8
_CENTER_OFFSET = (0, 0)
_BILINEAR_TAP_COUNT = 4
# Integer weights make the sums exact on 8-bit values, which preserves ties. The weights of a stencil sum to the int16
# scale if that is accurate enough, as it is for the default 3×3 circle, and to the int32 scale otherwise.
_INT16_WEIGHT_SCALE = 2**7
_INT32_WEIGHT_SCALE = 2**15
_MAX_QUANTIZATION_ERROR = 5e-5
# Rounding the sample coordinates removes the floating-point error of the sine and cosine at integer positions.
_COORDINATE_DECIMALS = 9


class _StencilTap(NamedTuple):
    """The (row, column) offset of a pixel from the center, and its integer interpolation weight."""

    offset: tuple[int, int]
    weight: int


# The taps of one bilinear sample on the circle.
_Stencil = tuple[_StencilTap, ...]


class CircularNeighborhood:
    """P samples on a circle around each interior pixel of planes ``(N, H, W)``.

    In eager mode the batch is flattened, so that each shifted view is contiguous in memory. ``unflatten_pixels``
    restores the shape ``(N, H', W')`` of the interior pixels.
    """

    def __init__(self, planes: Tensor, points: int, radius: float) -> None:
        self.points = specialize_value(points)
        self.radius = specialize_value(radius)
        self.stencils = _get_constant_stencils(self.points, self.radius)
        self.margin = math.ceil(radius)
        plane_count, self.height, self.width = planes.shape
        self.interior_height = self.height - 2 * self.margin
        self.interior_width = self.width - 2 * self.margin
        self.is_flattened = is_eager(planes)
        self.pixels = planes.flatten() if self.is_flattened else planes
        # The range of the flattened batch from the first to the last interior pixel.
        self.interior_start = self.margin * (self.width + 1)
        self.interior_length = plane_count * self.height * self.width - 2 * self.interior_start

    def iterate_differences(self) -> Iterator[Tensor]:
        """Yield each sample minus the center, in units of ``_compute_difference_scales``.

        Interpolating the differences instead of the pixels preserves ties exactly.
        """
        pixels = self.pixels.to(get_float_dtype(self.pixels))
        center = self._get_shifted_view(pixels, _CENTER_OFFSET)
        differences: dict[tuple[int, int], Tensor] = {}
        for stencil in self.stencils:
            # Adjacent samples have pixels in common, so reuse the differences of the previous sample.
            differences = {tap.offset: differences[tap.offset] for tap in stencil if tap.offset in differences}
            for tap in stencil:
                if tap.offset not in differences:
                    differences[tap.offset] = self._get_shifted_view(pixels, tap.offset) - center
            initial_tap = stencil[0]
            weighted_sum = differences[initial_tap.offset] * initial_tap.weight
            for tap in stencil[1:]:
                weighted_sum.add_(differences[tap.offset], alpha=tap.weight)
            yield weighted_sum

    def compute_logit_scales(self, temperature: float | Tensor) -> Tensor:
        """Return the factors ``(P,)`` that convert the results of ``iterate_differences`` to logits of soft bits."""
        scales = get_constant_tensor(_compute_difference_scales, self.points, self.radius, like=self.pixels)
        return scales / temperature

    def compute_logits(self, temperature: float | Tensor) -> Tensor:
        """Return ``(sample - center) / temperature`` as ``(P, N, H', W')``."""
        differences = self.unflatten_pixels(torch.stack(list(self.iterate_differences())))
        return differences * self.compute_logit_scales(temperature)[:, None, None, None]

    def compute_minimum(self) -> Tensor:
        """Return the minimum ``(N, H', W')`` over the center and all pixels that its samples interpolate."""
        tap_offsets = [tap.offset for stencil in self.stencils for tap in stencil]
        views = [self._get_shifted_view(self.pixels, offset) for offset in sorted({_CENTER_OFFSET, *tap_offsets})]
        return self.unflatten_pixels(reduce(torch.minimum, views))

    def get_stencil_table(self) -> Tensor:
        """Return the stencils for the kernels as ``(P, 4, 2)``: flat offsets and weights, padded with zeros."""
        return get_constant_tensor(_build_stencil_table, self.points, self.radius, self.width, like=self.pixels)

    def compute_bits(self) -> Tensor:
        """Return ``sample >= center`` as ``uint8`` zeros and ones, with the P samples along dimension 0."""

        def stack_bits(_: Tensor) -> Tensor:
            return torch.stack([_convert_to_uint8(bit) for bit in self._iterate_bits()])

        return self._dispatch_comparisons(stack_bits, bits_per_code=1)

    def compute_codes(self) -> Tensor:
        """Pack the bits into integers with sample p as bit p: ``uint8`` for P ≤ 8, otherwise int32."""
        if self.points > BITS_PER_BYTE:
            return _pack_bits(bit.int() for bit in self.compute_bits())

        def pack_byte(_: Tensor) -> Tensor:
            return _pack_bits(self._iterate_bits(), _convert_to_uint8)[None]

        byte_planes = self._dispatch_comparisons(pack_byte, bits_per_code=self.points)
        return byte_planes[0]

    def unflatten_pixels(self, values: Tensor) -> Tensor:
        """Reshape per-pixel ``values`` to ``(..., N, H', W')``, dropping pixels whose circle wrapped around an edge."""
        if not self.is_flattened:
            return values
        rows = values.unfold(-1, self.interior_width, self.width)
        return rows.unfold(-2, self.interior_height, self.height).mT

    def _dispatch_comparisons(self, reference_fn: Callable[[Tensor], Tensor], bits_per_code: int) -> Tensor:
        """Compare the samples with the center using a kernel if available, otherwise ``reference_fn``."""

        def compare_samples_with_kernel(pixels: Tensor) -> Tensor:
            return _run_stencil_sign_kernel(pixels, self.get_stencil_table(), self.interior_start, bits_per_code)

        if not self.is_flattened:
            return reference_fn(self.pixels)
        return dispatch_kernel(self.pixels, reference_fn, compare_samples_with_kernel, has_triton_kernel=True)

    def _iterate_bits(self) -> Iterator[Tensor]:
        if self.is_flattened and not self.pixels.is_floating_point():
            return self._iterate_integer_bits()
        return (compute_indicator(torch.ge, difference, 0, inplace=True) for difference in self.iterate_differences())

    def _iterate_integer_bits(self) -> Iterator[Tensor]:
        """Compare weighted sums with the scaled center. Integer sums are exact, so differences are not needed."""
        weight_sums = [_sum_tap_weights(stencil) for stencil in self.stencils]
        fits_int16 = self.pixels.dtype == torch.uint8 and max(weight_sums) <= _INT16_WEIGHT_SCALE
        promoted_pixels = self.pixels.to(torch.int16 if fits_int16 else torch.int32)
        center = self._get_shifted_view(self.pixels, _CENTER_OFFSET)
        scaled_pixels: dict[int, Tensor] = {}
        for stencil, weight_sum in zip(self.stencils, weight_sums, strict=True):
            initial_tap = stencil[0]
            if len(stencil) == 1:
                yield compute_indicator(torch.ge, self._get_shifted_view(self.pixels, initial_tap.offset), center)
                continue
            # Reuse the scaled planes of the previous sample if it has the same factors.
            factors = (initial_tap.weight, weight_sum)
            scaled_pixels = {factor: scaled_pixels[factor] for factor in factors if factor in scaled_pixels}
            for factor in factors:
                if factor not in scaled_pixels:
                    scaled_pixels[factor] = promoted_pixels * factor
            sample = self._get_shifted_view(scaled_pixels[initial_tap.weight], initial_tap.offset)
            second_tap = stencil[1]
            # This addition allocates the sum, so the in-place additions below do not modify the scaled plane.
            sample = sample.add(self._get_shifted_view(promoted_pixels, second_tap.offset), alpha=second_tap.weight)
            for tap in stencil[2:]:
                sample.add_(self._get_shifted_view(promoted_pixels, tap.offset), alpha=tap.weight)
            scaled_center = self._get_shifted_view(scaled_pixels[weight_sum], _CENTER_OFFSET)
            yield compute_indicator(torch.ge, sample, scaled_center, inplace=True)

    def _get_shifted_view(self, pixels: Tensor, offset: tuple[int, int]) -> Tensor:
        """Return the view of ``pixels`` at ``offset`` from each interior pixel."""
        row_offset, column_offset = offset
        top = self.margin + row_offset
        left = self.margin + column_offset
        if self.is_flattened:
            return pixels.narrow(0, top * self.width + left, self.interior_length)
        return pixels[:, top : top + self.interior_height, left : left + self.interior_width]


def _pack_bits(bits: Iterable[Tensor], convert_dtype: Callable[[Tensor], Tensor] = Tensor.int) -> Tensor:
    """Return ``Σ 2^p bits[p]``, overwriting some of ``bits``."""
    # Accumulate each dtype separately, because mixing dtypes costs a conversion per bit.
    sums_by_dtype: dict[torch.dtype, Tensor] = {}
    for bit_index, bit in enumerate(bits):
        if bit.dtype in sums_by_dtype:
            sums_by_dtype[bit.dtype].add_(bit, alpha=1 << bit_index)
        else:
            sums_by_dtype[bit.dtype] = bit.mul_(1 << bit_index)
    partial_codes = [convert_dtype(partial_sum) for partial_sum in sums_by_dtype.values()]
    return sum(partial_codes[1:], start=partial_codes[0])


def _convert_to_uint8(values: Tensor) -> Tensor:
    # A CPU has vector instructions for float to int32 and int32 to uint8, but not for float to uint8.
    if values.is_floating_point():
        values = values.int()
    return values.to(torch.uint8)


def _sum_tap_weights(stencil: _Stencil) -> int:
    return sum(tap.weight for tap in stencil)


@assume_constant_result
def _get_constant_stencils(point_count: int, radius: float) -> tuple[_Stencil, ...]:
    """Return ``_build_stencils(points, radius)`` as a constant that the compiler does not trace."""
    return _build_stencils(point_count, radius)


@lru_cache(maxsize=64)
def _build_stencils(point_count: int, radius: float) -> tuple[_Stencil, ...]:
    """Build the stencils counterclockwise from the positive x axis, as weights on differences from the center."""
    margin = math.ceil(radius)
    patch_size = 2 * margin + 1
    indices, weights = _build_circle_taps(point_count, radius)
    weights /= weights.sum(1, keepdims=True)
    quantization_error = np.abs(np.round(weights * _INT16_WEIGHT_SCALE) / _INT16_WEIGHT_SCALE - weights).max()
    weight_scale = _INT16_WEIGHT_SCALE if quantization_error < _MAX_QUANTIZATION_ERROR else _INT32_WEIGHT_SCALE
    integer_weights = np.round(weights * weight_scale).astype(int)

    stencils = []
    for sample_indices, sample_weights in zip(indices.tolist(), integer_weights.tolist(), strict=True):
        taps = []
        for weight, index in sorted(zip(sample_weights, sample_indices, strict=True)):
            if weight != 0:
                row, column = divmod(index, patch_size)
                taps.append(_StencilTap((row - margin, column - margin), weight))
        stencils.append(tuple(taps))
    return tuple(stencils)


def _build_circle_taps(point_count: int, radius: float) -> Taps:
    """Build bilinear taps into the square patch that bounds the circle, with weight zero on the center pixel."""
    margin = math.ceil(radius)
    patch_size = 2 * margin + 1
    angles = 2 * np.pi * np.arange(point_count) / point_count
    rows = margin + np.round(radius * -np.sin(angles), _COORDINATE_DECIMALS)
    columns = margin + np.round(radius * np.cos(angles), _COORDINATE_DECIMALS)
    indices, weights = build_bilinear_taps(rows, columns, patch_size, patch_size)
    center_index = patch_size * patch_size // 2
    weights[indices == center_index] = 0
    return Taps(indices, weights)


def _compute_difference_scales(point_count: int, radius: float) -> Array:
    """Return the factors ``(P,)`` that convert each stencil's weighted sum to ``sample - center``."""
    bilinear_sums = _build_circle_taps(point_count, radius).weight.sum(1)
    integer_sums = [_sum_tap_weights(stencil) for stencil in _build_stencils(point_count, radius)]
    return np.asarray(bilinear_sums / integer_sums)


def _build_stencil_table(point_count: int, radius: float, width: int) -> Array:
    table = np.zeros((point_count, _BILINEAR_TAP_COUNT, 2), np.int64)
    for sample_index, stencil in enumerate(_build_stencils(point_count, radius)):
        for tap_index, tap in enumerate(stencil):
            row_offset, column_offset = tap.offset
            table[sample_index, tap_index] = (row_offset * width + column_offset, tap.weight)
    return table


@register_operator("stencils", "compute_stencil_signs", has_triton_kernel=True)
def _run_stencil_sign_kernel(pixels: Tensor, stencils: Tensor, margin: int, bits_per_code: int) -> Tensor:
    return pixels.new_empty(stencils.shape[0] // bits_per_code, pixels.shape[0] - 2 * margin, dtype=torch.uint8)
