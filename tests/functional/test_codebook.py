import numpy as np
import pytest
import scipy.linalg
import torch
from torch.nn import functional as F

from torchsig import CodebookPool
from torchsig.errors import InputError, NotFittedError
from torchsig.functional.clustering import compute_principal_axes
from torchsig.functional.codebook import codebook_assignments, codebook_pool
from torchsig.functional.covariance import pool_covariances
from torchsig.functional.pooling import WeightedPoints
from torchsig.layers.whitening import Whitening
from torchsig.randomness import use_generator


def test_codebook_pool_matches_direct_sum():
    maps = torch.randn(3, 5, 4)
    centers = torch.randn(2, 3)
    widths = torch.tensor([0.8, 1.5])
    mask = torch.rand(1, 5, 4)
    differences = maps - centers[:, :, None, None]
    assignments = (-differences.square().sum(1) / (2 * widths[:, None, None] ** 2)).softmax(0)
    torch.testing.assert_close(codebook_assignments(maps, centers, widths), assignments)

    counts = (assignments * mask).sum((1, 2))[:, None] / mask.sum()
    residuals = (differences * (assignments * mask)[:, None]).sum((2, 3)) / mask.sum() / counts ** (2 / 3)
    pooled_features = codebook_pool(maps, centers, widths, mask).view(2, 4)
    count_features, residual_features = pooled_features[:, :1], pooled_features[:, 1:]
    torch.testing.assert_close(count_features**4, counts, atol=1e-3, rtol=0)
    torch.testing.assert_close(residual_features * residual_features.abs(), residuals, atol=0.01, rtol=0.01)


def test_covariance_root_matches_scipy():
    points = torch.randn(1, 200, 6).double() @ torch.randn(6, 6).double()
    weights = torch.rand(1, 200).double().softmax(1)
    covariance = np.cov(points[0].T, aweights=weights[0], ddof=0) + 1e-3 * np.eye(6)
    root = scipy.linalg.fractional_matrix_power(covariance, 0.25)
    expected = np.concatenate([weights[0] @ points[0], root[np.triu_indices(6)]])
    (batch_features,) = pool_covariances([WeightedPoints(points, weights)])
    (actual,) = batch_features
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_whitening_decorrelates_channels_and_ignores_constant_channel():
    points = F.pad(torch.randn(2000, 2) @ torch.tensor([[1.0, 5], [0, 5]]), (0, 1), value=7.0)
    whitened_points = Whitening(3, 3, power=1.0).fit(points)(points + torch.tensor([0, 0, 1.0]))
    torch.testing.assert_close(whitened_points.T.cov(), torch.diag(torch.tensor([1.5, 1.5, 0])), atol=0.03, rtol=0)


@pytest.mark.parametrize("shape", [(60, 40), (40, 60)])
def test_randomized_principal_axes_match_svd_lowrank_without_global_generator(shape):
    rows = torch.randn(shape)
    torch.manual_seed(1)
    _, singular_values, expected_axes = torch.svd_lowrank(rows, q=9, niter=1)
    global_state = torch.get_rng_state()
    with use_generator(torch.Generator().manual_seed(1)):
        variances, axes = compute_principal_axes(rows, 8)
    torch.testing.assert_close(variances, singular_values[:8].square() / len(rows))
    torch.testing.assert_close(axes, expected_axes[:, :8])
    assert torch.equal(torch.get_rng_state(), global_state)


def test_codebook_pool_gradients_are_correct_and_finite_at_zero_and_large_distance():
    centers = torch.randn(3, 2).double().requires_grad_()
    widths = torch.ones(3).double().requires_grad_()
    assert torch.autograd.gradcheck(codebook_pool, (torch.randn(2, 3, 3).double().requires_grad_(), centers, widths))
    maps = torch.stack([centers[0], centers[0] * 1e6]).detach().view(2, 2, 1, 1).requires_grad_()
    gradients = torch.autograd.grad(codebook_pool(maps, centers, widths).sum(), (maps, centers, widths))
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_codebook_pool_second_derivative_is_correct_at_origin():
    maps = torch.zeros(2, 2, 2).double().requires_grad_()
    assert torch.autograd.gradgradcheck(codebook_pool, (maps, torch.randn(3, 2).double(), torch.ones(3).double()))


def test_codebook_layer_is_sensitive_to_cooccurrence_and_invariant_to_permutation():
    channel = torch.randint(2, (1, 8, 8)).float()
    correlated_maps = torch.cat([channel, channel])
    anticorrelated_maps = torch.cat([channel, 1 - channel])
    pool = CodebookPool(codes=4).fit([correlated_maps, anticorrelated_maps[:, :5]])
    shuffled_maps = correlated_maps.flatten(1)[:, torch.randperm(64)].view(2, 8, 8)
    torch.testing.assert_close(pool(shuffled_maps), pool(correlated_maps), atol=1e-3, rtol=0)
    assert (pool(correlated_maps) - pool(anticorrelated_maps)).abs().max() > 0.3


def test_codebook_layer_reduces_channels_and_restores_from_state_dict():
    maps = torch.randn(6, 128, 7, 7).relu()
    pool = CodebookPool(codes=4, components=10).fit(maps)
    restored_pool = CodebookPool(codes=4, components=10)
    restored_pool.load_state_dict(pool.state_dict())
    assert pool(maps).shape == (6, pool.out_features) == (6, 44)
    assert torch.equal(restored_pool(maps), pool(maps))


def test_codebook_layer_with_unit_window_segments_two_materials():
    expected_segmentation = (torch.arange(12) >= 5).expand(12, 12)
    maps = expected_segmentation + 0.05 * torch.randn(3, 12, 12)
    unit_indices = CodebookPool(codes=2, window=1).fit(maps)(maps).argmax(0)
    top_left_unit = unit_indices[0, 0]
    assert torch.equal(unit_indices != top_left_unit, expected_segmentation)


@pytest.mark.parametrize(("window", "stride", "padding"), [(4, 4, 0), (3, 2, 1), (5, 1, "same")])
def test_codebook_layer_window_output_has_conv2d_shape(window, stride, padding):
    maps = torch.randn(2, 3, 13, 10)
    assignments = CodebookPool(3, 5, window=window, stride=stride, padding=padding, learnable=True)(maps)
    assert assignments.shape == torch.nn.Conv2d(3, 5, window, stride, padding)(maps).shape
    torch.testing.assert_close(assignments.sum(1), torch.ones_like(assignments[:, 0]))


def test_gradient_descent_recovers_displaced_center():
    pool = CodebookPool(2, codes=3, learnable=True)
    maps = 2 * torch.randn(16, 2, 3, 3)
    target = pool(maps).detach()
    expected_centers = pool.centres.detach().clone()
    pool.centres.data[0] += 0.4
    optimizer = torch.optim.Adam([pool.centres], 0.02)
    for _ in range(400):
        optimizer.zero_grad()
        (pool(maps) - target).square().sum().backward()
        optimizer.step()
    torch.testing.assert_close(pool.centres.detach(), expected_centers, atol=0.02, rtol=0)


def test_codebook_layer_bounds_widths():
    pool = CodebookPool(2, codes=2, learnable=True)
    pool.log_widths.data = torch.tensor([-1e4, 1e4])
    assert (pool.widths / pool.start_width).tolist() == pytest.approx([0.01, 100], rel=1e-4)


def test_codebook_layer_errors_state_cause():
    maps = torch.rand(2, 3, 6, 6)
    with pytest.raises(NotFittedError, match="CodebookPool"):
        CodebookPool(3)(maps)
    with pytest.raises(InputError, match="C = 3"):
        CodebookPool().fit(maps)(maps[:, :2])
    with pytest.raises(InputError, match="C = 3"):
        CodebookPool().fit([maps[0], maps[1, :2]])
    with pytest.raises(InputError, match=r"mask.*\(2, 1, 6, 6\)"):
        CodebookPool().fit(maps)(maps, torch.ones(5, 5))
    with pytest.raises(InputError, match="at least one"):
        CodebookPool().fit([])
    with pytest.raises(InputError, match="108 NaN or infinite values"):
        CodebookPool().fit(maps / 0)


def test_frozen_codebook_layer_loads_learned_widths():
    learnable_pool = CodebookPool(3, learnable=True)
    learnable_pool.log_widths.data.normal_()
    frozen_pool = CodebookPool(3)
    frozen_pool.load_state_dict(learnable_pool.state_dict())
    assert torch.equal(frozen_pool.widths, learnable_pool.widths)
