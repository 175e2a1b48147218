"""Random number generators that are private to a thread, so that a fit neither reads nor changes its caller's state."""

import operator
import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

import torch

_SEED_MODULUS = 2**31
_current_generator: ContextVar[torch.Generator | None] = ContextVar("generator", default=None)
_global_generator_lock = threading.RLock()


def get_generator() -> torch.Generator | None:
    """Return the ``generator`` argument for a random operation on the CPU. None selects torch's global generator."""
    return _current_generator.get()


@contextmanager
def use_generator(generator: torch.Generator | None) -> Iterator[None]:
    """Make ``get_generator`` return ``generator`` in the calling thread until the block ends."""
    with _current_generator.set(generator):
        yield


def use_cpu_default_device() -> AbstractContextManager[object]:
    """Create tensors on the CPU, where the generators are, even after ``torch.set_default_device``."""
    # A device context slows down every operation, so it is entered only if it has an effect.
    return nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")


@contextmanager
def fork_generator() -> Iterator[None]:
    """Draw from a copy of the current generator until the block ends, so that the original does not advance."""
    original_generator = get_generator() or torch.default_generator
    with use_generator(original_generator.clone_state()):
        yield


@contextmanager
def seed_global_generator(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch's global generators for the CPU and a CUDA ``device``, and restore them when the block ends.

    Use this for code without a ``generator`` argument. Blocks are serialized, because all threads share global state.
    """
    cuda_devices = [device] if device is not None and device.type == "cuda" else []
    with _global_generator_lock, torch.random.fork_rng(cuda_devices, device_type="cuda"), use_generator(None):
        torch.default_generator.manual_seed(seed)
        for cuda_device in cuda_devices:
            torch.cuda.set_rng_state(torch.Generator(cuda_device).manual_seed(seed).get_state(), cuda_device)
        yield


def _reset_lock() -> None:
    global _global_generator_lock
    _global_generator_lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    # A forked worker must not inherit the lock from a thread that exists only in the parent process.
    os.register_at_fork(after_in_child=_reset_lock)


def normalize_seed(seed: int) -> int:
    """Map ``seed`` to the range that NumPy, torch and scikit-learn all accept."""
    return operator.index(seed) % _SEED_MODULUS


def get_default_seed() -> int:
    """Return the seed of Lightning's ``seed_everything``, or else 0."""
    return normalize_seed(int(os.environ.get("PL_GLOBAL_SEED", 0)))
