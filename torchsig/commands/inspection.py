"""The command ``inspect``."""

from pathlib import Path
from typing import Literal

from torchsig.data.decode import UnreadableImageError
from torchsig.data.images.channel_files import resolve_image_file
from torchsig.data.images.options import ImageOptions
from torchsig.data.images.regions import open_image_dataset
from torchsig.data.images.source_image import SourceImage
from torchsig.data.storage.paths import create_path
from torchsig.errors import InputError
from torchsig.model.checkpoint import load
from torchsig.model.preprocess import Preprocess
from torchsig.model.preprocess_options import MaskOrientation, ObjectIds, parse_nodata, parse_number_option
from torchsig.option_names import format_option
from torchsig.outputs.paths import check_not_inputs, parse_output_file

# The image size of the overview of the transforms, which is drawn when there is no model.
OVERVIEW_IMAGE_SIZE = 320


def inspect_image(
    image: str,
    ckpt_path: str | None = None,
    output: str = "stages.png",
    white_level: float | None = None,
    channels: str | None = None,
    channel_pattern: str | None = None,
    masks: str | None = None,
    objects: str | None = None,
    tile: int | None = None,
    region: int | list[int] | None = None,
    nodata: float | Literal["nan", "none"] | None = None,
    pixel_size: float | Literal["none"] | None = None,
    mask_value: int | list[int] | None = None,
    mask_threshold: float | None = None,
    mask_orientation: MaskOrientation | None = None,
    object_ids: ObjectIds | None = None,
) -> None:
    """Draw a model's input, stages and evidence for one image, or without a model an overview of the transforms.

    Options also accept the prefix used by the other commands, as in --data.masks.

    Args:
        image: The image file, or the file of one of its channels.
        ckpt_path: The model's checkpoint.
        output: A .png, .jpg, .pdf or .svg file.
        white_level: The value of white, if the image has more than 8 bits.
        channels: Selects or names channels, separated by commas.
        channel_pattern: Extracts the channel from a file name, for images stored as one file per channel.
        masks: The mask of the image, or a directory of masks.
        objects: The label image of the objects, or a directory of label images.
        tile: The tile size in pixels, if the model does not define a tile size.
        region: The id of the object to draw, or the [x,y] of the tile. By default, the most confident of the rarest
            class.
        nodata: The stored value of pixels that hold no measurement, or 'none' if a far value is a measurement.
        pixel_size: The edge length of the image's pixels in meters, or 'none' to ignore it.
        mask_value: The stored value, or a list of values, that is inside a mask with several classes.
        mask_threshold: The stored value above which a mask's pixel is inside its region.
        mask_orientation: Whether a mask without an EXIF orientation matches its image as 'displayed' or as 'stored'.
        object_ids: Whether an object is a 'stored' value of the label image, or a 'connected' area of one value.
    """
    from torchsig.evaluation.inspection.figures import draw_prediction, draw_regions, draw_transform_overview
    from torchsig.evaluation.inspection.saving import FIGURE_SUFFIXES

    image_path = create_path(image)
    output_path = parse_output_file(output, FIGURE_SUFFIXES)
    if not image_path.is_file():
        raise InputError(f"No such image file: {image_path}")
    if masks and objects:
        raise InputError(f"{format_option('data.masks')} and {format_option('data.objects')} are mutually exclusive.")
    if (masks or objects or tile) and not ckpt_path:
        raise InputError(
            f"{format_option('data.masks')}, {format_option('data.objects')} and {format_option('data.tile')} require "
            f"{format_option('ckpt_path')}."
        )
    model = load(ckpt_path) if ckpt_path else None

    regions: Literal["masks", "objects"] | None = None
    if masks or objects:
        regions = "masks" if masks else "objects"
    requested_preprocess = Preprocess() if model else Preprocess(OVERVIEW_IMAGE_SIZE)
    requested_preprocess = requested_preprocess.replace(
        white_level=white_level,
        channel_pattern=channel_pattern,
        regions=regions,
        tile=tile,
        nodata=parse_nodata(nodata),
        pixel_size=parse_number_option("pixel_size", pixel_size),
        mask_value=[mask_value] if isinstance(mask_value, int) else mask_value,
        mask_threshold=mask_threshold,
        mask_orientation=mask_orientation,
        object_ids=object_ids,
    )
    model_pattern = model.preprocess.channel_pattern if model else None
    channel_files = resolve_image_file(image_path, channel_pattern or model_pattern).channel_files
    root = list(channel_files.values()) if channel_files else [image_path]
    image_options = ImageOptions(root, requested_preprocess, channels, masks or objects)
    files = image_options.list_files(model)
    checkpoint_paths = [Path(ckpt_path).expanduser()] if ckpt_path else []
    check_not_inputs([output_path], files[0].paths_with_mask + checkpoint_paths)
    preprocess = image_options.resolve_preprocess(files, model)
    if region is not None and not preprocess.cuts_frames:
        raise InputError(
            f"{format_option('region')} requires {format_option('data.objects')} or {format_option('data.tile')}, got "
            f"{format_option('region', region)} without either."
        )
    try:
        if model is None:
            descriptor_input = open_image_dataset(files, preprocess)[0]
            draw_transform_overview(descriptor_input.image, preprocess.channels, output_path)
        elif preprocess.cuts_frames:
            draw_regions(model, SourceImage.read_file(files[0], preprocess, check_range=True), region, output_path)
        else:
            pixels, region_mask = open_image_dataset(files, preprocess, check_range=True)[0]
            draw_prediction(model, pixels, region_mask, output_path)
    except UnreadableImageError as error:
        raise InputError(f"Cannot read {image_path}: {error}") from error
    print(f"Wrote {output_path}")
