"""Placing a mask or label image on the pixel grid of its image, by the orientation or georeference of both files."""

from typing import NamedTuple

import numpy as np

from torchsig.data.decode import UnreadableImageError
from torchsig.data.decode.decoded_image import DecodedImage, Georeference, orient_array
from torchsig.option_names import format_option
from torchsig.types import Array


class AlignedLabels(NamedTuple):
    """The ``(H, W)`` ``values`` on the image's grid, and a ``note`` on any transformation that was applied."""

    values: Array
    note: str | None = None


def align_labels(
    labels: Array, mask_image: DecodedImage, image: DecodedImage, mask_orientation: str | None
) -> AlignedLabels:
    """Return ``labels``, which were read from ``mask_image``, on the pixel grid of ``image``."""
    height, width = image.samples.shape[:2]
    aligned_labels = AlignedLabels(labels)
    if mask_image.georeference and image.georeference:
        if mask_image.georeference != image.georeference or labels.shape != (height, width):
            aligned_labels = _reproject_labels(labels, mask_image.georeference, image.georeference, (height, width))
    elif mask_image.orientation is None and image.orientation not in (None, 1):
        aligned_labels = _resolve_orientation(labels, image, mask_orientation)
    if aligned_labels.values.shape != (height, width):
        mask_height, mask_width = aligned_labels.values.shape
        raise UnreadableImageError(f"the size {mask_width}×{mask_height} differs from the image size {width}×{height}")
    return aligned_labels


def _resolve_orientation(labels: Array, image: DecodedImage, mask_orientation: str | None) -> AlignedLabels:
    """Decide whether ``labels``, which have no EXIF tag, match ``image`` as it is displayed or as it is stored."""
    oriented_labels = np.ascontiguousarray(orient_array(labels, image.orientation))
    if mask_orientation is not None:
        return AlignedLabels(oriented_labels if mask_orientation == "stored" else labels)
    if oriented_labels.shape != image.samples.shape[:2] or np.array_equal(oriented_labels, labels):
        return AlignedLabels(labels)
    if oriented_labels.shape != labels.shape:
        return AlignedLabels(oriented_labels, "Masks rotated by the EXIF orientation of their images")
    raise UnreadableImageError(
        f"the image has the EXIF orientation {image.orientation} and the mask has none; pass "
        f"{format_option('data.mask_orientation', 'displayed')} if the mask matches the image in a viewer, or "
        f"{format_option('data.mask_orientation', 'stored')} if it matches the stored pixels"
    )


def _reproject_labels(
    labels: Array, source: Georeference, target: Georeference, shape: tuple[int, int]
) -> AlignedLabels:
    """Resample ``labels`` to ``target`` by nearest neighbor. Pixels beyond their extent become background."""
    from rasterio import Affine, warp

    # A file without a CRS has that of the other file. If neither has one, any common CRS gives the same result.
    default_crs = source.crs or target.crs or "EPSG:3857"
    distinct_labels, label_indices = np.unique(labels, return_inverse=True)
    # GDAL resamples in float64, which cannot hold every id. The index 0 is reserved for pixels beyond the extent.
    resampled_indices = np.zeros(shape, np.int32)
    warp.reproject(
        label_indices.astype(np.int32) + 1,
        resampled_indices,
        src_transform=Affine(*source.transform),
        src_crs=source.crs or default_crs,
        dst_transform=Affine(*target.transform),
        dst_crs=target.crs or default_crs,
        resampling=warp.Resampling.nearest,
    )
    resampled_labels = np.insert(distinct_labels, 0, 0)[resampled_indices]
    if labels.any() and not resampled_labels.any():
        raise UnreadableImageError("the georeference of the mask places every region outside the image")
    if np.array_equal(resampled_labels, labels):
        return AlignedLabels(labels)
    return AlignedLabels(resampled_labels, "Masks resampled from their georeference to that of their images")
