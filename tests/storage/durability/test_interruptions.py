"""Ctrl-C at any point of a writer's work, and signal handlers that call the writer."""

import contextlib
import gc
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import replaystore as rs
from replaystore import _interrupts
from replaystore.storage import commit, store
from replaystore.storage.system import disk, threads
from tests.storage.durability.episodes import OPTIONS, contents, episode, rollouts
from tests.storage.durability.storm import is_locked

pytestmark = pytest.mark.usefixtures("small_shards")
SOURCE = str(Path(rs.__file__).parent)
LOCKING = {module.__file__ for module in (disk, store, contextlib, _interrupts, threads)}
WRITING = {
    str(Path(SOURCE, f"{name}.py").resolve(strict=True))
    for name in (
        "dataset/core",
        "dataset/grouping",
        "dataset/writer",
        "dataset/buffering",
        "dataset/opening",
        "storage/columns/appender",
        "storage/columns/raw",
        "storage/columns/zstd/appender",
        "storage/recovery",
        "recording/recorder",
        "recording/outbox",
        "gym/_recording",
    )
}


def interrupted(action, tried):
    """Run `action` with Ctrl-C at the first place not in `tried`, and return the exception; None if there is none.

    Python delivers signals as a function starts or resumes, and when a C function has returned.
    """

    def interrupt(frame, event, _):
        name = frame.f_code.co_filename
        if event in ("call", "c_return") and (name in LOCKING or name in WRITING or name == commit.__file__):
            if frame.f_code.co_name.startswith("<"):
                return  # Python ignores an exception in a generator expression that is being collected
            caller = frame.f_back if name in (contextlib.__file__, _interrupts.__file__) else None
            place = (frame.f_code, frame.f_lasti, caller and (caller.f_code, caller.f_lasti))
            if place not in tried:
                tried.add(place)
                raise KeyboardInterrupt

    gc.disable()  # closing an earlier test's generator looks like a call, and Python ignores an exception there
    try:
        sys.setprofile(interrupt)
        action()
    except KeyboardInterrupt as error:
        return error
    finally:
        sys.setprofile(None)
        gc.enable()
    return None


def test_ctrl_c_anywhere_in_an_append_frees_the_lock_and_leaves_a_writer_that_works(tmp_path):
    writer, tried, held = rs.create(tmp_path / "store", sync=False, **OPTIONS), set(), {}
    for tag in range(1000):
        error = interrupted(lambda: writer.add_episode(**episode(tag)), tried)  # noqa: B023
        assert not is_locked(writer.path)  # although `error` keeps every frame alive, as a notebook does
        ids = writer.dataset().ids.tolist()
        assert ids == [*held, len(held)] or (error and ids == [*held])
        held |= dict.fromkeys(ids[len(held) :], tag)
        if error is None and len(held) > 8:
            break
    assert 100 < tag < 999
    writer.close()
    assert contents(writer.path) == held
    assert rs.verify(writer.path).ok


@pytest.mark.parametrize("name", ["delete", "update_attrs", "close", "append"])
def test_ctrl_c_anywhere_in_other_calls(name, tmp_path):
    path, tried = tmp_path / "store", set()
    writer = rs.create(path, sync=False, **OPTIONS)
    writer.add_episodes(episode(tag, steps=1) for tag in range(1 if name != "delete" else 200))
    actions = {
        "delete": lambda: writer.delete(writer.dataset().ids[-1]),
        "update_attrs": lambda: writer.update_attrs({"count": len(tried)}),
        "close": lambda: writer.close(),
        "append": lambda: rs.append(path, sync=False),
    }
    errors = []  # collecting one would close the generators in its frames, which looks like a call
    while error := interrupted(actions[name], tried):
        errors.append(error)
        assert not is_locked(path), error.__traceback__
        if name == "close":
            writer = rs.append(path, sync=False)
    assert len(tried) > 30
    assert all(episode_id == tag for episode_id, tag in contents(path).items())
    assert rs.verify(path).ok


@pytest.mark.parametrize("failure", [KeyboardInterrupt, RuntimeError])
def test_an_exception_in_the_third_episode_leaves_two_with_their_statistics(failure, tmp_path):
    with pytest.raises(failure), rs.create(tmp_path / "store", val_fraction=0) as writer:
        recorder = rs.Recorder(writer)
        for value in (1.0, 3.0, 100.0):
            recorder.reset([value])
            recorder.step(0, value, [value])
            if value == 100:
                raise failure
            recorder.step(0, value, [value], truncated=True)
    data = rs.open(tmp_path / "store")
    assert data.lengths.tolist() == [2, 2]
    assert data.stored_stats()["observations"].mean.tolist() == [2.0]
    with rs.append(tmp_path / "store") as writer:
        assert writer.add_episode(**data[0]) == 2


def test_a_signal_handler_that_calls_the_writer_is_refused_rather_than_hanging(tmp_path):
    class Signalling:
        shape, dtype = (1 << 21, 1), np.dtype(np.float64)

        def __getitem__(self, rows):
            signal.raise_signal(signal.SIGUSR1)

    writer = rs.create(tmp_path / "store")
    writer.add_episode(observations=np.ones((2, 1)))
    before = signal.signal(signal.SIGUSR1, lambda *_: writer.close())
    try:
        with pytest.raises(rs.ReplayStoreError, match="signal handler"):
            writer.add_episode(observations=Signalling())
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert not is_locked(writer.path)
    assert len(rs.open(writer.path)) == 1


@pytest.mark.parametrize(
    ("scenario", "signals"),
    {
        "writer": 2000,
        "synced_writer": 400,
        "recorder": 2000,
        "pool": 12000,
        "sharing": 4000,
        "tasks": 150,
        "sampler": 800,
        "decoding": 400,
        "deferring": 3000,
    }.items(),
)
def test_real_signals_at_random_moments(scenario, signals, thorough, tmp_path):
    command = [
        sys.executable,
        "-m",
        "tests.storage.durability.storm",
        scenario,
        str(signals * (10 if thorough else 1)),
        tmp_path,
    ]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-5000:]


@pytest.mark.parametrize("closer", ["recorder", "writer"])
def test_ctrl_c_anywhere_in_a_last_step_neither_loses_nor_repeats_the_episode(closer, tmp_path):
    tried, errors, outcomes = set(), [], []
    writer = rs.create(tmp_path / "store", sync=False)
    writer.add_episode(observations=[0, 0], actions=[0])
    while True:
        recorder = rs.Recorder(writer)
        before = len(writer.dataset())
        recorder.reset(0)
        recorder.step(1, None, 1)
        errors.append(interrupted(lambda: recorder.step(2, None, 2, terminated=True), tried))  # noqa: B023
        if closer == "recorder":
            recorder.close()
        else:
            writer._end(KeyboardInterrupt())  # as when the interrupt leaves the writer's `with` block
            writer = rs.append(writer.path, sync=False)
        outcomes.append([(e["actions"].tolist(), e["terminated"]) for e in writer.dataset()[before:]])
        if errors[-1] is None:
            break
    untaken = [([1], False)] if closer == "recorder" else []  # the interrupt came before the step was taken
    early = outcomes.count(untaken)
    assert outcomes == [untaken] * early + [[([1, 2], True)]] * (len(outcomes) - early)
    assert early < 25 < 100 < len(outcomes)


def test_ctrl_c_anywhere_in_add_rollouts_keeps_all_or_none(tmp_path):
    writer = rs.create(tmp_path / "store", sync=False, **OPTIONS)
    tried, errors, given = set(), [], rollouts([0, 1], [2, 1])
    while error := interrupted(lambda: writer.add_rollouts(**given), tried):
        errors.append(error)
        assert not is_locked(writer.path)
    held = contents(writer.path)
    assert len(errors) > 100
    assert held == {k: k % 2 for k in range(max(len(held) // 2, 1) * 2)}
    assert rs.verify(writer.path).ok


def test_ctrl_c_anywhere_in_add_episodes_keeps_a_leading_part_and_counts_it(tmp_path):
    writer = rs.create(tmp_path / "store", sync=False)
    tried, errors, counts = set(), [], []
    episodes = [{"observations": [k, k] if k % 2 else np.array([k, k])} for k in range(3)]
    writer.add_episodes(episodes)
    while True:
        before = len(writer.dataset())
        error = interrupted(lambda: writer.add_episodes(iter(episodes)), tried)
        if error is None:
            break
        errors.append(error)
        stored = [episode["observations"][0] for episode in writer.dataset()[before:]]
        assert stored == [0, 1, 2][: len(stored)]
        assert not stored or error.__notes__ == [f"add_episodes committed the {len(stored)} episodes before this."]
        counts.append(len(stored))
    assert counts.count(3) > 100  # every interrupt inside the commit


def test_ctrl_c_anywhere_in_a_vector_step_keeps_each_episode_once():
    tried, errors, whole = set(), [], 0
    writer = rs.create(None)
    env = rs.gym.record(gymnasium.make_vec("CartPole-v1", 2, "sync", max_episode_steps=2), writer)
    actions = np.array([0, 1])
    while not errors or errors[-1]:
        env.reset()
        before = len(writer.dataset())
        env.step(actions)
        errors.append(interrupted(lambda: env.step(actions), tried))
        env.reset()
        stored = [(e["metadata"]["env_index"], len(e["actions"])) for e in writer.dataset()[before:]]
        assert stored in ([(0, 1), (1, 1)], [(0, 2), (1, 1)], [(0, 2), (1, 2)])
        whole += stored == [(0, 2), (1, 2)]
    assert whole > 100
    assert writer.dataset().attrs["env"]["id"] == "CartPole-v1"


def test_a_handler_that_closes_the_writer_anywhere_in_a_step_loses_no_finished_episode():
    tried, refused = set(), 0
    while True:
        writer = rs.create(None)
        recorder = rs.Recorder(writer)
        recorder.reset(0)
        recorder.step(1, None, 1)
        count = len(tried)

        def handler(frame, event, _):
            place = (frame.f_code, frame.f_lasti)
            is_watched = frame.f_code.co_filename.endswith(("recorder.py", "outbox.py", "store.py"))
            if event in ("call", "c_return") and is_watched and place not in tried and frame.f_code.co_name[0] != "<":
                tried.add(place)
                sys.setprofile(None)
                writer._end(None)  # noqa: B023

        try:
            sys.setprofile(handler)
            recorder.step(2, None, 2, terminated=True)
        except rs.ReplayStoreError as error:
            refused += "signal handler" in str(error)
        finally:
            sys.setprofile(None)
        writer.close()
        [stored] = rs.open(writer.path)
        assert (stored["actions"].tolist(), stored["terminated"]) in (([1], False), ([1, 2], True))
        if len(tried) == count:
            break
    assert refused > 10


def test_waiting_for_another_writer_can_be_interrupted_and_the_episode_waits_too(tmp_path):
    writer = rs.create(tmp_path / "store")
    recorder = rs.Recorder(writer)
    recorder.reset(0)
    locked, release = threading.Event(), threading.Event()

    def hold():
        with disk.locked(writer.path):
            locked.set()
            while len(disk._locks) < 2 and not release.wait(0.001):
                pass
            release.wait(0.05)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            release.wait(60)

    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    other = threading.Thread(target=hold)
    other.start()
    try:
        locked.wait()
        with pytest.raises(KeyboardInterrupt):
            recorder.step(0, 0, 1, terminated=True)
        assert is_locked(writer.path)
    finally:
        release.set()
        other.join()
        signal.signal(signal.SIGUSR1, before)
    writer.close()
    assert [episode["terminated"] for episode in rs.open(writer.path)] == [True]


def test_deferred_handlers_all_run_when_the_block_ends():
    calls = []

    def handler(number, frame):
        calls.append(number)
        raise KeyboardInterrupt

    numbers = [signal.SIGUSR2, signal.SIGUSR1]
    before = [signal.signal(number, handler) for number in numbers]
    try:
        with pytest.raises(KeyboardInterrupt), _interrupts.deferred():
            for number in numbers:
                signal.raise_signal(number)
            calls.append("end")
        assert [signal.getsignal(number) for number in numbers] == [handler, handler]
    finally:
        for number, old in zip(numbers, before, strict=True):
            signal.signal(number, old)
    assert calls == ["end", *numbers]


def test_ctrl_c_in_the_removal_of_a_partial_folder_still_removes_it(tmp_path):
    def interrupt(frame, event, function):
        if event == "c_return" and function is os.unlink:
            raise KeyboardInterrupt

    try:
        with pytest.raises(KeyboardInterrupt), store.staged(str(tmp_path / "target")) as path:
            Path(path).write_text("half")
            sys.setprofile(interrupt)
            raise RuntimeError
    finally:
        sys.setprofile(None)
    assert os.listdir(tmp_path) == []
