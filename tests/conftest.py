"""The `device` fixture runs a test on every backend that this machine has."""

import contextlib
import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import fracconv
from fracconv import extensions
from tests import emulator

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("FRACCONV_TEST_EXAMPLES", "60")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

CPU = extensions.load("cpu").module
INSTRUCTION_SETS = CPU.instruction_sets() if CPU else []
BACKENDS = ["reference", *(f"cpu-{name}" for name in INSTRUCTION_SETS)]
BACKENDS += list(emulator.DEVICES) if CPU else []
BACKENDS += ["cuda"] if torch.cuda.is_available() else []


def pytest_addoption(parser):
    parser.addoption("--backends", default="", help="prefixes, such as cuda or cpu,emulated")
    parser.addoption("--first", type=int, help="run only this many of the chosen tests")
    parser.addoption("--no-cudnn", action="store_true", help="use torch's own GPU convolution")


def pytest_ignore_collect(collection_path, config):
    """The zoo's tests use no backend fixture, and need the detectors extra."""
    return (collection_path.name == "zoo" and bool(config.getoption("--backends"))) or None


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: left out unless -m slow is given")
    config.addinivalue_line("markers", "backends(*prefixes): run on these backends only")
    config.addinivalue_line(
        "markers", "once_per_kind: skip the lesser instruction sets and one emulator"
    )
    config.addinivalue_line("markers", "heavy: too slow or large for sanitizers and coverage")
    config.addinivalue_line("markers", "small: the set that runs under compute-sanitizer")
    config.addinivalue_line("markers", "xdist_group(name): never run two of these at once")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports leave so many lasting objects that each sweep of them takes half a second."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def runs_on_sm120(metafunc):
    """That GPU takes only the tests that name it, unless --backends does."""
    markers = metafunc.definition.iter_markers("backends")
    named = [name for marker in markers for name in marker.args]
    named += metafunc.config.getoption("--backends").split(",")
    return "emulated-sm120" in named


def pytest_generate_tests(metafunc):
    if "backend_name" not in metafunc.fixturenames:
        return
    names = BACKENDS
    if "emulated" in metafunc.fixturenames:
        names = [name for name in names if name in emulator.DEVICES]
    for marker in metafunc.definition.iter_markers("backends"):
        names = [name for name in names if name.startswith(marker.args)]
    if metafunc.definition.get_closest_marker("once_per_kind"):
        lesser = {"emulated-reversed", *(f"cpu-{name}" for name in INSTRUCTION_SETS[:-1])}
        names = [name for name in names if name not in lesser]
    if not runs_on_sm120(metafunc):
        names = [name for name in names if name != "emulated-sm120"]
    metafunc.parametrize("backend_name", names)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """With --backends, only the tests on those backends remain."""
    if option := config.getoption("--backends"):
        prefixes = tuple(option.split(","))
        items[:] = [
            item
            for item in items
            if hasattr(item, "callspec")
            and str(item.callspec.params.get("backend_name")).startswith(prefixes)
        ]
    items[:] = items[: config.getoption("--first")]


@contextlib.contextmanager
def instruction_set(name):
    before = CPU.instruction_set()
    CPU.set_instruction_set(name)
    yield
    CPU.set_instruction_set(before)


@contextlib.contextmanager
def strict_numerics(cudnn):
    """No TF32, and torch.empty filled with NaN, which poisons every output and scratch buffer."""
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = True  # Ultralytics turns it off.
    with torch.backends.cudnn.flags(enabled=cudnn, deterministic=True, allow_tf32=False):
        yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def device(backend_name, pytestconfig):
    device = torch.device("cuda" if backend_name == "cuda" else "cpu")
    if backend_name == "reference":
        backend = fracconv.use_reference()
    elif backend_name in emulator.DEVICES:
        backend = emulator.attached(backend_name)
    elif backend_name == "cuda":
        backend = contextlib.nullcontext()
    else:
        backend = instruction_set(backend_name.removeprefix("cpu-"))
    torch.manual_seed(0)
    with backend, strict_numerics(not pytestconfig.getoption("--no-cudnn")):
        assert fracconv.backend(device) == (
            "reference" if backend_name == "reference" else "native"
        )
        yield device


@pytest.fixture
def emulated(device):
    return emulator.module()
