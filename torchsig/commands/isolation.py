"""Isolating a command from its caller's state, and the caller from the command's."""

import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from torchsig.randomness import use_cpu_default_device, use_generator

# Lightning warnings that do not apply to epochs over features in memory, or to a frozen descriptor.
_IRRELEVANT_WARNINGS = "many workers|logging interval|tensorboardX|LeafSpec|in eval mode|is not empty|litlogger|srun"
# The launcher logs the termination of a child process at level INFO.
_LOG_LEVELS = {
    "lightning.pytorch": logging.WARNING,
    "lightning.fabric": logging.WARNING,
    "lightning.fabric.strategies.launchers": logging.INFO,
}


class _LightningOutputFilter:
    """Suppresses Lightning's INFO logs and irrelevant warnings, process-wide, while any thread runs a command."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._command_count = 0
        self._restore_stack = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            self._command_count += 1
            if self._command_count > 1:
                return
            for name, level in _LOG_LEVELS.items():
                logger = logging.getLogger(name)
                self._restore_stack.callback(logger.setLevel, logger.level)
                logger.setLevel(level)
            self._restore_stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", f"(?s).*({_IRRELEVANT_WARNINGS})")

    def __exit__(self, *exception_info: object) -> None:
        with self._lock:
            self._command_count -= 1
            if self._command_count == 0:
                self._restore_stack.close()


_lightning_output_filter = _LightningOutputFilter()


@contextmanager
def isolate_command() -> Iterator[None]:
    """Run the block with a private random generator, torch's default modes and device, and a quiet Lightning."""
    with (
        _lightning_output_filter,
        use_generator(torch.Generator().manual_seed(0)),
        use_cpu_default_device(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
    ):
        yield
