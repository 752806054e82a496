"""fold and countable: our convolutions become torch's."""

import copy

from torch import nn

from fracconv.layers import FracConv, extent_of
from fracconv.standard_form import cheapest_axes, is_single, single_axes
from fracconv.standard_layers import RECORD
from fracconv.surgery.swapping import Swaps, check_swappable, layers_of, plain_twin, swap


def fold(model: nn.Module, *, single: bool = False) -> nn.Module:
    """Turns each fractional convolution into the cheapest of torch's layers with its function.

    That is one convolution, or a few with at most three times its weights. It works in place.

    Args:
        single: Always makes one convolution, however large, for tools that need one.

    Returns:
        The model, or the new layer if `model` is itself a fractional convolution.
    """
    swaps: Swaps = {}
    for name, layer in layers_of(model, FracConv).items():
        try:
            swaps[layer] = _folded(layer, single)
        except ValueError as error:
            raise ValueError(f"cannot fold {name or 'the layer'}: {error}") from None
    return swap(model, swaps)


def _folded(layer: FracConv, single: bool) -> nn.Module:
    check_swappable(layer)
    field = layer.current_field()
    if single:
        axes = single_axes(layer.kernel_size, field, layer.stride)
    else:
        axes = list(cheapest_axes(layer.weight.shape, field, layer.stride, layer.groups))
    folded = layer.in_form(axes, record=True)
    same_taps = is_single(axes) and folded.kernel_size == layer.kernel_size
    if same_taps and extent_of(folded) == layer.replaced_field:
        delattr(folded, RECORD)  # It is the layer that `convert` found, with other weights.
    return folded


def countable(model: nn.Module) -> nn.Module:
    """A copy for any FLOP counter, with an ordinary convolution in place of each fractional one.

    They have the same taps and sizes, but no fields: the copy's outputs are not the model's.
    """
    model = copy.deepcopy(model)
    return swap(model, {layer: plain_twin(layer) for layer in layers_of(model, FracConv).values()})
