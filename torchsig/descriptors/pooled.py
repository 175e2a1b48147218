"""A descriptor composed of one dense feature map and any number of pooling blocks."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, chain, groupby, islice
from typing import NamedTuple, Self, cast

import numpy as np
import torch
from torch import Tensor, nn

from torchsig.descriptors.base import Descriptor
from torchsig.errors import InputError, NotFittedError
from torchsig.functional.channels import GRAY_CHANNEL_NAMES, RGB_CHANNEL_NAMES
from torchsig.functional.color import gray
from torchsig.functional.covariance import pool_covariances
from torchsig.functional.grid import smooth_maps
from torchsig.functional.perturbations import perturb_batch
from torchsig.functional.pooling import WeightedPoints, flatten_to_points
from torchsig.functional.pooling_regions import LESION_REGIONS, REGIONS, compute_region_weights
from torchsig.functional.primitives.bases import get_constant_tensor
from torchsig.functional.primitives.dynamic_sizes import has_dynamic_size, run_size_specific
from torchsig.functional.primitives.operators import run_in_thread_pool
from torchsig.functional.samples import Images, MaskedBatch, iterate_shuffled_images, sample_points
from torchsig.functional.tensors import check_images, disable_autocast, in_blocks
from torchsig.internals import assume_constant_result
from torchsig.layers.base import Fittable, Module
from torchsig.layers.local import LocalFeatures, LocalMaps, concatenate_local_maps
from torchsig.layers.nuisance import NuisanceProjection
from torchsig.layers.pools import CovariancePool, Pool
from torchsig.layers.whitening import Whitening
from torchsig.option_names import format_option
from torchsig.types import Array

_VIEWS = ("plain", "smoothed", "contrast")
# The Gaussian standard deviations, in grid steps, of the neighborhood for local contrast and of the smoothed view.
_CONTRAST_SIGMA = 3.0
_SMOOTHING_SIGMA = 1.5
# Added to the squared contrast, so that the salient weights of a uniform image are positive.
_SQUARED_CONTRAST_FLOOR = 1e-2
# Limits on the maps that `fit` stores in memory.
_MAX_FIT_IMAGES = 256
_MAX_FIT_VALUES = 1 << 26
# Limits on the maps that `fit` pools as one batch.
_MAX_BATCH_IMAGES = 8
_MAX_BATCH_VALUES = 1 << 22


class Block(Module):
    """One pool, with its input features and the spatial region over which it pools.

    Args:
        name: The prefix of the block's feature names.
        inputs: Names from ``LocalFeatures.feature_names``.
        pool: A pool, such as ``CovariancePool()``.
        region: ``frame`` weights all points equally, and ``salient`` by their contrast with their neighborhood.
            ``centre`` is a Gaussian window, and ``ring_0`` to ``ring_4`` are concentric rings. ``inside``, ``border``
            and ``outside`` split the ``centre`` window by a dark lesion.
        whitening: A projection that is applied to each point first.
        view: ``plain`` pools the maps unchanged, ``smoothed`` applies a low-pass filter, and ``contrast`` subtracts
            each point's neighborhood mean.
        own_weight: Whether the block is a separate entry of ``feature_blocks``, which a head weights separately.
            If False, the block is merged with the previous entry.
    """

    def __init__(
        self,
        name: str,
        inputs: Sequence[str],
        pool: Pool,
        region: str = "frame",
        whitening: Whitening | None = None,
        view: str = "plain",
        own_weight: bool = True,
    ) -> None:
        super().__init__(
            name=name,
            inputs=list(inputs),
            pool=pool,
            region=region,
            whitening=whitening,
            view=view,
            own_weight=own_weight,
        )
        if region not in REGIONS:
            raise InputError(f"region must be one of {', '.join(REGIONS)}, got {region!r}.")
        if view not in _VIEWS:
            raise InputError(f"view must be one of {', '.join(_VIEWS)}, got {view!r}.")
        self.name = name
        self.inputs = list(inputs)
        self.pool = pool
        self.region = region
        self.whitening = whitening
        self.view = view
        self.own_weight = own_weight

    @property
    def feature_names(self) -> list[str]:
        """The names of the block's features, without the prefix ``name``."""
        if self.whitening is not None:
            component_count = self.whitening.projection.shape[1]
            return self.pool.get_feature_names([str(index) for index in range(component_count)])
        # In a block such as "DAPI/texture", the feature names do not repeat the channel.
        channel_prefix = self.name.rpartition("/")[0] + "/"
        return self.pool.get_feature_names([name.removeprefix(channel_prefix) for name in self.inputs])

    def prepare_pool_inputs(
        self, maps: Tensor, region_weights: Tensor, coverage: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Apply ``whitening`` and ``view`` to the input ``maps``, and return the maps and pooling weights."""
        if self.whitening is not None:
            maps = self.whitening.whiten_maps(maps)
        if self.region == "salient":
            squared_contrast = (maps - smooth_maps(maps, _CONTRAST_SIGMA, coverage)).square().mean(1, keepdim=True)
            # The sixth power of the contrast lets a few outliers outweigh hundreds of typical points.
            region_weights = region_weights * (squared_contrast + _SQUARED_CONTRAST_FLOOR) ** 3
        return self.apply_view(maps, coverage), region_weights

    def apply_view(self, maps: Tensor, coverage: Tensor | None) -> Tensor:
        """Filter ``maps`` as ``view`` specifies, weighting each point by its ``coverage``."""
        if self.view == "smoothed":
            return smooth_maps(maps, _SMOOTHING_SIGMA, coverage)
        if self.view == "contrast":
            return maps - smooth_maps(maps, _CONTRAST_SIGMA, coverage)
        return maps


class Composition(NamedTuple):
    """The parts of a ``PooledDescriptor``. The field names are checkpoint keys."""

    local: LocalFeatures
    blocks: Sequence[Block]
    focus: float
    nuisance: NuisanceProjection | None


class PooledDescriptor(Descriptor):
    """``LocalFeatures``, followed by the pool of each ``Block``. ``fit`` requires no labels.

    Args:
        local: The layer that computes the dense feature maps.
        blocks: The pooling blocks, in the order of their features.
        focus: The standard deviation of the ``centre`` window, in units where the image's edges are at ±1.
        nuisance: A projection that attenuates the effects of rotation, exposure, tint, gamma, scale and compression.
    """

    block_element_count = 1 << 19

    def __init__(
        self,
        local: LocalFeatures,
        blocks: Sequence[Block],
        focus: float = 0.5,
        nuisance: NuisanceProjection | None = None,
    ) -> None:
        super().__init__(local=local, blocks=list(blocks), focus=focus, nuisance=nuisance)
        self.set_composition(Composition(local, blocks, focus, nuisance))

    def get_composition(self) -> Composition:
        """Return the current parts."""
        return Composition(self.local, self.parts, self.focus, self.nuisance)

    def set_composition(self, composition: Composition) -> None:
        """Replace all parts with those of ``composition``."""
        _check_composition(composition)
        self.local: LocalFeatures = composition.local
        self.blocks = nn.ModuleList(composition.blocks)
        self.focus: float = composition.focus
        self.nuisance: NuisanceProjection | None = composition.nuisance
        self.channels = self.local.channels or RGB_CHANNEL_NAMES

        # Blocks with equal inputs form a group, which shares one copy of the input maps.
        input_groups = list(dict.fromkeys(tuple(block.inputs) for block in composition.blocks))
        self._group_lengths = [len(input_names) for input_names in input_groups]
        self._block_group_indices = [input_groups.index(tuple(block.inputs)) for block in composition.blocks]
        map_indices = {name: index for index, name in enumerate(self.local.feature_names)}
        input_indices = [map_indices[name] for name in chain.from_iterable(input_groups)]
        # This is a cache key instead of a buffer, because weight averaging would truncate an integer buffer.
        self._input_index_bytes = np.array(input_indices, np.int64).tobytes()
        self._relative_luminance_index = map_indices.get("relative_luminance", 0)

    @property
    def parts(self) -> list[Block]:
        """The blocks, in the order of their features."""
        return cast(list[Block], list(self.blocks))

    @property
    def feature_groups(self) -> dict[str, list[str]]:
        """The feature names of each block, keyed by block name, such as ``covariance/fine``."""
        return {block.name: block.feature_names for block in self.parts}

    @property
    def feature_names(self) -> list[str]:
        return [f"{block_name}/{name}" for block_name, names in self.feature_groups.items() for name in names]

    @property
    def feature_blocks(self) -> list[int]:
        lengths: list[int] = []
        for block in self.parts:
            if block.own_weight or not lengths:
                lengths.append(0)
            lengths[-1] += len(block.feature_names)
        return lengths

    def set_channels(self, names: Sequence[str]) -> Self:
        is_convertible = self.channels in (GRAY_CHANNEL_NAMES, RGB_CHANNEL_NAMES) and len(names) in (1, 3)
        if len(names) != len(self.channels) and not is_convertible:
            raise InputError(
                f"{type(self).__name__} requires the channels {', '.join(self.channels)}, got "
                f"{len(names)} channels: {', '.join(names)}. Select the channels with {format_option('data.channels')}."
            )
        return self

    def checked(self, images: Tensor) -> Tensor:
        if self.channels == RGB_CHANNEL_NAMES:
            return self.as_rgb(images)
        channel_counts = (1, 3) if self.channels == GRAY_CHANNEL_NAMES else (len(self.channels),)
        check_images(images, self.min_edge_length, channels=channel_counts)
        return images if images.shape[-3] == len(self.channels) else gray(images)

    def describe(self, images: Tensor, mask: Tensor | None = None) -> Tensor:
        if has_dynamic_size(images):
            output_shape = (images.shape[0], _count_features(self))
            return run_size_specific(PooledDescriptor._describe_in_blocks, output_shape, images, mask=mask, module=self)
        return self._describe_block(images, mask)

    def _describe_in_blocks(self, images: Tensor, mask: Tensor | None) -> Tensor:
        return in_blocks(self._describe_block, images, block_element_count=self.block_element_count, mask=mask)

    def _describe_block(self, images: Tensor, mask: Tensor | None = None) -> Tensor:
        def describe_chunk(chunk: Tensor, chunk_mask: Tensor | None = None) -> Tensor:
            return self._pool_blocks(self.local.analyse(chunk, chunk_mask), has_masks=mask is not None)

        inputs = [images] if mask is None else [images, mask]
        features = run_in_thread_pool(describe_chunk, inputs, chain(self.parameters(), self.buffers()))
        return self._apply_nuisance_projection(features)

    def forward(self, images: Tensor, mask: Tensor | None = None) -> Tensor:
        """Compute the pooled features of each image, or of its region inside ``mask``.

        Args:
            images: ``(..., C, H, W)``, ``uint8`` or floating point.
            mask: Boolean or non-negative pixel weights ``(..., 1, H, W)``.

        Returns:
            Features ``(..., out_features)``.
        """
        if self.nuisance is not None and not self.nuisance.is_fitted:
            raise NotFittedError(
                f"{type(self).__name__} is not fitted: call fit(), or pass codes=0 to the constructor."
            )
        return super().forward(images, mask)

    def pool_local_maps(self, local_maps: LocalMaps, has_masks: bool) -> Tensor:
        """Return the features of ``local_maps`` from ``local.analyse``. Coverage is uniform unless ``has_masks``."""
        return self._apply_nuisance_projection(self._pool_blocks(local_maps, has_masks))

    def fit(self, images: Images, masks: Images | None = None) -> Self:
        """Fit the whitening projections, the pools and the nuisance projection. The result is deterministic.

        Args:
            images: A batch ``(..., C, H, W)``, or a list of images ``(C, H, W)`` of any sizes.
            masks: Boolean or weight masks: a tensor ``(..., 1, H, W)``, or a list with one mask for each image.

        Returns:
            This descriptor.
        """
        if not any(isinstance(module, Fittable) for module in self.modules()):
            return self
        has_masks = masks is not None
        with torch.no_grad(), disable_autocast(torch.empty(0, device=self._get_state_device())):
            sampled_maps = self._sample_local_maps(images, masks)
            self._fit_blocks(sampled_maps, has_masks)
            if self.nuisance is not None:
                features = self._pool_maps_in_batches(sampled_maps, has_masks)
                # Free `sampled_maps` before computing the maps of the perturbed images.
                del sampled_maps
                perturbed_maps = self._iterate_perturbed_maps(images, masks, image_count=len(features))
                self.nuisance.fit(features, self._pool_maps_in_batches(perturbed_maps, has_masks))
        return self

    def _get_state_device(self) -> torch.device:
        """Return the device of the parameters and buffers, or the CPU if there are none."""
        return next((tensor.device for tensor in chain(self.buffers(), self.parameters())), torch.device("cpu"))

    def _get_input_indices(self, like: Tensor) -> Tensor:
        return get_constant_tensor(_decode_indices, self._input_index_bytes, like=like)

    def _iterate_fit_images(self, images: Images, masks: Images | None) -> Iterator[MaskedBatch]:
        device = self._get_state_device()
        for image, mask in iterate_shuffled_images(images, masks):
            yield MaskedBatch(self.checked(image).to(device), None if mask is None else mask.to(device))

    def _sample_local_maps(self, images: Images, masks: Images | None) -> list[LocalMaps]:
        sampled_maps = []
        value_count = 0
        for image, mask in islice(self._iterate_fit_images(images, masks), _MAX_FIT_IMAGES):
            local_maps = self.local.analyse(image, mask)
            sampled_maps.append(local_maps)
            value_count += local_maps.maps.numel()
            if value_count > _MAX_FIT_VALUES:
                break
        return sampled_maps

    def _iterate_perturbed_maps(self, images: Images, masks: Images | None, image_count: int) -> Iterator[LocalMaps]:
        is_rgb = self.channels == RGB_CHANNEL_NAMES
        for seed, batch in enumerate(islice(self._iterate_fit_images(images, masks), image_count)):
            yield self.local.analyse(*perturb_batch(batch, is_rgb, seed))

    def _fit_blocks(self, sampled_maps: list[LocalMaps], has_masks: bool) -> None:
        region_weights_by_image = [self._compute_region_weights(local_maps) for local_maps in sampled_maps]

        def iterate_inputs(block: Block, indices: Tensor, for_pool: bool) -> Iterator[MaskedBatch]:
            # Indexing copies the maps, so a generator limits memory use to one image's copy.
            for local_maps, region_weights in zip(sampled_maps, region_weights_by_image, strict=True):
                maps = local_maps.maps[:, indices]
                weights = region_weights[block.region]
                coverage = local_maps.coordinates.coverage if has_masks else None
                if for_pool:
                    yield MaskedBatch(*block.prepare_pool_inputs(maps, weights, coverage))
                else:
                    yield MaskedBatch(block.apply_view(maps, coverage), weights)

        input_indices = self._get_input_indices(sampled_maps[0].maps)
        for block, indices in zip(self.parts, self._split_inputs_by_block(input_indices, dim=0), strict=True):
            if block.whitening is not None:
                block.whitening.fit(sample_points(iterate_inputs(block, indices, for_pool=False), len(sampled_maps)))
            if isinstance(block.pool, Fittable):
                block.pool.fit_points(sample_points(iterate_inputs(block, indices, for_pool=True), len(sampled_maps)))

    def _pool_maps_in_batches(self, image_maps: Iterable[LocalMaps], has_masks: bool) -> Tensor:
        """Pool the maps of single images, batching consecutive maps of equal shape, which is much faster."""
        features = []
        for shape, group in groupby(image_maps, key=lambda local_maps: local_maps.maps.shape):
            batch_size = max(1, min(_MAX_BATCH_IMAGES, _MAX_BATCH_VALUES // shape.numel()))
            for batch in batched(group, batch_size, strict=False):
                features.append(self._pool_blocks(concatenate_local_maps(batch), has_masks))
        return torch.cat(features)

    def _split_inputs_by_block(self, inputs: Tensor, dim: int) -> list[Tensor]:
        """Split ``inputs``, which follows ``_get_input_indices`` along ``dim``, into one view for each block."""
        groups = torch.split_with_sizes(inputs, self._group_lengths, dim)
        return [groups[index] for index in self._block_group_indices]

    def _compute_region_weights(self, local_maps: LocalMaps) -> dict[str, Tensor]:
        regions = [block.region for block in self.parts]
        relative_luminance = local_maps.maps[:, self._relative_luminance_index, None]
        return compute_region_weights(
            regions, local_maps.coordinates, local_maps.visible_coverage, relative_luminance, self.focus
        )

    def _pool_blocks(self, local_maps: LocalMaps, has_masks: bool) -> Tensor:
        """Return the concatenated features of all blocks, before the nuisance projection."""
        region_weights = self._compute_region_weights(local_maps)
        region_weights = {region: _normalize_weights(weights) for region, weights in region_weights.items()}
        coverage = local_maps.coordinates.coverage if has_masks else None
        blocks = self.parts
        selected_maps = local_maps.maps.index_select(1, self._get_input_indices(local_maps.maps))
        block_inputs = self._split_inputs_by_block(selected_maps, dim=1)
        point_sets = []
        for block, input_maps in zip(blocks, block_inputs, strict=True):
            maps, weights = block.prepare_pool_inputs(input_maps, region_weights[block.region], coverage)
            if block.region == "salient":
                weights = _normalize_weights(weights)
            point_sets.append(WeightedPoints(flatten_to_points(maps), weights.flatten(1)))

        # The default recipe's covariances are pooled in one call, which batches most of their operations.
        covariance_indices = [
            index
            for index, block in enumerate(blocks)
            if isinstance(block.pool, CovariancePool) and not block.pool.exact
        ]
        covariances = pool_covariances([point_sets[index] for index in covariance_indices], exact=False)
        features = dict(zip(covariance_indices, covariances, strict=True))
        for index, block in enumerate(blocks):
            if index not in features:
                features[index] = block.pool.pool(point_sets[index].points, point_sets[index].weights)
        return torch.cat([features[index] for index in range(len(blocks))], dim=1)

    def _apply_nuisance_projection(self, features: Tensor) -> Tensor:
        return features if self.nuisance is None else cast(Tensor, self.nuisance(features))


def _check_composition(composition: Composition) -> None:
    if not composition.focus > 0:
        raise InputError(f"focus must be positive, got {composition.focus!r}.")
    if not any(block.inputs for block in composition.blocks):
        raise InputError(
            f"blocks must contain at least one input, got {len(composition.blocks)} blocks without inputs."
        )
    map_names = set(composition.local.feature_names)
    for block in composition.blocks:
        required_names = [*block.inputs, "relative_luminance"] if block.region in LESION_REGIONS else block.inputs
        missing_names = [name for name in required_names if name not in map_names]
        if missing_names:
            raise InputError(
                f"Block {block.name!r} requires {missing_names}, which local.feature_names does not contain."
            )


@assume_constant_result
def _count_features(descriptor: PooledDescriptor) -> int:
    """Return ``out_features`` without tracing the construction of every feature name."""
    return descriptor.out_features


def _decode_indices(index_bytes: bytes) -> Array:
    return np.frombuffer(index_bytes, np.int64)


def _normalize_weights(weights: Tensor) -> Tensor:
    return weights / weights.sum((2, 3), keepdim=True)
