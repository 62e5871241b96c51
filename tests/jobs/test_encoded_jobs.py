"""`transform` and `merge` with video, pictures and text."""

import copy
import json
import pickle
import sys
from functools import partial

import numpy as np
import pytest

import replaystore as rs
from replaystore.dataset import view_of
from replaystore.jobs import lazy_pictures
from tests.storage.media import stored, videos
from tests.storage.media.stored import TOP, WRIST


@pytest.fixture(scope="module", params=[False, True], ids=["whole", "lacks last"])
def data(tmp_path_factory, request):
    attrs = {"fps": 12, "column_names": {"observations/arm": ["x", "y"], "subtask": ["subtask"]}}
    return stored.store(tmp_path_factory.mktemp("jobs") / "old", lacks_last=request.param, attrs=attrs)


@pytest.fixture
def lazy(monkeypatch):
    """Another test may have imported JAX."""
    monkeypatch.setattr(lazy_pictures, "_TREE_LIBRARIES", ())


def test_cameras_that_are_not_read_are_moved_without_decoding(data, tmp_path, lazy):
    def change(episode):
        observations = episode["observations"].copy() | {"arm": episode["observations"]["arm"] * 2}
        del observations["wrist"]
        return {**episode, "observations": observations, "subtask": np.strings.upper(episode["subtask"])}

    with stored.decoded_frames() as shapes:
        new = rs.transform(data, change, tmp_path / "new")
    assert not shapes
    assert stored.files(new, TOP) == stored.files(data, TOP)
    assert WRIST not in new.fields
    assert new[1]["subtask"][-1] == "GRASP № 1"
    assert new.attrs == data.attrs


def test_every_way_to_read_a_camera_gives_an_array(lazy):
    pixels = videos.frames(3, 16, 16)
    rows = videos.cut(videos.foreign_video("h264 in BT.709", pixels), 0, 3)
    ways = [
        *(dict, copy.copy, copy.deepcopy, lambda d: pickle.loads(pickle.dumps(d))),
        *(lambda d: {**d}, lambda d: {} | d, lambda d: d | {}, lambda d: {} | (d | d), lambda d: type(d)(d)),
        *(lambda d: dict(d.items()), lambda d: dict(zip(d, d.values(), strict=True)), lambda d: dict([d.popitem()])),
        *(lambda d: {"top": d.get("top")}, lambda d: {"top": d.pop("top")}, lambda d: {"top": d.setdefault("top")}),
    ]
    listed = json.loads(json.dumps(lazy_pictures.LazyEpisode({"top": rows}).given, default=np.ndarray.tolist))
    np.testing.assert_array_equal(listed["top"], np.asarray(rows))
    for way in ways:
        found = way(lazy_pictures.LazyEpisode({"top": rows}).given)["top"]
        assert type(found) is np.ndarray
        np.testing.assert_array_equal(found, np.asarray(rows))


def test_slices_in_time_keep_their_frames_through_a_tree_map(data, tmp_path):
    jax = pytest.importorskip("jax")

    def trim(episode):
        episode = jax.tree.map(lambda x: x[4:].copy() if isinstance(x, np.ndarray) else x, episode)
        episode["observations"]["front"] = episode["observations"].pop("top")
        return episode

    new = rs.transform(data, trim, tmp_path / "new")
    np.testing.assert_array_equal(new[2]["observations"]["front"], data[2]["observations"]["top"][4:])
    np.testing.assert_array_equal(new[2]["observations"]["wrist"], data[2]["observations"]["wrist"][4:])
    assert len(stored.files(new, "observations/front")[2]) < len(stored.files(data, TOP)[2])
    assert stored.files(new, WRIST)[0].startswith(b"\xff\xd8")


@pytest.mark.parametrize("strict", [False, True])
def test_a_tree_library_that_the_function_imports_gets_plain_dicts(data, tmp_path, monkeypatch, strict):
    monkeypatch.setattr(lazy_pictures, "_TREE_LIBRARIES", ("late_trees",))

    def blank(episode):
        sys.modules["late_trees"] = sys
        episode["actions"] += 1
        if type(episode["observations"]) is dict:
            episode["observations"]["top"][:] = 0
        elif strict:
            raise TypeError("A leaf must be an array.")
        return episode

    try:
        new = rs.transform(data, blank, tmp_path / "new")
    finally:
        del sys.modules["late_trees"]
    np.testing.assert_equal([episode["actions"] for episode in new], [episode["actions"] + 1 for episode in data])
    assert not any(episode["observations"]["top"].any() for episode in new)


def test_metadata_that_is_changed_in_place_is_inherited(data, tmp_path):
    def label(episode):
        episode["metadata"]["seen"] = True
        return {"observations": episode["observations"], "actions": episode["actions"]}

    assert [episode["metadata"] for episode in rs.transform(data, label, tmp_path / "new")] == [{"seen": True}] * 3


def test_runs_of_video_are_told_apart_by_their_floats_or_else_refused(tmp_path, lazy):
    runs = [stored.episode(k)["observations"] | {"task": np.array(["lift"] * 9)} for k in range(4)]
    with rs.create(tmp_path / "old", compression=stored.LOSSY, sync=False) as writer:
        for start in (0, 4):
            for run in runs:
                piece = {name: rows[start : start + 5] for name, rows in run.items()}
                writer.add_episode(observations=piece, resumed=start > 0)

    def resplit(change, episode, episode_id):
        split = f"run{episode_id}" if episode_id < 4 else None
        return {"observations": change(episode["observations"], episode_id), "split": split}

    def splits(name, change):
        new = rs.transform(rs.open(tmp_path / "old"), partial(resplit, change), tmp_path / name, with_id=True)
        return new.table()["split"].tolist()

    expected = [f"run{k}" for k in range(4)] * 2
    assert splits("kept", lambda seen, k: seen) == expected
    assert splits("some changed", lambda seen, k: seen | {"top": seen["top"] // 2} if k < 4 else seen) == expected
    assert splits("features", lambda seen, k: {"arm": seen["arm"], "row": seen["top"][:, 0, :, 0] / 255}) == expected
    with pytest.raises(rs.errors.InvalidValueError, match=r"episode 4.*Give the episode a split"):
        splits("no floats", lambda seen, k: {"top": seen["top"], "task": seen["task"]})


@pytest.mark.parametrize("changed", [0, 2])
def test_frames_changed_in_place_are_coded_without_loss(data, tmp_path, lazy, changed):
    def mark(episode, episode_id):
        for name in ("top", "wrist"):
            episode["observations"][name][3, 1, 1, 0] ^= episode_id == changed
        return episode

    new = rs.transform(data, mark, tmp_path / "new", with_id=True, compression={"actions": "zstd"})
    np.testing.assert_equal(list(new), [mark(episode, k) for k, episode in enumerate(data)])
    assert stored.files(new, TOP)[1] == stored.files(data, TOP)[1]
    assert stored.rate_of(stored.files(new, TOP)[changed]) == 12


def test_a_transform_codes_anew_what_its_compression_covers(data, tmp_path, lazy):
    new = rs.transform(data, dict, tmp_path / "new", compression={TOP: rs.Video(crf=45)})
    assert len(stored.files(new, TOP)[0]) < len(stored.files(data, TOP)[0])
    assert stored.files(new, WRIST) == stored.files(data, WRIST)


@pytest.mark.parametrize("lacks_last", [False, True])
def test_damage_is_not_moved_into_a_sound_store(tmp_path, lazy, lacks_last):
    stored.damage(tmp_path / "old", stored.store(tmp_path / "old", lacks_last=lacks_last), TOP)
    with pytest.raises(rs.errors.DamagedStoreError, match="episode 1"):
        rs.transform(rs.open(tmp_path / "old"), dict, tmp_path / "new")
    with pytest.raises(rs.errors.DamagedStoreError, match="episode 1"):
        rs.merge([tmp_path / "old"], tmp_path / "new")


def test_a_merge_of_different_encodings_loses_nothing_and_keeps_the_video(data, tmp_path):
    others = [
        stored.store(tmp_path / "plain", "auto", first=3, attrs=data.attrs, sync=False),
        stored.store(tmp_path / "swapped", {TOP: "jpeg", WRIST: "video"}, first=6, attrs=data.attrs, sync=False),
    ]
    sources = [others[0], data, others[1]]
    with stored.decoded_frames() as shapes:
        new = rs.merge(sources, tmp_path / "new")
    assert not shapes
    assert stored.files(new[3:], TOP) == stored.files(data, TOP) + stored.files(others[1], TOP)
    for found, expected in zip(new, (episode for source in sources for episode in source), strict=True):
        np.testing.assert_equal(found | {"metadata": {}}, expected)
    assert view_of(new).options.compression == "auto"


def test_a_merge_finds_duplicate_clips_and_keeps_settings_that_all_share(data, tmp_path):
    with pytest.warns(UserWarning, match="2 episodes repeat"):
        new = rs.merge([data, data[1:]], tmp_path / "new", duplicates="drop")
    assert stored.files(new, TOP) == stored.files(data, TOP)
    assert view_of(new).options.compression == view_of(data).options.compression


def test_text_is_not_suspected_of_holding_task_numbers(tmp_path):
    for task in ("pour", "stir"):
        with rs.create(tmp_path / task, sync=False) as writer:
            writer.add_episode(observations=[0, 1], task_index=[0], subtask=[task], metadata={"task": task})
    with pytest.warns(UserWarning, match=r'renumbered.*\["sources"\]\.$'):
        new = rs.merge([tmp_path / "pour", tmp_path / "stir"], tmp_path / "new")
    assert [(episode["task_index"][0], episode["subtask"][0]) for episode in new] == [(0, "pour"), (1, "stir")]
