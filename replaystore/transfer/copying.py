"""Copying a dataset's episodes into another store."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from replaystore import _arguments as check
from replaystore import _progress
from replaystore._messages import advice
from replaystore.dataset.opening import building
from replaystore.dataset.writer import Writer, checked_attrs
from replaystore.errors import InvalidValueError
from replaystore.schema import Field
from replaystore.storage.commit import StoredEpisode
from replaystore.storage.sources.locations import Location, as_text, is_url, is_zip
from replaystore.views.view import View

_EPISODES_PER_COMMIT = 1 << 14


def add_stored(writer: Writer, fields: Iterable[Field], episodes: Iterable[tuple[StoredEpisode, int, str]]) -> None:
    """Add episodes that are in stored form already, each with the id and split that it is to have."""
    remaining, store = iter(episodes), writer._open_store()
    while True:
        with store.commit() as commit:
            if not commit.root.fields and (fields := list(fields)):
                commit.set_fields(fields)
            count = 0
            for item in itertools.islice(remaining, _EPISODES_PER_COMMIT):
                commit.add(*item)
                count += 1
        if count < _EPISODES_PER_COMMIT:
            return


def options_for(view: View) -> dict[str, Any]:
    """How to create a copy. That of a ring is no ring."""
    return vars(replace(view.options, keep_episodes=None, keep_steps=None))


def add_episodes_of(view: View, writer: Writer, advance: Callable[[float], None]) -> None:
    def counted() -> Iterable[tuple[StoredEpisode, int, str]]:
        for item in view.stored_episodes():
            yield item
            advance(1)

    add_stored(writer, view.fields.values(), counted())


def add_rest_of(view: View, writer: Writer) -> None:
    """What a copy takes over besides episodes: the saved statistics, and which ids have been used."""
    root = view.snapshot.root
    with writer._open_store().commit() as commit:
        commit.next_id = root.next_id
        for name in root.statistics:
            if name not in commit.root.statistics:
                commit.save_statistics(name, view.snapshot.saved_statistics(name))


def save_folder(view: View, path: Location, attrs: dict[str, Any]) -> None:
    """A compact store of just these episodes, with their ids and splits."""
    with building(path, attrs=attrs, **options_for(view)) as writer:
        with _progress.task("Copying episodes", len(view.spans)) as advance:
            add_episodes_of(view, writer, advance)
        add_rest_of(view, writer)


def check_private(target: str, private: bool | None) -> None:
    """Refuse `private` for a target where it would have no effect."""
    if private is None:
        return
    check.flag("private", private)
    if is_url(target):
        from replaystore.storage.sources.remote.urls import target_at

        if target_at(target).has_visibility:
            return
    option = advice(python="private=", command="--private")
    raise InvalidValueError(
        f"{option} is only for hf://datasets/ addresses. Who can read a folder, a zip or a bucket is set by its own "
        "permissions. Leave the option out."
    )


def save(view: View, target: Location, attrs: Mapping[str, Any] | None = None, private: bool | None = None) -> None:
    text, merged = as_text(target), checked_attrs(view.attrs | checked_attrs(attrs))
    check_private(text, private)
    if is_url(text) or is_zip(text) or view.is_remote:
        from replaystore.transfer.resumable import transfer

        transfer(view, text, merged, private)
    else:
        save_folder(view, text, merged)
