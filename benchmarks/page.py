"""Writes the tables and the chart into docs/performance.md. Each table replaces the one between its markers."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

from benchmarks import tables
from benchmarks.goals import number

DOCS = Path(__file__).parents[1] / "docs"
PACKAGES = (
    "numpy",
    "numba",
    "zarr",
    "tensorstore",
    "cpprb",
    "stable-baselines3",
    "torchrl",
    "flashbax",
    "d3rlpy",
    "minari",
)


def machine():
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return (
        f"{os.cpu_count()} cores of an {processor[1] if processor else platform.machine()} with {memory:.0f} GiB, "
        f"{platform.system()}, Python {platform.python_version()}.\n"
        + ", ".join(f"{name} {version(name)}" for name in PACKAGES)
        + "."
    )


def chart(*results):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 5.2), layout="constrained")
    cases = list(tables.warm_cases(*results).items())[:4]
    for axes, (title, times) in zip(figure.subplots(2, 2).flat, cases, strict=True):
        rates = {name: 1e6 / times[name] for name in tables.CONTESTANTS if name in times and name != "floor"}
        names = sorted(rates, key=rates.get)
        colours = ["#2563eb" if name.startswith("replaystore") else "#b6bdc8" for name in names]
        bars = axes.barh(names, [rates[name] for name in names], color=colours)
        axes.bar_label(bars, [number(rates[name]) for name in names], padding=3, fontsize=9)
        axes.set(xticks=[], xlim=(0, 1.18 * max(rates.values())))
        axes.set_title(title, loc="left", fontweight="bold", fontsize=11)
        axes.spines[:].set_visible(False)
        axes.tick_params(length=0, labelsize=9)
    figure.suptitle(
        "Batches per second: replaystore from mapped files, the others from RAM (Minari from disk)", fontsize=11
    )
    figure.savefig(DOCS / "images" / "speed.png", dpi=100)


def _markdown(head, *rows):
    lines = [head, ["---", *["--:"] * (len(head) - 1)], *(map(number, row) for row in rows)]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


def _replace(name, content):
    before, rest = (DOCS / "performance.md").read_text().split(f"<!-- {name} -->")
    after = rest.split("<!-- end -->", 1)[1]
    (DOCS / "performance.md").write_text(f"{before}<!-- {name} -->\n{content}\n\n<!-- end -->{after}")


def write(results):
    """Rewrite each table whose sections are all in `results`."""
    _replace("machine", machine())
    for table, sections in tables.TABLES.items():
        if results.keys() >= set(sections):
            given = [results[section] for section in sections]
            _replace(table.__name__, _markdown(*table(*given)))
            if table is tables.warm:
                chart(*given)
