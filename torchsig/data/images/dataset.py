"""A sequence of images that are decoded and prepared on demand."""

from collections.abc import Sequence
from typing import cast

import torch

from torchsig.data.decode import UnreadableImageError
from torchsig.data.decode.decoded_image import DecodedImage
from torchsig.data.disk_cache import DiskCache
from torchsig.data.files import ImageFile
from torchsig.data.hashing import compute_hash, compute_library_hash
from torchsig.data.images.batches import DescriptorInput, ImageStacks, RowBatch, StackFunction, stack_images_by_shape
from torchsig.data.images.calibration_check import CalibrationCheck, CalibrationError
from torchsig.data.images.decoding import decode_input
from torchsig.data.images.preparation import get_min_decoded_size
from torchsig.data.images.reading import prepare_whole_image
from torchsig.data.images.snapshots import StaleImagesError, get_content_size, take_snapshot
from torchsig.errors import InputError
from torchsig.functional.channels import RGB_CHANNEL_NAMES
from torchsig.model.preprocess import DEFAULT_IMAGE_SIZE, Preprocess


class ImageDataset:
    """Files and arrays as inputs for a descriptor: ``uint8``, or floats of about 0 to 1.

    An unreadable image raises ``UnreadableImageError``. An image with a ``content_hash`` was readable earlier, so any
    failure or change raises ``StaleImagesError``.

    Args:
        files: The image files, in index order.
        preprocess: The target channels, value range and size.
        cache: The cache for the resized pixels of large files, which are then decoded only once. With a cache, every
            image is read from a snapshot.
        check_range: Whether to reject an image far outside the range of ``preprocess``, as a trained model requires.
        calibration_check: The check of each image in the first pass, during which ``files`` have no ``content_hash``.
    """

    def __init__(
        self,
        files: Sequence[ImageFile],
        preprocess: Preprocess,
        cache: DiskCache | None = None,
        check_range: bool = False,
        calibration_check: CalibrationCheck | None = None,
    ) -> None:
        self.files = files
        self.preprocess = preprocess
        self.cache = cache
        # A file of a higher bit depth is out of range in an 8-bit data set, whether or not the model is trained.
        self.check_range = check_range or _has_8bit_range(preprocess)
        self.calibration_check = calibration_check
        # Whether any image has a region or invalid pixels. A scan of all images sets it for invalid pixels.
        self.has_masks = bool(preprocess.regions)

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> DescriptorInput:
        file = self.files[index]
        try:
            return self._read_input(index, self._open_file(file))
        except UnreadableImageError as error:
            if file.content_hash:
                raise StaleImagesError({file.name: str(error)}) from error
            error.filename = file.name
            raise

    @property
    def has_unbounded_size(self) -> bool:
        """Whether the memory of one item depends on its file."""
        return self.preprocess.resize == "native"

    @property
    def bytes_per_image(self) -> int:
        """An estimate of a prepared image's memory. At native resolution only a tile's size is known in advance."""
        preprocess = self.preprocess
        size = (preprocess.tile or DEFAULT_IMAGE_SIZE) if preprocess.resize == "native" else preprocess.image_size
        channel_count = len(preprocess.channels or RGB_CHANNEL_NAMES) + (1 if preprocess.regions else 0)
        bytes_per_value = 1 if _has_8bit_range(preprocess) else 4
        return size**2 * channel_count * bytes_per_value

    def get_name(self, index: int) -> str:
        """Return the name of item ``index`` for a message."""
        return self.files[index].name

    def read_batch(self, indices: Sequence[int], stack_tensors: StackFunction) -> RowBatch[ImageStacks]:
        """Read the items at ``indices``, and record the unreadable items in ``failures``."""
        inputs = {}
        failures = {}
        content_hashes = {}
        for index in indices:
            try:
                file = self._open_file(self.files[index])
                inputs[index] = self._read_input(index, file)
                content_hashes[index] = file.content_hash
            except CalibrationError:
                raise
            except (InputError, OSError) as error:
                failures[index] = str(error)
        stacks = stack_images_by_shape(list(inputs.values()), stack_tensors)
        return RowBatch(list(inputs), stacks, failures, content_hashes=content_hashes)

    def _open_file(self, file: ImageFile) -> ImageFile:
        """Return a snapshot of ``file`` if the result may be cached or must match an earlier read."""
        return take_snapshot(file) if self.cache or file.content_hash else file

    def _read_input(self, index: int, file: ImageFile) -> DescriptorInput:
        """Read item ``index`` from ``file``, which ``_open_file`` returned."""
        if self.cache is None or not self._is_larger_than_prepared(file):
            return self._decode_and_prepare_image(file)
        # A cache hit skips the checks, so the key records which of them the image passed.
        is_verified = self.calibration_check is not None and file.name not in self.calibration_check.held_out_names
        key_parts = (type(self).__name__, repr(self.preprocess), str(self.check_range), str(is_verified))
        key = compute_hash(compute_library_hash(), *key_parts, cast(str, file.content_hash))
        if (cached_pixels := self.cache.read_array(key)) is not None:
            return DescriptorInput(torch.from_numpy(cached_pixels))
        descriptor_input = self._decode_and_prepare_image(file)
        if descriptor_input.region_mask is None:
            self.cache.write_array(key, descriptor_input.image.numpy())
        return descriptor_input

    def _decode_file(self, file: ImageFile, min_edge_length: int | None) -> DecodedImage:
        decoded_image = decode_input(file, self.preprocess, min_edge_length)
        if self.calibration_check and not self.files[0].content_hash:
            self.calibration_check.verify_image(file, decoded_image)
        return decoded_image

    def _decode_and_prepare_image(self, file: ImageFile) -> DescriptorInput:
        decoded_image = self._decode_file(file, get_min_decoded_size(self.preprocess))
        is_from_file = file.array is None
        return prepare_whole_image(
            decoded_image, self.preprocess, check_range=self.check_range, is_from_file=is_from_file
        )

    def _is_larger_than_prepared(self, file: ImageFile) -> bool:
        """Return whether ``file`` has over twice the bytes of its prepared RGB pixels, so that caching saves time."""
        prepared_bytes = len(RGB_CHANNEL_NAMES) * self.preprocess.image_size**2
        return self.preprocess.resize != "native" and get_content_size(file) > 2 * prepared_bytes


def _has_8bit_range(preprocess: Preprocess) -> bool:
    return preprocess.white_level is None and not preprocess.has_dtype_range
