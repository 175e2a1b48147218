"""Suppressing the log records of decoding libraries while torchsig calls them, but not while the application does."""

import logging
from contextvars import ContextVar

# The value is local to each thread.
is_decoding = ContextVar("is_decoding", default=False)


def _is_outside_decoding(record: logging.LogRecord) -> bool:
    return not is_decoding.get()


for _logger_name in ("imagecodecs", "tifffile", "PIL.TiffImagePlugin", "rasterio._env"):
    logging.getLogger(_logger_name).addFilter(_is_outside_decoding)
