"""Channel names, which prefix the names of features."""

from collections.abc import Sequence

import numpy as np

from torchsig.errors import InputError
from torchsig.functional.primitives.options import check_integer

MAX_CHANNELS = 64
GRAY_CHANNEL_NAMES = ["gray"]
RGB_CHANNEL_NAMES = ["red", "green", "blue"]

Channels = int | Sequence[str]


def resolve_channel_names(channels: Channels) -> list[str]:
    """Validate ``channels``, a count or a list of names, and return the names. A count selects default names."""
    if isinstance(channels, int | np.integer):
        check_integer(1, MAX_CHANNELS, channels=channels)
        return _get_default_channel_names(channels)
    if not isinstance(channels, list | tuple) or not all(isinstance(name, str) for name in channels):
        raise InputError(f"channels must be an integer or a list of strings, got {channels!r}.")
    if not 1 <= len(channels) <= MAX_CHANNELS:
        raise InputError(f"channels must have 1 to {MAX_CHANNELS} names, got {len(channels)}.")
    if len(set(channels)) < len(channels):
        raise InputError(f"channels must be unique names, got {channels!r}.")
    return list(channels)


def _get_default_channel_names(channel_count: int) -> list[str]:
    if channel_count == 1:
        return GRAY_CHANNEL_NAMES
    if channel_count == 3:
        return RGB_CHANNEL_NAMES
    return [f"channel_{index}" for index in range(channel_count)]
