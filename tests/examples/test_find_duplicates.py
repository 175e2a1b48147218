import numpy as np
from PIL import Image
from skimage import data

from benchmarks import scenes
from examples.find_duplicates import main


def test_find_duplicates_pairs_each_duplicate_only_with_its_original(tmp_path, capsys):
    directory = tmp_path / "images"
    directory.mkdir()
    image_names = ("astronaut", "chelsea", "coffee", "immunohistochemistry", "camera", "rocket", "brick", "gravel")
    originals = {image_name: Image.fromarray(getattr(data, image_name)()) for image_name in image_names}
    disks = [scenes.mask_to_disk(data.immunohistochemistry()[top : top + 120, :120], 255) for top in (0, 200)]
    for index, disk in enumerate(disks):
        originals[f"disk{index}"] = Image.fromarray(scenes.render_scene(disk, 300, 255))
    duplicates = {
        "astronaut": originals["astronaut"].rotate(40, Image.Resampling.BICUBIC),
        "chelsea": originals["chelsea"].rotate(-25, Image.Resampling.BICUBIC, expand=True).reduce(2),
        "coffee": originals["coffee"].rotate(140, Image.Resampling.BICUBIC, expand=True, fillcolor="white"),
        "immunohistochemistry": originals["immunohistochemistry"].rotate(90).resize((200, 200)),
        "camera": originals["camera"].resize((800, 800)),
        "disk0": Image.fromarray(scenes.render_scene(disks[0], 300, 255, angle=70, scale=1.5, shift=(40, -30))),
    }
    for image_name, image in originals.items():
        image.save(directory / f"{image_name}.png", compress_level=1)
    for image_name, image in duplicates.items():
        image.save(directory / f"{image_name}_duplicate.jpg", quality=90)
    (directory / "identical.png").write_bytes((directory / "brick.png").read_bytes())
    (directory / "corrupt.jpg").write_bytes(b"not an image")

    pairs = main(directory, figure_path=tmp_path / "pairs.png")

    expected_pairs = {(image_name, f"{image_name}_duplicate") for image_name in duplicates} | {("brick", "identical")}
    assert {(pair.first_path.stem, pair.second_path.stem) for pair in pairs} == expected_pairs
    assert "corrupt.jpg" in capsys.readouterr().err
    assert np.array(Image.open(tmp_path / "pairs.png")).shape == (264, 132 * len(expected_pairs), 3)
