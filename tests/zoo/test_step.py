"""A training step: its arithmetic, against torch's own, and what it asks of the device."""

import copy
import dataclasses
import math
import pickle
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from detectors import create_model
from detectors.data.batches import Batch
from detectors.models.autocast import upsample_in_own_dtype
from detectors.recipes import MS_YOLOV3, Recipe
from detectors.support.torch_internals import assert_on_device, cpu_has_bfloat16
from detectors.training import orthogonal
from detectors.training.optimizers import Optimizer
from detectors.training.step import Stepper

RECIPES = {"muon": Recipe(), "adam": Recipe(optimizer="adam", lr=1e-4), "sgd": MS_YOLOV3}
each_optimizer = pytest.mark.parametrize("kind", RECIPES)


class Calls(TorchDispatchMode):
    """Lists every call. With meta tensors for a GPU's, it refuses those that would wait for one.

    Reading a value, and a result whose shape depends on values, fail on them by themselves.
    """

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs := kwargs or {}))
        self.names.append(name := function.overloadpacket.__name__)
        tensors = [one for one in tree_leaves([args, kwargs, result]) if torch.is_tensor(one)]
        if any(one.is_meta for one in tensors):
            crosses = any(one.is_cpu and one.dim() for one in tensors)
            assert not crosses or kwargs.get("non_blocking"), f"{name} copies and blocks"
            assert "linalg" not in name or "norm" in name, f"{name} reads its status"
        return result


class NoLiterals(TorchFunctionMode):
    """Numbers from Python reach a GPU by a blocking copy, which is left out for meta tensors."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **(kwargs or {})), function.__name__
        index = args[1] if name in ("__getitem__", "__setitem__") else ()
        lists = any(type(part) is list for part in (index if type(index) is tuple else [index]))
        if name in ("tensor", "as_tensor", "new_tensor") or lists:
            assert not (args[0] if lists else result).is_meta, f"{name} copies and blocks"
        return result


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: float(x.sum()),
        lambda x: x[x > 0],
        lambda x: x[:, [1, 0]],
        lambda x: x.new_tensor([1]),
        lambda x: torch.ones(2).to(x.device),
        lambda x: torch.linalg.svd(x),
    ],
)
def test_each_kind_of_wait_is_noticed(wait):
    with pytest.raises((AssertionError, RuntimeError), match=r"meta|blocks|status"):  # noqa: SIM117
        with NoLiterals(), Calls():
            wait(torch.ones(2, 2, device="meta"))


def stepper_on(device, model, recipe, scaler=None):
    team = SimpleNamespace(
        device=torch.device(device),
        scaler=scaler,
        prepare=lambda model: model,
        backward=lambda loss: (scaler.scale(loss) if scaler else loss).backward(),
    )
    return Stepper(model, recipe, team)


def small_batch():
    boxes = torch.tensor([[4.0, 6, 50, 30], [20, 20, 60, 60]])
    return Batch(torch.randint(256, (2, 64, 64, 3)).byte(), boxes, torch.tensor([0, 1]), [2, 0])


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("yolox-s", "sgd"),
        ("saf-yolox-s", "muon"),
        ("yolov3", "adam"),
        ("ms-yolov3", "muon"),
        ("yolov3-spp-simam", "sgd"),
    ],
)
def test_a_step_never_waits_and_its_update_makes_under_100_calls(name, kind):
    with torch.device("meta"):
        model = create_model(name, 2)
    stepper, batch = stepper_on("meta", model, RECIPES[kind]), small_batch()
    model.levels(batch.on(torch.device("meta"))[0])  # Constants may be copied once.
    with NoLiterals():
        stepper.add_gradients(batch, steps=4, progress=0.95)
        stepper.update(0.01, steps=4)
    with Calls() as calls:
        stepper.add_gradients(batch, steps=5, progress=0.95)
        before = len(calls.names)
        stepper.update(0.01, steps=5)
    assert "convolution_backward" in calls.names
    assert 15 < len(calls.names) - before < 100


def test_loss_scaling_backs_off_without_a_wait_or_harm():
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127, backoff_factor=2.0**-120)
    stepper = stepper_on("cpu", create_model("yolox-nano", 2), Recipe(), scaler)
    weight, moved = stepper.model.head.stems[0].conv.weight, []
    for _ in range(2):
        before = weight.clone()
        stepper.add_gradients(small_batch(), steps=5, progress=0.5)
        with Calls() as calls:
            stepper.update(0.01, steps=5)
        moved.append(not torch.equal(weight, before))
        assert "_local_scalar_dense" not in calls.names
        assert len(calls.names) < 100
    assert (moved, scaler.get_scale()) == ([False, True], 128)


def test_cudas_autocast_does_not_widen_an_upsampled_map():
    torch.set_autocast_enabled("cuda", True)  # torch.autocast declines where there is no GPU.
    try:
        with FakeTensorMode():
            half = torch.empty(1, 2, 3, 3, dtype=torch.bfloat16, device="cuda")
            layer = nn.Upsample(scale_factor=2)
            found = [upsample_in_own_dtype(layer, half, copies).dtype for copies in (True, False)]
            assert layer(half).dtype == torch.float32
    finally:
        torch.set_autocast_enabled("cuda", False)
    assert found == [torch.bfloat16] * 2


def test_the_assertion_on_the_device_gives_its_message():
    assert_on_device(torch.tensor(True), "unused")
    with pytest.raises(RuntimeError, match="the reason"):
        assert_on_device(torch.tensor(False), "the reason")


def small_network():
    """Matrices wide and tall, of five widths and one twice, a depthwise layer, and biases."""
    torch.manual_seed(0)
    shapes = [(5, 8, 2), (6, 20, 1), (9, 4, 3), (5, 8, 2), (12, 12, 1), (16, 3, 1)]
    layers = [nn.Conv2d(*shape) for shape in shapes] + [nn.Conv2d(4, 4, 3, groups=4)]
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def give_gradients(networks, seed, scale=1.0):
    for network in networks:
        generator = torch.Generator().manual_seed(seed)
        for weight in network.parameters():
            weight.grad = scale * torch.randn(weight.numel(), generator=generator).view_as(weight)


def torchs_optimizers(network, recipe, lr):
    weights = [layer.weight for layer in network]
    hidden = weights[:-1] if recipe.optimizer == "muon" else []
    groups = [
        {"params": weights[len(hidden) :]},
        {"params": [layer.bias for layer in network], "weight_decay": 0},
    ]
    shared = {"lr": lr, "weight_decay": recipe.weight_decay}
    if recipe.optimizer == "sgd":
        return [torch.optim.SGD(groups, momentum=recipe.momentum, **shared)]
    for weight in hidden:
        weight.data = weight.data.flatten(1)
    muon = hidden and [
        torch.optim.Muon(hidden, momentum=recipe.momentum, adjust_lr_fn="match_rms_adamw", **shared)
    ]
    return [torch.optim.AdamW(groups, betas=(recipe.momentum, 0.999), **shared), *muon]


def torchs_step(network, optimizers, recipe):
    nn.utils.clip_grad_norm_(network.parameters(), recipe.max_gradient_norm)
    for optimizer in optimizers:
        optimizer.step()


@each_optimizer
def test_it_takes_the_steps_of_torchs_optimizers(kind):
    recipe = dataclasses.replace(RECIPES[kind], weight_decay=0.5, max_gradient_norm=40)
    ours, theirs, start = (small_network() for _ in range(3))
    optimizer, optimizers = Optimizer(ours, recipe), torchs_optimizers(theirs, recipe, 0.1)
    for seed, scale in enumerate((1, 5, 0.3)):  # The norm is about 35, so one step is clipped.
        give_gradients([ours, theirs], seed, scale)
        optimizer.step(0.1)
        torchs_step(theirs, optimizers, recipe)
    for own, other, first in zip(*(n.parameters() for n in (ours, theirs, start)), strict=True):
        # torch's Muon works in bfloat16.
        allowed = 0.05 if other.dim() == 2 else 1e-4
        assert (own - other.view_as(own)).norm() < allowed * (own - first).norm()
        assert own.grad is None


@pytest.mark.parametrize("kind", ["adam", "sgd"])
def test_it_carries_on_from_the_state_of_torchs_optimizers(kind):
    theirs, recipe = small_network(), RECIPES[kind]
    optimizers = torchs_optimizers(theirs, recipe, 0.1)
    for seed in range(3):
        ours = copy.deepcopy(theirs)
        (optimizer := Optimizer(ours, recipe)).load_state_dict(optimizers[0].state_dict())
        give_gradients([ours, theirs], seed)
        optimizer.step(0.1)
        torchs_step(theirs, optimizers, recipe)
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@each_optimizer
def test_a_step_that_is_not_finite_leaves_no_trace(kind):
    networks = troubled, calm = small_network(), small_network()
    first, second = (Optimizer(network, RECIPES[kind]) for network in networks)
    for seed in range(2):
        for count, poison in enumerate((math.nan, math.inf, 1e30), 1):
            give_gradients([troubled], 9)
            troubled[1].bias.grad[0] = poison
            first.step(0.1)
            assert first.bad_steps_in_a_row == count
        give_gradients(networks, seed)
        first.step(0.1)
        second.step(0.1)
    torch.testing.assert_close(troubled.state_dict(), calm.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def test_the_pickled_state_is_no_larger_than_the_weights():
    network = nn.Sequential(*(nn.Linear(200, 200) for _ in range(4)))
    state = Optimizer(network, Recipe()).state_dict()
    assert len(pickle.dumps(state)) < 1.1 * len(pickle.dumps(network))


@pytest.mark.parametrize("bfloat16", [False, True])
def test_each_band_keeps_its_singular_vectors_and_takes_its_gain(bfloat16, monkeypatch):
    monkeypatch.setattr(orthogonal, "has_bfloat16", lambda _: bfloat16)
    torch.manual_seed(0)
    shapes = [(2, 8, 20), (2, 30, 8), (1, 96, 200), (3, 5, 40), (1, 128, 300)]
    stacks = [torch.randn(shape) * 10.0**power for power, shape in enumerate(shapes, -3)]
    before, gains = copy.deepcopy(stacks), [1, 2, 3, 4, 5]
    orthogonal.Orthogonaliser(stacks, gains)()
    for old, new, gain, band in zip(before, stacks, gains, (8, 30, 48, 5, 64), strict=True):
        u, values, v_t = torch.linalg.svd(old.view(-1, band, old.shape[2]), full_matrices=False)
        core = u.mT @ new.view(-1, band, old.shape[2]) @ v_t.mT / gain
        assert (core - torch.eye(values.shape[1])).abs().max() < 0.35


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="needs Linux")
def test_bfloat16_is_used_where_the_processor_lists_it():
    assert cpu_has_bfloat16() == ("avx512_bf16" in Path("/proc/cpuinfo").read_text())
