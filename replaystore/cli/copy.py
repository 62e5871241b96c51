"""`replaystore copy`."""

import json

import click

import replaystore as rs
from replaystore._messages import counted
from replaystore.cli.verify import describe_damage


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
    source: str, target: str, skip_damaged: bool, private: bool, as_json: bool, **attributes: str | None
) -> None:
    """Copy a store, or rescue a damaged one.

    SOURCE and TARGET are folders, zips or URLs. The copy is compact and keeps ids, splits, metadata and saved
    statistics. The copy appears only when it is complete, and overwrites nothing. To resume an
    interrupted transfer, run the same command again.
    """
    from replaystore.transfer.rescue import rescue

    verification = None
    attrs = {key: text for key, text in attributes.items() if text is not None}
    if skip_damaged:
        verification = rescue(source, target, attrs, private or None)
        episodes = verification.sound_episodes
    else:
        data = rs.open(source)
        data.save(target, attrs=attrs, private=private or None)
        episodes = len(data)
    if as_json:
        damage = None if verification is None else verification.to_dict()
        click.echo(json.dumps({"episodes": episodes, "source": damage}, indent=2))
        return
    click.echo(f"Copied {counted(episodes, 'episode')}.")
    if verification is not None and not verification.ok:
        click.echo("\n".join([f"Left out what is damaged in {verification.location}:", *describe_damage(verification)]))
