"""Minari datasets, versions 0.4 and 0.5, in HDF5, Arrow or Parquet.

Observations and infos have T+1 rows. In Arrow and Parquet so has everything else, padded at the end, and boxes are
flat. Whether pictures are JPEG is told from what is stored, since older datasets do not say.
"""

import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from replaystore._extras import require
from replaystore._nesting import is_under, nest
from replaystore.formats import minari_spaces
from replaystore.formats.containers import arrow, files, hdf5, lazy, media
from replaystore.formats.containers.lazy import Array
from replaystore.formats.log import ConversionLog, listed
from replaystore.formats.options import ReadOptions
from replaystore.formats.segmenting.names import usual_meaning
from replaystore.formats.source import SourceDataset, SourceRows, counting, in_parts, naturally, plain

MAIN = "main_data.hdf5"
OURS = "replaystore"  # the key under which our exports keep what Minari has no place for
_SPACES = {"observation_space": "observations", "action_space": "actions"}
_STEPS = ("actions", "rewards", "terminations", "truncations")
_DERIVED = {"id", "total_steps", "rewards_sum", "rewards_mean", "rewards_std", "rewards_max", "rewards_min"}


@dataclass
class _Layout:
    folder: Path
    shapes: dict[str, tuple[int, ...]]
    ours: dict[str, Any]


def read(path: Path, options: ReadOptions, notes: ConversionLog) -> SourceDataset:
    folder = path.parent if path.is_file() else files.inside(path, "data") if (path / "data").is_dir() else path
    main = path if path.is_file() and path.name != "metadata.json" else files.inside(folder, MAIN)
    about = files.read_json(folder, "metadata.json") if (folder / "metadata.json").exists() else {}
    if about.get("data_format", "hdf5") == "hdf5":
        with hdf5.opened(main) as file:
            about = hdf5.attributes(file) | about
            matches = {name: re.fullmatch(r"episode_(0|[1-9]\d*)", name) for name in file}
        numbers = sorted(int(match[1]) for match in matches.values() if match)
        if others := [name for name, match in matches.items() if not match]:
            notes.left_out(f"{listed(others)}, which is no episode", keys=others)
        rows, size = partial(_hdf5_rows, main), main.stat().st_size
    else:
        sizes = {int(e.name): _size(_tables(folder, e.name)) for e in folder.iterdir() if e.name.isdecimal()}
        numbers = sorted(number for number, size in sizes.items() if size)
        rows, size = partial(_arrow_rows), sum(sizes.values())
    if (lacking := int(about.get("total_episodes", 0)) - len(numbers)) > 0:
        first = min(set(range(len(numbers) + 1)) - set(numbers))
        files.allow_missing(folder, [f"episode {first}"], options, notes, episodes=lacking)

    env = {key: minari_spaces.from_minari(json.loads(about.pop(key))) for key in _SPACES if key in about}
    shapes = {k: v for key, space in env.items() for k, v in minari_spaces.shapes(space, _SPACES[key]).items()}
    if spec := plain(json.loads(about.pop("env_spec", None) or "null")):
        env = {"id": spec["id"], "spec": spec} | env
    layout = _Layout(folder, shapes, about.pop(OURS, {}))
    attrs = {"env": env} | ({"description": about.pop("description")} if "description" in about else {})
    states = [path for path, field in layout.ours.get("fields", {}).items() if field["kind"] == "state"]
    parts = [partial(rows, layout, run) for run in in_parts(numbers, size)]
    return SourceDataset(list(parts), plain(attrs | layout.ours.get("attrs", {})), plain(about), states)


def _tables(folder: Path, episode: str) -> list[Path]:
    names = sorted((entry.name for entry in files.inside(folder, episode).glob("part-*")), key=naturally)
    return [files.inside(folder, f"{episode}/{name}") for name in names]


def _size(paths: list[Path]) -> int:
    return sum(path.stat().st_size + 1 for path in paths)


def _hdf5_rows(
    main: Path, layout: _Layout, numbers: Sequence[int], options: ReadOptions, notes: ConversionLog
) -> Iterator[SourceRows]:
    with hdf5.opened(main) as file:
        for number in counting(numbers):
            group = hdf5.member(file, f"episode_{number}")
            arrays = {re.sub(r"/_index_(?=\d)", "/", key): array for key, array in hdf5.arrays(group, notes).items()}
            yield _episode(main, arrays, nest(hdf5.attributes(group)), layout, notes)


def _arrow_rows(
    layout: _Layout, numbers: Sequence[int], options: ReadOptions, notes: ConversionLog
) -> Iterator[SourceRows]:
    pa = require("pyarrow", "convert")
    for number in counting(numbers):
        paths = _tables(layout.folder, str(number))
        with files.reading(paths[0]):
            table = pa.concat_tables((arrow.feather if p.suffix == ".arrow" else arrow.parquet)(p) for p in paths)
            arrays = arrow.arrays(table, notes).arrays
            for key in [key for key in arrays if key.partition("/")[0] in _STEPS]:
                arrays[key] = lazy.piece(arrays[key], 0, len(table) - 1)
            arrays.pop("episode_id", None)
            yield _episode(paths[0], arrays, files.read_json(layout.folder, f"{number}/metadata.json"), layout, notes)


def _episode(
    path: Path, arrays: dict[str, Array], about: dict[str, Any], layout: _Layout, notes: ConversionLog
) -> SourceRows:
    for key, shape in layout.shapes.items():
        array = arrays[key]
        if array.dtype.kind != "O" and math.prod(array.shape[1:]) == math.prod(shape):
            arrays[key] = lazy.reshaped(array, shape)
        elif len(shape) > 1:
            notes.found(f"{key!r:.80} was stored as JPEG, and is decoded")
            arrays[key] = media.pictures(path, array, shape)
    steps = arrays["rewards"].shape[0]
    if about.get("total_steps", steps) != steps:
        raise files.damaged(
            path, f"episode {about.get('id')!r:.20} has {steps:,} of {about['total_steps']!r:.20} steps"
        )
    notes.read(rows=steps)
    ours = json.loads(about.pop(OURS, "{}"))
    metadata = ours.get("metadata", {key: value for key, value in about.items() if key not in _DERIVED})
    if metadata.get("seed") == "None":  # how 0.4 stores no seed
        del metadata["seed"]
    if "fields" in layout.ours:
        known = {field["key"] for field in layout.ours["fields"].values()}
        if added := [key for key in arrays if key not in known and key not in _STEPS]:
            notes.left_out(f"{listed(added)}, which was added after replaystore exported the dataset", keys=added)
        arrays = _restored(arrays, layout.ours["fields"], steps + ours.get("has_last_observation", True), steps)
    meaning = usual_meaning([key for key in arrays if any(is_under(key, name) for name in ("observations", *_STEPS))])
    split, resumed = ours.get("split"), ours.get("resumed", False)
    return SourceRows(arrays, meaning, ends=[steps], sure=True, metadata=metadata, split=split, resumed=resumed)


def _restored(arrays: dict[str, Array], fields: dict[str, Any], states: int, steps: int) -> dict[str, Array]:
    """The fields of one of our own exports, without the rows that were added for Minari's sake."""
    restored = {key: arrays[key] for key in ("terminations", "truncations")}
    for path, field in fields.items():
        array = arrays[field["key"]]
        first = 0 if field["kind"] == "state" else array.shape[0] - steps
        restored[path] = lazy.piece(array, first, states if field["kind"] == "state" else first + steps)
    return restored
