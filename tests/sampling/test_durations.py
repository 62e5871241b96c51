"""`dt` in transitions."""

import numpy as np
import pytest

import replaystore as rs
from tests.helpers import dataset_of

TIMES = 1.7e9 + np.array([0, 0.25, 1, 1.5, 4])
MARKED = {"time_field": "time"}


def episode(states=5, **more):
    return {"observations": np.arange(float(states)), "actions": np.zeros(4), "time": TIMES[:states], **more}


@pytest.mark.parametrize("n_step", [1, 3, 40])
def test_dt_is_the_time_between_the_two_observations(n_step):
    episodes = [episode(), episode(terminated=True), episode(4), episode(4, terminated=True), episode(resumed=True)]
    sampler = rs.Transitions(dataset_of(episodes, attrs=MARKED), n_step=n_step, history=2, normalize=None)
    batch = sampler.take(range(len(sampler)))
    before, after = (batch[key][:, -1].astype(int) for key in ("observations", "next_observations"))
    assert batch["dt"].dtype == np.float32
    assert batch["dt"].tolist() == (TIMES[after] - TIMES[before]).tolist()


def test_dt_is_in_seconds_when_time_is_normalised_and_follows_hindsight_and_a_new_n_step():
    goals = {"achieved_goal": np.arange(5.0)[:, None], "desired_goal": np.full((5, 1), 9.0)}
    data = dataset_of([episode(observations=goals, rewards=np.zeros(4))], attrs=MARKED, val_fraction=0)
    hindsight = rs.Hindsight(lambda achieved, desired, info=None: -1.0 * (achieved != desired).any(axis=-1))
    sampler = rs.Transitions(data, hindsight=hindsight, normalize=["time"], seed=0)
    sampler.n_step = 3
    batch = sampler.sample(64)
    after = batch["next_observations"]["achieved_goal"][:, 0].astype(int)
    assert batch["dt"].tolist() == (TIMES[after] - TIMES[batch["t"]]).tolist()


def test_a_field_named_time_or_dt_gives_the_batches_that_it_always_did():
    assert "dt" not in rs.Transitions(dataset_of([episode()])).sample(1)
    data = dataset_of([episode(dt=np.full(4, 7))], attrs=MARKED)
    assert rs.Transitions(data).sample(1)["dt"].tolist() == [7]
    with pytest.raises(rs.ReplayStoreError, match="a field too"):
        rs.Transitions(data, time="time")


def test_fields_chooses_dt():
    data = dataset_of([episode()], attrs=MARKED)
    assert "dt" not in rs.Transitions(data, fields=["actions"]).sample(1)
    batch = next(iter(rs.Transitions(data, fields=["actions", "dt"]).epoch(4, shuffle=False)))
    assert batch["dt"].tolist() == [0.25, 0.75, 0.5, 2.5] and "time" not in batch


def test_a_step_field_serves_only_if_no_episode_has_its_last_observation():
    sampler = rs.Transitions(dataset_of([episode(4), episode(4, terminated=True)]), time="time")
    assert sampler.take(range(7))["dt"].tolist() == [0.25, 0.75, 0.5, 0.25, 0.75, 0.5, 0]
    with pytest.raises(rs.ReplayStoreError, match="no time for an episode's last observation"):
        rs.Transitions(dataset_of([episode(time=TIMES[:4])]), time="time")
    with pytest.raises(rs.ReplayStoreError, match="no field 'clock'"):
        rs.Transitions(dataset_of([episode()]), time="clock")


def test_an_open_episode_has_dt():
    with rs.Recorder(rs.create(None, val_fraction=0)) as recorder:
        sampler = rs.Transitions(recorder.live(), n_step=2, time="time")
        recorder.reset(0.0, time=TIMES[0])
        for t in range(1, 5):
            recorder.step(0, float(t), 0.0, False, False, time=TIMES[t])
        assert sampler.take(range(3))["dt"].tolist() == [1, 1.25, 3]


def test_a_derived_key_may_use_dt():
    def speed(batch):
        return {"speed": (batch["next_observations"] - batch["observations"]) / batch["dt"]}

    sampler = rs.Transitions(dataset_of([episode()], attrs=MARKED), derive=speed)
    assert sampler.take([0, 2])["speed"].tolist() == [4, 2]
    assert sampler.stats()["speed"].max == 4
