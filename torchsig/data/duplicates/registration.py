"""Estimating the affine transform between two thumbnails from their keypoints."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from torchsig.data.duplicates.keypoints import Keypoints
from torchsig.data.duplicates.summaries import THUMBNAIL_SIZE

# The number of most similar keypoint matches that are tried as a transform.
_HYPOTHESIS_COUNT = 12
_MIN_MATCH_SIMILARITY = 0.6
# The maximum relative difference between the rotation and scale of a match and those of a hypothesis.
_AXIS_TOLERANCE = 0.5
# The position tolerance of a hypothesis in pixels, and its increase for each pixel of distance from the hypothesis.
_POSITION_TOLERANCE = 1.5
_DISTANCE_TOLERANCE = 0.25
# The residual in pixels at which a match has half its weight, in each iteration of reweighted least squares.
_RESIDUAL_SCALES = (4.0, 2.5, 1.5, 1.0)
# The damping of an iteration in squared pixels, which keeps the fit of a few collinear matches near a similarity.
_DAMPING = 20.0
_BIN_SIZE = 8


class Registration(NamedTuple):
    """The ``(P, 2, 3)`` affine ``transforms`` of centered pixel coordinates, and the matches that fit each."""

    transforms: Tensor
    inlier_counts: Tensor


def register_keypoints(keypoints: Keypoints, pairs: Tensor) -> list[Registration]:
    """Return the plausible transforms from the first to the second image of each of the ``(P, 2)`` ``pairs``."""
    fixed, moving = (Keypoints(*(values.index_select(0, indices) for values in keypoints)) for indices in pairs.T)
    similarities, matches = (fixed.descriptors @ moving.descriptors.mT).max(2)
    # A match implies the similarity `target = factor * source + offset`, where a reflection conjugates the source.
    is_reflection = fixed.is_mirrored != moving.is_mirrored.gather(1, matches)
    sources = torch.where(is_reflection, fixed.positions.conj(), fixed.positions)
    targets = moving.positions.gather(1, matches)
    factors = moving.axes.gather(1, matches) / torch.where(is_reflection, fixed.axes.conj(), fixed.axes)

    # These tensors are (P, hypothesis, match).
    hypotheses = similarities.topk(_HYPOTHESIS_COUNT).indices
    factor, source, target, reflection = (
        values.gather(1, hypotheses)[..., None] for values in (factors, sources, targets, is_reflection)
    )
    offsets = factor * (sources[:, None] - source)
    is_compatible = _compute_squared_modulus(factors[:, None] * factor.reciprocal() - 1) < _AXIS_TOLERANCE**2
    is_compatible &= (is_reflection[:, None] == reflection) & (similarities[:, None] > _MIN_MATCH_SIMILARITY)
    squared_tolerances = _POSITION_TOLERANCE**2 + _DISTANCE_TOLERANCE**2 * _compute_squared_modulus(offsets)
    is_inlier = is_compatible & (_compute_squared_modulus(targets[:, None] - target - offsets) < squared_tolerances)
    best_index = (torch.arange(len(pairs)), is_inlier.sum(2).argmax(1))

    transforms = _fit_similarities(sources, targets, factors, is_inlier[best_index])
    transforms[:, :, 1] *= torch.where(reflection[best_index], -1, 1)
    transforms, is_inlier = _refine_transforms(transforms, fixed.positions, targets, is_compatible[best_index])

    # In the frames of a fixed camera, a moving object can have more keypoints than the background.
    is_static = _compute_squared_modulus(targets - fixed.positions) < _POSITION_TOLERANCE**2
    identities = torch.eye(2, 3, dtype=torch.float32).expand_as(transforms)
    return [
        Registration(transforms, _count_inliers(fixed.positions, is_inlier)),
        Registration(identities, _count_inliers(fixed.positions, is_static & ~is_inlier)),
    ]


def warp_thumbnails(thumbnails: Tensor, transforms: Tensor) -> Tensor:
    """Sample float ``thumbnails`` at the transformed position of each pixel. Outside a thumbnail the value is 0."""
    coordinates = torch.arange(THUMBNAIL_SIZE, dtype=torch.float32) - (THUMBNAIL_SIZE - 1) / 2
    y, x = torch.meshgrid(coordinates, coordinates, indexing="ij")
    positions = transforms @ torch.stack([x, y, torch.ones_like(x)]).flatten(1)
    grid = (positions / (THUMBNAIL_SIZE / 2)).mT.unflatten(1, x.shape)
    warped = F.grid_sample(thumbnails[:, None], grid, padding_mode="border", align_corners=False)[:, 0]
    return warped * (positions.abs().amax(1) < THUMBNAIL_SIZE / 2).view_as(warped)


def _fit_similarities(sources: Tensor, targets: Tensor, factors: Tensor, is_inlier: Tensor) -> Tensor:
    """Return the ``(P, 2, 3)`` least-squares fits, in which each of ``factors`` counts as a segment of 1 pixel."""
    weights = is_inlier.float() / is_inlier.sum(1, keepdim=True)
    source_mean, target_mean = ((points * weights).sum(1, keepdim=True) for points in (sources, targets))
    covariances = ((targets - target_mean) * (sources - source_mean).conj() + factors) * weights
    variances = (_compute_squared_modulus(sources - source_mean) + 1) * weights
    factor = covariances.sum(1, keepdim=True) / variances.sum(1, keepdim=True)
    columns = torch.cat([factor, factor * 1j, target_mean - factor * source_mean], 1)
    return torch.view_as_real(columns).mT.nan_to_num(0)


def _refine_transforms(
    transforms: Tensor, sources: Tensor, targets: Tensor, is_compatible: Tensor
) -> tuple[Tensor, Tensor]:
    """Return affine transforms, which can shear and stretch, and their inliers, by reweighted least squares."""
    source_points = F.pad(torch.view_as_real(sources), (0, 1), value=1)
    target_points = torch.view_as_real(targets)
    damping = torch.tensor([_DAMPING, _DAMPING, 1e-3], dtype=torch.float32).diag()
    for residual_scale in _RESIDUAL_SCALES:
        residuals = target_points - source_points @ transforms.mT
        squared_residuals = residuals.square().sum(2)
        weights = is_compatible / (1 + (squared_residuals / residual_scale**2).square())
        weighted_points = (source_points * weights[..., None]).mT
        steps = torch.linalg.solve_ex(weighted_points @ source_points + damping, weighted_points @ residuals).result
        transforms = transforms + steps.mT
    return transforms, is_compatible & (squared_residuals < _POSITION_TOLERANCE**2)


def _count_inliers(positions: Tensor, is_inlier: Tensor) -> Tensor:
    """Count the bins that contain an inlier, since one blob can be a keypoint at several scales."""
    columns, rows = ((torch.view_as_real(positions) + THUMBNAIL_SIZE / 2) / _BIN_SIZE).long().unbind(2)
    bins_per_axis = THUMBNAIL_SIZE // _BIN_SIZE
    bin_counts = torch.zeros(len(positions), bins_per_axis**2, dtype=torch.int64)
    return bin_counts.scatter_add_(1, rows * bins_per_axis + columns, is_inlier.long()).count_nonzero(1)


def _compute_squared_modulus(values: Tensor) -> Tensor:
    return values.real.square() + values.imag.square()
