"""Descriptors of an object on a uniform background that are invariant to translation, rotation and scale."""

import math

import numpy as np
import torch
from torch import Tensor

from torchsig.descriptors.base import Descriptor
from torchsig.functional.canonical import center_and_scale_object, subtract_background
from torchsig.functional.fourier_mellin import check_mellin_orders, fourier_mellin
from torchsig.functional.gradients import attenuate_low_contrast_gradient
from torchsig.functional.moments import quaternion_moments
from torchsig.functional.primitives.bases import get_constant_tensor
from torchsig.functional.tensors import compute_safe_ratio
from torchsig.types import Array

CANONICAL_SIZE = 48
CANONICAL_EXTENT = 1.5
_MOMENT_RADIAL_ORDER = 4
_MOMENT_ANGULAR_ORDER = 6
# Normalized magnitudes well below this value are mostly resampling error, which a square root would amplify.
_NOISE_FLOOR = 2e-3


class FourierMellinDescriptor(Descriptor):
    """The square roots of each channel's Fourier–Mellin magnitudes, which do not depend on a centroid estimate.

    Maps gray or RGB images ``(..., C, H, W)`` to ``(..., out_features)``. The median color of the border is subtracted
    first, so the input should be an object on a uniform background. Features are named ``red/fourier_mellin/k/m``, for
    ``k`` from ``-p`` to ``p`` and ``m`` from 0 to ``q``. At ``m = 0``, negative ``k`` is omitted as a duplicate of
    positive ``k``. See ``torchsig.functional.fourier_mellin``.

    Args:
        radial_order: ``p``, the maximum of ``|k|``. At most 16.
        angular_order: ``q``, the maximum of ``m``. At most 16.
        denoise: Whether to remove salt-and-pepper noise with a 3×3 median filter first.
    """

    def __init__(self, radial_order: int = 3, angular_order: int = 4, denoise: bool = True) -> None:
        super().__init__(radial_order=radial_order, angular_order=angular_order, denoise=denoise)
        check_mellin_orders(radial_order, angular_order)
        self.radial_order = radial_order
        self.angular_order = angular_order
        self.denoise = denoise

    @property
    def feature_names(self) -> list[str]:
        order_pairs = [(k, 0) for k in range(self.radial_order + 1)]
        for k in range(-self.radial_order, self.radial_order + 1):
            order_pairs += [(k, m) for m in range(1, self.angular_order + 1)]
        return [f"{channel}/fourier_mellin/{k}/{m}" for channel in ("red", "green", "blue") for k, m in order_pairs]

    def describe(self, images: Tensor, mask: Tensor | None = None) -> Tensor:
        foreground = subtract_background(images, self.denoise, mask).foreground
        return self.describe_foreground(foreground)

    def describe_foreground(self, foreground: Tensor) -> Tensor:
        """Compute the features of images whose background is already subtracted.

        Args:
            foreground: Float images ``(N, 3, H, W)`` with a zero background.

        Returns:
            The features ``(N, out_features)``.
        """
        magnitudes = fourier_mellin(foreground, self.radial_order, self.angular_order)
        isotropic_magnitudes = magnitudes[..., self.radial_order :, 0]
        anisotropic_magnitudes = magnitudes[..., 1:].flatten(2)
        distinct_magnitudes = torch.cat([isotropic_magnitudes, anisotropic_magnitudes], dim=-1)
        return _compute_smooth_fourth_root(distinct_magnitudes.flatten(1).square())


class InvariantSignature(Descriptor):
    """Features of an object on a uniform background that are invariant to its position, rotation and size.

    Maps gray or RGB images ``(..., C, H, W)`` to ``(..., out_features)``. A 3×3 median filter removes impulse noise,
    and the border color is subtracted. The features of ``FourierMellinDescriptor`` are followed by ``√|Q|``, named
    ``moments/n/m``, for the quaternion moments up to order (4, 6) of the canonicalized, radially tapered object. Both
    blocks are contrast-invariant and have the same scale, so signatures can be compared by Euclidean distance.
    """

    def __init__(self) -> None:
        super().__init__()
        self.fourier_mellin = FourierMellinDescriptor()

    @property
    def feature_names(self) -> list[str]:
        angular_orders = range(-_MOMENT_ANGULAR_ORDER, _MOMENT_ANGULAR_ORDER + 1)
        moment_names = [f"moments/{n}/{m}" for n in range(_MOMENT_RADIAL_ORDER + 1) for m in angular_orders]
        return self.fourier_mellin.feature_names + moment_names

    @property
    def feature_blocks(self) -> list[int]:
        return [self.fourier_mellin.out_features, self.out_features - self.fourier_mellin.out_features]

    def describe(self, images: Tensor, mask: Tensor | None = None) -> Tensor:
        foreground = subtract_background(images, denoise=True, mask=mask).foreground
        canonical = center_and_scale_object(
            attenuate_low_contrast_gradient(foreground), CANONICAL_SIZE, CANONICAL_EXTENT
        )
        tapered_images = canonical * get_constant_tensor(_build_radial_taper, like=foreground)
        moments = quaternion_moments(tapered_images, _MOMENT_RADIAL_ORDER, _MOMENT_ANGULAR_ORDER)
        energies = moments.square().sum(-1).flatten(1)
        moment_features = _compute_smooth_fourth_root(compute_safe_ratio(energies, energies.sum(1, keepdim=True)))
        return torch.cat([self.fourier_mellin.describe_foreground(foreground), moment_features], dim=1)


def _compute_smooth_fourth_root(squared_magnitudes: Tensor) -> Tensor:
    return (squared_magnitudes + _NOISE_FLOOR**2).sqrt().sqrt() - math.sqrt(_NOISE_FLOOR)


def _build_radial_taper() -> Array:
    """Return ``1 - r²`` on the unit disk, to attenuate the outline, where resampling error and noise peak."""
    coordinates = (np.arange(CANONICAL_SIZE) + 0.5) * 2 / CANONICAL_SIZE - 1
    return np.maximum(1 - coordinates[:, None] ** 2 - coordinates**2, 0)
