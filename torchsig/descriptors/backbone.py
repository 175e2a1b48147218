"""A pretrained network as a descriptor."""

from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from torchsig.descriptors.base import Descriptor
from torchsig.errors import InputError
from torchsig.functional.masks import check_mask, fill_background
from torchsig.functional.primitives.bases import get_constant_tensor
from torchsig.functional.tensors import as_float, get_float_dtype
from torchsig.types import Array

_DEFAULT_IMAGE_SIZE = 224


class Backbone(Descriptor):
    """The pooled features of a timm network, computed with that network's input normalization.

    Requires the ``backbones`` extra. Unlike the other descriptors, ``Backbone`` supports autocast and is not
    rotation-invariant.

    Args:
        name: A name from ``timm.list_models()``, with or without a tag, such as ``resnet18`` or ``resnet50.a1_in1k``.
            Hub identifiers and paths are rejected, because a checkpoint could not restore such a network offline.
        image_size: The edge length of the square to which every image is resized. The default is 224, or the network's
            native size if 224 is unsupported.
        pretrained: Whether to download the weights. If False, the weights are initialized randomly.
        learnable: Whether the weights are trainable. If False, the network is frozen in eval mode.
    """

    def __init__(
        self, name: str, image_size: int | None = None, pretrained: bool = True, learnable: bool = False
    ) -> None:
        super().__init__(name=name, image_size=image_size, pretrained=pretrained, learnable=learnable)
        try:
            import timm
        except ImportError as error:
            raise InputError("Backbone requires timm: pip install 'torchsig-features[backbones]'.") from error
        is_path_or_hub_id = any(separator in name for separator in ":/\\")
        if is_path_or_hub_id or not timm.is_model(name):
            raise InputError(f"name must be in timm.list_models(), such as 'resnet18', got {name!r}.")
        self.name = name
        self.learnable = learnable
        self.network, self.image_size = _create_network(name, image_size, pretrained)
        self.options["image_size"] = self.image_size
        self.network.requires_grad_(learnable).train(learnable)
        data_config = timm.data.resolve_model_data_config(self.network)  # type: ignore[attr-defined,no-untyped-call]
        self.normalization = (tuple(data_config["mean"]), tuple(data_config["std"]))

    @property
    def feature_names(self) -> list[str]:
        feature_count = cast(int, getattr(self.network, "head_hidden_size", None) or self.network.num_features)
        return [f"{self.name}/{index}" for index in range(feature_count)]

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.network.train(mode and self.learnable)
        return self

    def reset_parameters(self) -> None:
        """Initialize the network as the constructor does, with the pretrained weights if ``pretrained`` is true."""
        initial_network, _image_size = _create_network(self.name, self.image_size, self.options["pretrained"])
        self.network.load_state_dict(initial_network.state_dict())
        # The `state_dict` omits non-persistent buffers.
        for buffer, initial_buffer in zip(self.network.buffers(), initial_network.buffers(), strict=True):
            buffer.copy_(initial_buffer)

    def describe(self, images: Tensor) -> Tensor:
        pixels = as_float(images)
        if pixels.shape[-2:] != (self.image_size, self.image_size):
            pixels = F.interpolate(pixels, (self.image_size, self.image_size), mode="bilinear", antialias=True)
        mean, std = get_constant_tensor(_build_normalization, self.normalization, like=pixels).unbind()
        features: Tensor = self.network(((pixels - mean) / std).to(next(self.network.parameters()).dtype))
        return features.to(get_float_dtype(images))

    def forward(self, images: Tensor, mask: Tensor | None = None) -> Tensor:
        """Compute the pooled network features of each image.

        Args:
            images: ``(..., 1 or 3, H, W)``, ``uint8`` or floating point.
            mask: Boolean or non-negative pixel weights ``(..., 1, H, W)``. Pixels outside the region are filled with
                the region's mean color.

        Returns:
            Features ``(..., out_features)``.
        """
        # The batch is not split into blocks, because batch normalization requires the entire batch in training.
        rgb_images = self.as_rgb(images)
        pixels = fill_background(rgb_images, check_mask(mask, rgb_images))
        features = self.describe_region(pixels.reshape(-1, *rgb_images.shape[-3:]))
        return features.reshape(*rgb_images.shape[:-3], features.shape[-1])


def _build_normalization(mean_and_std: tuple[tuple[float, ...], ...]) -> Array:
    return np.array(mean_and_std, np.float64)[..., None, None]


def _create_network(model_name: str, requested_size: int | None, pretrained: bool) -> tuple[nn.Module, int]:
    """Return the timm network ``model_name`` and its input size."""
    import timm

    image_size = requested_size or _DEFAULT_IMAGE_SIZE
    native_size = image_size
    try:
        config = timm.get_pretrained_cfg(model_name)
        size_options: dict[str, Any] = {}
        if config is not None:
            native_size = config.input_size[-1]
            if config.fixed_input_size:
                size_options["img_size"] = image_size
        network = timm.create_model(model_name, pretrained=pretrained, num_classes=0, **size_options).eval()
        if image_size != native_size:
            # timm does not record which sizes a network supports, so a forward pass tests `image_size`.
            with torch.no_grad():
                network(torch.zeros(1, 3, image_size, image_size))
    except (RuntimeError, AssertionError, OSError) as error:
        if image_size == native_size:
            raise InputError(f"timm could not build name={model_name!r}: {error}") from error
        if requested_size is None:
            return _create_network(model_name, native_size, pretrained)
        raise InputError(
            f"timm could not build name={model_name!r} with image_size={image_size} "
            f"(its native size is {native_size}): {error}"
        ) from error
    return network, image_size
