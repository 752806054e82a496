"""convert, fold and parameter_groups."""

import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torchvision.ops import DeformConv2d

import fracconv
from fracconv import FracConv2d


def conv(**options):
    return nn.Conv2d(4, 4, **{"kernel_size": 3, "padding": 1} | options)


def nested():
    stages = {name: nn.Sequential(conv(), nn.ReLU(), conv(stride=2)) for name in ("a", "ab")}
    return nn.ModuleDict(stages)


@pytest.mark.parametrize(
    ("where", "names"),
    [
        (None, ["a.0", "a.2", "ab.0", "ab.2"]),
        ("a", ["a.0", "a.2"]),
        ("*.2", ["a.2", "ab.2"]),
        (["ab.0", "a.2"], ["a.2", "ab.0"]),
        (lambda name, conv: conv.stride == (1, 1), ["a.0", "ab.0"]),
    ],
)
def test_where_chooses_the_layers(where, names):
    model = nested()
    assert fracconv.convert(model, where).converted == names
    assert [name for name, one in model.named_modules() if isinstance(one, FracConv2d)] == names


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"where": ["a", "b"]}, ValueError, "'b' matches no convolution"),
        ({"where": nn.Conv2d}, TypeError, "where must be"),
        ({"field": 0.5}, ValueError, "field must be"),
    ],
)
def test_a_bad_argument_leaves_the_model_alone(arguments, error, message):
    model = nested()
    with pytest.raises(error, match=message):
        fracconv.convert(model, **arguments)
    assert not any(isinstance(one, FracConv2d) for one in model.modules())


def test_a_lone_layer():
    with pytest.raises(ValueError, match="from_conv"):
        fracconv.convert(conv())
    assert fracconv.fold(FracConv2d(4, 4, field=4.5), single=True).kernel_size == (5, 5)


class Scaled(nn.Conv2d):
    def __init__(self):
        super().__init__(4, 4, 3, padding=1)
        self.register_buffer("scale", torch.ones(()))


def hooked():
    layer = conv()
    layer.register_forward_hook(lambda *_: None)
    return layer


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: conv(kernel_size=1, padding=0), "single tap"),
        (lambda: conv(padding=0), "centred"),
        (lambda: conv(padding_mode="reflect"), "zeros"),
        (lambda: nn.LazyConv2d(4, 3, padding=1), "lazy"),
        (lambda: parametrizations.weight_norm(conv()), "parametrised"),
        (lambda: prune.identity(conv(), "weight"), "hooks"),
        (hooked, "hooks"),
        (Scaled, "scale"),
        (lambda: nn.ConvTranspose2d(4, 4, 3), "ConvTranspose2d"),
        (lambda: DeformConv2d(4, 4, 3), "DeformConv2d"),
        (lambda: FracConv2d(4, 4), "converted already"),
        (lambda: fracconv.fold(FracConv2d(4, 4, field=40.5)), "InterpolatedConv2d"),
    ],
)
def test_what_is_skipped_comes_with_its_reason(make, reason):
    model = nn.Sequential(conv(), left := make())
    report = fracconv.convert(model)
    assert (report.converted, model[1]) == (["0"], left)
    assert reason in report.skipped["1"]
    assert f"1: {report.skipped['1']}" in str(report)


@pytest.mark.parametrize("where", [None, "0", lambda name, conv: conv.padding == (1, 1)])
def test_a_second_call_makes_fixed_and_snapped_fields_learn(where):
    model = nn.Sequential(conv())
    fracconv.convert(model, field=(2.5, 4.5))
    for expected in ([2.5, 4.5], [3, 5]):
        assert fracconv.convert(model, where, learn_field=True).converted == ["0"]
        assert (model[0].field.tolist(), model[0].field.requires_grad) == (expected, True)
        assert "already" in fracconv.convert(model, where, learn_field=True).skipped["0"]
        fracconv.snap(model)


@pytest.mark.parametrize("learn_field", [False, True])
@pytest.mark.parametrize(
    ("taps", "field", "snapped", "dilation"),
    [
        (3, (1.2, 4.1), (3, 5), (1, 2)),
        ((5, 3), (6.9, 73.24), (5, 73), (1, 36)),
        ((1, 4), (2.5, 10.5), (1, 13), (1, 4)),  # At 10 the taps would be at 1.5 and 4.5.
    ],
)
def test_snapped_fields_fold_to_dilations(taps, field, snapped, dilation, learn_field):
    model = nn.Sequential(FracConv2d(2, 2, taps, field=field, learn_field=learn_field))
    layer, x = model[0], torch.randn(1, 2, 9, 40)
    optimizer = torch.optim.AdamW(fracconv.parameter_groups(model, 0.1))
    model(x).sum().backward()
    assert fracconv.snap(model) == {"0": snapped}
    model.requires_grad_()
    model(x).sum().backward()
    optimizer.step()
    fracconv.fold(model)
    assert (type(model[0]), model[0].dilation) == (nn.Conv2d, dilation)
    assert torch.equal(model[0].weight, layer.weight)
    torch.testing.assert_close(model(x), layer(x))


def test_shared_layers_tied_weights_and_the_optimiser_carry_over():
    shared, tied = conv(), conv()
    tied.weight = shared.weight
    model = nn.Sequential(shared, shared, tied)
    optimizer, before = torch.optim.SGD(model.parameters(), 0.1), shared.weight.detach().clone()
    assert fracconv.convert(model, "0", learn_field=True).converted == ["0", "1"]
    assert model[0] is model[1]
    assert model[0].weight is model[2].weight
    model(torch.randn(1, 4, 5, 5)).sum().backward()
    optimizer.step()
    assert not torch.equal(model[0].weight, before)


@given(
    taps=st.tuples(*[st.sampled_from([1, 3, 5])] * 2).filter(lambda taps: taps != (1, 1)),
    gaps=st.tuples(*[st.integers(1, 3)] * 2),
    stride=st.integers(1, 2),
    groups=st.sampled_from([1, 2, 4]),
    learn_field=st.booleans(),
)
def test_folding_undoes_converting(taps, gaps, stride, groups, learn_field):
    padding = [gap * (count // 2) for gap, count in zip(gaps, taps, strict=True)]
    original = nn.Sequential(nn.Conv2d(4, 4, taps, stride, padding, gaps, groups)).double()
    model, x = copy.deepcopy(original), torch.randn(2, 4, 7, 9).double()
    assert fracconv.convert(model, learn_field=learn_field).converted == ["0"]
    torch.testing.assert_close(model(x), original(x))
    assert fracconv.fold(model) is model
    torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(model(x), original(x))


def test_a_folded_model_has_the_moved_fields_and_nothing_of_ours():
    model, x = nn.Sequential(conv(), conv(stride=2)), torch.randn(2, 4, 9, 11)
    fracconv.convert(model, field=(5, 6.4), learn_field=True)
    parametrizations.weight_norm(model[1])
    expected = model(x)
    fracconv.fold(model, single=True)
    assert (model[0].kernel_size, model[0].dilation) == ((3, 7), (2, 1))
    torch.testing.assert_close(model(x), expected)
    assert b"fracconv" not in pickle.dumps(model)


def test_fold_refuses_what_it_would_lose_or_could_not_hold():
    model = nn.Sequential(FracConv2d(4, 4), prune.identity(FracConv2d(4, 4), "weight"))
    with pytest.raises(ValueError, match="cannot fold 1: it has hooks"):
        fracconv.fold(model)
    assert isinstance(model[0], FracConv2d)
    with pytest.raises(ValueError, match="too wide"):
        fracconv.fold(FracConv2d(4, 4, field=1e9 + 0.5), single=True)


def test_fields_get_their_own_rate_and_no_decay():
    model = nn.Sequential(*(FracConv2d(1, 1, field=4, learn_field=True) for _ in range(2)))
    model.field = nn.Parameter(torch.ones(()))  # Not one of ours.
    parametrize.register_parametrization(model[1], "field", nn.Identity())
    optimizer = torch.optim.SGD(fracconv.parameter_groups(model, 0.5), 0.1, weight_decay=1)
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    assert model[0].field.tolist() == model[1].field.tolist() == [3.5, 3.5]
    assert model.field.item() == pytest.approx(1 - 0.1 * (1 + 1))
