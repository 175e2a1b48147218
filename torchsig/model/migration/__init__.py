"""Migration of module descriptions from earlier checkpoint formats.

Formats 1 and 2 stored only the options of a ``HybridDescriptor``. ``format_1`` and ``format_2`` each contain a frozen
copy of the recipe of their release, which must never change. Since format 3, a checkpoint stores the composition.
Both formats also predate the IBSI defaults of ``HaralickDescriptor``, and the exact root of ``CovariancePool``.
"""

from typing import Any

from torch import nn

from torchsig.layers.pools import CovariancePool
from torchsig.model.migration import format_1, format_2
from torchsig.model.serialization import deserialize_module

# The options with which `HaralickDescriptor` computes the features of formats 1 and 2.
_LEGACY_HARALICK_OPTIONS = {"level_range": "full", "metric": "euclidean", "convention": "mahotas"}
_DEFAULT_HARALICK_OPTIONS = {"level_range": "region", "metric": "chebyshev", "convention": "ibsi"}


def deserialize_legacy_module(description: Any) -> Any:
    """Build the module of a ``description`` in any format, without advancing any random number generator.

    The format is inferred from the keys of ``description``, so no version number is required. A ``state_dict`` of
    format 1 must also be converted, with ``format_1.migrate_state``.
    """
    return deserialize_module(_migrate_description(description))


def restore_truncated_roots(model: nn.Module) -> None:
    """Set ``exact=False`` on every ``CovariancePool`` of ``model``, including those that a user's class constructs."""
    for module in model.modules():
        if isinstance(module, CovariancePool):
            module.exact = False


def match_legacy_defaults(requested_config: dict[str, Any], loaded_config: dict[str, Any]) -> dict[str, Any]:
    """Return ``requested_config``, with the legacy defaults if ``loaded_config`` is a module that has them.

    The config file of an earlier release lacks the options that were added later, so it requests the current defaults.
    """
    requested_options = requested_config["options"]
    if (
        requested_config["class"] == "HaralickDescriptor"
        and _DEFAULT_HARALICK_OPTIONS.items() <= requested_options.items()
        and _LEGACY_HARALICK_OPTIONS.items() <= loaded_config["options"].items()
    ):
        return requested_config | {"options": requested_options | _LEGACY_HARALICK_OPTIONS}
    return requested_config


def _migrate_description(description: Any) -> Any:
    if isinstance(description, list):
        return [_migrate_description(element) for element in description]
    if not isinstance(description, dict) or "composition" in description:
        return description
    options = description["options"]
    if description["class"] == "Preprocess":
        return description | {"options": {"has_legacy_decoding": True} | options}
    if description["class"] == "HaralickDescriptor":
        return description | {"options": _LEGACY_HARALICK_OPTIONS | options}
    if description["class"] != "HybridDescriptor":
        migrated_options = {keyword: _migrate_description(argument) for keyword, argument in options.items()}
        return description | {"options": migrated_options}
    # Format 2 added the option `channels`.
    if "channels" in options:
        return format_2.describe_hybrid_descriptor(options)
    return format_1.describe_hybrid_descriptor(options)
