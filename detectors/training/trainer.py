"""The training loop."""

import dataclasses
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import broadcast, broadcast_object_list, gather_object

from detectors.data.augment import Picture
from detectors.data.batches import Batches
from detectors.data.geometry import as_images
from detectors.data.record import Dataset
from detectors.errors import UserError
from detectors.inference.predictor import Predictor
from detectors.models.detector import Detector
from detectors.scoring.precision import score
from detectors.support.console import progress_bar, say
from detectors.support.hardware import use_own_convolutions
from detectors.training.average import Average
from detectors.training.optimizers import make_optimizer
from detectors.training.pace import Pace
from detectors.training.run_folder import Row, RunFolder
from detectors.training.settings import Settings

T = TypeVar("T")
# Loss scaling overflows on purpose for a few steps, until it finds its level.
_MAX_BAD_STEPS = 20
# The average spans this share of the steps so far.
_AVERAGED_SHARE = 0.04


class Trainer:
    def __init__(
        self,
        model: Detector,
        dataset: Dataset,
        settings: Settings,
        accelerator: Accelerator,
        workers: int,
        started: float,
    ) -> None:
        assert settings.batch_size
        assert settings.lr
        self.accelerator, self.recipe = accelerator, settings.chosen_recipe()
        self.lr, self.seed = settings.lr, settings.seed or 0
        self.validation = dataset.split("val")
        self.batches = Batches(
            dataset.split("train"),
            model.image_size,
            settings.batch_size,
            self.recipe.augmentation,
            self.seed,
            workers,
            accelerator.process_index,
            accelerator.num_processes,
            model.rendering,
        )
        self.accumulated = max(round(self.recipe.accumulate_to / settings.batch_size), 1)
        model.to(accelerator.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        use_own_convolutions(model.train(), accelerator.device)
        self.model, self.average = model, Average(model)
        self.norms = [
            (module, module.momentum)
            for module in model.modules()
            if isinstance(module, torch.nn.BatchNorm2d) and module.momentum
        ]
        self.network, self.optimizer = accelerator.prepare(
            model, make_optimizer(model, self.recipe, self.lr)
        )
        self.pace = Pace(
            settings.epochs and settings.epochs * len(self.batches),
            settings.minutes and settings.minutes * 60,
            started,
        )
        self.log: list[Row] = []
        self.bad_steps = 0

    def state_dict(self) -> dict[str, Any]:
        scaler = self.accelerator.scaler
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
        if self.accelerator.scaler and state["scaler"]:
            self.accelerator.scaler.load_state_dict(state["scaler"])
        self.pace = Pace(**state["pace"] | {"origin": self.pace.origin + state["pace"]["origin"]})
        self.log = state["log"]

    def run(self, folder: RunFolder, identity: dict[str, Any]) -> None:
        """Trains to the end. `identity` is saved with the state, to say whose it is."""
        if self.accelerator.is_main_process and not self.log:
            folder.save_state(identity | self.state_dict())
        with progress_bar() as bar:
            task = bar.add_task("Training", total=1)
            while self.pace.progress < 1:
                row = self._epoch(lambda: bar.update(task, completed=self.pace.progress))
                self.log.append(row)
                if self._agreed(self.pace.report_is_due()):
                    began = time.monotonic()
                    self._report(row, folder, identity)
                    self.pace.add_report(time.monotonic() - began)
                say(_describe(row, self.pace.progress))

    def _agreed(self, value: T) -> T:
        """The first process's value."""
        agreed: T = broadcast_object_list([value])[0]
        return agreed

    def _epoch(self, on_step: Callable[[], None]) -> Row:
        epoch, pace, first_step = len(self.log), self.pace, self.pace.steps
        seed = np.random.SeedSequence([self.seed, epoch, self.accelerator.process_index])
        torch.manual_seed(int(seed.generate_state(1)[0]))

        def wants_mosaic(step: int) -> bool:
            # Batches are made ahead, so a run of fixed length must go by the batch's own place.
            at = (first_step + step) / pace.total_steps if pace.total_steps else pace.progress
            return at < self.recipe.augmentation.mosaic_until

        totals: Counter[str] = Counter()
        waiting, began = 0.0, time.monotonic()
        ready = began
        for step, batch in enumerate(self.batches.epoch(epoch, wants_mosaic), 1):
            waiting += time.monotonic() - ready
            totals.update(
                self._step(batch, step % self.accumulated == 0 or step == len(self.batches))
            )
            now = time.monotonic()
            pace.advance(now - ready, len(self.validation) / self.batches.batch_size)
            if pace.total_seconds:
                pace.progress = self._agreed(pace.progress)
            ready = now
            on_step()
            if pace.progress == 1:
                break
        steps = pace.steps - first_step
        return {
            "epoch": epoch + 1,
            "seconds": pace.elapsed(),
            "lr": self.optimizer.param_groups[0]["lr"],
            "loss": float(sum(totals.values())) / steps,
            **{f"loss_{name}": float(total) / steps for name, total in totals.items()},
            "images_per_second": steps * self.batches.batch_size / (ready - began),
            "share_waiting_for_data": waiting / (ready - began),
        }

    def _step(self, batch: Sequence[Picture], update: bool) -> dict[str, torch.Tensor]:
        device, recipe, progress = self.accelerator.device, self.recipe, self.pace.progress
        finishing = progress >= recipe.augmentation.mosaic_until
        self.model.set_phase(progress < recipe.warm_up, finishing)
        for norm, momentum in self.norms:
            # A short run would end before the statistics had forgotten their start.
            norm.momentum = max(momentum, 1 / (4 + self.pace.steps / 10))
            # Whole pictures have other statistics than mosaics, and the rate is by then too low
            # for the weights to follow them.
            norm.training = not (finishing and recipe.settle_norms)
        targets = [
            {
                "boxes": torch.from_numpy(one.boxes).to(device, non_blocking=True),
                "labels": torch.from_numpy(one.labels).to(device, non_blocking=True),
            }
            for one in batch
        ]
        losses = self.network(as_images([one.pixels for one in batch], device), targets)
        self.accelerator.backward(sum(losses.values()) / self.accumulated)
        if update:
            self._update()
        return {name: loss.detach() for name, loss in losses.items()}

    def _update(self) -> None:
        recipe = self.recipe
        for group in self.optimizer.param_groups:
            group["lr"] = self.lr * recipe.lr_factor(self.pace.progress)
        norm = self.accelerator.clip_grad_norm_(self.model.parameters(), recipe.max_gradient_norm)
        self.bad_steps = 0 if math.isfinite(norm) else self.bad_steps + 1
        if self.bad_steps > _MAX_BAD_STEPS:
            raise self._divergence()
        # A scaler skips a bad step by itself, and must see it to lower its scale.
        if not self.bad_steps or self.accelerator.scaler:
            self.optimizer.step()
        self.optimizer.zero_grad()
        updates = self.pace.steps / self.accumulated
        self.average.update(min(updates * _AVERAGED_SHARE, 10_000) if recipe.averaging else 1)

    def _divergence(self) -> UserError:
        return UserError(
            f"the loss is no longer finite at step {self.pace.steps}, so training has stopped; "
            "the last checkpoint is kept. Start again with a lower --lr"
        )

    def _report(self, row: Row, folder: RunFolder, identity: dict[str, Any]) -> None:
        accelerator, average = self.accelerator, self.average.model
        # Each process has its own BatchNorm statistics until here.
        broadcast([*self.model.buffers(), *average.buffers()])
        stuck = self.bad_steps >= min(len(self.batches), _MAX_BAD_STEPS) and not accelerator.scaler
        if stuck or not all(tensor.isfinite().all() for tensor in average.state_dict().values()):
            raise self._divergence()
        share = math.ceil(len(self.validation) / accelerator.num_processes)
        own = self.validation[accelerator.process_index * share :][:share]
        found = gather_object(list(Predictor(average, accelerator.device).on_samples(own)))
        overall = score(self.validation, found, average.class_names, by_size=False).overall
        best = max((earlier.get("ap", -1) for earlier in self.log), default=-1)
        row.update(ap=overall["ap"] or 0.0, ap50=overall["ap50"] or 0.0)
        row.update(self.model.after_validation(row["ap50"]))
        if accelerator.is_main_process:
            folder.save_results(average, self.log, is_best=row["ap"] >= best)
            folder.save_state(identity | self.state_dict())


def _describe(row: Row, progress: float) -> str:
    left = row["seconds"] * (1 - progress) / progress
    scores = f"  AP {row['ap']:.3f}  AP50 {row['ap50']:.3f}" if "ap" in row else ""
    return (
        f"epoch {row['epoch']:3}  {row['seconds']:5.0f} s, {left:4.0f} s left"
        f"  {row['images_per_second']:5.1f} images/s  loss {row['loss']:.3f}{scores}"
    )
