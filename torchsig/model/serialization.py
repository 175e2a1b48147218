"""Conversion between modules and descriptions that contain only plain data.

The description of a module is ``{"class": name, "options": {keyword: value}}``, in which a value can be another
description. The full description of a ``HybridDescriptor`` also has a ``"composition"``: the parts that its recipe
built. Class names, constructor keywords and ``state_dict`` keys are therefore part of the checkpoint format.
"""

from contextlib import nullcontext
from typing import Any

import numpy as np
import torch

from torchsig.descriptors.backbone import Backbone
from torchsig.descriptors.hybrid import HybridDescriptor, restore_hybrid_descriptor
from torchsig.descriptors.pooled import Composition
from torchsig.errors import InputError
from torchsig.layers.base import Module
from torchsig.option_names import format_option
from torchsig.randomness import fork_generator

_registered_classes: dict[str, type[Module]] = {}


def register[ModuleType: type[Module]](cls: ModuleType) -> ModuleType:
    """Allow ``load`` to instantiate a user-defined descriptor or head. This function also works as a class decorator.

    Args:
        cls: The class, whose constructor is trusted to run with the options in a checkpoint.

    Returns:
        ``cls``, unchanged.
    """
    _registered_classes[_get_class_name(cls)] = cls
    return cls


def register_module_classes(model: torch.nn.Module) -> None:
    """Call ``register`` on the class of every torchsig ``Module`` in ``model``."""
    for module in model.modules():
        if isinstance(module, Module):
            register(type(module))


def is_library_class(cls: type) -> bool:
    """Return whether ``cls`` is defined in the torchsig package."""
    package_name = cls.__module__.partition(".")[0]
    return package_name == "torchsig"


def get_module_config(module: Any) -> Any:
    """Return the short description of ``module``, or of a list of modules: only class names and constructor options.

    It is the configuration that a user specifies. Two modules from different releases can have the same configuration
    and compute different features, so use ``serialize_module`` to store or to fingerprint a module.
    """
    return _convert_to_plain_data(module, include_composition=False)


def serialize_module(module: Any) -> Any:
    """Return the full description of ``module``, which together with its ``state_dict`` determines its output."""
    return _convert_to_plain_data(module, include_composition=True)


def serialize_composition(composition: Composition) -> dict[str, Any]:
    """Return the ``"composition"`` entry of a full description."""
    return {name: serialize_module(part) for name, part in composition._asdict().items()}


def deserialize_module(description: Any) -> Any:
    """Build the module of a ``description`` in the current format, without advancing any random number generator.

    Only library classes and registered classes are instantiated, and nothing is imported or downloaded. For a
    description that may come from an earlier release, use ``migration.deserialize_legacy_module``.
    """
    classes = _find_library_classes(Module) | _registered_classes
    with fork_generator():
        return _build_value(description, classes)


def _convert_to_plain_data(source: Any, include_composition: bool) -> Any:
    if isinstance(source, Module):
        options = {
            keyword: _convert_to_plain_data(option, include_composition) for keyword, option in source.options.items()
        }
        description = {"class": _get_class_name(type(source)), "options": options}
        if include_composition and isinstance(source, HybridDescriptor):
            description["composition"] = serialize_composition(source.get_composition())
        return description
    if isinstance(source, list | tuple):
        return [_convert_to_plain_data(element, include_composition) for element in source]
    if isinstance(source, np.generic):
        return _convert_to_plain_data(source.item(), include_composition)
    if source is not None and type(source) not in (bool, int, float, str):
        raise InputError(
            f"Serialized module options must be numbers, strings, lists or torchsig modules, got {source!r:.400}."
        )
    return source


def _build_value(description: Any, classes_by_name: dict[str, type[Module]]) -> Any:
    if isinstance(description, list):
        return [_build_value(element, classes_by_name) for element in description]
    if not isinstance(description, dict):
        return description
    cls = classes_by_name.get(description["class"])
    if cls is None:
        raise InputError(
            f"The checkpoint requires the unregistered class {description['class']!r}. Register a trusted class "
            f"with torchsig.register, or pass it as {format_option('model.descriptor')} or "
            f"{format_option('model.head')}."
        )
    options = {
        keyword: _build_value(option_description, classes_by_name)
        for keyword, option_description in description["options"].items()
    }
    if "composition" not in description:
        return _instantiate_class(cls, options)

    composition = Composition(
        **{keyword: _build_value(part, classes_by_name) for keyword, part in description["composition"].items()}
    )
    if cls is HybridDescriptor:
        return restore_hybrid_descriptor(composition, options)
    if not issubclass(cls, HybridDescriptor):
        raise TypeError(f"{description['class']} does not accept a composition.")
    # A user subclass's constructor can add state, so it must run. `composition` then replaces the constructed parts.
    descriptor = _instantiate_class(cls, options)
    descriptor.set_composition(composition)
    return descriptor


def _instantiate_class[ModuleType: Module](cls: type[ModuleType], options: dict[str, Any]) -> ModuleType:
    is_backbone = issubclass(cls, Backbone)
    # The weights are in the checkpoint, so a backbone does not download them.
    arguments = options | {"pretrained": False} if is_backbone else options
    # Constructors in timm and in user code draw from the global generator instead of `get_generator()`.
    uses_global_generator = is_backbone or not is_library_class(cls)
    with torch.random.fork_rng(devices=[]) if uses_global_generator else nullcontext():
        module = cls(**arguments)
    module.options |= options
    return module


def _get_class_name(cls: type) -> str:
    return cls.__name__ if is_library_class(cls) else f"{cls.__module__}.{cls.__qualname__}"


def _find_library_classes(base_class: type[Module]) -> dict[str, type[Module]]:
    """Return the library's classes among ``base_class`` and its descendants, keyed by name."""
    classes = {base_class.__name__: base_class} if is_library_class(base_class) else {}
    for subclass in base_class.__subclasses__():
        classes |= _find_library_classes(subclass)
    return classes
