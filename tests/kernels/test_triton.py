"""Each Triton kernel against torch, on a GPU or else under Triton's interpreter, and its compilation for two GPUs."""

import os
import subprocess
import sys
from functools import partial
from unittest.mock import Mock, patch

import numpy as np
import pytest
import torch

from tests.kernels.support import PACKAGE_DIRECTORY, assert_close_relative_to_max
from torchsig import LocalFeatures, functional
from torchsig.functional.primitives import operators

triton = pytest.importorskip("triton")

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cuda" if torch.cuda.is_available() and not IS_INTERPRETED else "cpu"
# On a GPU, each case also runs on planes of many blocks.
SIZES = [(23, 35), (224, 301)] if DEVICE == "cuda" else [(23, 35)]


def add_mask(transform, is_boolean):
    def apply_transform(images):
        weights = torch.arange(images[0, 0].numel(), device=images.device).sin().view(images.shape[-2:]).abs()
        return transform(images, mask=weights > 0.05 if is_boolean else weights)

    return apply_transform


def compute_local_features(images, mask=None):
    # The kernel has no gradient, and falls back to torch if one is required.
    return LocalFeatures().to(images.device)(images.detach(), mask)


TRANSFORMS = {
    "linear-zeros-stride": partial(functional.hermite_transform, order=2, sigma=1.3, stride=3, padding_mode="zeros"),
    "linear-valid": partial(functional.hermite_transform, order=[(3, 0), (0, 1)], sigma=0.8, padding="valid"),
    "moduli-two-scales": partial(functional.hermite_invariants, sigmas=[0.8, 1.2], padding_mode="circular"),
    "means": compute_local_features,
    "means-mask-gray": add_mask(lambda images, mask: compute_local_features(images[:, :1], mask), is_boolean=False),
    "lbp": partial(functional.lbp_histogram, temperature=0.1),
    "lbp-windows-mask": add_mask(
        partial(functional.lbp_histogram, points=12, radius=2.5, mapping="riu2", temperature=0.1, window=5),
        is_boolean=True,
    ),
}
KERNEL_MODULES = {
    "linear": ["bank", "bank_gradient"],
    "moduli": ["bank", "bank_gradient"],
    "means": ["bank", "bank_means"],
    "lbp": ["stencils", "counting", "stencil_gradient"],
}
# The interpreter is slow, especially for each row of a band. By default it runs on one channel.
INTERPRETED_REGIONS = {"means": np.s_[:1, :, :8, :9], "means-mask-gray": np.s_[:, :1, :8, :9]}


@pytest.fixture
def triton_backend(monkeypatch):
    monkeypatch.setattr(operators, "_kernels_enabled", False)
    monkeypatch.setattr(operators, "_triton_enabled", True)
    monkeypatch.setattr(operators, "_is_triton_device", lambda values: values.device.type == DEVICE)


def compute_output_and_gradient(transform, images):
    inputs = images.detach().requires_grad_(images.is_floating_point())
    output = transform(inputs)
    if not output.requires_grad:
        return [output]
    grad_output = torch.arange(output.numel(), device=output.device).cos().view(output.shape)
    return [output.detach(), *torch.autograd.grad(output, inputs, grad_output)]


def generate_pixels(size, dtype):
    pixels = torch.randint(0, 256, (2, *size, 3), dtype=torch.uint8).permute(0, 3, 1, 2).to(DEVICE)
    return pixels if dtype == torch.uint8 else pixels / 255


@pytest.mark.skipif(DEVICE == "cpu" and not IS_INTERPRETED, reason="requires a CUDA device or TRITON_INTERPRET=1")
@pytest.mark.filterwarnings("error:torchsig's GPU kernels")
@pytest.mark.parametrize("size", SIZES, ids=str)
@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, torch.float32) for name in TRANSFORMS), ("linear-valid", torch.uint8), ("lbp", torch.uint8)],
    ids=str,
)
def test_cuda_kernel_matches_reference(name, dtype, size, triton_backend, monkeypatch):
    images = generate_pixels(size, dtype)
    if IS_INTERPRETED:
        images = images[INTERPRETED_REGIONS.get(name, np.s_[:, :1])]
    with patch.object(operators, "_load_implementation", wraps=operators._load_implementation) as loader:
        actual_results = compute_output_and_gradient(TRANSFORMS[name], images)
    expected_modules = KERNEL_MODULES[name.partition("-")[0]]
    assert {call.args[:2] for call in loader.call_args_list} == {
        ("cuda", module) for module in expected_modules if dtype != torch.uint8 or "gradient" not in module
    }
    monkeypatch.setattr(operators, "_triton_enabled", False)
    expected_results = compute_output_and_gradient(TRANSFORMS[name], images)
    # The gradient of a modulus is ill-conditioned near zero.
    for actual, expected, tolerance in zip(actual_results, expected_results, (2e-5, 1e-3), strict=False):
        assert_close_relative_to_max(actual, expected, tolerance)


@pytest.mark.skipif(DEVICE == "cuda", reason="the kernels run on the GPU")
def test_kernels_match_reference_under_interpreter():
    # Triton reads TRITON_INTERPRET when it is imported.
    process = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", "cuda_kernel_matches"],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout
    assert "skipped" not in process.stdout


@pytest.mark.filterwarnings("error:torchsig's GPU kernels")
def test_every_kernel_compiles_for_sm_80_and_sm_90(triton_backend, monkeypatch):
    from triton.backends.compiler import GPUTarget

    compiled_variants = set()
    run_kernel = triton.JITFunction.run

    def compile_kernel(kernel, output, *args, **options):
        output.zero_()
        variant = (kernel.__name__, any(argument is None for argument in args))
        if variant in compiled_variants:
            return
        for capability in (80, 90):
            # Triton has a cache for each device index, so the index of this driver is that of no real device.
            driver = Mock()
            driver.get_current_device.return_value = capability
            driver.get_current_target.return_value = GPUTarget("cuda", capability, warp_size=32)
            with patch.object(triton.runtime.driver, "_active", driver):
                binary = run_kernel(kernel, output, *args, **options | {"warmup": True})
            assert f".target sm_{capability}" in binary.asm["ptx"]
            assert binary.asm["cubin"]
        compiled_variants.add(variant)

    monkeypatch.setattr(triton.JITFunction, "run", compile_kernel)
    for name in ("moduli-two-scales", "means", "means-mask-gray", "lbp", "lbp-windows-mask"):
        compute_output_and_gradient(TRANSFORMS[name], generate_pixels(SIZES[0], torch.float32))
    sources = [path.read_text() for path in (PACKAGE_DIRECTORY / "kernels/cuda").glob("*.py")]
    compiled_names = {name for name, _ in compiled_variants}
    assert len(compiled_names) == sum(source.count("    launch_kernel(") for source in sources)


def test_compilation_failure_disables_only_triton(triton_backend, monkeypatch):
    def raise_compiler_error(*args, **kwargs):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(triton.JITFunction, "run", raise_compiler_error)
    monkeypatch.setattr(operators, "_kernels_enabled", True)
    images = generate_pixels(SIZES[0], torch.uint8)
    with pytest.warns(UserWarning, match="GPU kernels cannot run.*C compiler"):
        actual = functional.hermite_invariants(images)
    assert operators._kernels_enabled
    assert not operators._triton_enabled
    assert_close_relative_to_max(actual.cpu(), functional.hermite_invariants(images.cpu()), 1e-5)
