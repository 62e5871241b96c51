"""A live sampler of an empty store does not know its fields. Its states must still load, in either direction."""

import json

import pytest

import replaystore as rs
from tests.helpers import assert_same

GOALS = {"goal": rs.Goals("final")}
KINDS = {
    "transitions": lambda live, **more: rs.Transitions(live, summed=["cost, (a]"], goals=GOALS, **more),
    "windows": lambda live, **more: rs.Windows(live, steps=2, fields={"observations": [0, 2]}, **more),
    "prioritized": lambda live, **more: rs.Prioritized(rs.Transitions(live, **more)),
    "mix": lambda live, **more: rs.Mix([rs.Transitions(live), rs.Transitions(live, **more)], [1, 1]),
}


def record(recorder):
    recorder.reset(0.0)
    for t in range(5):
        recorder.step(0.0, 1.0, t + 1.0, **{"cost, (a]": 2.0})


@pytest.mark.parametrize("build", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize("saved_with_fields", [True, False])
def test_a_state_loads_whether_or_not_the_fields_are_known(build, saved_with_fields):
    first, second = (rs.Recorder(rs.create(None)) for _ in range(2))
    saved, resumed = build(first.live()), build(second.live())
    unlike = build(second.live(), reward_transform=abs)
    record(first if saved_with_fields else second)
    if saved_with_fields:
        saved.sample(3)
    state = json.loads(json.dumps(saved.state_dict()))
    with pytest.raises(rs.ReplayStoreError, match="strict=False"):
        resumed.load_state_dict(state)
    with pytest.raises(rs.ReplayStoreError, match="reward_transform"):
        unlike.load_state_dict(state, strict=False)
    resumed.load_state_dict(state, strict=False)
    record(second if saved_with_fields else first)
    assert_same(resumed.sample(16), saved.sample(16))


def test_fields_are_compared_when_both_sides_know_them():
    recorder = rs.Recorder(rs.create(None))
    saved, other = rs.Transitions(recorder.live()), rs.Transitions(recorder.live(), fields=["actions"])
    record(recorder)
    with pytest.raises(rs.ReplayStoreError, match="Build it as before"):
        other.load_state_dict(saved.state_dict(), strict=False)
