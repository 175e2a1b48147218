"""Attribution of a classifier's log-odds to the pixels of an image."""

from typing import NamedTuple, TypeGuard

import torch
from torch import Tensor
from torch.nn import functional as F

from torchsig.descriptors.base import Descriptor
from torchsig.descriptors.concat import get_descriptor_parts
from torchsig.descriptors.pooled import PooledDescriptor
from torchsig.errors import InputError
from torchsig.evaluation.occlusion import compute_occlusion_map
from torchsig.functional.grid import compute_weighted_mean, smooth_maps
from torchsig.functional.masks import check_mask, fill_background_same_dtype, zero_background
from torchsig.functional.tensors import check_images, compute_safe_ratio
from torchsig.heads.base import Head
from torchsig.model.classifier import Classifier
from torchsig.model.preprocess import Preprocess
from torchsig.model.small_regions import crop_small_regions, resize_regions

# The head's gradient is averaged over this many points on the line from the training mean to the image's features.
_INTEGRATION_STEPS = 8
# The finite-difference step, as a fraction of the local features' deviations from their mean.
_FINITE_DIFFERENCE_STEP = 0.05
# In grid steps. The receptive fields of adjacent grid points overlap, so the attribution between them is noisy.
_SMOOTHING_SIGMA = 0.8
# With fewer grid points in the region, the deviations from their mean give the entire map the same arbitrary sign.
_MIN_GRID_POINTS = 16
# A grid point is in the region if its mask coverage exceeds this fraction.
_MIN_COVERAGE = 0.1


class LocalEvidence(NamedTuple):
    """The attribution to the local features of a ``PooledDescriptor``.

    Attributes:
        maps: ``(D, h, w)``, the local features.
        log_odds: ``(D, h, w)``, the contribution of each value to the log-odds.
        coverage: ``(h, w)``, the mask coverage of each grid point.
    """

    maps: Tensor
    log_odds: Tensor
    coverage: Tensor


class Evidence(NamedTuple):
    """The attribution for an image.

    Attributes:
        heatmap: ``(H, W)``, or None if the image or region has too few grid points.
        part_features: The features of each part of the descriptor.
        local_evidence: The ``LocalEvidence`` of each part, or None for a part that does not pool local features.
    """

    heatmap: Tensor | None
    part_features: list[Tensor]
    local_evidence: list[LocalEvidence | None]


def evidence_map(
    classifier: Classifier, image: Tensor, mask: Tensor | None = None, target: str | None = None
) -> Tensor:
    """Compute each pixel's contribution to the log-odds of a class, relative to an average region of the same image.

    For ``HybridDescriptor``, the contribution is the gradient times each local feature's deviation from its mean over
    the image. For any other descriptor, or with a ``zoom``, it is measured by occluding about 170 patches, which is
    slower and has a lower resolution. Spatially uniform evidence, as in a homogeneous texture, gives small values.

    Args:
        classifier: A trained model in eval mode.
        image: A single input image of ``classifier``, with shape ``(C, H, W)``.
        mask: The region of interest, with shape ``(1, H, W)``. The default is the entire image.
        target: A name in ``classifier.classes``. The default is the predicted class.

    Returns:
        A map of shape ``(H', W')``, the size of the image after ``classifier.preprocess``. Positive values increase the
        log-odds of ``target``.

    Raises:
        InputError: If ``image`` is not a single image, if ``target`` is unknown, or if the image or region contains
            fewer than 16 points of a descriptor's grid of local features.
    """
    if image.ndim != 3:
        raise InputError(f"image must have shape (C, H, W), got {tuple(image.shape)}.")
    if target is not None and target not in classifier.classes:
        raise InputError(f"target must be in classifier.classes, such as {classifier.classes[0]!r}, got {target!r}.")
    with torch.no_grad():
        predicted_index = int(classifier.logits(image, mask).argmax())
        mask = check_mask(mask, image)
        preprocess = classifier.preprocess
        if mask is None:
            preprocessed_image, resized_mask = preprocess(image), None
        else:
            normalized_image = preprocess.normalise(fill_background_same_dtype(image, mask))
            preprocessed_image, resized_mask = resize_regions(normalized_image, mask, preprocess, preprocess.prepare)

    target_index = predicted_index if target is None else classifier.classes.index(target)
    heatmap = compute_evidence(classifier, preprocessed_image, resized_mask, target_index).heatmap
    if heatmap is None:
        parameter = "image" if mask is None else "mask"
        raise InputError(
            f"{parameter} is too small for an evidence map: it covers fewer than {_MIN_GRID_POINTS} points of the "
            f"descriptor's grid, at the preprocessed size {tuple(preprocessed_image.shape[1:])}."
        )
    return heatmap if mask is None else _restore_region_position(heatmap, mask, preprocess)


def _restore_region_position(heatmap: Tensor, mask: Tensor, preprocess: Preprocess) -> Tensor:
    """Move the ``heatmap`` of a small region from its crop to its position in the resized image."""
    crop = crop_small_regions(mask, preprocess.scale_mask(mask), preprocess)
    if crop is None or not crop.masks.any():
        return heatmap
    stored_heatmap = heatmap.new_zeros(mask.numel()).index_add(0, crop.pixel_indices.flatten(), heatmap.flatten())
    # Resizing averages the values, so the ratio of the region's areas restores their sum.
    weights = mask.to(heatmap.dtype)
    area_ratio = compute_safe_ratio(weights.sum(), preprocess.scale_mask(weights).sum())
    return preprocess.scale_mask(stored_heatmap.view(mask.shape))[0] * area_ratio


@torch.inference_mode(False)
@torch.no_grad()
def compute_evidence(classifier: Classifier, image: Tensor, mask: Tensor | None, target_index: int) -> Evidence:
    """Compute the evidence for the class ``target_index`` in a preprocessed ``image`` of shape ``(C, H, W)``."""
    check_images(image)
    head = classifier.head
    parts = get_descriptor_parts(classifier.descriptor)
    image_batch = image[None]
    part_features = [apply_descriptor(part, image_batch, mask)[0].float() for part in parts]
    part_sizes = [len(features) for features in part_features]
    all_features = torch.cat(part_features)
    part_gradients = _compute_path_gradient(head, all_features, target_index).split(part_sizes)
    part_distances = (all_features - head.mean).abs().split(part_sizes)

    local_evidence = [
        _compute_local_evidence(part, image, mask, gradients, distances) if is_pooled_descriptor(part) else None
        for part, gradients, distances in zip(parts, part_gradients, part_distances, strict=True)
    ]
    heatmap = all_features.new_zeros(image.shape[1:])
    occluded_parts = []
    for part, part_evidence in zip(parts, local_evidence, strict=True):
        # With a zoom, the grid is not aligned with the image.
        if part_evidence is not None and is_pooled_descriptor(part) and part.local.zoom == 1:
            if (part_evidence.coverage > _MIN_COVERAGE).sum() < _MIN_GRID_POINTS:
                return Evidence(None, part_features, local_evidence)
            heatmap += _upsample_evidence(part_evidence, image, mask)
        else:
            occluded_parts.append(part)

    def score_occluded_images(images: Tensor) -> Tensor:
        feature_blocks = [
            apply_descriptor(part, images, mask) if part in occluded_parts else features.expand(len(images), -1)
            for part, features in zip(parts, part_features, strict=True)
        ]
        return _compute_log_odds(head(torch.cat(feature_blocks, dim=1)), target_index)

    if occluded_parts:
        heatmap = heatmap + compute_occlusion_map(score_occluded_images, image, mask)
    return Evidence(heatmap, part_features, local_evidence)


def apply_descriptor(descriptor: Descriptor, images: Tensor, mask: Tensor | None) -> Tensor:
    """Call ``descriptor`` on ``images``, omitting a None ``mask`` since a custom ``forward`` may not accept it."""
    features: Tensor = descriptor(images) if mask is None else descriptor(images, mask)
    return features


def is_pooled_descriptor(descriptor: Descriptor) -> TypeGuard[PooledDescriptor]:
    """Return whether ``descriptor`` only pools ``LocalFeatures``. A subclass that overrides ``describe`` may not."""
    return type(descriptor).describe is PooledDescriptor.describe


def _compute_log_odds(logits: Tensor, target_index: int) -> Tensor:
    preceding_logits = logits[:, :target_index]
    following_logits = logits[:, target_index + 1 :]
    remaining_logits = torch.cat([preceding_logits, following_logits], dim=1)
    target_logits = logits[:, target_index]
    return target_logits - remaining_logits.logsumexp(1)


@torch.enable_grad()
def _compute_path_gradient(head: Head, features: Tensor, target_index: int) -> Tensor:
    """Average the log-odds gradient from the training mean to ``features``, where the gradient alone may saturate."""
    path_fractions = (torch.arange(_INTEGRATION_STEPS).to(features)[:, None] + 0.5) / _INTEGRATION_STEPS
    path = torch.lerp(head.mean.to(features), features, path_fractions).requires_grad_()
    (gradients,) = torch.autograd.grad(_compute_log_odds(head(path), target_index).sum(), path)
    return gradients.mean(0)


def _compute_local_evidence(
    descriptor: PooledDescriptor,
    image: Tensor,
    mask: Tensor | None,
    feature_gradients: Tensor,
    distances_from_mean: Tensor,
) -> LocalEvidence:
    """Backpropagate ``feature_gradients`` to the grid, and multiply by the local features' deviations."""
    has_mask = mask is not None
    masks = None if mask is None else mask[None]
    local_maps = descriptor.local.analyse(zero_background(descriptor.checked(image[None]), masks), masks)
    deviations = local_maps.maps - compute_weighted_mean(local_maps.maps, local_maps.coordinates.coverage)
    perturbed_maps = local_maps.maps - _FINITE_DIFFERENCE_STEP * deviations
    perturbed_features = descriptor.pool_local_maps(local_maps._replace(maps=perturbed_maps), has_mask)[0]
    with torch.enable_grad():
        maps = local_maps.maps.clone().requires_grad_()
        features = descriptor.pool_local_maps(local_maps._replace(maps=maps), has_mask)[0]

    # Every image has extreme values, such as a darkest pixel, that are not evidence. The change in a feature that is
    # attributed to the deviations is therefore limited to that feature's distance from the training mean.
    attributed_changes = (features - perturbed_features).abs() / _FINITE_DIFFERENCE_STEP
    scale_factors = torch.where(attributed_changes > distances_from_mean, distances_from_mean / attributed_changes, 1)
    (map_gradients,) = torch.autograd.grad(features, maps, feature_gradients * scale_factors)
    log_odds = map_gradients * deviations
    # Remove the batch axis, and the channel axis of the coverage.
    return LocalEvidence(maps=local_maps.maps[0], log_odds=log_odds[0], coverage=local_maps.coordinates.coverage[0, 0])


def _upsample_evidence(evidence: LocalEvidence, image: Tensor, mask: Tensor | None) -> Tensor:
    """Convert log-odds per grid point to log-odds per pixel of ``image``."""
    total_log_odds = evidence.log_odds.sum(0)
    grid_log_odds = smooth_maps(total_log_odds[None, None], _SMOOTHING_SIGMA)
    upsampled_log_odds: Tensor = F.interpolate(grid_log_odds, image.shape[1:], mode="bilinear")[0]
    heatmap = upsampled_log_odds * grid_log_odds.numel() / image[0].numel()
    return zero_background(heatmap, mask)[0]
