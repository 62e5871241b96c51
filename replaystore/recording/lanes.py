"""The episodes of many environments in memory: a lane of rows for each environment, and a log of finished episodes.

An episode of T steps at place p has its states in rows p to p + T of a lane, and its steps in rows p to p + T - 1.
Every change first writes where nothing reads yet, and then takes effect in assignments with no call between them.
"""

from collections.abc import Callable, Mapping

import numpy as np

from replaystore._arrays import Array, Ints
from replaystore._interrupts import deferred
from replaystore.dataset.validation import cast
from replaystore.schema import Field, row_bytes
from replaystore.storage.columns.base import run_rows
from replaystore.storage.columns.copying import move_runs, put_rows

# What describes an episode. ID and SPLIT are -1 if the commit chooses them. FIRST_STEP and ROW are its places in the
# store's step fields and episode table, which are foreseen until it is committed.
PLACE, STEPS, FLAGS, ID, SPLIT, ENV, FIRST_STEP, ROW, COLUMNS = range(9)

_BYTES = 24 << 20  # of all lanes, while episodes are short
_MIN_ROWS, _MAX_ROWS = 16, 1 << 14  # of one lane, likewise
_SHRINK_BYTES = 256 << 20  # larger lanes are made smaller once they are mostly empty


def _with_room(entries: Ints, more: int) -> Ints:
    """A copy with room for at least `more` entries. An entry's values are adjacent, so it costs one cache miss."""
    count = entries.shape[1]
    table = np.empty((COLUMNS, 3 * (count + more) // 2 + 64), np.int64, order="F")
    table[:, :count] = entries
    return table


class EpisodeLog:
    """Finished episodes in the order of finishing. Column k of `table` is entry k.

    Attributes:
        count: how many entries there are.
        committed: the entries before this are in the store.
        stored: the entries before this are no longer in the lanes.
        first: a ring buffer has evicted the entries before this.
        dropped: how many entries were removed from the front. `dropped + k` names entry k for ever.
        metadata: of the entries from `stored` on.
        end_row, end_step: the ROW and the FIRST_STEP of the next entry.
    """

    def __init__(self, table: Ints | None = None, end_row: int = 0, end_step: int = 0) -> None:
        entries = np.empty((COLUMNS, 0), np.int64) if table is None else table
        self.table = _with_room(entries, 0)
        self.count = self.committed = self.stored = entries.shape[1]
        self.first = self.dropped = 0
        self.metadata: list[bytes] = []
        self.end_row = end_row
        self.end_step = end_step

    def make_room(self, metadata: list[bytes]) -> None:
        """Make room past the end for the entries that have this metadata, and write it there."""
        if self.count + len(metadata) > self.table.shape[1]:
            self.table = _with_room(self.table[:, : self.count], len(metadata))
        self.metadata[self.count - self.stored :] = metadata

    def stage(self, entries: Ints, metadata: list[bytes]) -> int:
        """Write entries past the end, and return the FIRST_STEP that follows them."""
        self.make_room(metadata)
        ends = entries[STEPS].cumsum() + self.end_step
        entries[FIRST_STEP] = ends - entries[STEPS]
        entries[ROW] = np.arange(self.end_row, self.end_row + len(metadata))
        self.table[:, self.count : self.count + len(metadata)] = entries
        return int(ends[-1])

    def release(self) -> None:
        """Note that all entries are read from the store from now on, and forget the evicted ones if they are many."""
        drop = self.first if 2 * self.first >= self.count else 0
        table = _with_room(self.table[:, drop : self.count], 0) if drop else self.table
        self.table = table
        self.count = self.committed = self.stored = self.count - drop
        self.first -= drop
        self.dropped += drop
        self.metadata = []


class Lanes:
    """A lane holds its environment's open episode, after the finished ones that `compact` has yet to free.

    Attributes:
        states: those of `fields` that are state fields.
        arrays: by field, the rows of all lanes.
        open: a column for each environment's open episode. Its STEPS is not kept: see `steps`.
        heads: the row of each lane's newest state.
        metadata: of each open episode, encoded.
        changes, layouts: how often the episodes have changed, and how often their rows have moved.
    """

    def __init__(self, num_envs: int) -> None:
        self.fields: dict[str, Field] = {}
        self.states: dict[str, Field] = {}
        self.arrays: dict[str, Array] = {}
        self.log = EpisodeLog()
        self._bounds = np.arange(num_envs + 1) * 4  # lane i has the rows from `_bounds[i]` up to `_bounds[i + 1]`
        self.open = np.full((COLUMNS, num_envs), -1, np.int64)
        self.open[PLACE] = self._bounds[:-1]
        self.open[ENV] = np.arange(num_envs)
        self.heads: Ints = self._bounds[:-1] - 1
        self.metadata = np.full(num_envs, b"", object)
        self.idle = num_envs  # how many lanes have no open episode
        self.changes = self.layouts = 0
        self._room = 0  # every lane has at least this many free rows

    def steps(self) -> Ints:
        """The steps of each open episode so far, or -1 if the environment has none."""
        steps: Ints = self.heads - self.open[PLACE]
        return steps

    def claim_room(self) -> bool:
        """Whether every lane has room for a step and a new episode's first state. If not, `compact` makes it."""
        if self._room < 2:
            self._room = int((self._bounds[1:] - self.heads).min()) - 1
        self._room -= 2
        return self._room >= 0

    def begin(self, envs: Ints, states: Mapping[str, Array]) -> None:
        """Open episodes in idle lanes, whose columns of `open` the caller has filled in."""
        places = self.open[PLACE].take(envs)
        for name, values in states.items():
            self.arrays[name][places] = values
        idle = self.idle - len(envs)
        self.heads[envs] = places
        self.idle = idle
        self.changes += 1

    def write(self, envs: Ints | None, values: Mapping[str, Array]) -> Ints:
        """Write a step for these lanes, or for all. It takes effect when `advance` is given the returned heads."""
        now = self.heads if envs is None else self.heads.take(envs)
        after = now + 1
        for name, field in self.fields.items():
            put_rows(self.arrays[name], after if field.kind == "state" else now, values[name])
        if envs is None:
            return after
        heads = self.heads.copy()
        heads[envs] = after
        return heads

    def append(self, values: Mapping[str, Array], flags: int | None = None) -> None:
        """`write` and `advance`, or with `flags` `finish`, if there is just one lane."""
        head = self.heads.item()
        for name, field in self.fields.items():
            self.arrays[name][head + (field.kind == "state"), ...] = values[name]
        if flags is not None:
            log = self.log
            log.make_room(self.metadata.tolist())
            entry = self.open[:, 0].tolist()
            entry[STEPS] = head + 1 - entry[PLACE]
            entry[FLAGS] |= flags
            entry[FIRST_STEP] = log.end_step
            entry[ROW] = log.end_row
            log.table[:, log.count] = entry
            self.open[PLACE, 0] = head + 2
            self.idle = 1
            log.end_step += entry[STEPS]
            log.end_row += 1
            log.count += 1
        self.heads[0] = head + 1
        self.changes += 1

    def advance(self, heads: Ints) -> None:
        self.heads = heads
        self.changes += 1

    def finish(self, heads: Ints, envs: Ints, flags: Ints | int) -> None:
        """`advance`, and move the episodes of `envs` to the log. Each has at least one step."""
        log = self.log
        entries = self.open.take(envs, axis=1)
        last = heads.take(envs)
        entries[STEPS] = last - entries[PLACE]
        entries[FLAGS] |= flags
        end_step = log.stage(entries, self.metadata.take(envs).tolist())
        count = len(envs)
        self.heads = heads
        self.open[PLACE][envs] = last + 1
        self.idle += count
        log.end_step = end_step
        log.end_row += count
        log.count += count
        self.changes += 1

    def discard(self, envs: Ints) -> None:
        """Forget the open episodes of these lanes."""
        heads = self.open[PLACE].take(envs) - 1
        idle = self.idle + len(envs)
        self.heads[envs] = heads
        self.idle = idle
        self.changes += 1

    def rows(self, entries: Ints) -> dict[str, Array]:
        """The rows of episodes, end to end."""
        rows = {}
        for name, field in self.fields.items():
            array = self.arrays[name]
            counts = entries[STEPS] + (field.kind == "state")
            ends = counts.cumsum()
            rows[name] = np.empty((ends[-1], *array.shape[1:]), array.dtype)
            move_runs(rows[name], ends - counts, array, entries[PLACE], counts)
        return rows

    def set_fields(self, fields: dict[str, Field], may_round: Callable[[str], bool]) -> None:
        """Add fields, or change their dtypes. If a value does not fit, this raises and nothing is changed."""
        finished = self.log.table[:, self.log.stored : self.log.count]
        steps = self.steps()
        places = np.append(finished[PLACE], self.open[PLACE, steps >= 0])
        steps = np.append(finished[STEPS], steps[steps >= 0])
        arrays = {}
        for name, field in fields.items():
            old = self.arrays.get(name)
            if old is not None and (old.dtype, old.shape[1:]) == (field.dtype, field.shape):
                arrays[name] = old
                continue
            arrays[name] = np.empty((self._bounds[-1], *field.shape), field.dtype)
            if old is not None and len(rows := run_rows(places, steps + (field.kind == "state"))):
                arrays[name][rows] = cast(name, old[rows], field.dtype, may_round(name))
        states = {name: field for name, field in fields.items() if field.kind == "state"}
        self.arrays = arrays
        self.fields = fields
        self.states = states
        self.layouts += 1

    def compact(self) -> None:
        """Free the rows of finished episodes, which must be committed, and make room in every lane."""
        used = self.steps() + 1
        size = sum(map(row_bytes, self.fields.values())) or _BYTES
        bounds = self._next_bounds(used, size)
        arrays = self.arrays
        moved = np.flatnonzero(self.open[PLACE] != bounds[:-1])
        if bounds is not self._bounds:
            arrays = {name: np.empty((bounds[-1], *old.shape[1:]), old.dtype) for name, old in arrays.items()}
            moved = np.arange(len(used))
        with deferred():
            for name, old in self.arrays.items():
                move_runs(arrays[name], bounds[moved], old, self.open[PLACE, moved], used[moved])
            self.arrays = arrays
            self._bounds = bounds
            self.open[PLACE] = bounds[:-1]
            self.heads = bounds[:-1] + used - 1
            self._room = 0
            self.log.release()
            self.layouts += 1

    def _next_bounds(self, used: Ints, size: int) -> Ints:
        """Each lane gets several times as many free rows as `compact` moves, so that it moves a row rarely."""
        common = max(min(_BYTES // (size * len(used)), _MAX_ROWS), _MIN_ROWS, 4 * int(used.mean()))
        wanted = np.maximum(2 * used, common)
        total = int(self._bounds[-1])
        is_wasteful = total * size > _SHRINK_BYTES and total > 8 * wanted.sum()
        if (np.diff(self._bounds) - used).min() >= common // 4 and not is_wasteful:
            return self._bounds
        return np.append(0, wanted.cumsum())
