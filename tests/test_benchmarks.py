"""The harness and its peers. Nothing here depends on how fast anything is."""

import json

import pytest
import torch
from rich.console import Console

from benchmarks import assign, conv, conv_sweep, harness, report, simam, sweep, zoo
from benchmarks.harness import OURS, Case, Contender, Race, Timing

CPU = torch.device("cpu")


@pytest.fixture
def small_cases(monkeypatch):
    monkeypatch.setattr(
        conv,
        "SHAPES",
        [(1, 1, 8, 14, (2.375, 6.5), layout) for layout in (conv.LAST, conv.CONTIGUOUS)],
    )
    monkeypatch.setattr(simam, "PLANES", [(4, 5)])
    monkeypatch.setattr(assign, "SHAPES", [(1, 1, 3, 2, (32,))])
    return [
        case for op in (conv, simam, assign) for case in op.cases(CPU, torch.float32, quick=True)
    ]


def test_every_peer_agrees_and_the_reports_are_written(small_cases, tmp_path):
    for case in small_cases:
        harness.check(case)
    races = [harness.race(case, CPU, torch.float32, seconds=0) for case in small_cases]
    facts, console = report.hardware(CPU), Console(record=True, width=160)
    report.print_tables(races, console)
    report.save_json(races, facts, tmp_path / "races.json")
    report.save_plot(report.ratios_by_row(races), facts, tmp_path / "races.png")
    saved = json.loads((tmp_path / "races.json").read_text())["races"]
    assert [row["op"] for row in saved] == ["conv"] * 4 + ["simam"] * 4 + ["assign"]
    assert list(saved[0]["speedups"]) == ["best PyTorch", "deform_conv2d", "plain 3 x 3"]
    assert console.export_text().count("geometric mean") == 5
    assert (tmp_path / "races.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("wrong", [1.01, torch.nan])
def test_a_contender_with_other_results_is_refused(wrong):
    contenders = [
        Contender(OURS, lambda: [torch.ones(3)]),
        Contender("peer", lambda: [torch.full((3,), wrong)]),
    ]
    with pytest.raises(AssertionError, match="peer disagrees"):
        harness.check(Case("op", "shape", "forward", contenders, harness.close_to(1e-3)))


def test_the_fastest_route_counts():
    times = {OURS: (OURS, 2.0), "slow": ("peer", 10.0), "quick": ("peer", 5.0)}
    timings = {
        name: Timing(against, ms, (ms, ms), 5, None) for name, (against, ms) in times.items()
    }
    assert Race("op", "shape", "forward", "float32", False, 0, "", timings).speedups() == {
        "peer": 2.5
    }


def test_the_zoos_kernels_agree_with_the_fallback():
    cases = list(zoo.cases(CPU, torch.float32, quick=True))
    for case in cases:
        harness.check(case)
    names = [one.name for one in cases[1].contenders]
    assert names == [OURS, "baseline", "plain torch", "fallback", "assignment"]


def test_the_sweep_draws_fresh_cases_whose_peers_all_agree(monkeypatch, recwarn):
    monkeypatch.setattr(conv_sweep, "MAX_MULTIPLY_ADDS", 1e7)
    monkeypatch.setattr(conv_sweep, "MAX_ELEMENTS", 2**15)
    monkeypatch.setitem(conv_sweep.KINDS, "head", 0)  # None is that small.
    monkeypatch.setattr(harness, "_cpu_ms", lambda run, count: [1e3] * count)
    first, again, other = (
        list(sweep.races("conv", seed, 8, CPU, None, True)) for seed in (1, 1, 2)
    )
    assert [race.shape for race in first] == [race.shape for race in again]
    assert [race.shape for race in first] != [race.shape for race in other]
    assert not [warning for warning in recwarn if "disagrees" in str(warning.message)]


def test_the_sweep_lists_the_worst_first_and_keeps_quick_calls_out_of_the_floor():
    def race(shape, ours, best, fallback):
        times = {OURS: ours, harness.BEST: best, harness.FALLBACK: fallback}
        timings = {name: Timing(name, ms, (ms, ms), 5, None) for name, ms in times.items()}
        return Race("conv", shape, "forward", "float32", False, 0, "", timings)

    races = [race("good", 1, 9, 8), race("tiny", 0.01, 0.005, 0.01), race("fair", 1, 2, 4)]
    console = Console(record=True, width=160)
    sweep.print_tables(races, console)
    text = " ".join(console.export_text().split())
    assert text.index("tiny") < text.index("fair") < text.index("good")
    assert "Convolution best PyTorch 3 2.00x 2.00x" in text  # The cube root of 8 x 0.5 x 2.
