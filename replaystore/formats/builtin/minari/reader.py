"""Reads Minari datasets in HDF5, Arrow or Parquet.

Observations and infos have T+1 rows. In Arrow and Parquet all other columns are padded to T+1 rows, and Box values
are flattened. JPEG pictures are detected from the stored data, since older datasets do not declare them.
"""

import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from replaystore._nesting import nest
from replaystore.formats.builtin.minari import spaces
from replaystore.formats.containers import arrow, files, hdf5, lazy
from replaystore.formats.containers.lazy import ArrayLike
from replaystore.formats.containers.pictures import Pictures
from replaystore.formats.json_values import plain
from replaystore.formats.log import ConversionLog, listed
from replaystore.formats.options import ReadOptions
from replaystore.formats.segmenting.names import usual_meaning
from replaystore.formats.source import SourceDataset, SourceRows, naturally, split_into_parts, with_progress

MAIN = "main_data.hdf5"
EXPORT_KEY = "replaystore"  # the key under which our exports keep what Minari has no place for
_SPACES = {"observation_space": "observations", "action_space": "actions"}
_STEP_KEYS = ("actions", "rewards", "terminations", "truncations")
_DERIVED_ATTRIBUTES = {"id", "total_steps", "rewards_sum", "rewards_mean", "rewards_std", "rewards_max", "rewards_min"}


@dataclass
class _Layout:
    shapes: dict[str, tuple[int, ...]]  # of a row of each observation and action
    export_info: dict[str, Any]  # what is under EXPORT_KEY, if replaystore wrote the dataset


def read(path: Path, options: ReadOptions, log: ConversionLog) -> SourceDataset:
    folder = path.parent if path.is_file() else path
    if (path / "data").is_dir():
        folder = files.path_inside(path, "data")
    main = path if path.is_file() and path.name != "metadata.json" else files.path_inside(folder, MAIN)
    attributes = files.read_json(folder, "metadata.json") if (folder / "metadata.json").exists() else {}
    if attributes.get("data_format", "hdf5") == "hdf5":
        with hdf5.opened(main) as file:
            attributes = hdf5.attributes(file) | attributes
            matches = {name: re.fullmatch(r"episode_(0|[1-9]\d*)", name) for name in file}
        numbers = sorted(int(match[1]) for match in matches.values() if match)
        if others := [name for name, match in matches.items() if not match]:
            log.left_out(f"{listed(others)}, which is not an episode", keys=others)
        read_part = partial(_hdf5_rows, main)
        size = main.stat().st_size
    else:
        tables = {int(e.name): _table_files(folder, e.name) for e in folder.iterdir() if e.name.isdecimal()}
        numbers = sorted(number for number, paths in tables.items() if paths)
        read_part = partial(_arrow_rows, folder)
        size = sum(path.stat().st_size for paths in tables.values() for path in paths)
    if (lacking := int(attributes.get("total_episodes", 0)) - len(numbers)) > 0:
        first = min(set(range(len(numbers) + 1)) - set(numbers))
        files.allow_missing(folder, [f"episode {first}"], options, log, episodes=lacking)

    env = {key: spaces.from_minari(json.loads(attributes.pop(key))) for key in _SPACES if key in attributes}
    shapes = {k: v for key, space in env.items() for k, v in spaces.shapes(space, _SPACES[key]).items()}
    if spec := plain(json.loads(attributes.pop("env_spec", None) or "null")):
        env = {"id": spec["id"], "spec": spec} | env
    layout = _Layout(shapes, attributes.pop(EXPORT_KEY, {}))
    attrs = {"env": env} | ({"description": attributes.pop("description")} if "description" in attributes else {})
    states = [path for path, field in layout.export_info.get("fields", {}).items() if field["kind"] == "state"]
    parts = split_into_parts(partial(read_part, layout), numbers, size)
    return SourceDataset(parts, plain(attrs | layout.export_info.get("attrs", {})), plain(attributes), states)


def without_indices(key: str) -> str:
    """Minari names a tuple's members `_index_0` and so on, and a store names them `0` and so on."""
    return re.sub(r"/_index_(?=\d)", "/", key)


def _table_files(folder: Path, episode: str) -> list[Path]:
    names = sorted((entry.name for entry in files.path_inside(folder, episode).glob("part-*")), key=naturally)
    return [files.path_inside(folder, f"{episode}/{name}") for name in names]


def _hdf5_rows(
    main: Path, layout: _Layout, numbers: Sequence[int], options: ReadOptions, log: ConversionLog
) -> Iterator[SourceRows]:
    with hdf5.opened(main) as file:
        for number in with_progress(numbers):
            group = hdf5.member(file, f"episode_{number}")
            arrays = {without_indices(key): array for key, array in hdf5.arrays(group, log).items()}
            yield _episode_rows(main, arrays, nest(hdf5.attributes(group)), layout, log)


def _arrow_rows(
    folder: Path, layout: _Layout, numbers: Sequence[int], options: ReadOptions, log: ConversionLog
) -> Iterator[SourceRows]:
    for number in with_progress(numbers):
        paths = _table_files(folder, str(number))
        with files.reading(paths[0]):
            table = arrow.pa.concat_tables((arrow.feather if p.suffix == ".arrow" else arrow.parquet)(p) for p in paths)
            arrays = arrow.arrays(table, log).arrays
            for key in [key for key in arrays if key.partition("/")[0] in _STEP_KEYS]:
                arrays[key] = lazy.slice_rows(arrays[key], 0, len(table) - 1)
            arrays.pop("episode_id", None)
            attributes = files.read_json(folder, f"{number}/metadata.json")
            yield _episode_rows(paths[0], arrays, attributes, layout, log)


def _episode_rows(
    path: Path, arrays: dict[str, ArrayLike], attributes: dict[str, Any], layout: _Layout, log: ConversionLog
) -> SourceRows:
    for key, shape in layout.shapes.items():
        array = arrays[key]
        if array.dtype.kind != "O" and math.prod(array.shape[1:]) == math.prod(shape):
            arrays[key] = lazy.reshape_rows(array, shape)
        elif len(shape) > 1:
            arrays[key] = Pictures.of(path, array, shape)
    steps = arrays["rewards"].shape[0]
    if (declared := attributes.get("total_steps", steps)) != steps:
        raise files.damaged_error(path, f"episode {attributes.get('id')!r:.20} has {steps:,} of {declared!r:.20} steps")
    log.read(rows=steps)
    export_info = json.loads(attributes.pop(EXPORT_KEY, "{}"))
    attributes = {key: value for key, value in attributes.items() if key not in _DERIVED_ATTRIBUTES}
    metadata = export_info.get("metadata", attributes)
    if metadata.get("seed") == "None":  # how 0.4 stores no seed
        del metadata["seed"]
    if "fields" in layout.export_info:
        state_rows = steps + export_info.get("has_last_observation", True)
        arrays = _restore_fields(arrays, layout.export_info["fields"], state_rows, log)
    meaning = usual_meaning([key for key in arrays if key.partition("/")[0] in ("observations", *_STEP_KEYS)])
    return SourceRows(
        arrays,
        meaning,
        ends=[steps],
        sure=True,
        is_export="fields" in layout.export_info,
        metadata=metadata,
        split=export_info.get("split"),
        resumed=export_info.get("resumed", False),
    )


def _restore_fields(
    arrays: dict[str, ArrayLike], fields: dict[str, Any], state_rows: int, log: ConversionLog
) -> dict[str, ArrayLike]:
    """The fields of one of our own exports, without the padding rows that Minari requires."""
    known = {field["key"] for field in fields.values()}
    if added := [key for key in arrays if key not in known and key not in _STEP_KEYS]:
        log.left_out(f"{listed(added)}, which was added after replaystore exported the dataset", keys=added)
    steps = arrays["rewards"].shape[0]
    restored = {key: arrays[key] for key in ("terminations", "truncations")}
    for path, field in fields.items():
        array = arrays[field["key"]]
        first = 0 if field["kind"] == "state" else array.shape[0] - steps
        restored[path] = lazy.slice_rows(array, first, state_rows if field["kind"] == "state" else first + steps)
    return restored
