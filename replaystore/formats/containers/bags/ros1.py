"""ROS 1 bags, of format 2.0. The reader of rosbags needs the index, and keeps an entry for each message in memory."""

import io
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from replaystore.errors import InvalidValueError
from replaystore.formats.containers.bags.records import Channel, Message, Record, WholeReads, check_count, decompress
from replaystore.times import SECOND

START = b"#ROSBAG V"
_VERSION_LINE = START + b"2.0\n"
_MESSAGE = b"\x02"
_CHUNK = b"\x05"
_CHUNK_INFO = b"\x06"
_CONNECTION = b"\x07"

_Entry = tuple[dict[str, bytes], bytes]  # a record's header and data


def is_cut(path: Path) -> bool:
    with path.open("rb") as file:
        return _index(path, file) is None


def span(path: Path) -> tuple[int, int]:
    """When the first and the last message were received. Of a file that is cut short, only the first is known."""
    with path.open("rb") as file:
        index = _index(path, file)
    if index is None:
        first = next(record.received for record in records(path) if isinstance(record, Message))
        return first, first
    chunks = [header for header, _ in index if header["op"] == _CHUNK_INFO]
    return min(_time(chunk["start_time"]) for chunk in chunks), max(_time(chunk["end_time"]) for chunk in chunks)


def records(path: Path) -> Iterator[Record]:
    channels: dict[bytes, Channel] = {}
    declared = 0
    found = 0
    with path.open("rb") as file:
        index = _index(path, file)
        entries = _unpacked(WholeReads(file, len(_VERSION_LINE))) if index is None else _indexed(file, index)
        for header, data in entries:
            if header["op"] == _MESSAGE:
                found += 1
                yield Message(channels[header["conn"]], _time(header["time"]), data)
            elif header["op"] == _CONNECTION and header["conn"] not in channels:
                about = _fields(data)
                definition = about["message_definition"].decode(errors="replace")
                channel = Channel(header["topic"].decode(), about["type"].decode(), "ros1", "ros1msg", definition)
                channels[header["conn"]] = channel
                yield channel
            elif header["op"] == _CHUNK_INFO:
                declared += sum(count for _, count in struct.iter_unpack("<II", data))
    check_count(declared, found)


def _index(path: Path, file: BinaryIO) -> list[_Entry] | None:
    """The record of each connection and chunk at the file's end. None if those are missing or incomplete."""
    source = WholeReads(file)
    if source.read(len(_VERSION_LINE)) != _VERSION_LINE:
        raise InvalidValueError(f"{path} is a bag of a format before 2.0. Update it with: rosbag fix")
    header = _fields(_block(source))
    if header.get("encryptor", b"") not in (b"", b"rosbag/NoEncryptor"):
        raise InvalidValueError(f"{path} is encrypted. Decrypt it with: rosbag decrypt")
    if not (start := _number(header["index_pos"])):
        return None
    source = WholeReads(file, start)
    count = _number(header["conn_count"]) + _number(header["chunk_count"])
    try:
        return [(_fields(_block(source)), _block(source)) for _ in range(count)]
    except EOFError:
        return None


def _indexed(file: BinaryIO, index: list[_Entry]) -> Iterator[_Entry]:
    """The index, and then the records in its chunks. A bag that was appended to has gaps between those."""
    yield from index
    for start in sorted({_number(header["chunk_pos"]) for header, _ in index if header["op"] == _CHUNK_INFO}):
        source = WholeReads(file, start)
        yield from _in_chunk(_fields(_block(source)), _block(source))


def _unpacked(source: WholeReads) -> Iterator[_Entry]:
    """Every record from start to end, with a chunk's records in place of the chunk."""
    while source.left:
        header = _fields(_block(source))
        if header["op"] != _CHUNK:
            yield header, _block(source)
        elif header["compression"] == b"none":
            source.read(4)  # its size, which a crash leaves at 0. Its records follow
        else:
            yield from _in_chunk(header, _block(source))


def _in_chunk(header: dict[str, bytes], data: bytes) -> Iterator[_Entry]:
    compression = header["compression"].decode()
    source = WholeReads(io.BytesIO(data if compression == "none" else decompress(compression, data)))
    while source.left:
        yield _fields(_block(source)), _block(source)


def _block(source: WholeReads) -> bytes:
    return source.read(_number(source.read(4)))


def _fields(block: bytes) -> dict[str, bytes]:
    fields = {}
    at = 0
    while at < len(block):
        end = at + 4 + _number(block[at : at + 4])
        name, _, value = block[at + 4 : end].partition(b"=")
        fields[name.decode()] = value
        at = end
    return fields


def _time(data: bytes) -> int:
    return _number(data[:4]) * SECOND + _number(data[4:])


def _number(data: bytes) -> int:
    return int.from_bytes(data, "little")
