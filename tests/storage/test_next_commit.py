"""What a writer and a reader carry from one commit to the next, against starting anew."""

import json
import os
import random
import re
import shutil

import numpy as np
import pytest

import replaystore as rs
from replaystore.dataset import view_of
from replaystore.errors import DamagedStoreError, StaleSnapshotError
from replaystore.storage import episode_table
from replaystore.storage.format import documents, records
from replaystore.storage.format.next_roots import NextRoots
from replaystore.storage.format.root import EPISODES
from replaystore.storage.format.root_file import RootFile
from replaystore.storage.format.root_parsing import decode
from replaystore.storage.media.rows import EncodedRows
from replaystore.storage.snapshot import Snapshot
from replaystore.storage.sources import folder
from tests.storage.durability import forging
from tests.storage.durability.episodes import shrink_shards

ATTRS = {"100%d": '%b "synced":', "bytes": {"end": [0, 1]}}


def episode(tag, steps=2, text=False):
    arrays = {"observations": np.full(steps + 1, tag + 1.0), "actions": np.full(steps, tag + 1.0)}
    return arrays | {"metadata": {"tag": tag}} | ({"say": ["go"] * steps, "task": [str(tag)] * steps} if text else {})


@pytest.fixture(params=["plain", "edited ring with text"])
def roots(request, tmp_path, monkeypatch):
    """The bytes of the root after each of three appends."""
    shrink_shards(monkeypatch)
    is_plain = request.param == "plain"
    writer = rs.create(tmp_path / "store", sync=False, attrs=ATTRS, keep_episodes=None if is_plain else 2)
    writer.add_episodes(episode(tag, text=not is_plain) for tag in range(2))
    writer.save_stats("first", writer.dataset().stats("actions"))
    if not is_plain:
        writer.trim(1, 0, 1)
        writer.drop_field("say")
    found = []
    for tag in range(3):
        writer.add_episode(**{k: v for k, v in episode(tag, text=not is_plain).items() if k != "say"})
        found.append((tmp_path / "store/zarr.json").read_bytes())
    return found


def test_the_roots_of_appends_are_written_and_read_as_any_other(roots):
    older = decode(roots[0], "store")
    for data in roots[1:]:
        root = decode(data, "store")
        assert RootFile.of(root).data == data
        assert NextRoots(older, roots[0]).decode(data, older) == root
        assert root.attrs == ATTRS
        arrays = json.loads(data)["consolidated_metadata"]["metadata"]
        rows = {layout.name: root.extent(array)[1] for array, layout in root.layouts.items()}
        assert all(array["shape"][0] == rows[name] for name, array in arrays.items())


def test_a_forged_next_root_is_read_as_any_other_or_left_to_the_full_parser(roots):
    older = decode(roots[0], "store")
    parser, rng, accepted = NextRoots(older, roots[0]), random.Random(0), 0
    rest = roots[1][documents.SEAL_BYTES :]
    for number in re.finditer(rb"[0-9]+|true", rest[: rest.index(b"consolidated_metadata")]):
        for value in (0, 1, -1, "01", "1.0", rng.randrange(50), 1 << 30, 1 << 50, 1 << 57):
            forged = rest[: number.start()] + str(value).encode() + rest[number.end() :]
            if (root := parser.decode(documents.sealed(forged), older)) is not None:
                assert root == decode(documents.sealed(forged), "store")
                accepted += 1
            if forged != rest:
                assert parser.decode(roots[1][: documents.SEAL_BYTES] + forged, older) is None
    assert accepted > 30


def test_few_forged_rows_are_judged_as_many_are(tmp_path, monkeypatch):
    store = tmp_path / "store"
    writer = rs.create(store, sync=False)
    writer.add_episodes(map(episode, range(2)))
    data = rs.open(store)
    writer.add_episodes(map(episode, range(2)))

    def outcome(few_rows):
        monkeypatch.setattr(episode_table, "_FEW_ROWS", few_rows)
        try:
            table = view_of(data.refresh()).spans.table
        except DamagedStoreError as error:
            return str(error)
        return table.ascending, np.stack([table.ids, table.step_stops, table.flags, table.splits]).tolist()

    outcomes = []
    for row in (2, 3):
        sound = forging.read_record(store, EPISODES, row)
        for column in range(1, records.METADATA_CHECKSUM):
            for value in (-1, 0, sound[column] - 1, sound[column] + 1, 8, 2**63 - 1):
                forging.edit_record(store, EPISODES, row, dict(enumerate(sound)) | {column: value})
                outcomes.append(outcome(32))
                assert outcomes[-1] == outcome(0)
        forging.edit_record(store, EPISODES, row, dict(enumerate(sound)))
    assert {type(found) for found in outcomes} == {str, tuple}
    forging.flip(*forging.place_of(store, EPISODES, 3))
    assert outcome(32).count("is damaged at row 3")


@pytest.mark.parametrize("options", [{}, {"keep_episodes": 5}, {"compression": "zstd"}])
def test_refreshing_gives_what_opening_does(options, tmp_path, monkeypatch):
    shrink_shards(monkeypatch)
    writer, rng = rs.create(tmp_path / "store", sync=False, val_fraction=0.3, **options), random.Random(0)
    writer.add_episode(**episode(0), split="train")
    sampler = rs.Transitions(rs.open(writer.path).split("train"))
    for tag in range(25):
        older, before = sampler.data, sampler.data.ids
        writer.add_episodes([episode(tag, rng.choice([1, 2, 7]))] * rng.choice([1, 1, 1, 3]))
        sampler.refresh()
        opened = rs.Transitions(rs.open(writer.path).split("train"))
        np.testing.assert_equal(sampler.take(range(len(sampler))), opened.take(range(len(opened))))
        assert view_of(sampler.data).snapshot._history.marks == view_of(opened.data).snapshot._history.marks
        assert older.ids.tolist() == before.tolist()


@pytest.fixture
def sampled(tmp_path):
    writer = rs.create(tmp_path / "store", sync=False, val_fraction=0)
    writer.add_episode(**episode(0))
    return writer, rs.Transitions(rs.open(writer.path)), tmp_path / "store/actions/c.0"


def test_a_refresh_opens_no_file_of_a_field(sampled, monkeypatch):
    writer, sampler, _ = sampled
    writer.add_episode(**episode(1))
    opened, real = [], os.open
    monkeypatch.setattr(folder.os, "open", lambda path, *rest: opened.append(path) or real(path, *rest))
    sampler.refresh()
    assert sampler.take([3])["actions"].tolist() == [2]
    assert [os.path.relpath(path, writer.path) for path in opened] == ["zarr.json", "_episodes/c.0.0"]


def test_a_refresh_follows_a_shard_that_was_replaced_by_its_copy(sampled):
    writer, sampler, shard = sampled
    os.rename(shutil.copy(shard, shard.with_name("copy")), shard)
    writer.add_episode(**episode(1))
    sampler.refresh()
    assert sampler.take([3])["actions"].tolist() == [2]


def test_a_refresh_notices_a_shard_that_lacks_the_new_rows(sampled):
    writer, sampler, shard = sampled
    writer.add_episode(**episode(1))
    os.truncate(shard, forging.place_of(shard.parents[1], "actions", 3)[1])
    with pytest.raises(DamagedStoreError, match="cut short"):
        sampler.refresh()


def test_an_attr_changes_to_a_value_that_python_takes_for_equal():
    writer = rs.create(None, attrs={"value": 1})
    for value in (True, 1.0):
        writer.update_attrs({"value": value})
        assert type(rs.open(writer.path).attrs["value"]) is type(value)
    writer.update_attrs({"value": 1.0})
    assert writer.dataset().version == 2


def test_new_clips_are_stored_without_being_parsed_again(monkeypatch):
    monkeypatch.setattr(EncodedRows, "packet_table", lambda *_: pytest.fail("a clip was parsed"))
    writer = rs.create(None, compression=rs.Video())
    writer.add_episode(observations=np.zeros((3, 32, 32, 3), np.uint8))
    writer.add_rollouts(observations=np.zeros((2, 3, 32, 32, 3), np.uint8))
    assert len(writer.dataset()) == 3


def test_a_snapshot_of_rows_that_a_ring_has_freed_is_stale_and_not_damaged(tmp_path, monkeypatch):
    shrink_shards(monkeypatch)
    writer = rs.create(tmp_path / "store", sync=False, keep_episodes=2)
    writer.add_episode(**episode(0))
    older = view_of(writer.dataset()).snapshot
    writer.add_episodes(map(episode, range(9)))
    with pytest.raises(StaleSnapshotError, match="has freed rows"):
        Snapshot(older.source, older.root)
