"""Reads TFRecord files of `tf.train.Example`, without TensorFlow."""

import functools
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from replaystore._extras import require
from replaystore.formats.containers import files


def examples(path: Path) -> Iterator[dict[str, Any]]:
    """Yield each record as feature name -> list of integers, floats or bytes. Stop at a record that is cut short."""
    size = path.stat().st_size
    with path.open("rb") as file:
        while len(header := file.read(12)) == 12:
            if checksum(header[:8]) != header[8:]:
                raise files.damaged_error(path, "a record's checksum is wrong")
            (length,) = struct.unpack("<Q", header[:8])
            if file.tell() + length + 4 > size:
                return
            files.check_size(path, "a record", length)
            payload = file.read(length)
            if checksum(payload) != file.read(4):
                raise files.damaged_error(path, "a record's checksum is wrong")
            entries = _example_class().FromString(payload).features.feature
            yield {entry.key: next((kind.value for _, kind in entry.value.ListFields()), ()) for entry in entries}


def checksum(data: bytes) -> bytes:
    """The masked CRC-32C that follows both a record's length and its payload."""
    crc = require("google_crc32c", "convert").value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


@functools.cache
def _example_class() -> Any:
    """The protobuf class of `tf.train.Example`, in a pool that cannot clash with TensorFlow's."""
    descriptors = require("google.protobuf.descriptor_pb2", "convert")
    field = descriptors.FieldDescriptorProto
    one, many = field.LABEL_OPTIONAL, field.LABEL_REPEATED
    messages = {  # the fields of each message, numbered from 1
        "Bytes": [("value", many, field.TYPE_BYTES)],
        "Floats": [("value", many, field.TYPE_FLOAT)],
        "Integers": [("value", many, field.TYPE_INT64)],
        "Feature": [("bytes", one, "Bytes"), ("floats", one, "Floats"), ("integers", one, "Integers")],
        "Entry": [("key", one, field.TYPE_STRING), ("value", one, "Feature")],
        "Features": [("feature", many, "Entry")],
        "Example": [("features", one, "Features")],
    }
    file = descriptors.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for number, (key, label, kind) in enumerate(fields, 1):
            typing = {"type": field.TYPE_MESSAGE, "type_name": f".{kind}"} if isinstance(kind, str) else {"type": kind}
            message.field.add(name=key, number=number, label=label, **typing)
    pool = require("google.protobuf.descriptor_pool", "convert").DescriptorPool()
    pool.Add(file)
    return require("google.protobuf.message_factory", "convert").GetMessageClass(pool.FindMessageTypeByName("Example"))
