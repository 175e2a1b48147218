"""Panels with the library's transforms at fixed settings, for ``inspect`` without a model."""

from torch import Tensor
from torch.nn.functional import interpolate

from torchsig.data.images.preparation import convert_to_preview
from torchsig.evaluation.inspection.panels import (
    MAX_PANEL_SIZE,
    Panel,
    Section,
    build_reconstruction_panel,
    build_signed_panel,
)
from torchsig.functional.color import gray
from torchsig.functional.lbp import lbp_histogram, lbp_labels
from torchsig.layers.fourier import FFTMagnitude
from torchsig.layers.hermite import HermiteTransform
from torchsig.layers.moments import QuaternionMoments
from torchsig.layers.polar import LogPolar, MellinMagnitude
from torchsig.layers.rings import HilbertRingPool

MIN_IMAGE_SIZE = 16
HERMITE_ORDERS = ((1, 0), (0, 1), (2, 0), (1, 1), (0, 2))
MOMENT_ORDERS = (8, 24, 80)


def build_transform_sections(image: Tensor) -> list[Section]:
    """Build a section for each family of transforms of a preprocessed ``image`` ``(C, H, W)``."""
    rgb_image = _resize_for_panels(convert_to_preview(image).float())
    gray_image = gray(rgb_image)

    hermite_responses = HermiteTransform(HERMITE_ORDERS)(gray_image)
    hermite_panels = [
        build_signed_panel(f"Hermite response {order}", response)
        for order, response in zip(HERMITE_ORDERS, hermite_responses, strict=True)
    ]
    lbp_panels = [
        Panel("LBP codes (riu2)", lbp_labels(gray_image, mapping="riu2")[0], "viridis"),
        Panel("LBP histogram", lbp_histogram(gray_image, mapping="riu2")[0]),
    ]
    moment_panels = [build_reconstruction_panel(QuaternionMoments(order, order), rgb_image) for order in MOMENT_ORDERS]
    return [
        Section("Hermite transform", hermite_panels),
        Section("Spectrum of the central square", _build_spectrum_panels(gray_image)),
        Section("Local binary patterns and quaternion moments", lbp_panels + moment_panels),
    ]


def _resize_for_panels(image: Tensor) -> Tensor:
    """Resize ``image`` so that its height and width are from ``MIN_IMAGE_SIZE`` to ``MAX_PANEL_SIZE``."""
    scale = min(1.0, MAX_PANEL_SIZE / max(image.shape[1:]))
    size = [max(MIN_IMAGE_SIZE, round(length * scale)) for length in image.shape[1:]]
    resized_images: Tensor = interpolate(image[None], size, mode="bilinear", antialias=True)
    return resized_images[0]


def _build_spectrum_panels(gray_image: Tensor) -> list[Panel]:
    # In the spectrum of a square crop, a ring has the same frequency in every direction.
    height, width = gray_image.shape[1:]
    crop_size = min(height, width)
    top = (height - crop_size) // 2
    left = (width - crop_size) // 2
    crop = gray_image[:, top : top + crop_size, left : left + crop_size]

    spectrum = FFTMagnitude()(crop - crop.mean())
    log_spectrum = spectrum[0].log1p()
    log_polar_spectrum = LogPolar(centre="spectrum")(spectrum)[0]
    # The spectrum has a period of 180°, so its odd angular harmonics are 0.
    mellin_magnitude = MellinMagnitude(angles=256, centre="spectrum")(spectrum)[0, ::2]
    ring_pool = HilbertRingPool(rings=12, centre="spectrum")
    ring_sums = ring_pool(spectrum)[0, :, 0]
    return [
        Panel("Spectrum (log)", log_spectrum),
        Panel("Log-polar (radius →, angle ↓)", log_polar_spectrum.log1p()),
        Panel("Mellin magnitude (log)", mellin_magnitude.log1p()),
        Panel("Rings on the spectrum", log_spectrum, circle_radii=(ring_pool.radii * crop_size / 2).tolist()),
        Panel("Ring sums by radius", ring_sums),
    ]
