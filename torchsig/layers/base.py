"""Base classes of the library's modules, which record their constructor options and store state fitted from data."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from torchsig.errors import NotFittedError


class Module(nn.Module):
    """A module that records its constructor's arguments, so that a checkpoint can rebuild the module.

    Args:
        **options: Every argument of the subclass's constructor, by name.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self.options = options

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.options.items() if not _contains_module(value))

    def register_state(self, state_name: str, tensor: Tensor, learnable: bool) -> None:
        """Register ``tensor`` under ``state_name``: a parameter if ``learnable``, otherwise a persistent buffer."""
        if learnable:
            self.register_parameter(state_name, nn.Parameter(tensor))
        else:
            self.register_buffer(state_name, tensor)

    def reset_parameters(self) -> None:
        """Initialize the parameters and buffers, including those of submodules, as the constructor does.

        Call this after ``to_empty`` on a module that was constructed on the meta device. Fitted state is discarded.
        """
        _reset_children(self)
        self._reset_own_state()

    def _reset_own_state(self) -> None:
        """Initialize the parameters and buffers that are registered directly on this module."""


class Fittable(Module):
    """A module whose ``fit`` method sets the values, and possibly the shapes, of its state.

    Args:
        **options: Every argument of the subclass's constructor, by name.
    """

    # The names of tensors whose shape depends only on the options, so that loading a different shape is an error.
    fixed_shapes: tuple[str, ...] = ()
    fitted: Tensor

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # All buffers are floating point, because weight averaging fails on booleans and truncates integers.
        self.register_buffer("fitted", torch.zeros(()))
        # A host copy of `fitted`, so that `forward` never synchronizes with the device.
        self.is_fitted = False
        self.register_load_state_dict_pre_hook(Fittable._prepare_state_loading)  # type: ignore[no-untyped-call]

    def set_fitted(self, **state: Tensor) -> None:
        """Copy each tensor of ``state`` into the same-named parameter or buffer, resized to fit. Set ``is_fitted``."""
        self._assign_state(**state)
        self.fitted.fill_(1)
        self.is_fitted = True

    def mark_unfitted(self) -> None:
        """Clear ``is_fitted`` until the next ``fit``."""
        self.fitted.fill_(0)
        self.is_fitted = False

    def check_fitted(self) -> None:
        """Raise ``NotFittedError`` unless the module has been fitted or loaded."""
        if not self.is_fitted:
            raise NotFittedError(f"{type(self).__name__} is not fitted: call fit(), or load a checkpoint.")

    def _reset_own_state(self) -> None:
        self.mark_unfitted()

    def _assign_state(self, **state: Tensor) -> None:
        for state_name, source_tensor in state.items():
            self._resize_tensor(state_name, source_tensor.shape)
            with torch.no_grad():
                getattr(self, state_name).copy_(source_tensor)

    def _resize_tensor(self, state_name: str, shape: torch.Size) -> None:
        tensor = getattr(self, state_name)
        if tensor.shape != shape:
            with torch.inference_mode(False):
                tensor.data = tensor.new_empty(shape)
                tensor.grad = None

    def _prepare_state_loading(self, state_dict: dict[str, Any], prefix: str, *_hook_arguments: Any) -> None:
        for state_name, _ in chain(self.named_parameters(recurse=False), self.named_buffers(recurse=False)):
            if prefix + state_name in state_dict and state_name not in self.fixed_shapes:
                self._resize_tensor(state_name, state_dict[prefix + state_name].shape)
        if prefix + "fitted" in state_dict:
            self.is_fitted = bool(state_dict[prefix + "fitted"])


@contextmanager
def use_eval_mode(module: nn.Module) -> Iterator[None]:
    """Set ``module`` to eval mode for the ``with`` block, then restore the mode of each submodule."""
    training_flags = {submodule: submodule.training for submodule in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for submodule, was_training in training_flags.items():
            submodule.training = was_training


def _reset_children(module: nn.Module) -> None:
    for child in module.children():
        reset_fn = getattr(child, "reset_parameters", None)
        if reset_fn is None:
            _reset_children(child)
        else:
            reset_fn()


def _contains_module(option_value: object) -> bool:
    if isinstance(option_value, list | tuple):
        return any(_contains_module(element) for element in option_value)
    return isinstance(option_value, nn.Module)
