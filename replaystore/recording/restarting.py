"""A step in which some environments end and start again, with one compiled call for all that describes them."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from replaystore._arrays import Array, Ints
from replaystore._jit import kernel
from replaystore.recording.lanes import COLUMNS, FIRST_STEP, FLAGS, ID, PLACE, ROW, SPLIT, STEPS, Lanes
from replaystore.storage.columns.copying import put_rows
from replaystore.storage.format.records import NO_LAST_OBSERVATION, TERMINATED


def step_and_restart(
    lanes: Lanes,
    values: Mapping[str, Array],
    ended: Ints,
    terminated: NDArray[np.bool_],
    finals: Mapping[str, Array] | None,
    names: Ints,
    splits: Ints,
) -> None:
    """`write` for all lanes, none of which is idle, and then `finish` and `begin` for those of `ended`.

    Args:
        terminated, finals: for each of `ended`. Without `finals` the last states were never seen.
        names: [3, len(ended)]: the FLAGS, ID and SPLIT of the new episodes.
        splits: for each lane, the SPLIT that its episodes get instead, or -1.
    """
    log = lanes.log
    count = len(ended)
    log.make_room(lanes.metadata.take(ended).tolist())
    opened = np.empty((SPLIT + 1, count), np.int64)
    heads = lanes.heads + 1
    last = heads.take(ended)
    flags = NO_LAST_OBSERVATION if finals is None else 0
    end_step = _restart(
        *(lanes.open, ended, terminated, flags, names, splits),
        *(log.table, log.count, log.end_row, log.end_step),
        *(heads, opened),
    )
    for name, field in lanes.fields.items():
        rows = lanes.arrays[name]
        if field.kind == "state":
            put_rows(rows, heads, values[name])
            put_rows(rows, last, rows.take(last - 1, axis=0) if finals is None else finals[name])
        else:
            put_rows(rows, lanes.heads, values[name])
    lanes.open[: SPLIT + 1, ended] = opened
    lanes.heads = heads
    log.end_step = end_step
    log.end_row += count
    log.count += count
    lanes.changes += 1


@kernel
def _restart(
    episodes: Ints,
    ended: Ints,
    terminated: NDArray[np.bool_],
    flags: int,
    names: Ints,
    splits: Ints,
    table: Ints,
    count: int,
    end_row: int,
    end_step: int,
    heads: Ints,
    opened: Ints,
) -> int:
    """Write the log's entries from `count` on, move `heads` on to the new episodes, and describe those in `opened`."""
    for k in range(len(ended)):
        env, entry = ended[k], count + k
        for column in range(COLUMNS):
            table[column, entry] = episodes[column, env]
        table[STEPS, entry] = heads[env] - episodes[PLACE, env]
        table[FLAGS, entry] |= flags | (TERMINATED if terminated[k] else 0)
        table[FIRST_STEP, entry] = end_step
        table[ROW, entry] = end_row + k
        end_step += table[STEPS, entry]
        heads[env] += 1
        opened[PLACE, k] = heads[env]
        opened[STEPS, k] = -1
        opened[FLAGS, k] = names[0, k]
        opened[ID, k] = names[1, k]
        opened[SPLIT, k] = names[2, k] if splits[env] < 0 else splits[env]
    return end_step
