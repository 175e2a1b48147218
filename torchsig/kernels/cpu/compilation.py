"""Just-in-time compilation of kernels, with a disk cache for the machine code."""

import hashlib
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any, cast

import llvmlite.binding as llvm
import numba
import numpy as np

from torchsig.errors import KernelError
from torchsig.internals import NUMBA_WITHOUT_RUNTIME
from torchsig.kernels.cpu.arrays import StridedArray

_Signature = tuple[object, ...]

_NUMBA_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}, **NUMBA_WITHOUT_RUNTIME}
_LOGGER = logging.getLogger(__name__)


def compile_helper[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile ``function`` for inlining into kernels. The compiled function is not callable from Python."""
    return cast(Function, numba.njit(forceinline=True, no_cpython_wrapper=True, **_NUMBA_OPTIONS)(function))


def compile_kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Compile ``function`` on its first call with each combination of array dtypes. The kernel releases the GIL.

    Array arguments must be contiguous, unless annotated as ``StridedArray``, which also accepts None. Indices are
    checked only if ``NUMBA_BOUNDSCHECK=1``. A call raises ``KernelError`` if the compilation fails.
    """
    specializations: dict[tuple[object, ...], Callable[..., Any]] = {}

    def call_kernel(*args: Any) -> None:
        dtypes = tuple([arg.dtype for arg in args if isinstance(arg, np.ndarray)])
        if dtypes not in specializations:
            signature = _infer_signature(function, args)
            try:
                specializations[dtypes] = _compile_specialization(function, signature)
            except MemoryError:
                raise
            except Exception as error:
                # Numba and LLVM have no common base class for their errors.
                raise KernelError(f"Numba could not compile {function.__name__}: {error}") from error
        specializations[dtypes](*args)

    return call_kernel


def has_avx512() -> bool:
    """Return whether Numba compiles for AVX-512."""
    return not numba.config.CPU_NAME and bool(llvm.get_host_cpu_features().get("avx512f"))


@compile_kernel
def initialize_numba() -> None:
    """Run an empty kernel, which triggers Numba's lazy imports and initializes LLVM."""


def _infer_signature(function: Callable[..., Any], args: tuple[Any, ...]) -> _Signature:
    argument_types = []
    for arg, annotation in zip(args, function.__annotations__.values(), strict=False):
        argument_type = numba.typeof(arg)
        if annotation is StridedArray and arg is not None:
            argument_type = argument_type.copy(layout="A")
        argument_types.append(argument_type)
    return tuple(argument_types)


def _compile_specialization(function: Callable[..., Any], signature: _Signature) -> Any:
    # Numba numbers the cache files of a function's signatures sequentially, which races between processes, and
    # ignores changes to other source files. With both hashed into its name, a function has one valid cache entry.
    cache_key = hashlib.sha256(f"{signature}{_get_build_fingerprint()}".encode()).hexdigest()[:16]
    specialization = FunctionType(function.__code__, function.__globals__)
    specialization.__qualname__ = f"{function.__name__}_{cache_key}"
    try:
        return _compile_with_cache(specialization, signature)
    except OSError, RuntimeError:
        # No cache directory is writable, as in a read-only container.
        return numba.njit(signature, **_NUMBA_OPTIONS)(specialization)


def _compile_with_cache(function: FunctionType, signature: _Signature) -> Any:
    """Compile ``function`` through Numba's disk cache, and replace cache files that fail to load."""
    dispatcher = numba.njit(cache=True, **_NUMBA_OPTIONS)(function)
    cache_files = list(Path(dispatcher.stats.cache_path).glob(f"*{function.__qualname__}*.nb[ci]"))
    if cache_files:
        # Unpickling a corrupt file can raise an exception of any type.
        with suppress(Exception):
            dispatcher.compile(signature)
    if not dispatcher.signatures:
        for path in cache_files:
            path.unlink(missing_ok=True)
        _LOGGER.info("Compiling %s.%s (first run only)", function.__module__, function.__name__)
        dispatcher.compile(signature)
    dispatcher.disable_compile()
    return dispatcher


@cache
def _get_build_fingerprint() -> str:
    """Concatenate the inputs of code generation: Numba's version and settings, the target CPU and the sources."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    target_cpu = (llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), numba.config.CPU_NAME)
    return f"{numba.__version__}{numba.config.BOUNDSCHECK}{target_cpu}{sources}"
