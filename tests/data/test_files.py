import os
from pathlib import Path

import pytest

from torchsig.data.files import check_explicit_order, find_images, get_listing_notes
from torchsig.errors import InputError


def create_empty_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def find_image_names(root):
    return [file.name for file in find_images(root)]


def test_find_images_returns_sorted_relative_names(tmp_path):
    create_empty_files(tmp_path, "b/2.JPG", "a/nested/1.tiff", "c.webp")
    files = find_images(tmp_path)
    assert [file.name for file in files] == ["a/nested/1.tiff", "b/2.JPG", "c.webp"]
    assert [file.path for file in files] == [tmp_path / file.name for file in files]


def test_find_images_ignores_hidden_system_and_non_image_files(tmp_path):
    hidden_names = [".DS_Store", "a/._x.jpg", ".ipynb_checkpoints/x.png"]
    create_empty_files(tmp_path, "a/x.jpg", *hidden_names, "a/Thumbs.db", "LICENSE", "__MACOSX/a/x.jpg", "png")
    assert find_image_names(tmp_path) == ["a/x.jpg"]


def test_find_images_ignores_npy_files_next_to_other_images(tmp_path):
    create_empty_files(tmp_path, "features.npy", "cells/a.png", "cells/a_seg.npy", "stacks/b.npy")
    assert find_image_names(tmp_path) == ["cells/a.png", "stacks/b.npy"]


def test_find_images_follows_symlinks_and_skips_cycles(tmp_path):
    create_empty_files(tmp_path, "root/a/1.png", "external/2.png")
    (tmp_path / "root/b").symlink_to(tmp_path / "external")
    (tmp_path / "root/a/cycle").symlink_to(tmp_path / "root")
    (tmp_path / "root/a/broken.png").symlink_to(tmp_path / "missing.png")
    (tmp_path / "root/self_link").symlink_to(tmp_path / "root/self_link")
    assert find_image_names(tmp_path / "root") == ["a/1.png", "a/broken.png", "b/2.png"]


def test_find_images_lists_unsupported_file_unless_readable_file_has_same_stem(tmp_path):
    create_empty_files(tmp_path, "a.jpg", "a.CR2", "b.heic")
    assert find_image_names(tmp_path) == ["a.jpg", "b.heic"]


def test_find_images_suggests_conversion_if_all_formats_are_unsupported(tmp_path):
    create_empty_files(tmp_path, "scan.dcm")
    with pytest.raises(InputError, match=r"Convert .* scan\.dcm"):
        find_images(tmp_path)


def test_find_images_accepts_a_file_or_a_list_of_paths(tmp_path, monkeypatch):
    create_empty_files(tmp_path, "a/1.png", "b/1.png", "b/2.png")
    monkeypatch.chdir(tmp_path)
    assert find_image_names(Path("a/1.png")) == ["1.png"]
    assert find_image_names([Path("b")]) == ["1.png", "2.png"]
    assert find_image_names([Path("b"), Path("a/1.png"), Path("b/2.png")]) == ["b/1.png", "b/2.png", "a/1.png"]


@pytest.mark.parametrize(("list_name", "working_directory"), [("list.txt", "a"), ("lists/list.txt", ".")])
def test_list_file_paths_are_relative_to_its_directory_or_the_working_directory(
    tmp_path, monkeypatch, list_name, working_directory
):
    create_empty_files(tmp_path, "a/1.png", "b/2.png", list_name)
    (tmp_path / list_name).write_text('b\\2.png\r\n\r\n "a/1.png" \r\nmissing.png\r\n', encoding="utf-16")
    monkeypatch.chdir(tmp_path / working_directory)
    exists_by_name = {file.name: file.path.exists() for file in find_images(tmp_path / list_name)}
    assert exists_by_name == {"a/1.png": True, "b/2.png": True, "missing.png": False}


def test_listing_notes_name_each_excluded_file(tmp_path):
    create_empty_files(tmp_path, "a.jpg", "a.CR2", "features.npy", ".hidden.jpg", "README.md")
    assert get_listing_notes(find_images(tmp_path)) == [
        "Unsupported files beside a readable image of the same name, excluded (1): a.CR2.",
        "Arrays beside images in other formats, excluded (1): features.npy.",
    ]


def test_list_file_defines_the_order(tmp_path):
    create_empty_files(tmp_path, "10.png", "9.png")
    (tmp_path / "list.txt").write_text("9.png\n\n10.png\n")
    files = find_images(tmp_path / "list.txt")
    check_explicit_order(files, "labels")
    assert [file.name for file in files] == ["9.png", "10.png"]


@pytest.mark.parametrize(
    ("root", "cause"),
    [
        (["a"], "directory a have no defined order"),
        (["b.png", "a"], "directory a have no defined order"),
        (["directories.txt"], "directory a have no defined order"),
        (["repeated.txt"], "b.png is listed more than once"),
    ],
)
def test_check_explicit_order_rejects_an_ambiguous_order(tmp_path, monkeypatch, root, cause):
    create_empty_files(tmp_path, "a/1.png", "a/2.png", "b.png")
    (tmp_path / "directories.txt").write_text("b.png\na")
    (tmp_path / "repeated.txt").write_text("b.png\na/1.png\nb.png")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=f"labels .* {cause}"):
        check_explicit_order(find_images(root), "labels")


def test_find_images_escapes_invalid_utf8_in_names(tmp_path):
    create_empty_files(tmp_path, os.fsdecode(b"caf\xe9.png"))
    [file] = find_images(tmp_path)
    assert file.name == "caf\\xe9.png"
    assert file.path.exists()


@pytest.mark.parametrize(
    ("root", "message"),
    [("missing", "No such file or directory: .*missing"), (".", "contains no images"), ("list.txt", "None of")],
)
def test_find_images_rejects_a_root_without_images(tmp_path, root, message):
    (tmp_path / "list.txt").write_text("missing.png")
    with pytest.raises(InputError, match=message):
        find_images(tmp_path / root)
