"""diffusion_policy's replay buffers: a Zarr group with `data/<key>`, all episodes end to end, and `meta/episode_ends`.

Keys can have any name. Each is an observation, unless it has a usual name for an action, a reward or an end flag.
The group is a folder or a zip. Exports use Zarr v2.
"""

import shutil
import zipfile
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from replaystore._messages import counted
from replaystore.dataset import Dataset
from replaystore.errors import InvalidValueError, NotFoundError
from replaystore.formats.builtin.shared import writing
from replaystore.formats.builtin.shared.probe import Probe
from replaystore.formats.builtin.shared.text import with_fixed_width
from replaystore.formats.containers import files, lazy, zarr_arrays
from replaystore.formats.log import ConversionLog, listed
from replaystore.formats.options import ReadOptions
from replaystore.formats.segmenting.names import usual_meaning
from replaystore.formats.source import SourceDataset, SourceRows
from replaystore.schema import is_image

ENDS = "meta/episode_ends"
FIELDS = "replaystore_fields"  # an attribute of our own exports: field -> key
_KEY_OF_FIELD = {"observations": "obs", "actions": "action", "rewards": "reward"}
_CHUNK_BYTES = 1 << 20


def detect(probe: Probe) -> bool:
    is_zarr_folder = probe.has(".zgroup", "zarr.json", ENDS) and not probe.is_store
    return is_zarr_folder or any(f"{ENDS}/" in name for name in probe.zip_names)


def read(path: Path, options: ReadOptions, log: ConversionLog) -> SourceDataset:
    if (path.parent / "videos").is_dir() and path.name == "replay_buffer.zarr":
        log.left_out("The camera recordings in 'videos', beside the replay buffer")
    return SourceDataset([partial(_read_rows, path)])


def _read_rows(path: Path, options: ReadOptions, log: ConversionLog) -> Iterator[SourceRows]:
    with zarr_arrays.opened(path) as group:
        roots = [key.removesuffix(ENDS) for key in group.metadata if f"/{key}".endswith(f"/{ENDS}")]
        if len(roots) != 1:
            raise InvalidValueError(
                f"{path} is not one diffusion_policy replay buffer, which has {ENDS!r}: it holds "
                f"{listed(group.metadata) or 'no array'}. Open it with zarr, and pass its arrays to convert as a dict."
            )
        root = roots[0]  # a zip may wrap the group in a folder
        ends = _read_ends(path, group, root + ENDS)
        keys = _readable_keys(group, f"{root}data/", options, log)
        arrays = {name: group.array(key) for name, key in keys.items()}
        for name, array in arrays.items():
            if array.shape[0] < ends[-1]:
                problem = f"{name!r:.80} has {array.shape[0]:,} rows, and episodes need {ends[-1]:,}"
                raise files.damaged_error(path, problem)
        count = max((array.shape[0] for array in arrays.values()), default=0)
        log.read(rows=count, keys=[key.removeprefix(f"{root}data/") for key in group.metadata])
        log.used([root + ENDS])
        if surplus := count - ends[-1]:
            log.left_out("What follows the last episode's end", rows=surplus)
        if other := [key for key in group.metadata if not key.startswith(f"{root}data/") and key != root + ENDS]:
            log.left_out(f"{listed(other)}, which is outside 'data'", keys=other)

        meaning = {target: key for target, key in usual_meaning(arrays).items() if "observations" not in target}
        attributes = group.document(f"{root}.zattrs") or group.document(f"{root}zarr.json").get("attributes", {})
        meaning = attributes.pop(FIELDS, meaning)
        meaning = {target: key for target, key in meaning.items() if key in arrays}
        episodes = _complete_episodes(path, group, list(keys.values()), ends, options, log)
        for bounds in _join_adjacent(episodes):
            rows = {name: lazy.slice_rows(array, bounds[0], bounds[-1]) for name, array in arrays.items()}
            stops = [end - bounds[0] for end in bounds[1:]]
            yield SourceRows(rows, meaning, others="observations", ends=stops, attributes=attributes)


def _read_ends(path: Path, group: zarr_arrays.Group, key: str) -> list[int]:
    array = group.array(key)
    if not group.has_rows(key)(0, array.shape[0]):
        raise files.damaged_error(path, f"a chunk of {ENDS!r} is missing")
    files.check_size(path, "a list of episodes", array.shape[0] * lazy.row_bytes(array))
    ends = np.asarray(array[:])
    if ends.ndim != 1 or ends.dtype.kind not in "iu" or (np.diff(ends.astype(np.int64), prepend=0) < 0).any():
        raise files.damaged_error(path, f"{ENDS!r} should be integers that never decrease")
    return [int(end) for end in ends] or [0]


def _readable_keys(group: zarr_arrays.Group, prefix: str, options: ReadOptions, log: ConversionLog) -> dict[str, str]:
    """The arrays to read, by their names within `data`."""
    keys = {}
    for key in (key for key in group.metadata if key.startswith(prefix)):
        name = key.removeprefix(prefix)
        reason = group.why_unreadable(key)
        is_camera = is_image(group.metadata[key]["shape"][1:], np.float32)  # any dtype gets the stricter test of floats
        if is_camera and not options.videos:
            log.left_out(f"The pictures in {name!r:.80}, as asked", keys=[name], quiet=True)
        elif is_camera and reason:
            raise InvalidValueError(f"{name!r:.80} {reason}, which cannot be decoded. --no-videos leaves it out.")
        elif reason:
            log.left_out(f"{name!r:.80}, which {reason}", keys=[name])
        else:
            keys[name] = key
    return keys


def _complete_episodes(
    path: Path, group: zarr_arrays.Group, keys: list[str], ends: list[int], options: ReadOptions, log: ConversionLog
) -> list[tuple[int, int]]:
    """The start and stop row of each episode that has all its chunks. Others are refused, unless --partial."""
    has_rows = {} if options.fill_chunks else {key: group.has_rows(key) for key in keys}
    complete = []
    lost_lengths = []
    lacking: dict[str, None] = {}  # the keys to name in the message, in order
    for start, stop in pairwise([0, *ends]):
        if key := next((key for key in has_rows if not has_rows[key](start, stop)), None):
            lacking[key] = None
            lost_lengths.append(stop - start)
        else:
            complete.append((start, stop))
    if lacking and not options.partial:
        raise NotFoundError(
            f"{path} lacks chunks of {listed(lacking)}, needed for {counted(len(lost_lengths), 'episode')}. "
            "Finish the download, or convert the others with --partial. If its writer left out chunks that hold "
            "only the fill value, as Zarr 3 does, use --fill-chunks."
        )
    if lacking:
        text = f"What needs the missing chunks of {listed(lacking)}"
        log.left_out(text, quiet=True, episodes=len(lost_lengths), rows=sum(lost_lengths))
    return complete


def _join_adjacent(episodes: list[tuple[int, int]]) -> list[list[int]]:
    """The boundaries of each stretch of episodes that has no gap.

    >>> _join_adjacent([(0, 3), (3, 5), (9, 12)])
    [[0, 3, 5], [9, 12]]
    """
    stretches: list[list[int]] = []
    for start, stop in episodes:
        if not stretches or stretches[-1][-1] != start:
            stretches.append([start])
        stretches[-1].append(stop)
    return stretches


def write(data: Dataset, target: writing.ExportTarget, log: ConversionLog) -> None:
    import zarr

    flags = ("terminated", "truncated")
    keys = {path: _export_key(path) for path in data.fields} | {flag: flag for flag in flags}
    writing.check_keys(list(keys.values()))
    writing.log_lost_labels(data, log)
    writing.log_lost_last_observations(data, log)
    writing.log_decoded(data, data.fields, log)
    episodes = (episode.step_rows(keys) | episode.end_flags(*flags) for episode in writing.export_episodes(data, log))

    is_zip = target.final.suffix.lower() == ".zip"
    folder = target.path.with_name("folder") if is_zip else target.path
    root = zarr.create_group(folder, zarr_format=2, attributes={FIELDS: keys})
    group = root.create_group("data")
    arrays = {}
    for start, block in writing.in_blocks(with_fixed_width(data, episodes)):
        for key, values in block.items():
            if not start:
                arrays[key] = _create_array(group, key, (data.num_steps, *values.shape[1:]), values.dtype)
            arrays[key][start : start + len(values)] = values
    ends = np.cumsum(data.lengths, dtype=np.int64)
    _create_array(root.create_group("meta"), "episode_ends", ends.shape, ends.dtype)[:] = ends
    if is_zip:
        with zipfile.ZipFile(target.path, "w") as archive:
            for file in sorted(entry for entry in folder.rglob("*") if entry.is_file()):
                archive.write(file, file.relative_to(folder))
        shutil.rmtree(folder)


def _export_key(path: str) -> str:
    """The key under which a field is exported.

    >>> _export_key("observations/images/top"), _export_key("actions"), _export_key("infos/cost")
    ('images_top', 'action', 'infos_cost')
    """
    key = _KEY_OF_FIELD.get(path, path.removeprefix("observations/").replace("/", "_").replace("\\", "_"))
    return f"_{key}" if key.startswith(".") else key


def _create_array(group: Any, key: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    rows = min(max(1, _CHUNK_BYTES // (int(np.prod(shape[1:])) * dtype.itemsize)), shape[0])
    chunks = (rows, *shape[1:])
    compressor = {"id": "blosc", "cname": "zstd", "clevel": 3, "shuffle": 1}
    config = {"write_empty_chunks": True}  # so that a missing chunk always means damage
    return group.create_array(key, shape=shape, dtype=dtype, chunks=chunks, compressors=compressor, config=config)
