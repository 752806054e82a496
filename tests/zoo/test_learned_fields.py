"""The one-stage models' `learn_fields`, and the fields' own rate."""

import pytest
import torch

from detectors import create_model
from detectors.errors import UserError
from detectors.training.optimizers import Optimizer
from detectors.training.settings import Settings
from fracconv import FracConv2d
from tests.zoo.support import run, write_yolo


@pytest.mark.parametrize(
    ("name", "backbone", "neck", "head"),
    [
        # Bottlenecks from dark3 on; one in each of four stages; two towers of two at three levels.
        ("yolox-s", 3 + 3 + 1, 4, 12),
        ("yolox-nano", 3 + 3 + 1, 4, 12),
        ("saf-yolox-s", 3 + 3 + 1, 4, 2 * (2 + 2 + 4)),
        # Residual units from stride 8 on; two in each level's set; one before each output.
        ("yolov3-spp-simam", 8 + 8 + 4, 2 * 3, 3),
        ("ms-yolov3", 8 + 8 + 4, 2 * 4, 4),
    ],
)
def test_each_part_has_its_layers(name, backbone, neck, head):
    def count(which):
        with torch.device("meta"):
            model = create_model(name, 1, learn_fields=which)
        return sum(key.endswith(".field") for key, _ in model.named_parameters())

    found = [count(which) for which in (False, "backbone", ["neck"], ["neck", "head"], True)]
    assert found == [0, backbone, neck, neck + head, backbone + neck + head]


def test_fields_start_where_they_were():
    model = create_model("yolov3-spp-simam", 1, width=1 / 32, dilate="heads", learn_fields=True)
    fields = model.learned_fields()
    assert {fields.pop(f"neck.{level}.head.conv") for level in range(3)} == {(5, 5)}
    assert set(fields.values()) == {(3, 3)}


@pytest.mark.parametrize(("recipe", "rate", "step"), [("default", None, 0.08), ("paper", 3, 0.03)])
def test_a_field_takes_adams_step_at_its_own_rate_without_decay(recipe, rate, step):
    layer = FracConv2d(2, 2, field=5, learn_field=True)
    chosen = Settings("yolox-s", recipe=recipe, field_rate=rate).chosen_recipe()
    layer.field.grad = torch.tensor([2.0, -0.001])
    Optimizer(layer, chosen).step(0.01)
    # Adam's first step is the rate, against the gradient's sign.
    assert layer.current_field() == pytest.approx((5 - step, 5 + step), abs=1e-5)


@pytest.mark.filterwarnings("ignore:Stride")
def test_mistakes_are_named(tmp_path):
    for which in (1, "all", ["stem"]):
        with pytest.raises(UserError, match=r"learn_fields.* 'backbone', 'neck', 'head'"):
            create_model("yolox-nano", 1, learn_fields=which)
    flags = "--model=yolox-nano", "--field-rate=4", "--out", tmp_path / "run"
    assert "--set learn_fields=true" in run("train", write_yolo(tmp_path), *flags)
