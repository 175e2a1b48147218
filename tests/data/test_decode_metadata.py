import numpy as np
import pytest
import rasterio
import tifffile
from rasterio.transform import Affine

from tests.data.encoders import encode_tiff, encode_with_pillow
from torchsig.data.decode import UnreadableImageError, decode_samples, decode_stored_samples, may_have_high_bit_depth
from torchsig.data.decode.decoded_image import DecodedImage, Georeference
from torchsig.data.files import ImageFile
from torchsig.data.images.channel_files import join_channels
from torchsig.data.images.snapshots import decode_file, hash_content, take_snapshot

RNG = np.random.default_rng(0)
BANDS = RNG.integers(1, 200, (4, 12, 16), dtype=np.uint8)
VALID_MASK = np.add.outer(range(12), range(16)) > 6
TRANSFORM = Affine(10, 0, 500_000, 0, -20, 4_000_000)
LOWEST_FLOAT = float(np.finfo(np.float32).min)
GDAL_NODATA_TAG = 42113


def write_geotiff(path, bands, mask=None, attributes=(), **options):
    count, height, width = bands.shape
    options = {"crs": "EPSG:32633", "transform": TRANSFORM, **options}
    with rasterio.open(path, "w", "GTiff", width, height, count, dtype=bands.dtype, **options) as dataset:
        dataset.write(bands)
        if mask is not None:
            dataset.write_mask(mask)
        for name, value in dict(attributes).items():
            setattr(dataset, name, value)
    return path


def decode_path_and_snapshot(path):
    """Return the image decoded from ``path``, and from a snapshot after the files in its directory are deleted."""
    image = decode_samples(path)
    snapshot = take_snapshot(ImageFile(path.name, path))
    for sibling_path in path.parent.iterdir():
        sibling_path.unlink()
    return image, decode_file(snapshot)


@pytest.mark.parametrize(
    ("dtype", "nodata", "nodata_text"),
    [
        (np.float32, LOWEST_FLOAT, repr(LOWEST_FLOAT)),
        (np.float32, LOWEST_FLOAT, "-3.40282e+38"),
        (np.float32, -9999.9, "-9999.9"),
        (np.float32, np.nan, "nan"),
        (np.float64, np.finfo(np.float64).min, "-1.7976931348623157e+308"),
        (np.int16, -9999, "-9999"),
        (np.uint16, 65535, "65535"),
        (np.uint8, 0, "0"),
    ],
)
def test_nodata_pixels_are_invalid(dtype, nodata, nodata_text):
    samples = np.where(VALID_MASK, BANDS[0].astype(dtype), dtype(nodata))
    declared_image = decode_samples(encode_tiff(samples, extratags=[(GDAL_NODATA_TAG, "s", 0, nodata_text)]))
    for image in (declared_image, decode_samples(encode_tiff(samples), nodata=float(nodata_text))):
        np.testing.assert_array_equal(image.valid_mask, VALID_MASK)
        np.testing.assert_array_equal(image.sample_pixels().samples.ravel(), BANDS[0][VALID_MASK])
        np.testing.assert_array_equal(image.render_pixels(white_level=1)[..., 0], BANDS[0] * VALID_MASK)
        np.testing.assert_array_equal(image.subsample_grid(2).valid_mask, VALID_MASK[::2, ::2])


def test_nodata_option_is_a_stored_value_and_replaces_the_declared_value(tmp_path):
    bands = np.where(VALID_MASK, BANDS[:1], 250)
    path = write_geotiff(tmp_path / "x.tif", bands, nodata=bands[0, -1, -1], attributes={"scales": [0.1]})
    np.testing.assert_array_equal(decode_samples(path, nodata=250).valid_mask, VALID_MASK)


@pytest.mark.parametrize(("dtype", "is_valid"), [(np.uint8, True), (np.uint16, False), (np.float32, False)])
def test_nodata_in_one_band_invalidates_only_high_bit_depth_pixel(tmp_path, dtype, is_valid):
    bands = (BANDS[:2] * VALID_MASK).astype(dtype)
    bands[0, -1, -1] = 0
    expected = VALID_MASK.copy()
    expected[-1, -1] = is_valid
    band_paths = {name: write_geotiff(tmp_path / name, bands[[index]], nodata=0) for index, name in enumerate("ab")}
    for source in (write_geotiff(tmp_path / "x.tif", bands, nodata=0), band_paths):
        np.testing.assert_array_equal(decode_samples(source).valid_mask, expected)


def test_landsat_scene_matches_rasterio(shared_directory):
    path = shared_directory / "data/large/landsat.tif"
    image = decode_samples(path)
    with rasterio.open(path) as dataset:
        np.testing.assert_array_equal(image.valid_mask, dataset.dataset_mask() > 0)
        assert image.pixel_size == pytest.approx(dataset.res[::-1])
        assert image.georeference == (dataset.transform[:6], dataset.crs.to_wkt())


@pytest.mark.parametrize("is_internal", [True, False], ids=["page", "sidecar"])
def test_mask_band_marks_valid_pixels(tmp_path, is_internal):
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=is_internal):
        path = write_geotiff(tmp_path / "x.tif", BANDS[:1], mask=VALID_MASK)
        with rasterio.open(path, "r+") as dataset:
            dataset.build_overviews([2])
    for image in decode_path_and_snapshot(path):
        np.testing.assert_array_equal(image.samples[..., 0], BANDS[0])
        np.testing.assert_array_equal(image.valid_mask, VALID_MASK)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_binary_alpha_band_of_geotiff_marks_valid_pixels(tmp_path, dtype):
    bands = BANDS.astype(dtype)
    bands[3] = VALID_MASK * np.iinfo(dtype).max
    image = decode_samples(write_geotiff(tmp_path / "x.tif", bands, photometric="rgb", alpha="yes"))
    assert image.is_rgb
    np.testing.assert_array_equal(image.valid_mask, VALID_MASK)


@pytest.mark.parametrize("profile", ["GDALGeoTIFF", "BASELINE"], ids=["tags", "sidecar"])
def test_gdal_scale_offset_names_and_georeference_are_read(tmp_path, profile):
    attributes = {"scales": [0.5, 2, 1, -1], "offsets": [0, -3, 7, 1], "descriptions": ["001", "7E5", "red", "nir"]}
    path = write_geotiff(tmp_path / "x.tif", BANDS, attributes=attributes, profile=profile)
    assert may_have_high_bit_depth(path)
    np.testing.assert_array_equal(decode_stored_samples(path).samples, np.dstack(BANDS))
    for image in decode_path_and_snapshot(path):
        np.testing.assert_array_equal(image.samples, np.dstack(BANDS) * attributes["scales"] + attributes["offsets"])
        assert image.channel_names == attributes["descriptions"]
        assert (image.pixel_size, image.georeference.transform) == ((20, 10), TRANSFORM[:6])


def test_world_file_sets_georeference_and_changes_content_hash(tmp_path):
    file = ImageFile("x.tif", tmp_path / "x.tif")
    tifffile.imwrite(file.path, BANDS[0])
    initial_hash = take_snapshot(file).content_hash
    (tmp_path / "x.tfw").write_text("10\n0\n0\n-20\n500005\n3999990\n")
    assert take_snapshot(file).content_hash != initial_hash
    for image in decode_path_and_snapshot(file.path):
        assert (image.georeference, image.pixel_size) == ((TRANSFORM[:6], None), None)


def test_mask_sidecar_is_read_only_as_tiff(tmp_path):
    path = write_geotiff(tmp_path / "x.tif", BANDS[:1])
    (tmp_path / "x.tif.msk").write_text('<VRTDataset rasterXSize="16" rasterYSize="12"/>')
    with pytest.raises(UnreadableImageError, match="not a TIFF file"):
        decode_samples(path)


@pytest.mark.parametrize(
    ("crs", "expected_meters"), [("EPSG:2263", 1200 / 3937), ("EPSG:4326", 111_319.49)], ids=["feet", "degrees"]
)
def test_geotiff_pixel_size_is_in_meters(tmp_path, crs, expected_meters):
    path = write_geotiff(tmp_path / "x.tif", BANDS[:1], crs=crs, transform=Affine.rotation(30) @ Affine.scale(1, -2))
    assert decode_samples(path).pixel_size == pytest.approx((2 * expected_meters, expected_meters))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_keeps_mask_and_geometry_aligned_with_samples(orientation):
    def compute_map_coordinates(transform, shape):
        rows, columns = np.indices(shape) + 0.5
        return np.dstack(Affine(*transform) @ (columns, rows))

    coordinates = compute_map_coordinates(TRANSFORM[:6], VALID_MASK.shape)
    image = DecodedImage(
        np.dstack([coordinates, VALID_MASK]),
        valid_mask=VALID_MASK,
        pixel_size=(20, 10),
        georeference=Georeference(TRANSFORM[:6], None),
    ).apply_orientation(orientation)
    expected_coordinates = compute_map_coordinates(image.georeference.transform, image.valid_mask.shape)
    np.testing.assert_array_equal(image.samples, np.dstack([expected_coordinates, image.valid_mask]))
    assert image.pixel_size == ((20, 10) if orientation < 5 else (10, 20))


def test_masked_array_marks_valid_pixels():
    mask = np.zeros(BANDS.shape, bool)
    mask[1] = ~VALID_MASK
    array = np.ma.array(BANDS, mask=mask)
    image = decode_samples(array)
    assert type(image.samples) is np.ndarray
    np.testing.assert_array_equal(image.valid_mask, VALID_MASK)
    assert hash_content(array) != hash_content(BANDS)


@pytest.mark.parametrize(
    ("calibration", "compute_expected"),
    [
        ({"cf": 0, "c0": -100, "c1": 0.5}, lambda x: x / 2 - 100),
        ({"cf": 0, "c0": -100, "c1": 1, "zeroclip": True}, lambda x: np.maximum(x - 100, 0)),
        ({"cf": 1, "c0": 1, "c1": 0, "c2": 1e-5}, lambda x: 1 + 1e-5 * x**2),
        ({"cf": 4, "c0": 2, "c1": -0.01}, lambda x: 2 * np.exp(-x / 100)),
        ({"cf": 21}, lambda x: -np.log10(1 - x / 255)),
    ],
)
def test_imagej_calibration_is_applied(calibration, compute_expected):
    for planes in (BANDS[:1], BANDS[:2].astype(np.uint16)):
        content = encode_tiff(planes, imagej=True, metadata={"axes": "CYX", "vunit": "OD", **calibration})
        assert may_have_high_bit_depth(content)
        expected = compute_expected(np.dstack(planes).astype(float))
        np.testing.assert_allclose(decode_samples(content).samples, expected, rtol=1e-6)


@pytest.mark.parametrize(
    "content",
    [
        encode_tiff(BANDS[0], ome=True, metadata={"PhysicalSizeX": 0.25, "PhysicalSizeY": 0.5}),
        encode_tiff(
            BANDS[:2], ome=True, metadata={"PhysicalSizeX": 250, "PhysicalSizeXUnit": "nm", "PhysicalSizeY": 0.5}
        ),
        encode_tiff(BANDS[0], imagej=True, resolution=(4, 2), metadata={"unit": "µm"}),
        encode_tiff(BANDS[:2], imagej=True, resolution=(4000, 2000), metadata={"unit": "mm"}),
        encode_tiff(BANDS[0], resolution=(40_000, 20_000), resolutionunit="centimeter"),
        encode_tiff(BANDS[0], extratags=[(34682, "s", 0, "[Scan]\nPixelWidth=2.5e-07\nPixelHeight=5e-07\n")]),
        encode_with_pillow(BANDS[0], "PNG", dpi=(101_600, 50_800)),
    ],
    ids=["ome", "ome nm", "imagej", "imagej mm", "resolution tags", "fei", "png"],
)
def test_pixel_size_is_read(content):
    assert decode_samples(content).pixel_size == pytest.approx((5e-7, 2.5e-7))


def test_print_resolution_is_not_a_pixel_size():
    for content in (
        *(encode_with_pillow(BANDS[0], file_format, dpi=(300, 300)) for file_format in ("PNG", "TIFF", "JPEG")),
        encode_tiff(BANDS[0]),
        encode_tiff(BANDS[0], ome=True),
        encode_tiff(BANDS[0], imagej=True, resolution=(72, 72), metadata={"unit": "inch"}),
    ):
        assert decode_samples(content).pixel_size is None


@pytest.mark.parametrize(("driver", "dtype"), [("PNG", np.uint8), ("PNG", np.uint16), ("JP2OpenJPEG", np.uint16)])
def test_nodata_and_scale_of_other_formats_are_applied(tmp_path, driver, dtype):
    path = tmp_path / ("x.png" if driver == "PNG" else "x.jp2")
    options = {} if driver == "PNG" else {"reversible": True, "quality": 100}
    with rasterio.open(path, "w", driver, 16, 12, 1, "EPSG:32633", TRANSFORM, dtype, 0, **options) as dataset:
        dataset.write(BANDS[:1] * VALID_MASK)
        dataset.scales = [0.5]
    for image in decode_path_and_snapshot(path):
        np.testing.assert_array_equal(image.valid_mask, VALID_MASK)
        np.testing.assert_array_equal(image.samples[VALID_MASK, 0], BANDS[0, VALID_MASK] / 2)


def test_escaped_micrometers_of_imagej_are_a_pixel_size():
    content = encode_tiff(BANDS[0], imagej=True, resolution=(4, 2), metadata={"unit": r"\u00B5m"})
    assert decode_samples(content).pixel_size == pytest.approx((5e-7, 2.5e-7))


def test_page_of_labels_does_not_replace_the_8bit_image(tmp_path):
    labels = np.kron(BANDS[1, :3, :4], np.full((4, 4), 3, np.uint16))
    for first_page, expected in ((BANDS[0], BANDS[0]), (labels.astype(np.uint8), labels)):
        tifffile.imwrite(tmp_path / "x.tif", first_page)
        tifffile.imwrite(tmp_path / "x.tif", labels, append=True)
        np.testing.assert_array_equal(decode_samples(tmp_path / "x.tif").samples[..., 0], expected)


def write_ome_set(directory, file_names, axis="C", uses_companion=False):
    """Write one plane of ``BANDS`` to each of ``file_names``, as the channels or frames of one OME image."""
    sizes = {"C": 1, "Z": 1, "T": 1, axis: len(file_names)}
    channels = "".join(f'<Channel Name="00{index}"/>' for index in range(sizes["C"]))
    planes = "".join(
        f'<TiffData First{axis}="{index}" IFD="0"><UUID FileName="{name}">urn:uuid:{index}</UUID></TiffData>'
        for index, name in enumerate(file_names)
    )
    size_attributes = " ".join(f'Size{name}="{size}"' for name, size in sizes.items())
    body = (
        f'<Image><Pixels DimensionOrder="XYZCT" SizeX="16" SizeY="12" {size_attributes} PhysicalSizeX="2" '
        f'PhysicalSizeY="3">{channels}{planes}</Pixels></Image>'
    )
    namespace = 'xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06"'
    if uses_companion:
        (directory / "x.companion.ome").write_text(f'<?xml version="1.0"?><OME {namespace}>{body}</OME>\n')
        body = '<BinaryOnly MetadataFile="x.companion.ome"/>'
    paths = [directory / name for name in file_names]
    for index, path in enumerate(paths):
        description = f'<?xml version="1.0" encoding="UTF-8"?><OME {namespace} UUID="urn:uuid:{index}">{body}</OME>'
        tifffile.imwrite(path, BANDS[index], description=description, metadata=None)
    return paths


@pytest.mark.parametrize("uses_companion", [False, True])
def test_ome_set_is_one_image_with_all_channels(tmp_path, uses_companion):
    paths = write_ome_set(tmp_path, ["c.tif", "a.tif", "b.tif"], uses_companion=uses_companion)
    (file,) = join_channels([ImageFile(path.name, path) for path in sorted(paths)], None)
    assert (file.name, file.paths) == ("a.tif", paths)
    for image in (decode_file(file), decode_file(take_snapshot(file)), *decode_path_and_snapshot(paths[2])):
        np.testing.assert_array_equal(image.samples, np.dstack(BANDS[:3]))
        assert image.channel_names == ["000", "001", "002"]
        assert image.pixel_size == pytest.approx((3e-6, 2e-6))


def test_ome_set_is_joined_in_a_directory_with_other_files(tmp_path):
    tifffile.imwrite(tmp_path / "overview.tif", BANDS[0])
    paths = [tmp_path / "overview.tif", *write_ome_set(tmp_path, ["site1_c0.tif", "site1_c1.tif"])]
    files = join_channels([ImageFile(path.name, path) for path in paths], None)
    assert [file.paths for file in files] == [paths[:1], paths[1:]]


def test_ome_set_with_a_file_for_each_frame_has_an_image_for_each_file(tmp_path):
    paths = write_ome_set(tmp_path, ["0.ome.tif", "1.ome.tif"], axis="T")
    files = join_channels([ImageFile(path.name, path) for path in paths], None)
    np.testing.assert_array_equal([decode_file(file).samples[..., 0] for file in files], BANDS[:2])


def test_ome_set_with_missing_or_truncated_member_is_rejected(tmp_path):
    paths = write_ome_set(tmp_path, ["a.ome.tif", "b.ome.tif"])
    with pytest.raises(UnreadableImageError, match=r"member b\.ome\.tif is missing"):
        decode_samples(paths[0].read_bytes())
    paths[1].write_bytes(paths[1].read_bytes()[:-20])
    with pytest.raises(UnreadableImageError, match="truncated"):
        decode_samples(paths[0])


@pytest.mark.parametrize("member_name", ["../b.tif", "nested/b.tif", "{directory}/b.tif"])
def test_ome_set_cannot_name_file_in_another_directory(tmp_path, member_name):
    (tmp_path / "images/nested").mkdir(parents=True)
    path, _ = write_ome_set(tmp_path / "images", ["a.tif", member_name.format(directory=tmp_path)])
    (file,) = join_channels([ImageFile(path.name, path)], None)
    with pytest.raises(UnreadableImageError, match="only files in the same directory"):
        decode_file(file)
