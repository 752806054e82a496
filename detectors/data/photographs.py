"""JPEG, PNG, BMP, WebP, GIF and PNM, read with Pillow."""

import contextlib
import importlib
import io
import os
import re
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageFile
from PIL.JpegImagePlugin import JpegImageFile

from detectors.data.rendering import Bands, check_size, pick_bands
from detectors.errors import UserError

FIRST_OF_SEVERAL = "only the first of several pictures read"
MISSING_ROWS = "damaged: some of its rows are missing"
# Any JPEG marker but the eight restart markers, and some noise after each of those.
_END_OF_SCAN = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
_SCAN_PADDING = b"".join(bytes([*range(64, 255, 3), 0xFF, 0xD0 + index]) for index in range(8))
_FORMATS = ("Jpeg", "Png", "Bmp", "WebP", "Gif", "Ppm")
for _name in _FORMATS:
    importlib.import_module(f"PIL.{_name}ImagePlugin")

_warnings_lock = threading.Lock()
if hasattr(os, "register_at_fork"):  # A child must not inherit a lock that another thread holds.
    os.register_at_fork(
        before=_warnings_lock.acquire,
        after_in_parent=_warnings_lock.release,
        after_in_child=_warnings_lock.release,
    )


@contextlib.contextmanager
def without_warnings() -> Iterator[None]:
    """For reading metadata, whose faults do no harm. All threads share the warning filters."""
    with _warnings_lock, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def read_photograph(
    file: BinaryIO, wanted: Sequence[int] | None, long_side: int | None
) -> tuple[Bands, tuple[int, int]]:
    """The bands, which for a JPEG may be reduced towards `long_side`, and the full size."""
    image = open_photograph(file)
    check_size(*(size := image.size))
    if image.format == "PPM" and (values := _read_deep_pnm(image, file)) is not None:
        return pick_bands(values, wanted), size
    # A camera's JPEG opens as MPO if it carries a preview, which is no second picture.
    several = image.format != "MPO" and getattr(image, "is_animated", False)
    if image.format in ("JPEG", "MPO"):
        _load_jpeg(image, file, long_side)
    elif image.format == "PNG":
        _load_png(image, file)
    plain = "L" if image.mode in ("1", "L", "LA") else "F" if image.mode == "F" else "RGB"
    mode = f"{plain}A" if image.has_transparency_data else plain
    converted = image if image.mode == mode else image.convert(mode)
    values = np.asarray(converted if mode == plain else converted.convert(plain))
    bands = pick_bands(np.atleast_3d(values), wanted)
    if mode != plain:
        bands.leave_out_transparent(np.asarray(converted.getchannel("A")))
    bands.orientation = read_orientation(image)
    bands.notes += (FIRST_OF_SEVERAL,) * several
    return bands, size


def open_photograph(file: BinaryIO) -> ImageFile.ImageFile:
    """`Image.open` without its size guard, which refuses aerial scenes and has no local switch."""
    file.seek(0)
    head = file.read(16)
    file.seek(0)
    for name in _FORMATS:
        opener, accepts = Image.OPEN[name.upper()]
        if accepts and accepts(head) is True:
            with without_warnings():
                return opener(file, "")
    raise UserError("not an image, or a damaged one")


def read_orientation(image: Image.Image) -> int:
    if not image.info.keys() & {"exif", "xmp", "XML:com.adobe.xmp", "Raw profile type exif"}:
        return 1
    try:
        with without_warnings():
            # The base class's, as a PNG's own would decode the pixels first.
            return valid_orientation(Image.Image.getexif(image).get(ExifTags.Base.Orientation))
    except Exception:  # A viewer shows a picture with broken EXIF as it is stored.
        return 1


def valid_orientation(value: object) -> int:
    return next((number for number in range(1, 9) if number == value), 1)


def _load_jpeg(image: ImageFile.ImageFile, file: BinaryIO, long_side: int | None) -> None:
    """Where a JPEG's data ends early, libjpeg fills in mid grey, and Pillow says nothing."""
    longest = max(image.size)
    width, height = (max(side * (long_side or longest) // longest, 1) for side in image.size)
    image.draft(None, (width, height))
    corner = image.getpixel((image.width - 1, image.height - 1))
    if corner not in (128, (128, 128, 128)) and image.mode != "CMYK":
        return
    # A whole scan ignores bytes put after it. A short one takes them for more rows.
    file.seek(0)
    with without_warnings():
        JpegImageFile(file)  # It reads the header, and stops where the first scan starts.
    start = file.tell()
    file.seek(0)
    content = file.read()
    end = marker.start() if (marker := _END_OF_SCAN.search(content, start)) else len(content)
    padded = open_photograph(io.BytesIO(content[:end] + _SCAN_PADDING + content[end:]))
    padded.draft(None, (width, height))
    if padded.tobytes() != image.tobytes():
        raise UserError(MISSING_ROWS)


def _load_png(image: ImageFile.ImageFile, file: BinaryIO) -> None:
    """Where a PNG's data ends early, Pillow leaves the rest of its canvas as it was."""

    def shows_canvas(image: ImageFile.ImageFile, shade: int) -> bool:
        image.im = Image.new(image.mode, image.size, shade).im
        # Interlacing ends on the last odd row.
        last = image.height - 1 - (image.height % 2 if image.info.get("interlace") else 0)
        corner = image.width - 1, max(last, 0)
        canvas = image.im.getpixel(corner)
        return bool(image.getpixel(corner) == canvas)

    # A pixel may happen to match one canvas, but not two.
    if shows_canvas(image, 113) and shows_canvas(open_photograph(file), 57):
        raise UserError(MISSING_ROWS)


def _read_deep_pnm(image: ImageFile.ImageFile, file: BinaryIO) -> np.ndarray | None:
    """The samples as written, if they have over 8 bits. Pillow would rescale them."""
    codec, _, offset, arguments = image.tile[0]
    greatest = arguments[-1] if isinstance(arguments, tuple) else 255
    if image.mode != "I" and greatest <= 255:
        return None
    file.seek(offset)
    count = image.width * image.height * len(image.getbands())
    if codec == "ppm_plain":
        values = np.array(file.read().split()[:count], np.uint16)
    else:
        content = file.read(2 * count)
        values = np.frombuffer(content, ">u2", len(content) // 2).astype(np.uint16)
    if len(values) < count:
        raise UserError(MISSING_ROWS)
    return values.reshape(image.height, image.width, -1)
