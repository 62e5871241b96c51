"""Many processes on one store: writers, readers, forks, pickles, and the limits that the system sets on each."""

import multiprocessing
import os
import pickle
import resource
import signal
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import replaystore as rs
from benchmarks import soak
from replaystore.errors import StaleSnapshotError
from replaystore.storage import commit
from replaystore.storage.media.video_encoder import VideoEncoder
from replaystore.storage.system import disk
from tests.storage.durability.episodes import ENCODED_OPTIONS, OPTIONS, check_batch, contents, encoded_episode, episode
from tests.storage.durability.test_interruptions import is_locked

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*")  # forking a process with threads is the subject here
FORK = multiprocessing.get_context("fork")
HELD = {tag: tag for tag in range(9) if tag != 2}


def started(function, *arguments):
    process = FORK.Process(target=function, args=arguments, daemon=True)
    process.start()
    return process


def succeeded(process):
    process.join(60)
    process.kill()
    return process.exitcode == 0


def add(path, tags):
    with rs.append(path, sync=False, **OPTIONS) as writer:
        for tag in tags:
            writer.add_episode(**episode(tag))


@pytest.mark.parametrize("keep_episodes", [None, 4])
def test_a_short_soak(keep_episodes, tmp_path):
    result = soak.run(tmp_path, kills=12, writer_count=4, reader_count=2, keep_episodes=keep_episodes, seed=0)
    assert not any(result["faults"].values()), result
    assert min(result["acknowledged episodes"], result["batches"]) > 1


def test_killed_writers_of_video_pictures_and_text_lose_nothing_that_they_acknowledged(tmp_path, small_shards):
    path = tmp_path / "ring"
    rs.create(path, keep_episodes=4, **ENCODED_OPTIONS).close()

    def write(pipe):
        writer = rs.append(path, sync=False)
        for tag in range(max(writer.dataset().ids, default=-1) + 1, 10_000):
            pipe.send(writer.add_episode(**encoded_episode(int(tag))))

    for delay in (0, 0.002, 0.005, 0.009, 0.014):
        ours, theirs = FORK.Pipe()
        child = started(write, theirs)
        assert ours.poll(60)
        time.sleep(delay)
        child.kill()
        child.join()
        while ours.poll():
            acknowledged = ours.recv()
        held = contents(path)
        assert held[acknowledged] == acknowledged >= max(held) - 1
        assert rs.verify(path).ok


@pytest.mark.parametrize("room", [1 << 20, 0])
def test_a_writer_encodes_before_it_takes_the_lock_if_the_files_fit_in_memory(room, encoded_store, monkeypatch):
    add_frame, locked = VideoEncoder.add, set()
    monkeypatch.setattr(VideoEncoder, "add", lambda *both: locked.add(is_locked(encoded_store)) or add_frame(*both))
    monkeypatch.setattr(commit, "_MAX_AHEAD_BYTES", room)
    rs.append(encoded_store, sync=False).add_episode(**encoded_episode(5))
    assert locked == {not room}
    assert contents(encoded_store)[5] == 5


def test_processes_that_create_one_store_at_once_share_it(tmp_path, small_shards):
    writers = [started(add, tmp_path / "store", range(k, 40, 4)) for k in range(4)]
    assert all(map(succeeded, writers))
    held = contents(tmp_path / "store")
    assert list(held) == sorted(held.values()) == list(range(40))


def test_threads_may_share_a_writer(tmp_path, small_shards):
    with rs.create(tmp_path / "store", sync=False, **OPTIONS) as writer, ThreadPoolExecutor(4) as pool:
        ids = list(pool.map(lambda tag: writer.add_episode(**episode(tag)), range(40)))
    assert contents(tmp_path / "store") == dict(zip(ids, range(40), strict=True))


def test_readers_keep_their_snapshot_while_others_turn_a_small_ring(tmp_path, small_shards):
    writer = rs.create(tmp_path / "ring", keep_episodes=4, sync=False, **OPTIONS)
    writer.add_episodes(map(episode, range(4)))
    first, following = (rs.Transitions(rs.open(writer.path), seed=0) for _ in range(2))
    unread, tags = rs.open(writer.path), {}
    check_batch(first.sample(4), {tag: tag for tag in range(4)})
    writers = [started(add, writer.path, range(100 * k, 100 * k + 60)) for k in (1, 2)]
    while any(process.is_alive() for process in writers):
        following.refresh()
        batch = following.sample(16)
        for episode_id, tag in zip(batch["episode_id"], batch["observations"]["state"][:, 0], strict=True):
            tags.setdefault(int(episode_id), int(tag) - 1)
        check_batch(batch, tags)
        assert len(rs.open(writer.path)) == 4
    assert all(map(succeeded, writers))
    check_batch(first.take(range(len(first))), {tag: tag for tag in range(4)})  # its files are long unlinked
    with pytest.raises(StaleSnapshotError, match=r"refresh\(\)"):
        unread[0]
    assert unread.refresh().ids.tolist() == [120, 121, 122, 123]


def test_a_reader_sees_no_row_of_a_commit_under_way_and_does_not_wait_for_it(store, monkeypatch):
    writer, write, looks = rs.append(store, sync=False), os.pwrite, []

    def write_and_look(*arguments):
        count = write(*arguments)
        sampler = rs.Transitions(rs.open(store))
        check_batch(sampler.take(range(len(sampler))), HELD)
        looks.append((is_locked(store), sampler.data.ids.tolist()))
        return count

    monkeypatch.setattr(os, "pwrite", write_and_look)
    writer.add_episode(**episode(9, steps=6))
    assert len(looks) > 6
    assert all(look == (True, list(HELD)) for look in looks)


def hold_the_lock_and_fork(path, child):
    with disk.locked(path):
        if (pid := os.fork()) == 0:
            child.send(os.getpid())
            signal.pause()
        assert pid
        signal.pause()


def test_a_forked_child_does_not_keep_the_lock_of_its_killed_parent(store):
    ours, theirs = FORK.Pipe()
    parent = started(hold_the_lock_and_fork, str(store), theirs)
    assert ours.poll(60)
    child = ours.recv()
    try:
        assert is_locked(store)
        parent.kill()
        os.waitpid(parent.pid, 0)
        assert not is_locked(store)
    finally:
        os.kill(child, signal.SIGKILL)


def test_a_writer_is_refused_in_a_child_and_in_a_pickle(store):
    writer = rs.append(store, sync=False)

    def child():
        with pytest.raises(rs.ReplayStoreError, match="parent process"):
            writer.add_episode(**episode(20))
        writer.close()
        add(store, [9])

    assert succeeded(started(child))
    with pytest.raises(rs.ReplayStoreError, match=r"writer\.path"):
        pickle.dumps(writer)
    assert writer.add_episode(**episode(10)) == 10
    assert contents(store) == HELD | {9: 9, 10: 10}


def use(data, sampler):
    stream = sampler.batches(8)
    return contents(data), [sampler.sample(8), next(stream), next(stream), next(stream)]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_datasets_and_samplers_in_use_work_in_a_child(method, store):
    data = rs.open(store)
    sampler = rs.Transitions(data, seed=0)
    use(data, sampler)
    add(store, [9])  # the child gets the parent's snapshot, not this
    if method == "fork":
        ours, theirs = FORK.Pipe()
        child = started(lambda: theirs.send(use(data, sampler)))
        assert ours.poll(60)
        held, batches = ours.recv()
        assert succeeded(child)
    else:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            held, batches = pool.submit(use, data, sampler).result(120)
    assert held == HELD
    for batch, expected in zip(batches, use(data, sampler)[1], strict=True):
        check_batch(batch, HELD)
        assert np.array_equal(batch["index"], expected["index"])


def test_a_fork_while_another_thread_samples_does_not_hang(store):
    inside, go_on = threading.Event(), threading.Event()

    def stalling(rewards):
        if threading.current_thread().name == "stalled":
            inside.set()
            go_on.wait(60)
        return rewards

    sampler = rs.Transitions(rs.open(store), reward_transform=stalling)
    thread = threading.Thread(target=sampler.sample, args=(4,), name="stalled")
    thread.start()
    try:
        assert inside.wait(60)
        child = started(lambda: check_batch(sampler.sample(4), HELD))
        child.join(20)
        child.kill()
        assert child.exitcode == 0
    finally:
        go_on.set()
        thread.join()


def test_two_thousand_episodes_need_few_descriptors_and_pickle_small(tmp_path, small_shards):
    def child():
        resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 64,) * 2)
        with rs.create(tmp_path / "store", sync=False, **OPTIONS) as writer:
            writer.add_episodes(episode(tag, steps=1) for tag in range(2000))
        assert len(os.listdir(tmp_path / "store/observations.state")) > 200
        data = rs.open(tmp_path / "store")
        samplers = [rs.Transitions(data.split("train"), seed=0), rs.Transitions(data[100:], seed=0)]
        for sampler in samplers:
            check_batch(sampler.take(range(len(sampler))), range(2000))
        for thing in (data, *samplers, rs.Windows(data, steps=1, normalize=["observations/state"])):
            assert len(pickle.dumps(thing)) < 6000

    assert succeeded(started(child))


def test_the_last_of_two_thousand_appends_write_no_more_than_the_first(tmp_path, monkeypatch):
    written, write = [], os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda *arguments: written.append(write(*arguments)) or written[-1])
    writer, totals = rs.create(tmp_path / "store", sync=False), []
    one = {"observations": np.ones((11, 4), "f4"), "rewards": np.ones(10)}
    for count in (1, 100, 1799, 100):
        written.clear()
        if count == 100:
            for _ in range(count):
                writer.add_episode(**one)
            totals.append(sum(written))
        else:
            writer.add_episodes([one] * count)
    assert 0 < totals[1] < 1.05 * totals[0]
