"""Every sampler, with every option, gives what a plain loop over ragged episodes gives."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import replaystore as rs
from replaystore._nesting import flatten, nest
from tests import reference
from tests.helpers import assert_same, dataset_of, random_episode
from tests.sampling.test_fused import assert_fused_is_general

pytestmark = pytest.mark.filterwarnings("ignore:Most steps are in no", "ignore:The positions of")
shapes = st.lists(st.tuples(st.integers(1, 9), st.booleans(), st.booleans(), st.booleans()), min_size=1, max_size=6)
selections = st.sampled_from(["all", "reversed", "early", "late"])
relabelling = st.none() | st.tuples(st.sampled_from(["future", "final", "episode", "random"]), st.booleans())


def reward_fn(achieved, goal, info):
    return (achieved == goal).all(-1) - info["effort"]


def terminated_fn(achieved, goal, info):
    return (achieved == goal).all(-1)


def piece(episode, start, stop):
    steps = len(episode["actions"])
    cut = {
        name: rows[start : stop + name.startswith(("observations", "hidden"))]
        for name, rows in flatten(episode).items()
        if name not in reference.BOOKKEEPING
    }
    return nest(cut) | {
        "terminated": episode["terminated"] and stop == steps,
        "resumed": episode["resumed"] or start > 0,
    }


def build(shape_list, selection):
    rng = np.random.default_rng(0)
    episodes = [random_episode(rng, *shape) for shape in shape_list]
    data = dataset_of(episodes, state_fields=["hidden"])
    if selection in ("all", "reversed"):
        model, way = (
            [reference.Episode(episode, k) for k, episode in enumerate(episodes)],
            1 if selection == "all" else -1,
        )
        return data[::way], model[::way]
    model = []
    for k, episode in enumerate(episodes):
        steps = len(episode["actions"])
        start, stop = (0, (steps + 1) // 2) if selection == "early" else ((steps + 1) // 2, steps)
        if stop > start:
            model.append(reference.Episode(piece(episode, start, stop), k, start))
    return data.partition({"early": 0.5, "late": 0.5}, along="time")[selection], model


def check(kind, data, starts, make_row, options, relabel, normalize, transform):
    if not starts:
        with pytest.raises(rs.ReplayStoreError, match=r"No episode|no episodes"):
            kind(data, **options)
        return
    functions = {"reward_fn": reward_fn, "terminated_fn": terminated_fn if relabel and relabel[1] else None}
    names = ["observations/joints", "observations/desired_goal", "observations/camera", "hidden", "actions"]
    normalizer = rs.Normalizer(data.stats(), fields=names, clip=1.5, clip_raw=200) if normalize else None
    sampler = kind(
        data,
        **options,
        hindsight=relabel and rs.Hindsight(**functions, strategy=relabel[0], k=3),
        normalize=normalizer,
        reward_transform=transform,
        seed=1,
    )
    assert len(sampler) == len(starts)
    state, indices = sampler.state_dict(), np.tile(np.arange(len(starts)), 2)
    batch = sampler.take(indices)
    if kind is rs.Transitions:
        assert_fused_is_general(sampler, indices)
    sampler.load_state_dict(state | {"normalizer": None})
    goals = sampler.take(indices)["observations"]["desired_goal"].reshape(len(indices), -1)[:, -1:]
    rows = []
    for k, index in enumerate(indices):
        (episode, t), hindsight = starts[index], {}
        if relabel and batch["relabeled"][k]:
            hindsight = {"goal": goals[k], **functions}
            allowed = {"future": slice(t + 1, None), "final": slice(-1, None), "episode": slice(1, None)}
            assert t < episode.last
            if relabel[0] in allowed:
                assert goals[k] in episode.states["observations/achieved_goal"][allowed[relabel[0]]]
        rows.append(make_row(episode, t, transform=transform, affines=normalizer and normalizer._affines, **hindsight))
    batch.pop("relabeled", None)
    assert_same(batch, reference.stack(rows) | {"index": indices}, exact=False)


common = {"shape_list": shapes, "selection": selections, "normalize": st.booleans()}
common["transform"] = st.sampled_from([None, lambda rewards: np.sign(rewards) - 2])


@settings(max_examples=120)
@given(**common, n_step=st.sampled_from([1, 2, 3, 40]), history=st.sampled_from([1, 2, 9]), relabel=relabelling)
def test_transitions(shape_list, selection, normalize, transform, n_step, history, relabel):
    data, model = build(shape_list, selection)
    options = {"n_step": n_step, "gamma": 0.9, "history": history, "summed": ["costs"]}

    def row(episode, t, **more):
        return reference.transition(episode, t, **options, **more)

    check(
        rs.Transitions, data, reference.transition_starts(model, history), row, options, relabel, normalize, transform
    )


@settings(max_examples=120)
@given(
    **common,
    steps=st.sampled_from([1, 2, 3, 4, 8]),
    starts=st.sampled_from([{}, {"stride": 2}, {"stride": 5}, {"per_episode": 1}, {"per_episode": 3}]),
    frameskip=st.integers(1, 3),
    pad=st.tuples(st.integers(0, 7), st.integers(0, 7)),
    relabel=relabelling,
)
def test_windows(shape_list, selection, normalize, transform, steps, starts, frameskip, pad, relabel):
    data, model = build(shape_list, selection)
    shape = {"steps": steps} | ({} if relabel else {"frameskip": frameskip, "pad": (pad[0] % steps, pad[1] % steps)})

    def row(episode, t, **more):
        return reference.window(episode, t, **shape, **more)

    found = reference.window_starts(model, **shape, **starts)
    check(rs.Windows, data, found, row, shape | starts, relabel, normalize, transform)


@pytest.mark.parametrize("shuffle", [True, False, "blocks"])
@pytest.mark.parametrize("kind", ["transitions", "windows"])
def test_every_way_of_drawing_gives_the_items_that_it_names(kind, shuffle):
    """Batches made many at once, or in other threads, are those of `take`."""
    data, _ = build([(9, k % 2, k % 3 == 0, k % 4 == 0) for k in range(40)], "all")
    sampler = rs.Windows(data, steps=8, pad=(2, 2)) if kind == "windows" else rs.Transitions(data, n_step=3, history=2)
    endless = sampler.batches(7, shuffle=shuffle)
    drawn = [sampler.sample(5) for _ in range(40)] + [next(endless) for _ in range(80)]
    for batch in [*drawn, *sampler.epoch(11, shuffle=shuffle)]:
        assert_same(batch, sampler.take(batch["index"]))


def test_the_fused_normalisation_is_the_normalizers_own_to_the_bit():
    data, _ = build([(9, False, False, False)] * 5, "all")
    for options in ({}, {"clip": 1.0}, {"clip_raw": 0.5, "method": "minmax"}):
        normalizer = rs.Normalizer(data.stats(), **options)
        hindsight = rs.Hindsight(reward_fn, k=math.inf)
        raw, fused = (rs.Transitions(data, normalize=n, hindsight=hindsight, seed=0) for n in (False, normalizer))
        assert_same(fused.sample(100), normalizer(raw.sample(100)))
