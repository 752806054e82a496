"""Any picture file as upright 8-bit RGB, the same for training and prediction."""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from detectors.data.photographs import read_photograph
from detectors.data.rendering import AUTOMATIC, Bands, Rendering, render
from detectors.errors import UserError, first_line

__all__ = [
    "AUTOMATIC",
    "IMAGE_SUFFIXES",
    "Header",
    "Rendering",
    "check_image",
    "open_regular_file",
    "read_image",
    "read_picture",
    "read_with_notes",
]

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".pbm", ".pgm", ".ppm", ".pnm"}
    | {".tif", ".tiff", ".jp2", ".j2k"}
)
_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_JPEG_2000 = (b"\0\0\0\x0cjP  ", b"\xff\x4f\xff\x51")
# Past this, a float stands for "no data", declared or not.
_LARGEST_MEASUREMENT = 1e38


class Header(NamedTuple):
    width: int  # Both as a viewer shows the picture.
    height: int
    orientation: int = 1  # EXIF's number.
    notes: tuple[str, ...] = ()  # What was converted or left out, in words that can be counted.


def read_image(
    path: str | Path,
    *,
    stretch: tuple[float, float] | None = None,
    bands: tuple[int, ...] | None = None,
) -> np.ndarray:
    """The picture as the commands see it: upright RGB bytes, (H, W, 3).

    Args:
        path: A file of any format that the commands read.
        stretch: The values that become 0 and 255 in an image of over 8 bits. By default they
            come from its percentiles.
        bands: One to three bands, counted from 1. By default the colours, or the first three.
    """
    pixels = read_picture(Path(path), Rendering(stretch, bands))
    return np.require(pixels, requirements="W")


def read_picture(path: Path, rendering: Rendering, long_side: int | None = None) -> np.ndarray:
    """(H, W, 3). With `long_side`, a large JPEG may come back smaller, but not below that."""
    with _naming(path):
        return render(_decode(path, rendering, long_side)[0], rendering.stretch)


def read_with_notes(path: Path, rendering: Rendering) -> tuple[np.ndarray, tuple[str, ...]]:
    with _naming(path):
        bands, _ = _decode(path, rendering, None)
        return render(bands, rendering.stretch), _notes(bands, rendering)


def check_image(path: Path, rendering: Rendering = AUTOMATIC) -> Header:
    """Decodes the whole file, as cheaply as its format allows, so that damage shows now."""
    with _naming(path):
        bands, size = _decode(path, rendering, long_side=1)
    width, height = size[::-1] if bands.orientation > 4 else size
    return Header(width, height, bands.orientation, _notes(bands, rendering))


def open_regular_file(path: Path) -> BinaryIO:
    # Opening a pipe would wait for ever.
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise OSError("not a regular file")
    return path.open("rb")


def _decode(
    path: Path, rendering: Rendering, long_side: int | None
) -> tuple[Bands, tuple[int, int]]:
    """The bands, and their full width and height. Content picks the reader, never the name."""
    with open_regular_file(path) as file:
        if driver := _raster_driver(file.read(32)):
            from detectors.data.rasters import read_raster  # GDAL is slow to load.

            bands = read_raster(path, file, driver, rendering.bands)
            size = bands.values.shape[1], bands.values.shape[0]
        else:
            bands, size = read_photograph(file, rendering.bands, long_side)
    if bands.values.dtype.kind == "f":
        known = (bands.values > -_LARGEST_MEASUREMENT) & (bands.values < _LARGEST_MEASUREMENT)
        bands.leave_out(~known)
    return bands, size


def _raster_driver(head: bytes) -> str | None:
    if head.startswith(_TIFF):
        return "GTiff"
    if head.startswith(_JPEG_2000):
        return "JP2OpenJPEG"
    # Byte 24 is the bit depth. Pillow would keep only the high byte of deep colour.
    return "PNG" if head.startswith(b"\x89PNG") and head[24:25] == b"\x10" else None


def _notes(bands: Bands, rendering: Rendering) -> tuple[str, ...]:
    facts = {
        "stretched to 8 bits": bands.deep,
        "already 8 bits, so not stretched": rendering.stretch and not bands.deep,
        "pixels without data shown black": bands.missing is not None,
    }
    return (*(note for note, applies in facts.items() if applies), *bands.notes)


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    except FileNotFoundError:
        raise UserError(f"{path}: the image is missing") from None
    except MemoryError:
        raise UserError(f"{path}: too large for the free memory; cut it into parts") from None
    except ImportError:
        raise
    except Exception as error:  # Decoders meet a damaged file with errors of any type.
        cause = getattr(error, "strerror", None) or first_line(error)
        raise UserError(f"{path}: cannot read the image: {cause}") from None
