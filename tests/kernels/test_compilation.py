"""Loading, compiling and caching the kernels, and the fallback to torch."""

import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import numba
import numpy as np
import pytest
from torch.utils._python_dispatch import TorchDispatchMode

import torchsig as ts
from tests.catalog import generate_images
from tests.kernels.support import (
    PACKAGE_DIRECTORY,
    assert_close_relative_to_max,
    compute_output_and_gradient,
    parametrize_layers,
    run_python_script,
)
from torchsig.errors import KernelError
from torchsig.functional.primitives import operators
from torchsig.kernels.cpu import compilation
from torchsig.kernels.cpu.compilation import compile_kernel


class FaultInjectionMode(TorchDispatchMode):
    """Records the torchsig operators that are called, and raises ``error`` from ``failing_operator``."""

    def __init__(self, failing_operator=None, error=None):
        super().__init__()
        self.failing_operator = failing_operator
        self.error = error
        self.called_operators = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "torchsig":
            self.called_operators.add(operator)
            if operator == self.failing_operator:
                raise self.error
        return operator(*args, **(kwargs or {}))


def find_called_operators(layer, images):
    with FaultInjectionMode() as mode:
        compute_output_and_gradient(layer, images)
    assert mode.called_operators
    return mode.called_operators


def fill_array_with_ones(values: object) -> None:
    values[:] = 1


def test_kernels_pass_bounds_checks():
    test_path = Path(__file__).with_name("test_reference_parity.py")
    pytest_arguments = ["-q", "-x", "-p", "no:cacheprovider", "-k", "not catalog_module"]
    process = subprocess.run(
        [sys.executable, "-m", "pytest", *pytest_arguments, test_path],
        # Most of this test's time is compilation, which is shorter without optimization.
        env=os.environ | {"NUMBA_BOUNDSCHECK": "1", "NUMBA_OPT": "0"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout


def test_numba_is_imported_lazily_and_runs_without_writable_cache(tmp_path):
    shutil.copytree(PACKAGE_DIRECTORY, tmp_path / "torchsig", ignore=shutil.ignore_patterns("__pycache__"))
    # Even the root user cannot create a directory at the path of a file.
    cache_path = tmp_path / "torchsig/kernels/cpu/__pycache__"
    cache_path.touch()
    script = f"""
import sys, torch, torchsig
assert "numba" not in sys.modules
assert torchsig.__file__.startswith({str(tmp_path)!r})
dc_magnitude = torchsig.FFTMagnitude()(torch.ones(1, 8, 8))[0, 4, 4]
assert dc_magnitude == 64
"""
    environment = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(cache_path))
    run_python_script(script, working_directory=tmp_path, **environment)
    assert not list(tmp_path.rglob("*.nbc"))


def test_import_does_not_raise_mmap_threshold():
    # Freeing a block of 128 KiB or more would raise glibc's mmap threshold for the entire process.
    script = """
import torch
with torch.profiler.profile(profile_memory=True) as profile:
    import torchsig
assert all(abs(event.cpu_memory_usage) < 1 << 17 for event in profile.events())
"""
    run_python_script(script)


def test_disabled_jit_falls_back_without_importing_numba():
    script = """
import sys, torch, torchsig
torchsig.HermiteSignature()(torch.rand(3, 9, 9))
assert "numba" not in sys.modules
"""
    run_python_script(script, NUMBA_DISABLE_JIT="1")


@pytest.mark.parametrize(
    "fault_statement",
    ["sys.modules['numba'] = None", "torchsig.internals.TORCH_LIBRARY = ctypes.util.find_library('m')"],
    ids=["missing_numba", "missing_thread_pool"],
)
def test_import_failure_falls_back_to_torch(fault_statement):
    script = f"""
import ctypes.util, sys, pytest, torch, torchsig
{fault_statement}
images = torch.rand(3, 9, 9, requires_grad=True)
with pytest.warns(UserWarning, match="kernels cannot run"):
    torchsig.HermiteSignature()(images).square().sum().backward()
assert images.grad.any()
"""
    run_python_script(script)


@parametrize_layers(ts.LBPHistogram(), ts.HermiteSignature())
def test_compilation_failure_falls_back_to_torch(layer, monkeypatch):
    images = generate_images() / 255
    expected_results = compute_output_and_gradient(layer, images)
    for operator in find_called_operators(layer, images):
        monkeypatch.setattr(operators, "_kernels_enabled", True)
        with FaultInjectionMode(operator, KernelError("no compiler")), pytest.warns(UserWarning, match="no compiler"):
            actual_results = compute_output_and_gradient(layer, images)
        for actual, expected in zip(actual_results, expected_results, strict=True):
            assert_close_relative_to_max(actual, expected, 1e-3)


@parametrize_layers(ts.LBPHistogram())
@pytest.mark.parametrize("error_type", [MemoryError, IndexError, RuntimeError])
def test_runtime_error_propagates_and_leaves_kernels_enabled(layer, error_type, monkeypatch):
    monkeypatch.setattr(operators, "_kernels_enabled", True)
    images = generate_images() / 255
    for operator in find_called_operators(layer, images):
        with FaultInjectionMode(operator, error_type("injected")), pytest.raises(error_type, match="injected"):
            compute_output_and_gradient(layer, images)
        assert operators.load_kernels()


@pytest.mark.parametrize("failing_function", ["import_module", "initialize_numba"])
def test_memory_error_during_initialization_propagates(failing_function, monkeypatch):
    monkeypatch.setattr(operators, "_kernels_enabled", True)
    module = operators if failing_function == "import_module" else compilation
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(module, failing_function, Mock(side_effect=MemoryError))
        operators._initialize_kernels.cache_clear()
        operators.load_kernels()
    assert operators.load_kernels()


def test_memory_error_during_compilation_propagates(monkeypatch):
    monkeypatch.setattr(compilation, "_compile_specialization", Mock(side_effect=MemoryError))
    with pytest.raises(MemoryError):
        compile_kernel(fill_array_with_ones)(np.zeros(3))


def test_compile_kernel_raises_kernel_error_for_unsupported_code():
    @compile_kernel
    def create_python_object(count: int) -> None:
        object()

    with pytest.raises(KernelError, match="create_python_object"):
        create_python_object(1)


@pytest.mark.parametrize("suffix", [".nbi", ".nbc"])
@pytest.mark.parametrize("retained_fraction", [0, 0.5])
def test_truncated_numba_cache_is_rebuilt(suffix, retained_fraction, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    caplog.set_level(logging.INFO, "torchsig.kernels")

    def count_compilations():
        caplog.clear()
        values = np.zeros(3)
        compile_kernel(fill_array_with_ones)(values)
        assert values.tolist() == [1, 1, 1]
        return len(caplog.records)

    assert [count_compilations(), count_compilations()] == [1, 0]
    (cache_file,) = tmp_path.rglob(f"*{suffix}")
    os.truncate(cache_file, int(retained_fraction * cache_file.stat().st_size))
    assert [count_compilations(), count_compilations()] == [1, 0]
