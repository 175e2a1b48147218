"""The recipe that defines the blocks of a new ``HybridDescriptor``.

Checkpoints store the composition that the recipe built, so a change to this module requires no migration.
"""

import math
from dataclasses import dataclass

from torchsig.descriptors.pooled import Block, Composition
from torchsig.errors import InputError
from torchsig.functional.channels import GRAY_CHANNEL_NAMES, RGB_CHANNEL_NAMES
from torchsig.functional.grid import DEFAULT_STEP
from torchsig.functional.pooling_regions import LESION_REGIONS
from torchsig.layers.codebook import CodebookPool
from torchsig.layers.local import LocalFeatures
from torchsig.layers.nuisance import NuisanceProjection
from torchsig.layers.pools import CovariancePool, ExtremePool, MeanPool, OutlierPool, Pool
from torchsig.layers.whitening import Whitening

# A covariance of D components has D(D+1)/2 values. Both counts are multiples of the SIMD vector length.
_DEFAULT_COMPONENT_COUNT = 32
_LARGE_COMPONENT_COUNT = 48
_NUISANCE_RANK = 24
_OUTLIER_DIRECTION_COUNT = 128
# A larger step is faster, and does not reduce accuracy while the grid has this many points along an edge.
_MIN_GRID_SIZE = 18
_MAX_STEP = 12
# Color features require a denser grid.
_MAX_RGB_STEP = 10
# With more channels than this, fewer features are computed per channel.
_MAX_DETAILED_CHANNEL_COUNT = 8
# The approximate number of texture features of all channels of a multichannel image.
_TEXTURE_FEATURE_BUDGET = 4000
# The texture maps of each channel that the cross-channel blocks use if there are many channels.
_PRIMARY_TEXTURE_MAPS = ("gradient_0", "laplacian_1", "gradient_2")


def select_step(area: float, channel_names: list[str]) -> int:
    """Return the grid step for images or regions of ``area`` pixels."""
    max_step = _MAX_RGB_STEP if channel_names == RGB_CHANNEL_NAMES else _MAX_STEP
    return min(max(round(math.sqrt(area) / _MIN_GRID_SIZE), DEFAULT_STEP), max_step)


@dataclass(frozen=True)
class HybridRecipe:
    """A builder of compositions. The fields are the arguments of ``HybridDescriptor`` with the same names."""

    codes: int
    focus: float
    lesion: bool
    zoom: float
    learnable: bool
    step: int | None

    @property
    def requires_fit(self) -> bool:
        """Whether the composition has state that is fitted from data."""
        return self.codes > 0

    def build_composition(self, channel_names: list[str]) -> Composition:
        """Return new, unfitted parts for images with the channels ``channel_names``."""
        is_photograph = channel_names in (GRAY_CHANNEL_NAMES, RGB_CHANNEL_NAMES)
        if self.lesion and not is_photograph:
            raise InputError(f"lesion=True requires gray or RGB images, got channels={channel_names}.")
        local_features = LocalFeatures(
            channel_names,
            centred=self.requires_fit,
            vignette=self.requires_fit and is_photograph,
            zoom=self.zoom,
            step=DEFAULT_STEP if self.step is None else self.step,
            learnable=self.learnable,
        )
        if is_photograph:
            blocks = self._build_photograph_blocks(local_features)
        else:
            blocks = self._build_multichannel_blocks(local_features, channel_names)
        nuisance = None
        if self.requires_fit:
            nuisance = NuisanceProjection([len(block.feature_names) for block in blocks], rank=_NUISANCE_RANK)
        return Composition(local_features, blocks, self.focus, nuisance)

    def _build_photograph_blocks(self, local_features: LocalFeatures) -> list[Block]:
        color_names = local_features.names_of("colour")
        texture_names = local_features.names_of("texture")
        orientation_names = local_features.names_of("orientation")
        appearance_names = color_names + texture_names + local_features.names_of("colour_texture")
        # With a separate weight, the mean color would dominate whenever exposure happens to correlate with the class.
        has_color_weight = not self.requires_fit or local_features.channels == GRAY_CHANNEL_NAMES
        stateless_blocks = [
            Block("colour", color_names, MeanPool(), own_weight=has_color_weight),
            Block("orientation/covariance", orientation_names, CovariancePool(exact=False)),
            Block("orientation/mean", orientation_names + local_features.names_of("overall"), MeanPool()),
            Block("extremes", appearance_names + orientation_names, ExtremePool()),
        ]
        if not self.requires_fit:
            bands = _split_into_bands(appearance_names)
            band_blocks = [
                Block(f"covariance/{band}", names, CovariancePool(exact=False)) for band, names in bands.items()
            ]
            return band_blocks + stateless_blocks

        center_names = appearance_names + local_features.names_of("place")
        blocks = [
            self._build_whitened_block("frame/texture", texture_names, power=0.6),
            self._build_whitened_block("frame/smoothed", appearance_names, power=0.5, view="smoothed"),
            *stateless_blocks,
            *self._build_outlier_blocks(appearance_names + orientation_names),
            *self._build_center_blocks(center_names, split_bands=local_features.channels == RGB_CHANNEL_NAMES),
        ]
        if self.lesion:
            for region in LESION_REGIONS:
                blocks.append(self._build_whitened_block(f"lesion/{region}", center_names, power=0.4, region=region))
        return blocks

    def _build_multichannel_blocks(self, local_features: LocalFeatures, channel_names: list[str]) -> list[Block]:
        """Build separate blocks for each channel, so that a head can select channels, and then cross-channel blocks."""
        intensity_names = local_features.names_of("colour")
        blocks = [
            Block("channels/intensity", intensity_names, MeanPool()),
            Block("channels/covariance", intensity_names, CovariancePool(exact=False)),
        ]
        for channel in channel_names:
            blocks += self._build_channel_blocks(local_features, channel, len(channel_names))
        if not self.requires_fit:
            return blocks

        texture_names = local_features.names_of("texture")
        if len(channel_names) > _MAX_DETAILED_CHANNEL_COUNT:
            texture_names = [name for name in texture_names if name.endswith(_PRIMARY_TEXTURE_MAPS)]
        joint_names = intensity_names + texture_names
        return [
            *blocks,
            # Spectral bands are highly correlated, and materials differ mainly in the minor principal components.
            self._build_whitened_block("channels/spectrum", intensity_names, power=1.0, pool=MeanPool()),
            self._build_whitened_block("frame/covariance", joint_names, power=0.5),
            *self._build_outlier_blocks(joint_names),
            *self._build_center_blocks([*joint_names, f"{channel_names[0]}/radius"], split_bands=False),
        ]

    def _build_channel_blocks(self, local_features: LocalFeatures, channel: str, channel_count: int) -> list[Block]:
        is_detailed = channel_count <= _MAX_DETAILED_CHANNEL_COUNT
        input_names = local_features.names_of("colour", channel) + local_features.names_of("texture", channel)
        if self.requires_fit:
            components = min(_DEFAULT_COMPONENT_COUNT, math.isqrt(2 * _TEXTURE_FEATURE_BUDGET // channel_count))
            blocks = [
                self._build_whitened_block(f"{channel}/texture", input_names, power=0.6, component_count=components)
            ]
        else:
            blocks = [
                Block(f"{channel}/texture", input_names, CovariancePool(exact=False) if is_detailed else MeanPool())
            ]
        if is_detailed or not self.requires_fit:
            blocks.append(Block(f"{channel}/extremes", input_names, ExtremePool()))
        if is_detailed:
            orientation_names = local_features.names_of("orientation", channel) + local_features.names_of(
                "overall", channel
            )
            blocks.append(Block(f"{channel}/orientation", orientation_names, MeanPool()))
        return blocks

    def _build_outlier_blocks(self, input_names: list[str]) -> list[Block]:
        pool = OutlierPool(min(len(input_names), _LARGE_COMPONENT_COUNT), directions=_OUTLIER_DIRECTION_COUNT)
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

    def _build_center_blocks(self, input_names: list[str], split_bands: bool) -> list[Block]:
        """Build the ``centre`` blocks. RGB requires ``split_bands``, because a single projection is too lossy."""
        blocks = [
            self._build_whitened_block(
                "centre/covariance", input_names, power=0.4, component_count=_LARGE_COMPONENT_COUNT, region="centre"
            )
        ]
        # A change of exposure would reassign points to other units, which no linear projection could undo.
        invariant_names = [name for name in input_names if name != "luminance"]
        if not split_bands:
            codebook = CodebookPool(
                len(invariant_names), 2 * self.codes, _LARGE_COMPONENT_COUNT, learnable=self.learnable
            )
            return [*blocks, Block("centre/codebook", invariant_names, codebook, "centre")]
        for band, band_names in _split_into_bands(invariant_names).items():
            codebook = CodebookPool(len(band_names), self.codes, learnable=self.learnable)
            # The mean radius is almost constant, so an image with another aspect ratio would be an outlier.
            covariance_names = [name for name in band_names if name != "radius"]
            blocks.append(Block(f"centre/{band}/covariance", covariance_names, CovariancePool(exact=False), "centre"))
            blocks.append(Block(f"centre/{band}/codebook", band_names, codebook, "centre"))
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
        return Block(block_name, input_names, pool or CovariancePool(exact=False), region, whitening, view)


def _split_into_bands(map_names: list[str]) -> dict[str, list[str]]:
    """Split ``map_names`` into octaves 0-1 and octaves 2-3. A map without an octave is in both bands."""
    return {
        "fine": [name for name in map_names if not name.endswith(("_2", "_3"))],
        "coarse": [name for name in map_names if not name.endswith(("_0", "_1"))],
    }
