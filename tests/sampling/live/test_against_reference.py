"""After every call of a random run, a live sampler gives what a plain loop over the episodes so far gives."""

import numpy as np
import pytest

import replaystore as rs
from tests import reference
from tests.helpers import assert_same
from tests.sampling.live import runs
from tests.sampling.live.runs import Run, everything, names
from tests.sampling.test_against_reference import reward_fn, terminated_fn

pytestmark = pytest.mark.filterwarnings("ignore:The ring buffer has")
RUNS = {
    "one": {"keep_steps": 12},
    "one in pieces": {"keep_episodes": 3, "flush_every": 4, "end_chance": 0.1},
    "many": {"num_envs": 3, "keep_steps": 20, "val_fraction": 0.3},
    "many in pieces": {"num_envs": 2, "keep_episodes": 5, "flush_every": 5, "val_fraction": 0.3, "compression": "zstd"},
    "long": {"num_envs": 2, "keep_steps": 10, "end_chance": 0.04},
}
every_run = pytest.mark.parametrize("options", RUNS.values(), ids=RUNS)
SCALES = {"observations/joints": (1.0, 2.0), "hidden": (0.5, 3.0), "actions": (0.0, 5.0)}


def check(sampler, starts, make_row):
    assert len(sampler) == len(starts)
    if not starts:
        with pytest.raises(rs.ReplayStoreError, match=r"to sample.* yet"):
            sampler.sample(1)
        return
    batch = sampler.sample(8)
    assert_same(batch, sampler.take(batch["index"]))
    rows = [make_row(episode, t) for episode, t in starts]
    for row, (episode, _) in zip(rows, starts, strict=True):
        row["truncations"] = row["truncations"] & (not episode.is_open)
    assert_same(everything(sampler), reference.stack(rows) | {"index": np.arange(len(rows))}, exact=False)


@every_run
def test_transitions_and_windows(options):
    run = Run(0, **options)
    normalizer = rs.Normalizer.from_values(SCALES)
    cases = []
    for split, arguments, normalize in [
        (None, {}, None),
        (None, {"n_step": 2, "history": 2}, normalizer),
        ("train", {"n_step": 3, "gamma": 0.9, "history": 3, "summed": ["costs"]}, normalizer),
    ]:
        sampler = rs.Transitions(run.recorder.live(split), **arguments, normalize=normalize, seed=0)
        shape = {name: arguments[name] for name in arguments.keys() & {"n_step", "history"}}
        row = arguments | {"affines": normalize and normalize._affines}
        cases.append((sampler, split, runs.transition_starts, shape, reference.transition, row))
    for shape, starts in [
        ({"steps": 2, "frameskip": 2, "pad": (1, 1)}, {"stride": 3}),
        ({"steps": 2}, {"per_episode": 2}),
        ({"steps": 8, "pad": (6, 0)}, {"stride": 2}),
    ]:
        sampler = rs.Windows(run.recorder.live(), **shape, **starts, seed=0)
        cases.append((sampler, None, runs.window_starts, shape | starts, reference.window, shape))
    for _ in range(32):
        run.act()
        episodes = {split: run.episodes(split) for split in (None, "train")}
        for sampler, split, find, shape, make_row, row in cases:
            check(sampler, find(episodes[split], **shape), lambda episode, t: make_row(episode, t, **row))  # noqa: B023
    assert run.finished[0].id > 0  # the ring has evicted
    run.writer.close()
    for env in range(run.count):
        run.end(env)
    data = rs.open(run.writer.path)
    assert data.ids.tolist() == [episode.id for episode in run.finished]
    for stored, episode in zip(data, run.finished, strict=True):
        assert_same(stored, episode.given() | {"split": episode.split})
    assert_same(everything(cases[0][0]), everything(rs.Transitions(data)))


@pytest.mark.parametrize("strategy", ["future", "final", "random"])
def test_hindsight_and_goals_look_at_the_steps_so_far(strategy):
    run = Run(1, **RUNS["many"])
    functions = {"reward_fn": reward_fn, "terminated_fn": terminated_fn}
    goals = {"goal": rs.Goals(strategy, field="observations/joints")}
    hindsight = rs.Hindsight(**functions, strategy=strategy)
    sampler = rs.Transitions(run.recorder.live(), n_step=2, hindsight=hindsight, goals=goals, seed=0)
    for _ in range(30):
        run.act()
        episodes = run.episodes()
        if not (starts := runs.transition_starts(episodes, n_step=2)):
            continue
        batch = everything(sampler)
        anywhere = [state["observations/joints"].tolist() for e in run.finished + run.open for state in e.states]
        rows = []
        for k, (episode, t) in enumerate(starts):
            ahead = slice(min(t + 1, episode.last) if strategy == "future" else episode.last, episode.last + 1)
            joints = episode.states["observations/joints"]
            assert batch["goal"][k].tolist() in (anywhere if strategy == "random" else joints[ahead].tolist())
            if batch["goal_offset"][k] >= 0:
                assert np.array_equal(batch["goal"][k], joints[t + batch["goal_offset"][k]])
            relabelling = {"goal": batch["observations/desired_goal"][k], **functions} if batch["relabeled"][k] else {}
            if relabelling and strategy != "random":
                assert relabelling["goal"] in episode.states["observations/achieved_goal"][ahead]
            rows.append(reference.transition(episode, t, n_step=2, **relabelling))
            rows[-1]["truncations"] &= not episode.is_open
        expected = reference.stack(rows)
        assert_same({key: batch[key] for key in expected}, expected, exact=False)


@every_run
@pytest.mark.parametrize("kind", ["transitions", "windows"])
def test_priorities_stay_with_their_items(options, kind):
    """Updates come late, `n_step` and `alpha` change, and calls pass without a batch."""
    run, rng = Run(2, **options), np.random.default_rng(0)
    live = run.recorder.live()
    inner = (
        rs.Transitions(live, n_step=2, seed=0) if kind == "transitions" else rs.Windows(live, steps=2, stride=2, seed=0)
    )
    sampler = rs.Prioritized(inner, alpha=0.5, beta=1)
    model, largest, batches = {}, 1 + 1e-6, []
    for step in range(70):
        run.act()
        if step % 20 in (9, 10) and kind == "transitions":
            sampler.n_step = 5 - sampler.n_step
        if step == 30:
            sampler.alpha = 0.8
        if rng.random() < 0.3:
            continue
        if kind == "transitions":
            starts = runs.transition_starts(run.episodes(), sampler.n_step)
        else:
            starts = runs.window_starts(run.episodes(), steps=2, stride=2)
        model = {(episode.id, t): model.get((episode.id, t), largest) for episode, t in starts}
        if not model:
            assert sampler.state_dict()["priorities"] == []
            continue
        taken = inner.state_dict()["positions"]["taken"]
        batches.append(batch := sampler.sample(6))
        units = rs.sampling.rng.units(rs.sampling.rng.stream(0, "taken", 0), taken, 6)
        weights = np.array(list(model.values())) ** sampler.alpha
        assert batch["index"].tolist() == np.searchsorted(weights.cumsum(), units * weights.sum()).tolist()
        assert names(batch) == [list(model)[index] for index in batch["index"]]
        np.testing.assert_allclose(batch["weights"], weights[batch["index"]].min() / weights[batch["index"]], rtol=1e-6)
        late = batches[-rng.integers(1, min(len(batches), 4) + 1)]
        errors = rng.random(6) * (1 + step / 10)
        sampler.update(late, errors)
        for name, error in zip(names(late), errors + 1e-6, strict=True):
            if name in model:
                model[name], largest = error, max(largest, error)
    assert len(batches) > 25


@pytest.mark.parametrize("options", [RUNS["one"], RUNS["many"]], ids=["one", "many"])
def test_batches_do_not_depend_on_when_commits_happen(options, monkeypatch):
    def play(commit_chance, rows):
        monkeypatch.setattr("replaystore.recording.lanes._MAX_ROWS", rows)
        run, timing = Run(3, **options), np.random.default_rng(0)
        live = run.recorder.live("train")
        uniform = rs.Transitions(live, n_step=2, goals={"goal": rs.Goals("random")}, seed=0)
        prioritized = rs.Prioritized(rs.Transitions(live, seed=0))
        batches = []
        for _ in range(50):
            run.act()
            if timing.random() < commit_chance:
                live.table.committer.commit()
            if len(uniform):
                batches += [uniform.sample(4), prioritized.sample(4)]
                prioritized.update(batches[-1], batches[-1]["rewards"])
        return batches, run.writer.dataset().version

    expected, fewest = play(0, 1024)
    for batches, commits in play(1, 1024), play(0.3, 8):
        assert commits > fewest
        for found, batch in zip(batches, expected, strict=True):
            assert_same(found, batch)


@pytest.mark.parametrize("n_step", [1, 3])
def test_a_new_goal_terminates_an_item_of_an_open_episode(n_step, monkeypatch):
    monkeypatch.setattr("replaystore.sampling.batch.gather.Gatherer.skips", lambda *_: True)  # the fused way

    def reached(achieved, goal, info):
        return achieved[:, 0] == goal[:, 0]

    with rs.create(None) as writer, rs.Recorder(writer) as recorder:
        live = recorder.live()
        recorder.reset({"achieved_goal": [0.0], "desired_goal": [99.0]})
        for t in range(1, 9):
            recorder.step(0, 0.0, {"achieved_goal": [float(t)], "desired_goal": [99.0]})
        hindsight = rs.Hindsight(reached, terminated_fn=reached, k=np.inf)
        batch = rs.Transitions(live, n_step=n_step, gamma=0.5, hindsight=hindsight, seed=0).sample(64)
    done = batch["observations"]["desired_goal"][:, 0] <= batch["t"] + n_step
    assert 0 < done.sum() < 64
    assert batch["terminations"].tolist() == done.tolist()
    assert batch["discounts"].tolist() == np.where(done, 0, 0.5**n_step).tolist()
    assert not batch["truncations"].any()
