"""`replaystore export`."""

import dataclasses
import json
from collections.abc import Sequence

import click

import replaystore as rs
from replaystore.cli._options import open_stores, stores
from replaystore.cli.convert import FormatOption, sections


@click.command("export")
@stores()
@click.argument("path")
@click.option("--format", cls=FormatOption, writable=True, help="Needed unless the ending of PATH implies one.")
@click.option("--split", metavar="NAME", help="Export only this split.")
@click.option("--fps", type=float, help="Steps a second, for LeRobot. By default the store's attribute 'fps'.")
@click.option("--json", "as_json", is_flag=True, help="Print the summary as JSON.")
def command(
    store: Sequence[str], path: str, format: str | None, split: str | None, fps: float | None, as_json: bool
) -> None:
    """Write a store in another format, and say what the format cannot hold. Several stores are written as one.

    \b
    Examples:
      replaystore export hopper.zarr hopper.hdf5
      replaystore export hopper.zarr ~/.minari/datasets/hopper-v0 --format minari
      replaystore export arm.zarr arm --format lerobot
    """
    data = open_stores(store)
    result = rs.export(data if split is None else data.split(split), path, format=format, fps=fps)
    lines = [str(result).partition("\n")[0], *sections({"Changed": result.changed, "Left out": result.left_out})]
    click.echo(json.dumps(dataclasses.asdict(result)) if as_json else "\n".join(lines))
