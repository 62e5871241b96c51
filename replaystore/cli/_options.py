"""Options that several commands share."""

import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from replaystore._extras import require
from replaystore.errors import StorageError

if TYPE_CHECKING:
    from replaystore.dataset import Dataset

OUTPUT_FILE = click.Path(dir_okay=False, path_type=Path)
_CONNECT_SECONDS = 10
_MAX_IDS = 1 << 24


def parse_ids(text: str) -> list[int]:
    """The `type` of an option that takes episode ids.

    >>> parse_ids("3,7,10-12"), parse_ids("[3, 17 20]")
    ([3, 7, 10, 11, 12], [3, 17, 20])
    """
    ids: list[int] = []
    for item in re.split(r"[\s,;]+", text.strip("[] ,;")):
        ends = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", item)
        run = range(int(ends[1]), int(ends[2] or ends[1]) + 1) if ends else range(0)
        if not 0 < len(run) <= _MAX_IDS - len(ids):
            raise click.BadParameter(
                f"Expected ids written like 3,7,10-19, and at most {_MAX_IDS:,}, not {item!r:.80}."
            )
        ids += run
    return ids


def stores(name: str = "store") -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Add an argument that takes one store or several. The command gets a tuple, for `open_stores`."""
    return click.argument(name, nargs=-1, required=True)


def open_stores(locations: Sequence[str]) -> "Dataset":
    """Several stores are read as their `rs.concat`."""
    from replaystore import dataset

    return dataset.open(locations[0]) if len(locations) == 1 else dataset.concat(locations)


def store_folder(context: click.Context, parameter: click.Parameter, text: str | None) -> Path | None:
    """Convert the name of a store to be written. A URL is refused first, since `Path` would take it for a folder."""
    from replaystore.storage.sources.locations import writable_path

    return None if text is None else Path(writable_path(text))


def compression(choices: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Add `--compression`. The command gets what `compression=` takes, or None. `choices` ends the option's help."""
    return click.option(
        "--compression",
        metavar="[FIELD=]VALUE",
        multiple=True,
        callback=_parse_compression,
        help="How to store all fields, or one field or group: raw, zstd, png or auto, which are lossless; or video or "
        f"jpeg, which are lossy and take settings, as in observations/top=video:crf=18. {choices}",
    )


def _parse_compression(
    context: click.Context, parameter: click.Parameter, items: Sequence[str]
) -> str | dict[str, str] | None:
    return by_field(items, lambda item: "=" not in item or item.startswith(("video:", "jpeg:")))


def by_field(items: Sequence[str], is_value: Callable[[str], bool]) -> str | dict[str, str] | None:
    """The items of a repeatable option: one VALUE for all fields, or any number of FIELD=VALUE."""
    if not items:
        return None
    if any(map(is_value, items)):
        if len(items) > 1:
            raise click.BadParameter(
                "give one VALUE, or FIELD=VALUE each time. FIELD may be a group, such as observations, and a field's "
                "own value wins over its group's."
            )
        return items[0]
    values: dict[str, str] = {}
    for item in items:
        name, _, value = item.partition("=")
        if not (name and value):
            raise click.BadParameter(f"expected VALUE or FIELD=VALUE, not {item!r}.")
        if values.setdefault(name, value) != value:
            raise click.BadParameter(f"{name!r} is given twice. Give it once.")
    return values


def scheduler(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add `--scheduler ADDRESS`, and run the command on that cluster. The command gets no argument for it."""

    @click.option("--scheduler", metavar="ADDRESS", help="Run on this dask cluster.  [default: local threads]")
    @functools.wraps(command)
    def on_cluster(*args: Any, scheduler: str | None, **options: Any) -> Any:
        if scheduler is None:
            return command(*args, **options)
        with _connect(scheduler):
            return command(*args, **options)

    return on_cluster


def _connect(address: str) -> Any:
    distributed = require("distributed", "cluster")
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS)
    except (OSError, ValueError) as error:
        raise StorageError(
            f"No dask scheduler answers at {address!r} ({error}). "
            "Give the address that `dask scheduler` prints, such as tcp://127.0.0.1:8786."
        ) from error
    if not client.nthreads():
        click.echo(
            f"The scheduler has no workers yet. Waiting for one: start it with `dask worker {address}`.", err=True
        )
    return client
