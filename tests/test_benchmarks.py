"""The harness and its peers. Nothing here depends on how fast anything is."""

import json
from types import SimpleNamespace

import jinja2
import pytest
import torch
from rich.console import Console

from benchmarks import __main__ as command
from benchmarks import assign, conv, conv_sweep, harness, records, report, simam, sweep, tables
from benchmarks.harness import OURS, Case, Comparison, Contender, Timing

CPU = torch.device("cpu")


@pytest.fixture
def small_cases(monkeypatch):
    shapes = [conv.Shape(1, 1, 8, 14, (2.375, 6.5), *rest) for rest in (["NHWC"], ["NCHW", True])]
    monkeypatch.setattr(conv, "DENSE", shapes)
    monkeypatch.setattr(conv, "DEPTHWISE", shapes)
    monkeypatch.setattr(simam, "PLANES", [(4, 5)])
    monkeypatch.setattr(assign, "SHAPES", [(1, 1, 3, 2, (32,))])
    suites = conv.cases, simam.cases, assign.cases, conv.depthwise_cases
    return [case for suite in suites for case in suite(CPU, torch.float32, quick=True)]


def test_every_peer_agrees_and_the_reports_are_written(small_cases, tmp_path):
    for case in small_cases:
        harness.check(case)
    results = [harness.compare(case, CPU, torch.float32, seconds=0) for case in small_cases]
    facts, console = records.hardware(CPU), Console(record=True, width=160)
    report.print_tables(results, console)
    records.save(tmp_path / "results.json", {"cases": report.as_rows(results)})
    report.save_plot(report.ratios_by_row(results), facts, tmp_path / "results.png")
    saved = json.loads((tmp_path / "results.json").read_text())["cases"]
    assert [row["op"] for row in saved] == ["conv"] * 4 + ["simam"] * 4 + ["assign"] + [
        "depthwise"
    ] * 4
    assert list(saved[0]["speedups"]) == ["best PyTorch", "deform_conv2d", "plain 3 x 3"]
    assert console.export_text().count("geometric mean") == 7
    captured = [one.name for one in small_cases[0].contenders if one.capturable]
    assert "deform_conv2d" not in captured
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("wrong", [1.01, torch.nan])
def test_a_contender_with_other_results_is_refused(wrong):
    contenders = [
        Contender(OURS, lambda: [torch.ones(3)]),
        Contender("peer", lambda: [torch.full((3,), wrong)]),
    ]
    with pytest.raises(AssertionError, match="peer disagrees"):
        harness.check(Case("op", "shape", "forward", contenders, harness.close_to(1e-3)))


@pytest.mark.parametrize("graphs", [False, True])
def test_on_a_gpu_the_clock_starts_from_idle_unless_a_graph_is_replayed(monkeypatch, graphs):
    log = []
    event = SimpleNamespace(record=lambda: log.append("event"), elapsed_time=lambda _: 1.0)
    monkeypatch.setattr(torch.cuda, "Event", lambda **_: event)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: log.append("idle"))
    flush = SimpleNamespace(zero_=lambda: log.append("flush"))
    monkeypatch.setattr(harness, "_larger_than_l2", lambda: flush)
    monkeypatch.setattr(harness, "_captured", lambda run: lambda: log.append("replay"))
    contenders = [
        Contender(OURS, lambda: log.append("ours")),
        Contender("peer", lambda: log.append("peer"), capturable=False),
    ]
    case = Case("op", "shape", "forward", contenders, harness.close_to(0))
    harness.compare(case, torch.device("cuda"), torch.float32, 0, graphs, memory=False)
    runs = {
        run.removesuffix(" idle") for run in " ".join(log).removeprefix("flush ").split(" flush ")
    }
    ours = "event replay event" if graphs else "idle event ours event"
    assert runs == {ours, "idle event peer event"}


def test_the_fastest_route_counts():
    times = {OURS: (OURS, 2.0), "slow": ("peer", 10.0), "quick": ("peer", 5.0)}
    timings = {
        name: Timing(against, ms, (ms, ms), 5, None) for name, (against, ms) in times.items()
    }
    assert Comparison("op", "shape", "forward", "float32", False, 0, "", timings).speedups() == {
        "peer": 2.5
    }


def test_the_sweep_draws_fresh_cases_whose_peers_all_agree(monkeypatch):
    monkeypatch.setattr(conv_sweep, "MAX_MULTIPLY_ADDS", 1e7)
    monkeypatch.setattr(conv_sweep, "MAX_ELEMENTS", 2**15)
    monkeypatch.setitem(conv_sweep.KINDS, "head", 0)  # None is that small.
    first, again, other = (list(sweep.cases("conv", seed, 8, CPU)) for seed in (1, 1, 2))
    assert [case.shape for _, case in first] == [case.shape for _, case in again]
    assert [case.shape for _, case in first] != [case.shape for _, case in other]
    for _, case in first + other:
        harness.check(case)


def test_a_run_saves_as_it_goes_survives_a_bad_case_and_resumes(monkeypatch, tmp_path, capsys):
    called, values = [], {"first": 1, "wrong": 2, "last": 1}

    def cases(*_):
        for shape, value in values.items():
            ours = Contender(OURS, lambda shape=shape: called.append(shape) or [torch.ones(1)])
            peer = Contender("peer", lambda value=value: [torch.full((1,), value)])
            yield Case("simam", shape, "forward", [ours, peer], harness.close_to(0))

    def saved():
        rows = json.loads((tmp_path / "simam-cpu.json").read_text())["cases"]
        return [row["shape"] for row in rows]

    monkeypatch.setitem(command.SUITES, "simam", cases)
    monkeypatch.setattr(report, "save_plot", lambda *_: None)
    arguments = ["simam", "--device=cpu", "--quick", f"--out={tmp_path}", "--resume"]
    with pytest.raises(SystemExit, match="1 of the cases failed"):
        command.main(arguments)
    assert "peer disagrees" in capsys.readouterr().err
    assert saved() == ["first", "last"]

    called.clear()
    values["wrong"] = 1
    command.main(arguments)
    assert set(called) == {"wrong"}
    assert saved() == ["first", "last", "wrong"]
    with pytest.raises(SystemExit, match="another seed"):
        command.main([*arguments, "--seed=1"])


def test_the_sweep_lists_the_worst_first_and_keeps_quick_calls_out_of_the_lowest():
    def result(shape, ours, best, fallback):
        times = {OURS: ours, harness.BEST: best, harness.FALLBACK: fallback}
        timings = {name: Timing(name, ms, (ms, ms), 5, None) for name, ms in times.items()}
        return Comparison("conv", shape, "forward", "float32", False, 0, "", timings)

    results = [result("good", 1, 9, 8), result("tiny", 0.01, 0.005, 0.01), result("fair", 1, 2, 4)]
    console = Console(record=True, width=160)
    sweep.print_tables(results, console)
    text = " ".join(console.export_text().split())
    assert text.index("tiny") < text.index("fair") < text.index("good")
    assert "Convolution best PyTorch 3 2.00x 2.00x" in text  # The cube root of 8 x 0.5 x 2.


@pytest.mark.parametrize("page", tables.pages(), ids=lambda page: page.name)
def test_the_docs_tables_agree_with_the_kept_results(page):
    assert page.read_text("utf-8") == tables.refreshed(page), "run `python -m benchmarks.tables`"


def test_each_kept_result_says_how_it_was_measured_and_each_template_is_used():
    for path in tables.RESULTS.glob("*.json"):
        about = json.loads(path.read_text("utf-8"))["about"]
        assert {"command", "seed", "commit", "hardware", "versions"} <= set(about), path.name
    text = "".join(page.read_text("utf-8") for page in tables.pages())
    for template in (tables.ROOT / "benchmarks/templates").glob("*.md"):
        assert f"{tables.OPENING}{template.stem} -->" in text


def test_a_table_is_rewritten_from_its_result(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "RESULTS", tmp_path / "benchmarks/results")
    records.keep("run", {"gains": [2.0, 8.0], "ms": 1234.5678}, seed=7)
    template, page = tmp_path / "benchmarks/templates/speed.md", tmp_path / "page.md"
    template.parent.mkdir()
    template.write_text(
        "{% set run = result('run') %}\n"
        "| {{ run.gains | geomean | ratio }} | {{ run.ms | digits }} | {{ run.about.seed }} |\n"
    )
    marked = "Above.\n<!-- table: speed -->\n\n{}\n\n<!-- end of table -->\nBelow.\n"
    page.write_text(marked.format("| 9x |"))
    assert tables.refreshed(page, tmp_path) == marked.format("| 4.00x | 1,230 | 7 |")

    page.write_text("<!-- table: speed -->\nText that must survive.\n" + marked)
    with pytest.raises(ValueError, match="needs its own"):
        tables.refreshed(page, tmp_path)
    page.write_text(marked)
    template.write_text("{{ result('run').never_measured }}")
    with pytest.raises(jinja2.UndefinedError):
        tables.refreshed(page, tmp_path)
