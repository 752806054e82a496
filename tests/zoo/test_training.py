import csv
import errno
import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

from detectors import checkpoint, create_model, load, train
from detectors.data.demo import write_scenes
from detectors.data.sources import open_dataset
from detectors.errors import UserError
from detectors.models.yolox.model import Yolox
from detectors.recipes import Recipe
from detectors.training import pace, trainer
from detectors.training.settings import Settings
from detectors.training.start import starting_checkpoint, starting_model
from tests.zoo.support import run, train_in_two_processes, write, write_yolo, yolo_rows
from tools.native import ROOT

FLAGS = [
    "--model=saf-yolox-nano",
    "--set=m=dynamic",
    "--image-size=64",
    "--batch-size=4",
    "--epochs=4",
    "--device=cpu",
]
ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1"}


@pytest.fixture(scope="module", autouse=True)
def _one_thread():
    """As in the processes started here: the thread count changes the order of sums."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    write_scenes(folder := tmp_path_factory.mktemp("data"), train=10, val=3)
    return folder


@pytest.fixture(scope="module")
def unbroken(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    assert run("train", data, "--out", out, *FLAGS) is None
    return out


def weights(folder):
    return safetensors.torch.load_file(folder / "last.safetensors")


def log(folder, *columns):
    rows = csv.DictReader((folder / "metrics.csv").read_text().splitlines())
    return [[float(row[column]) for column in columns] for row in rows]


def assert_same_run(first, second):
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=0)
    assert log(first, "epoch", "loss", "ap", "m") == log(second, "epoch", "loss", "ap", "m")


def test_a_detector_learns_to_find_boxes_in_pictures_that_it_has_not_seen(tmp_path, capsys):
    random, colours = np.random.default_rng(0), {"boat": (255, 40, 40), "ship": (40, 255, 40)}
    for split, count in (("train", 200), ("val", 20)):
        (tmp_path / "images" / split).mkdir(parents=True)
        for index in range(count):
            pixels, name = random.integers(60, size=(64, 64, 3)), random.choice(list(colours))
            (x, y), (width, height) = random.integers(36, size=2), random.integers(14, 28, 2)
            pixels[y : y + height, x : x + width] = colours[name]
            Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / f"images/{split}/{index}.png")
            rows = yolo_rows([(name, x, y, x + width, y + height)], (64, 64))
            write(tmp_path / f"labels/{split}/{index}.txt", rows)
    write(tmp_path / "data.yaml", "train: images/train\nval: images/val\nnames: [boat, ship]")
    flags = "--model=yolox-nano", "--batch-size=16", "--epochs=6", "--lr=0.02"
    assert run("train", tmp_path, "--out", tmp_path / "run", *flags) is None
    assert run("eval", tmp_path / "run/last.safetensors", tmp_path, "--json") is None
    scores = json.loads(capsys.readouterr().out)
    assert scores["ap50"] > 0.5  # Seeds give 0.7 to 1, and an untrained model under 0.01.
    assert log(tmp_path / "run", "ap")[-1] == pytest.approx([scores["ap"]], abs=1e-4)


def test_a_run_leaves_its_files_and_is_not_overwritten(data, unbroken, capsys):
    files = {path.name: path.read_bytes() for path in unbroken.iterdir()}
    assert set(files) == {
        "best.safetensors",
        "last.safetensors",
        "resume.pt",
        "metrics.csv",
        "curves.png",
        "fields.png",
        "batch.png",
        "run.json",
    }
    assert "already holds a run" in run("train", data, "--out", unbroken, *FLAGS)
    assert run("train", data, "--out", unbroken, "--resume") is None
    assert "already finished" in capsys.readouterr().err
    assert files == {path.name: path.read_bytes() for path in unbroken.iterdir()}


def test_resuming_names_what_differs(data, unbroken, tmp_path):
    message = run(
        "train", data, "--out", unbroken, "--resume", "--epochs=9", "--set=m=12", "--seed=0"
    )
    assert message.endswith(
        "--epochs is 9, but was 4; --set is {'m': 12}, but was {'m': 'dynamic'}"
    )
    assert "data has other" in run("train", write_yolo(tmp_path), "--out", unbroken, "--resume")


def test_killed_at_random_moments_it_ends_as_an_unbroken_run(data, unbroken, tmp_path):
    command = [
        sys.executable,
        "-m",
        "detectors",
        "train",
        data,
        "--out",
        tmp_path,
        "--resume",
        *FLAGS,
    ]
    moments = random.Random(0)
    for watched in ("last.safetensors", ".partial-resume.pt"):
        with subprocess.Popen(command, cwd=ROOT, env=ONE_THREAD) as process:
            while not (tmp_path / watched).exists() and process.poll() is None:
                time.sleep(0.001)
            time.sleep(moments.uniform(0, 0.5) if watched.startswith("last") else 0)
            process.kill()
        assert load(tmp_path / "last.safetensors").class_names == ["cargo", "boat"]
    assert run("train", data, "--out", tmp_path, "--resume") is None
    assert_same_run(tmp_path, unbroken)


def test_a_full_disk_at_any_file_loses_nothing(data, unbroken, tmp_path, monkeypatch):
    write_bytes = Path.write_bytes
    for name, spared in (("last.safetensors", 1), ("resume.pt", 1), ("metrics.csv", 0)):
        outcomes = iter([True] * spared)

        def filling_up(path, content, name=name, outcomes=outcomes):
            if path.name.endswith(name) and not next(outcomes, False):
                write_bytes(path, content[:20])
                raise OSError(errno.ENOSPC, "No space left on device")
            return write_bytes(path, content)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "write_bytes", filling_up)
            message = run("train", data, "--out", tmp_path, "--resume", "--workers=0", *FLAGS)
        assert message == f"error: {tmp_path / name}: No space left on device"
        assert load(tmp_path / "last.safetensors").image_size == 64
        assert not list(tmp_path.glob(".*"))
    assert run("train", data, "--out", tmp_path, "--resume") is None
    assert_same_run(tmp_path, unbroken)


def test_two_processes_agree_and_score_as_one(data, tmp_path, capsys):
    fixture = str(Path(__file__).with_name("version-1.safetensors"))
    settings = {"model": "ms-yolov3", "epochs": 2, "batch_size": 4, "lr": 1e-4, "weights": fixture}
    train_in_two_processes(data, tmp_path, **settings)
    assert not (tmp_path / "1").exists()
    assert run("eval", tmp_path / "0/last.safetensors", data, "--json") is None
    alone = json.loads(capsys.readouterr().out)
    assert alone["ap50"] > 0
    assert log(tmp_path / "0", "ap", "ap50")[-1] == pytest.approx(
        [alone["ap"], alone["ap50"]], abs=1e-4
    )


@pytest.mark.parametrize(("check_every", "stops_at"), [(50, 6), (2, 4)])
def test_a_loss_that_stays_non_finite_stops_the_run(
    data, tmp_path, monkeypatch, check_every, stops_at
):
    # An epoch has three steps, and its end is checked too.
    monkeypatch.setattr(trainer, "_CHECK_EVERY", check_every)
    monkeypatch.setattr(trainer, "_MAX_BAD_STEPS", 1)
    losses, good_steps = Yolox.losses, iter([1] * 3)

    def failing_late(model, *batch):
        factor = next(good_steps, torch.nan)
        return {name: loss * factor for name, loss in losses(model, *batch).items()}

    monkeypatch.setattr(Yolox, "losses", failing_late)
    assert f"no longer finite at step {stops_at}," in run("train", data, "--out", tmp_path, *FLAGS)
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path).values())


def test_a_timed_schedule_ends_in_time_on_a_made_up_clock(monkeypatch):
    now = [5.0]
    monkeypatch.setattr(pace.time, "monotonic", lambda: now[0])
    timed, seen = pace.Pace(None, 100, origin=0), [0]
    while timed.progress < 1:
        now[0] += 0.5
        timed.advance(0.5)
        seen.append(timed.progress)
        if timed.steps % 10 == 0 and timed.progress < 1 and timed.report_is_due():
            now[0] += 2
            timed.add_report(2)
    assert 95 <= now[0] + 2 <= 100
    assert 0 < np.diff(seen).min() < np.diff(seen).max() < 0.02
    assert timed.reporting_seconds <= 0.05 * 100 + 2


def test_a_timed_run_leaves_time_for_a_validation_that_is_slower_than_training(
    tmp_path, monkeypatch
):
    now = [0.0]

    def taking(seconds, method):
        def timed(model, images, *targets):
            now[0] += seconds * len(images)
            return method(model, images, *targets)

        return timed

    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(Yolox, "losses", taking(5, Yolox.losses))
    monkeypatch.setattr(Yolox, "detect", taking(8, Yolox.detect))
    write_scenes(tmp_path / "data", train=60, val=12)
    settings = {"model": "yolox-nano", "image_size": 448, "batch_size": 1, "workers": 0}
    result = train(tmp_path / "data", tmp_path / "run", minutes=3, **settings)
    assert 150 <= now[0] <= 180
    assert result.history[-1]["lr"] < result.settings.lr / 4


def test_the_rate_warms_up_and_then_falls():
    cosine, steps = Recipe(warm_up=0.2, final_lr=0.1), Recipe(warm_up=0, drops=(0.5, 0.75))
    assert [cosine.lr_factor(p) for p in (0.1, 0.2, 0.6, 1)] == pytest.approx([0.5, 1, 0.55, 0.1])
    assert [steps.lr_factor(p) for p in (0, 0.5, 0.9)] == pytest.approx([1, 0.1, 0.01])


def started(data, weights, model="saf-yolox-nano"):
    settings = Settings(model, image_size=64, seed=1, weights=str(weights))
    return starting_model(settings, open_dataset(data), starting_checkpoint(settings))


@pytest.mark.filterwarnings("ignore:Stride")
def test_weights_keep_their_classes_by_name_or_lose_only_the_class_outputs(
    unbroken, tmp_path, capsys
):
    path, saved = unbroken / "last.safetensors", weights(unbroken)
    scenes = {split: {"a": [("boat", 1, 1, 20, 20)]} for split in ("train", "val")}
    same = started(write_yolo(tmp_path / "same", scenes, ["boat", "cargo"]), path)
    assert (same.class_names, same.options) == (["cargo", "boat"], load(path).options)
    torch.testing.assert_close(dict(same.state_dict()), saved)
    other = started(write_yolo(tmp_path / "other", scenes, ["boat", "ship"]), path).state_dict()
    changed = {key for key in saved if not torch.equal(saved[key], other[key])}
    class_outputs = {key for key in saved if ".cls_pred." in key}
    assert {key for key in class_outputs if key.endswith("weight")} <= changed <= class_outputs
    assert "class outputs start afresh" in capsys.readouterr().err


def test_an_official_checkpoint_loads_and_a_booby_trapped_one_does_not(data, tmp_path):
    official = create_model("yolox-nano", 80).state_dict()
    torch.save({"model": official, "best_ap": np.float64(0.25)}, path := tmp_path / "yolox.pth")
    key = "head.stems.2.conv.weight"
    assert torch.equal(started(data, path).state_dict()[key], official[key])
    with pytest.raises(UserError, match="does not fit yolox-tiny"):
        started(data, path, "yolox-tiny")

    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    torch.save({"model": Trap()}, path)
    with pytest.raises(UserError, match="not safe"):
        started(data, path)
    assert not (tmp_path / "sprung").exists()


def test_a_newer_or_damaged_checkpoint_is_explained(unbroken, tmp_path):
    metadata = checkpoint.describe(load(unbroken / "last.safetensors")) | {"format_version": "2"}
    safetensors.torch.save_file(weights(unbroken), path := tmp_path / "a.safetensors", metadata)
    with pytest.raises(UserError, match=r"format version 2.*upgrade"):
        load(path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(UserError, match="not a whole safetensors file"):
        load(path)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--minutes=1"], "--epochs or --minutes, not both"),
        (["--lr=nan"], "--lr must be a number"),
        (["--device=cuda:99"], "--device must be cpu"),
        (["--set=enhance"], "--set takes option=value"),
        (["--set=rule=atss"], "rule must be one of"),
        (["--weights=gone.pth"], "gone.pth: no such weights file"),
    ],
)
def test_a_mistake_is_one_line_and_leaves_no_run(data, tmp_path, flags, message):
    error = run("train", data, "--out", tmp_path / "run", *FLAGS, *flags)
    assert message in error
    assert "\n" not in error
    assert not (tmp_path / "run").exists()
