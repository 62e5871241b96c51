"""Many episodes that are given as arrays, and are checked and converted without a Python loop over them."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import xxhash
from numpy.typing import NDArray

from replaystore._arrays import Array, Ints
from replaystore._nesting import is_under
from replaystore.dataset.runs import NewRuns, OpenRuns, choose_split
from replaystore.dataset.validation import EpisodeInput, cast, check_field_names, check_row_shape, may_round
from replaystore.errors import InvalidValueError
from replaystore.schema import TEXT, Field, storable_dtype
from replaystore.storage.commit import Commit, StoredEpisodes
from replaystore.storage.format import checksums, records
from replaystore.storage.format.options import StoreOptions
from replaystore.views.splits import are_val


@dataclass(eq=False)
class EpisodeArrays:
    """N episodes, for `WriterCore.add_arrays`. The arrays are not changed, and not kept.

    Attributes:
        rows: by flat field name, the episodes' rows end to end: `lengths + 1` of a state field, `lengths` of a step
            field. The last state of an episode with NO_LAST_OBSERVATION is ignored.
        flags: `records.TERMINATED`, `RESUMED` and `NO_LAST_OBSERVATION`.
        splits: indices into `split_names`, or -1 to choose as `add_episode` does. None is -1 for all.
        ids: from `WriterCore.reserve_ids`, in any order. None takes the store's next ids.
        metadata: each episode's, from `encode_metadata`.
        published: not empty once the episodes are in the store, even if an interrupt hid that from the caller.
    """

    rows: dict[str, Array]
    lengths: Ints
    flags: Ints
    splits: Ints | None = None
    split_names: Sequence[str] = ("train", "val")
    ids: Ints | None = None
    metadata: Sequence[bytes] | None = None
    published: list[None] = field(default_factory=list)

    def fields(self, options: StoreOptions, declared: StoreOptions) -> dict[str, Field]:
        """The fields of a store that starts with these episodes."""
        steps = int(self.lengths.sum())
        first = {name: rows[: self.lengths[0] + (len(rows) > steps)] for name, rows in self.rows.items()}
        return EpisodeInput(first, copy=False).fields(options, declared)

    def conform(self, fields: dict[str, Field], options: StoreOptions) -> StoredEpisodes:
        """The episodes in the store's dtypes."""
        check_field_names(self.rows.keys(), fields)
        lengths = np.asarray(self.lengths, np.int64)
        flags = np.asarray(self.flags, np.int64)
        described = (flags, self.splits, self.ids, self.metadata)
        if lengths.min() < 1 or any(len(values) != len(lengths) for values in described if values is not None):
            raise InvalidValueError("Every episode needs at least one step, and one of each value that describes it.")
        state_ends = np.cumsum(lengths + 1)
        unseen = state_ends[flags & records.NO_LAST_OBSERVATION != 0] - 1
        converted = {}
        for name, known in fields.items():
            rows = self.rows[name]
            storable_dtype(name, rows.dtype)
            rows = rows[:, 0] if name == "rewards" and rows.shape[1:] == (1,) else rows
            check_row_shape(known, rows.shape[1:])
            count = int(state_ends[-1]) - (0 if known.kind == "state" else len(lengths))
            if len(rows) != count:
                raise InvalidValueError(
                    f"{name!r} is a {known.kind} field, so these episodes need {count} rows of it, not {len(rows)}."
                )
            if known.kind == "state" and len(unseen):
                rows = rows.copy()
                rows[unseen] = rows[unseen - 1]
            converted[name] = cast(name, rows, known.dtype, may_round(name, options))
        return StoredEpisodes(converted, lengths, flags, self.metadata)

    def ids_in(self, commit: Commit) -> Ints:
        if self.ids is None:
            return np.arange(commit.next_id, commit.next_id + len(self.lengths))
        ids = np.sort(self.ids)
        if ids[0] < 0 or ids[-1] >= commit.next_id or (ids[1:] == ids[:-1]).any():
            raise InvalidValueError("The ids of episodes must be distinct, and reserved.")
        return np.array(self.ids, np.int64)

    def split_codes(self, commit: Commit, stored: StoredEpisodes, ids: Ints, open_runs: OpenRuns) -> Ints:
        """Each episode's index into the store's splits. Truncated episodes are left in `open_runs`."""
        options = commit.root.options
        given = np.full(len(ids), -1) if self.splits is None else np.asarray(self.splits)
        open_runs.make_room(len(ids))
        if (stored.flags & records.RESUMED).any():
            return self._follow_runs(commit, stored, ids, given, open_runs)
        codes = np.empty(len(ids), np.int64)
        if given.min() < 0:
            codes[:] = are_val(ids, options.val_fraction, options.split_seed)  # every store has train, then val
        if given.max() >= 0:
            named = given[given >= 0]
            code_of = np.empty(len(self.split_names), np.int64)
            for index in dict.fromkeys(named.tolist()):  # new splits are listed in the order of their first use
                code_of[index] = commit.split_code(self.split_names[index])
            codes[given >= 0] = code_of[named]
        truncated = np.flatnonzero(stored.flags & records.TERMINATED == 0)
        if len(truncated):
            hashes = _observation_hashes(stored, np.cumsum(stored.steps + 1)[truncated] - 1)
            open_runs.leave_new_runs_open(NewRuns(hashes, codes[truncated], commit.root.splits))
        return codes

    def _follow_runs(self, commit: Commit, stored: StoredEpisodes, ids: Ints, given: Ints, open_runs: OpenRuns) -> Ints:
        """`split_codes`, one episode after another, because each may resume the one before."""
        ends = np.cumsum(stored.steps + 1)
        firsts = _observation_hashes(stored, ends - stored.steps - 1).tolist()
        lasts = _observation_hashes(stored, ends - 1).tolist()
        codes = np.empty(len(ids), np.int64)
        for k, flags in enumerate(stored.flags.tolist()):
            resumed = bool(flags & records.RESUMED)
            run = open_runs.find(firsts[k] if resumed else None)
            name = self.split_names[given[k]] if given[k] >= 0 else None
            codes[k] = commit.split_code(choose_split(run, name, resumed, int(ids[k]), commit.root.options))
            if not flags & records.TERMINATED:
                open_runs.leave_open(lasts[k], run)
        return codes


def _observation_hashes(stored: StoredEpisodes, states: Ints) -> NDArray[np.uint64]:
    """What `EpisodeInput.observation_hash` gives for each of these state rows, of which there is at least one."""
    observed = [rows.take(states, 0) for name, rows in stored.rows.items() if is_under(name, "observations")]
    if any(rows.dtype == TEXT for rows in observed):
        pieces = map(b"".join, zip(*map(_row_bytes, observed), strict=True))
        return np.fromiter(map(xxhash.xxh3_64_intdigest, pieces), np.uint64, len(states))
    parts = [rows.reshape(len(states), -1).view(np.uint8) for rows in observed]
    data = np.hstack(parts) if len(parts) > 1 else parts[0]
    compiled = len(states) >= checksums.MIN_COMPILED_EPISODES
    return checksums.of_pieces(data.reshape(-1), np.full(len(states), data.shape[1]), compiled).view(np.uint64)


def _row_bytes(rows: Array) -> list[bytes]:
    if rows.dtype == TEXT:
        return [repr([row]).encode() for row in rows.tolist()]
    return [row.tobytes() for row in rows.reshape(len(rows), -1)]


class Reservation:
    """The newest stretch of ids that a writer has reserved, and the first id above those of them that it has used."""

    def __init__(self) -> None:
        self._unused = range(0)
        self._lock = threading.RLock()  # one thread reserves while another commits

    def extend(self, ids: range) -> None:
        with self._lock:
            if ids.start >= self._unused.stop:  # or else another thread has reserved later ids meanwhile
                follows = self._unused.stop == ids.start
                self._unused = range(self._unused.start if follows else ids.start, ids.stop)

    def use(self, largest_id: int) -> None:
        with self._lock:
            self._unused = range(max(self._unused.start, largest_id + 1), self._unused.stop)

    def has_unused(self) -> bool:
        return len(self._unused) > 0

    def give_back(self, commit: Commit) -> None:
        """Lower the next id to the first unused one, unless later ids were given out since."""
        unused = self._unused
        self._unused = range(0)
        if commit.next_id == unused.stop:
            commit.next_id = unused.start
