import copy
import pickle

import pytest
import torch
from torch import nn

from fracconv import FracConv2d

pytestmark = pytest.mark.once_per_kind


def test_it_starts_as_conv2d_does_and_loads_its_state(device):
    torch.manual_seed(1)
    conv = nn.Conv2d(4, 6, 3, padding=1, groups=2, device=device)
    torch.manual_seed(1)
    layer = FracConv2d(4, 6, groups=2, device=device)
    torch.testing.assert_close(layer.state_dict(), conv.state_dict(), rtol=0, atol=0)
    layer.load_state_dict(conv.state_dict())
    x = torch.randn(4, 7, 8, device=device)
    torch.testing.assert_close(layer(x), conv(x))


@pytest.mark.parametrize("learn_field", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 3, "padding": 1, "stride": 2},
        {"kernel_size": (3, 5), "padding": (2, 6), "dilation": (2, 3), "bias": False},
        {"kernel_size": 2, "padding": 1, "dilation": 2},
        {"kernel_size": 5, "padding": "same", "groups": 4},
        {"kernel_size": 1, "padding": "valid", "padding_mode": "reflect"},
    ],
)
def test_from_conv_keeps_the_function(device, options, learn_field):
    conv = nn.Conv2d(4, 4, **options, device=device)
    x = torch.randn(2, 4, 9, 8, device=device)
    torch.testing.assert_close(FracConv2d.from_conv(conv, learn_field=learn_field)(x), conv(x))


def test_from_conv_copies_and_leaves_the_rest_alone():
    conv = nn.Conv2d(2, 2, 3, padding=1).eval().requires_grad_(False)
    random_state = torch.get_rng_state()
    layer = FracConv2d.from_conv(conv, field=(2.5, 4), learn_field=True)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert layer.weight.data_ptr() != conv.weight.data_ptr()
    assert (layer.training, layer.weight.requires_grad, layer.field.tolist()) == (
        False,
        False,
        [2.5, 4],
    )


class Standardised(nn.Conv2d):
    def forward(self, x):
        return self._conv_forward(x, self.weight - self.weight.mean(), self.bias)


@pytest.mark.parametrize(
    ("conv", "reason"),
    [
        (nn.Conv2d(2, 2, 3), r"centred.*\(1.0, 1.0\), got \(0, 0\)"),
        (nn.Conv2d(2, 2, 4, padding="same"), "centred"),
        (
            nn.Conv2d(2, 2, 3, padding=1, padding_mode="reflect"),
            "zeros, got padding_mode 'reflect'",
        ),
        (Standardised(2, 2, 3, padding=1), "Standardised has its own forward"),
        (nn.ConvTranspose2d(2, 2, 3), "got ConvTranspose2d"),
    ],
)
def test_from_conv_says_why_it_refuses(conv, reason):
    with pytest.raises((ValueError, TypeError), match=reason):
        FracConv2d.from_conv(conv)


@pytest.mark.parametrize("learn_field", [False, True])
@pytest.mark.parametrize(
    ("taps", "field", "size"),
    [(3, (2.375, 10.75), (3, 11)), ((1, 4), (9, 4), (1, 5)), (3, 1, (1, 1))],
)
def test_to_conv_keeps_the_function(device, taps, field, size, learn_field):
    layer = FracConv2d(4, 6, taps, 2, field=field, groups=2, learn_field=learn_field, device=device)
    x = torch.randn(2, 4, 9, 14, device=device)
    assert layer.to_conv().kernel_size == size
    torch.testing.assert_close(layer.to_conv()(x), layer(x))


def test_a_field_that_starts_at_exactly_three_learns(device):
    teacher = FracConv2d(2, 4, field=(3.8, 3.4), device=device)
    student = FracConv2d.from_conv(nn.Conv2d(2, 4, 3, padding=1, device=device), learn_field=True)
    student.load_state_dict(teacher.state_dict(), strict=False)
    optimizer = torch.optim.SGD([student.field], lr=3)
    x = torch.randn(2, 2, 12, 12, device=device)
    for _ in range(60):
        optimizer.zero_grad()
        (student(x) - teacher(x)).square().mean().backward()
        optimizer.step()
    assert student.field.tolist() == pytest.approx([3.8, 3.4], abs=0.02)


@pytest.mark.parametrize("start", [1.0, 0.4])
def test_at_or_below_one_only_gradients_that_raise_the_field_pass(device, start):
    layer = FracConv2d(1, 1, (1, 2), learn_field=True, bias=False, device=device)
    with torch.no_grad():
        layer.field.fill_(start)
        layer.weight.copy_(torch.tensor([0.0, 1.0]))
    # The second tap moves right at half the field's rate, up a ramp of slope 2.
    x = torch.tensor([[[0.0, 2.0]]], device=device)
    for sign, expected in [(-1, -1), (1, 0)]:
        assert torch.autograd.grad(sign * layer(x)[0, 0, 0], layer.field)[0].tolist() == [
            0,
            expected,
        ]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_leaves_the_field_in_float32(device, dtype):
    model = nn.Sequential(FracConv2d(2, 2, field=(2.6, 2.4), learn_field=True, device=device))
    x = torch.randn(1, 2, 4, 4, device=device)
    model(x).sum().backward()
    model.to(dtype)(x.to(dtype)).sum().backward()
    built = FracConv2d(2, 2, field=(2.6, 2.4), learn_field=True, dtype=dtype)
    assert model[0].weight.dtype == built.weight.dtype == dtype
    assert model[0].field.tolist() == built.field.tolist() == torch.tensor([2.6, 2.4]).tolist()
    assert model[0].field.grad.dtype == torch.float32
    assert model.double()[0].field.dtype == torch.float64


def test_copies_pickles_and_the_meta_device():
    with torch.device("meta"):
        layer = FracConv2d(2, 3, stride=2, field=(2.5, 4), learn_field=True)
        assert layer(torch.empty(1, 2, 5, 6)).shape == (1, 3, 3, 3)
    layer.to_empty(device="cpu").reset_parameters()
    assert "field=(2.5, 4), learn_field=True" in repr(layer)
    x = torch.randn(1, 2, 5, 6)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(twin(x), layer(x))
