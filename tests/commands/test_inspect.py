from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from matplotlib.figure import Figure
from PIL import Image

import torchsig as ts
from tests.released.generate_0_1_0 import RELEASE_DIRECTORY
from tests.support import GridMeanDescriptor, make_noise_image, save_image
from torchsig.cli import main
from torchsig.commands.inspection import inspect_image
from torchsig.evaluation.inspection.figures import draw_prediction, draw_transform_overview

EVIDENCE_TITLE = "Evidence map"
# matplotlib would omit the first name from a legend, and fail to parse the second as mathtext.
DARK_CLASS = "_dark"
LIGHT_CLASS = r"$\light{$"


@pytest.fixture
def panels(monkeypatch):
    """The axes of the last saved figure, by title. The figure is not rendered, which would dominate the run time."""
    axes_by_title = {}

    def record_axes(figure, path, **_):
        axes_by_title.clear()
        for axes in figure.axes:
            title = axes.get_title() or axes.get_title("left")
            if title:
                axes_by_title[title] = axes
        Path(path).write_text("Placeholder for a figure")

    monkeypatch.setattr(Figure, "savefig", record_axes)
    return axes_by_title


def get_pixels(axes):
    return np.asarray(axes.images[0].get_array())


def get_heatmap(panels):
    heatmap_overlay = panels[EVIDENCE_TITLE].images[1]
    return np.asarray(heatmap_overlay.get_array())


def write_checkpoint(descriptor, channels=("gray",), **preprocess_options):
    """Fit a classifier with ``descriptor`` on dark and light noise, and return its checkpoint path."""
    images = torch.randint(60, (8, len(channels), 24, 24), generator=torch.Generator().manual_seed(0)).byte()
    images[1::2] += 150
    head = ts.RBFHead().fit(descriptor.set_channels(channels)(images), torch.arange(8) % 2)
    preprocess = ts.Preprocess(24, channels=channels, **preprocess_options)
    ts.save(ts.Classifier(preprocess, descriptor, head, [DARK_CLASS, LIGHT_CLASS]), "model.ckpt")
    return "model.ckpt"


def test_transform_overview_shows_expected_responses_to_stripes(panels):
    stripes = (0.5 + 0.4 * torch.cos(2 * torch.pi * 8 * torch.arange(64) / 64)).expand(64, 64)
    image = torch.zeros(3, 64, 64)
    image[0] = stripes
    draw_transform_overview(image, None, Path("stages.png"))
    np.testing.assert_allclose(get_pixels(panels["red"]), stripes)
    assert abs(get_pixels(panels["Hermite response (0, 1)"])).max() < 1e-5
    assert get_pixels(panels["Hermite response (1, 0)"]).max() > 1e-5
    assert np.argwhere(get_pixels(panels["Spectrum (log)"]) > 1).tolist() == [[32, 24], [32, 40]]
    reconstruction = get_pixels(panels["Moment reconstruction, order 80"])
    center = np.s_[16:48, 16:48]
    red_reconstruction = reconstruction[..., 0]
    assert abs(red_reconstruction[center] - stripes[center].numpy()).mean() < 0.03


@pytest.mark.parametrize("shape", [(1, 2, 2), (3, 20, 3000)])
def test_transform_overview_is_finite_for_black_image_of_extreme_shape(panels, shape):
    draw_transform_overview(torch.zeros(shape, dtype=torch.uint8), None, Path("stages.png"))
    assert all(np.isfinite(get_pixels(axes)).all() for axes in panels.values() if axes.images)


def test_inspect_shows_uncropped_input_channels_and_local_features(panels):
    channel_names = ["dna", "actin", "er", "golgi", "mito"]
    descriptor = ts.HybridDescriptor(codes=0)
    image = np.random.default_rng(0).integers(150, 210, (5, 30, 60), np.uint8)
    tifffile.imwrite("cells.ome.tif", image, metadata={"axes": "CYX", "Channel": {"Name": channel_names}})
    inspect_image("cells.ome.tif", write_checkpoint(descriptor, channel_names, resize="native"))

    for panel_title, channel in zip(channel_names, image, strict=True):
        np.testing.assert_allclose(get_pixels(panels.pop(panel_title)), channel / 255, atol=1e-6)
    assert get_heatmap(panels).shape == get_pixels(panels.pop("Model input, 60×30")).shape[:2]
    probabilities = ts.load("model.ckpt")(torch.from_numpy(image))
    top_class_label = panels.pop(f"Prediction: {LIGHT_CLASS}").texts[0]
    assert top_class_label.get_text() == f"{probabilities[1]:.1%}  {LIGHT_CLASS}"
    del panels[EVIDENCE_TITLE]
    del panels[f"{descriptor.out_features:,} standardized features"]

    # The remaining panels are local features.
    expected_maps = dict(zip(descriptor.local.feature_names, descriptor.local(torch.from_numpy(image)), strict=True))
    assert len(panels) == 9
    for panel_title, axes in panels.items():
        np.testing.assert_allclose(get_pixels(axes), expected_maps[panel_title], atol=1e-5)


class EdgeDescriptor(GridMeanDescriptor):
    """A custom descriptor whose ``describe`` calls the layer ``edges`` but not the layer ``unused``."""

    def __init__(self):
        super().__init__()
        self.edges = ts.HermiteTransform((1, 0))
        self.unused = ts.FFTMagnitude()

    def describe(self, images):
        return super().describe(self.edges(images[:, :1]).expand(-1, 3, -1, -1))


def make_backbone():
    pytest.importorskip("timm")
    return ts.Backbone("test_resnet", 32, pretrained=False)


@pytest.mark.parametrize(
    ("make_descriptor", "expected_stages"),
    [
        (ts.RadialSignature, ["spectrum", "log-polar", "Fourier–Mellin", "LBP codes"]),
        (ts.HermiteSignature, ["Hermite", "spectrum", "log-polar", "Fourier–Mellin", "LBP codes"]),
        (lambda: ts.MomentDescriptor(2, 2, canonicalize=True), ["Centered", "order 2"]),
        (ts.InvariantSignature, ["background", "Spectrum", "Centered"]),
        (lambda: ts.Concat([ts.LBPDescriptor(), ts.HaralickDescriptor()]), ["LBP codes", "co-occurrence"]),
        (make_backbone, ["32×32"]),
        (EdgeDescriptor, ["edges: map 0"]),
    ],
)
def test_draw_prediction_shows_exactly_the_descriptor_stages(panels, monkeypatch, make_descriptor, expected_stages):
    monkeypatch.setattr("torchsig.evaluation.occlusion.STRIDES_PER_AXIS", 2)
    descriptor = make_descriptor()
    gray_pixels = make_noise_image(90, 0, (24, 36))[..., 0]
    image = torch.from_numpy(gray_pixels)[None]
    head = ts.MLPHead(descriptor.set_channels(["gray"]).out_features, 2)
    classifier = ts.Classifier(ts.Preprocess(), descriptor, head, ["a", "b"]).eval()
    for mask in (None, (torch.arange(36) > 9).expand(1, 24, 36)):
        draw_prediction(classifier, image, mask, Path("stages.png"))
        # The last three panels are the header.
        stage_titles = [title for title in list(panels)[:-3] if "standardized" not in title]
        assert all(stage in title for stage, title in zip(expected_stages, stage_titles, strict=True))
        assert np.isfinite(get_heatmap(panels)).all()


def test_inspect_shows_cropped_input_for_released_checkpoint(panels):
    checkpoint_path = RELEASE_DIRECTORY / "default.ckpt"
    save_image(Path("a.png"), make_noise_image(90, 0, (40, 70)))
    inspect_image("a.png", str(checkpoint_path))
    image_size = ts.load(checkpoint_path).preprocess.image_size
    assert get_heatmap(panels).shape == (image_size, image_size)
    assert len(panels) == 13


def test_inspect_requires_mask_for_masked_model_and_zeroes_background(panels, capture_cli_error):
    mask = np.broadcast_to(np.arange(30) < 18, (20, 30))
    save_image(Path("masks/a_mask.png"), mask)
    save_image(Path("a.png"), make_noise_image(90, 0, (20, 30)))
    argv = ["inspect", "a.png", "--ckpt_path", write_checkpoint(ts.LBPDescriptor(), regions="masks")]
    assert "--data.masks" in capture_cli_error(main, argv)

    for mask_path in ("masks", "masks/a_mask.png"):
        main([*argv, "--data.masks", mask_path])
        model_input = get_pixels(panels["Model input, 30×20"])
        assert model_input[mask].all()
        assert not model_input[~mask].any()
        assert get_heatmap(panels)[mask].any()
        assert not get_heatmap(panels)[~mask].any()

    save_image(Path("small.png"), mask[:9])
    assert "small.png" in capture_cli_error(main, [*argv, "--data.masks", "small.png"])


@pytest.mark.parametrize(
    ("preprocess_options", "flags", "region", "default_title", "requested_title"),
    [
        ({"regions": "objects"}, ["--data.objects=ids.png"], "200", "Object 7, of 3", "Object 200, of 3"),
        ({"tile": 24}, [], "[24,0]", "Tile [48,24], of 6", "Tile [24,0], of 6"),
    ],
    ids=["objects", "tiles"],
)
def test_inspect_selects_requested_region_or_least_frequent_class(
    panels, capture_cli_error, preprocess_options, flags, region, default_title, requested_title
):
    image = make_noise_image(30, 0, (48, 72))[..., 0]
    image[24:, 48:] += 150
    object_ids = np.zeros((48, 72), np.uint8)
    object_ids[2:20, 2:20] = 3
    object_ids[28:40, 4:20] = 200
    object_ids[27:45, 50:70] = 7
    save_image(Path("a.png"), image)
    save_image(Path("ids.png"), object_ids)
    checkpoint_path = write_checkpoint(ts.MomentDescriptor(0, 0), resize="native", **preprocess_options)
    argv = ["inspect", "a.png", "--ckpt_path", checkpoint_path, *flags]

    main(argv)
    assert default_title in panels
    assert f"Prediction: {LIGHT_CLASS}" in panels
    main([*argv, "--region", region])
    assert requested_title in panels
    assert f"Prediction: {DARK_CLASS}" in panels
    assert "--region must be" in capture_cli_error(main, [*argv, "--region", "5"])


def test_inspect_loads_all_channel_files_from_one_path(panels):
    for stain, intensity in (("dna", 30), ("actin", 180)):
        save_image(Path(f"a_{stain}.png"), np.full((24, 24), intensity, np.uint8))
    inspect_image(
        "a_dna.png", write_checkpoint(ts.HaralickDescriptor(), ["actin", "dna"], channel_pattern="_(dna|actin)")
    )
    dna_axes = panels["dna, gain 8×"]
    assert round(255 * get_pixels(dna_axes).mean()) == 30
    assert round(255 * get_pixels(panels["actin"]).mean()) == 180
    assert dna_axes.images[0].get_clim() == (0, 1 / 8)


def test_inspect_selects_file_format_by_suffix(capture_cli_error):
    save_image(Path("a.png"), make_noise_image(90, 0, (24, 24)))
    inspect_image("a.png", write_checkpoint(ts.MomentDescriptor(0, 0)), "stages.JPG")
    assert Image.open("stages.JPG").format == "JPEG"
    assert ".png" in capture_cli_error(main, ["inspect", "a.png", "--output", "stages.txt"])


def test_inspect_omits_evidence_map_for_small_image(panels):
    save_image(Path("a.png"), make_noise_image(30, 0))
    inspect_image("a.png", write_checkpoint(ts.HybridDescriptor(codes=0), resize="native"))
    assert len(panels["Too small for an evidence map"].images) == 1
    assert EVIDENCE_TITLE not in panels
