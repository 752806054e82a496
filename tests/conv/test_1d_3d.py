"""The convolution on signals and volumes."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fracconv
from fracconv import FracConv1d, FracConv3d, frac_conv1d, frac_conv3d
from tests.support import assert_within_tolerance, in_float64, value_and_gradients
from tests.test_torch_integration import Recorder

pytestmark = pytest.mark.once_per_kind
FUNCTIONS = {1: frac_conv1d, 3: frac_conv3d}
FIELDS = st.one_of(st.floats(1, 3), st.floats(3, 9), st.sampled_from([1.0, 3.0, 5.0, 300.5]))


def through_grid_sample(x, weight, bias, field, stride, groups):
    """Just past the field, so that on a pixel the gradient is that of the growing side."""
    while x.dim() < 5:
        x, weight, stride = x[:, :, None], weight[:, :, None], (1, *stride)
        field = torch.cat([field.new_ones(1), field])
    output = bias.view(-1, 1, 1, 1)
    for tap in itertools.product(*map(range, weight.shape[2:])):
        places = []
        for i, k, side, step, size in zip(
            tap, weight.shape[2:], field, stride, x.shape[2:], strict=True
        ):
            offset = (i - (k - 1) / 2) * (side + 1e-12 - 1) / max(k - 1, 1)
            places.append((2 * (torch.arange(0, size, step).double() + offset) + 1) / size - 1)
        grid = torch.stack(torch.meshgrid(places, indexing="ij")[::-1], -1)
        samples = F.grid_sample(x, grid.expand(len(x), *grid.shape), align_corners=False)
        output = output + F.conv3d(samples, weight[(..., *tap, None, None, None)], groups=groups)
    return output


@settings(max_examples=25)
@pytest.mark.parametrize("dims", [1, 3])
@given(
    axes=st.tuples(*[st.tuples(st.integers(1, 3), FIELDS, st.integers(1, 2))] * 3),
    groups=st.sampled_from([1, 1, 2, 4]),
    learned=st.booleans(),
    channels_last=st.booleans(),
)
def test_values_gradients_and_layout(device, dims, axes, groups, learned, channels_last):
    taps, field, stride = zip(*axes[:dims], strict=True)
    shapes = (2, 4, *(5, 3, 4)[:dims]), (4, 4 // groups, *taps), (4,)
    x, *rest = (torch.randn(shape, dtype=torch.float64, device=device) for shape in shapes)
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x
    tensors = [x, *rest, x.new_tensor(field)]

    def ours(x, weight, bias, sides=field):
        return FUNCTIONS[dims](x, weight, bias, field=sides, stride=stride, groups=groups)

    grad = torch.randn_like(ours(*tensors))
    found = value_and_gradients(ours, tensors[: 3 + learned], grad)
    expected = value_and_gradients(
        lambda *t: through_grid_sample(*t, stride, groups).reshape(grad.shape),
        in_float64(tensors),
        grad.cpu(),
    )
    torch.testing.assert_close(found, expected[: len(found)], check_device=False)
    assert (found[0].movedim(1, -1) if channels_last else found[0]).is_contiguous()


@pytest.mark.parametrize("channels", [4, 32], ids=["torchs-conv3d", "folded-depth"])
def test_narrow_fields_in_float32(device, channels):
    x, weight, bias = (
        torch.randn(2, channels, 9, 12, 12),
        torch.randn(channels, channels, 3, 3, 3),
        torch.randn(channels),
    )
    field = torch.tensor([2.6, 2.4, 3]).double()
    output = frac_conv3d(*(t.to(device) for t in (x, weight, bias)), field=field.tolist())
    assert_within_tolerance(
        output, through_grid_sample(*in_float64([x, weight, bias]), field, (1, 1, 1), 1)
    )


def arguments(dims, device, dtype=torch.float64):
    shapes = (1, 2, *(3, 2, 3)[:dims]), (2, 2, *[3] * dims), (2,)
    tensors = [*map(torch.randn, shapes), torch.tensor([4.4, 2.6, 3.3][:dims])]
    return [tensor.to(device, dtype).requires_grad_() for tensor in tensors]


def called(dims):
    return lambda x, weight, bias, field: FUNCTIONS[dims](x, weight, bias, field=field)


@pytest.mark.parametrize("dims", [1, 3])
def test_gradcheck_and_gradgradcheck(device, dims):
    inputs = arguments(dims, device)
    assert torch.autograd.gradcheck(called(dims), inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(called(dims), inputs, fast_mode=True)
    fixed = [*inputs[:3], inputs[3].tolist()]
    assert torch.autograd.gradcheck(called(dims), fixed, check_batched_grad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(called(dims), fixed, fast_mode=True)


@pytest.mark.heavy
@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize("dims", [1, 3])
def test_opcheck_compile_and_export(device, dims):
    inputs = arguments(dims, device, torch.float32)
    with Recorder() as recorder:
        expected = value_and_gradients(called(dims), inputs, inputs[0].detach())
    assert [op.name() for op, _ in recorder.calls] == [
        "fracconv::frac_conv2d",
        "fracconv::frac_conv2d_backward",
    ]
    for (op, values), forward in zip(recorder.calls, [True, False], strict=True):
        values = [v.detach().requires_grad_(forward) if torch.is_tensor(v) else v for v in values]
        assert set(torch.library.opcheck(op, values).values()) == {"SUCCESS"}
    compiled = torch.compile(called(dims), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(value_and_gradients(compiled, inputs, inputs[0].detach()), expected)
    layer = {1: FracConv1d, 3: FracConv3d}[dims](2, 2, field=6.5, learn_field=True, device=device)
    exported = torch.export.export(layer.eval(), (inputs[0].detach(),)).module()
    torch.testing.assert_close(exported(inputs[0]), layer(inputs[0]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("dims", [1, 3])
def test_autocast(device, dims, dtype):
    inputs = arguments(dims, device, torch.float32)
    with torch.autocast(device.type, dtype):
        output = called(dims)(*inputs)
    assert output.dtype == dtype
    assert_within_tolerance(output, called(dims)(*inputs).double())


@pytest.mark.parametrize("learn_field", [False, True])
@pytest.mark.parametrize(("plain", "dims"), [(nn.Conv1d, 1), (nn.Conv3d, 3)])
def test_convert_and_fold(device, plain, dims, learn_field):
    original = nn.Sequential(plain(4, 4, 3, 2, 2, 2), plain(4, 4, 3, padding="same")).to(device)
    model, x = copy.deepcopy(original), torch.randn(4, *[7] * dims, device=device)
    assert fracconv.convert(model, learn_field=learn_field).converted == ["0", "1"]
    torch.testing.assert_close(model(x), original(x))
    model[1].set_field(2.5)
    expected = model(x)
    assert [type(layer) for layer in fracconv.fold(model)] == [plain, plain]
    torch.testing.assert_close(model(x), expected)


def test_refusals_speak_of_the_right_dimensions():
    with pytest.raises(ValueError, match=r"\(N, C, D, H, W\) or \(C, D, H, W\)"):
        FracConv3d(1, 1)(torch.ones(1, 3, 3))
    with pytest.raises(ValueError, match=r"field must be one number or a \(depth, height, width\)"):
        FracConv3d(1, 1, field=(2, 3))
    with pytest.raises(ValueError, match=r"field must have shape \(1,\)"):
        frac_conv1d(torch.ones(1, 3), torch.ones(1, 1, 3), field=torch.ones(2))
