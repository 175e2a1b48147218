"""Image shapes, channels and intensity ranges, from the input files to the scores, checkpoints and predictions."""

import lightning
import numpy as np
import pytest
import skimage.data
import tifffile
import torch
from torch.utils.data import DataLoader, TensorDataset

import torchsig as ts
from tests.support import read_metrics
from torchsig.cli import main
from torchsig.data.feature_files import read_features
from torchsig.data.images import read_image
from torchsig.sklearn import DescriptorTransformer
from torchsig.training import ImageData, ImageModel


def crop_texture(texture):
    """Return crops of 40×56 pixels from the first 400 rows."""
    return np.stack([texture[row : row + 40, :56] for row in range(0, 400, 40)])


def convert_to_ct_range(images):
    return images.astype(np.int16) * 3 - 1000


UINT8_IMAGES = np.concatenate([crop_texture(skimage.data.grass()), crop_texture(skimage.data.brick())])
CT_IMAGES = convert_to_ct_range(UINT8_IMAGES)
LABELS = ["grass"] * 10 + ["brick"] * 10
FIT_OPTIONS = {"image_size": 32, "folds": 2, "enable_progress_bar": False}


def build_trainer():
    return lightning.Trainer(
        max_epochs=1, logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False
    )


def write_tiff_images(root, images, stem_suffix=""):
    for index, (image, label) in enumerate(zip(images, LABELS, strict=True)):
        (root / label).mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(root / label / f"{index:02}{stem_suffix}.tif", image)
    return root


@pytest.mark.parametrize("raw_images", [CT_IMAGES, np.float32(UINT8_IMAGES) * 3921.5], ids=["ct", "floats"])
def test_fit_reports_and_stores_intensity_range(raw_images, tmp_path, capsys):
    root = write_tiff_images(tmp_path / "images", raw_images)
    run_directory = tmp_path / "run"
    descriptor = ts.HybridDescriptor(codes=0)
    run = ts.fit(root, descriptor=descriptor, output=run_directory, **FIT_OPTIONS)
    uint8_run = ts.fit(write_tiff_images(tmp_path / "uint8", UINT8_IMAGES), descriptor=descriptor, **FIT_OPTIONS)
    assert run.scores["balanced_accuracy"] >= uint8_run.scores["balanced_accuracy"] - 0.05 > 0.7

    model = ts.load(run_directory / "model.ckpt")
    metrics = read_metrics(run_directory)
    assert model.preprocess.ranges is not None
    assert metrics["preprocess"]["ranges"] == model.preprocess.ranges
    assert model.records["shapes"] == [[27, 38]]
    for text in (capsys.readouterr().out, (run_directory / "report.html").read_text(), metrics["preparation"]):
        assert model.preprocess.summary in text

    predictions = ts.predict(model, root)
    images = torch.stack([read_image(root / name, model.preprocess) for name in predictions["image"]])
    np.testing.assert_allclose(model(images).detach(), predictions[model.classes], atol=1e-3)
    with pytest.raises(ts.InputError, match="range"):
        ts.predict(model, np.float32(UINT8_IMAGES) / 256)


def test_predefined_test_split_does_not_affect_intensity_range(tmp_path):
    gravel = skimage.data.gravel()
    test_images = 20 * convert_to_ct_range(np.concatenate([crop_texture(gravel), crop_texture(gravel[:, 200:])]))
    write_tiff_images(tmp_path / "train", CT_IMAGES)
    write_tiff_images(tmp_path / "test", test_images)
    options = {"descriptor": ts.MomentDescriptor(2, 2), **FIT_OPTIONS}
    train_only_run = ts.fit(tmp_path / "train", **options)
    run = ts.fit(tmp_path, **options)
    assert run.model.preprocess.options == train_only_run.model.preprocess.options
    assert any("different intensity range" in note for note in run.scores["notes"])


@pytest.fixture
def channel_directory(tmp_path):
    """A data set with a file for each of the channels ``dna``, ``actin`` and ``golgi``."""
    root = tmp_path / "images"
    for channel_name, images in (("dna", UINT8_IMAGES), ("actin", UINT8_IMAGES[:, ::-1]), ("golgi", ~UINT8_IMAGES)):
        write_tiff_images(root, images, f"_{channel_name}")
    return root


def test_channel_pattern_merges_channel_files_into_one_row(channel_directory):
    data_options = ["--data.root", str(channel_directory), "--data.image_size", "32"]
    channel_options = ["--data.channel_pattern", "_([a-z]+)", "--data.channels", "golgi,dna,actin"]
    main(["extract", *data_options, *channel_options, "--model.descriptor", "MomentDescriptor", "--output", "f.csv"])
    assert list(read_features("f.csv").index)[:2] == ["brick/10.tif", "brick/11.tif"]


def test_checkpoint_stores_channel_pattern(channel_directory):
    descriptor = ts.HermiteSignature()
    ts.fit(channel_directory, descriptor=descriptor, channel_pattern="_([a-z]+)", output="run", **FIT_OPTIONS)
    assert list(ts.predict("run/model.ckpt", channel_directory)["prediction"]) == sorted(LABELS)


def test_channel_pattern_without_match_is_rejected(channel_directory):
    with pytest.raises(ts.InputError, match="matches no file"):
        ts.extract(channel_directory, channel_pattern=r"_w(\d)")


def test_hybrid_descriptor_uses_and_names_low_intensity_channel():
    noise_channels = np.random.default_rng(0).integers(0, 60_000, (20, 3, 40, 56), dtype=np.uint16)
    images = np.insert(noise_channels, 3, UINT8_IMAGES, axis=1)
    channel_names = ["a", "b", "c", "dna"]
    run = ts.fit(images, LABELS, channels=channel_names, descriptor=ts.HybridDescriptor(codes=2), **FIT_OPTIONS)
    assert run.scores["balanced_accuracy"] > 0.8
    assert any("dna" in name for name in ts.extract(images[:2], model=run.model).columns)
    transformer = DescriptorTransformer(ts.HybridDescriptor(codes=0), image_size=32, channels=channel_names)
    assert np.isfinite(transformer.fit_transform(np.moveaxis(images[:2], 1, -1))).all()
    assert any("dna" in name for name in transformer.get_feature_names_out())


def test_extract_of_gray_images_has_no_constant_columns():
    features = ts.extract(UINT8_IMAGES, image_size=48).drop(columns="image")
    assert (features.nunique() > 1).all()


def test_rgb_descriptor_rejects_multichannel_images():
    with pytest.raises(ts.InputError, match=r"requires gray or RGB.*5 channels.*with channels"):
        ts.extract(np.stack([UINT8_IMAGES] * 5, axis=-1), descriptor=ts.HermiteSignature(), image_size=32)


def test_custom_descriptor_receives_gray_images_as_rgb():
    class ChannelMeanDescriptor(ts.Descriptor):
        feature_names = ["red", "green", "blue"]  # noqa: RUF012

        def forward(self, images):
            return images.float().mean((-2, -1))

    assert ts.extract(UINT8_IMAGES, descriptor=ChannelMeanDescriptor(), image_size=32).shape == (20, 4)
    run = ts.fit(UINT8_IMAGES, LABELS, descriptor=ChannelMeanDescriptor(), **FIT_OPTIONS)
    assert len(run.model.preprocess.channels) == 3


def test_image_model_calibrates_range_from_custom_data_loader():
    images = torch.from_numpy(CT_IMAGES).float()[:, None]
    labels = torch.arange(20) // 10
    model = ImageModel(ts.HermiteSignature())
    build_trainer().fit(model, DataLoader(TensorDataset(images, labels), batch_size=8))
    _, upper_bound = model.classifier.preprocess.ranges[0]
    assert upper_bound < 0
    assert model.eval()(images).argmax(1).tolist() == labels.tolist()


def test_lightning_trainer_trains_on_unnormalized_float_images():
    datamodule = ImageData(np.float32(CT_IMAGES), LABELS, image_size=32)
    model = ImageModel(ts.HermiteSignature(), augmentation=[torch.nn.Identity()])
    trainer = build_trainer()
    trainer.fit(model, datamodule=datamodule)
    (test_metrics,) = trainer.test(model, datamodule=datamodule, verbose=False)
    assert test_metrics["test_balanced_accuracy"] == 1
    actual = torch.cat(trainer.predict(model, datamodule=datamodule))
    expected = model.eval().classifier(torch.from_numpy(CT_IMAGES)[:, None])
    torch.testing.assert_close(actual, expected, atol=5e-3, rtol=0)
