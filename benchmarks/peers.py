"""Each layer and descriptor with its peers, which are the fastest equivalents in other libraries.

A peer factory takes the image height and width, so that grids and filters are computed outside the timed call.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial

import numpy as np
import torch
from scipy import fft, ndimage
from skimage import feature, measure, transform

import torchsig
from benchmarks.timing import create_sample_arrays
from torchsig.functional.hermite import build_hermite_filters, compute_hermite_radius, hermite_orders
from torchsig.functional.polar import compute_log_polar_offsets

type PeerFactory = Callable[[int, int], Callable[..., object]]


@dataclass(frozen=True)
class BenchmarkCase:
    """A torchsig module and its peers by library name.

    Attributes:
        build_module: The constructor of the module.
        image_peers: Peers that take one ``(H, W, 3)`` array.
        batch_peers: Peers that take the same ``(N, 3, H, W)`` tensor as the module.
        max_backward_pixels: The pixel count to which a batch is truncated so that its backward pass fits in memory.
    """

    build_module: Callable[[], torch.nn.Module]
    image_peers: dict[str, PeerFactory] = field(default_factory=dict)
    batch_peers: dict[str, PeerFactory] = field(default_factory=dict)
    max_backward_pixels: int = 1 << 24


def _convert_to_planes(image: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(image.transpose(2, 0, 1), np.float32)


def _build_filters(sigma: float) -> np.ndarray:
    return build_hermite_filters(2, sigma, compute_hermite_radius(2, sigma), torch.zeros(())).numpy()


def _import_opencv():
    import cv2

    cv2.setNumThreads(1)
    return cv2


def build_opencv_hermite(height, width, sigma=2.0, skip_mean=False):
    cv2 = _import_opencv()
    filters = _build_filters(sigma)
    orders = hermite_orders(2)[1:] if skip_mean else hermite_orders(2)

    def compute_coefficients(image):
        return [cv2.sepFilter2D(image, cv2.CV_32F, filters[x_order], filters[y_order]) for x_order, y_order in orders]

    return compute_coefficients


def build_scipy_hermite(height, width):
    filters = _build_filters(2.0)

    def compute_coefficients(image):
        vertical_responses = [ndimage.correlate1d(_convert_to_planes(image), kernel, axis=1) for kernel in filters]
        return [
            ndimage.correlate1d(vertical_responses[y_order], filters[x_order], axis=2)
            for x_order, y_order in hermite_orders(2)
        ]

    return compute_coefficients


def build_kornia_hermite(height, width):
    from kornia.filters import filter2d_separable

    filters = torch.from_numpy(_build_filters(2.0))[:, None]

    def compute_coefficients(images):
        return [
            filter2d_separable(images.float(), filters[x_order], filters[y_order])
            for x_order, y_order in hermite_orders(2)
        ]

    return compute_coefficients


def build_opencv_invariants(height, width):
    cv2 = _import_opencv()
    hermite_transforms = [build_opencv_hermite(height, width, sigma, skip_mean=True) for sigma in (1.5, 3.0, 6.0)]

    def compute_invariants(dx, dy, dxx, dxy, dyy):
        gradient_magnitude = cv2.magnitude(dx, dy)
        laplacian = cv2.addWeighted(dxx, 0.707, dyy, 0.707, 0)
        anisotropy = cv2.magnitude(0.707 * (dxx - dyy), dxy)
        return gradient_magnitude, laplacian, anisotropy

    return lambda image: [compute_invariants(*apply_transform(image)) for apply_transform in hermite_transforms]


def _compute_magnitude_spectrum(image):
    return fft.fftshift(np.abs(fft.fft2(_convert_to_planes(image))), (-2, -1))


def build_scipy_fft(height, width):
    return _compute_magnitude_spectrum


def build_opencv_fft(height, width):
    cv2 = _import_opencv()

    def compute_magnitude(plane):
        real, imaginary = cv2.split(cv2.dft(plane, flags=cv2.DFT_COMPLEX_OUTPUT))
        return fft.fftshift(cv2.magnitude(real, imaginary))

    return lambda image: [compute_magnitude(plane) for plane in _convert_to_planes(image)]


def build_opencv_log_polar(height, width):
    cv2 = _import_opencv()
    offsets = compute_log_polar_offsets(128, 128, 1, min(height, width) / 2).astype(np.float32)
    rows = offsets[0] + (height - 1) / 2
    columns = offsets[1] + (width - 1) / 2
    return lambda image: cv2.remap(image, columns, rows, cv2.INTER_LINEAR).astype(np.float32, copy=False)


def build_skimage_log_polar(height, width):
    radius = min(height, width) / 2
    return partial(transform.warp_polar, radius=radius, output_shape=(128, 128), scaling="log", channel_axis=-1)


def build_mellin(build_log_polar, height, width):
    resample_image = build_log_polar(height, width)
    return lambda image: _compute_magnitude_spectrum(resample_image(image))


def _compute_ring_indices(height, width):
    y_offsets, x_offsets = np.ogrid[(1 - height) / 2 : height / 2, (1 - width) / 2 : width / 2]
    return (32 * np.hypot(y_offsets, x_offsets) / min(height, width)).astype(np.intp)


def build_numpy_ring_pool(height, width):
    ring_indices = _compute_ring_indices(height, width).ravel()
    return lambda image: [np.bincount(ring_indices, image[..., channel].ravel()) for channel in range(3)]


def build_mahotas_ring_pool(height, width):
    from mahotas.labeled import labeled_sum

    ring_indices = _compute_ring_indices(height, width).astype(np.intc)
    return lambda image: [labeled_sum(plane, ring_indices) for plane in _convert_to_planes(image)]


def build_skimage_lbp(height, width, point_count=8, radius=1, method="nri_uniform"):
    def compute_histogram(plane):
        return np.bincount(feature.local_binary_pattern(plane, point_count, radius, method).astype(np.intp).ravel())

    return lambda image: [compute_histogram(image[..., channel]) for channel in range(3)]


def build_mahotas_lbp(height, width):
    from mahotas.features import lbp

    return lambda image: [lbp(image[..., channel], 1, 8) for channel in range(3)]


def build_ptlbp(height, width):
    from ptlbp import DiffLBP

    neighbor_offsets = [(1, 0), (1, -1), (0, -1), (-1, -1), (-1, 0), (-1, 1), (0, 1), (1, 1)]
    layer = DiffLBP(neighbor_offsets, comparisson="simple").requires_grad_(False)
    return lambda images: layer(images.float().flatten(0, 1)[:, None])


def build_mahotas_zernike(height, width):
    from mahotas.features import zernike_moments

    center = ((height - 1) / 2, (width - 1) / 2)
    radius = min(height, width) / 2
    return lambda image: [zernike_moments(plane, radius, 20, cm=center) for plane in _convert_to_planes(image)]


def _quantize_planes(image):
    """Quantize an ``(H, W, 3)`` image to ``(3, H, W)`` with 16 levels."""
    levels = image >> 4 if image.dtype == np.uint8 else (image * (255 / 16)).astype(np.uint8)
    return np.ascontiguousarray(levels.transpose(2, 0, 1))


def build_skimage_cooccurrence(height, width):
    angles = np.arange(4) * np.pi / 4
    return lambda image: [
        feature.graycomatrix(plane, [1], angles, 16, symmetric=True, normed=True) for plane in _quantize_planes(image)
    ]


def build_mahotas_cooccurrence(height, width):
    from mahotas.features.texture import cooccurence

    return lambda image: [cooccurence(plane, direction) for plane in _quantize_planes(image) for direction in range(4)]


def build_mahotas_haralick(height, width):
    from mahotas.features import haralick

    return lambda image: [haralick(plane, return_mean=True) for plane in _quantize_planes(image)]


def build_skimage_intensity(height, width):
    labels = np.ones((height, width), np.uint8)
    properties = [f"intensity_{name}" for name in ("mean", "std", "min", "max", "median")] + ["centroid_weighted"]
    return lambda image: measure.regionprops_table(labels, image, properties)


def _create_frozen_resnet18():
    from torchvision.models import resnet18

    return resnet18().eval().requires_grad_(False)


def build_resnet18(height, width, dtype=torch.float32):
    network = _create_frozen_resnet18()

    @cache
    def move_network(device):
        return network.to(device, dtype, memory_format=torch.channels_last)

    return lambda images: move_network(images.device)(images.to(dtype, memory_format=torch.channels_last))


def build_onnxruntime_resnet18(height, width):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Threads that busy-wait after a call would slow the next measurement.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(_export_resnet18(height, width), options)
    return lambda images: session.run(None, {"images": images.float().numpy()})


@cache
def _export_resnet18(height, width):
    program = torch.onnx.export(
        _create_frozen_resnet18(),
        (torch.zeros(2, 3, height, width),),
        input_names=["images"],
        dynamic_shapes=({0: torch.export.Dim("batch")},),
        verbose=False,
    )
    return program.model_proto.SerializeToString()


def _fit_on_sample_images(module):
    return module.fit(torch.from_numpy(create_sample_arrays(16, 128, 128)).permute(0, 3, 1, 2))


_HighMemoryCase = partial(BenchmarkCase, max_backward_pixels=1 << 20)

CASES = {
    "HermiteTransform": BenchmarkCase(
        torchsig.HermiteTransform,
        {"OpenCV": build_opencv_hermite, "SciPy": build_scipy_hermite},
        batch_peers={"kornia": build_kornia_hermite},
    ),
    "HermiteInvariants": BenchmarkCase(torchsig.HermiteInvariants, {"OpenCV": build_opencv_invariants}),
    "FFTMagnitude": BenchmarkCase(torchsig.FFTMagnitude, {"OpenCV": build_opencv_fft, "SciPy": build_scipy_fft}),
    "LogPolar": BenchmarkCase(
        torchsig.LogPolar, {"OpenCV": build_opencv_log_polar, "scikit-image": build_skimage_log_polar}
    ),
    "MellinMagnitude": BenchmarkCase(
        torchsig.MellinMagnitude,
        {
            "OpenCV": partial(build_mellin, build_opencv_log_polar),
            "scikit-image": partial(build_mellin, build_skimage_log_polar),
        },
    ),
    "HilbertRingPool": BenchmarkCase(
        torchsig.HilbertRingPool, {"NumPy": build_numpy_ring_pool, "mahotas": build_mahotas_ring_pool}
    ),
    "LBPHistogram": _HighMemoryCase(
        torchsig.LBPHistogram, {"scikit-image": build_skimage_lbp, "mahotas": build_mahotas_lbp}
    ),
    "LBPHistogram(24, 3)": _HighMemoryCase(
        partial(torchsig.LBPHistogram, 24, 3, "riu2"),
        {"scikit-image": partial(build_skimage_lbp, point_count=24, radius=3, method="uniform")},
    ),
    "LBPHistogram(soft)": _HighMemoryCase(
        partial(torchsig.LBPHistogram, mapping="none", soft=True), batch_peers={"ptlbp": build_ptlbp}
    ),
    "CooccurrenceMatrix": _HighMemoryCase(
        torchsig.CooccurrenceMatrix, {"scikit-image": build_skimage_cooccurrence, "mahotas": build_mahotas_cooccurrence}
    ),
    "QuaternionMoments(20, 20)": BenchmarkCase(
        partial(torchsig.QuaternionMoments, 20, 20), {"mahotas": build_mahotas_zernike}
    ),
    "Canonicalize": _HighMemoryCase(torchsig.Canonicalize),
    "CodebookPool": _HighMemoryCase(lambda: _fit_on_sample_images(torchsig.CodebookPool(3))),
    "HaralickDescriptor": _HighMemoryCase(torchsig.HaralickDescriptor, {"mahotas": build_mahotas_haralick}),
    "IntensityDescriptor": _HighMemoryCase(torchsig.IntensityDescriptor, {"scikit-image": build_skimage_intensity}),
    "HermiteSignature": _HighMemoryCase(torchsig.HermiteSignature),
    "RadialSignature": _HighMemoryCase(torchsig.RadialSignature),
    "MomentDescriptor": BenchmarkCase(torchsig.MomentDescriptor),
    "InvariantSignature": _HighMemoryCase(torchsig.InvariantSignature),
    "HybridDescriptor": _HighMemoryCase(
        lambda: _fit_on_sample_images(torchsig.HybridDescriptor()),
        batch_peers={
            "ResNet-18": build_resnet18,
            "ResNet-18 in bfloat16": partial(build_resnet18, dtype=torch.bfloat16),
            "ResNet-18 in onnxruntime": build_onnxruntime_resnet18,
        },
    ),
}
