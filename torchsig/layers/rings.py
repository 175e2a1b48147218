"""A layer for Hilbert ring pooling."""

import torch
from torch import Tensor, nn

from torchsig.functional.polar import CenterMode
from torchsig.functional.rings import Spacing, hilbert_ring_pool, ring_radii
from torchsig.layers.base import Module

# The initial gap between the outermost ring and the inscribed circle, which makes the outermost radius trainable.
_INITIAL_OUTER_MARGIN = 0.02


class HilbertRingPool(Module):
    """Computes rotation-invariant sums over concentric rings: ``(..., C, H, W)`` to ``(..., C, rings, order + 1)``.

    See ``hilbert_ring_pool``.

    Args:
        rings: The number of rings that partition the inscribed circle.
        order: The highest angular harmonic. Order 0 is the sum over the ring.
        spacing: The spacing of the radii: ``"linear"`` or ``"log"``.
        softness: The width of the sigmoid transition between adjacent rings, in pixels.
        centre: ``"image"``, or ``"spectrum"`` for the output of ``FFTMagnitude``.
        learnable: Whether to train the radii, which are constrained to be increasing and inside the inscribed circle.
    """

    def __init__(
        self,
        rings: int = 16,
        order: int = 0,
        spacing: Spacing = "linear",
        softness: float = 0.5,
        centre: CenterMode = "image",
        learnable: bool = False,
    ) -> None:
        super().__init__(
            rings=rings, order=order, spacing=spacing, softness=softness, centre=centre, learnable=learnable
        )
        self.rings = rings
        self.order = order
        self.spacing = spacing
        self.softness = softness
        self.centre = centre
        initial_log_widths = _compute_initial_log_widths(rings, spacing)
        self.log_widths = nn.Parameter(initial_log_widths.to(torch.get_default_device())) if learnable else None

    @property
    def radii(self) -> Tensor:
        """The outer radius of each ring, ``(rings,)``, as a fraction of the inscribed circle's radius."""
        if self.log_widths is None:
            return ring_radii(self.rings, self.spacing)
        dtype = torch.promote_types(self.log_widths.dtype, torch.float32)
        return self.log_widths.to(dtype).softmax(0).cumsum(0)[:-1]

    def forward(self, images: Tensor, mask: Tensor | None = None) -> Tensor:
        """Pool each channel over concentric rings.

        Args:
            images: ``(..., C, H, W)``, ``uint8`` or floating point.
            mask: Boolean or non-negative pixel weights ``(..., 1, H, W)``. Pixels outside the region are filled with
                the region's mean color.

        Returns:
            Ring features ``(..., C, rings, order + 1)``.
        """
        radii = self.radii if self.log_widths is not None else ring_radii(self.rings, self.spacing, images.device)
        return hilbert_ring_pool(images, radii, self.order, self.softness, self.centre, mask)

    def _reset_own_state(self) -> None:
        if self.log_widths is not None:
            with torch.no_grad():
                self.log_widths.copy_(_compute_initial_log_widths(self.rings, self.spacing))


def _compute_initial_log_widths(ring_count: int, spacing: Spacing) -> Tensor:
    radii = ring_radii(ring_count, spacing)
    ring_widths = radii.diff(prepend=radii.new_zeros(1))
    return torch.cat([ring_widths, radii.new_full((1,), _INITIAL_OUTER_MARGIN)]).log().float()
