"""The calls that the report counts."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import fracconv
from benchmarks.draws import LAYOUTS
from benchmarks.scenes import as_aligned, make_scene

BATCH, FIELD = 16, (2.375, 10.75)
CHANNELS = {20: 256, 40: 256, 80: 128, 160: 64}  # For each side of a map.
DTYPES = ("float32", "bfloat16")
OPS = (
    "simam",
    "depthwise",
    "depthwise-learned",
    "dense",
    "dense-learned",
    "assign",
    "task-aligned",
)


class Workload(NamedTuple):
    op: str
    dtype: str
    shape: str
    function: Callable[..., object]
    inputs: list[Tensor]  # Those that require a gradient get a backward pass.
    outputs: int  # What instructions are divided by.
    # Addresses depend on values, so that every block has to run.
    follows_data: bool = False


def workloads(
    op: str,
    dtypes: Sequence[str] = DTYPES,
    layouts: Sequence[str] = tuple(LAYOUTS),
    sides: Sequence[int] = tuple(CHANNELS),
    field: tuple[float, float] = FIELD,
) -> Iterator[Workload]:
    for dtype in dtypes:
        if op in ("assign", "task-aligned"):
            yield _assignment(op, dtype)
        else:
            yield from (_on_map(op, dtype, one, side, field) for one in layouts for side in sides)


def _on_map(op: str, dtype: str, layout: str, side: int, field: tuple[float, float]) -> Workload:
    def empty(*shape: int) -> Tensor:
        tensor = torch.empty(shape, dtype=getattr(torch, dtype), memory_format=LAYOUTS[layout])
        return tensor.requires_grad_()

    channels = CHANNELS[side]
    inputs = [empty(BATCH, channels, side, side)]
    function: Callable[..., object] = fracconv.simam
    if op != "simam":
        groups = channels if op.startswith("depthwise") else 1
        inputs.append(empty(channels, channels // groups, 3, 3))
        inputs += [torch.tensor(field, requires_grad=True)] if op.endswith("learned") else []
        function = partial(_convolve, groups, field)
    return Workload(op, dtype, f"{layout} {side}", function, inputs, inputs[0].numel())


def _convolve(
    groups: int, fixed: tuple[float, float], x: Tensor, weight: Tensor, field: Tensor | None = None
) -> Tensor:
    return fracconv.frac_conv2d(x, weight, field=fixed if field is None else field, groups=groups)


def _assignment(op: str, dtype: str) -> Workload:
    scene = make_scene(1, 10, 80, dtype=getattr(torch, dtype))
    function = fracconv.dynamic_k_assign if op == "assign" else fracconv.task_aligned_assign
    inputs = list(scene if op == "assign" else as_aligned(scene))
    return Workload(op, dtype, "10 boxes", function, inputs, len(scene.points), follows_data=True)
