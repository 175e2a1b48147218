"""Every public module supports weight averaging, deferred initialization, tensor subclasses and degenerate images."""

import copy
import math
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import torchsig as ts
from tests.catalog import MODULE_SPECS, ModuleSpec, assert_close_to_scale, build_cached_module, generate_images
from torchsig.model import checkpoint


def build_classifier(descriptor, head_class=ts.RBFHead, **head_options):
    head = head_class(descriptor.out_features, 2, **head_options)
    return ts.Classifier(ts.Preprocess(32), descriptor, head, ["a", "b"])


STATEFUL_SPECS = [
    *MODULE_SPECS,
    ModuleSpec("hybrid-learnable", lambda: ts.HybridDescriptor(2, learnable=True), requires_fit=True),
    ModuleSpec("rbf-classifier", lambda: build_classifier(ts.MomentDescriptor(2, 1), units=8)),
    ModuleSpec("mlp-classifier", lambda: build_classifier(ts.MomentDescriptor(2, 1), ts.MLPHead, hidden=[4])),
]
parametrize_modules = pytest.mark.parametrize("spec", MODULE_SPECS, ids=lambda spec: spec.name)
parametrize_stateful_modules = pytest.mark.parametrize("spec", STATEFUL_SPECS, ids=lambda spec: spec.name)


@pytest.fixture
def module(spec):
    return copy.deepcopy(build_cached_module(spec))


@parametrize_stateful_modules
@pytest.mark.parametrize("average_fn", [get_ema_multi_avg_fn(0.9999), None], ids=["ema", "swa"])
def test_averaging_unchanged_module_preserves_output(module, average_fn):
    # `AveragedModel` requires at least one parameter.
    model = nn.Sequential(nn.Conv2d(3, 3, 1), nn.Sigmoid(), module)
    averaged_model = AveragedModel(model, multi_avg_fn=average_fn, use_buffers=True)
    for _ in range(3):
        averaged_model.update_parameters(model)
    images = generate_images() / 255
    assert torch.equal(averaged_model(images), model(images))


@pytest.mark.parametrize(
    ("build_layer", "option_name", "initial_value"),
    [
        (ts.HermiteTransform, "sigma", 2.0),
        (ts.HermiteInvariants, "sigmas", [1.5, 3.0]),
        (ts.LBPHistogram, "temperature", 0.01),
        (ts.Canonicalize, "extent", 2.0),
    ],
)
def test_state_dict_restores_learned_value_in_layer_with_other_initial_value(build_layer, option_name, initial_value):
    layer = build_layer(**{option_name: initial_value}, learnable=True)
    for parameter in layer.parameters():
        nn.init.constant_(parameter, 0.8)
    learned_value = getattr(layer, option_name)
    restored_layer = build_layer(**{option_name: learned_value.tolist()}, learnable=True)
    restored_layer.load_state_dict(layer.state_dict())
    assert_close(getattr(restored_layer, option_name), learned_value)
    assert_close_to_scale(restored_layer(generate_images()), layer(generate_images()), tolerance=1e-3)


def test_loading_learned_value_outside_bounds_raises_error():
    state = ts.HermiteTransform(sigma=2.0, learnable=True).state_dict()
    with pytest.raises(ts.InputError, match=r"scale\.raw.*sigma must be between 3 and 12, got 2\.0"):
        ts.HermiteTransform(sigma=6.0, learnable=True).load_state_dict(state)


def test_0_2_0_state_dict_without_bounds_loads():
    layer = ts.HermiteTransform(sigma=2.0, learnable=True)
    layer.load_state_dict({"scale.raw": torch.tensor(math.log(3))})
    assert layer.sigma.item() == pytest.approx(4**0.75)


def compute_covariance_formula(maps):
    points = maps.double().flatten(2)
    deviations = points - points.mean(2, keepdim=True)
    eigenvalues, eigenvectors = torch.linalg.eigh(deviations @ deviations.mT / points.shape[2])
    roots = (eigenvectors * (eigenvalues[:, None] + 1e-3) ** 0.25) @ eigenvectors.mT
    rows, columns = torch.triu_indices(*roots.shape[1:])
    return roots[:, rows, columns]


@pytest.mark.parametrize(
    ("shape", "dtype", "tolerance"),
    [
        ((512, 7, 7), torch.float32, 1e-3),
        ((128, 2, 2), torch.float32, 1e-3),
        ((48, 5, 5), torch.float32, 1e-3),
        ((48, 1, 2), torch.float32, 1e-3),
        ((48, 6, 6), torch.float64, 1e-9),
        ((160, 10, 10), torch.float32, 1e-3),
        ((16, 20, 20), torch.float32, 1e-4),
        ((48, 3, 3), torch.float64, 1e-9),
    ],
)
@pytest.mark.parametrize("requires_grad", [False, True])
def test_covariance_pool_matches_formula(shape, dtype, tolerance, requires_grad):
    maps = 3 * torch.randn(1, *shape, dtype=dtype).relu()
    roots = ts.CovariancePool()(maps.clone().requires_grad_(requires_grad))[:, shape[0] :]
    expected = compute_covariance_formula(maps)
    assert (roots - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize(("shape", "tolerance"), [((3, 200, 200), 0.1), ((8, 30, 30), 0.15), ((64, 5, 5), 1e-3)])
def test_covariance_pool_converges_for_large_collinear_channels(shape, tolerance, requires_grad):
    maps = 1000 * torch.rand(8, shape[0], 1, 1) * torch.randn(8, 1, *shape[1:])
    roots = ts.CovariancePool()(maps.clone().requires_grad_(requires_grad))[:, shape[0] :]
    expected = compute_covariance_formula(maps)
    assert (roots - expected).norm() < tolerance * expected.norm()


def test_covariance_pool_has_correct_derivatives_with_more_channels_than_pixels():
    maps = torch.randn(1, 12, 2, 3, dtype=torch.float64, requires_grad=True)
    mask = (0.5 + torch.rand(1, 1, 2, 3, dtype=torch.float64)).requires_grad_()
    assert torch.autograd.gradcheck(ts.CovariancePool(), (maps, mask), fast_mode=True)
    assert torch.autograd.gradgradcheck(ts.CovariancePool(), (maps, mask), fast_mode=True)


# The first root entry of `CovariancePool()` in release 0.2.0, for `create_rank_deficient_maps()`.
TRUNCATED_ROOT_ENTRY = 0.154782


def create_rank_deficient_maps():
    return 3 * torch.arange(64 * 4.0).square().sin().view(1, 64, 2, 2)


def test_covariance_pool_preserves_values_of_0_2_0_state_dict_after_saving_again(caplog):
    maps = create_rank_deficient_maps()
    state = OrderedDict()
    state._metadata = {"": {"version": 1}, "0": {"version": 1}}
    for _ in range(2):
        model = nn.Sequential(ts.CovariancePool())
        model.load_state_dict(state)
        assert model(maps)[0, 64].item() == pytest.approx(TRUNCATED_ROOT_ENTRY, rel=1e-4)
        state = model.state_dict()
    assert caplog.text.count("exact=False") == 1
    model.load_state_dict(nn.Sequential(ts.CovariancePool()).state_dict())
    assert_close_to_scale(model(maps)[:, 64:], compute_covariance_formula(maps), 1e-3, check_dtype=False)


def test_covariance_pool_remains_exact_after_loading_unrelated_state():
    model = nn.ModuleDict({"linear": nn.Linear(2, 2), "pool": ts.CovariancePool()})
    model.load_state_dict(nn.ModuleDict({"linear": nn.Linear(2, 2)}).state_dict())
    assert model["pool"].exact


class CovarianceDescriptor(ts.Descriptor):
    feature_names = tuple("abcdefghi")

    def __init__(self):
        super().__init__()
        self.pool = ts.CovariancePool()


@pytest.mark.usefixtures("isolated_environment")
@pytest.mark.parametrize(("format_version", "is_exact"), [(2, False), (3, True)])
def test_checkpoint_format_selects_root_of_user_descriptor(format_version, is_exact):
    classifier = build_classifier(ts.register(CovarianceDescriptor)(), units=2)
    payload = checkpoint.pack_classifier(classifier) | {"format_version": format_version}
    ts.save(checkpoint.unpack_classifier({checkpoint.CHECKPOINT_KEY: payload}), "resaved.ckpt")
    assert ts.load("resaved.ckpt").descriptor.pool.exact == is_exact


@parametrize_modules
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_non_finite_pixel_affects_only_its_image(module, value):
    images = generate_images() / 255
    images[0, :, 20, 22] = value
    output = module(images)
    # The median filter of the object descriptors removes an isolated infinity.
    assert output[0].isnan().any() or math.isinf(value)
    assert_close_to_scale(output[1], module(images[1]))


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("options", [{}, {"soft": True}, {"mapping": "fourier"}, {"mask": torch.ones(1, 12, 12)}])
def test_lbp_histogram_is_nan_where_it_reads_non_finite_pixel(options, value):
    images = torch.rand(2, 12, 12)
    images[0, 5, 2] = value
    histograms = ts.functional.lbp_histogram(images, **options)
    assert histograms[0].isnan().all()
    assert histograms[1].isfinite().all()
    maps = ts.functional.lbp_histogram(images[:1], window=4, stride=2, **options)
    expected = nn.functional.max_pool2d((~images[:1].isfinite()).float(), 6, stride=2).bool()
    assert torch.equal(maps.isnan(), expected.expand_as(maps))


def allocate_uninitialized_module(factory):
    with torch.device("meta"):
        module = factory()
    assert all(tensor.is_meta for tensor in (*module.parameters(), *module.buffers()))
    module.to_empty(device="cpu")
    for tensor in (*module.parameters(), *module.buffers()):
        tensor.detach().fill_(7)
    return module


@parametrize_stateful_modules
def test_reset_parameters_after_meta_construction_matches_constructor(spec):
    module = allocate_uninitialized_module(spec.factory)
    torch.manual_seed(0)
    module.reset_parameters()
    torch.manual_seed(0)
    expected_module = spec.factory()
    assert_close(module.state_dict(), expected_module.state_dict(), rtol=0, atol=0)
    assert getattr(module, "is_fitted", None) == getattr(expected_module, "is_fitted", None)


@parametrize_stateful_modules
@pytest.mark.parametrize("assign", [False, True])
def test_state_dict_initializes_module_from_meta_device(spec, module, assign):
    restored_module = allocate_uninitialized_module(spec.factory).to("meta" if assign else "cpu")
    restored_module.load_state_dict(module.state_dict(), assign=assign)
    assert torch.equal(restored_module(generate_images()), module(generate_images()))


def test_backbone_supports_deferred_initialization():
    pytest.importorskip("timm")
    backbone = allocate_uninitialized_module(lambda: ts.Backbone("test_resnet", 32, pretrained=False))
    torch.manual_seed(0)
    backbone.reset_parameters()
    torch.manual_seed(0)
    assert torch.equal(backbone(generate_images()), ts.Backbone("test_resnet", 32, pretrained=False)(generate_images()))


class CountingTensor(torch.Tensor):
    """Counts the operations that pass through ``__torch_function__``, except for attribute reads."""

    call_count = 0

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        cls.call_count += function.__name__ != "__get__"
        return super().__torch_function__(function, types, args, kwargs)


@parametrize_modules
def test_tensor_subclass_runs_same_operators_as_plain_tensor(module, monkeypatch):
    def record_operators(images):
        with OperatorRecorder() as recorder:
            output = module(images)
        return output, recorder.operators

    images = generate_images() / 255
    module(images)
    expected_output, expected_operators = record_operators(images)
    monkeypatch.setattr(CountingTensor, "call_count", 0)
    output, operators = record_operators(images.as_subclass(CountingTensor))
    assert CountingTensor.call_count < 40
    assert operators == expected_operators
    assert type(output) is CountingTensor
    assert torch.equal(output, expected_output)


class OperatorRecorder(TorchDispatchMode):
    """Records the operators that compute values, as opposed to views."""

    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view:
            self.operators.append(operator)
        return operator(*args, **kwargs or {})


@parametrize_modules
def test_gradient_is_bounded_for_impulse_and_low_contrast_images(module):
    noise = generate_images(1)[0] / 255
    impulse = torch.zeros_like(noise)
    impulse[:, 20, 22] = 1
    images = torch.stack([impulse, 0.5 + 1e-3 * noise, 0.5 + 1e-5 * noise, 0.5 + 2e-7 * noise, 1e-6 * noise])
    for dtype in (torch.float32, torch.float16):
        inputs = images.to(dtype, copy=True).requires_grad_()
        (gradient,) = torch.autograd.grad(module(inputs).float().sum(), inputs)
        assert gradient.abs().max() < 2e4


@parametrize_modules
def test_functional_call_accepts_the_state_dict(module):
    images = generate_images(1)
    with torch.no_grad():
        assert torch.equal(torch.func.functional_call(module, module.state_dict(), (images,)), module(images))


def test_intensity_order_statistics_are_nan_only_for_a_region_with_nan():
    descriptor = ts.IntensityDescriptor(channels=["gray"])
    images = torch.rand(2, 1, 8, 8)
    images[:, :, 3, 3] = torch.nan
    masks = torch.ones(2, 1, 8, 8, dtype=torch.bool)
    masks[1, :, 3, 3] = False
    features = dict(zip(descriptor.feature_names, descriptor(images, masks).T, strict=True))
    for statistic in ("min", "median", "max"):
        assert features[f"gray/intensity_{statistic}"].isnan().tolist() == [True, False]
