"""What only a real GPU can show."""

import pytest
import torch

from benchmarks.scenes import make_scene
from fracconv import dynamic_k_assign, frac_conv2d, reference
from tests.calls import CALLS, make_call, results_of
from tests.conv.cases import check
from tests.support import run_python

pytestmark = [pytest.mark.backends("cuda"), pytest.mark.heavy]


@pytest.mark.parametrize("name", CALLS)
def test_work_goes_on_the_current_stream(device, name):
    function, tensors = make_call(name, device)
    expected = results_of(name, function, tensors)
    late = [torch.zeros_like(tensor) for tensor in tensors]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # A kernel on any other stream would run during this wait, and read zeros.
        torch.cuda._sleep(100_000_000)
        for target, source in zip(late, tensors, strict=True):
            target.copy_(source)
        found = results_of(name, function, late)
    torch.cuda.synchronize()
    assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("name", CALLS)
def test_a_captured_graph_replays_on_new_values(device, name, layout):
    function, tensors = make_call(name, device, layout=layout)
    others = make_call(name, device, layout=layout)[1]
    expected = results_of(name, function, others)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = results_of(name, function, tensors)
    for target, source in zip(tensors, others, strict=True):
        target.copy_(source)
    for _ in range(2):
        graph.replay()
        assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize("name", CALLS)
def test_the_host_never_waits(device, name):
    function, tensors = make_call(name, device)
    for _ in range(2):
        results_of(name, function, tensors)
    torch.cuda.synchronize()
    busy = torch.cuda.Event()
    torch.cuda._sleep(2_000_000_000)
    busy.record()
    results_of(name, function, tensors)
    assert not busy.query()


def test_tf32_follows_cudnn(device):
    if torch.cuda.get_device_capability(device) < (8, 0):
        pytest.skip("this GPU has no TF32")
    x, weight = (
        torch.randn(8, 128, 40, 40, device=device),
        torch.randn(128, 128, 3, 3, device=device),
    )
    field = torch.tensor([2.6, 6.4], device=device)
    expected = reference.frac_conv2d(x.double(), weight.double(), field=field.double())
    errors = {}
    for allowed in (False, True):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=allowed):
            errors[allowed] = (
                frac_conv2d(x, weight, field=field) - expected
            ).norm() / expected.norm()
    assert errors[False] < 1e-5 < errors[True] < 2e-3


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("field", [(2.375, 10.75), (10.75, 2.375), (6.3, 12.4)])
def test_at_a_size_where_sampling_is_chosen(device, dtype, field):
    check(device, (6, 128, 40, 44), 128, field, dtype=dtype)


@pytest.mark.parametrize(("name", "value"), [("gt_labels", 2), ("gt_boxes", "float('nan')")])
def test_bad_ground_truth_trips_an_assertion_that_says_so(device, name, value):
    result = run_python(
        "import torch, fracconv; from benchmarks.scenes import make_scene;"
        f"scene = make_scene(2, 3, 2, (64, 64), device='cuda'); scene.{name}[1, 2] = {value};"
        "fracconv.dynamic_k_assign(*scene); torch.cuda.synchronize()"
    )
    assert result.returncode != 0
    assert f"{name} must be" in result.stdout + result.stderr


def test_a_large_scene_matches_the_cpu(device):
    scene = make_scene(2, 500, 80, (1280, 1280), dtype=torch.float64)
    for rule in ("yolox", "mmdet", "rtmdet"):
        expected = dynamic_k_assign(*scene, rule=rule, keep_fraction=0.5)
        found = dynamic_k_assign(
            *(tensor.to(device) for tensor in scene), rule=rule, keep_fraction=0.5
        )
        torch.testing.assert_close(found, expected, check_device=False)


@pytest.mark.parametrize("name", CALLS)
def test_tensors_on_a_gpu_that_is_not_the_current_one(device, name):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    function, tensors = make_call(name, device)
    moved = [tensor.to("cuda:1") for tensor in tensors]
    torch.testing.assert_close(
        results_of(name, function, moved), results_of(name, function, tensors), check_device=False
    )
