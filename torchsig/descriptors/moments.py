"""A descriptor of the moduli of quaternion moments."""

import numpy as np
from torch import Tensor

from torchsig.descriptors.base import Descriptor
from torchsig.functional.moments import quaternion_modulus
from torchsig.functional.primitives.bases import get_constant_tensor
from torchsig.functional.radial import RadialBasis, has_moment
from torchsig.layers.canonical import Canonicalize
from torchsig.layers.moments import QuaternionMoments
from torchsig.types import Array

_MIN_CANONICAL_SIZE = 48
_CANONICAL_PIXELS_PER_ORDER = 4
_CANONICAL_EXTENT = 1.5


class MomentDescriptor(Descriptor):
    """The moduli ``|Q[n, m]|`` of the quaternion moments, for ``n`` from 0 to ``p`` and ``m`` from ``-q`` to ``q``.

    Maps gray or RGB images ``(..., C, H, W)`` to ``(..., out_features)``. As published, the moduli are invariant to
    rotation about the image center, but not to translation or scaling. Features are named ``moments/n/m``. The feature
    count is ``(p + 1)(2q + 1)``, minus the pairs that the Zernike basis does not define.

    Args:
        radial_order: ``p``, the maximum of ``n``. At most 400.
        angular_order: ``q``, the maximum of ``|m|``. At most 400.
        basis: The radial functions: ``legendre``, ``fourier_mellin``, ``zernike`` or ``shifted_legendre``.
        canonicalize: Whether to remove impulse noise, then center and scale the object first. This adds invariance to
            translation and scaling for an object on a uniform background.
    """

    def __init__(
        self, radial_order: int = 8, angular_order: int = 8, basis: RadialBasis = "legendre", canonicalize: bool = False
    ) -> None:
        super().__init__(radial_order=radial_order, angular_order=angular_order, basis=basis, canonicalize=canonicalize)
        self.moments = QuaternionMoments(radial_order, angular_order, basis)
        canonical_size = max(
            _MIN_CANONICAL_SIZE, _CANONICAL_PIXELS_PER_ORDER * radial_order, _CANONICAL_PIXELS_PER_ORDER * angular_order
        )
        self.canonicalize = Canonicalize(canonical_size, extent=_CANONICAL_EXTENT) if canonicalize else None
        self.radial_order = radial_order
        self.angular_order = angular_order
        self.basis = basis

    @property
    def feature_names(self) -> list[str]:
        return [f"moments/{n}/{m}" for n, m in _list_order_pairs(self.basis, self.radial_order, self.angular_order)]

    def describe(self, images: Tensor, mask: Tensor | None = None) -> Tensor:
        if self.canonicalize is None:
            moments = self.moments(images, mask)
        else:
            moments = self.moments(self.canonicalize(images, mask))
        moduli = quaternion_modulus(moments).flatten(1)
        indices = get_constant_tensor(
            _compute_flat_indices, self.basis, self.radial_order, self.angular_order, like=moduli
        )
        return moduli.index_select(1, indices)


def _list_order_pairs(basis: RadialBasis, radial_order: int, angular_order: int) -> list[tuple[int, int]]:
    """Return the pairs ``(n, m)`` that ``basis`` defines, in row-major order."""
    angular_orders = range(-angular_order, angular_order + 1)
    return [(n, m) for n in range(radial_order + 1) for m in angular_orders if has_moment(basis, n, m)]


def _compute_flat_indices(basis: RadialBasis, radial_order: int, angular_order: int) -> Array:
    """Return the index of each defined moment in the flattened ``(p + 1, 2q + 1)`` array."""
    column_count = 2 * angular_order + 1
    order_pairs = _list_order_pairs(basis, radial_order, angular_order)
    return np.array([n * column_count + m + angular_order for n, m in order_pairs])
