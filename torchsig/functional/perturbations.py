"""Label-preserving image transforms that simulate a different camera, stain or magnification."""

import io
import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from torchsig.functional.local import apply_transform_in_strips
from torchsig.functional.samples import MaskedBatch
from torchsig.functional.tensors import as_float, get_float_dtype

_PERTURBATIONS = ("rescale", "rotate", "compress")
_UINT8_MAX = 255
# The upper bound is exclusive.
_JPEG_QUALITY_RANGE = (40, 80)
# The bounds of uniform distributions that are symmetric about zero.
_MAX_LOG_ZOOM = 0.3
_MAX_LOG_EXPOSURE = 0.3
# The standard deviations of normal distributions with zero mean.
_LOG_TINT_SIGMA = 0.04
_LOG_GAMMA_SIGMA = 0.17
# The lower bound of the warped mask where it is a divisor.
_MIN_MASK_WEIGHT = 1e-6


def rotate_images(images: Tensor, radians: float, zoom: float = 1.0) -> Tensor:
    """Rotate and magnify ``images`` ``(N, C, H, W)`` about the center, bilinearly and with reflection padding."""
    pixels = as_float(images)
    aspect_ratio = images.shape[-2] / images.shape[-1]
    cosine = math.cos(radians) / zoom
    sine = math.sin(radians) / zoom
    matrix = pixels.new_tensor([[cosine, -sine * aspect_ratio, 0], [sine / aspect_ratio, cosine, 0]])
    grid = F.affine_grid(matrix.expand(len(pixels), 2, 3), list(pixels.shape), align_corners=False)
    return F.grid_sample(pixels, grid, padding_mode="reflection", align_corners=False)


def adjust_exposure(images: Tensor, gains: Tensor | float, gamma: float = 1.0) -> Tensor:
    """Return ``gains * images ** gamma``, saturated at 1.

    ``images`` are clamped to [0, 1] first, and the clamping residual is added to the result.
    """
    pixels = as_float(images)
    clamped_pixels = pixels.clamp(0, 1)
    return (clamped_pixels**gamma * gains).clamp(max=1) + (pixels - clamped_pixels)


def apply_jpeg_compression(images: Tensor, quality: int) -> Tensor:
    """Encode and decode gray or RGB ``images`` ``(N, C, H, W)`` as JPEG with the given ``quality``.

    ``images`` are clamped to [0, 1] first, and the clamping residual is added to the result.
    """
    from PIL import Image

    pixels = as_float(images)
    # In-place operations limit peak memory to three float copies of a large image.
    quantized_pixels = pixels.clamp(0, 1).mul_(_UINT8_MAX).round_().byte()
    decoded_images = []
    for image in quantized_pixels.permute(0, 2, 3, 1).squeeze(3).cpu().numpy():
        buffer = io.BytesIO()
        Image.fromarray(image).save(buffer, "JPEG", quality=quality)
        decoded_images.append(np.atleast_3d(np.asarray(Image.open(buffer))))
    excess = pixels - pixels.clamp(0, 1)
    decoded_batch = torch.from_numpy(np.stack(decoded_images)).permute(0, 3, 1, 2)
    return decoded_batch.to(pixels).div_(_UINT8_MAX).add_(excess)


def perturb_batch(batch: MaskedBatch, is_rgb: bool, seed: int) -> MaskedBatch:
    """Randomly change the exposure of ``batch``, then rescale, rotate or compress it, as ``seed % 3`` selects."""
    generator = np.random.default_rng(seed)
    pixels = _randomize_exposure(batch.images, is_rgb, generator)
    perturbation = _PERTURBATIONS[seed % len(_PERTURBATIONS)]
    if perturbation == "compress":
        planes = pixels if is_rgb else pixels.flatten(0, 1)[:, None]
        quality = int(generator.integers(*_JPEG_QUALITY_RANGE))
        return MaskedBatch(apply_jpeg_compression(planes, quality).view_as(pixels), batch.mask)

    radians = generator.uniform(0, 2 * math.pi) if perturbation == "rotate" else 0.0
    zoom = math.exp(generator.uniform(-_MAX_LOG_ZOOM, _MAX_LOG_ZOOM)) if perturbation == "rescale" else 1.0
    if batch.mask is None:
        return MaskedBatch(rotate_images(pixels, radians, zoom), None)
    warped_mask = rotate_images(batch.mask.to(pixels), radians, zoom)
    warped_images = rotate_images(pixels * batch.mask, radians, zoom) / warped_mask.clamp(min=_MIN_MASK_WEIGHT)
    return MaskedBatch(warped_images, warped_mask)


def _randomize_exposure(images: Tensor, is_rgb: bool, generator: np.random.Generator) -> Tensor:
    log_exposure = generator.uniform(-_MAX_LOG_EXPOSURE, _MAX_LOG_EXPOSURE)
    # The tint is always drawn, so that subsequent draws do not depend on `is_rgb`.
    log_tint = generator.normal(0, _LOG_TINT_SIGMA, (3, 1, 1))
    gamma = math.exp(generator.normal(0, _LOG_GAMMA_SIGMA))
    log_gains = log_exposure + log_tint if is_rgb else np.full((1, 1, 1), log_exposure)
    gains = torch.from_numpy(np.exp(log_gains)).to(device=images.device, dtype=get_float_dtype(images))
    return apply_transform_in_strips(lambda strip: adjust_exposure(strip, gains, gamma), images)
