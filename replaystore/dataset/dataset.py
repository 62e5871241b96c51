"""`Dataset`: a snapshot of a store, or a selection of its episodes."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Set, ValuesView
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, overload

import numpy as np

from replaystore import _arguments as check
from replaystore._arrays import Ints
from replaystore._caller import warn
from replaystore._nesting import flatten
from replaystore.dataset import validation
from replaystore.dataset.takes import warn_of_takes_left_out
from replaystore.errors import InvalidValueError, UnknownNameError
from replaystore.schema import TEXT, Field, check_field, check_names, storable_dtype
from replaystore.stats import Stats
from replaystore.storage.columns.base import Column, MemoryColumn
from replaystore.storage.concat import AnySnapshot
from replaystore.storage.format.documents import parse_object
from replaystore.storage.format.lossy import Jpeg, Video
from replaystore.storage.snapshot import Snapshot
from replaystore.storage.sources.locations import Location, open_source
from replaystore.transfer import saving
from replaystore.views import display, folds, selections, splits
from replaystore.views.runs import find_runs
from replaystore.views.selections import InSplit, Latest, LiveSelection, Rule
from replaystore.views.spans import Spans
from replaystore.views.statistics import numeric_paths, summarize
from replaystore.views.train_statistics import train_statistics
from replaystore.views.view import View

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

_PARTITION = "a partition"
_BOOTSTRAP = "a bootstrap"


class TrainPart(NamedTuple):
    """The train part of the partition or the fold that a dataset came from. It takes the place of the train split."""

    rows: Ints
    cuts: Ints | None
    assigned: Mapping[str, tuple[Field, Column]]
    holds_dataset: bool


class Dataset:
    """The episodes that a store held at one commit, or some of them. Get one from `rs.open`.

    It never changes, and selecting from it copies no rows. A pickle holds the store's address and the selection.
    Only a ring buffer can free rows that a dataset still lists; reading those is an error that says to `refresh`.
    """

    def __init__(
        self,
        view: View,
        live: LiveSelection | None,
        derivations: frozenset[str] = frozenset(),
        train: TrainPart | None = None,
    ) -> None:
        self._view = view
        self._live = live  # None once the episodes were selected in a way that `refresh` cannot repeat
        self._derivations = derivations  # descriptions of those selections, for messages
        self._train = train

    def _with_spans(self, spans: Spans, derivation: str) -> "Dataset":
        return Dataset(replace(self._view, spans=spans), None, self._derivations | {derivation}, self._train)

    def _part(self, spans: Spans, train: Spans | None) -> "Dataset":
        own = None if train is None else TrainPart(train.rows, train.cuts, self._view.assigned, spans is train)
        return Dataset(replace(self._view, spans=spans), None, self._derivations | {_PARTITION}, own)

    def _apply_rule(self, rule: Rule) -> "Dataset":
        if self._live is None:
            return Dataset(replace(self._view, spans=rule(self._view.spans)), None, self._derivations, self._train)
        return from_snapshot(self._live.snapshot, (*self._live.rules, rule))

    def __len__(self) -> int:
        return len(self._view.spans)

    @cached_property
    def num_steps(self) -> int:
        return self._view.spans.total_steps

    @property
    def ids(self) -> Ints:
        return self._view.spans.ids

    @property
    def lengths(self) -> Ints:
        """The number of steps in each episode."""
        return self._view.spans.steps

    @property
    def fields(self) -> dict[str, Field]:
        """By path. Each has a `name`, a `kind` ("state" or "step"), a row's `shape`, a `dtype` and a `compression`."""
        return dict(self._view.fields)

    @property
    def attrs(self) -> dict[str, Any]:
        return copy.deepcopy(self._view.attrs)

    @property
    def version(self) -> int:
        """The number of the commit, for `rs.open(path, version=...)`. A concat has the sum of its stores'."""
        return self._view.version

    @property
    def fingerprint(self) -> str:
        """A hash of fields, flags, metadata, order and splits. Ids, attrs and zstd do not affect it.

        It covers the files of video and pictures, not their pixels. Only pieces and assigned fields are read for it.
        """
        return self._view.fingerprint

    @overload
    def __getitem__(self, index: int | np.integer[Any]) -> dict[str, Any]: ...
    @overload
    def __getitem__(self, index: slice | Iterable[Any]) -> "Dataset": ...
    def __getitem__(self, index: Any) -> "dict[str, Any] | Dataset":
        """By position: one episode as a dict that `add_episode` accepts, or a dataset for a slice, list or mask."""
        chosen = self._with_spans(selections.by_position(self._view.spans, index), "a selection by position")
        is_many = isinstance(index, slice | Set | Iterator | ValuesView) or np.ndim(index) > 0
        return chosen if is_many else next(iter(chosen))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return self._view.episodes()

    def select(self, ids: Iterable[int]) -> "Dataset":
        """The episodes with these ids, in this order."""
        return self._with_spans(selections.by_id(self._view.spans, ids), "a selection by id")

    def split(self, name: str) -> "Dataset":
        """The episodes that the store has in this split."""
        return self._apply_rule(InSplit(self._split_code(name)))

    def _split_code(self, name: str) -> int:
        known = self._view.split_names
        if name not in known:
            raise UnknownNameError(f"There is no split {name!r}. Choose from: {', '.join(known)}.")
        return known.index(name)

    def latest(self, episodes: int | None = None, steps: int | None = None) -> "Dataset":
        """The newest episodes that fit both limits, uncut. There is always at least the newest episode."""
        if self._view.is_concat:
            raise InvalidValueError(
                "The stores of a concat have no common order in time. Take the latest episodes of each: "
                "rs.concat([rs.open(path).latest(...) for path in paths])."
            )
        if episodes is None and steps is None:
            raise InvalidValueError("latest needs a limit: episodes=, steps= or both.")
        episodes = None if episodes is None else check.integer("episodes", episodes)
        steps = None if steps is None else check.integer("steps", steps)
        return self._apply_rule(Latest(episodes, steps))

    def partition(
        self, fractions: Mapping[str, float], *, seed: int = 0, by: str | None = None, along: str = "episode"
    ) -> dict[str, "Dataset"]:
        """Divide these episodes into named parts, ignoring their stored splits.

        `by` keeps together the episodes with equal metadata under that key. `along="time"` instead cuts every
        episode, in the order of `fractions`; pieces keep their episode's id and `t`. `along="run"` cuts likewise, but
        takes episodes that resume each other as one. Neighbouring pieces share the state between them.

        Samplers of any part use the statistics of the part "train", and those of a concat of parts pool them. A saved
        part has the stored splits again, and a saved piece counts `t` from 0. A later piece is saved as `resumed`.
        """
        spans = self._view.spans
        edges = splits.cumulative_shares(fractions)
        seed = check.integer("seed", seed, 0, 2**64 - 1)
        if _checked_along(along, by) == "episode":
            if by is None:
                labels = list(map(str, spans.ids.tolist()))
            else:
                labels = splits.group_labels(spans, self._view.metadata(), by)
            parts = splits.along_episodes(spans, edges, seed, labels)
        elif along == "time":
            parts = splits.along_time(spans, edges)
        else:
            parts = splits.along_runs(spans, find_runs(self._view), edges)
        named = dict(zip(fractions, parts, strict=True))
        return {name: self._part(part, named.get("train")) for name, part in named.items()}

    def folds(
        self, count: int = 5, *, seed: int = 0, by: str | None = None, along: str = "episode"
    ) -> list[tuple["Dataset", "Dataset"]]:
        """(train, val) pairs for cross-validation, ignoring stored splits. Each step is in the val of exactly one.

        The episodes of a run stay together, and so do those with equal metadata under the key `by`. As in `partition`,
        `along="time"` instead cuts every episode, and `along="run"` every run: val is a stretch of each, and train is
        what lies before and after it. Samplers of either use the statistics of that train.

        A resumed episode is in the run of the newest truncated one whose last observation is its first; or of the one
        just before it, if that has only video or lacks its last observation.
        """
        count = check.integer("count", count, 2, 1 << 20)
        seed = check.integer("seed", seed, 0, 2**64 - 1)
        if _checked_along(along, by) == "episode":
            pairs = folds.of_episodes(self._view, count, seed, by)
        else:
            pairs = folds.of_stretches(self._view, count, along)
        return [(self._part(train, train), self._part(val, train)) for train, val in pairs]

    def bootstrap(self, seed: int) -> "Dataset":
        """As many episodes as these, drawn with replacement, in their present order.

        Copies share their id. Each counts in samplers and statistics, and has priorities of its own.
        """
        seed = check.integer("seed", seed, 0, 2**64 - 1)
        if len(self) == 1:
            warn(
                "There is only one episode, so every bootstrap of it is the same. Draw items instead: "
                "sampler.take(rng.integers(len(sampler), size=(members, batch_size)))."
            )
        return self._with_spans(folds.bootstrap(self._view.spans, seed), _BOOTSTRAP)

    def assign(self, /, **arrays: Any) -> "Dataset":
        """This dataset with further step fields, held in memory: one row for each of its steps, in order."""
        if _BOOTSTRAP in self._derivations:
            raise InvalidValueError(
                "The copies of an episode in a bootstrap share their rows. Assign before bootstrap."
            )
        view = self._view
        given = flatten(arrays)
        check_names(view.fields.keys() | given.keys())
        assigned = dict(view.assigned)
        steps = view.spans.steps
        for name, value in given.items():
            if name in view.stored_fields:
                raise InvalidValueError(f"The store already has a field {name!r}. Assign to another name.")
            values = validation.as_array(name, value)
            if values.shape[:1] != (self.num_steps,):
                raise InvalidValueError(f"{name!r} needs a row for each of {self.num_steps} steps, not {values.shape}.")
            if name == "rewards" and values.dtype == TEXT:
                raise InvalidValueError("rewards must be numbers, not text.")
            values = values.astype(np.float64 if name == "rewards" else storable_dtype(name, values.dtype), order="C")
            field = Field(name, "step", values.shape[1:], values.dtype, "text" if values.dtype == TEXT else "raw")
            check_field(field)
            assigned[name] = field, MemoryColumn(values, view.spans.starts("step"), np.cumsum(steps) - steps)
        return Dataset(replace(view, assigned=assigned), None, self._derivations | {"assigned fields"}, self._train)

    def refresh(self) -> "Dataset":
        """The store's newest version, under the same `split` and `latest`. Only the new episodes are examined.

        It is refused after any other selection, after `assign`, and for zips and URLs.
        """
        if self._live is None:
            raise InvalidValueError(
                f"refresh cannot carry {' or '.join(sorted(self._derivations))} over to new episodes. "
                "Refresh the dataset that this one came from, and derive it again."
            )
        snapshot = self._live.snapshot
        if not snapshot.source.live:
            raise InvalidValueError("refresh is for local folders: remote and zipped stores do not grow.")
        newest = Snapshot.open(snapshot.source, snapshot)
        return self if newest is snapshot else from_snapshot(newest, self._live.rules, self._live)

    def _can_refresh(self) -> bool:
        return self._live is not None and self._view.is_live

    def table(self, metadata: bool | str | Iterable[str] | Mapping[str, Any] | None = None) -> "pd.DataFrame":
        """A row per episode: id, length, return, terminated, split, metadata (a dict) and resumed.

        A concat also has store and id_in_store.

        Args:
            metadata: keys to give a column each, or True for all. "a/b" is a key in a nested dict. A dict gives each
                key a value for the episodes that lack it. A key such as "split" gets the column "metadata/split".
        """
        from replaystore.views.table import episode_table

        return episode_table(self._view, metadata)

    def stats(self, fields: str | Iterable[str] | None = None, *, quantiles: Iterable[float] = ()) -> Stats:
        """Statistics of exactly these episodes. Text has none, and of video and pictures 1,000 frames are sampled."""
        return summarize(self._view, numeric_paths(fields, self._view.fields), quantiles)

    def stored_stats(self, name: str = "train") -> Stats:
        """The statistics of the store's whole train split, whatever is selected, or those saved under `name`."""
        snapshot = self._view.snapshot
        if name == "train":
            return train_statistics(self._view, numeric_paths(None, snapshot.root.fields))
        if not isinstance(name, str) or name not in snapshot.root.statistics:
            known = ", ".join(["train", *snapshot.root.statistics])
            raise UnknownNameError(f"The store has no statistics named {name!r}. Choose from: {known}.")
        return Stats.from_dict(parse_object(snapshot.saved_statistics(name)) or {})

    def to_xarray(self) -> "xr.Dataset":
        """The fields as dask arrays along `state` and `step`, named as in the store.

        Steps have the coordinates `episode_id` and `t`, and states `state_episode_id` and `state_t`.
        """
        from replaystore.views.xarray import to_xarray

        return to_xarray(self._view)

    def save(
        self,
        path_or_url: Location,
        *,
        attrs: Mapping[str, Any] | None = None,
        private: bool | None = None,
        compression: str | Video | Jpeg | Mapping[str, Any] | None = None,
        resize: tuple[int, int] | Mapping[str, Any] | None = None,
    ) -> None:
        """Write a compact store of these episodes, with their ids, splits and the saved statistics.

        The target is a folder, a `.zip`, or either at an `s3://`, `gs://`, `az://` or `hf://datasets/` URL. The store
        is created atomically, and never replaces anything. An interrupted transfer resumes when it is run again.
        `attrs` are set in the copy, such as its "description", "license" and "citation". The copy of a ring buffer
        is an ordinary store. A new repository on the Hub is public unless `private=True`.

        A zip is uncompressed, and zarr-python's `ZipStore` reads it too. A source at a URL is read through the cache,
        so a copy can succeed although the server has lost a file; `verify` reads the server itself.

        Args:
            compression: as for `rs.create`. A field that it does not cover keeps its encoding, and its bytes are moved.
            resize: (height, width) for all pictures, or a dict of these by field or group. Resized pictures are coded
                without loss, unless `compression` asks for it. Saved statistics and attrs that describe their old
                size are left out, with a warning.
        """
        warn_of_takes_left_out(self._view)
        saving.save(self._view, path_or_url, attrs, private, compression, resize)

    def __reduce__(self) -> tuple[Any, ...]:
        view, rows = self._view, self._view.spans.rows
        if self._live is not None:
            return from_snapshot, (view.snapshot, self._live.rules)
        consecutive = len(rows) and (np.diff(rows) == 1).all()
        compact = range(rows[0], rows[-1] + 1) if consecutive else rows
        return _restore, (view.snapshot, compact, view.spans.cuts, view.assigned, self._derivations, self._train)

    def __repr__(self) -> str:
        return display.as_text(self._view)

    def _repr_html_(self) -> str:
        return display.as_html(self._view)


def _checked_along(along: str, by: str | None) -> str:
    if check.one_of("along", along, ("episode", "time", "run")) != "episode" and by is not None:
        raise InvalidValueError(f'by= groups whole episodes, and along="{along}" cuts them. Give only one.')
    return along


def _restore(
    snapshot: AnySnapshot,
    rows: Any,
    cuts: Ints | None,
    assigned: Any,
    derivations: frozenset[str],
    train: TrainPart | None = None,
) -> Dataset:
    rows = np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows.copy()
    spans = Spans(snapshot.table, rows, None if cuts is None else cuts.copy())
    return Dataset(View(snapshot, spans, assigned), None, derivations, train)


def from_snapshot(snapshot: Snapshot, rules: tuple[Rule, ...] = (), older: LiveSelection | None = None) -> Dataset:
    """The episodes that `rules` select, as a dataset that can be refreshed."""
    live = LiveSelection(snapshot, rules, older)
    return Dataset(View(snapshot, live.spans), live)


def open(path_or_url: Location, *, version: int | None = None) -> Dataset:
    """A snapshot of a store: its newest commit, or the episodes that it held at `version`."""
    snapshot = Snapshot.open(open_source(path_or_url))
    return from_snapshot(snapshot if version is None else snapshot.at_version(check.integer("version", version, 0)))


def view_of(data: Dataset) -> View:
    """The internal interface of a dataset."""
    return data._view


def can_refresh(data: Dataset) -> bool:
    return data._can_refresh()


def is_partition(data: Dataset) -> bool:
    return _PARTITION in data._derivations


def train_episodes(data: Dataset, paths: Iterable[str] = ()) -> Dataset:
    """The episodes from which samplers of `data` take the statistics of these fields. There may be none.

    That is the train part of its partition or fold, or else the whole snapshot's train split. A field that was assigned
    to a selection exists only there, so then it is those of the selection's own episodes that are among them.
    """
    view, train = data._view, data._train
    assigned = [path for path in paths if path in view.assigned]
    if not is_partition(data):
        return (data if assigned else Dataset(view.whole_store(), None)).split("train")
    if train is None:
        raise InvalidValueError(
            "The store's train statistics would leak this partition's validation episodes into training. Call one "
            'part "train", or pass the statistics of the part that you train on: normalize=part.stats().'
        )
    if all(train.assigned.get(path) == view.assigned[path] for path in assigned):
        return _restore(view.snapshot, train.rows, train.cuts, train.assigned, data._derivations, train)
    return data if train.holds_dataset else data[:0]
