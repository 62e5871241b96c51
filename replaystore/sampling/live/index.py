"""`LiveIndex` numbers the items of finished episodes in their order, then those of open episodes by environment."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaystore._arrays import Ints
from replaystore._jit import kernel
from replaystore.recording.lanes import FIRST_STEP, FLAGS, ID, PLACE, ROW, SPLIT, STEPS, EpisodeLog
from replaystore.recording.live import LiveEpisodes
from replaystore.sampling.batch.index import ItemLocations, part_starts
from replaystore.sampling.batch.plan import OpenRule
from replaystore.storage.columns.joined import IN_MEMORY
from replaystore.storage.format.records import NO_LAST_OBSERVATION, RESUMED, TERMINATED
from replaystore.views.spans import Spans


class _Entries(Spans):
    """Entries of the log, as far as counting their items needs."""

    def __init__(self, entries: Ints) -> None:
        self._entries = entries

    def __len__(self) -> int:
        return int(self._entries.shape[1])

    @property
    def steps(self) -> Ints:
        steps: Ints = self._entries[STEPS]
        return steps

    @property
    def flags(self) -> NDArray[Any]:
        flags: Ints = self._entries[FLAGS]
        return flags


class LiveIndex:
    """It describes the episodes as they were at `catch_up`. The table's lock must be held from then on.

    Attributes:
        log: a new one starts the counts again.
        totals: for each entry of the log, the items before it. They run on when entries are evicted or dropped.
        open_totals: the number of each environment's first open item, and then the count of all items.
        version: changes whenever the items do.
    """

    def __init__(self, live: LiveEpisodes, counts: Callable[[Spans], Ints], overhang: int = 0) -> None:
        self._lanes = live.table.lanes
        self._split = live.split_code
        self._counts = counts
        self._overhang = overhang  # as in `ItemIndex`, for the finished episodes
        self.log = EpisodeLog()
        self.totals = np.zeros(1, np.int64)
        self._dropped = self._counted = 0
        self.open_totals = np.zeros(len(self._lanes.heads) + 1, np.int64)
        self.version: object = None
        self.size = self.finished = 0

    def __len__(self) -> int:
        return self.size

    def catch_up(self, rule: OpenRule) -> None:
        lanes = self._lanes
        version = lanes.changes, lanes.layouts, rule
        if version != self.version:
            self.version = None
            log = lanes.log
            if log is not self.log or log.dropped != self._dropped or log.count != self._counted:
                self._count_finished(log)
            self.finished = max(self.totals.item(log.count) - self.totals.item(log.first) - self._overhang, 0)
            self.size = _count_open(lanes.open, lanes.heads, self._split, *rule, self.finished, self.open_totals)
            self.version = version

    def _count_finished(self, log: EpisodeLog) -> None:
        """Counts that were written once are never changed in place, so a slice of `totals` stays true."""
        totals, counted = self.totals, self._counted
        drop = log.dropped - self._dropped
        if log is not self.log:
            totals = np.zeros(1, np.int64)
            counted = 0
        elif drop:
            totals = totals[min(drop, counted) :]
            counted = max(counted - drop, 0)
        if len(totals) <= log.count:
            totals = np.append(totals[: counted + 1], np.empty(log.count - counted + log.count // 2 + 64, np.int64))
        counts = self._counts(_Entries(log.table[: FLAGS + 1, counted : log.count].copy()))
        _add_up(counts, log.table, self._split, counted, totals)
        self.log = log
        self.totals = totals
        self._dropped = log.dropped
        self._counted = log.count

    def locate_parts(self, indices: Ints) -> ItemLocations:
        """As `ItemIndex.locate_parts`. An item of an open episode has one part."""
        log, lanes = self.log, self._lanes
        totals = self.totals[log.first : log.count + 1]
        skipped = totals[-1] - totals[0] - self.open_totals[0]  # the starts in finished episodes that do not fit yet
        numbers = indices + skipped * (indices >= self.open_totals[0])
        starts = part_starts(numbers, totals.searchsorted(numbers + totals[0], "right") - 1, totals, self._overhang)
        finished = log.table, self.totals, log.first, log.count, log.stored
        return ItemLocations(*_locate(starts, *finished, lanes.open, lanes.heads, self.open_totals + skipped))

    def episodes(self) -> tuple[Ints, Ints]:
        """The id of each episode, and the number of its first item followed by the count of all items."""
        log = self.log
        starts = np.minimum(self.totals[log.first : log.count] - self.totals[log.first], self.open_totals[0])
        return np.append(log.table[ID, log.first : log.count], self._lanes.open[ID]), np.append(
            starts, self.open_totals
        )

    def find(self, indices: Ints) -> Ints:
        log, lanes = self.log, self._lanes
        return _locate(
            indices, log.table, self.totals, log.first, log.count, log.stored, lanes.open, lanes.heads, self.open_totals
        )


@kernel
def _add_up(counts: Ints, table: Ints, split: int, first: int, totals: Ints) -> None:
    for k in range(len(counts)):
        totals[first + k + 1] = totals[first + k] + (counts[k] if split < 0 or table[SPLIT, first + k] == split else 0)


@kernel
def _count_open(
    episodes: Ints, heads: Ints, split: int, needed: int, stride: int, if_resumed: int, total: int, totals: Ints
) -> int:
    for env in range(len(heads)):
        totals[env] = total
        steps = heads[env] - episodes[PLACE, env]
        spare = steps - needed - (if_resumed if episodes[FLAGS, env] & RESUMED else 0)
        if steps >= 0 and spare >= 0 and (split < 0 or episodes[SPLIT, env] == split):
            total += 1 + (spare if stride == 1 else spare // stride)
    totals[len(heads)] = total
    return total


@kernel
def _search(totals: Ints, first: int, count: int, items: Ints, shift: int, found: Ints) -> None:
    """The last of `count` places from `first` on whose total is at most `item + shift`, or else `first`.

    `totals` goes on one place further. Each item first tries the place that it has if all episodes are equally long.
    The rest take each step of a binary search together, and without branches, so that their cache misses overlap.
    """
    if count < 2:
        found[:] = first
        return
    last, lowest = first + count - 1, totals[first]
    scale = count / max(totals[first + count] - lowest, 1)
    missed = np.empty(len(items), np.int64)
    left = 0
    for i in range(len(items)):
        number = items[i] + shift
        place = min(first + int(max(number - lowest + 0.5, 0.0) * scale), last)
        found[i] = place
        missed[np.uint64(left)] = i
        is_late = (place > first) & (totals[np.uint64(place)] > number)
        is_early = (place < last) & (totals[np.uint64(place + 1)] <= number)
        left += is_late | is_early
    numbers = items[missed[:left]] + shift
    places = np.full(left, first)
    while count > 1:
        half = count // 2
        for i in range(left):
            places[i] += half & ((totals[np.uint64(places[i] + half)] - numbers[i] - 1) >> 63)
        count -= half
    for i in range(left):
        found[missed[i]] = places[i]


@kernel
def _locate(
    indices: Ints,
    table: Ints,
    totals: Ints,
    first: int,
    count: int,
    stored: int,
    episodes: Ints,
    heads: Ints,
    open_totals: Ints,
) -> Ints:
    out = np.empty((9, len(indices)), np.int64)
    state, step, t, end, last = out[0], out[1], out[2], out[3], out[4]
    terminated, resumed, episode_id, first_t = out[5], out[6], out[7], out[8]
    entries, envs, flags = last, resumed, terminated  # scratch space, until the last loop overwrites it
    _search(totals, first, count - first, indices, totals[first], entries)
    _search(open_totals, 0, len(heads), indices, 0, envs)
    if count > first:  # the lookups have a loop of their own, so that the cache misses overlap
        for i in range(len(indices)):
            entry = np.uint64(entries[i])
            end[i], flags[i], episode_id[i] = table[STEPS, entry], table[FLAGS, entry], table[ID, entry]
            step[i], state[i] = table[FIRST_STEP, entry], table[ROW, entry]
    finished, shift = open_totals[0], totals[first]
    for i in range(len(indices)):
        entry, env = np.uint64(entries[i]), np.uint64(envs[i])
        if indices[i] >= finished:
            t[i] = indices[i] - open_totals[env]
            end[i], flags[i], episode_id[i] = heads[env] - episodes[PLACE, env], episodes[FLAGS, env], episodes[ID, env]
            state[i] = step[i] = IN_MEMORY + episodes[PLACE, env]
            continue
        t[i] = indices[i] + shift - totals[entry]
        if entries[i] < stored:
            state[i] += step[i]  # each earlier episode has one more state than steps
        else:
            state[i] = step[i] = IN_MEMORY + table[PLACE, entry]
    for i in range(len(indices)):
        flag = flags[i]
        last[i] = end[i] - (flag & NO_LAST_OBSERVATION != 0)
        terminated[i], resumed[i], first_t[i] = flag & TERMINATED, flag & RESUMED != 0, 0
    return out
