"""Which implementation runs, and what users are told when it is not the fast one."""

import shutil
import threading

import pytest
import torch

import fracconv
from fracconv import extensions
from fracconv.__main__ import describe
from tests.support import run_python
from tools.native import SUFFIX

TWO_CALLS = """
import torch, fracconv
x = torch.ones(1, 1, 2, 2, requires_grad=True)
fracconv.simam(x), fracconv.frac_conv2d(x, x, field=2)
torch.ops.fracconv.simam(x, 0.1)[0].sum().backward()
print(fracconv.backend("cpu"), round(x.grad[0, 0, 0, 0].item(), 4))
"""
ON_THE_FALLBACK = "reference 0.6225\n"  # A flat plane is scaled by sigmoid(1/2).


@pytest.fixture
def unbuilt(tmp_path):
    shutil.copytree(extensions.FOLDER, tmp_path / "fracconv", ignore=shutil.ignore_patterns("*.so"))
    return tmp_path


def test_the_kernels_are_built():
    assert extensions.problem("cpu", None) is None
    assert describe()["instruction set"].startswith(
        extensions.load("cpu").module.instruction_sets()[-1]
    )


def test_use_reference_nests_and_holds_for_its_own_thread_only():
    seen = []
    with fracconv.use_reference():
        with fracconv.use_reference():
            pass
        other = threading.Thread(target=lambda: seen.append(fracconv.backend("cpu")))
        other.start()
        other.join()
        seen.append(fracconv.backend("cpu"))
    assert [*seen, fracconv.backend("cpu")] == ["native", "reference", "native"]


@pytest.mark.filterwarnings("error")
def test_other_devices_take_the_reference_quietly():
    assert fracconv.backend("mps") == "reference"
    assert fracconv.simam(torch.empty(1, 2, 3, 3, device="meta")).is_meta


def test_without_kernels_it_warns_once_with_the_cure(unbuilt):
    checkout = str(extensions.FOLDER.parent)
    hide = f"import sys; sys.path[:] = [entry for entry in sys.path if entry != {checkout!r}]"
    result = run_python(hide + TWO_CALLS, unbuilt, FRACCONV_BACKEND="", PYTHONWARNINGS="always")
    assert result.stdout == ON_THE_FALLBACK
    assert result.stderr.count("not built; install a C++ compiler") == 1


def test_a_module_that_will_not_load_is_an_error_when_native_is_demanded(unbuilt):
    (unbuilt / "fracconv" / f"_cpu{SUFFIX}").write_text("not a library")
    error = run_python(TWO_CALLS, unbuilt, FRACCONV_BACKEND="native").stderr.splitlines()[-1]
    assert error.startswith(
        "RuntimeError: FRACCONV_BACKEND=native, but fracconv._cpu is built but will not load"
    )
    assert "reinstall" in error


def test_a_source_folder_that_hides_the_installed_copy(unbuilt):
    result = run_python(
        TWO_CALLS, unbuilt, FRACCONV_BACKEND="", PYTHONPATH=str(extensions.FOLDER.parent)
    )
    assert f"hides the installed copy in {extensions.FOLDER}" in result.stderr


def test_asking_for_the_reference_is_quiet(unbuilt):
    result = run_python(TWO_CALLS, unbuilt, FRACCONV_BACKEND="reference")
    assert (result.stdout, result.stderr) == (ON_THE_FALLBACK, "")


def test_the_environment_is_checked():
    show = "from fracconv.__main__ import describe; print(describe()['instruction set'])"
    assert run_python(show, FRACCONV_CPU_ISA="baseline").stdout.startswith("baseline")
    assert "FRACCONV_CPU_ISA must be one of" in run_python(show, FRACCONV_CPU_ISA="mmx").stderr
    assert "FRACCONV_BACKEND must be" in run_python(show, FRACCONV_BACKEND="fast").stderr


def test_a_gpu_that_the_build_does_not_cover(monkeypatch):
    class Module:
        architectures = "sm_90"
        device_error = staticmethod(lambda index: "no kernel image is available")

    monkeypatch.setattr(extensions, "load", lambda _: extensions.Extension(Module))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 6))
    message = extensions.problem.__wrapped__("cuda", 0)
    assert all(part in message for part in ("sm_90", "no kernel image", "TORCH_CUDA_ARCH_LIST=8.6"))
