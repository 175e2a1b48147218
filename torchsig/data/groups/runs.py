"""Runs of consecutive files, such as the frames of one video under a counter that spans many videos."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from torchsig.data.groups.candidates import RUNS_SOURCE, Candidate
from torchsig.types import Array

# The largest distances in the file order at which images are tested for belonging to one run.
RUN_WINDOWS = (2, 8, 32)
# A run ends where the distance across the boundary exceeds its median by this factor, within the bounds below.
BOUNDARY_DISTANCE_FACTOR = 2
# The bounds of that threshold, as quantiles of the same distance between remote parts of the class.
REMOTE_DISTANCE_QUANTILES = (0.1, 0.5)
# A run joins the most similar run within MERGE_HORIZON runs if that is at most MAX_MERGE_OFFSET runs away.
MERGE_HORIZON = 32
MAX_MERGE_OFFSET = 2
# Runs are not merged below this count in a class, since a similar run is then often adjacent by chance.
MIN_MERGED_RUN_COUNT = 7

_NUMBER = re.compile(r"(\d{1,18})")


@dataclass(frozen=True)
class FileOrder:
    """The images in order of class and then of name, with numbers compared by value.

    Attributes:
        indices: The image at each position.
        labels: The class at each position.
        is_consecutive: For each position after the first, whether its name differs from the previous name only by
            at most the median increment of the last number.
    """

    indices: Array
    labels: Array
    is_consecutive: Array

    @property
    def positions(self) -> Array:
        """The position of each image."""
        return np.argsort(self.indices)

    def get_counter_fraction(self, codes: Array) -> float:
        """Return the fraction of the changes of ``codes``, one for each image, that are between consecutive names."""
        is_change = np.diff(codes[self.indices]) != 0
        return float(self.is_consecutive[is_change].mean()) if is_change.any() else 0.0

    def create_runs(self, is_continued: Array, names: Sequence[str]) -> Candidate:
        """Return runs that are named after their first image. ``is_continued`` has the shape of ``is_consecutive``."""
        is_start = np.concatenate([[True], ~is_continued])
        first_names = [names[index] for index in self.indices[is_start].tolist()]
        return Candidate(RUNS_SOURCE, first_names, (np.cumsum(is_start) - 1)[self.positions])

    def find_continuations(self, embedding: Array, window: int) -> Array:
        """Return for each position after the first whether the images on both sides of its start are similar.

        Merging two runs only costs a group, whereas dividing a run leaks, so an uncertain boundary continues a run.
        """
        is_continued = np.zeros(len(self.indices) - 1, bool)
        class_starts = np.flatnonzero(np.diff(self.labels, prepend=-1, append=-1))
        for start, stop in pairwise(class_starts.tolist()):
            if stop - start > 1:
                points = embedding[self.indices[start:stop]]
                is_continued[start : stop - 1] = True
                is_continued[start + _merge_similar_runs(points, _find_run_starts(points, window))[1:] - 1] = False
        return is_continued


def sort_files(names: Sequence[str], labels: Array) -> FileOrder:
    """Order the images by class and file name, or by class and path if a file name repeats within a class."""
    class_indices = labels.tolist()
    file_names = [name.rpartition("/")[2] for name in names]
    has_unique_names = len(set(zip(class_indices, file_names, strict=True))) == len(names)
    keys = []
    for class_index, name in zip(class_indices, file_names if has_unique_names else names, strict=True):
        parts = _NUMBER.split(name)
        parts[1::2] = map(int, parts[1::2])
        keys.append((class_index, *parts))
    indices = np.array(sorted(range(len(keys)), key=keys.__getitem__), np.int64)

    # A key with a number ends with that number and the text after it.
    sorted_keys = [keys[index] for index in indices.tolist()]
    increments = np.array(
        [
            key[-2] - previous_key[-2] if len(key) > 2 and key[:-2] == previous_key[:-2] else np.inf
            for previous_key, key in pairwise(sorted_keys)
        ]
    )
    counter_increments = increments[np.isfinite(increments) & (increments > 0)]
    max_increment = np.median(counter_increments) if len(counter_increments) else 0
    return FileOrder(indices, labels[indices], increments <= max_increment)


def _find_run_starts(points: Array, window: int) -> Array:
    """Return 0 and the positions at which no two ``points`` within ``window`` are close across the boundary."""
    window = int(np.clip(len(points) // 4, 1, window))
    distances = _compute_boundary_distances(points, points, window)
    remote_distances = _compute_boundary_distances(points, np.roll(points, len(points) // 2, 0), window)
    bounds = np.quantile(remote_distances, REMOTE_DISTANCE_QUANTILES)
    threshold = np.clip(BOUNDARY_DISTANCE_FACTOR * np.median(distances), *bounds)
    return np.flatnonzero(np.concatenate([[True], distances > threshold]))


def _merge_similar_runs(points: Array, starts: Array) -> Array:
    """Remove the ``starts`` between two close runs if the mean of one is nearest to the mean of the other."""
    while len(starts) > MIN_MERGED_RUN_COUNT:
        means = np.add.reduceat(points, starts) / np.diff(starts, append=len(points))[:, None]
        # The element [run, offset + MERGE_HORIZON] is the distance to the run at that offset.
        distances = np.full((len(starts), 2 * MERGE_HORIZON + 1), np.inf)
        for lag in range(1, min(MERGE_HORIZON + 1, len(starts))):
            lag_distances = np.linalg.norm(means[lag:] - means[:-lag], axis=1)
            distances[:-lag, MERGE_HORIZON + lag] = distances[lag:, MERGE_HORIZON - lag] = lag_distances
        offsets = distances.argmin(1) - MERGE_HORIZON
        merged_runs = np.flatnonzero(np.abs(offsets) <= MAX_MERGE_OFFSET)
        is_start = np.ones(len(starts), bool)
        spare_count = (len(starts) - MIN_MERGED_RUN_COUNT) // MAX_MERGE_OFFSET
        for run in merged_runs[np.argsort(distances[merged_runs].min(1))][:spare_count]:
            first_run, last_run = sorted([run, run + offsets[run]])
            is_start[first_run + 1 : last_run + 1] = False
        if is_start.all():
            break
        starts = starts[is_start]
    return starts


def _compute_boundary_distances(left_points: Array, right_points: Array, window: int) -> Array:
    """Return for each boundary the least distance of a left point to a right point at most ``window`` later."""
    from scipy.ndimage import minimum_filter1d

    distances = np.full(len(left_points) - 1, np.inf)
    for lag in range(1, window + 1):
        pair_distances = np.full(len(distances), np.inf)
        pair_distances[: len(left_points) - lag] = np.linalg.norm(left_points[:-lag] - right_points[lag:], axis=1)
        # The pair that starts at position i spans the boundaries i to i + lag - 1.
        spanning_distances = minimum_filter1d(pair_distances, lag, mode="nearest", origin=(lag - 1) // 2)
        distances = np.minimum(distances, spanning_distances)
    return distances
