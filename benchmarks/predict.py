"""predict beside Ultralytics' YOLO11n: `python -m benchmarks.predict WEIGHTS FOLDER`.

Both read the files, find objects, draw them and write the drawings. The folder's pictures must
have one size. The videos are made from them.
"""

import argparse
import contextlib
import importlib.util
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
import torch
from torch import nn

import detectors
from benchmarks.harness import OURS
from benchmarks.offline import import_ultralytics
from benchmarks.records import keep

SIZE = 320
# Takes a source and a folder for drawings, or None. Gives each picture's scores.
Run = Callable[[Any, Path | None], list[np.ndarray]]


def write_video(path: Path, pictures: list[np.ndarray], width: int, height: int) -> Path:
    """H.264, in which each picture drifts sideways for five frames."""
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 25, {"preset": "veryfast"})
        stream.codec_context.width, stream.codec_context.height = width, height
        for picture in pictures:
            for shift in range(5):
                pixels: Any = np.roll(cv2.resize(picture, (width, height)), shift * width // 320, 1)
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    return path


def peers(pictures: list[np.ndarray], classes: int, folder: Path) -> dict[str, Any]:
    """YOLO11n in each runtime. Its weights are random, which changes nothing in its work."""
    ultralytics = import_ultralytics()
    tasks = importlib.import_module("ultralytics.nn.tasks")
    torch.manual_seed(0)
    network = tasks.DetectionModel("yolo11n.yaml", nc=classes, verbose=False)
    height, width = (round(s * SIZE / max(pictures[0].shape)) for s in pictures[0].shape[:2])
    shape = [-(-side // 32) * 32 for side in (height, width)]
    # Statistics of real activations, or these would fade to nothing and all scores be equal.
    for norm in network.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.momentum = 1.0
    images = np.stack([cv2.resize(one, shape[::-1]) for one in pictures[:32]])
    with torch.no_grad():
        network.train()(torch.from_numpy(images).permute(0, 3, 1, 2) / 255)
    torch.save({"model": network.eval(), "train_args": {}}, weights := folder / "yolo11n.pt")
    models = {"torch": ultralytics.YOLO(weights), "torch, batch 8": ultralytics.YOLO(weights)}
    for name, kind in (("ONNX Runtime", "onnx"), ("OpenVINO", "openvino")):
        if importlib.util.find_spec(kind):
            path = ultralytics.YOLO(weights).export(format=kind, imgsz=shape)
            models[name] = ultralytics.YOLO(path, task="detect")

    def run(name: str, source: Any, out: Path | None, threshold: float) -> list[np.ndarray]:
        cv2.setNumThreads(0)  # As it sets for itself.
        flags = {"imgsz": shape, "conf": threshold, "batch": 8 if "batch" in name else 1}
        results = models[name](source, stream=True, save=bool(out), save_dir=out or folder, **flags)
        return [one.boxes.conf.numpy() for one in results]

    return {name: partial(run, name) for name in models}


def with_as_many_boxes(ours: Run, rivals: dict[str, Any], sources: list[Any]) -> dict[str, Run]:
    """Gives the peers the threshold that leaves them as many boxes as we find."""
    count = sum(len(found) for one in sources for found in ours(one, None))
    scores = np.concatenate([part for one in sources for part in rivals["torch"](one, None, 1e-3)])
    threshold = float(np.sort(scores)[-count - 1])
    return {OURS: ours} | {name: partial(run, threshold=threshold) for name, run in rivals.items()}


def measure(runs: dict[str, Run], sources: list[Any], draw: bool, rounds: int) -> dict[str, Any]:
    """The contenders take turns, so that the machine's changes of pace fall on all of them."""
    rates: dict[str, list[float]] = {name: [] for name in runs}
    boxes, pictures = {}, set()
    for _ in range(rounds):
        for name, run in runs.items():
            with tempfile.TemporaryDirectory() if draw else contextlib.nullcontext() as out:
                folder, began = Path(out) if out else None, time.perf_counter()
                counts = [len(part) for one in sources for part in run(one, folder)]
                rates[name].append(len(counts) / (time.perf_counter() - began))
                if out and not {file.suffix for file in Path(out).iterdir()} - {"", ".json"}:
                    raise SystemExit(f"{name} wrote no drawings")
            boxes[name] = statistics.mean(counts)
            pictures.add(len(counts))
    if len(pictures) > 1:
        raise SystemExit(f"the contenders saw different numbers of pictures: {pictures}")
    medians = {name: statistics.median(values) for name, values in rates.items()}
    return {"pictures": pictures.pop(), "per_second": medians, "boxes": boxes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--keep", metavar="NAME", help="save as benchmarks/results/NAME.json")
    arguments = parser.parse_args()
    pictures = [detectors.read_image(path) for path in sorted(arguments.folder.iterdir())]
    (height, width), threads = pictures[0].shape[:2], torch.get_num_threads()
    pipeline = detectors.Pipeline(arguments.weights, image_size=SIZE, device="cpu")

    def ours(source: Any, out: Path | None) -> list[np.ndarray]:
        cv2.setNumThreads(-1)  # OpenCV's default.
        return [one.scores for one in pipeline.stream(source, out)]

    # One picture a call stays in torch, which so checks the route that long jobs take.
    model = detectors.load(arguments.weights)
    for picture, result in zip(pictures[:8], pipeline(pictures[:8]), strict=True):
        (expected,) = detectors.predict(model, picture, image_size=SIZE, device="cpu")
        np.testing.assert_allclose(result.boxes, expected.boxes, atol=0.01)

    with tempfile.TemporaryDirectory() as temporary:
        folder, some = Path(temporary), pictures[:: max(len(pictures) // 24, 1)]
        rivals = peers(some, len(pipeline.class_names), folder)
        small = write_video(folder / "small.mp4", some, width, height)
        large = write_video(folder / "large.mp4", some[::3], 1920, 1080)
        measure(with_as_many_boxes(ours, rivals, some[:4]), some[:4], draw=True, rounds=1)
        torch.set_num_threads(threads)  # Ultralytics leaves a core idle as it sets up a model.
        cases = {
            f"A folder of {width} x {height} JPEGs": ([arguments.folder], True),
            f"A {width} x {height} video": ([small], True),
            "A 1920 x 1080 video": ([large], True),
            "One array a call, not drawn": (some * 2, False),
        }
        figures = {}
        for case, (sources, draw) in cases.items():
            runs = with_as_many_boxes(ours, rivals, sources)
            figures[case] = measure(runs, sources, draw, arguments.rounds)
            rates, boxes = figures[case]["per_second"], figures[case]["boxes"]
            print(case, *(f"  {k}: {rates[k]:.0f}/s, {boxes[k]:.1f} boxes" for k in runs), sep="\n")
    if arguments.keep:
        record = {"model": model.name, "rounds": arguments.rounds, "cases": figures}
        keep(arguments.keep, record, seed=0)


if __name__ == "__main__":
    main()
