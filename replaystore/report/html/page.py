"""The report: one HTML page that needs nothing else."""

import base64
import hashlib
import math
from collections.abc import Sequence
from importlib import resources
from typing import Any

import numpy as np
from rich.filesize import decimal

from replaystore import __version__, _progress
from replaystore._extras import require
from replaystore._messages import counted
from replaystore.dataset import Dataset, view_of
from replaystore.report import health
from replaystore.report.html import charts, distributions, episodes
from replaystore.views.overview import overview

_CHECKED_BYTES = 500 << 20
_FPS = 20  # of a dataset that does not say


def page(data: Dataset, episode_ids: Sequence[int] | None = None) -> str:
    """Of a large dataset it reads a sample, and says so. It names the store, but not the folders above it."""
    jinja2, style = require("jinja2", "report"), charts.style()
    view, returns = view_of(data), view_of(data).returns()
    chosen = episodes.choose(data, returns, episode_ids)
    facts, checked = overview(view, scan=False), health.check(data, most_bytes=_CHECKED_BYTES)
    with style, np.errstate(all="ignore"), _progress.task("Drawing", len(chosen) + 1) as advance:
        drawn: dict[str, Any] = {"episodes": []}
        for label, episode in chosen:
            drawn["episodes"].append(episodes.shown(label, episode, len(chosen)))
            advance(1)
        drawn |= {"summaries": distributions.of_episodes(view, returns), "features": distributions.of_features(view)}
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "number": _number,
        "counted": counted,
        "bytes": lambda size: "" if size is None else decimal(size),
    }
    script = resources.files(__package__).joinpath("templates/player.js").read_text()
    name = facts.store.rstrip("/").rpartition("/")[2]
    html: str = templates.get_template("report.html").render(
        name=name,
        address=repr(facts.store if view.is_remote else name),
        facts=facts,
        health=checked,
        checks=health.CHECKS,
        splits=[view.split_names[split] for split in distributions.shown_splits(view)],
        colors=charts.COLORS,
        margins=(charts.LEFT, charts.RIGHT),
        fps=facts.fps or _FPS,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        version=__version__,
        **drawn,
    )
    return html


def _number(value: float | None, digits: int = 4) -> str:
    if value is None or math.isnan(value):
        return "n/a"
    return f"{value:,.0f}" if 10 ** (digits - 1) <= abs(value) < 1e15 else f"{value:.{digits}g}"
