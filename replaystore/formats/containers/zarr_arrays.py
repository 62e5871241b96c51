"""Reads untrusted Zarr groups from a folder or a zip. Their metadata is checked before Zarr uses it."""

import json
import math
import re
import zipfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from replaystore.errors import InvalidValueError
from replaystore.formats.containers import files, lazy, pictures
from replaystore.formats.containers.lazy import ArrayLike

_SAFE_CODECS = {  # the allowed codecs, which only turn bytes into numbers: "pickle" could run any code
    *("blosc", "zstd", "zlib", "gzip", "lz4", "bz2", "lzma", "shuffle", "delta", "quantize", "bitround"),
    *("crc32", "crc32c", "adler32", "fletcher32", "packbits", "bytes", "transpose"),
}
_PICTURE_CODECS = {"imagecodecs_jpeg2k", "imagecodecs_jpeg", "imagecodecs_png"}


class Group:
    """The arrays in a Zarr `store`. `names` lists all its files, and `read(name)` returns a file's bytes."""

    def __init__(self, path: Path, store: Any, names: list[str], read: Callable[[str], bytes]) -> None:
        self._path = path
        self._store = store
        self._read = read
        self._names = set(names)
        self.metadata: dict[str, Any] = {}  # the path of each array -> its .zarray or zarr.json
        for folder, _, leaf in (name.rpartition("/") for name in sorted(names)):
            if leaf in (".zarray", "zarr.json") and "shape" in (document := self.document(f"{folder}/{leaf}")):
                self.metadata.setdefault(folder, document)
        self._chunks: dict[str, set[tuple[int, ...]]] = defaultdict(set)  # array -> the grid positions that have a file
        for name in names:
            key = name.rpartition("/")[0]
            while key and key not in self.metadata:  # find the array that the file belongs to
                key = key.rpartition("/")[0]
            if key and (chunk := re.fullmatch(r"(?:c[./])?(\d+(?:[./]\d+)*)", name[len(key) + 1 :])):
                self._chunks[key].add(tuple(map(int, re.split("[./]", chunk[1]))))

    def document(self, name: str) -> Any:
        """The contents of a JSON file, or {} if there is no such file."""
        name = name.lstrip("/")
        return json.loads(self._read(name)) if name in self._names else {}

    def why_unreadable(self, key: str) -> str | None:
        """Why the array cannot be read safely, if it cannot."""
        metadata = self.metadata[key]
        if not re.fullmatch(r"[<>|][biuf]\d|bool|(u?int|float)\d+", _dtype_name(metadata)):
            return "holds text, pickles or other objects"
        if not metadata["shape"]:
            return "is a single value"
        if unknown := [codec for codec in _codecs(metadata) if codec not in _SAFE_CODECS]:
            return None if self._is_pictures(key) else f"is encoded with {unknown[0]!r:.60}"
        return None

    def has_rows(self, key: str) -> Callable[[int, int], bool]:
        """Return a test of whether all chunks of rows `start` to `stop` exist. Zarr reads a missing one as zeros."""
        metadata = self.metadata[key]
        chunks = _chunk_shape(metadata)
        grid = [-(-size // chunk) for size, chunk in zip(metadata["shape"], chunks, strict=True)]
        in_grid = (index for index in self._chunks[key] if len(index) == len(grid) and all(np.less(index, grid)))
        counts = Counter(index[0] for index in in_grid)  # a wide row lies in several chunks, and needs them all
        rows = chunks[0]
        return lambda a, b: all(counts[n] == math.prod(grid[1:]) for n in range(a // rows, -(-b // rows)))

    def array(self, key: str) -> ArrayLike:
        import zarr

        if reason := self.why_unreadable(key):
            raise InvalidValueError(f"In {self._path}, {key!r:.80} {reason}, which is never decoded.")
        metadata = self.metadata[key]
        chunks = _chunk_shape(metadata)
        dtype = np.dtype(_dtype_name(metadata))
        files.check_size(self._path, "a chunk", math.prod(chunks) * dtype.itemsize)
        place = f"{key!r:.80} in {self._path}"
        if self._is_pictures(key):
            suffix = (metadata.get("dimension_separator", ".") + "0") * (len(chunks) - 1)

            def decode(start: int, stop: int) -> Any:
                return np.stack([pictures.picture(self._read(f"{key}/{row}{suffix}")) for row in range(start, stop)])

            return files.on_demand(place, metadata["shape"], dtype, decode)
        version: Any = 2 if "dtype" in metadata else 3
        array = zarr.open_array(self._store, path=key, mode="r", zarr_format=version)
        values = files.on_demand(place, array.shape, dtype, lambda a, b: array[a:b])
        chunk_row_bytes = chunks[0] * lazy.row_bytes(values)
        if chunk_row_bytes > files.MAX_BYTES:  # too large to keep, so a chunk may be decoded several times
            return values
        return lazy.read_ahead(values, chunks[0] * max(1, lazy.BLOCK_BYTES // max(chunk_row_bytes, 1)))

    def _is_pictures(self, key: str) -> bool:
        """Whether each row is one picture file, which can be decoded without Zarr and its codec plugins."""
        metadata = self.metadata[key]
        has_chunk_per_row = metadata.get("chunks") == [1, *metadata["shape"][1:]]
        return has_chunk_per_row and len(_codecs(metadata)) == 1 and _codecs(metadata)[0] in _PICTURE_CODECS


@contextmanager
def opened(path: Path) -> Iterator[Group]:
    from zarr.storage import LocalStore, ZipStore

    with files.reading(path):
        if path.is_dir():
            found = [entry.relative_to(path) for entry in path.rglob("*")]
            for name in found:
                if (path / name).is_symlink() or not ((path / name).is_file() or (path / name).is_dir()):
                    files.path_inside(path, name)  # refuses a link that leads out, a pipe or a device
            names = [name.as_posix() for name in found if (path / name).is_file()]
            yield Group(path, LocalStore(path, read_only=True), names, lambda name: (path / name).read_bytes())
            return
        with zipfile.ZipFile(path) as archive:
            files.check_size(path, "a file", max((info.file_size for info in archive.infolist()), default=0))
            store = ZipStore(path, mode="r")
            try:
                yield Group(path, store, archive.namelist(), archive.read)
            finally:
                with suppress(AttributeError):  # Zarr raises it on closing a zip that it never read
                    store.close()


def _dtype_name(metadata: dict[str, Any]) -> str:
    """Zarr 2 calls it "dtype", and Zarr 3 "data_type". The first key also tells the two versions apart."""
    return str(metadata.get("dtype", metadata.get("data_type")))


def _codecs(metadata: dict[str, Any]) -> list[str]:
    if "dtype" not in metadata:
        return [str(codec["name"]) for codec in metadata["codecs"]]
    configs = [config for config in (*(metadata.get("filters") or ()), metadata.get("compressor")) if config]
    return [str(config["id"]) for config in configs]


def _chunk_shape(metadata: dict[str, Any]) -> list[int]:
    shape = metadata["chunks"] if "dtype" in metadata else metadata["chunk_grid"]["configuration"]["chunk_shape"]
    return [int(size) for size in shape]
