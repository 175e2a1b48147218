"""The 444-feature signatures of the Hermite and radial papers."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from torchsig.descriptors.base import Descriptor
from torchsig.errors import InputError
from torchsig.functional.color import compute_scaled_luma, scale_to_8bit_range
from torchsig.functional.lbp import DEFAULT_TEMPERATURE, compute_plane_histograms
from torchsig.functional.masks import convert_mask_to_weights, fill_background
from torchsig.functional.patterns import count_lbp_bins
from torchsig.functional.primitives.operators import can_run_kernels
from torchsig.functional.signature import BAND_COUNT, compute_signature_rings
from torchsig.functional.tensors import get_float_dtype, is_eager, requires_gradient

_RGB_WHITE_LEVEL = 255
# Luma is scaled by 1000, so that it is an exact integer for 8-bit input.
_LUMA_WHITE_LEVEL = 255_000
_LBP_POINT_COUNT = 8
_MIN_SIGMA = 0.5
_MAX_SIGMA = 64


class _Signature(Descriptor):
    """Ring sums and LBP histograms of R, G, B and gray. ``filter_scale`` is the Hermite filter's scale, or None."""

    block_element_count = 1 << 20

    def __init__(self, filter_scale: float | None, **options: Any) -> None:
        super().__init__(**options)
        self.filter_scale = filter_scale

    @property
    def feature_names(self) -> list[str]:
        feature_counts = {"sin": BAND_COUNT, "cos": BAND_COUNT, "lbp": count_lbp_bins(_LBP_POINT_COUNT, "u2")}
        names = []
        for channel in ("red", "green", "blue", "gray"):
            for feature_type, feature_count in feature_counts.items():
                names += [f"{channel}/{feature_type}/{index}" for index in range(feature_count)]
        return names

    def describe(self, images: Tensor, mask: Tensor | None = None) -> Tensor:
        use_inference_mode = is_eager(images) and not requires_gradient(images, mask)
        # In eager mode on a GPU, LBP codes are fastest to compute from integers.
        use_integers = use_inference_mode and images.dtype == torch.uint8 and not can_run_kernels(images)
        with torch.inference_mode() if use_inference_mode else nullcontext():
            dtype = get_float_dtype(images)
            rgb = scale_to_8bit_range(images).to(dtype, memory_format=torch.contiguous_format).contiguous()
            red, green, blue = rgb.split(1, dim=1)
            luma = compute_scaled_luma(red, green, blue)
            rgb_histograms = _compute_lbp_histograms(images if use_integers else rgb, _RGB_WHITE_LEVEL, mask)
            gray_histograms = _compute_lbp_histograms(luma.int() if use_integers else luma, _LUMA_WHITE_LEVEL, mask)
            # Release the luma plane before the FFT allocates its buffers.
            del luma
            ring_sums = compute_signature_rings(fill_background(rgb, mask), self.filter_scale)
        # Concatenating outside inference mode produces a tensor that later layers can save for their backward pass.
        histograms = torch.cat([rgb_histograms, gray_histograms], dim=1)
        return torch.cat([ring_sums, histograms], dim=-1).flatten(1)


def _compute_lbp_histograms(images: Tensor, white_level: int, mask: Tensor | None) -> Tensor:
    """Return the uniform LBP histograms ``(N, C, 59)`` of images ``(N, C, H, W)`` in the range 0 to ``white_level``."""
    weights = None if mask is None else convert_mask_to_weights(mask).expand(images.shape).flatten(0, 1)
    temperature = DEFAULT_TEMPERATURE * white_level
    histograms = compute_plane_histograms(images.flatten(0, 1), temperature=temperature, mask=weights)
    return torch.unflatten(histograms, 0, (-1, images.shape[1]))


class HermiteSignature(_Signature):
    """The signature of the Hermite paper: gray or RGB images ``(..., C, H, W)`` to ``(..., 444)``.

    Each of R, G, B and gray has 26 + 26 ring sums and a 59-bin LBP histogram. The rings pool the Fourier–Mellin
    magnitude of the Hermite (1, 1) coefficient. The rings cover the same frequencies, in cycles per pixel, at every
    image size. LBP is computed at the input resolution.

    Args:
        sigma: The scale of the Hermite filter in pixels, from 0.5 to 64.
    """

    def __init__(self, sigma: float = 2.0) -> None:
        if not _MIN_SIGMA <= sigma <= _MAX_SIGMA:
            raise InputError(f"sigma must be from {_MIN_SIGMA} to {_MAX_SIGMA} pixels, got {sigma}.")
        super().__init__(filter_scale=sigma, sigma=sigma)


class RadialSignature(_Signature):
    """The signature of the radial paper: gray or RGB images ``(..., C, H, W)`` to ``(..., 444)``.

    Equivalent to ``HermiteSignature`` without the Hermite filter.
    """

    def __init__(self) -> None:
        super().__init__(filter_scale=None)
