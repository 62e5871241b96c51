"""A store from a stranger: it cannot crash the process, exhaust its memory or lead out of its own folder."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import zarr
import zstandard

import replaystore as rs
from replaystore.errors import DamagedStoreError
from replaystore.storage.format import records
from tests.storage.durability import forging
from tests.storage.durability.disk_model import read_tree
from tests.storage.durability.episodes import contents, episode


@pytest.mark.parametrize(("kind", "cases"), [("plain", "40"), ("encoded", "12"), ("edited", "8")])
def test_fuzzing_under_a_memory_cap(kind, cases, thorough):
    result = subprocess.run(
        [sys.executable, "-m", "tests.storage.durability.fuzz", "0", "3000" if thorough else cases, kind],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"MALLOC_ARENA_MAX": "2", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    assert result.stdout.endswith(" cases, 0 faults\n")


def write_to(store):
    with suppress(rs.ReplayStoreError), rs.append(store) as writer:
        writer.add_episode(**episode(9, steps=20))
        writer.delete(0)


FILES = ["zarr.json", "rewards/c.0", "rewards/c.2", "observations.image/c.2.0.0", "_episodes/c.2.0"]
FILES += ["rewards/zarr.json", "_cache/zarr.json"]


@pytest.mark.parametrize("key", [*FILES, "rewards", "_deleted", "_cache"])
def test_a_link_is_neither_read_nor_written_through(key, store, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    shutil.move(store / key, outside / "moved")
    (store / key).symlink_to(outside / "moved")
    before = read_tree(outside)
    assert "symbolic link" in rs.verify(store).damaged_files[key]
    if not key.startswith(("_cache", "rewards/zarr.json")):
        with pytest.raises(DamagedStoreError, match="symbolic link"):
            contents(store)
    write_to(store)
    assert read_tree(outside) == before


@pytest.mark.parametrize("key", ["zarr.json.new", "rewards/zarr.json.new", "rewards/c.3", "observations.image/c.3.0.0"])
def test_a_link_where_a_writer_will_make_a_file_is_replaced(key, store, tmp_path):
    (tmp_path / "precious").write_bytes(b"mine")
    writer = rs.append(store)
    (store / key).symlink_to(tmp_path / "precious")
    with writer:
        writer.add_episode(**episode(9, steps=20))
    assert (tmp_path / "precious").read_bytes() == b"mine"
    assert contents(store)[9] == 9


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir])
@pytest.mark.parametrize("key", FILES[:4])
def test_a_pipe_or_a_folder_in_the_place_of_a_file_is_refused_without_waiting(key, make, store):
    (store / key).unlink()
    make(store / key)
    assert "not a regular file" in rs.verify(store).damaged_files[key]
    with pytest.raises(DamagedStoreError, match="not a regular file"):
        contents(store)
    write_to(store)


def test_a_stray_pipe_does_not_stop_a_writer(store):
    os.mkfifo(store / "pipe")
    assert rs.append(store).add_episode(**episode(9)) == 9


def test_names_that_look_like_paths_stay_inside(tmp_path):
    names = ["..", "../../escape", ".", "a\\..\\b", "zarr.json", "_episodes", "_cache", "nul\0", "\x1b[2J", "\ud800"]
    fields = {name: np.full(1, k) for k, name in enumerate(names[1:])}
    with rs.create(tmp_path / "a" / "store") as writer:
        writer.add_episode(observations=np.ones(2), infos={"..": np.ones(1)}, **fields)
    assert (os.listdir(tmp_path), os.listdir(tmp_path / "a")) == (["a"], ["store"])
    found = rs.open(writer.path)[0]
    assert [found[name].item() for name in names[2:]] == list(range(1, 9))
    assert found[".."][".."]["escape"] == 0
    assert rs.verify(writer.path).ok


def test_the_paths_in_consolidated_metadata_are_not_followed(store):
    document = json.loads((store / "zarr.json").read_bytes())
    arrays = document["consolidated_metadata"]["metadata"]
    arrays["../../etc"] = arrays.pop("rewards")
    (store / "zarr.json").write_text(json.dumps(document, separators=(",", ":")))
    forging.edit_root(store, lambda state: None)
    assert len(contents(store)) == 8


def test_a_chunk_cannot_unpack_to_more_than_its_size(store):
    bomb, file = zstandard.compress(bytes(16 << 20), 19), store / "observations.image/c.0.0.0"
    with file.open("ab") as opened:
        offset = opened.tell()
        opened.write(bomb)
    forging.overwrite(file, 48, np.array([offset, len(bomb)]).tobytes())
    with pytest.raises(DamagedStoreError, match="damaged chunk"):
        contents(store)


def test_episodes_cannot_share_one_large_metadata(store):
    start, checksum = forging.read_record(store, "/_episodes", 0)[[records.FIRST_BYTE, records.METADATA_CHECKSUM]]
    forging.edit_record(store, "/_episodes", 1, {records.FIRST_BYTE: start, records.METADATA_CHECKSUM: checksum})
    with pytest.raises(DamagedStoreError, match="row 1"):
        rs.open(store)
    assert rs.verify(store).damaged_episodes == [1]


def test_an_id_that_is_used_twice_is_found(store):
    forging.edit_record(store, "/_episodes", 5, {records.ID: 3})
    with pytest.raises(DamagedStoreError, match="twice"):
        rs.open(store)
    assert not rs.verify(store).ok


def test_steps_that_no_file_holds_are_refused_on_opening(store):
    """The last episode's shards are all there, so only a look at the others shows it."""
    root, more = forging.root_of(store), 1 << 26
    for name in root.fields:
        layout = root.layouts[name]
        for shard in layout.shards(*root.extent(name)):
            shutil.copy(store / layout.key(shard), store / layout.key(shard + more // layout.shard_rows))
    for row, column in ((7, records.STEPS), (8, records.FIRST_STEP)):
        value = forging.read_record(store, "/_episodes", row)[column]
        forging.edit_record(store, "/_episodes", row, {column: value + more})
    forging.edit_root(store, lambda state: state["end"].update(steps=root.end.steps + more))
    with pytest.raises(DamagedStoreError):
        rs.open(store)
    with pytest.raises(DamagedStoreError, match="More than 10,000 files"):
        rs.verify(store)


def test_a_newer_format_asks_for_an_upgrade_but_a_flipped_digit_does_not(store):
    whole = (store / "zarr.json").read_bytes()
    (store / "zarr.json").write_bytes(whole.replace(b'"format":1', b'"format":3'))
    assert list(rs.verify(store).damaged_files) == ["zarr.json"]
    forging.edit_root(store, lambda state: None)
    for use in (rs.open, rs.append, rs.verify):
        with pytest.raises(rs.ReplayStoreError, match=r"format version 3.*Upgrade"):
            use(store)


@pytest.mark.parametrize("version", [2, 3])
def test_a_foreign_zarr_store_is_told_to_be_converted_and_left_alone(version, tmp_path):
    zarr.open_group(tmp_path / "foreign", mode="w", zarr_format=version).create_array("x", data=np.ones(3))
    before = read_tree(tmp_path / "foreign")
    for use in (rs.open, rs.append, rs.verify):
        with pytest.raises(rs.ReplayStoreError, match="replaystore convert"):
            use(tmp_path / "foreign")
    assert read_tree(tmp_path / "foreign") == before
