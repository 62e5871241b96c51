"""Video, picture and text fields in `info`, the card, the reprs, the health checks and the report."""

import base64
import io
import json
import re
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import replaystore as rs
from replaystore.cli import main
from replaystore.dataset import view_of
from replaystore.report import health
from replaystore.report.html import cameras
from replaystore.report.html import episodes as shown_episodes
from replaystore.report.html.page import page
from replaystore.report.reading import text_changes
from replaystore.schema import TEXT, Field
from replaystore.storage.columns.base import MemoryColumn
from replaystore.storage.media import decoding
from tests.report.recordings import stored
from tests.storage.media import videos

CAMERA = "observations/camera"
WORDS = ["reach", "reach", "", "抓" * 100, "抓" * 100, "reach"]


def episode(number, steps=6, **sides):
    camera = videos.frames(steps + 1, start=10 * number, **sides)
    return {"observations": {"camera": camera}, "subtask": np.resize(np.array(WORDS, object), steps).tolist()}


def run(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def drawn_cameras(data, max_bytes=1e6):
    wanted = [(view_of(data[k : k + 1]), data.fields[CAMERA]) for k in range(len(data))]
    return cameras.draw(wanted, Fraction(20), max_bytes)


def problems(data):
    return [(found.check, found.ids) for found in health.check(data).findings]


@pytest.fixture
def store(tmp_path):
    stored(map(episode, range(3)), tmp_path / "store", compression=rs.Video(crf=20))
    return tmp_path / "store"


@pytest.fixture
def decoded(monkeypatch):
    """The shape of each array of pictures that is decoded."""
    shapes = []
    decode = decoding.Decoding.run

    def counting(self):
        shapes.extend([self._out.shape] if self._shape else [])
        decode(self)

    monkeypatch.setattr(decoding.Decoding, "run", counting)
    return shapes


def test_encodings_and_sizes_are_shown_without_decoding(store, monkeypatch):
    monkeypatch.setattr(decoding.Decoding, "run", lambda self: pytest.fail("something was decoded"))
    fields = json.loads(run("info", store, "--json"))["fields"]
    camera, words = fields[CAMERA], fields["subtask"]
    assert (camera["lossy"], camera["bytes_decoded"]) == ("video:codec=h264,crf=20,keyframe_every=2", 21 * 64 * 80 * 3)
    on_disk = sum(file.stat().st_size for file in store.glob("observations.camera=*/**/*") if file.is_file())
    assert camera["bytes_on_disk"] == on_disk
    assert (words["dtype"], words["lossy"], words["bytes_decoded"]) == (
        "string",
        None,
        3 * len("".join(WORDS).encode()),
    )
    assert re.search(r"uint8 +video \(lossy\) +[\d.]+ kB +322.6 kB", run("info", store))
    assert re.search(r"uint8 \| video \(lossy\) \| [\d.]+ kB \| 322.6 kB", run("info", store, "--card"))
    assert re.search(r"video \(lossy\)\n +subtask +\[T\] +string +text", repr(rs.open(store)))
    assert json.loads(run("info", store, "--json", "--no-scan"))["fields"]["subtask"]["bytes_decoded"] is None


def test_pictures_that_lose_nothing_are_not_called_lossy():
    assert "lossy" not in repr(stored([episode(0)], compression="png"))


@pytest.mark.parametrize("compression", ["video", "video:codec=av1", "jpeg", "png"])
def test_frozen_black_and_duplicate_episodes_are_found(compression):
    episodes = [episode(number, 20) for number in (0, 1, 2, 3, 4, 0)]
    episodes[1]["observations"]["camera"][5:] = episodes[1]["observations"]["camera"][5]
    episodes[3]["observations"]["camera"][:] = 0
    data = stored(episodes, compression=compression, val_fraction=0)
    assert problems(data) == [("duplicates", [5]), ("frozen_frames", [1, 3])]


def test_a_slow_change_and_a_pause_are_not_a_frozen_video():
    fading = np.arange(50, 170, 2, np.uint8)[:, None, None, None] * np.ones((16, 16, 3), np.uint8)
    assert problems(stored([{"observations": fading}], compression="video")) == []
    episodes = [episode(number, 30) for number in range(3)]
    episodes[1]["observations"]["camera"][5:16] = episodes[1]["observations"]["camera"][5]
    assert problems(stored(episodes, compression="video")) == []


def test_a_reset_stored_as_the_last_frame_of_a_video():
    episodes = [episode(number, 12) for number in range(3)]
    for each in episodes:
        each["observations"]["camera"][-1] = each["observations"]["camera"][0]
    assert problems(stored(episodes, compression="video")) == [("last_step_jump", [0, 1, 2])]


def test_the_checks_decode_a_sample_and_say_so(store, decoded, monkeypatch):
    assert "Sampled" not in run("info", store, "--check")
    monkeypatch.setattr(health, "_MAX_DECODED_BYTES", 8 * health._MIN_FRAME_COST)
    decoded.clear()
    assert f"Sampled: 33.3% of the frames of {CAMERA}" in run("info", store, "--check")
    assert sum(shape[0] for shape in decoded) == 7 + 5  # one episode, and five frames to judge its ending
    assert json.loads(run("info", store, "--check", "--json"))["sampled"] == {CAMERA: pytest.approx(1 / 3)}


def test_a_store_of_text_alone():
    attrs = {"env": {"action_space": {"type": "Box", "low": 0, "high": 1}}}
    goals = {"achieved_goal": [1, 2], "desired_goal": ["two", "two"]}
    for observations in (["a hall", "a cellar"], goals):
        data = stored([{"observations": observations, "actions": [word]} for word in ("go", "look")], attrs=attrs)
        assert problems(data) == [] and "look" in page(data)


def test_text_changes_of_pieces_and_assigned_fields(store):
    data = rs.open(store)[1:2]
    expected = [(0, "reach"), (2, ""), (3, "抓" * 100), (5, "reach")]
    assert list(text_changes(view_of(data), data.fields["subtask"])) == expected
    late = data.partition({"early": 0.5, "late": 0.5}, along="time")["late"]
    assert list(text_changes(view_of(late), late.fields["subtask"])) == [(0, "抓" * 100), (2, "reach")]
    field = Field("copy", "step", (), TEXT, "text")
    column = MemoryColumn(np.array(WORDS, TEXT), view_of(data).spans.starts("step"), np.array([0]))
    assert list(text_changes(replace(view_of(data), assigned={"copy": (field, column)}), field)) == expected


@pytest.mark.parametrize("compression", ["video", "jpeg", "png"])
def test_a_report_decodes_the_frames_that_it_shows_at_their_size(compression, decoded, monkeypatch):
    monkeypatch.setattr(cameras, "_MAX_FRAMES", 3)
    monkeypatch.setattr(cameras, "_MAX_SIDE", 40)
    [clip] = drawn_cameras(stored([episode(0, 20)], compression=compression))
    assert clip.times == [0, 10, 20] and decoded == [(4, 32, 40, 3), (3, 32, 40, 3)]  # four to estimate the bytes
    for url, frame in zip(clip.pictures, videos.frames(21)[clip.times], strict=True):
        shown = np.asarray(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))))
        assert videos.psnr(shown, np.asarray(Image.fromarray(frame).resize((40, 32)))) > 30


def test_a_report_holds_the_stored_video_only_if_browsers_play_it_and_it_fits():
    pixels = videos.frames(30)
    kinds = ["h264 with B-frames", "av1 with long GOPs", "hevc"]
    clips = [videos.cut(videos.foreign_video(kind, pixels), 7, 20) for kind in kinds]
    data = stored({"observations": {"camera": rows}} for rows in [*clips, pixels[:5]])  # the last is coded as RGB
    drawn = drawn_cameras(data)
    assert [camera.video is not None for camera in drawn] == [True, True, False, False]
    for k, camera in enumerate(drawn[:2]):
        frames = videos.decode_from_start(base64.b64decode(camera.video.url.partition(",")[2]))
        assert camera.video.frames == list(range(13)) and camera.pictures
        assert len(frames) == 13 and videos.psnr(frames, data[k]["observations"]["camera"]) > 30  # and none that is cut
    [camera] = drawn_cameras(data[:1], max_bytes=len(drawn[0].video.url))
    assert camera.video is None and camera.pictures


def test_a_video_of_just_the_episode_is_not_coded_again():
    data = stored([episode(0)], compression="video")
    [camera] = drawn_cameras(data)
    frames = videos.decode_from_start(base64.b64decode(camera.video.url.partition(",")[2]))
    np.testing.assert_array_equal(frames, data[0]["observations"]["camera"])


def test_texts_keep_to_their_room_and_the_page_says_so(monkeypatch):
    monkeypatch.setattr(shown_episodes, "_PAGE_TEXT_BYTES", 2000)
    html = page(stored([{"observations": [f"{t} " + "x" * 5000 for t in range(10)]}]))
    assert "not shown from t = 3" in html and "2 xxx" in html and "3 xxx" not in html and "x" * 500 not in html


@pytest.mark.parametrize("command", ["info --check", "report -o a.html", "view --episode 1 --save a.rrd", "verify"])
def test_a_damaged_clip_is_named_by_its_episode(store, command, monkeypatch):
    monkeypatch.chdir(store.parent)
    clip = view_of(rs.open(store)).column(CAMERA).read_encoded(7, 8).file(0)
    [shard] = [file for file in store.rglob("*") if file.is_file() and clip in file.read_bytes()]
    damaged = bytearray(clip)
    damaged[clip.index(b"mdat") + 20] ^= 0xFF
    shard.write_bytes(shard.read_bytes().replace(clip, damaged))
    assert re.search(r"(episode|by id:) 1\b", run(*command.split(), store, status=1))
    assert [path.name for path in store.parent.iterdir()] == ["store"]
