"""A dataset card: a README.md with the header that the Hugging Face Hub reads. The store's own text stays text."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from replaystore._arrays import Array
from replaystore._progress import printable
from replaystore.views.view import View

# The Hub refuses a card whose licence is not on its list. Any but these is given in the text, under "other".
_LICENSES = (
    *("apache-2.0", "mit", "bsd-2-clause", "bsd-3-clause", "gpl-2.0", "gpl-3.0", "agpl-3.0", "lgpl-3.0", "mpl-2.0"),
    *("cc0-1.0", "cc-by-2.0", "cc-by-3.0", "cc-by-4.0", "cc-by-sa-3.0", "cc-by-sa-4.0", "cc-by-nd-4.0"),
    *("cc-by-nc-3.0", "cc-by-nc-4.0", "cc-by-nc-sa-4.0", "cc-by-nc-nd-4.0"),
    *("odbl", "odc-by", "pddl", "cdla-permissive-2.0", "cdla-sharing-1.0", "unlicense"),
)


def card(view: View, location: str, stored_bytes: int | None) -> str:
    """The card of these episodes, for readers who find them at `location`."""
    from rich.filesize import decimal

    attrs, spans, returns = view.attrs, view.spans, view.returns()
    description, licence, citation = (_text(attrs.get(key)) for key in ("description", "license", "citation"))
    env = attrs.get("env")
    facts = {
        "Environment": _text(env.get("id") if isinstance(env, dict) else env),
        "Licence": licence,
        "Episodes": f"{len(spans):,}, of which {int(spans.terminated.sum()):,} terminated",
        "Steps": f"{int(spans.steps.sum()):,}",
        "Episode length": _spread(spans.steps),
        "Return": _spread(returns),
        "Size": "" if stored_bytes is None else decimal(stored_bytes),
        "Fingerprint": view.fingerprint,
    }
    splits = [
        (name, f"{int(members.sum()):,}", f"{int(spans.steps[members].sum()):,}", _spread(returns[members]))
        for number, name in enumerate(view.split_names)
        if (members := spans.splits == number).any()
    ]
    fields = [
        (name, " x ".join(["T+1" if f.kind == "state" else "T", *map(str, f.shape)]), f.dtype.name, f.compression)
        for name, f in view.fields.items()
    ]
    chosen = '.split("train")' if (spans.splits == 0).any() else ""
    loading = (
        f"import replaystore as rs\n\ndata = rs.open({json.dumps(location, ensure_ascii=False)})\n"
        f"batch = rs.Transitions(data{chosen}, seed=0).sample(256)"
    )
    parts = [
        _header(licence),
        "# " + _inline(location.rpartition("/")[2]),
        "\n".join(_line(line) for line in description.splitlines()),
        _table(("", ""), [fact for fact in facts.items() if fact[1]]),
        "## Loading\n\nThis is a Zarr store of episodes, written by replaystore.",
        _fenced("python", loading),
        "## Fields\n\nAn episode of T steps has T actions and T+1 observations.",
        _table(("Field", "Shape", "Type", "Storage"), fields),
        "## Splits",
        _table(("Split", "Episodes", "Steps", "Return"), splits),
        citation and "## Citation\n\n" + _fenced("bibtex" if citation.startswith("@") else "text", citation),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _header(licence: str) -> str:
    """Only our own words go in here."""
    lines = ["task_categories:", "- reinforcement-learning", "tags:", "- replaystore", "- zarr", "viewer: false"]
    if licence:
        name = "-".join(licence.lower().split())
        lines.insert(0, f"license: {name if name in _LICENSES else 'other'}")
    return "\n".join(["---", *lines, "---"])


def _text(value: Any) -> str:
    return value.strip() if isinstance(value, str) else ""


def _spread(values: Array) -> str:
    finite = values[np.isfinite(values)]
    if not len(finite):
        return ""
    low, mean, high = (f"{value:,.6g}" for value in (finite.min(), (finite / len(finite)).sum(), finite.max()))
    return low if low == high else f"{mean} on average, from {low} to {high}"


def _inline(text: str) -> str:
    r"""
    >>> print(_inline("<b>a|b</b>\n*c*"))
    \<b\>a\|b\</b\> \*c\*
    """
    return re.sub(r"[\\`*_\[\]<>|~$&#]", r"\\\g<0>", printable(" ".join(text.split())))


def _line(text: str) -> str:
    """A line of a paragraph, which cannot start a list or turn the one above it into a heading."""
    return re.sub(r"^(\d+(?=[.)])|(?=[-+=:]))", r"\1\\", _inline(text))


def _fenced(language: str, text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return "\n".join([fence + language, *(printable(line.expandtabs(4)) for line in text.splitlines()), fence])


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [head, ["---"] * len(head), *([_inline(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
