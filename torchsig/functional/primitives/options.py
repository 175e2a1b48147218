"""Validation of options. Each error names the option, its valid range and the value received."""

import math
from typing import get_args

import numpy as np
from torch import Tensor

from torchsig.errors import InputError
from torchsig.functional.primitives.separable import Padding, PaddingMode

MAX_PADDING = 4096
_PADDING_MODES = get_args(PaddingMode)


def is_integer(value: object) -> bool:
    """Return whether ``value`` is a Python or NumPy integer."""
    return isinstance(value, int | np.integer)


def check_integer(minimum: int, maximum: int | None = None, **options: int) -> None:
    """Raise ``InputError`` unless each of ``options`` is an integer from ``minimum`` to ``maximum``, inclusive."""
    for option_name, value in options.items():
        if not is_integer(value) or value < minimum or (maximum is not None and value > maximum):
            valid_range = f"of at least {minimum}" if maximum is None else f"from {minimum} to {maximum}"
            raise InputError(f"{option_name} must be an integer {valid_range}, got {value!r}.")


def check_positive(**options: float | Tensor) -> None:
    """Raise ``InputError`` unless each of ``options`` is a finite positive number or a tensor."""
    for option_name, value in options.items():
        if isinstance(value, Tensor):
            # Reading the value of a tensor would synchronize with the device.
            continue
        if not isinstance(value, int | float | np.number) or not 0 < value < math.inf:
            raise InputError(f"{option_name} must be a finite positive number, got {value!r}.")


def check_padding(padding: Padding, padding_mode: PaddingMode) -> None:
    """Validate ``padding_mode`` and a numeric ``padding``. ``get_padding_width`` validates a string ``padding``."""
    if padding_mode not in _PADDING_MODES:
        raise InputError(f"padding_mode must be one of {', '.join(_PADDING_MODES)}, got {padding_mode!r}.")
    if not isinstance(padding, str):
        check_integer(0, MAX_PADDING, padding=padding)


def check_window(window: int | None, stride: int | None) -> None:
    """Validate that ``window`` and ``stride`` are positive integers or None. ``stride`` requires ``window``."""
    if window is None:
        if stride is not None:
            raise InputError(f"stride={stride!r} requires window to be set, got window=None.")
        return
    check_integer(1, window=window)
    if stride is not None:
        check_integer(1, stride=stride)
