"""``DescriptorTransformer``: its input formats and its compatibility with scikit-learn."""

import copy
import pickle
import subprocess
import sys
from collections import Counter
from itertools import product

import imagecodecs
import numpy as np
import pandas as pd
import pytest
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from skimage import data, util
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import torchsig
from torchsig.data.images.dataset import ImageDataset
from torchsig.data.images.sources import list_images
from torchsig.data.sampling import MAX_FIT_SAMPLE_SIZE, draw_fit_sample
from torchsig.sklearn import DescriptorTransformer

RGB_IMAGE = data.astronaut()[40:130, 150:270]
GAIN_BY_BIT_DEPTH = {12: 16, 16: 251}
WHITE_LEVEL_BY_BIT_DEPTH = {8: None, 12: 4095, 16: 65535}


def build_transformer(**options):
    return DescriptorTransformer(torchsig.HermiteSignature(), image_size=32, **options)


def compute_features(images):
    return build_transformer().fit_transform(images)


def make_texture_crops(row_offsets):
    """Return three crops of 48×48 pixels from each of three textures at each row offset, and their labels."""
    textures = {"brick": data.brick(), "grass": data.grass(), "gravel": data.gravel()}
    crops, labels = [], []
    for label, row, column in product(textures, row_offsets, (0, 99, 300)):
        crops.append(textures[label][row : row + 48, column : column + 48])
        labels.append(label)
    return np.stack(crops), np.array(labels)


def write_png_files(images, directory):
    paths = [directory / f"{index}.png" for index in range(len(images))]
    for image, path in zip(images, paths, strict=True):
        Image.fromarray(image).save(path)
    return paths


@given(st.lists(st.tuples(st.integers(16, 19), st.integers(16, 19)), min_size=1, max_size=5))
def test_transform_of_mixed_sizes_matches_descriptor_in_input_order(sizes):
    images = [RGB_IMAGE[9 * index :][:height, :width] for index, (height, width) in enumerate(sizes)]
    descriptor = torchsig.MomentDescriptor(3, 3)
    expected = [descriptor(torch.tensor(image).movedim(-1, 0)) for image in images]
    actual = DescriptorTransformer(descriptor, resize="native").fit_transform(images)
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize(("bit_depth", "channel_count"), [(8, 4), *product([8, 12, 16], [1, 3])])
def test_array_and_png_file_produce_same_features(tmp_path, bit_depth, channel_count):
    alpha_channel = np.full_like(RGB_IMAGE[..., 0], 128)
    rgba_image = np.dstack([RGB_IMAGE, alpha_channel])
    image = rgba_image[..., :channel_count].squeeze()
    if bit_depth > 8:
        image = image.astype(np.uint16) * GAIN_BY_BIT_DEPTH[bit_depth]
    path = tmp_path / "a.png"
    path.write_bytes(imagecodecs.png_encode(np.ascontiguousarray(image)))
    array_transformer = build_transformer().fit([image])
    file_transformer = build_transformer().fit([path])
    np.testing.assert_array_equal(array_transformer.transform([image]), file_transformer.transform([path]))
    assert array_transformer.preprocess_.white_level == WHITE_LEVEL_BY_BIT_DEPTH[bit_depth]


def test_boolean_and_float_arrays_match_their_files(tmp_path):
    boolean_image = RGB_IMAGE[..., 0] > 128
    float_image = (RGB_IMAGE / 255) ** 1.5
    tifffile.imwrite(tmp_path / "float.tif", float_image, photometric="rgb")
    paths = [*write_png_files([boolean_image], tmp_path), tmp_path / "float.tif"]
    np.testing.assert_array_equal(compute_features([boolean_image, float_image]), compute_features(paths))


@pytest.mark.parametrize("convert_image", [util.img_as_float32, util.img_as_float64, np.float32, np.asfortranarray])
def test_features_are_independent_of_dtype_and_memory_layout(convert_image):
    np.testing.assert_array_equal(compute_features([convert_image(RGB_IMAGE)]), compute_features([RGB_IMAGE]))


def test_transform_accepts_paths_in_any_container_and_in_column_transformer(tmp_path):
    crops, _ = make_texture_crops([0])
    images = crops[::4]
    paths = write_png_files(images, tmp_path)
    expected = compute_features(images)
    path_series = pd.Series([str(path) for path in paths], index=[7, 3, 5], name="file")
    containers = (paths, np.array(list(path_series)), path_series, path_series.to_frame(), [paths[0], *images[1:]])
    for container in containers:
        np.testing.assert_array_equal(compute_features(container), expected)

    column_transformer = make_column_transformer(
        (build_transformer(), "file"), remainder="passthrough", verbose_feature_names_out=False
    )
    table = pd.DataFrame({"file": path_series, "age": [20, 30, 40]})
    features = column_transformer.set_output(transform="pandas").fit_transform(table)
    assert list(features.columns) == [*torchsig.HermiteSignature().feature_names, "age"]
    assert list(features.index) == [7, 3, 5]
    descriptor_columns = features.drop(columns="age")
    np.testing.assert_array_equal(descriptor_columns, expected)


def test_tensors_and_pil_images_produce_same_features_as_arrays():
    tensor = torch.tensor(RGB_IMAGE).movedim(-1, 0)
    expected = compute_features([RGB_IMAGE])
    for images in (tensor, [tensor], tensor[None], tensor[None] / 255, [Image.fromarray(RGB_IMAGE).convert("RGBA")]):
        np.testing.assert_array_equal(compute_features(images), expected)


def test_pipeline_with_memory_fits_each_descriptor_once(tmp_path):
    images, labels = make_texture_crops([0])
    for learnable in (True, False):
        transformer = DescriptorTransformer(torchsig.HybridDescriptor(codes=2, learnable=learnable), image_size=32)
        for alpha in (1, 2):
            pipeline = make_pipeline(transformer, RidgeClassifier(alpha), memory=str(tmp_path)).fit(images, labels)
    assert len(list(tmp_path.rglob("output.pkl"))) == 2
    fitted_transformer = pipeline[0]
    np.testing.assert_array_equal(
        copy.copy(fitted_transformer).transform([RGB_IMAGE]), fitted_transformer.transform([RGB_IMAGE])
    )


def test_transform_with_workers_preserves_input_order(tmp_path):
    images, _ = make_texture_crops(range(0, 400, 50))
    transformer = DescriptorTransformer(torchsig.MomentDescriptor(2, 2), image_size=32, batch_size=16, num_workers=2)
    actual = transformer.fit_transform(write_png_files(images, tmp_path))
    np.testing.assert_allclose(actual, transformer.fit_transform(images), atol=1e-6)


def test_default_transformer_supports_pipeline_pickle_and_clone():
    train_images, train_labels = make_texture_crops([0, 60, 120])
    test_images, test_labels = make_texture_crops([300, 400])
    pipeline = make_pipeline(DescriptorTransformer(image_size=48), StandardScaler(), RidgeClassifier())
    pipeline.fit(train_images, train_labels)
    assert pipeline.score(np.rot90(test_images, axes=(1, 2)), test_labels) > 0.9
    expected = pipeline[0].transform(test_images)
    unpickled_transformer = pickle.loads(pickle.dumps(pipeline))[0]
    np.testing.assert_array_equal(unpickled_transformer.transform(test_images), expected)
    np.testing.assert_array_equal(clone(pipeline[0]).fit(train_images, train_labels).transform(test_images), expected)


def test_fit_does_not_mutate_descriptor_or_refit_fitted_descriptor():
    images, _ = make_texture_crops([0])
    descriptor = torchsig.HybridDescriptor(codes=2)
    transformer = DescriptorTransformer(descriptor, image_size=48).fit(images)
    assert descriptor.needs_fit
    prefitted_transformer = DescriptorTransformer(transformer.descriptor_, image_size=48)
    prefitted_transformer.set_params(**prefitted_transformer.get_params()).fit([RGB_IMAGE])
    np.testing.assert_array_equal(prefitted_transformer.transform(images), transformer.transform(images))


def test_grid_search_tunes_descriptor_parameters_without_mutating_descriptor():
    pipeline = make_pipeline(build_transformer(), StandardScaler(), RidgeClassifier())
    original_descriptor = pipeline[0].descriptor
    parameter_name = "descriptortransformer__descriptor__sigma"
    search = GridSearchCV(pipeline, {parameter_name: [1.0, 3.0]}, cv=2).fit(*make_texture_crops([0]))
    best_transformer = search.best_estimator_[0]
    best_sigma = search.best_params_[parameter_name]
    assert best_transformer.descriptor_.filter_scale == best_sigma
    assert best_transformer.get_params()["descriptor__sigma"] == best_sigma
    updated_transformer = pipeline.set_params(**search.best_params_)[0]
    assert updated_transformer.descriptor is not original_descriptor
    assert original_descriptor.options == {"sigma": 2.0}


def test_set_params_configures_default_descriptor():
    assert DescriptorTransformer().set_params(descriptor__codes=3).descriptor.codes == 3


def test_set_params_rejects_unknown_descriptor_parameter():
    with pytest.raises(ValueError, match=r"HermiteSignature has no parameter 'sgima'.*sigma"):
        build_transformer().set_params(descriptor__sgima=1)


def test_fit_sample_is_bounded_and_class_balanced():
    labels = np.repeat([0, 1, 2], [3000, 1000, 24])
    candidate_indices = np.arange(0, 4024, 2)
    # The first two pixels of each image encode its index.
    files = list_images([np.array([divmod(index, 256)], np.uint8) for index in range(len(labels))])
    images = ImageDataset(files, torchsig.Preprocess(resize="native"))
    sample = draw_fit_sample(images, candidate_indices, labels, seed=0)
    sampled_indices = []
    for image in sample.images:
        high_byte, low_byte = image[0, 0, :2].tolist()
        sampled_indices.append(256 * int(high_byte) + int(low_byte))
    assert len(set(sampled_indices)) == MAX_FIT_SAMPLE_SIZE
    assert set(sampled_indices) <= set(candidate_indices)
    assert Counter(labels[sampled_indices]) == {0: 250, 1: 250, 2: 12}


@pytest.mark.parametrize("targets", [None, np.linspace(0, 1, 9), np.eye(9, 3)], ids=["none", "continuous", "2d"])
def test_fit_does_not_require_class_labels(targets):
    images, _ = make_texture_crops([0])
    transformer = DescriptorTransformer(torchsig.HybridDescriptor(codes=2), image_size=32).fit(images, targets)
    assert not transformer.descriptor_.needs_fit


@pytest.mark.parametrize(
    ("images", "expected_message"),
    [
        (RGB_IMAGE, r"\(90, 120, 3\). Put a single image in a list"),
        (np.zeros((5, 784)), "reshape flattened"),
        ("photo.png", "No such file"),
        ([], "no images"),
        ([RGB_IMAGE, None], r"Image 1 must be a path, .* got NoneType"),
        (np.zeros((2, 32, 32, 5)), "5 channel"),
        ([RGB_IMAGE[:0]], r"got shape \(0, 120, 3\)"),
        ([RGB_IMAGE.astype(np.int64) * 16], "white_level=4095"),
        ([RGB_IMAGE, np.full((32, 32), np.nan)], "Image 1: the image contains non-finite"),
        ([RGB_IMAGE.astype(float)], "Image 0: the values range from .* to 251.*white_level=255"),
        (["absent.png"], "absent.png: no such file"),
    ],
)
def test_transform_rejects_invalid_images(images, expected_message):
    with pytest.raises(torchsig.InputError, match=expected_message):
        build_transformer().fit([RGB_IMAGE]).transform(images)


def test_fit_reports_corrupt_file(tmp_path):
    (tmp_path / "corrupt.png").write_bytes(b"not an image")
    with pytest.raises(torchsig.InputError, match=r"corrupt\.png"):
        DescriptorTransformer().fit([tmp_path / "corrupt.png"])


def test_fit_rejects_label_count_mismatch():
    with pytest.raises(torchsig.InputError, match="X and y must have equal lengths, got 1 and 2"):
        build_transformer().fit([RGB_IMAGE], [0, 1])


def test_fit_rejects_layer_as_descriptor():
    with pytest.raises(torchsig.InputError, match="descriptor must be"):
        DescriptorTransformer(torchsig.LBPHistogram()).fit([RGB_IMAGE])


def test_fit_transform_rejects_zero_batch_size():
    with pytest.raises(torchsig.InputError, match="batch_size"):
        build_transformer(batch_size=0).fit_transform([RGB_IMAGE])


def test_transform_before_fit_raises_not_fitted_error():
    with pytest.raises(NotFittedError):
        build_transformer().transform([RGB_IMAGE])


def test_sklearn_module_does_not_import_lightning():
    script = "import sys, torchsig.sklearn; sys.exit('lightning' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
