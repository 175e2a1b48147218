"""Each kernel against its reference implementation in torch, which GPUs and tracers also run."""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import assume, given, reject, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from tests.catalog import MODULE_SPECS, generate_images
from torchsig import CovariancePool, LocalFeatures, functional
from torchsig.errors import InputError
from torchsig.functional import fourier
from torchsig.functional.primitives import operators, pointwise, products, sampling, separable

# Sizes near the kernels' vector lengths and strip height.
SIZES = st.sampled_from([3, 4, 7, 16, 31, 32, 33, 64, 65, 97, 130])
MEMORY_LAYOUTS = {
    "contiguous": lambda images: images,
    "channels_last": lambda images: images.contiguous(memory_format=torch.channels_last),
    "transposed": lambda images: images.mT.contiguous().mT,
    "expanded": lambda images: images[:, :1].expand_as(images),
}
PADDING_MODES = st.sampled_from(["zeros", "reflect", "replicate", "circular"])
PADDINGS = st.sampled_from(["same", "valid", 1, 5, 40])
MAX_EXAMPLES = 60


@st.composite
def draw_images(draw):
    batch_size = draw(st.integers(1, 2))
    channel_count = draw(st.integers(1, 3))
    height, width = draw(SIZES), draw(SIZES)
    # `check_images` would reject a tall, narrow image as channels-last.
    assume(width > 4 or height < 13)
    shape = (batch_size, channel_count, height, width)
    images = torch.randint(0, 256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(sum(shape)))
    memory_layout = draw(st.sampled_from(list(MEMORY_LAYOUTS)))
    is_uint8 = draw(st.booleans())
    convert_layout = MEMORY_LAYOUTS[memory_layout]
    return convert_layout(images if is_uint8 else images / 255)


@contextmanager
def disable_kernels():
    with patch.object(operators, "_kernels_enabled", False), patch.object(operators, "_load_implementation") as loader:
        yield
    loader.assert_not_called()


def assert_matches_reference(transform, images, tolerance=1e-5):
    """Compare the output of ``transform``, and its gradient for floating-point ``images``, with and without kernels."""

    def compute_output_and_gradient():
        inputs = images.detach().requires_grad_(images.is_floating_point())
        output = transform(inputs)
        if not inputs.requires_grad:
            return output.detach(), None
        grad_output = torch.arange(output.numel()).cos().view(output.shape)
        (gradient,) = torch.autograd.grad(output, inputs, grad_output)
        return output.detach(), gradient

    def assert_within_tolerance(actual, expected, relative_tolerance):
        assert_close(actual, expected, rtol=0, atol=relative_tolerance * float(expected.abs().max()) + 1e-7)

    try:
        actual_output, actual_gradient = compute_output_and_gradient()
    except InputError:
        # The image is too small for the options of `transform`.
        reject()
    with disable_kernels():
        expected_output, expected_gradient = compute_output_and_gradient()
    assert_within_tolerance(actual_output, expected_output, tolerance)
    if images.is_floating_point():
        # The gradient of a modulus is ill-conditioned near zero.
        assert_within_tolerance(actual_gradient, expected_gradient, 100 * tolerance)


@settings(max_examples=MAX_EXAMPLES)
@given(
    images=draw_images(),
    order=st.sampled_from([0, 2, 4, (1, 1), [(3, 0), (0, 1), (3, 0)]]),
    stride=st.integers(1, 5),
    padding=PADDINGS,
    mode=PADDING_MODES,
)
def test_linear_filter_bank_matches_reference(images, order, stride, padding, mode):
    assert_matches_reference(lambda x: functional.hermite_transform(x, order, 1.3, stride, padding, mode), images)


@settings(max_examples=MAX_EXAMPLES)
@given(
    images=draw_images(),
    sigmas=st.sampled_from([[0.6], [3.0, 1.2]]),
    stride=st.integers(1, 3),
    padding=PADDINGS,
    mode=st.sampled_from(["zeros", "circular"]),
)
def test_modulus_filter_bank_matches_reference(images, sigmas, stride, padding, mode):
    assert_matches_reference(lambda x: functional.hermite_invariants(x, sigmas, stride, padding, mode), images)


@settings(max_examples=MAX_EXAMPLES)
@given(images=draw_images(), shift=st.booleans())
def test_fft_magnitude_matches_reference(images, shift):
    assert_matches_reference(lambda x: functional.fft_magnitude(x, shift), images)
    assert_matches_reference(fourier.compute_half_magnitude, images)


@pytest.mark.parametrize("size", [(1, 1), (1, 2), (2, 1), (2, 2), (1, 5)])
@pytest.mark.parametrize("shift", [False, True])
def test_fft_magnitude_matches_reference_at_minimal_sizes(size, shift):
    assert_matches_reference(lambda x: functional.fft_magnitude(x, shift), torch.rand(2, *size))


@settings(max_examples=MAX_EXAMPLES)
@given(images=draw_images(), angle_count=st.integers(1, 40), max_radius=st.sampled_from([None, 300.0]))
def test_sparse_product_matches_reference(images, angle_count, max_radius):
    assert_matches_reference(lambda x: functional.log_polar(x, angle_count, 9, 1, max_radius), images)


@given(images=draw_images())
def test_gpu_sparse_product_matches_cpu_kernel(images):
    def compute_output_and_gradient():
        inputs = images.detach().requires_grad_(images.is_floating_point())
        output = functional.log_polar(inputs, 7, 9)
        if not inputs.requires_grad:
            return output, None
        (gradient,) = torch.autograd.grad(output.square().sum(), inputs)
        return output, gradient

    expected = compute_output_and_gradient()
    with patch.object(sampling, "_compute_sparse_product", sampling._compute_gpu_product):
        assert_close(compute_output_and_gradient(), expected, rtol=1e-4, atol=1e-5)


def test_sparse_product_matches_reference_across_tiles():
    edges = torch.tensor([0.3, 1.0])
    assert_matches_reference(lambda x: functional.hilbert_ring_pool(x, edges, 2), torch.rand(5, 190, 230), 1e-4)


def test_sparse_product_without_taps_is_zero():
    images = torch.rand(5, 190, 230, requires_grad=True)
    # All radii lie outside the image.
    output = functional.log_polar(images, 4, 4, 500, 600)
    (gradient,) = torch.autograd.grad(output.sum(), images)
    assert not output.any()
    assert not gradient.any()


@settings(max_examples=MAX_EXAMPLES)
@given(images=draw_images(), output_height=SIZES, output_width=SIZES)
def test_banded_product_matches_reference(images, output_height, output_width):
    vertical_matrix = torch.rand(output_height, images.shape[-2]).triu(-2).tril(4)
    horizontal_matrix = torch.rand(output_width, images.shape[-1]).triu(1)
    assert_matches_reference(lambda x: separable.resample_planes(x, vertical_matrix, horizontal_matrix), images / 2)


@settings(max_examples=MAX_EXAMPLES)
@given(images=draw_images(), row_count=SIZES)
def test_small_matmul_matches_reference(images, row_count):
    right = images.flatten(0, 1) / 2
    left = torch.randn(right.shape[1], row_count).T
    assert_close(products.compute_small_matmul(left, right), left @ right, rtol=1e-4, atol=1e-2)


@settings(max_examples=MAX_EXAMPLES)
@given(
    channel_count=st.sampled_from([1, 7, 16, 40, 49]),
    height=SIZES,
    dtype=st.sampled_from([torch.float32, torch.float64]),
    use_mask=st.booleans(),
)
def test_covariance_roots_match_reference(channel_count, height, dtype, use_mask):
    generator = torch.Generator().manual_seed(height)
    maps = 100 + torch.randn(2, channel_count, height, 9, dtype=dtype, generator=generator)
    mask = None
    if use_mask:
        # With the upper half masked out, entire chunks of points have zero weight.
        mask = torch.rand(2, 1, height, 9)
        mask[:, :, : height // 2 + 1] = 0
    actual = CovariancePool()(maps, mask)
    with disable_kernels():
        expected = CovariancePool()(maps, mask)
    assert_close(actual, expected, rtol=1e-5, atol=3e-3 if dtype == torch.float32 else 1e-8)


@settings(max_examples=MAX_EXAMPLES)
@given(images=draw_images(), grid=st.sampled_from([(2, 128), (16, 64)]), use_mask=st.booleans())
def test_bank_means_match_reference(images, grid, use_mask):
    layer = LocalFeatures(centred=True, grid=grid)
    images = images.double() / (255 if images.max() > 1 else 1)
    mask = torch.rand(1, *images.shape[-2:]) if use_mask else None
    actual = layer(images, mask)
    with disable_kernels():
        expected = layer(images, mask)
    assert_close(actual, expected, rtol=0, atol=1e-8)


def test_record_program_deduplicates_instructions():
    program = pointwise.record_program(lambda x: torch.cat([x * 2, x * 2], dim=1), input_count=1)
    assert program == pointwise.Program(code=(2, 1, 0, -1), constants=(2,), output_registers=(1, 1))


def test_record_program_rejects_unsupported_operation():
    with pytest.raises(ValueError, match="'exp'"):
        pointwise.record_program(lambda x: x.exp(), input_count=1)


@settings(max_examples=MAX_EXAMPLES)
@given(
    images=draw_images(),
    neighborhood=st.sampled_from([(8, 1), (4, 1), (6, 0.5), (12, 2.5)]),
    mapping=st.sampled_from(["none", "riu2"]),
)
def test_lbp_labels_and_histograms_equal_reference(images, neighborhood, mapping):
    point_count, radius = neighborhood
    assume(min(images.shape[-2:]) > 2 * np.ceil(radius))
    # Quantizing to four levels produces many ties.
    quantized_images = images // 64 if images.dtype == torch.uint8 else (images * 3).round() / 255

    def compute_outputs():
        outputs = []
        for inputs in (images, quantized_images):
            outputs.append(functional.lbp_labels(inputs, point_count, radius, mapping))
            outputs.append(functional.lbp_histogram(inputs, point_count, radius, mapping))
        return outputs

    actual = compute_outputs()
    with disable_kernels():
        expected = compute_outputs()
    assert_close(actual, expected, rtol=0, atol=0)


@settings(max_examples=MAX_EXAMPLES)
@given(
    images=draw_images(),
    neighborhood=st.sampled_from([(8, 1), (6, 0.5), (12, 2.5)]),
    window=st.sampled_from([None, 1, 5]),
    use_mask=st.booleans(),
)
def test_lbp_surrogate_gradient_matches_reference(images, neighborhood, window, use_mask):
    point_count, radius = neighborhood
    mask = torch.rand(images.shape[-2:]) < 0.97 if use_mask else None

    def compute_histogram(inputs):
        return functional.lbp_histogram(inputs, point_count, radius, "riu2", temperature=0.1, window=window, mask=mask)

    assert_matches_reference(compute_histogram, images)


@settings(max_examples=MAX_EXAMPLES)
@given(
    images=draw_images(),
    level_count=st.sampled_from([3, 256]),
    distances=st.sampled_from([[1], [6, 2]]),
    use_mask=st.booleans(),
)
def test_pair_counts_equal_reference(images, level_count, distances, use_mask):
    mask = torch.rand(images.shape[-2:]) < 0.7 if use_mask else None
    assert_matches_reference(
        lambda x: functional.cooccurrence_matrix(x, level_count, distances, mask=mask), images, tolerance=0
    )


@pytest.mark.parametrize("spec", MODULE_SPECS, ids=lambda spec: spec.name)
def test_catalog_module_matches_reference(spec):
    module = spec.build_module()
    for images in (generate_images(), generate_images() / 255):
        assert_matches_reference(module, images, tolerance=2e-4)
