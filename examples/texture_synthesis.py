"""Synthesize a texture from noise, with a descriptor as the loss: ``python examples/texture_synthesis.py``."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import torch
from skimage import data
from torch import Tensor, nn
from torchvision.transforms.v2.functional import resize
from torchvision.utils import save_image

import torchsig

TEXTURES = ("brick", "gravel", "grass")
SIGMAS = (1.0, 2.5, 6.0)
COMPONENT_COUNT = 30


class TextureDescriptor(torchsig.Descriptor):
    """Joint statistics of the Hermite coefficients at three scales, which depend on orientation but not position."""

    def __init__(self) -> None:
        super().__init__()
        self.transforms = nn.ModuleList(torchsig.HermiteTransform(3, sigma) for sigma in SIGMAS)
        self.codebook = torchsig.CodebookPool(codes=16, components=COMPONENT_COUNT)

    @property
    def feature_names(self) -> list[str]:
        codebook_names = [f"codebook/{index}" for index in range(self.codebook.out_features)]
        product_names = [f"products/{index}" for index in range((2 * COMPONENT_COUNT) ** 2)]
        return codebook_names + product_names

    def fit(self, images: Tensor | Sequence[Tensor]) -> Self:
        self.codebook.fit([self.compute_coefficients(self.as_rgb(image)) for image in images])
        return self

    def describe(self, images: Tensor) -> Tensor:
        coefficients = self.compute_coefficients(images)
        whitened_points = self.codebook.whitening(coefficients.flatten(2).mT)
        # The magnitudes are included because their correlation across scales characterizes edges.
        vectors = torch.cat([whitened_points, whitened_points.abs()], dim=-1)
        gram_matrix = vectors.mT @ vectors / vectors.shape[1]
        return torch.cat([0.3 * self.codebook(coefficients), gram_matrix.flatten(1)], dim=1)

    def compute_coefficients(self, images: Tensor) -> Tensor:
        luma = torchsig.functional.gray(images)
        return torch.cat([transform(luma) for transform in self.transforms], dim=-3)


class SynthesisResult(NamedTuple):
    """Three images of shape ``(1, H, W)``."""

    exemplar: Tensor
    initial_noise: Tensor
    synthesized: Tensor


def synthesize_texture(exemplar: Tensor, step_count: int) -> SynthesisResult:
    """Optimize the pixels of a noise image with L-BFGS until its features match those of ``exemplar``."""
    descriptor = TextureDescriptor().fit([exemplar])
    target_features = descriptor(exemplar)
    initial_noise = exemplar.mean() + 0.1 * exemplar.std() * torch.randn_like(exemplar)
    image = initial_noise.clone().requires_grad_()
    optimizer = torch.optim.LBFGS([image], max_iter=step_count, history_size=20, line_search_fn="strong_wolfe")

    def compute_loss_and_gradient() -> Tensor:
        optimizer.zero_grad()
        loss = (descriptor(image) - target_features).square().sum()
        loss.backward()
        return loss

    optimizer.step(compute_loss_and_gradient)
    return SynthesisResult(exemplar, initial_noise, image.detach().clamp(0, 1))


def main(
    texture_names: Sequence[str] = TEXTURES, size: int = 128, step_count: int = 150, figure_path: Path | None = None
) -> list[SynthesisResult]:
    """Synthesize an image of ``size``×``size`` pixels for each of scikit-image's ``texture_names``."""
    torch.manual_seed(0)
    results = []
    for name in texture_names:
        texture = torch.tensor(getattr(data, name)())[None] / 255
        exemplar = resize(texture[:, : 2 * size, : 2 * size], [size, size])
        results.append(synthesize_texture(exemplar, step_count))
    if figure_path:
        images = [result.exemplar for result in results] + [result.synthesized for result in results]
        save_image(images, figure_path, nrow=len(results), padding=4, pad_value=1)
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=128, help="the height and width of each image")
    parser.add_argument("--steps", type=int, default=150, help="the maximum number of L-BFGS iterations")
    parser.add_argument(
        "--picture", type=Path, default=Path("textures.png"), help="the output file, with exemplars above results"
    )
    arguments = parser.parse_args()
    main(size=arguments.side, step_count=arguments.steps, figure_path=arguments.picture)
