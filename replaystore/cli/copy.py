"""`replaystore copy`."""

import json

import click

from replaystore._messages import counted
from replaystore.cli.verify import damage


@click.command("copy")
@click.argument("source")
@click.argument("target")
@click.option("--skip-damaged", is_flag=True, help="Rescue the episodes that match their checksums, and name the rest.")
@click.option("--description", help="Say in the copy what the dataset is.")
@click.option("--license", "--licence", "license", help="The copy's licence, such as cc-by-4.0.")
@click.option("--citation", help="How to cite the copy, such as a BibTeX entry.")
@click.option("--private", is_flag=True, help="Create a new Hub repository as private. Without this, it is public.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(
    source: str, target: str, skip_damaged: bool, private: bool, as_json: bool, **described: str | None
) -> None:
    """Copy a store, or rescue a damaged one.

    SOURCE and TARGET are folders, zips or URLs. The copy is compact and keeps ids, splits, metadata and saved
    statistics. It appears whole or not at all, and only where nothing is yet. If a transfer is
    interrupted, the same command goes on with it.
    """
    from replaystore.dataset import open
    from replaystore.transfer.rescue import rescue

    found, attrs = None, {key: text for key, text in described.items() if text is not None}
    if skip_damaged:
        found = rescue(source, target, attrs, private or None)
        episodes = found.sound_episodes
    else:
        data = open(source)
        data.save(target, attrs=attrs, private=private or None)
        episodes = len(data)
    if as_json:
        click.echo(json.dumps({"episodes": episodes, "source": None if found is None else found.to_dict()}, indent=2))
        return
    click.echo(f"Copied {counted(episodes, 'episode')}.")
    if found is not None and not found.ok:
        click.echo("\n".join([f"Left out what is damaged in {found.location}:", *damage(found)]))
