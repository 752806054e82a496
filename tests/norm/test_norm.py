import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.modules import module as all_modules

from fracconv import batch_norm_silu
from fracconv.reference import norm as reference

OPS = torch.ops.fracconv
pytestmark = pytest.mark.backends("cpu")


def results(function, x, norm, grad):
    x = x.detach().requires_grad_()
    y = function(x, norm)
    gradients = torch.autograd.grad(y, [x, norm.weight, norm.bias], grad.to(y.dtype))
    return y, *gradients, norm.running_mean, norm.running_var, norm.num_batches_tracked


def unfused(x, norm):
    return nn.functional.silu(norm(x))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 8e-3)])
@given(channels=st.sampled_from([2, 7, 24, 64, 101]), side=st.integers(2, 45), offset=st.booleans())
def test_it_is_batch_norm_then_silu(device, dtype, tolerance, channels, side, offset):
    x, grad = torch.randn(2, 3, side, side + 1, channels).movedim(-1, 2).to(dtype)
    x = x + 30 * offset
    norm = nn.BatchNorm2d(channels)
    nn.init.normal_(norm.weight)
    nn.init.normal_(norm.bias)
    expected = results(unfused, x.double(), copy.deepcopy(norm).double(), grad)
    found = results(batch_norm_silu, x, norm, grad)
    assert "fracconv" in found[0].grad_fn.name()
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).abs().max() <= tolerance * theirs.abs().max()


def arguments(dtype=torch.float64, channels=3):
    real = torch.promote_types(dtype, torch.float32)
    x = torch.randn(2, 3, 4, channels).to(dtype).movedim(-1, 1)
    return [tensor.requires_grad_() for tensor in (x, *torch.randn(2, channels, dtype=real))]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float16, 2e-3)])
def test_the_op_is_its_reference(device, dtype, tolerance):
    tensors = arguments(dtype, 21)
    found, expected = (f(*tensors, 1e-3) for f in (OPS.batch_norm_silu, reference.batch_norm_silu))
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


def test_gradcheck_and_gradgradcheck(device):
    def function(*tensors):
        return OPS.batch_norm_silu(*tensors, 1e-3)[0]

    assert torch.autograd.gradcheck(function, arguments())
    assert torch.autograd.gradgradcheck(function, arguments(), fast_mode=True)


@pytest.mark.once_per_kind
@pytest.mark.heavy
def test_opcheck(device):
    tensors = arguments(torch.bfloat16)
    saved = [t.detach() for t in (*tensors, *OPS.batch_norm_silu(*tensors, 1e-3)[1:])]
    for op, values in [
        (OPS.batch_norm_silu, [*tensors, 1e-3]),
        (OPS.batch_norm_silu_backward, [saved[0].cos(), *saved, 1e-3]),
    ]:
        assert set(torch.library.opcheck(op.default, values).values()) == {"SUCCESS"}


@pytest.mark.once_per_kind
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("on", ["norm", "silu", "all"])
@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_every_hook_runs(device, kind, on):
    modules, seen = {"norm": nn.BatchNorm2d(3), "silu": nn.SiLU()}, []
    register = getattr(
        modules.get(on, all_modules), f"register_{'module_' * (on == 'all')}{kind}_hook"
    )
    with register(lambda module, *_: seen.append(module)):
        batch_norm_silu(arguments(torch.float32)[0], *modules.values()).sum().backward()
    assert set(seen) == ({modules[on]} if on in modules else set(modules.values()))


@pytest.mark.once_per_kind
@pytest.mark.parametrize(
    "norm",
    [
        nn.BatchNorm2d(3).eval(),
        nn.BatchNorm2d(3, momentum=None),
        nn.BatchNorm2d(3, affine=False),
        nn.BatchNorm2d(3, track_running_stats=False),
        nn.GroupNorm(1, 3),
    ],
)
def test_any_other_norm_is_called(device, norm):
    x, twin = arguments(torch.float32)[0], copy.deepcopy(norm)
    assert torch.equal(batch_norm_silu(x, norm), unfused(x, twin))
    torch.testing.assert_close(norm.state_dict(), twin.state_dict())


@pytest.mark.once_per_kind
def test_another_activation_is_called(device):
    x, norm = arguments(torch.float32)[0], nn.BatchNorm2d(3)
    assert torch.equal(batch_norm_silu(x, norm, nn.ReLU()), norm(x).relu())


@pytest.mark.once_per_kind
def test_refusals_name_the_argument(device):
    x, weight, bias = arguments(torch.float32)
    for name, tensors in {
        "input": (x[0], weight, bias),
        "weight": (x, weight[:2], bias),
        "bias": (x, weight, bias.double()),
    }.items():
        with pytest.raises(ValueError, match=name):
            OPS.batch_norm_silu(*tensors, 1e-3)
