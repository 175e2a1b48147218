import io

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from scipy.fft import idctn
from scipy.ndimage import gaussian_filter, rotate

from tests.data.encoders import encode_with_pillow
from torchsig.data.duplicates import search, summaries
from torchsig.data.duplicates.completeness import format_overlap_question
from torchsig.data.duplicates.neighbors import Forest
from torchsig.data.duplicates.search import find_duplicates
from torchsig.data.hashing import compute_hash
from torchsig.data.splits import label_connected_components


def generate_texture(seed, shape=(48, 64, 3)):
    values = gaussian_filter(np.random.default_rng(seed).normal(size=shape), (1.5, 1.5, 0))
    return (128 + 30 * values / values.std()).clip(0, 255).astype(np.uint8)


def generate_solar_cell(seed):
    """Return fixed busbars and chamfered corners over a low-contrast texture that depends on ``seed``."""
    rows, columns = np.mgrid[:64, :64]
    is_busbar = rows % 21 == 10
    is_corner = np.minimum(rows, 63 - rows) + np.minimum(columns, 63 - columns) < 8
    cell = np.where(is_busbar | is_corner, 30, 170)
    texture = (generate_texture(seed, (64, 64, 1)) - 128.0) / 6
    return (cell[..., None] + texture).repeat(3, 2).astype(np.uint8)


def generate_spot_frame(seed, noise_std):
    """Return a fixed background with noise, and a dark spot at one of three positions."""
    frame = generate_texture(0, (64, 96, 1)) + np.random.default_rng(seed + 1).normal(0, noise_std, (64, 96, 1))
    spot_column = 4 + seed % 3 * 15
    frame[10:16, spot_column : spot_column + 6] -= 70
    return frame.clip(0, 255).astype(np.uint8)


def generate_grating(seed, noise_std):
    """Return a sinusoidal grating with noise, in one of three orientations."""
    rows, columns = np.mgrid[:64, :64]
    wave = 60 * np.sin(0.3 * (columns + rows * (0.2 + seed % 3 * 0.3)))
    noise = np.random.default_rng(seed).normal(0, noise_std, wave.shape)
    return (128 + wave + noise).astype(np.uint8)[..., None]


def recompress_jpeg(pixels, quality=75):
    return np.array(Image.open(io.BytesIO(encode_with_pillow(pixels, "JPEG", quality=quality))))


def summarize_images(images):
    pixel_hashes = [compute_hash(pixels.tobytes()) for pixels in images]
    batches = [torch.tensor(pixels.copy()).permute(2, 0, 1)[None] for pixels in images]
    image_summaries = [
        summaries.summarize_images(batch, [pixel_hash], len(images))[0]
        for batch, pixel_hash in zip(batches, pixel_hashes, strict=True)
    ]
    return image_summaries, pixel_hashes


def hash_images(images):
    return np.stack([summary.perceptual_hash for summary in summarize_images(images)[0]])


def search_images(images, labels=None, search_overlaps=True):
    return find_duplicates(*summarize_images(images), labels or ["a"] * len(images), search_overlaps)


def list_groups(result):
    edges = [(image_index, pair_index) for pair_index, pair in enumerate(result.pairs) for image_index in pair]
    return label_connected_components(len(result.perceptual_hashes), edges).tolist()


def format_question(result, id_groups=None, labels=None):
    indices = np.arange(len(result.perceptual_hashes))
    id_groups = indices if id_groups is None else id_groups
    return format_overlap_question(result, id_groups, list(map(str, indices)), labels or ["a"] * len(indices))


TRANSFORMS = {
    "recompressed": recompress_jpeg,
    "downscaled": lambda pixels: np.array(Image.fromarray(pixels).reduce(2)),
    "stretched": lambda pixels: recompress_jpeg(np.array(Image.fromarray(pixels).resize((100, 100)))),
    "flipped": lambda pixels: recompress_jpeg(pixels[:, ::-1]),
    "rotated": lambda pixels: recompress_jpeg(np.rot90(pixels)),
    "grayscale": lambda pixels: np.array(Image.fromarray(pixels).convert("L"))[..., None],
    "12 of 16 bits": lambda pixels: pixels.astype(np.float32) * 16 / 65535,
    "signed": lambda pixels: pixels.astype(np.float32) * 4 - 1000,
}


@pytest.mark.parametrize("transform_name", TRANSFORMS)
@pytest.mark.parametrize("generate_image", [generate_texture, generate_solar_cell])
def test_duplicate_detection_matches_transformed_images_but_not_similar_images(generate_image, transform_name):
    originals = [generate_image(seed) for seed in range(20)]
    duplicates = [TRANSFORMS[transform_name](pixels) for pixels in originals[:10]]
    assert sorted(search_images(originals + duplicates).pairs.tolist()) == [[index, index + 20] for index in range(10)]
    reference_hashes = search_images(originals).perceptual_hashes[np.arange(5, 20)]
    assert reference_hashes.match_duplicates(hash_images(duplicates)).tolist() == [False] * 5 + [True] * 5


@pytest.mark.parametrize("channel_count", [1, 2, 5, 64])
def test_find_duplicates_supports_any_channel_count(channel_count):
    originals = [generate_texture(seed, (16, 24, channel_count)) for seed in range(6)]
    assert search_images([*originals, np.rot90(originals[2])]).pairs.tolist() == [[2, 6]]


def generate_line_drawing(seed):
    image = Image.new("RGB", (64, 64), "white")
    ImageDraw.Draw(image).line(np.random.default_rng(seed).uniform(4, 60, 8).tolist(), fill="black", width=2)
    return np.array(image)


@pytest.mark.parametrize(
    ("generate_image", "original_count", "copy_count"),
    [(generate_texture, 4, 60), (generate_line_drawing, 10, 3), (generate_line_drawing, 10, 8)],
)
def test_find_duplicates_groups_any_number_of_copies_by_original(generate_image, original_count, copy_count):
    images = [
        recompress_jpeg(np.rot90(generate_image(seed), variant), quality=95 - variant // 2)
        for seed in range(original_count)
        for variant in range(copy_count)
    ]
    result = search_images(images, search_overlaps=False)
    assert list_groups(result) == [index // copy_count for index in range(len(images))]


def generate_scene(seed):
    return generate_texture(seed, (96, 96, 3))


def crop_zoomed_copy(scene, variant):
    box = (4 * variant, 10 - 2 * variant, 64 + 10 * variant, 78 + variant)
    return np.array(Image.fromarray(scene).resize((64, 64), box=box))[:, :: (-1) ** variant]


def generate_video_frame(scene, frame_index):
    """Return a frame of a fixed camera, with an object that moves across the scene."""
    frame = scene[:64, :64].copy()
    frame[20:40, 10 * frame_index : 20 + 10 * frame_index] = scene[-20:, -20:]
    return frame


DERIVATIONS = {
    "black corners": lambda scene, variant: rotate(scene[:64, :64], 37 * variant, reshape=False, order=1),
    "reflected borders": lambda scene, variant: rotate(
        scene[:64, :64], 53 * variant, reshape=False, order=1, mode="reflect"
    ),
    "rotated and cropped": lambda scene, variant: rotate(scene, 71 * variant, reshape=False, order=1)[16:80, 16:80],
    "zoomed, stretched and mirrored": crop_zoomed_copy,
    "moving object": generate_video_frame,
    "patches": lambda scene, variant: scene[variant // 2 * 32 :, variant % 2 * 32 :][:64, :64],
}


def generate_derived_images(derivation_name, original_count=6):
    return [
        recompress_jpeg(DERIVATIONS[derivation_name](generate_scene(seed), variant), 90)
        for seed in range(original_count)
        for variant in range(4)
    ]


@pytest.mark.parametrize("derivation_name", DERIVATIONS)
def test_find_duplicates_groups_overlapping_images_by_original(derivation_name):
    result = search_images(generate_derived_images(derivation_name), ["a"] * 12 + ["b"] * 12)
    assert list_groups(result) == [index // 4 for index in range(24)]
    assert format_question(result) is None


def test_find_duplicates_ignores_overlaps_without_search_overlaps():
    assert len(search_images(generate_derived_images("patches"), search_overlaps=False).pairs) == 0


def test_overlap_question_requires_many_overlaps_and_unmatched_images_of_distinct_originals_without_ids():
    unmatched_images = [generate_scene(seed)[:64, :64] for seed in range(10, 70)]
    patches = generate_derived_images("patches")
    # Patches of one uniform texture are alike only where they overlap, so a missed match would not leak.
    assert format_question(search_images(patches + unmatched_images[:8])) is None
    patches = [patch // (2 + index // 4) + 20 * (index // 4) for index, patch in enumerate(patches)]
    assert format_question(search_images(patches[:16] + unmatched_images)) is None
    result = search_images(patches + unmatched_images[:8])
    assert "the original of 8 images" in format_question(result)
    assert "group_pattern" in format_question(result)
    assert format_question(result, id_groups=np.arange(32) // 4) is None


def test_overlap_question_reports_a_class_with_one_original_unless_every_class_has_one():
    images = [DERIVATIONS["black corners"](generate_scene(seed), variant) for seed in range(3) for variant in range(6)]
    labels = ["a"] * 6 + ["b"] * 12
    assert "form one group" in format_question(search_images(images, labels), labels=labels)
    assert search_images(images[:12], labels[:12]).has_single_surfaces


def test_find_duplicates_does_not_merge_patches_if_each_class_is_one_connected_surface():
    surfaces = [generate_texture(seed, (64, 208, 1)) for seed in range(2)]
    images = [surface[:, left : left + 64] for surface in surfaces for left in range(0, 145, 24)]
    result = search_images(images, ["a"] * 7 + ["b"] * 7)
    assert len(result.pairs) == 0
    assert result.has_single_surfaces


def test_overlap_question_reports_a_scene_only_if_adjacent_patches_share_labels():
    scene = generate_texture(0, (64, 64 + 39 * 16, 1))
    patches = [scene[:, 16 * index :][:, :64] for index in range(40)]
    spatial_labels = ["ab"[index // 5 % 2] for index in range(40)]
    result = search_images(patches, spatial_labels)
    assert "patches of one scene" in format_question(result)
    assert format_question(result, id_groups=np.arange(40) // 10) is None
    assert format_question(search_images(patches, ["a", "b"] * 20)) is None


def test_overlap_question_is_omitted_if_the_classes_explain_the_differences_between_components():
    patches = [patch // 2 + 6 * (index // 4) for index, patch in enumerate(generate_derived_images("patches"))]
    images = patches + [generate_scene(seed)[:64, :64] // 2 + 30 * (seed % 2) for seed in range(10, 14)]
    assert format_question(search_images(images)) is not None
    assert format_question(search_images(images, ["dark"] * 12 + ["bright"] * 12 + ["dark", "bright"] * 2)) is None


@pytest.mark.parametrize(("quality_step", "expects_question"), [(1, True), (0, False)])
def test_overlap_question_reports_unmatched_images_among_many_copies_unless_identical(quality_step, expects_question):
    originals = [generate_texture(seed) // (1 + seed % 3) for seed in range(15)]
    copies = [recompress_jpeg(pixels, 95 - quality_step * variant) for pixels in originals[:3] for variant in range(10)]
    assert (format_question(search_images(copies + originals[3:])) is not None) == expects_question


def test_find_duplicates_groups_blank_images_only_in_a_dataset_of_copies():
    noise = np.random.default_rng(0).random((6, 48, 64, 3))
    blank_images = list((255 - (noise < 0.05)).astype(np.uint8))
    copies = [recompress_jpeg(generate_texture(seed), 90 - variant) for seed in range(4) for variant in range(16)]
    assert len(set(list_groups(search_images(blank_images + copies, search_overlaps=False)))) == 5
    assert len(search_images(blank_images + copies[::16] + [generate_texture(seed) for seed in range(4, 8)]).pairs) == 0


def test_overlap_question_reports_overlaps_in_the_sample_of_a_large_dataset(monkeypatch):
    monkeypatch.setattr(summaries, "MAX_FULLY_SEARCHED_COUNT", 30)
    monkeypatch.setattr(summaries, "SAMPLE_SIZE", 30)
    result = search_images(generate_derived_images("black corners", 10))
    assert f"Only {result.searched_count} of the 40 images" in format_question(result)
    assert format_question(search_images([generate_scene(seed) for seed in range(40)])) is None


def test_find_duplicates_does_not_merge_patches_if_each_class_is_one_uniform_surface():
    def cut_patches(seed, sigmas):
        surface = gaussian_filter(np.random.default_rng(seed).normal(size=(64, 80, 1)), (*sigmas, 0)).astype(np.float32)
        return [surface[:, :64], surface[:, 16:]]

    images = [patch for seed in range(12) for patch in cut_patches(seed, (0.7, 0.7) if seed < 6 else (1.3, 2))]
    result = search_images(images, ["fine"] * 12 + ["coarse"] * 12)
    assert len(result.pairs) == 0
    assert result.has_single_surfaces
    assert len(search_images(images, ["a", "a", "b", "b"] * 6).pairs) == 12


def draw_scale_bar(draw):
    draw.rectangle((50, 84, 90, 88), fill="white")
    draw.text((52, 70), "100 um", fill="white")


def draw_caption(draw):
    draw.rectangle((0, 80, 96, 96), fill="black")
    draw.text((2, 82), "20.0 kV WD 9 mm", fill="white")


def draw_field_stop(draw):
    draw.circle((48, 48), 80, outline=(8, 8, 8), width=38)


@pytest.mark.parametrize("overlay_count", [3, 20])
@pytest.mark.parametrize("draw_overlay", [draw_scale_bar, draw_caption, draw_field_stop])
def test_find_duplicates_ignores_a_common_overlay_on_faint_images(draw_overlay, overlay_count):
    images = [Image.fromarray(generate_scene(seed) // 8 + 100) for seed in range(20)]
    for image in images[:overlay_count]:
        draw_overlay(ImageDraw.Draw(image))
    images = [np.array(image) for image in images]
    assert search_images([*images, recompress_jpeg(images[0], 95)]).pairs.tolist() == [[0, 20]]


def test_find_duplicates_ignores_different_samples_of_a_periodic_pattern():
    rng = np.random.default_rng(0)
    rows, columns = np.mgrid[:64, :64][..., None]
    images = []
    for row_phase, column_phase in rng.uniform(0, 6, (10, 2)):
        pattern = np.sin(0.6 * rows + row_phase) * np.sin(0.6 * columns + column_phase)
        images.append((128 + 60 * pattern + rng.normal(0, 10, pattern.shape)).astype(np.uint8))
    assert len(search_images(images).pairs) == 0


@pytest.mark.parametrize(
    ("generate_frame", "noise_std"),
    [
        (generate_spot_frame, 0.3),
        (generate_spot_frame, 1),
        (generate_spot_frame, 6),
        (generate_grating, 3),
        (generate_grating, 6),
    ],
)
def test_find_duplicates_ignores_frames_with_common_background_and_independent_noise(generate_frame, noise_std):
    frames = [generate_frame(seed, noise_std) for seed in range(48)]
    duplicates = search_images(frames[:24])
    assert len(duplicates.pairs) == 0
    assert not duplicates.perceptual_hashes.match_duplicates(hash_images(frames[24:])).any()


def test_find_duplicates_ignores_different_stripes_with_identical_noise():
    def generate_stripes(period, seed):
        noise = np.random.default_rng(seed).random((48, 48, 1))
        wave = np.sin(2 * np.pi * np.arange(48) / period + seed)[:, None]
        return (150 + 75 * wave + 25 * noise).astype(np.uint8)

    images = [generate_stripes(period, seed) for period in (4, 11) for seed in range(20)]
    assert len(search_images(images).pairs) == 0


def test_find_duplicates_ignores_a_small_class_of_similar_images():
    images = [generate_solar_cell(seed) for seed in range(6)] + [generate_texture(seed) for seed in range(60)]
    assert len(search_images(images, ["cell"] * 6 + ["texture"] * 60).pairs) == 0


def test_find_duplicates_ignores_simple_shapes_that_are_similar_by_chance():
    rng = np.random.default_rng(0)
    center_distances = np.hypot(*np.mgrid[-32:32, -32:32])[..., None]
    disks = []
    for _ in range(24):
        disk = np.where(center_distances < rng.uniform(13, 19), 180, 60)
        disks.append((disk + rng.normal(0, 10, disk.shape)).astype(np.uint8))
    flipped_disk = np.flipud(disks[3])
    assert search_images([*disks, flipped_disk]).pairs.tolist() == [[3, 24]]


def test_find_duplicates_pairs_constant_images_only_if_identical():
    images = [np.full((20, 20, 3), value, np.uint8) for value in (0, 7, 200, 7)]
    assert search_images(images).pairs.tolist() == [[1, 3]]


def test_find_duplicates_returns_no_pairs_for_one_image():
    assert len(search_images([generate_texture(0)]).pairs) == 0


def test_find_duplicates_searches_a_forest_of_small_leaves(monkeypatch):
    original_count = 600
    monkeypatch.setattr(search, "LEAF_SIZE", 64)
    originals = [generate_texture(seed, (24, 24, 3)) for seed in range(original_count)]
    result = search_images(originals + [recompress_jpeg(pixels, 90) for pixels in originals[:50]], None, False)
    assert len(result.pairs) >= 49
    assert (np.diff(result.pairs) == original_count).all()
    hashes = result.perceptual_hashes
    assert hashes[np.arange(original_count)].match_duplicates(hashes.values[original_count:]).sum() >= 49


def test_forest_compares_a_linear_number_of_pairs():
    points = torch.randn(1000, 8, generator=torch.Generator().manual_seed(0))
    is_included = np.ones(1000, bool)
    leaves = Forest(points, is_included, tree_count=3, leaf_size=50).iterate_leaf_distances(is_included, is_included)
    assert sum(leaf.squared_distances.size for leaf in leaves) <= 1000 * 3 * 50


def test_forest_with_one_leaf_finds_the_exact_neighbors_in_other_components():
    points = torch.randn(60, 8, generator=torch.Generator().manual_seed(0))
    components = np.arange(60) // 5
    is_included = np.ones(60, bool)
    neighbors = Forest(points, is_included, tree_count=3, leaf_size=60).find_neighbors(components, is_included, 3)
    distances = np.where(components[:, None] == components, np.inf, torch.cdist(points, points).numpy())
    np.testing.assert_array_equal(neighbors.indices, distances.argsort(1)[:, :3])
    np.testing.assert_allclose(neighbors.distances, np.sort(distances)[:, :3], rtol=1e-4)


def test_perceptual_hash_is_invariant_to_dct_signs():
    rng = np.random.default_rng(0)
    magnitudes = rng.random((32, 32))
    images = [idctn(magnitudes * rng.choice([-1, 1], magnitudes.shape)).astype(np.float32)[..., None] for _ in range(2)]
    correlation = np.corrcoef([image.ravel() for image in images])[0, 1]
    assert abs(correlation) < 0.15
    hashes = hash_images(images).astype(int)
    assert np.abs(hashes[0] - hashes[1]).max() <= 1
