"""The combinatorics of local binary patterns: the mappings from bit patterns to histogram bins."""

import math
from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchsig.errors import InputError
from torchsig.functional.primitives.bases import get_constant_tensor
from torchsig.functional.primitives.options import check_integer, check_positive
from torchsig.types import Array

LBPMapping = Literal["none", "u2", "ri", "riu2", "fourier"]

UNIFORM_MAPPINGS = ("u2", "riu2", "fourier")
MAX_POINTS = 64
MAX_RADIUS = 256
# The limit for the mapping `none`, which has 2^P bins, and for `ri`, which has a lookup table of that length.
MAX_TABLE_POINTS = 24
# The bins of the all-zero, all-one and non-uniform patterns.
_ROTATION_INVARIANT_BIN_COUNT = 3
# One flip cannot make a pattern with three runs uniform, so higher run counts need not be distinguished.
_MAX_KEY_RUN_COUNT = 3
# The length of the key table in run strides: the run counts up to 4 after a flip, and one stride for the other terms.
_KEY_TABLE_STRIDE_COUNT = 6


class RunStatistics[Values: (Tensor, Array)](NamedTuple):
    """Statistics of circular bit patterns.

    Attributes:
        set_bit_count: The number of ones.
        run_count: The number of runs of ones. It is 0 for a constant pattern.
        rotation: For a pattern with one run, the circular distance from the start of the run forward to bit 0.
    """

    set_bit_count: Values
    run_count: Values
    rotation: Values


def check_lbp_options(points: int, radius: float, mapping: LBPMapping) -> None:
    """Raise ``InputError`` if ``mapping`` is unknown, or if ``points`` or ``radius`` is out of range."""
    if mapping not in ("none", "ri", *UNIFORM_MAPPINGS):
        raise InputError(f"mapping must be none, u2, ri, riu2 or fourier, got {mapping!r}.")
    check_integer(2, points=points)
    check_positive(radius=radius)
    max_points = MAX_POINTS if mapping in UNIFORM_MAPPINGS else MAX_TABLE_POINTS
    if points > max_points:
        raise InputError(f"points must be from 2 to {max_points} for mapping={mapping!r}, got {points}.")
    if radius > MAX_RADIUS:
        raise InputError(f"radius must be at most {MAX_RADIUS} pixels, got {radius}.")


def count_lbp_bins(point_count: int, mapping: LBPMapping) -> int:
    """Return the number of histogram bins of ``mapping`` for patterns of ``point_count`` bits."""
    if mapping == "u2":
        return point_count * (point_count - 1) + _ROTATION_INVARIANT_BIN_COUNT
    if mapping == "riu2":
        return point_count + 2
    if mapping == "fourier":
        return (point_count - 1) * (point_count // 2 + 1) + _ROTATION_INVARIANT_BIN_COUNT
    if mapping == "ri":
        # By Burnside's lemma, this is the mean number of patterns that a rotation leaves unchanged.
        fixed_pattern_counts = [2 ** math.gcd(rotation, point_count) for rotation in range(point_count)]
        return int(sum(fixed_pattern_counts) // point_count)
    return 1 << point_count


def compute_run_statistics[Values: (Tensor, Array)](bits: Iterable[Values]) -> RunStatistics[Values]:
    """Compute the run statistics of circular patterns from P arrays of zeros and ones, in the dtype of ``bits``."""
    bit_planes = list(bits)
    points = len(bit_planes)
    # Arithmetic copies a plane and creates zeros in the same way for NumPy and torch.
    set_bit_count = bit_planes[0] + 0
    run_count = bit_planes[0] * 0
    rotation = bit_planes[0] * 0
    for bit_index in range(1, points):
        is_run_start = bit_planes[bit_index] & ~bit_planes[bit_index - 1]
        set_bit_count = set_bit_count + bit_planes[bit_index]
        run_count = run_count + is_run_start
        rotation = rotation + is_run_start * (points - bit_index)
    run_count = run_count + (bit_planes[0] & ~bit_planes[-1])
    return RunStatistics(set_bit_count, run_count, rotation)


def compute_uniform_label[Values: (Tensor, Array)](
    set_bit_count: Values, run_count: Values, rotation: Values, point_count: int
) -> Values:
    """Return the ``u2`` bin in scikit-image's order, from run statistics in an integer dtype of at least 16 bits."""
    nonuniform_label = point_count * (point_count - 1) + 2
    # With at most one run, the offset is 1 - points, so the first pattern with a set bit has label 1 and the all-zero
    # pattern is clipped to 0. With more runs, the offset is so large that the label is clipped to `nonuniform_label`.
    offset = run_count.clip(1, 2) * nonuniform_label - (nonuniform_label + point_count - 1)
    label: Values = (set_bit_count * point_count + rotation + offset).clip(0, nonuniform_label)
    return label


def compute_flip_keys(bits: Tensor) -> Tensor:
    """Compute keys ``(1 + P, ...)`` for ``uint8`` ``bits`` ``(P, ...)``: of each pattern, then with each bit flipped.

    A key is linear in the run statistics, so the change from a flip depends only on the bit and its two neighbors.
    """
    points = len(bits)
    set_bit_count, run_count, rotation = [statistic.short() for statistic in compute_run_statistics(bits.unbind())]
    keys = run_count.clip(0, _MAX_KEY_RUN_COUNT) * _compute_run_stride(points) + set_bit_count * points + rotation
    singleton_dims = [1] * keys.ndim
    start_increments = get_constant_tensor(_build_run_start_increments, points, like=bits).view(-1, *singleton_dims)
    current_increments = start_increments[:-1]
    next_increments = start_increments[1:]
    padded_bits = torch.cat([bits[-1:], bits, bits[:1]]).short()
    previous_bits = padded_bits[:-2]
    current_bits = padded_bits[1:-1]
    next_bits = padded_bits[2:]
    # Setting a bit starts a run unless the previous bit is set, and removes the start of a run at the next bit.
    key_deltas = previous_bits * -current_increments
    key_deltas.add_(current_increments + points)
    key_deltas.sub_(next_bits * next_increments)
    # Clearing a bit has the opposite effect, so negate the delta of each set bit.
    key_deltas.sub_(key_deltas * current_bits, alpha=2)
    flipped_keys = key_deltas.add_(keys)
    return torch.cat([keys[None], flipped_keys])


def build_key_label_table(point_count: int) -> Array:
    """Build the lookup table from the keys of ``compute_flip_keys`` to ``u2`` labels."""
    run_stride = _compute_run_stride(point_count)
    run_count, remainder = np.divmod(np.arange(_KEY_TABLE_STRIDE_COUNT * run_stride), run_stride)
    return compute_uniform_label(remainder // point_count, run_count, remainder % point_count, point_count)


def _compute_run_stride(point_count: int) -> int:
    """Return the coefficient of the run count in a key."""
    return point_count * (point_count + 1)


def _build_run_start_increments(point_count: int) -> Array:
    """Return the contribution to a key of a run that starts at each bit index from 0 to ``point_count``."""
    rotations = -np.arange(point_count + 1) % point_count
    return (_compute_run_stride(point_count) + rotations).astype(np.int16)


def build_code_bin_table(point_count: int, mapping: LBPMapping) -> Array:
    """Build the lookup table from the 2^P codes to bins. ``fourier`` uses the ``u2`` bins, before the DFT."""
    codes = np.arange(1 << point_count, dtype=np.int32)
    if mapping in UNIFORM_MAPPINGS:
        statistics = compute_run_statistics((codes >> bit_index) & 1 for bit_index in range(point_count))
        bin_table = build_uniform_bin_table(point_count, mapping)
        labels = compute_uniform_label(*statistics, point_count)
        return bin_table[labels]
    if mapping == "none":
        return codes.astype(np.int64)
    # The `ri` bin of a code is the rank of the minimum over its rotations.
    min_codes = codes
    for rotation_index in range(1, point_count):
        low_bits = codes & ((1 << rotation_index) - 1)
        min_codes = np.minimum(min_codes, (codes >> rotation_index) | (low_bits << (point_count - rotation_index)))
    return np.take(np.cumsum(min_codes == codes) - 1, min_codes)


def build_uniform_bin_table(point_count: int, mapping: LBPMapping) -> Array:
    """Build the lookup table from ``u2`` labels to the bins of a uniform ``mapping``."""
    labels = np.arange(count_lbp_bins(point_count, "u2"))
    if mapping != "riu2":
        return labels
    set_bit_counts = (labels[:-1] + point_count - 1) // point_count
    return np.append(set_bit_counts, point_count + 1)


def factorize_patterns(point_count: int, uniform_only: bool) -> tuple[Array, Array, Array]:
    """Factorize the probability of each pattern into a left and a right factor, which several patterns have in common.

    Args:
        point_count: The number of bits, P.
        uniform_only: Whether to factorize the uniform patterns in ``u2`` order instead of all 2^P codes.

    Returns:
        The unique left factors and the unique right factors, as rows of zeros and ones that select from the 2P values
        ``[log P(bit = 0), log P(bit = 1)]``, and the index of each pattern in their flattened outer product.
    """
    bit_indices = np.arange(point_count)
    if uniform_only:
        bits = _list_uniform_patterns(point_count)
        split_indices = np.array([_find_split_index(pattern) for pattern in bits])
    else:
        codes = np.arange(1 << point_count)
        bits = ((codes[:, None] >> bit_indices) & 1).astype(bool)
        split_indices = np.full(len(bits), point_count // 2)
    selectors = np.concatenate([~bits, bits], axis=1)
    is_left = np.tile(bit_indices < split_indices[:, None], 2)
    left_selectors, left_indices = np.unique(selectors & is_left, axis=0, return_inverse=True)
    right_selectors, right_indices = np.unique(selectors & ~is_left, axis=0, return_inverse=True)
    product_indices = left_indices * len(right_selectors) + right_indices
    return left_selectors.astype(float), right_selectors.astype(float), product_indices


def _list_uniform_patterns(point_count: int) -> Array:
    """Return the boolean bits ``(patterns, P)`` of the uniform patterns in ``u2`` order."""
    patterns = [np.zeros(point_count, bool)]
    for set_bit_count in range(1, point_count):
        for rotation_index in range(point_count):
            patterns.append((np.arange(point_count) + rotation_index) % point_count < set_bit_count)
    patterns.append(np.ones(point_count, bool))
    return np.array(patterns)


def _find_split_index(pattern: Array) -> int:
    """Bisect until the midpoint separates the bit transitions, so that about P log P factors cover P² patterns."""
    transitions = np.flatnonzero(np.diff(pattern)) + 1
    low = 0
    high = len(pattern)
    while True:
        middle = (low + high) // 2
        if len(transitions) < 2 or transitions[0] <= middle <= transitions[1]:
            return middle
        if transitions[1] < middle:
            high = middle
        else:
            low = middle
