"""The zoo's checks, through its command line. Each runs in a process of its own."""

import argparse
import contextlib
import csv
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch

YOLOX = "saf-yolox-s"
FAMILIES = (YOLOX, "ms-yolov3", "yolov3-spp-simam", "attention-faster-rcnn", "st-faster-rcnn")
CHECKS = (*FAMILIES, "float16", "resume", "speed")
BATCH = 4


@dataclass
class Checks:
    scratch: Path
    rehearse: bool

    @property
    def device(self) -> str:
        return "cpu" if self.rehearse else "cuda"

    def family(self, model: str) -> None:
        one_stage = "yolo" in model
        with _never_waiting(not self.rehearse) if one_stage else contextlib.nullcontext():
            _detect(*self._training(model, self._scenes()))
        self._metrics()
        pictures, found = self.scratch / "data/images/val", self.scratch / "found"
        weights = self.scratch / "run/best.safetensors"
        _detect("predict", weights, pictures, f"--out={found}", f"--device={self.device}")
        assert (found / "predictions.json").is_file()

    def float16(self) -> None:
        with mock.patch(
            "detectors.training.team.training_precision", return_value="fp16"
        ) as choice:
            self.family(YOLOX)
        choice.assert_called()

    def resume(self) -> None:
        """Kills a run once it has saved an epoch."""
        words = [*self._training(YOLOX, self._scenes(), epochs=3), "--workers=0"]
        command = [sys.executable, "-u", "-m", "detectors", *words]
        pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(command, text=True, **pipes) as first:
            for line in first.stdout or ():
                print(line, end="")
                if " AP " in line:
                    first.kill()
        assert 0 < len(self._metrics()) < 3
        _detect(*words, "--resume")
        assert [row["epoch"] for row in self._metrics()] == [1, 2, 3]

    def speed(self, data: str | None, out: Path) -> None:
        from benchmarks import records

        source = data or self._scenes(8 if self.rehearse else 1280, enlarge=4)
        size, batch = (64, BATCH) if self.rehearse else (640, 16)
        _detect(*self._training(YOLOX, source, 4, size, batch))
        # The first epoch tunes cuDNN, and the last has no mosaics.
        epochs = self._metrics()[1:-1]
        names = "images_per_second", "share_waiting_for_data"
        figures = {name: statistics.mean(row[name] for row in epochs) for name in names}
        about = records.about(torch.device(self.device), 0, "make gpu-check ARGS=zoo-speed")
        setting = {"model": YOLOX, "image_size": size, "batch": batch, "data": data or "synthetic"}
        records.save(out / "training.json", {"about": about, **setting, **figures})
        print(json.dumps(figures))

    @property
    def _steps(self) -> int:
        return 2 if self.rehearse else 20

    def _scenes(self, count: int = 0, enlarge: int = 1) -> Path:
        from PIL import Image

        from detectors.data.demo import write_scenes

        folder = self.scratch / "data"
        write_scenes(folder, train=count or self._steps * BATCH, val=2 if self.rehearse else 8)
        for path in folder.glob("images/*/*.jpg") if enlarge > 1 else ():
            with Image.open(path) as small:
                large = small.resize((small.width * enlarge, small.height * enlarge))
            large.save(path, quality=92)
        return folder

    def _training(
        self, model: str, data: object, epochs: int = 1, size: int = 0, batch: int = BATCH
    ) -> list[str]:
        options = {
            "model": model,
            "out": self.scratch / "run",
            "epochs": epochs,
            "image-size": size or (64 if self.rehearse else 320),
            "batch-size": batch,
            "weights": "none",
            "device": self.device,
        }
        return ["train", str(data), *(f"--{name}={value}" for name, value in options.items())]

    def _metrics(self) -> list[dict[str, float]]:
        with (self.scratch / "run/metrics.csv").open(encoding="utf-8") as file:
            rows = [{k: float(v) for k, v in row.items() if v} for row in csv.DictReader(file)]
        assert all(math.isfinite(row["loss"]) for row in rows), rows
        return rows


def _detect(*words: object) -> None:
    from detectors.cli.app import run

    try:
        run([str(word) for word in words], time.monotonic())
    except SystemExit as ending:
        if ending.code:
            raise


@contextlib.contextmanager
def _never_waiting(on_gpu: bool) -> Iterator[None]:
    """In steps 3 to 5, torch raises at anything that makes the host wait for the GPU."""
    from detectors.training.step import Stepper

    def guarded(method: Callable[..., object]) -> Callable[..., object]:
        def call(stepper: Stepper, first: object, steps: int, *rest: object) -> object:
            arguments = stepper, first, steps, *rest
            if not (2 <= steps <= 4 and on_gpu):
                return method(*arguments)
            torch.cuda.set_sync_debug_mode("error")
            result = method(*arguments)
            torch.cuda.set_sync_debug_mode("default")
            return result

        return call

    with mock.patch.multiple(
        Stepper, add_gradients=guarded(Stepper.add_gradients), update=guarded(Stepper.update)
    ):
        yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=CHECKS)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--data")
    parser.add_argument("--rehearse", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        checks = Checks(Path(scratch), arguments.rehearse)
        if arguments.check in FAMILIES:
            checks.family(arguments.check)
        elif arguments.check == "speed":
            checks.speed(arguments.data, arguments.out)
        else:
            getattr(checks, arguments.check)()


if __name__ == "__main__":
    main()
