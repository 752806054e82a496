"""Whole networks that release 0.1.0 pickled."""

import importlib
import io
import lzma
from pathlib import Path

import pytest
import timm
import torch

from detectors.data.images import Rendering
from detectors.models.released import MOVED
from tests.support import run_python
from tests.zoo.make_released_networks import NETWORKS, fill, inputs

FILE = Path(__file__).with_name("released-networks.pt.xz")


def unpickle(content):
    return torch.load(io.BytesIO(content), weights_only=False)


@pytest.fixture(scope="module")
def released():
    return unpickle(lzma.decompress(FILE.read_bytes()))


@pytest.mark.parametrize("name", NETWORKS)
def test_it_opens_trains_and_detects(released, name):
    content, expected = released[name]
    model = unpickle(content)
    assert (model.name, model.rendering, model.trained_on) == (name, Rendering(), frozenset())
    if name == "st-faster-rcnn":
        model.backbone.body = timm.create_model(model.backbone.hub_name, **model.backbone.arguments)
    if name.startswith("faster-rcnn"):
        return  # The baselines run no code of ours that their variants do not.
    losses = fill(model)(*inputs())
    if "yolo" in name:  # An R-CNN samples its regions at random.
        found = {key: loss.item() for key, loss in losses.items()}
        assert found == pytest.approx(expected, rel=5e-3)
    assert losses.keys() == expected.keys()
    sum(losses.values()).backward()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)
    model.min_score = 0
    with torch.no_grad():
        assert len(model.eval()(inputs()[0][:1])[0]["boxes"])


def test_every_old_name_leads_somewhere_and_no_other_does():
    for old, (_, names) in MOVED.items():
        module = importlib.import_module(f"detectors.models.{old}")
        assert all(callable(getattr(module, name)) for name in names.split())
        assert not hasattr(module, "Missing")


def test_an_old_module_is_found_as_the_first_import_and_loads_nothing():
    code = "import sys; __import__('detectors.models.dca'); print('torch' in sys.modules)"
    assert run_python(code).stdout == "False\n"
