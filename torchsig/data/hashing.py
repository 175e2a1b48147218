"""Hashes of data, pixels and modules, which are used as cache keys and to identify a model's training images."""

import hashlib
import inspect
import json
import uuid
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from torchsig.layers.base import Module
from torchsig.model.serialization import is_library_class, serialize_module


def compute_hash(*parts: bytes | str | memoryview) -> str:
    """Return a 128-bit hash of ``parts`` in hexadecimal."""
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(part.encode(errors="surrogateescape") if isinstance(part, str) else part)
        hasher.update(b"\0")
    return hasher.hexdigest()[:32]


def compute_pixel_hash(image: Tensor, region_mask: Tensor | None = None) -> str:
    """Hash the pixels of ``image`` ``(C, H, W)`` and ``region_mask`` ``(1, H, W)``, regardless of file format."""
    if region_mask is not None:
        # Checkpoints store these hashes, so the mask must remain the last channel.
        image = torch.cat([image, region_mask.to(image.dtype)])
    pixel_bytes = torch.stack(image.unbind(), 2).flatten().view(torch.uint8)
    return compute_hash(str(image.shape), pixel_bytes.numpy().data)


@cache
def compute_library_hash() -> str:
    """Hash the source of torchsig, so that one version never reads the cached results of another."""
    source_paths = sorted(Path(__file__).parents[1].rglob("*.py"))
    return compute_hash(*(path.read_bytes() for path in source_paths))


def compute_module_hash(module: Module) -> str:
    """Hash the options and the state of ``module``, and the source of torchsig."""
    state_bytes = (tensor.cpu().contiguous().flatten().view(torch.uint8) for tensor in module.state_dict().values())
    description = json.dumps(serialize_module(module))
    return compute_hash(compute_library_hash(), description, *(tensor.numpy().data for tensor in state_bytes))


def compute_external_source_hash(module: Module) -> str:
    """Hash the source files of the non-torchsig classes in ``module``, which ``compute_module_hash`` omits.

    If a class has no source file, as in a notebook, the result is unique, since an edit could not be detected.
    """
    classes = dict.fromkeys(cls for submodule in module.modules() for cls in type(submodule).__mro__)
    external_classes = [cls for cls in classes if issubclass(cls, torch.nn.Module) and not is_library_class(cls)]
    try:
        return compute_hash(*(Path(inspect.getfile(cls)).read_bytes() for cls in external_classes))
    except OSError, TypeError:
        return uuid.uuid4().hex
