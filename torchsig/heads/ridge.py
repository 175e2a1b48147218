"""Multi-output ridge regression on Gaussian basis functions, cross-validated in time linear in the number of rows."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from torchsig.functional.clustering import compute_squared_distances
from torchsig.functional.primitives.statistics import CHUNK_ROW_COUNT
from torchsig.heads.validation import TRAIN_ONLY_FOLD

# The correlation between the residuals of two rows in the same group, such as two images of a patient.
GROUP_CORRELATION = 0.5
# Larger groups are decorrelated as if they had this size. Otherwise the variation within groups would dominate the
# variation between them.
_MAX_EFFECTIVE_GROUP_SIZE = 8
# Ensures that the system is positive definite when centers coincide.
_DIAGONAL_JITTER = 1e-4


class TargetMatrix(Protocol):
    """Regression targets ``(N, T)``: a tensor, or an object that builds the requested rows on demand."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, row_indices: Tensor, /) -> Tensor: ...


class KernelRidgeSolver:
    """Minimizes ``Σ wᵢ ‖yᵢ - b - Aᵀ k(xᵢ)‖² + λ tr(Aᵀ K A)`` over the coefficients ``A`` ``(M, T)``.

    ``k(x)`` is the Gaussian kernel between ``x`` and the ``M`` centers, and ``K`` is the kernel matrix of the centers.
    The formula holds for groups of size 1. Residuals within a larger group are treated as correlated, as in generalized
    least squares. If every point is a center, the result is exact kernel ridge regression. Rows are processed in
    chunks, and each fold stores only an ``(M, M)`` and an ``(M, T)`` sum. The results are float64, on the device of
    ``points`` and ``centers``. The other arguments are on the CPU.

    Args:
        points: The inputs ``x``, ``(N, D)``.
        targets: The targets ``y``, ``(N, T)``.
        sample_weights: The weights ``w``, ``(N,)``.
        groups: ``(N,)`` integer group ids.
        folds: ``(N,)`` fold indices. Rows in ``TRAIN_ONLY_FOLD`` are never held out.
        centers: ``(M, D)``.
        width: The standard deviation of the Gaussian kernel.
        intercept: ``b``, ``(T,)``. The default is the weighted mean of ``targets``.
    """

    def __init__(
        self,
        points: Tensor,
        targets: TargetMatrix,
        sample_weights: Tensor,
        *,
        groups: Tensor,
        folds: Tensor,
        centers: Tensor,
        width: float,
        intercept: Tensor | None = None,
    ) -> None:
        sample_weights = sample_weights.double()
        self.points = points
        self.centers = centers
        self.width = width
        intercept = _compute_weighted_mean(targets, sample_weights) if intercept is None else intercept
        self.intercept = intercept.to(points.device, torch.float64)
        # Sorting makes the rows of a group adjacent, so that chunk boundaries split few groups.
        group_order = groups.argsort(stable=True)
        self._fold_rows = {fold: group_order[folds[group_order] == fold] for fold in folds.unique().tolist()}
        self._penalty = self._compute_kernel(centers)
        self._penalty.diagonal().add_(_DIAGONAL_JITTER)
        self._gram_matrices = {fold: torch.zeros_like(self._penalty) for fold in self._fold_rows}
        self._cross_products = {fold: self._create_coefficient_matrix() for fold in self._fold_rows}
        # A center is held out with the fold of its nearest point, because a new input has no center at its position.
        self._center_folds = folds.new_zeros(len(centers))
        self._accumulate_normal_equations(targets, sample_weights, groups)

    def solve_coefficients(self, ridge_strengths: Sequence[float], held_out_fold: int | None = None) -> Tensor:
        """Return the coefficients ``(len(ridge_strengths), M, T)`` for each value of ``λ``.

        The rows of ``held_out_fold`` are excluded from the fit, and the coefficients of its centers are zero.
        """
        training_folds = self._fold_rows.keys() - {held_out_fold}
        center_indices = torch.isin(self._center_folds, torch.tensor(list(training_folds))).nonzero()[:, 0]
        gram_matrix = torch.zeros_like(self._penalty)
        cross_product = self._create_coefficient_matrix()
        for fold in training_folds:
            gram_matrix += self._gram_matrices[fold]
            cross_product += self._cross_products[fold]
        gram_matrix = _select_submatrix(gram_matrix, center_indices)
        penalty = _select_submatrix(self._penalty, center_indices)
        coefficients = cross_product.new_zeros(len(ridge_strengths), *cross_product.shape)
        for index, ridge_strength in enumerate(ridge_strengths):
            cholesky_factor = torch.linalg.cholesky(gram_matrix.add(penalty, alpha=ridge_strength))
            coefficients[index, center_indices] = torch.cholesky_solve(cross_product[center_indices], cholesky_factor)
        return coefficients

    def predict_out_of_fold(self, ridge_strengths: Sequence[float], row_indices: Tensor) -> Tensor:
        """Predict each row from a fit without its fold, as ``(len(ridge_strengths), len(row_indices), T)``.

        The prediction for a row in ``TRAIN_ONLY_FOLD`` is ``intercept``.
        """
        predictions = self._penalty.new_zeros(len(ridge_strengths), len(row_indices), len(self.intercept))
        for fold in self._fold_rows.keys() - {TRAIN_ONLY_FOLD}:
            coefficients = self.solve_coefficients(ridge_strengths, held_out_fold=fold)
            output_positions = torch.isin(row_indices, self._fold_rows[fold]).nonzero()[:, 0]
            for positions in output_positions.split(CHUNK_ROW_COUNT):
                predictions[:, positions] = self._compute_kernel(self.points[row_indices[positions]]) @ coefficients
        return predictions + self.intercept

    def _accumulate_normal_equations(self, targets: TargetMatrix, sample_weights: Tensor, groups: Tensor) -> None:
        """Sum the Gram matrix and the cross product of each fold, and assign each center to a fold."""
        max_kernel_values = self._penalty.new_full((len(self.centers),), -1)
        for fold, fold_rows in self._fold_rows.items():
            for row_indices in fold_rows.split(CHUNK_ROW_COUNT):
                kernel = self._compute_kernel(self.points[row_indices])
                chunk_maxima = kernel.amax(0)
                self._center_folds[(chunk_maxima > max_kernel_values).cpu()] = fold
                max_kernel_values = max_kernel_values.maximum(chunk_maxima)

                sqrt_weights = sample_weights[row_indices, None].sqrt().to(kernel.device)
                centered_targets = targets[row_indices].to(kernel.device) - self.intercept
                _decorrelate_rows(kernel.mul_(sqrt_weights), groups[row_indices])
                _decorrelate_rows(centered_targets.mul_(sqrt_weights), groups[row_indices])
                self._gram_matrices[fold].addmm_(kernel.T, kernel)
                self._cross_products[fold].addmm_(kernel.T, centered_targets)

    def _compute_kernel(self, points: Tensor) -> Tensor:
        # Rounding errors in float32 distances would make the penalty matrix indefinite.
        return compute_squared_distances(points.double(), self.centers.double()).mul_(-0.5 / self.width**2).exp_()

    def _create_coefficient_matrix(self) -> Tensor:
        return self._penalty.new_zeros(len(self.centers), len(self.intercept))


def _select_submatrix(matrix: Tensor, indices: Tensor) -> Tensor:
    """Return the rows and columns ``indices`` of the square ``matrix``."""
    selected_rows = matrix[indices]
    return selected_rows[:, indices]


def _compute_weighted_mean(targets: TargetMatrix, sample_weights: Tensor) -> Tensor:
    weighted_sum = sample_weights.new_zeros(targets.shape[1])
    for row_indices in torch.arange(len(sample_weights)).split(CHUNK_ROW_COUNT):
        weighted_sum += sample_weights[row_indices] @ targets[row_indices].double()
    return weighted_sum / sample_weights.sum()


def _decorrelate_rows(rows: Tensor, groups: Tensor) -> None:
    """Multiply each group's rows by ``((1 - ρ) I + ρ 11ᵀ)^-½`` in place, which subtracts a fraction of their mean."""
    _, group_indices, group_sizes = groups.to(rows.device).unique(return_inverse=True, return_counts=True)
    row_variance = 1 - GROUP_CORRELATION
    effective_sizes = group_sizes.double().clamp(max=_MAX_EFFECTIVE_GROUP_SIZE)
    mean_fractions = 1 - (row_variance / (row_variance + GROUP_CORRELATION * effective_sizes)).sqrt()
    group_sums = rows.new_zeros(len(group_sizes), rows.shape[1]).index_add_(0, group_indices, rows)
    group_offsets = group_sums.mul_((mean_fractions / group_sizes)[:, None])
    rows.sub_(group_offsets[group_indices]).mul_(row_variance**-0.5)
