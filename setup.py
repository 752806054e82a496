"""Hands the native modules to tools/native.py. Everything else is in pyproject.toml."""

import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).resolve().parent))
from tools import native


class BuildNative(build_ext):
    def run(self) -> None:
        if self.inplace or self.editable_mode:
            native.build(native.ROOT / "build", native.ROOT / "fracconv")
        else:
            native.build(
                Path(self.build_temp).resolve(), Path(self.build_lib).resolve() / "fracconv"
            )


# The placeholder makes setuptools run the command, and tag the wheel for this platform.
setup(
    ext_modules=[Extension("fracconv._cpu", [], optional=True)], cmdclass={"build_ext": BuildNative}
)
