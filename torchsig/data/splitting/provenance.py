"""A checkpoint's records of the samples that trained or validated its model, so that a later score can exclude them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from torchsig.data.duplicates.search import EMPTY_PERCEPTUAL_HASHES, PerceptualHashes
from torchsig.data.hashing import compute_hash
from torchsig.data.samples import SampleTable
from torchsig.types import Array

_KEY_HEX_DIGIT_COUNT = 15


class HeldOutPredictions(NamedTuple):
    """The ``values`` ``(N, K)`` that a model predicted for the rows at ``indices``, none of which is a training row."""

    indices: Array
    values: Array


class OverlapMasks(NamedTuple):
    """For each row, whether its group contains an image, a duplicate or an id of a model's training or validation."""

    in_training: Array
    in_validation: Array


@dataclass(frozen=True)
class SplitProvenance:
    """The ``keys`` of the images and group ids of one split, and the ``perceptual_hashes`` of its images."""

    keys: frozenset[int] = frozenset()
    perceptual_hashes: PerceptualHashes = field(default=EMPTY_PERCEPTUAL_HASHES, compare=False)

    def __or__(self, operand: SplitProvenance) -> SplitProvenance:
        return SplitProvenance(self.keys | operand.keys, self.perceptual_hashes | operand.perceptual_hashes)


@dataclass(frozen=True)
class Provenance:
    """The training samples of a model, the validation samples that selected its epoch, and their group id sources."""

    training: SplitProvenance = SplitProvenance()
    validation: SplitProvenance = SplitProvenance()
    id_sources: frozenset[str] = frozenset()

    def __or__(self, operand: Provenance) -> Provenance:
        return Provenance(
            self.training | operand.training, self.validation | operand.validation, self.id_sources | operand.id_sources
        )

    def find_overlapping_rows(self, samples: SampleTable) -> OverlapMasks:
        """Return which rows of ``samples`` overlap the training split, and which the validation split.

        Ids match only within one source, so that patient 7 is not lesion 7. An id whose source is not in
        ``self.id_sources`` matches the ids of every source.
        """
        keys_by_row = []
        for image_hash, identifiers in zip(samples.image_hashes, samples.identifiers, strict=True):
            id_keys = [
                _compute_key(source if source in self.id_sources else "", id_value) for source, id_value in identifiers
            ]
            keys_by_row.append([_compute_key(image_hash), *id_keys])

        def find_overlap(split: SplitProvenance) -> Array:
            is_overlapping = np.array([not split.keys.isdisjoint(row_keys) for row_keys in keys_by_row])
            is_overlapping[~is_overlapping] = split.perceptual_hashes.match_duplicates(
                samples.perceptual_hashes.values[~is_overlapping]
            )
            return np.isin(samples.groups, samples.groups[is_overlapping])

        return OverlapMasks(find_overlap(self.training), find_overlap(self.validation))


def compute_provenance(samples: SampleTable, training_indices: Array, validation_indices: Array) -> Provenance:
    """Return the provenance of a model with ``training_indices`` and ``validation_indices`` in ``samples``."""
    return Provenance(
        _compute_split_provenance(samples.select_rows(training_indices)),
        _compute_split_provenance(samples.select_rows(validation_indices)),
        frozenset(source for identifiers in samples.identifiers for source, _ in identifiers),
    )


def compute_provenance_from_hashes(image_hashes: Iterable[str]) -> Provenance:
    """Return the provenance of a model whose training images are known only by their pixel hashes."""
    return Provenance(SplitProvenance(frozenset(_compute_key(image_hash) for image_hash in image_hashes)))


def serialize_provenance(provenance: Provenance) -> dict[str, Any]:
    """Return the entry of ``Classifier.records`` that stores ``provenance``."""
    perceptual_hashes = (provenance.training.perceptual_hashes, provenance.validation.perceptual_hashes)
    record = {
        "trained": torch.tensor(sorted(provenance.training.keys), dtype=torch.int64),
        "validated": torch.tensor(sorted(provenance.validation.keys), dtype=torch.int64),
        "id_sources": sorted(provenance.id_sources),
        "fingerprints": [[torch.tensor(hashes.values), torch.tensor(hashes.radii)] for hashes in perceptual_hashes],
    }
    return {"exposure": record}


def read_provenance(records: dict[str, Any]) -> Provenance:
    """Return the provenance in a model's ``records``, or an empty ``Provenance`` if none is recorded."""
    if (record := records.get("exposure")) is None:
        return Provenance()
    # Format 1 has no perceptual hashes.
    perceptual_hashes = [
        PerceptualHashes(values.numpy(), radii.numpy()) for values, radii in record.get("fingerprints", [])
    ]
    training_hashes, validation_hashes = perceptual_hashes or (EMPTY_PERCEPTUAL_HASHES, EMPTY_PERCEPTUAL_HASHES)
    return Provenance(
        SplitProvenance(frozenset(record["trained"].tolist()), training_hashes),
        SplitProvenance(frozenset(record["validated"].tolist()), validation_hashes),
        frozenset(record["id_sources"]),
    )


def serialize_held_out_predictions(samples: SampleTable, predictions: HeldOutPredictions) -> dict[str, Any]:
    """Return the entry of ``Classifier.records`` that stores the ``predictions`` that were scored."""
    keys = torch.tensor(compute_sample_keys(samples.select_rows(predictions.indices)))
    return {"held_out": {"pictures": keys, "probabilities": torch.from_numpy(predictions.values).float()}}


def read_held_out_predictions(records: dict[str, Any], samples: SampleTable, indices: Array) -> HeldOutPredictions:
    """Return the predictions in ``records`` for the rows at ``indices``, omitting rows with no record."""
    held_out_record = records.get("held_out")
    values = np.empty(0) if held_out_record is None else held_out_record["probabilities"].numpy()
    position_by_key = {key: position for position, key in enumerate(read_held_out_keys(records).tolist())}
    keys = compute_sample_keys(samples.select_rows(indices))
    positions = np.array([position_by_key.get(key, -1) for key in keys], np.int64)
    is_recorded = positions >= 0
    return HeldOutPredictions(indices[is_recorded], values[positions[is_recorded]])


def read_held_out_keys(records: dict[str, Any]) -> Array:
    """Return the key of the sample of each held-out prediction in ``records``, in the order of held_out.csv."""
    held_out_record = records.get("held_out")
    return np.empty(0, np.int64) if held_out_record is None else np.asarray(held_out_record["pictures"])


def compute_sample_keys(samples: SampleTable) -> list[int]:
    """Return the key under which a checkpoint records the pixels of each row of ``samples``."""
    return [_compute_key(sample_hash) for sample_hash in samples.sample_hashes]


def _compute_split_provenance(samples: SampleTable) -> SplitProvenance:
    keys = {_compute_key(image_hash) for image_hash in samples.image_hashes}
    for identifiers in samples.identifiers:
        for source, id_value in identifiers:
            keys |= {_compute_key(source, id_value), _compute_key("", id_value)}
    index_by_image = {image_hash: index for index, image_hash in enumerate(samples.image_hashes)}
    distinct_indices = np.array(list(index_by_image.values()), np.int64)
    return SplitProvenance(frozenset(keys), samples.perceptual_hashes[distinct_indices])


def _compute_key(*parts: str) -> int:
    """Return a 60-bit hash of ``parts``, which fits an int64 tensor."""
    return int(compute_hash(*parts)[:_KEY_HEX_DIGIT_COUNT], 16)
