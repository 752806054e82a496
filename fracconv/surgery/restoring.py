"""restore: a new model takes the shape of a converted or folded one, from its state dict."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from fracconv.layers import FIXED_FIELD, FracConv
from fracconv.standard_form import INTERPOLATED, Channels
from fracconv.standard_layers import RECORD_KEYS, axes_of, standard_layer
from fracconv.surgery.conversion import fractional
from fracconv.surgery.swapping import CONVOLUTIONS, Swaps, check_swappable, layers_of, swap


def restore(model: nn.Module, state_dict: Mapping[str, Any], *, strict: bool = True) -> Any:
    """Converts or folds the layers of `model` as `state_dict` has them, in place, and loads it.

    Args:
        model: As its own code builds it.
        strict: As in `load_state_dict`.

    Returns:
        What `load_state_dict` does: the missing and the unexpected keys.
    """
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"state_dict must be a mapping, got {type(state_dict).__name__}")
    swaps: Swaps = {}
    for name, conv in layers_of(model, CONVOLUTIONS).items():
        if not name:
            raise ValueError("model is itself a convolution; put it in an nn.Sequential")
        keys = "weight", "bias", "field", FIXED_FIELD, *RECORD_KEYS
        state = {key: state_dict[f"{name}.{key}"] for key in keys if f"{name}.{key}" in state_dict}
        try:
            swaps[conv] = swaps.get(conv) or _rebuilt(conv, state)
        except ValueError as error:
            raise ValueError(f"cannot restore {name}: {error}") from None
    return swap(model, swaps).load_state_dict(state_dict, strict=strict)


def _rebuilt(conv: Any, state: dict[str, Tensor]) -> nn.Module:
    for key in RECORD_KEYS:
        if key in state:
            return _folded(conv, state[key], "bias" in state)
    if "field" not in state and FIXED_FIELD not in state:
        return conv  # type: ignore[no-any-return]
    layer = conv if isinstance(conv, FracConv) else fractional(conv, None, False)
    if "field" in state and not isinstance(layer.field, Tensor):
        layer.start_learning_field()
    elif FIXED_FIELD in state:
        layer.set_field(state[FIXED_FIELD])
        layer.stop_learning_field()
    taps = tuple(state.get("weight", layer.weight).shape[2:])
    if taps != layer.kernel_size and len(taps) == layer.dims:  # It was folded, then converted.
        layer.weight = _new_weight(layer, layer.weight.shape[1], taps)
        layer.kernel_size, layer.replaced_field = taps, ()
    if "bias" in state and layer.bias is None:  # A BatchNorm was folded into it.
        layer.bias = nn.Parameter(layer.weight.new_zeros(layer.out_channels))
    return layer


def _folded(conv: Any, record: Tensor, has_bias: bool) -> nn.Module:
    check_swappable(conv)
    if record.is_floating_point() or record.shape != (len(conv.stride), 3):
        raise ValueError(f"its record of folding must be ({len(conv.stride)}, 3) integers")
    axes, inputs = axes_of(record, conv.stride), conv.in_channels // conv.groups
    maps = math.prod(axis.taps for axis in axes if axis.form == INTERPOLATED)
    weight = _new_weight(conv, maps * inputs, tuple(axis.width for axis in axes))
    bias = conv.bias
    if has_bias and bias is None:
        bias = nn.Parameter(weight.new_zeros(conv.out_channels), requires_grad=False)
    channels = Channels(conv.in_channels, conv.out_channels, conv.groups)
    return standard_layer(weight, bias, axes, channels, record=True).train(conv.training)


def _new_weight(conv: Any, inputs: int, taps: tuple[int, ...]) -> nn.Parameter:
    weight = conv.weight.new_zeros(conv.out_channels, inputs, *taps)
    return nn.Parameter(weight, conv.weight.requires_grad)
