"""Where the rows of one array lie in its shard files, and the Zarr metadata that says so."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

ENTRY_BYTES = 16  # an index entry is a chunk's offset and size, each a little-endian uint64
ABSENT = 0xFF  # every byte of the entry of a chunk that is not there
ZSTD_LEVEL = 3
MAX_CHUNKS_PER_SHARD = 1 << 16
MAX_SHARDS = 1 << 24


@dataclass(frozen=True)
class ArrayLayout:
    """Chunks and shards span whole rows, and a power of two of them, so finding a row takes shifts alone."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    compressed: bool
    chunk_rows: int
    shard_rows: int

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
        return f"{self.name}/c.{shard}" + ".0" * len(self.shape)

    def shards(self, start: int, stop: int) -> range:
        """The shards that hold rows [start, stop)."""
        return range(start // self.shard_rows, -(-stop // self.shard_rows)) if stop > start else range(0)

    def chunks_in(self, shard: int, end: int) -> int:
        """How many chunks of `shard` are in use when the array has `end` rows."""
        return -(-min(max(end - shard * self.shard_rows, 0), self.shard_rows) // self.chunk_rows)

    def raw_size(self, chunks: int) -> int:
        """The size of a raw shard of that many chunks."""
        return self.index_bytes + chunks * self.chunk_bytes

    def raw_entries(self, start: int, stop: int) -> NDArray[np.uint64]:
        """The index entries of chunks [start, stop) of a raw shard."""
        entries = np.full((stop - start, 2), self.chunk_bytes, np.uint64)
        entries[:, 0] = np.arange(self.raw_size(start), self.raw_size(stop), self.chunk_bytes)
        return entries

    def zarr_metadata(self, rows: int, dimension: str, attributes: dict[str, Any]) -> dict[str, Any]:
        dimensions = [dimension, *(f"{self.name}:{axis + 1}" for axis in range(len(self.shape)))]
        return {"attributes": attributes, **self._codecs, "shape": [rows, *self.shape], "dimension_names": dimensions}

    @cached_property
    def _codecs(self) -> dict[str, Any]:
        plain = {"name": "bytes", "configuration": {"endian": "little"}}
        zstd = {"name": "zstd", "configuration": {"level": ZSTD_LEVEL, "checksum": True}}
        sharding = {
            "chunk_shape": [self.chunk_rows, *self.shape],
            "codecs": [plain, zstd] if self.compressed else [plain],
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
    name: str, dtype: np.dtype[Any], shape: tuple[int, ...], compressed: bool, most_rows: float = math.inf
) -> ArrayLayout:
    """Sizes for a new array, from the bytes of a row alone. `most_rows` caps the shards of a ring buffer.

    A raw shard starts with its whole index and ends with a whole chunk; 64 KiB chunks in 128 MiB shards keep the sum
    of the two small. A compressed chunk is decoded whole to read one row, so it is short, but frames compress about
    twice as well in fours as alone.
    """
    row = math.prod(shape) * dtype.itemsize
    if compressed:
        chunk_rows = power_of_two_within(max((32 << 10) / row, min(4, (1 << 20) / row)))
        shard_rows = power_of_two_within(min((512 << 20) / row, 8192 * chunk_rows, most_rows))
    else:
        chunk_rows = power_of_two_within((64 << 10) / row)
        shard_rows = power_of_two_within(min((128 << 20) / row, most_rows))
    return ArrayLayout(name, dtype, shape, compressed, min(chunk_rows, max(shard_rows // 4, 1)), shard_rows)
