"""Base classes of the descriptors that compute the same features for each channel."""

from collections.abc import Sequence
from typing import Any, Self

from torch import Tensor

from torchsig.descriptors.base import Descriptor, Images
from torchsig.errors import InputError
from torchsig.functional.channels import Channels, resolve_channel_names
from torchsig.functional.color import gray
from torchsig.functional.stored_values import ValueRanges, parse_value_ranges
from torchsig.functional.tensors import check_images, promote_float_dtype


class PerChannelDescriptor(Descriptor):
    """Computes the features in ``channel_feature_names`` for each channel, for any number of channels."""

    channel_feature_names: list[str]

    def __init__(self, channels: Channels | None, **options: Any) -> None:
        super().__init__(**options, channels=channels)
        self.requested_channels = channels
        self.channels = resolve_channel_names(3 if channels is None else channels)

    @property
    def feature_names(self) -> list[str]:
        return [f"{channel}/{name}" for channel in self.channels for name in self.channel_feature_names]

    def set_channels(self, names: Sequence[str]) -> Self:
        if self.requested_channels is None or self.requested_channels == len(names):
            self.channels = resolve_channel_names(list(names))
            self.options["channels"] = self.channels
        self._check_channel_count(len(names))
        return self

    def fit(self, images: Images, masks: Images | None = None) -> Self:
        """Infer the number of channels from ``images``, unless ``channels`` is set.

        Args:
            images: A batch ``(N, C, H, W)``, or a sequence of ``(C, H, W)`` images.
            masks: Ignored.

        Returns:
            The descriptor itself.
        """
        if self.options["channels"] is None and len(images) > 0:
            channel_count = images.shape[-3] if isinstance(images, Tensor) else max(image.shape[-3] for image in images)
            self.set_channels(resolve_channel_names(channel_count))
        return self

    def checked(self, images: Tensor) -> Tensor:
        check_images(images, self.min_edge_length)
        self._check_channel_count(images.shape[-3])
        if images.shape[-3] == len(self.channels):
            return promote_float_dtype(images)
        return gray(images) if len(self.channels) == 1 else self.as_rgb(promote_float_dtype(images))

    def _check_channel_count(self, channel_count: int) -> None:
        is_gray_rgb_conversion = {channel_count, len(self.channels)} == {1, 3}
        if channel_count != len(self.channels) and not is_gray_rgb_conversion:
            raise InputError(
                f"{type(self).__name__} expects {len(self.channels)} channels, got images with {channel_count}. "
                f"Pass channels={channel_count} to the constructor."
            )


class StoredValueDescriptor(PerChannelDescriptor):
    """Records ``value_ranges`` in its options if ``uses_stored_values`` is true."""

    def __init__(self, channels: Channels | None, value_ranges: ValueRanges | None, **options: Any) -> None:
        super().__init__(channels, **options, value_ranges=None)
        self.value_ranges: tuple[tuple[float, float], ...] | None = None
        if value_ranges is not None:
            self.set_value_ranges(value_ranges)

    def set_value_ranges(self, value_ranges: ValueRanges) -> Self:
        if self.uses_stored_values:
            self.value_ranges = parse_value_ranges(value_ranges)
            self.options["value_ranges"] = [list(pair) for pair in self.value_ranges]
        return self
