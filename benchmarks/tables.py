"""`python -m benchmarks.tables` rewrites the docs' tables from the measurements that are kept.

A page marks a table with `<!-- table: NAME -->` above it and `<!-- end of table -->` below. Its
text is the Jinja template benchmarks/templates/NAME.md, where `result("FILE")` is the content of
benchmarks/results/FILE.json. The filter `ratio` writes 2.1724 as 2.17x, `digits(n)` keeps n
significant digits, and `geomean` is the geometric mean.
"""

import json
import math
import re
import statistics
from pathlib import Path

import jinja2

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "benchmarks" / "results"
OPENING, CLOSING = "<!-- table: ", "<!-- end of table -->"


def digits(value: float, count: int = 3) -> str:
    rounded = float(f"{value:.{count}g}")
    decimals = count - 1 - math.floor(math.log10(abs(rounded))) if rounded else 0
    return f"{rounded:,.{max(decimals, 0)}f}"


def ratio(value: float) -> str:
    return f"{value:.2f}x" if value < 10 else f"{digits(value)}x"


def pages(root: Path = ROOT) -> list[Path]:
    return [root / "README.md", *sorted((root / "docs").glob("*.md"))]


def refreshed(page: Path, root: Path = ROOT) -> str:
    """The page's text, with each marked table as the measurements give it."""
    folder = root / "benchmarks"
    jinja = jinja2.Environment(
        loader=jinja2.FileSystemLoader(folder / "templates"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    jinja.filters |= {"digits": digits, "ratio": ratio, "geomean": statistics.geometric_mean}
    jinja.globals["result"] = lambda name: json.loads(
        (folder / "results" / f"{name}.json").read_text("utf-8")
    )

    def table(match: re.Match[str]) -> str:
        text = jinja.get_template(f"{match[1]}.md").render().strip()
        return f"{OPENING}{match[1]} -->\n\n{text}\n\n{CLOSING}"

    before = page.read_text("utf-8")
    after, count = re.subn(rf"{OPENING}(\S+) -->.*?{CLOSING}", table, before, flags=re.DOTALL)
    if count != before.count(OPENING):
        raise ValueError(f"{page.name}: each `{OPENING}NAME -->` needs its own `{CLOSING}`")
    return after


def main() -> None:
    for page in pages():
        if (text := refreshed(page)) != page.read_text("utf-8"):
            page.write_text(text, encoding="utf-8")
            print(f"Rewrote {page.relative_to(ROOT)}")


if __name__ == "__main__":
    main()
