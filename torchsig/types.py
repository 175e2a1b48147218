"""Type aliases that are used throughout the package."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
