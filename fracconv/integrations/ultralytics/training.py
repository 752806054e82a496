"""Trainers that use our assigners, and keep our layers when they rebuild the model."""

import warnings
from typing import Any

import torch
import ultralytics
from torch import nn
from ultralytics.utils import LOGGER

from fracconv.checks import real_number
from fracconv.integrations.ultralytics.assigners import fast_assigners
from fracconv.layers import FracConv2d
from fracconv.surgery import convert, parameter_groups

FIELD_LR = 0.01
ADAM_BETA_2, ADAM_EPS = 0.999, 1e-8  # torch's defaults.
# By a layer's name: its kernel size, its field, and whether that is learned.
Fields = dict[str, tuple[tuple[int, ...], tuple[float, ...], bool]]


class YOLO(ultralytics.YOLO):  # type: ignore[misc]
    """Ultralytics' `YOLO`, whose training uses our assigners and keeps converted layers."""

    def train(self, trainer: Any = None, *, field_lr: float = FIELD_LR, **options: Any) -> Any:
        """As Ultralytics' `train`. Learned fields get the rate `field_lr`, and no weight decay."""
        trainer = trainer or self.task_map[self.task]["trainer"]
        return super().train(adapt_trainer(trainer, self.model, field_lr=field_lr), **options)


def adapt_trainer(trainer: type, model: Any = None, *, field_lr: float = FIELD_LR) -> type:
    """A subclass of one of Ultralytics' trainers that does what our `YOLO.train` does.

    Args:
        model: The network whose converted layers are to be kept. Without it, only those of the
            checkpoint that training starts from are.
    """
    if not 0 <= real_number("field_lr", field_lr) < float("inf"):
        raise ValueError(f"field_lr must be finite and at least 0, got {field_lr}")
    bases = (trainer,) if issubclass(trainer, _Adapted) else (_Adapted, trainer)
    # Ultralytics makes the instance, in each GPU's process too, so the class holds the settings.
    return type(trainer.__name__, bases, {"field_lr": field_lr, "fields": _fields_of(model)})


class _Adapted:
    keeps_fracconv_layers = True
    field_lr: float
    fields: Fields
    optimizer: Any
    resume: bool
    scheduler: Any

    def train(self) -> Any:
        with fast_assigners():
            return super().train()  # type: ignore[misc]

    def get_model(self, cfg: Any = None, weights: Any = None, verbose: bool = True) -> Any:
        """Ultralytics builds it anew from its YAML, and copies over the tensors that both have."""
        model = super().get_model(cfg=cfg, weights=weights, verbose=verbose)  # type: ignore[misc]
        fields = ({} if self.resume else self.fields) | _fields_of(weights)
        lost = [name for name, wanted in fields.items() if not _put_back(model, name, *wanted)]
        if lost:
            warnings.warn(
                f"the model that Ultralytics built from its YAML has no place for {lost}, so these "
                "fractional convolutions are not trained; make them rows of the YAML",
                stacklevel=2,
            )
        if fields and verbose:
            LOGGER.info(f"fracconv: kept {len(fields) - len(lost)} fractional convolutions")
        return model

    def build_optimizer(self, model: nn.Module, *arguments: Any, **options: Any) -> Any:
        optimizer = super().build_optimizer(model, *arguments, **options)  # type: ignore[misc]
        own = parameter_groups(model, self.field_lr)[1]
        fields, settings = set(own["params"]), None
        for group in optimizer.param_groups:
            if not fields.isdisjoint(group["params"]):
                group["params"], settings = [p for p in group["params"] if p not in fields], group
        if settings is not None:
            optimizer.add_param_group({**settings, **own, "param_group": "field"})
            if type(optimizer).__name__.endswith("SGD"):
                optimizer.register_step_pre_hook(_scale_field_gradients)
        return optimizer

    def resume_training(self, ckpt: Any) -> None:
        """The fields go on at the rate that the run began with, as the weights do."""
        super().resume_training(ckpt)  # type: ignore[misc]
        for index, group in enumerate(self.optimizer.param_groups):
            if group.get("param_group") == "field":
                self.scheduler.base_lrs[index] = group["initial_lr"]


def _scale_field_gradients(optimizer: Any, *_: Any) -> None:
    """Divides them by their running size, as Adam does, so that a step is about the rate in pixels.

    SGD would otherwise move fields about 100 times less. The running size is kept in the parameter
    group, which checkpoints save.
    """
    group = next(one for one in optimizer.param_groups if one.get("param_group") == "field")
    fields = group["params"]
    grads = torch.stack([torch.zeros_like(one) if one.grad is None else one.grad for one in fields])
    group["steps"] = group.get("steps", 0) + 1
    before = group.get("mean_square", torch.zeros_like(grads)).to(grads)
    group["mean_square"] = before.lerp(grads.square(), max(1 / group["steps"], 1 - ADAM_BETA_2))
    # Momentum adds each gradient up 1 / (1 - momentum) times.
    scaled = grads * (1 - group["momentum"]) / (group["mean_square"].sqrt() + ADAM_EPS)
    for field, grad in zip(fields, scaled, strict=True):
        if field.grad is not None:
            field.grad = grad


def _fields_of(model: Any) -> Fields:
    layers = model.named_modules() if isinstance(model, nn.Module) else ()
    return {
        name: (layer.kernel_size, layer.current_field(), layer.learn_field)
        for name, layer in layers
        if isinstance(layer, FracConv2d)
    }


def _put_back(
    model: nn.Module, name: str, taps: tuple[int, ...], field: tuple[float, ...], learned: bool
) -> bool:
    layer = dict(model.named_modules()).get(name)
    if getattr(layer, "kernel_size", None) != taps:
        return False
    if not isinstance(layer, FracConv2d):
        # The user has chosen this layer already, whatever block it is in.
        convert(model, lambda found, _: found == name, in_fusing_blocks=True)
        layer = model.get_submodule(name)
    if not isinstance(layer, FracConv2d):
        return False
    (layer.start_learning_field if learned else layer.stop_learning_field)()
    layer.set_field(field)
    return True
