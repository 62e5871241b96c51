"""`Writer.add_field`: making the rows of a new field while other writers go on, and then committing them."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np

from replaystore import _arguments as check
from replaystore import _progress
from replaystore._arrays import Ints
from replaystore._nesting import expand
from replaystore.dataset.validation import FieldInput, as_array, check_row_shape
from replaystore.errors import InvalidTypeError, InvalidValueError, StaleSnapshotError, UnknownNameError
from replaystore.schema import KIND_OF_GROUP, Field, check_field, check_names, is_encoded, row_bytes
from replaystore.storage.commit import StoredEpisode, encoded_ahead
from replaystore.storage.format import records
from replaystore.storage.format.options import StoreOptions
from replaystore.storage.format.root import Root
from replaystore.storage.new_field import Blocks, NewField, staging_folder
from replaystore.storage.snapshot import Snapshot
from replaystore.storage.store import Store
from replaystore.storage.tasks import run_task, run_tasks, thread_count
from replaystore.views.spans import Spans
from replaystore.views.view import View

_UNLOCKED_ROUNDS = 8  # after these, other writers wait, or a fast one could keep the field from ever being complete
_TASKS_PER_THREAD = 4


@dataclass(frozen=True)
class _Computed:
    """Rows that a function makes from some fields."""

    function: Callable[[dict[str, Any]], Any]
    paths: list[str]

    def values(self, view: View) -> Iterator[Any]:
        for episode_id, episode in zip(view.spans.ids.tolist(), view.episodes(self.paths), strict=True):
            try:
                yield self.function(episode)
            except Exception as error:
                error.add_note(f"The function raised this for the episode with id {episode_id}.")
                raise


@dataclass(frozen=True)
class _Given:
    """Rows by episode id, for the episodes as they were at `version`."""

    by_id: Mapping[int, Any]
    version: int
    paths = ()

    def values(self, view: View) -> Iterator[Any]:
        for episode_id in view.spans.ids.tolist():
            if episode_id not in self.by_id:
                when = "" if view.version == self.version else ", which another writer may have added meanwhile"
                raise InvalidValueError(f"No rows were given for episode {episode_id}{when}. Every episode needs them.")
            yield self.by_id[episode_id]


Source = _Computed | _Given


def check_name(name: Any) -> str:
    if not isinstance(name, str):
        raise InvalidTypeError(f"The name of a field must be text, not {name!r:.80}.")
    check_names([name])
    return name


def add_field(
    store: Store, newest: Callable[[], Snapshot], name: str, values: Any, fields: Any, kind: Any, compression: Any
) -> None:
    """`newest` returns the store's newest snapshot. The other arguments are those of `Writer.add_field`."""
    group = check_name(name).partition("/")[0]
    kind = KIND_OF_GROUP.get(group) if kind is None else check.one_of("kind", kind, ("state", "step"))
    asked = StoreOptions.checked({"compression": {name: compression}})
    snapshot = first = newest()
    view = View.of_snapshot(snapshot)
    if not len(view.spans):
        raise InvalidValueError("The store has no episodes. Give the field to add_episode, with the first one.")
    if name in view.fields:
        raise InvalidValueError(f"The store already has a field {name!r}. Drop it, or use another name.")
    check_names([*view.fields, name])
    source: Source
    if callable(values):
        source = _Computed(values, list(view.fields) if fields is None else expand(fields, view.fields))
    elif fields is not None:
        raise InvalidValueError("fields= says what a function reads, but the rows were given. Leave it out.")
    else:
        by_id, kind = _by_id(name, values, view.spans, kind)
        source = _Given(by_id, view.version)
    field = _probe(name, source, view, kind, asked)
    choice = asked.choice_for(field)
    with staging_folder(store) as folder:
        new = NewField(folder, snapshot.root, field, choice)
        coding = replace(snapshot.root, options=asked)

        def catch_up(snapshot: Snapshot) -> None:
            _refuse_edited_inputs(first.root, snapshot.root, source.paths)
            _extend(new, source, snapshot, coding)

        for _ in range(_UNLOCKED_ROUNDS):
            try:
                catch_up(snapshot)
            except StaleSnapshotError:
                if newest().root.first == snapshot.root.first:  # so no ring buffer has freed what was to be read
                    raise
            if store.durable:
                new.sync()
            with store.commit() as commit:
                snapshot = newest()
                if new.end == snapshot.root.end.episodes:
                    new.add_to(commit, snapshot)
                    return
        with store.commit() as commit:
            snapshot = newest()
            catch_up(snapshot)
            new.add_to(commit, snapshot)


def _by_id(name: str, values: Any, spans: Spans, kind: str | None) -> tuple[Mapping[int, Any], str | None]:
    """Given rows by episode id, and the field's kind if that is known by now."""
    ids = spans.ids.tolist()
    if isinstance(values, Mapping):
        if unknown := values.keys() - set(ids):
            raise UnknownNameError(
                f"The rows must be given by episode id, but there is no episode {unknown.pop()!r:.80}."
            )
        return values, kind
    rows = values if hasattr(values, "shape") and not hasattr(values, "iloc") else as_array(name, values)
    totals = {each: int(spans.counts(each).sum()) for each in ([kind] if kind else ["step", "state"])}
    fitting = [each for each, total in totals.items() if tuple(rows.shape[:1]) == (total,)]
    if not fitting:
        needed = " or ".join(f"{total:,} {each}s" for each, total in totals.items())
        raise InvalidValueError(f"{name!r} needs a row for each of {needed}, but has the shape {tuple(rows.shape)}.")
    edges = itertools.pairwise([0, *np.cumsum(spans.counts(fitting[0])).tolist()])
    return _Slices(rows, dict(zip(ids, edges, strict=True))), fitting[0]


class _Slices(Mapping[int, Any]):
    """Each episode's part of an array, which may be larger than memory."""

    def __init__(self, rows: Any, edges: dict[int, tuple[int, int]]) -> None:
        self._rows = rows
        self._edges = edges

    def __getitem__(self, episode_id: int) -> Any:
        return self._rows[slice(*self._edges[episode_id])]

    def __contains__(self, episode_id: object) -> bool:
        return episode_id in self._edges

    def __iter__(self) -> Iterator[int]:
        return iter(self._edges)

    def __len__(self) -> int:
        return len(self._edges)


def _probe(name: str, source: Source, view: View, kind: str | None, asked: StoreOptions) -> Field:
    """The field, from the rows of one episode. If that has its last observation, their number tells the kind."""
    span = view.spans[np.array([view.spans.lacks_last.argmin()])]
    task = partial(_describe, name, source, cast(Snapshot, view.snapshot), span.rows)
    count, shape, dtype = run_task(task) if isinstance(source, _Computed) else task()
    kind = kind or ("state" if count == span.steps[0] + 1 else "step")
    dtype = np.dtype(np.float64) if name == "rewards" else dtype
    field = Field(name, kind, shape, dtype, asked.compression_of(name, shape, dtype))
    check_field(field)
    asked.check_lossy_choices([field])
    return field


def _describe(name: str, source: Source, snapshot: Snapshot, rows: Ints) -> tuple[int, tuple[int, ...], np.dtype[Any]]:
    [value] = source.values(View(snapshot, Spans(snapshot.table, rows)))
    given = _input(name, value)
    return given.count, given.shape, given.dtype


def _input(name: str, value: Any) -> FieldInput:
    if value is None or isinstance(value, Mapping):
        raise InvalidTypeError(f"The rows of {name!r} must be one array for each episode, not {value!r:.60}.")
    return FieldInput(name, value, copy=True)


def _refuse_edited_inputs(before: Root, now: Root, paths: Iterable[str]) -> None:
    for path in paths:
        if path not in now.fields or now.stored[path].number != before.stored[path].number:
            raise InvalidValueError(f"Another writer renamed or dropped {path!r} while it was read. Nothing was added.")


def _extend(new: NewField, source: Source, snapshot: Snapshot, coding: Root) -> None:
    """Write the rows of the snapshot's episodes that `new` does not have yet."""
    new.catch_up_with(snapshot.root)
    view = View(snapshot, Spans(snapshot.table, snapshot.live_rows(new.end)))
    if snapshot.root.options.is_ring:  # so that rows stay readable after they are evicted
        view.map_episode_table()
        for path in source.paths:
            view.column(path).prepare()
    size = -(-len(view.spans) // (_TASKS_PER_THREAD * thread_count()))
    step_bytes = row_bytes(new.field) + sum(view.column(path).row_bytes for path in source.paths)
    groups = (part for group in view.groups(step_bytes) for part in group.blocks(size))
    tasks = (partial(_make, new.field, source, snapshot, group.rows, coding) for group in groups)
    results = run_tasks(tasks) if isinstance(source, _Computed) else (task() for task in tasks)
    written, table = snapshot.written, snapshot.table

    def add(row: int, blocks: Blocks) -> None:
        entry = row - written.first
        start = written.step_starts[entry]
        new.add(int(written.step_stops[entry] - start), int(table.step_starts[entry] - start), blocks)

    with closing(results), _progress.task(f"Adding {new.field.name}", len(view.spans)) as advance:
        for row, blocks in zip(view.spans.rows.tolist(), itertools.chain.from_iterable(results), strict=True):
            for deleted in range(new.end, row):
                add(deleted, [])
            add(row, blocks)
            advance(1)
    for deleted in range(new.end, snapshot.root.end.episodes):
        add(deleted, [])


def _make(field: Field, source: Source, snapshot: Snapshot, rows: Ints, coding: Root) -> list[Blocks]:
    """The blocks of each of these episodes, as they will be stored. `coding` has the field's compression."""
    spans = Spans(snapshot.table, rows)
    described = zip(spans.ids.tolist(), spans.counts(field.kind).tolist(), spans.flags.tolist(), strict=True)
    made: list[Blocks] = []
    for (episode_id, count, flags), value in zip(described, source.values(View(snapshot, spans)), strict=True):
        try:
            given = _input(field.name, value)
            check_row_shape(field, given.shape)
            if given.count != count:
                raise InvalidValueError(
                    f"{field.name!r} needs a row for each of {count} {field.kind}s, not {given.count}."
                )
            repeats_last = field.kind == "state" and bool(flags & records.NO_LAST_OBSERVATION)
            blocks: Any = given.blocks(field, coding.options, repeats_last)
            if is_encoded(field):
                episode = encoded_ahead(StoredEpisode({field.name: blocks}, 0, flags, b""), {field.name: field}, coding)
                blocks = episode.blocks[field.name]
            made.append(list(blocks))
        except (InvalidValueError, InvalidTypeError) as error:
            raise type(error)(f"In episode {episode_id}: {error}") from error
    return made
