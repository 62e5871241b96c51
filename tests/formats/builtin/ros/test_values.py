"""What is taken from messages, and when."""

import base64
import io
import struct

import numpy as np
import pytest
from PIL import Image

import replaystore as rs
from replaystore.dataset import view_of
from tests.formats.builtin.ros import makers
from tests.formats.builtin.ros.makers import KINDS, START, command, header, joints
from tests.formats.makers import said

pytestmark = pytest.mark.usefixtures("no_other_warnings")
ARM = {"observations": "/joint_states.position", "actions": "/command.data"}
PIXELS = np.random.default_rng(0).integers(0, 256, (8, 10, 3), np.uint8)
DEPTH = PIXELS[..., 0].astype(np.uint16) * 200


def picture_file(pixels, format="PNG"):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, format)
    return file.getvalue()


def camera(tmp_path, type, members):
    return makers.bag(
        tmp_path,
        "ros1",
        [("/camera", k / 10, f"sensor_msgs/{type}", members | {"header": header(k / 10)}) for k in range(3)],
    )


@pytest.mark.parametrize("kind", KINDS)
def test_rows_are_those_of_align(tmp_path, convert, kind):
    rng = np.random.default_rng(1)
    stamps = np.round(np.arange(60) / 50 + rng.uniform(0, 0.01, 60), 4)
    positions = rng.normal(size=(60, 3))
    sent = np.round(0.1 + np.arange(9) / 8, 4)
    messages = [command(time, k, -k) for k, time in enumerate(sent)]  # the file is in the order of topics, not of time
    for k, stamp in enumerate(stamps):
        order = rng.permutation(3) if k else range(3)
        messages.append(joints(stamp + 0.2, {"cab"[n]: positions[k, n] for n in order}, stamp))
    data = convert(makers.bag(tmp_path, kind, messages), rate=20, columns=ARM)
    streams = {"observations": (stamps, positions), "actions": (sent, np.arange(9.0)[:, None] * [1, -1])}
    expected = rs.align(streams, rate=20)
    for name in ARM:
        np.testing.assert_array_equal(data[0][name], expected[name])
    np.testing.assert_allclose(data[0]["time"] - START, expected["time"], atol=1e-6)
    assert data.attrs["column_names"] == {"observations": ["c", "a", "b"]}
    used = sum(len(np.unique(expected[name], axis=0)) for name in ARM)
    assert data.attrs["source"]["rows"] == {"read": 69, "stored": used, "left_out": 69 - used}
    assert data.attrs["fps"] == 20


def test_two_publishers_of_joints(tmp_path, convert, refused):
    messages = [joints(k / 10, {"a": k, "b": -k}) for k in range(6)]
    messages += [joints(k / 5 + 0.05, {"grip": 10 + k}) for k in range(4)]
    path = makers.bag(tmp_path, "ros1", sorted(messages, key=lambda message: message[1]))
    columns = {"observations": "/joint_states.position", "actions": "/joint_states.position[grip]"}
    with pytest.warns(UserWarning, match="All but 450 ms of the 650 ms"):
        data = convert(path, rate=10, columns=columns)
    assert data[0]["observations"].tolist() == [[k, -k, 10 + k // 2] for k in range(5)]
    assert data[0]["actions"].tolist() == [10, 10, 11, 11, 12]
    refused(path, "add --rate 5$", columns=columns)


@pytest.mark.parametrize("kind", KINDS)
def test_members(tmp_path, convert, refused, kind):
    messages = [("/instruction", 0, "std_msgs/String", {"data": "stack the cups"})]
    for k in range(3):
        stamped = {"header": header(k)}
        hand = {"mode": -k, "force": [k, 2, 3], "tips": [{"x": k}] * (k + 1), "from": k == 1}
        frames = [
            stamped | {"child_frame_id": name, "transform": {"translation": {"z": len(name) + k}}}
            for name in ("a", "bb")
        ]
        point = {"joint_names": ["u", "v"][:: (-1) ** k], "points": [{"positions": [1, 2][:: (-1) ** k]}] * 2}
        messages += [
            ("/hand", k, "lab/Hand", stamped | hand),
            ("/imu", k, "sensor_msgs/Imu", stamped | {"orientation": {"w": k}, "angular_velocity": {"x": 7}}),
            ("/cmd_vel", k, "geometry_msgs/Twist", {"linear": {"x": k}, "angular": {"z": 5}}),
            ("/plan", k, "trajectory_msgs/JointTrajectory", stamped | point),
            *(("/tf", k, "tf2_msgs/TFMessage", {"transforms": [frame]}) for frame in frames),
        ]
    path = makers.bag(tmp_path, kind, messages)
    keys = ["/hand.mode", "/hand.force", "/hand.tips[-1].x", "/hand.from", "/imu.orientation,/imu.angular_velocity"]
    keys += ["/tf.transforms[bb].transform.translation", "/plan.points[0].positions", "/instruction"]
    columns = {f"observations/k{n}": key for n, key in enumerate(keys)}
    data = convert(path, rate=1, columns=columns | {"actions": "/cmd_vel"})
    seen = [array[1].tolist() if n < 7 else array[1] for n, array in enumerate(data[0]["observations"].values())]
    assert seen == [-1, [1, 2, 3], 1, True, [0, 0, 0, 1, 7, 0, 0], [0, 0, 3], [1, 2], "stack the cups"]
    assert data[0]["actions"][2].tolist() == [2, 0, 0, 0, 0, 5]
    names = data.attrs["column_names"]
    assert (names["actions"][-1], names["observations/k4"][3]) == ("angular.z", "/imu.orientation.w")
    refused(path, "changes from .*element", columns={"observations": "/hand.tips"})
    refused(path, "missing or empty.*'/hand.force'", columns={"observations": "/hand.forse"})
    refused(path, "Did you mean '/hand'", columns={"observations": "/hnd.force"})


@pytest.mark.parametrize(
    ("encoding", "stored", "expected"),
    [
        ("rgb8", PIXELS, PIXELS),
        ("bgr8", PIXELS[..., ::-1], PIXELS),
        ("bgra8", PIXELS[..., [2, 1, 0, 1]], PIXELS[..., [0, 1, 2, 1]]),
        ("mono8", PIXELS[..., 0], PIXELS[..., 0]),
        ("16UC1", DEPTH.astype(">u2"), DEPTH),
        ("32FC1", DEPTH.astype("<f4"), DEPTH.astype(np.float32)),
    ],
)
def test_raw_images(tmp_path, convert, encoding, stored, expected):
    rows = [row.tobytes() + b"pad" for row in stored]
    members = {"height": 8, "width": 10, "encoding": encoding, "step": len(rows[0]), "data": b"".join(rows)}
    path = camera(tmp_path, "Image", members | {"is_bigendian": stored.dtype.byteorder == ">"})
    np.testing.assert_array_equal(
        convert(path, columns={"observations": "/camera"})[0]["observations"][2], expected, strict=True
    )


@pytest.mark.parametrize(
    ("format", "file", "expected"),
    [
        ("png", picture_file(PIXELS), PIXELS),
        ("rgb8; png compressed bgr8", picture_file(PIXELS), PIXELS),
        ("rgb8; png compressed rgb8", picture_file(PIXELS[..., ::-1]), PIXELS),
        ("rgba8; png compressed rgba8", picture_file(PIXELS[..., [2, 1, 0, 1]]), PIXELS[..., [0, 1, 2, 1]]),
        ("16UC1; compressedDepth png", bytes(12) + picture_file(DEPTH), DEPTH),
        (
            "32FC1; compressedDepth",
            struct.pack("<iff", 0, 100, -1) + picture_file(np.array([[0, 49]], np.uint16)),
            np.array([[np.nan, 2]], np.float32),
        ),
    ],
    ids=range(6),
)
def test_compressed_images(tmp_path, convert, format, file, expected):
    data = convert(
        camera(tmp_path, "CompressedImage", {"format": format, "data": file}), columns={"observations": "/camera"}
    )
    np.testing.assert_array_equal(data[0]["observations"][2], expected, strict=True)


def test_jpeg_keeps_its_bytes(tmp_path, convert, refused):
    file = picture_file(PIXELS, "JPEG")
    options = {"columns": {"observations": "/camera"}, "rate": 20}
    path = camera(tmp_path, "CompressedImage", {"format": "jpeg", "data": file})
    kept = convert(path, **options)
    assert view_of(kept).column("observations").read_encoded(0, 5).file(4) == file
    decoded = convert(path, compression="auto", **options)
    assert decoded.fields["observations"].compression != "jpeg"
    np.testing.assert_array_equal(decoded[0]["observations"], kept[0]["observations"])
    refused(path, "--no-videos", videos=False, **options)
    refused(camera(tmp_path / "cut", "CompressedImage", {"format": "jpeg", "data": file[:-40]}), "truncated", **options)
    refused(camera(tmp_path / "video", "CompressedImage", {"format": "h264", "data": file}), "not read", **options)
    short = {"height": 8, "width": 10, "encoding": "rgb8", "step": 30, "data": bytes(200)}
    refused(camera(tmp_path / "short", "Image", short), "200 bytes", **options)


def test_json_messages(tmp_path, convert):
    picture = {"format": "png", "data": base64.b64encode(picture_file(PIXELS)).decode()}
    messages = [("state", k, {"pose": {"x": [1, 1.5, None][k], "y": 2}, "ok": True}) for k in range(3)]
    messages += [("top", k + 0.5, picture | {"timestamp": {"sec": START + k, "nsec": 0}}) for k in range(3)]
    columns = {"observations/pose": "state.pose", "observations/top": "top"}
    with pytest.warns(UserWarning, match="nulls"):
        data = convert(makers.mcap(tmp_path / "a.mcap", messages), rate=1, columns=columns)
    np.testing.assert_array_equal(data[0]["observations"]["pose"], [[1, 2], [1.5, 2], [np.nan, 2]])
    np.testing.assert_array_equal(data[0]["observations"]["top"], [PIXELS] * 3)


@pytest.mark.parametrize(
    ("stamp", "warning"),
    [
        (lambda k: -START, "stamps that are zero"),
        (lambda k: -START if k == 0 else k, "stamps that are zero"),
        (lambda k: 0, "never change"),
        (lambda k: k % 3, "go backwards"),
        (lambda k: k - 3600, "another clock, up to 60 min"),
    ],
)
def test_stamps_that_are_of_no_use(tmp_path, convert, stamp, warning):
    path = makers.bag(
        tmp_path, "ros1", [one for k in range(5) for one in (joints(k, {"a": k}, stamp(k)), command(k, k))]
    )
    with pytest.warns(UserWarning, match=warning):
        data = convert(path, rate=1, columns=ARM)
    assert data[0]["observations"].tolist() == data[0]["actions"].tolist() == [[0], [1], [2], [3], [4]]
    assert convert(path, rate=1, columns=ARM, time="received").fingerprint == data.fingerprint


def test_stamps_on_request(tmp_path, convert, refused):
    messages = [command(k, k) for k in range(30)]
    for k in range(30):
        messages += [joints(k, {"a": k}, k - 2), joints(k, {"a": k}, topic="/b"), joints(k, {"a": k}, 0, "/still")]
    path = makers.bag(tmp_path, "ros1", messages)
    options = {"rate": 1, "time": "stamp"}
    data = convert(path, columns={"observations": "/joint_states.position,/b.position", "/*": None}, **options)
    assert data[0]["observations"].tolist() == [[k + 2, k] for k in range(28)]
    with pytest.warns(UserWarning, match="'/command' has no stamps.*--time received"):
        convert(path, columns=ARM | {"/*": None}, **options)
    refused(path, "never change. Leave out --time stamp", columns={"observations": "/still.position"}, **options)


def test_a_position_whose_joint_changes(tmp_path, convert):
    path = makers.bag(tmp_path, "ros1", [joints(0, {"a": 1, "b": 2}), joints(1, {"b": 2, "a": 1})])
    with pytest.warns(UserWarning, match="is 'a' in some messages"):
        convert(path, columns={"observations": "/joint_states.position[0]"})


def test_a_topic_that_stops_after_one_message(tmp_path, convert):
    path = makers.bag(tmp_path, "ros1", [command(0, 7), *(joints(k, {"a": k}) for k in range(3))])
    with pytest.warns(UserWarning, match="'/command.data' has only one message"):
        assert convert(path, rate=1, columns=ARM)[0]["actions"].tolist() == [[7]] * 3


def test_doubtful_picture_files(tmp_path, convert, refused):
    columns = {"observations": "/camera"}
    mosaic = {"format": "bayer_rggb8; png compressed ", "data": picture_file(PIXELS[..., 0])}
    with pytest.warns(UserWarning, match="mosaic"):
        convert(camera(tmp_path, "CompressedImage", mosaic), columns=columns)
    files = [{"format": format, "data": picture_file(PIXELS, format)} for format in ("png", "jpeg")]
    messages = [("/camera", k, "sensor_msgs/CompressedImage", file) for k, file in enumerate(files)]
    refused(makers.bag(tmp_path, "ros1", messages, "mixed"), "png files to .* jpeg files", columns=columns)


def test_a_simulated_clock(tmp_path, convert):
    messages = [joints(k, {"a": k}, k / 2 - START, topic) for k in range(5) for topic in ("/a", "/b")]
    data = convert(makers.bag(tmp_path, "ros1", messages), rate=1, columns={"observations": "/a.position,/b.position"})
    assert (data[0]["time"].tolist(), data[0]["observations"][:, 1].tolist()) == ([0, 1, 2], [0, 2, 4])
    assert "simulation" in said(data, "assumed")


@pytest.mark.parametrize("rate", [None, 10])
def test_gaps(tmp_path, convert, rate):
    path = makers.bag(tmp_path, "ros1", [joints(k / 10, {"a": k}) for k in (0, 1, 2, 3, 30, 31, 32)])
    options = {"rate": rate, "columns": {"observations": "/joint_states.position"}}
    with pytest.warns(UserWarning, match="no message for 2.[67] s.*--max-gap"):
        assert len(convert(path, **options)) == 1
    data = convert(path, max_gap=1, **options)
    assert [episode["observations"][:, 0].tolist() for episode in data] == [[0, 1, 2, 3], [30, 31, 32]]


def test_only_the_episode_after_a_gap_is_resumed(tmp_path, convert):
    times = [0, 1, 2, *range(30, 90)]
    path = makers.bag(tmp_path, "ros1", [joints(k, {"a": k}) for k in times])
    columns = {"observations": "/joint_states.position"}
    table = convert(path, columns=columns, max_gap=5, episode_steps=3, val_fraction=0.5).table()
    assert np.flatnonzero(table["resumed"]).tolist() == [1]
    assert table["split"][0] == table["split"][1] and set(table["split"]) == {"train", "val"}


def test_text_holds_and_flags_cut(tmp_path, convert):
    messages = [("/say", k, "std_msgs/String", {"data": text}) for k, text in ((0, "reach"), (2, "lift"))]
    for k in range(6):
        messages += [joints(k, {"a": k}), command(k, k), ("/done", k, "std_msgs/Bool", {"data": k % 3 == 2})]
    columns = ARM | {"task": "/say", "terminated": "/done"}
    data = convert(makers.bag(tmp_path, "db3", messages), rate=1, max_gap=1.5, columns=columns, terminals="terminated")
    assert [list(episode["task"]) for episode in data] == [["reach", "reach", "lift"], ["lift"] * 3]
    assert data.table()["terminated"].tolist() == [True, True]


@pytest.mark.parametrize("rate", [None, 1])
def test_cutting_at_missing_values(tmp_path, convert, rate):
    path = makers.bag(tmp_path, "ros1", [joints(k, {"a": np.nan if k == 3 else k}) for k in range(7)])
    data = convert(path, rate=rate, missing="cut", columns={"observations": "/joint_states.position"})
    assert [episode["observations"][:, 0].tolist() for episode in data] == [[0, 1, 2], [4, 5, 6]]
    assert data.attrs["source"]["rows"] == {"read": 7, "stored": 6, "left_out": 1}
    assert rs.Transitions(data, seed=0).sample(2)["dt"].tolist() == [1, 1]


def test_stamps_that_jitter_about_the_ticks(tmp_path, convert):
    times = np.arange(41) / 10 + np.resize([0, 0.001, -0.001, -0.001], 41)
    path = makers.bag(tmp_path, "ros1", [joints(time, {"a": k}) for k, time in enumerate(times)])
    columns = {"observations": "/joint_states.position"}
    with pytest.warns(UserWarning, match=r"joint_states.position' are uneven.*\(10 times\)"):
        data = convert(path, columns=columns, rate=10)
    assert (np.diff(data[0]["observations"][:, 0]) == 0).sum() == 10
    assert convert(path, columns=columns, rate=5).num_steps == 20
