"""The radial functions of the moment bases, which all belong to one family of Jacobi polynomials."""

from typing import Literal, NamedTuple

import numpy as np

from torchsig.types import Array

RadialBasis = Literal["legendre", "fourier_mellin", "zernike", "shifted_legendre"]


class _JacobiParameters(NamedTuple):
    """The parameters s and β of the functions ``√(s(2k+β+1)) r^(s(β+1)/2 - 1) P_k^(0,β)(2r^s - 1)``."""

    exponent: int
    beta: int


# Products with smaller function values would be subnormal in float32, which is slow.
_MIN_FUNCTION_VALUE = 1e-20
# The Zernike basis has exponent 2 and β = |m|.
_JACOBI_PARAMETERS = {
    "legendre": _JacobiParameters(exponent=1, beta=0),
    "fourier_mellin": _JacobiParameters(exponent=1, beta=1),
    "shifted_legendre": _JacobiParameters(exponent=2, beta=0),
}


def evaluate_radial_basis(basis: RadialBasis, radial_order: int, angular_order: int, radii: Array) -> Array:
    """Evaluate ``S_{n,m}(radii)``, which are orthonormal under ``r dr`` on [0, 1], as an array ``[m, n, radius]``.

    Only the Zernike basis depends on m. For the other bases, axis 0 has length 1.
    """
    if basis != "zernike":
        return _evaluate_jacobi_functions(_JACOBI_PARAMETERS[basis], radial_order + 1, radii)[None]
    values = np.zeros((angular_order + 1, radial_order + 1, len(radii)))
    for m in range(min(radial_order, angular_order) + 1):
        function_count = (radial_order - m) // 2 + 1
        values[m, m::2] = _evaluate_jacobi_functions(_JacobiParameters(exponent=2, beta=m), function_count, radii)
    return values


def has_moment(basis: RadialBasis, n: int, m: int) -> bool:
    """Return whether ``basis`` has a function of order (n, m). Zernike requires an even, non-negative ``n - |m|``."""
    return basis != "zernike" or (n >= abs(m) and (n - m) % 2 == 0)


def _evaluate_jacobi_functions(parameters: _JacobiParameters, function_count: int, radii: Array) -> Array:
    """Evaluate the functions for k below ``function_count`` with the three-term recurrence."""
    exponent, beta = parameters
    x = 2 * radii**exponent - 1
    values = np.empty((function_count, len(radii)))
    # The recurrence is linear, so the initial term can include the power of r, which bounds every term.
    values[0] = radii ** (exponent * (beta + 1) / 2 - 1)
    if function_count > 1:
        values[1] = values[0] * ((beta + 2) * x - beta) / 2
    for k in range(2, function_count):
        degree_term = 2 * k + beta
        values[k] = (degree_term - 1) * (degree_term * (degree_term - 2) * x - beta**2) * values[k - 1]
        values[k] -= 2 * (k - 1) * (k + beta - 1) * degree_term * values[k - 2]
        values[k] /= 2 * k * (k + beta) * (degree_term - 2)
    values *= np.sqrt(exponent * (2 * np.arange(function_count) + beta + 1))[:, None]
    values[np.abs(values) < _MIN_FUNCTION_VALUE] = 0
    return values
