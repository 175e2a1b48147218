"""Keypoints of thumbnails, with descriptors that are invariant to rotation, reflection and contrast."""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from torchsig.data.duplicates.summaries import THUMBNAIL_SIZE, iterate_image_batches
from torchsig.types import Array

# The standard deviation in pixels of each level of the scale space, and its number of keypoints.
_SIGMAS = (1.1, 1.4, 1.8, 2.3)
_KEYPOINT_COUNTS = (20, 16, 12, 8)
KEYPOINT_COUNT = sum(_KEYPOINT_COUNTS)
# A descriptor contains the lowest angular harmonics of rings around its keypoint. Radii and margin are in sigmas.
_RING_RADII = (1.3, 2.6, 3.9, 5.2)
_ANGLE_COUNT = 12
_HARMONIC_COUNT = 5
_BORDER_MARGIN = 3
# A smaller curvature, in gray levels per squared pixel, is a rounding error.
_MIN_RESPONSE = 0.01
_BATCH_SIZE = 64
# The variance that is added before whitening, relative to the mean variance of the descriptors.
_WHITENING_REGULARIZATION = 0.1


class Keypoints(NamedTuple):
    """The K keypoints of each of N thumbnails. A point is the complex number x + iy, in pixels from the center.

    Args:
        positions: The ``(N, K)`` points.
        axes: The ``(N, K)`` complex vectors with the orientation of each keypoint, and its sigma as their length.
        is_mirrored: The ``(N, K)`` mask of the descriptors that were reflected to their canonical form.
        descriptors: The ``(N, K, D)`` unit vectors, which are zero if a thumbnail has too few keypoints.
    """

    positions: Tensor
    axes: Tensor
    is_mirrored: Tensor
    descriptors: Tensor


def detect_keypoints(thumbnails: Sequence[Array]) -> Keypoints:
    """Return the keypoints of ``thumbnails``, with descriptors that are whitened over all of them."""
    batches = [_detect_batch_keypoints(batch) for batch in iterate_image_batches(thumbnails, _BATCH_SIZE)]
    keypoints = Keypoints(*(torch.cat(values) for values in zip(*batches, strict=True)))
    del batches
    descriptors = keypoints.descriptors.flatten(0, 1)
    variances, directions = torch.linalg.eigh(descriptors.T @ descriptors)
    whitening = directions * (variances + _WHITENING_REGULARIZATION * variances.mean()).clamp(min=1e-6).rsqrt()
    for batch in keypoints.descriptors.split(_BATCH_SIZE):
        batch.copy_(F.normalize(batch @ whitening, dim=2))
    return keypoints


@cache
def _build_blur_matrix(sigma: float) -> Tensor:
    coordinates = torch.arange(THUMBNAIL_SIZE, dtype=torch.float32)
    distances = (coordinates[:, None] - coordinates).abs() / sigma
    # The truncation avoids subnormal numbers, which are slow.
    weights = torch.where(distances < 4, torch.exp(-distances.square() / 2), 0)
    return weights / weights.sum(1, keepdim=True)


def _detect_batch_keypoints(thumbnails: Tensor) -> Keypoints:
    positions, sigmas, rings = [], [], []
    ring_angles = torch.arange(_ANGLE_COUNT, dtype=torch.float32) * (2 * math.pi / _ANGLE_COUNT)
    ring_offsets = torch.polar(torch.tensor(_RING_RADII, dtype=torch.float32)[:, None], ring_angles).flatten()
    for sigma, keypoint_count in zip(_SIGMAS, _KEYPOINT_COUNTS, strict=True):
        blur_matrix = _build_blur_matrix(sigma)
        blurred = blur_matrix @ thumbnails @ blur_matrix.T
        level_positions, is_blob = _locate_blobs(blurred, keypoint_count, round(_BORDER_MARGIN * sigma))
        grid = torch.view_as_real(level_positions[..., None] + sigma * ring_offsets) / (THUMBNAIL_SIZE / 2)
        samples = F.grid_sample(blurred[:, None], grid, padding_mode="border", align_corners=False)[:, 0]
        rings.append((samples - samples.mean(2, keepdim=True)) * is_blob[..., None])
        positions.append(level_positions)
        sigmas.append(torch.full_like(is_blob, sigma, dtype=torch.float32))

    harmonics = torch.fft.rfft(torch.cat(rings, 1).unflatten(2, (-1, _ANGLE_COUNT)))[..., :_HARMONIC_COUNT]
    # The phase of the first harmonic defines the orientation, and the sign of the second defines the handedness.
    orientations = -harmonics[..., 1].sum(2).angle()
    phases = orientations[..., None, None] * torch.arange(_HARMONIC_COUNT)
    harmonics = harmonics * torch.complex(phases.cos(), phases.sin())
    is_mirrored = harmonics[..., 2].sum(2).imag < 0
    odd_parts = torch.where(is_mirrored, -1, 1)[..., None, None] * harmonics.imag[..., 1:]
    descriptors = F.normalize(torch.cat([harmonics.real, odd_parts], 3).flatten(2), dim=2)
    return Keypoints(torch.cat(positions, 1), torch.polar(torch.cat(sigmas, 1), orientations), is_mirrored, descriptors)


def _locate_blobs(blurred: Tensor, blob_count: int, margin: int) -> tuple[Tensor, Tensor]:
    """Return the ``(N, blob_count)`` positions of the strongest blobs, and the mask of those that exist."""
    blurred = blurred[:, margin - 2 : 2 - margin or None, margin - 2 : 2 - margin or None]
    doubled_centers = 2 * blurred[:, 1:-1, 1:-1]
    xx = blurred[:, 1:-1, 2:] + blurred[:, 1:-1, :-2] - doubled_centers
    yy = blurred[:, 2:, 1:-1] + blurred[:, :-2, 1:-1] - doubled_centers
    row_differences = blurred[:, 2:] - blurred[:, :-2]
    doubled_xy = (row_differences[:, :, 2:] - row_differences[:, :, :-2]) / 2
    # The smaller principal curvature is 0 at an edge, such as that of a field stop or of a rotated image's corner.
    responses = (xx + yy).abs_() - (xx - yy).square_().addcmul_(doubled_xy, doubled_xy).sqrt_()

    maxima = torch.maximum(responses[:, 1:], responses[:, :-1])
    maxima = torch.maximum(maxima[:, 1:], maxima[:, :-1])
    maxima = torch.maximum(maxima[:, :, 1:], maxima[:, :, :-1])
    maxima = torch.maximum(maxima[:, :, 1:], maxima[:, :, :-1])
    inner_responses = responses[:, 1:-1, 1:-1]
    strengths, indices = (inner_responses * (inner_responses == maxima)).flatten(1).topk(blob_count)
    rows, columns = indices // maxima.shape[2] + 1, indices % maxima.shape[2] + 1

    image_indices = torch.arange(len(blurred))[:, None]
    coordinates = []
    for integer_coordinates, row_step, column_step in ((columns, 0, 1), (rows, 1, 0)):
        # The vertex of a parabola through three responses is the subpixel position.
        preceding = responses[image_indices, rows - row_step, columns - column_step]
        following = responses[image_indices, rows + row_step, columns + column_step]
        offsets = ((following - preceding) / (4 * strengths - 2 * (following + preceding))).nan_to_num(0)
        coordinates.append(integer_coordinates + offsets.clamp(-0.5, 0.5) - (responses.shape[2] - 1) / 2)
    return torch.complex(*coordinates), strengths > _MIN_RESPONSE
