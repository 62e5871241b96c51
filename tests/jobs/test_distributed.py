"""The same work on a real cluster of two processes."""

import os
import signal
import socket
import sys
import threading
from functools import partial
from pathlib import Path

import dask
import numpy as np
import pytest
from click.testing import CliRunner
from distributed import Client, LocalCluster

import replaystore as rs
from replaystore.cli import _options, main
from replaystore.errors import InvalidTypeError, InvalidValueError
from replaystore.jobs import build
from replaystore.jobs.parts import add_once
from replaystore.storage.commit import Commit
from replaystore.views import statistics
from replaystore.views.view import View
from tests.jobs.episodes import episode, store


@pytest.fixture(scope="module")
def cluster():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2])  # workers import this module
        with LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            memory_limit=0,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        ) as started:
            yield started


@pytest.fixture
def client(cluster):
    with Client(cluster) as connected:
        connected.wait_for_workers(2, timeout=120)
        yield connected


@pytest.fixture
def data(tmp_path):
    return store(tmp_path / "old", map(episode, range(40)), val_fraction=0.3)


def drop_or_double(one):
    return one | {"rewards": one["rewards"] * 2} if one["metadata"]["seed"] % 7 else None


def die_once(marker):
    try:
        os.close(os.open(marker, os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return
    os.kill(os.getpid(), signal.SIGKILL)


def test_results_are_the_same_on_any_scheduler(client, data, tmp_path, monkeypatch):
    monkeypatch.setattr(statistics, "PIECE_BYTES", 64)  # so that these few rows make many tasks

    def results(name):
        changed = rs.transform(data, drop_or_double, tmp_path / f"{name}-changed")
        merged = rs.merge({"a": data[:9], "b": changed}, tmp_path / f"{name}-merged")
        stats = data.stats(["observations/pose"], quantiles=[0.5]).to_dict()
        return changed.fingerprint, changed.ids.tolist(), merged.fingerprint, merged.attrs, stats

    on_cluster = results("cluster")
    for scheduler in ("threads", "synchronous"):
        with dask.config.set(scheduler=scheduler):
            assert results(scheduler) == on_cluster


def test_episodes_are_read_and_written_by_workers_alone(client, data, tmp_path, monkeypatch):
    monkeypatch.setattr(View, "stored_episodes", lambda *_: pytest.fail("the client read episodes"))
    monkeypatch.setattr(Commit, "add", lambda *_: pytest.fail("the client wrote episodes"))
    tagged = rs.transform(data, lambda one: one | {"metadata": {"process": os.getpid()}}, tmp_path / "new")
    merged = rs.merge([tagged], tmp_path / "merged")
    assert len(merged) == 40
    assert {item["process"] for item in merged.table().metadata} <= set(client.run(os.getpid).values())


def test_errors_come_back_and_leave_nothing(client, data, tmp_path):
    with pytest.raises(InvalidValueError, match="episode 31"):
        rs.transform(data, lambda one: {} if one["metadata"]["seed"] == 31 else one, tmp_path / "new")
    lock = threading.Lock()
    with pytest.raises(InvalidTypeError, match="cannot be sent"):
        rs.transform(data, lambda one: lock and one, tmp_path / "new")
    assert os.listdir(tmp_path) == ["old"]


def test_xarray_computes_on_the_cluster(client, data):
    returns = data.to_xarray()["rewards"].groupby("episode_id").sum().compute()
    np.testing.assert_allclose(returns, data.table()["return"])


def test_the_command_line_uses_the_scheduler_it_is_given(cluster, data, tmp_path):
    before = cluster.scheduler.n_tasks
    arguments = ["merge", str(tmp_path / "old"), str(tmp_path / "new"), "--scheduler", cluster.scheduler_address]
    assert CliRunner().invoke(main, arguments).exit_code == 0
    assert cluster.scheduler.n_tasks > before and len(rs.open(tmp_path / "new")) == 40


def test_the_stats_command_prints_the_same_on_a_cluster(cluster, data, tmp_path, monkeypatch):
    monkeypatch.setattr(statistics, "PIECE_BYTES", 64)
    arguments, before = ["stats", str(tmp_path / "old"), "--field", "observations/pose"], cluster.scheduler.n_tasks
    there = CliRunner().invoke(main, [*arguments, "--scheduler", cluster.scheduler_address])
    assert there.exit_code == 0 and cluster.scheduler.n_tasks > before
    assert there.stdout == CliRunner().invoke(main, arguments).stdout


def test_a_killed_worker_loses_and_doubles_nothing(client, data, tmp_path):
    def dying(one):
        if one["metadata"]["seed"] == 23:
            die_once(tmp_path / "killed")
        return drop_or_double(one)

    new = rs.transform(data, dying, tmp_path / "new")
    assert new.ids.tolist() == [k for k in range(40) if k % 7]
    np.testing.assert_equal(list(new), [drop_or_double(one) for one in data.select(new.ids)])
    assert sorted(os.listdir(tmp_path)) == ["killed", "new", "old"]


def die_in_a_join(marker, committed):
    """Have this worker die, unless one has, just before or after it commits a part to the new store."""
    finish = Commit.finish

    def dying(commit):
        joining = commit.root.end.episodes > 0
        if joining and not committed:
            for appender in commit._appenders.values():
                appender.finish()
            die_once(marker)
        result = finish(commit)
        if joining:
            die_once(marker)
        return result

    Commit.finish = dying


@pytest.mark.parametrize("committed", [False, True])
def test_a_worker_killed_while_it_joins_loses_and_doubles_nothing(client, data, tmp_path, committed):
    client.run(die_in_a_join, tmp_path / "killed", committed)
    parts = [partial(map, episode, range(k, k + 10)) for k in range(0, 40, 10)]
    new, _ = build(tmp_path / "new", parts, description="Building", val_fraction=0.3)
    assert (new.fingerprint, new.ids.tolist()) == (data.fingerprint, data.ids.tolist())
    np.testing.assert_equal(list(new), list(data))
    assert sorted(os.listdir(tmp_path)) == ["killed", "new", "old"]


def test_a_worker_without_the_folder_says_so(tmp_path):
    with pytest.raises(FileNotFoundError, match="every worker"):
        add_once(str(tmp_path / "elsewhere"), 0, {}, [])


def test_a_scheduler_that_cannot_be_used_is_explained(monkeypatch):
    monkeypatch.setattr(_options, "_CONNECT_SECONDS", 0.3)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        arguments = ["merge", "a", "b", "--scheduler", f"tcp://127.0.0.1:{deaf.getsockname()[1]}"]
        silent = CliRunner().invoke(main, arguments)
        monkeypatch.setitem(sys.modules, "distributed", None)
        missing = CliRunner().invoke(main, arguments)
    assert silent.exit_code == 1 and "No dask scheduler answers" in silent.output
    assert missing.exit_code == 1 and '".[cluster]"' in missing.output
