"""Training a model's fields, and ending that."""

import math
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from fracconv.checks import real_number
from fracconv.layers import FracConv
from fracconv.surgery.swapping import layers_of


def parameter_groups(model: nn.Module, field_lr: float) -> list[dict[str, Any]]:
    """For an optimiser: the other parameters, then the fields with `field_lr` and no weight decay.

    Fields are in pixels, so they need larger steps than weights, and decay would only shrink them.
    """
    if not real_number("field_lr", field_lr) >= 0:
        raise ValueError(f"field_lr must not be negative, got {field_lr}")
    layers = layers_of(model, FracConv).values()
    fields = {id(field): field for layer in layers for field in layer.field_parameters()}
    return [
        {"params": [parameter for parameter in model.parameters() if id(parameter) not in fields]},
        {"params": list(fields.values()), "lr": field_lr, "weight_decay": 0.0},
    ]


def snap(model: nn.Module) -> dict[str, tuple[float, ...]]:
    """Moves each field to the nearest one of a dilated convolution, and fixes it there.

    This changes the model's function, so train a little more. `fold` then gives ordinary layers.

    Returns:
        Each layer's new field, by name.
    """
    layers, fields = layers_of(model, FracConv), {}
    for name, layer in layers.items():
        try:
            if parametrize.is_parametrized(layer, "field"):
                raise ValueError("its field is parametrised; remove the parametrisation first")
            fields[name] = tuple(map(_on_pixels, layer.kernel_size, layer.current_field()))
        except ValueError as error:
            raise ValueError(f"cannot snap {name or 'the layer'}: {error}") from None
    for name, layer in layers.items():
        layer.stop_learning_field()
        layer.set_field(fields[name])
    return fields


def _on_pixels(taps: int, field: float) -> float:
    """Never 1, which would pile all taps on one pixel. An even kernel needs an even dilation."""
    step = (taps - 1) * (2 - taps % 2)
    return 1.0 + (step and step * max(math.floor((field - 1) / step + 0.5), 1))
