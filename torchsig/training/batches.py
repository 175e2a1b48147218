"""The batches that ``ImageData`` yields, and the batch formats that ``ImageModel`` accepts."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchsig.errors import InputError

_TARGET_KEYS = ("label", "target")


class Batch(NamedTuple):
    """A batch without masks, which unpacks as ``(images, labels)``. Images that differ in size or dtype are a list."""

    image: Tensor | list[Tensor]
    target: Tensor


class MaskedBatch(NamedTuple):
    """A batch with optional targets and masks. ``image`` contains features ``(N, F)`` if the descriptor is frozen."""

    image: Tensor | list[Tensor]
    target: Tensor | None
    region_mask: Tensor | list[Tensor | None] | None


def parse_batch(batch: Any) -> MaskedBatch:
    """Convert a tensor of images, a sequence ``(images, labels)`` or a dict with ``image`` to a ``MaskedBatch``."""
    if isinstance(batch, MaskedBatch):
        return batch
    if isinstance(batch, Tensor):
        return MaskedBatch(batch, target=None, region_mask=None)
    if isinstance(batch, Mapping):
        if "image" not in batch:
            raise InputError(f"A dict batch requires the key 'image', got the keys {list(batch)}.")
        target = next((batch[key] for key in _TARGET_KEYS if key in batch), None)
        return MaskedBatch(batch["image"], target, batch.get("region_mask"))
    if not isinstance(batch, list | tuple) or not batch:
        raise InputError(f"A batch must be (images, labels) or a dict, got {type(batch).__name__}.")
    images, *remaining_fields = batch
    return MaskedBatch(images, target=remaining_fields[0] if remaining_fields else None, region_mask=None)


def get_batch_targets(batch: MaskedBatch) -> Tensor:
    """Return the targets of ``batch`` as a tensor with a row for each image, or raise ``InputError``."""
    if batch.target is None:
        raise InputError("A batch must be (images, labels) or a dict with 'image' and 'label', got no labels.")
    try:
        targets: Tensor = torch.atleast_1d(torch.as_tensor(batch.target))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"The labels of a batch must be numbers, got {batch.target!r:.100}.") from error
    if len(targets) != len(batch.image):
        raise InputError(
            f"A batch of {len(batch.image)} images requires one label for each image, "
            f"got labels of shape {tuple(targets.shape)}."
        )
    return targets
