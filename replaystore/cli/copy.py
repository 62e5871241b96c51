"""`replaystore copy`."""

import json
import re
from collections.abc import Sequence
from typing import Any

import click

from replaystore._messages import counted
from replaystore.cli import _options
from replaystore.cli.verify import describe_damage


def _parse_resize(context: click.Context, parameter: click.Parameter, items: Sequence[str]) -> Any:
    def size(text: str) -> tuple[int, int]:
        if not (sides := re.fullmatch(r"(\d{1,9})x(\d{1,9})", text)):
            raise click.BadParameter(f"expected HEIGHTxWIDTH, such as 240x320, not {text!r}.")
        return int(sides[1]), int(sides[2])

    given = _options.by_field(items, lambda item: "=" not in item)
    if isinstance(given, dict):
        return {name: size(text) for name, text in given.items()}
    return None if given is None else size(given)


@click.command("copy")
@_options.stores("source")
@click.argument("target")
@click.option("--skip-damaged", is_flag=True, help="Rescue the episodes that match their checksums, and name the rest.")
@_options.compression("Other fields keep their bytes.")
@click.option(
    "--resize",
    metavar="[FIELD=]HEIGHTxWIDTH",
    multiple=True,
    callback=_parse_resize,
    help="Scale all pictures, or one field or group. They are coded without loss, unless --compression asks for it.",
)
@click.option("--description", help="Say in the copy what the dataset is.")
@click.option("--license", "--licence", "license", help="The copy's licence, such as cc-by-4.0.")
@click.option("--citation", help="How to cite the copy, such as a BibTeX entry.")
@click.option("--private", is_flag=True, help="Create a new Hub repository as private. Without this, it is public.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(
    source: Sequence[str],
    target: str,
    skip_damaged: bool,
    compression: Any,
    resize: Any,
    private: bool,
    as_json: bool,
    **attributes: str | None,
) -> None:
    """Copy a store, or rescue a damaged one.

    SOURCE and TARGET are folders, zips or URLs. The copy is compact and keeps ids, splits, metadata and saved
    statistics. The copy appears only when it is complete, and overwrites nothing. To resume an
    interrupted transfer, run the same command again. Several sources become one store, with the ids of rs.concat.
    """
    if skip_damaged and (compression, resize) != (None, None):
        raise click.UsageError("--skip-damaged only moves bytes. Rescue first, and then recode or resize the copy.")
    if skip_damaged and len(source) > 1:
        raise click.UsageError("--skip-damaged rescues one store. Rescue each, and then copy them together.")
    from replaystore.transfer.rescue import rescue

    verification = None
    attrs = {key: text for key, text in attributes.items() if text is not None}
    if skip_damaged:
        verification = rescue(source[0], target, attrs, private or None)
        episodes = verification.sound_episodes
    else:
        data = _options.open_stores(source)
        data.save(target, attrs=attrs, private=private or None, compression=compression, resize=resize)
        episodes = len(data)
    if as_json:
        damage = None if verification is None else verification.to_dict()
        click.echo(json.dumps({"episodes": episodes, "source": damage}, indent=2))
        return
    click.echo(f"Copied {counted(episodes, 'episode')}.")
    if verification is not None and not verification.ok:
        click.echo("\n".join([f"Left out what is damaged in {verification.location}:", *describe_damage(verification)]))
