"""Writes a Minari dataset in HDF5, and codes no picture with loss.

Further fields go into `infos`, whose row t+1 belongs to step t. What Minari has no place for is kept as JSON under a
key of our own, so that `convert` can restore it.
"""

import json
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from replaystore._extras import require
from replaystore._nesting import is_under, nest
from replaystore.dataset import Dataset
from replaystore.errors import InvalidValueError
from replaystore.formats.builtin.minari.reader import EXPORT_KEY, MAIN, without_indices
from replaystore.formats.builtin.minari.spaces import to_minari
from replaystore.formats.builtin.shared import hdf5_writer
from replaystore.formats.builtin.shared.text import survey_text
from replaystore.formats.builtin.shared.writing import (
    ExportEpisode,
    ExportTarget,
    blank_row,
    check_keys,
    export_episodes,
    log_decoded,
)
from replaystore.formats.containers import lazy
from replaystore.formats.log import ConversionLog, listed
from replaystore.schema import can_encode, is_image


def write(data: Dataset, target: ExportTarget, log: ConversionLog) -> None:
    tree = nest(data.fields)
    attrs = data.attrs
    if "actions" not in tree:
        raise InvalidValueError("Minari needs actions, and this dataset has none. Export it as npz or parquet.")
    env = attrs["env"] if isinstance(attrs.get("env"), dict) else {}
    texts = survey_text(data)
    groups = ("observations", "actions")
    spaces = {name: to_minari(tree[name], env.get(f"{name[:-1]}_space"), texts) for name in groups}
    as_files = _kept_as_files(data, spaces)
    log_decoded(data, [path for path in data.fields if path not in as_files], log)
    keys = {path: _export_key(path, spaces) for path in data.fields}
    check_keys(list(keys.values()))
    if "rewards" not in tree:
        log.assumed("Minari needs rewards and there are none, so they are 0")
    if moved := [path for path, key in keys.items() if key == f"infos/{path}"]:
        log.assumed(f"Minari has no place for {listed(moved)} but in 'infos', where row t+1 belongs to step t")

    folder = target.path / "data"
    folder.mkdir(parents=True)
    with hdf5_writer.create(folder / MAIN, track_order=True) as file:
        for episode in export_episodes(data, log):
            _ensure_last_observation(episode, data, log)
            if episode.steps:
                _write_episode(file, log.lengths.total(), episode, keys, as_files, log)
    if not log.lengths:
        raise InvalidValueError("No episode has both a step and the observation after it, which Minari needs.")

    field_info = {path: {"key": without_indices(keys[path]), "kind": field.kind} for path, field in data.fields.items()}
    has_pictures = any(field.dtype == np.uint8 and len(field.shape) > 1 for field in data.fields.values())
    metadata = {
        "dataset_id": _dataset_id(target.final, log),
        "minari_version": "0.5.4" if has_pictures else "0.5.0",  # earlier ones would take any picture for a JPEG
        "data_format": "hdf5",
        "jpeg_encoding": bool(as_files),
        "total_episodes": log.lengths.total(),
        "total_steps": log.total_steps,
        "dataset_size": round((folder / MAIN).stat().st_size / 1e6, 1),
        "observation_space": json.dumps(spaces["observations"]),
        "action_space": json.dumps(spaces["actions"]),
        **({"env_spec": json.dumps(env["spec"])} if env.get("spec") else {}),
        **({"description": attrs["description"]} if "description" in attrs else {}),
        EXPORT_KEY: {"fields": field_info, "attrs": {key: value for key, value in attrs.items() if key != "source"}},
    }
    (folder / "metadata.json").write_text(json.dumps(metadata))


def _dataset_id(path: Path, log: ConversionLog) -> str:
    """Minari lists a dataset only if its id is its path below the folder of all datasets."""
    root = os.environ.get("MINARI_DATASETS_PATH")
    roots = [folder for folder in path.parents if root and folder.resolve() == Path(root).resolve()]
    roots += [folder for folder in path.parents if folder.parts[-2:] == (".minari", "datasets")]
    roots += [folder for folder in path.parents if folder.name == "datasets"]
    place = path.relative_to(roots[0] if roots else path.parent)
    name = re.sub(r"[^-\w]", "_", place.name)
    dataset_id = name if re.fullmatch(r".+-v\d+", name) else f"{name}-v0"
    if re.fullmatch(r"[-\w][-\w/]+", namespace := place.parent.as_posix()):
        dataset_id = f"{namespace}/{dataset_id}"
    if dataset_id != place.as_posix():
        log.assumed(
            f"The dataset's id is {dataset_id!r}, since {place.as_posix()!r} is not a valid id",
            "Minari lists the dataset only if its folder has that name.",
        )
    return dataset_id


def _export_key(path: str, spaces: dict[str, Any]) -> str:
    """Where a field goes in an episode's group. The members of a tuple are `_index_0` and so on."""
    top, *names = path.split("/")
    if top not in spaces:
        return path if top == "rewards" or (top == "infos" and names) else f"infos/{path}"
    space = spaces[top]
    key = top
    for name in names:
        is_tuple = space["type"] == "Tuple"
        space = space["subspaces"][int(name) if is_tuple else name]
        key += f"/_index_{name}" if is_tuple else f"/{name}"
    return key


def _kept_as_files(data: Dataset, spaces: dict[str, Any]) -> list[str]:
    """The fields to write as picture files: all that Minari takes for pictures, or none, since it has one switch.

    They are files if some already are. Minari decodes PNG as well as JPEG, so the others lose nothing.
    Its versions agree only on pictures of shape (H, W) or (H, W, 3), so with any other shape all are arrays.
    """
    fields = [field for path, field in data.fields.items() if _is_image_space(path, spaces)]
    has_files = any(field.compression in ("jpeg", "png") for field in fields)
    all_fit = all(can_encode("png", field.shape, field.dtype) and field.shape[2:] in ((), (3,)) for field in fields)
    return [field.name for field in fields] if has_files and all_fit else []


def _is_image_space(path: str, spaces: dict[str, Any]) -> bool:
    """Minari's own test, as up to 0.5. Later versions take fewer shapes."""
    top, *names = path.split("/")
    if top not in spaces:
        return False
    space = spaces[top]
    for name in names:
        space = space["subspaces"][int(name) if space["type"] == "Tuple" else name]
    if space["type"] != "Box" or space["dtype"] != "uint8" or len(space["shape"]) not in (2, 3):
        return False
    return bool(min(space["shape"][:2]) >= 32 and np.max(space["low"]) == 0 and np.min(space["high"]) == 255)


def _ensure_last_observation(episode: ExportEpisode, data: Dataset, log: ConversionLog) -> None:
    """Give the episode the T+1 observations that Minari needs, without inventing one that a learner would use."""
    if episode.has_last_observation:
        return
    states = [path for path, field in data.fields.items() if field.kind == "state"]
    if episode.terminated:
        log.assumed("Where a terminated episode lacks its last observation, the one before is repeated", episodes=1)
        for path in states:
            rows = episode.fields[path]
            episode.fields[path] = lazy.concatenate(rows, rows[-1:])
            if path in episode.encoded:
                episode.encoded[path] = episode.encoded[path][np.append(np.arange(episode.steps), episode.steps - 1)]
    else:
        log.left_out("The last step of truncated episodes that lack the observation after it", steps=1)
        episode.steps -= 1
        episode.has_last_observation = True
        for path in episode.fields.keys() - states:
            episode.fields[path] = lazy.slice_rows(episode.fields[path], 0, episode.steps)


def _write_episode(
    file: hdf5_writer.Hdf5File,
    number: int,
    episode: ExportEpisode,
    keys: dict[str, str],
    as_files: list[str],
    log: ConversionLog,
) -> None:
    """Write the episode's group with its small arrays in one go, and then its large arrays a block at a time."""
    arrays = episode.end_flags("terminations", "truncations")
    arrays["rewards"] = np.broadcast_to(0.0, episode.steps)  # unless the episode has its own
    for path, rows in episode.fields.items():
        needs_padding = is_under(keys[path], "infos") and rows.shape[0] == episode.steps
        if path not in as_files:
            arrays[keys[path]] = lazy.concatenate(blank_row(rows), rows) if needs_padding else rows
    large = [key for key, rows in arrays.items() if rows.shape[0] > lazy.block_rows(rows)]
    export_info = {name: getattr(episode, name) for name in ("split", "resumed", "has_last_observation", "metadata")}
    with file.writing() as root:
        group = root.create_group(f"episode_{number}")
        for key, rows in arrays.items():
            is_picture = rows.dtype == np.uint8 and is_image(rows.shape[1:], rows.dtype)
            storage = hdf5_writer.compressed(1, rows.shape[1:]) if is_picture else {}
            dtype = hdf5_writer.stored_dtype(rows.dtype)
            group.create_dataset(key, rows.shape, dtype, None if key in large else rows[:], **storage)
        group.require_group("infos")
        group.attrs.update({"id": number, "total_steps": episode.steps, EXPORT_KEY: json.dumps(export_info)})
        if type(seed := episode.metadata.get("seed")) is int and 0 <= seed < 2**64:
            group.attrs["seed"] = seed
        del group  # closing it is a call into HDF5 too
    for key in large:
        for start, block in lazy.blocks(arrays[key]):
            with file.writing() as root:
                root[f"episode_{number}/{key}"][start : start + len(block)] = block
    for path in as_files:
        _write_files(file, f"episode_{number}/{keys[path]}", episode, path, log)


def _write_files(file: hdf5_writer.Hdf5File, key: str, episode: ExportEpisode, path: str, log: ConversionLog) -> None:
    count = episode.fields[path].shape[0]
    size = lazy.block_rows(episode.fields[path])
    with file.writing() as root:
        root.create_dataset(key, (count,), require("h5py", "convert").vlen_dtype(np.uint8))
    for start in range(0, count, size):
        pictures = episode.picture_files(path, start, min(start + size, count), log)
        with file.writing() as root:
            for row, picture in enumerate(pictures, start):
                root[key][row] = np.frombuffer(picture, np.uint8)
