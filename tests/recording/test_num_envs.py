"""`Recorder(num_envs=N)`. Random runs of it are in tests/sampling/live."""

import errno
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import replaystore as rs
from replaystore.recording import group_commit, lane_calls, lane_recorder, lanes
from replaystore.storage.system import disk
from tests.helpers import assert_same

NO, YES = np.zeros(2, bool), np.ones(2, bool)


def started(path=None, **options):
    """A recorder of two environments, whose first two episodes have fixed the store's fields."""
    writer = rs.create(path, sync=False, **options)
    recorder = rs.Recorder(writer, num_envs=2)
    recorder.reset([0.0, 10.0])
    recorder.step([0, 0], [0, 0], [2.0, 12.0], YES, NO, final_observations=[1.0, 11.0])
    return writer, recorder


def observations(writer):
    return [episode["observations"].tolist() for episode in writer.dataset()]


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture(autouse=True)
def short_delay(monkeypatch):
    monkeypatch.setattr(group_commit, "_DELAY_SECONDS", 0.01)


def test_endings_metadata_and_splits():
    writer = rs.create(None)
    with rs.Recorder(writer, num_envs=2) as recorder:
        recorder.reset([0, 10], metadata=[{"arm": "left"}, {"arm": "right"}], split="test")
        recorder.step([1, 1], [0, 0], [1, 20], [False, True], False, final_observations=[-1, 11], note=["a", "b"])
        recorder.step([2, 2], [0, 0], [5, 21], False, [True, False], note=["c", "d"])
        recorder.reset([0, 30], reset_mask=[False, True], split="val")
        recorder.step([3, 3], [0, 0], [6, 31], False, False, note=["e", "f"])
    found = [
        (e["observations"].tolist(), e["note"].tolist(), e["terminated"], e["metadata"].get("arm"), e["split"])
        for e in writer.dataset()
    ]
    assert found == [
        ([10, 11], ["b"], True, "right", "test"),
        ([0, 1], ["a", "c"], False, "left", "test"),
        ([20, 21], ["d"], False, "right", "test"),
        ([5, 6], ["e"], False, "left", "test"),
        ([30, 31], ["f"], False, None, "val"),
    ]
    assert writer.dataset().ids.tolist() == [0, 1, 2, 3, 4]


def test_many_environments_with_strided_values_and_lanes_that_grow(monkeypatch):
    monkeypatch.setattr(lanes, "_MAX_ROWS", 16)
    rng, count, steps = np.random.default_rng(0), 150, 70
    states = rng.random((3, count, steps + 1), np.float32).T
    rewards = rng.random((steps, count), np.float32)
    ended = rng.random((steps, count)) < np.linspace(0, 0.4, count)
    writer = rs.create(None)
    with rs.Recorder(writer, num_envs=count) as recorder:
        recorder.reset(states[0])
        for t in range(steps):
            recorder.step(None, rewards[t], states[t + 1], ended[t], False, final_observations=-states[t + 1])
    starts, expected = np.zeros(count, int), []
    for t, env in [*np.argwhere(ended), *((steps - 1, env) for env in np.flatnonzero(~ended[-1]))]:
        rows = states[starts[env] : t + 2, env].copy()
        rows[-1] *= -1 if ended[t, env] else 1
        expected.append((rows.tolist(), rewards[starts[env] : t + 1, env].tolist()))
        starts[env] = t + 1
    assert [(e["observations"].tolist(), e["rewards"].tolist()) for e in writer.dataset()] == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"observation": [1.0]}, r"shape \(2,\), one row for each of 2"),
        ({"action": [0.5, 0]}, "cannot hold the float64 value 0.5"),
        ({"terminated": [2, 0]}, "terminated must be a bool for each of 2"),
        ({"cost": [0, 0]}, r"the same fields, but this one adds cost\."),
        ({"final_observations": [0.0]}, "final_observations must have one row for each of 2"),
        ({"final_observations": {"arm": [0.0, 0.0]}}, "last state lacks observations and adds observations/arm"),
    ],
)
def test_a_refused_step_changes_nothing(change, message):
    writer, recorder = started()
    step = {"action": [0, 0], "reward": [0, 0], "observation": [3.0, 13.0], "terminated": [True, False]}
    with pytest.raises(rs.ReplayStoreError, match=message):
        recorder.step(**step | change)
    recorder.step(**step, final_observations=[4.0, 0.0])
    writer.close()
    assert observations(writer)[2:] == [[2, 4], [12, 13]]


def test_calls_that_have_no_meaning():
    writer, recorder = started()
    for call, message in [
        (recorder.finish, "for one environment"),
        (recorder.discard, "for one environment"),
        (lambda: recorder.reset([0.0, 0.0], metadata=[{}]), "one for each of 2"),
        (lambda: recorder.reset([0.0, 0.0], battery=[1, 1]), r"describe a state, but it adds battery\."),
        (lambda: rs.Recorder(writer, num_envs=2).step([0, 0], [0, 0], [0, 0]), r"\[0, 1\] have no episode"),
        (lambda: rs.Recorder(writer, num_envs=2, background=True), "Use only one"),
        (lambda: rs.Recorder(writer, background=True).live(), "Use only one"),
        (lambda: recorder.live("tset"), "no split 'tset'"),
    ]:
        with pytest.raises(rs.ReplayStoreError, match=message):
            call()


def test_dtypes_widen_until_the_first_episode_ends():
    writer = rs.create(None, dtypes={"actions": "float32"})
    recorder = rs.Recorder(writer, num_envs=2)
    recorder.reset(np.uint8([0, 1]))
    recorder.step([0.1, 0.2], [0, 0], np.uint8([1, 2]), cost=[0, 0])
    recorder.step([0.1, 0.2], [0, 0], np.int16([300, 3]), [False, True], cost=[0.5, 0])
    assert {name: field.dtype.name for name, field in writer.dataset().fields.items()} == {
        "actions": "float32",
        "cost": "float64",
        "observations": "int16",
        "rewards": "float64",
    }
    recorder.close()
    assert observations(writer) == [[1, 2], [0, 1, 300]]


def test_finished_episodes_are_committed_without_a_further_call():
    writer, recorder = started()
    recorder.step([0, 0], [0, 0], [4.0, 13.0], [True, False], final_observations=[3.0, 0.0])
    wait_until(lambda: len(rs.open(writer.path)) == 3)
    assert observations(writer)[2] == [2, 3]


def test_finished_episodes_are_committed_when_python_exits(tmp_path):
    code = (
        "import sys, replaystore as rs; r = rs.Recorder(rs.create(sys.argv[1]), num_envs=1); r.reset([0])\n"
        "for _ in range(3): r.step([0], [0], [0], True)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "store"], check=True)
    assert len(rs.open(tmp_path / "store")) == 3


def test_a_failed_commit_that_no_call_has_raised_is_reported_at_exit(monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    _, recorder = started()
    committer = recorder._lanes.recorder.committer
    monkeypatch.setattr(group_commit, "_committers", [committer])
    monkeypatch.setattr(disk, "write", full)
    recorder.step([0, 0], [0, 0], [3.0, 13.0], YES)
    wait_until(lambda: committer.error)
    with pytest.warns(UserWarning, match="could not be committed.*No space"):
        group_commit._commit_at_exit()
    committer.error = None


def test_episodes_whose_commit_an_interrupt_kept_from_being_scheduled_are_committed_at_exit(monkeypatch):
    writer, recorder = started()
    monkeypatch.setattr(group_commit, "_committers", [recorder._lanes.recorder.committer])
    monkeypatch.setattr(group_commit.GroupCommitter, "schedule", lambda self: None)
    recorder.step([0, 0], [0, 0], [3.0, 13.0], YES)
    group_commit._commit_at_exit()
    assert len(writer.dataset()) == 4


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_that_closes_the_writer_leaves_the_episodes_to_its_parent(tmp_path):
    writer, recorder = started(tmp_path / "store")
    recorder.step([0, 0], [0, 0], [3.0, 13.0])
    if not (child := os.fork()):
        try:
            writer.close()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    writer.close()
    assert observations(writer)[2:] == [[2, 3], [12, 13]]
    assert os.listdir(tmp_path) == ["store"]


def test_a_commit_that_cannot_start_is_not_taken_for_a_refusal(tmp_path):
    writer, recorder = started(tmp_path / "store")
    recorder.step([0, 0], [0, 0], [3.0, 13.0])
    with disk.locked(writer.path), pytest.raises(rs.ReplayStoreError, match="signal handler"):
        recorder.flush()
    writer.close()
    assert observations(writer)[2:] == [[2, 3], [12, 13]]
    assert os.listdir(tmp_path) == ["store"]


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (lambda writer: writer.delete(2), [[12, 13, 14]]),
        (lambda writer: writer.trim(3, 1), [[2, 3, 4], [13, 14]]),
        (lambda writer: writer.update(3, terminated=False), [[2, 3, 4], [12, 13, 14]]),
        (lambda writer: writer.rename_field("actions", "moves"), [[2, 3, 4], [12, 13, 14]]),
        (lambda writer: writer.add_field("cost", lambda episode: episode["rewards"]), [[2, 3, 4], [12, 13, 14]]),
    ],
)
def test_an_edit_covers_the_episodes_that_wait_for_their_commit(edit, expected, monkeypatch):
    monkeypatch.setattr(group_commit.GroupCommitter, "schedule", lambda self: None)
    writer, recorder = started()
    recorder.step([0, 0], [0, 0], [3.0, 13.0])
    recorder.step([0, 0], [0, 0], [0.0, 0.0], YES, final_observations=[4.0, 14.0])
    edit(writer)
    writer.close()
    assert observations(writer)[2:] == expected


def test_episodes_that_a_field_edit_has_outdated_go_into_one_store(tmp_path):
    writer, recorder = started(tmp_path / "store")
    sampler = rs.Transitions(recorder.live())
    recorder.step([0, 0], [0, 0], [3.0, 13.0])
    writer.rename_field("actions", "moves")
    with pytest.raises(rs.ReplayStoreError, match=r"renamed 'actions' to 'moves'\. Close the recorder"):
        sampler.sample(1)
    with pytest.raises(rs.ReplayStoreError, match=r"renamed 'actions' to 'moves'.*not lost"):
        recorder.close()
    [backup] = tmp_path.glob("store.refused-*")
    assert [episode["observations"].tolist() for episode in rs.open(backup)] == [[2, 3], [12, 13]]


def test_an_id_that_a_batch_has_shown_is_never_given_out_again():
    writer, recorder = started()
    sampler = rs.Transitions(recorder.live())
    recorder.step([0, 0], [0, 0], [3.0, 13.0])
    shown = sampler.take(range(len(sampler)))["episode_id"]
    with pytest.raises(RuntimeError), writer:
        raise RuntimeError
    assert shown.tolist() == [0, 1, 2, 3]
    assert rs.append(writer.path).add_episode(observations=[0.0, 1.0], actions=[0], rewards=[0]) == 4


@pytest.mark.parametrize("call", ["step", "flush", "close", "writer.close"])
def test_a_failed_commit_is_raised_by_the_next_call(call, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    writer, recorder = started()
    monkeypatch.setattr(disk, "write", full)
    recorder.step([0, 0], [0, 0], [3.0, 13.0], YES)
    wait_until(lambda: recorder._lanes.recorder.committer.error)
    calls = {"step": lambda: recorder.step([0, 0], [0, 0], [4.0, 14.0]), "writer.close": writer.close}
    with pytest.raises(rs.ReplayStoreError, match="No space"):
        (calls.get(call) or getattr(recorder, call))()
    assert len(rs.open(writer.path)) == 2


def test_an_exception_keeps_the_finished_episodes_only():
    writer, recorder = started()
    recorder.step([0, 0], [0, 0], [3.0, 13.0], [True, False])
    with pytest.raises(RuntimeError) as caught, writer:
        raise RuntimeError
    assert observations(writer)[2:] == [[2]]
    assert "left out" in caught.value.__notes__[0]


@pytest.mark.parametrize(("option", "enough"), [("keep_steps", 6), ("keep_episodes", 2)])
def test_a_ring_that_cannot_hold_a_round_of_episodes_warns(option, enough, recwarn):
    for capacity in enough, enough - 1:
        assert not recwarn
        with rs.Recorder(rs.create(None, **{option: capacity}), num_envs=2) as recorder:
            recorder.reset([0, 0])
            for t in range(9):
                recorder.step([0, 0], [0, 0], [0, 0], t % 3 == 2)
    [warning] = recwarn
    assert f"Make {option} at least {enough}" in str(warning.message)


@pytest.mark.parametrize("is_live", [False, True])
def test_ctrl_c_anywhere_keeps_each_step_at_most_once(is_live, monkeypatch):
    monkeypatch.setattr(group_commit.GroupCommitter, "schedule", lambda self: None)
    monkeypatch.setattr(lanes, "_MAX_ROWS", 0)
    monkeypatch.setattr(lanes, "_MIN_ROWS", 8)
    watched = {module.__file__ for module in (group_commit, lane_calls, lane_recorder, lanes, rs.recording.live)}
    writer, recorder = started()
    sampler = rs.Transitions(recorder.live()) if is_live else None
    tried, done = set(), []

    def interrupt(frame, event, _):
        code = frame.f_code
        is_place = event in ("call", "c_return") and code.co_filename in watched and code.co_name[0] != "<"
        if is_place and (code, frame.f_lasti) not in tried:
            tried.add((code, frame.f_lasti))
            signal.raise_signal(signal.SIGINT)

    for start in range(100, 40_000, 100):
        recorder.reset([start, start + 50.0])
        before = len(tried)
        try:
            sys.setprofile(interrupt)
            recorder.step([0, 0], [0, 0], [start + 1, start + 51.0])
            recorder.step([0, 0], [0, 0], [-1, start + 52.0], [True, False], final_observations=[start + 2, 0.0])
            done.append(start)
            recorder.flush()
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        if done[-3:] == [start - 200, start - 100, start] and len(tried) == before:
            break
    recorder.close()
    episodes = list(writer.dataset())[2:]
    assert len(tried) > 80
    assert len({e["observations"][0] for e in episodes}) == len(episodes)
    assert all((np.diff(e["observations"]) == 1).all() for e in episodes)
    assert all(e["terminated"] == (e["observations"][-1] % 100 == 2) for e in episodes)
    assert {e["observations"][0] for e in episodes if e["terminated"]} >= set(done)
    if is_live:
        stored = rs.Transitions(writer.dataset())
        assert_same(sampler.take(range(len(sampler))), stored.take(range(len(stored))))
