"""Where the rows of one array lie in its shard files, and the Zarr metadata that says so."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

ENTRY_BYTES = 16  # an index entry is a chunk's offset and size, each a little-endian uint64
ABSENT = 0xFF  # fills the index entry of a chunk that has not been written
MAX_CHUNKS_PER_SHARD = 1 << 16
MAX_SHARDS = 1 << 24


@dataclass(frozen=True)
class EncodingSpec:
    """What the format needs to know about an encoding. `columns.encoding.Encoding` adds the reader and the appender.

    Attributes:
        name: the value of `compression=` that selects it.
        codecs: the Zarr codecs that follow "bytes" in each chunk.
        choose_rows: takes the decoded bytes of a row, and returns the rows for a chunk and for a shard.
    """

    name: str
    codecs: list[dict[str, Any]]
    choose_rows: Callable[[int], tuple[float, float]]


ENCODINGS: dict[str, EncodingSpec] = {}  # by name; filled by `columns.encoding.register`


@dataclass(frozen=True)
class ArrayLayout:
    """The chunks and shards of one array. Each holds a power of two of rows, so a row is found with bit shifts.

    `row_bytes` and `chunk_bytes` are decoded sizes. They are also the stored sizes only if `is_raw`.
    """

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    encoding: str
    chunk_rows: int
    shard_rows: int

    @property
    def is_raw(self) -> bool:
        return not ENCODINGS[self.encoding].codecs

    @cached_property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @cached_property
    def chunk_bytes(self) -> int:
        return self.chunk_rows * self.row_bytes

    @cached_property
    def index_bytes(self) -> int:
        return self.shard_rows // self.chunk_rows * ENTRY_BYTES

    def key(self, shard: int) -> str:
        """The path of a shard's file in the store."""
        return f"{self.name}/c.{shard}" + ".0" * len(self.shape)

    def shards(self, start: int, stop: int) -> range:
        """The shards that hold rows [start, stop)."""
        return range(start // self.shard_rows, -(-stop // self.shard_rows)) if stop > start else range(0)

    def chunks_in(self, shard: int, end: int) -> int:
        """How many chunks of `shard` are in use when the array has `end` rows."""
        return -(-min(max(end - shard * self.shard_rows, 0), self.shard_rows) // self.chunk_rows)

    def zarr_metadata(self, rows: int, dimension: str, attributes: dict[str, Any]) -> dict[str, Any]:
        dimensions = [dimension, *(f"{self.name}:{axis + 1}" for axis in range(len(self.shape)))]
        return {
            "attributes": attributes,
            **self._fixed_metadata,
            "shape": [rows, *self.shape],
            "dimension_names": dimensions,
        }

    @cached_property
    def _fixed_metadata(self) -> dict[str, Any]:
        plain = {"name": "bytes", "configuration": {"endian": "little"}}
        sharding = {
            "chunk_shape": [self.chunk_rows, *self.shape],
            "codecs": [plain, *ENCODINGS[self.encoding].codecs],
            "index_codecs": [plain],
            "index_location": "start",
        }
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": None,
            "data_type": self.dtype.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [self.shard_rows, *self.shape]}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "fill_value": False if self.dtype.kind == "b" else 0,
            "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
        }


def power_of_two_within(limit: float) -> int:
    """
    >>> [power_of_two_within(limit) for limit in (0.3, 1, 7, 8)]
    [1, 1, 4, 8]
    """
    return 1 << max(int(limit).bit_length() - 1, 0)


def choose_layout(
    name: str, dtype: np.dtype[Any], shape: tuple[int, ...], encoding: str, max_rows: float = math.inf
) -> ArrayLayout:
    """The layout of a new array. `max_rows` limits the rows in a shard, as a ring buffer needs."""
    chunk, shard = ENCODINGS[encoding].choose_rows(math.prod(shape) * dtype.itemsize)
    shard_rows = power_of_two_within(min(shard, max_rows))
    chunk_rows = min(power_of_two_within(chunk), max(shard_rows // 4, 1))
    return ArrayLayout(name, dtype, shape, encoding, chunk_rows, shard_rows)
