"""Thumbnails of samples for the report."""

from dataclasses import dataclass
from functools import cached_property

from PIL import Image, ImageDraw
from torch import Tensor

from torchsig.data.disk_cache import DiskCache
from torchsig.data.images.preparation import convert_to_preview
from torchsig.data.images.regions import OverviewDataset, RegionDataset, open_image_dataset
from torchsig.data.images.snapshots import StaleImagesError
from torchsig.data.loading.processes import ProcessGroup
from torchsig.data.samples import SampleTable
from torchsig.model.preprocess import Preprocess

_PLACEHOLDER_SIZE = 128


@dataclass(frozen=True)
class ThumbnailLoader:
    """Reads the rows of ``samples`` as the inputs of a model with ``preprocess``."""

    samples: SampleTable
    preprocess: Preprocess
    cache: DiskCache

    def load_thumbnail(self, name: str) -> Image.Image:
        """Return the thumbnail of the row or image ``name``, or a placeholder if its files changed after the scan."""
        try:
            preview = convert_to_preview(self._read_pixels(name))
        except StaleImagesError as error:
            # The score remains valid, since it was computed from the pixels that were read earlier.
            (cause,) = error.causes.values()
            ProcessGroup().print_lines(f"The report has no thumbnail of {name} ({cause}).")
            placeholder = Image.new("RGB", (_PLACEHOLDER_SIZE, _PLACEHOLDER_SIZE), "gray")
            ImageDraw.Draw(placeholder).text((_PLACEHOLDER_SIZE / 2, _PLACEHOLDER_SIZE / 2), "unavailable", anchor="mm")
            return placeholder
        return Image.fromarray((preview * 255).round().byte().permute(1, 2, 0).numpy())

    @cached_property
    def _index_by_name(self) -> dict[str, int]:
        """A row index for the name of each row and of each image."""
        index_by_name = {file.name: index for index, file in enumerate(self.samples.files)}
        return index_by_name | {name: index for index, name in enumerate(self.samples.names)}

    def _read_pixels(self, name: str) -> Tensor:
        row = self.samples.select_rows([self._index_by_name[name]])
        (file,) = row.files
        if not row.regions:
            dataset = open_image_dataset(row.files, self.preprocess, self.cache)
        elif name == file.name:
            dataset = OverviewDataset(row.files, self.preprocess.for_whole_frames(), self.cache)
        else:
            dataset = RegionDataset(row.files, row.regions, self.preprocess)
        return dataset[0].image
