"""A store that is restored from a backup, moved or deleted under a reader."""

import pickle
import shutil

import numpy as np
import pytest

import replaystore as rs
from replaystore.errors import DamagedStoreError, StaleSnapshotError
from tests.storage.durability.episodes import shrink_shards


def add(path, *episodes, **options):
    with rs.append(path, sync=False, **options) as writer:
        for value, steps in episodes:
            writer.add_episode(observations=np.full(steps + 1, float(value)), actions=np.full(steps, float(value)))


def by_rename(backup, path):
    shutil.rmtree(path)
    backup.rename(path)


def in_place(backup, path):
    shutil.copytree(backup, path, dirs_exist_ok=True)


@pytest.fixture
def store(tmp_path):
    """Three episodes, with a backup of the first."""
    add(tmp_path / "store", (1, 10))
    shutil.copytree(tmp_path / "store", tmp_path / "backup")
    add(tmp_path / "store", (2, 10), (3, 10))
    return tmp_path / "store"


@pytest.mark.parametrize("restore", [by_rename, in_place])
@pytest.mark.parametrize(
    "later",
    [[], [(20, 4), (30, 16), (40, 10)], [(20, 10), (30, 10)], [(20, 10), (3, 10), (4, 10)]],
    ids=["nothing", "other lengths", "the same counts", "the same last episode"],
)
def test_a_restored_backup_is_refused(store, restore, later):
    data, sampler = rs.open(store), rs.Transitions(rs.open(store))
    pickled = pickle.dumps(data)
    restore(store.with_name("backup"), store)
    add(store, *later)
    for use in (
        sampler.refresh,
        data.refresh,
        data.stats,
        lambda: data[1],
        lambda: rs.Transitions(data).sample(1),
        lambda: pickle.loads(pickled),
    ):
        with pytest.raises(StaleSnapshotError, match="restored from a backup"):
            use()
    assert rs.open(store).lengths.tolist() == [10] + [steps for _, steps in later]


def test_other_deletions_after_a_restore_are_refused(store):
    shutil.copytree(store, store.with_name("whole"))
    with rs.append(store, sync=False) as writer:
        writer.delete([0])
    data = rs.open(store)
    by_rename(store.with_name("whole"), store)
    with rs.append(store, sync=False) as writer:
        writer.delete([1])
    with pytest.raises(StaleSnapshotError, match="restored from a backup"):
        data.refresh()


def test_a_backup_that_has_all_of_the_snapshot_is_followed(store):
    sampler = rs.Transitions(rs.open(store))
    shutil.copytree(store, store.with_name("whole"))
    add(store, (4, 5))
    by_rename(store.with_name("whole"), store)
    add(store, (5, 2))
    sampler.refresh()
    assert sampler.take(range(len(sampler)))["next_observations"].tolist() == [1] * 10 + [2] * 10 + [3] * 10 + [5] * 2


def emptied(path):
    shutil.rmtree(path)
    path.mkdir()


@pytest.mark.parametrize("remove", [shutil.rmtree, emptied, lambda path: path.rename(path.with_name("moved"))])
def test_a_store_that_is_gone_is_not_called_damaged(store, remove):
    data, sampler = rs.open(store), rs.Transitions(rs.open(store))
    pickled = pickle.dumps(data)
    remove(store)
    for use in (
        data.stats,
        data.table,
        data.refresh,
        sampler.refresh,
        lambda: data[0],
        lambda: rs.Transitions(data),
        lambda: pickle.loads(pickled),
    ):
        with pytest.raises(FileNotFoundError, match="is gone: it was moved or deleted") as caught:
            use()
        assert not isinstance(caught.value, DamagedStoreError)
    assert sampler.take([10])["observations"].tolist() == [2]


@pytest.mark.parametrize("later", [[(20, 10), (3, 10)], [(20, 4), (30, 16), (40, 10)]])
def test_cached_statistics_of_the_lost_commits_are_not_used(store, later):
    shutil.rmtree(store.with_name("backup") / "_cache")  # as in a backup made before the first writer was closed
    in_place(store.with_name("backup"), store)
    add(store, *later)
    data = rs.open(store)
    assert data.stored_stats()["actions"].mean == pytest.approx(data.split("train").stats()["actions"].mean)


def test_a_restored_ring_that_has_turned_over_is_refused(tmp_path, monkeypatch):
    shrink_shards(monkeypatch)
    store = tmp_path / "store"
    add(store, (1, 1), keep_episodes=2)
    shutil.copytree(store, tmp_path / "backup")
    add(store, (2, 500))
    data = rs.open(store)
    by_rename(tmp_path / "backup", store)
    add(store, *[(3, 1)] * 40, (4, 600))
    for use in (data.refresh, lambda: data[1]):
        with pytest.raises(StaleSnapshotError, match="restored from a backup"):
            use()


def test_a_writer_says_that_its_store_is_gone(tmp_path):
    writer = rs.create(tmp_path / "gone.zarr")
    shutil.rmtree(tmp_path / "gone.zarr")
    with pytest.raises(StaleSnapshotError, match="is gone: it was moved or deleted"):
        writer.add_episode(observations=[0, 1], actions=[0])
