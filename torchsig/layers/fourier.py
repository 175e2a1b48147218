"""A layer that computes the Fourier magnitude spectrum."""

from torch import Tensor

from torchsig.functional.fourier import fft_magnitude
from torchsig.layers.base import Module


class FFTMagnitude(Module):
    """Computes the magnitude of each channel's 2D FFT: ``(..., C, H, W)`` to the same shape. See ``fft_magnitude``.

    Args:
        shift: Whether to move the zero frequency to the index ``(H // 2, W // 2)``.
    """

    def __init__(self, shift: bool = True) -> None:
        super().__init__(shift=shift)
        self.shift = shift

    def forward(self, images: Tensor, mask: Tensor | None = None) -> Tensor:
        """Compute the magnitude spectrum of each channel.

        Args:
            images: ``(..., C, H, W)``, ``uint8`` or floating point.
            mask: Boolean or non-negative pixel weights ``(..., 1, H, W)``. Pixels outside the region are filled with
                the region's mean color.

        Returns:
            Magnitudes ``(..., C, H, W)``.
        """
        return fft_magnitude(images, self.shift, mask)
