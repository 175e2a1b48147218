"""Perceptual hashes that are invariant to recompression, resizing, flips, 90° rotations and bit depth.

Checkpoints store these hashes, so their values must not change.
"""

import torch
from torch import Tensor

from torchsig.types import Array

# The number of DCT frequencies per axis. Higher frequencies are lost in a small JPEG, and fewer frequencies do not
# distinguish regular textures.
FREQUENCY_COUNT = 14
HASH_SIZE = FREQUENCY_COUNT**2
# The number of quantization levels per unit of compressed magnitude.
_QUANTIZATION_SCALE = 48
# Above this multiple of the median magnitude, the compression is logarithmic instead of saturating. Such coefficients
# encode a periodic pattern, such as stripes, which duplicates must also have in common.
_DOMINANT_MAGNITUDE_RATIO = 50
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)
# The lower bound of the median magnitude, relative to the maximum magnitude.
_MIN_RELATIVE_MEDIAN = 1e-4
# An image is constant unless its maximum magnitude exceeds this fraction of its mean intensity.
_MIN_RELATIVE_CONTRAST = 1e-6
# The weights of the two terms of the magnitude compression.
_SATURATING_WEIGHT = 2
_LOGARITHMIC_WEIGHT = 1.5


def compute_gray_images(images: Tensor) -> Tensor:
    """Return the ``(N, H, W)`` finite ``float32`` luma of ``(N, 3, H, W)`` images, or the mean of other channels."""
    channel_count = images.shape[1]
    channel_weights = _LUMA_WEIGHTS if channel_count == 3 else [1 / channel_count] * channel_count
    weights = torch.tensor(channel_weights, dtype=torch.float32)
    gray_images = torch.empty(len(images), *images.shape[2:], dtype=torch.float32)
    for image, gray_image in zip(images.cpu(), gray_images, strict=True):
        torch.mm(weights[None], image.flatten(1).float(), out=gray_image.view(1, -1))
    return gray_images.nan_to_num_(0, 0, 0) if images.is_floating_point() else gray_images


def compute_perceptual_hashes(gray_images: Tensor) -> Array:
    """Return the ``(N, HASH_SIZE)`` ``uint8`` hashes of ``(N, H, W)`` images. A constant image hashes to zero.

    A hash contains the magnitudes of the lowest DCT coefficients, which saturate above their median. A flip changes
    only the signs of the coefficients. A 90° rotation also swaps the coefficients (u, v) and (v, u), so each such pair
    is sorted. The signs encode spatial positions, so an image cannot be reconstructed from its hash.
    """
    height, width = gray_images.shape[1:]
    means = gray_images.mean((1, 2), keepdim=True)

    frequencies = torch.arange(FREQUENCY_COUNT, dtype=torch.float32)
    vertical_basis = _build_dct_basis(frequencies, height)
    horizontal_basis = _build_dct_basis(frequencies, width)
    centered_rows = [vertical_basis @ (image - mean) for image, mean in zip(gray_images, means, strict=True)]
    coefficients = torch.stack(centered_rows) @ horizontal_basis.T
    # With sqrt(frequency) as the weight, shading does not dominate detail, and noise does not dominate shape.
    magnitudes = coefficients.abs() * torch.hypot(frequencies[:, None], frequencies).sqrt()

    # Most coefficients of a noise-free, symmetric image are rounding errors, so the median has a lower bound.
    max_magnitudes = magnitudes.amax((1, 2), keepdim=True)
    medians = magnitudes.flatten(1).median(1).values[:, None, None].maximum(_MIN_RELATIVE_MEDIAN * max_magnitudes)
    pair_maxima = torch.maximum(magnitudes, magnitudes.mT).triu()
    pair_minima = torch.minimum(magnitudes, magnitudes.mT).tril(-1)
    sorted_magnitudes = pair_maxima + pair_minima
    saturating_term = _SATURATING_WEIGHT * sorted_magnitudes / (sorted_magnitudes + medians)
    dominance_ratios = sorted_magnitudes / (_DOMINANT_MAGNITUDE_RATIO * medians)
    logarithmic_term = _LOGARITHMIC_WEIGHT * dominance_ratios.clamp(min=1).log()
    has_contrast = max_magnitudes > _MIN_RELATIVE_CONTRAST * means.abs()
    compressed_magnitudes = torch.where(has_contrast, saturating_term + logarithmic_term, 0)
    return (compressed_magnitudes * _QUANTIZATION_SCALE).round().clamp(max=255).byte().flatten(1).numpy()


def embed_hashes(hashes: Array) -> Tensor:
    """Map ``hashes`` to float points whose Euclidean distance is the RMS difference of the dequantized hashes."""
    return (torch.from_numpy(hashes).float() / _QUANTIZATION_SCALE - 1) / FREQUENCY_COUNT


def _build_dct_basis(frequencies: Tensor, length: int) -> Tensor:
    pixel_centers = torch.arange(length).float() + 0.5
    return torch.cos(frequencies[:, None] * pixel_centers * torch.pi / length) / length
