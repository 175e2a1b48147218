import numpy as np
import pandas as pd
from PIL import Image
from skimage import draw, io

from examples.cell_table import main


def test_cell_table_has_one_row_per_nucleus_with_features_of_its_image(tmp_path):
    centers_by_image = {"a": [(15, 15), (15, 29), (45, 40)], "b": [(30, 20)]}
    for image_name, centers in centers_by_image.items():
        nuclear_stain = np.zeros((64, 64), np.uint8)
        for center in centers:
            nuclear_stain[draw.disk(center, 8)] = 200
        constant_stain = np.full_like(nuclear_stain, 80 * len(centers))
        io.imsave(tmp_path / f"{image_name}_d0.png", nuclear_stain, check_contrast=False)
        io.imsave(tmp_path / f"{image_name}_d1.png", constant_stain, check_contrast=False)

    table = main(tmp_path).sort_values(["image", "centroid_x"])

    expected_centers = centers_by_image["a"] + centers_by_image["b"]
    np.testing.assert_allclose(table[["centroid_y", "centroid_x"]], expected_centers, atol=1)
    assert table["d1/intensity_mean"].tolist() == [240, 240, 240, 80]
    assert table["shape/area"].tolist() == table["area"].tolist()


def test_cell_table_writes_table_and_figure_for_sample_image(tmp_path):
    table = main(output_path=tmp_path / "cells.csv", figure_path=tmp_path / "cells.png")

    assert len(table) > 100
    assert table.notna().all(axis=None)
    assert len(pd.read_csv(tmp_path / "cells.csv")) == len(table)
    assert Image.open(tmp_path / "cells.png").size == (1300, 320)
