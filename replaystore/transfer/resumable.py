"""Saving to a zip or a URL, or from a URL. Each first makes a local copy, which a second attempt can resume."""

import itertools
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import xxhash

from replaystore._interrupts import contextmanager
from replaystore.errors import AccessDeniedError
from replaystore.storage.format.root import Root
from replaystore.storage.sources.folder import Folder, os_error
from replaystore.storage.sources.locations import is_url, is_zip
from replaystore.storage.sources.remote import publishing
from replaystore.storage.sources.remote.backend import TransientError
from replaystore.storage.sources.remote.cache import Cache, digest
from replaystore.storage.sources.remote.urls import target_at
from replaystore.storage.sources.zip import write_zip
from replaystore.storage.store import Store, refuse_occupied, staged
from replaystore.storage.system import disk
from replaystore.storage.system.locks import locked_if_supported
from replaystore.transfer.card import card
from replaystore.transfer.copying import copy_view, moved_row_bytes, open_copy, without_ring
from replaystore.transfer.recoding import CopyPlan

COMMIT_BYTES = 256 << 20  # an interruption loses at most this much of the copy, plus one episode


def save(plan: CopyPlan, target: str, private: bool | None) -> None:
    if is_url(target):
        _upload(plan, target, private)
        return
    path = os.path.realpath(target)
    refuse_occupied(path)
    parent, name = os.path.split(path)
    work_folder = Path(parent, f".{name[:100]}.unfinished-copy")
    with _compact_copy(plan, work_folder / _content_token(plan)) as folder, staged(path) as new:
        if is_zip(target):
            write_zip(folder, new)
        else:
            os.rename(folder, new)


def _upload(plan: CopyPlan, url: str, private: bool | None) -> None:
    target = target_at(url)
    cache = Cache()
    token = _content_token(plan)
    if is_zip(url):
        publishing.refuse_existing_file(target)
    else:
        publishing.refuse_occupied(target, token)
    target.prepare(private if private is None else bool(private))
    with (
        _upload_folder(cache, target.identity) as work_folder,
        _compact_copy(plan, work_folder / token) as folder,
    ):
        if is_zip(url):
            zip_path = f"{folder}.zip"
            disk.remove(zip_path)
            write_zip(folder, zip_path)
            publishing.publish_file(target, Path(zip_path))
        else:
            size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
            text = card(open_copy(folder), target.location, size) if target.shows_card else None
            publishing.publish_folder(target, folder, token, text)


@contextmanager
def _upload_folder(cache: Cache, identity: str) -> Iterator[Path]:
    """A folder for the local copy of an upload: in the cache if that supports file locks, and otherwise temporary."""
    with cache.translate_errors():
        uploads = cache.subfolder("uploads")
        with locked_if_supported(uploads) as has_locks:
            pass
    if has_locks:
        yield Path(uploads, digest(identity))
        return
    with tempfile.TemporaryDirectory(prefix="replaystore-upload-") as folder:
        yield Path(folder, "copy")


def _content_token(plan: CopyPlan) -> str:
    """A hash of everything that the copy will hold. Only a copy with the same token is resumed."""
    view = plan.view
    ids = xxhash.xxh3_128_hexdigest(view.spans.ids.tobytes())
    options = vars(without_ring(plan.options))
    coding = plan.fields, list(plan.decoded)
    return digest(view.fingerprint, ids, plan.attrs, options, coding, view.next_id, view.snapshot.root.statistics)


@contextmanager
def _compact_copy(plan: CopyPlan, folder: Path) -> Iterator[Path]:
    """Make or finish the copy in `folder`. Its parent is then removed, except after an error that a retry may fix."""
    keep = False
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise os_error(error, f"write to {folder.parent.parent}") from error
    with disk.locked(str(folder.parent)):
        try:
            for other in set(folder.parent.glob("*")) - {folder}:
                shutil.rmtree(other, ignore_errors=True)
            _resume_copy(plan, folder)
            yield folder
        except (TransientError, AccessDeniedError, KeyboardInterrupt, SystemExit, GeneratorExit):
            keep = True
            raise
        finally:
            if not keep:
                shutil.rmtree(folder.parent, ignore_errors=True)


def _resume_copy(plan: CopyPlan, folder: Path) -> None:
    """Add the episodes that the copy in `folder` still lacks."""
    store = Store(Folder(str(folder)), True, Root(without_ring(plan.options), plan.attrs), exist_ok=True)
    missing = plan.view.spans[len(open_copy(folder).spans) :]
    store.tidy()
    row_bytes = moved_row_bytes(plan.view) + sum(column.row_bytes for column in plan.decoded.values())
    sizes = (missing.steps + 1) * float(row_bytes)
    edges = np.flatnonzero(np.diff(np.cumsum(sizes) // COMMIT_BYTES)) + 1
    copy_view(plan, store, [missing[low:high] for low, high in itertools.pairwise([0, *edges.tolist(), len(missing)])])
