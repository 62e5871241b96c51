"""Evicting the oldest episodes of a ring buffer, and the capacities that it can change to."""

import numpy as np

from replaystore.errors import InvalidValueError
from replaystore.storage.columns.encoded.column import open_field
from replaystore.storage.columns.encoding import open_column
from replaystore.storage.episode_table import checked_rows, rows_at
from replaystore.storage.format import records
from replaystore.storage.format.options import StoreOptions
from replaystore.storage.format.root import AMENDMENT_DETAILS, AMENDMENTS, DELETED, EPISODES, Root, bytes_array
from replaystore.storage.media.decoding import check_digest
from replaystore.storage.sources.folder import Folder

_MAX_SHARD_RATIO = 128  # a new ring has 8 to 16 shards in each array, so a grown one has up to about 2,000


def check_capacity(root: Root, options: StoreOptions) -> None:
    """Refuse a capacity that does not suit the store's shards, whose size was fixed by its first episode."""
    advice = "Create a store with that capacity, and fill it with add_episodes(rs.open(path))."
    if not root.options.is_ring:
        raise InvalidValueError(f"This store is not a ring buffer, and so never evicts. {advice}")
    if not options.is_ring:
        raise InvalidValueError("A ring buffer needs keep_steps or keep_episodes. Its save() is an ordinary store.")
    fitting = Root(options, {}).with_fields(list(root.fields.values())).layouts
    if any(new.shard_rows > _MAX_SHARD_RATIO * root.layouts[array].shard_rows for array, new in fitting.items()):
        raise InvalidValueError(
            f"This ring buffer's files were sized for under 1/{_MAX_SHARD_RATIO} of that capacity, so it would need "
            f"thousands of them. {advice}"
        )


def evict(folder: Folder, root: Root) -> Root:
    """`root` without the oldest episodes that exceed its capacity. The newest always stays.

    A deleted episode takes disk space until it is evicted, so it counts like any other.
    """
    options, first, end = root.options, root.first, root.end
    min_step = end.steps - (options.keep_steps or end.steps)
    row = max(first.episodes, end.episodes - (options.keep_episodes or end.episodes))
    if row == first.episodes and first.steps >= min_step:
        return root
    table = open_column(folder, root, EPISODES)
    size = 16
    while True:  # find the first episode that starts at `min_step` or later, in ever larger reads
        _, rows = next(checked_rows(table, row, min(row + size, end.episodes)))
        skip = min(int(np.searchsorted(rows[:, records.FIRST_STEP], min_step)), len(rows) - 1)
        record = rows[skip].tolist()
        row += skip
        size *= 4
        if record[records.FIRST_STEP] >= min_step or row == end.episodes - 1:
            break
    if row == first.episodes:
        return root
    steps, metadata = record[records.FIRST_STEP], record[records.FIRST_BYTE]
    deleted = _first_kept(folder, root, DELETED, records.DELETED_ROW, row)
    first = first._replace(episodes=row, steps=steps, metadata=metadata, deleted=deleted)
    if (amendments := _first_kept(folder, root, AMENDMENTS, records.AMENDED_ROW, row)) > first.amendments:
        last = rows_at(open_column(folder, root, AMENDMENT_DETAILS), np.array([amendments - 1]))
        freed = min(max(int(last[0, records.Detail.END_BYTE]), first.amendment_bytes), end.amendment_bytes)
        first = first._replace(amendments=amendments, amendment_bytes=freed)
    root = root.with_counts(first=first, last_eviction=root.commit)
    return root.with_counts(byte_extents={name: _byte_extent(folder, root, name) for name in root.byte_extents})


def _first_kept(folder: Folder, root: Root, array: str, column: int, first_episode: int) -> int:
    """The first deletion or amendment to keep. The leading ones that refer to evicted episodes can go too."""
    first, end = root.extent(array)
    size = 16
    while first < end:
        _, rows = next(checked_rows(open_column(folder, root, array), first, min(first + size, end)))
        gone = np.logical_and.accumulate(rows[:, column] < first_episode)
        first += int(gone.sum())
        size *= 4
        if not gone[-1]:
            break
    return first


def _byte_extent(folder: Folder, root: Root, name: str) -> tuple[int, int]:
    first_row, end_row = root.extent(name)
    end = root.byte_extents[name][1]
    return (_first_byte(folder, root, name), end) if first_row < end_row else root.freed_extent(bytes_array(name), end)


def _first_byte(folder: Folder, root: Root, name: str) -> int:
    """Where the oldest episode's files start. Bytes before it are freed, so a damaged index must not be believed."""
    column = open_field(folder, root, name)
    row = column.index.first
    try:
        rows = column.read_encoded(row, row + 1)
        check_digest(rows.data, rows.index[0])
    except ValueError:  # which includes DamagedFileError
        return root.byte_extents[name][0]  # free nothing until the damaged episode is evicted too
    return int(rows.index[0, records.START])
