"""opcheck, torch.compile, export, torch.func and autocast."""

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from fracconv import FracConv2d, SimAM, frac_conv2d, use_reference
from tests.calls import CALLS, DIFFERENTIABLE, make_call, results_of
from tests.support import DENSE, assert_within_tolerance, in_float64

pytestmark = [pytest.mark.once_per_kind, pytest.mark.heavy]


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "fracconv":
            self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def assert_all_close(actual, expected):
    for found, wanted in zip(actual, expected, strict=True):
        scale = wanted.abs().max().item() if wanted.is_floating_point() else 0
        torch.testing.assert_close(found, wanted, rtol=0, atol=2e-5 * scale)


def network(device, learn_field):
    layers = (
        FracConv2d(3, 4, field=(2.6, 6.4), learn_field=learn_field),
        SimAM(),
        FracConv2d(4, 4, 3, 2, field=3.5, groups=4),
    )
    return nn.Sequential(*layers).to(device)


@pytest.mark.backends("cpu", "emulated", "cuda")
@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize("name", CALLS)
def test_opcheck_on_the_forward_and_the_backward_op(device, name, layout):
    with Recorder() as recorder:
        results_of(name, *make_call(name, device, (2, 5, 6), layout))
    assert len(recorder.calls) == 1 + (name in DIFFERENTIABLE)
    for op, arguments in recorder.calls:
        differentiable = name in DIFFERENTIABLE and "backward" not in op.name()
        arguments = [
            a.detach().requires_grad_(differentiable) if torch.is_tensor(a) else a
            for a in arguments
        ]
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", CALLS)
def test_compile_with_a_full_graph_and_dynamic_shapes(device, backend_name, name):
    graphs = []

    def recording(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(
        make_call(name, device)[0], fullgraph=True, dynamic=True, backend=recording
    )
    runs = [((7, 12, 20), "default"), ((4, 9, 14), "fail_on_recompile")]
    if backend_name == "reference" and name not in DIFFERENTIABLE:
        runs = [((2, 12, 20), "default")]  # It loops over the images, and traces each anew.
    for size, stance in runs:
        function, tensors = make_call(name, device, size)
        with torch.compiler.set_stance(stance):
            found = results_of(name, compiled, tensors)
        assert_all_close(found, results_of(name, function, tensors))
    assert ("torch.ops.fracconv" in graphs[0]) == (backend_name != "reference")


@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=DENSE)
def test_modules_under_inductor(device, layout):
    model, x = (
        network(device, learn_field=True),
        torch.randn(2, 3, 9, 12, device=device).to(memory_format=layout),
    )
    results = []
    for function in (torch.compile(model, fullgraph=True), model):
        output = function(x)
        results.append(
            [output, *torch.autograd.grad(output.square().sum(), list(model.parameters()))]
        )
    assert_all_close(*results)


@pytest.mark.backends("cpu")
def test_use_reference_reaches_a_function_that_is_already_compiled(device):
    graphs = []
    function, tensors = make_call("simam", device)
    compiled = torch.compile(
        function, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph
    )
    compiled(*tensors)
    with use_reference():
        compiled(*tensors)
    assert ["fracconv" in code for code in graphs] == [True, False]


@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_exported_graphs_hold_standard_ops_only(device, name, strict):
    function, tensors = make_call(name, device)

    class Model(nn.Module):
        def forward(self, *tensors):
            return function(*tensors)

    program = torch.export.export(Model(), tuple(tensors), strict=strict)
    assert not any("fracconv" in str(node.target) for node in program.graph.nodes)
    others = make_call(name, device)[1]
    assert_all_close(program.module()(*others), function(*others))


@pytest.mark.backends("cpu")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("learn_field", [False, True])
def test_onnx_runs_at_another_size(device, tmp_path, dynamo, learn_field):
    import onnx
    import onnxruntime

    model, path = network(device, learn_field).eval(), str(tmp_path / "model.onnx")
    axes = {0: "batch", 2: "height", 3: "width"}
    dynamic = {"dynamic_shapes": [axes]} if dynamo else {"dynamic_axes": {"x": axes}}
    torch.onnx.export(
        model, (torch.randn(2, 3, 9, 12),), path, input_names=["x"], dynamo=dynamo, **dynamic
    )
    nodes = onnx.load(path).graph.node
    assert {node.domain for node in nodes} == {""}
    assert "Floor" not in {node.op_type for node in nodes}  # Taps are placed ahead of time.
    x = torch.randn(3, 3, 14, 7)
    (output,) = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    assert_all_close([torch.tensor(output)], [model(x)])


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_func_grad_jvp_and_vmap(device, name):
    function, tensors = make_call(name, device, (2, 5, 6))
    output, *grads = results_of(name, function, tensors)
    weights = tensors[0].cos()
    loss = lambda *tensors: (function(*tensors) * weights).sum()  # noqa: E731
    assert_all_close(torch.func.grad(loss, tuple(range(len(tensors))))(*tensors), grads)

    # Along the gradient itself, the derivative is the gradient's squared norm.
    _, slope = torch.func.jvp(loss, tuple(tensors), tuple(grads))
    assert_all_close([slope], [sum(grad.square().sum() for grad in grads)])

    others = make_call(name, device, (2, 5, 6))[1]
    stacked = [torch.stack(pair) for pair in zip(tensors, others, strict=True)]
    assert_all_close(torch.func.vmap(function)(*stacked), [output, function(*others)])


def test_func_on_a_module_with_a_learned_field(device):
    model, x = network(device, learn_field=True), torch.randn(3, 3, 5, 6, device=device)
    parameters = dict(model.named_parameters())

    def loss(parameters, x):
        return torch.func.functional_call(model, parameters, x[None]).square().sum()

    per_sample = torch.func.vmap(torch.func.grad(loss), (None, 0))(parameters, x)
    expected = torch.autograd.grad(model(x).square().sum(), list(parameters.values()))
    assert_all_close([grad.sum(0) for grad in per_sample.values()], expected)


@pytest.mark.parametrize("name", ["assign", "assign-filtered", "assign-aligned"])
def test_vmap_over_the_assignment(device, name):
    function, tensors = make_call(name, device)
    found = torch.func.vmap(lambda logits: function(tensors[0], logits, *tensors[2:]))(
        tensors[1][None]
    )
    assert_all_close([result[0] for result in found], function(*tensors))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_autocast_casts_the_convolution_alone(device, name, dtype):
    function, tensors = make_call(name, device)
    plain = results_of(name, function, tensors)
    found = results_of(name, torch.autocast(device.type, dtype)(function), tensors)
    if name == "simam" or name not in DIFFERENTIABLE:
        assert all(map(torch.equal, found, plain))
        return
    assert [result.dtype for result in found] == [dtype] + [torch.float32] * len(tensors)
    for result, wanted in zip(found[:3], in_float64(plain), strict=False):
        assert_within_tolerance(result, wanted, dtype)


@pytest.mark.parametrize("kind", ["mps", "cpu"])
def test_autocast_is_seen_on_any_type_of_device_and_only_there(kind):
    with FakeTensorMode():
        x, weight = torch.ones(1, 2, 4, 4, device=kind), torch.ones(2, 2, 3, 3, device=kind)
        with torch.autocast(kind, torch.float16):
            assert frac_conv2d(x.half(), weight, field=3).dtype == torch.float16
        with torch.autocast("cpu" if kind == "mps" else "mps", torch.float16):
            assert frac_conv2d(x, weight, field=3).dtype == torch.float32


def test_autocast_does_not_round_the_field(device):
    # In bfloat16 the field would be 200, and the last tap would straddle pixels 99 and 100.
    x, weight = torch.zeros(1, 1, 1, 128, device=device), torch.zeros(1, 1, 1, 3, device=device)
    x[..., 100], weight[..., 2] = 1, 1
    with torch.autocast(device.type, torch.bfloat16):
        output = frac_conv2d(x, weight, field=torch.tensor([1, 200.5], device=device))
    assert output[0, 0, 0, :2].tolist() == [0.75, 0.25]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_the_same_bits_twice(device, name, dtype):
    function, tensors = make_call(name, device, (3, 40, 36), dtype=dtype)
    assert all(
        map(torch.equal, results_of(name, function, tensors), results_of(name, function, tensors))
    )
