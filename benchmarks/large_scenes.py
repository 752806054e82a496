"""python -m benchmarks.large_scenes DATA WEIGHTS: small labelled chips, laid out as large scenes.

It counts the errors of merged tiles beside those of the chips one by one, and measures `predict`
on a 16-bit scene of the size of a Sentinel-1 product. That part needs Linux, and 1 GB of disk.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
import torch
from PIL import Image
from rasterio.control import GroundControlPoint
from torchvision.ops import box_area, box_iou

from benchmarks import records
from detectors import load, read_image
from detectors.data.images import open_scene
from detectors.data.record import Dataset, Sample
from detectors.data.sources import open_dataset
from detectors.inference.finder import Finder
from detectors.inference.predictor import Detections, Predictor

SCENE_WIDTH, TILES, MIN_SCORE = 8400, (512, 400), 0.25
PRODUCT_WIDTH, PRODUCT_HEIGHT, BORDER = 25_000, 17_000, 1000
TRAINING_WIDTH, CHIPS_IN_A_TRAINING_SCENE = 2932, 39
# The command's own peak. The one that its parent is told starts from the parent's size.
_REPORTING_PEAK = (
    "import atexit, runpy; atexit.register(lambda: print(open('/proc/self/status').read()));"
    "runpy.run_module('detectors', run_name='__main__')"
)


def lay_out(chips: Sequence[Sample], width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Row by row on black: the scene, its boxes, and each chip's x, y, x, y."""
    corners, x, y, bottom = [], 0, 0, 0
    for chip in chips:
        x, y = (0, bottom) if x + chip.width > width else (x, y)
        corners.append((x, y, x, y))
        x, bottom = x + chip.width, max(bottom, y + chip.height)
    pixels = np.zeros((bottom, width, 3), np.uint8)
    for chip, (x, y, *_) in zip(chips, corners, strict=True):
        pixels[y : y + chip.height, x : x + chip.width] = read_image(chip.path)
    boxes = [chip.boxes + corner for chip, corner in zip(chips, corners, strict=True)]
    return pixels, np.concatenate(boxes), np.array(corners)


def count_errors(found: Detections, truth: np.ndarray) -> dict[str, int]:
    """Best first, a box takes a free object at IoU 0.5. Classes are not told apart.

    Of the rest, a duplicate has that IoU with a taken one, and a fragment is 70% inside one.
    """
    boxes, objects = torch.tensor(found.boxes[np.argsort(-found.scores)]), torch.tensor(truth)
    overlaps, areas = box_iou(boxes, objects), box_area(boxes)[:, None]
    inside = overlaps / (1 + overlaps) * (areas + box_area(objects)) / areas
    counts = dict.fromkeys(("found", "duplicates", "fragments", "others"), 0)
    free = torch.ones(len(objects), dtype=torch.bool)
    for row, share in zip(overlaps, inside.amax(1), strict=True):
        best, which = (row * free).max(0)
        kind = "duplicates" if row.max() >= 0.5 else "fragments" if share >= 0.7 else "others"
        counts["found" if best >= 0.5 else kind] += 1
        free[which] &= best < 0.5
    return counts


def merge_errors(chips: Sequence[Sample], weights: Path) -> dict[str, dict[str, int]]:
    pixels, truth, corners = lay_out(chips, SCENE_WIDTH)
    model, device, ways = load(weights), torch.device("cpu"), {}
    for tile in TILES:
        # A chip is about as large as the first tile. It is zoomed as the smaller tiles are.
        size = round(model.image_size * TILES[0] / tile)
        each = Finder(Predictor(model, device, size), MIN_SCORE).on_samples(chips)
        moved = [one._replace(boxes=one.boxes + at) for one, at in zip(each, corners, strict=True)]
        joined = map(np.concatenate, zip(*moved, strict=True))
        ways[f"The chips one by one, at {size} pixels"] = Detections(*joined)
        finder = Finder(Predictor(model, device), MIN_SCORE, tile)
        ((_, found, _),) = finder.run([(open_scene(pixels), None)])
        ways[f"The scene, in tiles of {tile}"] = found
    return {way: count_errors(found, truth) for way, found in ways.items()}


def write_product(path: Path, chips: Sequence[Sample]) -> None:
    """The scene repeated, in strips of one row, with control points and an undeclared border."""
    grey = lay_out(chips, SCENE_WIDTH)[0][..., 0]
    deep, glare = grey.astype(np.uint16) * 4, grey == 255
    deep[glare] = 1020 * 64 ** np.random.default_rng(0).random(glare.sum())
    controls = [
        GroundControlPoint(y, x, 3 + 1.4e-4 * x - 2.5e-5 * y, 51 + 1.6e-5 * x + 9e-5 * y)
        for y in np.linspace(0, PRODUCT_HEIGHT, 10)
        for x in np.linspace(0, PRODUCT_WIDTH, 21)
    ]
    layout = {"width": PRODUCT_WIDTH, "height": PRODUCT_HEIGHT, "count": 1, "blockysize": 1}
    with rasterio.open(path, "w", dtype="uint16", gcps=controls, crs="EPSG:4326", **layout) as file:
        for top in range(0, PRODUCT_HEIGHT, 1000):
            rows = deep.take(range(top, top + 1000), 0, mode="wrap")
            strip = rows.take(range(PRODUCT_WIDTH), 1, mode="wrap")
            strip[:, :BORDER] = strip[:, -BORDER:] = 0
            file.write(strip, 1, window=((top, top + 1000), (0, PRODUCT_WIDTH)))


def measure_product(chips: Sequence[Sample], weights: Path) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        write_product(path := Path(folder, "product.tif"), chips)
        out, began = Path(folder, "found"), time.perf_counter()
        command = map(str, ("predict", weights, path, "--tile", TILES[0], "--out", out))
        status = subprocess.check_output([sys.executable, "-c", _REPORTING_PEAK, *command])
        return {
            "seconds": time.perf_counter() - began,
            "peak_bytes": 1024 * int(re.findall(rb"VmHWM:\s*(\d+)", status)[0]),
            "detections": len(json.loads((out / "predictions.geojson").read_bytes())["features"]),
            "drawing_bytes": (out / path.name).stat().st_size,
        }


def write_scenes(dataset: Dataset, folder: Path) -> None:
    """The data set in YOLO's layout, with many chips to a picture."""
    for split, chips in dataset.splits.items():
        for kind in ("images", "labels"):
            (folder / kind / split).mkdir(parents=True)
        for first in range(0, len(chips), CHIPS_IN_A_TRAINING_SCENE):
            some = chips[first : first + CHIPS_IN_A_TRAINING_SCENE]
            pixels, boxes, _ = lay_out(some, TRAINING_WIDTH)
            Image.fromarray(pixels).save(folder / "images" / split / f"{first}.tif")
            low, high = np.split(boxes / (pixels.shape[1::-1] * 2), 2, axis=1)
            labels = np.concatenate([chip.labels for chip in some])
            rows = np.column_stack([labels, (low + high) / 2, high - low])
            np.savetxt(folder / "labels" / split / f"{first}.txt", rows, "%g")
    splits = {split: f"images/{split}" for split in dataset.splits}
    (folder / "data.yaml").write_text(json.dumps(splits | {"names": dataset.classes}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    job = parser.add_mutually_exclusive_group(required=True)
    job.add_argument("weights", type=Path, nargs="?", help="of a model trained on the chips")
    job.add_argument("--write", type=Path, help="only make a data set of scenes in this folder")
    parser.add_argument("--keep", action="store_true", help="save it under benchmarks/results")
    arguments = parser.parse_args()
    dataset = open_dataset(arguments.data)
    if arguments.write:
        write_scenes(dataset, arguments.write)
        return
    chips = dataset.split("val")
    figures = {
        "errors": merge_errors(chips, arguments.weights),
        "product": measure_product(chips, arguments.weights),
    }
    print(json.dumps(figures, indent=2))
    if arguments.keep:
        records.keep("large-scenes", figures, seed=0)


if __name__ == "__main__":
    main()
