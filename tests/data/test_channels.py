import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from torchsig import Classifier, InputError, LBPDescriptor, Preprocess, RBFHead
from torchsig.data.files import ImageFile, find_images
from torchsig.data.images.calibration import adapt_preprocess, fit_preprocess
from torchsig.data.images.channel_files import join_channels
from torchsig.data.images.dataset import ImageDataset
from torchsig.data.images.options import ImageOptions
from torchsig.data.images.sources import list_images

PLANES = np.random.default_rng(0).integers(0, 256, (4, 20, 30), dtype=np.uint8)
NATIVE_PREPROCESS = Preprocess(resize="native")


def write_ome_tiff(path, channel_names):
    metadata = {"axes": "CYX", "Channel": {"Name": channel_names}}
    tifffile.imwrite(path, PLANES[: len(channel_names)], ome=True, photometric="minisblack", metadata=metadata)
    return list_images([path])


def read_pixels(file, preprocess):
    dataset = ImageDataset([file], preprocess)
    loaded_image = dataset[0]
    return loaded_image.image.numpy()


@pytest.mark.parametrize(
    ("channels", "expected_names", "expected_indices"),
    [
        (None, ["dna", "actin", "golgi"], [0, 1, 2]),
        ("golgi, dna", ["golgi", "dna"], [2, 0]),
        ([2, 1], ["golgi", "actin"], [2, 1]),
        (1, ["actin"], [1]),
        ([405, 488, 561], ["405", "488", "561"], [0, 1, 2]),
        (["a", "dna", "c"], ["a", "dna", "c"], [0, 1, 2]),
    ],
)
def test_channels_option_selects_or_renames_planes(tmp_path, channels, expected_names, expected_indices):
    files = write_ome_tiff(tmp_path / "a.tif", ["dna", "actin", "golgi"])
    preprocess = fit_preprocess(NATIVE_PREPROCESS, files, channels)
    assert preprocess.channels == expected_names
    np.testing.assert_array_equal(read_pixels(files[0], preprocess), PLANES[expected_indices])


@pytest.mark.parametrize("channels", ["dna,tubulin", [1, 2, 3], [0, 0], [], -1])
def test_channels_option_rejects_invalid_values(tmp_path, channels):
    files = write_ome_tiff(tmp_path / "a.tif", ["dna", "actin", "golgi"])
    with pytest.raises(InputError, match=r"^channels (is|must)"):
        fit_preprocess(NATIVE_PREPROCESS, files, channels)


@pytest.mark.parametrize("channels", ["a,b,c,d", [0, 1, 2, 3], 4])
def test_channels_option_reads_alpha_as_a_channel(tmp_path, channels):
    planes = [*PLANES[:3], np.full_like(PLANES[0], 128)]
    Image.fromarray(np.dstack(planes)).save(tmp_path / "a.png")
    files = find_images(tmp_path)
    default_preprocess = fit_preprocess(NATIVE_PREPROCESS, files)
    assert default_preprocess.channels == ["red", "green", "blue"]
    assert len(read_pixels(files[0], default_preprocess)) == 3
    np.testing.assert_array_equal(read_pixels(files[0], fit_preprocess(NATIVE_PREPROCESS, files, channels)), planes)


def test_select_channels_matches_by_name_and_rejects_missing_channels(tmp_path):
    trained_preprocess = fit_preprocess(NATIVE_PREPROCESS, write_ome_tiff(tmp_path / "a.tif", ["dna", "actin"]))
    [reordered_file] = write_ome_tiff(tmp_path / "b.tif", ["x", "actin", "dna"])
    np.testing.assert_array_equal(read_pixels(reordered_file, trained_preprocess), PLANES[[2, 1]])
    for files in (write_ome_tiff(tmp_path / "c.tif", ["actin", "golgi"]), list_images([torch.from_numpy(PLANES)])):
        with pytest.raises(InputError, match=r"but the model expects 2 \[dna, actin\]"):
            read_pixels(files[0], trained_preprocess)
        adapted_preprocess = adapt_preprocess(trained_preprocess, files, channels="1,0")
        np.testing.assert_array_equal(read_pixels(files[0], adapted_preprocess), PLANES[[1, 0]])


@pytest.mark.parametrize("training_channels", [None, "0,1", "nucleus,fibers"])
def test_declared_names_are_matched_in_any_order_and_case(tmp_path, training_channels):
    training_files = write_ome_tiff(tmp_path / "a.tif", ["dna", "actin"])
    preprocess = fit_preprocess(NATIVE_PREPROCESS, training_files, training_channels)
    [reordered_file] = write_ome_tiff(tmp_path / "b.tif", ["Actin", "DNA"])
    np.testing.assert_array_equal(read_pixels(reordered_file, preprocess), PLANES[[1, 0]])

    unknown_files = write_ome_tiff(tmp_path / "c.tif", ["phalloidin", "hoechst"])
    with pytest.raises(InputError, match=r"\[phalloidin, hoechst\], but the model expects 2 \[dna, actin\]; channels"):
        read_pixels(unknown_files[0], preprocess)
    adapted_preprocess = adapt_preprocess(preprocess, unknown_files, channels="hoechst,phalloidin")
    np.testing.assert_array_equal(read_pixels(unknown_files[0], adapted_preprocess), PLANES[[1, 0]])


@pytest.mark.parametrize(
    ("channels", "expected_indices"),
    [("GFP,DAPI", [1, 0]), ("gfp,dapi", [1, 0]), ("DAPI,GFP", [0, 1]), ("GFP,other,DAPI", [2, 0]), ("1,0", [1, 0])],
)
def test_channels_option_names_the_planes_for_a_trained_model(channels, expected_indices):
    preprocess = fit_preprocess(NATIVE_PREPROCESS, list_images([PLANES[:2]]), "DAPI,GFP")
    files = list_images([PLANES[: len(channels.split(","))]])
    pixels = read_pixels(files[0], adapt_preprocess(preprocess, files, channels=channels))
    np.testing.assert_array_equal(pixels, PLANES[expected_indices])


@pytest.mark.parametrize("channels", ["FITC,Hoechst", "FITC,DAPI"])
def test_channels_option_rejects_names_that_the_model_lacks(channels):
    files = list_images([PLANES[:2]])
    with pytest.raises(InputError, match="but the model expects DAPI, GFP"):
        adapt_preprocess(fit_preprocess(NATIVE_PREPROCESS, files, "DAPI,GFP"), files, channels=channels)


def test_textured_alpha_is_transparency_for_an_rgb_model_unless_deselected():
    files = list_images([np.dstack(PLANES)])
    rgb_preprocess = fit_preprocess(NATIVE_PREPROCESS, list_images([np.dstack(PLANES[:3])]))
    opacity = PLANES[3] / 255
    expected = PLANES[:3] * opacity + 255 * (1 - opacity)
    np.testing.assert_allclose(read_pixels(files[0], rgb_preprocess), expected, atol=1)
    selecting_preprocess = fit_preprocess(NATIVE_PREPROCESS, files, "red,green,blue")
    np.testing.assert_array_equal(read_pixels(files[0], selecting_preprocess), PLANES[:3])


@pytest.mark.parametrize(
    ("images", "channel_count"),
    [
        ([PLANES[0]], 1),
        ([np.dstack([PLANES[0]] * 3), PLANES[0]], 1),
        ([PLANES[0], PLANES[0], np.dstack(PLANES[:3])], 3),
    ],
    ids=["gray", "gray stored as rgb", "one color image"],
)
def test_fit_preprocess_infers_grayscale_unless_an_image_has_color(images, channel_count):
    files = list_images(images)
    preprocess = fit_preprocess(NATIVE_PREPROCESS, files)
    assert len(preprocess.channels) == channel_count
    np.testing.assert_array_equal(read_pixels(files[0], preprocess), [PLANES[0]] * channel_count)


def test_fit_preprocess_requires_a_selection_above_64_channels():
    files = list_images([torch.zeros(200, 16, 16, dtype=torch.uint8)])
    with pytest.raises(InputError, match=r"200 channels.*with channels"):
        fit_preprocess(NATIVE_PREPROCESS, files)
    preprocess = fit_preprocess(NATIVE_PREPROCESS, files, [3, 199])
    assert preprocess.channels == ["channel_3", "channel_199"]
    assert len(read_pixels(files[0], preprocess)) == 2


@pytest.mark.parametrize(
    ("pattern", "file_names", "expected_image_names", "expected_channel_names"),
    [
        (r"_w(\d+)", ["a_w10.tif", "a_w2.tif", "b_w10.tif", "b_w2.tif"], ["a.tif", "b.tif"], ["2", "10"]),
        (r"d\d", ["d1/x_d0.png", "d1/x_d1.png"], ["d1/x.png"], ["d0", "d1"]),
        (r"(.*)_(dna|gfp)\.tif$", ["a_dna.tif", "a_gfp.tif"], ["a.tif"], ["dna", "gfp"]),
        (r"s\d_(w\d)", ["s1_w1.tif", "s1_w2.tif", "s2_w1.tif"], ["s1.tif", "s2.tif"], ["w1", "w2"]),
        (r"(?P<channel>dna|gfp)(/)", ["dna/1.tif", "gfp/1.tif", "plan.tif"], ["1.tif", "plan.tif"], ["dna", "gfp"]),
    ],
)
def test_join_channels_merges_matching_files(pattern, file_names, expected_image_names, expected_channel_names):
    images = join_channels([ImageFile(name) for name in file_names], pattern)
    assert [image.name for image in images] == expected_image_names
    assert list(images[0].channel_files) == expected_channel_names


def test_joined_image_rejects_missing_or_differently_sized_channel_files(tmp_path):
    cropped_plane = PLANES[0, :9]
    for name, plane in zip(["a_w1", "a_w2", "b_w1", "c_w1", "c_w2"], [*PLANES, cropped_plane], strict=True):
        Image.fromarray(plane).save(tmp_path / f"{name}.png")
    files = join_channels(find_images(tmp_path), r"_(w\d)")
    complete_file, incomplete_file, mismatched_file = files
    preprocess = fit_preprocess(NATIVE_PREPROCESS, files)
    np.testing.assert_array_equal(read_pixels(complete_file, preprocess), PLANES[:2])
    with pytest.raises(InputError, match=r"1 channel \[w1\], but the model expects 2"):
        read_pixels(incomplete_file, preprocess)
    with pytest.raises(InputError, match="differ in size"):
        read_pixels(mismatched_file, preprocess)


def test_real_channel_files_load_with_all_channels(shared_directory):
    directory = shared_directory / "data/multichannel"
    files = join_channels(find_images(sorted(directory.glob("human_cells_*"))), r"_(d\d)")
    preprocess = fit_preprocess(NATIVE_PREPROCESS, files)
    assert preprocess.channels == ["d0", "d1", "d2"]
    expected = [tifffile.imread(directory / f"human_cells_{name}.tif") for name in preprocess.channels]
    np.testing.assert_array_equal(read_pixels(files[0], preprocess), expected)


def test_real_ome_tiff_loads_with_all_channels(shared_directory):
    path = shared_directory / "data/multichannel/indian_pines.ome.tif"
    files = find_images(path)
    pixels = read_pixels(files[0], fit_preprocess(NATIVE_PREPROCESS, files))
    correlations = [
        np.corrcoef(stored_plane.ravel(), scaled_plane.ravel())[0, 1]
        for stored_plane, scaled_plane in zip(tifffile.imread(path), pixels, strict=True)
    ]
    assert correlations == pytest.approx([1] * 12)


def test_channels_that_are_matched_by_position_are_noted(tmp_path):
    named_files = write_ome_tiff(tmp_path / "a.tif", ["dna", "actin"])
    preprocess = fit_preprocess(NATIVE_PREPROCESS, named_files)
    model = Classifier(preprocess, LBPDescriptor(), RBFHead(), ["a", "b"])
    options = ImageOptions(None, NATIVE_PREPROCESS, channels=None, masks=None)
    assert options.format_notes(named_files, preprocess, model) == []
    (note,) = options.format_notes(list_images([PLANES[:2]]), preprocess, model)
    assert "read as dna, actin" in note
