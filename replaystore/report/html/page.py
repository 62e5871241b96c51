"""Render the report: one self-contained HTML page."""

import base64
import hashlib
import json
import math
from collections.abc import Sequence
from importlib import resources
from typing import Any

import numpy as np
from rich.filesize import decimal

from replaystore import __version__, _progress
from replaystore._caller import warn
from replaystore._extras import require
from replaystore._messages import counted
from replaystore.dataset import Dataset, view_of
from replaystore.report import health
from replaystore.report.health.commands import quoted
from replaystore.report.html import cameras, charts, choosing, distributions, episodes, listing, plots
from replaystore.schema import dtype_name, is_encoded, is_text
from replaystore.storage.media.clips import frame_rate
from replaystore.storage.sources.locations import is_url
from replaystore.views.joining import short_names
from replaystore.views.overview import Overview, episode_shape, storage_label
from replaystore.views.view import View, describe_stores

_MAX_CHECKED_BYTES = 500 << 20
_MAX_PAGE_BYTES = 10_000_000
_PAGE_BYTES = 9_000_000  # the rest of 10 MB is for the markup around the cameras, and their first pictures
_MAX_BYTES_WITHOUT_CAMERAS = 7_000_000
_MAX_CAMERA_BYTES = 7_500_000
_DEFAULT_FPS = 20  # for a dataset without an fps attribute
_SCRIPTS = ("cameras.js", "player.js", "listing.js", "page.js")


def page(data: Dataset, episode_ids: Sequence[int] | None = None) -> str:
    """A large dataset is sampled, and the page says so. The page names the store, but not the folders above it."""
    view = view_of(data)
    template = _template(view)
    style = charts.style()
    facts = Overview(view)
    returns = facts.episode_returns
    fps = frame_rate(facts.fps or _DEFAULT_FPS)
    chosen = None if episode_ids is None else choosing.by_id(data, episode_ids)
    names = short_names(view.locations)  # a page is shared, so it does not give whole paths
    addresses = [location if is_url(location) else name for location, name in zip(view.locations, names, strict=True)]
    checked = health.check(data, max_bytes=_MAX_CHECKED_BYTES, paths=addresses)
    with style, np.errstate(all="ignore"), _progress.task("Drawing", 3) as advance:
        tasks = listing.tasks(view, returns)
        if chosen is None:
            chosen = choosing.by_interest(data, returns, checked.findings, tasks)
        rows = listing.rows(view, returns, checked.findings, [*chosen, *(task.positions[0] for task in tasks[:100])])
        context = {
            "name": describe_stores(names),
            "store_names": names,
            "stores": " ".join(map(quoted, addresses)),
            "opening": f"concat({addresses!r})" if view.is_concat else f"open({addresses[0]!r})",
            "extras": _extras(view),
            "facts": facts,
            "health": checked,
            "splits": [view.split_names[split] for split in distributions.shown_splits(view)],
            "fps": float(fps),
            "chosen": chosen,
            "tasks": tasks,
            "rows": {row.position: row for row in rows},
            "dots": listing.dots(view, returns, rows),
            "summaries": distributions.episode_charts(view, returns),
            "features": distributions.feature_histograms(view),
        }
        advance(1)
        views = {position: view_of(data[position : position + 1]) for position in chosen}
        for share in (1, 1 / 4):  # long numbers and names can make the usual limits too generous
            shown = {position: episodes.draw(own, share / len(views)) for position, own in views.items()}
            size = len(template.render(context, episodes=shown, cameras={}).encode(errors="replace"))
            if size <= _MAX_BYTES_WITHOUT_CAMERAS:
                break
        advance(1)
        wanted = {(k, field.name): (views[k], field) for k, episode in shown.items() for field in episode.cameras}
        drawn = cameras.draw(list(wanted.values()), fps, min(_PAGE_BYTES - size, _MAX_CAMERA_BYTES))
    html: str = template.render(context, episodes=shown, cameras=dict(zip(wanted, drawn, strict=True)))
    if (size := len(html.encode(errors="replace"))) > _MAX_PAGE_BYTES:
        warn(
            f"The page takes {decimal(size)}, more than the usual {decimal(_MAX_PAGE_BYTES)}: the store has very many "
            "fields or cameras, or a very long description. To make it smaller, show one episode with --episodes."
        )
    return html


def _template(view: View) -> Any:
    jinja2 = require("jinja2", "report")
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
        "markdown": _markdown,
        "storage": lambda field: storage_label(view, field),
        "bytes": lambda size: "" if size is None else decimal(size),
        "as_text": lambda item: item if isinstance(item, str) else json.dumps(item, ensure_ascii=False),
    }
    folder = resources.files(__package__).joinpath("templates")
    script = "".join(folder.joinpath(name).read_text(encoding="utf-8") for name in _SCRIPTS)
    templates.globals |= {
        "view": view,
        "checks": health.CHECKS,
        "colors": charts.COLORS,
        "plot_height": plots.HEIGHT,
        "max_episodes": choosing.MAX_EPISODES,
        "script": script,
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        "version": __version__,
    }
    return templates.get_template("report.html")


def _extras(view: View) -> list[str]:
    """Those that loading the dataset needs."""
    has_media = any(is_encoded(field) and not is_text(field) for field in view.fields.values())
    return [extra for extra, is_needed in (("video", has_media), ("remote", view.is_remote)) if is_needed]


def _markdown(text: str) -> str:
    """HTML with none of the text's own tags, no images, and links only to the web or to mail."""
    parser = require("markdown_it", "report").MarkdownIt("js-default", {"html": False}).disable("image")
    parser.validateLink = lambda url: url.lower().startswith(("https://", "http://", "mailto:"))
    html: str = parser.render(text)
    return html


def _number(value: float | None, digits: int = 4) -> str:
    if value is None or math.isnan(value):
        return "n/a"
    return f"{value:,.0f}" if 10 ** (digits - 1) <= abs(value) < 1e15 else f"{value:.{digits}g}"
