"""Files whose declared pixel size differs from that of a model, or from that of other training files."""

import numpy as np
import pytest
import tifffile
import torch
from skimage import data
from torch.nn import functional as F

import torchsig as ts
from torchsig.data.images import read_image
from torchsig.data.images.calibration import fit_preprocess
from torchsig.data.images.pixel_size import override_pixel_size
from torchsig.data.images.regions import open_image_dataset
from torchsig.data.images.sources import list_images

TEXTURE = data.grass()[:64, :64]


@pytest.fixture
def write_image(tmp_path):
    def write_ome_tiff(micrometers, edge_length=64):
        path = tmp_path / f"{micrometers}_{edge_length}.ome.tif"
        metadata = {"PhysicalSizeX": micrometers, "PhysicalSizeY": micrometers}
        tifffile.imwrite(path, TEXTURE[:edge_length, :edge_length], metadata=metadata)
        return path

    return write_ome_tiff


def fit_preprocess_to_paths(paths, **options):
    return fit_preprocess(ts.Preprocess(16, **options), list_images(paths))


def test_native_model_downsamples_finer_files(write_image):
    preprocess = fit_preprocess_to_paths([write_image(1.0)], resize="native")
    expected = F.interpolate(torch.tensor(TEXTURE)[None, None], (32, 32), mode="bilinear", antialias=True)[0]
    assert torch.equal(read_image(write_image(0.5), preprocess), expected)
    np.testing.assert_array_equal(read_image(write_image(1.03), preprocess)[0], TEXTURE)


def test_native_model_upsamples_only_on_request(write_image):
    preprocess = fit_preprocess_to_paths([write_image(1.0)], resize="native")
    with pytest.raises(ts.InputError, match=r"is 2 µm, but the model's is 1 µm.*pixel_size=2e-06"):
        read_image(write_image(2.0), preprocess)
    assert read_image(write_image(2.0), override_pixel_size(preprocess, 2e-6)).shape == (1, 128, 128)
    assert read_image(write_image(2.0), override_pixel_size(preprocess, "none")).shape == (1, 64, 64)


def test_tiles_cover_the_area_of_the_training_tiles(write_image):
    preprocess = fit_preprocess_to_paths([write_image(1.0)], resize="native", tile=16)
    batch = open_image_dataset(list_images([write_image(0.5)]), preprocess).read_batch([0], torch.stack)
    assert sorted(batch.region_columns["x"]) == [0, 0, 32, 32]
    assert [stack.image.shape for stack in batch.values.stacks] == [(4, 1, 16, 16)]


def test_resizing_model_requires_its_pixel_size_or_its_field_of_view(write_image):
    preprocess = fit_preprocess_to_paths([write_image(1.0, edge_length=32)])
    for path in (write_image(0.5), write_image(1.0)):
        assert read_image(path, preprocess).shape == (1, 16, 16)
    with pytest.raises(ts.InputError, match=r"field of view differs.*pixel_size='none'"):
        read_image(write_image(0.5, edge_length=32), preprocess)


@pytest.mark.parametrize(
    ("options", "expected_lengths"),
    [({"resize": "native"}, [32, 64]), ({"pixel_size": 2e-6}, [16, 32]), ({"pixel_size": "none"}, [16, 16])],
)
def test_mixed_training_set_is_resampled_to_one_pixel_size(write_image, options, expected_lengths):
    paths = [write_image(0.5), write_image(1.0)]
    preprocess = fit_preprocess_to_paths(paths, **options)
    assert [read_image(path, preprocess).shape[-1] for path in paths] == expected_lengths
