"""The training loop."""

import dataclasses
import itertools
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from detectors.data.batches import Batch, Batches
from detectors.data.record import Dataset
from detectors.data.scenes import tiles_of
from detectors.data.windows import training_windows
from detectors.errors import UserError
from detectors.inference.finder import Finder
from detectors.inference.predictor import Predictor
from detectors.models.detector import Detector
from detectors.recipes import Recipe
from detectors.scoring.precision import score
from detectors.support.console import progress_bar, show
from detectors.support.hardware import spare_memory
from detectors.training.pace import Pace
from detectors.training.run_folder import Row, RunFolder
from detectors.training.settings import Settings
from detectors.training.step import Stepper
from detectors.training.team import Team

# Loss scaling overflows on purpose for a few steps, until it finds its level.
_MAX_BAD_STEPS = 20
# Asking how many steps were bad waits for the device, so it is done once in this many.
_CHECK_EVERY = 50


class Trainer:
    def __init__(
        self,
        model: Detector,
        dataset: Dataset,
        settings: Settings,
        team: Team,
        workers: int,
        started: float,
        recipe: Recipe | None = None,
    ) -> None:
        assert settings.batch_size
        assert settings.lr
        self.team, self.recipe = team, recipe or settings.chosen_recipe()
        self.lr, self.seed = settings.lr, settings.seed or 0
        self.validation = dataset.split("val")
        self.batches = Batches(
            training_windows(dataset.split("train"), model.tile),
            model.image_size,
            settings.batch_size,
            self.recipe.augmentation,
            self.seed,
            workers,
            team.process_index,
            team.num_processes,
            model.rendering,
            cache_bytes=spare_memory(),
            pinned=team.device.type == "cuda",
        )
        accumulated = max(round(self.recipe.accumulate_to / settings.batch_size), 1)
        self.stepper = Stepper(model, self.recipe, team, accumulated)
        self.model = model
        self.average, self.optimizer = self.stepper.average, self.stepper.optimizer
        self.average.model.prepare_for_scoring()
        self.pace = Pace(
            settings.epochs and settings.epochs * len(self.batches),
            settings.minutes and settings.minutes * 60,
            started,
        )
        self.log: list[Row] = []

    def state_dict(self) -> dict[str, Any]:
        scaler = self.team.scaler
        return {
            "model": self.model.state_dict(),
            "model_training": self.model.training_state(),
            "average": self.average.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "scaler": scaler.state_dict() if scaler else None,
            "pace": dataclasses.asdict(self.pace) | {"origin": -self.pace.elapsed()},
            "log": self.log,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self.model.load_training_state(state["model_training"])
        self.average.model.load_state_dict(state["average"])
        self.optimizer.load_state_dict(state["optimizer"])
        if self.team.scaler and state["scaler"]:
            self.team.scaler.load_state_dict(state["scaler"])
        pace = state["pace"] | {"origin": self.pace.origin + state["pace"]["origin"]}
        pace.pop("stepping_seconds", None)  # Release 0.1.0 stored it.
        self.pace = Pace(**pace)
        self.log = state["log"]

    def run(self, folder: RunFolder, identity: dict[str, Any]) -> None:
        """Trains to the end. `identity` is saved with the state, to say whose it is."""
        # The workers are forked before the progress bar has a thread.
        with (
            self.batches.stream(len(self.log), self._wants_mosaic) as batches,
            progress_bar() as bar,
        ):
            if self.team.process_index == 0 and not self.log:
                folder.save_state(identity | self.state_dict())
                folder.save_batch(first := next(batches), self.model.class_names)
                batches = itertools.chain([first], batches)
            if self.pace.total_seconds and not self.pace.last_report_seconds:
                self.pace.last_report_seconds = self._estimate_validation_seconds()
            task = bar.add_task("Training", total=1)
            while self.pace.progress < 1:
                row = self._epoch(batches, lambda: bar.update(task, completed=self.pace.progress))
                self.log.append(row)
                if self.team.from_first(self.pace.report_is_due):
                    began = time.monotonic()
                    self._report(row, folder, identity)
                    self.pace.add_report(time.monotonic() - began)
                show(_describe(row, self.pace.progress))

    def _estimate_validation_seconds(self) -> float:
        """From one batch. An R-CNN may take longer to score a picture than to learn from it."""
        predictor, tile = Predictor(self.average.model, self.team.device), self.model.tile
        # An untrained model has more faint detections for NMS than it will have by then.
        predictor.model.min_score = type(self.model).min_score
        sizes = [(one.width, one.height) for one in self.validation]
        count = sum(len(tiles_of(*size, tile)) for size in sizes) if tile else len(sizes)
        width, height = (tile, tile) if tile else sizes[0]
        scale = predictor.image_size / max(width, height)
        shape = (
            min(predictor.batch_size, count),
            math.ceil(height * scale),
            math.ceil(width * scale),
        )
        pictures = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
        for _ in range(2):  # The first pass also chooses its kernels.
            began = time.monotonic()
            list(predictor.stream(pictures, np.asarray))
        return (time.monotonic() - began) * count / len(pictures) / self.team.num_processes

    def _wants_mosaic(self, steps: int) -> bool:
        # Batches are made ahead, so a run of fixed length must go by the batch's own place.
        at = steps / self.pace.total_steps if self.pace.total_steps else self.pace.progress
        return at < self.recipe.augmentation.mosaic_until

    def _epoch(self, batches: Iterator[Batch], on_step: Callable[[], None]) -> Row:
        epoch, pace, first_step = len(self.log), self.pace, self.pace.steps
        seed = np.random.SeedSequence([self.seed, epoch, self.team.process_index])
        torch.manual_seed(int(seed.generate_state(1)[0]))
        totals: Counter[str] = Counter()  # They stay on the device until the epoch ends.
        waiting, began = 0.0, time.monotonic()
        ready = began
        for step, batch in enumerate(itertools.islice(batches, len(self.batches)), 1):
            waiting += time.monotonic() - ready
            lr = self.lr * self.recipe.lr_factor(pace.progress)
            totals.update(self.stepper.add_gradients(batch, pace.steps, pace.progress))
            if step % self.stepper.accumulated == 0 or step == len(self.batches):
                self.stepper.update(lr, pace.steps)
            if step % _CHECK_EVERY == 0 and self.optimizer.bad_steps_in_a_row > _MAX_BAD_STEPS:
                raise self._divergence()
            now = time.monotonic()
            pace.advance(now - ready)
            if pace.total_seconds:
                pace.progress = self.team.from_first(lambda: pace.progress)
            ready = now
            on_step()
            if pace.progress == 1:
                break
        steps = pace.steps - first_step
        losses = {f"loss_{name}": float(total) / steps for name, total in totals.items()}
        seconds = time.monotonic() - began  # Only now has the device caught up.
        return {
            "epoch": epoch + 1,
            "seconds": pace.elapsed(),
            "lr": lr,
            "loss": sum(losses.values()),
            **losses,
            "images_per_second": steps * self.batches.batch_size / seconds,
            "share_waiting_for_data": waiting / seconds,
        }

    def _divergence(self) -> UserError:
        return UserError(
            f"the loss is no longer finite at step {self.pace.steps}, so training has stopped; "
            "the last checkpoint is kept. Start again with a lower --lr"
        )

    def _report(self, row: Row, folder: RunFolder, identity: dict[str, Any]) -> None:
        team, average = self.team, self.average.model
        # Each process has its own BatchNorm statistics until here.
        team.copy_from_first([*self.model.buffers(), *average.buffers()])
        allowed = _MAX_BAD_STEPS if team.scaler else min(len(self.batches), _MAX_BAD_STEPS) - 1
        finite = torch.stack([tensor.isfinite().all() for tensor in average.state_dict().values()])
        if self.optimizer.bad_steps_in_a_row > allowed or not finite.all():
            raise self._divergence()
        share = math.ceil(len(self.validation) / team.num_processes)
        own = self.validation[team.process_index * share :][:share]
        finder = Finder(Predictor(average, team.device), tile=average.tile)
        found = team.gather(list(finder.on_samples(own)))
        overall = score(self.validation, found, average.class_names, by_size=False).overall
        best = max((earlier.get("ap", -1) for earlier in self.log), default=-1)
        row.update(ap=overall["ap"] or 0.0, ap50=overall["ap50"] or 0.0)
        row.update(self.model.after_validation(row["ap50"]))
        if team.process_index == 0:
            folder.save_results(average, self.log, is_best=row["ap"] >= best)
            folder.save_state(identity | self.state_dict())


def _describe(row: Row, progress: float) -> str:
    left = row["seconds"] * (1 - progress) / progress
    scores = f"  AP {row['ap']:.3f}  AP50 {row['ap50']:.3f}" if "ap" in row else ""
    return (
        f"epoch {row['epoch']:3}  {row['seconds']:5.0f} s, {left:4.0f} s left"
        f"  {row['images_per_second']:5.1f} images/s  loss {row['loss']:.3f}{scores}"
    )
