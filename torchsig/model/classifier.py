"""Preprocessing, a descriptor and a head as one module."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torchsig.descriptors.base import Descriptor
from torchsig.descriptors.concat import get_descriptor_parts
from torchsig.errors import InputError
from torchsig.functional.channels import GRAY_CHANNEL_NAMES, RGB_CHANNEL_NAMES
from torchsig.functional.masks import check_mask, fill_background_same_dtype
from torchsig.heads.base import ClassifierOutput, Head
from torchsig.layers.base import Module
from torchsig.model.labels import LabelType, check_label_type
from torchsig.model.preprocess import Preprocess
from torchsig.model.small_regions import resize_regions
from torchsig.option_names import format_option


class Classifier(Module):
    """Maps images ``(..., C, H, W)`` of any size to class probabilities ``(..., K)``, where ``K = len(classes)``.

    The probabilities are NaN for an image that contains NaN or infinity, and uniform for an image whose values are far
    outside the training range.

    Args:
        preprocess: Normalizes and resizes the images.
        descriptor: Maps the preprocessed images to features.
        head: Maps the features to logits.
        classes: The class names, in the order of the probabilities.
        declared_classes: The class columns of the training table, including classes without images. The default is
            ``classes``.
        label_type: The Python type of the training labels: ``str``, ``int``, ``float`` or ``bool``. ``classes``
            contains their string forms, such as ``"2.5"`` or ``"True"``.

    Attributes:
        records: Metadata that a checkpoint stores with the model, such as the hashes of the training images.
    """

    def __init__(
        self,
        preprocess: Preprocess,
        descriptor: Descriptor,
        head: Head,
        classes: Sequence[str],
        declared_classes: Sequence[str] | None = None,
        label_type: LabelType = "str",
    ) -> None:
        check_label_type(label_type)
        self.classes = list(classes)
        self.declared_classes = list(classes if declared_classes is None else declared_classes)
        super().__init__(
            preprocess=preprocess,
            descriptor=descriptor,
            head=head,
            classes=self.classes,
            declared_classes=self.declared_classes,
            label_type=label_type,
        )
        self.preprocess = preprocess
        self.descriptor = descriptor
        self.head = head
        self.label_type = label_type
        self.records: dict[str, Any] = {}

    @property
    def is_trained(self) -> bool:
        """Whether ``classes`` is non-empty. False only for the template of an unfitted ``ImageModel``."""
        return bool(self.classes)

    def judge(self, images: Tensor, mask: Tensor | None = None) -> ClassifierOutput:
        """Compute the logits, and flag out-of-distribution images, whose logits are scaled toward zero.

        Args:
            images: ``(..., C, H, W)``.
            mask: The region to classify, ``(..., 1, H, W)``. Required if the model was trained on masks or objects.

        Returns:
            A named tuple of ``logits`` ``(..., K)`` and the boolean out-of-distribution flags ``unfamiliar`` ``(...)``.
        """
        mask = check_mask(mask, images)
        if mask is None and self.preprocess.regions:
            raise InputError(
                f"A model trained on {self.preprocess.regions} requires a mask of shape (..., 1, H, W), got mask=None."
            )
        if (valid_mask := self.preprocess.value_range.find_valid_pixels(images)) is not None:
            mask = valid_mask if mask is None else mask * valid_mask
        normalized_images, logit_scale = self.preprocess.screen(
            images if mask is None else fill_background_same_dtype(images, mask)
        )
        if mask is None:
            features = self.descriptor(self.preprocess.prepare(normalized_images))
        else:
            regions, region_masks = resize_regions(normalized_images, mask, self.preprocess, self.preprocess.prepare)
            features = self.descriptor(regions, region_masks)
        logits, unfamiliar = self.head.judge(features)
        if self.training and features.requires_grad:
            # Training the descriptor shifts all features out of distribution, so scaling would suppress gradients.
            logits = self.head(features)
        if logit_scale is None:
            return ClassifierOutput(logits, unfamiliar)
        is_invalid_image = logit_scale[..., 0] != 1
        if self.preprocess.bit_depth and not self.preprocess.cuts_frames:
            is_invalid_image = is_invalid_image | self.preprocess.value_range.is_too_dark(normalized_images)
        return ClassifierOutput(logits * logit_scale.to(logits.dtype), unfamiliar | is_invalid_image)

    def logits(self, images: Tensor, mask: Tensor | None = None) -> Tensor:
        """Compute the logits, whose softmax is the output of ``forward``.

        Args:
            images: ``(..., C, H, W)``.
            mask: The region to classify, ``(..., 1, H, W)``. Required if the model was trained on masks or objects.

        Returns:
            The logits ``(..., K)``.
        """
        return self.judge(images, mask).logits

    def forward(self, images: Tensor, mask: Tensor | None = None) -> Tensor:
        """Compute the class probabilities.

        Args:
            images: ``(..., C, H, W)``.
            mask: The region to classify, ``(..., 1, H, W)``. Required if the model was trained on masks or objects.

        Returns:
            The probabilities ``(..., K)``, in the order of ``classes``.
        """
        return self.logits(images, mask).softmax(-1)


def match_channels(descriptor: Descriptor, preprocess: Preprocess) -> Preprocess:
    """Set the channels of ``descriptor`` from ``preprocess``, and return the matching ``Preprocess``.

    Gray and RGB images are converted to the color mode that ``descriptor`` accepts.
    """
    if descriptor.uses_stored_values and not preprocess.ranges and preprocess.white_level not in (None, 255):
        # Setting `ranges` rejects 8-bit files, whose stored values would have another scale.
        preprocess = preprocess.replace(ranges=[[0.0, preprocess.white_level]])
    descriptor.set_value_ranges(preprocess.ranges or [[0, preprocess.white_level or 255]])
    if descriptor.requires_native_size:
        if preprocess.resize in ("crop", "pad"):
            raise InputError(
                "IntensityDescriptor and ShapeDescriptor measure the image's own pixels, so they require "
                f"{format_option('data.resize', 'native')}, got {preprocess.resize!r}."
            )
        preprocess = preprocess.replace(resize="native")
    if preprocess.channels is None:
        return preprocess
    descriptor.set_channels(preprocess.channels)
    if preprocess.channels not in (GRAY_CHANNEL_NAMES, RGB_CHANNEL_NAMES) or len(preprocess.ranges or ()) > 1:
        return preprocess
    part_channels = [getattr(part, "channels", None) for part in get_descriptor_parts(descriptor)]
    channel_counts = {len(names) for names in part_channels if isinstance(names, list)}
    return preprocess.replace(channels=list(GRAY_CHANNEL_NAMES if channel_counts == {1} else RGB_CHANNEL_NAMES))
