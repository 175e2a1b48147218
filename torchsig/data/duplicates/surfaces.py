"""Measuring how the components of overlapping images relate to the classes.

If each class is one surface, as in Outex or in crops of Brodatz textures, its images are alike whether or not they
overlap, and no split can hold out a surface.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from torchsig.data.duplicates.overlaps import measure_overlap_rate
from torchsig.data.duplicates.summaries import iterate_image_batches
from torchsig.data.groups.partitions import compute_group_means
from torchsig.types import Array

# A component with this fraction of a class's images is the class.
_DOMINANT_FRACTION = 0.75
# Such components describe the data set if they contain this fraction of all images.
_MIN_DOMINATED_FRACTION = 0.3
# In a large surface fewer random pairs overlap, unlike in one video or in the copies of one original.
_MAX_OVERLAP_RATE = 0.9
_OVERLAP_PAIR_COUNT = 48
# The ratio of the differences between and within components is up to 1.6 for crops of one texture, and at least 2.8
# for patches of different tissues, lesions or scenes.
_MIN_ORIGINAL_CONTRAST = 2.1
_RANDOM_PAIR_COUNT = 4096
# The nearest class mean must classify this fraction of the images, so that overlaps can hardly raise a score.
_MIN_ACCURACY = 0.9
# The fraction of the variance that the classes must explain, adjusted for the number of independent components.
_MIN_ADJUSTED_VARIANCE = 0.55
# With fewer independent components, the classes could explain the variance by chance.
_MIN_COMPONENT_COUNT = 8
# Classes that explain this fraction of the variance may be one original each, unless random labels of
# `_MIN_ORIGINAL_COUNT` originals would explain as much.
_MIN_CLASS_VARIANCE = 0.25
_MIN_ORIGINAL_COUNT = 10
# Labels are spatial if overlapping images share them with this Cohen's kappa, and with this z-score.
_MIN_LABEL_AGREEMENT = 0.3
_MIN_Z_SCORE = 3
# The spectrum is summed in half-octave bands, whose centers are these powers of 2 in cycles per thumbnail.
_BAND_EXPONENTS = np.arange(1.5, 5.1, 0.5)
_ANGULAR_HARMONICS = (2, 4)
_BATCH_SIZE = 256


@dataclass(frozen=True)
class GroupedImages:
    """The ``thumbnails``, ``(N, D)`` ``statistics``, ``class_indices`` from 0 and ``component_labels`` of N images."""

    thumbnails: Sequence[Array]
    statistics: Array
    class_indices: Array
    component_labels: Array

    def are_classes_single_surfaces(self) -> bool:
        """Return whether each class is part of one large connected surface, or has one texture in all components."""
        if self.class_indices.max() == 0:
            return False
        dominated_indices = find_dominated_images(self.class_indices, self.component_labels)
        pairs = dominated_indices[_draw_pairs(self.component_labels[dominated_indices], _OVERLAP_PAIR_COUNT)]
        if len(pairs):
            if len(np.unique(self.class_indices[dominated_indices])) > self.class_indices.max():
                return True
            first_thumbnails, second_thumbnails = ([self.thumbnails[index] for index in column] for column in pairs.T)
            return measure_overlap_rate(first_thumbnails, second_thumbnails) < _MAX_OVERLAP_RATE
        return self._are_classes_separable() and (
            not self._has_distinct_components() or self._measure_adjusted_variance() > _MIN_ADJUSTED_VARIANCE
        )

    def has_spatial_labels(self, pairs: Array) -> bool:
        """Return whether the overlapping ``(P, 2)`` ``pairs`` reveal labels within components of several classes."""
        part_indices = _label_class_parts(self.class_indices, self.component_labels)
        component_sizes = np.bincount(self.component_labels)[self.component_labels]
        class_fractions = np.bincount(part_indices)[part_indices] / component_sizes
        chance_rates = class_fractions[pairs].mean(1)
        excess_count = np.count_nonzero(np.equal(*self.class_indices[pairs].T)) - chance_rates.sum()
        is_significant = excess_count > _MIN_Z_SCORE * np.sqrt((chance_rates * (1 - chance_rates)).sum())
        is_large = excess_count > _MIN_LABEL_AGREEMENT * (1 - chance_rates).sum()
        return bool(is_significant and is_large) and not self._are_classes_separable()

    def has_several_originals_per_class(self) -> bool:
        """Return whether the components differ from each other, and their classes do not explain the differences."""
        # Random labels of M originals explain at most the fraction (class_count - 1) / (M - 1), on average.
        max_fraction = max(_MIN_CLASS_VARIANCE, self.class_indices.max() / (_MIN_ORIGINAL_COUNT - 1))
        return self._has_distinct_components() and all(
            self._measure_class_variance(features) < max_fraction
            for features in (_standardize(self.statistics), self._spectra)
        )

    @cached_property
    def _spectra(self) -> Array:
        batches = iterate_image_batches(self.thumbnails, _BATCH_SIZE)
        return np.concatenate([_describe_spectra(batch) for batch in batches])

    def _has_distinct_components(self) -> bool:
        """Return whether the components of a class differ from each other far more than the images of a component."""
        within_pairs = _draw_pairs(self.component_labels, _RANDOM_PAIR_COUNT)
        between_pairs = _draw_pairs(self.class_indices, _RANDOM_PAIR_COUNT)
        between_pairs = between_pairs[np.diff(self.component_labels[between_pairs])[:, 0] != 0]
        if not len(within_pairs) or not len(between_pairs):
            return True
        within_differences, between_differences = (
            np.median(np.abs(np.diff(self.statistics[pairs], axis=1)[:, 0]), axis=0)
            for pairs in (within_pairs, between_pairs)
        )
        is_varying = between_differences > 0
        min_differences = _MIN_ORIGINAL_CONTRAST * within_differences
        return bool(between_differences[is_varying].prod() >= min_differences[is_varying].prod())

    def _are_classes_separable(self) -> bool:
        """Return whether simple features classify so well that overlaps can hardly raise a score."""
        return self._measure_accuracy(np.hstack([self._spectra, self.statistics])) >= _MIN_ACCURACY

    def _measure_accuracy(self, features: Array) -> float:
        """Return the accuracy of the nearest class mean, which excludes the component of the classified image."""
        deviations = (features - compute_group_means(features, self.class_indices)[self.class_indices]).std(0)
        features = (features - features.mean(0)) / np.where(deviations > 0, deviations, 1)
        class_means = compute_group_means(features, self.class_indices)
        part_indices = _label_class_parts(self.class_indices, self.component_labels)
        part_sizes = np.bincount(part_indices)[part_indices]
        other_sizes = np.bincount(self.class_indices)[self.class_indices] - part_sizes
        own_means = class_means[self.class_indices]
        part_offsets = compute_group_means(features, part_indices)[part_indices] - own_means
        held_out_means = own_means - part_offsets * (part_sizes / other_sizes.clip(min=1))[:, None]
        own_distances = np.square(features - held_out_means).sum(1)
        other_distances = np.full(len(features), np.inf)
        for class_index, class_mean in enumerate(class_means):
            distances = np.where(self.class_indices == class_index, np.inf, np.square(features - class_mean).sum(1))
            other_distances = np.minimum(other_distances, distances)
        return float(np.mean(own_distances < other_distances))

    def _measure_class_variance(self, features: Array) -> float:
        """Return the fraction of the variance of ``features`` that the classes explain."""
        class_means = compute_group_means(features, self.class_indices)[self.class_indices]
        return float(class_means.var(0).sum() / features.var(0).sum().clip(min=np.finfo(float).tiny))

    def _measure_adjusted_variance(self) -> float:
        """Return the adjusted R² of the spectra, with Kish's effective number of components as the sample size."""
        component_sizes = np.unique_counts(self.component_labels).counts
        component_count = component_sizes.sum() ** 2 / np.square(component_sizes).sum()
        class_count = self.class_indices.max() + 1
        if component_count < max(_MIN_COMPONENT_COUNT, class_count + 1):
            return 0.0
        residual_fraction = 1 - self._measure_class_variance(self._spectra)
        return float(1 - residual_fraction * (component_count - 1) / (component_count - class_count))


def find_dominated_images(class_indices: Array, component_labels: Array) -> Array:
    """Return the indices of the images whose component contains most of their class, or none if they are few."""
    part_indices = _label_class_parts(class_indices, component_labels)
    is_dominated = (
        np.bincount(part_indices)[part_indices] >= _DOMINANT_FRACTION * np.bincount(class_indices)[class_indices]
    )
    return np.flatnonzero(is_dominated & (is_dominated.sum() >= _MIN_DOMINATED_FRACTION * len(class_indices)))


def _label_class_parts(class_indices: Array, component_labels: Array) -> Array:
    """Return an index from 0 for each combination of a class and a component."""
    return np.unique_inverse(class_indices * (component_labels.max() + 1) + component_labels).inverse_indices


def _standardize(features: Array) -> Array:
    deviations = features.std(0)
    return np.asarray((features - features.mean(0)) / np.where(deviations > 0, deviations, 1))


def _draw_pairs(labels: Array, max_count: int) -> Array:
    """Return at most ``max_count`` random ``(P, 2)`` pairs of different indices with equal ``labels``."""
    generator = np.random.default_rng(0)
    indices = np.lexsort((generator.random(len(labels)), labels))
    pairs = np.column_stack([indices[:-1], indices[1:]])
    return np.asarray(generator.permutation(pairs[labels[pairs[:, 0]] == labels[pairs[:, 1]]])[:max_count])


def _describe_spectra(thumbnails: Tensor) -> Array:
    """Return rotation-invariant features: the log fraction of the power in each band, and its anisotropy."""
    size = thumbnails.shape[1]
    window = torch.hann_window(size, periodic=False, dtype=torch.float32).sqrt()
    centered = thumbnails - thumbnails.mean((1, 2), keepdim=True)
    powers = torch.view_as_real(torch.fft.rfft2(centered * window * window[:, None])).square().sum(3).flatten(1).numpy()
    frequencies = (np.arange(size // 2 + 1) + 1j * np.fft.fftfreq(size, 1 / size)[:, None]).reshape(-1, 1)
    octave_offsets = np.log2(np.abs(frequencies).clip(min=1)) - _BAND_EXPONENTS
    band_weights = (1 - 2 * np.abs(octave_offsets)).clip(min=0) * (np.abs(frequencies) < size / 2)
    band_powers = powers @ band_weights + 1
    features = [np.log(band_powers / band_powers.sum(1, keepdims=True))]
    for harmonic in _ANGULAR_HARMONICS:
        harmonic_weights = band_weights * np.exp(1j * harmonic * np.angle(frequencies))
        features.append(2 * np.hypot(powers @ harmonic_weights.real, powers @ harmonic_weights.imag) / band_powers)
    return np.concatenate(features, 1)
