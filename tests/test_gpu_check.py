"""The machinery of `make gpu-check`, on steps that need no GPU."""

import json
import os
import sys
import tarfile

import pytest

from tools.gpu_check import targets
from tools.gpu_check.runner import Runner, Step
from tools.gpu_check.stages import NAMES, Stages


def python(code):
    return [sys.executable, "-c", code]


def test_a_stage_carries_on_past_trouble_and_archives_as_it_goes(tmp_path):
    archive = tmp_path / "out/check.tar.gz"
    archive.parent.mkdir()
    check = Runner(tmp_path / "work", archive, os.environ)
    saves_then_hangs = "import time; open('{folder}/half', 'w').close(); time.sleep(600)"
    check.run_stage(
        "stage",
        [
            Step("fails", python("raise SystemExit('the cause')")),
            Step("no-module", python(""), needs=["json", "no_such_module"]),
            Step("no-program", ["no-such-program"]),
            Step("hangs", python(saves_then_hangs), timed=True),
            Step("last", python(f"open({str(archive)!r})"), timed=True, peers=["no_such_peer"]),
        ],
        seconds=6,
    )
    assert {step.name.removeprefix("stage/"): step.verdict for step in check.outcomes} == {
        "fails": "FAILED with exit code 1",
        "no-module": "NOT RUN: needs no_such_module",
        "no-program": "NOT RUN: needs no-such-program",
        "hangs": "STOPPED: out of time",
        "last": "passed",
    }
    assert list(archive.parent.iterdir()) == [archive]
    with tarfile.open(archive) as saved:
        assert "gpu-check/stage/hangs/half" in saved.getnames()
        report = saved.extractfile("gpu-check/report.md").read().decode()
    assert "the cause" in report
    assert "not compared with no_such_peer" in report


@pytest.mark.parametrize(
    ("capability", "forced"),
    [
        ((8, 6), set()),
        ((9, 0), {"FRACCONV_CLUSTERS", "FRACCONV_CONV_ROUTE"}),
        ((12, 0), {"FRACCONV_CLUSTERS"}),
    ],
)
def test_a_newer_gpu_also_runs_the_routes_of_older_ones(capability, forced):
    stages = Stages(capability)
    steps = [step for name in NAMES for step in getattr(stages, name.replace("-", "_"))()]
    assert {name for step in steps for name in step.environment if "FRACCONV" in name} == forced


def test_a_target_needs_its_mean_and_its_lowest(tmp_path):
    speedups = [{"copy": 0.5, "torch.compile": 0.9}, {"copy": 2.0, "torch.compile": 10.0}]
    cases = [{"op": "simam", "graphs": False, "speedups": one} for one in speedups]
    (tmp_path / "simam.json").write_text(json.dumps({"cases": cases}))
    copy, compiled = targets.table([tmp_path])[2:]
    assert copy.endswith("| 1.00x | 0.50x | 0.8x | yes |")
    assert compiled.endswith("| 3.00x | 0.90x | 1.5x, lowest 1x | NO |")
