"""Chooses a dense convolution's route on a GPU: as forced, by timing, or by a plain rule."""

import dataclasses
import math
import time
from collections.abc import Callable, Hashable
from typing import Literal

import torch
from torch import Tensor

from fracconv.ops.conv_schema import Settings
from fracconv.ops.cuda_conv import fused
from fracconv.ops.cuda_conv.plan import Plan, plans_for
from fracconv.ops.self_check import may_wait_for

# The field's gradient goes with the weight's.
Result = Literal["output", "grad_input", "grad_weight"]

# The rule. Folding is cuDNN's own well-tuned kernel, so the others must promise a clear gain.
# "Growth" is how many times the taps' multiply-adds a folded kernel takes. An H200 is the one card
# that has been timed: there, fusing took about 1.9 times an ordinary 3 x 3, and columns 2 to 2.5.
# The other limits are estimates from bytes and multiply-adds.
MAX_GROWTH = 2.0
# Sampling a second axis triples the columns, so that axis may grow a little more.
MAX_SECOND_GROWTH = 2.5
# Columns cost the same for any number of outputs. For a few, folding stays cheaper for longer.
FEW_OUTPUTS, MAX_GROWTH_FOR_FEW = 32, 6.0
# So many multiply-adds take these GPUs about as long as Python takes to launch one more kernel.
SMALL_CALL = 5e8
# Writing and reading a folded weight costs about as much as using it on this many pixels.
WEIGHT_COST_IN_PIXELS = 256
# A fused kernel must spend at least this share of the GPU on the call, and not on padding.
MIN_FILL = 0.5
# By generation. On Hopper and the data-centre Blackwells, mma.sync reaches only a part of what
# cuDNN's instructions do, so there, and on GPUs yet to come, it has to win a timing.
TRUSTED_KERNELS = {8: "mma", 9: "wgmma", 12: "mma"}

FORCIBLE = ("wgmma", "mma", "cudnn")
forced: str | None = None

_ROUNDS, _RUNS = 2, 3
timings: dict[Hashable, list[float]] = {}


@dataclasses.dataclass(frozen=True)
class Route:
    name: str
    reason: str = dataclasses.field(default="", compare=False)
    plan: Plan | None = dataclasses.field(default=None, repr=False)  # If cuDNN multiplies.

    @classmethod
    def of(cls, plan: Plan, reason: str = "") -> "Route":
        return cls("columns" if plan.samples else "folded", reason, plan)

    def because(self, reason: str) -> "Route":
        return dataclasses.replace(self, reason=reason)

    @property
    def label(self) -> str:
        if self.plan is None or not self.plan.samples:
            return self.name
        axes = (name for name, axis in zip("yx", self.plan, strict=True) if axis.sampled)
        return f"columns along {' and '.join(axes)}"


def wants_timing() -> bool:
    """Routes round differently, so a choice that varies from run to run is not deterministic."""
    cudnn = torch.backends.cudnn
    return bool(cudnn.benchmark) and not (
        cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    )


@dataclasses.dataclass
class Chooser:
    """For one result of one call."""

    result: Result
    input: Tensor
    weight: Tensor
    settings: Settings

    def choose(self, run: Callable[[Route], object], context: Hashable = None) -> Route:
        """`run` takes a route, for timing. `context` is whatever else its time depends on."""
        if forced == "cudnn":
            return self._by_rule("cudnn is forced")
        if forced is not None:
            kernel = "mma" if self.result == "grad_weight" else forced
            if (refusal := self._refusal(kernel)) is None:
                return Route(kernel, f"{forced} is forced")
            route = self._by_rule()
            return route.because(f"{forced} is forced, but {refusal}. Instead: {route.reason}")
        return self._by_timing(run, context) if wants_timing() else self._by_rule()

    def _refusal(self, kernel: str, min_fill: float = 0) -> str | None:
        try:
            fill = fused.fill(kernel, self.result, self.input, self.weight, self.settings)
        except ValueError as error:
            return f"{kernel} cannot take the call: {error}"
        if fill < min_fill:
            return f"{kernel} would use only {fill:.0%} of the GPU"
        return {
            True: None,
            False: f"{kernel} failed its self-check",
            None: f"{kernel} cannot check itself while a graph is recorded",
        }[fused.SELF_CHECKS[kernel].verdict(self.input.device)]

    def _by_rule(self, refusal: str | None = None) -> Route:
        """A `refusal` rules the fused kernels out."""
        plans = plans_for(self.input, self.weight, self.settings)
        first = plans[0]
        growth = f"folding takes {first.growth:.1f} times the taps' multiply-adds"
        if first.samples:
            growth = "a field that is a tensor, or very wide, cannot be folded"
        elif first.growth <= MAX_GROWTH:
            return Route.of(first, f"the field is narrow: {growth}")
        elif self._multiply_adds() * first.growth <= SMALL_CALL:
            return Route.of(first, "the call is too small to gain from another route")

        kernel = TRUSTED_KERNELS.get(fused.generation_of(self.input.device))
        if kernel is None or (kernel, self.result) == ("wgmma", "grad_weight"):
            refusal = refusal or "the rule takes no fused kernel for this on this GPU"
        elif (refusal := refusal or self._refusal(kernel, MIN_FILL)) is None:
            return Route(kernel, f"{growth}, and the call suits the fused kernel")

        few = self.weight.shape[0] // self.settings.groups <= FEW_OUTPUTS
        if few and not first.samples and first.growth <= MAX_GROWTH_FOR_FEW:
            return Route.of(first, f"there are too few outputs to pay for columns, and {refusal}")
        one_axis = min((plan for plan in plans if plan.samples), key=_columns_then_growth)
        plan = one_axis if one_axis.growth <= MAX_SECOND_GROWTH else plans[-1]
        return Route.of(plan, f"{growth}, and {refusal}")

    def _multiply_adds(self) -> int:
        batch, _, height, width = self.settings.output_shape(self.input, self.weight)
        return (batch * height * width + WEIGHT_COST_IN_PIXELS) * self.weight.numel()

    def _by_timing(self, run: Callable[[Route], object], context: Hashable) -> Route:
        input, ruled = self.input, self._by_rule()
        plans = plans_for(input, self.weight, self.settings)
        kernels = ["mma"] if self.result == "grad_weight" else ["wgmma", "mma"]
        candidates = [
            ruled,
            *(Route.of(plan) for plan in plans if plan.growth <= MAX_GROWTH_FOR_FEW),
            *(Route(kernel) for kernel in kernels if self._refusal(kernel) is None),
        ]
        routes = tuple(dict.fromkeys(candidates))
        if len(routes) == 1:
            return ruled
        # The routes stand for the field, so one that moves a little is not timed again.
        key = (
            (self.result, routes, context, self.weight.shape, self.settings.groups),
            (input.shape, input.stride(), input.dtype, input.device, fused.tf32_allowed()),
        )
        if key not in timings:
            if not may_wait_for(input.device):
                return ruled.because(f"nothing is timed while a graph is recorded: {ruled.reason}")
            timings[key] = [_seconds(run, route, input.device) for route in routes]
        timed = sorted(zip(timings[key], routes, strict=True), key=lambda pair: pair[0])
        times = ", ".join(f"{route.label} {seconds * 1e6:.0f} us" for seconds, route in timed)
        return timed[0][1].because(f"it was timed, as cudnn.benchmark asks: {times}")


def _columns_then_growth(plan: Plan) -> tuple[int, float]:
    return plan.y.sampled + plan.x.sampled, plan.growth


def _seconds(run: Callable[[Route], object], route: Route, device: torch.device) -> float:
    """By the host's clock, so that a route's Python counts where the GPU would wait for it."""

    def clock() -> float:
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()
        return time.perf_counter()

    try:
        run(route)  # cuDNN tunes itself during the first.
        best = math.inf
        for _ in range(_ROUNDS):
            start = clock()
            for _ in range(_RUNS):
                run(route)
            best = min(best, (clock() - start) / _RUNS)
    except torch.OutOfMemoryError:
        return math.inf
    return best
