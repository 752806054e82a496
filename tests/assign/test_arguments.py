"""Every refusal names the argument, through the functions and through torch.ops alike."""

import math

import pytest
import torch

from benchmarks.scenes import as_aligned, make_scene
from fracconv import MAX_TOP_M, dynamic_k_assign, task_aligned_assign
from fracconv.assign_options import RULES, TaskAligned
from tests.test_bad_arguments import OPS, cases, ones, refuses

pytestmark = pytest.mark.once_per_kind

BAD_TENSORS = [
    ("pred_boxes", ones(2, 84, 6)),
    ("pred_boxes", ones(2, 83, 4)),
    ("points", ones(84, 3)),
    ("gt_boxes", ones(2, 3, 5)),
    ("gt_boxes", ones(3, 4)),
    ("gt_labels", ones(2, 3)),
    ("gt_labels", ones(1, 3, dtype=torch.int64)),
]


@cases(
    *BAD_TENSORS,
    ("pred_boxes", ones(2, 84, 5)),
    ("cls_logits", ones(2, 84)),
    ("cls_logits", ones(2, 84, 0)),
    ("obj_logits", ones(2, 84, 1)),
    ("strides", ones(83)),
    ("strides", ones(84, dtype=torch.int64)),
    ("rule", 3),
    ("top_m", 0),
    ("top_m", MAX_TOP_M + 1),
    ("keep_fraction", 0.0),
    ("keep_fraction", 1.5),
    ("keep_fraction", math.nan),
)
def test_dynamic_k_and_its_op(device, name, value):
    scene = make_scene(2, 3, 2, (64, 64))._asdict()
    refuses(name, dynamic_k_assign, {**scene, name: value}, device)
    if name != "rule":
        arguments = {**scene, **RULES["yolox"]._asdict(), name: value}
        refuses(name, OPS.dynamic_k_assign, arguments, device)


@cases(
    *BAD_TENSORS,
    ("cls_scores", ones(2, 84)),
    ("cls_scores", ones(2, 84, 2, dtype=torch.int64)),
    ("top_k", 0),
    ("top_k", MAX_TOP_M + 1),
    ("keep_k", 0),
    ("keep_k", MAX_TOP_M + 1),
    ("alpha", -1.0),
    ("beta", math.inf),
    ("min_side", math.nan),
    ("eps", -1e-9),
)
def test_task_aligned_and_its_op(device, name, value):
    scene = as_aligned(make_scene(2, 3, 2, (64, 64)))._asdict()
    refuses(name, task_aligned_assign, {**scene, name: value}, device)
    options = TaskAligned(top_k=13, keep_k=None, alpha=1.0, beta=6.0, min_side=16.0, eps=1e-9)
    refuses(name, OPS.task_aligned_assign, {**scene, **options._asdict(), name: value}, device)


@pytest.mark.backends("cuda")
def test_tensors_on_different_devices(device):
    scene = make_scene(2, 3, 2, (64, 64), device=device)
    with pytest.raises(ValueError, match="points"):
        OPS.dynamic_k_assign(*scene._replace(points=scene.points.cpu()), *RULES["yolox"])
