"""fracconv-detect inspect"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from detectors.data.images import Rendering, open_scene
from detectors.data.labels.coco_export import write_coco
from detectors.data.record import Kind, Sample, box_sizes, natural_image_size
from detectors.data.sources import open_dataset
from detectors.data.splits import for_inspection, twins
from detectors.data.windows import choose_tile, training_windows
from detectors.models.clustering import count_distinct, k_means
from detectors.models.yolox.fields import STRIDES, fit_fields
from detectors.support import plots
from detectors.support.console import print_table, printable, say

_COLUMNS = ("images", "boxes", "backgrounds", "ignored")
_PANELS = 12


def inspect(
    data: str,
    as_json: bool,
    out: Path | None,
    coco: Path | None,
    image_size: int | None,
    **bands_and_stretch: Any,
) -> None:
    dataset = for_inspection(open_dataset(data, rendering := Rendering(**bands_and_stretch)))
    report = dataset.report
    splits = {name: _counts(samples, dataset.classes) for name, samples in dataset.splits.items()}
    if as_json:
        repairs = report.counts()
        facts = {"format": dataset.format, "classes": dataset.classes, "splits": splits}
        identical = [[[split, str(one.path)] for split, one in group] for group in twins(dataset)]
        print(
            json.dumps(facts | {"repairs": repairs, "notes": report.notes, "identical": identical})
        )
    else:
        print(f"Format: {dataset.format}", *map(printable, report.lines()), "", sep="\n")
        print_table(("split", *_COLUMNS), [(s, *map(n.get, _COLUMNS)) for s, n in splits.items()])
        print()
        rows = [(c, *(n["per_class"][c] for n in splits.values())) for c in dataset.classes]
        print_table(("class", *splits), rows)
    if coco:
        say(f"Saved {', '.join(map(str, write_coco(dataset, coco)))}")
    if out:
        samples = next(iter(dataset.splits.values()))
        paths = plots.paths(out, "boxes", "labels")
        _plot_sizes(samples, image_size or natural_image_size(samples), paths[0])
        shown = _examples(samples)
        panels = [p for one in shown for p in _panels(one, rendering, _PANELS // len(shown))]
        plots.sheet(panels, plots.numbered(dataset.classes), paths[1])
        say(f"Saved {paths[0]}, {paths[1]}")


def _counts(samples: Sequence[Sample], classes: Sequence[str]) -> dict[str, Any]:
    labels = np.concatenate([one.labels for one in samples])
    per_class = np.bincount(labels, minlength=len(classes)).tolist()
    return {
        "images": len(samples),
        "boxes": len(labels),
        "backgrounds": sum(not len(one.boxes) for one in samples),
        "ignored": sum(int((one.kinds != Kind.ORDINARY).sum()) for one in samples),
        "per_class": dict(zip(classes, per_class, strict=True)),
    }


def _plot_sizes(samples: Sequence[Sample], image_size: int, path: Path) -> None:
    windows = training_windows(samples, choose_tile(samples, image_size, None))
    sizes = box_sizes(windows, image_size)
    marks = {
        f"fields at stride {stride}": np.array(fields)[:, ::-1] * stride
        for stride, fields in zip(STRIDES, fit_fields(sizes, image_size), strict=True)
    }
    if count_distinct(sizes) >= 9:
        marks["anchors"] = k_means(sizes, 9)
    plots.box_shapes(sizes, marks, f"Box sizes in pixels, at image size {image_size}", path)


def _examples(samples: Sequence[Sample]) -> list[Sample]:
    """An image of each class, rarest first, and then any that have boxes."""
    shuffled = sorted((one for one in samples if len(one.boxes)), key=lambda one: one.digest)
    showing = {label: one for one in shuffled for label in one.labels.tolist()}
    counts = np.bincount(np.concatenate([one.labels for one in samples]))
    ranked = [showing[label] for label in sorted(showing, key=lambda label: counts[label])]
    return list({one.path: one for one in ranked + shuffled}.values())[:_PANELS]


def _panels(sample: Sample, rendering: Rendering, most: int) -> list[plots.Panel]:
    """The whole picture, or parts of it if its typical box would be a speck."""
    scene, title = open_scene(sample.path, rendering), [plots.short(sample.path.name)]
    boxes, side = sample.boxes, max(sample.width, sample.height)
    if side > max(60 * (typical := np.median(boxes[:, 2:] - boxes[:, :2])), 640):
        side, centres = max(15 * int(typical), 320), boxes[:: max(len(boxes) // most, 1)][:most]
    else:
        centres = boxes[:1]
    return [plots.close_up(scene, box, side, title, boxes, sample.labels) for box in centres]
