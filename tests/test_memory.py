"""Peak memory beyond the inputs, as the benchmarks measure it."""

import pytest
import torch

from benchmarks.harness import passes, peak_mb
from benchmarks.scenes import make_scene
from fracconv import dynamic_k_assign, frac_conv2d
from fracconv.ops.cuda_conv import plan

pytestmark = [pytest.mark.backends("cpu", "cuda"), pytest.mark.once_per_kind, pytest.mark.heavy]


def peak(run, device):
    run()
    megabytes = peak_mb(run, device)
    if megabytes is None:
        pytest.skip("peak memory cannot be measured here")
    return megabytes


def test_the_measure_sees_an_allocation(device):
    assert 19 < peak(lambda: torch.ones(5_000_000, device=device), device) < 30


def test_the_convolution_holds_no_full_columns_at_any_field(device, monkeypatch):
    monkeypatch.setattr(plan, "MAX_COLUMN_BYTES", 2**24)
    x = torch.randn(16, 32, 128, 128, device=device).contiguous(memory_format=torch.channels_last)
    weight = torch.randn(32, 32, 3, 3, device=device)
    small, large = (
        peak(
            passes(
                lambda x, weight, field=field: frac_conv2d(x, weight, field=field), [x, weight], x
            ),
            device,
        )
        for field in (10.5, 1000.5)
    )
    # The output and the input's gradient are two of these. Full columns would be nine more.
    assert small < 5 * x.nbytes / 1e6
    assert large < small + 8


def test_the_assignment_holds_nothing_of_size_boxes_by_predictions(device):
    scene = make_scene(1, 5000, 80, (2560, 2560), device=device)
    assert len(scene.points) == 134_400
    assert peak(lambda: dynamic_k_assign(*scene, keep_fraction=0.5), device) < 50
