"""Writers of archives and Parquet files of images."""

import io
import json
import tarfile
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
from PIL import Image

from tests.support import GRAY_LEVELS, make_noise_image


def encode_image(pixels, image_format="PNG"):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, image_format)
    return stream.getvalue()


def make_class_images(images_per_class=4, seed=0, size=(16, 16)):
    """Return the PNG bytes of noise images by name, such as ``dark/0.png``."""
    return {
        f"{class_name}/{index}.png": encode_image(make_noise_image(gray_level, [seed, gray_level, index], size))
        for class_name, gray_level in GRAY_LEVELS.items()
        for index in range(images_per_class)
    }


def write_directory(directory, contents):
    for name, content in contents.items():
        path = Path(directory, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return str(directory)


def write_tar(path, contents, mode="w"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode) as archive:
        for name, content in contents.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return str(path)


def write_zip(path, contents):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in contents.items():
            archive.writestr(name, content)
    return str(path)


def write_hugging_face_parquet(path, contents, **columns):
    """Write the column ``image`` of structs, and the class directory of each name as the ``ClassLabel`` ``label``."""
    class_names = list(GRAY_LEVELS)
    table = pa.table(
        {
            "image": [{"bytes": content, "path": name} for name, content in contents.items()],
            "label": [class_names.index(name.partition("/")[0]) for name in contents],
            **columns,
        }
    )
    features = {"image": {"_type": "Image"}, "label": {"_type": "ClassLabel", "names": class_names}}
    table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    pyarrow.parquet.write_table(table, path, row_group_size=5)
    return str(path)
