"""Tells by its content what a file given as weights is, without running anything in it."""

import contextlib
import re
import zipfile
from collections.abc import Collection
from pathlib import Path

from detectors.errors import UserError

# By a file's first bytes; the first match counts. One word names a kind that we can read.
_BEGINNINGS = {
    rb".{4}\0{4}\{": "safetensors",
    rb"PK\x03\x04|\x80[\x02-\x05]": "torch",
    rb"\0{4}[\x01\x02]\0{3}": "darknet",
    rb"\x08.[\x12\x3a]": "an ONNX file; give the weights that it was exported from",
    rb"version https://git-lfs": "a Git LFS pointer; `git lfs pull` fetches the file itself",
    rb"(?i).{0,200}<(!doctype html|html)": "an HTML page; download the file, not the page about it",
    rb"\x89HDF": "an HDF5 file, as Keras writes",
    rb"\xff\xd8\xff|\x89PNG|II[*+]\0|MM\0[*+]": "a picture, not weights",
    rb"[^\0-\x08]+\Z": "a text file, not weights",
    rb"\Z": "empty",
    rb"": "no weights file of any kind that is known here",
}
# By what a torch file's pickle names.
_PICKLES = {
    b"ultralytics.nn.": "an Ultralytics checkpoint, which only Ultralytics can run; to compare "
    "with it, give eval the predictions.json of its val(save_json=True)",
    b"models.yolo\n": "a YOLOv5 or YOLOv7 checkpoint, which only its own repository can run",
    b"last_report_seconds": "a run's resume.pt; its weights are best.safetensors, beside it",
    b"__torch__": "a TorchScript program",
    b"detectors.models.": "a whole pickled network; open it with torch.load",
    b"": "torch",
}
_NAMES = {
    "torch": "a PyTorch file, and of those only YOLOX's are read, for YOLOX and SAF-YOLOX",
    "darknet": "a Darknet file, which only train --weights takes, for a YOLOv3 model",
}


def kind_of(path: Path, wanted: Collection[str]) -> str:
    """One of `wanted`, which are among "safetensors", "torch" and "darknet", or else an error."""
    if not path.is_file():
        cause = "a folder; name a weights file, such as a run's best.safetensors"
        raise UserError(f"{path} is {cause}" if path.is_dir() else f"{path}: no such weights file")
    with path.open("rb") as file:
        head = file.read(512)
    kind = next(name for start, name in _BEGINNINGS.items() if re.match(start, head, re.DOTALL))
    if kind == "torch":
        # A damaged archive, or torch's older format, is left for torch to judge.
        with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            kind = "a zip archive; unpack it first"
            for name in (name for name in archive.namelist() if name.endswith("/data.pkl")):
                pickle = archive.open(name).read(2**24)
                kind = next(what for sign, what in _PICKLES.items() if sign in pickle)
    if kind not in wanted:
        raise UserError(f"{path} is {_NAMES.get(kind, kind)}")
    return kind
