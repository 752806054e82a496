"""The benchmarks of whole networks and of the machine's limits, on toy sizes."""

import pytest
import torch
from rich.console import Console
from torch import nn

from benchmarks import conv_limits, networks

CPU = torch.device("cpu")


def toy_network(_):
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, 8, 1), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 3, 1, 1, groups=8)
    )


@pytest.fixture
def toy_cases(monkeypatch):
    monkeypatch.setattr(networks, "build", toy_network)
    monkeypatch.setattr(networks, "YOLO_SIZES", dict.fromkeys(networks.SIZES, (2, 32)))
    return list(networks.cases(0, 1, CPU, compiled=False))


def test_a_seed_draws_distinct_networks_from_both_libraries():
    drawn = networks.names(5, 9, compiled=False)
    assert [name.partition("/")[0] for name in drawn] == ["yolo11n", *["torchvision", "timm"] * 4]
    assert len(set(drawn)) == 9
    assert networks.names(5, 8, compiled=True) == drawn[1:] != networks.names(6, 8, compiled=True)


def test_every_layer_is_converted_and_the_fields_stay_where_they_were_drawn(monkeypatch):
    monkeypatch.setattr(networks, "build", toy_network)
    learned, on_pixels, stock = networks.versions("toy", 0).values()
    drawn = [side for index in (0, 2) for side in learned[index].current_field()]
    assert len(set(drawn)) == 4
    assert all(2.5 <= side <= 6 for side in drawn)
    assert (on_pixels[2].field, type(stock[2])) == ((3, 3), nn.Conv2d)
    networks.step(learned.train(), learned, torch.randn(2, 3, 32, 32), torch.float32)()
    assert learned[2].field.grad.abs().min() > 0
    assert list(learned[2].current_field()) == drawn[2:]


def test_the_networks_are_checked_and_summed_up(monkeypatch, toy_cases):
    # The three versions take 4, 1 and 2 ms.
    clock = {networks.LEARNED: 4, networks.ON_PIXELS: 1, networks.STOCK: 2}
    times = {one.run: clock[one.name] for _, case in toy_cases for one in case.contenders}
    monkeypatch.setattr(networks.harness, "_cpu_ms", lambda run, count: [times[run]] * count)
    networks.check(toy_cases[0][1])
    results = [networks.compare(case, CPU, dtype) for dtype, case in toy_cases]
    found = networks.summaries(results)
    assert found["learned: all"] == pytest.approx({"cases": 8, "mean": 0.5, "lowest": 0.5})
    assert found["on pixels: bfloat16 training"] == pytest.approx(
        {"cases": 2, "mean": 2, "lowest": 2}
    )
    networks.print_tables(results, console := Console(record=True, width=160))
    assert console.export_text().count("0.50x") == 10


def test_a_conversion_that_changes_the_outputs_is_refused(toy_cases):
    case = toy_cases[0][1]
    case.contenders[1].run = case.contenders[0].run
    with pytest.raises(AssertionError, match="converting changed the outputs"):
        networks.check(case)


def test_the_share_of_the_peak(monkeypatch):
    def a_millisecond_each(runs):
        assert all(result.isfinite().all() for run in runs.values() for result in run())
        return dict.fromkeys(runs, 1.0)

    monkeypatch.setattr(conv_limits, "milliseconds", a_millisecond_each)
    layer = conv_limits.Layer("Toy", (1, 10, 10, 10), 50, (4.4, 5.6), 6)
    # 100 pixels x 500 pairs of channels x 2 operations in a millisecond is 0.1 GFLOP/s.
    shares = conv_limits.measure(layer, peak=2)["share_of_peak"]
    assert shares == pytest.approx({"forward": 0.3, "backward": 0.6, "conv2d": 0.45})
