"""The multilayer perceptron of the Hermite paper."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional as F

from torchsig.errors import InputError
from torchsig.functional.primitives.options import is_integer
from torchsig.heads.base import Head
from torchsig.randomness import get_generator


class MLPHead(Head):
    """A multilayer perceptron with ReLU activations, from features ``(..., F)`` to logits ``(..., K)``.

    ``fit`` sets the layer sizes and the standardization, and initializes the weights. Training uses gradient descent.

    Args:
        in_features: ``F``, for use without ``fit``.
        num_classes: ``K``, for use without ``fit``.
        hidden: The width of each hidden layer. An empty list defines a linear probe.
        balanced: Whether to weight all classes equally, in the loss and in the calibration.
    """

    default_epochs = 400
    supports_lazy_features = True

    def __init__(
        self,
        in_features: int | None = None,
        num_classes: int | None = None,
        hidden: Sequence[int] = (100, 100, 100, 100, 100),
        balanced: bool = True,
    ) -> None:
        if not isinstance(hidden, Sequence) or not all(is_integer(width) and width > 0 for width in hidden):
            raise InputError(f"hidden must be a list of positive integer layer widths, got {hidden!r}.")
        super().__init__(in_features, num_classes, balanced, hidden=list(hidden))
        self.hidden = list(hidden)
        self.fixed_shapes = tuple(f"bias{layer_index}" for layer_index in range(len(hidden)))
        for state_name, initial_tensor in self._create_initial_state(in_features or 0, num_classes or 0).items():
            self.register_state(state_name, initial_tensor, learnable=True)

    def fit_scores(self, features: Tensor, labels: Tensor, groups: Tensor, blocks: list[int], classes: int) -> None:
        self.set_fitted(**self._create_initial_state(features.shape[1], classes))

    def score(self, standardised: Tensor) -> Tensor:
        activations = standardised
        for layer_index in range(len(self.hidden) + 1):
            if layer_index > 0:
                activations = activations.relu()
            weight = getattr(self, f"weight{layer_index}").to(activations.dtype)
            bias = getattr(self, f"bias{layer_index}").to(activations.dtype)
            activations = F.linear(activations, weight, bias)
        return activations

    def _create_initial_state(self, feature_count: int, class_count: int) -> dict[str, Tensor]:
        """Return Glorot-normal weights and zero biases, keyed by parameter name."""
        state = {}
        for layer_index, (fan_in, fan_out) in enumerate(pairwise([feature_count, *self.hidden, class_count])):
            standard_deviation = (2 / max(1, fan_in + fan_out)) ** 0.5
            state[f"weight{layer_index}"] = torch.randn(fan_out, fan_in, generator=get_generator()) * standard_deviation
            state[f"bias{layer_index}"] = torch.zeros(fan_out)
        return state
