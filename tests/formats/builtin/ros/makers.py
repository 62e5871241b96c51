"""Writes small bags with rosbags and mcap. A message is a topic, a time in seconds from `START`, a type and members."""

import functools
import json
import shlex

import numpy as np
from click.testing import CliRunner
from mcap import writer as mcap_writer
from rosbags import rosbag1, rosbag2
from rosbags.interfaces import Nodetype
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from replaystore.cli import main

START = 1_700_000_000
KINDS = ("ros1", "db3", "mcap")
CUSTOM = "uint8 IDLE=0\nstd_msgs/Header header\nint16 mode\nfloat32[3] force\ngeometry_msgs/Point[] tips\nbool from"


@functools.cache
def typestore(is_ros1):
    store = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.ROS2_HUMBLE)
    store.register(get_types_from_msg(CUSTOM, "lab/msg/Hand"))
    if is_ros1:
        store.register(get_types_from_msg("geometry_msgs/TransformStamped[] transforms", "tf2_msgs/msg/TFMessage"))
    return store


def nanoseconds(seconds):
    return START * 10**9 + round(seconds * 1e9)


def header(seconds):
    whole, rest = divmod(nanoseconds(seconds), 10**9)
    return {"stamp": {"sec": whole, "nanosec": rest}}


def build(store, node, value):
    """Members that `value` lacks are zero or empty."""
    kind, detail = node
    if kind == Nodetype.NAME:
        members = store.fielddefs[detail][1]
        return store.types[detail](*(build(store, inner, (value or {}).get(name)) for name, inner in members))
    if kind == Nodetype.BASE:
        return ("" if detail[0] == "string" else 0) if value is None else value
    element, length = detail
    items = [0] * length * (kind == Nodetype.ARRAY) if value is None else value
    if element[0] == Nodetype.BASE and element[1][0] != "string":
        return np.array(bytearray(items) if isinstance(items, bytes) else items, element[1][0])
    return [build(store, element, item) for item in items]


def bag(folder, kind, messages, name="run", compression=None):
    folder.mkdir(parents=True, exist_ok=True)
    store = typestore(kind == "ros1")
    path = folder / (f"{name}.bag" if kind == "ros1" else name)
    if kind == "ros1":
        writer = rosbag1.Writer(path)
        writer.chunk_threshold = 2000
        if compression:
            writer.set_compression(writer.CompressionFormat[compression])
    else:
        plugin = rosbag2.StoragePlugin.MCAP if kind == "mcap" else rosbag2.StoragePlugin.SQLITE3
        writer = rosbag2.Writer(path, version=9, storage_plugin=plugin)
        if compression:
            writer.set_compression(rosbag2.CompressionMode[compression], rosbag2.CompressionFormat.ZSTD)
    serialize = store.serialize_ros1 if kind == "ros1" else store.serialize_cdr
    connections = {}
    with writer:
        for topic, seconds, type, members in messages:
            type = type.replace("/", "/msg/")
            if topic not in connections:
                connections[topic] = writer.add_connection(topic, type, typestore=store)
            message = build(store, (Nodetype.NAME, type), members)
            writer.write(connections[topic], nanoseconds(seconds), serialize(message, type))
    return path


def mcap(path, messages, encoding="json", schema=("log", "jsonschema", "{}"), metadata=(), **options):
    """Here a message is a topic, a time, and bytes or what JSON can hold."""
    with path.open("wb") as file:
        writer = mcap_writer.Writer(file, **options)
        writer.start()
        schema_id = writer.register_schema(schema[0], schema[1], schema[2].encode())
        channels = {}
        for topic, seconds, value in messages:
            if topic not in channels:
                channels[topic] = writer.register_channel(topic, encoding, schema_id)
            data = value if isinstance(value, bytes) else json.dumps(value).encode()
            writer.add_message(channels[topic], nanoseconds(seconds), data, nanoseconds(seconds))
        for name, values in metadata:
            writer.add_metadata(name, values)
        writer.finish()
    return path


def joints(seconds, positions, stamp=None, topic="/joint_states"):
    members = {"header": header(seconds if stamp is None else stamp), "name": list(positions)}
    return topic, seconds, "sensor_msgs/JointState", members | {"position": list(positions.values())}


def command(seconds, *values):
    return "/command", seconds, "std_msgs/Float64MultiArray", {"data": values}


def run_suggestion(source, store, *flags):
    """The refusal without --column, and the summary of the command that it suggests."""
    refusal = CliRunner().invoke(main, ["convert", str(source), str(store), *flags])
    assert refusal.exit_code == 1, refusal.output
    [line] = [line for line in refusal.output.splitlines() if "replaystore convert" in line]
    result = CliRunner().invoke(main, [*shlex.split(line)[1:], "--json"])
    assert result.exit_code == 0, (line, result.output)
    return refusal.output, json.loads(result.stdout)
