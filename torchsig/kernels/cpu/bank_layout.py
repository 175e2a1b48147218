"""The lookup tables and buffers of the filter bank kernels.

The kernels process a strip of rows at a time. Line buffers store the filter responses of each output row.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from torch import Tensor

from torchsig.kernels.cpu.arrays import (
    allocate_aligned_zeros,
    build_padding_indices,
    get_output_dtype,
    round_up_to_multiple,
)
from torchsig.types import Array

LANE_COUNT = 32
# The number of output rows that are computed from one floating-point copy of their input rows.
STRIP_HEIGHT = 64
# The largest number of filters that one pass applies to each loaded vector.
_FILTERS_PER_PASS = 3
# With a pitch that is a power of two, the pixels of a column would map to one cache set and evict each other.
_PITCH_PADDING = 16
# The approximate number of multiply-adds per unit of the `item_cost` of `run_parallel_loop`.
_MULTIPLY_ADDS_PER_COST_UNIT = 16

# The columns of a pass: the line that it reads, the first line that it writes, its number of filters, and the first
# of `_FILTERS_PER_PASS` filter indices.
SOURCE_LINE, TARGET_LINE, FILTER_COUNT, FILTER_INDICES = range(4)
# An output map is `real`, or the modulus of `real` and `imaginary`. Each part is `line + sign * next_line`. The row
# of a map in the map table stores the two lines of each part, starting at these columns, and then the two signs.
REAL_LINES, IMAGINARY_LINES, REAL_SIGN, IMAGINARY_SIGN = 0, 2, 4, 5
# This line buffer is always zero, and represents an absent term.
ZERO_LINE = 0


class FilterPlan(NamedTuple):
    """The filter passes that fill the line buffers, and the table that combines the lines into output maps."""

    vertical_passes: Array
    horizontal_passes: Array
    map_table: Array
    line_count: int


class PaddingLayout(NamedTuple):
    """The mapping from padded coordinates to input pixels and to positions in a line buffer.

    Attributes:
        row_indices: The input row of each padded row, or -1 for zeros.
        column_indices: The input column of each padded column, or -1 for zeros.
        kernel_sizes: The number of taps in each filter set.
        stride: The distance between windows, in pixels.
        width: The width of the unpadded input.
        padding: The number of pixels added at each edge.
        margin: The offset of input column 0 in a line buffer.
    """

    row_indices: Array
    column_indices: Array
    kernel_sizes: Array
    stride: int
    width: int
    padding: int
    margin: int


class BankTables(NamedTuple):
    """The read-only arguments of a bank kernel. ``taps`` is ``(S, F, K)``, with shorter filters padded by zeros."""

    taps: Array
    plan: FilterPlan
    layout: PaddingLayout


class BankBuffers(NamedTuple):
    """The scratch memory of one thread: a strip of input rows, and the line buffers."""

    strip: Array
    lines: Array


class _Geometry(NamedTuple):
    layout: PaddingLayout
    output_size: tuple[int, int]
    strip_shape: tuple[int, int]
    lines_shape: tuple[int, int]


class _Term(NamedTuple):
    map_index: int
    part_index: int
    horizontal: int
    vertical: int
    sign: int


class PreparedBank:
    """A filter bank, converted to the kernels' tables for inputs with the size and dtype of ``planes``.

    ``terms`` contains five integers for each term: the index of its map, its part (0 for real, 1 for imaginary), the
    indices of its horizontal and vertical filters, and its sign.
    """

    def __init__(
        self, planes: Tensor, filters: list[Tensor], terms: list[int], stride: int, padding: int, padding_mode: str
    ) -> None:
        self.dtype = get_output_dtype(planes)
        kernel_sizes = tuple([filter_set.shape[1] for filter_set in filters])
        taps = np.zeros((len(filters), filters[0].shape[0], max(kernel_sizes)), self.dtype)
        for set_index, filter_set in enumerate(filters):
            taps[set_index, :, : kernel_sizes[set_index]] = filter_set.numpy(force=True)

        plan = _build_plan(tuple(terms))
        height, width = planes.shape[-2:]
        self._geometry = _compute_geometry(height, width, kernel_sizes, stride, padding, padding_mode, plan.line_count)
        output_height, output_width = self._geometry.output_size
        self.tables = BankTables(taps, plan, self._geometry.layout)
        self.output_shape = (len(filters), len(plan.map_table), output_height, output_width)
        self.plane_cost = plan.line_count * output_height * width * sum(kernel_sizes) // _MULTIPLY_ADDS_PER_COST_UNIT

    def allocate_buffers(self) -> BankBuffers:
        """Allocate zero-filled buffers for one thread."""
        return BankBuffers(
            strip=allocate_aligned_zeros(self._geometry.strip_shape, self.dtype),
            lines=allocate_aligned_zeros(self._geometry.lines_shape, self.dtype),
        )


@lru_cache(maxsize=64)
def _compute_geometry(
    height: int,
    width: int,
    kernel_sizes: tuple[int, ...],
    stride: int,
    padding: int,
    padding_mode: str,
    line_count: int,
) -> _Geometry:
    max_kernel_size = max(kernel_sizes)
    row_indices = build_padding_indices(height, padding, padding_mode)
    column_indices = build_padding_indices(width, padding, padding_mode)
    margin = round_up_to_multiple(padding + max_kernel_size, LANE_COUNT)
    output_height = (len(row_indices) - max_kernel_size) // stride + 1
    output_width = (len(column_indices) - max_kernel_size) // stride + 1
    strip_row_count = (min(STRIP_HEIGHT, output_height) - 1) * stride + max_kernel_size
    pitch = round_up_to_multiple(width, LANE_COUNT) + _PITCH_PADDING
    return _Geometry(
        layout=PaddingLayout(row_indices, column_indices, np.array(kernel_sizes), stride, width, padding, margin),
        output_size=(output_height, output_width),
        strip_shape=(strip_row_count, pitch),
        lines_shape=(line_count, pitch + 3 * margin + LANE_COUNT),
    )


@lru_cache(maxsize=64)
def _build_plan(flat_terms: tuple[int, ...]) -> FilterPlan:
    terms = [_Term(*fields) for fields in np.reshape(flat_terms, (-1, len(_Term._fields))).tolist()]
    vertical_filters = sorted({term.vertical for term in terms})
    filter_pairs = sorted({(term.vertical, term.horizontal) for term in terms})

    # After the zero line, there is a line for each vertical filter, and then a line for each pair of filters.
    vertical_lines = {
        vertical_filter: line for line, vertical_filter in enumerate(vertical_filters, start=ZERO_LINE + 1)
    }
    pair_lines = {pair: line for line, pair in enumerate(filter_pairs, start=ZERO_LINE + 1 + len(vertical_lines))}

    # Vertical passes read the strip, and ignore their source line.
    vertical_passes = _build_passes(ZERO_LINE, vertical_lines[vertical_filters[0]], vertical_filters)
    horizontal_passes = []
    for vertical_filter, source_line in vertical_lines.items():
        horizontal_filters = sorted({term.horizontal for term in terms if term.vertical == vertical_filter})
        target_line = pair_lines[vertical_filter, horizontal_filters[0]]
        horizontal_passes += _build_passes(source_line, target_line, horizontal_filters)

    map_table = np.zeros((terms[-1].map_index + 1, IMAGINARY_SIGN + 1), np.int64)
    for term in terms:
        map_row = map_table[term.map_index]
        line_column = IMAGINARY_LINES if term.part_index else REAL_LINES
        if map_row[line_column] != ZERO_LINE:
            line_column += 1
        map_row[line_column] = pair_lines[term.vertical, term.horizontal]
        map_row[REAL_SIGN + term.part_index] = term.sign

    line_count = 1 + len(vertical_lines) + len(pair_lines)
    return FilterPlan(np.array(vertical_passes), np.array(horizontal_passes), map_table, line_count)


def _build_passes(source_line: int, target_line: int, filter_indices: list[int]) -> list[list[int]]:
    """Group ``filter_indices`` into passes that write consecutive lines, starting at ``target_line``."""
    passes = []
    for start in range(0, len(filter_indices), _FILTERS_PER_PASS):
        group = filter_indices[start : start + _FILTERS_PER_PASS]
        # The kernels look up the taps of unused slots too, so unused slots repeat a valid index.
        unused_slots = [group[0]] * (_FILTERS_PER_PASS - len(group))
        passes.append([source_line, target_line + start, len(group), *group, *unused_slots])
    return passes
