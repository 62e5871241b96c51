"""`Steps` and `Sequences` give what plain loops give, with every feature that they share with other samplers."""

import pickle
from functools import partial
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import replaystore as rs
from replaystore._nesting import flatten
from replaystore.storage.columns.raw import RawColumn
from tests import reference
from tests.helpers import assert_same, counting, dataset_of
from tests.sampling import test_encoded_fields as encoded
from tests.sampling.live.runs import Run, everything
from tests.sampling.live.test_against_reference import RUNS, SCALES
from tests.sampling.test_against_reference import build, common
from tests.sampling.test_encoded_fields import data, decoded  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:The ring buffer has")
OFFSETS = {"observations": [-1, 0, 2], "actions": range(3)}
KINDS = {"steps": partial(rs.Steps, offsets=OFFSETS), "sequences": partial(rs.Sequences, steps=7)}
every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
offset_lists = st.lists(st.integers(-10, 10), min_size=1, max_size=4)
offset_dicts = st.sampled_from(["observations", "observations/joints"]).flatmap(
    lambda name: st.dictionaries(st.sampled_from([name, "hidden", "actions", "rewards", "infos"]), offset_lists)
)


def assert_items(sampler, rows):
    assert len(sampler) == len(rows)
    if rows:
        assert_same(everything(sampler), encoded.expected_batch(rows), exact=False)


def with_options(normalize, transform):
    """As a sampler takes them, and as the model does."""
    normalizer = rs.Normalizer.from_values(SCALES) if normalize else None
    model = {"affines": normalizer and normalizer._affines, "transform": transform}
    return {"normalize": normalizer, "reward_transform": transform}, model


@settings(max_examples=35)
@given(**common, offsets=offset_dicts)
def test_steps(shape_list, selection, normalize, transform, offsets):
    dataset, model = build(shape_list, selection)
    options, same = with_options(normalize, transform)
    if model:
        rows = [reference.step(episode, t, offsets, **same) for episode, t in reference.step_starts(model)]
        assert_items(rs.Steps(dataset, offsets=offsets, **options), rows)


@settings(max_examples=35)
@given(**common, steps=st.sampled_from([1, 2, 3, 7, 16]))
def test_sequences(shape_list, selection, normalize, transform, steps):
    dataset, model = build(shape_list, selection)
    options, same = with_options(normalize, transform)
    if rows := reference.sequences(model, steps, **same):
        sampler = rs.Sequences(dataset, steps=steps, **options)
        assert_items(sampler, rows)
        assert_items(sampler, rows)  # now that the pages are mapped, runs are copied whole
    else:
        with pytest.raises(rs.ReplayStoreError, match=r"too few for a sequence|no episodes"):
            rs.Sequences(dataset, steps=steps)


def test_worked_values():
    dataset = dataset_of([counting(2, 1, terminated=True, metadata={"k": "a"}), counting(1, 7, metadata={"k": "b"})])
    offsets = {"observations": [-1, 0, 1], "actions": [0, 1]}
    batch = rs.Steps(dataset, offsets=offsets, goals={"goal": rs.Goals("final")}).take([0, 1, 2])
    assert batch["observations"].tolist() == [[1, 1, 2], [1, 2, 3], [7, 7, 8]]
    assert batch["actions"].tolist() == [[1, 2], [2, 2], [7, 7]]
    assert batch["valid"]["actions"].tolist() == [[True, True], [True, False], [True, False]]
    assert (batch["goal"].tolist(), batch["goal_offset"].tolist()) == ([3, 3, 8], [2, 1, 1])
    stats = rs.Stats.of(batch)
    assert [stats[name].count for name in ("observations", "actions", "rewards", "goal")] == [7, 4, 3, 3]

    batch = rs.Sequences(dataset, steps=4, metadata=["k"]).take([0, 1])
    assert batch["observations"].tolist() == [[1, 2, 3, 7], [2, 3, 7, 8]]
    assert batch["actions"].tolist() == [[1, 2, 0, 7], [2, 0, 7, 0]]
    assert batch["rewards"].tolist() == [[0, 1, 2, 0], [1, 2, 0, 7]]
    assert batch["is_terminal"][1].tolist() == [False, True, False, False]
    assert batch["metadata"]["k"].tolist() == [list("aaab"), list("aabb")]
    counts = {name: stats.count for name, stats in rs.Stats.of(batch).items()}
    assert counts == {"observations": 8, "actions": 5, "rewards": 5}


def test_video_and_text(data):  # noqa: F811
    model = encoded.model(data)
    offsets = {"observations": [-1, 0, 1], "subtask": [0, 2]}
    rows = [reference.step(episode, t, offsets) for episode, t in reference.step_starts(model)]
    assert_items(rs.Steps(data, offsets=offsets, fields=encoded.ALL), rows)
    assert_items(rs.Sequences(data, steps=5, fields=encoded.ALL), reference.sequences(model, 5))
    batch = rs.Steps(data, offsets=offsets).sample(2)
    assert "subtask" in batch
    assert "words" not in batch["observations"]


def test_only_the_frames_that_are_asked_for_are_decoded(data, decoded):  # noqa: F811
    offsets = {"observations/top": [-3, 0], "actions": range(-4, 4)}
    batch = rs.Steps(data, offsets=offsets, resize=(16, 24)).take([1, 4])
    assert sorted(frame for _, frame in decoded) == [0, 1, 4]
    assert batch["observations"]["top"].shape == (2, 2, 16, 24, 3)
    decoded.clear()
    batch = rs.Sequences(data, steps=3, resize=(16, 24)).take([5])
    assert sorted(frame for _, frame in decoded) == [0, 5, 6]
    assert batch["observations"]["top"].shape == (1, 3, 16, 24, 3)


@every_kind
@pytest.mark.parametrize("shuffle", [True, False, "blocks"])
def test_epochs_ranks_and_resuming(kind, shuffle):
    dataset = dataset_of([counting(1 + k % 5, 10 * k) for k in range(20)])
    options = {"shuffle": shuffle} | ({"block_items": 4, "pool_blocks": 3} if shuffle == "blocks" else {})
    sampler, resumed = kind(dataset, seed=0), kind(dataset)
    epoch = sampler.epoch(3, **options)
    batches = list(islice(epoch, 4))
    resumed.load_state_dict(sampler.state_dict())
    for found, batch in zip(resumed.epoch(3, **options), epoch, strict=True):
        assert_same(found, batch)
        batches.append(batch)
    assert sorted(np.concatenate([batch["index"] for batch in batches])) == list(range(len(sampler)))
    for batch in batches:
        assert_same(batch, sampler.take(batch["index"]))
    shares = [pickle.loads(pickle.dumps(sampler)).epoch(1, rank=rank, world_size=2, **options) for rank in range(2)]
    assert sorted(batch["index"][0] for share in shares for batch in share) == list(range(len(sampler)))


@every_kind
def test_blocks_prefetch_every_row_that_they_read(kind, monkeypatch):
    fetched = set()
    monkeypatch.setattr("replaystore.sampling.iteration.block_reader._GAP_BYTES", 0)
    monkeypatch.setattr(
        RawColumn, "prefetch_runs", lambda self, starts, stops: fetched.update(*map(range, starts, stops))
    )
    dataset = dataset_of([counting(2, 3 * k) for k in range(200)])  # each state is its own row number
    sampler = kind(
        dataset,
        fields=["observations"],
        seed=0,
        **({"offsets": {"observations": [-2, 2]}} if kind.func is rs.Steps else {}),
    )
    batch = next(sampler.epoch(4, shuffle="blocks", block_items=2, pool_blocks=2, ahead_bytes=0))
    assert set(batch["observations"].ravel()) <= fetched
    assert len(fetched) < 100


@every_kind
def test_a_mix(kind):
    samplers = [kind(dataset_of([counting(4, start), counting(5, start)])) for start in (0, 100)]
    batch = flatten(rs.Mix(samplers, [1, 1]).sample(6))
    sources = batch.pop("source")
    for k, sampler in enumerate(samplers):
        own = {key: values[sources == k] for key, values in batch.items()}
        assert_same(own, sampler.take(own["index"]))


def first_rows(batch):
    """The (episode_id, t) that name each item."""
    return list(
        zip(*(batch[key].reshape(len(batch[key]), -1)[:, 0].tolist() for key in ("episode_id", "t")), strict=True)
    )


class PriorityModel:
    """Updates a `Prioritized` with batches that may be old, and checks that priorities stay with their items."""

    def __init__(self, inner):
        self.inner, self.sampler = inner, rs.Prioritized(inner, alpha=1)
        self.priorities, self.largest, self.batches = {}, 1 + 1e-6, []
        self.rng = np.random.default_rng(0)

    def check(self):
        names = first_rows(everything(self.inner)) if len(self.inner) else []
        self.priorities = {name: self.priorities.get(name, self.largest) for name in names}
        assert self.sampler.state_dict()["priorities"] == list(self.priorities.values())
        if not names:
            return
        self.batches.append(batch := self.sampler.sample(4))
        drawn = np.array([self.priorities[name] for name in first_rows(batch)])
        np.testing.assert_allclose(batch["weights"], (drawn.min() / drawn) ** 0.4, rtol=1e-6)
        late = self.batches[-self.rng.integers(1, min(len(self.batches), 3) + 1)]
        errors = self.rng.random(4) * len(self.batches)
        self.sampler.update(late, errors)
        for name, error in zip(first_rows(late), errors + 1e-6, strict=True):
            if name in self.priorities:
                self.priorities[name] = error
                self.largest = max(self.largest, error)


@every_kind
def test_a_ring_that_is_refreshed(kind):
    rng = np.random.default_rng(0)
    with rs.create(None, keep_episodes=6, val_fraction=0) as writer:
        writer.add_episodes([counting(3), counting(3)])
        sampler = kind(writer.dataset(), seed=0)
        priorities = PriorityModel(sampler)
        for k in range(25):
            priorities.check()
            writer.add_episode(**counting(rng.choice([1, 1, 2, 3, 20]), 100 * k, terminated=k % 2 == 0))
            sampler.refresh()
            assert_same(everything(sampler), everything(kind(writer.dataset())))


@pytest.mark.parametrize("name", ["one in pieces", "many", "long"])
def test_live(name):
    run = Run(0, **RUNS[name])
    split = "train" if name == "many" else None
    live = run.recorder.live(split)
    steps, sequences = rs.Steps(live, offsets=OFFSETS, seed=0), rs.Sequences(live, steps=4, seed=0)
    priorities = PriorityModel(sequences)
    for call in range(40):
        run.act()
        episodes = run.episodes(split)
        rows = [
            reference.step(episode, t, OFFSETS)
            for episode, t in reference.step_starts(episodes)
            if not episode.is_open or t + 3 <= episode.T
        ]
        assert_items(steps, rows)
        rows = reference.sequences([episode for episode in episodes if not episode.is_open], 4)
        for episode in episodes:
            rows += reference.runs_of(reference.sequence_rows(episode)[:-1], 4) if episode.is_open else []
        assert_items(sequences, rows)
        if call % 3:
            priorities.check()
    assert priorities.batches


def test_live_metadata_and_offsets_of_states():
    recorder = rs.Recorder(rs.create(None))
    steps = rs.Steps(recorder.live(), offsets={"observations": [0, 2]})
    sequences = rs.Sequences(recorder.live(), steps=4, metadata=["task"])
    for task in "ab":
        recorder.reset(0.0, metadata={"task": task})
        recorder.step(0, 0.0, 1.0, False, False)
        recorder.step(0, 0.0, 2.0, False, False)
    assert everything(steps)["observations"].tolist() == [[0, 2], [1, 2], [0, 2]]
    assert len(sequences) == 0
    recorder.step(0, 0.0, 3.0, True, False)
    assert everything(sequences)["metadata/task"].tolist() == [list(text) for text in ("aaab", "aabb", "abbb", "bbbb")]


@every_kind
def test_a_concat_is_sampled_like_one_store(kind):
    episodes = [counting(1 + k % 4, 10 * k, terminated=k % 2 == 0) for k in range(9)]
    joined = rs.concat([dataset_of(episodes[at : at + 3]) for at in (0, 3, 6)])
    found, expected = (everything(kind(dataset)) for dataset in (joined, dataset_of(episodes)))
    assert_same(found, expected | {"episode_id": joined.ids[expected["episode_id"]]})


@every_kind
def test_priorities_when_the_newest_episodes_are_deleted(kind):
    """Sequences of the episodes that stay then no longer fit."""
    with rs.create(None, val_fraction=0) as writer:
        writer.add_episodes([counting(3, 10 * k) for k in range(6)])
        priorities = PriorityModel(kind(writer.dataset(), seed=0))
        for episode_id in (5, 0, 4, 2):
            for _ in range(3):
                priorities.check()
            writer.delete(episode_id)
            priorities.sampler.refresh()
        priorities.check()
        writer.add_episode(**counting(9))
        priorities.sampler.refresh()
        priorities.check()
