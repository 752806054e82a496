import functools

import pytest
import timm
import torch
import torchvision
from torchvision.models.detection import FasterRCNN, fasterrcnn_resnet50_fpn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.image_list import ImageList

from detectors import create_model
from detectors.errors import UserError
from detectors.models.rcnn.losses import RoiHeadsWithLoss, balanced_l1, smooth_l1
from detectors.models.rcnn.pooling import RegionPool
from detectors.models.rcnn.pyramid import GlobalContext
from detectors.models.rcnn.structured_pyramid import (
    AttentionFusion,
    StructuredPyramid,
    WeightedFusion,
)
from tests.zoo.parts import PARTS_OFF
from tests.zoo.support import parameter_count, target

TARGETS = [target((0, 4, 6, 50, 30), (1, 40, 20, 90, 60)), target((1, 10, 10, 40, 44))]


def count(name, part="", **options):
    with torch.device("meta"):
        return parameter_count(create_model(name, 90, **options).get_submodule(part))


def test_the_published_parameter_counts():
    assert count("faster-rcnn-r50") == 41_755_286
    assert count("faster-rcnn-r50", norm="batch") == 41_808_406
    assert count("faster-rcnn-r50", gc_stages=[3, 4, 5]) == 41_755_286 + 2_521_741
    assert count("faster-rcnn-r50", "backbone.fpn") == 3_344_384
    assert count("attention-faster-rcnn", "backbone.fpn") == 5_706_769
    assert count("st-faster-rcnn", "backbone.fusion") == 5_311_488
    # Swin without its classifier, less its last LayerNorm.
    assert count("st-faster-rcnn", "backbone.body") == 27_519_354 - 2 * 768


def torchvision_on_vgg16(**arguments):
    backbone = torch.nn.Sequential()
    backbone.features = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["D"])[:-1]
    backbone.out_channels = 512
    anchors = AnchorGenerator([(128, 256, 512)], [(0.5, 1, 2)])
    return FasterRCNN(backbone, rpn_anchor_generator=anchors, **arguments)


@pytest.mark.parametrize(
    ("name", "options", "build"),
    [
        (
            "attention-faster-rcnn",
            {"loc_loss": "torchvision"},
            functools.partial(fasterrcnn_resnet50_fpn, weights_backbone=None),
        ),
        ("st-faster-rcnn", {}, torchvision_on_vgg16),
    ],
)
@torch.no_grad()
def test_with_its_parts_off_it_is_torchvisions_model(name, options, build):
    torch.manual_seed(0)
    ours = create_model(name, 2, rois=32, proposals=50, **PARTS_OFF[name] | options)
    theirs = build(
        num_classes=3,
        min_size=64,
        max_size=96,
        box_batch_size_per_image=32,
        rpn_post_nms_top_n_test=50,
        box_detections_per_img=50,
    )
    theirs.load_state_dict(ours.state_dict())
    # Without weights, torchvision builds BatchNorm. In evaluation mode that is the frozen one.
    theirs.backbone.eval()
    images = torch.rand(2, 3, 64, 96)
    shifted = [one | {"labels": one["labels"] + 1} for one in TARGETS]
    losses = []
    for model, inputs in ((ours, (images, TARGETS)), (theirs, (list(images), shifted))):
        # Seeded after torchvision's transform, which draws a number of its own.
        model.rpn.register_forward_pre_hook(lambda *_: torch.manual_seed(1) and None)
        losses.append(list(model(*inputs).values()))
    torch.testing.assert_close(*losses, rtol=1e-3, atol=1e-4)
    for found, expected in zip(ours.eval()(images), theirs.eval()(list(images)), strict=True):
        assert len(found["boxes"])
        expected["labels"] -= 1
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize("strides", [(16,), (4, 8, 16, 32)])
@pytest.mark.parametrize("seed", range(3))
def test_our_pooling_gives_torchvisions_values_and_gradients(strides, seed):
    torch.manual_seed(seed)
    maps = {
        str(level): torch.randn(3, 5, 480 // stride, 672 // stride, requires_grad=True)
        for level, stride in enumerate(strides)
    }
    # From under a pixel to beyond the picture, and one image without any.
    regions = []
    for count in (40, 0, 25):
        low = torch.rand(count, 2) * 700 - 40
        regions.append(torch.cat([low, low + 2 ** (torch.rand(count, 1) * 11 - 1)], 1))
    arguments = maps, regions, [(480, 672)] * 3
    ours = RegionPool(len(strides))(*arguments)
    theirs = torchvision.ops.MultiScaleRoIAlign(list(maps), 7, 2)(*arguments)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    pull, inputs = torch.randn_like(theirs), list(maps.values())
    gradients = [torch.autograd.grad(pooled, inputs, pull) for pooled in (ours, theirs)]
    torch.testing.assert_close(*gradients, atol=2e-4, rtol=0)


def test_pooling_takes_a_batch_without_regions():
    pooled = RegionPool(1).eval()({"0": torch.ones(1, 5, 4, 4)}, [torch.zeros(0, 4)], [(64, 64)])
    assert pooled.shape == (0, 5, 7, 7)


@pytest.mark.parametrize("backbone", ["vgg16", "swin_t"])
@torch.no_grad()
def test_centred_anchors_and_regions_lie_on_the_cells(backbone):
    with torch.device("meta"):
        model = create_model("st-faster-rcnn", 1, backbone=backbone, centred=True)
    # The cells cover 0 to 16, 16 to 32 and so on. Each holds its centre's x and y.
    centres = torch.tensor([8.0, 24, 40, 56, 72])
    cells = torch.stack(torch.meshgrid(centres, centres, indexing="xy"))[None]
    pool, region = model.roi_heads.box_roi_pool, torch.tensor([[20.0, 30, 50, 70]])
    assert pool({"0": cells}, [region], [(80, 80)]).mean((2, 3))[0].tolist() == pytest.approx(
        [35, 50]
    )
    anchors = model.rpn.anchor_generator
    anchors.cell_anchors = [anchors.generate_anchors([32], [1.0])]
    boxes = anchors(ImageList(torch.zeros(1, 3, 80, 80), [(80, 80)]), [cells])[0]
    assert boxes[[0, 1, -1]].tolist() == [[-8, -8, 24, 24], [8, -8, 40, 24], [56, 56, 88, 88]]


def test_the_counts_of_frozen_weights_by_hand():
    def frozen(name):
        with torch.device("meta"):
            model = create_model(name, 1, frozen=True)
        return sum(one.numel() for one in model.parameters() if not one.requires_grad)

    convs = (3, 64), (64, 64), (64, 128), (128, 128)
    assert frozen("faster-rcnn-vgg16") == sum((9 * inputs + 1) * out for inputs, out in convs)
    # The patches' convolution and norm, then two blocks with 3 heads and windows of 7.
    block = 12 * 96**2 + 13 * 96 + 3 * 13**2
    assert frozen("st-faster-rcnn") == 49 * 96 + 2 * 96 + 2 * block


@torch.no_grad()
def test_our_roi_heads_differ_from_torchvisions_only_in_the_box_loss():
    model = create_model("faster-rcnn-r50", 2, loc_loss="torchvision", rois=32)
    images, losses = torch.rand(2, 3, 64, 96), []
    for heads in (
        model.roi_heads,
        RoiHeadsWithLoss(model.roi_heads, lambda e: smooth_l1(9 * e) / 9),
    ):
        model.roi_heads = heads
        torch.manual_seed(1)
        losses.append(model(images, TARGETS))
    torch.testing.assert_close(*losses)


@pytest.mark.parametrize(
    ("gamma", "values"),
    [(1, [0.220651, 0.656518, 1.656518]), (1.5, [0.400568, 1.078594, 2.578594])],
)
def test_balanced_l1_by_hand(gamma, values):
    found = balanced_l1(torch.tensor([0.5, 1, 2]), 0.5, gamma)
    assert found.tolist() == pytest.approx(values, abs=1e-6)


def test_a_context_block_starts_as_the_identity_and_adds_one_vector_everywhere():
    block, x = GlobalContext(8, 2), torch.randn(2, 8, 3, 5)
    assert torch.equal(block(x), x)
    torch.nn.init.normal_(block.expand.weight)
    weights = block.key(x).flatten(1).softmax(1).view(2, 1, 3, 5)
    hidden = block.norm(block.squeeze((x * weights).sum((2, 3), keepdim=True))[..., 0, 0]).relu()
    torch.testing.assert_close(block(x), x + block.expand(hidden[..., None, None]))


def test_the_fusion_rules_by_hand():
    a, b = torch.tensor([[[[-2.0, 0]]]]), torch.tensor([[[[4.0, 6]]]])
    assert AttentionFusion()(a, b).flatten().tolist() == [0, 3]
    fusion = WeightedFusion(3)
    fusion.weights.data = torch.tensor([3.0, 1, -5])
    assert fusion(a, b, b).flatten().tolist() == pytest.approx([-2 / 4.0001, 6 / 4.0001])


def test_the_pyramid_keeps_odd_sizes():
    sizes = [(25, 13), (13, 7), (7, 4), (4, 2)]
    maps = {str(level): torch.randn(1, 4, *size) for level, size in enumerate(sizes)}
    outputs = StructuredPyramid([4] * 4, 64)(maps)
    assert list(outputs) == ["0", "1", "2", "3", "pool"]
    assert [output.shape[2:] for output in outputs.values()] == [*sizes, (2, 1)]


@pytest.mark.parametrize(("fuse", "channels"), [(True, 512), (False, 384)])
@torch.no_grad()
def test_swin_takes_an_odd_stage_3(fuse, channels):
    backbone = create_model("st-faster-rcnn", 1, fuse=fuse).backbone
    assert backbone(torch.rand(1, 3, 80, 176))["0"].shape == (1, channels, 5, 11)


def test_a_failed_download_says_what_to_do(monkeypatch):
    def offline(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr(timm, "create_model", offline)
    with pytest.raises(UserError, match=r"timm/resnet50\.tv_in1k \(no route\).*--weights none"):
        create_model("faster-rcnn-r50", 1, pretrained=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "hub_name", "ours", "theirs"),
    [
        ("attention-faster-rcnn", "resnet50.tv_in1k", "body.layer4.2.conv3", "layer4.2.conv3"),
        ("faster-rcnn-vgg16", "vgg16.tv_in1k", "features.28", "features.28"),
        (
            "st-faster-rcnn",
            "swin_tiny_patch4_window7_224.ms_in1k",
            "body.layers_3.blocks.1.mlp.fc2",
            "layers.3.blocks.1.mlp.fc2",
        ),
    ],
)
def test_the_hub_weights_load(name, hub_name, ours, theirs):
    backbone = create_model(name, 1, pretrained=True).backbone
    expected = timm.create_model(hub_name, pretrained=True).get_submodule(theirs).weight
    assert torch.equal(backbone.get_submodule(ours).weight, expected)
