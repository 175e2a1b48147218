"""Exception types. The command line prints an ``InputError`` without a traceback."""


class InputError(ValueError):
    """An invalid path, file, table, shape or option that the caller can correct."""


class NotFittedError(RuntimeError):
    """A module that requires ``fit`` was called before ``fit``."""


class KernelError(RuntimeError):
    """A kernel failed to import or compile. The dispatcher then falls back to torch operations."""
