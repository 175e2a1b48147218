"""Properties of every layer and descriptor that accepts a mask."""

import copy
from functools import cache
from inspect import signature

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import torchsig as ts
from tests.catalog import MODULE_SPECS, ModuleSpec, assert_close_to_scale, generate_images
from torchsig.functional.masks import check_mask, fill_background

MASKED_SPECS = [spec for spec in MODULE_SPECS if "mask" in signature(spec.factory().forward).parameters]
build_cached_module = cache(ModuleSpec.build_module)


@pytest.fixture(params=MASKED_SPECS, ids=lambda spec: spec.name)
def module(request):
    return copy.deepcopy(build_cached_module(request.param))


def create_disk_masks(mask_count=2):
    """Return boolean masks ``(mask_count, 1, 40, 44)`` of disks that differ in center and radius."""
    y = torch.arange(40)[:, None]
    x = torch.arange(44)
    masks = [(y - 18 - index) ** 2 + (x - 20) ** 2 < (14 + index) ** 2 for index in range(mask_count)]
    return torch.stack(masks)[:, None]


def compute_region_mean(image, mask):
    """Return the mean ``(C,)`` of ``image`` ``(C, H, W)`` inside ``mask`` ``(1, H, W)``."""
    return image[:, mask[0]].mean(1)


def test_pixels_outside_mask_have_no_effect_and_zero_gradient(module):
    images = generate_images()
    mask = create_disk_masks()
    expected = module(images, mask=mask)
    assert (expected - module(images)).abs().max() > 1e-3 * expected.abs().max()
    assert torch.equal(module(torch.where(mask, images, generate_images(seed=1)), mask=mask), expected)
    soft_mask = mask * (1 + torch.rand(mask.shape)) / 2
    for weights in (mask, soft_mask):
        nan_background_images = torch.where(mask, images / 255, torch.nan).requires_grad_()
        output = module(nan_background_images, mask=weights)
        assert_close_to_scale(output, module(images / 255, mask=weights))
        output.square().sum().backward()
        gradient = nan_background_images.grad
        assert gradient.isfinite().all()
        assert gradient.any()
        assert not (gradient * ~mask).any()


def test_uniform_mask_of_any_dtype_matches_unmasked_output(module):
    images = generate_images()
    ones = torch.ones(1, 40, 44)
    for mask in (ones.bool(), ones, ones / 2, 255 * ones.byte()):
        assert_close_to_scale(module(images, mask=mask), module(images))


def test_batched_boolean_and_float_masks_match_per_image_output(module):
    images = generate_images(4)
    masks = create_disk_masks(4)
    expected = torch.stack([module(image, mask=mask) for image, mask in zip(images, masks, strict=True)])
    assert_close_to_scale(module(images, mask=masks.float()), expected)
    assert_close_to_scale(module(images.unflatten(0, (2, 2)), mask=masks.unflatten(0, (2, 2))).flatten(0, 1), expected)
    assert module(images[:0], mask=masks[:0]).shape == expected[:0].shape


def test_soft_mask_passes_gradcheck(module):
    images = generate_images(1).double() / 255
    soft_mask = (0.2 + torch.rand(1, 1, 40, 44).double()).requires_grad_()
    module = module.double()
    output = module(images, mask=soft_mask)
    output_weights = torch.rand(output.shape).double()
    (gradient,) = torch.autograd.grad((output * output_weights).sum(), soft_mask)
    assert gradient.any()
    assert torch.autograd.gradcheck(lambda mask: module(images, mask=mask), soft_mask, fast_mode=True, eps=1e-7)


@pytest.mark.parametrize("pixel_count", [0, 1, 3])
def test_output_and_gradients_are_finite_for_degenerate_mask(module, pixel_count):
    images = (generate_images(1) / 255).requires_grad_()
    mask = torch.zeros(1, 1, 40, 44)
    mask[..., 0, :pixel_count] = 1
    assert module(images, mask=mask.bool()).isfinite().all()
    output = module(images, mask=mask.requires_grad_())
    image_gradient, mask_gradient = torch.autograd.grad(output.sum(), (images, mask))
    assert output.isfinite().all()
    assert image_gradient.isfinite().all()
    assert mask_gradient.isfinite().all()


def test_masked_forward_compiles_and_runs_on_meta_device(module):
    images = generate_images() / 255
    mask = create_disk_masks()
    torch.compiler.reset()
    expected = module(images, mask=mask)
    assert_close_to_scale(torch.compile(module, fullgraph=True, backend="eager")(images, mask=mask), expected)
    assert module.to("meta")(images.to("meta"), mask=mask.to("meta")).shape == expected.shape


@pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA device")
def test_masked_output_on_cuda_matches_cpu(module):
    images = generate_images()
    masks = [create_disk_masks(), create_disk_masks() * torch.rand(40, 44)]
    cpu_outputs = [module(images, mask=mask) for mask in masks]
    module = module.cuda()
    for mask, expected in zip(masks, cpu_outputs, strict=True):
        assert_close_to_scale(module(images.cuda(), mask=mask.cuda()).cpu(), expected, tolerance=1e-3)


@pytest.mark.parametrize("shape", [(2, 40, 44), (2, 3, 40, 44), (3, 1, 40, 44), (2, 1, 44, 40), (1, 2, 1, 40, 44)])
def test_mask_shape_error_reports_expected_and_actual_shape(shape):
    with pytest.raises(ts.InputError, match=r"mask of shape \(2, 1, 40, 44\).*got"):
        check_mask(torch.ones(shape), generate_images())


def test_background_is_filled_with_region_mean():
    images = generate_images(1) / 255
    masks = create_disk_masks(1)
    region_mean = compute_region_mean(images[0], masks[0])
    assert_close(fill_background(images, masks), torch.where(masks, images, region_mean[:, None, None]))
    assert not fill_background(images, torch.zeros_like(masks)).any()


@pytest.mark.parametrize("descriptor", [ts.InvariantSignature(), ts.MomentDescriptor(4, 4, canonicalize=True)])
def test_masked_object_in_scene_matches_its_crop(descriptor):
    crop = torch.where(create_disk_masks(1), generate_images(1), 30)
    padding = (9, 30, 20, 4)
    mask = F.pad(torch.ones_like(crop[:, :1]), padding).bool()
    scene = torch.where(mask, F.pad(crop, padding), generate_images(1, 64, 83, seed=3))
    assert_close_to_scale(descriptor(scene, mask=mask), descriptor(crop), tolerance=1e-3)


def test_descriptor_without_mask_parameter_receives_filled_background():
    class CornerPixelDescriptor(ts.Descriptor):
        def describe(self, images):
            return images[:, :, 0, 0]

    images = generate_images(1) / 255
    masks = create_disk_masks(1)
    (corner_pixel,) = CornerPixelDescriptor()(images, mask=masks)
    assert_close(corner_pixel, compute_region_mean(images[0], masks[0]))
