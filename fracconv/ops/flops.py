"""Teaches torch's FlopCounterMode the convolution.

Importing torch's module imports Triton, which takes longer than all of fracconv. So the formulas
are registered once someone else has imported it.
"""

import math
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

import torch

_COUNTER = "torch.utils.flop_counter"
Shape = Sequence[int]


def _products(output: Shape, weight: Shape) -> int:
    """As for conv2d with the same taps. Interpolating is not counted, as a bias is not."""
    return 2 * math.prod(output) * math.prod(weight[1:])


def _forward(input: Shape, weight: Shape, *_: Any, out_shape: Shape) -> int:
    return _products(out_shape, weight)


def _backward(grad: Shape, input: Shape, weight: Shape, *rest: Any, out_shape: Any) -> int:
    needs_input, needs_weight, needs_field = map(bool, rest[-3:])
    return _products(grad, weight) * ((needs_input or needs_field) + needs_weight)


def _register(counter: ModuleType) -> None:
    counter.register_flop_formula(torch.ops.fracconv.frac_conv2d)(_forward)
    counter.register_flop_formula(torch.ops.fracconv.frac_conv2d_backward)(_backward)


class _RegisterOnImport:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != _COUNTER:
            return None
        spec: Any = PathFinder.find_spec(name, path)
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            _register(module)

        spec.loader.exec_module = execute_and_register
        return spec  # type: ignore[no-any-return]


def register_formulas() -> None:
    if _COUNTER in sys.modules:
        _register(sys.modules[_COUNTER])
    else:
        sys.meta_path.insert(0, _RegisterOnImport())
