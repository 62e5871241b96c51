"""LeRobot datasets whose index, tables and videos disagree, and videos that are not 8-bit colour."""

import json
import shutil

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import replaystore as rs
from tests.formats import makers
from tests.formats.makers import column, said

pytestmark = pytest.mark.filterwarnings("error::UserWarning:replaystore", "error::UserWarning:tests")
CAMERA = "observation.images.top"
INDEX = "meta/episodes/chunk-000/file-000.parquet"
TABLE = "data/chunk-000/file-000.parquet"
ROWS = [[0, 1, 2], [3, 4, 5, 6, 7], [8, 9, 10, 11]]


@pytest.fixture
def robot(tmp_path):
    folder = makers.lerobot(tmp_path / "robot", "v3.0")
    rewrite(folder / TABLE, {"next.done": [False] * 8})
    return folder


def rewrite(path, columns):
    pq.write_table(pa.table(pq.read_table(path).to_pydict() | columns), path)


def declare(folder, key, feature):
    info = json.loads((folder / "meta/info.json").read_text())
    info["features"][key] = feature
    (folder / "meta/info.json").write_text(json.dumps(info))


def record(folder, pixels, source_format, pixel_format):
    """Twelve equal frames, without loss."""
    with av.open(folder / f"videos/{CAMERA}/chunk-000/file-000.mp4", "w") as container:
        options = {"x265-params": "lossless=1:log-level=none:pools=none", "preset": "ultrafast"}
        stream = container.add_stream("libx265", 10, options=options)
        stream.height, stream.width = pixels.shape[:2]
        stream.pix_fmt = pixel_format
        for _ in range(12):
            frame = av.VideoFrame(stream.width, stream.height, source_format)
            frame.planes[0].update(pixels.astype("<u2").tobytes())
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


@pytest.mark.parametrize(("stop", "span"), [(0.5, 2), (1.0, 7)])
def test_a_time_range_that_does_not_fit_the_rows(robot, convert, refused, stop, span):
    rewrite(robot / INDEX, {f"videos/{CAMERA}/to_timestamp": [0.3, stop, 1.2]})
    refused(robot, f"episode 1 cannot be read.*need 5 frames.*span {span}.*--partial")
    with pytest.warns(UserWarning, match="episode 1|overlap"):
        data = convert(robot, partial=True)
    assert column(data, "rewards") == [ROWS[0], ROWS[2]]
    assert data.attrs["source"]["rows"] == {"read": 12, "stored": 7, "left_out": 5}
    assert column(convert(robot, videos=False), "rewards") == ROWS


def test_timestamps_that_reach_into_the_next_episode(robot, refused):
    rewrite(robot / TABLE, {"timestamp": np.array([1, 2, 3, 0, 1, 2, 3, 4]) / 10})
    refused(robot, "episode 0 cannot be read.*need 4 frames.*span 3")


def test_episodes_that_claim_the_same_frames(robot, convert, refused):
    rewrite(robot / INDEX, {f"videos/{CAMERA}/from_timestamp": [0, 0.3, 0]})
    with pytest.warns(UserWarning, match="overlap"):
        convert(robot)
    rewrite(robot / INDEX, {f"videos/{CAMERA}/from_timestamp": [0, 0.3, None]})
    refused(robot, "it has no .*from_timestamp")


@pytest.mark.parametrize("named", [[0, 0, 0], [0, 1, 1], [0, 0, 2]])
def test_a_stale_file_index(robot, convert, named):
    expected = convert(robot).fingerprint
    rewrite(robot / INDEX, {"data/file_index": named})
    assert convert(robot).fingerprint == expected


def test_rows_that_the_index_does_not_list(robot, convert):
    pq.write_table(pq.read_table(robot / INDEX)[1:], robot / INDEX)
    with pytest.warns(UserWarning, match=r"does not list \(3 rows\)"):
        assert column(convert(robot, partial=True), "rewards") == ROWS[1:]


def test_a_camera_without_any_file(sample_files, convert, refused):
    folder = sample_files / "lerobot/v20-groot"
    refused(folder, "camera 'observation.images.egoview'.*--column observations/images/egoview= or with --partial")
    with pytest.warns(UserWarning, match="taken in order|time limit|few keyframes"):
        data = convert(folder, columns={"observations/images/egoview": None})
    assert (len(data), data.fields["observations/images/ego_view"].compression) == (5, "video")


def test_leaving_out_an_absent_camera(tmp_path, convert, refused):
    folder = makers.lerobot(tmp_path / "robot", "v2.1", lengths=(3, 1))
    expected = convert(folder).fingerprint
    declare(folder, "observation.images.side", {"dtype": "video"})
    refused(folder, "camera 'observation.images.side'.*--column observations/images/side=")
    assert convert(folder, columns={"observations/images/side": None}).fingerprint == expected
    with pytest.warns(UserWarning, match="camera 'observation.images.side'"):
        assert convert(folder, partial=True).fingerprint == expected
    shutil.rmtree(folder / "videos")
    refused(folder, "--column observations/images/top= --column observations/images/side=")


def test_partial_with_no_episode_left_lists_the_reasons(robot, tmp_path):
    rewrite(robot / INDEX, {f"videos/{CAMERA}/to_timestamp": [0.1, 0.5, 0.9]})
    with pytest.raises(rs.ReplayStoreError, match="no episode that can be converted") as refusal:
        rs.convert(robot, tmp_path / "none.zarr", partial=True)
    reasons = str(refusal.value).splitlines()[1:]
    assert [line.partition(",")[0] for line in reasons] == [f"  - The episode {k}" for k in range(3)]


def test_nulls(robot, convert, refused):
    rewrite(robot / TABLE, {"action": pa.array([[None], *[[1]] * 6, None], pa.list_(pa.float32()))})
    with pytest.warns(UserWarning, match="'action' has nulls"):
        data = convert(robot)
    assert np.flatnonzero(np.isnan(np.concatenate(column(data, "actions")))).tolist() == [0, 7]
    rewrite(robot / TABLE, {"timestamp": [0, None, 0.2, 0, 0.1, 0.2, 0.3, 0.4]})
    refused(robot, "episode 0 cannot be read.*timestamps are missing")


@pytest.mark.parametrize(("unit", "use_log"), [("mm", True), ("m", False)])
def test_depth_keeps_every_level(robot, convert, unit, use_log):
    codes = np.arange(4096).reshape(64, 64)
    record(robot, codes, "gray12le", "gray12le")
    info = {"video.depth_min": 0.1, "video.depth_max": 5, "video.shift": 2, "video.use_log": use_log}
    declare(robot, CAMERA, {"dtype": "video", "info": info | {"is_depth_map": True, "depth_unit": unit}})
    data = convert(robot)
    depth = data[2]["observations"]["images"]["top"]
    assert (depth.shape, depth.dtype) == ((4, 64, 64, 1), np.float32)
    metres = depth[3, :, :, 0].astype(float) / (1000 if unit == "mm" else 1)
    share = np.log((metres + 2) / 2.1) / np.log(7 / 2.1) if use_log else (metres - 0.1) / 4.9
    np.testing.assert_allclose(share * 4095, codes, atol=0.01)
    assert f"float32 in {unit}" in said(data, "found")


@pytest.mark.parametrize(("pixel_format", "channels"), [("gray12le", 1), ("yuv420p10le", 3)])
def test_deep_video_is_not_cut_to_8_bits(robot, convert, pixel_format, channels):
    record(robot, np.arange(4096).reshape(64, 64), "gray12le", pixel_format)
    with pytest.warns(UserWarning, match="stored as uint16"):
        frame = convert(robot)[0]["observations"]["images"]["top"][0]
    assert (frame.shape, frame.dtype) == ((64, 64, channels), np.uint16)
    assert len(np.unique(frame[..., 0])) >= (4096 if channels == 1 else 800)
