"""Finding a model's layers, and putting others in their places."""

from typing import Any

from torch import nn

from fracconv.layers import FracConv
from fracconv.standard_layers import CONVS
from fracconv.torch_internals import has_hooks

PLAIN: Any = tuple(CONVS.values())
CONVOLUTIONS: Any = (*PLAIN, FracConv)
Swaps = dict[nn.Module, nn.Module]


def layers_of(model: nn.Module, kind: Any = nn.Module) -> dict[str, Any]:
    """A layer that the model holds twice appears under both names."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    modules = model.named_modules(remove_duplicate=False)
    return {name: module for name, module in modules if isinstance(module, kind)}


def check_swappable(layer: nn.Module) -> None:
    if has_hooks(layer):
        raise ValueError("it has hooks or a patched forward, which a new layer would lose")


def swap(model: nn.Module, swaps: Swaps) -> nn.Module:
    """Returns the model, or its replacement if it is itself one of the layers."""
    if model in swaps:
        return swaps[model]
    for name, layer in layers_of(model).items():
        if layer in swaps:
            model.set_submodule(name, swaps[layer])
    return model


def plain_twin(layer: FracConv) -> Any:
    """One of torch's convolutions with the layer's sizes and its very parameters, but no field."""
    twin = CONVS[layer.dims](
        layer.in_channels,
        layer.out_channels,
        layer.kernel_size,
        layer.stride,
        [taps // 2 if taps % 2 else taps - 1 for taps in layer.kernel_size],
        [2 - taps % 2 for taps in layer.kernel_size],  # An even kernel is only centred if dilated.
        layer.groups,
        layer.bias is not None,
        device="meta",
    )
    for name in ("weight", "bias"):
        value = getattr(layer, name)
        plain = value is None or isinstance(value, nn.Parameter)
        setattr(twin, name, value if plain else nn.Parameter(value.detach()))
    return twin.train(layer.training)
