"""`rs.concat`: several stores as one dataset, with nothing copied."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from replaystore._caller import warn
from replaystore.dataset.dataset import Dataset, TrainPart, can_refresh, is_partition, open, train_episodes, view_of
from replaystore.errors import InvalidTypeError, InvalidValueError
from replaystore.schema import Field
from replaystore.storage.columns.base import Column, MemoryColumn
from replaystore.storage.concat import ConcatSnapshot
from replaystore.storage.sources.locations import Location
from replaystore.views import joining, tasks
from replaystore.views.common_attrs import CommonAttrs, common_attrs
from replaystore.views.selections import InSplit
from replaystore.views.spans import Spans
from replaystore.views.view import View


def concat(datasets: Iterable[Dataset | Location]) -> Dataset:
    """Datasets, folders, zips or URLs with the same fields, in order, as one dataset. Nothing is copied.

    Episodes keep their splits. Among N stores, episode i of store k has the id i * N + k, and `table()` gives each
    episode's `store` and `id_in_store`. `refresh()` follows the datasets that can be refreshed, and keeps the others.
    Of `attrs`, what all stores agree on is kept, and a warning names the rest. Saved statistics stay with their
    stores. The stores may differ in compression, and may be empty. Each can be given only once.
    """
    if isinstance(datasets, Dataset | str | bytes | Mapping) or not isinstance(datasets, Iterable):
        raise InvalidTypeError(f"concat takes a list of datasets or of their paths, not {datasets!r:.80}.")
    inputs = tuple(item if isinstance(item, Dataset) else open(item) for item in datasets)
    if not inputs:
        raise InvalidValueError("concat needs at least one dataset.")
    _refuse_repeats([view_of(data) for data in inputs])
    result = _Concat.of(inputs, ())
    result._warn_of_attrs(known=[])
    _warn_of_tasks([view_of(data) for data in inputs])
    return result


class _Concat(Dataset):
    """A whole concat, or a split of one. Any other selection from it is a plain `Dataset` of its snapshot."""

    def __init__(self, view: View, inputs: tuple[Dataset, ...], splits: tuple[str, ...], attrs: CommonAttrs) -> None:
        derivations = frozenset().union(*(data._derivations for data in inputs))
        super().__init__(view, None, derivations, _joined_train(view, inputs))
        self._inputs = inputs
        self._splits = splits  # by name, since their codes can change at a refresh
        self._common_attrs = attrs

    @classmethod
    def of(cls, inputs: tuple[Dataset, ...], splits: tuple[str, ...]) -> "_Concat":
        views = [view_of(data) for data in inputs]
        stores = [store for view in views for store in view.snapshot.stores]
        named = list(zip(joining.short_names([store.source.location for store in stores]), stores, strict=True))
        fields = joining.common_fields([(name, store.root.fields) for name, store in named], "concatenate")
        described = [(name, store.root.attrs) for name, store in named if store.root.fields or not fields]
        attrs = common_attrs(described, fields.keys(), "The concat", "table() gives each episode's store.")
        snapshot = ConcatSnapshot(stores, fields, attrs.agreed, joining.common_options(views, fields))
        spans = _joined_spans(snapshot, views)
        result = cls(View(snapshot, spans, _joined_assigned(views, spans)), inputs, (), attrs)
        for name in splits:
            result = result.split(name)
        return result

    def _warn_of_attrs(self, known: list[str]) -> None:
        if not set(known).issuperset(self._common_attrs.differing):
            warn("\n".join(self._common_attrs.warnings))

    def split(self, name: str) -> "_Concat":
        spans = InSplit(self._split_code(name))(self._view.spans)
        return _Concat(replace(self._view, spans=spans), self._inputs, (*self._splits, name), self._common_attrs)

    def _can_refresh(self) -> bool:
        return any(map(can_refresh, self._inputs)) and not self._view.assigned

    def refresh(self) -> Dataset:
        if not self._can_refresh():
            raise InvalidValueError(
                "No dataset of this concat can be refreshed. "
                "Selections by position or id, partitions, assigned fields, zips and URLs are fixed."
            )
        inputs = tuple(data.refresh() if can_refresh(data) else data for data in self._inputs)
        if all(new is old for new, old in zip(inputs, self._inputs, strict=True)):
            return self
        result = _Concat.of(inputs, self._splits)
        result._warn_of_attrs(known=self._common_attrs.differing)
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return _Concat.of, (self._inputs, self._splits)


def _refuse_repeats(views: Sequence[View]) -> None:
    seen: dict[str, str] = {}
    for store in (store for view in views for store in view.snapshot.stores):
        location, earlier = store.source.location, seen.get(store.root.id)
        if earlier is not None:
            problem = "is given twice" if earlier == location else f"is a copy of the files of {earlier}"
            raise InvalidValueError(
                f"{location} {problem}, so its episodes could count twice. Give each store once, with one selection "
                "from it. To draw from a store more often, use rs.Mix."
            )
        seen[store.root.id] = location


def _joined_spans(snapshot: ConcatSnapshot, views: Sequence[View]) -> Spans:
    """A view's own table is a run of the joined table, even if the view is of a concat."""
    offsets = snapshot.table_offsets[np.cumsum([0, *(len(view.snapshot.stores) for view in views[:-1])])]
    rows = [view.spans.rows + (offset - view.spans.table.first) for view, offset in zip(views, offsets, strict=True)]
    cuts = None
    if any(view.spans.cuts is not None for view in views):
        cuts = np.concatenate([np.stack([view.spans.first_t, view.spans.steps], axis=1) for view in views])
    return Spans(snapshot.table, np.concatenate(rows), cuts)


def _joined_train(view: View, inputs: Sequence[Dataset]) -> TrainPart | None:
    """If any input is a part of a partition or a fold: the train episodes of each input, where all have those."""
    parts = [data._train for data in inputs if is_partition(data)]
    if not parts or any(part is None for part in parts):
        return None
    assert isinstance(view.snapshot, ConcatSnapshot)
    spans = _joined_spans(view.snapshot, [view_of(train_episodes(data)) for data in inputs])
    holds_dataset = all(data._train is not None and data._train.holds_dataset for data in inputs)
    return TrainPart(spans.rows, spans.cuts, {}, holds_dataset)


def _joined_assigned(views: Sequence[View], spans: Spans) -> dict[str, tuple[Field, Column]]:
    if not any(view.assigned for view in views):
        return {}
    fields = joining.common_fields([(view.location, view.fields) for view in views], "concatenate")
    assigned: dict[str, tuple[Field, Column]] = {}
    for name in sorted({name for view in views for name in view.assigned}):
        runs = [(view.column(name), view.spans) for view in views if view.fields]
        values = np.concatenate([column.read_runs(own.starts("step"), own.steps) for column, own in runs])
        assigned[name] = fields[name], MemoryColumn(values, spans.starts("step"), np.cumsum(spans.steps) - spans.steps)
    return assigned


def _warn_of_tasks(views: Sequence[View]) -> None:
    """LeRobot datasets each number their tasks from 0, and only a copy can renumber them."""
    first_use: dict[int, tuple[str, set[str]]] = {}
    for view in (view for view in views if tasks.has_indices(view.fields)):
        for index, texts in tasks.texts_by_index(view).items():
            location, earlier = first_use.setdefault(index, (view.location, texts)) if texts else ("", texts)
            if earlier != texts:
                warn(
                    f"{tasks.FIELD} {index} is {min(earlier)!r:.160} in {location}, but {min(texts)!r:.160} in "
                    f'{view.location}. Tell tasks apart by their text, with metadata=["task"] in a sampler, or use '
                    "rs.merge, which renumbers them."
                )
                return
