"""A learnable value that is constrained to an interval by its parametrization."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchsig.errors import InputError
from torchsig.functional.primitives.bases import specialize_value

# The `state_dict` entry [low, high], without which `raw` does not determine the value. Release 0.2.0 did not write it.
_BOUNDS_KEY = "bounds"


class BoundedParameter(nn.Module):
    """A positive learnable value in ``(low, high)``, parametrized on a logarithmic scale.

    Loading a ``state_dict`` that was saved with other bounds restores the saved value, and fails if that value is
    outside ``(low, high)``.

    Args:
        option_name: The argument of the layer that sets ``value``, for error messages.
        value: The initial value, a number or a sequence of numbers.
        low: The exclusive lower bound, above 0.
        high: The exclusive upper bound.
    """

    def __init__(self, option_name: str, value: float | Sequence[float], low: float, high: float) -> None:
        super().__init__()
        self.option_name = option_name
        self.initial_value = value
        # `functional_call` assigns each `state_dict` entry as an attribute, so this name must not be `_BOUNDS_KEY`.
        self.interval = (float(low), float(high))
        self.raw = nn.Parameter(self._convert_to_logits(value).to(torch.get_default_device(), torch.float32))

    def reset_parameters(self) -> None:
        """Restore the initial value."""
        with torch.no_grad():
            self.raw.copy_(self._convert_to_logits(self.initial_value))

    def forward(self) -> Tensor:
        """Return the constrained value, with the shape of the initial ``value`` and at least float32 precision."""
        logits = self.raw.to(torch.promote_types(self.raw.dtype, torch.float32))
        return _convert_to_value(logits, *specialize_value(self.interval))

    def _convert_to_logits(self, value: float | Sequence[float]) -> Tensor:
        low, high = self.interval
        values = torch.tensor(value, dtype=torch.float64, device="cpu")
        if not ((low < values) & (values < high)).all():
            raise InputError(
                f"With learnable=True, {self.option_name} must be between {low:g} and {high:g}, got {value}."
            )
        return torch.logit((values.log() - math.log(low)) / math.log(high / low))

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + _BOUNDS_KEY] = torch.tensor(self.interval, dtype=torch.float32, device=self.raw.device)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        # `load_state_dict` passes a copy, so this does not modify the caller's dictionary.
        saved_bounds = state_dict.pop(prefix + _BOUNDS_KEY, None)
        saved_logits = state_dict.get(prefix + "raw")
        if saved_logits is not None and saved_bounds is not None and not self._matches_bounds(saved_bounds):
            saved_value = _convert_to_value(saved_logits.cpu().double(), *saved_bounds.tolist()).tolist()
            try:
                state_dict[prefix + "raw"] = self._convert_to_logits(saved_value).to(saved_logits)
            except InputError as error:
                raise InputError(
                    f"Cannot load {prefix}raw. {error} Construct the layer with the saved {self.option_name}."
                ) from None
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def _matches_bounds(self, saved_bounds: Tensor) -> bool:
        expected_bounds = torch.tensor(self.interval, dtype=torch.float32, device="cpu").to(saved_bounds)
        return saved_bounds.is_meta or torch.equal(saved_bounds, expected_bounds)


def _convert_to_value(logits: Tensor, low: float, high: float) -> Tensor:
    return torch.exp(math.log(low) + math.log(high / low) * logits.sigmoid())
