import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import deform_conv2d

from fracconv import frac_conv2d
from fracconv.fallback.conv import frac_conv2d as fallback_conv2d
from tests.conv.cases import check
from tests.support import (
    DENSE,
    DTYPES,
    LAYOUTS,
    assert_within_tolerance,
    in_float64,
    laid_out,
    value_and_gradients,
)


def through_deform_conv2d(x, weight, bias, *, field, stride, groups):
    """With constant offsets. Just past the field, so that on a pixel it is the growing side."""
    field = torch.as_tensor(field, dtype=torch.float64) + 1e-13
    taps = weight.shape[2:]
    shifts = [
        (torch.arange(k).double() - (k - 1) / 2) * (side - 1) / max(k - 1, 1) - torch.arange(k)
        for k, side in zip(taps, field, strict=True)
    ]
    size = [math.ceil(side / step) for side, step in zip(x.shape[2:], stride, strict=True)]
    offsets = torch.cartesian_prod(*shifts).view(1, -1, 1, 1).expand(len(x), -1, *size)
    return deform_conv2d(F.pad(x, (0, taps[1] - 1, 0, taps[0] - 1)), offsets, weight, bias, stride)


def test_the_papers_example_worked_by_hand(device):
    # Field (2.6, 2.4) puts the last tap at (0.8, 0.7), so it spreads an impulse over four outputs.
    x, weight = torch.zeros(1, 3, 3, device=device), torch.zeros(1, 1, 3, 3, device=device)
    x[0, 1, 1], weight[0, 0, 2, 2] = 100, 1
    expected = torch.tensor([[[56.0, 24, 0], [14, 6, 0], [0, 0, 0]]], device=device)
    torch.testing.assert_close(frac_conv2d(x, weight, field=(2.6, 2.4)), expected)


@pytest.mark.parametrize("groups", [1, 2, 8])
@pytest.mark.parametrize(
    ("taps", "dilation", "stride"),
    [(1, 1, 1), (3, 1, 1), (3, 1, 2), (3, 2, 1), (5, 3, 2), (2, 2, 1)],
)
def test_integer_fields_are_dilated_convolutions(device, taps, dilation, stride, groups):
    span = dilation * (taps - 1)

    def conv2d(x, weight, bias, **_):
        return F.conv2d(x, weight, bias, stride, span // 2, dilation, groups)

    check(
        device,
        (2, 8, 9, 11),
        8,
        span + 1,
        taps=(taps, taps),
        stride=(stride, stride),
        groups=groups,
        oracle=conv2d,
    )


@pytest.mark.parametrize("learned", [False, True], ids=["fixed", "learned"])
@pytest.mark.parametrize("groups", [1, 2, 8])
@pytest.mark.parametrize(
    ("field", "taps", "stride"),
    [
        ((2.6, 2.4), (3, 3), (1, 1)),
        ((2.375, 10.75), (3, 3), (1, 1)),
        ((6.3, 12.4), (3, 3), (2, 3)),
        ((7.5, 1.5), (4, 2), (1, 2)),
        ((3.0, 5.0), (3, 3), (1, 1)),
        ((1.0, 1.0), (3, 3), (1, 1)),
        ((4.2, 2.9), (1, 5), (1, 1)),
    ],
)
def test_values_and_gradients_match_deform_conv2d(device, field, taps, stride, groups, learned):
    check(
        device,
        (2, 8, 9, 11),
        8,
        field,
        taps=taps,
        stride=stride,
        groups=groups,
        learned=learned,
        oracle=through_deform_conv2d,
    )


WIDTHS = st.sampled_from([1, 2, 3, 4, 7, 8, 9, 15, 16, 17, 24, 31, 33, 48, 65])
FIELDS = st.one_of(
    st.sampled_from([1.0, 2.0, 3.0, 5.0, 7.0, 40.5]),
    st.integers(10, 30).map(lambda n: n / 10),
    st.integers(30, 140).map(lambda n: n / 10),
)
TAPS = st.sampled_from([3, 3, 3, 1, 2, 4, 5, 7])
# Taps and field: adjacent, dilated, several slots, and one that interpolates.
WINOGRAD_AXES = [(3, 2.4), (3, 5), (3, 7), (5, 4.3), (7, 7), (7, 8.2), (5, 9), (2, 3), (3, 8.6)]
STRIDES = st.sampled_from([1, 1, 1, 2, 3])


@given(
    batch=st.integers(1, 3),
    channels=st.one_of(
        st.tuples(st.just(1), WIDTHS, WIDTHS),
        st.tuples(st.integers(2, 3), WIDTHS, st.sampled_from([1, 5, 8, 17])),
        st.tuples(WIDTHS, st.just(1), st.sampled_from([1, 1, 2])),
    ),
    size=st.tuples(st.integers(1, 10), st.integers(1, 14)),
    field=st.tuples(FIELDS, FIELDS),
    taps=st.tuples(TAPS, TAPS),
    stride=st.tuples(STRIDES, STRIDES),
    dtype=st.sampled_from(DTYPES),
    layouts=st.tuples(*[st.sampled_from(LAYOUTS)] * 3),
    learned=st.booleans(),
    seed=st.integers(0, 999),
)
def test_any_shape_layout_and_dtype(
    device, batch, channels, size, field, taps, stride, dtype, layouts, learned, seed
):
    torch.manual_seed(seed)
    groups, inputs, outputs = channels
    check(
        device,
        (batch, groups * inputs, *size),
        groups * outputs,
        field,
        taps=taps,
        stride=stride,
        groups=groups,
        dtype=dtype,
        layout=layouts[0],
        grad_layout=layouts[1],
        weight_layout=layouts[2],
        learned=learned,
    )


@pytest.mark.small
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("channels", "groups"), [(16, 1), (16, 2), (16, 16), (5, 1), (5, 5)])
@pytest.mark.parametrize("learned", [False, True], ids=["fixed", "learned"])
def test_each_dtype_with_and_without_whole_vectors(device, dtype, channels, groups, learned):
    check(
        device,
        (2, channels, 7, 9),
        channels,
        (2.4, 6.7),
        groups=groups,
        dtype=dtype,
        learned=learned,
        layout="contiguous",
    )


@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize("field", [(2.6, 2.4), (2.375, 10.75), (9.5, 1.5), (6.3, 12.4)])
@pytest.mark.parametrize(("shape", "outputs"), [((1, 96, 21, 19), 80), ((3, 32, 30, 41), 48)])
def test_sizes_that_several_threads_share(device, shape, outputs, field, layout):
    check(device, shape, outputs, field, layout=layout, learned=shape[0] == 3)


@pytest.mark.backends("reference", "cpu")
def test_where_torchs_own_bfloat16_convolution_is_wrong_or_hangs(device):
    check(device, (2, 8, 42, 33), 8, (3.3, 15), taps=(4, 15), groups=8, dtype=torch.bfloat16)
    check(device, (3, 16, 2, 1), 16, 3, stride=(2, 2), dtype=torch.bfloat16)
    options = {"taps": (2, 5), "groups": 2, "weight_layout": "channels_last"}
    check(device, (1, 6, 69, 36), 18, (3, 5), dtype=torch.bfloat16, **options)


@pytest.mark.backends("cpu")
@given(
    channels=st.tuples(st.sampled_from([16, 24, 33, 70]), st.sampled_from([16, 24, 33, 70])),
    size=st.tuples(st.integers(12, 30), st.integers(12, 30)),
    axes=st.tuples(*[st.sampled_from(WINOGRAD_AXES)] * 2),
    stride=st.tuples(STRIDES, STRIDES),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    learned=st.booleans(),
)
def test_maps_large_enough_for_winograd(device, channels, size, axes, stride, dtype, learned):
    taps, field = zip(*axes, strict=True)
    options = {"taps": taps, "stride": stride, "dtype": dtype, "learned": learned}
    check(device, (2, channels[0], *size), channels[1], field, **options)


@pytest.mark.backends("cpu")
@given(
    groups=st.integers(1, 20),
    channels=st.tuples(st.integers(1, 9), st.integers(1, 9)),
    size=st.tuples(st.integers(1, 12), st.integers(1, 40)),
    field=st.tuples(FIELDS, FIELDS),
    stride=st.tuples(STRIDES, STRIDES),
    layout=st.sampled_from(DENSE),
)
def test_small_groups_that_straddle_vectors(device, groups, channels, size, field, stride, layout):
    options = {"groups": groups, "stride": stride, "layout": layout, "learned": True}
    check(device, (2, groups * channels[0], *size), groups * channels[1], field, **options)


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize("groups", [300, 100])
def test_rows_whose_channels_are_taken_in_pieces(device, groups, layout):
    check(device, (1, 300, 7, 90), 300, (5.5, 2.5), groups=groups, layout=layout, learned=True)


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("field", [(2.6, 2.4), (6.3, 12.4)])
@pytest.mark.parametrize(("groups", "inputs", "outputs"), [(11, 16, 16), (5, 20, 33), (3, 40, 70)])
def test_bundles_of_groups_and_a_shorter_last_one(device, groups, inputs, outputs, field):
    check(device, (2, groups * inputs, 13, 17), groups * outputs, field, groups=groups)


def test_depthwise_at_a_size_that_several_threads_share(device):
    check(device, (3, 40, 30, 41), 40, (2.375, 10.75), groups=40, learned=True)


@pytest.mark.heavy
@pytest.mark.once_per_kind
@pytest.mark.parametrize("field", [(2.6, 2.4), (6.3, 12.4)])
def test_long_channel_sums_stay_within_tolerance(device, field):
    check(device, (1, 2048, 8, 8), 16, field)
    check(device, (1, 16, 8, 8), 2048, field)


@pytest.mark.heavy
@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize(("field", "groups"), [((2.6, 2.4), 1), ((6.3, 12.4), 1), ((2.6, 7.4), 16)])
def test_long_pixel_sums_stay_within_tolerance(device, field, groups, layout):
    # The definition would take seconds at this size. The fallback is tested against it.
    options = {"groups": groups, "layout": layout, "learned": True, "oracle": fallback_conv2d}
    check(device, (3, 16, 256, 320), 16, field, **options)


def test_positions_keep_their_fraction_on_a_wide_map(device):
    check(device, (1, 8, 2, 4096), 8, (1.0, 7.3), learned=True, oracle=through_deform_conv2d)


@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize("as_tensor", [False, True])
@pytest.mark.parametrize("side", [1e9, 1e38])
def test_the_outer_taps_of_a_huge_field_read_zeros(device, groups, as_tensor, side):
    x, weight = (
        torch.randn(2, 4, 5, 6, device=device),
        torch.randn(4, 4 // groups, 3, 3, device=device),
    )
    field = torch.tensor([side, side], device=device) if as_tensor else side
    centre = F.conv2d(*in_float64([x, weight[:, :, 1:2, 1:2]]), groups=groups)
    assert_within_tolerance(frac_conv2d(x, weight, field=field, groups=groups), centre)


@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_non_finite_field_gives_nan(device, groups, value):
    x, weight = (
        torch.randn(1, 4, 5, 6, device=device),
        torch.randn(4, 4 // groups, 3, 2, device=device),
    )
    for field in ([value, 1e6], [2.5, value]):
        assert (
            frac_conv2d(x, weight, field=torch.tensor(field, device=device), groups=groups)
            .isnan()
            .all()
        )


def test_one_tap_ignores_its_field(device):
    x, weight = torch.randn(1, 4, 5, 6, device=device), torch.randn(4, 4, 1, 3, device=device)
    output = frac_conv2d(x, weight, field=torch.tensor([math.nan, 3], device=device))
    assert_within_tolerance(output, F.conv2d(*in_float64([x, weight]), padding=(0, 1)))


@pytest.mark.parametrize("groups", [1, 4])
def test_an_empty_batch(device, groups):
    inputs = [
        torch.ones(shape, device=device)
        for shape in [(0, 4, 5, 6), (4, 4 // groups, 3, 3), (4,), (2,)]
    ]
    output, *grads = value_and_gradients(
        lambda x, weight, bias, field: frac_conv2d(
            x, weight, bias, field=field + 2, stride=2, groups=groups
        ),
        inputs,
        torch.ones(0, 4, 3, 3, device=device),
    )
    assert output.shape == (0, 4, 3, 3)
    assert all(
        torch.equal(grad, torch.zeros_like(input))
        for grad, input in zip(grads, inputs, strict=True)
    )


def test_a_stride_past_the_map(device):
    check(device, (2, 8, 5, 6), 8, (2.5, 4.5), stride=(2**40, 7))


@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize(("outputs", "groups"), [(6, 1), (3, 3), (6, 3)])
@pytest.mark.parametrize("field", [2.5, 300.5])
def test_the_output_keeps_the_layout(device, layout, outputs, groups, field):
    x = laid_out(torch.randn(2, 3, 4, 5, device=device), layout)
    for weight_layout in DENSE:
        weight = laid_out(torch.randn(outputs, 3 // groups, 3, 3, device=device), weight_layout)
        output = frac_conv2d(x, weight, field=field, groups=groups)
        assert output.stride() == laid_out(output, layout).stride()


def test_a_strided_bias_and_field(device):
    x, weight = torch.randn(1, 4, 5, 6, device=device), torch.randn(4, 1, 3, 3, device=device)
    bias, field = (
        torch.randn(8, device=device)[1::2],
        torch.tensor([2.5, 0, 4.5], device=device)[::2],
    )
    expected = through_deform_conv2d(
        *in_float64([x, weight, bias]), field=(2.5, 4.5), stride=(1, 1), groups=4
    )
    assert_within_tolerance(frac_conv2d(x, weight, bias, field=field, groups=4), expected)
