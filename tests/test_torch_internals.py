"""Each private name of torch still does what we need, and they all stand in one module."""

import ast

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.modules.module import register_module_forward_hook
from torch.utils.flop_counter import FlopCounterMode

from fracconv import torch_internals as internals
from tools.native import ROOT


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


OBJECTS = nn.Conv2d(1, 1, 1), nn.BatchNorm2d(1), torch.ones(1), torch.optim.SGD([torch.ones(1)])
ON_OBJECTS = {name for one in OBJECTS for name in dir(one) if is_private(name)}


def private_names(code):
    """Those reached through torch's modules, and those of its tensors, layers and optimisers."""
    nodes, imported, found = list(ast.walk(ast.parse(code))), {}, set()
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            path = ".".join(filter(None, [getattr(node, "module", None), alias.name]))
            if path.partition(".")[0] == "torch":
                imported[alias.asname or alias.name.partition(".")[0]] = path
                found |= set(filter(is_private, path.split(".")))
    for node in nodes:
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            path = ast.unparse(node)
            ours = path.startswith("torch.ops.fracconv.")
            if node.attr in ON_OBJECTS or (path.partition(".")[0] in imported and not ours):
                found.add(node.attr)
        elif isinstance(node, ast.ClassDef):
            found |= {getattr(member, "name", None) for member in node.body} & ON_OBJECTS
        elif isinstance(node, ast.Constant) and node.value in ON_OBJECTS:
            found.add(node.value)
    return found


@pytest.mark.parametrize(
    "code",
    [
        "import torch\ntorch._C.f()",
        "from torch.utils._pytree import tree_map",
        "from torch.autograd import forward_ad as f\nf._current_level",
        "layer._forward_hooks",
        "getattr(layer, '_modules')",
        "class Layer:\n def _apply(self): ...",
    ],
)
def test_the_search_finds(code):
    assert len(private_names(code)) == 1


def test_no_other_file_has_any():
    paths = [path for top in ("fracconv", "detectors") for path in (ROOT / top).rglob("*.py")]
    found = {str(path.relative_to(ROOT)): private_names(path.read_text("utf-8")) for path in paths}
    assert found.pop("fracconv/torch_internals.py")
    found.pop("detectors/support/torch_internals.py", None)  # The zoo may not import ours.
    assert {path: names for path, names in found.items() if names} == {}


def test_constant_when_compiled_does_what_the_public_call_does():
    marked = torch.compiler.assume_constant_result(lambda: None)
    assert vars(internals.constant_when_compiled(lambda: None)) == vars(marked) != {}


def test_is_transformed():
    seen = []
    torch.func.vmap(lambda x: seen.append(internals.is_transformed()) or x)(torch.ones(1))
    with forward_ad.dual_level():
        seen.append(internals.is_transformed())
    assert [*seen, internals.is_transformed()] == [True, True, False]


def test_dispatch_modes():
    with FlopCounterMode(display=False) as counter:
        assert [mode.counter for mode in internals.dispatch_modes()] == [counter]
    assert internals.dispatch_modes() == []


def test_call_below_autograd():
    x = torch.zeros(1, requires_grad=True)
    found = internals.call_below_autograd(torch.ops.aten.exp.default, (x,))
    assert (found.item(), found.requires_grad, x.exp().requires_grad) == (1, False, True)


def test_wants_gradient():
    arguments = torch.ones(1), None, 2.0, torch.ones(1, requires_grad=True)
    assert internals.wants_gradient(arguments)
    assert not internals.wants_gradient(arguments[:3])
    with torch.no_grad():
        assert not internals.wants_gradient(arguments)


def test_assert_on_device():
    internals.assert_on_device(torch.tensor(True), "unseen")
    with pytest.raises(RuntimeError, match="the message"):
        internals.assert_on_device(torch.tensor(False), "the message")


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_has_hooks(kind):
    layer = nn.ReLU()
    with getattr(layer, f"register_{kind}_hook")(print):
        assert internals.has_hooks(layer)
    assert not internals.has_hooks(layer)


def test_has_global_hooks():
    with register_module_forward_hook(print):
        assert internals.has_global_hooks()
    assert not internals.has_global_hooks()


@pytest.mark.parametrize("method", ["forward", "_conv_forward", "reset_parameters"])
def test_overrides_forward(method):
    layer = type("Layer", (nn.Conv2d,), {method: lambda *_: None})(1, 1, 1)
    assert internals.overrides_forward(layer, nn.Conv2d) == (method != "reset_parameters")


def test_a_submodule_has_a_say_in_conversions():
    class Stubborn(internals.ModuleWithCallbacks, nn.Linear):
        def converted(self, tensor, result):
            return tensor if tensor is self.bias else result

    (layer,) = nn.Sequential(Stubborn(1, 1)).half()
    assert (layer.weight.dtype, layer.bias.dtype) == (torch.float16, torch.float32)


def test_a_submodule_has_a_say_in_state_dicts():
    class Counting(internals.ModuleWithCallbacks):
        def more_state(self):
            return {"count": torch.tensor(7)}

        def before_loading(self, state, prefix):
            self.count = state.pop(prefix + "count")

    model = nn.Sequential(Counting())
    model.load_state_dict(state := model.state_dict())
    assert (list(state), model[0].count) == (["0.count"], 7)


def test_values_while_exporting():
    seen = []

    class Layer(nn.Linear):
        def forward(self, x):
            seen.extend(map(internals.values_while_exporting, (self.bias, x + 1)))
            return x + self.bias

    layer = Layer(1, 2)
    torch.export.export(layer, (torch.ones(2),), strict=False)
    assert seen == [layer.bias.tolist(), None]


@pytest.mark.filterwarnings("ignore")
def test_register_fuser():
    kind = type("Layer", (nn.Identity,), {})
    internals.register_fuser((kind, nn.ReLU), lambda *_: nn.Tanh())
    fused = torch.ao.quantization.fuse_modules(nn.Sequential(kind(), nn.ReLU()), ["0", "1"])
    assert isinstance(fused[0], nn.Tanh)
