"""The default descriptor."""

from collections.abc import Sequence
from typing import Any, Self

import torch

from torchsig.descriptors.base import Descriptor
from torchsig.descriptors.hybrid_recipe import HybridRecipe, select_step
from torchsig.descriptors.pooled import Composition, PooledDescriptor
from torchsig.errors import InputError
from torchsig.functional.channels import GRAY_CHANNEL_NAMES, RGB_CHANNEL_NAMES, Channels, resolve_channel_names
from torchsig.functional.primitives.options import check_integer
from torchsig.functional.samples import Images, count_channels, estimate_median_area, has_identical_channels

MAX_CODES = 1024
# Eight images of 224×224 amortize the overhead of each operation, and their maps still fit in a CPU's cache.
_BLOCK_PIXELS = 8 * 224**2
# The `state_dict` entry [channel count, is RGB, step], which restores these options if `fit` inferred them.
_LAYOUT_KEY = "layout"


class HybridDescriptor(PooledDescriptor):
    """Rotation-invariant statistics of the co-occurrence of colors and textures, and of their outliers.

    The descriptor pools ``LocalFeatures`` in several blocks: over the entire image, over its salient points, and around
    its center. A head learns the weight of each block from the labels, and ``fit`` itself requires no labels. A
    checkpoint stores the blocks, so a loaded descriptor is unaffected by later changes to the default blocks.

    Args:
        codes: The number of units in each of two codebooks. With 0, the descriptor requires no fitting and weights all
            positions equally.
        focus: The standard deviation of the Gaussian window of the ``centre`` blocks, in units where the image's edges
            are at ±1.
        lesion: Whether to also pool the inside, border and outside of a dark area on a lighter background separately.
        zoom: If above 1, the image is first magnified by this factor about the area that differs from the background.
        learnable: Whether the scales, projections, centers and widths are trainable. ``fit`` initializes these
            parameters.
        channels: The number of channels, from 1 to 64, or their names. If None, ``fit`` infers the channels, and RGB is
            assumed before ``fit``.
        step: The distance between local feature vectors, in pixels. By default ``fit`` selects 8 to 12 from the image
            size.
    """

    def __init__(
        self,
        codes: int = 12,
        focus: float = 0.5,
        lesion: bool = False,
        zoom: float = 1.0,
        learnable: bool = False,
        channels: Channels | None = None,
        step: int | None = None,
    ) -> None:
        check_integer(0, MAX_CODES, codes=codes)
        if lesion and codes == 0:
            raise InputError("lesion=True requires codes > 0, got codes=0.")
        self._initialize_options(
            codes=codes, focus=focus, lesion=lesion, zoom=zoom, learnable=learnable, channels=channels, step=step
        )
        self._apply_recipe(RGB_CHANNEL_NAMES if channels is None else resolve_channel_names(channels))

    def set_composition(self, composition: Composition) -> None:
        super().set_composition(composition)
        self.block_element_count = len(self.channels) * _BLOCK_PIXELS

    def set_channels(self, names: Sequence[str]) -> Self:
        is_fitted = self.nuisance is not None and self.nuisance.is_fitted
        if self.options["channels"] is not None or is_fitted:
            return super().set_channels(names)
        self._change_channels(resolve_channel_names(names))
        self._has_declared_channels = True
        return self

    def fit(self, images: Images, masks: Images | None = None) -> Self:
        if not self._has_declared_channels:
            self._change_channels(self._infer_channels(images, masks))
        if self.codes > 0:
            self.local.step = self.options["step"] or select_step(estimate_median_area(images, masks), self.channels)
        return super().fit(images, masks)

    def _initialize_options(self, **options: Any) -> None:
        # `PooledDescriptor.__init__` is skipped, because it would record the parts as the options.
        Descriptor.__init__(self, **options)
        self.codes: int = options["codes"]
        self.focus = options["focus"]
        self.lesion: bool = options["lesion"]
        self.zoom: float = options["zoom"]
        self.learnable: bool = options["learnable"]
        self._has_declared_channels = options["channels"] is not None

    def _apply_recipe(self, channel_names: list[str]) -> None:
        recipe = HybridRecipe(self.codes, self.focus, self.lesion, self.zoom, self.learnable, self.options["step"])
        self.set_composition(recipe.build_composition(channel_names))

    def _infer_channels(self, images: Images, masks: Images | None) -> list[str]:
        channel_count = count_channels(images)
        # A head's standardization would amplify color features that vary only by rounding error.
        if self.codes > 0 and channel_count == 3 and has_identical_channels(images, masks):
            return GRAY_CHANNEL_NAMES
        return resolve_channel_names(channel_count)

    def _change_channels(self, channel_names: list[str]) -> None:
        """Rebuild the parts if ``channel_names`` differ from ``channels``, preserving the device, dtype and mode."""
        if channel_names != self.channels:
            device = self._get_state_device()
            dtype = None if self.nuisance is None else self.nuisance.mean.dtype
            self._apply_recipe(channel_names)
            self.to(device, dtype).train(self.training)
        self.options["channels"] = channel_names

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.codes > 0:
            is_rgb = self.channels == RGB_CHANNEL_NAMES
            layout = [len(self.channels), is_rgb, self.local.step]
            destination[prefix + _LAYOUT_KEY] = torch.tensor(layout, device=self._get_state_device())

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        *error_lists: list[str],
    ) -> None:
        if self.codes > 0:
            # `load_state_dict` passes a copy, so this does not modify the caller's dictionary.
            layout = state_dict.pop(prefix + _LAYOUT_KEY, None)
            if layout is None:
                missing_keys.append(prefix + _LAYOUT_KEY)
            else:
                # An average of several state_dicts has a floating-point layout.
                channel_count, is_rgb, step = [round(number) for number in layout.tolist()]
                if not self._has_declared_channels:
                    self._change_channels(_get_default_channel_names(channel_count, bool(is_rgb)))
                self.local.step = step
        super()._load_from_state_dict(state_dict, prefix, local_metadata, strict, missing_keys, *error_lists)


def restore_hybrid_descriptor(composition: Composition, options: dict[str, Any]) -> HybridDescriptor:
    """Create a descriptor from stored parts and the constructor ``options``, without running the recipe."""
    descriptor = HybridDescriptor.__new__(HybridDescriptor)
    descriptor._initialize_options(**options)
    descriptor.set_composition(composition)
    return descriptor


def _get_default_channel_names(channel_count: int, is_rgb: bool) -> list[str]:
    if channel_count == 3 and not is_rgb:
        return [f"channel_{index}" for index in range(channel_count)]
    return resolve_channel_names(channel_count)
