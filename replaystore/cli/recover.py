"""`replaystore recover`."""

import json

import click

from replaystore._messages import counted


@click.command("recover")
@click.argument("store")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(store: str, as_json: bool) -> None:
    """Store the takes that a crash cut off.

    Commits what background recordings left beside STORE, and leaves alone those that are still running. A take that
    was not finished is stored as truncated, with "recovered" in its metadata. Exits with 1 if a take cannot be read.
    """
    from replaystore.dataset import core_of, reopen
    from replaystore.dataset.takes import count_abandoned_takes

    with reopen(store) as writer:
        opened = core_of(writer).store
        found = count_abandoned_takes(opened.folder.location, opened.root)
        ids = writer.recover()
        left = count_abandoned_takes(opened.folder.location, opened.root)
    if as_json:
        click.echo(json.dumps({"ids": ids, "left": left}))
    elif ids:
        click.echo(f"Recovered {counted(len(ids), 'take')}, by id: {', '.join(map(str, ids))}")
    else:
        click.echo("No take was recovered." if found else "There is no take to recover.")
    if left:
        raise SystemExit(1)
