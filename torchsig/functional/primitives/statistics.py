"""Feature matrices that are read in chunks, and the column statistics that standardize them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchsig.types import Array

# The number of rows that a fit processes at once, which bounds its working memory.
CHUNK_ROW_COUNT = 4096
# The rounding error of a column, as fractions of its absolute mean and of the largest standard deviation of any column.
_MEAN_TOLERANCE = 1e-5
_MAX_STD_TOLERANCE = 1e-6
# A feature in physical units, such as a sum of 16-bit values, does not indicate the rounding error of other columns.
_MAX_REFERENCE_STD = 100


@dataclass(frozen=True)
class LazyRows:
    """A read-only substitute for a CPU tensor of ``shape`` ``(N, F)`` that is too large for memory.

    ``read_rows`` maps a one-dimensional array of row indices to a tensor of the selected rows.
    """

    read_rows: Callable[[Array], Tensor]
    shape: tuple[int, int]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Tensor:
        if isinstance(index, slice):
            index = range(len(self))[index]
        row_indices = np.asarray(index, np.int64)
        return self.read_rows(row_indices.reshape(-1)).reshape(*row_indices.shape, self.shape[1])

    def split(self, chunk_size: int) -> Iterator[Tensor]:
        """Yield the chunks that ``Tensor.split(chunk_size)`` would return, reading each chunk on demand."""
        for start in range(0, len(self), chunk_size):
            yield self[start : start + chunk_size]


Rows = Tensor | LazyRows


class ColumnStatistics(NamedTuple):
    """The float64 mean and standard deviation of each column, and whether it varies by more than rounding error."""

    mean: Tensor
    std: Tensor
    is_varying: Tensor


def compute_column_statistics(rows: Rows) -> ColumnStatistics:
    """Compute the statistics of each column of ``rows`` ``(N, F)``.

    Standardizing a column that varies only by rounding error, such as the chroma of gray images, would amplify noise.
    """
    chunk_sums = [chunk.double().sum(0) for chunk in rows.split(CHUNK_ROW_COUNT)]
    mean = torch.stack(chunk_sums).sum(0) / len(rows)
    squared_deviations = [(chunk - mean).square().sum(0) for chunk in rows.split(CHUNK_ROW_COUNT)]
    std = (torch.stack(squared_deviations).sum(0) / len(rows)).sqrt()
    rounding_error = _MEAN_TOLERANCE * mean.abs() + _MAX_STD_TOLERANCE * std.max().clamp(max=_MAX_REFERENCE_STD)
    return ColumnStatistics(mean, std, is_varying=std > rounding_error)
