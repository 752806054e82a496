"""How the CPU convolution shares out its work, and the routes that only some shapes take."""

import contextlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fracconv import extensions, frac_conv2d, use_reference
from fracconv.fallback.onednn import MOST_PIXELS_IN_A_SUM
from tests.conv.cases import check
from tests.support import DENSE, DTYPES, assert_within_tolerance, laid_out, value_and_gradients

pytestmark = pytest.mark.backends("cpu")

WHERE_FASTER, NEVER, ALWAYS = range(3)
NARROW, FIVE_WIDE, MIXED, WIDE = (2.6, 2.4), (3.6, 4.4), (4.4, 5.6), (6.3, 12.4)


@contextlib.contextmanager
def through_torch(when):
    module = extensions.load("cpu").module
    module.set_use_of_torch(when)
    try:
        yield
    finally:
        module.set_use_of_torch(WHERE_FASTER)


def on_threads(threads, work):
    """Each loop's even parts. The threads take their turns on this one."""
    with through_torch(NEVER):
        return extensions.load("cpu").module.count_parts(threads, work)


@pytest.mark.parametrize(
    ("shape", "outputs", "stride", "groups", "field", "layout"),
    [
        ((1, 64, 56, 56), 64, 1, 1, FIVE_WIDE, "contiguous"),
        ((1, 64, 56, 56), 128, 2, 1, MIXED, "channels_last"),
        ((1, 128, 28, 28), 128, 1, 1, NARROW, "channels_last"),
        ((1, 256, 14, 14), 256, 1, 1, MIXED, "contiguous"),
        ((1, 512, 7, 7), 512, 1, 1, WIDE, "contiguous"),
        ((1, 256, 28, 28), 256, 1, 8, FIVE_WIDE, "channels_last"),
        ((8, 32, 80, 80), 32, 1, 1, NARROW, "channels_last"),
        ((1, 3, 224, 224), 32, 2, 1, MIXED, "contiguous"),
        ((1, 144, 56, 56), 144, 1, 144, MIXED, "channels_last"),
        ((1, 672, 28, 28), 672, 1, 672, FIVE_WIDE, "contiguous"),
    ],
)
def test_every_loop_has_32_even_parts(device, shape, outputs, stride, groups, field, layout):
    x = laid_out(torch.randn(shape), layout).requires_grad_(shape[1] > 3)
    weight = torch.randn(outputs, shape[1] // groups, 3, 3, requires_grad=True)
    sides, found = torch.tensor(field, requires_grad=True), []

    def forward():
        found.append(frac_conv2d(x, weight, field=sides, stride=stride, groups=groups))

    assert min(on_threads(64, forward)) >= 32
    assert min(on_threads(64, lambda: found[0].backward(found[0].detach()))) >= 32


@given(
    threads=st.sampled_from([1, 2, 3, 7, 64]),
    batch=st.integers(1, 3),
    channels=st.sampled_from([(1, 16, 24), (1, 70, 33), (1, 24, 100), (5, 16, 20), (53, 1, 1)]),
    size=st.tuples(st.integers(5, 36), st.integers(5, 24)),
    field=st.sampled_from([NARROW, FIVE_WIDE, MIXED, WIDE, (5, 3), (2.4, 4.4)]),
    stride=st.sampled_from([(1, 1), (1, 1), (2, 2)]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    layout=st.sampled_from(DENSE),
)
def test_any_number_of_threads(
    device, threads, batch, channels, size, field, stride, dtype, layout
):
    groups, inputs, outputs = channels
    options = {"groups": groups, "stride": stride, "dtype": dtype, "layout": layout}
    shape = batch, groups * inputs, *size
    on_threads(
        threads, lambda: check(device, shape, groups * outputs, field, learned=True, **options)
    )


@pytest.mark.parametrize("field", [FIVE_WIDE, WIDE, (9, 9)])
def test_threads_that_share_one_image_repeat_their_bits(device, field):
    x, grad = (laid_out(torch.randn(1, 16, 160, 40), "channels_last") for _ in range(2))
    inputs = [x, torch.randn(16, 16, 3, 3), torch.tensor(field, dtype=torch.float32)]

    def results():
        return value_and_gradients(lambda x, w, sides: frac_conv2d(x, w, field=sides), inputs, grad)

    in_turn = []
    on_threads(torch.get_num_threads(), lambda: in_turn.extend(results()))
    with through_torch(NEVER):
        assert all(map(torch.equal, results(), in_turn))


@given(
    inputs=st.integers(1, 4),
    outputs=st.sampled_from([16, 24, 70]),
    size=st.tuples(st.integers(1, 9), st.sampled_from([30, 47, 150, 301])),
    field=st.sampled_from([NARROW, MIXED, WIDE, (3, 3), (1e9, 40.5)]),
    taps=st.sampled_from([(3, 3), (7, 7), (2, 5)]),
    stride=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    dtype=st.sampled_from(DTYPES),
    layout=st.sampled_from(DENSE),
    learned=st.booleans(),
)
def test_a_first_layer(device, inputs, outputs, size, field, taps, stride, dtype, layout, learned):
    options = {"taps": taps, "stride": stride, "dtype": dtype, "layout": layout, "learned": learned}
    on_threads(3, lambda: check(device, (2, inputs, *size), outputs, field, first=True, **options))


@given(
    channels=st.sampled_from(
        [(1, 3, 16), (1, 40, 70), (3, 4, 6), (16, 1, 1), (1, 1, 5), (1, 5, 1)]
    ),
    size=st.tuples(st.integers(1, 9), st.integers(1, 12)),
    field=st.sampled_from([NARROW, FIVE_WIDE, (3, 3), (5, 9), (1, 4.4), MIXED]),
    taps=st.sampled_from([(3, 3), (3, 3), (5, 1), (2, 4)]),
    stride=st.tuples(st.integers(1, 3), st.integers(1, 2)),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    layouts=st.tuples(*[st.sampled_from(DENSE)] * 3),
    learned=st.booleans(),
)
def test_folding_onto_torch(device, channels, size, field, taps, stride, dtype, layouts, learned):
    groups, inputs, outputs = channels
    options = dict(zip(("layout", "grad_layout", "weight_layout"), layouts, strict=True))
    options |= {"taps": taps, "stride": stride, "dtype": dtype, "learned": learned}
    with through_torch(ALWAYS):
        check(
            device, (2, groups * inputs, *size), groups * outputs, field, groups=groups, **options
        )


@pytest.mark.once_per_kind
def test_torch_gets_only_what_it_can_be_trusted_with(device):
    def calls_torch(field, groups=1, dtype=torch.float32, taps=3):
        x, weight = torch.randn(2, 8, 20, 33), torch.randn(8, 8 // groups, taps, taps)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            frac_conv2d(x.to(dtype), weight.to(dtype), field=field, groups=groups)
        return any(event.name == "aten::_convolution" for event in profile.events())

    with through_torch(ALWAYS):
        assert calls_torch(FIVE_WIDE)
        assert not calls_torch(MIXED)  # Its fold has gaps.
        assert not calls_torch(15, groups=8, dtype=torch.bfloat16, taps=15)  # It would hang.
        # oneDNN gets the output wrong here, and then the weight's gradient.
        options = {"taps": (1, 3), "stride": (1, 3), "weight_layout": "channels_last"}
        check(device, (2, 1, 7, 1), 16, 3, dtype=torch.bfloat16, **options)
        check(device, (2, 1, 25, 3), 24, (2.1, 1.4), stride=(1, 3))
        check(device, (2, 8, 7, 1), 16, 3, groups=8, dtype=torch.bfloat16, **options)
        check(device, (3, 16, 2, 1), 16, 3, stride=(2, 2), dtype=torch.bfloat16)
        options = {"taps": (2, 5), "groups": 2, "weight_layout": "channels_last"}
        check(device, (1, 6, 69, 36), 18, (3, 5), dtype=torch.bfloat16, **options)


@pytest.mark.once_per_kind
def test_a_long_sum_stays_away_from_torch(device):
    # Through oneDNN, this weight's gradient errs by more than the tolerance.
    x, grad = (laid_out(torch.randn(1, size, 1100, 1100), "channels_last") for size in (3, 8))
    weight = torch.randn(8, 3, 1, 3)
    with through_torch(ALWAYS):
        found = value_and_gradients(lambda w: frac_conv2d(x, w, field=3), [weight], grad)[1]
    padded = torch.nn.functional.pad(x.double(), (1, 1))
    taps = [padded[0, :, :, tap : tap + 1100].flatten(1) for tap in range(3)]
    expected = torch.stack([grad[0].double().flatten(1) @ tap.T for tap in taps], 2)
    assert_within_tolerance(found, expected[:, :, None])


@pytest.mark.once_per_kind
def test_the_fallback_has_the_same_limit_for_a_sum(device):
    assert extensions.load("cpu").module.longest_sum_through_torch == MOST_PIXELS_IN_A_SUM


@pytest.mark.parametrize(
    ("shape", "stride"),
    [((4, 3, 400, 400), 1), ((1, 3, 2401, 900), (3, 1)), ((1, 3, 1, 1_000_001), (1, 2))],
)
def test_the_fallback_cuts_a_long_sum_short(shape, stride):
    torch.manual_seed(0)
    x, weight = torch.randn(shape), torch.randn(8, 3, 3, 3)
    grad = torch.randn_like(torch.conv2d(x, weight, None, stride, 2, 2))
    with use_reference():
        found = value_and_gradients(
            lambda w: frac_conv2d(x, w, field=5, stride=stride), [weight], grad
        )
    expected = value_and_gradients(
        lambda w: torch.conv2d(x.double(), w, None, stride, 2, 2), [weight.double()], grad.double()
    )
    for ours, theirs in zip(found, expected, strict=True):
        assert_within_tolerance(ours, theirs)


def test_autocast_does_not_reach_torchs_convolution_inside_the_op(device):
    x, weight = torch.randn(2, 8, 9, 9), torch.randn(8, 8, 3, 3)
    with through_torch(ALWAYS), torch.autocast("cpu", torch.bfloat16):
        output = torch.ops.fracconv.frac_conv2d(x, weight, None, None, 3, 3, 1, 1, 1)
    assert output.dtype == torch.float32
    assert_within_tolerance(output, torch.conv2d(x.double(), weight.double(), padding=1))
