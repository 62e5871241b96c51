"""A command's output: tables and files. Text from a store is never interpreted as markup or as control codes."""

import math
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from replaystore._progress import printable


class _Unpadded(Console):
    """Rich pads each row of a table to the longest, so one long text would add hundreds of spaces to every line."""

    def print(self, *objects: Any, **options: Any) -> None:
        with self.capture() as captured:
            super().print(*objects, **options)
        self.file.write("\n".join(line.rstrip(" ") for line in captured.get().split("\n")))
        self.file.flush()


def console() -> Console:
    """Standard output. Into a pipe or a file, lines are not wrapped to fit a screen."""
    screen = _Unpadded(markup=False, emoji=False, highlight=False)
    if not screen.is_terminal:
        screen.width = 10_000
    return screen


def text(value: str, style: str = "") -> Text:
    r"""
    >>> print(text("[red]a\x1b[2J"))
    [red]a\x1b[2J
    """
    return Text(printable(value), style)


def table(left: Sequence[str], right: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> Table:
    """Columns of words under the headings `left`, then columns of numbers under `right`."""
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in left:
        result.add_column(text(heading), overflow="fold")
    for heading in right:
        result.add_column(text(heading), justify="right", overflow="fold")
    for row in rows:
        result.add_row(*(text(cell) if isinstance(cell, str) else cell for cell in row))
    return result


def number(value: float | None) -> str:
    """
    >>> [number(value) for value in (None, 3.0, 0.123456, -12345.678, 1e-9)]
    ['-', '3', '0.1235', '-12,346', '1e-09']
    """
    if value is None or math.isnan(value):
        return "-"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and move it to `path` on success. Unlike `storage.store.staged`, this overwrites."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".replaystore-") as folder:
        yield Path(folder, path.name)
        os.replace(Path(folder, path.name), path)
