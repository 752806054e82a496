"""The standard form that `fold` and the exporters choose, and `restore`."""

import copy
import io
import itertools
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fracconv
from fracconv import FracConv2d
from fracconv.layers import LAYERS
from fracconv.standard_form import FOLDED, INTERPOLATED, Axis

FIELDS = st.one_of(st.floats(1, 12), st.integers(1, 12), st.sampled_from([73.24, 1e4 + 0.5, 1e12]))
AXES = st.tuples(st.integers(1, 5), FIELDS, st.integers(1, 3))


@given(
    axes=st.lists(AXES, min_size=1, max_size=3),
    groups=st.sampled_from([1, 2, 8]),
    bias=st.booleans(),
)
def test_any_layer_folds_exactly_and_into_at_most_three_times_its_weights(axes, groups, bias):
    taps, field, stride = zip(*axes, strict=True)
    layer = LAYERS[len(axes)](8, 16, taps, stride, field=field, groups=groups, bias=bias).double()
    x, folded = torch.randn(2, 8, *(7, 5, 6)[: len(axes)]).double(), fracconv.fold(layer)
    torch.testing.assert_close(folded(x), layer(x))
    assert folded.weight.numel() <= 3 * layer.weight.numel()


@pytest.mark.parametrize("forms", [*itertools.product([FOLDED, INTERPOLATED], repeat=2)])
@pytest.mark.parametrize("stride", [(1, 1), (2, 3)])
def test_every_form_is_exact(forms, stride):
    layer, x = FracConv2d(4, 6, (3, 4), stride, field=(6.4, 4.7), groups=2), torch.randn(4, 9, 11)
    axes = list(map(Axis, layer.kernel_size, layer.field, stride, forms))
    torch.testing.assert_close(layer.in_form(axes)(x), layer(x))


@pytest.mark.parametrize("groups", [1, 32])
def test_one_step_away_from_a_wide_dilation_adds_next_to_nothing(groups):
    layer, x = FracConv2d(32, 32, field=73.24, groups=groups), torch.randn(1, 32, 40, 45)
    folded = fracconv.fold(layer)
    assert sum(map(torch.numel, folded.state_dict().values())) < layer.weight.numel() + 64
    torch.testing.assert_close(folded(x), layer(x))


@pytest.mark.filterwarnings("ignore")
def test_a_folded_layer_is_torchs_own_and_takes_a_batch_norm():
    layer, x = FracConv2d(8, 8, 3, 2, field=(9.5, 4.4), bias=False).eval(), torch.randn(2, 8, 9, 11)
    norm = nn.BatchNorm2d(8).eval()
    nn.init.normal_(norm.running_mean)
    folded, expected = fracconv.fold(layer), layer(x)
    assert b"fracconv" not in pickle.dumps(folded)
    for twin in (copy.deepcopy(folded), pickle.loads(pickle.dumps(folded))):
        torch.testing.assert_close(twin.state_dict(), folded.state_dict())
        torch.testing.assert_close(nn.utils.fuse_conv_bn_eval(twin, norm)(x), norm(expected))
    torch.testing.assert_close(torch.jit.script(folded)(x), expected)
    torch.testing.assert_close(folded.to(memory_format=torch.channels_last)(x), expected)


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("folded", "dynamo"),
    [(False, False), pytest.param(False, True, marks=pytest.mark.slow), (True, False)],
)
def test_onnx_runtime_is_left_with_convolutions_alone(tmp_path, folded, dynamo):
    import onnx
    import onnxruntime

    layer = FracConv2d(16, 16, field=(4.4, 20.5), learn_field=True)
    model = nn.Sequential(fracconv.fold(layer) if folded else layer, nn.ReLU())
    path = str(tmp_path / "model.onnx")
    axes = {2: "height", 3: "width"}
    dynamic = {"dynamic_shapes": [axes]} if dynamo else {"dynamic_axes": {"x": axes}}
    example = (torch.randn(1, 16, 5, 6),)
    torch.onnx.export(model, example, path, input_names=["x"], dynamo=dynamo, **dynamic)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "loaded.onnx")
    x = torch.randn(1, 16, 9, 23)
    (output,) = onnxruntime.InferenceSession(path, options).run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.tensor(output), layer(x).relu())
    assert {node.op_type for node in onnx.load(tmp_path / "loaded.onnx").graph.node} == {
        "Conv",
        "Add",
        "Relu",
    }


@pytest.mark.heavy
@pytest.mark.parametrize(("training", "strict"), [(False, False), (False, True), (True, False)])
def test_torch_export_fixes_a_learned_field_only_in_eval_mode(training, strict):
    layer, x = FracConv2d(8, 8, field=(2.5, 8.5), learn_field=True), torch.randn(1, 8, 6, 9)
    exported = torch.export.export(layer.train(training), (x,), strict=strict).module()
    before = layer(x)
    torch.testing.assert_close(exported(x), before)
    layer.set_field(4.25)
    exported.load_state_dict(layer.state_dict(), strict=False)
    torch.testing.assert_close(exported(x), layer(x) if training else before)


def stock():
    shared = nn.Conv2d(8, 8, 3, padding=1)
    return nn.Sequential(
        nn.Conv2d(8, 8, 3, padding=2, dilation=2, bias=False),
        shared,
        shared,
        nn.Conv2d(8, 8, 3, 2, 1, groups=8),
        FracConv2d(8, 8, field=2.5),
        nn.Flatten(2),
        nn.Conv1d(8, 2, 3, padding=1),
    )


@pytest.mark.parametrize(
    "steps", ["", "fold", "single", "snap", "snap fold", "fold convert", "single convert fold"]
)
@pytest.mark.parametrize("learn_field", [False, True])
@pytest.mark.parametrize("field", [None, 2.6, 5, 9.3])
def test_restore_rebuilds_the_function_from_the_tensors_alone(field, learn_field, steps):
    model, x = stock(), torch.randn(1, 8, 9, 12)
    fracconv.convert(model, field=field, learn_field=learn_field)
    for step in steps.split():
        fracconv.fold(model, single=True) if step == "single" else getattr(fracconv, step)(model)
    file, fresh = io.BytesIO(), stock()
    torch.save(dict(model.state_dict()), file)
    fracconv.restore(fresh, torch.load(io.BytesIO(file.getvalue())))
    torch.testing.assert_close(fresh(x), model(x))
    assert fresh[1] is fresh[2]


def test_a_snapped_state_dict_fits_a_model_that_is_built_to_learn():
    model, *others = (nn.Sequential(FracConv2d(1, 1, field=4.5, learn_field=True)) for _ in "abc")
    fracconv.snap(model)
    others[0].load_state_dict(model.state_dict())
    fracconv.restore(others[1], model.state_dict())
    assert (others[0][0].field.tolist(), others[1][0].field) == ([5, 5], (5, 5))


def test_restore_says_what_does_not_fit():
    model = stock()
    fracconv.convert(model, learn_field=True)
    state, fresh = model.state_dict(), stock()
    with (
        fresh[0].register_forward_hook(print),
        pytest.raises(ValueError, match="restore 0: it has hooks"),
    ):
        fracconv.restore(fresh, state)
    del state["6.bias"]
    with pytest.raises(RuntimeError, match=r"6\.bias"):
        fracconv.restore(stock(), state)
    assert fracconv.restore(stock(), state, strict=False).missing_keys == ["6.bias"]


def test_a_moved_fixed_field_cannot_be_dropped_unnoticed():
    model = stock()
    fracconv.convert(model, "1", field=4.5)
    with pytest.raises(RuntimeError, match=r"Unexpected key.*1\.fixed_field"):
        stock().load_state_dict(model.state_dict())
    model.load_state_dict(stock().state_dict())
    assert model[1].field == (4.5, 4.5)
