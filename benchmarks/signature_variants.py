"""Variants of the steps that the Hermite paper leaves ambiguous: the augmentation, the band sums and the LBP."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

import cv2
import numpy as np
import torch
from torch import Tensor

from torchsig.functional.color import compute_scaled_luma
from torchsig.functional.fourier import compute_half_magnitude, map_to_half_spectrum_index
from torchsig.functional.hermite import hermite_transform
from torchsig.functional.lbp import compute_plane_histograms
from torchsig.functional.polar import compute_log_polar_offsets
from torchsig.functional.primitives.sampling import Taps, apply_taps, build_bilinear_taps, build_pooling_taps
from torchsig.functional.signature import BAND_COUNT, LOG_POLAR_SIZE, compute_first_order_gain

# Red, green, blue and luma.
PLANE_COUNT = 4
_NYQUIST_INDEX = LOG_POLAR_SIZE // 2


@dataclass(frozen=True)
class Augmentation:
    """Creates a rotated and scaled view of 320×320 pixels.

    Attributes:
        padding: The content of the pixels outside the transformed image.
        scaling: ``zoom`` scales the image within a fixed canvas. ``resize`` scales the canvas too, so the final resize
            to 320×320 restores the original scale.
    """

    padding: Literal["black", "reflect"] = "black"
    scaling: Literal["zoom", "resize"] = "zoom"

    def __call__(self, source_image: np.ndarray, angle: float, scale: float) -> np.ndarray:
        image = _resize_to_square(source_image, LOG_POLAR_SIZE)
        if self.scaling == "resize":
            image = _resize_to_square(image, round(scale * LOG_POLAR_SIZE))
            scale = 1
        center = (len(image) - 1) / 2
        matrix = cv2.getRotationMatrix2D((center, center), -angle, scale)
        border_mode = cv2.BORDER_REFLECT if self.padding == "reflect" else cv2.BORDER_CONSTANT
        return _resize_to_square(cv2.warpAffine(image, matrix, image.shape[:2], borderMode=border_mode), LOG_POLAR_SIZE)


@dataclass(frozen=True)
class BandFeatures:
    """The 26 + 26 normalized spectral sums of each plane.

    Attributes:
        sigma: The scale of the Hermite filter, or None to omit the filter.
        mellin: The sampling grid of the Mellin transform, or None to omit the transform.
        masks: The shape of the regions that are summed.
    """

    sigma: float | None = 2.0
    mellin: Literal["log-polar", "cartesian"] | None = "log-polar"
    masks: Literal["bands", "wedges", "rings"] = "bands"
    features_per_plane: ClassVar[int] = 2 * BAND_COUNT

    def __call__(self, spectrum: Tensor) -> Tensor:
        if self.sigma is not None:
            gain = torch.from_numpy(compute_first_order_gain(LOG_POLAR_SIZE, self.sigma)).float()
            spectrum = spectrum * gain.outer(gain[: _NYQUIST_INDEX + 1])
        if self.mellin is not None:
            spectrum = compute_half_magnitude(apply_taps(spectrum, build_mellin_taps, self.mellin))
        sums = apply_taps(spectrum, build_mask_taps, spectrum.shape[-2], self.masks).unflatten(-1, (2, BAND_COUNT))
        return (sums / sums.amax(-1, keepdim=True)).flatten(-2)


@dataclass(frozen=True)
class LBPFeatures:
    """The 59-bin LBP histogram of each plane, or of its Hermite coefficient (1, 1) if ``sigma`` is set."""

    sigma: float | None = None
    features_per_plane: ClassVar[int] = 59

    def __call__(self, planes: Tensor) -> Tensor:
        if self.sigma is not None:
            planes = hermite_transform(planes, (1, 1), self.sigma)
        return compute_plane_histograms(planes.flatten(0, 1)).unflatten(0, (-1, PLANE_COUNT))


type FeatureExtractor = BandFeatures | LBPFeatures


def compute_feature_blocks(images: Tensor, extractors: Sequence[FeatureExtractor]) -> list[Tensor]:
    """Return each extractor's ``(N, 4, features_per_plane)`` for 320×320 ``uint8`` images, with at most one FFT."""
    rgb_planes = images.float()
    planes = torch.cat([rgb_planes, compute_scaled_luma(*rgb_planes.split(1, dim=1))], dim=1)
    spectrum = None
    blocks = []
    for extractor in extractors:
        if isinstance(extractor, LBPFeatures):
            blocks.append(extractor(planes))
            continue
        if spectrum is None:
            spectrum = compute_half_magnitude(planes)
        blocks.append(extractor(spectrum))
    return blocks


def _resize_to_square(image: np.ndarray, size: int) -> np.ndarray:
    return cv2.resize(image, (size, size))


def build_mellin_taps(grid: str) -> Taps:
    """Build the grid whose FFT is the Mellin transform: logarithmic in the radius, or on both axes of one quadrant."""
    if grid == "log-polar":
        offsets = compute_log_polar_offsets(LOG_POLAR_SIZE, LOG_POLAR_SIZE, 1, _NYQUIST_INDEX - 1)
        rows, columns = offsets[:, : LOG_POLAR_SIZE // 2]
    else:
        columns = np.geomspace(1, _NYQUIST_INDEX - 1, LOG_POLAR_SIZE)
        rows = columns[:, None]
    indices, weights = build_bilinear_taps(rows, columns, LOG_POLAR_SIZE, LOG_POLAR_SIZE, is_periodic=True)
    return Taps(map_to_half_spectrum_index(indices, LOG_POLAR_SIZE, LOG_POLAR_SIZE), weights)


def build_mask_taps(height: int, masks: str) -> Taps:
    """Build two masks on a half spectrum, each of 26 regions in which the sine of a phase is positive.

    A log-polar plane with half of the angles has half the ``height``, and its spectrum is the full one's even rows.
    """
    row_frequencies = np.fft.fftfreq(height)[:, None] * LOG_POLAR_SIZE
    column_frequencies = np.fft.fftfreq(LOG_POLAR_SIZE) * LOG_POLAR_SIZE
    radial_frequencies = np.hypot(row_frequencies, column_frequencies)
    angle = np.arctan2(row_frequencies, column_frequencies)
    # Consecutive rings alternate between the two masks. The offset assigns the zero frequency to mask 0.
    ring_phase = (radial_frequencies + 1e-3) * 2 * np.pi * BAND_COUNT / (_NYQUIST_INDEX + 1)
    phases_by_masks = {
        "bands": [radial_frequencies, radial_frequencies + np.pi / 2],
        "wedges": [BAND_COUNT * angle, BAND_COUNT * angle + np.pi / 2],
        "rings": [ring_phase, ring_phase - np.pi],
    }
    phases = np.stack(phases_by_masks[masks])
    mask_indices, rows, columns = np.nonzero((np.sin(phases) > 0) & (radial_frequencies <= _NYQUIST_INDEX))
    region_indices = (phases[mask_indices, rows, columns] // (2 * np.pi)).astype(int) % BAND_COUNT
    output_indices = mask_indices * BAND_COUNT + region_indices
    input_indices = map_to_half_spectrum_index(rows * LOG_POLAR_SIZE + columns, height, LOG_POLAR_SIZE)
    return build_pooling_taps(output_indices, input_indices, np.ones(len(output_indices)), 2 * BAND_COUNT)
