"""Committing many episodes as arrays gives the store that adding them one by one gives."""

import subprocess
import sys

import numpy as np
import pytest

import replaystore as rs
from replaystore.dataset import buffering, grouping, runs
from replaystore.dataset.bulk import EpisodeArrays
from replaystore.dataset.dataset import view_of
from replaystore.dataset.writer import core_of
from replaystore.schema import TEXT
from replaystore.storage import commit
from replaystore.storage.format import checksums, records, root
from replaystore.views.splits import are_val, split_of
from replaystore.views.view import encode_metadata


def assert_same_store(found, expected):
    """Equal in all but the numbers of their commits."""
    found, expected = found.dataset(), expected.dataset()
    assert found.fields == expected.fields
    assert found.fingerprint == expected.fingerprint
    snapshots = [view_of(data).snapshot for data in (found, expected)]
    tables = [np.delete(s.records(s.live_rows()), [records.CHECK, records.COMMIT], axis=1) for s in snapshots]
    np.testing.assert_array_equal(*tables)
    assert len({(s.root.splits, s.root.next_id, s.root.first, s.root.end) for s in snapshots}) == 1
    np.testing.assert_equal(list(found), list(expected))


def one_step_episodes(count, **options):
    rows = {"observations": np.arange(2.0 * count), "actions": np.arange(count)}
    return EpisodeArrays(rows, np.ones(count, np.int64), np.zeros(count, np.int64), **options)


@pytest.mark.parametrize("options", [{}, {"keep_steps": 30, "compression": "zstd"}, {"compression": "png"}])
@pytest.mark.parametrize("max_flags", [1, 7])
def test_arrays_give_the_same_store_as_single_episodes(options, max_flags, monkeypatch):
    monkeypatch.setattr(commit, "_BLOCK_EPISODES", 7)
    rng = np.random.default_rng(max_flags)
    lengths = rng.integers(1, 5, 20)
    flags = rng.integers(0, max_flags + 1, 20)
    splits = rng.choice([-1, -1, -1, 0, 1], 20)
    metadata = [{"k": k} if k % 3 == 0 and k > 7 else None for k in range(20)]
    episodes = [
        {
            "observations/cell": rng.integers(0, 2, steps + 1),
            "observations/word": rng.choice(["a", "é"], steps + 1).astype(TEXT),
            "camera": rng.integers(0, 255, (steps + 1, 8, 8, 3), np.uint8),
            "actions": rng.random((steps, 2), np.float32),
            "rewards": rng.random((steps, 1), np.float32),
        }
        for steps in lengths
    ]
    slow, fast = (rs.create(None, val_fraction=0.4, state_fields=["camera"], **options) for _ in range(2))
    for k, episode in enumerate(episodes):
        slow.add_episode(
            **{"observations": None}
            | {name: rows[: lengths[k]] if flags[k] & 4 else rows for name, rows in episode.items()},
            terminated=bool(flags[k] & 1),
            resumed=bool(flags[k] & 2),
            split=["test", "extra", None][splits[k]],
            metadata=metadata[k],
        )
    rows = {name: np.concatenate([episode[name] for episode in episodes]) for name in episodes[0]}
    given = EpisodeArrays(rows, lengths, flags, splits, ["test", "extra"], None, list(map(encode_metadata, metadata)))
    assert core_of(fast).add_arrays(given).tolist() == list(range(20))
    assert given.published
    assert_same_store(fast, slow)


@pytest.mark.parametrize("fraction", [0, 0.1, 0.25, 1 / 3, 0.7, 0.999, 1e-30])
def test_the_split_of_many_ids_is_that_of_each(fraction):
    shuffled = np.random.default_rng(0).permutation(200)
    for ids in (np.arange(200), shuffled, shuffled + 2**55, np.arange(0)):
        for seed in (0, 2**64 - 1):
            expected = [split_of(episode_id, fraction, seed) == "val" for episode_id in ids.tolist()]
            assert are_val(ids, fraction, seed).tolist() == expected


def test_reserved_ids_are_used_in_any_order_and_the_rest_given_back(tmp_path):
    with rs.create(tmp_path / "a", sync=False) as writer:
        core = core_of(writer)
        assert (core.reserve_ids(4), core.reserve_ids(6)) == (range(4), range(4, 10))
        core.add_arrays(one_step_episodes(2, ids=np.array([2, 0])))
        core.add_arrays(one_step_episodes(1, ids=np.array([1])))
        for wrong in ([3, 3], [3, 10]):
            with pytest.raises(ValueError, match="distinct, and reserved"):
                core.add_arrays(one_step_episodes(2, ids=np.array(wrong)))
    with rs.append(tmp_path / "a", sync=False) as writer:
        assert writer.add_episode(observations=[0.0, 1.0], actions=[0]) == 3
        assert view_of(writer.dataset()).spans.ids.tolist() == [2, 0, 1, 3]


def test_ids_are_not_given_back_past_another_writer(tmp_path):
    first, second = (rs.append(tmp_path / "a", sync=False) for _ in range(2))
    core_of(first).reserve_ids(5)
    assert core_of(second).reserve_ids(5) == range(5, 10)
    core_of(first).reserve_ids(5)
    second.close()
    first.close()
    assert rs.append(tmp_path / "a", sync=False).add_episode(observations=[0.0, 1.0]) == 10


def one_by_one(writer, given, lengths):
    """`add_rollouts`, as calls of `add_episode`."""
    horizon = given["actions"].shape[1]
    for k, steps in enumerate(lengths):

        def cut(value, k=k, steps=steps):
            if isinstance(value, dict):
                return {name: cut(part) for name, part in value.items()}
            return value[k, : value.shape[1] - horizon + steps] if np.ndim(value) > 1 else value[k]

        writer.add_episode(**cut(given))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("state_rows", [3, 4])
@pytest.mark.parametrize("lengths", [None, [3, 1, 2, 3, 1, 2]])
def test_rollouts_give_the_same_store_as_single_episodes(lengths, state_rows, compiled, monkeypatch):
    monkeypatch.setattr(checksums, "MIN_COMPILED_EPISODES", 1 if compiled else 100)
    rng = np.random.default_rng(0)
    given = {
        "observations": {"arm": rng.random((state_rows, 6, 2)).swapaxes(0, 1), "on": rng.random((6, state_rows)) < 0.5},
        "actions": rng.integers(0, 9, (6, 3)).astype(">i2"),
        "rewards": rng.random((6, 3, 1), np.float32),
        "values": rng.random((6, state_rows)),
        "task": rng.choice(["lift", "抓"], (6, 3)),
        "terminated": rng.integers(0, 2, 6).astype(float),
        "split": [None, "test", None, None, "val", None],
        "metadata": [{"k": k} if k % 2 else None for k in range(6)],
    }
    slow, fast = (rs.create(None, val_fraction=0.5, dtypes={"observations/arm": "float32"}) for _ in range(2))
    for first_id in (0, 6):
        one_by_one(slow, given, lengths or [3] * 6)
        assert fast.add_rollouts(**given, lengths=lengths).tolist() == list(range(first_id, first_id + 6))
    assert fast.dataset().version == 2
    assert_same_store(fast, slow)
    assert rs.verify(fast.path).ok


def test_rollouts_as_video_with_one_value_for_all():
    frames = np.random.default_rng(0).integers(0, 255, (2, 3, 16, 16, 3), np.uint8)
    slow, fast = (rs.create(None, compression=rs.Video(), attrs={"fps": 5}) for _ in range(2))
    shared = {"terminated": True, "split": "test", "metadata": {"model": 1}}
    slow.add_episode(observations=frames[0], actions=[0, 1, 2], **shared)
    slow.add_episode(observations=frames[1, :2], actions=[3, 4], **shared)
    fast.add_rollouts(observations=frames, actions=[[0, 1, 2], [3, 4, 5]], lengths=[3, 2], **shared)
    assert_same_store(fast, slow)


@pytest.mark.parametrize("count", [40, 5000])
def test_a_resumed_episode_joins_the_split_of_the_rollout_that_it_continues(count):
    writer = rs.create(None, val_fraction=0.5)
    writer.add_rollouts(observations=np.arange(2 * count).reshape(count, 2))
    lasts = np.arange(2 * count - 39, 2 * count, 2)
    writer.add_rollouts(observations=np.stack([lasts[:10], -lasts[:10]], axis=1), resumed=True)
    for last in lasts[10:]:
        writer.add_episode(observations=[last, -last], resumed=True)
    splits = view_of(writer.dataset()).spans.splits
    assert splits[-20:].tolist() == splits[-40:-20].tolist()


@pytest.mark.parametrize("extra", [{}, {"far": np.int8(3)}, {"note": "é"}])
def test_every_rollout_of_a_large_call_can_be_resumed_in_any_order(extra, monkeypatch):
    monkeypatch.setattr(runs, "MIN_OPEN_RUNS", 4)
    monkeypatch.setattr(runs, "_MAX_UNLISTED_COMMITS", 2)
    writer = rs.create(None, val_fraction=0.5)
    rng = np.random.default_rng(0)

    def observations(envs, t):
        values = {name: np.full((len(envs), 2), value) for name, value in extra.items()}
        return values | {"at": 100.0 * envs[:, None] + [t, t + 1]}

    for envs in np.arange(200).reshape(5, 40):
        writer.add_rollouts(observations=observations(envs, 0))
    for t in range(1, 6):
        writer.add_rollouts(observations=observations(rng.permutation(envs), t), resumed=True)
    for env in envs[:10]:
        last = observations(np.array([env]), 6)
        writer.add_episode(observations={name: rows[0] for name, rows in last.items()}, resumed=True)
    found = {(episode["observations"]["at"][0] // 100, episode["split"]) for episode in writer.dataset()}
    assert len(found) == 200
    assert {split for env, split in found if env >= 160} == {"train", "val"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"actions": np.zeros((3, 2), int)}, "same number of rollouts"),
        ({"actions": np.zeros(2, int)}, r"\[rollouts, time"),
        ({"actions": np.zeros((2, 5), int)}, "T rows of each step field"),
        ({"actions": np.zeros((2, 2, 1), int)}, "have shape"),
        ({"actions": [[0, 0], [0, 0.5]]}, "0.5 without loss"),
        ({"actions": np.zeros((2, 2), complex)}, "has dtype"),
        ({"actions": np.ma.masked_equal([[0, 1], [0, 0]], 1)}, "masked"),
        ({"actions": None}, "lacks actions"),
        ({"costs": np.zeros((2, 2))}, "adds costs"),
        ({"lengths": [2, 0]}, "rollout 1 has 0"),
        ({"lengths": [3, 1]}, "between 1 and 2"),
        ({"lengths": [1.5, 1]}, "whole numbers"),
        ({"terminated": np.zeros((2, 2))}, "one for each of 2"),
        ({"terminated": [0, 2]}, "True or False"),
        ({"split": ["val"]}, "one for each of 2"),
        ({"split": ["val", 3]}, "must be text"),
        ({"metadata": [{}, 3]}, "must be a dict"),
    ],
)
def test_bad_rollouts_are_refused_together(change, message):
    writer = rs.create(None)
    good = {"observations": np.zeros((2, 3)), "actions": np.zeros((2, 2), int)}
    writer.add_rollouts(**good)
    with pytest.raises(rs.ReplayStoreError, match=message):
        writer.add_rollouts(**good | change)
    assert len(writer.dataset()) == 2


def test_padding_is_not_checked_and_no_rollouts_are_no_commit():
    writer = rs.create(None, dtypes={"actions": "int8"})
    assert len(writer.add_rollouts(observations=np.zeros((0, 3)))) == 0
    with pytest.warns(UserWarning, match="Only terminated="):
        writer.add_rollouts(observations=[[0, 1, 2]], actions=[[1, np.nan]], dones=[[0, 0]], lengths=1)
    assert writer.dataset().version == 1
    assert writer.dataset()[0]["actions"].tolist() == [1]


def varied_episodes(nested):
    """Most can be copied as they are, and the others need converting or take the long way."""
    rng = np.random.default_rng(0)
    for k in range(60):
        steps = 1 + k % 4
        cells = rng.integers(0, 2, (steps + (k % 7 != 6), 2)).astype([float, "f4", "i8", ">f8", "?"][k % 5])
        yield {
            "observations": {"cells": np.asfortranarray(cells)} if nested else cells,
            "actions": [True] * steps if k % 11 == 5 else rng.integers(0, 3, steps, np.uint8).view(bool),
            "rewards": rng.random((steps, 1) if k % 13 == 12 else steps, np.float32),
            "terminated": [True, np.False_, 0, False][k % 4],
            "resumed": k % 3 == 0,
            "split": {20: "test", 21: "val", 30: "test"}.get(k),
            "metadata": {"k": k} if k % 6 == 0 else None,
        }


@pytest.mark.parametrize("nested", [False, True])
def test_buffered_episodes_give_the_same_store_as_single_ones(nested, monkeypatch):
    monkeypatch.setattr(grouping, "_FIRST_GROUP_EPISODES", 2)
    monkeypatch.setattr(grouping, "_BUFFER_EPISODES", 20)
    slow, fast = (rs.create(None, val_fraction=0.5) for _ in range(2))
    assert fast.add_episodes(varied_episodes(nested)) == [slow.add_episode(**e) for e in varied_episodes(nested)]
    assert fast.dataset().version == 4
    assert_same_store(fast, slow)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"actions": np.array([0.5])}, "without loss"),
        ({"actions": np.array(1)}, "single value"),
        ({"actions": np.ma.masked_equal([1], 1)}, "masked"),
        ({"actions": np.array(["1"])}, "is stored as"),
        ({"actions": np.zeros(0, int), "observations": np.zeros(1)}, "at least one step"),
        ({"observations": np.array([2**53 + 1, 0])}, "without loss"),
        ({"observations": np.zeros(3)}, "T rows"),
        ({"costs": np.zeros(1)}, "adds costs"),
        ({"terminated": 2}, "one bool"),
        ({"metadata": 3}, "must be a dict"),
        ({"split": "one too many"}, "splits"),
    ],
)
def test_a_refused_episode_keeps_the_buffered_ones_before_it(change, message, monkeypatch):
    for module in (root, buffering):
        monkeypatch.setattr(module, "MAX_SPLITS", 3)
    writer = rs.create(None)
    good = {"observations": np.zeros(2), "actions": np.zeros(1, int)}
    writer.add_episode(**good)
    with pytest.raises(rs.ReplayStoreError, match=message) as caught:
        writer.add_episodes([good, good | {"split": "test"}, good | change, good])
    assert caught.value.__notes__ == ["add_episodes committed the 2 episodes before this."]
    assert len(writer.dataset()) == 3


def test_only_a_very_large_commit_loads_numba():
    program = """
import sys, numpy as np, replaystore as rs
writer = rs.create(None)
writer.add_rollouts(observations=np.zeros((1000, 2)))
writer.add_episodes([{"observations": np.zeros(2)}] * 21_000)
assert "numba" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
