"""`replaystore view`."""

from pathlib import Path

import click

import replaystore as rs
from replaystore.cli._options import OUTPUT_FILE
from replaystore.cli._output import replacing
from replaystore.errors import InvalidValueError


@click.command("view")
@click.argument("store")
@click.option("--episode", type=click.IntRange(0), metavar="ID", help="The episode's id.  [default: the first]")
@click.option("--save", type=OUTPUT_FILE, help="Write the recording to this .rrd file, instead of opening the viewer.")
def command(store: str, episode: int | None, save: Path | None) -> None:
    """Play an episode in the Rerun viewer.

    \b
    Examples:
      replaystore view robot.zarr --episode 17
      replaystore view robot.zarr --episode 17 --save 17.rrd
    """
    if save is not None and save.suffix.lower() != ".rrd":
        raise click.BadParameter(f"{save} must end in .rrd, so that Rerun opens it.", param_hint="--save")
    from replaystore.report.rerun import play

    data = rs.open(store)
    if not len(data):
        raise InvalidValueError(f"{store} has no episodes to view yet.")
    episode = int(data.ids[0]) if episode is None else episode
    if save is None:
        play(data, episode)
        return
    with replacing(save) as scratch:
        play(data, episode, str(scratch))
    click.echo(f"Wrote episode {episode} to {save}. Open it with `rerun`.")
