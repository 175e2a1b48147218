"""Properties that every layer and descriptor must have."""

import copy
import pickle
import subprocess
import sys
from functools import partial
from inspect import signature
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import torchsig as ts
from tests.catalog import (
    DESCRIPTOR_SPECS,
    MODULE_SPECS,
    assert_close_to_scale,
    build_cached_module,
    generate_images,
)
from torchsig.functional.primitives import bases
from torchsig.layers.base import Module

assert_values_close = partial(assert_close_to_scale, check_dtype=False)


@pytest.fixture(params=MODULE_SPECS, ids=lambda spec: spec.name)
def spec(request):
    return request.param


@pytest.fixture
def module(spec):
    return copy.deepcopy(build_cached_module(spec))


def compute_output_and_gradient(module, images):
    """Return ``module(images)`` and the gradient of its fixed weighted sum with respect to ``images``."""
    images = images.clone().requires_grad_()
    output = module(images)
    weights = torch.linspace(-1, 2, output.numel(), device=output.device).cos().reshape(output.shape)
    (gradient,) = torch.autograd.grad((output * weights).sum(), images)
    return output, gradient


def test_catalog_covers_every_public_layer_and_descriptor():
    public_classes = {cls for cls in vars(ts).values() if isinstance(cls, type) and issubclass(cls, Module)}
    exempt_classes = {ts.Backbone, ts.Classifier, ts.Descriptor, ts.Head, ts.MLPHead, ts.RBFHead, ts.Preprocess}
    covered_classes = {type(submodule) for spec in MODULE_SPECS for submodule in spec.factory().modules()}
    assert public_classes - exempt_classes <= covered_classes


def test_modules_run_when_only_torchsig_is_imported():
    # The pytest process has imported submodules of torch that a user's process has not, so each spec runs in a fork of
    # a new interpreter.
    script = """
import multiprocessing
from tests.catalog import MODULE_SPECS, generate_images
from torchsig.functional.primitives.operators import load_kernels

load_kernels()

def run_module(spec):
    module = spec.build_module()
    module(generate_images())
    module((generate_images() / 255).requires_grad_()).sum().backward()

for spec in MODULE_SPECS:
    process = multiprocessing.get_context("fork").Process(target=run_module, args=[spec])
    process.start()
    process.join()
    assert process.exitcode == 0, spec.name
"""
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[1], check=True)


def test_options_record_every_constructor_argument(module):
    assert set(module.options) == set(signature(type(module)).parameters)


def test_batched_output_matches_per_image_output(module):
    images = generate_images(5)
    assert_values_close(module(images), torch.stack([module(image) for image in images]))


def test_module_supports_leading_dimensions_and_empty_batch(module):
    images = generate_images(6)
    expected = module(images)
    assert_values_close(module(images.unflatten(0, (2, 3))), expected.unflatten(0, (2, 3)))
    assert module(images[:0]).shape == (0, *expected.shape[1:])


@pytest.mark.parametrize(("height", "width"), [(40, 44), (37, 51)])
def test_output_is_independent_of_memory_layout(module, height, width):
    uint8_images = generate_images(2, height, width)
    for images in (uint8_images, uint8_images / 255):
        expected = module(images)
        assert_values_close(module(images.contiguous(memory_format=torch.channels_last)), expected)
        strided_images = images.repeat_interleave(2, -1)[..., ::2]
        assert_values_close(module(strided_images), expected)
        assert_values_close(module(images.mT.contiguous().mT), expected)


def test_outputs_match_across_dtypes_and_inputs_are_not_mutated(module):
    uint8_images = generate_images()
    float_images = uint8_images / 255
    uint8_output = module(uint8_images)
    float32_output = module(float_images)
    float64_output = module.double()(uint8_images.double() / 255)
    assert uint8_output.dtype == float32_output.dtype == torch.float32
    assert float64_output.dtype == torch.float64
    assert_values_close(float32_output, uint8_output)
    assert_values_close(float64_output, uint8_output, tolerance=1e-3)
    assert torch.equal(uint8_images, generate_images())
    assert torch.equal(float_images, generate_images() / 255)


def test_module_passes_gradcheck(spec, module):
    if not spec.has_exact_gradient:
        pytest.skip("uses the gradient of the soft histogram, which is tested separately")
    images = (generate_images(1).double() / 255 + 0.002 * torch.rand(1, 3, 40, 44)).requires_grad_()
    assert torch.autograd.gradcheck(module.double(), images, fast_mode=True, eps=1e-7)


def test_double_backward_runs_with_deterministic_algorithms(spec, module):
    if spec.name == "log-polar-learnable":
        pytest.skip("a learnable sampling grid requires grid_sample")
    images = (generate_images(1) / 255).requires_grad_()
    torch.use_deterministic_algorithms(True)
    try:
        (gradient,) = torch.autograd.grad(module(images).square().sum(), images, create_graph=True)
        (second_order_gradient,) = torch.autograd.grad(gradient.square().sum(), images)
    finally:
        torch.use_deterministic_algorithms(False)
    assert second_order_gradient.isfinite().all()
    assert second_order_gradient.any()


@pytest.mark.parametrize(
    "transform",
    [
        pytest.param(torch.zeros_like, id="zero"),
        pytest.param(lambda images: torch.full_like(images, 0.4), id="constant"),
        pytest.param(lambda images: 1e-23 * images, id="underflowing"),
        pytest.param(lambda images: (images - 0.45) / 0.22, id="standardized"),
    ],
)
def test_output_and_gradient_are_finite_for_edge_case_values(module, transform):
    output, gradient = compute_output_and_gradient(module, transform(generate_images() / 255))
    assert output.isfinite().all()
    assert gradient.isfinite().all()


def test_nhwc_input_error_reports_expected_and_actual_shape(module):
    with pytest.raises(ts.InputError, match=r"\(\.\.\., C, H, W\).*\(2, 40, 44, 3\)"):
        module(generate_images().movedim(1, -1))


def test_module_round_trips_through_state_dict_and_pickle(spec, module):
    images = generate_images()
    restored_module = spec.factory()
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += 0.05
    restored_module.load_state_dict(module.state_dict())
    assert torch.equal(restored_module(images), module(images))
    assert torch.equal(pickle.loads(pickle.dumps(module))(images), module(images))
    assert bool(module.state_dict()) == (spec.requires_fit or module.options.get("learnable", False))


def test_module_runs_on_meta_device(module):
    # Meta tensors have no data, so any device-to-host read would fail.
    images = generate_images() / 255
    expected_shape = module(images).shape
    assert module.to("meta")(images.to("meta")).shape == expected_shape


def clear_constant_caches():
    bases._get_small_tensors.cache_clear()
    bases._get_cached_tensors.cache_clear()


class OutputRecorder(TorchDispatchMode):
    """Records the output of every operator that returns a tensor."""

    def __init__(self):
        super().__init__()
        self.outputs = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        output = operator(*args, **kwargs or {})
        if isinstance(output, torch.Tensor):
            self.outputs.append(output)
        return output


def test_module_creates_no_float64_tensor_on_device(module):
    module = module.to("meta")
    images = (generate_images() / 255).to("meta").requires_grad_()
    with OutputRecorder() as recorder:
        output = module(images)
        if isinstance(module, ts.HermiteTransform):
            output = module.inverse(output, images.shape[-2:])
        output.sum().backward()
    assert torch.float64 not in {tensor.dtype for tensor in recorder.outputs if tensor.is_meta}


def test_backward_succeeds_after_call_in_inference_mode(module):
    clear_constant_caches()
    with torch.inference_mode():
        module(generate_images())
    images = (generate_images() / 255).requires_grad_()
    module(images).square().sum().backward()
    assert images.grad.any()
    for parameter in module.parameters():
        assert parameter.grad is not None
        assert parameter.grad.isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_module_supports_autocast_and_half_precision(module, dtype):
    images = generate_images(1, 224, 224) / 255
    with torch.no_grad():
        expected = module(images)
        with torch.autocast("cpu", dtype):
            assert_values_close(module(images), expected)
        half_precision_output = module.to(dtype)(images.to(dtype))
    expected_dtype = torch.float32 if isinstance(module, ts.FFTMagnitude | ts.MellinMagnitude) else dtype
    assert half_precision_output.isfinite().all()
    assert half_precision_output.dtype == expected_dtype


def test_vmap_matches_batched_output_and_gradient(module):
    images = generate_images(3) / 255
    output, gradient = compute_output_and_gradient(torch.func.vmap(module), images)
    expected_output, expected_gradient = compute_output_and_gradient(module, images)
    assert_values_close(output, expected_output, tolerance=2e-3)
    assert_values_close(gradient, expected_gradient, tolerance=2e-3)


def test_module_compiles_without_graph_breaks(module):
    torch.compiler.reset()
    compiled_module = torch.compile(module, fullgraph=True, backend="eager")
    images = generate_images(2)
    assert_values_close(compiled_module(images), module(images))


def test_dynamic_compilation_reuses_graphs_across_image_sizes(module):
    graphs = []

    def record_graph(graph, _example_inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    compiled_module = torch.compile(module, fullgraph=True, dynamic=True, backend=record_graph)
    for shape in ((2, 40, 44), (4, 37, 51), (2, 21, 48)):
        images = generate_images(*shape) / 255
        assert_values_close(compiled_module(images), module(images))
    assert len(graphs) == 1


@pytest.mark.parametrize(
    "spec",
    [spec for spec in MODULE_SPECS if spec.name in ("log-polar-learnable", "lbp-soft", "local-centered", "hybrid")],
    ids=lambda spec: spec.name,
)
def test_dynamic_compilation_matches_eager_gradients_with_mask(module):
    torch.compiler.reset()
    images = (generate_images() / 255).requires_grad_()
    options = {"mask": torch.rand(2, 1, 40, 44)} if "mask" in signature(module.forward).parameters else {}
    inputs = [images, *module.parameters()]
    compiled_module = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    gradients = torch.autograd.grad(compiled_module(images, **options).square().sum(), inputs)
    expected_gradients = torch.autograd.grad(module(images, **options).square().sum(), inputs)
    for gradient, expected_gradient in zip(gradients, expected_gradients, strict=True):
        assert_values_close(gradient, expected_gradient)


def test_module_exports_with_dynamic_batch_size(module):
    clear_constant_caches()
    dynamic_shapes = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(module, (generate_images(2) / 255,), dynamic_shapes=dynamic_shapes)
    for batch_size in (1, 5):
        images = generate_images(batch_size) / 255
        assert_values_close(program.module()(images), module(images))


@pytest.fixture
def process_group():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.usefixtures("process_group")
def test_ddp_reports_no_unused_parameters(module):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(torch.nn.Conv2d(3, 3, 1), module))
    # DDP raises the error for an unused parameter in the following step.
    for _ in range(2):
        model(generate_images() / 255).square().sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("spec", DESCRIPTOR_SPECS, ids=lambda spec: spec.name)
def test_descriptor_has_unique_feature_names_and_accepts_gray_images_of_any_size(module):
    assert len(set(module.feature_names)) == module.out_features == sum(module.feature_blocks)
    for height, width in ((32, 32), (75, 130)):
        gray_images = generate_images(1, height, width, channels=1)
        assert module(gray_images).shape == (1, module.out_features)
        assert_values_close(module(gray_images), module(gray_images.repeat(1, 3, 1, 1)))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA device")
@pytest.mark.usefixtures("tf32")
def test_cuda_matches_cpu_without_host_synchronization(module):
    images = generate_images(4, 224, 224)
    float_images = images / 255
    expected_output = module(images)
    _, expected_gradient = compute_output_and_gradient(module, float_images)
    module = module.cuda()
    images = images.cuda()
    assert_values_close(module(images).cpu(), expected_output, tolerance=1e-3)
    _, gradient = compute_output_and_gradient(module, float_images.cuda())
    assert (gradient.cpu() - expected_gradient).norm() < 0.02 * expected_gradient.norm()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.autocast("cuda"):
            autocast_output = module(images)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_values_close(autocast_output.cpu(), expected_output, tolerance=1e-3)


@pytest.mark.parametrize("module", [ts.FFTMagnitude(), ts.LBPHistogram(), ts.FourierMellinDescriptor()])
def test_forward_mode_derivative_matches_reverse_mode(module):
    images = generate_images(1) / 255
    input_tangent = torch.arange(images.numel()).sin().view_as(images)
    with forward_ad.dual_level():
        output = module(forward_ad.make_dual(images, input_tangent))
        output_tangent = forward_ad.unpack_dual(output).tangent
    _, expected_tangent = torch.autograd.functional.jvp(module, images, input_tangent)
    assert_values_close(output_tangent, expected_tangent, tolerance=2e-3)


@pytest.mark.parametrize(
    "spec",
    [spec for spec in MODULE_SPECS if "soft" in spec.name or spec.name in ("lbp-wide", "lbp-windows")],
    ids=lambda spec: spec.name,
)
def test_histogram_layer_matches_onnxruntime(module):
    onnxruntime = pytest.importorskip("onnxruntime")
    images = (generate_images(1, 12, 12) > 128).float()
    program = torch.onnx.export(module.eval().requires_grad_(False), (images,), input_names=["images"], verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    (output,) = session.run(None, {"images": images.numpy()})
    assert_values_close(torch.from_numpy(output), module(images))
