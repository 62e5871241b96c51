"""Reads RLDS datasets. A record is one episode, with each key's steps end to end.

`endings` decides whether an episode's last row is a step.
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
from replaystore.formats.builtin.rlds import endings
from replaystore.formats.builtin.rlds.endings import Ending, SampledEpisode
from replaystore.formats.containers import files, lazy, tfrecord
from replaystore.formats.containers.lazy import ArrayLike
from replaystore.formats.containers.pictures import Pictures, unsupported_error
from replaystore.formats.json_values import plain
from replaystore.formats.log import ConversionLog, listed
from replaystore.formats.options import ReadOptions
from replaystore.formats.segmenting.names import usual_meaning
from replaystore.formats.source import SourceDataset, SourceRows, split_into_parts, split_name

_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
# The first episodes, up to either limit, decide whether last rows are steps.
_SAMPLED_EPISODES = 1000
_SAMPLED_BYTES = 64 << 20


@dataclass
class _Feature:
    kind: str  # "none", "bytes" or "zlib" for how a tensor is encoded, or "image", "text" or "unread"
    shape: tuple[int, ...] = ()
    dtype: str = "int64"


_Features = dict[str, _Feature]
_Example = dict[str, Any]  # one record: key -> the values of all its steps, end to end


@dataclass
class _Shard:
    path: Path
    episodes: int
    split: str | None


def read(folder: Path, options: ReadOptions, log: ConversionLog) -> SourceDataset:
    info = files.read_json(folder, "dataset_info.json")
    if info.get("fileFormat", "tfrecord") != "tfrecord":
        raise InvalidValueError(f"{folder} is stored as {info['fileFormat']!r:.40}, and only 'tfrecord' is read.")
    tree = files.read_json(folder, "features.json")
    if "steps" not in tree.get("featuresDict", {}).get("features", {}):
        raise InvalidValueError(
            f"{folder / 'features.json'} describes no 'steps' in a 'featuresDict'. It is not RLDS, or was written by "
            "an early version of TensorFlow Datasets: write it again with a current one."
        )
    features = dict(_parse_features(tree, "", log))
    if not options.videos and (image_keys := [key for key, feature in features.items() if feature.kind == "image"]):
        keys = [_step_key(key) for key in image_keys]
        log.left_out(f"The pictures in {listed(keys)}, as asked", keys=keys, quiet=True)
        features |= dict.fromkeys(image_keys, _Feature("unread"))
    shards = [shard for split in info["splits"] for shard in _shards(folder, info, split)]
    missing = [shard for shard in shards if not shard.path.is_file()]
    lost = sum(shard.episodes for shard in missing)
    files.allow_missing(folder, [shard.path.name for shard in missing], options, log, episodes=lost)
    shards = [shard for shard in shards if shard.path.is_file()]
    closing = _have_closing_rows(shards, features, options, log)
    size = sum(shard.path.stat().st_size for shard in shards)
    parts = split_into_parts(partial(_read_shards, features, closing), shards, size)
    # The TFDS template leaves "TODO(name)" in texts that the author did not fill in.
    attrs = {key: info[key] for key in ("description", "citation") if "TODO(" not in info.get(key, "TODO(")}
    return SourceDataset(parts, attrs, {key: info[key] for key in ("name", "version") if key in info})


def _shards(folder: Path, info: dict[str, Any], split: dict[str, Any]) -> Iterator[_Shard]:
    lengths = split.get("shardLengths", [])
    if not lengths and int(split.get("numBytes", 0)):
        problem = f"the split {split['name']!r:.80} has no 'shardLengths'"
        raise files.damaged_error(folder / "dataset_info.json", problem)
    label = None if [other["name"] for other in info["splits"]] == ["train"] else split_name(split["name"])
    for number, length in enumerate(lengths):
        name = split.get("filepathTemplate", _TEMPLATE)
        values = {"DATASET": info["name"], "SPLIT": split["name"], "FILEFORMAT": "tfrecord"}
        values |= {"SHARD_INDEX": f"{number:05}", "NUM_SHARDS": f"{len(lengths):05}"}
        for key, value in {"SHARD_X_OF_Y": "{SHARD_INDEX}-of-{NUM_SHARDS}", **values}.items():
            name = name.replace(f"{{{key}}}", value)
        yield _Shard(files.path_inside(folder, name), int(length), label)


def _parse_features(node: dict[str, Any], key: str, log: ConversionLog) -> Iterator[tuple[str, _Feature]]:
    if "featuresDict" in node:
        for name, child in sorted(node["featuresDict"].get("features", {}).items()):
            yield from _parse_features(child, f"{key}/{name}".lstrip("/"), log)
    elif key == "steps":
        yield from _parse_features(node["sequence"]["feature"], key, log)
    elif "text" in node or node.get("tensor", {}).get("dtype") == "string":
        yield key, _Feature("text")
    elif "classLabel" in node:
        yield key, _Feature("none")
    elif "image" in node or "tensor" in node:
        spec = node.get("image") or node["tensor"]
        shape = tuple(int(size) for size in spec.get("shape", {}).get("dimensions", ()))
        if "image" in node:
            yield key, _Feature("image", shape, spec.get("dtype", "uint8"))
        elif min(shape, default=1) > 0 and spec["dtype"] != "bfloat16":
            yield key, _Feature(spec.get("encoding") or "none", shape, spec["dtype"])
        else:
            log.left_out(f"{key!r:.80}, which has no fixed shape, or a type that NumPy lacks", keys=[_step_key(key)])
            yield key, _Feature("unread")
    else:
        log.left_out(f"{key!r:.80}, which is not a tensor, picture or text", keys=[_step_key(key)])
        yield key, _Feature("unread")


def _step_key(key: str) -> str:
    return key.removeprefix("steps/")


def _drops_closing_rows(options: ReadOptions) -> bool:
    return "next_observations" in options.columns and not options.columns["next_observations"]


def _have_closing_rows(shards: list[_Shard], features: _Features, options: ReadOptions, log: ConversionLog) -> bool:
    if _drops_closing_rows(options):
        if options.alignment not in (None, "steps"):
            raise InvalidValueError(f"{endings.DROP_CLOSING_ROWS} leaves the closing rows out, so drop --alignment.")
        return True
    if options.alignment not in (None, "closing-row"):
        return False
    samples = list(islice(_samples(shards, features), _SAMPLED_EPISODES))
    if options.alignment is None and not endings.have_closing_rows(samples, log):
        return False
    endings.check_last_observations(samples, log)
    return True


def _samples(shards: list[_Shard], features: _Features) -> Iterator[SampledEpisode]:
    """Summarise how the first episodes end, without decoding any picture."""
    step_features = {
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
                    ending = Ending.of(_step_arrays(shard.path, example, step_features))
                    yield SampledEpisode(ending, shard.split, (before, last))
                for values in example.values():
                    size += sum(map(len, values)) if values and isinstance(values[0], bytes) else 4 * len(values)
                if size > _SAMPLED_BYTES:
                    return


def _row_hash(example: _Example, keys: list[str], count: int, row: int) -> bytes:
    widths = {key: len(example[key]) // count for key in keys}
    values = [example[key][row * width : (row + 1) * width] for key, width in widths.items()]
    return xxhash.xxh3_128_digest(repr(values).encode())


def _row_count(example: _Example, features: _Features) -> int:
    """An episode's number of rows: from `is_first`, which RLDS requires, or else from the longest feature."""
    if "steps/is_first" in example:
        return len(example["steps/is_first"])
    return max(
        len(example[key]) // (math.prod(feature.shape) if feature.kind == "none" else 1)
        for key, feature in features.items()
        if is_under(key, "steps") and feature.kind not in ("unread", "text")
    )


def _read_shards(
    features: _Features, closing: bool, shards: Sequence[_Shard], options: ReadOptions, log: ConversionLog
) -> Iterator[SourceRows]:
    with _progress.task("Reading", sum(shard.episodes for shard in shards)) as advance:
        for shard in shards:
            count = 0
            with files.reading(shard.path):
                for example in tfrecord.examples(shard.path):
                    if rows := _episode_rows(shard, example, features, closing, options, log):
                        yield rows
                    count += 1
                    advance(1)
            if count < shard.episodes:
                lost = shard.episodes - count
                files.allow_missing(shard.path.parent, [f"the end of {shard.path.name}"], options, log, episodes=lost)


def _step_arrays(path: Path, example: _Example, features: _Features) -> dict[str, ArrayLike]:
    return {
        _step_key(key): _decode(path, example[key], feature)
        for key, feature in features.items()
        if is_under(key, "steps") and feature.kind != "unread"
    }


def _episode_rows(
    shard: _Shard, example: _Example, features: _Features, closing: bool, options: ReadOptions, log: ConversionLog
) -> SourceRows | None:
    """`closing` says whether this dataset's last rows hold only an observation."""
    count = _row_count(example, features)
    log.read(rows=count)
    if not count:
        log.left_out("Episodes without a step", quiet=True, episodes=1)
        return None
    if unknown := [key for key in example if key not in features and not any(is_under(key, k) for k in features)]:
        log.left_out(f"{listed(sorted(unknown))}, which features.json does not describe", keys=unknown)
    arrays = _step_arrays(shard.path, example, features)
    ending = Ending.of(arrays)
    for key, inner in (("is_first", slice(1, None)), ("is_last", slice(-1))):
        if key in arrays and np.any(arrays.pop(key)[inner]):
            log.warn(f"{key!r} is set in the middle of a record, which is still stored as one episode", episodes=1)

    has_closing_row = closing and ending.is_marked
    if options.alignment is None and not ending.is_marked:
        text = "An episode's last step is not marked with 'is_last', so it is a step like the others"
        log.assumed(text, endings.STEP_ADVICE, episodes=1)
    elif options.alignment is None and has_closing_row and not ending.is_idle:
        text = "The action and reward beside a last observation, which mean nothing in this dataset"
        advice = "If the last row is a step like the others, use --alignment steps."
        log.left_out(text, advice, quiet=ending.follows_zero_discount, episodes=1)
    if has_closing_row and _drops_closing_rows(options):
        log.left_out("The closing rows, as asked", quiet=True, rows=1)
        has_closing_row = False
        count -= 1
        if not count:
            return None
        arrays = {key: lazy.slice_rows(array, 0, count) for key, array in arrays.items()}
        if ending.is_terminal:
            arrays["is_terminal"] = np.arange(count) == count - 1
    return SourceRows(
        arrays,
        usual_meaning(arrays),
        ends=[count],
        alignment="closing-row" if has_closing_row else "steps",
        step_fields=True,
        sure=True,
        metadata=_metadata(shard.path, example, features, log),
        split=shard.split,
    )


def _metadata(path: Path, example: _Example, features: _Features, log: ConversionLog) -> dict[str, Any]:
    metadata = {}
    for key, feature in features.items():
        if is_under(key, "steps") or feature.kind == "unread" or not example.get(key):
            continue
        log.read(keys=[key])
        if feature.kind == "image":
            log.left_out(f"{key!r:.80}, which is one picture for the whole episode", keys=[key])
            continue
        values = _decode(path, example[key], feature)[:]
        metadata[key.removeprefix("episode_metadata/")] = values[0] if len(values) == 1 else values
        log.used([key])
    if np.any(metadata.get("invalid", False)):
        log.warn("Episodes are marked 'invalid' in their metadata, and were stored all the same", episodes=1)
    return dict(plain(nest(metadata)))


def _decode(path: Path, values: Any, feature: _Feature) -> ArrayLike:
    if feature.kind == "none":
        return np.array(values).astype(feature.dtype).reshape(-1, *feature.shape)
    encoded = np.array(list(values), object)
    if feature.kind == "text":
        return encoded
    if feature.kind == "image" and feature.dtype == "float32":  # a PNG whose four channels are a float's bytes
        pictures = Pictures.of(path, encoded)
        return lazy.LazyArray((*pictures.shape[:3], 1), np.float32, lambda a, b: pictures[a:b].view("<f4"))
    if feature.kind == "image":
        pictures = Pictures.of(path, encoded, feature.shape if min(feature.shape, default=0) > 0 else None)
        if pictures.dtype != feature.dtype:
            raise unsupported_error(path, f"{pictures.dtype} pictures that are declared as {feature.dtype:.20}")
        return pictures
    size = math.prod(feature.shape) * np.dtype(feature.dtype).itemsize

    def unpack(start: int, stop: int) -> NDArray[Any]:
        rows = encoded[start:stop].tolist()
        if feature.kind == "zlib":
            rows = [zlib.decompressobj().decompress(row, size + 1) for row in rows]
        return np.frombuffer(b"".join(rows), feature.dtype)

    return files.on_demand(path, (len(encoded), *feature.shape), feature.dtype, unpack)
