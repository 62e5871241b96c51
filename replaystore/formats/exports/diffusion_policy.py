"""diffusion_policy's replay buffer: a Zarr v2 group, in a folder or a zip, with one array in `data` for each key."""

import shutil
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from replaystore.dataset import Dataset
from replaystore.formats.builtin.diffusion_policy import FIELDS
from replaystore.formats.containers.lazy import Array
from replaystore.formats.exports.flat import check_keys, in_blocks
from replaystore.formats.exports.target import ExportTarget, episodes, lacks_last_observation, note_labels, window
from replaystore.formats.log import ConversionLog

_KEYS = {"observations": "obs", "actions": "action", "rewards": "reward"}
_CHUNK_BYTES = 1 << 20


def write(data: Dataset, target: ExportTarget, notes: ConversionLog) -> None:
    import zarr

    keys = {path: _key(path) for path in data.fields} | {"terminated": "terminated", "truncated": "truncated"}
    check_keys(list(keys.values()))
    note_labels(data, notes)
    if having := int((~lacks_last_observation(data)).sum()):
        notes.left_out("The observation after each episode's last action", episodes=having)

    def rows() -> Iterator[dict[str, Array]]:
        for episode in episodes(data, notes):
            block = {keys[path]: window(values, 0, episode.steps) for path, values in episode.fields.items()}
            yield block | {"terminated": episode.ends(True), "truncated": episode.ends(False)}

    is_zip = target.final.suffix.lower() == ".zip"
    folder = target.path.with_name("folder") if is_zip else target.path
    root = zarr.create_group(folder, zarr_format=2, attributes={FIELDS: keys})
    group, arrays = root.create_group("data"), {}
    for start, block in in_blocks(rows()):
        for key, values in block.items():
            if not start:
                arrays[key] = _array(group, key, (data.num_steps, *values.shape[1:]), values.dtype)
            arrays[key][start : start + len(values)] = values
    _array(root.create_group("meta"), "episode_ends", (len(data),), np.dtype(np.int64))[:] = np.cumsum(data.lengths)
    if is_zip:
        _zip(folder, target.path)


def _key(path: str) -> str:
    """
    >>> _key("observations/images/top"), _key("actions"), _key("infos/cost")
    ('images_top', 'action', 'infos_cost')
    """
    key = _KEYS.get(path, path.removeprefix("observations/").replace("/", "_").replace("\\", "_"))
    return f"_{key}" if key.startswith(".") else key


def _array(group: Any, key: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    rows = min(max(1, _CHUNK_BYTES // (int(np.prod(shape[1:])) * dtype.itemsize)), shape[0])
    compressor = {"id": "blosc", "cname": "zstd", "clevel": 3, "shuffle": 1}
    config = {"write_empty_chunks": True}  # so that a missing chunk is always a fault
    return group.create_array(
        key, shape=shape, dtype=dtype, chunks=(rows, *shape[1:]), compressors=compressor, config=config
    )


def _zip(folder: Path, path: Path) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for file in sorted(entry for entry in folder.rglob("*") if entry.is_file()):
            archive.write(file, file.relative_to(folder))
    shutil.rmtree(folder)
