"""The augmentation of the signature papers: 40 rotated and scaled views of each image."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from torchsig.data.disk_cache import DiskCache
from torchsig.data.files import ImageFile
from torchsig.data.images.batches import DescriptorInput
from torchsig.data.images.dataset import ImageDataset
from torchsig.model.preprocess import Preprocess
from torchsig.types import Array

# The angle in degrees and the scale of each view.
VIEWS = tuple(product(range(0, 360, 45), (1.0, 0.95, 0.9, 0.85, 0.8)))
# The views of each class in the papers' protocol.
PAPER_VIEWS_PER_CLASS = 1840


class ViewSelection(NamedTuple):
    """The index of each selected view's image, and its index in ``VIEWS``."""

    image_indices: Array
    view_indices: Array


def draw_views(strata: Sequence[str], views_per_stratum: int, seed: int) -> ViewSelection:
    """Draw at most ``views_per_stratum`` views from each stratum. ``strata`` has the stratum of each image."""
    generator = np.random.default_rng(seed)
    view_strata = np.repeat(strata, len(VIEWS))
    flat_indices = [
        generator.permutation(np.flatnonzero(view_strata == stratum))[:views_per_stratum]
        for stratum in sorted(set(strata))
    ]
    image_indices, view_indices = np.divmod(np.sort(np.concatenate(flat_indices)), len(VIEWS))
    return ViewSelection(image_indices, view_indices)


class AugmentedViewDataset(ImageDataset):
    """Rotated and scaled images. ``view_indices`` has an index in ``VIEWS`` for each of the ``files``."""

    def __init__(
        self, files: Sequence[ImageFile], view_indices: Array, preprocess: Preprocess, cache: DiskCache | None
    ) -> None:
        super().__init__(files, preprocess, cache)
        self.view_indices = view_indices

    def _read_input(self, index: int, file: ImageFile) -> DescriptorInput:
        from torchvision.transforms.v2 import InterpolationMode
        from torchvision.transforms.v2.functional import affine

        angle, scale = VIEWS[self.view_indices[index]]
        image = super()._read_input(index, file).image
        return DescriptorInput(affine(image, angle, [0, 0], scale, [0.0], InterpolationMode.BILINEAR))
