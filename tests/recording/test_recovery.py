"""`writer.recover` and its command: spools that are cut, damaged, forged, held, or left by a real kill."""

import json
import os
import random
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from click.testing import CliRunner

import replaystore as rs
from replaystore import cli
from replaystore.storage.commit import Commit
from replaystore.storage.spool.files import Kind, Record, SpoolFile, new_take_id, open_if_abandoned
from replaystore.storage.spool.reading import SpooledTake
from replaystore.storage.system import disk, locks
from tests.recording.takes import COMPRESSION, PLAIN, check, leave_unfinished, observation, record, spooled, spools

pytestmark = pytest.mark.filterwarnings("ignore:Encoding or the disk is slower", "ignore:.*fork:DeprecationWarning")


@pytest.fixture
def writer(tmp_path):
    with rs.create(tmp_path / "robot.zarr", compression=COMPRESSION, sync=False) as writer:
        yield writer


def finished_spool(writer, steps):
    """The path and bytes of a spool that has records for each step, and an ending. The store has committed it."""
    with rs.Recorder(writer, background=True) as recorder, disk.locked(writer.path):
        recorder.reset(observation(0), metadata={"a": 1})
        for t in range(1, steps + 1):
            recorder.step(t, t / 2, observation(t), terminated=t == steps, task=f"é{t // 3}")
            spooled(recorder)
        [path] = spools(writer.path)
        return path, path.read_bytes()


def test_a_spool_that_is_cut_anywhere_gives_its_whole_steps(writer):
    path, data = finished_spool(writer, 3)
    record(rs.Recorder(writer, background=True), 1, truncated=True).result()  # the root forgets the first take
    sizes = {}
    for size in [*range(0, len(data), 23), len(data) - 1, len(data)]:
        path.write_bytes(data[:size])
        with open_if_abandoned(writer.path, path.name[-32:]) as spool:
            take = SpooledTake(spool)
        assert take.damage is None
        assert take.is_finished == (take.steps == 3) == (size == len(data))
        sizes[take.steps] = size
    assert list(sizes) == [0, 1, 2, 3]
    for steps, size in sizes.items():
        path.write_bytes(data[:size])
        ids = writer.recover()
        assert (len(ids), spools(writer.path)) == (min(steps, 1), [])
        for episode in writer.dataset()[-1:] if ids else ():
            assert (check(episode), episode["terminated"]) == (steps, steps == 3)
            assert episode["metadata"] == ({"a": 1} if steps == 3 else {"a": 1, "recovered": True})
        record(rs.Recorder(writer, background=True), 1, truncated=True).result()
    assert rs.verify(writer.path).ok


def test_a_changed_byte_ends_the_take_and_the_file_is_kept(writer):
    path, data = finished_spool(writer, 3)
    record(rs.Recorder(writer, background=True), 1, truncated=True).result()
    for at in [*random.Random(0).sample(range(len(data)), 100), len(data) - 1]:
        path.write_bytes(data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :])
        with open_if_abandoned(writer.path, path.name[-32:]) as spool:
            take = SpooledTake(spool)
        assert take.damage is not None
        assert not take.is_finished
    with pytest.warns(UserWarning, match="Only 2 steps"):
        assert writer.recover() == [2]
    assert check(writer.dataset()[2]) == 2
    assert spools(writer.path) == [path.with_name(path.name + ".damaged")]


def test_forged_records_are_refused_and_left(writer):
    path = leave_unfinished(writer, 2)
    with open_if_abandoned(writer.path, path.name[-32:]) as spool:
        sound = [found for found, _ in spool.records()]
    start = json.loads(sound[0].body)
    first = {kind: next(found for found in sound if found.kind == kind) for kind in (Kind.ROWS, Kind.FILES)}
    starts = [{"format": 2}, {"fields": [{"name": 3}]}, {"fields": start["fields"][:1]}, {"split": 7}, {"metadata": 1}]
    starts.append({"field_edits": -1})
    forgeries = [[Record(Kind.START, json.dumps(start | change).encode()), *sound[1:]] for change in starts]
    changes = [{"rows": 2**32 - 1}, {"rows": 0}, {"field": 99}, {"kind": 9}, {"kind": Kind.STREAM}, {"kind": Kind.END}]
    forgeries += [[*sound, found._replace(**change)] for found in first.values() for change in changes]
    for forgery in [*forgeries, sound[1:], sound + sound]:
        forged = SpoolFile.create(writer.path, new_take_id())
        with forged.file:
            forged.append(forgery)
    os.mkfifo(f"{writer.path}.take-{new_take_id()}")
    os.symlink(path, f"{writer.path}.take-{new_take_id()}")
    with pytest.warns(UserWarning, match="left as it is") as warned:
        assert writer.recover() == [0]
    assert len(warned) == len(spools(writer.path)) == len(forgeries) + 4


def test_a_committed_take_is_not_stored_again_even_after_it_is_deleted(writer, recwarn):
    path, data = finished_spool(writer, 2)
    path.write_bytes(data)  # as after a kill between the commit and the removal
    record(rs.Recorder(writer, background=True), 1, truncated=True).result()
    writer.delete([0])
    assert rs.append(writer.path).recover() == []
    assert not spools(writer.path)
    assert not [warning for warning in recwarn if "uncommitted" in str(warning.message)]


@pytest.mark.filterwarnings("ignore:.*uncommitted")
def test_concurrent_recoveries_store_each_take_once(writer):
    for steps in (1, 2, 3):
        leave_unfinished(writer, steps)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(rs.Writer.recover, [rs.append(writer.path, sync=False) for _ in range(4)]))
    assert sorted(episode_id for ids in found for episode_id in ids) == [0, 1, 2]
    assert [check(episode) for episode in writer.dataset()] == [1, 2, 3]


@pytest.mark.filterwarnings("always:.*uncommitted")
@pytest.mark.parametrize("command", [["info"], ["copy", "{}.zip"], ["export", "{}.npz"]], ids=lambda words: words[0])
def test_a_take_that_a_copy_would_lack_is_warned_of(writer, tmp_path, command):
    def warnings_of(target):
        arguments = [command[0], writer.path, *(word.format(tmp_path / target) for word in command[1:])]
        result = CliRunner().invoke(cli.main, arguments)
        assert result.exit_code == 0, result.output
        return result.stderr

    with rs.Recorder(writer, background=True) as recorder:
        record(recorder, 1, truncated=True)
    leave_unfinished(writer, 2)
    assert f"1 take that a recording left uncommitted. Run: replaystore recover {writer.path}" in warnings_of("before")
    writer.recover()
    assert "uncommitted" not in warnings_of("after")


def test_a_living_recorders_take_is_left_alone(writer, recwarn):
    with rs.Recorder(writer, background=True) as recorder:
        record(recorder, 2)
        spooled(recorder)
        assert rs.append(writer.path).recover() == []
    assert [check(episode) for episode in writer.dataset()] == [2]
    assert not [warning for warning in recwarn if "uncommitted" in str(warning.message)]


def test_a_slow_recovery_leaves_the_spool_that_replaced_an_empty_one(writer, monkeypatch):
    take = new_take_id()
    SpoolFile.create(writer.path, take).file.close()
    try_lock = locks.try_lock
    with ExitStack() as files:

        def lock_late(descriptor, shared):
            os.remove(f"{writer.path}.take-{take}")  # as another recovery does, after which the recorder tries again
            files.enter_context(SpoolFile.create(writer.path, take).file)
            return try_lock(descriptor, shared=shared)

        monkeypatch.setattr(locks, "try_lock", lock_late)
        assert writer.recover() == []
        assert len(spools(writer.path)) == 1


def test_a_take_of_an_earlier_store_at_the_path_is_set_aside(tmp_path):
    path = tmp_path / "robot.zarr"
    leave_unfinished(rs.create(path, compression=COMPRESSION), 3)
    shutil.rmtree(path)
    with pytest.warns(UserWarning, match="another store"):
        assert rs.create(path).recover() == []
    [aside] = tmp_path.glob("robot.zarr.refused-*")
    assert check(rs.open(aside)[0]) == 3


def leave_pair(writer):
    """An episode whose fields `a` and `b` are 1 and 2, and a take that was cut off, in which they are 3 and 4."""
    writer.add_episode(observations=[0.0, 1.0], a=[1.0], was_b=[2.0])
    writer.rename_field("was_b", "b")
    with pytest.raises(KeyboardInterrupt), rs.Recorder(writer, background=True) as recorder:
        recorder.reset(0.0)
        recorder.step(None, None, 1.0, a=3.0, b=4.0)
        raise KeyboardInterrupt


@pytest.mark.parametrize("by_another_writer", [False, True])
@pytest.mark.parametrize(
    ("renames", "expected"),
    [([("a", "c")], {"c": [1, 3], "b": [2, 4]}), ([("a", "c"), ("b", "a"), ("c", "b")], {"b": [1, 3], "a": [2, 4]})],
)
def test_a_take_follows_the_renames_since_it_began(tmp_path, renames, expected, by_another_writer):
    writer = rs.create(tmp_path / "store", sync=False)
    editor = rs.append(writer.path, sync=False) if by_another_writer else writer
    leave_pair(writer)
    for old, new in renames:
        editor.rename_field(old, new)
    assert writer.recover() == [1]
    assert {name: [episode[name].item() for episode in writer.dataset()] for name in expected} == expected


def test_a_take_with_a_field_that_was_replaced_is_set_aside(tmp_path):
    with rs.create(tmp_path / "store", sync=False) as writer:
        leave_pair(writer)
        writer.drop_field("a")
        writer.add_field("a", lambda episode: -episode["b"])
        with pytest.warns(UserWarning, match="which dropped 'a'"):
            assert writer.recover() == []
    [aside] = tmp_path.glob("store.refused-*")
    assert rs.open(aside)[0]["a"].tolist() == [3]


def test_the_command(writer, tmp_path):
    def run(*arguments):
        result = CliRunner().invoke(cli.main, ["recover", *map(str, arguments)])
        return result.exit_code, result.output.strip()

    leave_unfinished(writer, 2)
    assert run(writer.path) == (0, "Recovered 1 take, by id: 0")
    assert run(writer.path) == (0, "There is no take to recover.")
    leave_unfinished(writer, 2)
    writer.drop_field("task")
    assert run(writer.path)[1].endswith("No take was recovered.")
    os.mkdir(f"{writer.path}.take-{new_take_id()}")
    code, output = run(writer.path, "--json")
    assert (code, json.loads(output.splitlines()[-1])) == (1, {"ids": [], "left": 1})
    assert run(tmp_path / "typo.zarr")[0] == 1
    assert not (tmp_path / "typo.zarr").exists()


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("moment", ["in the take", "before the commit", "after the commit"])
def test_a_real_kill_with_a_child_that_lives_on(tmp_path, moment):
    path = tmp_path / "robot.zarr"
    rs.create(path, compression=PLAIN).close()
    child_waits, release_child = os.pipe()
    if (process := os.fork()) == 0:
        try:
            recorder = rs.Recorder(rs.append(path), background=True)
            record(recorder, 5, PLAIN, {"a": 1})
            spooled(recorder)
            has_started, says_so = os.pipe()
            if os.fork() == 0:
                os.close(release_child)
                os.write(says_so, b".")
                os.read(child_waits, 1)
                os._exit(0)
            os.read(has_started, 1)
            if moment == "in the take":
                die()
            finish = Commit.finish
            Commit.finish = lambda commit: (moment == "after the commit" and finish(commit), die())
            recorder.finish(terminated=True, metadata={"b": 2})
            time.sleep(60)
        finally:
            os._exit(1)
    try:
        assert os.waitstatus_to_exitcode(os.waitpid(process, 0)[1]) == -signal.SIGKILL
        assert len(spools(path)) == 1
        result = CliRunner().invoke(cli.main, ["recover", str(path), "--json"])
    finally:
        os.close(release_child)
        os.close(child_waits)
    assert json.loads(result.output)["ids"] == ([] if moment == "after the commit" else [0])
    [episode] = rs.open(path)
    assert (check(episode, PLAIN), episode["terminated"]) == (5, moment != "in the take")
    assert episode["metadata"] == ({"a": 1, "recovered": True} if moment == "in the take" else {"a": 1, "b": 2})
    assert not spools(path)
