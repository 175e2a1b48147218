"""A table of samples together with their pixels and their features."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from torchsig.data.disk_cache import DiskCache
from torchsig.data.features.extraction import compute_rows, split_into_shards
from torchsig.data.features.store import FeatureRows, FeatureStore
from torchsig.data.images.calibration_check import CalibrationCheck
from torchsig.data.images.dataset import ImageDataset
from torchsig.data.images.regions import OverviewDataset, RegionDataset, open_image_dataset
from torchsig.data.images.snapshots import StaleImagesError
from torchsig.data.images.views import AugmentedViewDataset, draw_views
from torchsig.data.loading.loader import BatchLoader
from torchsig.data.region_samples import scan_regions
from torchsig.data.samples import SampleTable
from torchsig.data.scanning import scan_images
from torchsig.descriptors.base import Descriptor
from torchsig.functional.primitives.statistics import Rows
from torchsig.model.preprocess import Preprocess
from torchsig.types import Array


@dataclass
class SampleDataset:
    """Samples whose images have all been read once.

    Attributes:
        samples: The sample table.
        images: The prepared image of each row of ``samples``.
        image_shapes: The distinct heights and widths of ``images``.
        loader: The parallel reader of ``images``.
        cache: The disk cache of features, which persists between runs.
    """

    samples: SampleTable
    images: ImageDataset
    image_shapes: list[list[int]]
    loader: BatchLoader
    cache: DiskCache
    _feature_store: FeatureStore | None = field(default=None, repr=False)

    def __getstate__(self) -> dict[str, object]:
        # The feature store contains an open temporary file, which cannot be pickled.
        return vars(self) | {"_feature_store": None}

    def get_features(self, descriptor: Descriptor, indices: Array) -> Rows:
        """Return ``(len(indices), out_features)`` on the CPU in every process, computing only the missing rows."""
        self._feature_store = FeatureStore(descriptor, self.loader.processes, self.cache, self._feature_store)
        row_indices = indices.tolist()

        def compute_features(part: Descriptor, positions: list[int]) -> Iterator[FeatureRows]:
            position_by_index = {row_indices[position]: position for position in positions}
            shards = split_into_shards(list(position_by_index))
            # `images` verifies that the decoded bytes are the bytes from which the sample hashes were computed.
            for rows in compute_rows(part, part.feature_names, self.images, shards, self.loader):
                yield FeatureRows([position_by_index[index] for index in rows.image_indices], rows.values)
                if rows.failures:
                    files = self.samples.files
                    raise StaleImagesError({files[index].name: cause for index, cause in rows.failures.items()})

        keys = [self.samples.sample_hashes[index] for index in row_indices]
        return self._feature_store.get_features(keys, compute_features)

    def draw_augmented_views(self, views_per_stratum: int, seed: int) -> SampleDataset:
        """Return a data set of the signature papers' rotated and scaled views, each in the group of its image."""
        image_indices, view_indices = draw_views(self.samples.strata, views_per_stratum, seed)
        samples = self.samples.select_rows(image_indices)
        sample_hashes = [
            f"{image_hash}/{view_index}"
            for image_hash, view_index in zip(samples.image_hashes, view_indices.tolist(), strict=True)
        ]
        samples = replace(samples, sample_hashes=sample_hashes, duplicates=[])
        images = AugmentedViewDataset(samples.files, view_indices, self.images.preprocess, self.cache)
        return replace(self, samples=samples, images=images)


def scan_dataset(
    samples: SampleTable,
    preprocess: Preprocess,
    loader: BatchLoader,
    cache: DiskCache,
    *,
    check_range: bool,
    skip_unreadable: bool,
    known_failures: Mapping[str, str],
    calibration_check: CalibrationCheck | None = None,
) -> SampleDataset:
    """Read the image of each row of ``samples``, and return a row for each readable image, object or tile.

    ``check_range`` and ``calibration_check`` are passed to ``ImageDataset``, and ``skip_unreadable`` and
    ``known_failures`` to ``scan_images``.
    """
    has_regions = bool(preprocess.regions or preprocess.tile)
    images: ImageDataset
    if has_regions:
        # Duplicates are detected among the entire images.
        images = OverviewDataset(
            samples.files, preprocess.for_whole_frames(), cache, calibration_check=calibration_check
        )
    else:
        images = ImageDataset(samples.files, preprocess, cache, check_range, calibration_check)
    samples, image_shapes, has_invalid_pixels = scan_images(samples, images, loader, skip_unreadable, known_failures)
    if has_regions:
        images = open_image_dataset(samples.files, preprocess, cache, check_range)
        samples, image_shapes, _ = scan_regions(samples, images, loader, skip_unreadable)
    if samples.regions:
        images = RegionDataset(samples.files, samples.regions, preprocess)
    elif has_regions:
        images = open_image_dataset(samples.files, preprocess, cache)
    else:
        images = ImageDataset(samples.files, preprocess, cache, calibration_check=calibration_check)
    images.has_masks |= has_invalid_pixels
    return SampleDataset(samples, images, image_shapes, loader, cache)
