"""Generate the files in ``0.1.0/``. Run this file with release 0.1.0 (commit 9e6f309) on ``PYTHONPATH``."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from PIL import Image

import torchsig as ts
from torchsig.cli import main
from torchsig.functional.tensors import as_float

RELEASE_DIRECTORY = Path(__file__).with_name("0.1.0")


def make_wave_images(count=12, size=(40, 36)):
    """Return uint8 sine waves of three periods plus fixed speckle. No RNG is used, so all platforms agree."""
    height, width = size
    index, channel, row, column = np.ogrid[:count, :3, :height, :width]
    waves = np.sin((row + column * (index % 4) / 3) / (1 + index % 3) + channel)
    speckle = (row * 37 + column * 91 + row * column * (index + 3) + channel * 11) % 41
    return torch.from_numpy((110 + 70 * waves + speckle).astype(np.uint8))


def make_input_batches(include_12_bit=False):
    """Return a batch for each supported input format. The keys are stored in the released files."""
    square_images = make_wave_images(3, (48, 48))
    coordinates = torch.linspace(-1, 1, 48)
    radius = coordinates.hypot(coordinates[:, None])
    batches = {
        "8-bit": square_images,
        "float": square_images / 256 + 0.001,
        "float with negative values": square_images / 256 - 0.2,
        "gray": square_images[:, :1],
        "wide": make_wave_images(3, (45, 70)),
        "dark rim and spot": square_images * (radius < 0.9) // (1 + (radius < 0.4)).byte(),
    }
    if include_12_bit:
        batches["12-bit"] = (square_images.int() * 16).to(torch.uint16)
    return batches


def build_tiny_backbone():
    """Return a backbone whose weights are overlapping views of 4096 values, so that its checkpoint is small."""
    backbone = ts.Backbone("test_vit", 32, pretrained=False)
    storage = torch.randn(4096) / 8
    strides = (7, 3, 5, 1)
    for offset, weight in enumerate(backbone.parameters()):
        weight.data = storage.as_strided(weight.shape, strides[-weight.ndim :], offset)
    return backbone


def build_models():
    """Yield the name and a reduced model of each recipe, then a model with the options that no recipe sets."""
    descriptors = {
        "default": ts.HybridDescriptor(codes=2),
        "dermoscopy": ts.Concat([ts.HybridDescriptor(codes=1, lesion=True), ts.HybridDescriptor(codes=1, zoom=1.4)]),
        "end_to_end": ts.HybridDescriptor(codes=2, learnable=True),
        "fusion": ts.Concat([ts.HybridDescriptor(codes=1), build_tiny_backbone()]),
        "hermite_paper": ts.HermiteSignature(),
        "invariant": ts.InvariantSignature(),
        "moments_canonical": ts.MomentDescriptor(canonicalize=True),
        "moments_paper": ts.MomentDescriptor(),
        "radial_paper": ts.RadialSignature(),
        "12-bit": ts.HybridDescriptor(codes=0, focus=1.0),
    }
    for model_name, descriptor in descriptors.items():
        preprocess = ts.Preprocess(48, "pad", 4095.0) if model_name == "12-bit" else ts.Preprocess(48)
        head = ts.MLPHead(hidden=[4]) if model_name == "hermite_paper" else ts.RBFHead(components=2)
        batches = make_input_batches().values()
        images = torch.cat([as_float(preprocess(batch)).expand(-1, 3, -1, -1) for batch in batches])
        descriptor.fit(images).eval()
        if model_name == "end_to_end":
            for parameter in descriptor.parameters():
                parameter += 0.05 * torch.randn_like(parameter)
        head.fit(descriptor(images), torch.arange(len(images)) % 3, blocks=descriptor.feature_blocks)
        yield model_name, ts.Classifier(preprocess, descriptor, head, ["007", "<b>x</b>", "é"]).eval()


def write_checkpoints():
    for model_name, model in build_models():
        batches = make_input_batches(include_12_bit=model_name == "12-bit")
        expected = {batch_name: model(batch) for batch_name, batch in batches.items()}
        ts.save(model, RELEASE_DIRECTORY / f"{model_name}.ckpt", expected=expected)


def write_feature_files():
    with TemporaryDirectory() as root:
        for file_name, image in zip(["007.png", "=é.png"], make_wave_images(2), strict=True):
            Image.fromarray(image.permute(1, 2, 0).numpy()).save(Path(root) / file_name)
        options = ["--model.descriptor", "MomentDescriptor", "--data.resize", "native", "--data.root", root]
        for suffix in ("parquet", "csv", "npz"):
            main(["extract", *options, "--output", str(RELEASE_DIRECTORY / f"features.{suffix}")])


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    write_checkpoints()
    write_feature_files()
