"""The accuracy, calibration and block weighting of RBFHead."""

import math

import pytest
import torch
from torch.nn import functional as F

from tests.heads.blobs import generate_blobs
from torchsig import InputError, RBFHead
from torchsig.heads.calibration import compute_balanced_accuracy


@pytest.mark.parametrize("groups_per_class", [2, 3, 4, 5])
def test_fit_on_few_large_groups_has_low_cross_entropy(groups_per_class):
    features, labels = generate_blobs([60 * groups_per_class] * 2, feature_count=16, separation=2.5)
    head = RBFHead().fit(features, labels, groups=torch.arange(len(labels)) // 60)
    test_features, test_labels = generate_blobs([200, 200], feature_count=16, separation=2.5)
    assert F.cross_entropy(head(test_features), test_labels) < 0.2


@pytest.mark.parametrize("class_size", [2, 10, 100])
def test_fit_is_accurate_for_small_training_sets(class_size):
    head = RBFHead(units=64).fit(*generate_blobs([class_size] * 3, feature_count=4, separation=8.0))
    features, labels = generate_blobs([100] * 3, feature_count=4, separation=8.0)
    assert compute_balanced_accuracy(head(features), labels) > 0.9
    assert len(head.selection["ridge"]) == len(head.selection["balanced accuracy"]) > 1


def test_fit_rejects_labels_with_only_singleton_classes():
    with pytest.raises(InputError, match=r"at least 2 images.*each of 3 classes"):
        RBFHead().fit(torch.eye(3), torch.arange(3))


def test_fit_separates_classes_that_differ_only_in_norm():
    labels = torch.arange(600) % 2
    features = F.normalize(torch.randn(600, 2)) * (1 + 2 * labels[:, None]) + 0.1 * torch.randn(600, 2)
    head = RBFHead(units=64).fit(features[:300], labels[:300])
    assert compute_balanced_accuracy(head(features[300:]), labels[300:]) > 0.95


@pytest.mark.parametrize("balanced", [True, False])
def test_probabilities_match_bayes_posterior(balanced):
    head = RBFHead(units=64, balanced=balanced).fit(*generate_blobs([2700, 300], feature_count=2, separation=1.2))
    features, _ = generate_blobs([500, 500], feature_count=2, separation=1.2)
    prior_log_odds = 0 if balanced else math.log(300 / 2700)
    log_odds = 1.2 * (features[:, 1] - features[:, 0]) + prior_log_odds
    positive_probability = head(features).softmax(1)[:, 1]
    assert (positive_probability - log_odds.sigmoid()).abs().mean() < 0.05


def test_groups_prevent_duplicates_from_inflating_validation_accuracy():
    groups = torch.arange(600) // 6
    features = torch.randn(100, 20)[groups]
    labels = groups % 2
    ungrouped_head = RBFHead().fit(features, labels)
    assert max(ungrouped_head.selection["balanced accuracy"]) > 0.8
    grouped_head = RBFHead().fit(features, labels, groups)
    assert max(grouped_head.selection["balanced accuracy"]) < 0.7


def test_fit_finds_sparse_discriminative_features_in_large_block():
    features, labels = generate_blobs([330, 330], feature_count=2000)
    is_training = torch.arange(660) % 11 == 0
    head = RBFHead().fit(features[is_training], labels[is_training])
    assert compute_balanced_accuracy(head(features[~is_training]), labels[~is_training]) > 0.95


@pytest.mark.parametrize("row_count", [20, 60])
def test_fit_on_noise_features_has_low_confidence(row_count):
    labels = torch.arange(row_count) % 2
    heads = [RBFHead().fit(torch.randn(row_count, 4000), labels) for _ in range(4)]
    confidences = [head(torch.randn(50, 4000)).softmax(1).amax(1) for head in heads]
    assert torch.stack(confidences).mean() < 0.68


def test_fit_supports_constant_features_and_absent_classes():
    features, labels = generate_blobs([20, 20])
    features[:, -1] = 3.0
    head = RBFHead().fit(features, labels, num_classes=3)
    assert (head(features + 1e-6).argmax(1) == labels).all()
    constant_head = RBFHead().fit(torch.ones(6, 3), torch.arange(6) % 2)
    assert constant_head(torch.ones(3)).isfinite().all()


def test_gradients_are_finite_at_center_and_for_outlier():
    features, labels = generate_blobs([10, 10])
    head = RBFHead().fit(features, labels)
    inputs = torch.cat([features[:1], features[:1] * 1e12]).requires_grad_()
    head(inputs).square().sum().backward()
    for tensor in (inputs, *head.parameters()):
        assert tensor.grad.isfinite().all()
        assert tensor.grad.any()


def test_calibrate_corrects_overconfidence():
    head = RBFHead(units=32).fit(*generate_blobs([200, 200], feature_count=2, separation=1.0))
    features, labels = generate_blobs([1000, 1000], feature_count=2, separation=1.0)
    initial_loss = F.cross_entropy(head(features), labels)
    head.gain *= 20
    assert F.cross_entropy(head(features), labels) > 2 * initial_loss
    head.calibrate(features, labels)
    assert F.cross_entropy(head(features), labels) < initial_loss + 1e-3


@pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA device")
def test_fit_and_calibrate_accept_cuda_tensors():
    features, labels = generate_blobs([20, 20])
    head = RBFHead().fit(features.cuda(), labels.cuda()).calibrate(features.cuda(), labels.cuda())
    assert compute_balanced_accuracy(head(features.cuda()).cpu(), labels) > 0.95


def test_block_weights_favor_informative_block():
    informative_features, labels = generate_blobs([100, 100], feature_count=4, separation=2.5)
    features = torch.cat([torch.randn(200, 400), informative_features, torch.randn(200, 4)], dim=1)
    head = RBFHead().fit(features[::2], labels[::2], blocks=[100, 100, 100, 100, 4, 4])
    informative_weight, noise_weight = head.block_shares[4:]
    assert informative_weight > 2 * noise_weight
    assert compute_balanced_accuracy(head(features[1::2]), labels[1::2]) > 0.9


def test_groups_reduce_weight_of_block_that_only_identifies_groups():
    groups = torch.arange(240) // 6
    labels = groups % 2
    group_features = torch.randn(40, 20)[groups]
    class_features = torch.randn(240, 20) + 0.4 * labels[:, None]
    features = torch.cat([group_features, class_features], dim=1)
    ungrouped_head = RBFHead().fit(features, labels, blocks=[20, 20])
    assert ungrouped_head.block_shares[0] > 0.5
    grouped_head = RBFHead().fit(features, labels, groups, blocks=[20, 20])
    assert grouped_head.block_shares[0] < 0.3
