"""Label files as text: their lines, names and numbers, and the signs of their format."""

import math
import re
import unicodedata
from pathlib import Path

from detectors.errors import UserError

# A box in VOC, in LabelMe or in YOLO.
_BOX = re.compile(rb'<object\b|"points"|\A\s*\d[\d.]*([ \t,;]+[-\d.e]+){4}', re.IGNORECASE)
# Formats that we know but do not read, so that an error can name them.
_SIGNS = {
    "DOTA": rb"^imagesource:|^(-?[\d.]+ +){8}[a-z][\w-]*( \d)?\s*$",
    "HRSC2016": rb"<HRSC_Image>",
    "VisDrone": rb"^(-?\d+,){4}[01],\d+,[012],[012],?\s*$",
    "NWPU VHR-10": rb"^\( *\d+, *\d+\),\( *\d+, *\d+\),",
    "KITTI": rb"^[a-z_]+( -?[\d.]+){14}",
    "CVAT XML": rb"<annotations>\s*<version>",
    "LabelMe": rb'"shapes":\s*\[',
    "Label Studio JSON": rb'"rectanglelabels"',
    "GeoJSON": rb'"FeatureCollection"|"bounds_imcoords"',
    "Airbus run-length": rb"^ImageId,EncodedPixels",
}


def clean_name(name: object) -> str:
    # macOS writes an accent as a letter of its own.
    return unicodedata.normalize("NFC", str(name).strip())


def class_name(name: object, where: str) -> str:
    """One line of text: colour codes and other control characters would act on a terminal."""
    text = re.sub(r"\x1b\[[\d;]*m", "", "" if name is None else str(name))
    if not (text := clean_name(re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]+", " ", text))):
        raise UserError(f"{where}: the class has no name")
    return text


def number(value: object, where: str) -> float:
    # A decimal comma, unless it may as well separate thousands, as in 1,250.
    if isinstance(value, str) and "," in value and not re.search(r"\b[1-9]\d?\d?,\d{3}\b", value):
        value = value.replace(",", ".")
    try:
        result = float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if not math.isfinite(result):
        raise UserError(f"{where}: expected a number, found {value!r:.60}")
    return result


def not_utf_8(path: Path, error: UnicodeDecodeError) -> UserError:
    line = error.object[: error.start].count(b"\n") + 1
    return UserError(f"{path}, line {line}: not UTF-8 text; save it as UTF-8")


def read_lines(path: Path) -> dict[int, str]:
    """The lines that are not blank, by their numbers."""
    try:
        lines = path.read_text("utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        raise not_utf_8(path, error) from None
    return {index: line.strip() for index, line in enumerate(lines, 1) if line.strip()}


def holds_boxes(path: Path) -> bool:
    return bool(_BOX.search(path.read_bytes().removeprefix(b"\xef\xbb\xbf")))


def refuse_other_format(path: Path) -> None:
    with path.open("rb") as file:
        start = file.read(4096)
    for name, sign in _SIGNS.items():
        if re.search(sign, start, re.IGNORECASE | re.MULTILINE):
            raise UserError(
                f"{path} is in the {name} format, which we do not read; "
                "convert it to YOLO, Pascal VOC or COCO"
            )
