"""Teaches torch's FlopCounterMode the convolution.

Importing torch's module imports Triton, which takes longer than all of fracconv. So the formulas
are registered when we find that someone else has imported it: on our import, or on a call.
"""

import math
import sys
from collections.abc import Sequence
from typing import Any

import torch

from fracconv.torch_internals import dispatch_modes

Shape = Sequence[int]


def _products(output: Shape, weight: Shape) -> int:
    """As for conv2d with the same taps. Interpolating is not counted, as a bias is not."""
    return 2 * math.prod(output) * math.prod(weight[1:])


def _forward(input: Shape, weight: Shape, *_: Any, out_shape: Shape) -> int:
    return _products(out_shape, weight)


def _backward(grad: Shape, input: Shape, weight: Shape, *rest: Any, out_shape: Any) -> int:
    needs_input, needs_weight, needs_field = map(bool, rest[-3:])
    return _products(grad, weight) * ((needs_input or needs_field) + needs_weight)


def register_formulas() -> dict[Any, Any]:
    """Returns torch's entries for our ops: none, if its module has not been imported."""
    module = sys.modules.get("torch.utils.flop_counter")
    if module is None:
        return {}
    ops = torch.ops.fracconv
    formulas = {ops.frac_conv2d: _forward, ops.frac_conv2d_backward: _backward}
    for op, formula in formulas.items():
        if op not in module.flop_registry:
            module.register_flop_formula(op)(formula)
    return {op: module.flop_registry[op] for op in formulas}


def teach_active_counters() -> None:
    """A counter copies torch's formulas when it is made, which may be before we registered."""
    if torch.compiler.is_compiling():
        return
    for mode in dispatch_modes():
        known = getattr(getattr(mode, "counter", None), "flop_registry", None)
        if known is not None:
            known.update(register_formulas() | known)
