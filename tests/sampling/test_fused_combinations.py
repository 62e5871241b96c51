"""Random combinations of options, stores and changes. The quick ways must give the batches of the plain one.

The quick ways are the fused path, groups of batches, and builders that are carried over a refresh. The plain way is a
sampler that is built anew, makes each batch alone, never fuses, and applies a `terminated_fn` before it plans.
"""

import json
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytest

import replaystore as rs
from replaystore._nesting import flatten
from tests.helpers import assert_same, counting, dataset_of, random_episode
from tests.sampling.live.runs import Run
from tests.storage.durability.episodes import shrink_shards

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SCALED = ["observations/desired_goal", "observations/joints", "hidden", "actions", "rewards", "costs"]
STRATEGIES = ["future", "final", "episode", "random", {"future": 2, "random": 1}]
FIELDS = [None, None, ["observations", "rewards"], ["actions"], ["observations/desired_goal", "costs", "hidden"]]


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def reward_fn(achieved, goal, info):
    return info["effort"] - np.abs(achieved - goal)[:, 0]


def terminated_fn(achieved, goal, info):
    return (achieved == goal)[:, 0] | (info["effort"] > 0.9)


def random_normalizer(rng):
    values = {path: (rng.normal(), 0.5 + rng.random()) for path in SCALED if rng.random() < 0.4}
    clips = {"clip": pick(rng, None, 1.0), "clip_raw": pick(rng, None, 1.5)}
    return rs.Normalizer.from_values(values, **clips) if values and rng.random() < 0.7 else None


def random_options(rng):
    hindsight = rs.Hindsight(
        reward_fn,
        terminated_fn=pick(rng, None, terminated_fn, terminated_fn),
        strategy=pick(rng, *STRATEGIES),
        k=pick(rng, 0.1, 4, np.inf),
    )
    return {
        "n_step": pick(rng, 1, 1, 2, 3, 20),
        "gamma": pick(rng, 0, 0.9, 1),
        "history": pick(rng, 1, 1, 2, 9),
        "summed": pick(rng, [], ["costs"], ["actions", "infos"]),
        "fields": pick(rng, *FIELDS),
        "normalize": random_normalizer(rng),
        "reward_transform": pick(rng, None, None, np.tanh),
        "hindsight": pick(rng, None, hindsight, hindsight),
        "seed": 0,
    }


def new_episode(rng):
    episode = random_episode(rng, int(rng.integers(1, 14)), *(rng.random(3) < [0.5, 0.3, 0.3]).tolist())
    episode["observations"]["camera"] = episode["observations"]["camera"][:, :6]  # wide only with a long history
    return episode


class Stores:
    """One store or a concat, and a selection of it."""

    def __init__(self, rng):
        self.rng = rng
        dtypes = {"infos/effort": pick(rng, "f8", "f4", "f2"), "observations/desired_goal": pick(rng, "f8", "f4", "f2")}
        self.writers = []
        for _ in range(pick(rng, 1, 1, 2)):
            ring = pick(rng, {}, {"keep_steps": 40}, {"keep_episodes": 4})
            compression = pick(rng, "raw", "raw", {pick(rng, *SCALED): "zstd"})
            writer = rs.create(
                None,
                val_fraction=0,
                sync=False,
                state_fields=["hidden"],
                dtypes=dtypes,
                compression=compression,
                **ring,
            )
            writer.add_episodes([new_episode(rng), long_episode(rng), new_episode(rng)])
            self.writers.append(writer)
        self.selection = pick(rng, "all", "all", "all", "train", "latest", "time", "assigned")
        self.can_change = self.selection not in ("time", "assigned")

    def data(self):
        parts = [writer.dataset() for writer in self.writers]
        data = rs.concat(parts) if len(parts) > 1 else parts[0]
        if self.selection == "time":
            return data.partition({"train": 0.1, "val": 0.9}, along="time")["val"]
        if self.selection == "assigned":
            return data.assign(bonus=np.arange(data.num_steps) % 5)
        if self.selection == "latest" and len(parts) == 1:
            return data.latest(episodes=4)
        return data.split("train") if self.selection == "train" else data

    def change(self, sampler):
        if not self.can_change:
            return
        rng = self.rng
        writer = pick(rng, *self.writers)
        data = writer.dataset()
        position = int(rng.integers(len(data)))
        edit = pick(rng, None, None, None, "delete", "trim", "update")
        if edit == "delete":
            writer.delete(data.ids[position])
        elif edit == "trim" and data.lengths[position] > 3:
            writer.trim(data.ids[position], pick(rng, 0, 1), pick(rng, None, -1))
        elif edit == "update":
            writer.update(data.ids[position], terminated=pick(rng, True, False))
        writer.add_episodes([new_episode(rng) for _ in range(pick(rng, 0, 0, 2))] + [long_episode(rng)])
        sampler.refresh()

    def close(self):
        for writer in self.writers:
            writer.close()


def long_episode(rng):
    """It has items whatever the options, so that a sampler is never empty."""
    while len((episode := new_episode(rng))["rewards"]) < 12:
        pass
    return episode


class Recording:
    def __init__(self, rng):
        options = {
            "num_envs": pick(rng, None, 3),
            "flush_every": pick(rng, None, 11),
            "compression": pick(rng, "raw", "raw", {"rewards": "zstd"}),
        }
        self.run = Run(int(rng.integers(1 << 30)), **options, keep_steps=pick(rng, 30, 1000), state_fields=["hidden"])
        self.run.reset(range(self.run.count))
        self.run.step()

    def data(self):
        return self.run.recorder.live()

    def change(self, sampler):
        for _ in range(6):
            self.run.act()
        while not len(self.transitions):
            self.run.act()

    def close(self):
        self.run.writer.close()


def wrapped(kind, data, options):
    """The sampler of that kind, and the `Transitions` in it."""
    inner = rs.Transitions(data, **options)
    if kind == "mix":
        return rs.Mix([inner, rs.Transitions(data, **options)], [1, 2]), inner
    return (rs.Prioritized(inner) if kind == "prioritized" else inner), inner


def play(seed, source_type):
    """For each round: the state before it, a function that builds the sampler anew, and the batches that it drew."""
    rng = np.random.default_rng(seed)
    source = source_type(rng)
    options = random_options(rng)
    kind = pick(rng, "plain", "plain", "mix", "prioritized")
    sampler, source.transitions = wrapped(kind, source.data(), options)
    size = pick(rng, 1, 7, 24)
    draw = pick(rng, lambda: sampler.sample(size), sampler.batches(size).__next__)
    for _ in range(3):
        change = pick(rng, None, "n_step", "gamma", "normalizer")
        if change == "normalizer":
            sampler.normalizer = random_normalizer(rng)
        elif change is not None:
            setattr(sampler, change, random_options(rng)[change])
        source.change(sampler)
        state = json.loads(json.dumps(sampler.state_dict()))
        batches = [draw() for _ in range(6)]
        yield state, lambda: wrapped(kind, source.data(), options)[0], batches
        if kind == "prioritized":
            sampler.update(batches[pick(rng, 0, -1)], rng.random(size) * 3)
    source.close()


@contextmanager
def the_plain_way():
    before_planning = property(lambda config: config.hindsight is not None)
    with (
        patch("replaystore.sampling.batch.builder.fusable_shape", lambda config: None),
        patch("replaystore.sampling.batch.config.SamplerConfig.terminates_before_planning", before_planning),
        patch("replaystore.sampling.iteration.batch_sources.BatchSource.group_size", lambda source, size: 1),
    ):
        yield


def check(seed, source_type):
    for state, build, batches in play(seed, source_type):
        with the_plain_way():
            fresh = build()
            fresh.load_state_dict(state)
            for batch in batches:
                expected = fresh.sample(len(batch["index"]))
                assert_same(batch, expected)
                assert list(flatten(batch)) == list(flatten(expected))


@pytest.mark.parametrize("source_type", [Stores, Recording])
@pytest.mark.parametrize("seed", range(20))
def test_the_quick_ways_give_the_plain_batches(seed, source_type, monkeypatch):
    monkeypatch.setattr("replaystore.sampling.batch.gather.Gatherer.skips", lambda *_: True)  # as if never cold
    monkeypatch.setattr("replaystore.recording.lanes._MIN_ROWS", 8)
    monkeypatch.setattr("replaystore.recording.lanes._MAX_ROWS", 8)
    if seed % 2:
        shrink_shards(monkeypatch)
    check(seed, source_type)


@pytest.mark.parametrize("source_type", [Stores, Recording])
@pytest.mark.parametrize("seed", range(12))
def test_windows_read_as_runs_are_those_read_row_by_row(seed, source_type, monkeypatch):
    monkeypatch.setattr("replaystore.sampling.windows.MIN_RUN", 1)
    if seed % 2:
        shrink_shards(monkeypatch)
    rng = np.random.default_rng(seed)
    source = source_type(rng)
    source.transitions = rs.Transitions(source.data(), n_step=2)
    scaled = {path: (rng.normal(), 2.0) for path in ("observations/joints", "actions")}
    options = {"fields": pick(rng, *FIELDS), "normalize": pick(rng, None, rs.Normalizer.from_values(scaled))}
    options |= pick(rng, {}, {"stride": 2}, {"per_episode": 3})
    sampler = rs.Windows(source.data(), steps=pick(rng, 1, 2), **options)
    for _ in range(3):
        source.change(sampler)
        while not len(sampler):
            source.change(sampler)
        indices = np.arange(len(sampler))
        with patch("replaystore.sampling.windows.WindowItems.plan", side_effect=AssertionError):
            batch = sampler.take(indices)
        with patch("replaystore.sampling.windows.WindowItems.plan_runs", return_value=None):
            expected = sampler.take(indices)
        assert_same(batch, expected)
        assert list(flatten(batch)) == list(flatten(expected))
    source.close()


@pytest.mark.parametrize(
    "options",
    [
        {"goals": {"goal": rs.Goals(strategy="final")}},
        {"normalize": ["rewards"]},
        {"reward_transform": np.tanh},
        {"derive": rs.deltas("observations")},
        {"metadata": {"task": ""}},
    ],
    ids=lambda options: next(iter(options)),
)
def test_runs_skip_no_option_of_windows(options):
    data = dataset_of([counting(12), counting(20, start=100)])
    sampler = rs.Windows(data, steps=8, **options)
    batch = sampler.take(range(len(sampler)))
    with patch("replaystore.sampling.windows.WindowItems.plan_runs", return_value=None):
        assert_same(batch, sampler.take(range(len(sampler))))
