"""JPEG, PNG, BMP, WebP, GIF and PNM, read with Pillow."""

import contextlib
import importlib
import io
import os
import re
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageFile
from PIL.JpegImagePlugin import JpegImageFile

from detectors.data.rendering import MAX_PIXELS, Bands, check_size, is_mask, pick_bands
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
    values, several = None, False
    # A camera's JPEG opens as MPO if it carries a preview, which is no second picture.
    if image.format in ("JPEG", "MPO"):
        values = _read_jpeg(image, file, long_side)
    elif image.format == "PPM" and _is_deep_pnm(image):
        values = _read_deep_pnm(image, file)
    else:
        several = getattr(image, "is_animated", False)
        if image.format == "PNG":
            _load_png(image, file)
    bands = pillow_bands(image, wanted, values)
    bands.notes += (FIRST_OF_SEVERAL,) * several
    return bands, size


def pillow_bands(
    image: Image.Image, wanted: Sequence[int] | None, values: np.ndarray | None = None
) -> Bands:
    """`values` are the image's samples, if they have been read another way."""
    values, alpha = _split_alpha(image) if values is None else (values, None)
    bands = pick_bands(np.atleast_3d(values), wanted)
    if alpha is not None and is_mask(alpha):
        bands.leave_out(alpha[..., None] == 0)
    elif alpha is not None:
        bands.notes += ("alpha band unused",)
    bands.orientation = read_orientation(image)
    return bands


def open_photograph(file: BinaryIO) -> ImageFile.ImageFile:
    """`Image.open` with our size limit in place of Pillow's, which refuses aerial scenes."""
    file.seek(0)
    head = file.read(16)
    for name in _FORMATS:
        opener, accepts = Image.OPEN[name.upper()]
        if accepts and accepts(head) is True:
            return _read_header(opener, file)
    raise UserError("not an image, or a damaged one")


def _read_header(opener: Callable[..., ImageFile.ImageFile], file: BinaryIO) -> ImageFile.ImageFile:
    with without_warnings():
        with contextlib.suppress(Image.DecompressionBombError):
            file.seek(0)
            return opener(file, "")
        # Some formats check the size as they open, and the limit has no local switch. So it is
        # raised only for this one header. Pillow refuses twice the number that it is given.
        usual, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS // 2
        try:
            file.seek(0)
            return opener(file, "")
        finally:
            Image.MAX_IMAGE_PIXELS = usual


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


def _split_alpha(image: Image.Image) -> tuple[np.ndarray, np.ndarray | None]:
    """Grey or RGB, and the alpha of a picture that has any."""
    if image.mode[0] in "IF":  # One deep band.
        return np.asarray(image), None
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if not image.has_transparency_data:
        return np.asarray(image if image.mode == mode else image.convert(mode)), None
    image = image if image.mode == f"{mode}A" else image.convert(f"{mode}A")
    return np.asarray(image.convert(mode)), np.asarray(image.getchannel("A"))


def _decode_jpeg(image: ImageFile.ImageFile, long_side: int | None) -> np.ndarray:
    if long_side:
        width, height = (max(side * long_side // max(image.size), 1) for side in image.size)
        image.draft(None, (width, height))
    if image.mode == "RGB":
        # Copying a large picture out of Pillow takes longer than decoding, so we lend the memory.
        memory = np.zeros((image.height, image.width, 4), np.uint8)
        image.im = lent = Image.frombuffer("RGBX", image.size, memory, "raw", "RGBX", 0, 1).im
        image.load()
        if image.im is lent:
            return cv2.cvtColor(memory, cv2.COLOR_RGBA2RGB)
    return _split_alpha(image)[0]


def _read_jpeg(image: ImageFile.ImageFile, file: BinaryIO, long_side: int | None) -> np.ndarray:
    """Where a JPEG's data ends early, libjpeg fills in mid grey, and Pillow says nothing."""
    pixels = _decode_jpeg(image, long_side)
    if pixels[-1, -1].tolist() not in (128, [128] * 3) and image.mode != "CMYK":
        return pixels
    # A whole scan ignores bytes put after it. A short one takes them for more rows.
    _read_header(JpegImageFile, file)  # It stops where the first scan starts.
    start = file.tell()
    file.seek(0)
    content = file.read()
    end = marker.start() if (marker := _END_OF_SCAN.search(content, start)) else len(content)
    padded = open_photograph(io.BytesIO(content[:end] + _SCAN_PADDING + content[end:]))
    if not np.array_equal(_decode_jpeg(padded, long_side), pixels):
        raise UserError(MISSING_ROWS)
    return pixels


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


def _is_deep_pnm(image: ImageFile.ImageFile) -> bool:
    arguments = image.tile[0][3]  # They end with the greatest value, unless that is a usual one.
    return image.mode == "I" or (isinstance(arguments, tuple) and arguments[-1] > 255)


def _read_deep_pnm(image: ImageFile.ImageFile, file: BinaryIO) -> np.ndarray:
    """The samples as written. Pillow would rescale them, and colour to 8 bits."""
    codec, _, offset, _ = image.tile[0]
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
