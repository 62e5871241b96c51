"""Committing many episodes as arrays gives the store that adding them one by one gives."""

import numpy as np
import pytest

import replaystore as rs
from replaystore.dataset.bulk import EpisodeArrays
from replaystore.dataset.dataset import view_of
from replaystore.dataset.writer import core_of
from replaystore.schema import TEXT
from replaystore.storage import commit
from replaystore.storage.format import records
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
