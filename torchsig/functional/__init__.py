"""Stateless, differentiable image transforms on tensors."""

from torchsig.functional.canonical import canonicalize
from torchsig.functional.codebook import codebook_assignments, codebook_pool
from torchsig.functional.color import gray
from torchsig.functional.cooccurrence import cooccurrence_matrix
from torchsig.functional.fourier import fft_magnitude
from torchsig.functional.fourier_mellin import fourier_mellin
from torchsig.functional.haralick import haralick_statistics
from torchsig.functional.hermite import hermite_orders, hermite_synthesis, hermite_transform
from torchsig.functional.invariants import hermite_invariants
from torchsig.functional.lbp import lbp_histogram, lbp_labels
from torchsig.functional.median import median_filter
from torchsig.functional.moments import quaternion_modulus, quaternion_moments, reconstruct_from_moments
from torchsig.functional.polar import log_polar, mellin_magnitude
from torchsig.functional.region_intensity import compute_intensity_statistics
from torchsig.functional.region_shape import compute_shape_properties
from torchsig.functional.rings import hilbert_ring_pool, ring_radii

__all__ = [
    "canonicalize",
    "codebook_assignments",
    "codebook_pool",
    "compute_intensity_statistics",
    "compute_shape_properties",
    "cooccurrence_matrix",
    "fft_magnitude",
    "fourier_mellin",
    "gray",
    "haralick_statistics",
    "hermite_invariants",
    "hermite_orders",
    "hermite_synthesis",
    "hermite_transform",
    "hilbert_ring_pool",
    "lbp_histogram",
    "lbp_labels",
    "log_polar",
    "median_filter",
    "mellin_magnitude",
    "quaternion_modulus",
    "quaternion_moments",
    "reconstruct_from_moments",
    "ring_radii",
]
