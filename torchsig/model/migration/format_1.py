"""The ``HybridDescriptor`` of checkpoint format 1 (release 0.1.0), as an equivalent ``PooledDescriptor``.

This module is frozen. Every option that affects the output is passed explicitly, so that no default can change the
output.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from torchsig.descriptors.pooled import Block, Composition, PooledDescriptor
from torchsig.functional.measures import get_map_names
from torchsig.heads.ood_detector import OODDetector
from torchsig.layers.codebook import CodebookPool
from torchsig.layers.local import LocalFeatures
from torchsig.layers.nuisance import NuisanceProjection
from torchsig.layers.pools import CovariancePool, MeanPool, Pool
from torchsig.layers.whitening import Whitening
from torchsig.model.serialization import serialize_composition
from torchsig.randomness import fork_generator

_COLOR_NAMES = ("luminance", "red_green", "yellow_blue")
_FINE_MEASURES = (
    "gradient", "laplacian", "coherence", "spot", "spot_peak", "line_peak", "isophote", "tint", "colour_gradient",
)  # fmt: skip
_COARSE_MEASURES = ("gradient", "laplacian", "colour_laplacian", "outward")
_OCTAVE_MEASURES = (
    (*_FINE_MEASURES, "shear"),
    (*_FINE_MEASURES, "colour_laplacian", "skew"),
    (*_COARSE_MEASURES, "coherence", "spot", "shear", "alignment", "colour_gradient"),
    _COARSE_MEASURES,
)
_BAND_OCTAVES = {"fine": (0,), "medium": (1,), "coarse": (2, 3)}
_RING_COUNT = 5
_JOINT_COMPONENT_COUNT = 48
_LESION_COMPONENT_COUNT = 32


def describe_hybrid_descriptor(options: dict[str, Any]) -> dict[str, Any]:
    """Return the description of the ``PooledDescriptor`` that equals a format 1 descriptor with ``options``."""
    with fork_generator():
        composition = _build_composition(
            options["codes"], options["focus"], options["lesion"], options["zoom"], options["learnable"]
        )
    return {"class": "PooledDescriptor", "options": serialize_composition(composition)}


def migrate_state(model: nn.Module, legacy_state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Convert the format 1 ``legacy_state`` to the keys of ``model``, which was built from the same checkpoint."""
    state = dict(legacy_state)
    for module_name, module in model.named_modules():
        prefix = f"{module_name}."
        if isinstance(module, OODDetector):
            # Format 1 had no detector, so the detector remains unfitted.
            state |= module.state_dict(prefix=prefix)
        elif isinstance(module, PooledDescriptor):
            _rename_descriptor_keys(state, prefix, module)
    return state


def _rename_descriptor_keys(state: dict[str, Tensor], prefix: str, descriptor: PooledDescriptor) -> None:
    def pop_submodule_state(submodule_name: str) -> dict[str, Tensor]:
        submodule_prefix = f"{prefix}{submodule_name}."
        keys = [key for key in state if key.startswith(submodule_prefix)]
        return {key.removeprefix(submodule_prefix): state.pop(key) for key in keys}

    # All blocks shared one whitening, and each used its leading components.
    whitening_state = pop_submodule_state("whitening")
    submodule_states = {"local.scales": pop_submodule_state("scales"), "nuisance": pop_submodule_state("resampling")}
    for block_index, block in enumerate(descriptor.parts):
        if block.whitening is not None:
            projection = whitening_state["projection"][:, : block.whitening.components]
            submodule_states[f"blocks.{block_index}.whitening"] = whitening_state | {"projection": projection}
        elif isinstance(block.pool, CodebookPool):
            band_index = list(_BAND_OCTAVES).index(block.name.removeprefix("codebook/"))
            submodule_states[f"blocks.{block_index}.pool"] = pop_submodule_state(f"codebooks.{band_index}")
    for submodule_name, submodule_state in submodule_states.items():
        state.update({f"{prefix}{submodule_name}.{key}": tensor for key, tensor in submodule_state.items()})


def _build_composition(code_count: int, focus: float, lesion: bool, zoom: float, learnable: bool) -> Composition:
    local_features = LocalFeatures(
        channels=3,
        measures=_OCTAVE_MEASURES,
        centred=True,
        vignette=True,
        zoom=zoom,
        clamp=True,
        step=8,
        grid=(16, 64),
        learnable=learnable,
    )
    map_names = _get_input_names(octaves=(0, 1, 2, 3))
    bands = {band: _get_input_names(octaves) for band, octaves in _BAND_OCTAVES.items()}

    def build_whitened_block(block_name: str, component_count: int, region: str) -> Block:
        whitening = Whitening(len(map_names), component_count, power=0.4, learnable=learnable)
        return _build_block(block_name, map_names, CovariancePool(exact=False), region, whitening)

    blocks = [
        _build_block(f"covariance/{band}", names, CovariancePool(exact=False), "centre")
        for band, names in bands.items()
    ]
    ring_names = [name for name in map_names if name != "radius"]
    for index in range(_RING_COUNT):
        blocks.append(_build_block(f"rings/{index}", ring_names, MeanPool(), f"ring_{index}"))
    if code_count == 0:
        return Composition(local_features, blocks, focus, nuisance=None)

    blocks.append(build_whitened_block("joint", _JOINT_COMPONENT_COUNT, "centre"))
    for band, names in bands.items():
        codebook = CodebookPool(len(names), code_count, components=64, learnable=learnable)
        blocks.append(_build_block(f"codebook/{band}", names, codebook, "centre"))
    if lesion:
        for region in ("inside", "border", "outside"):
            blocks.append(build_whitened_block(f"lesion/{region}", _LESION_COMPONENT_COUNT, region))
    feature_count = sum(len(block.feature_names) for block in blocks)
    return Composition(local_features, blocks, focus, NuisanceProjection([feature_count], rank=4))


def _build_block(
    block_name: str, inputs: list[str], pool: Pool, region: str, whitening: Whitening | None = None
) -> Block:
    return Block(block_name, inputs, pool, region, whitening, view="plain", own_weight=True)


def _get_input_names(octaves: Sequence[int]) -> list[str]:
    """Return the names of the color and position maps, then those of ``octaves``, in the order of format 1."""
    names = [*_COLOR_NAMES, *(f"relative_{color}" for color in _COLOR_NAMES), "radius"]
    for octave in octaves:
        for measure in _OCTAVE_MEASURES[octave]:
            names += get_map_names(measure, octave, _COLOR_NAMES)
    return names
