"""convert: torch's convolutions become ours."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from inspect import ismethod
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize

from fracconv.checks import FieldLike, fixed_field
from fracconv.hosts import fusing_method
from fracconv.layers import LAYERS, FracConv, extent_of
from fracconv.standard_layers import RECORD
from fracconv.surgery.swapping import (
    CONVOLUTIONS,
    PLAIN,
    Swaps,
    check_swappable,
    layers_of,
    plain_twin,
    swap,
)

Where = str | Sequence[str] | Callable[[str, Any], bool] | None


@dataclass(frozen=True)
class Conversion:
    """What `convert` did: the layers it changed, and why it left each other chosen one."""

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
    in_fusing_blocks: bool = False,
) -> Conversion:
    """Swaps `nn.Conv2d` layers for `FracConv2d`, in place, and likewise in 1 and 3 dimensions.

    The new layers hold the same parameter objects under the same names.

    Args:
        where: A pattern such as "layer4" or "*.conv2", which also takes the layers inside a module
            that it matches; a list of patterns; or a function of a layer's name and the layer.
            By default, every convolution.
        field: By default each layer's own extent, so that the model's function stays the same.
        learn_field: Gives each layer a `field` parameter, those converted earlier too.
        in_fusing_blocks: Also converts layers in blocks that merge their branches' weights for
            inference. Only for a model that is fused already, or never will be.
    """
    modules = layers_of(model)
    if isinstance(model, CONVOLUTIONS):
        raise ValueError("model is itself a convolution; use FracConv2d.from_conv(model)")
    if field is not None:
        field = field.tolist() if isinstance(field, Tensor) else field
        count = len(field) if isinstance(field, tuple | list) else 2
        fixed_field(field, count if count in LAYERS else 2)
    chosen = _chosen({name: one for name, one in modules.items() if _is_convolution(one)}, where)
    fusing = {} if in_fusing_blocks else _in_fusing_blocks(modules)
    swaps: Swaps = {}
    skipped = {}
    for name, conv in chosen.items():
        try:
            _check_kind(conv)
            if conv in fusing:
                raise ValueError(
                    f"{fusing[conv]} would merge its weight and drop its field; if the model is "
                    "fused already or never will be, pass in_fusing_blocks=True"
                )
            if conv not in swaps:
                change = _learning if isinstance(conv, FracConv) else fractional
                swaps[conv] = change(conv, field, learn_field)
        except ValueError as error:
            skipped[name] = str(error)
    swap(model, swaps)
    return Conversion([name for name, module in modules.items() if module in swaps], skipped)


def _class_name(module: nn.Module) -> str:
    return str(getattr(module, "original_name", type(module).__name__))  # As before scripting.


def _is_convolution(module: nn.Module) -> bool:
    """Of any kind, so that those which we cannot take are listed too."""
    if isinstance(module, CONVOLUTIONS):
        return True
    weight = getattr(module, "weight", None) if "conv" in _class_name(module).lower() else None
    # A quantised layer's weight is a method.
    return ismethod(weight) or (isinstance(weight, Tensor) and weight.dim() > 2)


def _check_kind(conv: Any) -> None:
    if not isinstance(conv, CONVOLUTIONS):
        raise ValueError(f"its class, {_class_name(conv)}, is not nn.Conv1d, Conv2d or Conv3d")
    if max(conv.kernel_size) == 1:
        raise ValueError("a single tap has no field")


def _in_fusing_blocks(modules: dict[str, Any]) -> dict[nn.Module, str]:
    methods = ((block, fusing_method(block.__class__)) for block in modules.values())
    return {inner: method for block, method in methods if method for inner in block.modules()}


def _chosen(layers: dict[str, Any], where: Where) -> dict[str, Any]:
    if where is None:
        return layers
    if callable(where) and not isinstance(where, type | nn.Module):
        # The function only ever sees torch's convolutions. Other kinds are listed as skipped.
        seen = {
            n: plain_twin(one) if isinstance(one, FracConv) else one for n, one in layers.items()
        }
        return {
            name: layers[name]
            for name, conv in seen.items()
            if not isinstance(conv, PLAIN) or where(name, conv)
        }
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
                f"where={pattern!r} matches no convolution; the model's {len(layers)} have names "
                f"such as {list(layers)[:3]}"
            )
        names |= found
    return {name: conv for name, conv in layers.items() if name in names}


def _learning(layer: FracConv, field: FieldLike | None, learn_field: bool) -> FracConv:
    if not learn_field or any(one.requires_grad for one in layer.field_parameters()):
        raise ValueError("it is converted already, and keeps its field")
    if field is not None:
        layer.set_field(field)
    if not isinstance(layer.field, Tensor):  # So that reset_parameters returns to it.
        built = layer.initial_field if layer.replaced_field is None else layer.replaced_field
        layer.initial_field, layer.replaced_field = layer.current_field(), built
    layer.start_learning_field()
    return layer


def fractional(conv: Any, field: FieldLike | None, learn_field: bool) -> FracConv:
    """Raises a ValueError that says why, if a swap would lose anything."""
    if isinstance(conv.weight, nn.UninitializedParameter):
        raise ValueError("it is lazy; run the model once first")
    if parametrize.is_parametrized(conv):
        raise ValueError("it is parametrised; convert first, then parametrise")
    check_swappable(conv)
    layer = LAYERS[len(conv.kernel_size)].from_conv(conv, field=field, learn_field=learn_field)
    if extra := (conv.state_dict().keys() ^ layer.state_dict().keys()) - {"field", RECORD}:
        raise ValueError(f"its state differs from a plain convolution's in {sorted(extra)}")
    # The very same objects, so that tied weights stay tied and an optimiser keeps working.
    layer.weight, layer.bias = conv.weight, conv.bias
    layer.replaced_field = () if hasattr(conv, RECORD) else extent_of(conv)
    return layer
