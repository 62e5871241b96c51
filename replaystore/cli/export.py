"""`replaystore export`."""

import dataclasses
import json

import click

from replaystore.cli.convert import sections

FORMATS = ("minari", "d4rl", "diffusion_policy", "npz", "parquet", "csv")


@click.command("export")
@click.argument("store")
@click.argument("path")
@click.option("--format", type=click.Choice(FORMATS), help="Needed unless PATH ends in .hdf5, .npz, .parquet or .csv.")
@click.option("--split", metavar="NAME", help="Export only this split.")
@click.option("--json", "as_json", is_flag=True, help="Print the summary as JSON.")
def command(store: str, path: str, format: str | None, split: str | None, as_json: bool) -> None:
    """Write a store in another format, and say what that cannot hold.

    \b
    Examples:
      replaystore export hopper.zarr hopper.hdf5
      replaystore export hopper.zarr ~/.minari/datasets/hopper-v0 --format minari
    """
    import replaystore as rs

    data = rs.open(store)
    done = rs.export(data if split is None else data.split(split), path, format=format)
    lines = [str(done).partition("\n")[0], *sections({"Changed": done.changed, "Left out": done.left_out})]
    click.echo(json.dumps(dataclasses.asdict(done)) if as_json else "\n".join(lines))
