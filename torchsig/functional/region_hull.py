"""The convex hull of a region, rasterized as scikit-image's ``convex_hull_image`` rasterizes it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from torchsig.functional.primitives.operators import dispatch_kernel, register_operator


class RowSpans(NamedTuple):
    """The ``first`` and ``last`` column ``(N, H)`` of a region in each row, which are ∞ and -∞ in an empty row."""

    first: Tensor
    last: Tensor

    def compute_lengths(self) -> Tensor:
        """Return the number of pixels from ``first`` to ``last``, inclusive."""
        return (self.last - self.first + 1).clamp_min(0)


def compute_row_spans(foreground: Tensor) -> RowSpans:
    """Return the spans of ``foreground`` ``(N, H, W)``, which has float zeros and ones."""
    width = foreground.shape[-1]
    columns = torch.arange(width, dtype=foreground.dtype, device=foreground.device)
    ends = (foreground * (columns + 1)).amax(-1)
    starts = width - (foreground * (width - columns)).amax(-1)
    is_empty = ends == 0
    return RowSpans(torch.where(is_empty, math.inf, starts), torch.where(is_empty, -math.inf, ends - 1))


def compute_hull_spans(spans: RowSpans) -> RowSpans:
    """Return the pixels whose centers lie in the convex hull of the midpoints of the edges of the region's pixels."""
    # The right boundary is mirrored, so that both boundaries are lower envelopes.
    boundaries = torch.stack([spans.first, -spans.last], dim=1)
    # The boundaries are sampled at every half row. The midpoint of a horizontal edge lies between two rows.
    padded_boundaries = F.pad(boundaries, (1, 1), value=math.inf)
    samples_between_rows = torch.minimum(padded_boundaries[..., :-1], padded_boundaries[..., 1:])
    samples_within_rows = padded_boundaries[..., 1:] - 0.5
    samples = torch.stack([samples_between_rows, samples_within_rows], dim=-1).flatten(-2)
    envelopes = dispatch_kernel(samples, _compute_envelope_with_torch, _compute_convex_envelope)
    first, mirrored_last = envelopes[..., 1:-1:2].ceil().unbind(1)
    return RowSpans(first, -mirrored_last)


def compute_feret_diameter(spans: RowSpans) -> Tensor:
    """Return the maximum distance ``(N,)`` between two midpoints of the edges of the pixels in ``spans``."""
    rows = torch.arange(spans.first.shape[-1], dtype=spans.first.dtype, device=spans.first.device)
    row_distances = (rows[:, None] - rows).abs()
    # This is -∞ if either row is empty. For two nonempty rows, it is nonnegative in at least one of their orders.
    column_distances = spans.last[:, :, None] - spans.first[:, None]
    # The distances are integers, so this is 0 for a negative distance and otherwise 1.
    is_valid_pair = column_distances.clamp(-1, 0) + 1
    column_distances = column_distances.clamp_min(0)
    # The farthest midpoints are one pixel farther apart than the centers, along the longer of the two axes.
    axial_distances = torch.maximum(column_distances, row_distances)
    squared_distances = column_distances.square() + (row_distances.square() + 1) + 2 * axial_distances
    return (squared_distances * is_valid_pair).amax((1, 2)).sqrt()


def _compute_envelope_with_torch(values: Tensor) -> Tensor:
    """Compute what ``kernels.cpu.envelopes`` computes, by comparing all pairs of samples."""
    length = values.shape[-1]
    indices = torch.arange(length, device=values.device)
    steps = indices - indices[:, None]
    is_present = values < math.inf
    finite_values = torch.where(is_present, values, 0)
    slopes = (values[..., None, :] - finite_values[..., None]) / torch.where(steps == 0, 1, steps)
    # A sample is a vertex if no chord to an earlier sample is steeper than any chord to a later sample.
    incoming_slopes = torch.where(steps < 0, slopes, -math.inf).amax(-1)
    outgoing_slopes = torch.where(steps > 0, slopes, math.inf).amin(-1)
    is_vertex = (is_present & (incoming_slopes <= outgoing_slopes))[..., None, :]

    left_indices = torch.where(is_vertex & (steps <= 0), indices, -1).amax(-1)
    right_indices = torch.where(is_vertex & (steps >= 0), indices, length).amin(-1)
    left_values = finite_values.gather(-1, left_indices.clamp_min(0))
    right_values = finite_values.gather(-1, right_indices.clamp_max(length - 1))
    segment_lengths = (right_indices - left_indices).clamp_min(1)
    envelopes = left_values + (right_values - left_values) * (indices - left_indices) / segment_lengths
    return torch.where((left_indices >= 0) & (right_indices < length), envelopes, math.inf)


@register_operator("envelopes", "compute_convex_envelope")
def _compute_convex_envelope(values: Tensor) -> Tensor:
    return values.new_empty(values.shape)
