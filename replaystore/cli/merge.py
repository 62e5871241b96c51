"""`replaystore merge`."""

import json
import warnings
from collections.abc import Sequence

import click

from replaystore._progress import printable
from replaystore.cli._options import scheduler


@click.command("merge")
@click.argument("stores", nargs=-1, required=True)
@click.argument("target")
@click.option(
    "--duplicates",
    type=click.Choice(["keep", "drop"]),
    default="keep",
    show_default=True,
    help="What to do with an episode that equals an earlier one in every field.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the summary as JSON.")
@scheduler
def command(stores: Sequence[str], target: str, duplicates: str, as_json: bool) -> None:
    """Join stores with the same fields into a new one.

    Episodes get new ids. They keep their splits, and their metadata says where each came from.

    \b
    Example:
      replaystore merge monday.zarr tuesday.zarr week.zarr
    """
    from replaystore.jobs.merging import MergeWarning, merge

    with warnings.catch_warnings(action="ignore", category=MergeWarning):
        data = merge(stores, target, duplicates=duplicates)
    merged = data.attrs["merged"]
    if as_json:
        click.echo(json.dumps({"store": target, "episodes": len(data), "steps": data.num_steps} | merged))
        return
    click.echo(f"Merged into {target}. Episodes: {len(data):,}. Steps: {data.num_steps:,}.")
    for warning in merged["warnings"]:
        click.echo("\n".join(map(printable, warning.split("\n"))))
