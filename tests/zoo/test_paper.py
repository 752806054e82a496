"""python -m benchmarks paper."""

import contextlib
import io
import json

import pytest
import torch

from benchmarks import paper
from benchmarks.__main__ import main
from detectors import create_model
from detectors.cli.app import _parse_option
from detectors.data.demo import write_scenes
from detectors.errors import UserError
from detectors.registry import entry
from detectors.training.run_folder import RunFolder
from tests.zoo.parts import PARTS_OFF
from tests.zoo.support import run, small_flags

TINY = [
    "--epochs=2",
    "--image-size=64",
    "--weights=none",
    "--device=cpu",
    "--jobs=1",
    "--threads=1",
]


@pytest.fixture(autouse=True)
def _same_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def commands(monkeypatch):
    """Runs the zoo's commands in this process, which saves their start-up, and lists them."""
    seen = []

    def in_this_process(words, log, threads):
        seen.append(words[0])
        with contextlib.redirect_stdout(output := io.StringIO()):
            if error := run(*words):
                raise UserError(error)
        return output.getvalue(), 1.0

    monkeypatch.setattr(paper, "_detect", in_this_process)
    return seen


@pytest.fixture
def table(tmp_path, monkeypatch, commands):
    write_scenes(tmp_path / "data", train=4, val=1, test=1)
    monkeypatch.setattr(paper, "RESULTS", tmp_path)

    def table(name, *flags):
        place = str(tmp_path / "data"), f"--out={tmp_path}", "--keep=kept"
        main(["paper", name, *place, *TINY, *small_flags(name), *flags])
        return json.loads((tmp_path / "kept.json").read_text())

    return table


@pytest.mark.parametrize("name", PARTS_OFF)
def test_the_baseline_has_every_part_off_and_each_row_builds_another_model(name):
    rows = [
        dict(_parse_option(flag.removeprefix("--set=")) for flag in row.flags)
        for row in paper.PAPERS[name].values()
    ]
    assert (rows[0], rows[-1]) == (PARTS_OFF[name], {})
    recipe = entry(name).default_recipe.options
    with torch.device("meta"):
        models = [create_model(name, 1, **recipe | row) for row in rows]
    assert len({str(model.options) for model in models}) == len(rows)


def test_saf_yoloxs_row_of_all_parts_has_those_that_our_recipe_leaves_out():
    flags = paper.PAPERS["saf-yolox-s"]["all"].flags
    options = dict(_parse_option(flag.removeprefix("--set=")) for flag in flags)
    assert options == {"prefilter": 1 / 3, "m": "dynamic", "learn_fields": False}


def test_mean_and_spread_by_hand():
    runs = [{"test": {"ap": ap, "ap50": 0.9}} for ap in (0.4, 0.5, 0.6)]
    row = paper.summary("all", paper.Row([]), runs, "test")
    assert row["ap"] == pytest.approx({"mean": 0.5, "spread": 0.1})
    assert paper.summary("all", paper.Row([]), runs[:1], "test")["ap50"]["spread"] is None


def test_a_stopped_table_carries_on_and_other_flags_get_other_runs(
    table, commands, tmp_path, monkeypatch
):
    save_state = RunFolder.save_state

    def stopping(folder, state):
        save_state(folder, state)
        if state["settings"]["seed"] == 1 and state["log"]:
            raise OSError("stopped")

    flags = "yolov3-spp-simam", "--only=baseline"
    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "save_state", stopping)
        with pytest.raises(SystemExit, match="1 of the 2 runs failed"):
            table(*flags, "--seeds=2")
    assert (commands, (tmp_path / "kept.json").exists()) == (["train", "eval", "train"], False)
    record = table(*flags, "--seeds=2")
    assert (commands[3:], record["split"]) == (["train", "eval"], "test")
    runs = [(one["seed"], one["epochs"], one["cpu_seconds"]) for one in record["rows"][0]["runs"]]
    assert runs == [(0, 2, 1), (1, 2, None)]
    record = table(*flags, "--seeds=1", "--split=val", "--row=short: --epochs=1")
    assert commands[5:] == ["train"]
    assert [row["runs"][0]["epochs"] for row in record["rows"]] == [2, 1]


def test_a_failed_run_gives_its_cause(tmp_path):
    with pytest.raises(UserError, match=r"No such option\W+epoch\b"):
        paper._detect(["train", "demo", "--epoch=1"], tmp_path / "log.txt", 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in PARTS_OFF if "tiny" not in name])
def test_every_papers_table_runs(name, table):
    rows = table(name, "--seeds=1", "--epochs=1")["rows"]
    assert [row["label"] for row in rows] == list(paper.PAPERS[name])
