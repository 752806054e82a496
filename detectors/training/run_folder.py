"""The files of a run. resume.pt is written last, so the others are never behind it."""

import csv
import io
import json
import os
import platform
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy
import torch
import torchvision

import fracconv
from detectors import checkpoint
from detectors.data.batches import Batch
from detectors.data.record import Dataset
from detectors.errors import UserError
from detectors.models.detector import Detector
from detectors.support import plots
from detectors.support.files import write_file
from detectors.support.pickles import read_tensors
from detectors.training.settings import Settings
from detectors.training.team import Team

Row = dict[str, float]
RESUME_VERSION = 1
_STATE_KEYS = {"settings", "description", "data", "processes", "model", "average", "pace", "log"}
_FILES = ("resume.pt", "last.safetensors", "best.safetensors", "metrics.csv")


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def earlier_state(self, resume: bool) -> dict[str, Any] | None:
        """None if the run is new."""
        if not any((self.path / name).exists() for name in _FILES):
            return None
        if not resume:
            raise UserError(f"{self.path} already holds a run; pass --resume, or another --out")
        if not (path := self.path / "resume.pt").exists():
            raise UserError(f"{path} is missing; train with --weights into another --out instead")
        state = read_tensors(path)
        if state.get("format_version") != RESUME_VERSION:
            raise UserError(f"{path} is not a version {RESUME_VERSION} resume file")
        if missing := _STATE_KEYS - state.keys():
            raise UserError(f"{path} is damaged: it has no {min(missing)!r}")
        return state

    def save_record(
        self, data: Any, dataset: Dataset, asked: Settings, model: Detector, team: Team, **more: Any
    ) -> None:
        """For people to read. Resuming does not depend on it."""
        libraries = (fracconv, torch, torchvision, numpy, cv2)
        record = {
            "arguments": {k: v for k, v in asdict(asked).items() if v not in (None, {})},
            **more,
            "model": {"options": model.options, "class_names": model.class_names},
            "data": {"path": os.path.abspath(data) if data != "demo" else data}
            | {"format": dataset.format, "fingerprint": dataset.fingerprint()}
            | {f"{name}_images": len(samples) for name, samples in dataset.splits.items()},
            "versions": {"python": platform.python_version()}
            | {library.__name__: library.__version__ for library in libraries},
            "machine": {"system": platform.platform(), "device": str(team.device)}
            | {"backend": fracconv.backend(team.device), "precision": team.precision}
            | {"processes": team.num_processes, "threads": torch.get_num_threads()},
        }
        text = json.dumps(record, indent=2, ensure_ascii=False) + "\n"
        write_file(self.path / "run.json", text.encode(errors="backslashreplace"))

    def save_batch(self, batch: Batch, classes: Sequence[str]) -> None:
        parts = batch.pixels[:8], batch.boxes.split(batch.counts), batch.labels.split(batch.counts)
        panels = [
            plots.Panel(pixels.numpy(), "", boxes.numpy(), labels.numpy())
            for pixels, boxes, labels in zip(*parts, strict=False)
        ]
        plots.sheet(panels, plots.numbered(classes), self.path / "batch.png")

    def save_state(self, state: dict[str, Any]) -> None:
        # Through memory, because torch hides the cause when a write fails.
        content = io.BytesIO()
        torch.save({"format_version": RESUME_VERSION, **state}, content)
        write_file(self.path / "resume.pt", content.getbuffer())

    def save_results(self, model: Detector, log: Sequence[Row], is_best: bool) -> None:
        for name in ["best", "last"] if is_best else ["last"]:
            checkpoint.save(model, self.path / f"{name}.safetensors")
        text = io.StringIO()
        table = csv.DictWriter(text, list(dict.fromkeys(key for row in log for key in row)))
        table.writeheader()
        table.writerows({key: f"{value:.6g}" for key, value in row.items()} for row in log)
        write_file(self.path / "metrics.csv", text.getvalue().encode())
        plots.learning_curves(log, self.path / "curves.png")
        if fields := model.learned_fields():
            plots.fields(fields, self.path / "fields.png")
