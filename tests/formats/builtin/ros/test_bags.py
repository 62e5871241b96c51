"""Files and folders of bags: whole, cut off, untrusted, and other people's."""

import builtins
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest
import zstandard
from mcap.writer import CompressionType

import replaystore as rs
from replaystore.formats.builtin.ros import bags
from tests.formats.builtin.ros import makers
from tests.formats.builtin.ros.makers import command, header, joints, run_suggestion
from tests.formats.makers import said

pytestmark = pytest.mark.usefixtures("no_other_warnings")
JOINTS = {"columns": {"observations": "/joint_states.position"}}
ONE_BYTE = [("/a", k, b"\0\1\0\0" + bytes([200 + k])) for k in range(2)]
ANY_A = {"columns": {"observations": "/a"}}


def counting(count, start=0):
    return [joints(k / 100, {"a": k, "b": 0.5}) for k in range(start, start + count)]


def counted_rows(data):
    return data[0]["observations"][:, 0].tolist()


@pytest.mark.parametrize(
    ("kind", "compression"),
    [("ros1", "BZ2"), ("ros1", "LZ4"), ("db3", "FILE"), ("db3", "MESSAGE"), ("mcap", "STORAGE")],
)
def test_compression(tmp_path, convert, kind, compression):
    path = makers.bag(tmp_path, kind, counting(40), compression=compression)
    assert counted_rows(convert(path, **JOINTS)) == list(range(40))


def test_a_folder_of_bags(tmp_path, convert, refused):
    folder = tmp_path / "bags"
    for n, kind in zip((10, 2, 1), makers.KINDS, strict=True):
        positions = {"a": n, "b": 0} if n == 1 else {"b": 0, "a": n}
        makers.bag(folder, kind, [joints(k, positions) for k in range(3)] + [command(0, 1)], name=f"run{n}")
    before = sorted(folder.rglob("*"))
    with pytest.warns(UserWarning, match=r"'/command' \(3 rows\).*--column '/\*='"):
        data = convert(folder, **JOINTS)
    assert [episode["observations"][0].tolist() for episode in data] == [[1, 0], [2, 0], [10, 0]]
    assert [episode["metadata"]["file"] for episode in data] == ["run1", "run2", "run10.bag"]
    assert data.attrs["source"]["keys"] == {"read": 3, "stored": 2, "left_out": 1}  # with the time
    assert sorted(folder.rglob("*")) == before

    columns = JOINTS["columns"] | {"/*": None}
    (folder / "labels.csv").write_text("run,ok\n1,1\n")
    assert convert(folder, format="ros", columns=columns).fingerprint == data.fingerprint
    makers.bag(folder, "ros1", [command(0, 1)], name="run11")
    refused(folder, "run11.bag.*no such topic.*--partial", format="ros", columns=columns)
    with pytest.warns(UserWarning, match="The bag 'run11.bag'"):
        assert len(convert(folder, format="ros", columns=columns, partial=True)) == 3
    makers.bag(folder, "ros1", [joints(k, {"a": 1, "c": 2}) for k in range(2)], name="run3")
    refused(folder, "other names in 'run3.bag'", format="ros", columns=columns)


def test_no_metadata_record_replaces_another(tmp_path, convert):
    records = [("note", {"text": text}) for text in "aba"] + [("robot", {"id": "7"})] * 2 + [("file", {"by": "me"})]
    path = makers.mcap(tmp_path / "a.mcap", [("/a", k, k) for k in range(2)], metadata=records)
    assert convert(path, **ANY_A)[0]["metadata"] == {
        "note": [{"text": "a"}, {"text": "b"}],
        "robot": {"id": "7"},
        "file": "a.mcap",
        "source_file": {"by": "me"},
    }


def test_split_files(tmp_path, convert, refused):
    path = makers.bag(tmp_path, "db3", counting(3))
    (path / "run.db3").rename(path / "run_0.db3")
    shutil.move(makers.bag(tmp_path / "more", "db3", counting(2, start=3)) / "run.db3", path / "run_1.db3")
    metadata = path / "metadata.yaml"
    text = "rosbag2_bagfile_information: {message_count: %d, relative_file_paths: [run/run_0.db3, %s]}"
    metadata.write_text(text % (5, "run_1.db3"))
    assert counted_rows(convert(metadata, **JOINTS)) == [0, 1, 2, 3, 4]
    metadata.write_text(text % (6, "run_1.db3"))
    with pytest.warns(UserWarning, match="counts 6 messages"):
        convert(path, **JOINTS)
    metadata.unlink()
    with pytest.warns(UserWarning, match="are one bag"):
        assert counted_rows(convert(path, **JOINTS)) == [0, 1, 2, 3, 4]

    outside = (path / "run_1.db3").rename(tmp_path / "outside.db3")
    for name in ("../outside.db3", outside):
        metadata.write_text(text % (5, name))
        refused(path, "lacks 'outside.db3'.*--partial", **JOINTS)
        assert counted_rows(convert(path, partial=True, **JOINTS)) == [0, 1, 2]
    (path / "outside.db3").symlink_to(outside)
    refused(path, "leads out of", **JOINTS)


@pytest.mark.parametrize("name", ["run_{0}", "run_2024-05-01-10-00-0{0}_{0}", "2024-05-01-10-00-0{0}_{0}"])
def test_split_ros1_files(tmp_path, convert, name):
    folder = tmp_path / "bags"
    starts = (0, 3, 6, 500, 500, 503)  # a split, a pause, a clock that was reset, and a split whose recorder crashed
    paths = [makers.bag(folder, "ros1", counting(3, start), name.format(n)) for n, start in enumerate(starts)]
    paths[-1].write_bytes(paths[-1].read_bytes()[:-1])
    paths[-1].rename(f"{paths[-1]}.active")
    with pytest.warns(UserWarning, match="are one bag"):
        data = convert(folder, partial=True, **JOINTS)
    rows = [episode["observations"][:, 0].tolist() for episode in data]
    assert rows == [list(range(9)), [500, 501, 502], list(range(500, 506))]
    assert data.attrs["time_field"] == "time"


@pytest.mark.parametrize("kind", ["ros1", "ros1 LZ4", "db3", "chunks", "no chunks"])
def test_a_file_that_is_cut_off(tmp_path, convert, refused, kind):
    if "chunks" in kind:
        messages = [("/joint_states", k / 100, {"position": [k, 0.5]}) for k in range(600)]
        path = makers.mcap(tmp_path / "a.mcap", messages, chunk_size=500, use_chunking=kind == "chunks")
    else:
        path = makers.bag(tmp_path, kind.split()[0], counting(600), compression=kind.partition(" ")[2])
        path = path / "run.db3" if path.is_dir() else path
    whole = path.read_bytes()
    counts = []
    for size in (len(whole) * 6 // 10, len(whole) * 8 // 10 + 1, len(whole) - 1):
        path.write_bytes(whole[:size])
        refused(path, "cut short.*--partial", **JOINTS)
        data = convert(path, partial=True, **JOINTS)
        counts.append(len(counted_rows(data)))
        assert data[0]["observations"].tolist() == [[k, 0.5] for k in range(counts[-1])]
        assert "is cut short after" in said(data, "left_out")
    assert 50 < counts[0] < counts[1] <= counts[2] > 500


def test_a_ros1_recorder_that_crashed(tmp_path, convert):
    """It leaves zeros for the index's position and for the sizes of the chunk that it was writing."""
    path = makers.bag(tmp_path, "ros1", counting(3))
    content = bytearray(path.read_bytes())
    at = content.index(b"index_pos=") + 10
    content[at : at + 8] = bytes(8)
    at = content.index(b"size=", 4096) + 5
    size = int.from_bytes(content[at + 4 : at + 8], "little")
    content[at : at + 8] = bytes(8)
    path.write_bytes(content[: at + 8 + size - 1])
    assert counted_rows(convert(path, partial=True, **JOINTS)) == [0, 1]


def test_a_ros1_bag_with_a_gap_before_its_index(tmp_path, convert):
    path = makers.bag(tmp_path, "ros1", counting(3))
    content = bytearray(path.read_bytes())
    at = content.index(b"index_pos=") + 10
    start = int.from_bytes(content[at : at + 8], "little")
    content[at : at + 8] = (start + 5).to_bytes(8, "little")
    path.write_bytes(content[:start] + bytes(5) + content[start:])
    assert counted_rows(convert(path, **JOINTS)) == [0, 1, 2]


def test_messages_in_a_write_ahead_log(tmp_path, convert, refused):
    path = makers.bag(tmp_path, "db3", counting(2))
    with closing(sqlite3.connect(path / "run.db3")) as database:
        database.execute("PRAGMA journal_mode = WAL")
        database.execute("INSERT INTO messages SELECT id + 2, topic_id, timestamp + 20000000, data FROM messages")
        database.commit()
        crashed = shutil.copytree(path, tmp_path / "crashed", ignore=shutil.ignore_patterns("*.yaml", "*-shm"))
    before = {file: file.read_bytes() for file in (*crashed.iterdir(), *path.iterdir())}
    refused(crashed, "--partial", **JOINTS)
    assert counted_rows(convert(crashed, partial=True, time="received", **JOINTS)) == [0, 1, 0, 1]
    assert counted_rows(convert(path / "run.db3", time="received", **JOINTS)) == [0, 1, 0, 1]
    assert {file: file.read_bytes() for file in (*crashed.iterdir(), *path.iterdir())} == before


def test_damage(tmp_path, refused):
    path = makers.mcap(
        tmp_path / "a.mcap", [("/a", k, {"x": 1234}) for k in range(3)], compression=CompressionType.NONE
    )
    path.write_bytes(path.read_bytes().replace(b"1234", b"1235", 1))
    refused(path, "damaged.*crc", partial=True, **ANY_A)
    path = makers.bag(tmp_path, "ros1", counting(3))
    path.write_bytes(path.read_bytes().replace(b"op=\x02", b"op=\x09", 1))
    refused(path, "index counts 3 messages, but it has 2", **JOINTS)
    with closing(sqlite3.connect(tmp_path / "other.db3")) as database:
        database.execute("CREATE TABLE topics (id)")
        database.execute("CREATE VIEW messages AS SELECT 1")
    refused(tmp_path / "other.db3", "not a ROS 2 bag", **JOINTS)
    refused(makers.mcap(tmp_path / "b.mcap", ONE_BYTE, "protobuf"), "coded as 'protobuf'", **ANY_A)


def idl(members):
    return "=" * 80 + f"\nIDL: lab/msg/A\nmodule lab {{ module msg {{ {members} }}; }};"


@pytest.mark.parametrize(
    ("name", "language", "definition", "cause"),
    [
        ("lab/msg/A", "ros2msg", "string S='''MARK\nint8 low = 1\nbyte data 7 # MARK", None),
        (
            "lab/msg/A",
            "ros2idl",
            idl('module A_Constants { const string S = "MARK"; }; struct A { uint8 data; };'),
            None,
        ),
        ('lab/msg/A"""\nMARK', "ros2msg", "uint8 data", "not accepted"),
        ("lab/msg/A", "ros2msg", "uint8 data;MARK()", "not valid"),
        ("lab/msg/A", "ros2idl", idl("struct A { uint8 __MARK__; };"), "not (accepted|valid)"),
        ("lab/msg/A", "ros2msg", "lab/A inner", "contains itself"),
        ("lab/msg/A", "ros2msg", "lab/B inner", "lacks the type"),
        ("lab/msg/A", "ros2msg", "string[999999999] data", "over 20,000 members"),
        ("lab/msg/A", "ros2msg", "lab/B[] data\n" + "=" * 80 + "\nMSG: lab/B\n", "array of nothing"),
        ("lab/msg/A", "", "", "no definition of lab/msg/A"),
    ],
    ids=range(10),
)
def test_only_identifiers_reach_generated_code(
    tmp_path, convert, refused, monkeypatch, name, language, definition, cause
):
    path = makers.mcap(tmp_path / "a.mcap", ONE_BYTE, "cdr", (name, language, definition))
    sources = []

    def watched(code, *namespaces):
        sources.append(code)
        builtins.exec(code, *namespaces)

    for module in ("rosbags.typesys.store", "rosbags.serde.utils"):
        monkeypatch.setattr(f"{module}.exec", watched, raising=False)
    if cause:
        refused(path, cause, **ANY_A)
    else:
        assert convert(path, **ANY_A)[0]["observations"].tolist() == [200, 201]
    assert bool(sources) == (cause is None)
    assert not any("MARK" in source for source in sources)


def test_the_suggested_command(tmp_path):
    picture = {"height": 8, "width": 8, "encoding": "mono8", "step": 8, "data": bytes(64)}
    messages = [*counting(101), ("/once", 0, "std_msgs/Int32", {}), ("/task", 0, "std_msgs/String", {"data": "go"})]
    for k in range(11):
        messages += [
            command(k / 10, k, 1),
            ("/camera", k / 10, "sensor_msgs/Image", picture | {"header": header(k / 10)}),
        ]
        messages += [("/growing", k / 10, "std_msgs/Float64MultiArray", {"data": [0] * (k + 1)})]
    makers.bag(tmp_path / "my bags", "mcap", messages, name="b")
    makers.bag(tmp_path / "my bags", "ros1", messages + [joints(k, {"a": k}, topic="/extra") for k in (0, 1)], name="a")
    refusal, summary = run_suggestion(tmp_path / "my bags", tmp_path / "a.zarr")
    assert "/joint_states sensor_msgs/JointState 101 messages 100 Hz .name .position" in " ".join(refusal.split())
    observed = {f"observations/{name}" for name in ("camera", "joint_states", "task")}
    assert (summary["steps"], summary["fields"].keys()) == (22, {"actions", "time", *observed})
    _, summary = run_suggestion(tmp_path / "my bags", tmp_path / "b.zarr", "--no-videos")
    assert "observations/camera" not in summary["fields"]


@pytest.mark.parametrize(
    ("name", "messages"),
    [
        ("plotjuggler/fake_joint_state.bag", 2725),
        ("plotjuggler/tilt_laser.bag", 4093),
        ("plotjuggler/rosbag2_test", 3 * 1565),
        ("talker", 20),
    ],
)
def test_the_suggestions_for_sample_files(sample_files, tmp_path, name, messages):
    _, summary = run_suggestion(sample_files / "ros" / name, tmp_path / "a.zarr")
    assert (summary["episodes"], summary["rows"]["read"]) == (1, messages)
    assert summary["steps"] >= 8


def test_the_totals_of_sample_files(sample_files, convert):
    folder = sample_files / "ros"
    data = convert(
        folder / "plotjuggler/fake_joint_state.bag", columns={"observations": "/fake_joints_state.position"}, max_gap=1
    )
    assert data[0]["observations"].shape == (2725, 6)
    assert data[0]["observations"].sum() == pytest.approx(6868.492734, abs=1e-6)
    assert data.attrs["column_names"]["observations"] == [f"joint_{n}" for n in range(6)]
    columns = {"observations": "/imu.orientation,/battery.voltage,/pose.pose.position"}
    data = convert(folder / "plotjuggler/rosbag2_test", columns=columns)
    assert data[0]["observations"].shape == (1565, 8)
    np.testing.assert_allclose(data[0]["observations"][0, 3:], [114, 0.922999, 0.174899, 2, 3], atol=1e-6)
    data = convert(folder / "talker", columns={"observations": "/topic", "/rosout": None})
    assert list(data[0]["observations"]) == [f"Hello, world! {n}" for n in range(10)]


def test_a_bag_that_expands_without_end_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(bags, "_ALWAYS_DECOMPRESSED_BYTES", 1 << 20)
    (tmp_path / "a.mcap.zstd").write_bytes(zstandard.compress(bytes(8 << 20)))
    with pytest.raises(rs.ReplayStoreError, match="could fill the disk"):
        rs.convert(tmp_path / "a.mcap.zstd", tmp_path / "a.zarr", **JOINTS)
