"""Temporary stores of processes that were killed."""

import os
import signal
import subprocess
import sys
import tempfile

import pytest

import replaystore as rs

CODE = """
import os, sys, replaystore as rs
writer = rs.create(None)
writer.add_episode(observations=[0, 1])
if sys.argv[1] == "fork" and os.fork():
    os._exit(0)
print(writer.path, flush=True)
sys.stdin.read()
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def start(mode):
        environment = os.environ | {"TMPDIR": str(tmp_path)}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        return subprocess.Popen([sys.executable, "-c", CODE, mode], env=environment, text=True, **pipes)

    return start


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_later_temporary_store_clears_away_only_those_of_dead_processes(start, number, tmp_path):
    (tmp_path / "replaystore-notes").mkdir()
    with start("plain") as process:
        path = process.stdout.readline().strip()
        ours = rs.create(None)
        assert len(rs.open(path)) == 1
        process.send_signal(number)
        process.wait()
    assert os.path.exists(path)
    rs.create(None)
    assert not os.path.exists(path)
    assert ours.add_episode(observations=[0, 1]) == 0
    del ours
    assert os.listdir(tmp_path) == ["replaystore-notes"]


def test_a_forked_child_keeps_the_store_of_its_dead_parent(start):
    with start("fork") as process:
        path = process.stdout.readline().strip()
        process.wait()
        rs.create(None)
        assert len(rs.open(path)) == 1


def test_many_temporary_stores_hold_one_descriptor():
    before = len(os.listdir("/dev/fd"))
    writers = [rs.create(None) for _ in range(20)]
    assert len(os.listdir("/dev/fd")) <= before + 1 < before + len(writers)
