"""diffusion_policy's replay buffers: a Zarr group with `data/<key>`, all episodes end to end, and `meta/episode_ends`.

Keys can have any name. Each is an observation, unless it has a usual name for an action, a reward or an end flag.
The group is a folder or a zip. Exports use Zarr v2.
"""

import shutil
import zipfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from replaystore._messages import counted
from replaystore.dataset import Dataset
from replaystore.errors import InvalidValueError, NotFoundError
from replaystore.formats.builtin.shared.probe import Probe
from replaystore.formats.builtin.shared.writing import (
    ExportTarget,
    check_keys,
    export_episodes,
    in_blocks,
    lacks_last_observation,
    log_lost_labels,
    slice_rows,
)
from replaystore.formats.containers import files, lazy, zarr_arrays
from replaystore.formats.containers.lazy import ArrayLike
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
                raise files.damaged_error(
                    path, f"{name!r:.80} has {array.shape[0]:,} rows, and episodes need {ends[-1]:,}"
                )
        count = max((array.shape[0] for array in arrays.values()), default=0)
        log.read(rows=count, keys=[key.removeprefix(f"{root}data/") for key in group.metadata])
        log.used([root + ENDS])
        if surplus := count - ends[-1]:
            log.left_out("What follows the last episode's end", rows=surplus)
        if other := [key for key in group.metadata if not key.startswith(f"{root}data/") and key != root + ENDS]:
            log.left_out(f"{listed(other)}, which is outside 'data'", keys=other)

        meaning = {target: key for target, key in usual_meaning(arrays).items() if "observations" not in target}
        meaning = group.document(f"{root}.zattrs").get(FIELDS, meaning)
        meaning = {target: key for target, key in meaning.items() if key in arrays}
        for start, stops in _complete_runs(path, group, list(keys.values()), ends, options, log):
            run = {name: lazy.slice_rows(array, start, stops[-1]) for name, array in arrays.items()}
            yield SourceRows(run, meaning, others="observations", ends=[stop - start for stop in stops])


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
        is_camera = is_image(group.metadata[key]["shape"][1:], np.float32)  # the stricter test, for any dtype
        if is_camera and not options.videos:
            log.left_out(f"The pictures in {name!r:.80}, as asked", keys=[name], quiet=True)
        elif is_camera and reason:
            raise InvalidValueError(f"{name!r:.80} {reason}, which cannot be decoded. --no-videos leaves it out.")
        elif reason:
            log.left_out(f"{name!r:.80}, which {reason}", keys=[name])
        else:
            keys[name] = key
    return keys


def _complete_runs(
    path: Path, group: zarr_arrays.Group, keys: list[str], ends: list[int], options: ReadOptions, log: ConversionLog
) -> list[tuple[int, list[int]]]:
    """(first row, episode ends) for each run of consecutive episodes that have all their chunks."""
    has_chunks = {} if options.fill_chunks else {key: group.has_rows(key) for key in keys}
    runs: list[tuple[int, list[int]]] = []
    lacking = []  # for each incomplete episode, a key that lacks a chunk
    lost_rows = 0
    for start, stop in zip([0, *ends], ends, strict=False):
        if key := next((key for key in has_chunks if not has_chunks[key](start, stop)), None):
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
        log.left_out(
            f"What needs the missing chunks of {listed(dict.fromkeys(lacking))}",
            quiet=True,
            episodes=len(lacking),
            rows=lost_rows,
        )
    return runs


def write(data: Dataset, target: ExportTarget, log: ConversionLog) -> None:
    import zarr

    keys = {path: _export_key(path) for path in data.fields} | {"terminated": "terminated", "truncated": "truncated"}
    check_keys(list(keys.values()))
    log_lost_labels(data, log)
    if with_last := int((~lacks_last_observation(data)).sum()):
        log.left_out("The observation after each episode's last action", episodes=with_last)

    def rows() -> Iterator[dict[str, ArrayLike]]:
        for episode in export_episodes(data, log):
            block = {keys[path]: slice_rows(values, 0, episode.steps) for path, values in episode.fields.items()}
            yield block | {
                "terminated": episode.end_flags(terminated=True),
                "truncated": episode.end_flags(terminated=False),
            }

    is_zip = target.final.suffix.lower() == ".zip"
    folder = target.path.with_name("folder") if is_zip else target.path
    root = zarr.create_group(folder, zarr_format=2, attributes={FIELDS: keys})
    group = root.create_group("data")
    arrays = {}
    for start, block in in_blocks(rows()):
        for key, values in block.items():
            if not start:
                arrays[key] = _create_array(group, key, (data.num_steps, *values.shape[1:]), values.dtype)
            arrays[key][start : start + len(values)] = values
    _create_array(root.create_group("meta"), "episode_ends", (len(data),), np.dtype(np.int64))[:] = np.cumsum(
        data.lengths
    )
    if is_zip:
        _zip_folder(folder, target.path)


def _export_key(path: str) -> str:
    """The key under which a field is exported.

    >>> _export_key("observations/images/top"), _export_key("actions"), _export_key("infos/cost")
    ('images_top', 'action', 'infos_cost')
    """
    key = _KEY_OF_FIELD.get(path, path.removeprefix("observations/").replace("/", "_").replace("\\", "_"))
    return f"_{key}" if key.startswith(".") else key


def _create_array(group: Any, key: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    rows = min(max(1, _CHUNK_BYTES // (int(np.prod(shape[1:])) * dtype.itemsize)), shape[0])
    compressor = {"id": "blosc", "cname": "zstd", "clevel": 3, "shuffle": 1}
    config = {"write_empty_chunks": True}  # so that a missing chunk always means damage
    return group.create_array(
        key, shape=shape, dtype=dtype, chunks=(rows, *shape[1:]), compressors=compressor, config=config
    )


def _zip_folder(folder: Path, path: Path) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for file in sorted(entry for entry in folder.rglob("*") if entry.is_file()):
            archive.write(file, file.relative_to(folder))
    shutil.rmtree(folder)
