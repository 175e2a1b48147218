"""Padding, one-dimensional filtering and separable resampling of planes."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from torchsig.errors import InputError
from torchsig.functional.primitives.bases import get_constant_tensor
from torchsig.functional.primitives.operators import dispatch_linear_kernel, register_operator
from torchsig.functional.tensors import compute_exact_bmm, compute_exact_matmul
from torchsig.kernels.cpu.arrays import build_padding_indices, count_blocks

Padding = int | Literal["same", "valid"]
PaddingMode = Literal["zeros", "reflect", "replicate", "circular"]

# The number of float32 lanes in a 512-bit register.
_LANE_COUNT = 16


def get_padding_width(padding: Padding, kernel_size: int) -> int:
    """Return the number of pixels to add at each edge. ``"same"`` centers window 0 on pixel 0, at any stride."""
    if padding == "same":
        return kernel_size // 2
    if padding == "valid":
        return 0
    if isinstance(padding, str) or padding < 0:
        raise InputError(f"padding must be 'same', 'valid' or a non-negative integer, got {padding!r}.")
    return padding


def get_min_input_size(kernel_size: int, padding_width: int) -> int:
    """Return the smallest height or width that contains one window after padding by ``padding_width``."""
    return max(1, kernel_size - 2 * padding_width)


def pad_planes(planes: Tensor, padding_width: int, padding_mode: PaddingMode) -> Tensor:
    """Pad all four edges of ``planes`` ``(N, H, W)`` as ``Conv2d`` does, but without a limit on ``padding_width``."""
    if padding_width == 0:
        return planes
    _, height, width = planes.shape
    if padding_mode in ("reflect", "circular") and padding_width >= min(height, width):
        row_indices = get_constant_tensor(build_padding_indices, height, padding_width, padding_mode, like=planes)
        column_indices = get_constant_tensor(build_padding_indices, width, padding_width, padding_mode, like=planes)
        return planes.index_select(1, row_indices).index_select(2, column_indices)
    torch_mode = "constant" if padding_mode == "zeros" else padding_mode
    padded_images = F.pad(planes[:, None], (padding_width,) * 4, mode=torch_mode)
    return padded_images[:, 0]


def pad_for_kernel(planes: Tensor, kernel_size: int, padding: Padding, padding_mode: PaddingMode) -> Tensor:
    """Pad ``planes`` ``(N, H, W)`` for a window of ``kernel_size``.

    With ``padding="same"`` and an even ``kernel_size``, the top and left padding is one pixel narrower, which
    preserves the size.
    """
    padded_planes = pad_planes(planes, get_padding_width(padding, kernel_size), padding_mode)
    return padded_planes[:, 1:, 1:] if padding == "same" and kernel_size % 2 == 0 else padded_planes


def filter_columns(planes: Tensor, taps: Tensor, stride: int = 1) -> Tensor:
    """Correlate each column of ``planes`` ``(N, H, W)`` with ``taps`` ``(K,)``, without padding."""
    if planes.is_cuda:
        return filter_rows(planes.mT, taps, stride).mT
    if not _is_cpu_float32(planes):
        return F.conv2d(planes[:, None], taps.view(1, 1, -1, 1), stride=(stride, 1))[:, 0]
    # Viewing adjacent columns as channels-last channels fills the SIMD lanes without a copy.
    plane_count, height, width = planes.shape
    channel_count = _LANE_COUNT if width % _LANE_COUNT == 0 else width
    channels = planes.reshape(plane_count, height, width // channel_count, channel_count).permute(0, 3, 1, 2)
    weight = taps.view(1, 1, -1, 1).expand(channel_count, 1, -1, 1)
    filtered_planes = F.conv2d(channels, weight, stride=(stride, 1), groups=channel_count)
    return filtered_planes.permute(0, 2, 3, 1).flatten(2)


def filter_rows(planes: Tensor, taps: Tensor, stride: int = 1) -> Tensor:
    """Correlate each row of ``planes`` ``(N, H, W)`` with ``taps`` ``(K,)``, without padding."""
    plane_count, height, width = planes.shape
    if planes.is_cuda:
        # With rows as channels, torch uses its native depthwise kernel. cuDNN's is slower, and rounds to TF32.
        weight = taps.expand(height, 1, 1, -1).contiguous()
        row_channels = planes.contiguous()[:, :, None]
        return F.conv2d(row_channels, weight, stride=(1, stride), groups=height)[:, :, 0]
    if not _is_cpu_float32(planes):
        return F.conv2d(planes[:, None], taps.view(1, 1, 1, -1), stride=(1, stride))[:, 0]

    # Each block of `_LANE_COUNT` pixels is viewed as channels. The filter becomes a banded matrix that maps
    # `window_blocks` input blocks to one output block.
    kernel_size = taps.shape[0]
    output_width = (width - kernel_size) // stride + 1
    window_blocks = count_blocks((_LANE_COUNT - 1) * stride + kernel_size, _LANE_COUNT)
    block_count = (output_width - 1) // _LANE_COUNT * stride + window_blocks
    if block_count * _LANE_COUNT != width:
        planes = F.pad(planes, (0, block_count * _LANE_COUNT - width))
    # The taps repeat with a period of `window_width + stride`, so each matrix row is shifted by `stride`.
    window_width = window_blocks * _LANE_COUNT
    repeated_taps = F.pad(taps, (0, window_width + stride - kernel_size)).repeat(_LANE_COUNT)
    banded_matrix = repeated_taps[: _LANE_COUNT * window_width].view(_LANE_COUNT, 1, window_blocks, _LANE_COUNT)
    channels = planes.reshape(plane_count, height, block_count, _LANE_COUNT).permute(0, 3, 1, 2)
    filtered_planes = F.conv2d(channels, banded_matrix.permute(0, 3, 1, 2), stride=(1, stride))
    return filtered_planes.permute(0, 2, 3, 1).flatten(2)[..., :output_width]


def resample_planes(planes: Tensor, vertical_matrix: Tensor, horizontal_matrix: Tensor) -> Tensor:
    """Return ``vertical @ planes @ horizontal.T`` for floating-point ``(..., H, W)`` and constant banded matrices."""
    output_height, output_width = vertical_matrix.shape[0], horizontal_matrix.shape[0]

    def run_reference(inputs: Tensor) -> Tensor:
        rows = compute_exact_matmul(inputs.flatten(0, -2), horizontal_matrix.T).view(-1, inputs.shape[-2], output_width)
        output = compute_exact_bmm(vertical_matrix.expand(rows.shape[0], -1, -1), rows)
        return output.view(*inputs.shape[:-2], output_height, output_width)

    return dispatch_linear_kernel(
        planes,
        run_reference,
        lambda inputs: _run_banded_kernel(inputs, vertical_matrix, horizontal_matrix),
        lambda grad_output: _run_banded_kernel(grad_output, vertical_matrix.T, horizontal_matrix.T),
    )


@register_operator("banded", "compute_banded_product")
def _run_banded_kernel(planes: Tensor, vertical_matrix: Tensor, horizontal_matrix: Tensor) -> Tensor:
    return planes.new_empty(*planes.shape[:-2], vertical_matrix.shape[0], horizontal_matrix.shape[0])


def _is_cpu_float32(planes: Tensor) -> bool:
    return planes.is_cpu and planes.dtype == torch.float32
