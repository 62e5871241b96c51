"""Lists a bag's topics, and suggests a command whose keys were tried on the first messages of each."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from replaystore._messages import counted
from replaystore._progress import printable
from replaystore.errors import InvalidValueError
from replaystore.formats.builtin.ros import bags, images
from replaystore.formats.builtin.ros.members import Member, Value, member_paths, members_of
from replaystore.formats.builtin.ros.tracks import explaining, kind_of
from replaystore.formats.containers.bags.decoding import decoder
from replaystore.formats.containers.bags.records import Message
from replaystore.formats.log import ConversionLog
from replaystore.formats.options import ReadOptions
from replaystore.times import SECOND

_MAX_BAGS = 3
_TRIED_MESSAGES = 200  # of each topic
_MAX_LISTED = 200
_MAX_COLUMNS = 12
_MAX_NAMES = 200  # of one suggested field
_MIN_COVERAGE = 0.8  # of the longest topic's time
_USUAL_PATHS = {
    "JointState": [".position"],
    "JointTrajectory": [".points[0].positions"],
    "Imu": [".orientation", ".angular_velocity", ".linear_acceleration"],
    "Odometry": [".pose.pose", ".twist.twist"],
    "PoseWithCovarianceStamped": [".pose.pose"],
    "TwistWithCovarianceStamped": [".twist.twist"],
    "NavSatFix": [".latitude", ".longitude", ".altitude"],
    "LaserScan": [".ranges"],
    "Joy": [".axes"],
}
_HOUSEKEEPING = re.compile(
    r"(rosgraph_msgs|rcl_interfaces|diagnostic_msgs|rosbag2_interfaces|tf2?(_msgs)?)/|.*CameraInfo$"
)
_ACTION = re.compile(r"(^|[/_])(cmd|commands?|actions?|joint_trajectory)($|[/_])")


@dataclass
class _Topic:
    """What was seen of one topic in one bag. `paths` are the members to suggest."""

    first: int
    last: int
    count: int = 0
    paths: list[str] = field(default_factory=list)
    kinds: dict[str, str] = field(default_factory=dict)
    value: Value | None = None
    members: list[str] = field(default_factory=list)
    problem: str = ""

    @property
    def rate(self) -> float:
        return (self.count - 1) * SECOND / (self.last - self.first) if self.last > self.first else 0.0

    @property
    def is_text(self) -> bool:
        return self.value is not None and isinstance(self.value.data, str)

    def add(self, message: Message, bag: str) -> None:
        self.first = min(self.first, message.received)
        self.last = max(self.last, message.received)
        self.count += 1
        if self.count == 1 or (self.paths and self.count <= _TRIED_MESSAGES):
            try:
                with explaining(message.channel.topic, bag):
                    self._try(decoder(message.channel)(message.data), message)
            except InvalidValueError as error:
                self.problem = str(error.__cause__)
                self.paths = []

    def _try(self, decoded: Any, message: Message) -> None:
        channel = message.channel
        if self.count == 1:
            self.members = [] if images.is_picture(members_of(decoded)) else member_paths(decoded, depth=1)
            if not _HOUSEKEEPING.match(channel.type) and re.fullmatch(r"[\w/-]+", channel.topic, re.ASCII):
                self.paths = _USUAL_PATHS.get(channel.type.rpartition("/")[2], [""])
        for path in self.paths:
            value = Member(path, channel.encoding == "json").read(decoded)
            self.value = self.value or value
            is_steady = value is not None and self.kinds.setdefault(path, kind_of(value)) == kind_of(value)
            if value is None or not is_steady or len(value.names) > _MAX_NAMES:
                self.paths = []


def no_columns_error(found: Sequence[bags.Bag], options: ReadOptions) -> InvalidValueError:
    surveys = [_survey(bag, options) for bag in found[:_MAX_BAGS]]
    surveys = [survey for survey in surveys if survey[1]] or surveys
    bag, topics, contents = surveys[0]
    among = f", one of {len(found):,} bags," if len(found) > 1 else ""
    lines = [f"Nothing says which topics are the observations. {bag.name!r:.80}{among} has these:"]
    lines += _table(topics, contents)
    usable = [_usable(some, options) for _, some, _ in surveys]
    chosen = {name: topic for name, topic in usable[0].items() if all(name in others for others in usable)}
    if not chosen:
        lines.append("Choose some with --column observations=/topic.member, and give --rate.")
        return InvalidValueError("\n".join(lines))
    columns = _columns(chosen, contents)
    timed = [topic for name, topic in chosen.items() if name in columns and not topic.is_text]
    rates = [topic.rate for topic in timed if topic.value and topic.value.is_picture] or [one.rate for one in timed]
    rate = options.rate or float(f"{min(rates or [max(topic.rate for topic in chosen.values())]):.2g}")
    keys = {target: ",".join(name + path for path in chosen[name].paths) for name, target in columns.items()}
    flags = ["--partial"] * options.partial + [f"--rate {rate:g}"]
    flags += [f"--column {shlex.quote(f'{target}={key}')}" for target, key in keys.items()]
    lines.append("Choose topics, or members as in /topic.member, and check which are actions. For example:")
    lines.append(f"  replaystore convert SOURCE STORE {' '.join(flags)}")
    lines.append(f"In Python: rate={rate:g}, columns={keys!r}")
    return InvalidValueError("\n".join(lines))


def _survey(bag: bags.Bag, options: ReadOptions) -> tuple[bags.Bag, dict[str, _Topic], bags.Contents]:
    contents = bags.Contents()
    topics: dict[str, _Topic] = {}
    for message in bags.messages(bag, contents, options, ConversionLog()):
        if message.channel.topic not in topics:
            topics[message.channel.topic] = _Topic(message.received, message.received)
        topics[message.channel.topic].add(message, bag.name)
    return bag, dict(sorted(topics.items())), contents


def _table(topics: dict[str, _Topic], contents: bags.Contents) -> list[str]:
    rows = []
    for name, type in sorted(contents.types.items())[:_MAX_LISTED]:
        topic = topics.get(name, _Topic(0, 0))
        about = f"not read: {topic.problem}" if topic.problem else " ".join(topic.members)
        rate = f"{float(f'{topic.rate:.3g}'):,g} Hz" if topic.rate else ""
        cells = (name[:80], type[:80], counted(topic.count, "message"), rate, about[:200])
        rows.append([printable(" ".join(cell.split())) for cell in cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    more = len(contents.types) - len(rows)
    return lines + [f"  and {more:,} more"] * (more > 0)


def _usable(topics: dict[str, _Topic], options: ReadOptions) -> dict[str, _Topic]:
    """The topics that can be read, and that last about as long as the longest of those."""
    readable = {
        name: topic
        for name, topic in topics.items()
        if topic.paths and topic.value and (options.videos or not topic.value.is_picture)
    }
    moving = [topic for topic in readable.values() if topic.rate]
    if not moving:
        return {}
    longest = max([topic for topic in moving if not topic.is_text] or moving, key=lambda one: one.last - one.first)
    needed = _MIN_COVERAGE * (longest.last - longest.first)
    return {
        name: topic
        for name, topic in readable.items()
        if (longest.last if topic.is_text else min(topic.last, longest.last)) - max(topic.first, longest.first)
        >= needed
    }


def _columns(chosen: dict[str, _Topic], contents: bags.Contents) -> dict[str, str]:
    """Each topic's field. If there are too many, actions and the standard types go first."""

    def rank(name: str) -> tuple[bool, bool]:
        return not _ACTION.search(name), not contents.types[name].startswith(("sensor_msgs", "geometry_msgs", "nav_"))

    names = sorted(chosen, key=rank)[:_MAX_COLUMNS]
    actions = [name for name in names if _ACTION.search(name) and not chosen[name].is_text]
    actions = actions if len(actions) < len(names) else []
    fields: dict[str, str] = {}
    for name in sorted(names, key=lambda name: name in actions):
        target = f"{'actions' if name in actions else 'observations'}/{name.strip('/').replace('/', '_').lower()}"
        while target in fields.values() or target.endswith("/"):
            target += "_"
        fields[name] = "actions" if actions == [name] else target
    return fields
