"""A system call of a commit fails, writes short or finds the disk full."""

import errno
import itertools
import math
import resource
import shutil

import pytest

import replaystore as rs
from tests.storage.durability.disk_model import Disk, read_tree, write_tree
from tests.storage.durability.episodes import OPTIONS, check_with_zarr, contents, episode, rollouts

pytestmark = pytest.mark.usefixtures("small_shards")
CASES = {  # options, the episodes before, the change, and the episodes after
    "first commit": ({}, [], lambda writer: writer.add_episode(**episode(0)), {0: 0}),
    "append": ({}, [0], lambda writer: writer.add_episode(**episode(1, steps=16)), {0: 0, 1: 1}),
    "ring": ({"keep_steps": 20}, [0], lambda writer: writer.add_episodes([episode(1, 16), episode(2, 5)]), {2: 2}),
    "rollouts": ({}, [0], lambda writer: writer.add_rollouts(**rollouts([1, 2], [4, 1])), {0: 0, 1: 1, 2: 2}),
    "delete": ({}, [0, 1], lambda writer: writer.delete(0), {1: 1}),
}


@pytest.mark.parametrize(
    ("case", "fault"),
    [("first commit", "full"), ("append", "error"), ("ring", "full"), ("rollouts", "full"), ("delete", "error")],
)
def test_a_failure_at_each_call_leaves_the_old_version_or_the_new(case, fault, tmp_path):
    options, tags, change, new = CASES[case]
    rs.create(tmp_path / "start", **OPTIONS, **options).add_episodes(map(episode, tags))
    start, old, outcomes = read_tree(tmp_path / "start"), dict(enumerate(tags)), []
    for call in itertools.count():
        path = write_tree(tmp_path / "store", start)
        with Disk(path).attached() as disk:
            writer = rs.append(path)
            disk.fail(fault, after=call)
            try:
                change(writer)
            except rs.ReplayStoreError as error:
                assert error.errno == {"error": errno.EIO, "full": errno.ENOSPC}[fault]
            else:
                break
            disk.mend()
            outcomes.append(held := contents(path))
            assert held in (old, new)
            with pytest.raises(rs.ReplayStoreError, match=r"stopped at an earlier error.*rs\.append"):
                writer.add_episode(**episode(6))
            added = rs.append(path).add_episode(**episode(7, steps=1))
        cut = write_tree(tmp_path / "cut", disk.image(disk.now, lambda change: False))
        assert contents(cut) == held | {added: 7}  # although a failed sync has lost its bytes for good
        if call % 16 == 5:
            check_with_zarr(cut, held | {added: 7})
        shutil.rmtree(path)
        shutil.rmtree(cut)
    assert contents(path) == new
    assert outcomes[0] == old
    assert outcomes[-1] == new  # the sync after the rename failed


def test_a_fast_disk_and_a_slow_one_get_the_same_syncs(tmp_path, monkeypatch):
    calls = []
    for seconds in (0, math.inf):
        monkeypatch.setattr("replaystore.storage.system.disk._FAST_SYNC_SECONDS", seconds)
        writer = rs.create(tmp_path / str(seconds) / "store", **OPTIONS)
        writer.add_episode(**episode(0))
        with Disk(tmp_path / str(seconds)).attached() as disk:
            writer.add_episode(**episode(1))
        assert not disk.unsafe(disk.now)
        calls.append(disk.calls)
    assert calls[0] == calls[1]


def test_short_writes_give_the_same_files(tmp_path):
    rs.create(tmp_path / "start", **OPTIONS)
    trees = []
    for most_bytes in (1 << 30, 7):
        path = write_tree(tmp_path / str(most_bytes), read_tree(tmp_path / "start"))
        with Disk(path).attached() as disk:
            disk.most_bytes = most_bytes
            with rs.append(path) as writer:
                writer.add_episode(**episode(0))
                writer.add_episode(**episode(1, steps=20))
                writer.delete(0)
        trees.append(read_tree(path))
    assert trees[0] == trees[1]
    assert contents(path) == {1: 1}


@pytest.mark.parametrize("room", [0, 70, 130, 200, 600])
def test_the_system_s_own_short_write_and_refusal(room, tmp_path):
    """A limit on the size of files makes the kernel write what fits, and then fail, as a full disk does."""
    writer = rs.create(tmp_path / "store", **OPTIONS)
    writer.add_episode(**episode(0))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(OSError) as caught, writer:
            writer.add_episode(**episode(1, steps=12))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert isinstance(caught.value, rs.ReplayStoreError)
    assert caught.value.errno == errno.EFBIG
    assert contents(writer.path) == {0: 0}
    with rs.append(writer.path) as writer:
        writer.add_episode(**episode(2))
    assert contents(writer.path) == {0: 0, 1: 2}


def test_a_copy_that_fails_leaves_nothing(store, tmp_path):
    (tmp_path / "out").mkdir()
    data = rs.open(store)[:1]
    for call in itertools.count(0, 9):
        with Disk(tmp_path / "out").attached() as disk:
            disk.fail("full", after=call)
            try:
                data.save(tmp_path / "out" / "copy")
            except rs.ReplayStoreError:
                if (tmp_path / "out" / "copy").exists():
                    break  # only the sync after the rename failed
                assert read_tree(tmp_path / "out") == {}
            else:
                break
    assert call > 50
    assert contents(tmp_path / "out" / "copy") == {0: 0}


def test_opening_to_append_three_times_changes_nothing(store):
    before = read_tree(store)
    for _ in range(3):
        rs.append(store).close()
    assert read_tree(store) == before
