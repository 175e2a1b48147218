"""The interface that MLPHead and RBFHead have in common."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from tests.heads.blobs import generate_blobs
from torchsig import InputError, MLPHead, NotFittedError, RBFHead
from torchsig.heads.calibration import compute_balanced_accuracy
from torchsig.randomness import use_generator


@pytest.fixture(params=[MLPHead, RBFHead])
def head_class(request):
    return request.param


def test_head_with_explicit_sizes_trains_without_fit(head_class):
    features, labels = generate_blobs([30] * 3)
    head = head_class(in_features=8, num_classes=3)
    optimizer = torch.optim.Adam(head.parameters(), 0.01)
    for _ in range(60):
        optimizer.zero_grad()
        F.cross_entropy(head(features), labels).backward()
        optimizer.step()
    assert compute_balanced_accuracy(head(features), labels) > 0.95


def test_fit_is_reproducible_and_round_trips_through_state_dict(head_class):
    features, labels = generate_blobs([20] * 3)
    heads = []
    for _ in range(2):
        torch.manual_seed(1)
        heads.append(head_class().fit(features, labels))
    first_head, second_head = heads
    restored_head = head_class()
    restored_head.load_state_dict(first_head.state_dict())
    assert torch.equal(restored_head(features), second_head(features))


def test_concurrent_fits_with_private_generators_match_global_seed(head_class):
    # With 200 features, the OOD detector uses randomized PCA.
    features, labels = generate_blobs([20] * 3, feature_count=200)
    torch.manual_seed(1)
    expected_state = head_class(200, 3).fit(features, labels).state_dict()
    global_rng_state = torch.get_rng_state()

    def fit_head(seed):
        with use_generator(torch.Generator().manual_seed(seed)):
            return head_class(200, 3).fit(features, labels)

    with ThreadPoolExecutor(2) as executor:
        heads = list(executor.map(fit_head, [1, 1]))
    for head in heads:
        assert_close(head.state_dict(), expected_state, atol=1e-4, rtol=1e-4)
    assert torch.equal(torch.get_rng_state(), global_rng_state)


def test_fit_familiarity_does_not_advance_global_generator(head_class):
    features, labels = generate_blobs([20] * 3, feature_count=200)
    head = head_class().fit(features, labels)
    global_rng_state = torch.get_rng_state()
    head.fit_familiarity(features, labels, torch.arange(60))
    assert torch.equal(torch.get_rng_state(), global_rng_state)


def test_head_supports_tracing_and_reduced_precision(head_class):
    features, labels = generate_blobs([20] * 3)
    head = head_class().fit(features, labels)
    expected = head(features)
    exported_program = torch.export.export(head, (features,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)).module()
    assert_close(exported_program(features[:5]), expected[:5], atol=1e-3, rtol=0)
    assert_close(torch.compile(head, fullgraph=True, backend="eager")(features), expected)
    assert_close(torch.func.vmap(head)(features), expected, atol=1e-3, rtol=0)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(head(features), expected)
    assert_close(copy.deepcopy(head).half()(features.half()), expected, atol=0.3, rtol=0)
    assert head(features[:0]).shape == (0, 3)
    assert head.to("meta")(features.to("meta")).shape == (60, 3)


def test_invalid_construction_or_call_raises_specific_error(head_class):
    features, _ = generate_blobs([5, 5])
    with pytest.raises(NotFittedError):
        head_class()(features)
    with pytest.raises(InputError, match=r"both.*got in_features=3 and num_classes=None"):
        head_class(in_features=3)
    with pytest.raises(InputError, match=r"\(\.\.\., 3\), got \(10, 8\)"):
        head_class(3, 2)(features)


def test_fit_with_invalid_data_raises_specific_error(head_class):
    features, labels = generate_blobs([5, 5])
    head = head_class()
    with pytest.raises(TypeError, match="labels must be a torch tensor, got list"):
        head.fit(features, labels.tolist())
    with pytest.raises(InputError, match=r"features must have shape \(N, F\).*got \(10,\)"):
        head.fit(features[:, 0], labels)
    with pytest.raises(InputError, match=r"labels must have shape \(10,\).*got \(9,\)"):
        head.fit(features, labels[1:])
    with pytest.raises(InputError, match=r"groups must have shape \(10,\).*got \(9,\)"):
        head.fit(features, labels, groups=labels[1:])
    with pytest.raises(InputError, match=r"integer class indices, got dtype torch\.float32"):
        head.fit(features, labels.float())
    with pytest.raises(InputError, match="non-negative class indices, got -1"):
        head.fit(features, labels - 1)
    with pytest.raises(InputError, match="class indices below num_classes=1, got 1"):
        head.fit(features, labels, num_classes=1)
    with pytest.raises(InputError, match=r"blocks must.*8 features.*sum 6"):
        head.fit(features, labels, blocks=[3, 3])
    features[4, 2] = torch.nan
    with pytest.raises(InputError, match="row 4"):
        head.fit(features, labels)


def test_mlp_without_hidden_layers_is_affine():
    features, labels = generate_blobs([5, 5])
    head = MLPHead(hidden=[]).fit(features, labels)
    assert_close(head(features.mean(0)), head(features).mean(0))


def test_judge_flags_ood_rows_and_lowers_confidence_without_changing_class(head_class):
    head = head_class().fit(*generate_blobs([150, 150], feature_count=30))
    inliers, labels = generate_blobs([500, 500], feature_count=30)
    outliers = inliers + 2.5 * (torch.arange(30) > 10)

    inlier_output = head.judge(inliers)
    is_accepted = ~inlier_output.unfamiliar
    assert inlier_output.unfamiliar.float().mean() < 0.03
    assert torch.equal(inlier_output.logits[is_accepted], head(inliers)[is_accepted])

    outlier_output = head.judge(outliers)
    outlier_probabilities = outlier_output.logits.softmax(1)
    assert outlier_output.unfamiliar.all()
    assert outlier_probabilities.amax(1).quantile(0.99) < 0.7
    assert torch.equal(outlier_probabilities.argmax(1), head(outliers).argmax(1))

    head.fit_familiarity(outliers, labels, groups=torch.arange(1000))
    assert head.judge(outliers).unfamiliar.float().mean() < 0.03

    head.familiarity.mark_unfitted()
    assert not head.knows_distances
    assert not head.judge(10 * outliers).unfamiliar.any()
