"""The ``TrainingData`` of a custom ``DataLoader``."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sized
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.utils.data import DistributedSampler

from torchsig.data.features.store import FeatureRows, FeatureStore
from torchsig.data.hashing import compute_pixel_hash
from torchsig.data.images.calibration import fit_preprocess
from torchsig.data.images.sources import list_images
from torchsig.data.loading.processes import ProcessGroup
from torchsig.data.sampling import MAX_FIT_SAMPLE_SIZE, FitSample
from torchsig.data.splitting.provenance import compute_provenance_from_hashes
from torchsig.descriptors.base import Descriptor
from torchsig.errors import InputError
from torchsig.heads.base import Head
from torchsig.internals import get_train_dataloader
from torchsig.layers.base import use_eval_mode
from torchsig.model.classifier import Classifier, match_channels
from torchsig.model.preprocess import Preprocess
from torchsig.model.resizing import MIN_IMAGE_SIZE
from torchsig.randomness import get_default_seed
from torchsig.tasks.base import LabeledFeatures, Task
from torchsig.training.batches import get_batch_targets, parse_batch
from torchsig.training.trainers import get_process_group

# Random augmentation never repeats an image, so the feature store requires a size limit.
MAX_STORED_BYTES = 1 << 30
# A loader without a length may be infinite.
MAX_STREAMED_BATCHES = 1000
# The maximum distance from an integer at which a rescaled float pixel counts as an 8-bit level.
_LEVEL_TOLERANCE = 1e-3
_UINT8_MAX = 255


class _LabeledBatch(NamedTuple):
    images: Tensor
    targets: Tensor


class _HashedRow(NamedTuple):
    """An image's pixel hash and unencoded target. ``values`` is the pixels or the features, if retained."""

    image_hash: str
    target: Any
    values: Tensor | None = None


class LoaderData:
    """The batches of ``trainer``, read once for their targets and a sample, and again for their features.

    Images are ordered by their hashes, so the fit does not depend on the loader's shuffling.

    Args:
        trainer: A Trainer whose ``fit`` has started.
        task: Encodes the targets.
        model: The model to train. An untrained descriptor is configured for the images' channels.
    """

    def __init__(self, trainer: Trainer, task: Task, model: Classifier) -> None:
        self.task = task
        self.processes = get_process_group(trainer)
        self.seed = get_default_seed()
        self._trainer = trainer
        self._loader = get_train_dataloader(trainer)
        if isinstance(self._loader, Iterator):
            raise InputError(
                "train_dataloaders is read more than once and must be a DataLoader, got an iterator of type "
                f"{type(self._loader).__name__}."
            )
        self._feature_store: FeatureStore | None = None
        self._sample_by_stratum: defaultdict[str, dict[str, _HashedRow]] = defaultdict(dict)
        rows = self.processes.gather_items(lambda: self._scan_batches(model))
        if not rows:
            raise InputError(
                "train_dataloaders must yield at least one batch, got 0. "
                "With drop_last=True, batch_size must not exceed the data set's length."
            )
        self._targets = torch.tensor([row.target for row in rows])
        self.provenance = compute_provenance_from_hashes(row.image_hash for row in rows)
        sampled_rows = [row for rows_by_hash in self._sample_by_stratum.values() for row in rows_by_hash.values()]
        self._sampled_rows = sorted(sampled_rows, key=lambda row: (row.target, row.image_hash))
        self._sampled_images = [row.values for row in self._sampled_rows if row.values is not None]
        self._image_shapes = self.processes.run_on_rank_zero(
            lambda: sorted({tuple(image.shape[1:]) for image in self._sampled_images})
        )
        self._preprocess = model.preprocess if model.is_trained else self._fit_preprocess(model.descriptor)

    def build_model(self, descriptor: Descriptor, head: Head) -> Classifier:
        model = self.task.build_model_for_loader(self._preprocess, descriptor, head, self._targets, self._loader)
        model.records["shapes"] = [list(shape) for shape in self._image_shapes]
        return model

    def draw_fit_sample(self) -> FitSample:
        return FitSample([self._preprocess(image) for image in self._sampled_images])

    def encode_training_targets(self, model: Classifier) -> Tensor:
        return self.task.encode_batch_targets(model, self._targets, self._loader)

    def extract_training_features(self, model: Classifier) -> LabeledFeatures:
        return self._extract_features(model, self._iterate_batches(), self.processes)

    def extract_reference_features(self, model: Classifier) -> LabeledFeatures:
        # A second pass over a loader with persistent workers would reset the epoch in progress.
        batches = (
            _LabeledBatch(image[None], torch.tensor([row.target]))
            for image, row in zip(self._sampled_images, self._sampled_rows, strict=True)
        )
        return self._extract_features(model, batches, self.processes.get_local_group())

    def extract_calibration_features(self, model: Classifier) -> LabeledFeatures | None:
        # A custom validation loader is used only for scoring, never for calibration.
        return None

    def get_batch_features(self, model: Classifier, images: Tensor) -> Tensor:
        """Return the features of ``images`` on the CPU, computing only the rows absent from the feature store.

        Call ``select_descriptor`` first if the descriptor of ``model`` has changed.
        """
        store = self._feature_store or self.select_descriptor(model.descriptor)

        def compute_features(part: Descriptor, positions: list[int]) -> Iterator[FeatureRows]:
            if positions:
                with torch.no_grad(), use_eval_mode(part):
                    features = part(model.preprocess(images[positions].to(self.processes.device)))
                yield FeatureRows(positions, features.float().cpu().numpy())

        image_hashes = [compute_pixel_hash(image) for image in images.cpu()]
        features = store.get_features(image_hashes, compute_features)[:]
        store.limit_size(MAX_STORED_BYTES)
        return features

    def select_descriptor(self, descriptor: Descriptor) -> FeatureStore:
        """Create the feature store for ``descriptor``, reusing the cached features of its unchanged parts."""
        # The batches differ among processes, so the store is process-local.
        self._feature_store = FeatureStore(
            descriptor, self.processes.get_local_group(), previous_store=self._feature_store
        )
        return self._feature_store

    def _iterate_batches(self) -> Iterator[_LabeledBatch]:
        """Yield the training batches on rank 0, or on every rank if the loader has a ``DistributedSampler``."""
        loader = self._loader
        if self.processes.rank > 0 and not isinstance(getattr(loader, "sampler", None), DistributedSampler):
            return
        batch_limit = None
        if not isinstance(getattr(loader, "dataset", loader), Sized):
            step_limits = (self._trainer.limit_train_batches, self._trainer.max_steps)
            batch_limits = [limit for limit in step_limits if isinstance(limit, int) and limit > 1]
            batch_limit = min(batch_limits, default=MAX_STREAMED_BATCHES)
        for raw_batch in islice(loader, batch_limit):
            batch = parse_batch(raw_batch)
            if not isinstance(batch.image, Tensor) or batch.image.ndim != 4:
                actual = tuple(batch.image.shape) if isinstance(batch.image, Tensor) else type(batch.image).__name__
                raise InputError(f"A batch must be (images, labels) with an image tensor (N, C, H, W), got {actual}.")
            if batch.region_mask is not None:
                raise InputError("Training with region_mask requires ImageData(masks=...), got a DataLoader.")
            yield _LabeledBatch(batch.image, get_batch_targets(batch))

    def _scan_batches(self, model: Classifier) -> Iterator[_HashedRow]:
        """Yield each image's hash and target, and retain a stratified sample of the images with the lowest hashes."""
        for images, targets in self._iterate_batches():
            encoded_targets = self.task.encode_batch_targets(model, targets, self._loader)
            strata = self.task.compute_strata(encoded_targets.tolist())
            for image, target, stratum in zip(images.cpu(), targets.tolist(), strata, strict=True):
                image_hash = _compute_file_pixel_hash(image)
                self._sample_by_stratum[stratum][image_hash] = _HashedRow(image_hash, target, image.clone())
                yield _HashedRow(image_hash, target)
            sample_size = sum(len(rows_by_hash) for rows_by_hash in self._sample_by_stratum.values())
            for _ in range(sample_size - MAX_FIT_SAMPLE_SIZE):
                largest_stratum = max(self._sample_by_stratum.values(), key=len)
                del largest_stratum[max(largest_stratum)]

    def _fit_preprocess(self, descriptor: Descriptor) -> Preprocess:
        """Return a ``Preprocess`` that resizes to the training images' size, if all are squares of the same size."""
        edge_lengths = {length for shape in self._image_shapes for length in shape}
        is_resized = len(edge_lengths) == 1 and min(edge_lengths) >= MIN_IMAGE_SIZE
        requested_preprocess = Preprocess(min(edge_lengths)) if is_resized else Preprocess(resize="native")
        preprocess = self.processes.run_on_rank_zero(
            lambda: fit_preprocess(requested_preprocess, list_images(self._sampled_images))
        )
        return match_channels(descriptor, preprocess)

    def _extract_features(
        self, model: Classifier, batches: Iterable[_LabeledBatch], processes: ProcessGroup
    ) -> LabeledFeatures:
        self.select_descriptor(model.descriptor.to(self.processes.device))

        def compute_rows() -> Iterator[_HashedRow]:
            for images, targets in batches:
                features = self.get_batch_features(model, images)
                for image, target, values in zip(images.cpu(), targets.tolist(), features, strict=True):
                    yield _HashedRow(compute_pixel_hash(image), target, values.clone())

        rows = sorted(processes.gather_items(compute_rows), key=lambda row: (row.image_hash, row.target))
        features = torch.stack([row.values for row in rows if row.values is not None])
        targets = self.task.encode_batch_targets(model, torch.tensor([row.target for row in rows]), self._loader)
        # Only identical images are known to form a group.
        _, groups = np.unique([row.image_hash for row in rows], return_inverse=True)
        return LabeledFeatures(features, targets, torch.from_numpy(groups))


def list_data_loaders(loaders: Any) -> list[Any]:
    """Return the loaders in a Trainer's ``val_dataloaders`` or ``test_dataloaders``, by ``dataloader_idx``."""
    if loaders is None:
        return []
    if isinstance(loaders, dict):
        return list(loaders.values())
    return list(loaders) if isinstance(loaders, list | tuple) else [loaders]


def _compute_file_pixel_hash(image: Tensor) -> str:
    """Return the pixel hash of ``image`` as decoded from a file, inverting any division of 8-bit values by 255."""
    if not image.is_floating_point():
        return compute_pixel_hash(image)
    levels = image * _UINT8_MAX
    rounding_errors = (levels - levels.round().clamp(0, _UINT8_MAX)).abs()
    is_from_uint8 = rounding_errors.max() < _LEVEL_TOLERANCE
    return compute_pixel_hash(levels.round().byte() if is_from_uint8 else image)
