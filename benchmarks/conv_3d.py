"""Volumes, against the best plain-PyTorch route: `python -m benchmarks.conv_3d`."""

import argparse
import itertools
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.harness import BEST, OURS, Case, Contender, check, close_to, compare, passes
from benchmarks.records import keep
from fracconv import FracConv3d, fold, frac_conv3d, use_reference
from fracconv.taps import taps_of

SHAPES = [(2, 16, 16, 48, 48), (2, 32, 12, 32, 32), (1, 64, 16, 28, 28), (2, 128, 8, 14, 14)]
FIELDS = {"narrow": (2.6, 2.4, 2.8), "deep": (6.4, 2.4, 2.8), "wide": (4.4, 6.3, 4.6)}
LAYOUTS = {"contiguous": torch.contiguous_format, "channels-last": torch.channels_last_3d}


def _stacked(x: Tensor, dim: int, field: float) -> Tensor:
    """The three taps' maps along `dim`, as further channels."""
    margin, size = int(field / 2) + 1, x.shape[dim]
    padded = F.pad(x, [0, 0] * (4 - dim) + [margin, margin])
    maps = [
        padded.narrow(dim, margin + near, size).lerp(
            padded.narrow(dim, margin + near + outward, size), fraction
        )
        if outward
        else x
        for near, outward, fraction, _ in taps_of(3, field)
    ]
    return torch.cat(maps, 1)


def _routes(
    layer: FracConv3d, layout: torch.memory_format
) -> Iterator[tuple[str, Callable[..., Tensor], Tensor]]:
    """Each with its weight prepared ahead of time, which ours does on every call."""
    field, channels = layer.current_field(), layer.in_channels
    wide = [axis for axis in range(3) if field[axis] > 3]
    for count in range(len(wide) + 1):
        sampled = wide[:count]
        partly = FracConv3d(
            channels, channels, field=[3 if i in sampled else field[i] for i in range(3)]
        )
        partly.weight = layer.weight
        weight = partly.to_conv().weight.detach()
        for axis in sampled:
            weight = torch.cat(weight.split(1, 2 + axis), 1)

        def route(x: Tensor, weight: Tensor, sampled: list[int] = sampled) -> Tensor:
            for axis in sampled:
                x = _stacked(x, 2 + axis, field[axis])
            return F.conv3d(x, weight, padding=[side // 2 for side in weight.shape[2:]])

        yield f"{count} axes interpolated", route, weight.contiguous(memory_format=layout)
    if wide:
        folded = fold(layer)
        yield (
            "fold",
            lambda x, weight: torch.func.functional_call(folded, {"weight": weight}, x),
            folded.get_parameter("weight"),
        )

    def on_conv2d(x: Tensor, weight: Tensor) -> Tensor:
        with use_reference():
            return frac_conv3d(x, weight, field=field)

    yield "fallback", on_conv2d, layer.weight


def cases(kind: str) -> Iterator[Case]:
    field = FIELDS[kind]
    for shape, (name, layout) in itertools.product(SHAPES, LAYOUTS.items()):
        x, grad = (torch.randn(shape).contiguous(memory_format=layout) for _ in range(2))
        layer = FracConv3d(shape[1], shape[1], field=field, bias=False)
        for mode, upstream in (("forward", None), ("forward + backward", grad)):
            ours = passes(
                lambda x, weight: frac_conv3d(x, weight, field=field), [x, layer.weight], upstream
            )
            contenders = [Contender(OURS, ours)] + [
                Contender(label, passes(route, [x, weight], upstream), against=BEST)
                for label, route, weight in _routes(layer, layout)
            ]
            label = f"{' x '.join(map(str, shape))}, {name}"
            # The weights differ in form, so outputs and the input's gradients are compared.
            yield Case("conv3d", label, mode, contenders, lambda a, b: close_to(1e-4)(a[:2], b[:2]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("field", choices=FIELDS)
    parser.add_argument("--keep", metavar="NAME", help="save to benchmarks/results/NAME.json")
    options = parser.parse_args()
    torch.manual_seed(0)
    rows: list[dict[str, Any]] = []
    for case in cases(options.field):
        check(case)
        result = compare(case, torch.device("cpu"), torch.float32, seconds=0.05, memory=False)
        times = {name: timing.median_ms for name, timing in result.timings.items()}
        rows.append(
            {
                "shape": case.shape,
                "mode": case.mode,
                "speedup": result.speedups()[BEST],
                "ms": times,
            }
        )
        print(
            f"{case.shape:40} {case.mode:20} {times[OURS]:6.1f} ms {result.speedups()[BEST]:5.2f}x"
        )
    print(f"Geometric mean: {statistics.geometric_mean(row['speedup'] for row in rows):.2f}x")
    if options.keep:
        keep(options.keep, {"field": FIELDS[options.field], "cases": rows}, seed=0)


if __name__ == "__main__":
    main()
