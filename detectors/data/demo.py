"""Small synthetic sea scenes, the same every time, written out as a YOLO data set."""

import atexit
import functools
import shutil
import tempfile
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

WIDTH, HEIGHT = 160, 128
# Hull colour, and the range of lengths in pixels.
SHIPS = {"cargo": ((170, 70, 50), (34, 60)), "boat": ((235, 235, 225), (14, 26))}
_HULL = np.array([(-0.5, -0.12), (0.28, -0.12), (0.5, 0), (0.28, 0.12), (-0.5, 0.12)])
_BRIDGE = np.array([(-0.4, -0.07), (-0.22, -0.07), (-0.22, 0.07), (-0.4, 0.07)])


@functools.cache
def demo_folder() -> Path:
    folder = Path(tempfile.mkdtemp(prefix="fracconv-demo-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    write_scenes(folder, train=192, val=32)
    return folder


def write_scenes(folder: Path, **counts: int) -> None:
    random = np.random.default_rng(0)
    for split, count in counts.items():
        for kind in ("images", "labels"):
            (folder / kind / split).mkdir(parents=True)
        for index in range(count):
            pixels, rows = _scene(random)
            name = f"synthetic-{index:03}"
            Image.fromarray(pixels).save(folder / "images" / split / f"{name}.jpg", quality=92)
            (folder / "labels" / split / f"{name}.txt").write_text("\n".join(rows))
    splits = "".join(f"{split}: images/{split}\n" for split in counts)
    (folder / "data.yaml").write_text(f"{splits}names: [{', '.join(SHIPS)}]\n")


def _scene(random: np.random.Generator) -> tuple[np.ndarray, list[str]]:
    swell = cv2.resize(random.normal(0, 9, (HEIGHT // 6, WIDTH // 20)), (WIDTH, HEIGHT))
    waves = swell + random.normal(0, 4, (HEIGHT, WIDTH))
    sea = random.uniform((15, 55, 85), (45, 95, 135)) + waves[..., None]
    pixels = sea.clip(0, 255).astype(np.uint8)
    rows = []
    # A ship to a quarter of the scene, so that none overlap.
    for quarter in random.permutation(4)[: random.integers(1, 5)]:
        label = int(random.integers(len(SHIPS)))
        colour, lengths = list(SHIPS.values())[label]
        heading = random.normal(0, 0.45) + np.pi * random.integers(2)
        cos, sin = np.cos(heading), np.sin(heading)
        pose = random.uniform(*lengths) * np.array([[cos, sin], [-sin, cos]])
        hull, room = _HULL @ pose, np.array([WIDTH, HEIGHT]) / 2
        centre = random.uniform(-hull.min(0), room - hull.max(0)) + room * divmod(quarter, 2)
        for outline, paint in ((_HULL, colour), (_BRIDGE, (90, 90, 100))):
            # OpenCV takes sixteenths of a pixel, and counts from a pixel's centre.
            points = ((outline @ pose + centre - 0.5) * 16).round().astype(np.int32)
            cv2.fillConvexPoly(pixels, points, paint, cv2.LINE_AA, shift=4)
        low, high = hull.min(0) + centre, hull.max(0) + centre
        box = np.concatenate([(low + high) / 2, high - low]) / np.tile(2 * room, 2)
        rows.append(" ".join([str(label), *(f"{value:.5f}" for value in box)]))
    return pixels, rows
