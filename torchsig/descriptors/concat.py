"""Concatenation of descriptors."""

from collections.abc import Iterable, Sequence
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from torchsig.descriptors.base import Descriptor, Images, fit_descriptor
from torchsig.errors import InputError
from torchsig.functional.stored_values import ValueRanges


class Concat(Descriptor):
    """The concatenated features of several descriptors.

    The feature names of the parts are concatenated. If any name occurs twice, every name is prefixed with its part
    index, as in ``1/red/lbp/17``.

    Args:
        descriptors: One or more descriptors, in the order of their features.
    """

    def __init__(self, descriptors: Sequence[Descriptor]) -> None:
        parts = list(descriptors) if isinstance(descriptors, Iterable) else []
        if not parts or not all(isinstance(part, Descriptor) for part in parts):
            raise InputError(f"descriptors must be a list of one or more descriptors, got {descriptors!r:.400}.")
        super().__init__(descriptors=parts)
        self.descriptors = nn.ModuleList(parts)

    @property
    def parts(self) -> list[Descriptor]:
        """The concatenated descriptors, with any nested ``Concat`` flattened."""
        children = cast(Sequence[Descriptor], self.descriptors)
        return [part for child in children for part in get_descriptor_parts(child)]

    @property
    def feature_names(self) -> list[str]:
        names = [name for part in self.parts for name in part.feature_names]
        if len(set(names)) == len(names):
            return names
        return [f"{index}/{name}" for index, part in enumerate(self.parts) for name in part.feature_names]

    @property
    def feature_blocks(self) -> list[int]:
        return [length for part in self.parts for length in part.feature_blocks]

    @property
    def requires_native_size(self) -> bool:
        return any(part.requires_native_size for part in self.parts)

    @property
    def uses_stored_values(self) -> bool:
        return any(part.uses_stored_values for part in self.parts)

    def set_value_ranges(self, value_ranges: ValueRanges) -> Self:
        for part in self.parts:
            part.set_value_ranges(value_ranges)
        return self

    def set_channels(self, names: Sequence[str]) -> Self:
        for part in self.parts:
            part.set_channels(names)
        return self

    def fit(self, images: Images, masks: Images | None = None) -> Self:
        for part in self.parts:
            fit_descriptor(part, images, masks)
        return self

    def compile(self, **options: Any) -> None:
        for part in self.parts:
            part.compile(**options)

    @property
    def is_compiled(self) -> bool:
        return all(part.is_compiled for part in self.parts)

    def forward(self, images: Tensor, mask: Tensor | None = None) -> Tensor:
        """Compute and concatenate the features of all descriptors.

        Args:
            images: ``(..., C, H, W)``, ``uint8`` or floating point.
            mask: Boolean or non-negative pixel weights ``(..., 1, H, W)``.

        Returns:
            Features ``(..., out_features)``.
        """
        inputs = (images,) if mask is None else (images, mask)
        return torch.cat([part(*inputs) for part in self.descriptors], dim=-1)


def get_descriptor_parts(descriptor: Descriptor) -> list[Descriptor]:
    """Return the parts of ``descriptor`` whose features can be computed and cached independently."""
    return descriptor.parts if isinstance(descriptor, Concat) else [descriptor]
