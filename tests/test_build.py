import shutil
import subprocess
import sys
import zipfile

import pytest

from tools import native
from tools.toolchain import Cuda, Missing, find_cuda


@pytest.fixture
def older_nvcc(monkeypatch):
    monkeypatch.setattr(Cuda, "ask", lambda *_: "sm_70\nsm_75\nsm_80\nsm_86\nsm_89\nsm_90\n")
    return Cuda("nvcc")


@pytest.mark.parametrize(
    ("requested", "expected"),
    [
        ("", "sm_75 sm_80 sm_86 sm_89 sm_90 compute_90"),
        ("8.6", "sm_86"),
        ("7.0 8.0;9.0a+PTX;12.0", "sm_80 sm_90 compute_90"),
    ],
)
def test_the_architectures_are_those_asked_for_that_nvcc_knows(
    older_nvcc, monkeypatch, requested, expected
):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", requested)
    assert older_nvcc.architectures() == expected.split()


@pytest.mark.parametrize("requested", ["Ampere", "6.1"])
def test_an_unusable_list_is_refused(older_nvcc, monkeypatch, requested):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", requested)
    with pytest.raises(ValueError, match=requested):
        older_nvcc.architectures()


def test_compilers_that_cannot_build_the_kernels_are_passed_over(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("CXX", "false")
    assert native.build(tmp_path, tmp_path) == []
    assert "false cannot compile C++20" in capsys.readouterr().err

    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").write_text("#!/bin/sh\necho 'Allowed values: c++14, c++17'")
    (tmp_path / "bin/nvcc").chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.delenv("FRACCONV_BUILD_CUDA", raising=False)
    with pytest.raises(Missing, match="older than CUDA 12"):
        find_cuda()


def test_a_compile_error_is_not_swallowed(tmp_path):
    (tmp_path / "broken.cpp").write_text("int broken(")
    library = native.Library(tmp_path / "build folder", ["c++"])
    library.add_cxx([tmp_path / "broken.cpp"], [])
    with pytest.raises(subprocess.CalledProcessError):
        library.link(tmp_path / "broken.so")


def test_without_a_compiler_the_wheel_holds_the_fallback(tmp_path, monkeypatch):
    sources = tmp_path / "a folder"
    shutil.copytree(
        native.ROOT,
        sources,
        ignore=shutil.ignore_patterns(".*", "build", "results", "*.so", "tests"),
    )
    monkeypatch.setenv("CXX", "no-such-compiler")
    command = [
        sys.executable,
        "-c",
        "import setuptools.build_meta as backend; backend.build_wheel('dist')",
    ]
    result = subprocess.run(command, cwd=sources, capture_output=True, text=True, check=True)
    assert "no C++ compiler found" in result.stderr
    (wheel,) = (sources / "dist").glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {"fracconv/reference/conv.py", "fracconv/py.typed", "detectors/models/yolox.py"} <= set(
        names
    )
    assert not any(name.endswith(".so") or name.startswith("tools") for name in names)
