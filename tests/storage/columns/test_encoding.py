"""A new encoding is one module and one entry. This module is such an encoding: a gzip chunk for each row."""

import gzip
import os

import numpy as np
import pytest
import zarr

import replaystore as rs
from replaystore.storage.columns.appender import Appender
from replaystore.storage.columns.encoding import Encoding, register
from replaystore.storage.columns.stored import Page, StoredColumn
from replaystore.storage.format.layout import ENCODINGS, ENTRY_BYTES
from replaystore.storage.system import disk


class GzipColumn(StoredColumn):
    def salvage(self, key, start, stop):
        entries = self.source.read(key, start * ENTRY_BYTES, (stop - start) * ENTRY_BYTES).view(np.int64)
        try:
            rows = [gzip.decompress(self.source.read(key, *entry)) for entry in entries.reshape(-1, 2).tolist()]
        except OSError as error:
            raise self.source.damaged(key, "holds a damaged chunk") from error
        return np.frombuffer(b"".join(rows), np.uint8)

    def take(self, rows):
        values = [self.read(row, row + 1)[0] if row >= 0 else np.zeros(self.shape) for row in rows.ravel().tolist()]
        return np.array(values, self.dtype).reshape(rows.shape + self.shape)

    def check_shard(self, shard):
        self.source.require(self.layout.key(shard), self.layout.index_bytes)

    def _read_shard(self, shard, start, out):
        out.reshape(-1).view(np.uint8)[:] = self.salvage(self.layout.key(shard), start, start + len(out))

    def _load(self, pages):
        return [Page(np.empty(0, np.uint8)) for _ in pages]

    def _bytes_of(self, page, start, stop):
        return page.view


class GzipAppender(Appender):
    def _flush(self, last):
        for row in self._take_pending().reshape(-1, self._layout.row_bytes):
            shard, chunk = divmod(self._written, self._layout.shard_rows)
            descriptor = self._open(shard, chunk == 0, self._layout.index_bytes)
            data, offset = gzip.compress(row), os.fstat(descriptor).st_size
            disk.write(descriptor, data, offset)
            disk.write(descriptor, np.array([offset, len(data)]), chunk * ENTRY_BYTES)
            os.close(descriptor)
            self._written += 1


CODECS = [{"name": "gzip", "configuration": {"level": 9}}]
GZIP = Encoding("gzip", CODECS, lambda row_bytes: (1, 8), GzipColumn, GzipAppender)
STATES = np.arange(60.0).reshape(2, 10, 3)


@pytest.fixture
def store(tmp_path):
    register(GZIP)
    with rs.create(tmp_path / "a.zarr", compression={"observations": "gzip"}) as writer:
        for states in STATES:
            writer.add_episode(observations=states, actions=np.arange(9))
    yield tmp_path / "a.zarr"
    del ENCODINGS["gzip"]


def test_a_new_encoding_is_written_sampled_and_copied_as_plain_zarr(store, tmp_path):
    rs.open(store).save(tmp_path / "copy.zip")
    data = rs.open(tmp_path / "copy.zip")
    assert data.fields["observations"].compression == "gzip"
    batch = rs.Transitions(data).take(np.arange(18))
    np.testing.assert_array_equal(batch["next_observations"], STATES[:, 1:].reshape(18, 3))
    np.testing.assert_array_equal(zarr.open_group(store, mode="r")["observations"][:], STATES.reshape(20, 3))


def test_a_new_encoding_is_verified_even_without_the_root(store):
    assert rs.verify(store).ok
    (store / "zarr.json").unlink()
    with open(store / "observations/c.2.0", "r+b") as file:
        file.seek(-8, os.SEEK_END)
        file.write(b"oops")
    found = rs.verify(store)
    assert (found.sound_episodes, found.damaged_episodes) == (1, [1])
