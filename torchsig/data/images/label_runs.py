"""The run-length encoding of a label image, whose cost does not depend on the magnitude of the ids."""

from typing import NamedTuple

import numpy as np

from torchsig.types import Array

# Rows are encoded in blocks whose temporary arrays fit in the CPU cache.
_BLOCK_PIXEL_COUNT = 1 << 16


class LabelRuns(NamedTuple):
    """The horizontal runs of equal nonzero ids in a label image, with one array element for each run."""

    ids: Array
    rows: Array
    start_columns: Array
    lengths: Array

    @classmethod
    def from_label_image(cls, labels: Array) -> LabelRuns:
        """Encode the ``(H, W)`` array ``labels``, in row-major order."""
        width = labels.shape[1]
        block_height = max(1, _BLOCK_PIXEL_COUNT // width)
        start_indices = np.concatenate(
            [
                top * width + _find_run_starts(labels[top : top + block_height])
                for top in range(0, len(labels), block_height)
            ]
        )
        lengths = np.diff(start_indices, append=labels.size)
        ids = labels.take(start_indices)
        foreground_runs = np.flatnonzero(ids != 0)
        start_indices = start_indices[foreground_runs]
        rows = start_indices // width
        return cls(ids[foreground_runs].astype(np.int64), rows, start_indices - rows * width, lengths[foreground_runs])

    @property
    def end_columns(self) -> Array:
        """The column of the last pixel of each run."""
        return np.asarray(self.start_columns + self.lengths - 1)

    def select_runs(self, indices: Array) -> LabelRuns:
        """Return the runs at ``indices``, which are integers or booleans."""
        return LabelRuns(*(values[indices] for values in self))

    def sort_by_id(self) -> LabelRuns:
        """Return the runs in the order of their ids, and in row-major order within each id."""
        # NumPy uses a radix sort for keys of up to 16 bits.
        sort_keys = self.ids.astype(np.min_scalar_type(self.ids.max(initial=0)))
        return self.select_runs(np.argsort(sort_keys, kind="stable"))

    def label_components(self) -> Array:
        """Return the index of each run's 8-connected component of equal ids. The runs must be in row-major order."""
        from scipy import sparse

        run_count = len(self.ids)
        # The stride leaves a gap between rows, so that the end of a row is not adjacent to the start of the next.
        row_stride = int(self.end_columns.max(initial=0)) + 3
        start_offsets = self.rows * row_stride + self.start_columns
        end_offsets = start_offsets + self.lengths - 1
        first_neighbors = np.searchsorted(end_offsets, start_offsets + row_stride - 1)
        neighbor_counts = np.searchsorted(start_offsets, end_offsets + row_stride + 1, "right") - first_neighbors
        upper_runs = np.repeat(np.arange(run_count), neighbor_counts)
        first_edge_indices = np.cumsum(neighbor_counts) - neighbor_counts
        lower_runs = np.arange(len(upper_runs)) + (first_neighbors - first_edge_indices)[upper_runs]
        has_same_id = self.ids[upper_runs] == self.ids[lower_runs]
        edge_offsets = np.append(0, np.bincount(upper_runs[has_same_id], minlength=run_count).cumsum())
        edge_targets = lower_runs[has_same_id]
        graph = sparse.csr_array((np.ones(len(edge_targets)), edge_targets, edge_offsets), shape=(run_count, run_count))
        return np.asarray(sparse.csgraph.connected_components(graph, directed=False)[1])


def _find_run_starts(labels: Array) -> Array:
    """Return the flat indices of the pixels that begin a row or differ from their left neighbor."""
    flat_labels = labels.ravel()
    is_run_start = np.empty(labels.size, bool)
    np.not_equal(flat_labels[1:], flat_labels[:-1], out=is_run_start[1:])
    is_run_start[:: labels.shape[1]] = True
    return np.flatnonzero(is_run_start)
