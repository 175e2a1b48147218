"""Local binary patterns (LBP): per-pixel labels, and exact or soft histograms over an image or its windows."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from torchsig.errors import InputError
from torchsig.functional.color import scale_to_8bit_range
from torchsig.functional.fourier import build_circular_dft_matrix
from torchsig.functional.masks import check_mask, convert_mask_to_weights, zero_background
from torchsig.functional.pattern_counts import PatternCounter
from torchsig.functional.patterns import LBPMapping, check_lbp_options, count_lbp_bins
from torchsig.functional.primitives.bases import get_constant_tensor
from torchsig.functional.primitives.dynamic_sizes import run_size_specific
from torchsig.functional.primitives.options import check_padding, check_positive, check_window
from torchsig.functional.primitives.separable import (
    Padding,
    PaddingMode,
    get_min_input_size,
    get_padding_width,
    pad_for_kernel,
)
from torchsig.functional.tensors import check_images, compute_safe_ratio, in_blocks, modulus, narrow_like

DEFAULT_TEMPERATURE = 0.01
# The soft histograms of the mappings `none` and `ri` cost 2^P products per pixel.
MAX_SOFT_TABLE_POINTS = 16
# The limit on the number of values in the histogram maps of one channel.
MAX_MAP_VALUES = 1 << 30
_BLOCK_ELEMENT_COUNT = 1 << 18
_UINT8_MAX = 255
# A DFT magnitude below this fraction of the zero-frequency magnitude is rounding error.
_RELATIVE_MAGNITUDE_TOLERANCE = 1e-6


def lbp_labels(images: Tensor, points: int = 8, radius: float = 1, mapping: LBPMapping = "u2") -> Tensor:
    """Compute the histogram bin of the local binary pattern at each pixel.

    The pattern's code is ``Σ_p 2^p [g_p ≥ g_c]``, where ``g_c`` is the pixel and ``g_p`` are P bilinear samples on a
    circle around it. ``mapping`` converts the code to a bin. Pixels whose circle exceeds the image bounds are omitted.

    Args:
        images: ``(..., C, H, W)``, ``uint8`` or floating point.
        points: The number of samples on the circle, P.
        radius: The radius of the circle in pixels, R.
        mapping: ``none``, ``u2``, ``ri``, ``riu2`` or ``fourier``, as in ``lbp_histogram``. ``fourier`` returns the
            ``u2`` bin.

    Returns:
        int64 bin indices ``(..., C, H - 2 ⌈R⌉, W - 2 ⌈R⌉)``.
    """
    check_lbp_options(points, radius, mapping)
    check_images(images, 2 * math.ceil(radius) + 1)
    counter = PatternCounter(points, radius, mapping)

    def compute_block_bins(planes: Tensor) -> Tensor:
        bin_table = counter.get_bin_table(planes)
        return bin_table[counter.compute_labels(scale_to_8bit_range(planes)).long()]

    return in_blocks(compute_block_bins, images.detach(), item_dims=2)


def lbp_histogram(
    images: Tensor,
    points: int = 8,
    radius: float = 1,
    mapping: LBPMapping = "u2",
    soft: bool = False,
    temperature: float | Tensor = DEFAULT_TEMPERATURE,
    window: int | None = None,
    stride: int | None = None,
    padding: Padding = 0,
    padding_mode: PaddingMode = "reflect",
    mask: Tensor | None = None,
) -> Tensor:
    """Compute the normalized histogram of the local binary patterns of each channel.

    A pattern's code is ``Σ_p 2^p [g_p ≥ g_c]``, where ``g_c`` is the center pixel and ``g_p`` are P bilinear samples on
    a circle around it. Pixels whose circle exceeds the image bounds are omitted. A histogram is NaN if its image or
    window contains a NaN or infinite pixel.

    The exact histogram has a surrogate gradient: the sum over the bits of the gradient with that bit soft and the
    other bits exact.

    Args:
        images: ``(..., C, H, W)``, ``uint8`` or floating point.
        points: The number of samples on the circle, P.
        radius: The radius of the circle in pixels, R.
        mapping: ``none`` (2^P bins), ``u2`` (uniform), ``ri`` (rotation invariant), ``riu2`` (both), or ``fourier``
            (the magnitudes of the ``u2`` histogram's DFT over rotations).
        soft: Whether to replace each bit with ``sigmoid((g_p - g_c) / temperature)``.
        temperature: The width of the sigmoid, on the intensity scale where white is 1.
        window: If set, the size of square windows, with one histogram per window. With 1, each histogram is one-hot.
        stride: The distance in pixels between adjacent windows. The default is ``window``, which has no overlap.
        padding: The number of pixels added to each edge, ``"valid"`` or ``"same"``, as in a ``Conv2d`` with kernel
            size ``window + 2 ⌈R⌉``.
        padding_mode: ``"zeros"``, ``"reflect"``, ``"replicate"`` or ``"circular"``, as in ``Conv2d``.
        mask: ``(..., 1, H, W)`` booleans or weights. The weight of a pattern is the minimum weight of the pixels that
            it reads. A histogram with no pattern inside the mask is all zeros.

    Returns:
        ``(..., C, bins)``, or ``(..., C * bins, H', W')`` if ``window`` is set.
    """
    check_lbp_options(points, radius, mapping)
    check_positive(temperature=temperature)
    check_window(window, stride)
    check_padding(padding, padding_mode)
    kernel_size = (window or 1) + 2 * math.ceil(radius)
    check_images(images, get_min_input_size(kernel_size, get_padding_width(padding, kernel_size)))

    def compute_block_histograms(planes: Tensor, block_mask: Tensor | None = None) -> Tensor:
        padded_planes = pad_for_kernel(
            scale_to_8bit_range(zero_background(planes, block_mask)), kernel_size, padding, padding_mode
        )
        weights = None
        if block_mask is not None:
            # Zero padding has the weight of the adjacent image pixels.
            mask_padding_mode = "replicate" if padding_mode == "zeros" else padding_mode
            weights = pad_for_kernel(convert_mask_to_weights(block_mask), kernel_size, padding, mask_padding_mode)
        return compute_plane_histograms(
            padded_planes, points, radius, mapping, soft, temperature * _UINT8_MAX, window, stride, weights
        )

    histograms = in_blocks(
        compute_block_histograms,
        images,
        item_dims=2,
        block_element_count=_BLOCK_ELEMENT_COUNT,
        mask=check_mask(mask, images),
    )
    return narrow_like(histograms if window is None else histograms.flatten(-4, -3), images)


def compute_plane_histograms(
    planes: Tensor,
    point_count: int = 8,
    radius: float = 1,
    mapping: LBPMapping = "u2",
    soft: bool = False,
    temperature: float | Tensor = DEFAULT_TEMPERATURE * _UINT8_MAX,
    window: int | None = None,
    stride: int | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """Compute ``lbp_histogram`` of unvalidated ``planes`` ``(N, H, W)`` as ``(N, bins)`` or ``(N, bins, H', W')``.

    ``planes`` can have any intensity scale, and ``temperature`` is on the same scale. Ties are exact for integer values
    below 2²⁴ on the 3×3 circle, and below 2¹⁶ on other circles. ``mask`` has the shape of ``planes``, and comes from
    ``convert_mask_to_weights``.
    """
    output_shape = [planes.shape[0], count_lbp_bins(point_count, mapping)]
    stride = stride or window
    if window is not None and stride is not None:
        kernel_size = window + 2 * math.ceil(radius)
        output_shape += [(size - kernel_size) // stride + 1 for size in planes.shape[1:]]
    return run_size_specific(
        _compute_histograms,
        output_shape,
        planes,
        point_count=point_count,
        radius=radius,
        mapping=mapping,
        soft=soft,
        temperature=temperature,
        window=window,
        stride=stride,
        mask=mask,
    )


def _compute_histograms(
    planes: Tensor,
    point_count: int,
    radius: float,
    mapping: LBPMapping,
    soft: bool,
    temperature: float | Tensor,
    window: int | None,
    stride: int | None,
    mask: Tensor | None,
) -> Tensor:
    # Each window is a union of square cells, so every pixel is counted only once.
    cell_size = None if window is None or stride is None else math.gcd(window, stride)
    counter = PatternCounter(point_count, radius, mapping, temperature, cell_size)
    _check_histogram_cost(counter, planes, soft, window)

    counts = counter.compute_soft_counts(planes, mask) if soft else counter.compute_exact_counts(planes, mask)
    if window is not None and stride is not None and cell_size is not None:
        counts = F.avg_pool2d(counts.movedim(-1, 1), window // cell_size, stride // cell_size).movedim(1, -1)

    margin = math.ceil(radius)
    # A comparison with NaN is false, so the counts are finite. The divisor propagates NaN instead.
    nan_offsets = _compute_nan_offsets(planes, margin, window, stride)
    if mask is not None:
        histograms = compute_safe_ratio(counts, counts.sum(-1, keepdim=True) + nan_offsets)
    elif cell_size is not None:
        histograms = counts / (cell_size**2 + nan_offsets)
    else:
        height, width = planes.shape[1:]
        interior_pixel_count = (height - 2 * margin) * (width - 2 * margin)
        histograms = counts / (interior_pixel_count + nan_offsets)
    if mapping == "fourier":
        histograms = _compute_rotation_spectrum(histograms, point_count)
    if window is None:
        # Each plane is a single cell, so the row and column dimensions have length 1.
        return histograms[:, 0, 0]
    return histograms.movedim(-1, 1)


def _compute_nan_offsets(planes: Tensor, margin: int, window: int | None, stride: int | None) -> Tensor | int:
    """Return ``(N, rows, columns, 1)``: NaN for a window or plane with a NaN or infinite pixel, and otherwise 0."""
    if not planes.is_floating_point():
        return 0
    pixels = planes.detach()
    if window is None or stride is None:
        sums = pixels.sum((1, 2), keepdim=True)
    else:
        window_size = window + 2 * margin
        sums = pixels.unfold(1, window_size, stride).sum(-1).unfold(2, window_size, stride).sum(-1)
    return sums[..., None] * 0


def _check_histogram_cost(counter: PatternCounter, planes: Tensor, soft: bool, window: int | None) -> None:
    """Raise ``InputError`` if the histograms exceed ``MAX_MAP_VALUES`` or ``MAX_SOFT_TABLE_POINTS``."""
    if counter.cell_size is not None:
        height, width = planes.shape[1:]
        value_count = height * width // counter.cell_size**2 * counter.bin_count
        if value_count > MAX_MAP_VALUES:
            raise InputError(
                f"window={window} with {counter.bin_count:,} bins needs {value_count:,} values per channel, which "
                f"exceeds the limit of {MAX_MAP_VALUES:,}. Use fewer bins or windows."
            )
    if soft and counter.uses_codes and counter.points > MAX_SOFT_TABLE_POINTS:
        raise InputError(
            f"soft=True with mapping={counter.mapping!r} requires points <= {MAX_SOFT_TABLE_POINTS}, "
            f"got points={counter.points}."
        )


def _compute_rotation_spectrum(u2_histograms: Tensor, point_count: int) -> Tensor:
    """Return ``|DFT|`` over rotations for each number of set bits, then the all-zero, all-one and non-uniform bins."""
    rotation_bins = u2_histograms[..., 1:-2].unflatten(-1, (point_count - 1, 1, point_count))
    cosines, sines = get_constant_tensor(
        build_circular_dft_matrix, point_count // 2, point_count, like=u2_histograms
    ).chunk(2)
    magnitudes = modulus((rotation_bins * cosines).sum(-1), (rotation_bins * sines).sum(-1))
    # Where equal counts cancel, the remainder is rounding error, which must not set the direction of the gradient.
    dc_magnitudes = magnitudes[..., :1]
    magnitudes = magnitudes * (magnitudes > _RELATIVE_MAGNITUDE_TOLERANCE * dc_magnitudes)
    all_zero_bin = u2_histograms[..., :1]
    all_one_and_nonuniform_bins = u2_histograms[..., -2:]
    return torch.cat([magnitudes.flatten(-2), all_zero_bin, all_one_and_nonuniform_bins], dim=-1)
