"""Live samplers together with the other features."""

import copy
import json
import threading

import gymnasium
import numpy as np
import pytest

import replaystore as rs
from replaystore._nesting import flatten
from replaystore.sampling.batch.fused import fusable_shape
from replaystore.sampling.batch.gather import Gatherer
from replaystore.sampling.live.index import _search
from tests.gym.scripted import MODES, Scripted, vector
from tests.helpers import assert_same, counting, dataset_of
from tests.sampling.live.runs import Run, everything, names
from tests.sampling.test_fused import made_in_steps


def play(recorder, steps, start=0, ends=True, **labels):
    """The episode that `counting` makes."""
    recorder.reset(float(start), **labels)
    for t in range(steps):
        episode_id = recorder.step(float(start + t), start + t, start + t + 1.0, truncated=ends and t == steps - 1)
    return episode_id


@pytest.mark.parametrize("history", [1, 3])
@pytest.mark.parametrize("n_step", [1, 4])
@pytest.mark.parametrize("normalized", [(), ("observations/joints", "hidden", "actions", "costs", "rewards")])
def test_the_fused_batch_is_the_general_one_to_the_bit(n_step, history, normalized):
    run = Run(4, num_envs=3, keep_steps=40, flush_every=7, compression="raw")
    normalize = rs.Normalizer.from_values(dict.fromkeys(normalized, (0.3, 1.7))) if normalized else None
    options = {"n_step": n_step, "history": history, "summed": ["costs"], "normalize": normalize}
    options["reward_transform"] = np.tanh if history > 1 else None
    builder = rs.Transitions(run.recorder.live(), **options)._builder
    for _ in range(25):
        run.act()
        if len(indices := np.arange(len(builder))):
            fused = builder.make(indices, indices, Gatherer(prefetch=False))
            assert builder._fused._layouts[len(indices)].joint_reads.size
            assert_same(fused, made_in_steps(builder, indices, indices))
    assert len(indices) > 10


@pytest.mark.parametrize("value", [0, False, 0.1, ("actions",), print])
def test_an_option_that_the_fused_batch_does_not_know_turns_it_off(value):
    recorder = rs.Recorder(rs.create(None))
    play(recorder, 2)
    builder = rs.Transitions(recorder.live(), n_step=2, history=2)._builder
    for options in builder.config, builder.config.items:
        assert fusable_shape(builder.config) is not None
        vars(options)["added_later"] = value
        assert fusable_shape(builder.config) is None
        del vars(options)["added_later"]


@pytest.mark.parametrize("counts", [[5], [3] * 40, [0, 0, 4, 0, 1, 0], [0, 0], [1] * 20 + [90], [90, *range(20)]])
def test_the_search_for_an_episode_is_numpys(counts):
    totals = np.cumsum([7, 2, *counts])
    items = np.arange(-3, sum(counts) + 3)
    found = np.empty_like(items)
    _search(totals, 1, len(counts), items, 9, found)
    assert found.tolist() == np.maximum(totals[1:-1].searchsorted(items + 9, "right"), 1).tolist()


def test_a_recorder_turns_live_in_mid_episode():
    writer = rs.create(None, val_fraction=0)
    recorder = rs.Recorder(writer)
    play(recorder, 2, ends=False, metadata={"task": "a"}, split="val")
    recorder.flush()
    recorder.step(2.0, 2, 3.0)
    sampler = rs.Transitions(recorder.live("val"), metadata="task")
    assert names(everything(sampler)) == [(0, 0), (0, 1), (1, 0)]
    assert recorder.step(3.0, 3, 4.0) is None
    assert recorder.finish(terminated=True, metadata={"task": "b"}) == 1
    assert everything(sampler)["metadata/task"].tolist() == ["a", "a", "b", "b"]
    play(recorder, 2, ends=False, metadata={"task": "c"}, split="val")
    assert everything(sampler)["metadata/task"].tolist()[4:] == ["c", "c"]
    recorder.discard()
    assert repr(sampler).startswith("<Transitions: 4 items in 2 episodes")
    writer.close()
    labels = {"terminated": True, "resumed": True, "split": "val", "metadata": {"task": "b"}}
    assert_same(writer.dataset()[1], counting(2, 2, **labels))


@pytest.mark.parametrize("mode", [None, *MODES])
def test_a_recorded_environment(mode):
    writer = rs.create(None)
    with rs.gym.record(Scripted(3) if mode is None else vector(mode, (3, 3)), writer, infos="t") as env:
        sampler = rs.Transitions(env.live(), metadata={"seed": -1})
        env.reset(seed=7)
        for t in range(3):
            env.step(0 if mode is None else [0, 0])
            batch = everything(sampler)
            assert batch["infos/t"].tolist() == batch["next_observations"][:, 2].tolist()
            assert batch["t"].tolist() == list(range(t + 1)) * (1 if mode is None else 2)
            assert np.array_equal(batch["metadata/seed"], 7 + batch["episode_id"])
    assert isinstance(env, gymnasium.Env) == (mode is None)
    assert "env" in writer.dataset().attrs
    assert_same(everything(sampler), everything(rs.Transitions(writer.dataset(), metadata={"seed": -1})))


@pytest.mark.parametrize("compression", ["raw", "png", "zstd"])
def test_pictures_and_text(compression):
    rng = np.random.default_rng(0)
    recorder = rs.Recorder(rs.create(None, compression=compression), num_envs=2)
    options = {"steps": 2, "fields": ["observations", "said"], "resize": (8, 8)}
    sampler = rs.Windows(recorder.live(), **options)
    recorder.reset(rng.integers(0, 256, (2, 16, 16, 3), np.uint8))
    seen = {}
    for t in range(14):
        pictures = rng.integers(0, 256, (2, 16, 16, 3), np.uint8)
        recorder.step(None, None, pictures, [t % 4 == 3, t == 8], final_observations=~pictures, said=[f"é{t}", ""])
        if t:
            batch = everything(sampler)
            for name, frames, said in zip(names(batch), batch["observations"], batch["said"], strict=True):
                assert seen.setdefault(name, (frames.tolist(), said.tolist())) == (frames.tolist(), said.tolist())
    recorder.close()
    assert_same(everything(sampler), everything(rs.Windows(sampler.data, **options)))


def test_other_changes_to_the_store_are_taken_in():
    writer = rs.create(None, keep_steps=100)
    recorder = rs.Recorder(writer)
    sampler = rs.Prioritized(rs.Transitions(recorder.live()))

    def starts():
        batch = everything(sampler)
        return batch["observations"][batch["t"] == 0].tolist()

    first = play(recorder, 2)
    play(recorder, 2, 10, ends=False)
    sampler.update(sampler.take([1, 3]), [0.25, 0.5])
    writer.add_episode(**counting(2, 20))
    assert starts() == [0, 20, 10]
    with rs.append(writer.path) as other:
        other.add_episode(**counting(2, 30))
    sampler.refresh()
    assert starts() == [0, 20, 30, 10]
    assert sampler.state_dict()["raw_priorities"] == pytest.approx([1, 0.25, 1, 1, 1, 1, 1, 0.5], abs=1e-5)
    writer.delete(first)
    assert starts() == [20, 30, 10]
    writer.set_capacity(keep_steps=4, evict=True)
    recorder.step(0.0, 0, 0.0, True)
    assert starts() == [10]
    assert sampler.state_dict()["raw_priorities"] == pytest.approx([1, 0.5, 1], abs=1e-5)


def test_a_mix_with_demonstrations_and_the_torch_loader():
    recorder = rs.Recorder(rs.create(None))
    demos = rs.Transitions(dataset_of([counting(5, 100)]))
    mix = rs.Mix([demos, rs.Transitions(recorder.live())], [1, 3], seed=0)
    batches = iter(rs.torch.loader(mix, 256))
    recorder.reset(0.0)
    for t in range(5):
        recorder.step(0.0, 0, t + 1.0)
        batch = next(batches)
        assert batch["source"].sum() == 192
        assert set(batch["observations"][batch["source"] == 1].tolist()) == set(range(t + 1))
        assert set(mix.sample(256)["observations"].tolist()) == {*range(t + 1), *range(100, 105)}
    mix.refresh()
    with pytest.raises(rs.ReplayStoreError, match="cannot be pickled"):
        copy.deepcopy(mix)


def test_statistics_are_of_the_finished_episodes():
    recorder = rs.Recorder(rs.create(None, val_fraction=0))
    with pytest.raises(rs.ReplayStoreError, match="there is none yet"):
        rs.Transitions(recorder.live(), normalize=True)
    play(recorder, 2, ends=False)
    for quantiles in ([], [0.5]):
        with pytest.raises(rs.ReplayStoreError, match="of finished episodes, and there is none yet"):
            rs.Transitions(recorder.live()).stats(quantiles=quantiles)
    recorder.discard()
    play(recorder, 2)
    sampler = rs.Transitions(recorder.live(), normalize=True)
    play(recorder, 2, 10)
    play(recorder, 2, 1000, ends=False)
    assert everything(sampler)["observations"][1] == 0
    sampler.refresh(renormalize=True)
    raw = np.array([0, 1, 10, 11, 1000, 1001])
    np.testing.assert_allclose(everything(sampler)["observations"], (raw - 6) / np.std([0, 1, 2, 10, 11, 12]), 1e-6)


def test_a_wrong_field_is_refused_once_the_fields_are_known():
    recorder = rs.Recorder(rs.create(None))
    sampler = rs.Transitions(recorder.live(), fields=iter(["cost"]))
    play(recorder, 1)
    for _ in range(2):
        with pytest.raises(rs.ReplayStoreError, match="no field 'cost'"):
            sampler.sample(1)


def test_a_run_resumes_with_its_priorities_although_the_ring_has_moved_on(tmp_path):
    def opened():
        recorder = rs.Recorder(rs.append(tmp_path / "run", keep_steps=9, sync=False))
        return recorder, rs.Prioritized(rs.Transitions(recorder.live(), seed=0))

    recorder, sampler = opened()
    for start in 0, 10, 20:
        play(recorder, 3, start, ends=start < 20)
    batch = sampler.take(range(9))
    sampler.update(batch, batch["observations"] + 1)
    state = json.loads(json.dumps(sampler.state_dict()))
    expected = sampler.sample(16)
    sampler.load_state_dict(state)
    assert_same(sampler.sample(16), expected)
    recorder.step(23.0, 0, 24.0)
    recorder.close()
    recorder, resumed = opened()
    with pytest.raises(rs.ReplayStoreError, match="strict=False"):
        resumed.load_state_dict(state)
    resumed.load_state_dict(state, strict=False)
    assert play(recorder, 1, 30) > 2
    assert flatten(resumed.take(range(8)))["observations"].tolist() == [10, 11, 12, 20, 21, 22, 23, 30]
    assert resumed.state_dict()["raw_priorities"] == pytest.approx([11, 12, 13, 21, 22, 23, 23, 23])


@pytest.mark.parametrize("has_moved", [False, True])
@pytest.mark.parametrize(("first", "later"), [(1, 3), (3, 1)])
def test_priorities_are_loaded_for_the_items_of_the_saved_n_step(first, later, has_moved):
    recorder = rs.Recorder(rs.create(None))
    play(recorder, 5, ends=False)
    saved, resumed = (rs.Prioritized(rs.Transitions(recorder.live(), n_step=first)) for _ in range(2))
    saved.n_step = later
    saved.update(saved.take(range(len(saved))), np.linspace(0.1, 0.5, len(saved)))
    state = saved.state_dict()
    if has_moved:
        recorder.step(5.0, 5, 6.0)
    resumed.load_state_dict(state, strict=not has_moved)
    assert resumed.state_dict()["raw_priorities"] == saved.state_dict()["raw_priorities"]


def test_one_thread_records_while_another_samples():
    recorder = rs.Recorder(rs.create(None, keep_steps=30))
    sampler = rs.Prioritized(rs.Transitions(recorder.live(), n_step=2))
    play(recorder, 5)
    actor = threading.Thread(target=lambda: [play(recorder, 5, 10 * k) for k in range(1, 40)])
    actor.start()
    while actor.is_alive():
        batch = sampler.sample(16)
        assert np.array_equal(batch["observations"], 10 * batch["episode_id"] + batch["t"])
        assert np.array_equal(batch["next_observations"], 10 * batch["episode_id"] + np.minimum(batch["t"] + 2, 5))
        sampler.update(batch, batch["rewards"])
    assert sampler.data.ids.tolist() == list(range(34, 40))
