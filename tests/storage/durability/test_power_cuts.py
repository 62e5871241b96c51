"""The power fails after each system call of a store's life. What is left is the old version or the new one."""

import shutil

import pytest

import replaystore as rs
from replaystore.dataset.writer import core_of
from tests.storage.durability.disk_model import Disk, Killed, write_tree
from tests.storage.durability.episodes import (
    ENCODED_OPTIONS,
    OPTIONS,
    check_with_zarr,
    contents,
    encoded_episode,
    episode,
    rollouts,
)

pytestmark = pytest.mark.usefixtures("small_shards")
NO_STORE = None


def plain(path, disk):
    """Like each history, it yields what the store holds whenever a call has returned."""
    writer = rs.create(path, **OPTIONS)
    yield {}
    writer.add_episode(**episode(0, steps=1))
    yield {0: 0}
    writer.add_episode(**episode(1, steps=4))  # fills a compressed chunk that holds committed rows
    yield {0: 0, 1: 1}
    writer.add_episodes([episode(2, steps=3), episode(3, steps=2), episode(4, steps=9)])  # into new shards
    yield {0: 0, 1: 1, 2: 2, 3: 3, 4: 4}
    writer.delete([1, 4])
    yield {0: 0, 2: 2, 3: 3}
    writer.close()
    yield {0: 0, 2: 2, 3: 3}


def ring(path, disk):
    writer = rs.create(path, keep_episodes=2, **OPTIONS)
    writer.add_episodes([episode(tag, steps=6) for tag in range(4)])
    yield {2: 2, 3: 3}
    writer.add_episodes([episode(tag, steps=6) for tag in (4, 5)])  # frees a shard of each array
    yield {4: 4, 5: 5}


def in_bulk(path, disk):
    """Rollouts as a first commit and as a later one, around a reservation of ids and a change of capacity."""
    writer = rs.create(path, keep_episodes=3, **OPTIONS)
    yield {}
    writer.add_rollouts(**rollouts([0, 1], [1, 2]))
    yield {0: 0, 1: 1}
    core_of(writer).reserve_ids(2)
    writer.add_rollouts(**rollouts([2, 3, 4], [9, 1, 3]))  # into new shards
    yield {4: 2, 5: 3, 6: 4}
    writer.set_capacity(keep_episodes=2, evict=True)
    yield {5: 3, 6: 4}


def recovering(path, disk):
    """A writer is killed just before its rename; the next one clears up and writes other rows in the same place."""
    writer = rs.create(path, **OPTIONS)
    writer.add_episode(**episode(0, steps=1))
    yield {0: 0}
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        patch.setattr("os.rename", lambda *_: (_ for _ in ()).throw(Killed()))
        writer.add_episode(**episode(9, steps=17))
    writer = rs.append(path)
    yield {0: 0}
    writer.add_episode(**episode(1, steps=3))
    yield {0: 0, 1: 1}


def encoded_ring(path, disk):
    """Video, pictures and text, over what a killed writer left."""
    writer = rs.create(path, keep_episodes=2, **ENCODED_OPTIONS)
    writer.add_episodes([encoded_episode(tag, steps=3) for tag in range(4)])
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        patch.setattr("os.rename", lambda *_: (_ for _ in ()).throw(Killed()))
        writer.add_episode(**encoded_episode(9, steps=2))
    yield {2: 2, 3: 3}
    writer.add_episodes([encoded_episode(tag, steps=3) for tag in (4, 5)])  # frees a shard of each encoded array
    yield {4: 4, 5: 5}


def after_an_unsynced_writer(path, disk):
    rs.create(path, sync=False, **OPTIONS).add_episodes([episode(0, steps=20), episode(1)])
    rs.append(path).add_episode(**episode(2))
    yield {0: 0, 1: 1, 2: 2}


def saving(path, disk):
    with rs.create(None, **OPTIONS) as writer:
        writer.add_episodes([episode(0), episode(1)])
        data = writer.dataset()
    yield NO_STORE
    data.save(path)
    yield {0: 0, 1: 1}


def cuts(history, folder, **options):
    """Each distinct image that a power cut can leave from the first yield on, with what it may hold."""
    folder.mkdir()
    with Disk(folder, **options).attached() as disk:
        marks = [(disk.now, held) for held in history(folder / "new" / "store", disk)]
    if history is plain:
        marks.insert(0, (0, NO_STORE))
    seen = set()
    for (start, old), (stop, new) in zip([marks[0], *marks], marks, strict=False):
        for moment in range(min(start + 1, stop), stop + 1):
            allowed = [new] if moment == stop else [old, new]
            for image in disk.images(moment):
                store = image.get("new", {}).get("store")
                if (key := repr((store, allowed))) not in seen:
                    seen.add(key)
                    yield store, allowed


def check(store, allowed, path, thoroughly):
    if store is not None:
        write_tree(path, store)
    try:
        held = contents(path)
    except FileNotFoundError:
        held = NO_STORE
    assert held in allowed
    if thoroughly and held is not NO_STORE:
        check_with_zarr(path, held)
        assert rs.verify(path).damaged_files == {}
    if thoroughly:
        is_encoded = (path / "words=index").exists()
        writer = rs.append(path, sync=False, **(ENCODED_OPTIONS if is_encoded else OPTIONS))
        new = writer.add_episode(**(encoded_episode if is_encoded else episode)(7, steps=2))
        added = list(((held or {}) | {new: 7}).items())
        assert contents(path) == dict(added[-(writer._store.root.options.keep_episodes or len(added)) :])
    shutil.rmtree(path, ignore_errors=True)


@pytest.mark.parametrize("history", [plain, ring, in_bulk, recovering, encoded_ring, after_an_unsynced_writer, saving])
def test_a_power_cut_leaves_the_old_version_or_the_new(history, tmp_path, thorough):
    for k, (store, allowed) in enumerate(cuts(history, tmp_path / "live")):
        check(store, allowed, tmp_path / "cut", thoroughly=thorough or k % 16 == 0)


def before_an_index_entry(node, disk):
    """The sync between the new copy of a compressed chunk and the entry that points to it."""
    offset, _ = disk.changes[-1].what if disk.changes[-1].node is node and not node.is_folder else (0, b"")
    return node.name == "c.0.0.0" and offset >= 64


@pytest.mark.parametrize(
    ("history", "ignored"),
    [
        pytest.param(plain, lambda node, disk: node.name == "c.0.0", id="raw shard"),
        pytest.param(plain, lambda node, disk: node.name == "c.1.0.0", id="compressed shard"),
        pytest.param(plain, before_an_index_entry, id="copy of a chunk"),
        pytest.param(ring, lambda node, disk: node.name == "rewards" and disk.now > 120, id="folder of a new shard"),
        pytest.param(plain, lambda node, disk: node.name == "zarr.json.new", id="new root"),
        pytest.param(plain, lambda node, disk: node.name == "store", id="folder of the root"),
        pytest.param(plain, lambda node, disk: node.name == "live", id="parent of the store"),
        pytest.param(after_an_unsynced_writer, lambda node, disk: node.name == "c.0", id="unsynced writer's shard"),
        pytest.param(encoded_ring, lambda node, disk: node.name == "c.1", id="shard of files"),
        pytest.param(saving, lambda node, disk: node.name == "rewards", id="folder of a copy"),
    ],
)
def test_the_model_notices_a_missing_sync(history, ignored, tmp_path):
    with pytest.raises((AssertionError, rs.ReplayStoreError)) as caught:
        for store, allowed in cuts(history, tmp_path / "live", ignored_sync=ignored):
            check(store, allowed, tmp_path / "cut", thoroughly=False)
    assert any(entry.name == "check" for entry in caught.traceback)
