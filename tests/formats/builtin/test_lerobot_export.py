"""Exports to LeRobot, as `convert` and PyAV read them. tests/lerobot/check.py has LeRobot itself read them."""

import json

import av
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import replaystore as rs
from replaystore.cli import main
from replaystore.dataset import view_of
from replaystore.formats.builtin.lerobot import layouts, statistics, writer
from replaystore.formats.builtin.lerobot.features import Feature
from replaystore.storage.media import encoding
from tests.lerobot import stores
from tests.lerobot.check import steps_of
from tests.storage.media.videos import FOREIGN, decode_from_start, frames

FORMATS = ["lerobot", "lerobot-v2.1"]
TOP = "observation.images.top"


@pytest.fixture(scope="module")
def robot():
    return stores.robot()


def meta(folder, name="info"):
    return json.loads((folder / f"meta/{name}.json").read_text())


def rows_of(folder):
    return pd.concat(map(pd.read_parquet, sorted(folder.glob("data/*/*.parquet"))), ignore_index=True)


def tasks_of(folder):
    if (folder / "meta/tasks.parquet").exists():
        tasks = pd.read_parquet(folder / "meta/tasks.parquet").index
    else:
        tasks = pd.read_json(folder / "meta/tasks.jsonl", lines=True, dtype=False)["task"]
    return [tasks[index] for index in rows_of(folder)["task_index"]]


def frames_of(folder):
    """The camera's frame for each row, found as LeRobot's documentation says, in files decoded from their start."""
    info = meta(folder)
    if info["codebase_version"] == "v2.1":
        lengths = pd.read_json(folder / "meta/episodes.jsonl", lines=True)["length"]
        videos = zip(sorted(folder.glob("videos/*/*/*.mp4")), lengths, strict=True)
        return np.concatenate([decode_from_start(path.read_bytes())[:length] for path, length in videos])
    found = []
    for entry in pd.read_parquet(folder / "meta/episodes/chunk-000/file-000.parquet").to_dict("records"):
        numbers = {name: entry[f"videos/{TOP}/{name}"] for name in ("chunk_index", "file_index")}
        video = (folder / info["video_path"].format(video_key=TOP, **numbers)).read_bytes()
        start, stop = (round(entry[f"videos/{TOP}/{end}_timestamp"] * info["fps"]) for end in ("from", "to"))
        found.append(decode_from_start(video)[start:stop])
    return np.concatenate(found)


def packets_of(paths):
    found = []
    for path in sorted(paths):
        with av.open(path) as container:
            found += [bytes(packet) for packet in container.demux(video=0) if packet.size]
    return found


@pytest.mark.parametrize("format", FORMATS)
def test_round_trip(tmp_path, convert, robot, format):
    done = rs.export(robot, tmp_path / "first", format=format)
    for word in ("last action (3 episodes)", "metadata: 'seed'", "split"):
        assert word in " ".join(done.left_out)
    assert tasks_of(tmp_path / "first") == steps_of(robot, "task").tolist()
    back = convert(tmp_path / "first")
    rs.export(back, tmp_path / "second", format=format)
    assert meta(tmp_path / "second") == meta(tmp_path / "first")
    assert meta(tmp_path / "second")["robot_type"] == "arm"
    assert tasks_of(tmp_path / "second") == tasks_of(tmp_path / "first")
    for data in (back, convert(tmp_path / "second")):
        for path in robot.fields.keys() - {"task"}:
            np.testing.assert_array_equal(steps_of(data, path), steps_of(robot, path), path)
        assert data.table()["terminated"].tolist() == [False, True, False]
        assert (data.attrs["fps"], data.attrs["column_names"]) == (20, stores.ATTRS["column_names"])


def test_jpeg_files_are_the_stored_ones(tmp_path, robot):
    rs.export(robot, tmp_path / "a", format="lerobot")
    stored = view_of(robot).column("observations/images/wrist").read_encoded(0, 5)
    exported = rows_of(tmp_path / "a")["observation.images.wrist"][:5]
    assert [cell["bytes"] for cell in exported] == [stored.file(row) for row in range(5)]


@pytest.mark.parametrize("kind", FOREIGN)
def test_episodes_cut_from_a_foreign_video(tmp_path, convert, kind):
    data = stores.foreign([kind])
    expected = steps_of(data, "observations/images/top")
    for format in FORMATS:
        done = rs.export(data, tmp_path / format, format=format)
        assert ("coded again" in " ".join(done.changed)) == (format == "lerobot-v2.1")
        np.testing.assert_array_equal(frames_of(tmp_path / format), expected)
    np.testing.assert_array_equal(steps_of(convert(tmp_path / "lerobot"), "observations/images/top"), expected)
    assert len(list(tmp_path.glob("lerobot/videos/*/*/*.mp4"))) <= (5 if kind == "hevc" else 2)


def test_episodes_that_differ_in_codec_get_files_of_their_own(tmp_path):
    data = stores.foreign(["av1", "h264 with B-frames", "h264 in BT.709"], [(0, 12), (12, 24)])
    done = rs.export(data, tmp_path / "a", format="lerobot")
    np.testing.assert_array_equal(frames_of(tmp_path / "a"), steps_of(data, "observations/images/top"))
    assert len(list(tmp_path.glob("a/videos/*/*/*.mp4"))) == 3
    assert "'av1 yuv420p', 'h264 yuv420p'" in " ".join(done.changed)


@pytest.mark.parametrize("format", FORMATS)
def test_rows_that_are_not_one_clip(tmp_path, monkeypatch, format):
    clip = next(view_of(stores.foreign(["av1"], [(0, 9)])).stored_episodes())[0].blocks["observations/images/top"]
    monkeypatch.setattr(encoding, "MAX_CLIP_BYTES", -1)  # a clip for each frame
    with rs.create(None) as new:
        new.add_episode(observations={"top": next(clip)[np.array([0, 1, 1, 5])]}, actions=np.zeros(4))
        new.add_episode(observations={"top": frames(3, 64, 64)}, actions=np.zeros(3))
        data = new.dataset()
    done = rs.export(data, tmp_path / "a", format=format, fps=10)
    np.testing.assert_array_equal(frames_of(tmp_path / "a"), steps_of(data, "observations/top"))
    assert "not one stretch of video (1 episode)" in " ".join(done.changed)


def test_files_roll_over(tmp_path, convert, monkeypatch, robot):
    for name, value in {"DATA_FILE_MB": 0, "VIDEO_FILE_MB": 0, "CHUNK_FILES": 2, "_INDEX_ROWS": 1}.items():
        monkeypatch.setattr(layouts, name, value)
    monkeypatch.setattr(writer, "_ROW_GROUP_BYTES", 1)
    rs.export(robot, folder := tmp_path / "a", format="lerobot")
    assert (folder / "data/chunk-001/file-000.parquet").exists()
    assert rows_of(folder)["index"].tolist() == list(range(12))
    np.testing.assert_array_equal(frames_of(folder), steps_of(robot, "observations/images/top"))
    assert "another file" not in str(convert(folder).attrs["source"])


def test_statistics(tmp_path, robot):
    rs.export(robot, tmp_path / "a", format="lerobot")
    found = meta(tmp_path / "a", "stats")
    states = steps_of(robot, "observations/state").astype(float)  # without the last observations
    expected = {name: getattr(states, name)(axis=0) for name in ("min", "max", "mean", "std")}
    expected |= {f"q{q:02}": np.percentile(states, q, axis=0) for q in (1, 10, 50, 90, 99)} | {"count": [12]}
    assert found["observation.state"] == {name: pytest.approx(value) for name, value in expected.items()}
    mean = steps_of(robot, "observations/images/top").mean(axis=(0, 1, 2)) / 255
    np.testing.assert_allclose(found[TOP]["mean"], mean.reshape(3, 1, 1), atol=0.04)
    episodes = pd.read_parquet(tmp_path / "a/meta/episodes/chunk-000/file-000.parquet")
    assert episodes["stats/action/max"][1].tolist() == robot[1]["actions"].max(axis=0).tolist()


def test_quantiles_of_many_rows_come_from_an_even_sample(monkeypatch):
    monkeypatch.setattr(statistics, "_SAMPLE_VALUES", 4000)
    total = statistics.Statistics(Feature("x", "float64", (2,)))
    for block in np.split(np.arange(100_000.0), 50):
        total.add(np.column_stack([block, np.full(len(block), np.nan)]))
    found = total.to_json(100_000)
    assert (found["max"], found["q50"]) == ([99_999, 0], [pytest.approx(50_000, abs=4000), 0])


def test_episodes_of_any_length_count_evenly_in_the_quantiles(monkeypatch):
    monkeypatch.setattr(statistics, "_SAMPLE_VALUES", 4000)
    total = statistics.Statistics(feature := Feature("x", "float64"))
    for block in np.split(np.arange(100_000.0), [3000, 70_000, 73_000]):
        episode = statistics.Statistics(feature)
        episode.add(block)
        total.merge(episode)
    found = total.to_json(100_000)
    assert found["mean"] == [pytest.approx(49_999.5)]
    assert found["q10"] + found["q50"] + found["q90"] == pytest.approx([10_000, 50_000, 90_000], abs=3000)


@pytest.mark.parametrize("name", ["prompt", "infos/Task Description"])
def test_every_name_for_an_instruction_gives_the_tasks(tmp_path, convert, name):
    data = convert({"obs": [0, 1, 2], "action": [0, 1, 2], name: ["reach", "lift", "lift"]})
    rs.export(data, tmp_path / "a", format="lerobot", fps=5)
    assert tasks_of(tmp_path / "a") == ["reach", "lift", "lift"]


def test_names_and_unusual_fields(tmp_path):
    planes = np.moveaxis(frames(3, 16, 24), 3, 1)
    depth = np.random.default_rng(0).random((3, 32, 32), np.float32)
    with rs.create(None, compression={"observations/grey": "video"}) as new:
        seen = {"planes": planes, "depth": depth, "grey": frames(3, 16, 16)[..., 0]}
        new.add_episode(observations=seen, actions={"arm": [1, 2]}, timestamp=[5.0, 5.3], deep=np.ones((2, *[1] * 6)))
        done = rs.export(new.dataset(), tmp_path / "a", format="lerobot", fps=12.5)
    features = meta(tmp_path / "a")["features"]
    assert {key: (feature["dtype"], feature["shape"]) for key, feature in list(features.items())[:5]} == {
        "action.arm": ("int64", [1]),
        "observation.depth": ("float32", [32, 32]),
        "observation.images.grey": ("video", [16, 16, 3]),
        "observation.images.planes": ("image", [16, 24, 3]),
        "infos.timestamp": ("float64", [1]),
    }
    rows = rows_of(tmp_path / "a")
    assert (rows["infos.timestamp"].tolist(), rows["timestamp"][1]) == ([5.0, 5.3], np.float32(0.08))
    np.testing.assert_array_equal(np.stack(rows["observation.depth"][1]), depth[1])
    assert "'deep'" in done.left_out[0]
    assert "needs a task" in done.changed[-1]


def test_video_is_advised_only_for_pictures_that_it_can_hold(tmp_path):
    seen = {"top": frames(3, 32, 32), "depth": np.ones((3, 32, 32), np.uint16)}
    with rs.create(None) as new:
        new.add_episode(observations=seen, actions=[1, 2])
        done = rs.export(new.dataset(), tmp_path / "a", format="lerobot", fps=5)
    advised = {line.split()[0]: "For video" in line for line in done.changed if "PNG" in line}
    assert advised == {"'observations/top'": True, "'observations/depth'": False}


def test_depth_has_a_unit(tmp_path, robot):
    done = rs.export(robot, tmp_path / "a", format="lerobot")
    assert meta(tmp_path / "a")["features"]["observation.depth.top"]["info"]["depth_unit"] == "mm"
    assert "'observations/depth/top' is marked as depth in millimetres" in " ".join(done.changed)


@pytest.mark.parametrize("name", ["joints", "state"])
def test_a_state_that_policies_would_not_find_is_named(tmp_path, name):
    with rs.create(None) as new:
        new.add_episode(observations={name: np.zeros((3, 6))}, actions=[1, 2])
        done = rs.export(new.dataset(), tmp_path / "a", format="lerobot", fps=5)
    assert ("only 'observation.joints'" in " ".join(done.changed)) == (name == "joints")
    assert ("no 'observation.state'" in " ".join(done.changed)) == (name == "joints")


@pytest.mark.parametrize("compression", ["zstd", "jpeg", "video"])
def test_grey_pictures_keep_their_shape(tmp_path, convert, compression):
    grey = frames(3, 32, 32)[..., :1]
    choices = {f"observations/images/{name}": compression for name in ("axis", "flat")}
    with rs.create(None, compression=choices) as new:
        new.add_episode(observations={"images": {"axis": grey, "flat": grey[..., 0]}}, actions=np.zeros(3))
        rs.export(data := new.dataset(), tmp_path / "a", format="lerobot", fps=5)
    back = convert(tmp_path / "a")
    for name in ("axis", "flat"):
        found = back[0]["observations"]["images"][name]
        np.testing.assert_array_equal(found, data[0]["observations"]["images"][name], strict=True)


def test_annotations_follow_the_new_numbers_of_tasks(tmp_path):
    with rs.create(None) as new:
        notes = {"task": [7, 7], "validity": [1, 1]}
        new.add_episode(
            observations=[0, 1], actions=[0, 1], task_index=[7, 7], annotation=notes, metadata={"task": "a"}
        )
        done = rs.export(new.dataset(), tmp_path / "a", format="lerobot-v2.1", fps=5)
    assert rows_of(tmp_path / "a")[["task_index", "annotation.task"]].to_numpy().tolist() == [[0, 0], [0, 0]]
    assert "'annotation/validity' no longer points" in done.changed[0]


def texts_of(folder, column):
    lines = map(json.loads, (folder / "meta/tasks.jsonl").read_text().splitlines())
    tasks = {line["task_index"]: line["task"] for line in lines}
    return [tasks[number] for number in rows_of(folder)[column]]


def test_annotations_keep_their_texts_through_a_conversion_and_an_export(tmp_path, convert):
    with rs.create(None) as new:
        for task, notes in ("a", {"1": "valid", "2": "blurred"}), ("b", {"1": "blurred", "2": "valid"}):
            metadata = {"task": task, "annotations": notes}
            rows = {"task_index": [7, 7], "annotation": {"validity": [1, 2]}}
            new.add_episode(observations=[0, 1], actions=[0, 1], **rows, metadata=metadata)
        done = rs.export(new.dataset(), tmp_path / "a", format="lerobot-v2.1", fps=5)
    assert "annotation" not in " ".join(done.left_out)
    assert "'annotation/validity' has other numbers" in " ".join(done.changed)
    assert texts_of(tmp_path / "a", "annotation.validity") == ["valid", "blurred", "blurred", "valid"]
    plain = rs.export(convert(tmp_path / "a")[1:], tmp_path / "plain", format="lerobot-v2.1")
    assert rows_of(tmp_path / "plain")["annotation.validity"].tolist() == [2, 1]  # only GR00T's are numbers of tasks
    assert "'annotation/validity' no longer points" in " ".join(plain.changed)
    (tmp_path / "a/meta/modality.json").write_text("{}")
    rs.export(convert(tmp_path / "a")[1:], tmp_path / "b", format="lerobot-v2.1")
    assert texts_of(tmp_path / "b", "annotation.validity") == ["blurred", "valid"]
    assert texts_of(tmp_path / "b", "task_index") == ["b", "b"]


def test_metadata_that_only_shares_the_name_annotations_is_reported_as_lost(tmp_path):
    with rs.create(None) as new:
        metadata = {"task": "a", "annotations": ["dropped cup"]}
        new.add_episode(observations=[0, 1], actions=[0, 1], annotation={"score": [0.5, 0.7]}, metadata=metadata)
        done = rs.export(new.dataset(), tmp_path / "a", format="lerobot", fps=5)
    assert "'annotations'" in " ".join(done.left_out)


def test_the_annotations_of_a_public_dataset_keep_their_texts(tmp_path, convert, sample_files):
    data = convert(sample_files / "lerobot/v20-groot", videos=False)
    assert "modality.json" in str(data.attrs["source"])
    rs.export(data[2:], tmp_path / "a", format="lerobot-v2.1")
    assert set(texts_of(tmp_path / "a", "annotation.human.validity")) == {"valid"}


@pytest.mark.parametrize(("start", "said"), [(0, False), (3, True)])
def test_trimmed_frames_that_stay_in_a_video_are_counted(tmp_path, start, said):
    with rs.create(None, compression={"observations": rs.Video(keyframe_every=10)}) as new:
        new.add_episode(observations=frames(8, 32, 32), actions=np.zeros(8))
        new.trim(0, start, 7)
        done = rs.export(data := new.dataset(), tmp_path / "a", format="lerobot", fps=5)
    assert ("which decoding needs (3 frames)" in " ".join(done.changed)) == said
    data.save(tmp_path / "copy", compression={"observations": rs.Video(keyframe_every=10, crf=20)})
    done = rs.export(rs.open(tmp_path / "copy"), tmp_path / "b", format="lerobot", fps=5)
    assert "which decoding needs" not in " ".join(done.changed)


@pytest.mark.parametrize("cause", ["no task_index", "no task"])
def test_annotations_that_cannot_follow_are_named(tmp_path, cause):
    rest = {"metadata": {"task": "a"}} if cause == "no task_index" else {"task_index": [7, 7]}
    with rs.create(None) as new:
        new.add_episode(observations=[0, 1], actions=[0, 1], annotation={"task": [7, 7]}, **rest)
        done = rs.export(new.dataset(), tmp_path / "a", format="lerobot-v2.1", fps=5)
    assert rows_of(tmp_path / "a")[["task_index", "annotation.task"]].to_numpy().tolist() == [[0, 7], [0, 7]]
    assert "'annotation/task' no longer points" in " ".join(done.changed)
    assert "other numbers" not in " ".join(done.changed)


def test_a_task_index_that_changes_is_reported(tmp_path):
    with rs.create(None) as new:
        for index, task in [(0, "a"), (5, "b")]:
            new.add_episode(observations=[0, 1], actions=[0, 1], task_index=[index] * 2, metadata={"task": task})
        data = new.dataset()
        assert rs.export(data[:1], tmp_path / "same", format="lerobot", fps=5).changed == []
        [said] = rs.export(data, tmp_path / "a", format="lerobot", fps=5).changed
    assert rows_of(tmp_path / "a")["task_index"].tolist() == [0, 0, 1, 1]
    assert said == "'task_index' has other numbers, which follow the export's list of tasks (1 episode)."


def test_fps_is_never_guessed(tmp_path):
    data = stores.robot(store := tmp_path / "store.zarr", attrs={})
    for options, match in [({}, "Pass fps=30"), ({"fps": 0}, "fps"), ({"fps": 5, "format": "npz"}, "no place for fps")]:
        with pytest.raises(rs.ReplayStoreError, match=match):
            rs.export(data, tmp_path / "a", **{"format": "lerobot"} | options)
    command = ["export", str(store), str(tmp_path / "a"), "--format", "lerobot"]
    assert "Add --fps 30" in CliRunner().invoke(main, command).output
    assert CliRunner().invoke(main, [*command, "--fps", "15"]).exit_code == 0
    assert repr(meta(tmp_path / "a")["fps"]) == "15"


@pytest.mark.parametrize("camera", ["top", "wrist"])
@pytest.mark.parametrize("whole", [True, False])
def test_damage_is_not_exported(tmp_path, camera, whole):
    stores.robot(store := tmp_path / "store.zarr")
    [shard] = store.glob(f"observations.images.{camera}=bytes/c*")
    content = bytearray(shard.read_bytes())
    content[content.index(b"mdat" if camera == "top" else b"JFIF") + 20] ^= 1
    shard.write_bytes(content)
    data = rs.open(store)
    with pytest.raises(rs.ReplayStoreError, match="episode 0"):
        rs.export(
            data if whole else data.partition({"a": 0.5, "b": 0.5}, along="time")["a"], tmp_path / "a", format="lerobot"
        )
    assert [path.name for path in tmp_path.iterdir()] == ["store.zarr"]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("name", ["made-here-v3", "v20-groot", "v21-g1-subset"])
def test_round_trip_of_a_public_dataset(tmp_path, convert, sample_files, name, format):
    data = convert(source := sample_files / "lerobot" / name, partial=True)
    done = rs.export(data, tmp_path / "a", format=format)
    back = convert(tmp_path / "a")
    assert "coded again" not in " ".join(done.changed)
    original = packets_of(source.glob("videos/*/*/*.mp4"))
    assert packets_of(tmp_path.glob("a/videos/*/*/*.mp4")) == original
    for path in ("actions", "observations/state", *(path for path in data.fields if "images" in path)):
        rows = view_of(data).spans.starts(data.fields[path].kind) + data.lengths - 1
        rows = np.arange(data.num_steps) if path == "actions" else rows
        np.testing.assert_array_equal(view_of(back).column(path).take(rows), view_of(data).column(path).take(rows))
    assert [item["task"] for item in back.table()["metadata"]] == [item["task"] for item in data.table()["metadata"]]
    assert (back.attrs["fps"], back.attrs["column_names"]) == (data.attrs["fps"], data.attrs["column_names"])
    assert meta(tmp_path / "a")["robot_type"] == meta(source)["robot_type"]


@pytest.mark.parametrize("task", ["a", "relabelled"])
def test_an_instruction_that_the_steps_contradict_is_named(tmp_path, task):
    with rs.create(None) as new:
        new.add_episode(observations=[0, 1], actions=[0, 1], task=["a", "b"], metadata={"task": task})
        done = rs.export(new.dataset(), tmp_path / "a", format="lerobot", fps=5)
    assert ("another task" in " ".join(done.left_out)) == (task == "relabelled")


@pytest.mark.parametrize(("task", "expected"), [("a", [0, 1]), ("relabelled", [0, 0])])
def test_a_relabelled_task_replaces_those_that_the_source_numbered(tmp_path, task, expected):
    metadata = {"task": task, "tasks": {"3": "a", "4": "b"}}
    with rs.create(None) as new:
        new.add_episode(observations=[0, 1], actions=[0, 1], task_index=[3, 4], metadata=metadata)
        rs.export(new.dataset(), tmp_path / "a", format="lerobot", fps=5)
    assert rows_of(tmp_path / "a")["task_index"].tolist() == expected
