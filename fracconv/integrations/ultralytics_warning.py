"""Warns when Ultralytics' own training would drop our layers, or mistreat their fields.

It is for those who have not heard of the adapter, so it imports neither that nor Ultralytics.
"""

import functools
import warnings
from types import ModuleType
from typing import Any

from torch import nn


@functools.cache
def watch_training(engine: ModuleType, layer_type: type[nn.Module]) -> None:
    """`engine` is ultralytics.engine.model. No callback sees the model that is thrown away."""
    original = engine.Model.train

    @functools.wraps(original)
    def train(self: Any, trainer: Any = None, **options: Any) -> Any:
        if isinstance(self.model, nn.Module) and not hasattr(trainer, "keeps_fracconv_layers"):
            _warn([layer for layer in self.model.modules() if isinstance(layer, layer_type)])
        return original(self, trainer, **options)

    engine.Model.train = train


def _warn(layers: list[Any]) -> None:
    if dropped := sum(not hasattr(layer, "in_model_yaml") for layer in layers):
        harm = (
            f"rebuilds the model, and will drop {dropped} fractional convolutions and their fields"
        )
    elif learned := sum(layer.learn_field for layer in layers):
        harm = f"will train {learned} fields as weights: too slowly, and with weight decay"
    else:
        return
    warnings.warn(
        f"Ultralytics' trainer {harm}. Use `from fracconv.integrations.ultralytics import YOLO`, "
        "or for another class of model, adapt_trainer from there",
        stacklevel=3,
    )
