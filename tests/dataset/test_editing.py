"""Edits, against the same edits on a dict of episodes."""

import pickle
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import xarray
import zarr
from distributed import Client

import replaystore as rs
from replaystore import _spaces
from replaystore.dataset import view_of
from replaystore.storage.sources.folder import Folder
from replaystore.storage.sources.zip import write_zip
from tests.edits import Model, check_transitions, contents_of
from tests.helpers import files_in
from tests.servers.static import StaticServer


def episode(k, steps=6):
    """Every third lacks its last observation."""
    t = np.arange(steps + (k % 3 != 2))
    observations = {
        "state": np.stack([t + 100.0 * k, t], 1),
        "picture": np.full((len(t), 8, 8), k + t[:, None, None], "u1"),
    }
    labels = {"terminated": k % 2 == 0, "split": "val" if k == 3 else "train", "metadata": {"k": k}}
    return {
        "observations": observations,
        "rewards": np.arange(steps) + 10.0 * k,
        "infos": {"cost": np.ones(steps)},
    } | labels


def size(found):
    return found["observations"]["state"].sum(axis=1)


EDITS = [
    lambda w: w.update([4, 0], {"task": "wipe", "k": None}, split="test"),
    lambda w: w.trim(0, 1, 5),
    lambda w: w.trim([2, 4], 2),
    lambda w: w.delete(1),
    lambda w: w.add_field("observations/size", size, fields="observations/state"),
    lambda w: w.trim(0, 1),
    lambda w: w.trim(5, 0, -1),
    lambda w: w.update(0, terminated=True),
    lambda w: w.rename_field("infos", "extra/infos"),
    lambda w: w.rename_field("observations/picture", "observations/top"),
    lambda w: w.drop_field("extra"),
    lambda w: w.add_field("infos/cost", lambda found: [f"{reward}" for reward in found["rewards"]]),
    lambda w: w.update(3, {"task": "lift"}, split="train"),
]


def filled(path, count=6, **options):
    writer = rs.create(path, sync=False, compression={"observations/picture": "png"}, **options)
    model = Model(options.get("keep_episodes"))
    for each in (writer, model):
        for k in range(count):
            each.add_episode(**episode(k))
    return writer, model


@pytest.fixture(scope="module")
def edited(tmp_path_factory):
    """A store after all those edits, and the model of each version."""
    writer, model = filled(tmp_path_factory.mktemp("edited") / "store")
    models = {writer.dataset().version: model}
    for edit in EDITS:
        edit(writer)
        model = models[writer.dataset().version] = model.after(edit)
        assert contents_of(writer.dataset()) == model.contents()
    writer.close()
    return Path(writer.path), models


def test_each_edit_is_one_version_that_stays_readable(edited):
    path, models = edited
    assert list(models) == list(range(6, 7 + len(EDITS)))
    for version, model in models.items():
        data = rs.open(path, version=version)
        assert contents_of(data) == contents_of(pickle.loads(pickle.dumps(data[:]))) == model.contents()
        check_transitions(rs.Transitions(data, fields=list(data.fields)), model)
        assert data.stored_stats("train")["rewards"] == data.split("train").stats("rewards")["rewards"]
        assert data.refresh().fingerprint == rs.open(path).fingerprint
    assert rs.verify(path).ok


@pytest.mark.parametrize("target", ["copy", "copy.zip"])
def test_a_copy_has_the_same_fingerprint_and_no_history(target, edited, tmp_path):
    path, models = edited
    fingerprints = {rs.open(path, version=version).fingerprint for version in models}
    assert len(fingerprints) == len(models)
    data = rs.open(path)
    data.save(tmp_path / target)
    copy = rs.open(tmp_path / target)
    assert (copy.fingerprint, copy.stored_stats(), contents_of(copy)) == (
        data.fingerprint,
        data.stored_stats(),
        contents_of(data),
    )
    assert view_of(copy).edits == (0, 0, 0)


def test_a_zip_and_a_url_of_the_files_have_the_edits(edited, tmp_path, monkeypatch):
    path, models = edited
    monkeypatch.setenv("REPLAYSTORE_CACHE", str(tmp_path / "cache"))
    write_zip(path, str(tmp_path / "store.zip"))
    with StaticServer(path.parent) as server:
        for address in (tmp_path / "store.zip", f"{server.url}/store"):
            for version in (9, max(models)):
                assert contents_of(rs.open(address, version=version)) == models[version].contents()
            assert rs.verify(address).ok


def test_xarray_follows_edits_and_still_opens_the_arrays_as_written(edited, tmp_path):
    path, models = edited
    rewards = [rows["rewards"] for rows in models[max(models)].rows.values()]
    lazy = rs.open(path).to_xarray()
    assert lazy["rewards"].values.tolist() == np.concatenate(rewards).tolist()
    assert lazy["t"].values.tolist() == [t for rows in rewards for t in range(len(rows))]
    with rs.append(shutil.copytree(path, tmp_path / "store"), sync=False) as writer:
        writer.add_episode(**writer.dataset()[0])
    written = xarray.open_zarr(tmp_path / "store", chunks=None)
    assert written.sizes["step"] == 36 + 3 and "infos.cost" not in written
    assert written["observations.picture=index"].attrs["name"] == "observations/top"
    assert written["observations.size"].values[:14].tolist() == [0, 2, 4, 6, 8, 10, 0] + [0] * 7


def test_a_store_of_format_1_is_migrated_by_its_first_edit(tmp_path):
    for k, edit in enumerate(
        [
            lambda w: w.update(21, {"a": 1}),
            lambda w: w.trim(22, 1, 3),
            lambda w: w.drop_field("state"),
            lambda w: w.rename_field("state", "hidden"),
            lambda w: w.add_field("twice", lambda found: 2 * found["rewards"]),
        ]
    ):
        path = shutil.copytree(Path(__file__).parents[1] / "format_1.zarr", tmp_path / str(k))
        before, old = files_in(path), rs.open(path)
        with rs.append(path, sync=False) as writer:
            writer.update(21, split=old.select([21])[0]["split"])  # changes nothing
            assert files_in(path) == before
            edit(writer)
        after = files_in(path)
        assert zarr.open_group(path, mode="r").attrs["replaystore"]["format"] == 2
        assert all(after[key] == data for key, data in before.items() if "/c." in key)
        assert rs.open(path, version=42).fingerprint == old.fingerprint != rs.open(path).fingerprint
        assert rs.verify(path).ok


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda w: w.update([0, 9], split="new"), "no episode with id 9"),
        (lambda w: w.update(1, split="new"), "id 1 here. It may be deleted"),
        (lambda w: w.update(0), "needs something to change"),
        (lambda w: w.update(0, {"a": object()}), "must be JSON"),
        (lambda w: w.update(0, terminated=1.5), "terminated"),
        (lambda w: w.update("0", split="a"), "whole numbers"),
        (lambda w: w.trim(0, 2, 2), "Keep at least one"),
        (lambda w: w.trim([3, 0], 0, 4), "Episode 0 has 3 steps"),
        (lambda w: w.trim(0, -4), "Episode 0 has 3 steps"),
        (lambda w: w.trim(0, 0.5), "whole number"),
        (lambda w: w.drop_field("nothing"), "no field 'nothing'"),
        (lambda w: w.drop_field("observations"), "needs observations"),
        (lambda w: w.rename_field("rewards", "infos/cost"), "already has a field"),
        (lambda w: w.rename_field("rewards", "observations/r"), "cannot be a step field"),
        (lambda w: w.rename_field("rewards", "infos"), "both an array and the group"),
        (lambda w: w.rename_field("rewards", "weights"), "a key that batches"),
        (lambda w: w.rename_field("rewards", None), "must be text"),
        (lambda w: w.add_field("rewards", size), "already has a field"),
        (lambda w: w.add_field("x", size, fields=["nothing"]), "no field 'nothing'"),
        (
            lambda w: w.add_field("x", lambda found: np.ones(3)),
            r"In episode \d: 'x' needs a row for each of \d steps, not 3",
        ),
        (lambda w: w.add_field("x", lambda found: None), "one array for each episode"),
        (
            lambda w: w.add_field("x", lambda e: np.ones((len(e["rewards"]),) * 2)),
            r"episode \d: Rows of 'x' have shape",
        ),
        (
            lambda w: w.add_field(
                "x", lambda e: e["rewards"] / 3 if e["metadata"]["k"] == 5 else e["rewards"].astype(int)
            ),
            "without loss",
        ),
        (lambda w: w.add_field("x", np.ones(5)), "22 steps or 26 states"),
        (lambda w: w.add_field("x", {0: np.ones(3)}), "No rows were given for episode 2"),
        (lambda w: w.add_field("x", {1: np.ones(3)}), "no episode 1"),
        (lambda w: w.add_field("x", size, compression=rs.Video()), "video holds pictures"),
    ],
)
def test_a_refusal_names_the_cause_and_changes_nothing(edit, message, edited):
    before = files_in(edited[0]), sorted(edited[0].iterdir())
    with rs.append(edited[0], sync=False) as writer, pytest.raises(rs.ReplayStoreError, match=message):
        edit(writer)
    assert (files_in(edited[0]), sorted(edited[0].iterdir())) == before


def test_ids_that_do_not_rise_are_found(edited, tmp_path):
    rs.open(edited[0]).select([4, 0, 5, 3]).save(tmp_path / "copy")
    writer = rs.append(tmp_path / "copy", sync=False)
    writer.update([3, 4], split="new")
    assert writer.dataset().split("new").ids.tolist() == [4, 3]
    with pytest.raises(rs.ReplayStoreError, match="no episode with id 2"):
        writer.update([0, 2], split="new")


def test_rows_can_be_given_as_one_array_or_by_id():
    writer, _ = filled(None, 3)
    writer.trim(0, 4)
    writer.add_field("step", np.arange(14))
    writer.add_field("hidden", np.arange(16))
    writer.add_field("by_id", {2: np.zeros(6), 0: np.ones(2), 1: np.ones(6)})
    data = writer.dataset()
    assert [data.fields[name].kind for name in ("step", "hidden", "by_id")] == ["step", "state", "step"]
    assert (data[1]["step"].tolist(), data[2]["hidden"].tolist()) == (list(range(2, 8)), list(range(10, 16)))
    assert [found["by_id"].sum() for found in data] == [2, 6, 0]


def test_a_function_gets_only_its_fields_and_its_error_names_the_episode():
    writer, _ = filled(None, 3)
    writer.add_field("keys", lambda found: [",".join(found)] * 6, fields=["infos"])
    assert writer.dataset()[0]["keys"][0] == "infos,terminated,resumed,split,metadata"
    with pytest.raises(ZeroDivisionError) as caught:
        writer.add_field("x", lambda found: [1 / (found["metadata"]["k"] - 1)] * 6)
    assert "id 1" in caught.value.__notes__[0]
    assert not list(Path(writer.path).glob(".*"))


@pytest.mark.parametrize(("keep", "more"), [(None, 2), (6, 2), (6, 9)])
def test_other_writers_go_on_while_a_field_is_added(keep, more, tmp_path):
    writer, model = filled(tmp_path / "store", keep_episodes=keep)
    once = threading.Lock()

    def meanwhile(other):
        other.trim(4, 1, 4)
        other.delete(5)
        other.rename_field("infos/cost", "cost")
        for k in range(6, 6 + more):
            other.add_episode(**{key: value for key, value in episode(k).items() if key != "infos"}, cost=np.ones(6))
        other.trim(5 + more, 2)

    def function(found):
        if found["metadata"]["k"] == 3 and once.acquire(blocking=False):
            with rs.append(writer.path, sync=False) as other:
                meanwhile(other)
        return size(found)

    writer.add_field("observations/size", function, fields="observations/state")
    meanwhile(model)
    model.add_field("observations/size", size)
    assert contents_of(rs.open(writer.path)) == model.contents()
    assert rs.verify(writer.path).ok


def test_a_field_is_added_although_another_writer_never_pauses(tmp_path, monkeypatch):
    writer, _ = filled(tmp_path / "store", 1)
    other = rs.append(writer.path, sync=False)
    monkeypatch.setattr("replaystore.storage.new_field.NewField.sync", lambda self: other.add_episode(**episode(0)))
    rs.append(writer.path).add_field("size", size)
    assert [len(found["size"]) for found in writer.dataset()] == [7] * 9


def test_a_field_whose_input_is_dropped_meanwhile_is_refused(tmp_path, monkeypatch):
    writer, _ = filled(tmp_path / "store", 1)

    def meanwhile(self):
        writer.add_episode(**episode(1))
        writer.drop_field("infos")

    monkeypatch.setattr("replaystore.storage.new_field.NewField.sync", meanwhile)
    with pytest.raises(rs.ReplayStoreError, match="renamed or dropped 'infos/cost' while"):
        rs.append(writer.path).add_field("size", size)


def test_the_next_writer_clears_what_a_killed_one_was_adding(tmp_path):
    writer, _ = filled(tmp_path / "store", 2)
    before = sorted(Path(writer.path).iterdir())
    code = (
        "import dask, os, sys, replaystore as rs; dask.config.set(scheduler='sync'); rs.append(sys.argv[1]).add_field("
        "'x', lambda e: os.kill(os.getpid(), 9) if e['metadata']['k'] else e['rewards'], fields='rewards')"
    )
    assert subprocess.run([sys.executable, "-c", code, writer.path]).returncode == -9
    assert len(list(Path(writer.path).glob(".adding-*"))) == 1
    rs.append(writer.path)
    assert sorted(Path(writer.path).iterdir()) == before


def test_a_field_is_made_on_a_cluster(tmp_path):
    writer, model = filled(tmp_path / "store", 3)
    with Client(processes=False, n_workers=1, threads_per_worker=2, dashboard_address=None):
        for each in (writer, model):
            each.add_field("half", lambda found: found["observations"]["picture"] // 2, compression="png")
    assert contents_of(writer.dataset()) == model.contents()


def test_video_is_added_and_trimmed_without_being_coded_twice(tmp_path):
    writer, _ = filled(tmp_path / "store", 3)
    writer.trim(1, 2, 5)

    def film(found):
        return np.broadcast_to(8 * found["observations"]["picture"][:, :1, :1, None], (len(size(found)), 16, 16, 3))

    writer.add_field("observations/film", film, compression=rs.Video(crf=1))
    whole = [found["observations"]["film"] for found in writer.dataset()]
    assert all(
        np.abs(frames - film(found).astype(int)).max() < 4
        for frames, found in zip(whole, writer.dataset(), strict=True)
    )
    writer.trim([0, 1, 2], 1)
    writer.rename_field("observations/film", "observations/camera")
    data = writer.dataset()
    data.save(tmp_path / "copy")
    assert rs.open(tmp_path / "copy").fingerprint == data.fingerprint
    for frames, found in zip(whole, rs.open(tmp_path / "copy"), strict=True):
        assert np.array_equal(found["observations"]["camera"], frames[1:])
    assert view_of(data).options.lossy_settings(data.fields["observations/camera"]) == rs.Video(crf=1)
    assert rs.verify(writer.path).ok


def test_another_writer_is_told_of_a_field_edit_and_a_recorder_loses_nothing(tmp_path):
    writer = rs.create(tmp_path / "store", sync=False)
    writer.add_episode(observations=[0.0, 1.0], actions=[1], rewards=[1.0])
    others = [rs.append(writer.path, sync=False) for _ in range(4)]
    recorder = rs.Recorder(others[0])
    recorder.reset(5.0)
    writer.add_field("cost", lambda found: found["rewards"])
    with pytest.raises(rs.ReplayStoreError, match=r"before version 2, which added the field 'cost'.*not lost"):
        recorder.step(1, 2.0, 6.0, terminated=True)
    [backup] = tmp_path.glob("store.refused-*")
    assert rs.open(backup)[0]["observations"].tolist() == [5, 6]
    old = {"observations": [0.0, 1.0], "actions": [1], "rewards": [1.0]}
    with pytest.raises(rs.ReplayStoreError, match="before version 2"):
        others[1].add_episodes([old])
    assert others[2].add_episode(**old, cost=[3.0]) == 1
    assert others[3].add_episodes([old | {"cost": [4.0]}]) == [2]
    assert [found["cost"].tolist() for found in writer.dataset()] == [[1], [3], [4]]


def test_options_names_spaces_and_statistics_follow_a_field(tmp_path):
    box = gymnasium.spaces.Box(-1, 1, (2,))
    space = _spaces.to_json(gymnasium.spaces.Dict({"a": box, "b": box}))
    names = {"observations/a": ["x", "y"], "observations/b": ["u", "v"]}
    attrs = {"column_names": names, "env": {"observation_space": space}}
    writer = rs.create(tmp_path / "store", sync=False, dtypes={"observations": "float32"}, attrs=attrs, val_fraction=0)
    writer.add_episode(observations={"a": np.zeros((3, 2)), "b": np.ones((3, 2))})
    writer.save_stats("saved", before := writer.dataset().stats())
    writer.rename_field("observations/a", "observations/arm/a")
    writer.drop_field("observations/b")
    writer.add_field("observations/b", lambda found: np.arange(3))
    writer.add_episode(observations={"arm": {"a": np.full((2, 2), 0.1)}, "b": [1, 2]})  # still rounded to float32
    writer.save_stats("later", writer.dataset().stats())
    data = writer.dataset()
    assert data.attrs["column_names"] == {"observations/arm/a": ["x", "y"]}
    new_space = _spaces.from_json(data.attrs["env"]["observation_space"])
    assert (new_space["arm"]["a"], new_space["b"].dtype, len(new_space)) == (box, np.int64, 2)
    data.save(tmp_path / "copy")
    for each in (data, rs.open(tmp_path / "copy")):
        assert dict(each.stored_stats("saved")) == {"observations/arm/a": before["observations/a"]}
        assert each.stored_stats() == each.stored_stats("later") == data.stats()
    old = rs.open(writer.path, version=2)
    assert (old.attrs, old.stored_stats("saved"), view_of(old).statistics_names) == (attrs, before, ["saved"])


def test_a_path_sets_the_metadata_that_it_reads():
    writer = rs.create(None)
    for metadata in ({"arm": {"side": "left", "joints": 7}}, {"arm/side": "left"}, {}, {"arm": 2}):
        writer.add_episode(observations=[0, 1], metadata=metadata)
    with pytest.raises(ValueError, match="has 2 under 'arm'"):
        writer.update(range(4), {"arm/side": "none"})
    writer.update(range(3), {"arm/side": "right"})
    writer.update(2, {"/topic": 1})
    table = writer.dataset().table("arm/side")
    assert table["arm/side"].tolist()[:3] == ["right"] * 3
    assert table["metadata"].tolist() == [
        {"arm": {"side": "right", "joints": 7}},
        {"arm/side": "right"},
        {"arm": {"side": "right"}, "/topic": 1},
        {"arm": 2},
    ]


def test_renaming_the_field_of_times_is_a_warning():
    writer = rs.create(None, attrs={"time_field": "time"})
    writer.add_episode(observations=[0, 1], time=[0.0, 0.5])
    with pytest.warns(UserWarning, match="no longer get a dt"):
        writer.rename_field("time", "clock")
    writer.update_attrs({"time_field": "clock"})
    assert rs.Transitions(writer.dataset()).take([0])["dt"].tolist() == [0.5]


def test_a_space_that_cannot_follow_is_left_out_with_a_warning():
    space = _spaces.to_json(gymnasium.spaces.Tuple([gymnasium.spaces.Discrete(2)] * 2))
    writer = rs.create(None, attrs={"env": {"id": "a", "observation_space": space}})
    writer.add_episode(observations={"0": [0, 1], "1": [1, 0]})
    with pytest.warns(UserWarning, match="no longer has observation_space"):
        writer.drop_field("observations/0")
    assert writer.dataset().attrs == {"env": {"id": "a"}}


def test_a_sampler_changes_only_when_it_is_refreshed():
    writer, model = filled(None)
    sampler = rs.Prioritized(rs.Transitions(writer.dataset().split("train"), metadata="k", seed=0), alpha=1)
    everything = sampler.take(range(len(sampler)))
    sampler.update(everything, np.where(everything["episode_id"] == 4, 2.0, 0.0))
    edits = [lambda w: w.trim(1, 3), lambda w: w.update(4, {"k": 40}), lambda w: w.update(0, split="val")]
    for edit in edits:
        edit(writer)
    model.delete(3)
    check_transitions(sampler, model)
    sampler.refresh()
    for edit in edits:
        edit(model)
    model.delete(0)
    check_transitions(sampler, model)
    batch = sampler.sample(64)  # the trimmed episode's items count as new
    assert set(zip(batch["episode_id"].tolist(), batch["metadata"]["k"].tolist(), strict=True)) == {(1, 1), (4, 40)}
    writer.rename_field("infos/cost", "cost")
    with pytest.raises(rs.ReplayStoreError, match="reads 'infos/cost', which has since been renamed"):
        sampler.refresh()
    check_transitions(sampler, model)


def test_an_edit_reads_nothing_in_proportion_to_the_store(tmp_path, monkeypatch):
    with rs.create(tmp_path / "store", sync=False) as writer:
        writer.add_episodes({"observations": np.ones((3, 50)), "rewards": [k, 0]} for k in range(2000))
        writer.update(range(2000), {"seen": True})
    read = []
    real = Folder.read_into
    monkeypatch.setattr(Folder, "read_into", lambda *call: (read.append((call[1], call[3].nbytes)), real(*call))[1])
    with rs.append(tmp_path / "store", sync=False) as writer:
        writer.update(7, {"task": "wipe"}, terminated=True)
        writer.rename_field("rewards", "scores")
    assert rs.open(writer.path).stored_stats()["scores"].max == 1999
    assert sum(count for key, count in read if not key.startswith("_")) < 300_000  # of 2.4 MB: no statistics were taken
    writer = rs.append(writer.path, sync=False)
    read.clear()
    writer.trim(7, 1)
    writer.update(1000, split="test")
    assert sum(count for _, count in read) < 150_000


def test_a_live_sampler_follows_edits_and_evicts_as_the_ring_does():
    writer = rs.create(None, keep_steps=12, val_fraction=0)
    recorder = rs.Recorder(writer, num_envs=1)
    sampler = rs.Transitions(recorder.live(), seed=0)

    def record(k, steps):
        recorder.reset(np.array([10.0 * k]))
        for t in range(1, steps + 1):
            recorder.step(np.ones(1), np.ones(1), np.array([10.0 * k + t]), terminated=np.array([t == steps]))
        recorder.flush()
        return sampler.take(range(len(sampler)))["observations"].tolist()

    assert record(0, 8) == list(range(8))
    writer.trim(0, 6)
    assert record(1, 2) == [6, 7, 10, 11]
    assert record(2, 3) == [10, 11, 20, 21, 22]
    assert writer.dataset().lengths.tolist() == [2, 3]


def test_concat_merge_and_transform_read_the_edits(edited, tmp_path):
    path, models = edited
    model = models[max(models)]
    with rs.append(shutil.copytree(path, tmp_path / "a"), sync=False) as writer:
        writer.dataset()[:2].save(tmp_path / "b")
        both = rs.concat([tmp_path / "a", tmp_path / "b"])
        writer.trim(3, 4)
    both = both.refresh()
    expected = [*model.after(lambda each: each.trim(3, 4)).contents().values(), *list(model.contents().values())[:2]]
    assert list(contents_of(both).values()) == expected
    assert list(contents_of(rs.transform(both, dict, tmp_path / "same")).values()) == expected
    merged = rs.merge([tmp_path / "a"], tmp_path / "merged")
    assert [rows for rows, _ in contents_of(merged).values()] == [rows for rows, _ in expected[:-2]]


def test_rewards_are_replaced_only_by_float64():
    with rs.create(None) as writer:
        writer.add_episode(observations=np.zeros(3), shaped=np.float32([1, 2]))
        with pytest.raises(rs.ReplayStoreError, match="stored as float64, not float32"):
            writer.rename_field("shaped", "rewards")
        writer.add_field("rewards", lambda episode: episode["shaped"])
        assert writer.dataset().table()["return"].tolist() == [3]
