"""Editing a store as its maker could, with every checksum put right afterwards."""

import json

import numpy as np

from replaystore.storage.format import documents, records
from replaystore.storage.sources.folder import Folder
from replaystore.storage.sources.locations import read_root


def edit_document(file, change):
    document = json.loads(file.read_bytes())
    del document["attributes"]["checksum"]
    change(document["attributes"])
    rest = json.dumps(document, separators=(",", ":")).encode().removeprefix(b'{"attributes":{')
    file.write_bytes(documents._seal_of(rest) + rest)


def edit_root(store, change):
    edit_document(store / "zarr.json", lambda attributes: change(attributes["replaystore"]))


def root_of(store):
    return read_root(Folder(str(store)))


def place_of(store, array, row):
    """The file that holds a row of a raw array, and the offset there."""
    layout = root_of(store).layouts[array]
    shard, within = divmod(row, layout.shard_rows)
    return store / layout.key(shard), layout.index_bytes + within * layout.row_bytes


def overwrite(file, offset, data):
    with file.open("r+b") as opened:
        opened.seek(offset)
        opened.write(data)


def flip(file, offset, bits=0xFF):
    overwrite(file, offset, bytes([file.read_bytes()[offset] ^ bits]))


def read_record(store, array, row):
    file, offset = place_of(store, array, row)
    return np.fromfile(file, np.int64, root_of(store).layouts[array].shape[0], offset=offset)


def edit_record(store, array, row, values):
    record = read_record(store, array, row)
    record[list(values)] = list(values.values())
    record[records.CHECK] = records.row_checks(record[None], row)[0]
    overwrite(*place_of(store, array, row), record.tobytes())


def write_bytes(store, array, start, data):
    """Into an array of bytes, over rows that are there."""
    rows = root_of(store).layouts[array].shard_rows
    while data:
        size = rows - start % rows
        overwrite(*place_of(store, array, start), data[:size])
        start, data = start + size, data[size:]
