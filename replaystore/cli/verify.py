"""`replaystore verify`."""

import json
import shlex
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from replaystore._messages import counted
from replaystore.cli import _options

if TYPE_CHECKING:
    from replaystore.transfer.verification import Verification

_MOST_LISTED = 20


@click.command("verify")
@click.argument("store")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every damaged file and episode.")
@_options.scheduler
def command(store: str, as_json: bool) -> None:
    """Check every checksum, and name what is damaged.

    Reads all of STORE (a folder, zip or URL) and changes nothing. Exits with 1 if anything is damaged.
    """
    from replaystore.dataset import verify

    found = verify(store)
    if as_json:
        click.echo(json.dumps(found.to_dict(), indent=2))
    elif found.ok:
        click.echo(f"{found.location} is whole: {counted(found.sound_episodes, 'episode')} checked.")
    else:
        click.echo("\n".join([f"{found.location} is damaged.", *damage(found)]))
        if found.sound_episodes:
            rescue = f"replaystore copy --skip-damaged {shlex.quote(found.location)} NEW_STORE"
            click.echo(f"Rescue {counted(found.sound_episodes, 'sound episode')} with: {rescue}")
    if not found.ok:
        raise SystemExit(1)


def damage(found: "Verification") -> Iterator[str]:
    """A line for each finding."""
    files, ids = list(found.damaged_files.items()), found.damaged_episodes
    yield from (f"  {key} {fault}" for key, fault in files[:_MOST_LISTED])
    if len(files) > _MOST_LISTED:
        yield f"  and {counted(len(files) - _MOST_LISTED, 'more file')}, which --json lists"
    if ids:
        more = f" and {len(ids) - _MOST_LISTED:,} more, which --json lists" if len(ids) > _MOST_LISTED else ""
        yield f"Damaged episodes, by id: {', '.join(map(str, ids[:_MOST_LISTED]))}{more}"
    if found.unnamed_episodes:
        yield f"Lost with their rows of the episode table, ids unknown: {counted(found.unnamed_episodes, 'episode')}"
    if found.damaged_statistics:
        yield f"Damaged saved statistics: {', '.join(map(ascii, found.damaged_statistics))}"
    if found.lost_deletions:
        yield (
            f"Warning: {counted(found.lost_deletions, 'deletion')} cannot be read, "
            "so a rescued copy holds up to that many deleted episodes again."
        )
