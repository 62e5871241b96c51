"""Turns a message's bytes into an object, by its channel's definition.

rosbags parses a definition, and then generates Python from the result and runs it. `_CheckedTypes` stands between the
two steps. Only checked identifiers and integers pass it: constants, defaults and comments never do.
"""

import functools
import json
import re
from collections.abc import Callable
from typing import Any

from replaystore._extras import require
from replaystore.formats.containers.bags.records import ZSTD_START, Channel, decompress

PLACEHOLDER = "structure_needs_at_least_one_member"  # the member that rosbags gives an empty message
_MEMBER_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,199}")
_TYPE_NAME = re.compile(rf"{_MEMBER_NAME.pattern}(/{_MEMBER_NAME.pattern}){{1,3}}")
_PRIMITIVE = re.compile(r"bool|byte|char|string|float(32|64)|u?int(8|16|32|64)")
_CONSTANT = re.compile(r"^[ \t]*\w+[ \t]+\w+[ \t]*=.*$", re.MULTILINE)
_IDL_HEADING = re.compile(r"^={80}\nIDL: .*$", re.MULTILINE)
_MAX_DEFINITION = 1 << 20  # characters
_MAX_DEPTH = 32
_MAX_MEMBERS = 20_000  # of one message. rosbags writes code for each string or message in an array of fixed length


@functools.lru_cache(256)
def decoder(channel: Channel) -> Callable[[bytes], Any]:
    """Raises `ValueError` with the reason, if the channel's messages cannot be read."""
    if channel.encoding == "json":
        return json.loads
    if channel.encoding not in ("ros1", "cdr"):
        raise ValueError(f"its messages are coded as {channel.encoding!r:.40}, and only ros1, cdr and json are read")
    typesys = require("rosbags.typesys", "ros")
    store = typesys.get_typestore(typesys.Stores.EMPTY)
    name, parsed = _parse(channel, typesys)
    types = _CheckedTypes(parsed | store.fielddefs, is_ros2=channel.encoding == "cdr")
    types.add(name)
    store.register(types.checked)
    if channel.encoding == "ros1":
        return lambda data: store.deserialize_ros1(data, name)
    return lambda data: store.deserialize_cdr(decompress("zstd", data) if data[:4] == ZSTD_START else data, name)


def _parse(channel: Channel, typesys: Any) -> tuple[str, dict[str, Any]]:
    """The name of the channel's type, and the types in its definition. Parsing runs nothing."""
    name = _checked(_TYPE_NAME, channel.type)
    text = channel.definition.replace("\r\n", "\n")
    if len(text) > _MAX_DEFINITION:
        raise ValueError(f"its definition has over {_MAX_DEFINITION:,} characters")
    try:
        if channel.language == "ros1msg" or (channel.language == "ros2msg" and text):
            types = typesys.get_types_from_msg(_CONSTANT.sub("", text) + "\n", name)
            return next(iter(types)), types
        if channel.language == "ros2idl":
            parts = [typesys.get_types_from_idl(part) for part in _IDL_HEADING.split(text) if part.strip()]
            return name, {key: value for part in parts for key, value in part.items()}
    except typesys.TypesysError as error:
        raise ValueError(f"the definition of {name} is not valid") from error
    standard = typesys.get_typestore(typesys.Stores.ROS2_HUMBLE).fielddefs  # later releases record the definitions
    if channel.encoding != "cdr" or name not in standard:
        raise ValueError(
            f"the bag has no definition of {name}. Where that type is installed, `ros2 bag convert` can write an MCAP "
            "file that has it"
        )
    return name, standard


def _checked(pattern: re.Pattern[str], text: str) -> str:
    if not pattern.fullmatch(text):
        raise ValueError(f"its definition has the name {text!r:.80}, which is not accepted")
    return text


class _CheckedTypes:
    """Builds `checked`, a copy of the types that a message needs, in the form that rosbags registers."""

    def __init__(self, parsed: dict[str, Any], is_ros2: bool) -> None:
        self.checked: dict[str, Any] = {}
        self._parsed = parsed
        self._is_ros2 = is_ros2
        self._kinds = require("rosbags.interfaces", "ros").Nodetype
        self._members = 0
        self._primitives = 0

    def add(self, name: str, depth: int = 0, copies: int = 1) -> str:
        if _checked(_TYPE_NAME, name) not in self._parsed:
            raise ValueError(f"its definition lacks the type {name}")
        if depth > _MAX_DEPTH:
            raise ValueError(f"the type {name} contains itself, or is nested too deeply")
        _, members = self._parsed[name]
        members = [(member, node) for member, node in members if member != PLACEHOLDER]
        copied = [(_checked(_MEMBER_NAME, member), self._copy(node, depth, copies)) for member, node in members]
        self.checked[name] = ([], copied)
        return name

    def _copy(self, node: Any, depth: int, copies: int) -> Any:
        kinds = self._kinds
        kind, detail = node
        self._members += copies
        if self._members > _MAX_MEMBERS:
            raise ValueError(f"its messages have over {_MAX_MEMBERS:,} members")
        if kind == kinds.NAME:
            return kinds.NAME, self.add(detail, depth + 1, copies)
        if kind == kinds.BASE:
            self._primitives += 1
            name = _checked(_PRIMITIVE, detail[0])
            return kinds.BASE, ("uint8" if name == "byte" and self._is_ros2 else name, 0)  # signed only in ROS 1
        element, length = detail
        length = int(length) if kind == kinds.ARRAY else 0
        is_number = element[0] == kinds.BASE and element[1][0] != "string"
        before = self._primitives
        copied = self._copy(element, depth, copies if is_number else copies * max(length, 1))
        if self._primitives == before or (kind == kinds.ARRAY and length < 1):  # no bytes would limit its length
            raise ValueError("its definition has an array of nothing")
        return kinds(kind), (copied, length)
