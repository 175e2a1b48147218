"""Deciding whether the pixel size or the resolution in a file is a measurement."""

import math
from collections.abc import Sequence

METERS_PER_MICROMETER = 1e-6
_METERS_PER_INCH = 0.0254
# The highest resolution of printers and document scanners. Editors write values such as 72 or 300 dpi to any file.
_MAX_PRINT_DPI = 9600


def validate_pixel_size(pixel_size: tuple[float, float] | None) -> tuple[float, float] | None:
    """Return ``pixel_size`` if its height and width are positive and finite, and ``None`` otherwise."""
    return pixel_size if pixel_size and all(0 < length < math.inf for length in pixel_size) else None


def convert_resolution(dpi: Sequence[float] | None) -> tuple[float, float] | None:
    """Convert the horizontal and vertical ``dpi`` to a pixel size, or to ``None`` if it may be a print resolution."""
    if dpi is None or round(min(dpi)) <= _MAX_PRINT_DPI:
        return None
    horizontal_dpi, vertical_dpi = dpi
    return _METERS_PER_INCH / vertical_dpi, _METERS_PER_INCH / horizontal_dpi
