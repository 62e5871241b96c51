"""RLDS datasets in a TensorFlow Datasets folder. A record is one episode, with each key's steps end to end.

`rlds_endings` decides whether an episode's last row is a step.
"""

import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from replaystore import _progress
from replaystore._nesting import is_under, nest
from replaystore.errors import InvalidValueError
from replaystore.formats.builtin import rlds_endings
from replaystore.formats.builtin.rlds_endings import Ending, Sample
from replaystore.formats.containers import files, lazy, media, tfrecord
from replaystore.formats.containers.lazy import Array
from replaystore.formats.log import ConversionLog, listed
from replaystore.formats.options import ReadOptions
from replaystore.formats.segmenting.names import usual_meaning
from replaystore.formats.source import SourceDataset, SourceRows, in_parts, plain, split_name

_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_SAMPLED_EPISODES = 1000  # at most, of the first 64 MiB, decide what the last rows are
_SAMPLED_BYTES = 64 << 20


@dataclass
class _Feature:
    kind: str  # "none", "bytes" or "zlib" for how a tensor is encoded, or "image", "text" or "unread"
    shape: tuple[int, ...] = ()
    dtype: str = "int64"


@dataclass
class _Shard:
    path: Path
    episodes: int
    split: str | None


def read(folder: Path, options: ReadOptions, notes: ConversionLog) -> SourceDataset:
    info = files.read_json(folder, "dataset_info.json")
    if info.get("fileFormat", "tfrecord") != "tfrecord":
        raise InvalidValueError(f"{folder} is stored as {info['fileFormat']!r:.40}, and only 'tfrecord' is read.")
    tree = files.read_json(folder, "features.json")
    if "steps" not in tree.get("featuresDict", {}).get("features", {}):
        raise InvalidValueError(
            f"{folder / 'features.json'} describes no 'steps' in a 'featuresDict'. It is not RLDS, or was written by "
            "an early version of TensorFlow Datasets: write it again with a current one."
        )
    features = dict(_features(tree, "", notes))
    if not options.videos and (pictured := [key for key, feature in features.items() if feature.kind == "image"]):
        notes.left_out(
            f"The pictures in {listed(map(_name, pictured))}, as asked", keys=map(_name, pictured), quiet=True
        )
        features |= dict.fromkeys(pictured, _Feature("unread"))
    shards = [shard for split in info["splits"] for shard in _shards(folder, info, split)]
    missing = [shard for shard in shards if not shard.path.is_file()]
    lost = sum(shard.episodes for shard in missing)
    files.allow_missing(folder, [shard.path.name for shard in missing], options, notes, episodes=lost)
    shards = [shard for shard in shards if shard.path.is_file()]
    closing = _have_closing_rows(shards, features, options, notes)
    parts = [
        partial(_rows, features, closing, run) for run in in_parts(shards, sum(s.path.stat().st_size for s in shards))
    ]
    attrs = {key: info[key] for key in ("description", "citation") if "TODO(" not in info.get(key, "TODO(")}
    return SourceDataset(list(parts), attrs, {key: info[key] for key in ("name", "version") if key in info})


def _shards(folder: Path, info: dict[str, Any], split: dict[str, Any]) -> Iterator[_Shard]:
    lengths = split.get("shardLengths", [])
    if not lengths and int(split.get("numBytes", 0)):
        raise files.damaged(folder / "dataset_info.json", f"the split {split['name']!r:.80} has no 'shardLengths'")
    label = None if [other["name"] for other in info["splits"]] == ["train"] else split_name(split["name"])
    for number, length in enumerate(lengths):
        name = split.get("filepathTemplate", _TEMPLATE)
        values = {"DATASET": info["name"], "SPLIT": split["name"], "FILEFORMAT": "tfrecord"}
        values |= {"SHARD_INDEX": f"{number:05}", "NUM_SHARDS": f"{len(lengths):05}"}
        for key, value in {"SHARD_X_OF_Y": "{SHARD_INDEX}-of-{NUM_SHARDS}", **values}.items():
            name = name.replace(f"{{{key}}}", value)
        yield _Shard(files.inside(folder, name), int(length), label)


def _features(node: dict[str, Any], key: str, notes: ConversionLog) -> Iterator[tuple[str, _Feature]]:
    if "featuresDict" in node:
        for name, child in sorted(node["featuresDict"].get("features", {}).items()):
            yield from _features(child, f"{key}/{name}".lstrip("/"), notes)
    elif key == "steps":
        yield from _features(node["sequence"]["feature"], key, notes)
    elif "text" in node or node.get("tensor", {}).get("dtype") == "string":
        yield key, _Feature("text")
    elif "classLabel" in node:
        yield key, _Feature("none")
    elif "image" in node or "tensor" in node:
        about = node.get("image") or node["tensor"]
        shape = tuple(int(size) for size in about.get("shape", {}).get("dimensions", ()))
        if "image" in node:
            yield key, _Feature("image", shape, about.get("dtype", "uint8"))
        elif min(shape, default=1) > 0 and about["dtype"] != "bfloat16":
            yield key, _Feature(about.get("encoding") or "none", shape, about["dtype"])
        else:
            notes.left_out(f"{key!r:.80}, which has no fixed shape, or a type that NumPy lacks", keys=[_name(key)])
            yield key, _Feature("unread")
    else:
        notes.left_out(f"{key!r:.80}, which is no tensor, picture or text", keys=[_name(key)])
        yield key, _Feature("unread")


def _name(key: str) -> str:
    return key.removeprefix("steps/")


def _leaves_out_last(options: ReadOptions) -> bool:
    return "next_observations" in options.columns and not options.columns["next_observations"]


def _have_closing_rows(
    shards: list[_Shard], features: dict[str, _Feature], options: ReadOptions, notes: ConversionLog
) -> bool:
    if _leaves_out_last(options):
        if options.alignment not in (None, "steps"):
            raise InvalidValueError(f"{rlds_endings.WITHOUT_LAST} leaves the closing rows out, so drop --alignment.")
        return True
    if options.alignment not in (None, "closing-row"):
        return False
    samples = list(islice(_samples(shards, features), _SAMPLED_EPISODES))
    if options.alignment is None and not rlds_endings.have_closing_rows(samples, notes):
        return False
    rlds_endings.check_last_observations(samples, notes)
    return True


def _samples(shards: list[_Shard], features: dict[str, _Feature]) -> Iterator[Sample]:
    """The first episodes, without decoding any picture."""
    small = {
        key: feature
        for key, feature in features.items()
        if is_under(key, "steps") and not is_under(key, "steps/observation") and feature.kind != "image"
    }
    observed = [key for key in features if is_under(key, "steps/observation") and features[key].kind != "unread"]
    size = 0
    for shard in shards:
        with files.reading(shard.path):
            for example in tfrecord.examples(shard.path):
                if count := _row_count(example, features):
                    before, last = (_row_hash(example, observed, count, max(count - back, 0)) for back in (2, 1))
                    yield Sample(Ending.of(_steps(shard.path, example, small)), shard.split, (before, last))
                for values in example.values():
                    size += sum(map(len, values)) if values and isinstance(values[0], bytes) else 4 * len(values)
                if size > _SAMPLED_BYTES:
                    return


def _row_hash(example: dict[str, Any], keys: list[str], count: int, row: int) -> bytes:
    widths = {key: len(example[key]) // count for key in keys}
    values = [example[key][row * width : (row + 1) * width] for key, width in widths.items()]
    return xxhash.xxh3_128_digest(repr(values).encode())


def _row_count(example: dict[str, Any], features: dict[str, _Feature]) -> int:
    """From `is_first`, which RLDS requires, or else from the longest feature."""
    if "steps/is_first" in example:
        return len(example["steps/is_first"])
    return max(
        len(example[key]) // (math.prod(feature.shape) if feature.kind == "none" else 1)
        for key, feature in features.items()
        if is_under(key, "steps") and feature.kind not in ("unread", "text")
    )


def _rows(
    features: dict[str, _Feature], closing: bool, shards: Sequence[_Shard], options: ReadOptions, notes: ConversionLog
) -> Iterator[SourceRows]:
    with _progress.task("Reading", sum(shard.episodes for shard in shards)) as advance:
        for shard in shards:
            count = 0
            with files.reading(shard.path):
                for example in tfrecord.examples(shard.path):
                    if rows := _episode(shard, example, features, closing, options, notes):
                        yield rows
                    count += 1
                    advance(1)
            if count < shard.episodes:
                lost = shard.episodes - count
                files.allow_missing(shard.path.parent, [f"the end of {shard.path.name}"], options, notes, episodes=lost)


def _steps(path: Path, example: dict[str, Any], features: dict[str, _Feature]) -> dict[str, Array]:
    return {
        _name(key): _array(path, example[key], feature)
        for key, feature in features.items()
        if is_under(key, "steps") and feature.kind != "unread"
    }


def _episode(
    shard: _Shard,
    example: dict[str, Any],
    features: dict[str, _Feature],
    closing: bool,
    options: ReadOptions,
    notes: ConversionLog,
) -> SourceRows | None:
    count = _row_count(example, features)
    notes.read(rows=count)
    if not count:
        notes.left_out("Episodes without a step", quiet=True, episodes=1)
        return None
    if unknown := [key for key in example if key not in features and not any(is_under(key, k) for k in features)]:
        notes.left_out(f"{listed(sorted(unknown))}, which features.json does not describe", keys=unknown)
    arrays = _steps(shard.path, example, features)
    ending = Ending.of(arrays)
    for key, inner in (("is_first", slice(1, None)), ("is_last", slice(-1))):
        if key in arrays and np.any(arrays.pop(key)[inner]):
            notes.warn(f"{key!r} is set in the middle of a record, which is still stored as one episode", episodes=1)

    closes = closing and ending.is_marked
    if options.alignment is None and not ending.is_marked:
        text = "An episode's last step is not marked with 'is_last', so it is a step like the others"
        advice = "If it only holds the last observation, use --alignment closing-row. --alignment steps confirms it."
        notes.assumed(text, advice, episodes=1)
    elif options.alignment is None and closes and not ending.is_idle:
        text = "The action and reward beside a last observation, which mean nothing in this dataset"
        advice = "If the last row is a step like the others, use --alignment steps."
        notes.left_out(text, advice, quiet=ending.follows_the_end, episodes=1)
    if closes and _leaves_out_last(options):
        notes.left_out("The closing rows, as asked", quiet=True, rows=1)
        closes = False
        count -= 1
        if not count:
            return None
        arrays = {key: lazy.piece(array, 0, count) for key, array in arrays.items()}
        if ending.is_terminal:
            arrays["is_terminal"] = np.arange(count) == count - 1
    return SourceRows(
        arrays,
        usual_meaning(arrays),
        ends=[count],
        alignment="closing-row" if closes else "steps",
        step_fields=True,
        sure=True,
        metadata=_metadata(shard.path, example, features, notes),
        split=shard.split,
    )


def _metadata(
    path: Path, example: dict[str, Any], features: dict[str, _Feature], notes: ConversionLog
) -> dict[str, Any]:
    metadata = {}
    for key, feature in features.items():
        if is_under(key, "steps") or feature.kind == "unread" or not example.get(key):
            continue
        notes.read(keys=[key])
        if feature.kind == "image":
            notes.left_out(f"{key!r:.80}, which is one picture for the whole episode", keys=[key])
            continue
        values = _array(path, example[key], feature)[:]
        metadata[key.removeprefix("episode_metadata/")] = values[0] if len(values) == 1 else values
        notes.used([key])
    if np.any(metadata.get("invalid", False)):
        notes.warn("Episodes are marked 'invalid' in their metadata, and were stored all the same", episodes=1)
    about: dict[str, Any] = plain(nest(metadata))
    return about


def _array(path: Path, values: Any, feature: _Feature) -> Array:
    if feature.kind == "none":
        return np.array(values).astype(feature.dtype).reshape(-1, *feature.shape)
    encoded = np.array(list(values), object)
    if feature.kind == "text":
        return encoded
    if feature.kind == "image" and feature.dtype == "float32":  # a PNG whose four channels are a float's bytes
        pictures = media.pictures(path, encoded)
        return lazy.Lazy((*pictures.shape[:3], 1), np.float32, lambda a, b: pictures[a:b].view("<f4"))
    if feature.kind == "image":
        pictures = media.pictures(path, encoded, feature.shape if min(feature.shape, default=0) > 0 else None)
        if pictures.dtype != feature.dtype:
            raise media.unsupported(path, f"{pictures.dtype} pictures that are declared as {feature.dtype:.20}")
        return pictures
    size = math.prod(feature.shape) * np.dtype(feature.dtype).itemsize

    def unpacked(start: int, stop: int) -> NDArray[Any]:
        rows = [
            zlib.decompressobj().decompress(row, size + 1) if feature.kind == "zlib" else row
            for row in encoded[start:stop]
        ]
        return np.frombuffer(b"".join(rows), feature.dtype)

    return files.on_demand(path, (len(encoded), *feature.shape), feature.dtype, unpacked)
