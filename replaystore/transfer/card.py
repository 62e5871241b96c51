"""Write a dataset card: a README.md with the header that the Hugging Face Hub reads. The store's text is escaped."""

import json
import re
from collections.abc import Iterable, Sequence

from replaystore._messages import counted
from replaystore._progress import printable
from replaystore.schema import dtype_name
from replaystore.views.overview import METADATA_EPISODES, Overview, Spread, episode_shape, storage_label
from replaystore.views.view import View

# The Hub refuses a card whose licence is not on its list. Other licences are "other" in the header.
_LICENSES = (
    *("apache-2.0", "mit", "bsd-2-clause", "bsd-3-clause", "gpl-2.0", "gpl-3.0", "agpl-3.0", "lgpl-3.0", "mpl-2.0"),
    *("cc0-1.0", "cc-by-2.0", "cc-by-3.0", "cc-by-4.0", "cc-by-sa-3.0", "cc-by-sa-4.0", "cc-by-nd-4.0"),
    *("cc-by-nc-3.0", "cc-by-nc-4.0", "cc-by-nc-sa-4.0", "cc-by-nc-nd-4.0"),
    *("odbl", "odc-by", "pddl", "cdla-permissive-2.0", "cdla-sharing-1.0", "unlicense"),
)
_MAX_TASKS = 20


def card(view: View, location: str, stored_bytes: int | None) -> str:
    """The card of these episodes, for readers who find them at `location`."""
    facts = Overview(view)
    licence = (facts.license or "").strip()
    citation = (facts.citation or "").strip()
    summary = {
        "Environment": (facts.environment or "").strip(),
        "Licence": licence,
        "Episodes": f"{facts.episodes:,}, of which {facts.terminated:,} terminated",
        "Steps": f"{facts.steps:,}" + (f", at {facts.fps:g} a second" if facts.fps else ""),
        "Episode length": _format_spread(facts.lengths),
        "Return": _format_spread(facts.returns),
        "Size": _format_size(stored_bytes),
        "Fingerprint": view.fingerprint,
    }
    splits = [
        (name, f"{split.episodes:,}", f"{split.steps:,}", _format_spread(split.returns))
        for name, split in facts.splits.items()
        if split.episodes
    ]
    fields = [
        (
            name,
            episode_shape(field, " x "),
            dtype_name(field.dtype),
            storage_label(view, field),
            _format_size(facts.field_bytes(name)),
            _format_size(facts.decoded_bytes(name)),
        )
        for name, field in view.fields.items()
    ]
    rows = "An episode of T steps has T actions and T+1 observations."
    if facts.without_last_observation:
        rows += f" The last observation is missing from {counted(facts.without_last_observation, 'episode')}."
    selection = '.split("train")' if facts.splits["train"].episodes else ""
    loading = (
        f"import replaystore as rs\n\ndata = rs.open({json.dumps(location, ensure_ascii=False)})\n"
        f"batch = rs.Transitions(data{selection}, seed=0).sample(8)"
    )
    parts = [
        _header(licence),
        "# " + _escape(location.rpartition("/")[2]),
        "\n".join(_escape_line(line) for line in (facts.description or "").strip().splitlines()),
        _table(("", ""), [(label, value) for label, value in summary.items() if value]),
        "## Loading\n\nThis is a Zarr store of episodes, written by replaystore.",
        _code_block("python", loading),
        "## Fields\n\n" + rows,
        _table(("Field", "Shape", "Type", "Storage", "Stored", "Decoded"), fields),
        "## Splits",
        _table(("Split", "Episodes", "Steps", "Return"), splits),
        _tasks(facts),
        citation and "## Citation\n\n" + _code_block("bibtex" if citation.startswith("@") else "text", citation),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _tasks(facts: Overview) -> str:
    tasks = [(task, f"{count:,}") for task, count in facts.tasks.items()]
    if not tasks:
        return ""
    parts = ["## Tasks", _table(("Task", "Episodes"), tasks[:_MAX_TASKS])]
    if len(tasks) > _MAX_TASKS:
        parts.append(f"These are the {_MAX_TASKS} most common of {len(tasks):,} tasks.")
    if facts.episodes > METADATA_EPISODES:
        parts.append(f"Only the first {METADATA_EPISODES:,} episodes are counted.")
    return "\n\n".join(parts)


def _header(licence: str) -> str:
    """The YAML header. No text from the store is copied into it."""
    lines = ["task_categories:", "- reinforcement-learning", "tags:", "- replaystore", "- zarr", "viewer: false"]
    if licence:
        name = "-".join(licence.lower().split())
        lines.insert(0, f"license: {name if name in _LICENSES else 'other'}")
    return "\n".join(["---", *lines, "---"])


def _format_size(size: int | None) -> str:
    from rich.filesize import decimal

    return "" if size is None else decimal(size)


def _format_spread(spread: Spread | None) -> str:
    if spread is None:
        return ""
    low, mean, high = (f"{value:,.6g}" for value in (spread.min, spread.mean, spread.max))
    return low if low == high else f"{mean} on average, from {low} to {high}"


def _escape(text: str) -> str:
    r"""
    >>> print(_escape("<b>a|b</b>\n*c*"))
    \<b\>a\|b\</b\> \*c\*
    """
    return re.sub(r"[\\`*_\[\]<>|~$&#]", r"\\\g<0>", printable(" ".join(text.split())))


def _escape_line(text: str) -> str:
    """Escape a line of a paragraph, so that it cannot start a list or turn the line above into a heading."""
    return re.sub(r"^(\d+(?=[.)])|(?=[-+=:]))", r"\1\\", _escape(text))


def _code_block(language: str, text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return "\n".join([fence + language, *(printable(line.expandtabs(4)) for line in text.splitlines()), fence])


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [head, ["---"] * len(head), *([_escape(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
