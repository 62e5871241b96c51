"""`metadata=`: the episodes' metadata in batches."""

import json
import pickle
from itertools import islice

import numpy as np
import pytest

import replaystore as rs
from replaystore import errors
from replaystore.schema import TEXT
from replaystore.storage.snapshot import Snapshot
from tests.helpers import assert_same, counting, dataset_of

KEYS = ["task", "robot/arm", "score", "success"]


def episode(k):
    metadata = {"task": f"put block number {k % 3} on 抓", "robot": {"arm": k}, "score": k / 2, "success": k % 2 == 0}
    return counting(2 + k % 3, metadata=metadata)


def having(*values):
    return dataset_of([counting(1, metadata={} if value is ... else {"x": value}) for value in values])


def check(batch):
    ids = batch["episode_id"]
    tasks = np.array([f"put block number {k % 3} on 抓" for k in ids], TEXT)
    assert_same(batch["metadata"], {"task": tasks, "robot": {"arm": ids}, "score": ids / 2, "success": ids % 2 == 0})


@pytest.mark.parametrize("shuffle", [True, False, "blocks"])
def test_every_sampler_gives_the_metadata_of_each_rows_episode(shuffle):
    data = dataset_of(map(episode, range(9)))
    pieces = data.partition({"early": 0.5, "late": 0.5}, along="time")["late"]
    first, second = (rs.Transitions(part, metadata=KEYS, seed=0) for part in (data[[7, 2, 5, 0]], pieces))
    windows = pickle.loads(pickle.dumps(rs.Windows(data, steps=2, pad=(1, 1), metadata=KEYS)))
    for sampler in (first, second, windows, rs.Mix([first, second], [1, 2])):
        for batch in [*(sampler.sample(4) for _ in range(4)), *islice(sampler.batches(3, shuffle=shuffle), 5)]:
            check(batch)
    for batch in [*windows.epoch(5, shuffle=shuffle), rs.Prioritized(first).sample(8)]:
        check(batch)
    assert "metadata" not in rs.Transitions(data).sample(1)


@pytest.mark.parametrize("select", [lambda d: d, lambda d: d.split("train"), lambda d: d.latest(episodes=3)])
@pytest.mark.parametrize("keep", [None, 4])
def test_refresh_reads_only_new_episodes(monkeypatch, select, keep):
    read = []
    metadata = Snapshot.metadata
    monkeypatch.setattr(Snapshot, "metadata", lambda self, rows: read.append(len(rows)) or metadata(self, rows))
    with rs.create(None, keep_episodes=keep, val_fraction=0.3) as writer:
        writer.add_episode(**episode(0))
        sampler = rs.Transitions(select(writer.dataset()), metadata=KEYS)
        count = 1
        for added in (1, 2, 1, 6, 1, 1):
            before = set(sampler.data.ids)
            epoch = sampler.epoch(100)
            writer.add_episodes(map(episode, range(count, count + added)))
            count += added
            read.clear()
            sampler.refresh()
            assert sum(read) == len(set(sampler.data.ids) - before)
            check(sampler.take(range(len(sampler))))
            check(next(epoch))
        writer.delete(sampler.data.ids[1:2])  # `latest` then reaches further back
        sampler.refresh()
        check(sampler.take(range(len(sampler))))


def test_an_episode_that_lacks_the_key_is_refused_unless_there_is_a_default():
    data = having("a", ..., None)
    with pytest.raises(errors.UnknownNameError, match="Episode 1 has no metadata 'x'"):
        rs.Transitions(data, metadata=["x"])
    with pytest.raises(errors.UnknownNameError, match=r"no metadata 'y'. It has: \['x'\]"):
        rs.Transitions(data, metadata="y")
    assert rs.Transitions(data, metadata={"x": "?"}).take(range(3))["metadata"]["x"].tolist() == ["a", "?", "?"]


def test_a_refused_refresh_leaves_the_sampler_as_it_was():
    with rs.create(None) as writer:
        writer.add_episode(**episode(0))
        sampler = rs.Transitions(writer.dataset(), metadata=KEYS)
        writer.add_episodes([episode(1), counting(1, metadata=episode(2)["metadata"] | {"task": 3})])
        with pytest.raises(errors.InvalidTypeError, match="is 3 in episode 2, but text"):
            sampler.refresh()
        check(sampler.sample(4))
        writer.delete([2])
        sampler.refresh()
        check(sampler.take(range(5)))


def test_whole_numbers_become_floats_at_the_first_fraction_and_stay_so():
    with rs.create(None, keep_episodes=2) as writer:
        writer.add_episode(**counting(1, metadata={"x": 1}))
        sampler = rs.Transitions(writer.dataset(), metadata=["x"])
        for value, expected in [(2, [1, 2]), (0.5, [2, 0.5]), (3, [0.5, 3]), (4, [3.0, 4.0])]:
            writer.add_episode(**counting(1, metadata={"x": value}))
            sampler.refresh()
            for each in (sampler, pickle.loads(pickle.dumps(sampler))):
                assert_same(each.take([0, 1])["metadata"], {"x": np.array(expected)})


@pytest.mark.parametrize(
    ("values", "metadata", "message"),
    [
        (["a", 1], ["x"], "is 1 in episode 1, but text"),
        ([1, True], ["x"], "is True in episode 1, but a number"),
        ([1], {"x": ""}, "or by default"),
        ([[1, 2]], ["x"], "takes text, numbers and bools"),
        ([2**63], ["x"], "int64 cannot hold"),
        ([2**53 + 1, 0.5], ["x"], "float64 cannot hold"),
        (["\ud800"], ["x"], "not valid Unicode"),
        ([1], True, "list of keys"),
        ([1], {"x": [0]}, "The default"),
        ([1], ["x", "x/y"], "both a value and a group"),
    ],
)
def test_bad_metadata(values, metadata, message):
    data = having(*values)
    with pytest.raises(rs.ReplayStoreError, match=message):
        rs.Transitions(data, metadata=metadata)


def test_states_hold_the_keys_and_their_defaults():
    data = having(1.5)
    state = json.loads(json.dumps(rs.Transitions(data, metadata={"x": np.nan}).state_dict()))
    rs.Transitions(data, metadata={"x": np.float64("nan")}).load_state_dict(state)
    for metadata in (None, ["x"], {"x": 0.0}):
        with pytest.raises(errors.InvalidValueError, match="saved with arguments"):
            rs.Transitions(data, metadata=metadata).load_state_dict(state)


def test_a_task_that_is_asked_for_as_a_field_points_to_metadata():
    with rs.create(None) as writer:
        writer.add_episode(observations=[0, 1], actions=[0], metadata={"task": "wipe"})
        with pytest.raises(KeyError, match=r"pass metadata=\['task'\]"):
            rs.Transitions(writer.dataset(), fields=["actions", "task"])
