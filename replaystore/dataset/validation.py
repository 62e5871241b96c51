"""Checks the arguments of `add_episode`, and converts them to a `StoredEpisode`."""

import math
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any

import numpy as np
import xxhash

from replaystore import _arguments as check
from replaystore._arrays import Array
from replaystore._messages import advice
from replaystore._nesting import flatten, is_under
from replaystore.dataset.runs import Receipt
from replaystore.errors import InvalidTypeError, InvalidValueError, StorageError
from replaystore.schema import (
    DTYPES,
    TEXT,
    Field,
    check_field,
    check_names,
    dtype_name,
    is_encoded,
    is_text,
    storable_dtype,
)
from replaystore.storage.columns.base import BLOCK_BYTES
from replaystore.storage.commit import StoredEpisode
from replaystore.storage.format import records
from replaystore.storage.format.options import StoreOptions
from replaystore.storage.format.root import check_label
from replaystore.storage.media.rows import EncodedRows
from replaystore.views.view import encode_metadata

_STORED_DTYPES = {dtype: dtype for dtype in map(np.dtype, DTYPES)}  # for an equal dtype, such as one with metadata
_NO_ROWS: Array = np.empty(0)


class FieldInput:
    """A field's values, time first. A large array-like is not copied, but read one block at a time.

    `encoded` is set if the values are `EncodedRows`, whose files an encoded field takes without decoding them.
    """

    def __init__(self, name: str, value: Any, copy: bool) -> None:
        self.encoded = value if isinstance(value, EncodedRows) else None
        is_plain = type(value) is np.ndarray and value.dtype in _STORED_DTYPES  # and so needs no converting
        self.large: bool = value.nbytes > BLOCK_BYTES if is_plain else _is_large(value)
        if not is_plain:
            refuse_masked(name, value)
        if not (self.large or is_plain):
            shape = getattr(value, "shape", None) or ()
            value = as_array(name, value[0 : shape[0]] if shape and not hasattr(value, "__array__") else value)
        if copy and not self.large:
            value = value.copy()
        if not value.shape:
            raise InvalidValueError(
                f"Field {name!r} needs a row for each step, but is the single value {value!s:.40}. "
                "Put what holds for the whole episode in metadata."
            )
        self._value = value
        self.count = int(value.shape[0])
        self.shape = tuple(map(int, value.shape[1:]))
        self._name = name
        self._last_read = _NO_ROWS
        self.dtype: np.dtype[Any] = _STORED_DTYPES[value.dtype] if is_plain else storable_dtype(name, value.dtype)
        if name == "rewards" and self.shape == (1,):
            self.shape = ()
        self.nbytes = self.count * math.prod(self.shape) * self.dtype.itemsize

    def edge_row(self, dtype: np.dtype[Any], last: bool) -> bytes:
        """The first or the last row in `dtype`, to recognise where a run continues."""
        if last and self.large and self.encoded is None:  # kept by `blocks`: reading it again could be slow
            row = self._last_read
        else:
            row = self.read(self.count - 1 if last else 0, 1)
        if TEXT in (row.dtype, dtype):
            return repr(row.tolist()).encode()
        if row.dtype == dtype:
            return row.tobytes()
        with np.errstate(all="ignore"):  # a value that does not fit is refused when its block is read
            return row.astype(dtype, copy=False).tobytes()

    def read(self, start: int, count: int) -> Array:
        try:
            return np.asarray(self._value[start : start + count])
        except OSError as error:  # raised without an errno, so that the writer does not take it for a failed write
            raise StorageError(f"Could not read from row {start} of the given {self._name!r}: {error}") from error

    def blocks(self, field: Field, options: StoreOptions, repeat_last: bool) -> Iterable[Array | EncodedRows]:
        """A list, or for large values an iterator, which can be read only once."""
        rows = self.encoded
        if rows is not None and _takes_files(field, rows, options):
            return [rows[np.append(np.arange(self.count), self.count - 1)] if repeat_last else rows]
        rounding = self.dtype != field.dtype and may_round(field.name, options)
        if self.large:
            return self._read_blocks(field, rounding, repeat_last)
        block = cast(field.name, self._value, field.dtype, rounding)
        if block.ndim > len(self.shape) + 1:  # rewards of shape [T, 1]
            block = block.reshape(self.count)
        return [block, block[-1:]] if repeat_last else [block]

    def _read_blocks(self, field: Field, rounding: bool, repeat_last: bool) -> Iterator[Array]:
        size = max(BLOCK_BYTES * self.count // self.nbytes, 1)
        for start in range(0, self.count, size):
            count = min(size, self.count - start)
            block = self.read(start, count)
            if block.shape != (count, *self._value.shape[1:]):
                raise InvalidValueError(f"Field {field.name!r} gave shape {block.shape} for {count} of its rows.")
            self._last_read = block[-1:].copy()
            block = cast(field.name, block, field.dtype, rounding).reshape(count, *self.shape)
            yield block
        if repeat_last:
            yield block[-1:]


def _is_large(value: Any) -> bool:
    dtype = getattr(value, "dtype", None)
    shape = getattr(value, "shape", None) or ()
    item_bytes = dtype.itemsize if isinstance(dtype, np.dtype) and dtype.kind not in "OUT" else 0
    return isinstance(value, EncodedRows) or (bool(shape) and math.prod(shape) * item_bytes > BLOCK_BYTES)


def _takes_files(field: Field, rows: EncodedRows, options: StoreOptions) -> bool:
    """Whether the field keeps the files of these rows. One that was made to be video does not take pictures."""
    is_other_kind = rows.encoding != field.compression and options.lossy_settings(field) is not None
    return is_encoded(field) and field.dtype == rows.dtype and not is_other_kind


def refuse_masked(name: str, value: Any) -> None:
    if isinstance(value, np.ndarray) and hasattr(value, "mask") and np.any(value.mask):
        raise InvalidTypeError(f"Field {name!r} has masked values. Fill them, and store the mask as a field.")


def as_array(name: str, value: Any) -> Array:
    if isinstance(value, list | tuple) and value and isinstance(value[0], Mapping):
        raise InvalidTypeError(f"Field {name!r} is a list of dicts. Give a dict of arrays, or use rs.Recorder.")
    if isinstance(value, list | tuple) and value and isinstance(value[0], str):
        return as_text(name, value)
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InvalidValueError(f"Field {name!r} must be an array with rows of one shape: {error}") from error
    if array.dtype.kind in "UT" or (array.dtype.kind == "O" and any(isinstance(item, str) for item in array.flat)):
        return as_text(name, np.array(value, object))  # NumPy has turned any numbers among the strings into strings
    return array


def as_text(name: str, values: Any) -> Array:
    for item in values.flat if isinstance(values, np.ndarray) else values:
        if not isinstance(item, str):
            raise InvalidTypeError(f'Field {name!r} holds text, but also {item!r:.40}. Use "" for a missing text.')
    try:
        return np.array(values, TEXT)
    except (UnicodeError, TypeError) as error:
        raise InvalidValueError(f"Field {name!r} holds text that is not valid Unicode: {error}.") from error


def may_round(name: str, options: StoreOptions) -> bool:
    return name == "rewards" or options.declared_dtype(name) is not None


def check_field_names(names: Set[str], fields: dict[str, Field]) -> None:
    if names != fields.keys():
        check_names(names)
        raise InvalidValueError(
            f"Every episode of this store has the fields {', '.join(fields)}, but this one "
            f"{how_names_differ(names, fields.keys())}."
        )


def how_names_differ(names: Set[str], expected: Set[str]) -> str:
    """
    >>> how_names_differ({"actions", "cost"}, {"actions", "price"})
    'lacks price and adds cost'
    """
    faults = {"lacks": expected - names, "adds": names - expected}
    return " and ".join(f"{verb} {', '.join(sorted(wrong))}" for verb, wrong in faults.items() if wrong)


def check_row_shape(field: Field, shape: tuple[int, ...]) -> None:
    if shape != field.shape:
        raise InvalidValueError(f"Rows of {field.name!r} have shape {field.shape} in this store, not {shape}.")


def cast(name: str, values: Array, dtype: np.dtype[Any], rounding: bool) -> Array:
    """`values`, contiguous and in `dtype`, if that changes none of them or, with `rounding`, only rounds them."""
    if values.dtype == dtype:
        return np.ascontiguousarray(values.view(np.uint8) != 0 if dtype.kind == "b" else values)  # bools are 0 or 1
    if TEXT in (values.dtype, dtype):
        raise InvalidTypeError(f"Field {name!r} is stored as {dtype_name(dtype)}, not {dtype_name(values.dtype)}.")
    with np.errstate(all="ignore"):
        result = values.astype(dtype, order="C")
        if rounding and dtype.kind == "f":
            kept = np.isfinite(result) | ~np.isfinite(values)
        else:
            both_nan = (result != result) & (values != values)
            kept = (result == values) & (result.astype(values.dtype) == values) | both_nan
    if not kept.all():
        fix = "Convert it first"
        if dtype.kind == "f" and not rounding:
            option = advice(python=f"dtypes={{{name!r}: {dtype.name!r}}}", command=f"convert's --dtype {name}={dtype}")
            fix += f", or allow rounding with {option}"
        raise InvalidTypeError(
            f"Field {name!r} is stored as {dtype}, which cannot hold the {values.dtype} value "
            f"{values[~kept].flat[0].item()!r} without loss. {fix}."
        )
    return result


class EpisodeInput:
    """The arguments of `add_episode`. The constructor makes the checks that do not depend on the store.

    If the episode was made from another, `like` has the fields of that one.
    """

    def __init__(
        self, given: Any, copy: bool, receipt: Receipt | None = None, like: Mapping[str, Field] | None = None
    ) -> None:
        if not isinstance(given, Mapping):
            raise InvalidTypeError(f"An episode is a dict of add_episode's arguments, not {type(given).__name__}.")
        given = {key: value for key, value in given.items() if value is not None}
        self.receipt = receipt or Receipt()
        self.terminated = check.flag("terminated", given.pop("terminated", False))
        self.resumed = check.flag("resumed", given.pop("resumed", False))
        self._flags = records.TERMINATED * self.terminated | records.RESUMED * self.resumed
        self.split = check_label("split", given.pop("split")) if "split" in given else None
        self._metadata = encode_metadata(given.pop("metadata", None))
        self.names = given.keys()
        self._values = flatten(given)
        self.paths = self._values.keys()
        self._copy = copy
        self._like = like or {}
        if not any(is_under(name, "observations") for name in self._values):
            raise InvalidValueError(f"An episode needs observations, but has only: {', '.join(given) or 'nothing'}.")
        self.rows: dict[str, FieldInput] = {}

    def _load(self) -> dict[str, FieldInput]:
        self.rows = self.rows or {
            name: FieldInput(name, self._values[name], self._copy) for name in sorted(self._values)
        }
        return self.rows

    def observation_hash(self, fields: dict[str, Field], last: bool) -> int:
        """A hash of the first or the last observation as stored. The last is known only after the blocks are read."""
        hasher = xxhash.xxh3_64()
        for name in self._run_observations():
            if name in fields:
                hasher.update(self.rows[name].edge_row(fields[name].dtype, last))
        return hasher.intdigest()

    def _run_observations(self) -> list[str]:
        """The fields that show which run the episode continues.

        Encoded pictures do not: two clips give the same frame back differently. Nor does anything made from them. Of
        the fields beside them only floats count, since the rest, such as an instruction, may be alike in many runs.
        """
        observed = [name for name in self.rows if is_under(name, "observations")]
        if not self._like and not any(self.rows[name].encoded is not None for name in observed):
            return observed
        sources = {name: field for name, field in self._like.items() if is_under(name, "observations")}
        floats = [name for name in observed if self.rows[name].dtype.kind == "f"]
        if any(is_encoded(field) and not is_text(field) for field in sources.values()):
            return [name for name in floats if name in sources and not is_encoded(sources[name])]
        if any(self.rows[name].encoded is not None and self.rows[name].dtype != TEXT for name in observed):
            return floats
        return observed

    def fields(self, options: StoreOptions, declared: StoreOptions) -> dict[str, Field]:
        """The fields of a store that starts with this episode. `declared` may name fields that are not there."""
        check_names(self._values)
        rows = self._load()
        options.check_names(rows)
        states = next(value.count for name, value in rows.items() if is_under(name, "observations"))
        step_counts = (value.count for name, value in rows.items() if name.partition("/")[0] in ("actions", "rewards"))
        steps = next(step_counts, states - 1)
        fields = {}
        for name, value in rows.items():
            group = name.partition("/")[0]
            named = group == "observations" or any(is_under(name, state) for state in options.state_fields)
            kind = "state" if named or (value.count == steps + 1 and group not in ("actions", "rewards")) else "step"
            chosen = options.declared_dtype(name) or declared.declared_dtype(name) or value.dtype
            dtype = np.dtype(np.float64 if name == "rewards" else TEXT if value.dtype == TEXT else chosen)
            kept = value.encoded.encoding if value.encoded is not None and dtype == value.dtype else None
            compression = options.compression_of(name, value.shape, dtype, kept)
            fields[name] = Field(name, kind, value.shape, dtype, compression)
            check_field(fields[name])
        options.check_lossy_choices(fields.values())
        return fields

    def conform(self, fields: dict[str, Field], options: StoreOptions) -> StoredEpisode:
        """The episode in the store's dtypes. A lossy cast in a large array raises only when its block is read."""
        check_field_names(self._values.keys(), fields)
        rows = self._load()
        for name, field in fields.items():
            check_row_shape(field, rows[name].shape)
        if self.resumed and self.split is None and not self._run_observations():
            raise InvalidValueError(
                "A resumed episode without a split goes to that of the episode it continues, but video and encoded "
                "pictures do not show which one that is, and no floating-point observation was kept beside them. "
                "Give the episode a split."
            )
        steps, lacks_last = episode_length({name: value.count for name, value in rows.items()}, fields)
        blocks = {name: rows[name].blocks(f, options, lacks_last and f.kind == "state") for name, f in fields.items()}
        return StoredEpisode(blocks, steps, self._flags | records.NO_LAST_OBSERVATION * lacks_last, self._metadata)


def episode_length(counts: dict[str, int], fields: dict[str, Field]) -> tuple[int, bool]:
    """The episode's steps, and whether it lacks its last observation."""
    states, steps = ({counts[name] for name, f in fields.items() if f.kind == kind} for kind in ("state", "step"))
    length = min(steps) if steps else min(states) - 1
    if len(steps) <= 1 and states in ({length + 1}, {length}) and length >= 1:
        return length, states == {length}
    found = ", ".join(f"{name} has {count}" for name, count in counts.items())
    if length < 1 and max(counts.values()) <= 1:
        raise InvalidValueError(f"An episode needs at least one step, and so two observations or one action; {found}.")
    raise InvalidValueError(
        "An episode of T steps has T rows of each step field, and T+1 of each state field such as observations "
        f"(or T of all, if the last observation was never seen). Here {found}."
    )
