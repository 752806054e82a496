"""Small data sets in each format, and the command line in this process."""

import json
import os
import subprocess
import sys
import time
from xml.sax.saxutils import escape

import numpy as np
import pytest
import torch
from PIL import Image

from detectors.cli import app as cli
from detectors.data.record import Sample
from tools.native import ROOT

SHARED_DATA = ROOT.parent / "shared/data"
SIZE = 100, 80
# For each split and image: (class, x1, y1, x2, y2).
SCENES = {
    "train": {
        "a": [("boat", 10, 20, 50, 40), ("ship", 60, 10, 90, 70)],
        "b": [("ship", 0, 0, 25, 16)],
        "c": [],
    },
    "val": {"d": [("boat", 30, 30, 70, 60)]},
}
CLASSES = ["boat", "ship"]


def run(*arguments):
    """Returns the error message, or None."""
    with pytest.raises(SystemExit) as stop:
        cli.run([str(argument) for argument in arguments], time.monotonic())
    return stop.value.code or None


def train_in_two_processes(data, folder, **settings):
    """Each has a folder of its own, and both must end alike. Returns each epoch's AP50."""
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    script = ROOT / "tests/zoo/train_each_rank.py", data, folder, json.dumps(settings)
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
    subprocess.run([*launch, "--local-addr=127.0.0.1", *script], env=environment, check=True)
    first, second = (torch.load(folder / f"{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    return first[-1]


def save_image(path, size=SIZE, **options):
    """Noise that follows from the file's name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng([*os.fsencode(path.stem)]).integers(
        256, size=(*size[::-1], 3), dtype=np.uint8
    )
    Image.fromarray(noise).save(path, **options)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())


def voc_xml(boxes, size=SIZE, extra=""):
    objects = "".join(
        f"<object><name>{escape(name)}</name>{extra}<bndbox><xmin>{x1}</xmin><ymin>{y1}</ymin>"
        f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>\n"
        for name, x1, y1, x2, y2 in boxes
    )
    sides = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation>\n{sides}\n{objects}</annotation>\n"


def yolo_rows(boxes, size=SIZE, classes=CLASSES):
    width, height = size
    return "".join(
        f"{classes.index(name)} {(x1 + x2) / 2 / width:.6f} {(y1 + y2) / 2 / height:.6f} "
        f"{(x2 - x1) / width:.6f} {(y2 - y1) / height:.6f}\n"
        for name, x1, y1, x2, y2 in boxes
    )


def coco_json(images, classes=CLASSES, sizes=None):
    content = {"images": [], "annotations": []}
    content["categories"] = [{"id": i + 1, "name": name} for i, name in enumerate(classes)]
    for index, (stem, boxes) in enumerate(images.items()):
        width, height = sizes[stem] if sizes else SIZE
        image = {"id": index, "file_name": f"{stem}.jpg", "width": width, "height": height}
        content["images"].append(image)
        for name, x1, y1, x2, y2 in boxes:
            box = {"bbox": [x1, y1, x2 - x1, y2 - y1], "category_id": classes.index(name) + 1}
            content["annotations"].append({"id": 0, "image_id": index, **box})
    return content


def write_voc(root, scenes=SCENES):
    for split, images in scenes.items():
        write(root / f"ImageSets/Main/{split}.txt", "\n".join(images) + "\n")
        for stem, boxes in images.items():
            save_image(root / f"JPEGImages/{stem}.jpg")
            write(root / f"Annotations/{stem}.xml", voc_xml(boxes))
    return root


def write_yolo(root, scenes=SCENES, classes=CLASSES):
    splits = "".join(f"{split}: images/{split}\n" for split in scenes)
    write(root / "data.yaml", f"{splits}names: {json.dumps(classes)}\n")
    for split, images in scenes.items():
        for stem, boxes in images.items():
            save_image(root / f"images/{split}/{stem}.jpg")
            write(root / f"labels/{split}/{stem}.txt", yolo_rows(boxes, classes=classes))
    return root


def write_coco(root, scenes=SCENES):
    for split, images in scenes.items():
        write(root / f"annotations/instances_{split}2017.json", json.dumps(coco_json(images)))
        for stem in images:
            save_image(root / f"{split}2017/{stem}.jpg")
    return root


WRITERS = {"voc": write_voc, "yolo": write_yolo, "coco": write_coco}


def contents(dataset):
    """In the form of SCENES."""
    return {
        split: {
            one.path.stem: [
                (dataset.classes[label], *box)
                for label, box in zip(one.labels, one.boxes.tolist(), strict=True)
            ]
            for one in samples
        }
        for split, samples in dataset.splits.items()
    }


def sample(path, size, boxes, labels, kinds=None, areas=None, digest=0):
    boxes, labels = np.array(boxes, np.float32).reshape(-1, 4), np.array(labels, np.int64)
    kinds = np.zeros_like(labels) if kinds is None else np.array(kinds)
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1) if areas is None else np.array(areas)
    return Sample(path, *size, boxes, labels, kinds, areas, digest)


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    write(path, json.dumps(content))


def target(*rows):
    """From rows of (label, x1, y1, x2, y2)."""
    table = torch.tensor(rows, dtype=torch.float32).reshape(-1, 5)
    return {"boxes": table[:, 1:], "labels": table[:, 0].long()}


def parameter_count(model):
    return sum(parameter.numel() for parameter in model.parameters())


def small_options(name):
    """Options that make any model quick on a CPU."""
    if "rcnn" in name:
        return {"rois": 16, "proposals": 20}
    return {"width": 0.125} if "yolov3" in name else {}


def small_flags(name):
    return [f"--set={key}={value}" for key, value in small_options(name).items()]


def coloured_box(pixels, channel):
    """The box around the pixels where one channel is lit and the others are not, or None."""
    others = np.delete(pixels, channel, 2).max(2).astype(int)
    rows, columns = np.nonzero(pixels[..., channel] - others > 100)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1] if len(rows) else None
