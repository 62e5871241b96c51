"""Edits on a failing disk, and damage to the files that hold them."""

import itertools
import shutil
from contextlib import suppress

import numpy as np
import pytest

import replaystore as rs
from replaystore.cli.verify import describe_damage
from replaystore.errors import DamagedStoreError, StaleSnapshotError
from replaystore.transfer.rescue import rescue
from tests.edits import Model, contents_of
from tests.storage.durability import forging
from tests.storage.durability.disk_model import Disk, read_tree, write_tree
from tests.storage.durability.episodes import OPTIONS, episode, files_of

pytestmark = pytest.mark.usefixtures("small_shards")


def words(found):
    return [f"r{reward}" for reward in found["rewards"]]


EDITS = [
    lambda writer: writer.update([0, 1], {"task": "wipe"}, split="test"),
    lambda writer: writer.trim(1, 1, 3),
    lambda writer: writer.add_field("words", words),
    lambda writer: writer.rename_field("words", "text"),
    lambda writer: writer.drop_field("observations/image"),
]


def started(path, edits=(), **options):
    model, writer = Model(), rs.create(path, **OPTIONS, **options)
    for each in (model, writer):
        for tag in range(3):
            each.add_episode(**episode(tag, 4), split="train")
        for edit in edits:
            edit(each)
    return model, writer


def test_a_power_cut_leaves_the_old_version_or_the_new(tmp_path, thorough):
    model, writer = started(tmp_path / "store")
    seen = set()
    with Disk(tmp_path / "store").attached() as disk:
        marks = []
        for edit in EDITS:
            start, old, model = disk.now, model, model.after(edit)
            edit(writer)
            marks.append((start, disk.now, old.contents(), model.contents()))
    for start, stop, old, new in marks:
        for moment in range(start + 1, stop + 1):
            for image in disk.images(moment):
                visible = {name: tree for name, tree in image.items() if not name.startswith(".")}
                if (key := repr((visible, moment == stop))) in seen:
                    continue
                seen.add(key)
                path = write_tree(tmp_path / "cut", image)
                assert contents_of(rs.open(path)) in ([new] if moment == stop else [old, new])
                if thorough or len(seen) % 12 == 0:
                    assert rs.verify(path).ok
                    rs.append(path, sync=False)
                    listed = {layout.name for layout in forging.root_of(path).layouts.values()}
                    assert {entry.name for entry in path.iterdir()} == listed | {"zarr.json"}
                shutil.rmtree(path)
    assert len(seen) > 100


@pytest.mark.parametrize("number", range(len(EDITS)))
def test_a_failure_at_each_call_leaves_the_old_version_or_the_new(number, tmp_path, thorough):
    old, _ = started(tmp_path / "start", EDITS[:number], sync=False)
    edit, start, outcomes = EDITS[number], read_tree(tmp_path / "start"), []
    new = old.after(edit).contents()
    for call in itertools.count(0, 1 if thorough else 7):
        path = write_tree(tmp_path / "store", start)
        with Disk(path).attached() as disk:
            writer = rs.append(path)
            disk.fail("full", after=call)
            with suppress(rs.ReplayStoreError):
                edit(writer)
                break
            disk.mend()
        outcomes.append(contents_of(rs.open(path)))
        assert not list(path.glob(".*"))
        if outcomes[-1] == old.contents():
            edit(rs.append(path, sync=False))
        assert contents_of(rs.open(path)) == new
        shutil.rmtree(path)
    assert outcomes[0] == old.contents()


@pytest.fixture
def edited(tmp_path):
    model, writer = started(tmp_path / "store", EDITS, sync=False)
    for each in (model, writer):
        each.add_episode(observations={"state": np.ones((3, 2), "f4")}, rewards=[1, 2], text=["a", "b"], split="val")
        each.update(3, terminated=True)
    writer.close()
    return tmp_path / "store", model.contents()


@pytest.mark.parametrize("damage", ["remove", "flip"])
def test_damage_to_an_edit_is_named_and_never_undoes_it(damage, edited, tmp_path):
    store, held = edited
    for key in [key for key in files_of(store) if key.startswith(("_amendment", "words")) and "/c." in key]:
        whole = (store / key).read_bytes()
        if damage == "remove":
            (store / key).unlink()
        else:
            layout = next(each for each in forging.root_of(store).layouts.values() if key.startswith(each.name + "/"))
            forging.flip(store / key, layout.index_bytes + (8 if layout.shape else 0))
        with suppress(DamagedStoreError):
            assert contents_of(rs.open(store)) == held
        found = rescue(store, tmp_path / "copy")
        assert key in found.damaged_files and not found.lost_amendments
        assert contents_of(rs.open(tmp_path / "copy")) == {i: held[i] for i in held if i not in found.damaged_episodes}
        shutil.rmtree(tmp_path / "copy")
        (store / key).write_bytes(whole)


def test_an_edit_that_cannot_be_traced_is_counted(edited, tmp_path):
    store, _ = edited
    for array in ("/_amendments", "/_amendment_details"):
        forging.flip(*forging.place_of(store, array, forging.root_of(store).end.amendments - 1))
    found = rescue(store, tmp_path / "copy")
    assert (found.lost_amendments, found.damaged_episodes) == (1, [])
    assert "1 edit cannot be read" in list(describe_damage(found))[-1]
    assert not rs.open(tmp_path / "copy")[3]["terminated"]


def test_damage_that_only_earlier_versions_hold_costs_no_episode(edited):
    store, held = edited
    forging.flip(*forging.place_of(store, "rewards", 4))  # the step that was trimmed off episode 1
    (store / "observations.image/c.0.0.0").unlink()
    found = rs.verify(store)
    assert (list(found.damaged_files), found.sound_episodes) == (["observations.image/c.0.0.0", "rewards/c.0"], 4)
    assert contents_of(rs.open(store)) == held


def test_damaged_rows_get_no_new_checksum(edited):
    store, _ = edited
    forging.flip(*forging.place_of(store, "rewards", 5))
    assert rs.verify(store).damaged_episodes == [1]
    for use in (lambda: rs.open(store)[1], lambda: rs.append(store).trim(1, 0, 1)):
        with pytest.raises(DamagedStoreError, match="checksum of episode 1"):
            use()


def test_a_lost_root_loses_no_edit_although_the_writer_was_not_closed(tmp_path):
    model, _ = started(tmp_path / "store", EDITS)
    model.update([0, 1], split="split 2")
    (tmp_path / "store/zarr.json").unlink()
    assert list(rescue(tmp_path / "store", tmp_path / "copy").damaged_files) == ["zarr.json"]
    assert contents_of(rs.open(tmp_path / "copy")) == model.contents()
    (tmp_path / "store/_amendments/zarr.json").unlink()
    with pytest.raises(DamagedStoreError):
        rescue(tmp_path / "store", tmp_path / "other")


@pytest.mark.parametrize(
    "edit", [lambda w, k: w.update(0, {"k": k}), lambda w, k: w.add_field("k", lambda found: found["rewards"] + k)]
)
def test_a_backup_that_was_edited_otherwise_is_noticed(edit, tmp_path):
    _, writer = started(tmp_path / "store", sync=False)
    shutil.copytree(tmp_path / "store", tmp_path / "backup")
    edit(writer, 1)
    data = rs.open(tmp_path / "store")
    shutil.rmtree(tmp_path / "store")
    edit(rs.append((tmp_path / "backup").rename(tmp_path / "store")), 2)
    with pytest.raises(StaleSnapshotError, match="restored from a backup"):
        data.refresh()


def test_a_ring_frees_amendments_and_dropped_fields(tmp_path):
    _, writer = started(tmp_path / "store", EDITS[:3], keep_episodes=3, sync=False)
    writer.drop_field("words")
    writer.drop_field("observations/image")
    for tag in range(3, 16):
        writer.add_episode(observations={"state": np.ones((3, 2), "f4")}, rewards=[1, 2])
        writer.update(tag, {"note": "x" * 100})
    shards = [key.partition("/")[0] for key in files_of(tmp_path / "store") if "/c." in key]
    assert not [name for name in shards if name.startswith(("words", "observations.image"))]
    assert shards.count("_amendments") <= 2 and shards.count("_amendment_bytes") <= 4
    writer.close()
    assert rs.verify(tmp_path / "store").ok
    assert [found["metadata"] for found in rs.open(tmp_path / "store")] == [{"note": "x" * 100}] * 3
