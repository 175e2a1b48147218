"""A layer that normalizes the position and size of an object."""

from torch import Tensor

from torchsig.functional.canonical import canonicalize, check_canonical_options
from torchsig.layers.base import Module
from torchsig.layers.bounded import BoundedParameter

_MAX_EXTENT_RATIO = 8


class Canonicalize(Module):
    """Centers an object on a uniform background, and scales the object to a fixed size.

    Maps ``(..., C, H, W)`` to ``(..., C, size, size)``: the square that extends ``extent`` radii of gyration from the
    object's centroid. The layer is unsuitable for a texture that fills the image. See
    ``torchsig.functional.canonicalize``.

    Args:
        size: The edge length of the output in pixels, at most 2048.
        extent: Half of the square's edge length, in radii of gyration. A uniform disk fits exactly at √2.
        denoise: Whether to remove salt-and-pepper noise with a 3×3 median filter first.
        learnable: Whether to train ``extent``, within a factor of 8 of its initial value.
    """

    def __init__(self, size: int = 64, extent: float = 2.0, denoise: bool = True, learnable: bool = False) -> None:
        super().__init__(size=size, extent=extent, denoise=denoise, learnable=learnable)
        check_canonical_options(size, extent)
        self.size = size
        self.initial_extent = extent
        self.denoise = denoise
        self.learned = (
            BoundedParameter("extent", extent, extent / _MAX_EXTENT_RATIO, _MAX_EXTENT_RATIO * extent)
            if learnable
            else None
        )

    @property
    def extent(self) -> float | Tensor:
        """The current value of ``extent``, which is a tensor if it is learnable."""
        return self.initial_extent if self.learned is None else self.learned()

    def forward(self, images: Tensor, mask: Tensor | None = None) -> Tensor:
        """Center and scale the object in each image.

        Args:
            images: ``(..., C, H, W)``, ``uint8`` or floating point.
            mask: Boolean or non-negative pixel weights ``(..., 1, H, W)``. Pixels outside the region are filled with
                the mean color of the region's boundary.

        Returns:
            Floating-point images ``(..., C, size, size)``.
        """
        return canonicalize(images, self.size, self.extent, self.denoise, mask)
