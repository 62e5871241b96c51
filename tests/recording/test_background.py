"""`Recorder(background=True)`, and `finish` and `discard` on both kinds of recorder."""

import errno
import itertools
import os
import subprocess
import sys
import threading
from concurrent.futures import Future

import numpy as np
import pytest

import replaystore as rs
from replaystore.dataset import core_of
from replaystore.errors import InvalidTypeError, InvalidValueError, StorageError
from replaystore.recording import background, spooler
from replaystore.storage.media import packet_stream
from replaystore.storage.spool.writing import SpoolWriter
from replaystore.storage.system import disk
from tests.recording.takes import (
    COMPRESSION,
    PLAIN,
    check,
    leave_unfinished,
    observation,
    record,
    spooled,
    spools,
    wait_until,
)

pytestmark = pytest.mark.filterwarnings("ignore:Encoding or the disk is slower")
both_kinds = pytest.mark.parametrize("in_background", [False, True])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "robot.zarr"


@pytest.fixture
def writer(path):
    with rs.create(path, compression=PLAIN, sync=False) as writer:
        yield writer


def test_takes_of_every_encoding_match_a_plain_recording(path, tmp_path):
    for target, in_background in [(path, True), (tmp_path / "plain.zarr", False)]:
        with rs.create(target, compression=COMPRESSION) as writer:
            recorder = rs.Recorder(writer, background=in_background)
            record(recorder, 7, terminated=True)
            record(recorder, 1, truncated=True)
            record(recorder, 4, metadata={"ended by": "reset"})
            record(recorder, 5, metadata={"ended by": "the writer"})
    found, expected = rs.open(path), rs.open(tmp_path / "plain.zarr")
    assert found.fields == expected.fields
    assert [check(episode) for episode in found] == [7, 1, 4, 5]
    for key in ("terminated", "metadata", "split"):
        assert [episode[key] for episode in found] == [episode[key] for episode in expected]
    assert rs.verify(path).ok
    assert not spools(path)


@both_kinds
def test_finish_and_discard(writer, in_background):
    with rs.Recorder(writer, background=in_background) as recorder:
        with pytest.raises(InvalidValueError, match="No episode"):
            recorder.finish()
        recorder.reset(observation(0, PLAIN))
        with pytest.raises(InvalidValueError, match="needs a step"):
            recorder.finish()
        record(recorder, 9, PLAIN)
        if in_background:
            spooled(recorder)
        recorder.discard()
        record(recorder, 3, PLAIN, {"operator": "a", "success": None})
        with pytest.raises(InvalidValueError, match="JSON"):
            recorder.finish(metadata={"success": object()})
        result = recorder.finish(terminated=True, metadata={"success": np.True_})
        with pytest.raises(InvalidValueError, match="pass its id"):
            recorder.discard()
    assert isinstance(result, Future if in_background else int)
    assert (result.result() if in_background else result) == 0
    [episode] = writer.dataset()
    assert (check(episode, PLAIN), episode["terminated"]) == (3, True)
    assert episode["metadata"] == {"operator": "a", "success": True}
    assert not spools(writer.path)


def test_flushing_is_refused(writer):
    with pytest.raises(InvalidValueError, match="Leave out flush_every"):
        rs.Recorder(writer, background=True, flush_every=5)
    with pytest.raises(InvalidValueError, match="Leave out flush"):
        rs.Recorder(writer, background=True).flush()


def test_no_call_waits_for_a_commit_and_a_ring_gets_the_takes_in_order(path):
    with (
        rs.create(path, compression=PLAIN, keep_episodes=2) as writer,
        rs.Recorder(writer, background=True) as recorder,
    ):
        with disk.locked(writer.path):
            futures = [record(recorder, steps, PLAIN, terminated=True) for steps in (5, 4, 3)]
            spooled(recorder)
            assert not any(future.done() or future.cancel() for future in futures)
        assert [future.result() for future in futures] == [0, 1, 2]
    assert [check(episode, PLAIN) for episode in rs.open(path)] == [4, 3]
    assert len(core_of(writer).store.root.takes) == 1


@pytest.mark.parametrize("name", ["write", "sync", "remove"])
def test_a_commit_or_sync_that_waits_for_the_disk_does_not_hold_up_the_next_take(path, monkeypatch, name):
    is_waiting = threading.Event()
    go_on = threading.Event()
    call = getattr(disk, name)

    def slow(*given):
        if threading.current_thread().name != "replaystore-spool":
            is_waiting.set()
            go_on.wait(120)
        return call(*given)

    with rs.create(path, compression=COMPRESSION) as writer, rs.Recorder(writer, background=True) as recorder:
        monkeypatch.setattr(disk, name, slow)
        try:
            future = record(recorder, 2, terminated=True)
            assert is_waiting.wait(60)
            record(recorder, 3)
            spooled(recorder)
            assert not future.done()
        finally:
            go_on.set()
    assert [check(episode) for episode in rs.open(path)] == [2, 3]


def test_the_first_take_decides_the_dtypes_before_it_is_committed(path):
    with rs.create(path) as writer, rs.Recorder(writer, background=True) as recorder, disk.locked(writer.path):
        recorder.reset(0)
        recorder.step(1, 0, 1)
        spooled(recorder)
        recorder.step(2, 0, 1.5, terminated=True)
        recorder.reset(2.5)
        with pytest.raises(InvalidTypeError, match="cannot hold"):
            recorder.step(0.5, 0, 3)
        recorder.step(3, 0, 3)
    assert [episode["observations"].tolist() for episode in rs.open(path)] == [[0, 1, 1.5], [2.5, 3]]
    assert rs.open(path).fields["actions"].dtype == np.int64


@pytest.mark.parametrize("kinds", [(True, True), (True, False), (False, True)])
def test_the_first_episode_gets_dtypes_that_hold_other_recorders_steps(path, kinds):
    with rs.create(path, sync=False) as writer:
        first, second = (rs.Recorder(writer, background=kind) for kind in kinds)
        for recorder, action in [(first, 1), (second, 0.5)]:
            recorder.reset(0)
            recorder.step(action, 0, 0)
        first.close()
    assert [episode["actions"].tolist() for episode in rs.open(path)] == [[1], [0.5]]


def test_a_take_that_the_store_refuses_gets_a_store_of_its_own(writer):
    recorder = rs.Recorder(writer, background=True)
    record(recorder, 3, PLAIN)
    writer.add_episode(observations={"zstd": [1, 2]})
    with pytest.raises(InvalidValueError, match="is not lost") as raised:
        recorder.finish().result()
    with pytest.raises(InvalidValueError, match="is not lost"):
        recorder.close()
    assert check(rs.open(str(raised.value).rpartition(" at ")[2][:-1])[0], PLAIN) == 3
    assert not spools(writer.path)


@pytest.mark.parametrize(("limit", "value"), [("_MAX_BACKLOG_BYTES", 3000), ("_MAX_BACKLOG_SECONDS", 0)])
def test_a_step_waits_and_warns_when_the_spooler_is_behind(writer, monkeypatch, limit, value):
    monkeypatch.setattr(background, limit, value)
    go_on = threading.Event()
    write = SpoolWriter.write
    monkeypatch.setattr(SpoolWriter, "write", lambda *given: go_on.wait(60) and write(*given))
    warned = []
    with rs.Recorder(writer, background=True) as recorder:
        monkeypatch.setattr(background, "warn", lambda text: (warned.append((text, repr(recorder))), go_on.set()))
        record(recorder, 30, PLAIN)
    [(text, state)] = warned
    assert "No frame is dropped" in text
    assert state.endswith(("1 step>", " 2 steps>", " 3 steps>"))
    assert check(writer.dataset()[0], PLAIN) == 30


def full_disk(descriptor, data, offset):
    os.pwrite(descriptor, bytes(data)[:40], offset)
    raise OSError(errno.ENOSPC, "No space left on device")


def broken_encoder(encoder, pixels):
    raise ValueError("the encoder broke")


@pytest.mark.parametrize(
    ("owner", "name", "fault", "message"),
    [(disk, "write", full_disk, "No space left"), (packet_stream.PacketEncoder, "encode", broken_encoder, "broke")],
)
def test_a_failure_surfaces_at_the_next_call_and_leaves_the_steps_so_far(path, owner, name, fault, message):
    with rs.create(path, compression=COMPRESSION, sync=False) as writer:
        recorder = rs.Recorder(writer, background=True)
        record(recorder, 4)
        spooled(recorder)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(owner, name, fault)
            future = recorder.step(5, 2.5, observation(5), terminated=True, task="é1")
            assert message in str(future.exception())
        with pytest.raises(StorageError, match=f"after 4 steps.*{message}.*recover"):
            recorder.reset(observation(0))
        assert writer.recover() == [0]
        assert record(recorder, 2, terminated=True).result() == 1
    assert [(check(episode), episode["terminated"]) for episode in rs.open(path)] == [(4, False), (2, True)]


def test_a_failed_commit_stops_the_writer_and_keeps_every_take(path, monkeypatch):
    def fail(*given, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    writer = rs.create(path, compression=PLAIN)
    recorder = rs.Recorder(writer, background=True)
    with disk.locked(writer.path):
        monkeypatch.setattr(disk, "replace", fail)
        future = record(recorder, 3, PLAIN, {"a": 1}, terminated=True)
        record(recorder, 2, PLAIN)
    assert future.exception().errno == errno.ENOSPC
    with pytest.raises(StorageError, match="No space left"):
        writer.close()
    monkeypatch.undo()
    with pytest.warns(UserWarning, match="has 2 takes"), rs.append(path) as writer:
        assert writer.recover() == [0, 1]
    found = [(check(episode, PLAIN), episode["terminated"], episode["metadata"]) for episode in rs.open(path)]
    assert found == [(3, True, {"a": 1}), (2, False, {})]


@pytest.mark.parametrize("sync", [True, False])
def test_a_spool_is_synced_while_it_is_open(path, monkeypatch, sync):
    synced = []
    with rs.create(path, compression=PLAIN, sync=sync) as writer, rs.Recorder(writer, background=True) as recorder:
        monkeypatch.setattr(disk, "sync_path", synced.append)
        record(recorder, 2, PLAIN)
        spooled(recorder)
        [spool] = spools(path)
        wait_until(lambda: not sync or {str(spool), str(path.parent)} <= set(synced))
    assert bool(synced) == sync


def test_exit_without_close_commits_finished_takes_and_keeps_the_rest(path):
    program = (
        "import replaystore as rs, sys\n"
        "recorder = rs.Recorder(rs.create(sys.argv[1]), background=True)\n"
        "recorder.reset(0); recorder.step(1, 0, 1, terminated=True); recorder.reset(2); recorder.step(1, 0, 3)"
    )
    result = subprocess.run([sys.executable, "-c", program, path], capture_output=True, text=True, check=True)
    assert "The unfinished take is kept" in result.stderr
    with pytest.warns(UserWarning, match="has 1 take "), rs.append(path) as writer:
        assert writer.recover() == [1]
    assert [episode["observations"].tolist() for episode in rs.open(path)] == [[0, 1], [2, 3]]


def interrupted(point, call, *arguments):
    """Raise Ctrl-C where a signal handler could run, at that many points into the call. False if it ends first."""
    points = itertools.count()

    def profile(frame, event, argument):
        if event in ("call", "c_return") and argument is not sys.setprofile and next(points) == point:
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        call(*arguments)
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("name", ["step", "finish", "close", "reset"])
def test_an_interrupt_at_any_point_of_a_call_loses_and_repeats_no_step(path, name):
    arguments = {"step": (2, 0, 2, True), "reset": (0,)}.get(name, ())
    with rs.create(path, sync=False) as writer, rs.Recorder(writer, background=True) as recorder:
        for point in itertools.count():
            recorder.reset(0)
            recorder.step(1, 0, 1)
            if not interrupted(point, getattr(recorder, name), *arguments):
                break
    found = [(episode["observations"].tolist(), episode["terminated"]) for episode in rs.open(path)]
    assert len(found) == point + 1 > 10
    assert all(episode in [([0, 1], False), ([0, 1, 2], True)] for episode in found)
    assert not spools(path)


@pytest.mark.parametrize("is_spooled", [False, True])
def test_nothing_can_be_recovered_once_discard_has_returned(path, monkeypatch, is_spooled):
    """The spooler is held up where it makes the file, or after it has written the steps."""
    is_waiting = threading.Event()
    go_on = threading.Event()
    owner, name = (spooler.Spooler, "_write") if is_spooled else (spooler.SpoolFile, "create")
    call = getattr(owner, name)

    def held_up(*given):
        if is_spooled:
            call(*given)
        is_waiting.set()
        go_on.wait(60)
        return None if is_spooled else call(*given)

    with rs.create(path, sync=False) as writer, rs.Recorder(writer, background=True) as recorder:
        monkeypatch.setattr(owner, name, held_up)
        record(recorder, 1, PLAIN)
        assert is_waiting.wait(60)
        recorder.discard()
        monkeypatch.setattr(disk, "remove", lambda path: None)  # as if a kill came before the spooler's own removal
        go_on.set()
    assert rs.append(path).recover() == []


@pytest.mark.parametrize("name", ["replaystore-commit", "replaystore-sync"])
def test_a_thread_that_cannot_start_fails_only_that_take(path, monkeypatch, name):
    start = threading.Thread.start

    def refused(thread):
        if thread.name == name:
            raise RuntimeError("can't start new thread")
        start(thread)

    with rs.create(path, sync=False) as writer, rs.Recorder(writer, background=True) as recorder:
        with monkeypatch.context() as patch:
            patch.setattr(threading.Thread, "start", refused)
            assert "can't start new thread" in str(record(recorder, 1, PLAIN, terminated=True).exception(60))
        with pytest.raises(StorageError, match="can't start new thread"):
            record(recorder, 2, PLAIN)
        assert record(recorder, 3, PLAIN, terminated=True).result(60) == 0
    assert [check(episode, PLAIN) for episode in rs.open(path)] == [3]


def test_takes_from_before_a_field_was_added_are_set_aside_and_later_ones_are_stored(path):
    with rs.create(path, compression=COMPRESSION, sync=False) as writer:
        recorder = rs.Recorder(writer, background=True)
        record(recorder, 1, terminated=True).result()
        leave_unfinished(writer, 2)
        record(recorder, 3)
        writer.add_field("order", {0: ["old"]})
        assert "added the field 'order'" in str(recorder.finish().exception(60))
        with pytest.raises(InvalidValueError, match="not lost"):
            recorder.reset(observation(0))
        with pytest.warns(UserWarning, match="added the field 'order'.*not lost"):
            assert writer.recover() == []
        recorder.reset(observation(0))
        recorder.step(1, 0.5, observation(1), task="", order="new")
        writer.rename_field("order", "command")  # the open take follows
    assert [episode["command"].tolist() for episode in rs.open(path)] == [["old"], ["new"]]
    assert sorted(check(rs.open(backup)[0]) for backup in path.parent.glob("*.refused-*")) == [2, 3]
    assert spools(path) == []
