"""The kernels that interpolate straight into the tensor cores, and whether they can take a call."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from fracconv.layout import format_of
from fracconv.ops.conv_schema import FIELD, Settings
from fracconv.ops.cuda_conv import columns
from fracconv.ops.cuda_conv.copies import in_layout
from fracconv.ops.cuda_conv.plan import plans_for
from fracconv.ops.library import define
from fracconv.ops.self_check import Comparison, SelfCheck, noise

_KIND = "bool wgmma, bool transposed"
_convolve = define(
    f"_fused_conv(Tensor input, Tensor weight, Tensor? bias, {FIELD}, {_KIND}, bool channels_last)"
    " -> Tensor"
)
_gradients = define(
    f"_fused_gradients(Tensor grad_output, Tensor input, Tensor weight, {FIELD}, "
    "bool needs_weight, bool needs_field) -> (Tensor, Tensor)"
)
_convolve_fill = define(f"_fused_conv_fill(Tensor input, Tensor weight, {FIELD}, {_KIND}) -> float")
_gradients_fill = define("_fused_gradients_fill(Tensor input, Tensor weight) -> float")

# Twice what the docs promise. TF32 has the significand of float16.
_TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 4e-3, torch.float32: 4e-3}


def convolve(
    kernel: str,
    source: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    settings: Settings,
    layout: torch.memory_format,
    transposed: bool = False,
) -> Tensor:
    """If `transposed`, `source` is the output's gradient and the result is the input's."""
    source, last = in_layout(source, torch.channels_last), layout == torch.channels_last
    result = _convolve(source, weight, bias, *settings[:3], kernel == "wgmma", transposed, last)
    return in_layout(result, layout)


def parameter_gradients(
    grad: Tensor, input: Tensor, weight: Tensor, settings: Settings, *needed: bool
) -> tuple[Tensor, Tensor]:
    """The weight's and the field's. One that is not `needed` is empty."""
    grad, input = in_layout(grad, torch.channels_last), in_layout(input, torch.channels_last)
    return _gradients(grad, input, weight, *settings[:3], *needed)  # type: ignore[no-any-return]


def generation_of(device: torch.device) -> int:
    """The first part of the compute capability: 8 for sm_86, and 0 if it is no GPU."""
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0


def tf32_allowed() -> bool:
    # Not cudnn.allow_tf32, which raises once a program has used both styles of setting it.
    precision: str = torch.backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]
    return precision == "tf32"


def fill(kernel: str, result: str, input: Tensor, weight: Tensor, settings: Settings) -> float:
    """The share of the GPU's multiply-adds that `kernel` would spend on `result`, not on padding.

    Raises a ValueError with the reason if it cannot take the call. The limits on shapes stand in
    csrc/conv/cuda/fused/binding.cpp.
    """
    generation = generation_of(input.device)
    if generation != 9 if kernel == "wgmma" else generation < 8:
        raise ValueError(f"it needs {'sm_90' if kernel == 'wgmma' else 'sm_80 or later'}")
    if settings.stride != (1, 1) or settings.groups != 1:
        raise ValueError("the stride and the groups must be 1")
    if input.dtype == torch.float32 and not tf32_allowed():
        raise ValueError("float32 needs TF32, which torch.backends.cudnn does not allow")
    if result == "grad_weight":
        return float(_gradients_fill(input, weight))
    kind = kernel == "wgmma", result == "grad_input"
    return float(_convolve_fill(input, weight, *settings[:3], *kind))


def _compare(kernel: str, device: torch.device) -> Iterator[Comparison]:
    """Every instruction that `kernel` has in PTX, against columns and cuDNN in float64."""
    # Hopper has an instruction for 96 outputs and one for 128, which the input's gradient takes.
    x, weight = noise(device, (1, 128, 5, 12), (96, 128, 3, 3))
    field = torch.tensor([3.4, 5.5], dtype=torch.float32, device=device)
    settings = Settings(field, 1.0, 1.0, stride_h=1, stride_w=1, groups=1)
    (plan,) = plans_for(x, weight, settings)
    output = columns.forward(plan, x, weight, None, settings)
    # With the output as its gradient, the terms of the field's gradient do not cancel.
    grad = output / 32
    grads = columns.backward(plan, grad, x, weight, settings, True, True, True)
    for dtype, tolerance in _TOLERANCES.items():
        dy, input, taps = (tensor.to(dtype) for tensor in (grad, x, weight))
        found = [
            convolve(kernel, input, taps, None, settings, format_of(x)),
            convolve(kernel, dy, taps, None, settings, format_of(x), transposed=True),
        ]
        if kernel == "mma":
            found += parameter_gradients(dy, input, taps, settings, True, True)
        for ours, expected in zip(found, (output, *grads), strict=False):
            assert expected is not None
            yield ours, expected, tolerance


SELF_CHECKS = {
    kernel: SelfCheck(
        f"the convolution's {kernel} kernel",
        "the convolution takes its other routes",
        functools.partial(_compare, kernel),
    )
    for kernel in ("wgmma", "mma")
}
