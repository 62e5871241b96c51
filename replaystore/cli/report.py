"""`replaystore report`."""

import json
from collections.abc import Sequence
from pathlib import Path

import click
from rich.filesize import decimal

from replaystore.cli._options import OUTPUT_FILE, open_stores, parse_ids, stores
from replaystore.cli._output import replacing


@click.command("report")
@stores()
@click.option("-o", "--output", type=OUTPUT_FILE, default="report.html", show_default=True, help="The page to write.")
@click.option(
    "--episodes",
    metavar="IDS",
    type=parse_ids,
    multiple=True,
    help="The ids of up to 12 episodes to show, such as 3,17,20-22.  "
    "[default: the best, median and worst, and some for the findings and tasks]",
)
@click.option("--json", "as_json", is_flag=True, help="Print the summary as JSON.")
def command(store: Sequence[str], output: Path, episodes: Sequence[list[int]], as_json: bool) -> None:
    """Write one HTML page about a store: health checks, distributions and episodes that play.

    The page works offline, and can be sent to anyone. Several stores are shown as one, with the ids of rs.concat.
    To stay under 10 MB it samples a large store, and says where. An episode that is shown alone gets the most detail.
    report.html#episode-17 opens at that episode, if it is shown.

    \b
    Examples:
      replaystore report cheetah.zarr -o cheetah.html
      replaystore report cheetah.zarr --episodes 3,17
    """
    if output.suffix.lower() not in (".html", ".htm"):
        raise click.BadParameter(f"{output} must end in .html, so that a browser opens it.", param_hint="--output")
    ids = [episode_id for given in episodes for episode_id in given] or None

    from replaystore.report.html.page import page

    data = open_stores(store)
    with replacing(output) as scratch:
        size = scratch.write_bytes(page(data, ids).encode(errors="replace"))
    click.echo(json.dumps({"report": str(output), "bytes": size}) if as_json else f"Wrote {output} ({decimal(size)}).")
