from math import factorial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.special import eval_legendre
from skimage import data

from torchsig import MomentDescriptor, QuaternionMoments
from torchsig.errors import InputError
from torchsig.functional import quaternion_moments, reconstruct_from_moments
from torchsig.functional.moments import inscribed_disc
from torchsig.functional.radial import evaluate_radial_basis, has_moment

RADIAL_BASES = ["legendre", "fourier_mellin", "zernike", "shifted_legendre"]
# 10% of the published reconstruction error of the Legendre basis.
MAX_LEGENDRE_MSE = 0.00032


def evaluate_fourier_mellin_polynomial(n, radii):
    values = np.zeros_like(radii)
    for s in range(n + 1):
        denominator = factorial(n - s) * factorial(s) * factorial(s + 1)
        values += (-1) ** (n + s) * factorial(n + s + 1) / denominator * radii**s
    return values


def evaluate_zernike_polynomial(n, m, radii):
    values = np.zeros_like(radii)
    if n < abs(m) or (n - m) % 2 != 0:
        return values
    half_sum = (n + abs(m)) // 2
    half_difference = (n - abs(m)) // 2
    for s in range(half_difference + 1):
        denominator = factorial(s) * factorial(half_sum - s) * factorial(half_difference - s)
        values += (-1) ** s * factorial(n - s) / denominator * radii ** (n - 2 * s)
    return values


def evaluate_closed_form_basis(basis, n, m, radii):
    """Evaluate the radial function of order (n, m) from its explicit formula instead of the recurrence."""
    if basis == "legendre":
        return np.sqrt((2 * n + 1) / radii) * eval_legendre(n, 2 * radii - 1)
    if basis == "shifted_legendre":
        return np.sqrt(4 * n + 2) * eval_legendre(n, 2 * radii**2 - 1)
    if basis == "fourier_mellin":
        return np.sqrt(2 * n + 2) * evaluate_fourier_mellin_polynomial(n, radii)
    return np.sqrt(2 * n + 2) * evaluate_zernike_polynomial(n, m, radii)


def multiply_quaternions(left, right):
    """Return the Hamilton product of quaternions whose components are along axis 0."""
    left_real, left_i, left_j, left_k = left
    right_real, right_i, right_j, right_k = right
    return np.stack(
        [
            left_real * right_real - left_i * right_i - left_j * right_j - left_k * right_k,
            left_real * right_i + left_i * right_real + left_j * right_k - left_k * right_j,
            left_real * right_j - left_i * right_k + left_j * right_real + left_k * right_i,
            left_real * right_k + left_i * right_j - left_j * right_i + left_k * right_real,
        ]
    )


def compute_polar_coordinates(height, width):
    """Return the radius on the inscribed unit disc and the angle of each pixel."""
    rows, columns = np.mgrid[:height, :width]
    positions = (columns - (width - 1) / 2 + 1j * (rows - (height - 1) / 2)) * 2 / min(height, width)
    return np.abs(positions), np.angle(positions)


def compute_quaternion_exponential(angles):
    """Return exp(μ angles) for μ = (i + j + k)/√3."""
    imaginary = np.sin(angles) / np.sqrt(3)
    return np.stack([np.cos(angles), imaginary, imaginary, imaginary])


def compute_moments_by_pixel_sum(image, radial_order, angular_order, basis):
    _, height, width = image.shape
    radii, angles = compute_polar_coordinates(height, width)
    is_on_disc = radii <= 1
    pixel_quaternions = np.concatenate([np.zeros_like(image[:1]), image])[:, is_on_disc]
    sums = np.empty((radial_order + 1, 2 * angular_order + 1, 4))
    for m in range(-angular_order, angular_order + 1):
        modulated_pixels = multiply_quaternions(
            pixel_quaternions, compute_quaternion_exponential(-m * angles[is_on_disc])
        )
        for n in range(radial_order + 1):
            sums[n, m + angular_order] = modulated_pixels @ evaluate_closed_form_basis(basis, n, m, radii[is_on_disc])
    pixel_area = (2 / min(height, width)) ** 2
    return sums * pixel_area / (2 * np.pi)


def compute_reconstruction_mse(image, order, basis):
    height, width = image.shape[-2:]
    moments = quaternion_moments(image, order, order, basis)
    reconstruction = reconstruct_from_moments(moments, (height, width), basis)
    errors_on_disc = (reconstruction - image)[:, inscribed_disc(height, width)]
    return errors_on_disc.square().mean().item()


@pytest.mark.parametrize("basis", RADIAL_BASES)
@pytest.mark.parametrize(("height", "width"), [(160, 160), (151, 200), (420, 401)])
def test_quaternion_moments_match_pixel_sum(basis, height, width):
    image = data.astronaut()[:height, 100 : 100 + width].transpose(2, 0, 1) / 255
    expected = compute_moments_by_pixel_sum(image, 4, 3, basis)
    errors = quaternion_moments(torch.from_numpy(image), 4, 3, basis).numpy() - expected
    # The pixel sum discretizes the boundary of the disc, which limits its accuracy.
    assert np.abs(errors).max() < 4e-3 * np.abs(expected).max()
    is_nonzero_order = np.arange(-3, 4) != 0
    error_norm = np.linalg.norm(errors[:, is_nonzero_order])
    expected_norm = np.linalg.norm(expected[:, is_nonzero_order])
    assert error_norm < 0.02 * expected_norm


@pytest.mark.parametrize("basis", RADIAL_BASES)
def test_radial_basis_is_orthonormal_up_to_order_400(basis):
    nodes, weights = np.polynomial.legendre.leggauss(810)
    radii = (nodes + 1) / 2
    for m, basis_values in enumerate(evaluate_radial_basis(basis, 400, 3, radii)):
        gram_matrix = (basis_values * radii * weights / 2) @ basis_values.T
        expected_diagonal = [float(has_moment(basis, n, m)) for n in range(401)]
        np.testing.assert_allclose(gram_matrix, np.diag(expected_diagonal), atol=1e-8)


@pytest.mark.parametrize("basis", RADIAL_BASES)
def test_basis_function_has_sparse_moments_and_is_reconstructed(basis):
    radii, angles = compute_polar_coordinates(200, 200)
    # This weight cancels the pole of the Legendre functions at the center, which pixels cannot represent.
    order_5_weight = 3 / np.sqrt(11)
    radial_profile = evaluate_closed_form_basis(basis, 4, 2, radii)
    radial_profile += order_5_weight * evaluate_closed_form_basis(basis, 5, 2, radii)
    image = np.zeros((3, 200, 200))
    image[0] = radial_profile * np.cos(2 * angles)
    # The red channel is component 1, and m = ±2 has the indices 1 and 5.
    expected = torch.zeros(7, 7, 4, dtype=torch.float64)
    expected[4, [1, 5], 1] = 0.5
    if has_moment(basis, 5, 2):
        expected[5, [1, 5], 1] = 0.5 * order_5_weight
    torch.testing.assert_close(quaternion_moments(torch.from_numpy(image), 6, 3, basis), expected, atol=0.02, rtol=0)
    reconstruction = reconstruct_from_moments(expected, 200, basis).numpy()
    np.testing.assert_allclose(reconstruction, image * (radii <= 1), atol=5e-3, rtol=5e-3)


def test_reconstruction_matches_quaternion_series():
    moments = torch.randn(3, 5, 4, dtype=torch.float64)
    radii, angles = compute_polar_coordinates(20, 26)
    series = np.zeros((4, 20, 26))
    for n in range(3):
        for m in range(-2, 3):
            angular_term = multiply_quaternions(moments[n, m + 2].numpy(), compute_quaternion_exponential(m * angles))
            series += angular_term * evaluate_closed_form_basis("legendre", n, m, radii)
    np.testing.assert_allclose(reconstruct_from_moments(moments, (20, 26)), series[1:] * (radii <= 1), atol=0.02)


@pytest.mark.parametrize("basis", RADIAL_BASES)
def test_reconstruction_error_decreases_up_to_order_200(basis):
    pixels = np.array(Image.fromarray(data.immunohistochemistry()).resize((256, 256)))
    image = torch.from_numpy(pixels.transpose(2, 0, 1) / 255).float()
    errors = [compute_reconstruction_mse(image, order, basis) for order in (10, 50, 100, 200)]
    assert errors == sorted(errors, reverse=True)
    assert errors[-1] < (MAX_LEGENDRE_MSE if basis == "legendre" else errors[0] / 5)


def test_ham10000_reconstruction_error_is_below_limit(shared_directory):
    for image_path in sorted((shared_directory / "data/ham10000/images").iterdir())[:3]:
        image = torch.from_numpy(np.array(Image.open(image_path).resize((256, 256)))).movedim(-1, 0) / 255
        assert compute_reconstruction_mse(image, 200, "legendre") < MAX_LEGENDRE_MSE


@pytest.mark.parametrize("image_size", [224, 380, 1024])
@pytest.mark.parametrize(("row_frequency", "column_frequency"), [(0.5, 0.5), (0.5, 0.0), (0.25, 0.0), (0.21, 0.37)])
def test_high_frequencies_do_not_alias_into_low_orders(image_size, row_frequency, column_frequency):
    rows, columns = torch.meshgrid(torch.arange(image_size), torch.arange(image_size), indexing="ij")
    grating = torch.cos(2 * torch.pi * (row_frequency * rows + column_frequency * columns))
    assert quaternion_moments(grating[None], 8, 8, "zernike").abs().max() < 5e-3


@given(
    height=st.integers(8, 40),
    width=st.integers(8, 40),
    radial_order=st.integers(0, 6),
    angular_order=st.integers(0, 6),
    basis=st.sampled_from(RADIAL_BASES),
)
def test_rot90_preserves_moduli_and_reflection_negates_angular_order(height, width, radial_order, angular_order, basis):
    image = torch.rand(3, height, width, dtype=torch.float64)
    moments = quaternion_moments(image, radial_order, angular_order, basis)
    rotated_moments = quaternion_moments(image.rot90(1, (1, 2)), radial_order, angular_order, basis)
    reflected_moments = quaternion_moments(image.flip(1), radial_order, angular_order, basis)
    torch.testing.assert_close(rotated_moments.norm(dim=-1), moments.norm(dim=-1))
    torch.testing.assert_close(reflected_moments, moments.flip(1))


def test_grayscale_moments_equal_moments_of_three_equal_channels():
    gray_images = torch.rand(2, 1, 20, 24)
    rgb_images = gray_images.expand(2, 3, 20, 24)
    torch.testing.assert_close(quaternion_moments(gray_images, 3, 2), quaternion_moments(rgb_images, 3, 2))


def test_reconstruction_passes_gradcheck():
    layer = QuaternionMoments(1, 1)
    moments = torch.randn(2, 3, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda inputs: layer.reconstruct(inputs, 6), moments, fast_mode=True)


@pytest.mark.parametrize(
    ("radial_order", "angular_order", "basis"),
    [(401, 1, "legendre"), (1, 10**9, "legendre"), (-1, 1, "legendre"), (2.5, 1, "legendre"), (1, 1, "chebyshev")],
)
def test_quaternion_moments_reject_invalid_options(radial_order, angular_order, basis):
    with pytest.raises(InputError, match="must be"):
        QuaternionMoments(radial_order, angular_order, basis)


def test_reconstruction_rejects_invalid_moment_shape():
    with pytest.raises(InputError, match=r"\(3, 4, 4\)"):
        reconstruct_from_moments(torch.zeros(3, 4, 4), 8)


@pytest.mark.parametrize(("basis", "expected_feature_count"), [("legendre", 35), ("zernike", 13)])
def test_moment_descriptor_features_match_feature_names(basis, expected_feature_count):
    image = torch.rand(3, 24, 24)
    descriptor = MomentDescriptor(4, 3, basis)
    moduli = quaternion_moments(image, 4, 3, basis).norm(dim=-1)
    expected = []
    for feature_name in descriptor.feature_names:
        _, n, m = feature_name.split("/")
        expected.append(moduli[int(n), int(m) + 3])
    torch.testing.assert_close(descriptor(image), torch.stack(expected))
    assert descriptor.out_features == expected_feature_count
