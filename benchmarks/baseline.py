"""The speed baseline: the Hermite signature in SciPy and scikit-image, following the steps in docs/methods.md."""

import numpy as np
from scipy import fft, ndimage
from skimage.feature import local_binary_pattern

IMAGE_SIZE = 320
BAND_COUNT = 26
LBP_BIN_COUNT = 59
# The BT.601 weights times 1000, which keeps the luma an integer.
LUMA_WEIGHTS = np.array([299, 587, 114], np.int32)


class ReferenceSignature:
    """Maps a 320×320 RGB ``uint8`` array to 444 features. The sampling grid and the band indices are precomputed."""

    def __init__(self, sigma: float = 2.0) -> None:
        self.gaussian_std = sigma / np.sqrt(2)
        center = IMAGE_SIZE // 2
        angles = np.linspace(0, 2 * np.pi, IMAGE_SIZE, endpoint=False)
        radii = np.geomspace(1, center - 1, IMAGE_SIZE, endpoint=False)
        self.log_polar_grid = center + np.array([np.outer(np.sin(angles), radii), np.outer(np.cos(angles), radii)])

        # The indices refer to an unshifted spectrum. Frequencies outside all bands get the index BAND_COUNT.
        frequencies = fft.fftfreq(IMAGE_SIZE, 1 / IMAGE_SIZE)
        radial_frequencies = np.hypot(frequencies[:, None], frequencies).ravel()
        self.band_indices = []
        for sinusoid, phase_cycles in ((np.sin, 0), (np.cos, 0.25)):
            cycle_indices = np.floor(radial_frequencies / (2 * np.pi) + phase_cycles).astype(np.intp)
            is_in_band = (sinusoid(radial_frequencies) > 0) & (radial_frequencies <= center)
            self.band_indices.append(np.where(is_in_band, cycle_indices, BAND_COUNT))

    def __call__(self, image: np.ndarray) -> np.ndarray:
        feature_blocks = []
        for plane in [*image.transpose(2, 0, 1), image @ LUMA_WEIGHTS]:
            feature_blocks.append(self.compute_band_sums(plane))
            feature_blocks.append(self.compute_lbp_histogram(plane))
        return np.concatenate(feature_blocks)

    def compute_band_sums(self, plane: np.ndarray) -> np.ndarray:
        """Return the 26 + 26 normalized band sums of the Fourier–Mellin magnitude of the filtered ``plane``."""
        filtered_image = ndimage.gaussian_filter(
            plane, self.gaussian_std, order=(1, 1), output=np.float32, mode="wrap", truncate=6
        )
        log_polar = ndimage.map_coordinates(fft.fftshift(abs(fft.fft2(filtered_image))), self.log_polar_grid, order=1)
        magnitudes = abs(fft.fft2(log_polar)).ravel()
        sums = np.array([np.bincount(indices, magnitudes)[:BAND_COUNT] for indices in self.band_indices])
        return (sums / sums.max(1, keepdims=True)).ravel()

    def compute_lbp_histogram(self, plane: np.ndarray) -> np.ndarray:
        """Return the relative frequency of each uniform pattern among the interior pixels."""
        codes = local_binary_pattern(plane, P=8, R=1, method="nri_uniform")[1:-1, 1:-1].astype(np.uint8)
        return np.bincount(codes.ravel(), minlength=LBP_BIN_COUNT) / codes.size
