"""The kernels' integration with autograd, tracers and unusual inputs."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import torchsig as ts
from tests.catalog import generate_images
from tests.kernels.support import assert_close_relative_to_max, compute_output_and_gradient, parametrize_layers


@parametrize_layers()
def test_nan_image_does_not_affect_other_images(layer):
    images = generate_images(3, 70, 75) / 255
    expected_results = compute_output_and_gradient(layer, images[1:])
    images[0] = torch.nan
    for actual, expected in zip(compute_output_and_gradient(layer, images), expected_results, strict=True):
        assert_close_relative_to_max(actual[1:], expected, 1e-5)


@parametrize_layers()
def test_float8_input_matches_float32(layer):
    images = (generate_images() / 255).to(torch.float8_e4m3fn)
    output = layer(images)
    assert_close(output.float(), layer(images.float()).to(output.dtype).float())


@parametrize_layers()
def test_output_supports_inplace_operations(layer):
    images = (generate_images() / 255).requires_grad_()
    (gradient,) = torch.autograd.grad(layer(images).sum(), images)
    (doubled_gradient,) = torch.autograd.grad(layer(images).mul_(2).sum(), images)
    assert_close(doubled_gradient, 2 * gradient)


@pytest.mark.parametrize(
    "layer", [ts.LogPolar(), ts.MellinMagnitude(), ts.HilbertRingPool(), ts.QuaternionMoments(3, 2)]
)
def test_sampling_gradient_is_unaffected_by_overwriting_input(layer):
    images = (generate_images() / 255).requires_grad_()
    (expected,) = torch.autograd.grad(layer(images).sum(), images)
    inputs = images.clone()
    output = layer(inputs)
    inputs.zero_()
    (actual,) = torch.autograd.grad(output.sum(), images)
    assert_close(actual, expected)


@parametrize_layers()
def test_second_derivatives_pass_gradgradcheck(layer):
    images = (generate_images(1, 25, 26, channels=1).double() / 255).requires_grad_()
    assert torch.autograd.gradgradcheck(layer, images, fast_mode=True, eps=1e-7)


@parametrize_layers()
def test_batched_gradients_match_sequential_gradients(layer):
    images = (generate_images(1) / 255).requires_grad_()
    output = layer(images)
    grad_outputs = torch.rand(2, *output.shape)

    def compute_gradient(grad_output, **grad_options):
        (gradient,) = torch.autograd.grad(output, images, grad_output, retain_graph=True, **grad_options)
        return gradient

    expected = torch.stack([compute_gradient(grad_output) for grad_output in grad_outputs])
    assert_close_relative_to_max(compute_gradient(grad_outputs, is_grads_batched=True), expected, 1e-3)
    assert_close_relative_to_max(torch.func.vmap(compute_gradient)(grad_outputs), expected, 1e-3)


@parametrize_layers()
def test_input_hook_runs_once_with_create_graph(layer):
    images = (generate_images(1) / 255).requires_grad_().clone()
    hook_gradients = []
    images.register_hook(hook_gradients.append)
    torch.autograd.grad(layer(images).sum(), images, create_graph=True)
    assert len(hook_gradients) == 1


@parametrize_layers()
def test_trace_does_not_record_output_as_constant(layer):
    example_images = generate_images(seed=1) / 255
    new_images = generate_images(seed=2) / 255
    traced_module = make_fx(layer)(example_images)
    assert_close(traced_module(new_images), layer(new_images))


class OpcheckMode(TorchDispatchMode):
    """Runs ``opcheck`` on each call of a torchsig operator."""

    def __init__(self):
        super().__init__()
        self.checked_count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "torchsig":
            torch.library.opcheck(operator, args, test_utils=("test_schema", "test_faketensor"))
            self.checked_count += 1
        return operator(*args, **(kwargs or {}))


@parametrize_layers(ts.HermiteSignature(), ts.HaralickDescriptor(), ts.HybridDescriptor(codes=0))
def test_fake_implementations_match_kernel_shapes_and_strides(layer):
    with OpcheckMode() as mode:
        layer(generate_images().contiguous(memory_format=torch.channels_last))
    assert mode.checked_count > 0
