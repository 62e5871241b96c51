"""`replaystore demo`."""

import tempfile
from pathlib import Path

import click

from replaystore.cli._options import store_folder


@click.command("demo")
@click.option("--episodes", type=click.IntRange(10), default=100, show_default=True, help="How many to record.")
@click.option("--keep", type=click.Path(), callback=store_folder, help="Write the store here, and leave it.")
def command(episodes: int, keep: Path | None) -> None:
    """Record, sample and fit a dynamics model, in under a minute."""
    from replaystore.cli._demo import run_demo

    with tempfile.TemporaryDirectory(prefix="replaystore-demo-") as folder:
        for line in run_demo(keep or Path(folder, "pendulum.zarr"), episodes):
            click.echo(line)
