"""`replaystore report`."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

import click
from rich.filesize import decimal

from replaystore.cli._options import OUTPUT_FILE, open_stores, stores
from replaystore.cli._output import replacing


@click.command("report")
@stores()
@click.option("-o", "--output", type=OUTPUT_FILE, default="report.html", show_default=True, help="The page to write.")
@click.option(
    "--episodes",
    metavar="IDS",
    multiple=True,
    help="The ids of up to 12 episodes to show, such as 3,17,20-22.  "
    "[default: the best, median and worst, and some for the findings and tasks]",
)
@click.option("--json", "as_json", is_flag=True, help="Print the summary as JSON.")
def command(store: Sequence[str], output: Path, episodes: Sequence[str], as_json: bool) -> None:
    """Write one HTML page about a store: health checks, distributions and episodes that play.

    The page works offline, and can be sent to anyone. Several stores are shown as one, with the ids of rs.concat.

    \b
    Examples:
      replaystore report cheetah.zarr -o cheetah.html
      replaystore report cheetah.zarr --episodes 3,17
    """
    if output.suffix.lower() not in (".html", ".htm"):
        raise click.BadParameter(f"{output} must end in .html, so that a browser opens it.", param_hint="--output")
    ids = _parse_ids(",".join(episodes)) if episodes else None

    from replaystore.report.html.page import page

    data = open_stores(store)
    with replacing(output) as scratch:
        size = scratch.write_bytes(page(data, ids).encode(errors="replace"))
    click.echo(json.dumps({"report": str(output), "bytes": size}) if as_json else f"Wrote {output} ({decimal(size)}).")


def _parse_ids(text: str) -> list[int]:
    """
    >>> _parse_ids("3, 17 20-22")
    [3, 17, 20, 21, 22]
    """
    ids: list[int] = []
    for item in re.split(r"[\s,;]+", text.strip("[] ,;")):
        match = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", item)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not 0 < len(span) <= 1000:
            raise click.BadParameter(f"Expected ids such as 3,17,20-22, not {item!r}.", param_hint="--episodes")
        ids += span
    return ids
