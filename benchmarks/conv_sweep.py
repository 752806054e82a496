"""Random convolutions, each against every plain-PyTorch route."""

import importlib.util
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from random import Random

import torch
from torch import Tensor, nn

from benchmarks import conv_peers
from benchmarks.conv_peers import Axis, Convolution
from benchmarks.draws import LAYOUTS, channel_count, log_uniform, map_size
from benchmarks.harness import BEST, FALLBACK, OURS, Case, Contender, close_to, passes
from fracconv import FracConv2d, frac_conv2d
from fracconv.fallback import conv as fallback

KINDS = {"dense": 45, "head": 15, "depthwise": 25, "grouped": 15}
# These keep a sweep on two cores to a few minutes. A GPU gets 32 times as much.
MAX_MULTIPLY_ADDS, MAX_ELEMENTS = 3e9, 2**23


@dataclass(frozen=True)
class Problem:
    kind: str
    shape: tuple[int, int, int, int]
    outputs: int
    groups: int
    axes: tuple[Axis, Axis]

    def multiply_adds(self, taps: int) -> int:
        batch, channels, *sides = self.shape
        pixels = (-(-side // axis.stride) for side, axis in zip(sides, self.axes, strict=True))
        return batch * math.prod(pixels) * channels // self.groups * self.outputs * taps

    def __str__(self) -> str:
        y, x = self.axes
        text = f"{' x '.join(map(str, self.shape))} to {self.outputs}, {y.taps} x {x.taps} taps"
        text += f", {'learned ' if y.learned else ''}field ({y.field:g}, {x.field:g})"
        text += f", stride {y.stride}" if y.stride > 1 else ""
        return text + (f", {self.groups} groups" if self.groups > 1 else "")


def _axes(random: Random, kind: str) -> tuple[Axis, Axis]:
    if kind == "head":
        taps, stride, learned = [3, 3], 1, False
        form = random.choice(["compact", "flat", "flat", "wide"])
    else:
        taps = [3, 3] if random.random() < 0.6 else [random.randint(1, 7) for _ in "yx"]
        stride = random.choices([1, 2, 3], [15, 4, 1])[0]
        learned = random.random() < 0.25 and max(taps) > 1
        form = random.choice(["compact", "flat", "tall", "wide", *["integer"] * (not learned)])
    dilation = random.choice([1, 1, 2, 3])

    def field(count: int, wide: bool) -> float:
        if form == "integer":
            return dilation * (count - 1) + 1
        side = random.uniform(count, count + 10) if wide else random.uniform(1.2, max(count, 2))
        # Off the pixels, where a field's gradient has two sides.
        return round(side, 1) + 0.03

    y, x = (
        Axis(field(count, form in ("wide", long)), count, stride, learned)
        for count, long in zip(taps, ("tall", "flat"), strict=True)
    )
    return y, x


def _problem(random: Random, scale: int) -> Problem:
    kind = random.choices(list(KINDS), list(KINDS.values()))[0]
    axes = _axes(random, kind)
    while True:
        size, groups = map_size(random, 320), 1
        channels = outputs = channel_count(random)
        if kind == "head":
            channels = outputs = random.choice([64, 96, 128, 192, 256, 320])
            size = random.randint(13, 80), random.randint(13, 80)
        elif kind == "depthwise":
            groups = channels
        elif kind == "grouped":
            groups = random.choice([2, 4, 8, 16, 32])
            channels = outputs = groups * log_uniform(random, 2, 1024 // groups)
        elif random.random() < 0.5:
            outputs = channel_count(random)
        batch = log_uniform(random, 1, 32)
        problem = Problem(kind, (batch, channels, *size), outputs, groups, axes)
        work = problem.multiply_adds(axes[0].taps * axes[1].taps)
        elements = batch * max(channels, outputs) * math.prod(size)
        if work <= scale * MAX_MULTIPLY_ADDS and elements <= scale * MAX_ELEMENTS:
            return problem


def _peers(problem: Problem, x: Tensor, weight: Tensor, scale: int) -> dict[str, Convolution]:
    """Routes that cannot win, and would take seconds or gigabytes, are left out."""
    axes, routes = problem.axes, {}
    taps = axes[0].taps * axes[1].taps
    choices = (["", name][: 1 + (axis.pixels > axis.taps)] for name, axis in zip("yx", axes))  # noqa: B905
    for y, x_name in itertools.product(*choices):
        pixels = (axes[0].taps if y else axes[0].pixels) * (
            axes[1].taps if x_name else axes[1].pixels
        )
        if problem.multiply_adds(pixels) <= 8 * scale * MAX_MULTIPLY_ADDS:
            name = f"interpolate {y}{x_name}" if y or x_name else "fold"
            routes[name] = conv_peers.pytorch_route(axes, y + x_name, x, problem.groups)
    if axes[0].learned and x.numel() * taps <= 2 * scale * MAX_ELEMENTS:
        routes["deform_conv2d"] = conv_peers.deformable(axes, x)
    kernel = weight.numel() * axes[0].pixels * axes[1].pixels
    if axes[0].learned and kernel <= scale * MAX_ELEMENTS and importlib.util.find_spec("DCLS"):
        routes["dcls"] = conv_peers.learnable_spacings(axes, weight)
    return routes


def draw_cases(
    random: Random, device: torch.device, through: str
) -> tuple[torch.dtype, list[Case]]:
    scale = 32 if device.type == "cuda" else 1
    problem, layout = _problem(random, scale), random.choice(list(LAYOUTS))
    half = through == "autocast" or random.random() < 0.2
    dtype = torch.bfloat16 if half else torch.float32
    stored = torch.float32 if through == "autocast" else dtype
    y, x_axis = problem.axes
    layer = FracConv2d(
        problem.shape[1],
        problem.outputs,
        (y.taps, x_axis.taps),
        y.stride,
        field=(y.field, x_axis.field),
        groups=problem.groups,
        bias=False,
        learn_field=y.learned,
    ).to(device, stored, memory_format=LAYOUTS[layout])  # type: ignore[call-overload]
    nn.init.normal_(layer.weight)
    x = torch.randn(problem.shape, device=device).to(stored, memory_format=LAYOUTS[layout])
    inputs = [x, *layer.parameters()]

    def calling(function: Convolution) -> Convolution:
        return lambda x, weight, field=layer.field: function(
            x, weight, field=field, stride=y.stride, groups=problem.groups
        )

    ours: Convolution = (lambda x, *_: layer(x)) if through == "module" else calling(frac_conv2d)
    routes = {OURS: ours} | _peers(problem, x, layer.weight, scale)
    if through == "compiled":
        torch.compiler.reset()
        compiled = partial(torch.compile, dynamic=False, fullgraph=True)
        most_interpolated = [name for name in routes if name.startswith(("fold", "inter"))][-1]
        routes |= {OURS: compiled(ours), "compiled": compiled(routes[most_interpolated])}
    routes[FALLBACK] = calling(fallback.frac_conv2d)
    if through == "autocast":
        routes = {name: torch.autocast(device.type, dtype)(run) for name, run in routes.items()}

    tags = [problem.kind] if problem.kind != "head" or not half else []
    tags += ["learned"] if y.learned else []
    tolerance = 2e-2 if half else 2e-3 if device.type == "cuda" else 1e-4
    grad = torch.randn_like(routes[OURS](*inputs))
    work = 2 * problem.multiply_adds(y.taps * x_axis.taps) / 1e12
    return dtype, [
        Case(
            "conv",
            f"{problem}, {layout}, {through}",
            mode,
            [
                Contender(name, passes(run, inputs, upstream), None if name in _APART else BEST)
                for name, run in routes.items()
            ],
            partial(conv_peers.gradients_agree, tolerance),
            products * work,
            "TFLOP/s",
            tuple(tags),
        )
        for mode, products, upstream in (("forward", 1, None), ("forward + backward", 3, grad))
    ]


_APART = (OURS, FALLBACK, "deform_conv2d", "dcls")


def tiny_calls(device: torch.device) -> Iterator[Case]:
    x = torch.randn(1, 8, 4, 4, device=device)
    for field, learned in ((3, False), ((2.4, 6.5), False), ((2.4, 6.5), True)):
        layers = {
            OURS: FracConv2d(8, 8, field=field, learn_field=learned, device=device),
            "nn.Conv2d": nn.Conv2d(8, 8, 3, padding=1, device=device),
        }
        for mode, grad in (("forward", None), ("forward + backward", x)):
            contenders = [
                Contender(
                    name,
                    passes(lambda x, *_, layer=layer: layer(x), [x, *layer.parameters()], grad),
                    yardstick=True,
                )
                for name, layer in layers.items()
            ]
            label = f"1 x 8 x 4 x 4, {'learned ' if learned else ''}field {field}"
            yield Case("tiny", label, mode, contenders, close_to(0))
