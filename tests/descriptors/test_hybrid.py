"""The features of a fitted HybridDescriptor. test_hybrid_fitting.py covers what ``fit`` and ``load_state_dict`` set."""

import copy

import numpy as np
import pytest
import scipy.ndimage
import skimage.data
import torch
from torch.nn import functional as F

from tests.catalog import generate_images
from torchsig import HybridDescriptor, RBFHead
from torchsig.errors import InputError, NotFittedError


@pytest.fixture(scope="module")
def tissue_images():
    image = torch.from_numpy(skimage.data.immunohistochemistry()).movedim(-1, 0)
    patch_grid = image.unfold(1, size=64, step=128).unfold(2, size=64, step=128)
    return patch_grid.flatten(1, 2).transpose(0, 1).contiguous()


@pytest.fixture(scope="module")
def fitted_descriptor(tissue_images):
    return HybridDescriptor().fit(tissue_images)


def make_texture_crops(row_offsets, angle):
    """Return rotated crops of three textures, normalized to equal mean and contrast, and their labels."""
    crops = []
    labels = []
    for label, texture in enumerate([skimage.data.brick(), skimage.data.grass(), skimage.data.gravel()]):
        for top in row_offsets:
            for left in range(0, 400, 80):
                crop = texture[top : top + 92, left : left + 92].astype(np.float32) / 255
                crop = scipy.ndimage.rotate(crop, angle, reshape=False)[14:-14, 14:-14]
                crops.append(0.5 + 0.1 * (crop - crop.mean()) / crop.std())
                labels.append(label)
    return torch.from_numpy(np.stack(crops))[:, None], torch.tensor(labels)


def fit_model_and_predict_classes(train_images, train_labels, test_images):
    descriptor = HybridDescriptor().fit(train_images)
    head = RBFHead().fit(descriptor(train_images), train_labels, blocks=descriptor.feature_blocks)
    return head(descriptor(test_images)).argmax(1)


@pytest.mark.parametrize("brightness", [1, 1 / 16])
def test_features_classify_rotated_textures_from_ten_unrotated_crops_per_class(brightness):
    train_images, train_labels = make_texture_crops((0, 100), angle=0)
    test_images, test_labels = make_texture_crops((300, 400), angle=35)
    assert torch.equal(
        fit_model_and_predict_classes(train_images * brightness, train_labels, test_images * brightness), test_labels
    )


@pytest.mark.parametrize("class_colors", [[[100] * 3, [115] * 3], [[120, 110, 100], [110, 110, 110]]])
def test_features_separate_classes_that_differ_only_in_brightness_or_tint(class_colors):
    labels = torch.arange(54) % 2
    images = (torch.tensor(class_colors)[labels, :, None, None] + 20 * torch.randn(54, 1, 32, 32)) / 255
    train_count = 14
    predictions = fit_model_and_predict_classes(images[:train_count], labels[:train_count], images[train_count:])
    assert torch.equal(predictions, labels[train_count:])


def test_features_detect_small_spot_at_any_position():
    images = F.avg_pool2d(0.2 + 0.8 * torch.rand(72, 1, 66, 106), 3, 1)
    labels = torch.arange(72) % 2
    train_positions = torch.rand(24, 2).tolist()
    test_positions = [(0.5, 0.5), (0, 0.5), (0.5, 1), (0, 0), (1, 1), (1, 0)] * 2
    for image, (y, x) in zip(images[1::2], train_positions + test_positions, strict=True):
        top = 2 + int(53 * y)
        left = 2 + int(93 * x)
        image[:, top : top + 7, left : left + 7] -= 0.3
    train_count = 48
    predictions = fit_model_and_predict_classes(images[:train_count], labels[:train_count], images[train_count:])
    assert torch.equal(predictions, labels[train_count:])


def test_descriptor_requires_fit_unless_codes_is_zero(fitted_descriptor, tissue_images):
    assert HybridDescriptor().needs_fit
    with pytest.raises(NotFittedError, match="HybridDescriptor"):
        HybridDescriptor()(tissue_images)
    assert not HybridDescriptor(codes=0).needs_fit
    assert not fitted_descriptor.needs_fit


def test_nuisance_projection_reduces_feature_shift_from_gamma(fitted_descriptor, tissue_images):
    test_images = tissue_images.roll(20, -1) / 255
    unprojected_descriptor = copy.deepcopy(fitted_descriptor)
    unprojected_descriptor.nuisance = None
    standard_deviation = unprojected_descriptor(test_images).std(0)

    def measure_shift(descriptor):
        mean_shift = (descriptor(test_images**1.25) - descriptor(test_images)).mean(0)
        return (mean_shift / standard_deviation).norm()

    assert measure_shift(fitted_descriptor) < 0.9 * measure_shift(unprojected_descriptor)


def test_codebook_features_are_invariant_to_exposure(fitted_descriptor, tissue_images):
    # The black level is added before the logarithm, so the change of exposure must scale the black level too.
    black_level = 8 / 255
    bright_images = 0.1 + 0.9 * tissue_images / 255
    dark_images = 0.7 * (bright_images + black_level) - black_level
    is_codebook_feature = ["/codebook/" in name for name in fitted_descriptor.feature_names]
    expected = fitted_descriptor(bright_images)[:, is_codebook_feature]
    actual = fitted_descriptor(dark_images)[:, is_codebook_feature]
    torch.testing.assert_close(actual, expected, atol=5e-3, rtol=0)


def test_forward_hook_on_nuisance_projection_propagates_gradients(fitted_descriptor, tissue_images):
    gain = torch.ones((), requires_grad=True)
    with fitted_descriptor.nuisance.register_forward_hook(lambda module, inputs, output: output * gain):
        total = fitted_descriptor(tissue_images[:1]).sum()
    (gradient,) = torch.autograd.grad(total, gain)
    torch.testing.assert_close(gradient, total.detach())


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.enable_grad])
def test_features_are_usable_in_downstream_autograd(fitted_descriptor, tissue_images, grad_mode):
    with grad_mode():
        features = fitted_descriptor(tissue_images[:1])
    weights = torch.ones_like(features, requires_grad=True)
    (gradient,) = torch.autograd.grad((features * weights).sum(), weights)
    assert torch.equal(gradient, features)


def test_mean_color_is_unprojected_and_has_no_separate_feature_block(fitted_descriptor, tissue_images):
    def compute_luminance(descriptor):
        return descriptor(tissue_images)[:, descriptor.feature_names.index("colour/luminance")]

    torch.testing.assert_close(compute_luminance(fitted_descriptor), compute_luminance(HybridDescriptor(codes=0)))
    assert min(fitted_descriptor.feature_blocks) > 3
    assert sum(fitted_descriptor.feature_blocks) == fitted_descriptor.out_features


@pytest.mark.parametrize("options", [{"lesion": True}, {"zoom": 1.4}])
def test_lesion_options_preserve_mirror_invariance_and_finite_gradients(tissue_images, options):
    descriptor = HybridDescriptor(codes=2, **options).fit(tissue_images[:4])
    image = tissue_images[5]
    assert descriptor(image).shape == (descriptor.out_features,)
    torch.testing.assert_close(descriptor(image.flip(-1)), descriptor(image), atol=2e-3, rtol=0)
    black_image = torch.zeros(3, 32, 32, requires_grad=True)
    (gradient,) = torch.autograd.grad(descriptor(black_image).sum(), black_image)
    assert gradient.isfinite().all()


@pytest.mark.parametrize(("height", "width"), [(64, 64), (51, 38)])
def test_features_are_invariant_to_flips_and_90_degree_rotation(fitted_descriptor, tissue_images, height, width):
    image = tissue_images[5, :, :height, :width]
    for transformed_image in (image.flip(-1), image.flip(-2), image.rot90(1, (-2, -1))):
        torch.testing.assert_close(fitted_descriptor(transformed_image), fitted_descriptor(image), atol=2e-3, rtol=0)


@pytest.mark.parametrize("size", [(3, 3), (9, 70), (530, 600)])
def test_features_are_finite_and_match_names_at_any_image_size(fitted_descriptor, size):
    features = fitted_descriptor(torch.rand(1, *size))
    assert features.isfinite().all()
    assert len(features) == len(set(fitted_descriptor.feature_names)) == sum(fitted_descriptor.feature_blocks)


def test_learnable_descriptor_starts_at_fit_and_has_gradients_for_all_parameters(fitted_descriptor, tissue_images):
    learnable_descriptor = HybridDescriptor(learnable=True).fit(tissue_images)
    features = learnable_descriptor(tissue_images[:2])
    assert F.cosine_similarity(features, fitted_descriptor(tissue_images[:2])).min() > 0.99
    (features * torch.randn_like(features)).sum().backward()
    for parameter in learnable_descriptor.parameters():
        assert parameter.grad.isfinite().all()
        assert parameter.grad.any()
    assert not list(fitted_descriptor.parameters())


@pytest.mark.parametrize(
    "options", [{"codes": -1}, {"step": 0}, {"focus": 0}, {"zoom": 0.5}, {"codes": 0, "lesion": True}]
)
def test_constructor_error_names_invalid_option(options):
    with pytest.raises(InputError, match=next(iter(options))):
        HybridDescriptor(**options)


def test_features_without_codes_are_independent_of_spot_position():
    images = torch.full((3, 1, 192, 320), 0.6)
    for image, (row, column) in zip(images[1:], [(96, 160), (48, 272)], strict=True):
        image[:, row - 4 : row + 4, column - 4 : column + 4] = 0
    blank_features, center_features, corner_features = HybridDescriptor(codes=0)(images)
    assert (corner_features - center_features).norm() < 0.05 * (center_features - blank_features).norm()


def test_gray_descriptor_has_no_constant_or_chroma_features(fitted_descriptor, tissue_images):
    gray_images = tissue_images[:, :1]
    for descriptor in (HybridDescriptor(codes=0).fit(gray_images), HybridDescriptor().fit(list(gray_images))):
        features = descriptor(gray_images)
        assert features.std(0).min() > 1e-5
        assert descriptor.out_features < fitted_descriptor.out_features
        assert not any("red" in name.split("_") for name in descriptor.feature_names)
        torch.testing.assert_close(descriptor(gray_images.expand(-1, 3, -1, -1)), features, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("channels", "codes"), [(2, 4), (["a", "b", "c"], 0), (9, 4), (64, 0)])
def test_multichannel_features_depend_on_and_name_every_channel(channels, codes):
    descriptor = HybridDescriptor(codes, channels=channels)
    images = generate_images(4, 24, 24, channels=len(descriptor.channels)) / 255
    features = descriptor.fit(images)(images.requires_grad_())
    feature_names = descriptor.feature_names
    assert features.shape[1] == len(set(feature_names)) < 12_000
    for channel in descriptor.channels:
        assert any(name.startswith(f"{channel}/") for name in feature_names)
    (gradient,) = torch.autograd.grad(features.square().sum(), images)
    assert gradient.abs().amax((2, 3)).min() > 0
    torch.testing.assert_close(descriptor(images.flip(-1)), features, atol=5e-3, rtol=0)
    with pytest.raises(InputError, match="C = "):
        descriptor(images[:, 1:])


def test_negative_pixels_have_nonzero_gradients(fitted_descriptor, tissue_images):
    images = (tissue_images[:2] / 127.5 - 1.5).index_fill(-1, torch.tensor([3]), 0).requires_grad_()
    (gradient,) = torch.autograd.grad(fitted_descriptor(images).square().sum(), images)
    assert gradient.ne(0).all()


def test_nan_pixel_propagates_only_to_its_image(fitted_descriptor, tissue_images):
    images = tissue_images[:2] / 255
    images[0, 1, 0, 0] = torch.nan
    assert fitted_descriptor(images).isnan().any(1).tolist() == [True, False]


@pytest.mark.parametrize("codes", [0, 4])
def test_masked_rectangle_features_approximate_crop_features(tissue_images, codes):
    descriptor = HybridDescriptor(codes).fit(tissue_images)
    padding = (24, 40, 35, 13)
    mask = F.pad(torch.ones(1, 64, 64), padding).bool()
    crop_features = descriptor(tissue_images)
    masked_features = descriptor(F.pad(tissue_images, padding), mask=mask)
    distances = torch.cdist(masked_features / crop_features.std(0), crop_features / crop_features.std(0))
    assert torch.equal(distances.argmin(1), torch.arange(16))
    assert distances.diagonal().mean() < 0.6 * distances.mean()


def test_empty_mask_produces_bounded_features(fitted_descriptor, tissue_images):
    assert fitted_descriptor(tissue_images[:2], mask=torch.zeros(1, 64, 64)).abs().max() < 100
