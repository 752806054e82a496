import re

import pytest

from tools.native import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SAMPLES = {
    f"{page.name}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S))
}


@pytest.mark.parametrize("name", SAMPLES)
def test_the_samples_run_and_their_assertions_hold(name):
    assert "assert" in SAMPLES[name]
    exec(SAMPLES[name], {})
