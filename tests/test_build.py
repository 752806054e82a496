import shutil
import subprocess
import sys
import zipfile

import pytest

from tools import native, toolchain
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
        ("Volta;Ampere", "sm_80 sm_86 compute_86"),
    ],
)
def test_the_architectures_are_those_asked_for_that_nvcc_knows(
    older_nvcc, monkeypatch, requested, expected
):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", requested)
    assert older_nvcc.architectures() == expected.split()


@pytest.mark.parametrize(
    ("line", "wanted", "expected"),
    [
        ("", "sm_75 sm_120", "sm_75 sm_120"),
        ("// Architectures: sm_90a", "sm_75 sm_120", "sm_90a"),
        ("// Architectures: from sm_80", "sm_75 sm_120 compute_120", "sm_120 compute_120"),
        ("// Architectures: from sm_80", "sm_75", "compute_80"),
    ],
)
def test_a_kernel_file_can_name_its_architectures(tmp_path, line, wanted, expected):
    (tmp_path / "kernel.cu").write_text(f"// A kernel.\n{line}\n#include <cuda_runtime.h>\n")
    assert native.architectures_of(tmp_path / "kernel.cu", wanted.split()) == expected.split()


@pytest.fixture
def no_toolkit(monkeypatch, tmp_path):
    """No nvcc is in sight, and the CPU module takes no time to build."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.setattr(toolchain, "SYSTEM_NVCC", "no-such-nvcc")
    for name in ("CUDA_HOME", "FRACCONV_BUILD_CUDA"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(native, "ROOT", tmp_path)
    monkeypatch.setattr(native, "find_cxx", lambda: ["c++"])
    monkeypatch.setattr(native, "build_cpu", lambda *_: "the CPU module")
    (tmp_path / "build").mkdir()


def fake_nvcc(folder, standard="c++20", error=None):
    (folder / "bin").mkdir(parents=True)
    compiling = f"echo '{error}' >&2; exit 1" if error else "echo sm_70 sm_80"
    script = f'#!/bin/sh\nif [ "$1" = --help ]; then echo {standard}; else {compiling}; fi'
    (folder / "bin/nvcc").write_text(script)
    (folder / "bin/nvcc").chmod(0o755)
    return Cuda(str(folder / "bin/nvcc"))


@pytest.mark.parametrize("requested", ["7.0", "Pascal", "sm_80", "13.9"])
def test_an_unusable_list_does_not_cost_the_cpu_kernels(
    no_toolkit, monkeypatch, tmp_path, capsys, requested
):
    fake_nvcc(tmp_path / "nvidia/cu13")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", requested)
    assert native.build(tmp_path, tmp_path) == ["the CPU module"]
    assert f"TORCH_CUDA_ARCH_LIST holds ['{requested}']" in capsys.readouterr().err


def test_a_strict_build_fails_without_nvcc_unless_told_to_skip_it(no_toolkit, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["native", "--strict"])
    with pytest.raises(SystemExit, match="no nvcc found"):
        native.main()
    monkeypatch.setenv("FRACCONV_BUILD_CUDA", "0")
    native.main()


@pytest.mark.parametrize(
    ("fault", "message"),
    [({"standard": "c++17"}, "older than CUDA 12"), ({"error": "GCC too new"}, "GCC too new")],
)
def test_an_nvcc_that_does_not_work_gives_way_to_the_wheels(
    no_toolkit, monkeypatch, tmp_path, capsys, fault, message
):
    fake_nvcc(tmp_path / "toolkit", **fault)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "toolkit"))
    with pytest.raises(Missing, match=message):
        find_cuda()
    from_wheel = fake_nvcc(tmp_path / "nvidia/cu13")
    assert find_cuda() == from_wheel
    assert message in capsys.readouterr().err


def test_a_compiler_without_cxx20_is_passed_over(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("CXX", "false")
    assert native.build(tmp_path, tmp_path) == []
    assert "false cannot compile C++20" in capsys.readouterr().err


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
    expected = {"fracconv/reference/conv.py", "fracconv/py.typed", "detectors/models/detector.py"}
    assert expected <= set(names)
    assert not any(name.endswith(".so") or name.startswith("tools") for name in names)
