"""MCAP files, from ROS or from anywhere else."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from replaystore._extras import require
from replaystore.formats.containers.bags.records import (
    Channel,
    Extra,
    Message,
    Record,
    WholeReads,
    check_count,
    decompress,
)

START = b"\x89MCAP0\r\n"  # and the end


def is_cut(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - len(START), len(START)))
        return file.read() != START


def records(path: Path) -> Iterator[Record]:
    kinds = require("mcap.records", "ros")
    schemas = {0: ("", "", "")}
    channels: dict[int, Channel] = {}
    found = 0
    for record in _unpacked(path):
        if isinstance(record, kinds.Message):
            found += 1
            yield Message(channels[record.channel_id], record.log_time, record.data)
        elif isinstance(record, kinds.Schema):
            schemas[record.id] = (record.name, record.encoding, record.data.decode(errors="replace"))
        elif isinstance(record, kinds.Channel):
            name, language, definition = schemas.get(record.schema_id, schemas[0])
            channel = Channel(record.topic, name, record.message_encoding, language, definition)
            yield channels.setdefault(record.id, channel)
        elif isinstance(record, kinds.Statistics):
            check_count(record.message_count, found)
        elif isinstance(record, kinds.Attachment):
            yield Extra(record.name, None)
        elif isinstance(record, kinds.Metadata) and record.name != "rosbag2":  # that is a copy of metadata.yaml
            yield Extra(record.name, record.metadata)


def _unpacked(path: Path) -> Iterator[Any]:
    """The library's records. Chunks are decompressed here, since it would do so without a limit."""
    library = require("mcap.stream_reader", "ros")
    with path.open("rb") as file:
        for record in library.StreamReader(WholeReads(file), emit_chunks=True, validate_crcs=True).records:
            if isinstance(record, library.Chunk):
                data = decompress(record.compression, record.data) if record.compression else record.data
                chunk = dataclasses.replace(record, compression="", data=data)
                yield from library.breakup_chunk(chunk, validate_crc=True)
            else:
                yield record
