"""Descriptors as scikit-learn transformers."""

import copy
import io
import warnings
from typing import Any, Literal, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.multiclass import type_of_target
from sklearn.utils.validation import check_is_fitted

from torchsig.data.decode import UnreadableImageError
from torchsig.data.features.extraction import compute_rows
from torchsig.data.files import ImageFile, check_explicit_order, get_listing_notes
from torchsig.data.images.calibration import adapt_preprocess, fit_preprocess
from torchsig.data.images.channels import ChannelSpec
from torchsig.data.images.dataset import ImageDataset
from torchsig.data.images.sources import list_images
from torchsig.data.loading.loader import BatchLoader
from torchsig.data.loading.processes import ProcessGroup
from torchsig.data.sampling import MAX_FIT_SAMPLE_SIZE, FitSample, draw_fit_sample, interleave_strata
from torchsig.descriptors.base import Descriptor, fit_descriptor
from torchsig.errors import InputError
from torchsig.model.classifier import match_channels
from torchsig.model.defaults import DEFAULT_DESCRIPTOR
from torchsig.model.preprocess import DEFAULT_IMAGE_SIZE, Preprocess
from torchsig.model.preprocess_options import parse_nodata, parse_number_option
from torchsig.model.resizing import ResizeMode
from torchsig.types import Array

_NESTED_PREFIX = "descriptor__"


class _PicklableTensor:
    """Pickles a tensor without its address, so that clones have one hash and ``Pipeline(memory=…)`` reuses results."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    def __reduce__(self) -> tuple[Any, ...]:
        buffer = io.BytesIO()
        torch.save(self.tensor, buffer)
        return torch.load, (io.BytesIO(buffer.getvalue()),)


class DescriptorTransformer(TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Maps N images to a float32 array ``(N, features)``, as a step of a ``Pipeline``.

    ``X`` is one array ``(N, H, W)`` or ``(N, H, W, C)``, or a list, array or pandas column of paths, arrays, tensors
    or PIL images of any sizes. Images may have any numeric dtype, and from 1 to 64 channels. ``fit`` measures the
    intensity range. The descriptor's arguments are nested parameters, such as ``descriptor__sigma``.

    Args:
        descriptor: By default ``HybridDescriptor()``. ``fit`` modifies only a copy.
        image_size: Images are resized to the area of a square with this edge length.
        resize: ``whole``, ``crop``, ``pad`` or ``native``, as in ``Preprocess``.
        white_level: The value of white in images of more than 8 bits, instead of the range that ``fit`` measures.
        batch_size: The number of images in a batch.
        num_workers: The number of workers that read images. By default, one for each of PyTorch's threads.
        device: The device that runs the descriptor, such as ``cuda``.
        random_state: The seed of the sample on which the descriptor is fitted.
        channels: Selects channels by name or index, or assigns a name to every channel.
        nodata: The stored value of pixels that hold no measurement, or 'none' if a far value is a measurement.
        pixel_size: The edge length in meters to which pixels are resampled, or 'none' to ignore the files' pixel sizes.

    Attributes:
        descriptor_: The fitted copy of ``descriptor``.
        preprocess_: The size, channels and range to which images are converted.
    """

    def __init__(
        self,
        descriptor: Descriptor | None = None,
        image_size: int = DEFAULT_IMAGE_SIZE,
        resize: ResizeMode = "whole",
        white_level: float | None = None,
        batch_size: int = 64,
        num_workers: int | None = None,
        device: str | torch.device = "cpu",
        random_state: int = 0,
        channels: ChannelSpec | None = None,
        nodata: float | Literal["nan", "none"] | None = None,
        pixel_size: float | Literal["none"] | None = None,
    ) -> None:
        self.descriptor = descriptor
        self.image_size = image_size
        self.resize = resize
        self.white_level = white_level
        self.batch_size = batch_size
        self.num_workers = num_workers
        self.device = device
        self.random_state = random_state
        self.channels = channels
        self.nodata = nodata
        self.pixel_size = pixel_size

    def fit(self, X: Any, y: Any = None) -> Self:
        """Measure the channels and intensity range of ``X``, and fit an unfitted descriptor on at most 512 images.

        Args:
            X: N images.
            y: N labels. If the labels are classes, the sample of images is class-balanced.

        Returns:
            This transformer.
        """
        files = _list_images_with_warnings(X)
        if y is not None:
            check_explicit_order(files, "y")
        if y is not None and len(y) != len(files):
            raise InputError(f"X and y must have equal lengths, got {len(files)} and {len(y)}.")
        descriptor = copy.deepcopy(self._resolve_descriptor())
        pixel_size = parse_number_option("pixel_size", self.pixel_size)
        preprocess = Preprocess(
            self.image_size,
            "native" if descriptor.requires_native_size and self.resize == "whole" else self.resize,
            self.white_level,
            nodata=parse_nodata(self.nodata),
            pixel_size=pixel_size,
            allows_upsampling=isinstance(pixel_size, float),
        )
        preprocess = fit_preprocess(preprocess, files, self.channels, descriptor.uses_stored_values)
        preprocess = match_channels(descriptor, preprocess)
        descriptor.to(self.device).eval()
        if descriptor.needs_fit:
            has_classes = y is not None and type_of_target(y) in ("binary", "multiclass")
            strata = np.ravel(y) if has_classes else np.zeros(len(files))
            try:
                fit_descriptor(descriptor, *self._draw_sample(ImageDataset(files, preprocess), strata))
            except UnreadableImageError as error:
                raise InputError(f"Image {error.filename}: {error}") from error
        self.descriptor_ = descriptor
        self.preprocess_ = preprocess
        return self

    def transform(self, X: Any) -> Array:
        """Compute the features of each image. An unreadable image raises ``InputError`` with its name.

        Args:
            X: N images.

        Returns:
            ``(N, features)`` as float32, in the order of ``X``.
        """
        check_is_fitted(self)
        files = _list_images_with_warnings(X)
        images = ImageDataset(files, adapt_preprocess(self.preprocess_, files, self.white_level))
        loader = BatchLoader(self.batch_size, self.num_workers, ProcessGroup(torch.device(self.device)))
        (rows,) = compute_rows(self.descriptor_, self.descriptor_.feature_names, images, [range(len(images))], loader)
        if rows.failures:
            index = min(rows.failures)
            raise InputError(f"Image {files[index].name}: {rows.failures[index]}")
        return rows.values

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """Return the column names of the output of ``transform``.

        Args:
            input_features: Unused.

        Returns:
            The descriptor's ``feature_names``, as an array ``(features,)``.
        """
        check_is_fitted(self)
        return np.array(self.descriptor_.feature_names, dtype=object)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        params: dict[str, Any] = super().get_params(deep)
        if deep and isinstance(self.descriptor, Descriptor | None):
            params |= {_NESTED_PREFIX + name: value for name, value in self._resolve_descriptor().options.items()}
        return params

    def set_params(self, **params: Any) -> Self:
        super().set_params(**{name: value for name, value in params.items() if not name.startswith(_NESTED_PREFIX)})
        descriptor_options = {
            name.removeprefix(_NESTED_PREFIX): value
            for name, value in params.items()
            if name.startswith(_NESTED_PREFIX)
        }
        if not descriptor_options:
            return self
        descriptor = self._resolve_descriptor()
        if unknown_names := sorted(descriptor_options.keys() - descriptor.options.keys()):
            raise InputError(
                f"{type(descriptor).__name__} has no parameter {unknown_names[0]!r}. "
                f"Valid parameters: {list(descriptor.options)}."
            )
        if descriptor.options | descriptor_options != descriptor.options:
            self.descriptor = type(descriptor)(**descriptor.options | descriptor_options)
        return self

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        modules = [value for value in state.values() if isinstance(value, torch.nn.Module)]
        tensors = [tensor for module in modules for tensor in (*module.parameters(), *module.buffers())]
        return copy.deepcopy(state, {id(tensor): _PicklableTensor(tensor) for tensor in tensors})

    def __setstate__(self, state: dict[str, Any]) -> None:
        # `copy.copy` passes the state without pickling it, and a deep copy converts each wrapper back to a tensor.
        super().__setstate__(copy.deepcopy(state))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = False
        tags.input_tags.three_d_array = True
        tags.input_tags.string = True
        tags.transformer_tags.preserves_dtype = []
        return tags

    def _draw_sample(self, images: ImageDataset, strata: Array) -> FitSample:
        indices = np.arange(len(images))
        sampled_indices = interleave_strata(indices, strata, self.random_state)[:MAX_FIT_SAMPLE_SIZE]
        images.has_masks = any(images[index].region_mask is not None for index in sampled_indices.tolist())
        return draw_fit_sample(images, indices, strata, self.random_state)

    def _resolve_descriptor(self) -> Descriptor:
        if not isinstance(self.descriptor, Descriptor | None):
            raise InputError(
                "descriptor must be a Descriptor instance, such as torchsig.HermiteSignature(), "
                f"got {self.descriptor!r}."
            )
        return DEFAULT_DESCRIPTOR() if self.descriptor is None else self.descriptor


def _list_images_with_warnings(images: Any) -> list[ImageFile]:
    files = list_images(images)
    for note in get_listing_notes(files):
        warnings.warn(note, stacklevel=3)
    return files
