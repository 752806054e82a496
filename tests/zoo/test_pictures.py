"""Picture files of every kind, against the pixels that were written into them."""

import contextlib
import io
import os
import struct
import subprocess
import sys
import zlib

import cv2
import numpy as np
import pytest
import rasterio
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from rasterio.enums import ColorInterp

from detectors.data import images, rasters, scenes
from detectors.data.images import Rendering, check_image, open_scene, read_image
from detectors.data.rendering import measure_range
from detectors.errors import UserError
from tests.zoo.support import SHARED_DATA
from tools.native import ROOT

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

# Noise, with enough black and white that the default stretch runs from one to the other.
COLOUR = np.random.default_rng(0).integers(-20, 276, (48, 64, 3)).clip(0, 255).astype(np.uint8)
GREY = COLOUR[..., :1]
DEEP = COLOUR.astype(np.uint16) * 4 + 100
DRIVERS = {".tif": "GTiff", ".jp2": "JP2OpenJPEG", ".j2k": "JP2OpenJPEG", ".png": "PNG"}
LOSSLESS = {"reversible": True, "quality": 100}


def write_raster(path, values, mask=None, kinds=None, palette=None, **options):
    height, width, count = values.shape
    options = {"dtype": values.dtype, "width": width, "height": height, "count": count} | options
    if path.suffix == ".tif":
        options.setdefault("blockysize", 16)
    with rasterio.open(path, "w", DRIVERS[path.suffix], **options) as dataset:
        if kinds:
            dataset.colorinterp = [ColorInterp[kind] for kind in kinds.split()]
        if palette:
            dataset.write_colormap(1, palette)
        dataset.write(values.transpose(2, 0, 1))
        if mask is not None:
            dataset.write_mask(mask)
    return path


def encode(pixels, kind, **options):
    Image.fromarray(pixels).save(stream := io.BytesIO(), kind, **options)
    return stream.getvalue()


@contextlib.contextmanager
def by_window(most_pixels=64 * 48 - 1):
    """Small rasters are read as large ones are."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rasters, "_MOST_PIXELS_AT_ONCE", most_pixels)
        patch.setattr(scenes, "_STRIP_PIXELS", 1000)
        images._by_window.cache_clear()  # These files change faster than their clock.
        yield


def assert_reads_as(path, expected, atol=0, **settings):
    pixels = read_image(path, **settings)
    assert (pixels.dtype, pixels.flags.c_contiguous, pixels.flags.writeable) == ("u1", True, True)
    expected = np.broadcast_to(expected, (*expected.shape[:2], 3))
    np.testing.assert_allclose(pixels.astype(int), expected, atol=atol)
    assert (header := check_image(path, Rendering(**settings)))[:2] == expected.shape[1::-1]
    with by_window():
        assert check_image(path, Rendering(**settings)) == header
        window = open_scene(path, Rendering(**settings)).window((2, 0, 5, len(pixels)))
        assert (window == pixels[:, 2:5]).all()


def assert_refused(path, message):
    for read in (check_image, read_image):
        with pytest.raises(UserError, match=message) as caught:
            read(path)
        assert str(caught.value).startswith(f"{path}: ")
        assert "/proc/self" not in str(caught.value)


@pytest.mark.parametrize("picture", [GREY, COLOUR], ids=["grey", "colour"])
@pytest.mark.parametrize(
    ("dtype", "scale", "offset"),
    [
        ("uint8", 1, 0),
        ("int8", 1, -128),
        ("uint16", 4, 1000),
        ("int16", 100, -20_000),
        ("uint32", 1, 4e9),
        ("int32", 1e6, -2e9),
        ("int64", 1, -1e15),
        ("float32", 0.1, -30),
        ("float32", 1e-12, 0),
        ("float64", 1e-3, 1e9),
    ],
)
def test_every_sample_type_and_layout_gives_the_same_picture(
    tmp_path, picture, dtype, scale, offset
):
    values = (picture.astype(float) * scale + offset).astype(dtype)
    for layout in (
        {},
        {"interleave": "band", "compress": "lzw"},
        {"endianness": "big", "bigtiff": "yes", "compress": "deflate"},
        {"tiled": True, "blockxsize": 32, "blockysize": 32, "compress": "zstd"},
    ):
        assert_reads_as(write_raster(tmp_path / "a.tif", values, **layout), picture)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.tif", {"nbits": 12}),
        ("a.png", {}),
        ("a.jp2", LOSSLESS),
        ("a.j2k", LOSSLESS | {"nbits": 12, "codec": "J2K"}),
    ],
)
def test_deep_formats_keep_their_values(tmp_path, name, options, count):
    path = write_raster(tmp_path / name, DEEP[..., :count], **options)
    assert_reads_as(path, COLOUR[..., :count])
    assert_reads_as(path, (COLOUR[..., :count].astype(int) * 2).clip(0, 255), stretch=(100, 610))
    assert check_image(path).notes == ("stretched to 8 bits",)


@pytest.mark.parametrize("greatest", [4095, 65535])
@pytest.mark.parametrize(("magic", "count"), [("P2", 1), ("P3", 3), ("P5", 1), ("P6", 3)])
def test_deep_pnm_keeps_its_values(tmp_path, magic, count, greatest):
    values = DEEP[..., :count].astype(">u2")
    body = values.tobytes() if magic > "P3" else " ".join(map(str, values.ravel())).encode()
    content = f"{magic}\n# made here\n64 48\n{greatest}\n".encode() + body
    (path := tmp_path / "a.pnm").write_bytes(content)
    assert_reads_as(path, COLOUR[..., :count], stretch=(100, 1120))
    path.write_bytes(content[:-101])
    assert_refused(path, "rows are missing")


@pytest.mark.parametrize("dtype", ["complex64", "complex_int16"])
def test_complex_samples_show_their_magnitude(tmp_path, dtype):
    values = GREY * np.resize(np.array([3 + 4j, -5, -4 - 3j], np.complex64), GREY.shape)
    assert_reads_as(write_raster(tmp_path / "a.tif", values, dtype=dtype), GREY)


@pytest.mark.parametrize(
    ("kind", "modes"),
    [
        ("TIFF", "1 L LA P PA RGB RGBA CMYK YCbCr"),
        ("PNG", "1 L LA P RGB RGBA"),
        ("BMP", "1 L P RGB"),
        ("PPM", "1 L RGB"),
        ("GIF", "L P"),
        ("WEBP", "RGB RGBA"),
        ("JPEG2000", "L LA RGB RGBA YCbCr"),
    ],
)
def test_every_mode_becomes_rgb_whatever_the_file_is_called(tmp_path, kind, modes):
    for mode in modes.split():
        image = Image.fromarray(COLOUR).convert(mode)
        image.save(path := tmp_path / "a.jpg", kind, lossless=True)
        assert_reads_as(
            path, np.asarray(image.convert("RGB")), atol=2 * (mode in ("YCbCr", "P", "PA"))
        )


@pytest.mark.parametrize("bits", [1, 2, 4, 8, 16])
@pytest.mark.parametrize("photometric", ["minisblack", "miniswhite"])
def test_grey_of_any_depth_and_either_sense(tmp_path, bits, photometric):
    levels = 2 ** min(bits, 8) - 1
    values = (GREY // (255 // levels)).astype(np.uint16 if bits > 8 else np.uint8)
    path = write_raster(tmp_path / "a.tif", values, nbits=bits, photometric=photometric)
    shown = values * (255 // levels)
    assert_reads_as(path, shown if photometric == "minisblack" else 255 - shown)


def test_jpeg_inside_a_tiff(tmp_path):
    smooth = cv2.resize(COLOUR[:2, :2], (64, 48))
    options = {"compress": "jpeg", "photometric": "ycbcr", "jpeg_quality": 100}
    assert_reads_as(write_raster(tmp_path / "a.tif", smooth, **options), smooth, atol=8)


def test_bands_are_the_colours_or_the_first_three_or_those_asked_for(tmp_path):
    values = np.dstack([DEEP, DEEP[::-1, :, :2]])
    path = write_raster(tmp_path / "a.tif", values)
    assert_reads_as(path, COLOUR)
    assert "bands 4, 5 of 5 unused" in check_image(path).notes
    assert_reads_as(path, COLOUR[..., ::-1], bands=(3, 2, 1))
    assert_reads_as(path, GREY[::-1], bands=(4,))
    with pytest.raises(UserError, match="no band 6, as it has 5"):
        read_image(path, bands=(6,))
    write_raster(path, values[..., ::-1], kinds="undefined undefined blue green red")
    assert_reads_as(path, COLOUR)


def test_two_bands_both_count_however_unequal(tmp_path):
    path = write_raster(tmp_path / "a.tif", COLOUR[..., :2] * np.float32([1, 0.001]))
    assert_reads_as(path, np.dstack([COLOUR[..., :2], COLOUR[..., :2].mean(2)]), atol=0.5)


def test_a_photograph_takes_bands_but_no_stretch(tmp_path):
    Image.fromarray(COLOUR).save(path := tmp_path / "a.png")
    assert_reads_as(path, COLOUR[..., 1:2], bands=(2,), stretch=(0, 4000))
    assert check_image(path, Rendering((0, 4000), (2,))).notes == (
        "already 8 bits, so not stretched",
        "bands 1, 3 of 3 unused",
    )


def test_a_fourth_band_that_gdal_calls_alpha_is_mentioned_and_can_be_chosen(tmp_path):
    path = write_raster(tmp_path / "a.tif", np.dstack([COLOUR, GREY[::-1]]))
    assert check_image(path).notes == ("band 4 of 4 unused",)
    assert_reads_as(path, COLOUR)
    assert_reads_as(path, np.dstack([GREY[::-1], COLOUR[..., :2]]), bands=(4, 1, 2))
    assert_reads_as(write_raster(path, np.dstack([COLOUR, 0 * GREY])), COLOUR)


VALID = np.broadcast_to(np.arange(64) >= 40, (48, 64))  # Most of the picture has no data.
INSIDE = VALID[..., None]


@pytest.mark.parametrize(
    ("dtype", "filler", "declared"),
    [
        ("uint8", 254, True),
        ("uint16", 65535, True),
        ("int16", -9999, True),
        ("float32", -9999.9, True),
        ("float32", np.nan, True),
        ("float32", np.nan, False),
        ("float32", -np.inf, False),
        ("float32", -3.4028235e38, False),
        ("float64", 1.79e308, False),
    ],
)
def test_no_data_is_black_and_does_not_set_the_range(tmp_path, dtype, filler, declared):
    values = np.where(INSIDE, COLOUR.astype(float), filler).astype(dtype)
    path = write_raster(tmp_path / "a.tif", values, nodata=filler if declared else None)
    assert_reads_as(path, COLOUR * INSIDE)
    assert "pixels without data shown black" in check_image(path).notes


@pytest.mark.parametrize("form", ["mask", "mask file", "alpha", "png alpha", "aux.xml", "8 bits"])
def test_masks_of_every_form_count_as_no_data(tmp_path, form):
    values, path = np.where(INSIDE, DEEP, 60_000), tmp_path / "a.tif"
    with_alpha = np.dstack([values, VALID * np.uint16(65535)])
    if form.startswith("mask"):
        with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=form == "mask"):
            write_raster(path, values, mask=VALID)
    elif form == "alpha":
        write_raster(path, with_alpha, photometric="rgb", alpha="yes")
    elif form == "png alpha":
        path = write_raster(tmp_path / "a.png", with_alpha)
    elif form == "aux.xml":
        path = write_raster(tmp_path / "a.jp2", values, nodata=60_000, **LOSSLESS)
    else:
        path.write_bytes(encode(np.dstack([COLOUR, VALID * np.uint8(200)]), "PNG"))
    assert_reads_as(path, COLOUR * INSIDE)


def test_a_palettes_no_data_is_an_index(tmp_path):
    palette = {0: (255, 255, 255), 1: (200, 0, 9)}
    path = write_raster(tmp_path / "a.tif", INSIDE.astype(np.uint8), palette=palette, nodata=0)
    assert_reads_as(path, INSIDE * np.array([200, 0, 9]))


@given(seed=st.integers(0, 2**31), count=st.integers(200, 5000), offset=st.integers(-500, 500))
def test_a_few_wild_values_hardly_move_the_range(seed, count, offset):
    values = np.random.default_rng(seed).permutation(np.linspace(0, 1000, count)) + offset
    values[: count // 200], values[-(count // 200) :] = 65535, -9999
    assert measure_range(values) == pytest.approx((offset, offset + 1000), abs=35)


def test_ships_stand_out_alike_in_a_chip_and_in_a_wide_sea_with_glare():
    random = np.random.default_rng(0)
    ships = random.uniform(300, 3000, 1000)

    def white(sea, glare=0):
        values = [random.rayleigh(100, sea), ships, random.uniform(3000, 65535, glare)]
        return measure_range(np.concatenate(values))[1]

    # The sea's own 99th percentile is 303.
    assert 700 < white(1_000_000) == pytest.approx(white(100_000), rel=0.3)
    assert white(100_000, glare=800) == pytest.approx(white(100_000), rel=0.05)


@pytest.mark.skipif(not (SHARED_DATA / "ssdd").exists(), reason="needs the SSDD images")
def test_a_deep_radar_scene_with_glare_and_a_border_looks_like_its_8_bit_copy(tmp_path):
    chips = sorted((SHARED_DATA / "ssdd/images/val").glob("*.jpg"))
    pixels = np.concatenate([read_image(chip)[::4, ::4, 0].ravel() for chip in chips])
    scene = np.resize(pixels, (len(pixels) // 1000, 1000))
    glare = 1020 * 64 ** np.random.default_rng(0).random(scene.shape)
    deep = np.pad(np.where(scene == 255, glare, 4.0 * scene), 50, constant_values=65535)
    path = write_raster(tmp_path / "a.tif", deep.astype(np.uint16)[..., None], nodata=65535)
    assert np.abs(read_image(path)[..., 0] - np.pad(scene, 50).astype(int)).mean() < 8


@pytest.mark.parametrize(("background", "spot"), [(7, 900), (900, 7), (7, 7), (np.nan, np.nan)])
def test_flat_pictures_keep_what_little_they_hold(tmp_path, background, spot):
    values = np.full((48, 64, 1), background, np.float32)
    values[3, 4:6] = spot
    assert_reads_as(write_raster(tmp_path / "a.tif", values), 255 * (values > 7))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    ("kind", "mode"),
    [("PNG", "RGB"), ("PNG", "I;16"), ("WEBP", "RGB")]
    + [("TIFF", mode) for mode in ("RGB", "I;16", "CMYK", "YCbCr")],
)
def test_orientation_is_honoured(tmp_path, kind, mode, orientation):
    plain = Image.fromarray(COLOUR).convert("L" if mode == "I;16" else "RGB")
    exif = plain.getexif()
    exif[0x0112] = orientation
    stored = Image.fromarray(COLOUR).convert(plain.mode).convert(mode)
    stored.save(path := tmp_path / "a", kind, exif=exif, lossless=True)
    upright = np.asarray(ImageOps.exif_transpose(plain).convert("RGB"))
    assert_reads_as(path, upright, atol=3 * (mode == "YCbCr"), stretch=(0, 255))
    assert check_image(path).orientation == orientation


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize(
    ("entries", "turns"),
    [
        ([(0x0112, 3, 1, 99)], 0),
        ([(0x0112, 2, 4, 0x786973)], 0),  # "six"
        ([(0x0112, 3, 500, 9000)], 0),
        ([(0x0112, 3, 1, 6), (0x011A, 2, 4, 0x786973), (0x8769, 4, 1, 9000)], -1),
        (None, 0),
    ],
)
def test_malformed_exif_does_no_harm(tmp_path, kind, entries, turns):
    exif = b"nonsense"
    if entries:
        table = b"".join(struct.pack("<HHII", *entry) for entry in entries)
        exif = b"II*\0" + struct.pack("<IH", 8, len(entries)) + table + bytes(4)
    (tmp_path / "a").write_bytes(encode(COLOUR, kind, exif=b"Exif\0\0" + exif))
    stored = np.asarray(Image.open(io.BytesIO(encode(COLOUR, kind))))
    assert_reads_as(tmp_path / "a", np.rot90(stored, turns))


@pytest.mark.parametrize("kind", ["TIFF", "PNG", "WEBP"])
def test_the_first_of_several_pages_is_read_and_that_is_said(tmp_path, kind):
    more = {"save_all": True, "append_images": [Image.fromarray(~COLOUR)], "lossless": True}
    (path := tmp_path / "a").write_bytes(encode(COLOUR, kind, **more))
    assert_reads_as(path, COLOUR)
    assert check_image(path).notes == ("only the first of several pictures read",)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "BMP", "WEBP", "PPM", "TIFF", "JPEG2000"])
def test_a_truncated_file_is_refused_quietly(tmp_path, capfd, kind):
    content = encode(COLOUR, kind)
    for length in (0, 6, 40, len(content) // 2, len(content) * 9 // 10):
        (tmp_path / "a.tif").write_bytes(content[:length])
        assert_refused(tmp_path / "a.tif", "cannot read|damaged")
    assert not capfd.readouterr().err


def with_png_size(content, width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
def test_a_jpeg_that_ends_early_is_told_from_one_that_ends_in_grey(tmp_path, mode, options):
    pixels, path = COLOUR.copy(), tmp_path / "a.jpg"
    pixels[16:] = 128
    Image.fromarray(pixels).convert(mode).save(path, comment=b"\xff\xd9", **options)
    assert_reads_as(path, np.asarray(Image.open(path).convert("RGB")))
    content = path.read_bytes()
    path.write_bytes(content[: content.index(b"\xff\xda") + 20] + b"\xff\xd9")
    assert_refused(path, "rows are missing")
    path.write_bytes(content.replace(struct.pack(">HH", 48, 64), struct.pack(">HH", 96, 64), 1))
    assert_refused(path, "rows are missing")


@pytest.mark.parametrize("pixels", [COLOUR, GREY[..., 0], VALID, DEEP[..., 0]])
def test_a_png_or_tiff_with_fewer_rows_than_it_states_is_refused(tmp_path, pixels):
    (path := tmp_path / "a").write_bytes(with_png_size(encode(pixels, "PNG"), 64, 49))
    assert_refused(path, "rows are missing|cannot read")
    content = write_raster(tmp_path / "a.tif", COLOUR, blockysize=16).read_bytes()
    rows = [struct.pack("<HHII", 257, 3, 1, height) for height in (48, 64)]
    path.write_bytes(content.replace(*rows))
    assert_refused(path, "rows are missing")


@pytest.mark.parametrize("shade", [0, 57, 113])
def test_a_flat_png_is_whole(tmp_path, shade):
    Image.new("L", (5, 1), shade).save(tmp_path / "a.png")
    assert_reads_as(tmp_path / "a.png", np.full((1, 5, 3), shade))


@pytest.mark.parametrize("pixels", [COLOUR, DEEP[..., 0]])
def test_an_image_past_the_limit_is_refused_from_its_header(tmp_path, pixels):
    (tmp_path / "a.png").write_bytes(with_png_size(encode(pixels, "PNG"), 40_000, 40_000))
    assert_refused(tmp_path / "a.png", "40000 x 40000 is over the limit")


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "BMP", "WEBP", "GIF", "PPM"])
def test_only_our_own_limit_refuses_a_large_photograph(kind, tmp_path, monkeypatch):
    # Mid grey, so that a JPEG is opened again to look for missing rows.
    Image.new("RGB", (64, 48), (128,) * 3).save(tmp_path / "a", kind)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert read_image(tmp_path / "a").shape == (48, 64, 3)
    assert Image.MAX_IMAGE_PIXELS == 10


def test_a_jpeg_past_the_limit_is_refused_from_its_header(tmp_path):
    content, usual = bytearray(encode(COLOUR, "JPEG")), Image.MAX_IMAGE_PIXELS
    sides = content.index(b"\xff\xc0") + 5
    content[sides : sides + 4] = (40_000).to_bytes(2, "big") * 2
    (tmp_path / "a.jpg").write_bytes(content)
    assert_refused(tmp_path / "a.jpg", "limit of 1,?073,?741,?824 pixels")
    assert usual == Image.MAX_IMAGE_PIXELS


def test_pillows_guard_stays_on_and_gdal_unloaded_for_photographs(tmp_path):
    Image.fromarray(COLOUR).save(tmp_path / "a.jpg")
    code = (
        "import sys, PIL.Image; PIL.Image.MAX_IMAGE_PIXELS = 10;"
        "from detectors.data.images import read_image;"
        "print(read_image(sys.argv[1]).shape, PIL.Image.MAX_IMAGE_PIXELS,"
        "'rasterio' in sys.modules)"
    )
    command = [sys.executable, "-c", code, tmp_path / "a.jpg"]
    assert subprocess.check_output(command, cwd=ROOT, text=True) == "(48, 64, 3) 10 False\n"


@pytest.mark.parametrize("name", [os.fsdecode(b"\xff\xe9.tif"), "zip:a!b?c#%20.tif", "x" * 255])
def test_a_name_is_only_a_name(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    write_raster(tmp_path / "a.tif", DEEP).rename(name)
    assert (read_image(name) == COLOUR).all()


def test_no_file_can_point_gdal_at_another(tmp_path):
    other = write_raster(tmp_path / "other.tif", COLOUR)
    pointer = (
        '<VRTDataset rasterXSize="64" rasterYSize="48"><VRTRasterBand dataType="Byte" band="1">'
        f"<SimpleSource><SourceFilename>{other}</SourceFilename></SimpleSource>"
        "</VRTRasterBand></VRTDataset>"
    )
    (tmp_path / "a.tif").write_text(pointer)
    assert_refused(tmp_path / "a.tif", "not an image")
    (tmp_path / "other.tif.msk").write_text(pointer)
    assert_refused(other, r"other\.tif\.msk")
    assert_refused(tmp_path, "not a regular file")


@pytest.mark.parametrize(
    ("stretch", "bands"),
    [("5", None), ("9:1", None), ("0:nan", None), (None, "0"), (None, "1,2,3,4"), (None, "red")],
)
def test_bad_settings_are_refused(stretch, bands):
    with pytest.raises(UserError, match="stretch" if stretch else "band"):
        Rendering.parse(stretch, bands)


def test_flags_override_a_checkpoints_settings_one_by_one():
    assert Rendering.parse("-25:0.5", None).over(Rendering([0, 1], [3, 2])) == Rendering(
        (-25, 0.5), (3, 2)
    )


def test_arrays_and_pillow_images_give_what_their_files_give():
    for source in (COLOUR, DEEP, np.dstack([COLOUR, GREY]), Image.fromarray(COLOUR)):
        assert (open_scene(source).overview() == COLOUR).all()
    for source in (GREY[..., 0], GREY * np.float16(0.5), Image.fromarray(DEEP[..., 0])):
        assert (open_scene(source).overview() == GREY).all()
    for wrong in (COLOUR.transpose(2, 0, 1), COLOUR[None], COLOUR[:0], COLOUR.astype(str)):
        with pytest.raises(UserError, match=r"as \(H, W\) or \(H, W, bands\)"):
            open_scene(wrong)
