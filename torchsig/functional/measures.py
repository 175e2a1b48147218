"""Texture measures at a grid point, which are invariant to rotation and reflection of the image.

``⟨·⟩`` is the mean around the point, ``g = dx + i dy`` the gradient, ``s = axial_shear + i diagonal_shear`` the shear,
``Δ`` the Laplacian, ``z`` the point's position and ``v±`` the positive and negative part of v. The subscript ``c``
denotes each chroma channel, and no subscript denotes luminance. Every logarithm and divisor has a floor derived from
``CONTRAST_FLOOR``::

    gradient   log⟨|g|⟩           laplacian  log⟨Δ±⟩                    colour_gradient   log⟨|g_c|⟩
    shear      log⟨|s|⟩           isophote   log⟨(Δ - Re s ḡ²/|g|²)±⟩   colour_laplacian  log⟨Δ_c±⟩
    coherence  |⟨g²⟩| / ⟨|g|²⟩    spot       log⟨(Δ ∓ |s|)±⟩            tint              ⟨Δ_c Δ±⟩ / ⟨Δ±⟩
    skew       ⟨Δ³⟩ / ⟨Δ²⟩^1.5    spot_peak  log⟨(Δ ∓ |s|)±⁴⟩ / 4       outward           Re ⟨g⟩z̄ / |z|⟨|g|⟩
                                  line_peak  log⟨(Δ ± |s|)±⁴⟩ / 4       alignment         Re ⟨g²⟩z̄² / |z|²⟨|g|²⟩

``torchsig.functional.orientation`` defines the measure ``orientation``.

A measure is computed in two stages: products at every pixel, then a function of their means, which is evaluated once
for all octaves. Checkpoints refer to the names of measures and maps, so the names and their order cannot change.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from torchsig.functional.grid import GridCoordinates
from torchsig.functional.invariants import Jet
from torchsig.functional.orientation import ORIENTATION_NAMES, compute_orientation_maps
from torchsig.functional.primitives.bases import get_constant_tensor
from torchsig.functional.tensors import compute_safe_sqrt, modulus
from torchsig.types import Array

# Added to contrasts before logarithms and divisions. It is close to the noise level of an 8-bit photograph.
CONTRAST_FLOOR = 0.002
OPPONENT_COLOR_NAMES = ("luminance", "red_green", "yellow_blue")
# The measures that are defined only for RGB images.
COLOR_MEASURES = ("tint", "colour_gradient", "colour_laplacian")
# The measures that depend on a point's position relative to the center.
POSITION_MEASURES = ("alignment", "outward")

# Added to the squared gradient magnitude in the divisor of the isophote curvature.
_ISOPHOTE_ENERGY_FLOOR = CONTRAST_FLOOR**2 / 10
# Added to the squared coherence, so that the square root has a finite gradient at zero.
_COHERENCE_EPSILON = 1e-4
# Added to the divisors of the position measures, which would be zero at the center.
_RADIUS_FLOOR = 0.1
_SQUARED_RADIUS_FLOOR = 0.02
# A tint t in units of `_TINT_SCALE` is compressed to `t / (t² + 1) ** _TINT_COMPRESSION_EXPONENT`.
_TINT_SCALE = 0.005
_TINT_COMPRESSION_EXPONENT = 0.3

_POLARITIES = ("dark", "bright")
# The number of polarities and of chroma channels in the `tint` product.
_TINT_PRODUCT_SHAPE = (2, 2)
_TINT_PRODUCT_COUNT = 4
_LOG_MEASURES = ("gradient", "shear", "laplacian", "isophote", "spot", "colour_gradient", "colour_laplacian")
_PEAK_MEASURES = ("spot_peak", "line_peak")
_STRUCTURE_TENSOR_PRODUCTS = ("energy", "difference", "xy")
# The pixel products of each remaining measure. A log or peak measure has one product, which has the same name.
_RATIO_MEASURE_PRODUCTS = {
    "coherence": _STRUCTURE_TENSOR_PRODUCTS,
    "alignment": _STRUCTURE_TENSOR_PRODUCTS,
    "orientation": _STRUCTURE_TENSOR_PRODUCTS,
    "tint": ("tint", "laplacian"),
    "skew": ("squares", "cubes"),
    "outward": ("dx", "dy", "gradient", "colour_gradient"),
}
MEASURES = (*_LOG_MEASURES, *_PEAK_MEASURES, *_RATIO_MEASURE_PRODUCTS)

# The names of the measures of each octave.
OctaveMeasures = Sequence[Sequence[str]]


def get_map_names(measure: str, octave: int, color_names: Sequence[str]) -> list[str]:
    """Return the names of the maps of ``measure``. ``color_names`` is one name, or ``OPPONENT_COLOR_NAMES``."""
    chroma_names = color_names[1:]
    if measure == "tint":
        names = [f"{polarity}_{chroma}" for polarity in _POLARITIES for chroma in chroma_names]
    elif measure == "colour_gradient":
        names = [f"{chroma}_gradient" for chroma in chroma_names]
    elif measure == "colour_laplacian":
        names = [f"{chroma}_{polarity}" for polarity in ("dip", "rise") for chroma in chroma_names]
    elif measure == "orientation":
        names = list(ORIENTATION_NAMES)
    elif measure in ("skew", "outward"):
        names = [f"{color}_{measure}" for color in color_names]
    elif measure in ("laplacian", "isophote", "spot", *_PEAK_MEASURES):
        names = [f"{polarity}_{measure}" for polarity in _POLARITIES]
    else:
        names = [measure]
    return [f"{name}_{octave}" for name in names]


def get_measure_kinds(octave_measures: OctaveMeasures, color_names: Sequence[str]) -> dict[str, str]:
    """Map the name of each map of ``compute_measure_maps``, in order, to its kind in ``LocalFeatures.names_of``."""
    kinds = {}
    for measure in MEASURES:
        for octave in _find_octaves(octave_measures, measure):
            for map_name in get_map_names(measure, octave, color_names):
                kinds[map_name] = _classify_map(measure, map_name, color_names)
    return kinds


def compute_pixel_products(jet: Jet, measures: Sequence[str]) -> dict[str, Tensor]:
    """Return the planes ``(N, k, H, W)`` that ``measures`` average. Channel 0 of ``jet`` is the luminance."""
    has_chroma = jet.dx.shape[1] > 1
    required_names = [name for measure in measures for name in _get_product_names(measure, has_chroma)]
    dx, dy, laplacian, axial_shear, diagonal_shear = [_select_luminance(component) for component in jet]
    chroma_laplacian = _select_chroma(jet.laplacian)
    signs = get_constant_tensor(_build_signs, like=dx)
    dx_squared = dx * dx
    signed_laplacian = laplacian * signs
    energy = torch.addcmul(dx_squared, dy, dy)
    rectified_laplacian = signed_laplacian.relu()
    products = {
        "energy": energy,
        "difference": torch.addcmul(dx_squared, dy, dy, value=-1),
        "xy": dx * dy,
        "laplacian": rectified_laplacian,
    }
    if any([name in required_names for name in ("shear", "spot", *_PEAK_MEASURES)]):
        # The eigenvalues of the Hessian are Δ ± |s|. Both are large at a spot, and one is large on a line.
        products["shear"] = modulus(axial_shear, diagonal_shear)
        products["spot"] = (signed_laplacian - products["shear"]).relu_()
    if "cubes" in required_names:
        products["squares"] = jet.laplacian.square()
        products["cubes"] = products["squares"] * jet.laplacian

    def compute_isophote() -> Tensor:
        shear_projection = torch.addcmul(axial_shear * products["difference"], diagonal_shear, products["xy"], value=2)
        curvature = torch.addcdiv(laplacian, shear_projection, energy + _ISOPHOTE_ENERGY_FLOOR, value=-1)
        return (curvature * signs).relu_()

    formulas: dict[str, Callable[[], Tensor]] = {
        "gradient": lambda: compute_safe_sqrt(energy),
        "isophote": compute_isophote,
        "spot_peak": lambda: products["spot"].square().square(),
        "line_peak": lambda: (signed_laplacian + products["shear"]).relu_().square().square(),
        "tint": lambda: (rectified_laplacian[:, :, None] * chroma_laplacian[:, None]).flatten(1, 2),
        "colour_gradient": lambda: modulus(_select_chroma(jet.dx), _select_chroma(jet.dy)),
        "colour_laplacian": lambda: (signs[:, None] * chroma_laplacian[:, None]).relu_().flatten(1, 2),
        "dx": lambda: jet.dx,
        "dy": lambda: jet.dy,
    }
    products |= {name: formula() for name, formula in formulas.items() if name in required_names}
    return {name: planes for name, planes in products.items() if name in required_names}


def compute_measure_maps(
    octave_means: list[dict[str, Tensor]], octave_measures: OctaveMeasures, coordinates: GridCoordinates
) -> list[Tensor]:
    """Return the measures as maps ``(N, k, H, W)``, given the means of ``compute_pixel_products`` in each octave."""
    maps = []
    contrasts = _select_means(octave_means, octave_measures, _LOG_MEASURES)
    if contrasts:
        maps.append((torch.cat(contrasts, dim=1) + CONTRAST_FLOOR).log())
    fourth_powers = _select_means(octave_means, octave_measures, _PEAK_MEASURES)
    if fourth_powers:
        maps.append((torch.cat(fourth_powers, dim=1) + CONTRAST_FLOOR**4).log() / 4)

    # The argument of each formula is the means of its products, with the shape (N, octaves, planes, H, W).
    formulas: dict[str, Callable[[Tensor], Tensor]] = {
        "coherence": _compute_coherence,
        "alignment": lambda means: _compute_alignment(means, coordinates),
        "orientation": lambda means: compute_orientation_maps(means, coordinates.coverage, CONTRAST_FLOOR),
        "tint": _compute_tint,
        "skew": _compute_skew,
        "outward": lambda means: _compute_outward_gradient(means, coordinates),
    }
    for measure, product_names in _RATIO_MEASURE_PRODUCTS.items():
        octaves = _find_octaves(octave_measures, measure)
        if not octaves:
            continue
        planes = []
        for octave in octaves:
            means_by_product = octave_means[octave]
            planes += [means_by_product[name] for name in product_names if name in means_by_product]
        stacked_means = torch.cat(planes, dim=1).unflatten(1, (len(octaves), -1))
        compute_measure = formulas[measure]
        maps.append(compute_measure(stacked_means).flatten(1, 2))
    return maps


def _select_luminance(planes: Tensor) -> Tensor:
    return planes[:, :1]


def _select_chroma(planes: Tensor) -> Tensor:
    return planes[:, 1:]


def _compute_coherence(structure_tensor: Tensor) -> Tensor:
    energy, cosine, half_sine = structure_tensor.chunk(3, dim=2)
    squared_anisotropy = torch.addcmul(cosine * cosine, half_sine, half_sine, value=4)
    return (squared_anisotropy / (energy + CONTRAST_FLOOR**2).square() + _COHERENCE_EPSILON).sqrt()


def _compute_alignment(structure_tensor: Tensor, coordinates: GridCoordinates) -> Tensor:
    energy, cosine, half_sine = structure_tensor.chunk(3, dim=2)
    x = coordinates.x[:, None]
    y = coordinates.y[:, None]
    radial_projection = torch.addcmul(cosine * torch.addcmul(x * x, y, y, value=-1), half_sine, x * y, value=4)
    floored_energy = energy + CONTRAST_FLOOR**2
    squared_radius = coordinates.radius[:, None].square()
    return radial_projection / (floored_energy * (squared_radius + _SQUARED_RADIUS_FLOOR))


def _compute_tint(means: Tensor) -> Tensor:
    chroma_products = means[:, :, :_TINT_PRODUCT_COUNT].unflatten(2, _TINT_PRODUCT_SHAPE)
    rectified_laplacian = means[:, :, _TINT_PRODUCT_COUNT:, None]
    ratio = chroma_products / (_TINT_SCALE * (rectified_laplacian + CONTRAST_FLOOR))
    # The compression of tints above `_TINT_SCALE` is similar to a logarithm, but preserves their sign.
    return torch.div(ratio, (ratio.square() + 1).pow(_TINT_COMPRESSION_EXPONENT)).flatten(2, 3)


def _compute_skew(means: Tensor) -> Tensor:
    mean_squares, mean_cubes = means.chunk(2, dim=2)
    return torch.div(mean_cubes, (mean_squares + CONTRAST_FLOOR**2) ** 1.5)


def _compute_outward_gradient(means: Tensor, coordinates: GridCoordinates) -> Tensor:
    dx, dy, magnitude = means.chunk(3, dim=2)
    x = coordinates.x[:, None]
    y = coordinates.y[:, None]
    radial_projection = torch.addcmul(dx * x, dy, y)
    radius = coordinates.radius[:, None]
    return radial_projection / ((radius + _RADIUS_FLOOR) * (magnitude + CONTRAST_FLOOR))


def _classify_map(measure: str, map_name: str, color_names: Sequence[str]) -> str:
    if measure == "orientation":
        return "overall" if map_name.startswith("overall") else "orientation"
    if measure in POSITION_MEASURES:
        return "place"
    chroma_names = color_names[1:]
    return "colour_texture" if any(chroma in map_name for chroma in chroma_names) else "texture"


def _find_octaves(octave_measures: OctaveMeasures, measure: str) -> list[int]:
    return [octave for octave, measures in enumerate(octave_measures) if measure in measures]


def _select_means(
    octave_means: list[dict[str, Tensor]], octave_measures: OctaveMeasures, measures: Sequence[str]
) -> list[Tensor]:
    """Return the mean product of each of ``measures`` in each of its octaves, ordered by measure."""
    means = []
    for measure in measures:
        for octave in _find_octaves(octave_measures, measure):
            means_by_product = octave_means[octave]
            means.append(means_by_product[measure])
    return means


def _get_product_names(measure: str, has_chroma: bool) -> list[str]:
    names = _RATIO_MEASURE_PRODUCTS.get(measure, [measure])
    return [name for name in names if has_chroma or name not in COLOR_MEASURES]


def _build_signs() -> Array:
    """Return the factors that, followed by ``relu``, select the positive and the negative part of a plane."""
    return np.array([1.0, -1.0])[:, None, None]
