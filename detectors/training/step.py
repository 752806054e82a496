"""One step of training. For a one-stage model the host only queues work, and never waits for it."""

import torch
from torch import Tensor

from detectors.data.batches import Batch
from detectors.models.detector import Detector
from detectors.recipes import Recipe
from detectors.support.hardware import use_own_convolutions
from detectors.training.average import WeightAverage
from detectors.training.optimizers import Optimizer
from detectors.training.team import Team

# The average spans this share of the updates so far.
_AVERAGED_SHARE = 0.04


class Stepper:
    """`steps` counts the batches so far, and `progress` is the share of the run that is done.

    Args:
        accumulated: How many batches' gradients add up for an update.
    """

    def __init__(self, model: Detector, recipe: Recipe, team: Team, accumulated: int = 1) -> None:
        self.recipe, self.team, self.accumulated = recipe, team, accumulated
        model.to(team.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        use_own_convolutions(model.train(), team.device)
        self.model, self.average = model, WeightAverage(model)
        self.norms = [
            (module, module.momentum)
            for module in model.modules()
            if isinstance(module, torch.nn.BatchNorm2d) and module.momentum
        ]
        self.network = team.prepare(model)
        self.optimizer = Optimizer(model, recipe)

    def add_gradients(self, batch: Batch, steps: int, progress: float) -> dict[str, Tensor]:
        """Returns the losses, still on the device."""
        finishing = progress >= self.recipe.augmentation.mosaic_until
        self.model.set_phase(progress < self.recipe.warm_up, finishing)
        for norm, momentum in self.norms:
            # A short run would end before the statistics had forgotten their start.
            norm.momentum = max(momentum, 1 / (4 + steps / 10))
            # Whole pictures have other statistics than mosaics, and the rate is by then too low
            # for the weights to follow them.
            norm.training = not (finishing and self.recipe.settle_norms)
        losses = self.network(*batch.on(self.team.device))
        self.team.backward(sum(losses.values()) / self.accumulated)
        return {name: loss.detach() for name, loss in losses.items()}

    def update(self, lr: float, steps: int) -> None:
        if scaler := self.team.scaler:
            # Not scaler.step(), which asks the device whether to skip: the optimiser sees to that.
            scaler.unscale_(self.optimizer)  # type: ignore[arg-type]
            scaler.update()
        self.optimizer.step(lr)
        memory = min(steps / self.accumulated * _AVERAGED_SHARE, 10_000)
        self.average.update(memory if self.recipe.averaging else 1)
