"""Reads Parquet and Feather files as Arrow tables, and turns any Arrow table into named lazy arrays."""

import math
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaystore._extras import require
from replaystore.errors import InvalidValueError, StorageError
from replaystore.formats.containers import files
from replaystore.formats.containers.lazy import BLOCK_BYTES, ArrayLike, LazyArray
from replaystore.formats.log import ConversionLog

MEMORY_BYTES = 32 << 20  # a larger table is kept in a temporary file
_MAX_EXPANSION = 20_000  # decoded size / Parquet file size, enforced once the values take over `files.MAX_BYTES`
_MAX_BATCH_EXPANSION = 500  # the same ratio for one batch of rows, once a batch could take over `MEMORY_BYTES`


class _OptionalModule:
    """Stands for a module of the "convert" extra, and imports it on first use."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):  # so that inspecting this object, as doctest does, imports nothing
            raise AttributeError(attribute)
        return getattr(require(self._name, "convert"), attribute)


pa = _OptionalModule("pyarrow")
pc = _OptionalModule("pyarrow.compute")
pq = _OptionalModule("pyarrow.parquet")


@dataclass
class Arrays:
    """The columns of a table. See `SourceRows` for `blanks` and `complaints`."""

    arrays: dict[str, ArrayLike] = field(default_factory=dict)
    blanks: dict[str, NDArray[np.int64]] = field(default_factory=dict)
    complaints: dict[str, str] = field(default_factory=dict)


def table_from_batches(schema: Any, batches: Iterable[Any]) -> Any:
    """Build a table: in memory if it is small, otherwise mapped from a temporary file."""
    remaining = iter(batches)
    held = []
    size = 0
    for batch in remaining:
        held.append(batch)
        size += batch.nbytes
        if size > MEMORY_BYTES:
            break
    else:
        return pa.Table.from_batches(held, schema)
    with tempfile.NamedTemporaryFile(prefix="replaystore-") as file:  # the memory map outlives the file's name
        with pa.ipc.new_stream(file.name, schema) as writer:
            for batch in chain(held, remaining):
                with _temporary_space():
                    writer.write_batch(batch)
        return pa.ipc.open_stream(pa.memory_map(file.name)).read_all()


def collect(tables: Iterable[Any]) -> list[Any]:
    """The tables, of any schemas. Once the small ones add up to a large one, they are mapped from a temporary file."""
    found: list[Any] = []
    spans = {}  # by a table's position, its bytes in the file
    size = 0
    with tempfile.NamedTemporaryFile(prefix="replaystore-") as file:
        for table in tables:
            is_mapped = table.nbytes > MEMORY_BYTES
            size += 0 if is_mapped else table.nbytes
            if is_mapped or size <= MEMORY_BYTES:
                found.append(table)
                continue
            stream = pa.BufferOutputStream()
            with pa.ipc.new_stream(stream, table.schema) as writer:
                writer.write_table(table)
            start = file.tell()
            with _temporary_space():
                file.write(stream.getvalue())
                file.flush()
            spans[len(found)] = slice(start, file.tell())
            found.append(None)
        mapped = pa.memory_map(file.name).read_buffer() if spans else b""
        for position, span in spans.items():
            found[position] = pa.ipc.open_stream(mapped[span]).read_all()
    return found


def concatenate(tables: list[Any]) -> Any:
    """One table with all the columns, each in a type that fits all its values. Tables are cast one at a time."""
    schema = pa.unify_schemas([table.schema for table in tables], promote_options="permissive")
    empty = schema.empty_table()
    differing = (table for table in tables if table.schema != schema)
    cast = iter(collect(pa.concat_tables([empty, table], promote_options="permissive") for table in differing))
    return pa.concat_tables([next(cast) if table.schema != schema else table for table in tables])


@contextmanager
def _temporary_space() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"A large table needs temporary space, and {error}. Set TMPDIR to a folder that has it."
        raise StorageError(message) from error


def parquet(path: Path, where: tuple[str, Sequence[int]] | None = None) -> Any:
    """A Parquet file's table, or the rows in which the column `where[0]` has one of the values `where[1]`.

    Text that the file keeps in a dictionary stays in one, since a small file can repeat a long text in every row.
    """
    with files.reading(path), path.open("rb") as stream:
        metadata = pq.read_metadata(stream)
        groups = [metadata.row_group(group) for group in range(metadata.num_row_groups)]
        size = 0
        repeatable = 0  # the size that one row can reach by repeating the text of other rows
        dictionary_columns = []
        for column in range(metadata.num_columns):
            chunks = [group.column(column) for group in groups]
            leaf = metadata.schema.column(column)
            width = max(leaf.length, 4)
            size += sum(max(chunk.total_uncompressed_size, chunk.num_values * width) for chunk in chunks)
            if leaf.physical_type == "BYTE_ARRAY" and all(map(_fits_dictionary, chunks)):
                dictionary_columns.append(column)
            elif leaf.physical_type == "BYTE_ARRAY":
                may_repeat = [c for c in chunks if c.has_dictionary_page or "DELTA_BYTE_ARRAY" in c.encodings]
                repeatable += max((chunk.total_uncompressed_size for chunk in may_repeat), default=0)
        _check_expansion(path, size)
        batch_rows = min(
            BLOCK_BYTES * metadata.num_rows // max(size, 1),
            max(MEMORY_BYTES, _MAX_BATCH_EXPANSION * path.stat().st_size) // max(repeatable, 1),
            8192,
        )
        file = pq.ParquetFile(
            stream, metadata=metadata, read_dictionary=dictionary_columns, buffer_size=1 << 20, pre_buffer=False
        )
        # pyarrow 18 cannot read a nested dictionary across row groups, and `repeatable` is that of one group.
        runs: list[list[int] | None] = [None]
        if dictionary_columns or repeatable:
            runs = [[group] for group in range(len(groups))]
        batches = _batches(path, file, max(batch_rows, 1), runs)
        if where is not None:
            batches = (batch.filter(pc.is_in(batch[where[0]], pa.array(where[1]))) for batch in batches)
        return table_from_batches(file.schema_arrow, batches)


def _batches(path: Path, file: Any, rows: int, runs: Sequence[list[int] | None]) -> Iterator[Any]:
    """Read a Parquet file in batches, and count their bytes: the sizes in the footer do not count repeated text.

    Each of `runs` lists row groups that a batch may span. None stands for all.
    """
    schema = file.schema_arrow
    size = 0
    for groups in runs:
        for batch in file.iter_batches(rows, row_groups=groups):
            batch = pa.record_batch([*map(_compact, batch.columns)], schema)
            size += batch.nbytes
            _check_expansion(path, size)
            yield batch


def _check_expansion(path: Path, size: int) -> None:
    if size > files.MAX_BYTES and size > _MAX_EXPANSION * path.stat().st_size:
        raise InvalidValueError(
            f"{path} holds at least {size:,} bytes of values, over {_MAX_EXPANSION:,} times its own size. "
            "If you trust it, read it with pandas, and pass the frame to convert."
        )


def parquet_row_count(path: Path) -> int:
    """The number of rows, from the file's footer."""
    with files.reading(path), path.open("rb") as stream:
        return int(pq.read_metadata(stream).num_rows)


def _fits_dictionary(chunk: Any) -> bool:
    """Whether to read a column chunk as a dictionary, which Arrow loads at once. A chunk of pictures is too large."""
    if not chunk.has_dictionary_page or any(name.startswith("DELTA") for name in chunk.encodings):
        return False
    index_bytes = chunk.total_compressed_size - (chunk.data_page_offset - chunk.dictionary_page_offset)
    return bool(chunk.total_uncompressed_size <= MEMORY_BYTES or index_bytes <= 8 * chunk.num_values + 4096)


def _compact(values: Any) -> Any:
    """`values` without the dictionary entries that only other batches use."""
    if pa.types.is_struct(values.type):
        children = [_compact(values.field(position)) for position in range(values.type.num_fields)]
        return pa.StructArray.from_arrays(children, fields=list(values.type), mask=values.is_null())
    if not pa.types.is_dictionary(values.type):
        return values
    used = values.indices.unique().drop_null()
    indices = pc.index_in(values.indices, used).cast(values.type.index_type)
    return pa.DictionaryArray.from_arrays(indices, values.dictionary.take(used), ordered=values.type.ordered)


def feather(path: Path) -> Any:
    with files.reading(path):
        reader = pa.ipc.open_file(pa.memory_map(str(path)))
        table = table_from_batches(reader.schema, map(reader.get_batch, range(reader.num_record_batches)))
        table.validate(full=True)  # offsets in the file are otherwise trusted
        return table


def arrays(table: Any, log: ConversionLog, *, blank_rows: bool = False) -> Arrays:
    """Structs become groups, lists of equal length become axes, and values other than numbers become text or bytes.

    A null among numbers becomes NaN, with a warning. With `blank_rows`, rows in which a column has no value at all are
    instead listed in `blanks`, for a caller that gives them a meaning.
    """
    found = Arrays()
    for key, column, shape in _leaves(table.schema, table.columns, ""):
        if key in found.arrays:
            raise InvalidValueError(f"The table has several columns named {key!r:.80}. Rename them.")
        try:
            found.arrays[key], nulls = _to_array(column, shape, blank_rows)
        except _NoArrayError as error:
            found.arrays[key] = np.broadcast_to(np.void(1), len(column))  # neither numbers nor text
            found.complaints[key] = str(error)
            continue
        if blank_rows and len(column):
            blanks = pc.indices_nonzero(column.is_null(nan_is_null=True)).to_numpy().astype(np.int64)
            if len(blanks):
                found.blanks[key] = blanks
        if nulls:
            log.warn(f"{key!r:.80} has nulls among its numbers. They are NaN", nulls=nulls)
    return found


class _NoArrayError(Exception):
    """A column cannot be represented as an array. The message says why."""


def _leaves(fields: Iterable[Any], columns: Iterable[Any], prefix: str) -> Iterator[tuple[str, Any, bytes | None]]:
    """Yield the path, values and declared shape of each column, with structs flattened."""
    for column_field, column in zip(fields, columns, strict=True):
        if pa.types.is_struct(column.type):
            yield from _leaves(column.type, column.flatten(), f"{prefix}{column_field.name}/")
        else:
            if isinstance(column.type, pa.BaseExtensionType):
                column = pa.chunked_array([chunk.storage for chunk in column.chunks], column.type.storage_type)
            yield prefix + column_field.name, column, (column_field.metadata or {}).get(b"shape")


def _to_array(column: Any, declared: bytes | None, blank_rows: bool) -> tuple[ArrayLike, int]:
    """Return the column's values and its number of nulls. With `blank_rows`, rows that are null do not count.

    A `declared` shape such as b"2,3" reshapes flat lists.
    """
    kind = column.type
    depth = 0
    while pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        kind = kind.value_type
        depth += 1
    if pa.types.is_dictionary(kind):
        kind = kind.value_type
    if pa.types.is_nested(kind):
        raise _NoArrayError("it holds lists of records")
    if pa.types.is_decimal(kind) or pa.types.is_null(kind):
        kind = pa.float64()
    if not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)):
        if depth:
            raise _NoArrayError("it holds lists of text")
        text = pa.large_binary() if "binary" in str(kind) else pa.large_string()
        return LazyArray((len(column),), object, lambda start, stop: _objects(column[start:stop], text)), 0

    stored_shape, nulls = _row_shape(column, depth)
    nulls += 0 if blank_rows else column.null_count
    shape = stored_shape
    if declared is not None:
        declared_shape = tuple(int(size) for size in declared.split(b",") if size)
        shape = declared_shape if math.prod(declared_shape) == math.prod(shape) else shape
    if nulls and not pa.types.is_floating(kind):
        kind = pa.float64()
    dtype = np.dtype(kind.to_pandas_dtype())
    fill_value = np.nan if dtype.kind == "f" else dtype.type(0).item()

    def dense(values: Any, axes: tuple[int, ...]) -> NDArray[Any]:
        if not axes:
            values = values.cast(kind, safe=not nulls)
            flat: NDArray[Any] = (values.fill_null(fill_value) if values.null_count else values).to_numpy()
            return flat
        present = dense(pc.list_flatten(values), axes[1:]).reshape(len(values) - values.null_count, *axes)
        if not values.null_count:
            return present
        padded = np.full((len(values), *axes), fill_value, dtype)
        padded[values.is_valid().to_numpy()] = present
        return padded

    return LazyArray((len(column), *shape), dtype, lambda start, stop: dense(column[start:stop], stored_shape)), nulls


def _row_shape(column: Any, depth: int) -> tuple[tuple[int, ...], int]:
    """The shape of a row of lists, and the number of nulls inside the lists."""
    sizes: list[set[int]] = [set() for _ in range(depth)]
    nulls = 0
    for values in column.chunks if depth else ():
        for axis in sizes:
            axis.update(pc.list_value_length(values).drop_null().unique().to_pylist())
            values = values.flatten()
            nulls += values.null_count
    for axis in sizes:
        if len(axis) > 1:
            raise _NoArrayError(f"its lists differ in length, from {min(axis)} to {max(axis)}")
    return tuple(max(axis, default=0) for axis in sizes), nulls


def _objects(values: Any, kind: Any) -> NDArray[Any]:
    """Text or bytes as Python objects. Rows with the same entry of a dictionary share one object."""
    found: list[Any] = []
    for chunk in values.chunks:
        if pa.types.is_dictionary(chunk.type):
            chunk = _compact(chunk)
            entries = [*chunk.dictionary.cast(kind).to_pylist(), None]
            found += [entries[index] for index in chunk.indices.cast("int64").fill_null(-1).to_pylist()]
        else:
            found += chunk.cast(kind).to_pylist()
    return np.fromiter(found, object, len(found))
