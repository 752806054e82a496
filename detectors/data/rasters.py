"""TIFF, JPEG 2000 and 16-bit PNG, read with GDAL through rasterio."""

import contextlib
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO
from xml.etree import ElementTree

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

_COLOURS = ColorInterp.red, ColorInterp.green, ColorInterp.blue
# Values of TIFF's PhotometricInterpretation tag.
_MIN_IS_WHITE, _CMYK = 0, 5


def read_raster(path: Path, file: BinaryIO, driver: str, wanted: Sequence[int] | None) -> Bands:
    tags = _read_tiff_tags(file) if driver == "GTiff" else {}
    photometric = tags.get(Tag.PhotometricInterpretation)
    orientation = valid_orientation(tags.get(Tag.Orientation))
    if driver == "PNG":
        orientation = read_orientation(open_photograph(file))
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
    file.seek(0)
    name = f"/dev/fd/{file.fileno()}"  # This also serves a name that is not UTF-8.
    name = name if os.path.exists(name) else str(path.absolute())
    settings = {"GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR", "GDAL_PAM_ENABLED": "NO"}
    try:
        with rasterio.Env(**settings):
            with without_warnings():  # Of a picture that has no place on the Earth.
                dataset = rasterio.open("GTIFF_RAW:" * raw + name, driver=driver)
            with dataset:
                yield dataset
    except rasterio.errors.RasterioError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        said = re.sub(r"^(/dev/fd/)?\d+[:,] ?", "", first_line(cause)).replace(name, path.name)
        raise UserError(f"cannot read the image: {said}") from None


def _read_bands(
    dataset: Any, wanted: Sequence[int] | None, photometric: int | None, no_data: float | None
) -> Bands:
    kinds = dict(zip(dataset.indexes, dataset.colorinterp, strict=True))
    data = [band for band in kinds if kinds[band] != ColorInterp.alpha] or [1]
    # GDAL gives a grey picture of few bits, or with white at zero, a palette too.
    palette = kinds[1] == ColorInterp.palette and photometric != _MIN_IS_WHITE
    if palette or (photometric == _CMYK and dataset.count >= 4):
        chosen = [1] if palette else [1, 2, 3, 4]
    else:
        colours = [band for colour in _COLOURS for band in kinds if kinds[band] == colour]
        chosen = list(wanted or (colours if len(colours) == 3 else data[:3]))
        check_bands(chosen, dataset.count)
    stored = dataset.read(chosen).transpose(1, 2, 0)
    bits = int(dataset.tags(1, "IMAGE_STRUCTURE").get("NBITS", 8 * stored.itemsize))

    if palette:
        table = np.array([*dataset.colormap(1).values()], np.uint8)
        bands = pick_bands(table[:, :3].take(stored[..., 0], 0, mode="clip"), wanted)
    elif len(chosen) == 4:
        paper = 1 - stored / np.float32(2**bits - 1)
        bands = pick_bands((255 * paper[..., :3] * paper[..., 3:]).round().astype(np.uint8), wanted)
    elif stored.dtype.kind == "c":
        bands = Bands(np.abs(stored), notes=("complex samples shown as their magnitude",))
    elif bits < 8 and stored.dtype == np.uint8:
        bands = Bands(np.linspace(0, 255, 2**bits).round().astype(np.uint8)[stored])
    else:
        bands = Bands(stored)
    bands.inverted = photometric == _MIN_IS_WHITE
    bands.notes += note_unused([band for band in data if band not in chosen], dataset.count)

    if (no_data := dataset.nodata if no_data is None else no_data) is not None:
        with np.errstate(over="ignore"):
            matches = stored == no_data
        # Bytes are colours, and pure red is not missing for having no green.
        bands.leave_out(matches if bands.deep else matches.all(2, keepdims=True))
    flags = dataset.mask_flag_enums[chosen[0] - 1]
    if MaskFlags.per_dataset in flags and MaskFlags.alpha not in flags:
        bands.leave_out(dataset.read_masks(chosen[0])[..., None] == 0)
    for band in kinds.keys() - {*data, *chosen}:
        bands.leave_out_transparent(alpha := dataset.read(band))
        # GDAL calls any fourth band of bytes alpha, near infrared too.
        if ((alpha > 0) & (alpha < alpha.max())).any():
            bands.notes += (f"band {band} of {dataset.count} unused but as a mask",)
    return bands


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
