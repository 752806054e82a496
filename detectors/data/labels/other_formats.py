"""Label formats that we know but do not read, so that an error can name them."""

import re
from pathlib import Path

from detectors.errors import UserError

SUFFIXES = (".txt", ".xml", ".json", ".geojson", ".csv")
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


def refuse_other_format(path: Path) -> None:
    with path.open("rb") as file:
        start = file.read(4096)
    for name, sign in _SIGNS.items():
        if re.search(sign, start, re.IGNORECASE | re.MULTILINE):
            raise UserError(
                f"{path} is in the {name} format, which we do not read; "
                "convert it to YOLO, Pascal VOC or COCO"
            )
