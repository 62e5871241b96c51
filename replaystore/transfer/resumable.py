"""Saving to a zip or a URL, and from a URL. Each makes a compact local copy, which outlives an interruption."""

import itertools
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from replaystore import _progress
from replaystore._interrupts import contextmanager
from replaystore.dataset import dataset
from replaystore.dataset.opening import append
from replaystore.errors import AccessDeniedError
from replaystore.storage.sources.folder import os_error
from replaystore.storage.sources.locations import is_url, is_zip
from replaystore.storage.sources.remote import publishing
from replaystore.storage.sources.remote.backend import TransientError
from replaystore.storage.sources.remote.cache import Cache, digest, locked_if_supported
from replaystore.storage.sources.remote.urls import target_at
from replaystore.storage.sources.zip import write_zip
from replaystore.storage.store import refuse_occupied, staged
from replaystore.storage.system import disk
from replaystore.transfer.card import card
from replaystore.transfer.copying import add_episodes_of, add_rest_of, options_for
from replaystore.views.view import View

COMMIT_BYTES = 256 << 20  # the most that an interruption loses, short of one episode


def transfer(view: View, target: str, attrs: dict[str, Any], private: bool | None) -> None:
    if is_url(target):
        _upload(view, target, attrs, private)
    else:
        _save_here(view, target, attrs)


def _save_here(view: View, target: str, attrs: dict[str, Any]) -> None:
    refuse_occupied(path := os.path.realpath(target))
    parent, name = os.path.split(path)
    workshop = Path(parent, f".{name[:100]}.unfinished-copy")
    with _compact_copy(view, attrs, workshop / _token(view, attrs)) as folder, staged(path) as new:
        if is_zip(target):
            write_zip(folder, new)
        else:
            os.rename(folder, new)


def _upload(view: View, url: str, attrs: dict[str, Any], private: bool | None) -> None:
    target, cache, token = target_at(url), Cache(), _token(view, attrs)
    if is_zip(url):
        publishing.refuse_taken(target)
    else:
        publishing.refuse_occupied(target, token)
    target.prepare(private if private is None else bool(private))
    with _upload_folder(cache, target.identity) as workshop, _compact_copy(view, attrs, workshop / token) as folder:
        if is_zip(url):
            disk.remove(packed := f"{folder}.zip")
            write_zip(folder, packed)
            publishing.publish_file(target, Path(packed))
        else:
            size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
            text = card(dataset.open(folder)._view, target.location, size) if target.shows_card else None
            publishing.publish_folder(target, folder, token, text)


@contextmanager
def _upload_folder(cache: Cache, identity: str) -> Iterator[Path]:
    """Where the local copy of an upload is made. Writing it needs locks: if the cache has none, it is temporary."""
    with cache.explained():
        uploads = cache.subfolder("uploads")
        with locked_if_supported(uploads) as has_locks:
            pass
    if has_locks:
        yield Path(uploads, digest(identity))
        return
    with tempfile.TemporaryDirectory(prefix="replaystore-upload-") as folder:
        yield Path(folder, "copy")


def _token(view: View, attrs: dict[str, Any]) -> str:
    """Stands for all that a copy holds."""
    root, ids = view.snapshot.root, xxhash.xxh3_128_hexdigest(view.spans.ids.tobytes())
    return digest(view.fingerprint, ids, attrs, options_for(view), root.next_id, root.statistics)


@contextmanager
def _compact_copy(view: View, attrs: dict[str, Any], folder: Path) -> Iterator[Path]:
    """Make or finish the copy in `folder`. Its parent is ours, and stays only if trying again is likely to help."""
    keep = False
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise os_error(error, f"write to {folder.parent.parent}") from error
    with disk.locked(str(folder.parent)):
        try:
            for other in set(folder.parent.glob("*")) - {folder}:
                shutil.rmtree(other, ignore_errors=True)
            _fill(view, attrs, folder)
            yield folder
        except (TransientError, AccessDeniedError, KeyboardInterrupt, SystemExit, GeneratorExit):
            keep = True
            raise
        finally:
            if not keep:
                shutil.rmtree(folder.parent, ignore_errors=True)


def _fill(view: View, attrs: dict[str, Any], folder: Path) -> None:
    with append(folder, attrs=attrs, **options_for(view)) as writer:
        spans = view.spans[len(writer.dataset()) :]
        sizes = (spans.steps + 1) * float(sum(view.column(name).row_bytes for name in view.fields))
        edges = [0, *(np.flatnonzero(np.diff(np.cumsum(sizes) // COMMIT_BYTES)) + 1).tolist(), len(spans)]
        with _progress.task("Copying episodes", len(spans)) as advance:
            for low, high in itertools.pairwise(edges):
                add_episodes_of(replace(view, spans=spans[low:high]), writer, advance)
        add_rest_of(view, writer)
