"""Any picture file as upright 8-bit RGB, the same for training and prediction."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from detectors.errors import UserError, first_line, integer_in, number_in

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".pgm", ".ppm", ".jp2"}
)
_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "PPM", "JPEG2000", "GIF")
MAX_PIXELS = 2**30
# Pillow's own limit is below the size of aerial scenes. `_opened` enforces ours.
Image.MAX_IMAGE_PIXELS = None


@dataclass(frozen=True)
class Rendering:
    """How a file's samples become three bands of bytes. None leaves the choice to each file."""

    stretch: tuple[float, float] | None = None  # The values that become 0 and 255.
    bands: tuple[int, ...] | None = None  # Counted from 1.

    def __post_init__(self) -> None:
        # Lists are taken too, as JSON gives them.
        if self.stretch is not None:
            if not isinstance(self.stretch, tuple | list) or len(self.stretch) != 2:
                raise UserError(f"stretch must be two numbers, low and high; got {self.stretch!r}")
            low, high = (number_in("stretch", end, -1e300, 1e300) for end in self.stretch)
            if low >= high:
                raise UserError(f"stretch must run from low to high; got {low:g}:{high:g}")
            object.__setattr__(self, "stretch", (low, high))
        if self.bands is not None:
            if not isinstance(self.bands, tuple | list) or not 1 <= len(self.bands) <= 3:
                raise UserError(f"bands must be one, two or three numbers; got {self.bands!r}")
            bands = tuple(integer_in("a band", band, 1, 65535) for band in self.bands)
            object.__setattr__(self, "bands", bands)

    @classmethod
    def parse(cls, stretch: str | None, bands: str | None) -> "Rendering":
        """From the text of --stretch LOW:HIGH and --bands 3,2,1."""
        try:
            low, high = (0.0, 0.0) if stretch is None else map(float, stretch.split(":"))
        except ValueError:
            raise UserError(f"--stretch takes LOW:HIGH, as in 0:4000; got {stretch!r}") from None
        try:
            chosen = None if bands is None else tuple(map(int, bands.split(",")))
        except ValueError:
            raise UserError(f"--bands takes numbers, as in 3,2,1; got {bands!r}") from None
        return cls(None if stretch is None else (low, high), chosen)


AUTOMATIC = Rendering()


class Header(NamedTuple):
    width: int  # Both as a viewer shows the picture.
    height: int
    orientation: int = 1  # EXIF's number.
    notes: tuple[str, ...] = ()  # What was converted or left out, in words that can be counted.


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image | None]:
    """Yields None for a TIFF that Pillow has no mode for, such as float RGB."""
    try:
        with contextlib.ExitStack() as stack:
            try:
                image = stack.enter_context(Image.open(path, formats=_FORMATS))
            except UnidentifiedImageError:
                if path.suffix.lower() not in (".tif", ".tiff"):
                    raise UserError(f"{path}: not an image, or a damaged one") from None
                image = None
            if image and image.width * image.height > MAX_PIXELS:
                raise UserError(
                    f"{path}: {image.width} x {image.height} is over the limit of "
                    f"{MAX_PIXELS:,} pixels; cut it into parts"
                )
            yield image
    except UserError:
        raise
    except FileNotFoundError:
        raise UserError(f"{path}: the image is missing") from None
    except (OSError, SyntaxError, ValueError, cv2.error) as error:
        raise UserError(f"{path}: cannot read the image: {first_line(error)}") from None


def _orientation(image: Image.Image) -> int:
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    return int(orientation) if orientation in range(1, 9) else 1


def check_image(path: Path, rendering: Rendering = AUTOMATIC) -> Header:
    """Decodes the whole file, as cheaply as its format allows, so that damage shows now."""
    with _opened(path) as image:
        if image is None:
            height, width = _read_deep_colour(path).shape[:2]
            return Header(width, height)
        (width, height), orientation = image.size, _orientation(image)
        # Pillow turns a TIFF as it opens it.
        if orientation > 4 and image.format != "TIFF":
            width, height = height, width
        image.draft("L", (1, 1))
        image.load()
        return Header(width, height, orientation)


def read_image(
    path: str | Path,
    long_side: int | None = None,
    *,
    stretch: tuple[float, float] | None = None,
    bands: tuple[int, ...] | None = None,
) -> np.ndarray:
    """The (H, W, 3) bytes that the commands see."""
    return read_picture(Path(path), Rendering(stretch, bands), long_side)


def read_picture(path: Path, rendering: Rendering, long_side: int | None = None) -> np.ndarray:
    """(H, W, 3). With `long_side`, a large JPEG may come back smaller, but not below that."""
    with _opened(path) as image:
        # Pillow would keep only the high byte of 16-bit colour.
        if image is None or (len(image.getbands()) > 1 and _has_deep_samples(image)):
            return _stretched(_read_deep_colour(path))
        if long_side:
            width, height = (max(side * long_side // max(image.size), 1) for side in image.size)
            image.draft(None, (width, height))
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):
            return cv2.cvtColor(_stretched(np.asarray(image)), cv2.COLOR_GRAY2RGB)
        if image.mode == "P":
            image = image.convert("RGBA")
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _has_deep_samples(image: Image.Image) -> bool:
    return image.format in ("PNG", "TIFF") and ";16" in str(getattr(image, "tile", ""))


def _read_deep_colour(path: Path) -> np.ndarray:
    pixels = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR)
    if pixels is None:
        raise UserError(f"{path}: damaged, or not an image of one, three or four bands")
    return pixels[..., 2::-1] if pixels.ndim == 3 else np.dstack([pixels] * 3)


def _stretched(pixels: np.ndarray) -> np.ndarray:
    """The picture's own range as 0..255. Pixels without data become black."""
    values = pixels.astype(np.float32, order="C")
    # Radar rasters mark missing data with NaN, or with the largest float of either sign.
    known = np.abs(values) < 1e38
    low = values.min(where=known, initial=np.inf)
    high = values.max(where=known, initial=-np.inf)
    if not high > low:
        return np.zeros(values.shape, np.uint8)
    values[~known] = low
    values -= low
    values *= 255 / float(high - low)
    return values.round(out=values).astype(np.uint8)
