"""`replaystore view`."""

from collections.abc import Sequence
from pathlib import Path

import click

from replaystore.cli._options import OUTPUT_FILE, open_stores, stores
from replaystore.cli._output import replacing
from replaystore.errors import InvalidValueError


@click.command("view")
@stores()
@click.option("--episode", type=click.IntRange(0), metavar="ID", help="The episode's id.  [default: the first]")
@click.option("--save", type=OUTPUT_FILE, help="Write the recording to this .rrd file, instead of opening the viewer.")
def command(store: Sequence[str], episode: int | None, save: Path | None) -> None:
    """Play an episode in the Rerun viewer. With several stores, ids are those of rs.concat.

    Each field is an entity of its own name, in full: frames, depth, text, time series, or a tensor if a row has over 64
    numbers. The timelines are step and, if the store has an fps, time.

    \b
    Examples:
      replaystore view robot.zarr --episode 17
      replaystore view robot.zarr --episode 17 --save 17.rrd
    """
    if save is not None and save.suffix.lower() != ".rrd":
        raise click.BadParameter(f"{save} must end in .rrd, so that Rerun opens it.", param_hint="--save")
    from replaystore.report.rerun import play

    data = open_stores(store)
    if not len(data):
        raise InvalidValueError(f"{' + '.join(store)} has no episodes to view yet.")
    episode = int(data.ids[0]) if episode is None else episode
    if save is None:
        play(data, episode)
        return
    with replacing(save) as scratch:
        play(data, episode, str(scratch))
    click.echo(f"Wrote episode {episode} to {save}. Open it with `rerun`.")
