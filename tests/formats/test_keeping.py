"""A source's video and pictures are stored as they are, unless `compression` says otherwise."""

import io
import json

import av
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from PIL import Image

import replaystore as rs
from replaystore.cli import main
from replaystore.dataset import view_of
from replaystore.storage.system.scheduling import keeping_priority
from tests.formats import makers
from tests.formats.makers import said
from tests.storage.media import videos

pytestmark = [
    pytest.mark.usefixtures("no_other_warnings"),
    pytest.mark.filterwarnings("ignore:.*where it ends nothing"),
]
TOP, WRIST = "observations/images/top", "observations/wrist"
VIDEO = "videos/observation.images.top/chunk-000/file-000"
LENGTHS = (7, 12, 11)
SLOW = "has few keyframes.*--compression video"


def robot(folder, kind, suffix="mp4", lengths=LENGTHS):
    """A LeRobot dataset whose episodes share one video, which is returned too."""
    path = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}." + suffix
    makers.lerobot(folder, "v3.0", lengths, video_path=path)
    file = io.BytesIO()
    with av.open(file, "w", format={"mkv": "matroska"}.get(suffix, suffix)) as container:
        codec, options = videos.FOREIGN.get(kind, (kind, {}))
        stream = container.add_stream(codec, 10, options=options, height=64, width=80, pix_fmt="yuv420p")
        keeping_priority(container.start_encoding)
        for frame in videos.frames(sum(lengths)):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        container.mux(stream.encode())
    (folder / f"{VIDEO}.{suffix}").write_bytes(file.getvalue())
    return file.getvalue()


def frames(data, name):
    episodes = data[:]
    for part in name.split("/"):
        episodes = [episode[part] for episode in episodes]
    return np.concatenate(episodes)


def stored_files(data, name):
    blocks = [block for episode, _, _ in view_of(data).stored_episodes() for block in episode.blocks[name]]
    return [block.file(row) for block in blocks for row in range(len(block))]


@pytest.mark.filterwarnings(f"ignore:.*{SLOW}")
@pytest.mark.parametrize(
    ("kind", "suffix"), [*((kind, "mp4") for kind in videos.FOREIGN), ("h264 with B-frames", "mkv"), ("mpeg4", "mp4")]
)
def test_episodes_that_share_a_video(tmp_path, convert, kind, suffix):
    expected = videos.decode_from_start(robot(tmp_path / "robot", kind, suffix))
    data = convert(tmp_path / "robot")
    np.testing.assert_array_equal(frames(data, TOP), expected)
    assert data.fields[TOP].compression == ("zstd" if kind == "mpeg4" else "video")
    assert ("mpeg4 in yuv420p, which a store cannot keep" in said(data, "found")) == (kind == "mpeg4")


@pytest.mark.filterwarnings("ignore:.*goes backwards")
def test_frames_follow_the_timestamps(tmp_path, convert):
    folder = makers.lerobot(tmp_path / "robot", "v2.1")
    table = folder / "data/chunk-000/episode_000001.parquet"
    rows = pq.read_table(table).drop_columns("timestamp")
    pq.write_table(rows.append_column("timestamp", [np.float32([0, 0.14, 0.06, 0.4, 0.3])]), table)
    video = folder / "videos/chunk-000/observation.images.top/episode_000001.mp4"
    with pytest.warns(UserWarning, match="skipped or repeated"):
        found = frames(convert(folder)[1:2], TOP)
    np.testing.assert_array_equal(found, videos.decode_from_start(video.read_bytes())[[0, 1, 1, 4, 3]])


def test_timestamps_that_start_late(tmp_path, convert, refused):
    folder = makers.lerobot(tmp_path / "robot", "v2.1")
    expected = frames(convert(folder), TOP)
    table = folder / "data/chunk-000/episode_000000.parquet"
    rows = pq.read_table(table).drop_columns("timestamp")
    for times in ([0.1, 0.2, 0.3], [7.04, 7.14, 7.24]):
        pq.write_table(rows.append_column("timestamp", [np.float32(times)]), table)
        with pytest.warns(UserWarning, match=r"frames are taken in order \(1 episode\)"):
            np.testing.assert_array_equal(frames(convert(folder), TOP), expected)
    pq.write_table(rows.append_column("timestamp", [np.float32([0.1, 0.2, 0.4])]), table)
    refused(folder, "episode 0 cannot be read.*no frame at 0.300 s")
    pq.write_table(rows.append_column("timestamp", [np.float32([0.2, 0.3, 0.4])]), table)
    makers.video(folder / "videos/chunk-000/observation.images.top/episode_000000.mp4", [0, 20, 40, 60])
    refused(folder, "episode 0 cannot be read.*no frame at 0.400 s")


@pytest.mark.parametrize(
    ("compression", "top", "wrist"),
    [
        ("keep", "video", "png"),
        ("auto", "zstd", "raw"),
        (None, "raw", "raw"),
        ({TOP: "auto"}, "zstd", "png"),
        ({"observations": "zstd", TOP: "keep"}, "video", "zstd"),
        ({TOP: "png"}, "png", "png"),
    ],
)
def test_lossless_choices(tmp_path, convert, compression, top, wrist):
    expected = videos.decode_from_start(robot(tmp_path / "robot", "h264 in BT.709"))
    data = convert(tmp_path / "robot", compression=compression)
    assert (data.fields[TOP].compression, data.fields[WRIST].compression) == (top, wrist)
    np.testing.assert_array_equal(frames(data, TOP), expected)
    assert frames(data, WRIST)[:, 0, 0, 0].tolist() == list(range(30))


def test_few_keyframes_and_the_flag_that_recodes(tmp_path, convert):
    expected = videos.decode_from_start(robot(tmp_path / "robot", "h264 with one keyframe"))
    with pytest.warns(UserWarning, match=SLOW):
        convert(tmp_path / "robot")
    arguments = ["convert", str(tmp_path / "robot"), str(tmp_path / "s.zarr"), "--compression", f"{TOP}=video:crf=10"]
    result = CliRunner().invoke(main, [*arguments, "--json"])
    assert "keyframes" not in str(json.loads(result.stdout)["warnings"])
    data = rs.open(tmp_path / "s.zarr")
    assert 35 < videos.psnr(frames(data, TOP), expected) < np.inf
    assert data.fields[WRIST].compression == "png"
    with av.open(io.BytesIO(stored_files(data, TOP)[0])) as container:
        assert container.streams.video[0].average_rate == 10
        assert [packet.is_keyframe for packet in container.demux() if packet.size][:4] == [True, False] * 2


def test_what_is_appended_to_kept_video_loses_nothing(tmp_path, convert):
    robot(tmp_path / "robot", "av1")
    episode = convert(tmp_path / "robot")[0]
    noise = np.random.default_rng(0).integers(0, 256, (7, 64, 80, 3), np.uint8)
    episode["observations"]["images"]["top"] = noise
    with rs.append(tmp_path / "store-0.zarr") as writer:
        writer.add_episodes([episode])
    np.testing.assert_array_equal(frames(rs.open(tmp_path / "store-0.zarr")[3:], TOP), noise)


@pytest.mark.parametrize("kind", ["av1", "h264 in BT.709"])
@pytest.mark.parametrize("damage", ["zeros", "cut short"])
def test_damaged_video_names_the_episode_and_the_file(tmp_path, convert, refused, kind, damage):
    data = robot(tmp_path / "robot", kind)
    path = tmp_path / "robot" / f"{VIDEO}.mp4"
    with av.open(io.BytesIO(data)) as source, av.open(path, "w", options={"movflags": "faststart"}) as target:
        stream = target.add_stream_from_template(source.streams.video[0], opaque=True)
        for packet in (packet for packet in source.demux() if packet.size):
            packet.stream = stream
            target.mux(packet)
    with av.open(path) as container:
        at = [packet.pos for packet in container.demux() if packet.size][26]
    whole = path.read_bytes()
    path.write_bytes(whole[:at] + bytes(len(whole) - at) * (damage == "zeros"))
    refused(tmp_path / "robot", "episode 2 cannot be read.*file-000.mp4.*--partial")
    with pytest.warns(UserWarning, match="The episode 2"):
        kept = convert(tmp_path / "robot", partial=True)
    np.testing.assert_array_equal(frames(kept, TOP), videos.decode_from_start(data)[:19])
    assert kept.attrs["source"]["rows"] == {"read": 30, "stored": 19, "left_out": 11}


def test_a_video_that_lies_about_its_size(tmp_path, refused):
    folder = makers.lerobot(tmp_path / "robot", "v2.1")
    for number, width in enumerate((80, 96)):
        data = videos.foreign_video("av1", videos.frames(10, width=width))
        at = data.index(b"stsd") - 4
        if number == 0:
            description = data[at : at + int.from_bytes(data[at : at + 4])]
        video = folder / f"videos/chunk-000/observation.images.top/episode_00000{number}.mp4"
        video.write_bytes(data[:at] + description + data[at + len(description) :])
    refused(folder, "episode 1 cannot be read.*episode_000001.mp4.*not the stated size")


def jpegs(count):
    return [makers.encoded(frame, "JPEG") for frame in videos.frames(count, 16, 24)]


def pixels(files):
    return np.stack([np.asarray(Image.open(io.BytesIO(file))) for file in files])


def padded(files, width=1000):
    return np.stack([np.frombuffer(file.ljust(width, b"\0"), np.uint8) for file in files])


def test_padded_pictures_with_successors_in_flat_rows(tmp_path, convert):
    files = jpegs(7)
    arrays = {"observations": padded(files[:2] + files[3:6]), "next_observations": padded(files[1:3] + files[4:], 1100)}
    path = makers.hdf5(tmp_path / "a.hdf5", arrays | {"actions": np.zeros(5), "timeouts": [0, 1, 0, 0, 1]})
    data = convert(path)
    assert stored_files(data, "observations") == files
    np.testing.assert_array_equal(frames(data, "observations"), pixels(files))


def test_aloha_keeps_its_files_and_gets_its_colours(tmp_path, convert):
    files = jpegs(3)
    arrays = {"observations/images/top": padded(files), "action": np.zeros(3)}
    source = makers.hdf5(tmp_path / "episode_0.hdf5", arrays, {"/": {"compress": True}})
    expected = pixels(files)[..., ::-1]
    with pytest.warns(UserWarning, match="cv2.imdecode"):
        data, decoded = convert(source), convert(source, compression="auto")
    assert stored_files(data, TOP) == [*files, files[-1]]
    data.save(tmp_path / "copy.zarr")
    rs.export(data, tmp_path / "robot", format="lerobot", fps=5)
    for found in (data, decoded, rs.open(tmp_path / "copy.zarr"), convert(tmp_path / "robot")):
        np.testing.assert_array_equal(frames(found, TOP), expected)
    halved = view_of(decoded).column(TOP).resized((8, 12)).read(0, 3)
    np.testing.assert_array_equal(view_of(data).column(TOP).resized((8, 12)).read(0, 3), halved)


@pytest.mark.parametrize("as_struct", [False, True])
def test_parquet_pictures_of_interleaved_episodes(tmp_path, convert, as_struct):
    files = jpegs(6)
    column = [{"bytes": file, "path": None} for file in files] if as_struct else files
    table = pa.table({"episode": [0, 1] * 3, "image": column, "action": np.zeros(6), "timeout": [0] * 4 + [1] * 2})
    pq.write_table(table, tmp_path / "a.parquet")
    data = convert(tmp_path / "a.parquet", columns={"observations": "image"})
    assert stored_files(data, "observations") == [files[row] for row in (0, 2, 4, 4, 1, 3, 5, 5)]


def test_pictures_that_cannot_be_kept_or_read(tmp_path, convert, refused):
    files = jpegs(4)

    def source(last):
        with h5py.File(tmp_path / "a.hdf5", "w") as file:
            file.update(
                {"observations": padded([*files, last], 2000), "actions": np.zeros(5), "episode": [0] * 4 + [1]}
            )
        return tmp_path / "a.hdf5"

    bitmap = makers.encoded(videos.frames(1, 16, 24)[0], "BMP")
    data = convert(source(bitmap))
    np.testing.assert_array_equal(frames(data, "observations"), pixels([*files, bitmap]))
    assert "cannot keep as files, so they are decoded, without loss (1 episode)" in said(data, "found")
    refused(source(makers.encoded(videos.frames(1, 16, 32)[0], "JPEG")), "pictures of both")
    refused(source(files[0][:400]), "a.hdf5 is cut short")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["made-here-v3", "v20-groot"])
def test_real_video(sample_files, convert, name):
    folder = sample_files / "lerobot" / name
    data = convert(folder, partial=True)
    assert len(data) == json.loads((folder / "meta/info.json").read_text())["total_episodes"]
    [camera] = [name for name, field in data.fields.items() if field.compression == "video"]
    sources = sorted(folder.rglob("*.mp4"))
    clips = [block.file(0) for episode, _, _ in view_of(data).stored_episodes() for block in episode.blocks[camera]]
    assert sum(map(len, clips)) < 1.02 * sum(path.stat().st_size for path in sources)
    with av.open(sources[0]) as container:
        expected = [frame.to_ndarray(format="rgb24") for frame, _ in zip(container.decode(), range(8), strict=False)]
    np.testing.assert_array_equal(view_of(data).column(camera).read(0, 8), expected)


def test_real_pictures(sample_files, convert):
    data = convert(sample_files / "minari/made-here-jpeg")
    with h5py.File(next((sample_files / "minari/made-here-jpeg").rglob("main_data.hdf5"))) as file:
        files = [row.tobytes() for number in range(12) for row in file[f"episode_{number}/observations/pixels"]]
    assert stored_files(data, "observations/pixels") == files
    np.testing.assert_array_equal(frames(data, "observations/pixels"), pixels(files))
