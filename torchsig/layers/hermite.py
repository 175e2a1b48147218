"""A layer that computes the Hermite transform."""

from torch import Tensor

from torchsig.functional.hermite import (
    Order,
    compute_hermite_radius,
    hermite_orders,
    hermite_synthesis,
    hermite_transform,
)
from torchsig.functional.primitives.separable import Padding, PaddingMode
from torchsig.layers.base import Module
from torchsig.layers.bounded import BoundedParameter

_MAX_SIGMA_RATIO = 2


class HermiteTransform(Module):
    """Computes ``K`` Gaussian-derivative coefficients per channel: ``(..., C, H, W)`` to ``(..., C * K, H', W')``.

    See ``hermite_transform``.

    Args:
        order: The maximum total order, a pair ``(m, k)`` of orders along x and y, or a list of such pairs.
        sigma: The scale of the Gaussian window, in pixels.
        stride: The sampling step of the output, in pixels.
        padding: As for ``Conv2d``, except that ``"same"`` supports any ``stride``.
        padding_mode: As for ``Conv2d``.
        learnable: Whether to train ``sigma``, within a factor of 2 of its initial value.
    """

    def __init__(
        self,
        order: Order = 2,
        sigma: float = 2.0,
        stride: int = 1,
        padding: Padding = "same",
        padding_mode: PaddingMode = "reflect",
        learnable: bool = False,
    ) -> None:
        super().__init__(
            order=order, sigma=sigma, stride=stride, padding=padding, padding_mode=padding_mode, learnable=learnable
        )
        self.orders = hermite_orders(order)
        max_order = max(max(pair) for pair in self.orders)
        max_sigma = _MAX_SIGMA_RATIO * sigma if learnable else sigma
        self.radius = compute_hermite_radius(max_order, max_sigma)
        self.stride = stride
        self.padding = padding
        self.padding_mode = padding_mode
        self.scale = BoundedParameter("sigma", sigma, sigma / _MAX_SIGMA_RATIO, max_sigma) if learnable else sigma

    @property
    def sigma(self) -> float | Tensor:
        """The current value of ``sigma``, which is a tensor if it is learnable."""
        return self.scale() if isinstance(self.scale, BoundedParameter) else self.scale

    def out_channels(self, in_channels: int) -> int:
        """Return the number of output channels.

        Args:
            in_channels: The number of input channels, ``C``.

        Returns:
            ``C * K``.
        """
        return in_channels * len(self.orders)

    def forward(self, images: Tensor) -> Tensor:
        """Compute the Hermite coefficients of each channel.

        Args:
            images: ``(..., C, H, W)``, ``uint8`` or floating point.

        Returns:
            Coefficients ``(..., C * K, H', W')``, where ``stride`` and ``padding`` determine ``H'`` and ``W'``.
        """
        return hermite_transform(
            images, self.orders, self.sigma, self.stride, self.padding, self.padding_mode, self.radius
        )

    def inverse(self, coefficients: Tensor, size: tuple[int, int]) -> Tensor:
        """Reconstruct images from their coefficients. See ``hermite_synthesis``.

        Args:
            coefficients: The output of this layer, ``(..., C * K, H', W')``.
            size: ``(H, W)`` of the original images.

        Returns:
            The images ``(..., C, H, W)``.
        """
        return hermite_synthesis(coefficients, size, self.orders, self.sigma, self.stride, self.padding, self.radius)
