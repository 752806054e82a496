"""The checks that code in PTX, and clusters, run once on each GPU."""

import pytest
import torch

from fracconv import conv_route, force_gpu_route, frac_conv2d, reference
from fracconv.ops import clusters, self_check
from fracconv.ops.cuda_conv import fused, routes
from tests.support import assert_within_tolerance

pytestmark = [pytest.mark.once_per_kind, pytest.mark.backends("emulated", "cuda")]
CHECKS = [*fused.SELF_CHECKS.values(), clusters.GATE_CHECK, clusters.CLUSTER_CHECK]


@pytest.fixture
def gpu(device, monkeypatch):
    """A device on which nothing has been checked."""
    like = torch.empty(0, device=device)
    with monkeypatch.context() as patch:
        for check in CHECKS:
            patch.setattr(check, "verdicts", {})
        patch.setattr(clusters, "_prepared", {})
        routes.forget()
        yield like.device
    routes.forget()
    clusters.allow_clusters(like, clusters._wanted and like.device in clusters._prepared)


def call(device):
    return [torch.randn(shape).to(device).half() for shape in [(1, 16, 4, 8), (16, 16, 3, 3)]]


@pytest.mark.parametrize("kernel", fused.SELF_CHECKS)
def test_a_sound_kernel_passes_and_leaves_the_seed_alone(gpu, kernel):
    if fused.generation_of(gpu) != 9 if kernel == "wgmma" else fused.generation_of(gpu) < 8:
        pytest.skip(f"this GPU has no {kernel}")
    state = torch.get_rng_state()
    assert fused.SELF_CHECKS[kernel].verdict(gpu)
    assert torch.equal(torch.get_rng_state(), state)


def refuse_to_launch(result):
    raise RuntimeError("no kernel image")


@pytest.mark.backends("emulated")
@pytest.mark.parametrize(
    ("op", "fault", "message"),
    [
        ("_convolve", lambda output: output * 1.05, "error of 0.05"),
        ("_convolve", lambda output: output * torch.nan, "error of nan"),
        ("_convolve", refuse_to_launch, "no kernel image"),
        ("_gradients", lambda both: (both[0], both[1].flip(0)), "float64"),
    ],
)
def test_a_faulty_kernel_steps_aside_with_one_warning(gpu, monkeypatch, op, fault, message):
    real = getattr(fused, op)
    monkeypatch.setattr(fused, op, lambda *arguments: fault(real(*arguments)))
    x, weight = call(gpu)
    warning = pytest.warns(RuntimeWarning, match=f"mma kernel failed.*{message}")
    with force_gpu_route("mma"), warning as warned:
        found = frac_conv2d(x, weight, field=6.5)
        reason = conv_route(x, weight, field=7.5).grad_weight.reason
    assert len(warned) == 1
    assert "failed its self-check" in reason
    assert_within_tolerance(found, reference.frac_conv2d(x.double(), weight.double(), field=6.5))


@pytest.mark.backends("emulated")
def test_unchecked_code_stays_out_of_a_capture_and_is_checked_later(gpu, emulated, monkeypatch):
    monkeypatch.setattr(fused.SELF_CHECKS["mma"], "compare", lambda device: [])
    with force_gpu_route("mma"):
        with monkeypatch.context() as capture:
            for module in (routes, self_check):
                capture.setattr(module, "may_wait_for", lambda device: False)
            assert "cannot check itself" in conv_route(*call(gpu), field=6.5).output.reason
            assert clusters.simam_kernels_work(gpu)
            assert not any(check.verdicts for check in CHECKS)
        assert conv_route(*call(gpu), field=6.5).output.name == "mma"


@pytest.mark.backends("cuda")
def test_a_first_call_can_be_captured(gpu):
    x, weight = call(gpu)
    with force_gpu_route("cudnn"):
        expected = frac_conv2d(x, weight, field=6.5)  # cuDNN itself needs a first call.
    graph = torch.cuda.CUDAGraph()
    with force_gpu_route("mma"), torch.cuda.graph(graph):
        found = frac_conv2d(x, weight, field=6.5)
    graph.replay()
    assert torch.equal(found, expected)


def uses_clusters(emulated):
    x = torch.randn(1, 32, 48, 48).contiguous(memory_format=torch.channels_last)
    torch.ops.fracconv.simam(x, 0.1)
    return emulated.grids()[-1][3] > 1


def test_simam_passes(gpu):
    assert clusters.simam_kernels_work(gpu)
    assert clusters.CLUSTER_CHECK.verdict(gpu)


def test_clusters_are_tried_then_used_unless_forced_off(gpu, emulated):
    clusters.simam_kernels_work(gpu)
    assert sum(grid[3] > 1 for grid in emulated.grids()) == 2  # Forward and backward.
    assert uses_clusters(emulated)
    with force_gpu_route(clusters=False):
        assert not uses_clusters(emulated)
    assert uses_clusters(emulated)


@pytest.mark.heavy
def test_compiling_runs_simams_checks(gpu):
    def gated(x):
        return x + 1 if clusters.simam_kernels_work(x.device) else x

    torch.compile(gated, fullgraph=True, backend="eager")(torch.ones(1, device=gpu))
    assert clusters.CLUSTER_CHECK.verdicts == {gpu: True}


@pytest.mark.parametrize("only_in_clusters", [True, False])
def test_faulty_simam_kernels_step_aside(gpu, emulated, monkeypatch, only_in_clusters):
    def faulty(device, in_clusters, real=clusters._run_small_case):
        output, grad = real(device, in_clusters)
        return (output, grad * 1.01) if in_clusters else (output + (not only_in_clusters), grad)

    monkeypatch.setattr(clusters, "_run_small_case", faulty)
    instead = "without them" if only_in_clusters else "in plain PyTorch"
    with pytest.warns(RuntimeWarning, match=instead):
        assert clusters.simam_kernels_work(gpu) == only_in_clusters
    assert not uses_clusters(emulated)
