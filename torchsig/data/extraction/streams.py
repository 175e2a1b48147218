"""Listing the images of a job in groups, so that memory does not grow with its archives or with a generator."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from os import PathLike
from typing import Any

import numpy as np
from PIL import Image

from torchsig.data.extraction.partitions import Partition
from torchsig.data.files import (
    FileGroup,
    ImageFile,
    check_no_failures,
    check_readable_formats,
    list_container,
    search_roots,
)
from torchsig.data.images.options import ImageOptions
from torchsig.data.images.sources import get_roots
from torchsig.data.storage.finder import Container
from torchsig.errors import InputError
from torchsig.model.classifier import Classifier
from torchsig.option_names import format_option

# The limits on the arrays that are taken from an iterator at a time.
MAX_GROUP_BYTES = 1 << 26
MAX_GROUP_SIZE = 4096

MapFunction = Callable[[Callable[[Container], FileGroup], Iterable[Container]], Iterator[FileGroup]]


class ImageStream:
    """The result of ``options.list_files(model)`` in consecutive groups."""

    def __init__(self, options: ImageOptions, model: Classifier) -> None:
        self._options = options
        self._model = model
        self._array_groups: Iterator[FileGroup] = iter(())
        self._containers: list[Container] = []

    @property
    def is_repeatable(self) -> bool:
        """Whether the images can be listed again after ``list_first_group``, unlike those of a generator."""
        return not (isinstance(self._options.root, Iterator) or isinstance(self._options.masks, Iterator))

    def iterate_later_groups(self, partition: Partition, map_function: MapFunction) -> Iterator[FileGroup]:
        """Yield the other groups, except the containers of other tasks. ``map_function`` lists the containers."""
        yield from self._array_groups
        containers = [container for container in self._containers if container.name_prefix in partition]
        list_files = partial(list_container, image_column=self._options.image_column)
        yield from map(self._apply_options, map_function(list_files, containers))

    def iterate_all_files(self) -> Iterator[ImageFile]:
        """Yield the files of all tasks from a separate pass over the root."""
        stream = ImageStream(self._options, self._model)
        yield from stream.list_first_group().files
        for group in stream.iterate_later_groups(Partition(), map):
            yield from group.files

    def list_first_group(self) -> FileGroup:
        """Start the stream. Return the first group that has files, which is the same in every task of a job array."""
        options, model = self._options, self._model
        if is_lazy_iterable(options.root):
            elements = iter(options.root)
            first_elements = list(islice(elements, 1))
            if first_elements and not isinstance(first_elements[0], str | PathLike):
                self._array_groups = _iterate_array_groups(options, model, chain(first_elements, elements))
                return next(self._array_groups)
            self._options = options = replace(options, root=[*first_elements, *elements])
        roots = get_roots(options.root)
        # Masks and channel files are matched among all images.
        channel_pattern = options.requested_preprocess.channel_pattern or model.preprocess.channel_pattern
        if roots is None or options.masks is not None or channel_pattern:
            return FileGroup(options.list_files(model), {})

        files, self._containers = search_roots(roots, options.image_column)
        failures: dict[str, str] = {}
        while not files and self._containers:
            files, container_failures = list_container(self._containers.pop(0), options.image_column)
            failures |= container_failures
        if not files:
            check_no_failures(failures)
        check_readable_formats(roots, files)
        return self._apply_options(FileGroup(files, failures))

    def _apply_options(self, group: FileGroup) -> FileGroup:
        files = replace(self._options, root=group.files).list_files(self._model) if group.files else []
        return FileGroup(files, group.failures)


def is_lazy_iterable(value: Any) -> bool:
    """Return whether ``value`` may produce its elements on demand, as a generator or a torch ``Dataset`` does."""
    is_in_memory = isinstance(value, str | PathLike | Mapping | list | tuple) or hasattr(value, "shape")
    return np.iterable(value) and not is_in_memory


def _iterate_array_groups(options: ImageOptions, model: Classifier, images: Iterator[Any]) -> Iterator[FileGroup]:
    """Name each of ``images`` by its position, and pair it with its mask if the masks are a sequence."""
    masks = options.masks
    is_paired_by_position = isinstance(masks, list | tuple) or is_lazy_iterable(masks) or getattr(masks, "ndim", 0) > 2
    if masks is not None and not is_paired_by_position and not isinstance(masks, Mapping):
        yield FileGroup(replace(options, root=list(images)).list_files(model), {})
        return
    remaining_masks = iter(masks) if is_paired_by_position else iter(())
    for images_by_name in _batch_arrays(images):
        if is_paired_by_position:
            masks = list(islice(remaining_masks, len(images_by_name)))
        yield FileGroup(replace(options, root=images_by_name, masks=masks).list_files(model), {})
    if list(islice(remaining_masks, 1)):
        option = format_option(f"data.{options.requested_preprocess.regions}")
        raise InputError(f"{option} must have one entry for each image, got more entries than images.")


def _batch_arrays(images: Iterator[Any]) -> Iterator[dict[str, Any]]:
    images_by_name = {}
    byte_count = 0
    for position, image in enumerate(images):
        images_by_name[str(position)] = image
        # Pillow stores up to four bytes for each pixel.
        byte_count += 4 * image.width * image.height if isinstance(image, Image.Image) else getattr(image, "nbytes", 0)
        if byte_count >= MAX_GROUP_BYTES or len(images_by_name) == MAX_GROUP_SIZE:
            yield images_by_name
            images_by_name, byte_count = {}, 0
    if images_by_name:
        yield images_by_name
