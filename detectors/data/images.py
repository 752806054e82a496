"""Any picture file as upright 8-bit RGB, the same for training and prediction."""

import contextlib
import copy
import functools
import math
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import Image

from detectors.data.photographs import pillow_bands, read_photograph
from detectors.data.rendering import AUTOMATIC as AUTOMATIC
from detectors.data.rendering import MOST_VALUES_SORTED, Bands, pick_bands, ranges_of, render
from detectors.data.rendering import Rendering as Rendering
from detectors.data.scenes import Frame, Scene, crop, strips_of
from detectors.errors import UserError, first_line

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".pbm", ".pgm", ".ppm", ".pnm"}
    | {".tif", ".tiff", ".jp2", ".j2k"}
)
_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_JPEG_2000 = (b"\0\0\0\x0cjP  ", b"\xff\x4f\xff\x51")


class Header(NamedTuple):
    width: int  # Both as a viewer shows the picture.
    height: int
    orientation: int = 1  # EXIF's number.
    notes: tuple[str, ...] = ()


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
    return np.require(open_scene(Path(path), Rendering(stretch, bands)).whole(), requirements="W")


def open_scene(source: Path | np.ndarray | Image.Image, rendering: Rendering = AUTOMATIC) -> Scene:
    """Any damage shows now. A large raster is read through for that, but not kept in memory."""
    if isinstance(source, Path):
        return _open_file(source, rendering)[0]
    if isinstance(source, Image.Image):
        return _in_memory(pillow_bands(source, rendering.bands), rendering)
    bands_first = source.ndim == 3 and source.shape[0] <= 4 < source.shape[2]
    if (
        source.ndim not in (2, 3)
        or bands_first
        or not source.size
        or source.dtype.kind not in "uif"
    ):
        raise UserError(
            "an array must hold numbers, as (H, W) or (H, W, bands); "
            f"got {source.dtype} of shape {source.shape}"
        )
    values = np.atleast_3d(source)
    wanted = rendering.bands or ((1, 2, 3) if values.shape[2] > 3 else None)
    return _in_memory(pick_bands(values, wanted), rendering)


def read_picture(path: Path, rendering: Rendering, long_side: int | None = None) -> np.ndarray:
    """The overview. With `long_side`, a large JPEG may come back smaller, but not below that."""
    return _open_file(path, rendering, long_side)[0].overview()


def check_image(path: Path, rendering: Rendering = AUTOMATIC) -> Header:
    """Decodes the whole file, as cheaply as its format allows, so that damage shows now."""
    return _open_file(path, rendering, long_side=1)[1]


def open_regular_file(path: Path) -> BinaryIO:
    # Opening a pipe would wait for ever.
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise OSError("not a regular file")
    return path.open("rb")


def _open_file(
    path: Path, rendering: Rendering, long_side: int | None = None
) -> tuple[Scene, Header]:
    """Content picks the reader, never the name. The header has the size before any reduction."""
    with _naming(path), open_regular_file(path) as file:
        if driver := _raster_driver(file.read(32)):
            from detectors.data.rasters import Raster  # GDAL is slow to load.

            raster = Raster(path, driver, rendering.bands)
            if raster.by_window:
                facts = os.fstat(file.fileno())
                stamp = facts.st_ino, facts.st_size, facts.st_ctime_ns, raster.no_data
                scene = copy.copy(_by_window(path.absolute(), stamp, driver, rendering))
                return scene, Header(scene.width, scene.height, notes=scene.notes)
            bands, size, locate = raster.read((0, 0, *raster.size)), raster.size, raster.locate
        else:
            (bands, size), locate = read_photograph(file, rendering.bands, long_side), None
        scene = _in_memory(bands, rendering)
    scene.locate = locate
    width, height = size[::-1] if bands.orientation > 4 else size
    return scene, Header(width, height, bands.orientation, scene.notes)


def _in_memory(bands: Bands, rendering: Rendering) -> Scene:
    pixels = render(bands, ranges_of(bands, rendering.stretch))
    height, width = pixels.shape[:2]
    return Scene(width, height, functools.partial(crop, pixels), _notes(bands, rendering))


@functools.lru_cache(maxsize=4096)
def _by_window(path: Path, stamp: object, driver: str, rendering: Rendering) -> Scene:
    """All windows share one stretch. It is measured once, until the file's `stamp` changes."""
    from detectors.data.rasters import Raster

    raster, values, missing = Raster(path, driver, rendering.bands), [], []
    notes: dict[str, None] = {}
    step = math.isqrt(math.prod(raster.size) // MOST_VALUES_SORTED) or 1
    for strip in strips_of(*raster.size, raster.block_rows):
        bands = raster.read(strip)
        notes |= dict.fromkeys(_notes(bands, rendering))
        gaps = np.broadcast_to(
            False if bands.missing is None else bands.missing, bands.values.shape
        )
        values.append(bands.values[::step, ::step].copy())
        missing.append(gaps[::step, ::step].copy())
    ranges = ranges_of(Bands(np.concatenate(values), np.concatenate(missing)), rendering.stretch)

    def window(frame: Frame) -> np.ndarray:
        with _naming(path):
            return render(raster.read(frame), ranges)

    return Scene(*raster.size, window, tuple(notes), raster.locate)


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
