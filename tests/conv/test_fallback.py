"""Every route of the fallback, whichever its cost model would pick."""

import itertools

import pytest
import torch

from fracconv import FracConv2d, frac_conv2d, frac_conv3d
from fracconv.fallback import conv, onednn
from tests.conv.cases import check
from tests.support import assert_within_tolerance, laid_out, value_and_gradients

pytestmark = pytest.mark.backends("reference")


@pytest.mark.parametrize("sampled", list(itertools.product([False, True], repeat=2)), ids=str)
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_each_choice_of_axes(device, monkeypatch, sampled, layout, dtype):
    monkeypatch.setattr(conv, "axes_to_sample", lambda *_: sampled)
    options = {"layout": layout, "weight_layout": layout, "dtype": dtype}
    for groups, learned in itertools.product([1, 2, 8], [False, True]):
        options |= {"groups": groups, "learned": learned}
        check(device, (2, 8, 7, 9), 8, (4.4, 6.7), taps=(3, 4), **options)
        check(device, (2, 8, 5, 11), 16, (12.5, 1.6), taps=(2, 3), stride=(2, 3), **options)


@pytest.mark.parametrize("learned", [False, True])
def test_a_half_precision_weight_that_is_folded_in_pieces(device, monkeypatch, learned):
    monkeypatch.setattr(conv, "_PIECE", 200)
    check(device, (2, 8, 7, 9), 11, (2.4, 2.7), dtype=torch.bfloat16, learned=learned)


@pytest.mark.parametrize("groups", [1, 8])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("width", [1, 3])
def test_a_strided_output_that_is_one_pixel_wide(device, width, dtype, groups):
    """torch's own convolution gets these wrong."""
    options = {"taps": (13, 5) if groups == 1 else (7, 5), "stride": (1, 3), "groups": groups}
    check(device, (2, groups, 8, width), 9 * groups, options["taps"], dtype=dtype, **options)


def as_graph(kind, layer, example):
    if kind == "traced":
        return torch.jit.trace(layer, example)
    if kind == "compiled":
        torch.compiler.reset()
        return torch.compile(layer, backend="aot_eager", fullgraph=True)
    width = {"input": {3: torch.export.Dim.DYNAMIC}} if kind == "dynamic" else None
    return torch.export.export(layer, (example,), dynamic_shapes=width).module(check_guards=False)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["exported", "dynamic", "traced", "compiled"])
def test_a_graph_with_an_output_that_is_one_pixel_wide(device, kind):
    layer = FracConv2d(1, 24, 5, (1, 2), bias=False)
    x = torch.randn(2, 7, 2, 1).permute(0, 3, 1, 2)
    graph = as_graph(kind, layer, torch.randn(2, 1, 7, 9) if kind in ("dynamic", "traced") else x)
    expected = torch.conv2d(x.double(), layer.weight.double(), None, (1, 2), 2)
    assert_within_tolerance(graph(x), expected)
    if kind in ("dynamic", "traced"):
        assert graph(torch.randn(2, 1, 7, 9)).is_contiguous()


def test_a_long_sum_is_never_cut_into_single_columns(device, monkeypatch):
    monkeypatch.setattr(onednn, "MOST_PIXELS_IN_A_SUM", 16)
    x = torch.randn(3, 5, 12, 1).permute(0, 3, 1, 2)
    weight = torch.randn(24, 1, 3, 3, requires_grad=True)
    geometry = None, (1, 2), (1, 1), (1, 1), 1
    expected = torch.conv2d(x.double(), weight.double(), *geometry)
    assert_within_tolerance(onednn.safe_conv2d(x, weight, *geometry), expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["exported", "traced", "compiled"])
def test_a_graph_that_is_trained_in_bfloat16(device, kind):
    """torch's own convolution gets this weight's gradient wrong."""
    layer = FracConv2d(16, 16, 3, 2, bias=False).to(
        torch.bfloat16, memory_format=torch.channels_last
    )
    x = laid_out(torch.randn(3, 16, 2, 1, dtype=torch.bfloat16), "channels_last")
    graph = as_graph(kind, layer, x)
    grad = torch.randn(3, 16, 1, 1, dtype=torch.bfloat16)
    (found,) = torch.autograd.grad(graph(x), list(graph.parameters()), grad)
    expected = torch.nn.grad.conv2d_weight(x.double(), found.shape, grad.double(), 2, 1)
    assert_within_tolerance(found, expected)


@pytest.mark.parametrize(
    "kind", [pytest.param("compiled", marks=pytest.mark.slow), "transformed", "volume"]
)
def test_a_long_sum_beyond_eager_conv2d(device, kind):
    torch.manual_seed(0)
    x, grad = (laid_out(torch.randn(4, size, 550, 550), "channels_last") for size in (3, 8))
    weight = torch.randn(8, 3, 1, 3)

    def output(weight):
        if kind == "volume":
            return frac_conv3d(x[:, :, None], weight[:, :, None], field=(1, 1, 3))[:, :, 0]
        return frac_conv2d(x, weight, field=(1, 3))

    if kind == "transformed":
        (found,) = torch.func.vjp(output, weight)[1](grad)
    else:
        call = as_graph(kind, output, None) if kind == "compiled" else output
        found = value_and_gradients(call, [weight], grad)[1]
    expected = torch.einsum("nohw,nchw->oc", grad.double(), x.double())
    assert_within_tolerance(found[:, :, 0, 1], expected)
