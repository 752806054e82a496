"""Putting our layers into someone else's network, training them there, and taking them out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize

from fracconv.checks import FieldLike, fixed_field, real_number
from fracconv.layers import FracConv2d
from fracconv.torch_internals import has_hooks

Where = str | Sequence[str] | Callable[[str, nn.Conv2d], bool] | None


@dataclass(frozen=True)
class Conversion:
    """What `convert` did: the layers it swapped, and why it left each other chosen one."""

    converted: list[str]
    skipped: dict[str, str]

    def __str__(self) -> str:
        lines = [f"Converted {len(self.converted)} convolutions, skipped {len(self.skipped)}."]
        return "\n".join(lines + [f"  {name}: {why}" for name, why in self.skipped.items()])


def convert(
    model: nn.Module,
    where: Where = None,
    *,
    field: FieldLike | None = None,
    learn_field: bool = False,
) -> Conversion:
    """Swaps `nn.Conv2d` layers for `FracConv2d`, in place.

    The new layers hold the same parameter objects under the same names.

    Args:
        where: A pattern such as "layer4" or "*.conv2", which also takes the layers inside a module
            that it matches; a list of patterns; or a function of a layer's name and the layer.
            By default, every convolution.
        field: By default each layer's own extent, so that the model's function stays the same.
        learn_field: Gives each layer a `field` parameter.
    """
    layers = _layers(model, nn.Conv2d)
    if isinstance(model, nn.Conv2d):
        raise ValueError("model is itself a convolution; use FracConv2d.from_conv(model)")
    if field is not None:
        field = fixed_field(field.tolist() if isinstance(field, Tensor) else field)
    swaps: dict[nn.Module, nn.Module] = {}
    skipped = {}
    for name, conv in _chosen(layers, where).items():
        try:
            swaps[conv] = swaps.get(conv) or _fractional(conv, field, learn_field)
        except ValueError as error:
            skipped[name] = str(error)
    return Conversion(_swap(model, swaps), skipped)


def fold(model: nn.Module) -> nn.Module:
    """Turns every `FracConv2d` into an `nn.Conv2d` of the same function, in place.

    Returns the model, or the new layer if `model` is itself a `FracConv2d`.
    """
    swaps: dict[nn.Module, nn.Module] = {}
    for name, layer in _layers(model, FracConv2d).items():
        if problem := _attachments(layer):
            raise ValueError(f"cannot fold {name or 'the layer'}: {problem}")
        swaps[layer] = layer.to_conv(dilated=True)
    if model in swaps:
        return swaps[model]
    _swap(model, swaps)
    return model


def parameter_groups(model: nn.Module, field_lr: float) -> list[dict[str, Any]]:
    """For an optimiser: the other parameters, then the fields with `field_lr` and no weight decay.

    Fields are in pixels, so they need larger steps than weights, and decay would only shrink them.
    """
    if not real_number("field_lr", field_lr) >= 0:
        raise ValueError(f"field_lr must not be negative, got {field_lr}")
    fields = {
        id(parameter): parameter
        for layer in _layers(model, FracConv2d).values()
        for name, parameter in layer.named_parameters()
        if name == "field" or name.startswith("parametrizations.field.")
    }
    return [
        {"params": [parameter for parameter in model.parameters() if id(parameter) not in fields]},
        {"params": list(fields.values()), "lr": field_lr, "weight_decay": 0.0},
    ]


def _layers(model: nn.Module, kind: type[nn.Module]) -> dict[str, Any]:
    """A layer that the model holds twice appears under both names."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    modules = model.named_modules(remove_duplicate=False)
    return {name: module for name, module in modules if isinstance(module, kind)}


def _chosen(layers: dict[str, nn.Conv2d], where: Where) -> dict[str, nn.Conv2d]:
    if where is None:
        return layers
    if callable(where) and not isinstance(where, type | nn.Module):
        return {name: conv for name, conv in layers.items() if where(name, conv)}
    patterns = where if isinstance(where, list | tuple) else [where]
    names: set[str] = set()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(
                "where must be a pattern, a list of patterns or a function of a name and a layer, "
                f"got {type(pattern).__name__}"
            )
        found = {n for n in layers if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*")}
        if not found:
            raise ValueError(
                f"where={pattern!r} matches no nn.Conv2d; the model's {len(layers)} have names "
                f"such as {list(layers)[:3]}"
            )
        names |= found
    return {name: conv for name, conv in layers.items() if name in names}


def _attachments(layer: nn.Module) -> str | None:
    """What a swap would silently drop."""
    if has_hooks(layer):
        return "it has hooks or a patched forward, which a new layer would lose"
    return None


def _fractional(conv: nn.Conv2d, field: FieldLike | None, learn_field: bool) -> FracConv2d:
    if conv.kernel_size == (1, 1):
        raise ValueError("a single tap has no field")
    if isinstance(conv.weight, nn.UninitializedParameter):
        raise ValueError("it is lazy; run the model once first")
    if parametrize.is_parametrized(conv):
        raise ValueError("it is parametrised; convert first, then parametrise")
    if problem := _attachments(conv):
        raise ValueError(problem)
    layer = FracConv2d.from_conv(conv, field=field, learn_field=learn_field)
    if extra := conv.state_dict().keys() ^ layer.state_dict().keys() - {"field"}:
        raise ValueError(f"its state differs from a plain convolution's in {sorted(extra)}")
    # The very same objects, so that tied weights stay tied and an optimiser keeps working.
    layer.weight, layer.bias = conv.weight, conv.bias  # type: ignore[assignment]
    return layer


def _swap(model: nn.Module, swaps: dict[nn.Module, nn.Module]) -> list[str]:
    modules = model.named_modules(remove_duplicate=False)
    places = {name: swaps[module] for name, module in modules if module in swaps}
    for name, layer in places.items():
        model.set_submodule(name, layer)
    return list(places)
