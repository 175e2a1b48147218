"""KernelRidgeSolver, compared with dense solutions."""

import torch
from sklearn.kernel_ridge import KernelRidge
from torch.nn import functional as F
from torch.testing import assert_close

from tests.heads.blobs import generate_blobs
from torchsig.heads import ridge
from torchsig.heads.calibration import compute_sample_weights
from torchsig.heads.rbf import OneHotTargets
from torchsig.heads.ridge import GROUP_CORRELATION, KernelRidgeSolver

KERNEL_WIDTH = 2.0


def compute_gaussian_kernel(points, centers):
    return torch.exp(-torch.cdist(points.double(), centers.double()).square() / (2 * KERNEL_WIDTH**2))


def test_solver_matches_dense_solution_for_continuous_targets(monkeypatch):
    monkeypatch.setattr(ridge, "CHUNK_ROW_COUNT", 7)
    points = torch.randn(60, 4)
    centers = torch.randn(12, 4)
    targets = torch.stack([10 + 3 * points[:, 0].sin(), points[:, 1] * points[:, 2]], dim=1)
    weights = 3 * torch.rand(60) + 0.1
    row_indices = torch.arange(60)
    solver = KernelRidgeSolver(
        points, targets, weights, groups=row_indices, folds=row_indices % 3, centers=centers, width=KERNEL_WIDTH
    )

    weights = weights.double()
    intercept = weights @ targets.double() / weights.sum()
    kernel = compute_gaussian_kernel(points, centers)
    penalty = compute_gaussian_kernel(centers, centers) + 1e-4 * torch.eye(12, dtype=torch.float64)
    weighted_kernel = kernel.T * weights
    assert_close(solver.intercept, intercept)
    ridge_strengths = [0.01, 1.0]
    for ridge_strength, coefficients in zip(ridge_strengths, solver.solve_coefficients(ridge_strengths), strict=True):
        system_matrix = weighted_kernel @ kernel + ridge_strength * penalty
        assert_close(coefficients, torch.linalg.solve(system_matrix, weighted_kernel @ (targets - intercept)))


def test_out_of_fold_predictions_match_sklearn_when_all_points_are_centers():
    points, labels = generate_blobs([20, 10, 5], separation=1.0)
    weights = compute_sample_weights(labels, is_balanced=True)
    row_indices = torch.arange(35)
    folds = row_indices % 3
    solver = KernelRidgeSolver(
        points, OneHotTargets(labels, 3), weights, groups=row_indices, folds=folds, centers=points, width=KERNEL_WIDTH
    )
    (predictions,) = solver.predict_out_of_fold([0.3], row_indices)
    centered_predictions = predictions - 1 / 3

    is_training = folds != 1
    reference = KernelRidge(alpha=0.3, kernel="rbf", gamma=1 / (2 * KERNEL_WIDTH**2))
    centered_targets = F.one_hot(labels[is_training]).numpy() - 1 / 3
    reference.fit(points[is_training].numpy(), centered_targets, weights[is_training].numpy())
    expected = torch.from_numpy(reference.predict(points[~is_training].numpy()))
    assert_close(centered_predictions[~is_training], expected, atol=1e-3, rtol=0)


def test_grouped_solver_matches_gaussian_process_with_correlated_noise():
    points, labels = generate_blobs([20, 10, 5], separation=1.0)
    targets = F.one_hot(labels)
    groups = torch.randperm(35) % 9 * 5
    solver = KernelRidgeSolver(
        points, targets, torch.ones(35), groups=groups, folds=groups % 2, centers=points, width=KERNEL_WIDTH
    )

    kernel = compute_gaussian_kernel(points, points)
    noise_covariance = GROUP_CORRELATION * (groups[:, None] == groups) + (1 - GROUP_CORRELATION) * torch.eye(35)
    expected = kernel @ torch.linalg.solve(kernel + 0.3 * noise_covariance, targets - solver.intercept)
    (coefficients,) = solver.solve_coefficients([0.3])
    assert_close(kernel @ coefficients, expected, atol=1e-3, rtol=0)
