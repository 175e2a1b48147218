"""Reading a mask as a boolean array, or a label image as an array of integer object ids."""

from typing import NamedTuple

from torchsig.data.decode import UnreadableImageError, decode_stored_samples
from torchsig.data.decode.decoded_image import DecodedImage
from torchsig.data.files import ImageFile
from torchsig.data.images.mask_alignment import align_labels
from torchsig.data.images.mask_binarization import binarize_mask
from torchsig.data.images.mask_planes import MaskPlane
from torchsig.data.images.object_ids import read_object_ids
from torchsig.data.images.snapshots import prefix_errors
from torchsig.model.preprocess import Preprocess
from torchsig.option_names import format_option
from torchsig.types import Array


class RegionLabels(NamedTuple):
    """The ``(H, W)`` booleans or object ids in ``values``, and ``notes`` on how the file was interpreted."""

    values: Array
    notes: list[str]


def read_region_labels(file: ImageFile, image: DecodedImage, preprocess: Preprocess) -> RegionLabels:
    """Read ``file.mask`` on the pixel grid of ``image``, as object ids or as a mask by ``preprocess.regions``."""
    has_objects = preprocess.regions == "objects"
    if file.mask is None:
        raise UnreadableImageError(f"the image has no {'label image' if has_objects else 'mask'}")
    with prefix_errors(file.mask.name):
        plane = MaskPlane.from_decoded_image(decode_stored_samples(file.mask.source))
        values, value_note = read_object_ids(plane, preprocess) if has_objects else _read_mask(plane, preprocess)
        values, alignment_note = align_labels(values, plane.image, image, preprocess.mask_orientation)
    return RegionLabels(values, [note for note in (value_note, alignment_note) if note])


def _read_mask(plane: MaskPlane, preprocess: Preprocess) -> tuple[Array, str | None]:
    """Return the pixels that are inside, and a note if the threshold was inferred."""
    mask = binarize_mask(plane, preprocess)
    has_option = preprocess.mask_value is not None or preprocess.mask_threshold is not None
    if mask.any():
        is_thresholded = not has_option and plane.is_continuous
        return mask, "Masks with continuous values, thresholded at half of their range" if is_thresholded else None
    if not plane.values.any():
        raise UnreadableImageError("the mask is empty: no value is greater than 0")
    raise UnreadableImageError(
        f"the mask is empty: it has {plane.format_values()}, and none is inside; "
        f"{format_option('data.mask_value')} or {format_option('data.mask_threshold')} selects the inside values"
    )
