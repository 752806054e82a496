"""Converted models under other tools: fusers, torch.fx, FSDP and FLOP counters."""

import copy
import pickle

import pytest
import torch
import torchvision
from torch import fx, nn
from torchvision.models.feature_extraction import create_feature_extractor

import fracconv
from benchmarks.offline import import_ultralytics
from fracconv import FracConv1d, FracConv2d, FracConv3d, SimAM

pytestmark = pytest.mark.filterwarnings("ignore")


def converted(model, **options):
    """With every field moved, and norms that do something."""
    torch.manual_seed(0)
    report = fracconv.convert(model, learn_field=True, **options)
    for module in model.modules():
        if isinstance(module, fracconv.FracConv):
            module.set_field(module.field + 1.5 * torch.rand(module.dims))
        elif isinstance(module, nn.BatchNorm2d):
            nn.init.uniform_(module.running_var, 0.5, 2)
            nn.init.normal_(module.running_mean, std=0.1)
    model.eval()
    return report


def assert_close(actual, expected):
    assert (actual - expected).norm() <= 1e-4 * expected.norm()


def block():
    return nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), SimAM())


@pytest.mark.parametrize("family", ["repvgg", "fastvit"])
def test_timms_branches_are_skipped_with_the_reason_and_still_merge(family):
    timm = pytest.importorskip("timm")
    if family == "repvgg":
        merging = timm.models.byobnet.RepVggBlock(8, 8)
    else:
        merging = timm.models.fastvit.MobileOneBlock(8, 8, 3)
    model, x = nn.Sequential(block(), merging), torch.randn(2, 8, 9, 9)
    report = converted(model)
    assert report.converted == ["0.0"]
    assert any("would merge its weight" in reason for reason in report.skipped.values())
    fused = timm.utils.reparameterize_model(model)
    assert_close(fused(x), model(x))
    report = fracconv.convert(fused, in_fusing_blocks=True)
    assert report.converted == ["1.reparam_conv"]


def _fuse_residual(conv):
    conv.weight[..., 1, 1] += torch.eye(8)


def test_a_block_that_merges_through_a_helper_is_skipped():
    class Residual(nn.Sequential):
        def fuse(self):
            _fuse_residual(self[0])

    assert "Residual.fuse would merge" in fracconv.convert(Residual(*block())).skipped["0"]


def test_ultralytics_blocks():
    import_ultralytics()
    from ultralytics.nn import tasks

    model, x = tasks.BaseModel(), torch.randn(2, 8, 9, 9)
    model.model = nn.Sequential(tasks.Conv(8, 8, 3), tasks.RepVGGDW(8), tasks.RepConv(8, 8))
    assert converted(model).converted == ["model.0.conv"]
    expected = model.model(x)
    for twin in (copy.deepcopy(model), fracconv.fold(model)):
        assert_close(twin.fuse(verbose=False).model(x), expected)


@pytest.mark.parametrize("before", [copy.deepcopy, fracconv.fold])
def test_yoloxs_fuse_model_keeps_the_fields(before):
    blocks = pytest.importorskip("yolox.models.network_blocks")
    from yolox.utils import fuse_model

    model, x = blocks.Bottleneck(8, 8), torch.randn(2, 8, 9, 9)
    assert converted(model, field=5).converted == ["conv2.conv"]
    expected, fused = model(x), fuse_model(before(model))
    assert not hasattr(fused.conv2, "bn")
    assert_close(fused(x), expected)


@pytest.mark.parametrize("names", [["0", "1"], ["0", "1", "2"]])
def test_fuse_modules_keeps_the_fields(names):
    model, x = block(), torch.randn(2, 8, 9, 9)
    converted(model)
    fused = torch.ao.quantization.fuse_modules(model, names)
    assert isinstance(fused[1], nn.Identity)
    assert_close(fused(x), model(x))
    with pytest.raises(ValueError, match="single=True"):
        torch.ao.quantization.fuse_modules_qat(model.train(), names)


def test_padding_and_dilation_exist_only_while_they_are_true():
    layer = FracConv2d(1, 1, (3, 5), field=(7, 5), learn_field=True)
    assert (layer.padding, layer.dilation) == ((3, 2), (3, 1))
    layer.set_field((7, 5.5))
    with pytest.raises(AttributeError, match=r"no padding.*fold\(model, single=True\)"):
        _ = layer.padding


def test_fx_keeps_the_layers_whole():
    model, x = block(), torch.randn(2, 8, 9, 9)
    converted(model)
    traced = pickle.loads(pickle.dumps(fx.symbolic_trace(model)))
    assert [node.op for node in traced.graph.nodes][1:-1] == ["call_module"] * 4
    assert torch.equal(create_feature_extractor(model, {"0": "map"})(x)["map"], model[0](x))
    assert torch.equal(traced(x), model(x))
    assert_close(fracconv.fold(traced)(x), model(x))


@pytest.mark.parametrize("kind", [FracConv1d, FracConv2d, FracConv3d])
def test_fx_on_lone_and_hooked_layers_and_on_the_functions(kind):
    layer, x = kind(2, 2, field=2.5, learn_field=True), torch.randn(1, 2, *[4] * kind.dims)
    function = getattr(fracconv, f"frac_conv{kind.dims}d")
    assert fx.symbolic_trace(layer)(x).equal(layer(x))
    traced = fx.symbolic_trace(lambda x, w: fracconv.simam(function(x, w, field=2.5)))
    assert traced(x, layer.weight).equal(fracconv.simam(function(x, layer.weight, field=2.5)))
    layer.register_forward_hook(lambda module, inputs, output: 2 * output)
    assert fx.symbolic_trace(nn.Sequential(layer))(x).equal(layer(x))


@pytest.mark.heavy
@pytest.mark.parametrize("before", [copy.deepcopy, fracconv.fold])
def test_fx_quantisation(before):
    from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx

    model, x = nn.Sequential(block(), nn.Conv2d(8, 8, 1)), torch.randn(4, 8, 9, 9)
    converted(model, field=7)
    expected = model(x)
    prepared = quantize_fx.prepare_fx(before(model), get_default_qconfig_mapping(), (x,))
    prepared(x)
    quantised = quantize_fx.convert_fx(prepared)
    assert quantised.get_submodule("1").weight().is_quantized
    assert (quantised(x) - expected).norm() < 0.1 * expected.norm()


@pytest.mark.heavy
def test_fsdp_may_not_round_a_field_and_autocast_is_the_cure(tmp_path):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model = nn.Sequential(FracConv2d(2, 2, field=73.24, learn_field=True))
    x = torch.randn(1, 2, 40, 40)
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        mesh = torch.distributed.init_device_mesh("cpu", (1,))
        policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
        with pytest.raises(TypeError, match=r"FSDP.*torch\.autocast"):
            fully_shard(copy.deepcopy(model), mesh=mesh, mp_policy=policy)(x)
        sharded = fully_shard(copy.deepcopy(model), mesh=mesh)
        assert "field=(73.24, 73.24)" in repr(sharded)
        with torch.autocast("cpu", torch.bfloat16):
            outputs = sharded(x), model(x)
        assert torch.equal(*outputs)
        sum(outputs).sum().backward()
        assert torch.equal(sharded[0].field.grad.full_tensor(), model[0].field.grad)
    finally:
        torch.distributed.destroy_process_group()


def test_a_half_precision_checkpoint_may_be_assigned():
    layer = FracConv2d(1, 1, field=2.5, learn_field=True)
    layer.load_state_dict({key: one.half() for key, one in layer.state_dict().items()}, assign=True)
    assert layer(torch.ones(1, 3, 3).half()).dtype == torch.float16


def test_thop_counts_the_taps_unasked_and_any_counter_does_on_a_countable_copy():
    thop = pytest.importorskip("thop")
    model = torchvision.models.resnet.BasicBlock(8, 8)
    converted(model)
    counts = [
        thop.profile(one, [torch.randn(1, 8, 9, 9)], verbose=False)[0]
        for one in (model, fracconv.countable(model), torchvision.models.resnet.BasicBlock(8, 8))
    ]
    assert counts[0] == counts[1] == counts[2] >= 2 * 8 * 8 * 9 * 81
    assert isinstance(model.conv1, FracConv2d)
