"""Render the report: one self-contained HTML page."""

import base64
import hashlib
import json
import math
from collections.abc import Sequence
from importlib import resources

import numpy as np
from rich.filesize import decimal

from replaystore import __version__, _progress
from replaystore._extras import require
from replaystore._messages import counted
from replaystore.dataset import Dataset, view_of
from replaystore.report import health
from replaystore.report.html import charts, distributions, episodes
from replaystore.schema import dtype_name
from replaystore.storage.sources.locations import is_url
from replaystore.views.joining import short_names
from replaystore.views.overview import Overview, episode_shape, storage_label
from replaystore.views.view import describe_stores

_MAX_CHECKED_BYTES = 500 << 20
_DEFAULT_FPS = 20  # for a dataset without an fps attribute


def page(data: Dataset, episode_ids: Sequence[int] | None = None) -> str:
    """A large dataset is sampled, and the page says so. The page names the store, but not the folders above it."""
    jinja2 = require("jinja2", "report")
    style = charts.style()
    view = view_of(data)
    facts = Overview(view)
    chosen = episodes.choose(data, facts.episode_returns, episode_ids)
    names = short_names(view.locations)  # a page is shared, so it does not give whole paths
    checked = health.check(data, max_bytes=_MAX_CHECKED_BYTES, path=names[0])
    with style, np.errstate(all="ignore"), _progress.task("Drawing", len(chosen) + 1) as advance:
        shown = []
        for label, episode in chosen:
            shown.append(episodes.draw(label, episode, len(chosen)))
            advance(1)
        summaries = distributions.episode_charts(view, facts.episode_returns)
        features = distributions.feature_histograms(view)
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
        "episode_shape": episode_shape,
        "dtype_name": dtype_name,
    }
    templates.filters["storage"] = lambda field: storage_label(view, field)
    templates.filters["bytes"] = lambda size: "" if size is None else decimal(size)
    templates.filters["as_text"] = lambda item: item if isinstance(item, str) else json.dumps(item, ensure_ascii=False)
    script = resources.files(__package__).joinpath("templates/player.js").read_text()
    addresses = [location if is_url(location) else name for location, name in zip(view.locations, names, strict=True)]
    html: str = templates.get_template("report.html").render(
        name=describe_stores(names),
        opening=f"concat({addresses!r})" if view.is_concat else f"open({addresses[0]!r})",
        facts=facts,
        view=view,
        health=checked,
        checks=health.CHECKS,
        splits=[view.split_names[split] for split in distributions.shown_splits(view)],
        charts=charts,
        fps=facts.fps or _DEFAULT_FPS,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        version=__version__,
        episodes=shown,
        summaries=summaries,
        features=features,
    )
    return html


def _number(value: float | None, digits: int = 4) -> str:
    if value is None or math.isnan(value):
        return "n/a"
    return f"{value:,.0f}" if 10 ** (digits - 1) <= abs(value) < 1e15 else f"{value:.{digits}g}"
