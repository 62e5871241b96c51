"""A second reader, which follows docs/format.md and uses none of our code, checks and reads the pinned stores."""

import io
import json
import math
import re
import struct
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
import xxhash
import zarr
from PIL import Image

import replaystore as rs
from replaystore._nesting import flatten

TESTS = Path(__file__).parents[1]
LABELS = ("terminated", "resumed", "split", "metadata")


def signed(number):
    return (number + 2**63) % 2**64 - 2**63


def checksum(data):
    return signed(xxhash.xxh3_64_intdigest(data))


def row_check(n, row):
    return signed(sum(value * 0x9E3779B97F4A7C15 ** (k + 1) for k, value in enumerate([n + 1, *row[1:]])))


def array_name(path):
    name = re.sub(rb"^_|[^A-Za-z0-9_/-]", lambda match: b"=%02X" % match[0][0], path.encode()).decode()
    name = name.replace("/", ".")
    return name + "=" if name.lower() in ("state", "step", "zarr.json") else name


def packet_table(clip):
    return clip[-int.from_bytes(clip[-4:]) :]


def decode_clip(clip, wanted):
    """By the packet table alone. A player must see the same frame."""
    box = packet_table(clip)
    kind, codec, *_, width, height, count, config_size, at = struct.unpack_from("<4s4s4B4IQ", box, 4)
    assert (box[:4], kind, codec) == (box[-4:], b"free", b"avc1")
    decoder = av.CodecContext.create("h264", "r")
    decoder.extradata = box[40 : 40 + config_size]
    packets = []
    for size, frame, low_bits, is_key in struct.iter_unpack("<3IB", box[40 + config_size : -4]):
        packet = av.Packet(clip[at : at + size])
        packet.pts = frame
        assert checksum(bytes(packet)) % 2**32 == low_bits
        packets = [packet] if is_key and frame <= wanted else [*packets, packet]
        at += size
    [found] = [frame for packet in [*packets, None] for frame in decoder.decode(packet) if frame.pts == wanted]
    with av.open(io.BytesIO(clip)) as video:
        played = [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]
    assert np.shape(played) == (count, height, width, 3)
    np.testing.assert_array_equal(found.to_ndarray(format="rgb24"), played[wanted])
    return played[wanted]


def decode(file, frame, is_text):
    if frame >= 0:
        return decode_clip(file, frame)
    return file.decode() if is_text else np.asarray(Image.open(io.BytesIO(file)))


class Reader:
    def __init__(self, path):
        self.group = zarr.open_group(path, mode="r")
        self.root = self.group.attrs["replaystore"]
        self.arrays = {name: array[:] for name, array in self.group.arrays()}
        self.fields = [entry | {"array": array_name(entry["name"])} for entry in self.root["fields"]]
        for edit in self.root.get("field_edits", []):
            for field in self.fields:
                field["name"] = edit["names"].get(field["name"], field["name"])
            if edit["added"]:
                name = array_name(edit["added"]["name"])
                if name.lower() in [field["array"].lower() for field in self.fields]:
                    name += f"=v{len(self.fields)}"
                self.fields.append(edit["added"] | {"array": name})

    def table(self, name, count):
        rows = range(self.root["first"].get(count, 0), self.root["end"].get(count, 0))
        found = {n: self.arrays[name][n].tolist() for n in rows}
        assert all(row[0] == row_check(n, row) for n, row in found.items())
        return found

    def piece(self, name, start, size, expected):
        data = self.arrays[name][start : start + size].tobytes()
        assert checksum(data) == expected
        return data

    def rows(self, field, start, count):
        """The values of some rows, and their checksum."""
        if field["compression"] in ("raw", "zstd"):
            values = self.arrays[field["array"]][start : start + count]
            return values, checksum(values.tobytes())
        laid_out = b""
        starts = {}
        index = []
        values = []
        for n in range(start, start + count):
            row = check, at, size, frame = self.arrays[field["array"] + "=index"][n].tolist()
            first, end = self.root["bytes"][field["name"]]
            file = self.arrays[field["array"] + "=bytes"][at : at + size].tobytes()
            digest = checksum(packet_table(file) if frame >= 0 else file)
            assert first <= at <= end - size
            assert check == signed(row_check(n, row) + digest)
            if (at, size) not in starts:
                starts[at, size] = len(laid_out)
                laid_out += file
            index.append([digest, starts[at, size], size, frame])
            values.append(decode(file, frame, field["dtype"] == "string"))
        return np.array(values), checksum(laid_out + np.array(index, "<i8").tobytes())

    def episodes(self):
        deleted = {row[2] for row in self.table("_deleted", "deleted").values()}
        details = self.table("_amendment_details", "amendments")
        latest = {row[1]: (row, details[n]) for n, row in self.table("_amendments", "amendments").items()}
        for n, row in self.table("_episodes", "episodes").items():
            if n not in deleted:
                yield row[1], self.episode(n, row, *latest.get(n, (None, None)))

    def episode(self, n, row, amendment, details):
        first, steps, flags, split = row[2:6]
        metadata = self.piece("_metadata", *row[7:10])
        sums = row[10:]
        sums += [self.table(field["array"] + "=sums", "episodes")[n][1] for field in self.fields[len(sums) :]]
        if amendment:
            first += amendment[2]
            steps = amendment[3] or steps
            split, flags = divmod(amendment[4], 8)
            if details[4] != -1:
                metadata = self.piece("_amendment_bytes", *details[4:7])
            if details[7] != -1:
                sums = np.frombuffer(self.piece("_amendment_bytes", *details[7:10]), "<i8")[::2].tolist()
        labels = bool(flags & 1), bool(flags & 2), self.root["splits"][split], json.loads(metadata or "{}")
        fields = {}
        for field, expected in zip(self.fields, sums, strict=True):
            if field["name"] is not None:
                is_state = field["kind"] == "state"
                values, found = self.rows(field, first + n * is_state, steps + is_state)
                assert found == expected
                fields[field["name"]] = values[:-1] if is_state and flags & 4 else values
        return labels, fields


@pytest.mark.parametrize("version", [1, 2])
def test_the_pinned_stores_are_as_specified(version):
    path = TESTS / f"format_{version}.zarr"
    for document in path.rglob("zarr.json"):
        text = document.read_bytes()
        assert text[:45] == b'{"attributes":{"checksum":"%016x",' % xxhash.xxh3_64_intdigest(text[45:])
    reader = Reader(path)
    data = rs.open(path)
    episodes = dict(reader.episodes())
    assert (reader.root["format"], list(episodes)) == (version, data.ids.tolist())
    for (labels, fields), expected in zip(episodes.values(), data, strict=True):
        assert labels == tuple(expected[key] for key in LABELS)
        assert fields.keys() == data.fields.keys()
        for name, values in fields.items():
            assert values.tolist() == flatten(expected)[name].tolist()
    for name, place in reader.root["statistics"].items():
        assert json.loads(reader.piece("_statistics", *place)) == data.stored_stats(name).to_dict()


def test_default_splits_are_as_specified():
    f = Fraction("0.3")

    def split(i):
        b = math.floor(i * f)
        block = range(max(math.ceil(b / f), 1), math.ceil((b + 1) / f))
        return "val" if i == block[xxhash.xxh3_64_intdigest(b.to_bytes(8, "little"), 7) % len(block)] else "train"

    with rs.create(None, val_fraction=0.3, split_seed=7) as writer:
        writer.add_episodes({"observations": [0, 1]} for _ in range(40))
        assert [episode["split"] for episode in writer.dataset()] == [split(i) for i in range(40)]
