"""Each file cut short, removed or changed: the right data or a clear error, and `verify` names it."""

import errno
import json
import os
import shutil
from contextlib import suppress

import numpy as np
import pytest
import zarr
from click.testing import CliRunner
from distributed import LocalCluster

import replaystore as rs
from replaystore.cli import main
from replaystore.errors import DamagedStoreError
from replaystore.storage.format import records
from replaystore.transfer.rescue import rescue
from tests.storage.durability import forging
from tests.storage.durability.disk_model import read_tree
from tests.storage.durability.episodes import OPTIONS, check_batch, check_with_zarr, contents, episode, files_of, tag_of

HELD = {tag: tag for tag in range(9) if tag != 2}


def read_or_refuse(store, sampling=True):
    """Whatever can be read is right."""
    with suppress(DamagedStoreError):
        data = rs.open(store)
        assert data.ids.tolist() == list(HELD)
        for position, tag in enumerate(HELD):
            with suppress(DamagedStoreError):
                assert tag_of(data[position]) == tag
        with suppress(DamagedStoreError):
            assert data.stored_stats("rewards")["rewards"].max == 9 + 3 / 64
        if sampling:
            with suppress(DamagedStoreError):
                assert data.table()["return"].tolist() == [episode(tag)["rewards"].sum() for tag in HELD]
            sampler = rs.Transitions(data)
            check_batch(sampler.take(range(len(sampler))), HELD)


def check_rescue(store, target):
    found = rescue(store, target)
    expected = {tag: tag for tag in (range(9) if found.lost_deletions else HELD) if tag not in found.damaged_episodes}
    assert contents(target) == expected
    shutil.rmtree(target)
    return found


@pytest.mark.parametrize("share", [None, 0, 0.6, 0.999])
def test_each_file_removed_or_cut_short(share, store, tmp_path, thorough):
    for key in files_of(store):
        whole = (store / key).read_bytes()
        if share is None:
            (store / key).unlink()
        else:
            os.truncate(store / key, int(len(whole) * share))
        read_or_refuse(store)
        if thorough or share in (None, 0.6):
            found = rs.verify(store) if not (share or thorough) else check_rescue(store, tmp_path / "rescued")
            assert list(found.damaged_files) == ([] if (key, share) == ("_cache/zarr.json", None) else [key])
        (store / key).write_bytes(whole)


def test_a_flipped_byte_is_found_unless_no_reader_looks_at_it(store, thorough):
    """Bytes that belong to no committed row, such as the padding of a last chunk, may be anything."""
    rng, unnoticed = np.random.default_rng(0), 0
    for key in files_of(store):
        size = (store / key).stat().st_size
        for offset in rng.permutation(size)[: 15 if thorough else 2].tolist():
            bits = 1 << int(rng.integers(8))
            forging.flip(store / key, offset, bits)
            if found := rs.verify(store):
                assert "/c." in key
                assert contents(store) == HELD
                check_with_zarr(store, HELD)
                unnoticed += 1
            else:
                assert key in found.damaged_files
                assert {name.partition("/")[0] for name in found.damaged_files} == {key.partition("/")[0]}
                read_or_refuse(store, sampling=not key.startswith(("rewards/c", "observations.state/c")))
            forging.flip(store / key, offset, bits)
    assert unnoticed > 0


def test_the_damaged_episode_is_named_and_the_rest_is_rescued_as_it_was(store, tmp_path):
    before = rs.open(store).table().set_index("id").drop(8)
    file, offset = forging.place_of(store, "rewards", forging.root_of(store).end.steps - 1)
    forging.flip(file, offset)
    with pytest.raises(DamagedStoreError, match="episode 8"):
        rs.open(store)
    damaged = read_tree(store)
    found = rs.verify(store)
    assert (found.ok, found.damaged_episodes, found.sound_episodes) == (False, [8], 7)
    assert "episode 8" in found.damaged_files[str(file.relative_to(store))]
    assert rescue(store, tmp_path / "rescued") == found
    assert read_tree(store) == damaged
    data = rs.open(tmp_path / "rescued")
    assert data.table().set_index("id").equals(before)
    assert (data.attrs, data.split("test").ids.tolist()) == ({"robot": "arm"}, [4])
    assert data.stored_stats("rewards")["rewards"].max == 9 + 3 / 64
    assert rs.append(tmp_path / "rescued").add_episode(**episode(9)) == 9  # not the id of the lost one


@pytest.mark.parametrize(("key", "lost"), [("rewards/c.0", []), ("observations.image/c.0.0.0", [0, 1])])
def test_a_damaged_index_entry_costs_no_more_than_its_chunk(key, lost, store, tmp_path):
    forging.flip(store / key, 6)
    found = check_rescue(store, tmp_path / "rescued")
    assert (list(found.damaged_files), found.damaged_episodes) == ([key], lost)


def test_damage_in_a_deleted_episode_names_the_file_alone(store):
    start = forging.read_record(store, "/_episodes", 2)[records.FIRST_STEP]
    forging.flip(*forging.place_of(store, "rewards", int(start)))
    found = rs.verify(store)
    assert (list(found.damaged_files), found.damaged_episodes) == (["rewards/c.0"], [])


def test_lost_rows_of_the_table_are_named_where_their_ids_are_certain_and_else_counted(store, tmp_path):
    rs.open(store)[::-1].save(tmp_path / "reversed")
    for path in (store, tmp_path / "reversed"):
        (path / "_episodes/c.0.0").unlink()
    assert (rs.verify(store).damaged_episodes, rs.verify(store).unnamed_episodes) == ([0, 1, 3], 0)
    found = rescue(tmp_path / "reversed", tmp_path / "rescued")
    assert (found.damaged_episodes, found.unnamed_episodes) == ([], 4)
    assert rs.open(tmp_path / "rescued").ids.tolist() == [4, 3, 1, 0]


@pytest.mark.parametrize("keep_episodes", [None, 3])
def test_the_episodes_of_an_unclosed_store_are_rescued_without_its_root(keep_episodes, tmp_path, small_shards):
    writer, path = rs.create(tmp_path / "store", sync=False, keep_episodes=keep_episodes, **OPTIONS), tmp_path / "store"
    for tag in range(11):
        writer.add_episode(**episode(tag), split={8: "val", 10: "test"}.get(tag, "train"))
    writer.delete(9)
    held = contents(path)
    (path / "zarr.json").write_bytes(b"")
    with pytest.raises(DamagedStoreError, match="--skip-damaged"):
        rs.open(path)
    found = rescue(path, tmp_path / "rescued")
    assert found == rs.verify(path)
    assert "attrs" in found.damaged_files["zarr.json"]
    assert contents(tmp_path / "rescued") == held
    assert rs.open(tmp_path / "rescued").table()["split"].tolist()[-2:] == ["val", "split 2"]
    (path / "rewards/zarr.json").unlink()
    assert (list(rs.verify(path).damaged_files), rs.verify(path).sound_episodes) == (["zarr.json"], 0)
    with pytest.raises(DamagedStoreError, match=r"zarr\.json is damaged"):
        rescue(path, tmp_path / "again")


def test_a_bad_sector_is_damage_that_a_rescue_gets_past(store, tmp_path, monkeypatch):
    bad, read = (store / "rewards/c.1").stat(), os.preadv

    def failing(descriptor, *arguments):
        if os.path.samestat(os.fstat(descriptor), bad):
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return read(descriptor, *arguments)

    monkeypatch.setattr(os, "preadv", failing)
    found = check_rescue(store, tmp_path / "rescued")
    assert list(found.damaged_files) == ["rewards/c.1"]
    assert found.damaged_episodes == [4, 5, 6, 7, 8]


@pytest.mark.parametrize("key", ["_metadata/c.1", "_deleted/c.0.0", "_statistics/c.0", "_episodes/c.2.0"])
def test_nothing_is_added_to_a_shard_with_a_damaged_index(key, store):
    forging.flip(store / key, 0)
    with pytest.raises(DamagedStoreError, match=key):
        rs.append(store)


def test_the_next_writer_mends_the_documents_that_only_serve_others(store):
    for key in ("rewards/zarr.json", "_cache/zarr.json"):
        forging.flip(store / key, 70)
    assert list(rs.verify(store).damaged_files) == ["_cache/zarr.json", "rewards/zarr.json"]
    rs.append(store).close()
    assert rs.verify(store).ok


def test_an_open_writer_an_empty_store_and_a_ring_are_whole(tmp_path, small_shards):
    writer = rs.create(tmp_path / "ring", keep_episodes=3, sync=False, **OPTIONS)
    assert rs.verify(writer.path).ok
    for tag in range(12):
        writer.add_episode(**episode(tag))
    found = rs.verify(writer.path)
    assert (found.ok, found.sound_episodes) == (True, 3)
    assert "ok" in repr(found)


def test_a_copy_made_during_a_write_is_refused(tmp_path):
    """Its shard is from before the commit and its root from after, so the new rows read as zeros."""
    writer = rs.create(tmp_path / "store", sync=False)
    writer.add_episode(**episode(0))
    early = (tmp_path / "store/rewards/c.0").read_bytes()
    writer.add_episode(**episode(1))
    (tmp_path / "store/rewards/c.0").write_bytes(early)
    with pytest.raises(DamagedStoreError, match="episode 1"):
        rs.open(tmp_path / "store")


def test_a_store_that_zarr_python_wrote_to_is_refused(store):
    zarr.open_group(store, mode="r+")["rewards"][:4] = 0
    assert rs.verify(store).damaged_episodes
    read_or_refuse(store)


def test_a_zip_is_verified_and_rescued_like_a_folder(store, tmp_path):
    rs.open(store).save(tmp_path / "whole.zip")
    assert rs.verify(tmp_path / "whole.zip").sound_episodes == 8
    (store / "rewards/c.0").unlink()
    found = rescue(store, tmp_path / "rescued.zip")
    assert contents(tmp_path / "rescued.zip").keys() == HELD.keys() - set(found.damaged_episodes) == {5, 6, 7, 8}


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def test_the_commands_on_a_whole_store(store, tmp_path):
    result = run("verify", store)
    assert result.exit_code == 0
    assert "8 episodes" in result.output
    assert run("copy", store, tmp_path / "copy").output == "Copied 8 episodes.\n"
    assert rs.open(tmp_path / "copy").fingerprint == rs.open(store).fingerprint
    for refused in (("copy", store, tmp_path / "copy"), ("copy", "--skip-damaged", store, store)):
        result = run(*refused)
        assert result.exit_code == 1
        assert "already exists" in result.output
    assert "no store" in run("verify", tmp_path / "nothing").output


def test_the_commands_on_a_damaged_store(store, tmp_path):
    forging.flip(*forging.place_of(store, "rewards", 0))
    forging.flip(*forging.place_of(store, "/_deleted", 0))
    result = run("verify", store, "--json")
    assert result.exit_code == 1
    found = json.loads(result.stdout)
    assert (found["ok"], found["damaged_episodes"], found["lost_deletions"]) == (False, [0], 1)
    assert "rewards/c.0 does not match the checksum of episode 0" in run("verify", store).output
    result = run("copy", store, tmp_path / "copy")
    assert result.exit_code == 1
    assert "--skip-damaged" in result.output
    assert not (tmp_path / "copy").exists()
    result = run("copy", store, tmp_path / "copy", "--skip-damaged")
    assert result.exit_code == 0
    assert "by id: 0\n" in result.output
    assert "1 deletion cannot be read" in result.output
    assert rs.open(tmp_path / "copy").ids.tolist() == list(range(1, 9))


def test_verify_finds_the_same_on_a_cluster(store):
    forging.flip(*forging.place_of(store, "rewards", 0))
    (store / "observations.image/c.1.0.0").unlink()
    options = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0", "processes": False}
    with LocalCluster(n_workers=1, threads_per_worker=2, **options) as cluster:
        result = run("verify", store, "--json", "--scheduler", cluster.scheduler_address)
        assert cluster.workers[0].state.executed_count > 0
    assert json.loads(result.stdout) == rs.verify(store).to_dict()
