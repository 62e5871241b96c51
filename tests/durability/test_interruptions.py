"""Ctrl-C at any point of a writer's work, and signal handlers that call the writer."""

import contextlib
import fcntl
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

import replaystore as rs
from replaystore import _interrupts
from replaystore.storage import commit, disk, store, threads
from tests.durability.episodes import OPTIONS, contents, episode

pytestmark = pytest.mark.usefixtures("small_shards")
SOURCE = str(Path(rs.__file__).parent)
LOCKING = {module.__file__ for module in (disk, store, contextlib, _interrupts, threads)}
WRITING = tuple(
    f"{SOURCE}/{name}.py" for name in ("dataset/writer", "dataset/creating", "storage/appenders", "storage/recovery")
)


def is_locked(path):
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(descriptor)
    return False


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

    try:
        sys.setprofile(interrupt)
        action()
    except KeyboardInterrupt as error:
        return error
    finally:
        sys.setprofile(None)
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
    while error := interrupted(actions[name], tried):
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
