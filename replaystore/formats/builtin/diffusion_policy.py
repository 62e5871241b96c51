"""diffusion_policy's replay buffers: a Zarr group with `data/<key>`, all episodes end to end, and `meta/episode_ends`.

Keys are free. All but the action, and a reward or an end flag under a usual name, are observations.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from replaystore._messages import counted
from replaystore.errors import InvalidValueError, NotFoundError
from replaystore.formats.containers import files, lazy, zarr_arrays
from replaystore.formats.log import ConversionLog, listed
from replaystore.formats.options import ReadOptions
from replaystore.formats.segmenting.names import usual_meaning
from replaystore.formats.source import SourceDataset, SourceRows
from replaystore.schema import is_image

ENDS = "meta/episode_ends"
FIELDS = "replaystore_fields"  # an attribute of our own exports: field -> key


def read(path: Path, options: ReadOptions, notes: ConversionLog) -> SourceDataset:
    if (path.parent / "videos").is_dir() and path.name == "replay_buffer.zarr":
        notes.left_out("The camera recordings in 'videos', beside the replay buffer")
    return SourceDataset([partial(_rows, path)])


def _rows(path: Path, options: ReadOptions, notes: ConversionLog) -> Iterator[SourceRows]:
    with zarr_arrays.opened(path) as group:
        roots = [key.removesuffix(ENDS) for key in group.metadata if f"/{key}".endswith(f"/{ENDS}")]
        if len(roots) != 1:
            raise InvalidValueError(
                f"{path} is not one diffusion_policy replay buffer, which has {ENDS!r}: it holds "
                f"{listed(group.metadata) or 'no array'}. Open it with zarr, and pass its arrays to convert as a dict."
            )
        root = roots[0]  # a zip may wrap the group in a folder
        ends = _ends(path, group, root + ENDS)
        keys = _keys(group, f"{root}data/", options, notes)
        arrays = {name: group.array(key) for name, key in keys.items()}
        for name, array in arrays.items():
            if array.shape[0] < ends[-1]:
                raise files.damaged(path, f"{name!r:.80} has {array.shape[0]:,} rows, and episodes need {ends[-1]:,}")
        count = max((array.shape[0] for array in arrays.values()), default=0)
        notes.read(rows=count, keys=[key.removeprefix(f"{root}data/") for key in group.metadata])
        notes.used([root + ENDS])
        if surplus := count - ends[-1]:
            notes.left_out("What follows the last episode's end", rows=surplus)
        if other := [key for key in group.metadata if not key.startswith(f"{root}data/") and key != root + ENDS]:
            notes.left_out(f"{listed(other)}, which is outside 'data'", keys=other)

        meaning = {target: key for target, key in usual_meaning(arrays).items() if "observations" not in target}
        meaning = group.document(f"{root}.zattrs").get(FIELDS, meaning)
        meaning = {target: key for target, key in meaning.items() if key in arrays}
        for start, stops in _whole_runs(path, group, list(keys.values()), ends, options, notes):
            run = {name: lazy.piece(array, start, stops[-1]) for name, array in arrays.items()}
            yield SourceRows(run, meaning, others="observations", ends=[stop - start for stop in stops])


def _ends(path: Path, group: zarr_arrays.Group, key: str) -> list[int]:
    array = group.array(key)
    if not group.whole_rows(key)(0, array.shape[0]):
        raise files.damaged(path, f"a chunk of {ENDS!r} is missing")
    files.limit(path, "a list of episodes", array.shape[0] * lazy.row_bytes(array))
    ends = np.asarray(array[:])
    if ends.ndim != 1 or ends.dtype.kind not in "iu" or (np.diff(ends.astype(np.int64), prepend=0) < 0).any():
        raise files.damaged(path, f"{ENDS!r} should be whole numbers that never fall")
    return [int(end) for end in ends] or [0]


def _keys(group: zarr_arrays.Group, prefix: str, options: ReadOptions, notes: ConversionLog) -> dict[str, str]:
    """The arrays to read, by their names within `data`."""
    keys = {}
    for key in (key for key in group.metadata if key.startswith(prefix)):
        name, reason = key.removeprefix(prefix), group.unreadable(key)
        is_camera = is_image(group.metadata[key]["shape"][1:], np.float32)  # the stricter test, for any dtype
        if is_camera and not options.videos:
            notes.left_out(f"The pictures in {name!r:.80}, as asked", keys=[name], quiet=True)
        elif is_camera and reason:
            raise InvalidValueError(f"{name!r:.80} {reason}, which cannot be decoded. --no-videos leaves it out.")
        elif reason:
            notes.left_out(f"{name!r:.80}, which {reason}", keys=[name])
        else:
            keys[name] = key
    return keys


def _whole_runs(
    path: Path, group: zarr_arrays.Group, keys: list[str], ends: list[int], options: ReadOptions, notes: ConversionLog
) -> list[tuple[int, list[int]]]:
    """The first row and the episodes' ends of each run of episodes that lack no chunk."""
    is_whole = {} if options.fill_chunks else {key: group.whole_rows(key) for key in keys}
    runs: list[tuple[int, list[int]]] = []
    lacking = []
    lost_rows = 0
    for start, stop in zip([0, *ends], ends, strict=False):
        if key := next((key for key in is_whole if not is_whole[key](start, stop)), None):
            lacking.append(key)
            lost_rows += stop - start
        elif runs and runs[-1][1][-1] == start:
            runs[-1][1].append(stop)
        else:
            runs.append((start, [stop]))
    if lacking and not options.partial:
        raise NotFoundError(
            f"{path} lacks chunks of {listed(dict.fromkeys(lacking))}, needed for {counted(len(lacking), 'episode')}. "
            "Finish the download, or convert the others with --partial. If its writer left out chunks that hold "
            "only the fill value, as Zarr 3 does, use --fill-chunks."
        )
    if lacking:
        notes.left_out(
            f"What needs the missing chunks of {listed(dict.fromkeys(lacking))}",
            quiet=True,
            episodes=len(lacking),
            rows=lost_rows,
        )
    return runs
