"""The ``HybridDescriptor`` of checkpoint format 2 (release 0.2.0), as a stored composition.

This module is frozen. It deliberately shares no code with ``descriptors.hybrid_recipe``, and passes every option that
affects the output explicitly, so that neither a new recipe nor a new default can change the output.
"""

import math
from typing import Any

from torchsig.descriptors.pooled import Block, Composition
from torchsig.functional.channels import GRAY_CHANNEL_NAMES, RGB_CHANNEL_NAMES, resolve_channel_names
from torchsig.layers.codebook import CodebookPool
from torchsig.layers.local import LocalFeatures
from torchsig.layers.nuisance import NuisanceProjection
from torchsig.layers.pools import CovariancePool, ExtremePool, MeanPool, OutlierPool, Pool
from torchsig.layers.whitening import Whitening
from torchsig.model.serialization import serialize_composition
from torchsig.randomness import fork_generator

_COMMON_MEASURES = ("gradient", "laplacian", "orientation", "coherence", "spot")
_FINE_MEASURES = (*_COMMON_MEASURES, "spot_peak", "line_peak", "isophote")
_COARSE_MEASURES = (*_COMMON_MEASURES, "shear", "colour_gradient", "colour_laplacian", "outward")
_OCTAVE_MEASURES = (
    (*_FINE_MEASURES, "shear"),
    (*_FINE_MEASURES, "skew", "tint", "colour_gradient", "colour_laplacian"),
    (*_COARSE_MEASURES, "spot_peak", "tint", "skew", "alignment"),
    _COARSE_MEASURES,
)
_MAX_DETAILED_CHANNEL_COUNT = 8
_DEFAULT_STEP = 8
_DEFAULT_COMPONENT_COUNT = 32
_LARGE_COMPONENT_COUNT = 48
# The approximate number of texture features of all channels. A covariance of D components has about D²/2 values.
_TEXTURE_FEATURE_BUDGET = 4000
_PRIMARY_TEXTURE_MAPS = ("gradient_0", "laplacian_1", "gradient_2")


def describe_hybrid_descriptor(options: dict[str, Any]) -> dict[str, Any]:
    """Return the full description of a format 2 descriptor with ``options``.

    A step that ``fit`` selected is not among the options. Loading the ``state_dict`` restores the step from ``layout``.
    """
    with fork_generator():
        composition = _Format2Recipe(options).build_composition()
    return {"class": "HybridDescriptor", "options": options, "composition": serialize_composition(composition)}


class _Format2Recipe:
    def __init__(self, options: dict[str, Any]) -> None:
        self.codes: int = options["codes"]
        self.focus: float = options["focus"]
        self.lesion: bool = options["lesion"]
        self.learnable: bool = options["learnable"]
        self.requires_fit = self.codes > 0
        self.channel_names = resolve_channel_names(3 if options["channels"] is None else options["channels"])
        self.is_photograph = self.channel_names in (GRAY_CHANNEL_NAMES, RGB_CHANNEL_NAMES)
        self.local = LocalFeatures(
            channels=self.channel_names,
            measures=_OCTAVE_MEASURES,
            centred=self.requires_fit,
            vignette=self.requires_fit and self.is_photograph,
            zoom=options["zoom"],
            clamp=False,
            step=_DEFAULT_STEP if options["step"] is None else options["step"],
            grid=(2, 128),
            learnable=self.learnable,
        )

    def build_composition(self) -> Composition:
        blocks = self._build_photograph_blocks() if self.is_photograph else self._build_multichannel_blocks()
        nuisance = None
        if self.requires_fit:
            nuisance = NuisanceProjection([len(block.feature_names) for block in blocks], rank=24)
        return Composition(self.local, blocks, self.focus, nuisance)

    def _build_photograph_blocks(self) -> list[Block]:
        color_names = self.local.names_of("colour")
        texture_names = self.local.names_of("texture")
        orientation_names = self.local.names_of("orientation")
        appearance_names = color_names + texture_names + self.local.names_of("colour_texture")
        has_color_weight = not self.requires_fit or self.channel_names == GRAY_CHANNEL_NAMES
        stateless_blocks = [
            _build_block("colour", color_names, MeanPool(), own_weight=has_color_weight),
            _build_block("orientation/covariance", orientation_names, CovariancePool(exact=False)),
            _build_block("orientation/mean", orientation_names + self.local.names_of("overall"), MeanPool()),
            _build_block("extremes", appearance_names + orientation_names, ExtremePool()),
        ]
        if not self.requires_fit:
            bands = _split_into_bands(appearance_names)
            band_blocks = [
                _build_block(f"covariance/{band}", names, CovariancePool(exact=False)) for band, names in bands.items()
            ]
            return band_blocks + stateless_blocks

        center_names = appearance_names + self.local.names_of("place")
        blocks = [
            self._build_whitened_block("frame/texture", texture_names, power=0.6),
            self._build_whitened_block("frame/smoothed", appearance_names, power=0.5, view="smoothed"),
            *stateless_blocks,
            *self._build_outlier_blocks(appearance_names + orientation_names),
            *self._build_center_blocks(center_names),
        ]
        if self.lesion:
            for region in ("inside", "border", "outside"):
                blocks.append(self._build_whitened_block(f"lesion/{region}", center_names, power=0.4, region=region))
        return blocks

    def _build_multichannel_blocks(self) -> list[Block]:
        intensity_names = self.local.names_of("colour")
        blocks = [
            _build_block("channels/intensity", intensity_names, MeanPool()),
            _build_block("channels/covariance", intensity_names, CovariancePool(exact=False)),
        ]
        for channel in self.channel_names:
            blocks += self._build_channel_blocks(channel)
        if not self.requires_fit:
            return blocks

        texture_names = self.local.names_of("texture")
        if len(self.channel_names) > _MAX_DETAILED_CHANNEL_COUNT:
            texture_names = [name for name in texture_names if name.endswith(_PRIMARY_TEXTURE_MAPS)]
        joint_names = intensity_names + texture_names
        return [
            *blocks,
            self._build_whitened_block("channels/spectrum", intensity_names, power=1.0, pool=MeanPool()),
            self._build_whitened_block("frame/covariance", joint_names, power=0.5),
            *self._build_outlier_blocks(joint_names),
            *self._build_center_blocks([*joint_names, f"{self.channel_names[0]}/radius"]),
        ]

    def _build_channel_blocks(self, channel: str) -> list[Block]:
        is_detailed = len(self.channel_names) <= _MAX_DETAILED_CHANNEL_COUNT
        input_names = self.local.names_of("colour", channel) + self.local.names_of("texture", channel)
        if self.requires_fit:
            components = min(
                _DEFAULT_COMPONENT_COUNT, math.isqrt(2 * _TEXTURE_FEATURE_BUDGET // len(self.channel_names))
            )
            blocks = [
                self._build_whitened_block(f"{channel}/texture", input_names, power=0.6, component_count=components)
            ]
        else:
            blocks = [
                _build_block(
                    f"{channel}/texture", input_names, CovariancePool(exact=False) if is_detailed else MeanPool()
                )
            ]
        if is_detailed or not self.requires_fit:
            blocks.append(_build_block(f"{channel}/extremes", input_names, ExtremePool()))
        if is_detailed:
            orientation_names = self.local.names_of("orientation", channel) + self.local.names_of("overall", channel)
            blocks.append(_build_block(f"{channel}/orientation", orientation_names, MeanPool()))
        return blocks

    def _build_outlier_blocks(self, input_names: list[str]) -> list[Block]:
        pool = OutlierPool(min(len(input_names), _LARGE_COMPONENT_COUNT), directions=128)
        return [
            self._build_whitened_block("spots/salient", input_names, power=0.6, region="salient"),
            self._build_whitened_block(
                "spots/outliers",
                input_names,
                power=0.7,
                component_count=_LARGE_COMPONENT_COUNT,
                pool=pool,
                view="contrast",
            ),
        ]

    def _build_center_blocks(self, input_names: list[str]) -> list[Block]:
        blocks = [
            self._build_whitened_block(
                "centre/covariance", input_names, power=0.4, component_count=_LARGE_COMPONENT_COUNT, region="centre"
            )
        ]
        invariant_names = [name for name in input_names if name != "luminance"]
        if self.channel_names != RGB_CHANNEL_NAMES:
            codebook = CodebookPool(
                len(invariant_names), 2 * self.codes, components=_LARGE_COMPONENT_COUNT, learnable=self.learnable
            )
            return [*blocks, _build_block("centre/codebook", invariant_names, codebook, "centre")]
        for band, band_names in _split_into_bands(invariant_names).items():
            codebook = CodebookPool(len(band_names), self.codes, components=64, learnable=self.learnable)
            covariance_names = [name for name in band_names if name != "radius"]
            blocks.append(
                _build_block(f"centre/{band}/covariance", covariance_names, CovariancePool(exact=False), "centre")
            )
            blocks.append(_build_block(f"centre/{band}/codebook", band_names, codebook, "centre"))
        return blocks

    def _build_whitened_block(
        self,
        block_name: str,
        input_names: list[str],
        power: float,
        component_count: int = _DEFAULT_COMPONENT_COUNT,
        pool: Pool | None = None,
        region: str = "frame",
        view: str = "plain",
    ) -> Block:
        whitening = Whitening(len(input_names), component_count, power, self.learnable)
        return Block(
            block_name, input_names, pool or CovariancePool(exact=False), region, whitening, view, own_weight=True
        )


def _build_block(
    block_name: str, inputs: list[str], pool: Pool, region: str = "frame", own_weight: bool = True
) -> Block:
    return Block(block_name, inputs, pool, region, whitening=None, view="plain", own_weight=own_weight)


def _split_into_bands(map_names: list[str]) -> dict[str, list[str]]:
    """Split ``map_names`` into octaves 0-1 and octaves 2-3. A map without an octave is in both bands."""
    return {
        "fine": [name for name in map_names if not name.endswith(("_2", "_3"))],
        "coarse": [name for name in map_names if not name.endswith(("_0", "_1"))],
    }
