"""`replaystore edit`."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

import replaystore as rs
from replaystore.cli._options import parse_ids, store_folder


class _EachOptionOnce(click.Command):
    """Refuses a repeated option, of which click would keep only the last."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option in given:
            if given.count(option) > 1 and not option.multiple:
                name = " or ".join(option.opts + option.secondary_opts)
                raise click.UsageError(f"Give {name} once. A command makes one edit, to ids such as 3,7,10-19.", ctx)
        return super().parse_args(ctx, args)


def _parse_metadata(context: click.Context, parameter: click.Parameter, items: Sequence[str]) -> dict[str, Any] | None:
    metadata = {}
    for item in items:
        key, separator, value = item.partition("=")
        if not (key and separator) or key in metadata:
            raise click.BadParameter(f"expected KEY=VALUE, and each key once, not {item!r:.80}.")
        if meant := {"True": "true", "False": "false", "None": "null"}.get(value):
            raise click.BadParameter(f"""{value} is not JSON. Write {meant}, or '"{value}"' for the text.""")
        try:
            metadata[key] = json.loads(value)
        except (ValueError, RecursionError):
            metadata[key] = value
    return metadata or None


def _parse_steps(context: click.Context, parameter: click.Parameter, text: str | None) -> tuple[int, int | None] | None:
    if text is None:
        return None
    if not (ends := re.fullmatch(r"(-?[0-9]{1,18})?:(-?[0-9]{1,18})?", text)):
        raise click.BadParameter(f"expected START:STOP, such as 10:200, 10: or :-1, not {text!r:.80}.")
    return int(ends[1] or 0), None if ends[2] is None else int(ends[2])


@click.command("edit", cls=_EachOptionOnce)
@click.argument("store", callback=store_folder)
@click.option("--ids", metavar="IDS", type=parse_ids, help="The episodes to edit, such as 3,7,10-19.")
@click.option(
    "--set",
    "metadata",
    metavar="KEY=VALUE",
    multiple=True,
    callback=_parse_metadata,
    help="Set a key of their metadata (a/b is nested). VALUE is read as JSON if it is JSON, and otherwise as text.",
)
@click.option("--split", metavar="NAME", help="Move them to this split.")
@click.option("--terminated/--truncated", default=None, help="Say how they ended.")
@click.option(
    "--trim",
    metavar="START:STOP",
    callback=_parse_steps,
    help="Keep only their steps from START up to STOP. A negative number counts from the end.",
)
@click.option("--delete", is_flag=True, help="Delete them.")
@click.option("--drop-field", metavar="NAME", help="Drop a field, or a group of fields.")
@click.option("--rename-field", metavar="OLD NEW", nargs=2, help="Rename a field, or a group of fields.")
def command(
    store: Path,
    ids: list[int] | None,
    trim: tuple[int, int | None] | None,
    delete: bool,
    drop_field: str | None,
    rename_field: tuple[str, str] | None,
    **labels: Any,
) -> None:
    """Relabel, trim or delete episodes, or drop or rename a field.

    A command makes one edit, though --set, --split and the ending may be given together. The edit is one commit, which
    rewrites no data. Earlier versions stay readable, and `replaystore log` lists them.
    """
    from replaystore.storage.sources.folder import Folder
    from replaystore.storage.sources.locations import read_root

    of_episodes = any(value is not None for value in labels.values()) + (trim is not None) + delete
    if of_episodes + (drop_field is not None) + (rename_field is not None) != 1:
        raise click.UsageError(
            "Give one edit: --trim, --delete, --drop-field, --rename-field, or any of --set, --split, --terminated "
            "and --truncated."
        )
    if bool(of_episodes) != (ids is not None):
        raise click.UsageError(
            "Name the episodes with --ids." if of_episodes else "Every episode has the same fields. Leave --ids out."
        )
    before = read_root(Folder(str(store))).commit  # refuses a path without a store, where `append` would make one
    with rs.append(store) as writer:
        if rename_field is not None:
            writer.rename_field(*rename_field)
        elif drop_field is not None:
            writer.drop_field(drop_field)
        elif delete:
            writer.delete(ids or [])
        elif trim is not None:
            writer.trim(ids or [], *trim)
        else:
            writer.update(ids or [], **labels)
        version = writer.dataset().version
    for key in sorted({"split", "terminated", "truncated"}.intersection(labels["metadata"] or ())):
        click.echo(f"--set {key}=... sets only a key of the metadata. You may mean --{key}.", err=True)
    click.echo(f"The store is now at version {version}." if version > before else "Nothing had to be changed.")
