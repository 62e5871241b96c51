"""Options that several commands share."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from replaystore._extras import require
from replaystore.errors import StorageError

OUTPUT_FILE = click.Path(dir_okay=False, path_type=Path)
_CONNECT_SECONDS = 10


def store_folder(context: click.Context, parameter: click.Parameter, text: str | None) -> Path | None:
    """Convert the name of a store to be written. A URL is refused first, since `Path` would take it for a folder."""
    from replaystore.storage.sources.locations import writable_path

    return None if text is None else Path(writable_path(text))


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
