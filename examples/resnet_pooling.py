"""Train a ResNet with codebook and ring pooling end to end: ``python examples/resnet_pooling.py``."""

import argparse
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from skimage import data
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models import resnet18

import torchsig

TEXTURES = ("brick", "grass", "gravel", "moon")
CROP_SIZE = 48
RING_COUNT = 3
BACKBONE_CHANNELS = 128


class PooledResNet(nn.Module):
    """The first two stages of a ResNet-18, with two torchsig layers instead of global average pooling."""

    def __init__(self, class_count: int) -> None:
        super().__init__()
        self.backbone = nn.Sequential(*list(resnet18().children())[:6])
        self.codebook_pool = torchsig.CodebookPool(BACKBONE_CHANNELS, codes=8, components=16, learnable=True)
        self.ring_pool = torchsig.HilbertRingPool(RING_COUNT, learnable=True)
        feature_count = self.codebook_pool.out_features + BACKBONE_CHANNELS * RING_COUNT
        self.head = nn.Sequential(nn.BatchNorm1d(feature_count), nn.Linear(feature_count, class_count))

    def forward(self, images: Tensor) -> Tensor:
        maps = self.backbone(images)
        return self.head(torch.cat([self.codebook_pool(maps), self.ring_pool(maps).flatten(1)], dim=1))


class Batch(NamedTuple):
    crops: Tensor
    labels: Tensor


class TrainingResult(NamedTuple):
    model: PooledResNet
    accuracy: float


def sample_crops(textures: Tensor, count: int) -> Batch:
    """Sample ``count`` crops, each standardized so that brightness and contrast do not reveal its class."""
    windows = textures.unfold(1, CROP_SIZE, 1).unfold(2, CROP_SIZE, 1)
    labels = torch.arange(count) % len(textures)
    rows = torch.randint(windows.shape[1], (count,))
    columns = torch.randint(windows.shape[2], (count,))
    crops = F.instance_norm(windows[labels, rows, columns][:, None].float())
    return Batch(crops.expand(-1, 3, -1, -1), labels)


def train_model(model: PooledResNet, textures: Tensor, step_count: int) -> list[float]:
    """Initialize the codebook from the backbone's maps, train all parameters, and return each step's loss."""
    with torch.no_grad():
        model.codebook_pool.fit(model.backbone(sample_crops(textures, 64).crops))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, step_count)
    losses = []
    for _ in range(step_count):
        batch = sample_crops(textures, 16)
        loss = F.cross_entropy(model(batch.crops), batch.labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())
    return losses


def plot_results(losses: list[float], crops: Tensor, predictions: Tensor, figure_path: Path) -> None:
    """Plot the training loss, and eight of the ``crops`` with their predicted classes."""
    figure = Figure((8, 2.6), layout="constrained")
    panels = figure.subplot_mosaic("LLLabcd;LLLefgh")
    loss_axes = panels.pop("L")
    loss_axes.plot(losses)
    loss_axes.set(xlabel="Step", ylabel="Training loss")
    for axes, crop, prediction in zip(panels.values(), crops, predictions, strict=False):
        axes.imshow(crop[0].numpy(), cmap="gray")
        axes.set(title=TEXTURES[prediction], xticks=[], yticks=[])
    figure.savefig(figure_path)


def main(step_count: int = 60, figure_path: Path | None = None) -> TrainingResult:
    """Train on the top half of each texture, and return the model with its accuracy on the bottom halves."""
    torch.manual_seed(0)
    textures = torch.stack([torch.tensor(getattr(data, name)()) for name in TEXTURES])
    training_textures, test_textures = textures.chunk(2, dim=1)
    model = PooledResNet(len(TEXTURES))
    losses = train_model(model, training_textures, step_count)

    test_batch = sample_crops(test_textures, 200)
    model.eval()
    with torch.no_grad():
        predictions = model(test_batch.crops).argmax(1)
    accuracy = (predictions == test_batch.labels).float().mean().item()
    print(f"Test accuracy: {accuracy:.3f}")
    if figure_path:
        plot_results(losses, test_batch.crops, predictions, figure_path)
    return TrainingResult(model, accuracy)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60, help="the number of training steps")
    parser.add_argument("--picture", type=Path, help="the output file for a figure of the loss and predictions")
    arguments = parser.parse_args()
    main(arguments.steps, arguments.picture)
