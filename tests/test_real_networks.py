"""Our layers in torchvision's and timm's networks, under the tools that their users reach for.

The expected values are those of the folded network, which is made of torch's own layers.
"""

import copy
import functools
import pickle

import pytest
import torch
import torchvision
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fracconv
from fracconv import FracConv2d, SimAM
from tests.support import run_python

timm = pytest.importorskip("timm")
pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]

NETWORKS = {
    # Dense and strided layers with fixed fields, and learned ones in the last stage.
    "resnet": lambda: torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1] * 4, 5),
    # Depthwise layers.
    "efficientnet": lambda: timm.create_model("test_efficientnet", num_classes=5),
}
LEARNED = {"resnet": "layer[34]", "efficientnet": "blocks.[34]"}


def build(name):
    torch.manual_seed(0)
    model = NETWORKS[name]()
    assert fracconv.convert(model, LEARNED[name], field=(2.6, 4.4), learn_field=True).converted
    assert fracconv.convert(model, field=(3.4, 2.5)).converted
    if name == "resnet":
        model.layer2.append(SimAM())
    return model


@functools.cache
def settled(name):
    """With statistics of real activations, so that every layer shows in the output."""
    model = build(name)
    for norm in (module for module in model.modules() if isinstance(module, nn.BatchNorm2d)):
        norm.momentum = 1.0
    model(torch.randn(4, 3, 64, 64))
    return model.eval()


@pytest.fixture(params=NETWORKS)
def model(request):
    torch.compiler.reset()
    model = copy.deepcopy(settled(request.param))
    torch.manual_seed(1)
    return model


def plain(model):
    return fracconv.fold(copy.deepcopy(model), single=True)


def assert_close(actual, expected, tolerance=1e-4):
    assert (actual.double() - expected).norm() <= tolerance * expected.norm()


def gradients(function, model, x):
    found = torch.autograd.grad(function(x).square().sum(), list(model.parameters()))
    return torch.cat([grad.flatten() for grad in found])


@pytest.mark.parametrize("name", NETWORKS)
def test_converting_keeps_the_function_and_the_checkpoints(name):
    model, x = NETWORKS[name]().eval(), torch.randn(2, 3, 40, 56)
    expected, state = model(x), copy.deepcopy(model.state_dict())
    report = fracconv.convert(model)
    assert set(report.skipped.values()) == {"a single tap has no field"}
    model.load_state_dict(state)
    assert_close(model(x), expected)


def test_compile_with_a_full_graph_and_dynamic_shapes(model):
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for shape, stance in [((4, 3, 72, 104), "default"), ((6, 3, 104, 136), "fail_on_recompile")]:
        x = torch.randn(shape)
        with torch.compiler.set_stance(stance):
            assert_close(compiled(x), plain(model)(x))
            assert_close(gradients(compiled, model, x), gradients(model, model, x), 1e-3)


def test_export_runs_at_another_size(model):
    x, other = torch.randn(2, 3, 72, 104), torch.randn(3, 3, 104, 80)
    axes = dict.fromkeys((0, 2, 3), torch.export.Dim.AUTO)
    program = torch.export.export(model, (x,), dynamic_shapes=[axes])
    assert not any("fracconv" in str(node.target) for node in program.graph.nodes)
    assert_close(program.module()(other), plain(model)(other))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="torch 2.16 has no torch.jit.trace")
def test_a_trace_runs_at_another_size(model):
    traced, other = torch.jit.trace(model, torch.randn(2, 3, 72, 104)), torch.randn(3, 3, 104, 80)
    assert "fracconv::" not in str(traced.inlined_graph)
    assert_close(traced(other), plain(model)(other))


@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_runs_at_another_size(model, tmp_path, dynamo):
    import onnxruntime

    axes, path = {0: "batch", 2: "height", 3: "width"}, str(tmp_path / "model.onnx")
    dynamic = {"dynamic_shapes": [axes]} if dynamo else {"dynamic_axes": {"x": axes}}
    x, other = torch.randn(2, 3, 72, 104), torch.randn(3, 3, 104, 80)
    torch.onnx.export(model, (x,), path, input_names=["x"], dynamo=dynamo, **dynamic)
    (output,) = onnxruntime.InferenceSession(path).run(None, {"x": other.numpy()})
    assert_close(torch.tensor(output), plain(model)(other))


@pytest.mark.parametrize("autocast", [False, True], ids=["cast", "autocast"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_errs_no_more_than_torchs_own(model, dtype, autocast):
    x, folded = torch.randn(4, 3, 64, 64), plain(model)
    exact = folded(x)
    if not autocast:
        model, folded, x = model.to(dtype), folded.to(dtype), x.to(dtype)
    with torch.autocast("cpu", dtype, enabled=autocast):
        ours, theirs = model(x), folded(x)
    assert (ours - exact).norm() <= 2 * (theirs - exact).norm()
    ours.float().square().sum().backward()
    for field in fracconv.parameter_groups(model, 0)[1]["params"]:
        assert field.dtype == torch.float32
        assert 0 < field.grad.norm() < torch.inf


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(model, reentrant):
    x = torch.randn(2, 3, 40, 56, requires_grad=True)
    expected = gradients(model, model, x)
    checkpoint(model, x, use_reentrant=reentrant).square().sum().backward()
    assert torch.equal(torch.cat([one.grad.flatten() for one in model.parameters()]), expected)


def test_deepcopy_and_pickle(model):
    x = torch.randn(2, 3, 40, 56)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(twin(x), model(x))


@pytest.mark.parametrize("name", NETWORKS)
def test_construction_on_the_meta_device(name):
    x = torch.randn(2, 3, 40, 56)
    with torch.device("meta"):
        model = build(name).eval()
    assert model(x.to("meta")).shape == (2, 5)
    assert "field=(2.6, 4.4)" in repr(model)
    model.to_empty(device="cpu").load_state_dict(settled(name).state_dict())
    assert torch.equal(model(x), settled(name)(x))


def test_per_sample_gradients_with_torch_func(model):
    x, parameters = torch.randn(2, 3, 40, 56), dict(model.named_parameters())

    def loss(parameters, x):
        return torch.func.functional_call(model, parameters, x[None]).square().sum()

    found = torch.func.vmap(torch.func.grad(loss), (None, 0))(parameters, x)
    first = torch.cat([grad[0].flatten() for grad in found.values()])
    assert_close(first, gradients(model, model, x[:1]), 1e-3)


@pytest.mark.parametrize("apply", [parametrizations.weight_norm, parametrizations.spectral_norm])
def test_weight_parametrisations(model, apply):
    layers = [module for module in model.modules() if isinstance(module, FracConv2d)]
    for layer in layers[-2:]:
        apply(layer)
    x = torch.randn(2, 3, 40, 56)
    output = model.eval()(x)
    output.sum().backward()
    assert all(parameter.grad.any() for parameter in layers[-1].parameters())
    assert_close(output, fracconv.fold(model)(x))


def _train_one_rank(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    model = nn.parallel.DistributedDataParallel(torch.load(folder / "model", weights_only=False))
    for _ in range(2):  # The second step is the one that fails if a parameter went unused.
        model.zero_grad()
        model(torch.load(folder / "images")[rank, None]).square().sum().backward()
    torch.save([parameter.grad for parameter in model.parameters()], folder / f"grads-{rank}")
    torch.distributed.destroy_process_group()


def test_two_processes_average_every_gradient(tmp_path):
    model, x = settled("resnet"), torch.randn(2, 3, 40, 56)
    torch.save(model, tmp_path / "model")
    torch.save(x, tmp_path / "images")
    torch.multiprocessing.spawn(_train_one_rank, (tmp_path,), nprocs=2)
    expected = torch.autograd.grad(model(x).square().sum() / 2, list(model.parameters()))
    for rank in range(2):
        for found, wanted in zip(torch.load(tmp_path / f"grads-{rank}"), expected, strict=True):
            assert_close(found, wanted, 2e-3)


@pytest.mark.parametrize("learn_field", [False, True])
def test_the_flop_counter_counts_the_taps(learn_field):
    original = NETWORKS["resnet"]()
    model, totals = copy.deepcopy(original), []
    fracconv.convert(model, "layer*", field=(6.3, 12.4), learn_field=learn_field)
    for network in (model, original):
        with FlopCounterMode(display=False) as counter:
            network(torch.randn(2, 3, 40, 56)).sum().backward()
        totals.append(counter.get_total_flops())
    assert totals[0] == totals[1]


@pytest.mark.parametrize("first", ["fracconv", "torch.utils.flop_counter"])
def test_the_flop_counter_may_be_imported_before_or_after(first):
    result = run_python(
        f"import torch, {first}, fracconv, torch.utils.flop_counter as flops\n"
        "with flops.FlopCounterMode(display=False) as counter:\n"
        "    fracconv.FracConv2d(2, 5, field=6.5)(torch.ones(1, 2, 4, 4))\n"
        "print(counter.get_total_flops())"
    )
    assert result.stdout == f"{2 * 5 * 16 * 2 * 9}\n"
