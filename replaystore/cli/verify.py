"""`replaystore verify`."""

import json
import shlex
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import click

import replaystore as rs
from replaystore._messages import counted
from replaystore.cli._options import scheduler, stores

if TYPE_CHECKING:
    from replaystore.transfer.verification import Verification

_MAX_LISTED = 20


@click.command("verify")
@stores()
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every damaged file and episode.")
@scheduler
def command(store: Sequence[str], as_json: bool) -> None:
    """Check every checksum, and name what is damaged.

    Reads all of STORE (a folder, zip or URL) and changes nothing. Exits with 1 if anything is damaged. Several
    stores are checked one by one, and --json then prints a list.
    """
    results = []
    for location in store:
        results.append(rs.verify(location))
        if not as_json:
            _show(results[-1])
    if as_json:
        plain = [result.to_dict() for result in results]
        click.echo(json.dumps(plain if len(plain) > 1 else plain[0], indent=2))
    if not all(result.ok for result in results):
        raise SystemExit(1)


def _show(result: "Verification") -> None:
    if result.ok:
        click.echo(f"{result.location} is intact: {counted(result.sound_episodes, 'episode')} checked.")
    else:
        click.echo("\n".join([f"{result.location} is damaged.", *describe_damage(result)]))
        if result.sound_episodes:
            rescue = f"replaystore copy --skip-damaged {shlex.quote(result.location)} NEW_STORE"
            click.echo(f"Rescue {counted(result.sound_episodes, 'sound episode')} with: {rescue}")


def describe_damage(result: "Verification") -> Iterator[str]:
    """Yield a line for each kind of damage, and for each damaged file."""
    files = list(result.damaged_files.items())
    ids = result.damaged_episodes
    yield from (f"  {key} {fault}" for key, fault in files[:_MAX_LISTED])
    if len(files) > _MAX_LISTED:
        yield f"  and {counted(len(files) - _MAX_LISTED, 'more file')}, which --json lists"
    if ids:
        more = f" and {len(ids) - _MAX_LISTED:,} more, which --json lists" if len(ids) > _MAX_LISTED else ""
        yield f"Damaged episodes, by id: {', '.join(map(str, ids[:_MAX_LISTED]))}{more}"
    if result.unnamed_episodes:
        yield f"Lost with their rows of the episode table, ids unknown: {counted(result.unnamed_episodes, 'episode')}"
    if result.damaged_statistics:
        yield f"Damaged saved statistics: {', '.join(map(ascii, result.damaged_statistics))}"
    if result.lost_deletions:
        yield (
            f"Warning: {counted(result.lost_deletions, 'deletion')} cannot be read, "
            "so a rescued copy holds up to that many deleted episodes again."
        )
    if result.lost_amendments:
        yield (
            f"Warning: {counted(result.lost_amendments, 'edit')} cannot be read, "
            "so a rescued copy holds up to that many episodes as they were before an update or a trim."
        )
