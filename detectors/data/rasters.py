"""TIFF, JPEG 2000 and 16-bit PNG, read with GDAL through rasterio."""

import contextlib
import functools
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

from detectors.data.georeference import locator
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
    is_mask,
    note_unused,
    pick_bands,
    turn_upright,
)
from detectors.data.scenes import Frame
from detectors.errors import UserError, first_line

_GDAL_SETTINGS = {
    "GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR",
    "GDAL_PAM_ENABLED": "NO",
    "GDAL_NUM_THREADS": "1",  # Its own threads print their errors, where they should raise them.
    "GDAL_CACHEMAX": 2**27,  # By default it keeps blocks in a twentieth of the machine's memory.
}
_MOST_PIXELS_AT_ONCE = 2**24
_MASK_SAMPLE_SIDE = 2048
_COLOURS = ColorInterp.red, ColorInterp.green, ColorInterp.blue
# Values of TIFF's PhotometricInterpretation tag, and one of our own.
_MIN_IS_WHITE, _CMYK, _RAW_YCBCR = 0, 5, -1
# GDAL converts a JPEG 2000's YCbCr only if the colour is subsampled, and calls the rest RGB. This
# finds the box that declares YCbCr, and then a codestream whose second band is of full width.
_RAW_YCBCR_HEADER = re.compile(rb"colr\x01\0{5}\x12.*?\xff\x4f\xff\x51.{42}\x01", re.DOTALL)


class Raster:
    """Each read opens the file anew, so threads and forked processes can share one."""

    def __init__(self, path: Path, driver: str, wanted: Sequence[int] | None) -> None:
        with path.open("rb") as file:
            tags = _read_tiff_tags(file) if driver == "GTiff" else {}
            self.photometric = tags.get(Tag.PhotometricInterpretation)
            self.orientation = valid_orientation(tags.get(Tag.Orientation))
            if driver == "PNG":
                self.orientation = read_orientation(open_photograph(file))
            elif driver == "JP2OpenJPEG" and _RAW_YCBCR_HEADER.search(file.read(2**14)):
                self.photometric = _RAW_YCBCR
        self.path, self.wanted = path, wanted
        self.open = functools.partial(_open_dataset, path, driver, self.photometric == _CMYK)
        with self.open() as dataset:
            self.size: tuple[int, int] = dataset.width, dataset.height
            check_size(*self.size)
            _check_blocks(tags, dataset.count)
            self.no_data = _sidecar_no_data(path, dataset.nodata)
            self.locate = locator(dataset, self.orientation)
            self.block_rows, block_columns = dataset.block_shapes[0]
            self.notes = (FIRST_OF_SEVERAL,) * bool(dataset.subdatasets)
        self.notes += ("blocks that the file leaves out shown as empty",) * (
            0 in _block_sizes(tags)
        )
        # For any part of a PNG, or of one huge block, all that comes before must be decoded too.
        is_large = self.block_rows * block_columns <= _MOST_PIXELS_AT_ONCE < math.prod(self.size)
        self.by_window = is_large and driver != "PNG" and self.orientation == 1
        self._is_mask: dict[int, bool] = {}

    def read(self, frame: Frame) -> Bands:
        """`frame` is in the stored pixels, and must be all of them unless `by_window`."""
        window = frame[1::2], frame[::2]
        with self.open() as dataset:
            bands = self._read_bands(dataset, window)
            layout = dataset.tags(ns="IMAGE_STRUCTURE")
            converted = "SOURCE_COLOR_SPACE" in layout and layout.get("COMPRESSION") != "YCbCr JPEG"
            if converted and self.orientation > 1:
                # As libtiff converts YCbCr or Lab, it mirrors each block alone. This undoes that.
                for _, part in dataset.block_windows(1):
                    block = bands.values[part.toslices()]
                    block[:] = np.atleast_3d(turn_upright(block, (self.orientation - 1) % 4 + 1))
        if os.path.isfile(mask := self.path.with_name(f"{self.path.name}.msk")):
            with _open_dataset(mask, "GTiff") as dataset:
                if dataset.shape[::-1] != self.size:
                    raise UserError(f"its mask, {mask.name}, is of another size")
                bands.leave_out(dataset.read(1, window=window)[..., None] == 0)
        bands.notes += self.notes
        bands.orientation, bands.inverted = self.orientation, self.photometric == _MIN_IS_WHITE
        return bands

    def _read_bands(self, dataset: Any, window: object) -> Bands:
        def read(chosen: list[int]) -> np.ndarray:
            return np.asarray(dataset.read(chosen, window=window).transpose(1, 2, 0))

        kinds = dict(zip(dataset.indexes, dataset.colorinterp, strict=True))
        data = [band for band in kinds if kinds[band] != ColorInterp.alpha] or [1]
        colours = [band for colour in _COLOURS for band in kinds if kinds[band] == colour]
        bits = int(dataset.tags(1, "IMAGE_STRUCTURE").get("NBITS", 0))
        # GDAL gives a grey picture with white at zero a palette too.
        if kinds[1] == ColorInterp.palette and self.photometric != _MIN_IS_WHITE:
            stored = read(chosen := [1])
            table = np.array([*dataset.colormap(1).values()], np.uint8)
            bands = pick_bands(table[:, :3].take(stored[..., 0], 0, mode="clip"), self.wanted)
        elif self.photometric in _CONVERSIONS and len(data) >= _CONVERSIONS[self.photometric][0]:
            count, convert = _CONVERSIONS[self.photometric]
            stored = read(chosen := data[:count])
            rgb = convert(stored / np.float32(2 ** (bits or 8 * stored.itemsize) - 1))
            bands = pick_bands((255 * rgb).round().clip(0, 255).astype(np.uint8), self.wanted)
        else:
            chosen = list(self.wanted or (colours if len(colours) == 3 else data[:3]))
            check_bands(chosen, dataset.count)
            bands = Bands(stored := read(chosen))
            if stored.dtype.kind == "c":
                bands = Bands(np.abs(stored), notes=("complex samples shown as their magnitude",))
            elif 0 < bits < 8 and not bands.deep:
                bands = Bands(np.linspace(0, 255, 2**bits).round().astype(np.uint8)[stored])

        if self.no_data is not None:
            with np.errstate(over="ignore"):
                matches = stored == self.no_data
            # Bytes are colours, and pure red is not missing for having no green.
            bands.leave_out(matches if bands.deep else matches.all(2, keepdims=True))
        flags = dataset.mask_flag_enums[chosen[0] - 1]
        if MaskFlags.per_dataset in flags and MaskFlags.alpha not in flags:
            bands.leave_out(dataset.read_masks(chosen[0], window=window)[..., None] == 0)
        unused = [band for band in kinds if band not in chosen]
        for band in [band for band in unused if band not in data]:
            if band not in self._is_mask:  # The whole band tells, so that all windows agree.
                shape = tuple(min(side, _MASK_SAMPLE_SIDE) for side in dataset.shape)
                self._is_mask[band] = is_mask(dataset.read(band, out_shape=shape))
            if self._is_mask[band]:
                bands.leave_out(read([band]) == 0)
                unused.remove(band)
                bands.notes += (f"band {band} of {dataset.count} used only as a mask",)
        bands.notes += note_unused(unused, dataset.count)
        return bands


@contextlib.contextmanager
def _open_dataset(path: Path, driver: str, raw: bool = False) -> Iterator[Any]:
    """GDAL gets the open file and one driver, and looks at nothing beside it.

    Left to itself, it reads addresses into names and follows a VRT, under any suffix, anywhere.
    """
    with path.open("rb") as file, rasterio.Env(**_GDAL_SETTINGS):
        name = f"/proc/self/fd/{file.fileno()}"  # This also serves a name that is not UTF-8.
        name = name if os.path.exists(name) else str(path.absolute())
        try:
            with without_warnings():  # Of a picture that has no place on the Earth.
                dataset = rasterio.open("GTIFF_RAW:" * raw + name, driver=driver)
            with dataset:
                yield dataset
        except rasterio.errors.RasterioError as error:
            cause: BaseException = error
            while cause.__cause__:
                cause = cause.__cause__
            said = re.sub(r"^(/proc/self/fd/)?\d+[:,] ?", "", first_line(cause))
            raise UserError(f"cannot read the image: {said.replace(name, path.name)}") from None


def _from_cmyk(inks: np.ndarray) -> np.ndarray:
    return np.asarray((1 - inks[..., :3]) * (1 - inks[..., 3:]))


def _from_ycbcr(values: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(values.take([0, 2, 1], 2), cv2.COLOR_YCrCb2RGB)


# Colour spaces that GDAL hands over as they are stored: their bands, and the way to RGB in 0..1.
_CONVERSIONS = {_CMYK: (4, _from_cmyk), _RAW_YCBCR: (3, _from_ycbcr)}


def _sidecar_no_data(path: Path, otherwise: float | None) -> float | None:
    """Where GDAL and QGIS declare the no-data value of a file that cannot hold it itself."""
    if not os.path.isfile(sidecar := path.with_name(f"{path.name}.aux.xml")):
        return otherwise
    try:
        text = ElementTree.parse(sidecar).findtext("PAMRasterBand/NoDataValue")
        return otherwise if text is None else float(text)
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
