"""A cheap description of each image, in which images of one patient or video are close to each other."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from torchsig.data.groups.partitions import compute_group_means
from torchsig.types import Array

# Pixels are sampled on a grid of at most this size, so the cost does not depend on the image size.
GRID_SIZE = 24
LAYOUT_SIZE = 6
MAX_CHANNEL_COUNT = 8
QUANTILE_LEVELS = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
GRID_LAGS = (1, 4)
MAX_WHITENING_ROWS = 4096
# Half whitening: full whitening would amplify the sampling noise, and none would leave mostly brightness.
WHITENING_EXPONENT = 0.25
WHITENING_RIDGE = 0.1


def compute_appearance_features(images: Tensor) -> Array:
    """Return ``(N, D)`` features of ``(N, C, H, W)`` images: color quantiles, contrasts and a coarse layout."""
    image_count, _, height, width = images.shape
    rows, next_rows = _get_grid_indices(height)
    columns, next_columns = _get_grid_indices(width)
    pixels = images.numpy(force=True)
    grid_rows = pixels[:, :, rows]
    grid = _convert_to_opponent_channels(grid_rows.take(columns, -1))
    differences = [
        _convert_to_opponent_channels(grid_rows.take(next_columns, -1)) - grid,
        _convert_to_opponent_channels(pixels[:, :, next_rows].take(columns, -1)) - grid,
    ]
    for lag in GRID_LAGS:
        differences += [np.roll(grid, lag, -1) - grid, np.roll(grid, lag, -2) - grid]
    magnitudes = np.stack([np.abs(difference).mean((2, 3)) for difference in differences], -1)
    contrasts = np.sqrt(magnitudes[..., ::2] + magnitudes[..., 1::2])

    sorted_values = np.sort(grid.reshape(image_count, grid.shape[1], -1))
    quantiles = sorted_values[..., (QUANTILE_LEVELS * sorted_values.shape[-1]).astype(int)]
    layout = adaptive_avg_pool2d(torch.from_numpy(grid[:, :1]), LAYOUT_SIZE).numpy()
    parts = [part.reshape(image_count, -1) for part in (quantiles, contrasts, layout)]
    return np.asarray(np.nan_to_num(np.concatenate(parts, 1), posinf=0, neginf=0))


def embed_features(features: Array, labels: Array) -> list[Array]:
    """Return two embeddings of ``features``: color and texture, and the layout regardless of exposure.

    Crops of one specimen are close in the first embedding, and photographs of one part in the second.
    """
    statistics, layout = np.split(features.astype(np.float64), [-(LAYOUT_SIZE**2)], 1)
    layout -= layout.mean(1, keepdims=True)
    layout /= np.linalg.norm(layout, axis=1, keepdims=True).clip(np.finfo(np.float32).tiny)
    return [_whiten_within_classes(statistics, labels), _whiten_within_classes(layout, labels)]


def standardize_statistics(features: Array) -> Array:
    """Return the color and texture part of ``features``, with the variance 1 over all classes."""
    statistics = features[:, : -(LAYOUT_SIZE**2)].astype(np.float64)
    return _scale_deviations(statistics - statistics.mean(0), statistics)


def _get_grid_indices(length: int) -> tuple[Array, Array]:
    """Return evenly spaced indices below ``length``, and the index that follows each."""
    indices = np.linspace(0, max(length - 2, 0), np.clip(length - 1, 1, GRID_SIZE)).astype(np.int64)
    return indices, np.minimum(indices + 1, length - 1)


def _convert_to_opponent_channels(pixels: Array) -> Array:
    """Return the sum of the channels, followed by each channel's deviation from their mean."""
    channels = pixels.astype(np.float32)
    if channels.shape[1] > MAX_CHANNEL_COUNT:
        channels = np.stack([band.mean(1) for band in np.array_split(channels, MAX_CHANNEL_COUNT, 1)], 1)
    total = channels.sum(1, keepdims=True)
    # The last deviation follows from the others.
    return np.concatenate([total, channels.shape[1] * channels[:, :-1] - total], 1)


def _scale_deviations(deviations: Array, features: Array) -> Array:
    # The lower bound keeps the rounding errors of a constant feature from becoming a signal.
    min_scales = (np.finfo(np.float32).eps * np.abs(features).max(0)).clip(1e-30)
    return np.asarray(deviations / np.maximum(deviations.std(0), min_scales))


def _whiten_within_classes(features: Array, labels: Array) -> Array:
    centered = _scale_deviations(features - compute_group_means(features, labels)[labels], features)
    sample = centered[:: 1 + len(centered) // MAX_WHITENING_ROWS]
    variances, axes = np.linalg.eigh(sample.T @ sample / len(sample))
    return np.asarray(centered @ (axes / (variances + WHITENING_RIDGE) ** WHITENING_EXPONENT), np.float32)
