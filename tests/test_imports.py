import ast
import sys

import pytest

from tests.support import run_python
from tools.native import ROOT


def imported_by(package):
    names = set()
    for path in (ROOT / package).rglob("*.py"):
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


def test_importing_loads_nothing_that_takes_long():
    code = "import sys, fracconv; print({'torch._dynamo', 'triton', 'sympy'} & sys.modules.keys())"
    assert run_python(code).stdout == "set()\n"
