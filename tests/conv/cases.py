"""Random convolutions, and their comparison with an oracle in float64."""

import math

import torch

from fracconv import frac_conv2d, reference
from tests.support import assert_within_tolerance, in_float64, laid_out, value_and_gradients


def check(
    device,
    shape,
    outputs,
    field,
    *,
    taps=(3, 3),
    stride=(1, 1),
    groups=1,
    dtype=torch.float32,
    layout="channels_last",
    grad_layout=None,
    weight_layout="contiguous",
    learned=False,
    first=False,
    oracle=reference.frac_conv2d,
):
    """Compares the output and every gradient, and that no argument was written to.

    As the `first` layer of a network, it needs no gradient for the input.
    """
    batch, channels, height, width = shape
    output_shape = batch, outputs, math.ceil(height / stride[0]), math.ceil(width / stride[1])
    weight_shape = outputs, channels // groups, *taps
    # A relative error means nothing for a handful of sums that happen to cancel.
    few = min(math.prod(sizes) for sizes in (shape[:2], output_shape[:2], weight_shape[:2])) < 8

    def draw(sizes, arrangement=None):
        values = (torch.rand(sizes) + 0.5 if few else torch.randn(sizes)).to(device, dtype)
        return laid_out(values, arrangement) if arrangement else values

    inputs = [draw(shape, layout), draw(weight_shape, weight_layout), draw([outputs])]
    grad = draw(output_shape, grad_layout or layout)
    if learned:
        inputs.append(
            torch.tensor(field, device=device, dtype=torch.promote_types(dtype, torch.float32))
        )
    *inputs64, grad64 = in_float64([*inputs, grad])

    def through(function):
        return lambda x, weight, bias, sides=field: function(
            x, weight, bias, field=sides, stride=stride, groups=groups
        )

    def results(function, inputs, grad):
        fixed, varied = inputs[:first], inputs[first:]
        return value_and_gradients(lambda *rest: through(function)(*fixed, *rest), varied, grad)

    actual, expected = results(frac_conv2d, inputs, grad), results(oracle, inputs64, grad64)
    for found, wanted in zip(actual[: 4 - first], expected, strict=False):
        assert found.dtype == dtype
        assert_within_tolerance(found, wanted)
    if learned:
        x, weight = inputs64[:2]
        size_of_terms = (
            x.square().mean().sqrt() * weight.norm() * grad64.norm() / math.sqrt(outputs)
        )
        assert_within_tolerance(actual[-1], expected[-1], dtype, size_of_terms.item())
    assert all(map(torch.equal, in_float64([*inputs, grad]), [*inputs64, grad64]))
