"""`replaystore log`."""

import json

import click

from replaystore.cli._output import console, table


@click.command("log")
@click.argument("store")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(store: str, as_json: bool) -> None:
    """List a store's versions, and what each did.

    rs.open(STORE, version=N) opens one. A ring buffer has only those since it last evicted an episode.
    """
    from replaystore.storage.log import changes
    from replaystore.storage.snapshot import Snapshot
    from replaystore.storage.sources.locations import open_source

    listed = changes(Snapshot.open(open_source(store)))
    if as_json:
        click.echo(json.dumps([change._asdict() for change in listed], indent=2))
        return
    rows = []
    for change in listed:
        versions = str(change.first) if change.first == change.last else f"{change.first}-{change.last}"
        more = ", ..." if change.episodes > len(change.ids) else ""
        rows.append((versions, change.what, ", ".join(map(str, change.ids)) + more))
    console().print(table(["version", "change", "ids"], [], rows))
