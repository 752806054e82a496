"""Weights of the wrong kind are named for what they are, whatever the file is called."""

import io
import lzma
import zipfile

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch

from detectors import UserError, create_model, load
from detectors.training.settings import Settings
from detectors.training.start import starting_checkpoint
from tests.zoo.test_commands import VERSION_1
from tests.zoo.test_runs import RESUME_1


def pickled(content):
    torch.save(content, file := io.BytesIO())
    return file.getvalue()


def zipped(name, content):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(name, content)
    return file.getvalue()


FILES = {
    "an Ultralytics checkpoint": lambda: zipped(
        "best/data.pkl", b"\x80\x02}q\x00X\x05\0\0\0modelcultralytics.nn.tasks\nDetectionModel\n"
    ),
    "an ONNX file": lambda: onnx.helper.make_model(onnx.GraphProto(name="a")).SerializeToString(),
    "a run's resume.pt": lambda: lzma.decompress(RESUME_1.read_bytes()),
    "a Darknet file": lambda: np.array([0, 2, 0, 32013312, 0, 1], "<i4").tobytes(),
    "another model's safetensors file.*'a.b'": lambda: safetensors.torch.save(
        {"a.b": torch.ones(1)}
    ),
    "a whole pickled network": lambda: pickled(create_model("yolov3", 1, width=1 / 32)),
    "a Git LFS pointer": lambda: b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\n",
    "an HTML page": lambda: b"\n\n<!DOCTYPE html>\n<html lang='en'>",
    "a zip archive": lambda: zipped("best.safetensors", b""),
    "a text file": lambda: b"names: [ship]\n",
    "empty": bytes,
}


@pytest.mark.parametrize("kind", FILES)
def test_a_wrong_file_is_named(tmp_path, kind):
    (path := tmp_path / "best.pth").write_bytes(FILES[kind]())
    with pytest.raises(UserError, match=f"best.pth is {kind}"):
        load(path)
    with pytest.raises(UserError, match=f"best.pth is {kind}"):
        starting_checkpoint(Settings("yolox-nano", weights=path))


def test_another_models_tensors_a_folder_and_our_own_under_another_name(tmp_path):
    torch.save(torch.nn.Linear(1, 1).state_dict(), path := tmp_path / "best.pt")
    with pytest.raises(UserError, match="another model's PyTorch weights"):
        load(path)
    with pytest.raises(UserError, match="only YOLOX's are read"):
        starting_checkpoint(Settings("yolov3", weights=path))
    with pytest.raises(UserError, match="is a folder"):
        load(tmp_path)
    path.write_bytes(VERSION_1.read_bytes())
    assert load(path).name == "ms-yolov3"
