"""Pairwise distances, k-means and principal component analysis, for fitting codebooks and heads."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from torchsig.functional.tensors import compute_exact_matmul
from torchsig.randomness import get_generator

_KMEANS_CHUNK_SIZE = 4096
# The randomized SVD is used if the smaller dimension of the matrix exceeds this multiple of the axis count.
_RANDOMIZED_SVD_RATIO = 3
# The randomized SVD estimates one extra axis per this number of requested axes.
_OVERSAMPLING_DIVISOR = 8
# An eigenvalue below this fraction of the largest eigenvalue is rounding error.
_RELATIVE_EIGENVALUE_TOLERANCE = 1e-6


class PrincipalAxes(NamedTuple):
    """The ``variances`` ``(K,)`` in descending order, and the corresponding ``axes`` ``(D, K)``."""

    variances: Tensor
    axes: Tensor


def compute_squared_distances(points: Tensor, centers: Tensor) -> Tensor:
    """Return ``‖x - c‖²`` from ``points`` ``(..., P, D)`` to ``centers`` ``(..., K, D)``, as ``(..., P, K)``."""
    point_norms = points.square().sum(-1, keepdim=True)
    # Unlike `square`, `vector_norm` does not allocate a copy of `centers`, which can have thousands of rows.
    center_norms = torch.linalg.vector_norm(centers, dim=-1).square().unsqueeze(-2)
    return torch.add(point_norms + center_norms, compute_exact_matmul(points, centers.mT), alpha=-2).clamp(min=0)


def fit_kmeans(points: Tensor, count: int, weights: Tensor, iteration_count: int, seed: int) -> Tensor:
    """Return ``count`` centers of ``points`` ``(N, D)``, by Lloyd's algorithm with ``weights`` ``(N,)``.

    The initial centers are a weighted sample, drawn with replacement if ``count > N``. The result depends on ``seed``,
    and not on the global generator.
    """
    generator = torch.Generator().manual_seed(seed)
    centers = points[torch.multinomial(weights.cpu(), count, replacement=count > len(points), generator=generator)]
    point_chunks = points.split(_KMEANS_CHUNK_SIZE)
    weight_chunks = weights.to(points)[:, None].split(_KMEANS_CHUNK_SIZE)
    for _ in range(iteration_count):
        cluster_weights = points.new_zeros(count, 1)
        cluster_sums = torch.zeros_like(centers)
        for point_chunk, weight_chunk in zip(point_chunks, weight_chunks, strict=True):
            cluster_indices = compute_squared_distances(point_chunk, centers).argmin(1)
            cluster_weights.index_add_(0, cluster_indices, weight_chunk)
            cluster_sums.index_add_(0, cluster_indices, point_chunk * weight_chunk)
        centers = torch.where(cluster_weights > 0, cluster_sums / cluster_weights, centers)
    return centers


def compute_principal_axes(centered_rows: Tensor, count: int) -> PrincipalAxes:
    """Return the ``count`` principal axes of ``centered_rows`` ``(N, D)`` that have the largest variances.

    The result is exact if ``count`` is at least a third of ``min(N, D)``. Otherwise it is a randomized estimate, which
    draws from ``get_generator()``. An axis whose variance is only rounding error is zero.
    """
    if _RANDOMIZED_SVD_RATIO * count < min(centered_rows.shape):
        eigenvalues, axes = _estimate_eigenpairs(centered_rows, count + count // _OVERSAMPLING_DIVISOR)
    else:
        eigenvalues, axes = _compute_eigenpairs(centered_rows, count)
    eigenvalues = eigenvalues[:count]
    max_eigenvalue = eigenvalues[0]
    is_significant = eigenvalues > _RELATIVE_EIGENVALUE_TOLERANCE * max_eigenvalue
    leading_axes = axes[:, :count]
    return PrincipalAxes(eigenvalues / len(centered_rows), leading_axes * is_significant)


def _compute_eigenpairs(rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the ``count`` largest eigenvalues of ``rows.T @ rows``, and their eigenvectors."""
    # Decomposing the smaller Gram matrix is much faster than an SVD of `rows`.
    is_wide = rows.shape[0] < rows.shape[1]
    gram_matrix = rows @ rows.T if is_wide else rows.T @ rows
    eigenvalues, eigenvectors = torch.linalg.eigh(gram_matrix.double())
    eigenvalues = eigenvalues.flip(0)[:count].to(rows.dtype)
    eigenvectors = eigenvectors.flip(1)[:, :count].to(rows.dtype)
    if is_wide:
        eigenvectors = F.normalize(rows.T @ eigenvectors, dim=0)
    return eigenvalues, eigenvectors


def _estimate_eigenpairs(rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Estimate ``_compute_eigenpairs`` by a randomized SVD with one power iteration."""
    # This is the algorithm of `torch.svd_lowrank`, which has no `generator` argument.
    is_wide = rows.shape[0] < rows.shape[1]
    tall_matrix = rows.T if is_wide else rows
    test_matrix = torch.randn(tall_matrix.shape[1], count, dtype=rows.dtype, device="cpu", generator=get_generator())
    column_basis = torch.linalg.qr(tall_matrix @ test_matrix.to(rows.device)).Q
    row_basis = torch.linalg.qr(tall_matrix.T @ column_basis).Q
    column_basis = torch.linalg.qr(tall_matrix @ row_basis).Q
    left_vectors, singular_values, right_vectors = torch.linalg.svd(column_basis.T @ tall_matrix, full_matrices=False)
    eigenvectors = column_basis @ left_vectors if is_wide else right_vectors.T
    return singular_values.square(), eigenvectors
