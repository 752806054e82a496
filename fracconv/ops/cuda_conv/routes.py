"""The convolution's ops on a GPU. Each kind of call is checked and routed once, then remembered."""

from collections.abc import Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

from fracconv.checks import check_beside
from fracconv.layout import empty_map, format_of
from fracconv.ops.conv_schema import Settings
from fracconv.ops.cuda_conv import choice, columns, depthwise, fused
from fracconv.ops.cuda_conv.choice import Chooser, Route
from fracconv.ops.cuda_conv.copies import in_layout
from fracconv.ops.self_check import may_wait_for

T = TypeVar("T")
Needed = tuple[bool, bool, bool]  # The gradients of the input, the weight and the field.
Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]

DEPTHWISE = Route("depthwise", "each channel is a group of its own")
_EMPTY = Route("none", "the batch is empty")
_UNNEEDED = Route("none", "this gradient is not needed")

_MAX_REMEMBERED = 4096
_remembered: dict[Hashable, Any] = {}


def forget() -> None:
    _remembered.clear()
    choice.timings.clear()


def _kind_of_call(input: Tensor, weight: Tensor, other: Tensor | None, rest: Any) -> Hashable:
    """All that the checks and the choice depend on. `other` is the bias, or grad_output."""
    field, dtype = rest[0], input.dtype
    return (
        (input.shape, input.stride(), dtype, input.device),
        (weight.shape, weight.dtype, weight.device),
        None if other is None else (other.shape, other.dtype, other.device),
        None if field is None else (field.shape, field.dtype, field.device),
        rest[1:],
        dtype == torch.float32 and fused.tf32_allowed(),
        choice.forced or choice.wants_timing(),
    )


def _remember(key: Hashable, device: torch.device, chosen: T) -> T:
    # A choice made without the self-checks or the timings must not outlast the capture of a graph.
    if may_wait_for(device):
        if len(_remembered) >= _MAX_REMEMBERED:
            _remembered.clear()
        _remembered[key] = chosen
    return chosen


def _without_a_choice(input: Tensor, weight: Tensor, settings: Settings) -> Route | None:
    if input.shape[0] == 0:
        return _EMPTY
    return DEPTHWISE if settings.groups == input.shape[1] == weight.shape[0] else None


def forward_route(input: Tensor, weight: Tensor, bias: Tensor | None, settings: Settings) -> Route:
    key = _kind_of_call(input, weight, bias, settings)
    route: Route | None = _remembered.get(key)
    if route is not None:
        return route
    settings.check(input, weight, bias)
    route = _without_a_choice(input, weight, settings) or Chooser(
        "output", input, weight, settings
    ).choose(lambda route: _run_forward(route, input, weight, bias, settings))
    return _remember(key, input.device, route)


def forward(input: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    settings = Settings(*rest)
    return _run_forward(forward_route(input, weight, bias, settings), input, weight, bias, settings)


def _run_forward(
    route: Route, input: Tensor, weight: Tensor, bias: Tensor | None, settings: Settings
) -> Tensor:
    if route.plan is not None:
        return columns.forward(route.plan, input, weight, bias, settings)
    if route is DEPTHWISE:
        return depthwise.forward(input, weight, bias, settings)
    if route is _EMPTY:
        return empty_map(input, settings.output_shape(input, weight))
    return fused.convolve(route.name, input, weight, bias, settings, format_of(input))


def backward_routes(
    grad: Tensor, input: Tensor, weight: Tensor, settings: Settings, needed: Needed
) -> tuple[Route, Route]:
    """For the input's gradient, and for the weight's and the field's."""
    key = _kind_of_call(input, weight, grad, settings + needed)
    routes: tuple[Route, Route] | None = _remembered.get(key)
    if routes is not None:
        return routes
    settings.check(input, weight, None)
    shape = settings.output_shape(input, weight)
    check_beside("grad_output", grad, input.device, shape, (input.dtype,))
    if needed[2] and settings.field is None:
        raise ValueError("needs_field requires the field as a tensor")
    route = _without_a_choice(input, weight, settings)
    routes = (route, route) if route else _choose_backward(grad, input, weight, settings, needed)
    return _remember(key, input.device, routes)


def _choose_backward(
    grad: Tensor, input: Tensor, weight: Tensor, settings: Settings, needed: Needed
) -> tuple[Route, Route]:
    needs_input, needs_weight, needs_field = needed
    for_input = _UNNEEDED
    if needs_input:
        for_input = Chooser("grad_input", input, weight, settings).choose(
            lambda route: _run_backward(
                (route, _UNNEEDED), grad, input, weight, settings, (True, False, False)
            )
        )
    if not (needs_weight or needs_field):
        return for_input, _UNNEEDED

    def beside(route: Route) -> tuple[Route, Route]:
        if needs_input and needs_field and route.plan is not None:
            return route.because("columns give it along with the field's gradient"), route
        return for_input, route

    chooser = Chooser("grad_weight", input, weight, settings)
    return beside(
        chooser.choose(
            lambda route: _run_backward(beside(route), grad, input, weight, settings, needed),
            context=(for_input, needed),
        )
    )


def backward(grad: Tensor, input: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    settings, needed = Settings(*rest[:-3]), rest[-3:]
    routes = backward_routes(grad, input, weight, settings, needed)
    grad_input, grad_weight, grad_field = _run_backward(
        routes, grad, input, weight, settings, needed
    )
    return (
        input.new_empty(0) if grad_input is None else grad_input,
        input.new_empty(0) if grad_weight is None else grad_weight,
        input.new_empty(0, dtype=torch.float64) if grad_field is None else grad_field,
    )


def _run_backward(
    routes: tuple[Route, Route],
    grad: Tensor,
    input: Tensor,
    weight: Tensor,
    settings: Settings,
    needed: Needed,
) -> Gradients:
    """A gradient that is not needed is None, or empty."""
    (for_input, for_weight), (needs_input, needs_weight, needs_field) = routes, needed
    tensors = grad, input, weight, settings
    if for_input is DEPTHWISE:
        return depthwise.backward(*tensors, *needed)
    if for_input is _EMPTY:
        return (
            empty_map(input) if needs_input else None,
            empty_map(weight).zero_() if needs_weight else None,
            input.new_zeros(2, dtype=torch.float64) if needs_field else None,
        )
    if for_input.plan is not None and for_input.plan == for_weight.plan:
        return columns.backward(for_input.plan, *tensors, *needed)

    if for_input.name != "folded" and for_weight.name != "folded":
        grad = in_layout(grad, torch.channels_last)  # Once for both.
        tensors = grad, input, weight, settings
    found: list[Tensor | None] = [None] * 3
    if for_input.plan is not None:
        found[0] = columns.backward(for_input.plan, *tensors, True, False, False)[0]
    elif needs_input:
        layout = format_of(input)
        found[0] = fused.convolve(for_input.name, grad, weight, None, settings, layout, True)
    if for_weight.plan is not None:
        found[1:] = columns.backward(for_weight.plan, *tensors, False, needs_weight, needs_field)[
            1:
        ]
    elif needs_weight or needs_field:
        found[1:] = fused.parameter_gradients(*tensors, needs_weight, needs_field)
    return found[0], found[1], found[2]
