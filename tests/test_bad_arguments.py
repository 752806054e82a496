"""Every refusal names the argument, through the functions and through torch.ops alike."""

import math

import pytest
import torch

from fracconv import FracConv2d, SimAM, frac_conv2d, simam

OPS = torch.ops.fracconv
pytestmark = pytest.mark.once_per_kind
native_only = pytest.mark.backends("cpu", "emulated", "cuda")


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype)


def refuses(name, function, arguments, device):
    moved = {
        key: value.to(device) if torch.is_tensor(value) else value
        for key, value in arguments.items()
    }
    with pytest.raises((ValueError, TypeError), match=name):
        function(**moved)


def cases(*pairs):
    return pytest.mark.parametrize(("name", "value"), pairs, ids=[name for name, _ in pairs])


CONV = {"input": ones(1, 4, 5, 6), "weight": ones(6, 2, 3, 3), "bias": ones(6), "groups": 2}
CONV_NUMBERS = {"field": None, "field_h": 2.5, "field_w": 4.5, "stride_h": 1, "stride_w": 1}
BAD_CONV_TENSORS = [
    ("input", ones(5, 6)),
    ("input", ones(1, 4, 5, 6, dtype=torch.int64)),
    ("weight", ones(6, 4, 3, 3)),
    ("weight", ones(6, 2, 3)),
    ("weight", ones(6, 2, 0, 3)),
    ("weight", ones(6, 2, 3, 3, dtype=torch.float64)),
    ("field", ones(3)),
    ("field", ones(2, dtype=torch.int64)),
    ("groups", 0),
    ("groups", 4),
]
BAD_BIASES = [("bias", ones(5)), ("bias", ones(6, dtype=torch.float16))]
BAD_CONV_NUMBERS = [("field_h", 0.5), ("field_w", math.nan), ("stride_h", 0), ("stride_w", -1)]


@cases(
    *BAD_CONV_TENSORS,
    *BAD_BIASES,
    ("input", [1.0]),
    ("input", ones(1, 4, 0, 6)),
    ("field", 0.99),
    ("field", math.inf),
    ("field", (2, math.nan)),
    ("field", (2, 3, 4)),
    ("field", "3"),
    ("field", None),
    ("field", True),
    ("stride", 0),
    ("stride", 1.5),
    ("stride", (1, 1, 1)),
    ("groups", 2.0),
)
def test_frac_conv2d(device, name, value):
    refuses(name, frac_conv2d, {**CONV, "field": 2.5, name: value}, device)


@native_only
@cases(*BAD_CONV_TENSORS, *BAD_BIASES, *BAD_CONV_NUMBERS)
def test_the_convolution_op(device, name, value):
    refuses(name.split("_")[0], OPS.frac_conv2d, {**CONV, **CONV_NUMBERS, name: value}, device)


@native_only
@cases(
    *BAD_CONV_TENSORS,
    *BAD_CONV_NUMBERS,
    ("grad_output", ones(1, 6, 5, 5)),
    ("grad_output", ones(1, 6, 5, 6).half()),
)
def test_the_convolutions_backward_op(device, name, value):
    needs = {"needs_input": True, "needs_weight": True, "needs_field": False}
    arguments = {"grad_output": ones(1, 6, 5, 6), **CONV, **CONV_NUMBERS, **needs, name: value}
    del arguments["bias"]
    refuses(name.split("_")[0], OPS.frac_conv2d_backward, arguments, device)


@cases(
    ("input", ones(8, 8)),
    ("input", ones(1, 3, 8, 8, dtype=torch.int32)),
    ("e_lambda", 0.0),
    ("e_lambda", math.nan),
)
def test_simam_and_its_op(device, name, value):
    for function in (simam, OPS.simam):
        refuses(name, function, {"input": ones(1, 3, 8, 8), "e_lambda": 0.1, name: value}, device)


@native_only
@cases(
    ("grad_output", ones(1, 3, 8, 7)),
    ("stats", ones(1, 2, 2)),
    ("stats", ones(1, 3, 2).half()),
    ("stats", ones(1, 2, 3).mT),
)
def test_simams_backward_op(device, name, value):
    arguments = {"grad_output": ones(1, 3, 8, 8), "input": ones(1, 3, 8, 8), "stats": ones(1, 3, 2)}
    refuses(name, OPS.simam_backward, {**arguments, name: value}, device)


@pytest.mark.backends("cuda")
def test_tensors_on_different_devices(device):
    x, weight = ones(1, 4, 5, 6), ones(4, 4, 3, 3)
    for name, call in {
        "weight": lambda: OPS.frac_conv2d(x, weight.cuda(), None, None, 2.5, 2.5, 1, 1, 1),
        "field": lambda: frac_conv2d(x.cuda(), weight.cuda(), field=ones(2)),
        "stats": lambda: OPS.simam_backward(x.cuda(), x.cuda(), ones(1, 4, 2)),
        "grad_output": lambda: OPS.simam_backward(x.cuda(), x, ones(1, 4, 2)),
        "input|tensors": lambda: OPS._sample_taps(x, ones(2).cuda(), 1, 1, 3, 3, 1, 1, 1, 0, 5),
    }.items():
        with pytest.raises(ValueError, match=name):
            call()


def test_messages_give_the_need_the_value_and_the_cure():
    with pytest.raises(ValueError, match=r"\(N, C, D, H, W\), got shape \(8, 8\)"):
        simam(ones(8, 8))
    with pytest.raises(TypeError, match=r"SimAM\(e_lambda=0.1\)"):
        SimAM(0.1)
    with pytest.raises(
        ValueError, match=r"groups must divide in_channels \(4\) and out_channels \(6\), got 4"
    ):
        FracConv2d(4, 6, groups=4)
    with pytest.raises(ValueError, match=r"field must be finite and at least 1, got 0\.5"):
        FracConv2d(4, 6, field=0.5)
