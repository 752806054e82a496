"""Imports Ultralytics, a peer of the tests and benchmarks, so that it touches nothing else."""

import atexit
import functools
import importlib
import os
import shutil
import tempfile
from pathlib import Path
from types import ModuleType
from unittest import mock

import numpy as np
import torch
from PIL import Image


@functools.cache
def import_ultralytics() -> ModuleType:
    """No telemetry, downloads, installs or settings in the home folder."""
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    # Even offline, it fetches this font as it opens a data set, unless a file has the name.
    (folder / "Ultralytics").mkdir()
    (folder / "Ultralytics" / "Arial.ttf").touch()
    os.environ.pop("ULTRALYTICS_API_KEY", None)
    os.environ.update(
        YOLO_OFFLINE="1",
        YOLO_AUTOINSTALL="false",
        YOLO_VERBOSE="false",
        YOLO_CONFIG_DIR=str(folder),
    )
    # The import replaces these for the whole process.
    with (
        mock.patch.object(Image, "open", Image.open),
        mock.patch.object(torch, "save", torch.save),
        np.printoptions(),
    ):
        return importlib.import_module("ultralytics")
