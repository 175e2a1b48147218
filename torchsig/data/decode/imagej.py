"""Reading the channel names, the pixel size and the intensity calibration that ImageJ stores in a TIFF file."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import count, takewhile
from typing import Any

import numpy as np
from numpy.polynomial.polynomial import polyval

from torchsig.data.decode.pixel_size import METERS_PER_MICROMETER
from torchsig.types import Array

_POLYNOMIAL_CODES = range(4)
_OPTICAL_DENSITY_CODE = 21
# The functions of ImageJ's Calibrate command by their code, with its values at the singularities.
_CALIBRATION_FUNCTIONS: dict[int, Callable[..., Any]] = {
    **dict.fromkeys(_POLYNOMIAL_CODES, lambda x, *coefficients: polyval(x, coefficients)),
    4: lambda x, a, b, *_: a * np.exp(b * x),
    5: lambda x, a, b, *_: a * x**b,
    6: lambda x, a, b, *_: np.where(x == 0, -1000 * a, a * np.log(b * x)),
    7: lambda x, a, b, c, d, *_: d + (a - d) / (1 + (x / c) ** b),
    8: lambda x, a, b, c, d, *_: np.where(x > a, b * (x - a) ** c * np.exp((a - x) / d), 0),
    9: lambda x, a, b, c, *_: a + b * np.log(x - c),
    10: lambda x, a, b, c, d, *_: np.where((a <= x) & (x < d), c * ((x - a) / (d - x)) ** (1 / b), 0),
    11: lambda x, a, b, c, *_: a * np.exp(-b * x) + c,
    12: lambda x, a, b, c, d, *_: a + (b - a) * np.exp(-((x - c) ** 2) / (2 * d**2)),
    13: lambda x, a, b, c, *_: a * (1 - np.exp(-b * x)) + c,
    _OPTICAL_DENSITY_CODE: lambda x, *_: np.log10(255 / (255 - np.minimum(x, 254.5))),
}


def get_imagej_channel_names(metadata: dict[str, Any]) -> list[str]:
    """Return the label, which may be empty, of each channel."""
    # In a single-channel file the label is the slice title. ImageJ stores comments after a label's first line.
    labels = metadata.get("Labels") if metadata.get("channels", 1) > 1 else None
    return [str(label).partition("\n")[0] for label in labels] if isinstance(labels, list) else []


def get_imagej_pixel_size(metadata: dict[str, Any], resolution: Sequence[float]) -> tuple[float, float] | None:
    """Return the pixel size for the escaped unit µm, which ImageJ writes and tifffile does not convert."""
    if str(metadata.get("unit")).lower() not in (r"\u00b5m", r"\u03bcm") or not all(resolution):
        return None
    horizontal_resolution, vertical_resolution = resolution
    return METERS_PER_MICROMETER / vertical_resolution, METERS_PER_MICROMETER / horizontal_resolution


def get_imagej_calibration(metadata: dict[str, Any]) -> Callable[[Array], Array] | None:
    """Return the function from stored integers to calibrated values, or ``None`` if ``metadata`` declares none."""
    function_code = metadata.get("cf")
    coefficient_keys = takewhile(metadata.__contains__, (f"c{index}" for index in count()))
    coefficients = [float(metadata[key]) for key in coefficient_keys]
    if function_code not in _CALIBRATION_FUNCTIONS or not (coefficients or function_code == _OPTICAL_DENSITY_CODE):
        return None
    return partial(_apply_calibration, function_code, coefficients, bool(metadata.get("zeroclip")))


def _apply_calibration(function_code: int, coefficients: Sequence[float], clips_at_zero: bool, samples: Array) -> Array:
    levels = np.arange(samples.min(), int(samples.max()) + 1)
    with np.errstate(all="ignore"):
        values = _CALIBRATION_FUNCTIONS[function_code](levels.astype(np.float64), *np.array(coefficients))
        lookup_table = np.asarray(np.maximum(values, 0) if clips_at_zero else values, np.float32)
    return np.asarray(lookup_table[np.subtract(samples, levels[0], dtype=np.int32)])
