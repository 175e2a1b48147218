"""Occlusion sensitivity: attribution of a score to image regions without gradients."""

from collections.abc import Callable

import torch
from torch import Tensor

# A square image has STRIDES_PER_AXIS + 1 patches along each axis.
STRIDES_PER_AXIS = 12
_MAX_BATCH_ELEMENTS = 1 << 21


@torch.no_grad()
def compute_occlusion_map(score_fn: Callable[[Tensor], Tensor], image: Tensor, mask: Tensor | None = None) -> Tensor:
    """Measure the decrease of a score when each patch is replaced by the image's mean color.

    There are about 170 overlapping square patches. Their borders are tapered, so that they add no edges to the image.

    Args:
        score_fn: A function from images ``(N, C, H, W)`` with the dtype of ``image`` to scores ``(N,)``.
        image: ``(C, H, W)``, ``uint8`` or floating point.
        mask: ``(1, H, W)``, the region of interest. The default is the entire image.

    Returns:
        ``(H, W)``. Each patch's decrease is divided by its area, and each pixel is the weighted mean over its patches.
    """
    float_image = image.float()
    pixel_weights = torch.ones_like(float_image[0]) if mask is None else mask[0].float()
    mean_color = (float_image * pixel_weights).sum((1, 2), keepdim=True) / pixel_weights.sum().clamp(min=1e-6)
    height, width = pixel_weights.shape
    stride = (height * width) ** 0.5 / STRIDES_PER_AXIS
    row_windows = _build_tapered_windows(height, stride).to(float_image)
    column_windows = _build_tapered_windows(width, stride).to(float_image)

    def occlude_patch(patch_index: int) -> Tensor:
        row, column = divmod(patch_index, len(column_windows))
        patch_weights = torch.outer(row_windows[row], column_windows[column])
        occluded_image = float_image.lerp(mean_color, patch_weights)
        if not image.is_floating_point():
            occluded_image = occluded_image.round()
        return occluded_image.to(image.dtype)

    patch_count = len(row_windows) * len(column_windows)
    batch_size = max(1, _MAX_BATCH_ELEMENTS // image.numel())
    score_batches = []
    for start in range(0, patch_count, batch_size):
        patch_indices = range(start, min(start + batch_size, patch_count))
        score_batches.append(score_fn(torch.stack([occlude_patch(index) for index in patch_indices])))

    score_decreases = (score_fn(image[None]) - torch.cat(score_batches)).view(len(row_windows), -1)
    patch_areas = (row_windows @ pixel_weights @ column_windows.T).clamp(min=1)
    decreases_per_pixel = (score_decreases / patch_areas).to(float_image)
    row_weights = row_windows / row_windows.sum(0)
    column_weights = column_windows / column_windows.sum(0)
    return row_weights.T @ decreases_per_pixel @ column_weights * pixel_weights


def _build_tapered_windows(length: int, stride: float) -> Tensor:
    """Return ``(window_count, length)`` weights: 1 within a stride of the center, then a cosine taper over a stride."""
    stride_count = max(1, round(length / stride))
    distances = (torch.linspace(0, stride_count, length) - torch.arange(stride_count + 1)[:, None]).abs()
    return (1 + torch.cos(torch.pi * (distances - 1).clamp(0, 1))) / 2
