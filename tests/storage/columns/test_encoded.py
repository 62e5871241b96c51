"""Video, picture and text fields, from the writer to a batch."""

import io
import json
import multiprocessing
import pickle

import numpy as np
import pytest
import zarr
from PIL import Image

import replaystore as rs
from replaystore import errors
from replaystore.dataset import view_of
from replaystore.storage.media import decoding, encoding, pictures, video_decoder
from tests.storage.media import videos

WORDS = ["reach", "reach", "", "抓 🤖\0", "reach"]
LOSSY = [rs.Video(), rs.Video("av1"), rs.Video(keyframe_every=4, crf=18), rs.Jpeg(), "video", "jpeg:quality=95"]


def episode(number, steps=5):
    camera = videos.frames(steps + 1, start=10 * number)
    words = [f"{word}{number}" if word else "" for word in np.resize(np.array(WORDS, object), steps)]
    return {"observations": {"camera": camera}, "actions": np.arange(steps) + 10 * number, "subtask": words}


def write(path, compression, count=3, **options):
    with rs.create(path, compression=compression, val_fraction=0, sync=False, **options) as writer:
        for number in range(count):
            writer.add_episode(**episode(number))
    return rs.open(path)


def format_of(path):
    return json.loads((path / "zarr.json").read_text())["attributes"]["replaystore"]["format"]


@pytest.fixture
def no_decoding(monkeypatch):
    monkeypatch.setattr(decoding.Decoding, "run", lambda self: pytest.fail("something was decoded"))


@pytest.mark.parametrize("compression", LOSSY, ids=str)
def test_lossy_frames_are_close_and_the_same_however_they_are_read(tmp_path, compression):
    data = write(tmp_path / "a.zarr", compression)
    stored = np.stack([found["observations"]["camera"] for found in data])
    assert 30 < videos.psnr(stored, np.stack([episode(k)["observations"]["camera"] for k in range(3)])) < 60
    assert data.fields["actions"].compression == "raw"
    batch = rs.Transitions(data, seed=0).sample(32)
    np.testing.assert_array_equal(batch["observations"]["camera"], stored[batch["episode_id"], batch["t"]])
    np.testing.assert_array_equal(batch["next_observations"]["camera"], stored[batch["episode_id"], batch["t"] + 1])


@pytest.mark.parametrize(
    ("shape", "dtype"), [((9, 11), "uint8"), ((9, 11, 1), "uint16"), ((9, 11, 3), "uint8"), ((9, 11, 4), "uint8")]
)
def test_png_is_lossless(shape, dtype):
    pixels = np.random.default_rng(0).integers(np.iinfo(dtype).max + 1, size=(3, *shape)).astype(dtype)
    with rs.create(None, compression={"observations": "png"}) as writer:
        writer.add_episode(observations=pixels)
        np.testing.assert_array_equal(writer.dataset()[0]["observations"], pixels, strict=True)


@pytest.mark.parametrize("compression", [rs.Video(), rs.Jpeg()], ids=str)
@pytest.mark.parametrize("channels", [0, slice(0, 1), slice(0, 3)])
def test_grey_and_odd_sizes(compression, channels):
    pixels = videos.frames(4, 33, 47)[..., channels]
    with rs.create(None, compression={"observations": compression}) as writer:
        writer.add_episode(observations=pixels)
        found = writer.dataset()[0]["observations"]
    assert found.shape == pixels.shape
    assert videos.psnr(found, pixels) > 28


def test_arrays_added_to_a_kept_field_lose_nothing(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(4, 64, 80, 3), dtype=np.uint8)
    with rs.create(tmp_path / "a.zarr") as writer:
        writer.add_episode(observations=videos.cut(videos.foreign_video("av1", videos.frames(4)), 0, 4))
    with rs.append(tmp_path / "a.zarr") as writer:
        writer.add_episode(observations=noise)
    np.testing.assert_array_equal(rs.open(tmp_path / "a.zarr")[1]["observations"], noise)
    with pytest.raises(errors.InvalidValueError, match="contradicts"):
        rs.append(tmp_path / "a.zarr", compression="video")


def test_a_lossy_choice_for_a_group_leaves_depth_and_masks_lossless():
    others = {"depth": np.ones((2, 64, 80), np.uint16), "mask": np.ones((2, 64, 80), np.uint8), "joints": np.ones(2)}
    with rs.create(None, compression={"observations": rs.Video()}) as writer:
        writer.add_episode(observations={"camera": videos.frames(2), **others})
        assert [field.compression for field in writer.dataset().fields.values()] == ["video", "zstd", "raw", "zstd"]


@pytest.mark.parametrize(
    ("compression", "rows", "cause"),
    [
        ({"observations": "video"}, np.zeros((2, 3, 64, 80), np.uint8), "channels last"),
        ({"observations": "video"}, np.zeros((2, 64, 80), np.uint16), r'uint16\[64, 80\]. Choose "zstd"'),
        ({"observations": "video"}, np.zeros((2, 64, 80, 3), np.float32), r"\]. Convert the colours to uint8"),
        ({"observations": "video"}, np.zeros((2, 3, 64, 80), np.float32), "channels last and convert the colours"),
        ({"observations": "jpeg"}, np.zeros((2, 64, 80, 4), np.uint8), r"\]. Drop the alpha channel, or"),
        ("video", np.zeros((2, 3, 64, 80), np.uint8), r"no field.*'observations' has rows of uint8\[3, 64, 80\]"),
        ("video", np.zeros((2, 64, 80, 3), np.float32), r"no field.*has rows of float32\[64, 80, 3\]"),
        ({"observations": "zstd"}, ["a", "b"], "text field"),
        ("auto", [["a", "b"], ["c", "d"]], "one string a row"),
        ("auto", ["a", None], "but also None"),
        ("auto", [1, "a"], "but also 1"),
        ("auto", ["a", "\ud800"], "Unicode"),
        ("auto", ["a", "b" * (2**20 + 1)], "1 MiB"),
        (rs.Video("av1"), np.zeros((2, 65, 81, 3), np.uint8), "even"),
    ],
)
def test_rows_that_an_encoding_cannot_hold(compression, rows, cause):
    with rs.create(None, compression=compression) as writer:
        with pytest.raises(errors.InvalidValueError, match=cause):
            writer.add_episode(observations=rows)
        assert len(writer.dataset()) == 0


def test_text_and_numbers_do_not_mix():
    with rs.create(None) as writer:
        writer.add_episode(observations=["a", "b"], actions=[1])
        for wrong in ({"observations": [1, 2], "actions": [1]}, {"observations": ["a", "b"], "actions": ["1"]}):
            with pytest.raises(errors.InvalidTypeError, match="is stored as"):
                writer.add_episode(**wrong)


def test_plain_zarr_gives_the_files_and_repeated_text_is_stored_once(tmp_path):
    data = write(tmp_path / "a.zarr", "jpeg")
    group = zarr.open_group(tmp_path / "a.zarr", mode="r")
    texts = [group["subtask=bytes"][a : a + n].tobytes().decode() for _, a, n, _ in group["subtask=index"][:]]
    assert texts == [word for k in range(3) for word in episode(k)["subtask"]]
    assert texts[5:10] == data[1]["subtask"].tolist()
    assert group["subtask=bytes"].shape[0] == len("".join(set(texts)).encode())
    _, start, size, _ = group["observations.camera=index"][7]
    picture = Image.open(io.BytesIO(group["observations.camera=bytes"][start : start + size].tobytes()))
    np.testing.assert_array_equal(picture, data[1]["observations"]["camera"][1])


def test_only_a_store_that_needs_it_has_format_2(tmp_path):
    with rs.create(tmp_path / "old.zarr") as writer:
        writer.add_episode(observations=videos.frames(2))
    with rs.create(tmp_path / "new.zarr") as writer:
        assert format_of(tmp_path / "new.zarr") == 1
        writer.add_episode(observations=["a", "b"])
    rs.create(tmp_path / "empty.zarr", compression="video").close()
    assert [format_of(tmp_path / f"{name}.zarr") for name in ("old", "new", "empty")] == [1, 2, 2]


@pytest.mark.parametrize("target", ["b.zarr", "b.zip"])
def test_writing_copying_and_verifying_decode_nothing(tmp_path, no_decoding, target):
    data = write(tmp_path / "a.zarr", "video")
    data[1:].save(tmp_path / target)
    assert rs.open(tmp_path / target).fingerprint == data[1:].fingerprint
    assert rs.verify(tmp_path / target).ok


@pytest.mark.parametrize(("limit", "value"), [("MAX_CLIP_BYTES", -1), ("MAX_CLIP_FRAMES", 1)])
def test_a_long_episode_continues_in_another_clip(monkeypatch, limit, value):
    monkeypatch.setattr(encoding, limit, value)
    with rs.create(None, compression="video") as writer:
        writer.add_episode(observations=videos.frames(3))
        data = writer.dataset()
        assert len(list(view_of(data).column("observations").read_encoded(0, 3).by_file())) == 3
        assert videos.psnr(data[0]["observations"], videos.frames(3)) > 30


def test_a_ring_frees_the_files_of_evicted_episodes(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(20, 3, 16, 16, 3), dtype=np.uint8)
    with rs.create(tmp_path / "a.zarr", compression="png", keep_episodes=3, sync=False) as writer:
        for pixels in noise:
            writer.add_episode(observations=pixels)
            np.testing.assert_array_equal(writer.dataset()[-1]["observations"], pixels)
    assert not (tmp_path / "a.zarr/observations=bytes/c.0").exists()
    np.testing.assert_array_equal([found["observations"] for found in rs.open(tmp_path / "a.zarr")], noise[-3:])
    assert rs.verify(tmp_path / "a.zarr").ok


def first_frames(data):
    return data[0]["observations"]["camera"]


@pytest.mark.parametrize("codec", ["h264", "av1"])
def test_a_forked_child_decodes_after_its_parent_did(tmp_path, codec):
    data = write(tmp_path / "a.zarr", rs.Video(codec))
    expected = first_frames(pickle.loads(pickle.dumps(data)))
    with multiprocessing.get_context("fork").Pool(1) as pool:
        np.testing.assert_array_equal(pool.apply_async(first_frames, [data]).get(60), expected)


def test_open_decoders_and_cached_tables_are_bounded(monkeypatch):
    monkeypatch.setattr(decoding, "MAX_CACHED_BYTES", 10_000)
    cameras = {f"camera{k}": videos.frames(2, 16, 16 + 2 * k) for k in range(video_decoder.MAX_IDLE_DECODERS + 4)}
    with rs.create(None, compression="video") as writer:
        writer.add_episode(observations=cameras)
        found = writer.dataset()[0]["observations"]
    assert all(videos.psnr(found[name], cameras[name]) > 20 for name in cameras)
    assert len(video_decoder._idle) == video_decoder.MAX_IDLE_DECODERS
    assert len(decoding._tables) <= 6


@pytest.mark.parametrize("compression", ["video", "jpeg", "zstd"])
def test_resizing_equals_resizing_the_decoded_frame(tmp_path, compression):
    column = view_of(write(tmp_path / "a.zarr", compression)).column("observations/camera")
    rows = np.array([[3, -1], [17, 3]])
    found = column.resized((24, 32)).take(rows)
    whole = column.take(rows).reshape(4, 64, 80, 3)
    expected = np.stack([Image.fromarray(frame).resize((32, 24), Image.Resampling.BILINEAR) for frame in whole])
    difference = np.abs(found.reshape(expected.shape).astype(int) - expected)
    assert difference.mean() <= (2 if compression == "video" else 0)
    assert not found[0, 1].any()


def test_a_picture_that_pillow_would_change_is_not_kept():
    file = io.BytesIO()
    Image.fromarray(videos.frames(1)[0]).convert("P").save(file, "PNG")
    assert pictures.describe(file.getvalue()) is None
    assert pictures.describe(pictures.encode(videos.frames(1)[0], None)) == ((64, 80, 3), np.uint8)


@pytest.mark.parametrize("other", [np.zeros((2, 3, 64, 80), np.uint8), np.zeros((2, 64, 80, 3), np.float32)])
def test_a_camera_that_a_lossy_choice_passes_over_is_named(other):
    with rs.create(None, compression="video") as writer, pytest.warns(UserWarning, match="observations/other"):
        writer.add_episode(observations={"camera": videos.frames(2), "other": other})


def test_a_subclass_of_the_settings_is_stored_as_the_settings():
    class Draft(rs.Jpeg):
        pass

    with rs.create(None, compression=Draft(quality=40)) as writer:
        writer.add_episode(observations=videos.frames(2))
        assert view_of(writer.dataset()).snapshot.root.options.compression == "jpeg:quality=40"
