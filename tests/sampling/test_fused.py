"""Transitions that are made in few calls are those of the general way, to the bit."""

import threading

import numpy as np
import pytest

import replaystore as rs
from replaystore.sampling.batch.builder import finished
from replaystore.sampling.batch.gather import Gatherer
from replaystore.storage.columns import kernels
from tests.helpers import assert_same, counting, dataset_of, random_episode


def made_in_steps(builder, indices, keys):
    batch, pending = builder.read_in_steps(indices, keys, Gatherer(prefetch=False))
    return batch if pending is None else finished(batch, pending)


def assert_fused_is_general(sampler, indices):
    """Returns how many fields were gathered jointly."""
    builder, keys = sampler._builder, indices * 7919
    fused = builder.make(indices, keys, Gatherer(prefetch=False))
    general = made_in_steps(builder, indices, keys)
    assert_same(fused, general)
    assert list(fused) == list(general)
    assert all(values.flags.c_contiguous and values.flags.aligned for values in fused.values())
    return len(builder._fused._layouts[len(indices)].joint_reads)


def test_a_concat_with_raw_compressed_and_text_fields():
    rng = np.random.default_rng(0)
    stores = []
    for steps in 3, 5:
        episodes = [random_episode(rng, steps, k == 0, k == 1, k == 2) | {"note": ["a"] * steps} for k in range(3)]
        stores.append(dataset_of(episodes, state_fields=["hidden"], compression={"costs": "zstd"}))
    sampler = rs.Transitions(rs.concat(stores), fields=["observations/joints", "rewards", "costs", "note"], history=2)
    assert assert_fused_is_general(sampler, np.arange(len(sampler))) == 2


def test_new_episodes_and_settings_reach_the_fused_batch():
    with rs.create(None, keep_steps=20) as writer:
        writer.add_episode(**counting(4))
        sampler = rs.Transitions(writer.dataset())
        for number in range(1, 12):
            writer.add_episode(**counting(3 + number % 4, start=100 * number))
            sampler.refresh()
            if number % 3 == 0:
                sampler.n_step, sampler.gamma = number // 3, 1 / number
            if number == 8:
                sampler.normalizer = rs.Normalizer.from_values({"observations": (3.0, 2.0)})
            assert assert_fused_is_general(sampler, np.array([0, 1, len(sampler) - 1])) == (3 if number < 8 else 2)


def test_a_kept_label_or_reward_does_not_keep_the_observations():
    sampler = rs.Transitions(dataset_of([counting(4)]))
    batch = sampler._builder.make(np.arange(4), np.arange(4), Gatherer(prefetch=False))
    for key in "index", "t", "episode_id", "rewards":
        assert batch[key].base is not batch["observations"].base


@pytest.mark.parametrize("groups", [1, 2, 3])
def test_rows_of_every_short_size_are_copied_whole_and_no_further(groups):
    rng = np.random.default_rng(0)
    for size in range(1, 140):
        stored, rows = rng.integers(1, 256, (5, size), np.uint8), rng.integers(-1, 5, (groups, 7))
        out = np.full((rows.size + 1, size), 7, np.uint8)
        kernels.copy(np.where(rows < 0, 0, stored.ctypes.data + rows * size), size, out.ctypes.data)
        assert np.array_equal(out[:-1], (stored[rows] * (rows >= 0)[..., None]).reshape(-1, size))
        assert (out[-1] == 7).all()


@pytest.mark.parametrize("fields", [None, ["actions"]])
def test_a_terminated_fn_gets_one_batch_at_a_time_although_they_are_read_as_a_group(fields):
    sizes, threads = [], set()

    def reached(achieved, goal, info):
        sizes.append(len(goal))
        threads.add(threading.get_ident())
        return (achieved == goal).all(-1) | (info["effort"] > 0.8)

    rng = np.random.default_rng(0)
    data = dataset_of([random_episode(rng, 3, k % 2, k == 4, False) for k in range(9)], state_fields=["hidden"])
    hindsight = rs.Hindsight(reached, terminated_fn=reached, strategy="episode")
    grouped, alone = (rs.Transitions(data, hindsight=hindsight, fields=fields, seed=0) for _ in range(2))
    for _ in range(30):
        alone.load_state_dict(grouped.state_dict())
        assert_same(grouped.sample(5), alone.sample(5))
    assert grouped._prefetched.group_size > 8
    assert sum(len(batch["t"]) for batch in grouped.epoch(5)) == len(grouped) == 27
    assert max(sizes) == 5
    assert threads == {threading.get_ident()}


def test_a_live_batch_follows_a_field_to_a_wider_dtype():
    recorder = rs.Recorder(rs.create(None))
    recorder.reset(0.0)
    recorder.step(1, 0.0, 1.0)
    sampler = rs.Transitions(recorder.live())
    assert assert_fused_is_general(sampler, np.array([0, 0])) == 3
    recorder.step(0.5, 0.0, 2.0)
    assert assert_fused_is_general(sampler, np.array([0, 1])) == 3
    assert sampler.take([0, 1])["actions"].tolist() == [1, 0.5]
