"""A layer that computes quaternion moments."""

from torch import Tensor

from torchsig.functional.moments import check_moment_options, quaternion_moments, reconstruct_from_moments
from torchsig.functional.radial import RadialBasis
from torchsig.layers.base import Module


class QuaternionMoments(Module):
    """Computes the moments ``Q[n, m] = (1/2π) ∬ (R i + G j + B k) S_n(r) exp(-μmθ) r dr dθ`` on the inscribed disk.

    Maps gray or RGB images ``(..., C, H, W)`` to ``(..., p + 1, 2q + 1, 4)``. The axes are ``n`` from 0 to ``p``, ``m``
    from ``-q`` to ``q``, and the real, i, j and k components. See ``torchsig.functional.quaternion_moments``.

    Args:
        radial_order: ``p``, the maximum of ``n``. At most 400.
        angular_order: ``q``, the maximum of ``|m|``. At most 400.
        basis: The radial functions ``S``: ``legendre``, ``fourier_mellin``, ``zernike`` or ``shifted_legendre``.
    """

    def __init__(self, radial_order: int, angular_order: int, basis: RadialBasis = "legendre") -> None:
        super().__init__(radial_order=radial_order, angular_order=angular_order, basis=basis)
        check_moment_options(radial_order, angular_order, basis)
        self.radial_order = radial_order
        self.angular_order = angular_order
        self.basis = basis

    def forward(self, images: Tensor, mask: Tensor | None = None) -> Tensor:
        """Compute the quaternion moments of each image.

        Args:
            images: ``(..., 1 or 3, H, W)``, ``uint8`` or floating point.
            mask: Boolean or non-negative pixel weights ``(..., 1, H, W)``. Pixels outside the region are filled with
                the region's mean color.

        Returns:
            Moments ``(..., p + 1, 2q + 1, 4)``.
        """
        return quaternion_moments(images, self.radial_order, self.angular_order, self.basis, mask)

    def reconstruct(self, moments: Tensor, size: int | tuple[int, int]) -> Tensor:
        """Reconstruct RGB images from their moments.

        Args:
            moments: The output of this layer, ``(..., p + 1, 2q + 1, 4)``.
            size: ``(H, W)`` of the output, or the edge length of a square output.

        Returns:
            The images ``(..., 3, H, W)``.
        """
        return reconstruct_from_moments(moments, size, self.basis)
