"""TIFF, JPEG 2000 and 16-bit PNG, read with GDAL through rasterio."""

import contextlib
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO
from xml.etree import ElementTree

import cv2
import numpy as np
import rasterio
from PIL import TiffImagePlugin
from PIL.ExifTags import Base as Tag
from rasterio.enums import ColorInterp, MaskFlags

from detectors.data.photographs import (
    FIRST_OF_SEVERAL,
    MISSING_ROWS,
    open_photograph,
    read_orientation,
    valid_orientation,
    without_warnings,
)
from detectors.data.rendering import (
    Bands,
    check_bands,
    check_size,
    note_unused,
    pick_bands,
    turn_upright,
)
from detectors.errors import UserError, first_line

_GDAL_SETTINGS = {
    "GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR",
    "GDAL_PAM_ENABLED": "NO",
    "GDAL_NUM_THREADS": "1",  # Its own threads print their errors, where they should raise them.
}
_COLOURS = ColorInterp.red, ColorInterp.green, ColorInterp.blue
# Values of TIFF's PhotometricInterpretation tag, and one of our own.
_MIN_IS_WHITE, _CMYK, _RAW_YCBCR = 0, 5, -1
# GDAL converts a JPEG 2000's YCbCr only if the colour is subsampled, and calls the rest RGB. This
# finds the box that declares YCbCr, and then a codestream whose second band is of full width.
_RAW_YCBCR_HEADER = re.compile(rb"colr\x01\0{5}\x12.*?\xff\x4f\xff\x51.{42}\x01", re.DOTALL)


def read_raster(path: Path, file: BinaryIO, driver: str, wanted: Sequence[int] | None) -> Bands:
    tags = _read_tiff_tags(file) if driver == "GTiff" else {}
    photometric = tags.get(Tag.PhotometricInterpretation)
    orientation = valid_orientation(tags.get(Tag.Orientation))
    if driver == "PNG":
        orientation = read_orientation(open_photograph(file))
    elif driver == "JP2OpenJPEG" and _RAW_YCBCR_HEADER.search(file.read(2**14)):
        photometric = _RAW_YCBCR
    with _open_dataset(path, file, driver, raw=photometric == _CMYK) as dataset:
        check_size(dataset.width, dataset.height)
        _check_blocks(tags, dataset.count)
        bands = _read_bands(dataset, wanted, photometric, _sidecar_no_data(path))
        bands.notes += (FIRST_OF_SEVERAL,) * bool(dataset.subdatasets)
        bands.orientation = orientation
        layout = dataset.tags(ns="IMAGE_STRUCTURE")
        if "SOURCE_COLOR_SPACE" in layout and layout.get("COMPRESSION") != "YCbCr JPEG":
            # As libtiff converts YCbCr or Lab, it mirrors each block by itself. This undoes that.
            for _, window in dataset.block_windows(1):
                block = bands.values[window.toslices()]
                block[:] = np.atleast_3d(turn_upright(block, (orientation - 1) % 4 + 1))
    if os.path.isfile(mask := path.with_name(f"{path.name}.msk")):
        with mask.open("rb") as mask_file, _open_dataset(mask, mask_file, "GTiff") as dataset:
            if dataset.shape != bands.values.shape[:2]:
                raise UserError(f"its mask, {mask.name}, is of another size")
            bands.leave_out(dataset.read(1)[..., None] == 0)
    if 0 in _block_sizes(tags):
        bands.notes += ("blocks that the file leaves out shown as empty",)
    return bands


@contextlib.contextmanager
def _open_dataset(path: Path, file: BinaryIO, driver: str, raw: bool = False) -> Iterator[Any]:
    """GDAL gets the open file and one driver, and looks at nothing beside it.

    Left to itself, it reads addresses into names and follows a VRT, under any suffix, anywhere.
    """
    name = f"/proc/self/fd/{file.fileno()}"  # This also serves a name that is not UTF-8.
    name = name if os.path.exists(name) else str(path.absolute())
    try:
        with rasterio.Env(**_GDAL_SETTINGS):
            with without_warnings():  # Of a picture that has no place on the Earth.
                dataset = rasterio.open("GTIFF_RAW:" * raw + name, driver=driver)
            with dataset:
                yield dataset
    except rasterio.errors.RasterioError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        said = re.sub(r"^(/proc/self/fd/)?\d+[:,] ?", "", first_line(cause)).replace(
            name, path.name
        )
        raise UserError(f"cannot read the image: {said}") from None


def _read_bands(
    dataset: Any, wanted: Sequence[int] | None, photometric: int | None, no_data: float | None
) -> Bands:
    kinds = dict(zip(dataset.indexes, dataset.colorinterp, strict=True))
    data = [band for band in kinds if kinds[band] != ColorInterp.alpha] or [1]
    colours = [band for colour in _COLOURS for band in kinds if kinds[band] == colour]
    bits = int(dataset.tags(1, "IMAGE_STRUCTURE").get("NBITS", 0))
    # GDAL gives a grey picture with white at zero a palette too.
    if kinds[1] == ColorInterp.palette and photometric != _MIN_IS_WHITE:
        stored = dataset.read(chosen := [1]).transpose(1, 2, 0)
        table = np.array([*dataset.colormap(1).values()], np.uint8)
        bands = pick_bands(table[:, :3].take(stored[..., 0], 0, mode="clip"), wanted)
    elif photometric in _CONVERSIONS and len(data) >= _CONVERSIONS[photometric][0]:
        count, convert = _CONVERSIONS[photometric]
        stored = dataset.read(chosen := data[:count]).transpose(1, 2, 0)
        rgb = convert(stored / np.float32(2 ** (bits or 8 * stored.itemsize) - 1))
        bands = pick_bands((255 * rgb).round().clip(0, 255).astype(np.uint8), wanted)
    else:
        chosen = list(wanted or (colours if len(colours) == 3 else data[:3]))
        check_bands(chosen, dataset.count)
        bands = Bands(stored := dataset.read(chosen).transpose(1, 2, 0))
        if stored.dtype.kind == "c":
            bands = Bands(np.abs(stored), notes=("complex samples shown as their magnitude",))
        elif 0 < bits < 8 and not bands.deep:
            bands = Bands(np.linspace(0, 255, 2**bits).round().astype(np.uint8)[stored])
    bands.inverted = photometric == _MIN_IS_WHITE

    if (no_data := dataset.nodata if no_data is None else no_data) is not None:
        with np.errstate(over="ignore"):
            matches = stored == no_data
        # Bytes are colours, and pure red is not missing for having no green.
        bands.leave_out(matches if bands.deep else matches.all(2, keepdims=True))
    flags = dataset.mask_flag_enums[chosen[0] - 1]
    if MaskFlags.per_dataset in flags and MaskFlags.alpha not in flags:
        bands.leave_out(dataset.read_masks(chosen[0])[..., None] == 0)
    unused = [band for band in kinds if band not in chosen]
    for band in [band for band in unused if band not in data]:
        if bands.leave_out_transparent(dataset.read(band)):
            unused.remove(band)
            bands.notes += (f"band {band} of {dataset.count} used only as a mask",)
    bands.notes += note_unused(unused, dataset.count)
    return bands


def _from_cmyk(inks: np.ndarray) -> np.ndarray:
    return np.asarray((1 - inks[..., :3]) * (1 - inks[..., 3:]))


def _from_ycbcr(values: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(values.take([0, 2, 1], 2), cv2.COLOR_YCrCb2RGB)


# Colour spaces that GDAL hands over as they are stored: their bands, and the way to RGB in 0..1.
_CONVERSIONS = {_CMYK: (4, _from_cmyk), _RAW_YCBCR: (3, _from_ycbcr)}


def _sidecar_no_data(path: Path) -> float | None:
    """Where GDAL and QGIS declare the no-data value of a file that cannot hold it itself."""
    if not os.path.isfile(sidecar := path.with_name(f"{path.name}.aux.xml")):
        return None
    try:
        text = ElementTree.parse(sidecar).findtext("PAMRasterBand/NoDataValue")
        return None if text is None else float(text)
    except (ElementTree.ParseError, ValueError) as error:
        raise UserError(f"cannot read {sidecar.name}: {first_line(error)}") from None


def _read_tiff_tags(file: BinaryIO) -> dict[int, Any]:
    """Those of the first page that GDAL does not pass on."""
    file.seek(0)
    head = file.read(16)
    # Pillow knows a BigTIFF only by its little-endian signature.
    start = b"II+\0" + head[4:] if b"+" in head[2:4] else head[:8]
    with without_warnings():
        tags = TiffImagePlugin.ImageFileDirectory_v2(start, prefix=head[:2])
        file.seek(tags.next)
        tags.load(file)
        return {tag: tags[tag] for tag in tags if tag <= Tag.TileByteCounts}


def _block_sizes(tags: Mapping[int, Any]) -> Sequence[int]:
    sizes = tags.get(Tag.TileByteCounts, tags.get(Tag.StripByteCounts, ()))
    return (sizes,) if isinstance(sizes, int) else tuple(sizes)


def _check_blocks(tags: Mapping[int, Any], bands: int) -> None:
    """GDAL takes strips or tiles that a TIFF does not even list for empty ones."""
    if sizes := _block_sizes(tags):
        width, height = tags[Tag.ImageWidth], tags[Tag.ImageLength]
        down = math.ceil(height / (tags.get(Tag.TileLength, tags.get(Tag.RowsPerStrip)) or height))
        across = math.ceil(width / tags.get(Tag.TileWidth, width))
        if len(sizes) < down * across * (bands if tags.get(Tag.PlanarConfiguration) == 2 else 1):
            raise UserError(MISSING_ROWS)
