import ast
import sys

import pytest

import fracconv
from tests.support import run_python
from tools.native import ROOT


def imported_by(package):
    """Apart from the adapter for Ultralytics, which nothing else imports."""
    names, adapter = set(), ROOT / "fracconv/integrations/ultralytics"
    for path in {*(ROOT / package).rglob("*.py")} - {*adapter.glob("*.py")}:
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                names.add(node.module)
    return {name.partition(".")[0] for name in names} - sys.stdlib_module_names - {package}


def test_the_operators_need_torch_alone():
    assert imported_by("fracconv") == {"torch"}


@pytest.mark.parametrize("index", range(3))
def test_imports_run_one_way(index):
    layers = ["detectors", "examples", "benchmarks", "tests"]
    assert not imported_by(layers[index]) & {*layers[index + 1 :], "tools"}


@pytest.mark.parametrize("package", ["detectors", "examples"])
def test_only_the_public_names_are_used_by(package):
    used = set()
    for path in (ROOT / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                used |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                used |= {f"{node.module}.{alias.name}" for alias in node.names}
            elif isinstance(node, ast.Attribute):
                used.add(ast.unparse(node))
    ours = {name.split(".")[1] for name in used if name.startswith("fracconv.")}
    assert ours
    assert ours <= {*fracconv.__all__, "__version__"}


def test_importing_loads_nothing_that_takes_long_and_installs_no_import_hook():
    code = (
        "import sys, torch; finders = list(sys.meta_path); import fracconv\n"
        "print({'torch._dynamo', 'triton', 'sympy', 'ultralytics'} & sys.modules.keys(),"
        "sys.meta_path == finders)"
    )
    assert run_python(code).stdout == "set() True\n"
