"""Which route a convolution takes on a GPU, and why. Most of this runs no kernel."""

import contextlib
import itertools

import pytest
import torch

from fracconv import conv_route, force_gpu_route, frac_conv2d, gpu, reference, use_reference
from fracconv.ops import clusters, self_check
from fracconv.ops.conv_schema import Settings
from fracconv.ops.cuda_conv import choice, fused, routes
from tests import emulator
from tests.conv.cases import check
from tests.emulator.cards import CARDS

pytestmark = pytest.mark.once_per_kind
WIDE = 6.3, 12.4


def routes_of(card, field, shape=(32, 128, 80, 80), outputs=128, dtype=torch.bfloat16, **others):
    """Of the output, the input's gradient and the weight's, for tensors that hold one number."""
    emulator.switch_to(CARDS.get(card, card))
    taps, stride, groups = others.get("taps", 3), others.get("stride", 1), others.get("groups", 1)
    x = torch.zeros((), dtype=dtype).expand(shape)
    weight = x.new_zeros(()).expand(outputs, shape[1] // groups, taps, taps)
    fields = (torch.ones(2), 1.0, 1.0) if field is None else (None, *field)
    settings = Settings(*fields, stride, stride, groups)
    grad = x.new_zeros(()).expand(settings.output_shape(x, weight))
    backward = routes.backward_routes(grad, x, weight, settings, (True, True, field is None))
    return routes.forward_route(x, weight, None, settings), *backward


BOTH, ALONG_X = "columns along y and x", "columns along x"


@pytest.mark.parametrize(
    ("card", "field", "others", "labels", "reason"),
    [
        ("RTX 4090", (2.6, 2.4), {}, ["folded"] * 3, "narrow"),
        ("RTX 4090", (3.0, 9.0), {}, ["folded"] * 3, "takes 1.0 times"),
        ("RTX 4090", WIDE, {}, ["mma"] * 3, "takes 10.1 times"),
        ("A100", None, {}, ["mma"] * 3, "cannot be folded"),
        ("RTX 5090", (1e9, 1e9), {}, ["mma"] * 3, "cannot be folded"),
        ("RTX 3090", None, {"shape": (1, 128, 600, 2000)}, ["mma"] * 3, "suits"),
        ("H100", (2.4, 10.75), {}, ["wgmma", "wgmma", ALONG_X], "suits"),
        ("H100", None, {}, ["wgmma", BOTH, BOTH], "suits"),
        ("H100", None, {"shape": (1, 128, 600, 2000)}, [BOTH] * 3, "shared memory"),
        ("T4", (2.4, 10.75), {}, [ALONG_X] * 3, "no fused kernel"),
        ("T4", (10.75, 6.3), {}, ["columns along y"] * 3, "no fused kernel"),
        ("T4", (8.5, 12.4), {}, [BOTH] * 3, "no fused kernel"),
        ("T4", (2.4, 10.75), {"outputs": 32}, ["folded"] * 3, "too few outputs"),
        (CARDS["H100"]._replace(capability=100), None, {}, [BOTH] * 3, "no fused kernel"),
        ("A100", WIDE, {"shape": (1, 16, 20, 20), "outputs": 16}, ["folded"] * 3, "too small"),
        ("T4", (99.5, 99.5), {"shape": (1, 128, 1, 1)}, [BOTH] * 3, "no fused kernel"),
        ("A100", None, {"shape": (1, 128, 8, 8)}, [BOTH] * 3, "only 2% of the GPU"),
        ("A100", None, {"stride": 2}, [BOTH] * 3, "stride"),
        ("A100", None, {"taps": 5}, [BOTH] * 3, "3 x 3"),
        ("A100", None, {"outputs": 100}, [BOTH] * 3, "multiples of 8"),
        ("A100", WIDE, {"shape": (32, 120, 80, 80)}, [ALONG_X, "mma", "mma"], "multiple of 16"),
        ("A100", None, {"dtype": torch.float32}, [BOTH] * 3, "TF32"),
        ("A100", None, {"dtype": torch.float64}, [BOTH] * 3, "float64"),
        ("A100", None, {"shape": (2**15, 128, 80, 80)}, [BOTH] * 3, "too large"),
        ("A100", None, {"groups": 128}, ["depthwise"] * 3, "group of its own"),
    ],
)
def test_the_rule(emulated, card, field, others, labels, reason):
    found = routes_of(card, field, **others)
    assert [route.label for route in found] == labels
    assert reason in found[0].reason


@pytest.mark.parametrize(
    ("card", "forced", "names"),
    [
        ("H100", "mma", ["mma"] * 3),
        ("H100", "wgmma", ["wgmma", "wgmma", "mma"]),
        ("H100", "cudnn", ["columns"] * 3),
        ("T4", "mma", ["columns"] * 3),
    ],
)
def test_forcing(emulated, card, forced, names):
    with force_gpu_route(forced):
        found = routes_of(card, WIDE)
    assert [route.name for route in found] == names
    assert all(f"{forced} is forced" in route.reason for route in found)
    assert "forced" not in routes_of(card, WIDE)[0].reason


def test_a_wrong_name_is_refused():
    with pytest.raises(ValueError, match=r"conv must be one of .* got 'fast'"):
        force_gpu_route("fast").__enter__()


def test_the_environment_forces_too(monkeypatch):
    monkeypatch.setenv("FRACCONV_CONV_ROUTE", "mma")
    monkeypatch.setenv("FRACCONV_CLUSTERS", "0")
    with force_gpu_route():
        gpu._read_environment()
        assert (choice.forced, clusters._wanted) == ("mma", False)
        monkeypatch.setenv("FRACCONV_CLUSTERS", "no")
        with pytest.raises(ValueError, match="FRACCONV_CLUSTERS must be 0 or 1"):
            gpu._read_environment()


def small_call(device="cpu"):
    return [torch.randn(shape).to(device).half() for shape in [(1, 16, 4, 8), (16, 16, 3, 3)]]


def test_conv_route_names_what_runs(emulated):
    x, weight = small_call()
    with force_gpu_route("mma"):
        assert str(conv_route(x[0], weight, field=WIDE)).splitlines() == [
            f"{result}: mma (mma is forced)" for result in ("output", "grad_input", "grad_weight")
        ]
    assert (
        conv_route(x, weight.reshape(-1, 1, 3, 3), field=WIDE, groups=16).output.name == "depthwise"
    )
    with use_reference():
        assert conv_route(x, weight, field=WIDE).output.name == "reference"


@pytest.mark.backends("cpu")
def test_conv_route_on_the_cpu(device):
    assert conv_route(*small_call(), field=WIDE).output.name == "cpu"


def test_a_remembered_call_is_not_checked_again_but_a_changed_one_is(emulated, monkeypatch):
    x, weight = small_call()
    checks, real = [], Settings.check
    monkeypatch.setattr(Settings, "check", lambda *call: checks.append(1) or real(*call))
    for _ in range(3):
        frac_conv2d(x, weight, field=WIDE)
    assert len(checks) == 1
    with pytest.raises(TypeError, match="weight"):
        torch.ops.fracconv.frac_conv2d(x, weight.float(), None, None, *WIDE, 1, 1, 1)


def test_a_change_of_the_tf32_flag_changes_the_route(emulated):
    x, weight = (tensor.float() for tensor in small_call())
    for allowed in (True, False, True):
        with force_gpu_route("mma"), torch.backends.cudnn.flags(allow_tf32=allowed):
            assert (conv_route(x, weight, field=WIDE).output.name == "mma") == allowed


@contextlib.contextmanager
def benchmarking():
    torch.use_deterministic_algorithms(False)
    with torch.backends.cudnn.flags(enabled=torch.backends.cudnn.enabled, benchmark=True):
        yield


@pytest.fixture
def timed(emulated, monkeypatch):
    """The labels of the routes that were timed. Columns along x always come out fastest."""
    labels = []

    def seconds(run, route, device):
        labels.append(route.label)
        return 1e-6 if route.label == ALONG_X else 2e-6

    monkeypatch.setattr(choice, "_seconds", seconds)
    return labels


def test_the_fastest_route_is_taken_and_each_is_timed_once(timed):
    x, weight = small_call()
    with benchmarking():
        for field in [(2.4, 10.75), (2.4, 10.75), (2.5, 10.5)]:
            found = conv_route(x, weight, field=field)
            assert [route.label for route in found] == [ALONG_X] * 3
    assert f"{ALONG_X} 1 us" in found.output.reason
    assert sorted(timed) == sorted(["folded", "columns along y", ALONG_X, BOTH, "mma"] * 3)


@pytest.mark.parametrize("flag", ["algorithms", "cudnn"])
def test_nothing_is_timed_when_results_must_repeat(timed, flag):
    with benchmarking():
        torch.use_deterministic_algorithms(flag == "algorithms")
        torch.backends.cudnn.deterministic = flag == "cudnn"
        assert conv_route(*small_call(), field=WIDE).output.name == "folded"
    assert not timed


def test_a_capture_times_nothing_and_decides_nothing_for_later(timed, monkeypatch):
    with benchmarking():
        with monkeypatch.context() as capture:
            for module in (choice, routes, self_check):
                capture.setattr(module, "may_wait_for", lambda device: False)
            assert "nothing is timed" in conv_route(*small_call(), field=WIDE).output.reason
            assert not timed
        assert conv_route(*small_call(), field=WIDE).output.label == ALONG_X


@pytest.mark.backends("emulated", "cuda")
@pytest.mark.parametrize("learned", [False, True])
def test_real_timings_leave_the_results_right(device, learned):
    with benchmarking():
        check(device, (1, 16, 4, 8), 16, (2.4, 6.5), dtype=torch.float16, learned=learned)
        assert "it was timed" in conv_route(*small_call(device), field=(2.4, 6.5)).output.reason


@pytest.mark.parametrize("winners", list(itertools.product(["folded", ALONG_X, "mma"], repeat=2)))
def test_any_two_routes_share_a_backward_pass(emulated, device, monkeypatch, winners):
    def seconds(run, route, device):
        turn.append(route.label)
        return route.label != winners[len(turn) > 10]  # Five routes each for three results.

    turn = []
    monkeypatch.setattr(choice, "_seconds", seconds)
    with benchmarking():
        check(device, (1, 16, 4, 8), 16, (2.4, 6.5), dtype=torch.float16, layout="contiguous")
        assert (
            tuple(route.label for route in conv_route(*small_call(), field=(2.4, 6.5))[1:])
            == winners
        )


def test_a_route_that_runs_out_of_memory_loses(emulated, monkeypatch):
    def no_room(*call):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(fused, "convolve", no_room)
    with benchmarking():
        assert "mma inf us" in conv_route(*small_call(), field=WIDE).output.reason


@pytest.mark.heavy
def test_a_compiled_model_is_routed_when_it_runs(timed):
    x, weight = small_call()
    compiled = torch.compile(frac_conv2d, fullgraph=True, backend="aot_eager")
    with benchmarking():
        found = compiled(x, weight, field=WIDE)
    assert ALONG_X in timed
    expected = reference.frac_conv2d(x.float(), weight.float(), field=WIDE)
    torch.testing.assert_close(found.float(), expected, atol=0.05, rtol=0)
