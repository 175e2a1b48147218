"""Every kind of source lists the names and the bytes of the images that were written to it."""

import io
import os
import pickle
import tarfile
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import pytest
import tifffile

from tests.storage_support import (
    encode_image,
    make_class_images,
    write_directory,
    write_hugging_face_parquet,
    write_tar,
    write_zip,
)
from torchsig import InputError
from torchsig.data.decode import UnreadableImageError, decode_samples
from torchsig.data.files import find_images, get_declared_table, get_listing_notes, list_container, search_roots
from torchsig.data.images.pairing import pair_masks
from torchsig.data.images.sources import list_images
from torchsig.data.storage import archives, paths
from torchsig.data.storage.paths import get_path_version
from torchsig.data.tables.layout import parse_directory_layout
from torchsig.data.tables.reader import read_sample_table

IMAGES = make_class_images()
CLASS_NAMES = [name.partition("/")[0] for name in IMAGES]
IGNORED_FILES = {"notes.txt": b"text", ".hidden/0.png": b"", "__MACOSX/dark/._0.png": b""}


def write_manifest(name, write_frame):
    write_directory("data", IMAGES)
    write_frame(pd.DataFrame({"id": range(len(IMAGES)), "file": list(IMAGES)}), f"data/{name}")
    return f"data/{name}"


def write_binary_parquet():
    pd.DataFrame({"name": list(IMAGES), "content": list(IMAGES.values())}).to_parquet("binary.parquet")
    return "binary.parquet"


WRITERS = {
    "directory": lambda: write_directory("data", IMAGES | IGNORED_FILES),
    "glob": lambda: write_directory("data", IMAGES | IGNORED_FILES) + "/**/*.png",
    "glob of directories": lambda: write_directory("data", IMAGES | IGNORED_FILES) + "/*",
    "tar": lambda: write_tar("a.tar", {f"./{name}": IMAGES[name] for name in reversed(IMAGES)} | IGNORED_FILES),
    "tar.gz": lambda: write_tar("a.tar.gz", IMAGES, "w:gz"),
    "tar.zst": lambda: write_tar("a.tar.zst", IMAGES, "w:zst"),
    "zip": lambda: write_zip("a.ZIP", IMAGES | IGNORED_FILES),
    "struct parquet": lambda: write_hugging_face_parquet("a.parquet", IMAGES),
    "binary parquet": write_binary_parquet,
    "csv": lambda: write_manifest("list.csv", lambda frame, path: frame.to_csv(path, sep=";", index=False)),
    "headerless csv": lambda: write_manifest("list.csv", lambda frame, path: frame.to_csv(path, header=False)),
    "parquet manifest": lambda: write_manifest("list.parquet", pd.DataFrame.to_parquet),
    "txt": lambda: write_manifest("list.txt", lambda frame, path: Path(path).write_text("\n".join(frame.file))),
}


def upload_working_directory():
    for path in Path().rglob("*"):
        if path.is_file():
            fsspec.filesystem("memory").pipe_file(f"/bucket/{path.as_posix()}", path.read_bytes())
            path.unlink()


def read_contents(files):
    """Return the name and the bytes of each of ``files``, as a worker process would read them."""
    return [(file.name, file.path.read_bytes()) for file in pickle.loads(pickle.dumps(files))]


@pytest.mark.parametrize("location", ["local", "memory", "file"])
@pytest.mark.parametrize("source_kind", WRITERS)
def test_source_lists_names_and_bytes(source_kind, location, monkeypatch):
    # With blocks smaller than two images, members span several blocks.
    monkeypatch.setattr(paths, "_REMOTE_BLOCK_BYTES", 1000)
    root = WRITERS[source_kind]()
    if location == "memory":
        upload_working_directory()
        root = f"memory://bucket/{root}"
    elif location == "file":
        root = f"file://{Path.cwd()}/{root}"
    assert read_contents(list_images(root)) == list(IMAGES.items())


@pytest.mark.parametrize("root", ["shards", "shards/*.tar", "shards/part-{08..09}.tar", "memory://bucket/shards"])
def test_names_of_several_archives_start_with_archive_name(root):
    for index in (8, 9):
        write_tar(f"shards/part-{index:02}.tar", make_class_images(1, seed=index))
    pd.DataFrame({"url": ["metadata.png"]}).to_parquet("shards/part-08.parquet")
    if root.startswith("memory"):
        upload_working_directory()
    assert read_contents(list_images(root)) == [
        (f"part-{index:02}.tar/{name}", content)
        for index in (8, 9)
        for name, content in make_class_images(1, seed=index).items()
    ]


def test_directory_of_images_excludes_archives_with_note():
    write_directory("data", IMAGES)
    write_zip("data/original.zip", IMAGES)
    files = find_images("data")
    assert [file.name for file in files] == list(IMAGES)
    assert "original.zip" in get_listing_notes(files)[0]


def test_existing_name_with_wildcard_is_not_a_pattern():
    assert len(find_images(write_directory("plate[1]", IMAGES))) == len(IMAGES)


def test_archive_excludes_masks():
    mask = encode_image(np.tri(16, dtype=np.uint8) * 255)
    files = find_images(write_zip("a.zip", {"0.png": IMAGES["dark/0.png"], "0_mask.png": mask}))
    assert [file.name for file in files] == ["0.png"]


def test_tar_resolves_links():
    write_directory("data", {"a.png": IMAGES["dark/0.png"]})
    os.link("data/a.png", "data/b.png")
    Path("data/c.png").symlink_to("a.png")
    with tarfile.open("a.tar", "w") as archive:
        archive.add("data")
    assert read_contents(find_images("a.tar")) == [(f"data/{stem}.png", IMAGES["dark/0.png"]) for stem in "abc"]


def write_webdataset():
    members = {}
    for index, (content, class_name) in enumerate(zip(IMAGES.values(), CLASS_NAMES, strict=True)):
        members |= {f"{index:03}.rgb.png": content, f"{index:03}.cls": f"{class_name}\n".encode()}
    items = list(members.items())
    write_tar("shards/0.tar", dict(items[:10]))
    write_tar("shards/1.tar", dict(items[10:]))
    return "shards/*.tar"


def write_unnamed_parquet():
    images = [{"bytes": content, "path": None} for content in IMAGES.values()]
    pd.DataFrame({"image": images, "label": CLASS_NAMES}).to_parquet("a.parquet")
    return "a.parquet"


def write_labeled_manifest():
    write_directory("data", {f"{index}.png": content for index, content in enumerate(IMAGES.values())})
    names = [f"data/{index}.png" for index in range(len(IMAGES))]
    pd.DataFrame({"location": names, "label": CLASS_NAMES}).to_csv("list.csv", index=False)
    return "list.csv"


@pytest.mark.parametrize(
    "write_source",
    [write_webdataset, write_unnamed_parquet, write_labeled_manifest, WRITERS["struct parquet"], WRITERS["zip"]],
)
def test_source_declares_labels(write_source):
    assert read_sample_table(find_images(write_source())).targets == CLASS_NAMES


@pytest.mark.parametrize(
    ("directories", "expected_splits", "expected_classes"),
    [
        (["train-000.tar", "train-001.tar", "val-000.tar"], ["train", "train", "val"], ["", "", ""]),
        (["train0.tar/a", "train1.tar/b", "test0.tar/a"], ["train", "train", "test"], ["a", "b", "a"]),
        (["data/train-0-of-2-ab.parquet", "data/test-0-of-1-cd.parquet"], ["train", "test"], ["", ""]),
        (["part1.zip/a", "part1.zip/b", "part2.zip/a", "part2.zip/b"], [""] * 4, ["a", "b", "a", "b"]),
        (["n01.tar", "n02.tar.gz"], ["", ""], ["n01", "n02"]),
        (["000.tar", "001.tar"], ["", ""], ["", ""]),
    ],
)
def test_shard_numbers_are_neither_splits_nor_classes(directories, expected_splits, expected_classes):
    layout = parse_directory_layout([f"{directory}/0.png" for directory in directories])
    assert layout.splits == expected_splits
    assert layout.list_classes() == expected_classes


def test_masks_and_labels_may_be_remote_or_archived():
    masks = {name: encode_image(np.tri(16, k=index, dtype=np.uint8) * 255) for index, name in enumerate(IMAGES)}
    write_directory("images", IMAGES)
    write_zip("masks.zip", masks)
    pd.DataFrame({"image": list(IMAGES), "label": CLASS_NAMES[::-1]}).to_csv("labels.csv", index=False)
    upload_working_directory()
    files = pair_masks(find_images("memory://bucket/images"), "memory://bucket/masks.zip", "masks")
    assert [file.mask.path.read_bytes() for file in files] == list(masks.values())
    assert read_sample_table(files, "memory://bucket/labels.csv").targets == CLASS_NAMES[::-1]


def test_parquet_columns_declare_groups():
    patient_ids = [f"p{index // 2}" for index in range(len(IMAGES))]
    files = find_images(write_hugging_face_parquet("a.parquet", IMAGES, patient_id=patient_ids))
    assert get_declared_table(files).patient_id.tolist() == patient_ids
    assert len(set(read_sample_table(files).group_ids)) == len(set(patient_ids))


@pytest.mark.parametrize("file_name", ["list.csv", "bytes.parquet"])
def test_table_with_two_image_columns_requires_image_column(file_name):
    write_directory(".", {"a.png": b"first", "b.png": b"second"})
    pd.DataFrame({"left": ["a.png"], "right": ["b.png"]}).to_csv("list.csv", index=False)
    pd.DataFrame({"left": [b"first"], "right": [b"second"]}).to_parquet("bytes.parquet")
    with pytest.raises(InputError, match=r"left, right\. Set image_column"):
        find_images(file_name)
    (file,) = find_images(file_name, image_column="right")
    assert file.path.read_bytes() == b"second"


@pytest.mark.parametrize("retained_bytes", [1536 * 2, 1536 * 2 + 100, 1536 * 2 + 600])
def test_truncated_tar_is_reported_with_its_readable_members(retained_bytes):
    """Each member has a header of 512 bytes and 1,024 bytes of padded content."""
    path = Path(write_tar("a.tar", IMAGES))
    path.write_bytes(path.read_bytes()[:retained_bytes])
    _, (container,) = search_roots("a.tar", None)
    files, failures = list_container(container, None)
    assert read_contents(files[:2]) == list(IMAGES.items())[:2]
    assert "truncated" in failures["a.tar"]
    with pytest.raises(InputError, match=r"a\.tar \(the archive is truncated"):
        find_images("a.tar")


@pytest.mark.parametrize("file_name", ["a.tar", "a.tar.gz", "a.zip", "a.parquet"])
def test_corrupt_container_is_named(file_name):
    Path(file_name).write_bytes(b"corrupt" * 100)
    with pytest.raises(InputError, match=f"Cannot read {file_name}"):
        find_images(file_name)


@pytest.mark.parametrize("source_kind", ["tar", "zip"])
def test_oversized_member_is_unreadable(source_kind, monkeypatch):
    monkeypatch.setattr(archives, "MAX_MEMBER_BYTES", 100)
    with pytest.raises(UnreadableImageError, match="exceeds the limit"):
        read_contents(find_images(WRITERS[source_kind]()))


def test_oversized_compressed_tar_is_rejected(monkeypatch):
    monkeypatch.setattr(archives, "MAX_BLOCK_BYTES", 1000)
    with pytest.raises(InputError, match="exceeds the limit"):
        find_images(WRITERS["tar.gz"]())


def test_member_of_replaced_tar_is_unreadable():
    files = find_images(write_tar("a.tar", IMAGES))
    write_tar("a.tar", make_class_images(9))
    with pytest.raises(UnreadableImageError, match="changed during the run"):
        read_contents(files)


@pytest.mark.parametrize("source_kind", ["directory", "zip", "url", "url pattern"])
def test_tiff_sidecar_is_decoded_and_versioned(source_kind):
    stream = io.BytesIO()
    tifffile.imwrite(stream, np.arange(64, dtype=np.uint16).reshape(8, 8))
    versions = set()
    for nodata in (3, 10):
        sidecar = (
            f'<PAMDataset><PAMRasterBand band="1"><NoDataValue>{nodata}</NoDataValue></PAMRasterBand></PAMDataset>'
        )
        contents = {"a.tif": stream.getvalue(), "a.tif.aux.xml": sidecar.encode()}
        root = write_zip("a.zip", contents) if source_kind == "zip" else write_directory("data", contents)
        if source_kind.startswith("url"):
            upload_working_directory()
            root = "memory://bucket/data" + ("/*.tif" if source_kind == "url pattern" else "")
        (file,) = pickle.loads(pickle.dumps(find_images(root)))
        assert np.flatnonzero(~decode_samples(file.source).valid_mask).tolist() == [nodata]
        versions.add(get_path_version(file.path))
    assert len(versions) == 2 or versions == {""}


def test_urls_that_differ_only_in_query_have_distinct_names():
    names = [file.name for file in list_images([f"memory://bucket/a.png?id={index}" for index in range(2)])]
    assert len(set(names)) == 2
    assert "id=" not in "".join(names)
