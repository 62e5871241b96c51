"""Editing a store as its maker could, with every checksum put right afterwards."""

import itertools
import json

import numpy as np

from replaystore.storage.columns.encoding import open_appender, open_column
from replaystore.storage.format import documents, records
from replaystore.storage.format.root import EPISODES, bytes_array
from replaystore.storage.media import packet_table
from replaystore.storage.media.index import pack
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


def read_index(store, name, row):
    """A row of an encoded field's index as it is in memory: digest, start, size and frame."""
    record = read_record(store, name, row)[None]
    record[:, records.CHECK] -= records.row_checks(record, row)
    return record[0]


def write_index(store, name, row, values):
    record = np.array([values], np.int64)
    record[:, records.CHECK] += records.row_checks(record, row)
    overwrite(*place_of(store, name, row), record.tobytes())


def rows_of(store, name, episode_row):
    start, steps = read_record(store, EPISODES, episode_row)[[records.FIRST_STEP, records.STEPS]].tolist()
    is_state = root_of(store).fields[name].kind == "state"
    return range(start + is_state * episode_row, start + steps + is_state * (episode_row + 1))


def reseal(store, name, episode_row):
    """Give an episode the checksum of whatever its index in an encoded field points to."""
    root = root_of(store)
    packed, ranges = pack(np.array([read_index(store, name, row) for row in rows_of(store, name, episode_row)]))
    data = open_column(Folder(str(store)), root, bytes_array(name))
    checksum = records.checksum([*(data.read(*part) for part in ranges), packed])
    edit_record(store, EPISODES, episode_row, {records.FIELD_CHECKSUMS + list(root.fields).index(name): checksum})


def read_file(store, name, row):
    _, start, size, _ = read_index(store, name, row).tolist()
    return open_column(Folder(str(store)), root_of(store), bytes_array(name)).read(start, start + size).tobytes()


def replace_files(store, name, episode_row, data, frames=None):
    """Append a file to an encoded field, and point an episode's rows to it: to `frames`, if it is to be a clip."""
    root = root_of(store)
    appender = open_appender(Folder(str(store)), root, bytes_array(name), False)
    start = appender.end
    appender.add(np.frombuffer(data, np.uint8))
    appender.finish()
    edit_root(store, lambda state: state["bytes"].update({name: [root.byte_extents[name][0], appender.end]}))
    digest = records.checksum([data if frames is None else data[len(data) - int.from_bytes(data[-4:]) :]])
    for k, row in enumerate(rows_of(store, name, episode_row)):
        write_index(store, name, row, [digest, start, len(data), records.NOT_A_CLIP if frames is None else frames[k]])
    reseal(store, name, episode_row)


def with_table(clip, change):
    """A clip with another packet table. `change` takes the format and the packets, and may return a new format.

    The packets get valid checksums afterwards.
    """
    size = int.from_bytes(clip[-4:])
    table = packet_table.decode(clip[-size:], len(clip))
    packets = table.packets.copy()
    stream = change(table.format, packets) or table.format
    offsets = np.cumsum([table.offsets[0], *packets["size"].tolist()]).tolist()
    packets["checksum"] = [packet_table.packet_checksum(clip[a:b]) for a, b in itertools.pairwise(offsets)]
    return clip[:-size] + packet_table.encode(stream, offsets[0], packets.tolist())


def write_bytes(store, array, start, data):
    """Into an array of bytes, over rows that are there."""
    rows = root_of(store).layouts[array].shard_rows
    while data:
        size = rows - start % rows
        overwrite(*place_of(store, array, start), data[:size])
        start, data = start + size, data[size:]
