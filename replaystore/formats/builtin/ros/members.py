"""Takes from a message the value that a path such as `.pose.position` or `.position[elbow]` names."""

import keyword
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from replaystore._arrays import Array
from replaystore.formats.builtin.ros import images
from replaystore.formats.builtin.ros.images import PictureFile
from replaystore.formats.containers.bags.decoding import PLACEHOLDER
from replaystore.times import SECOND

_STEP = re.compile(r"\.([^.\[\]]+)|\[([^\[\]]+)\]")
_NAME_LISTS = ("name", "names", "joint_names")
_NOT_VALUES = ("header", "layout", "__msgtype__", PLACEHOLDER)
_MAX_EXACT = 2**53  # of an integer in a float64


class Value(NamedTuple):
    """`names` has one for each number of a vector, or none. `stamp` is None if the message has none."""

    data: Array | PictureFile | str
    names: tuple[str, ...]
    stamp: int | None
    is_picture: bool = False


class Member:
    """A path into messages. `doubts` collects what the user should know about the values."""

    def __init__(self, path: str, is_json: bool) -> None:
        if _STEP.sub("", path):
            raise ValueError("a member is written as in /topic.pose.position, /topic.data[0] or /topic.position[elbow]")
        self.doubts: set[str] = set()
        self._steps = _STEP.findall(path)
        self._is_json = is_json
        self._first_names: dict[int, str] = {}  # of the element that a step takes by position

    def read(self, message: Any) -> Value | None:
        """None if this message lacks the member, or if that is empty."""
        node = message
        joints: Sequence[str] = ()
        stamp = _stamp(node)
        for step, (member, element) in enumerate(self._steps):
            joints = _joint_names(node) or joints
            node = _member(node, member) if member else self._element(node, element, joints, step)
            if (own := _stamp(node)) is not None:
                stamp = own
            if element and element in joints:
                joints = ()
        members = members_of(node)
        if images.is_picture(members):
            picture = images.read(members, self.doubts)
            return None if picture is None else Value(picture, (), stamp, is_picture=True)
        if list(_values_of(node)) == ["data"]:  # as in all of std_msgs
            node = members["data"]
            members = members_of(node)
        if node is None or isinstance(node, str):
            return None if node is None else Value(node, (), stamp)
        if members or (isinstance(node, list) and node and members_of(node[0])):
            numbers = dict(self._flattened(node, "", joints))
            return Value(self._array(list(numbers.values())), tuple(numbers), stamp) if numbers else None
        array = self._array(node)
        names = self._labels(array, joints) if array.ndim == 1 else ()
        return Value(array, tuple(names), stamp) if array.size else None

    def _element(self, items: Any, wanted: str, joints: Sequence[str], step: int) -> Any:
        if not isinstance(items, list | np.ndarray):
            return None
        names = _element_names(items, joints)
        if wanted in names:
            return items[names.index(wanted)]
        if not re.fullmatch(r"-?[0-9]{1,9}", wanted) or not -len(items) <= int(wanted) < len(items):
            return None
        if names and (first := self._first_names.setdefault(step, names[int(wanted)])) != names[int(wanted)]:
            self.doubts.add(f"is {first!r:.80} in some messages and has another name in others. Choose it by name")
        return items[int(wanted)]

    def _flattened(self, node: Any, name: str, joints: Sequence[str]) -> Iterator[tuple[str, Any]]:
        """Every number in `node`, with its path. Text, headers and stamps are passed over."""
        if isinstance(node, list | np.ndarray):
            labels = self._labels(node, joints)
            for position, item in enumerate(node.tolist() if isinstance(node, np.ndarray) else node):
                path = f"{name}.{labels[position]}".removeprefix(".") if labels else f"{name}[{position}]"
                yield from self._flattened(item, path, () if labels else joints)
        elif isinstance(node, int | float) or node is None:
            yield name, node
        else:
            joints = _joint_names(node) or joints
            for member, item in _values_of(node).items():
                yield from self._flattened(item, f"{name}.{member}".removeprefix("."), joints)

    def _labels(self, items: Any, joints: Sequence[str]) -> Sequence[str]:
        labels = _element_names(items, joints)
        if joints and not labels and isinstance(items, np.ndarray) and len(items):
            self.doubts.add("does not have a name of its own for each value, so the values are taken by position")
        return labels

    def _array(self, numbers: Any) -> Array:
        array = np.asarray(numbers)
        if isinstance(numbers, np.ndarray):
            return array
        cells = np.asarray(numbers, object).ravel().tolist()
        if not all(isinstance(cell, int | float | None) for cell in cells):
            raise ValueError("it is a list of something other than numbers. Choose one element, as in [0]")
        if None in cells:
            self.doubts.add("has nulls, which are stored as NaN")
        if array.dtype.kind == "b" or (array.dtype.kind in "iu" and not self._is_json):  # in JSON, 1 may be 1.5 next
            return array
        if any(isinstance(cell, int) and abs(cell) > _MAX_EXACT for cell in cells):
            raise ValueError("it has an integer that a float64 cannot hold. Choose other members")
        return np.asarray(numbers, np.float64)


def members_of(node: Any) -> Mapping[str, Any]:
    """Empty unless `node` is a message or a JSON object."""
    return node if isinstance(node, dict) else getattr(node, "__dict__", {})


def member_paths(node: Any, depth: int = 3) -> list[str]:
    """The paths that a user may choose from, for messages."""
    if isinstance(node, list) and node and members_of(node[0]):
        return [f"[{label}]" for label in _element_names(node, ()) or ["0"]]
    values = _values_of(node) if depth else {}
    return [f".{name}{rest}" for name, item in values.items() for rest in member_paths(item, depth - 1) or [""]]


def _member(node: Any, name: str) -> Any:
    members = members_of(node)
    return members.get(f"{name}_" if keyword.iskeyword(name) and name not in members else name)  # as rosbags has it


def _values_of(node: Any) -> dict[str, Any]:
    return {
        name: item
        for name, item in members_of(node).items()
        if name not in _NOT_VALUES and not (name in ("stamp", "timestamp") and members_of(item))
    }


def _joint_names(node: Any) -> Sequence[str]:
    members = members_of(node)
    for key in _NAME_LISTS:
        if isinstance(names := members.get(key), list) and all(isinstance(name, str) for name in names):
            return names
    return ()


def _element_names(items: Any, joints: Sequence[str]) -> Sequence[str]:
    """A name for each element, or none: a transform's child frame, or else the message's list of names."""
    names = joints
    if len(items) and (first := members_of(items[0])):
        if "child_frame_id" in first:
            names = [members_of(item)["child_frame_id"] for item in items]
        elif "time_from_start" in first:  # the points of a trajectory, each of which has all joints
            return ()
    elif len(items) and isinstance(items[0], str):
        return ()
    return names if len(set(names)) == len(names) == len(items) else ()


def _stamp(node: Any) -> int | None:
    members = members_of(node)
    members = members_of(members.get("header")) or members
    time = members_of(members.get("stamp", members.get("timestamp")))
    for seconds, nanoseconds in (("sec", "nanosec"), ("sec", "nsec"), ("secs", "nsecs")):
        if seconds in time and nanoseconds in time:
            return int(time[seconds]) * SECOND + int(time[nanoseconds])
    return None
