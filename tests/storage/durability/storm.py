"""Real signals at random moments, in a child: `python -m tests.storage.durability.storm NAME COUNT FOLDER`.

The handler raises whenever the main thread is inside `hit`. Often a second signal follows within microseconds, and
lands in the cleanup after the first. A hang ends the process with the stacks of all threads.
"""

import faulthandler
import fcntl
import itertools
import os
import random
import resource
import signal
import sys
import threading
import time
from contextlib import suppress
from functools import partial

import numpy as np

import replaystore as rs
from replaystore._interrupts import deferred
from replaystore.dataset import view_of
from replaystore.storage.system.threads import Pool, raise_if_abandoned
from replaystore.storage.tasks import run_tasks
from tests.storage.media import videos


def is_locked(path):
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(descriptor)
    return False


class Storm:
    def __init__(self, count):
        self.left = count
        self.armed = 0  # how many more times the handler raises
        self.kept = None  # the last traceback, as in a notebook
        self.random = random.Random(0)
        self.longest = 1e-3
        signal.signal(signal.SIGALRM, self._handle)

    def _handle(self, *_):
        if self.armed:
            self.armed -= 1
            self.left -= 1
            if self.armed:
                signal.setitimer(signal.ITIMER_REAL, self.random.uniform(1e-6, 60e-6))
            raise KeyboardInterrupt

    def hit(self, action, most=2):
        """Whether `action` got to its end, and its result. The delay adapts, so that about one call in five does."""
        if self.random.random() < 0.01:
            faulthandler.dump_traceback_later(60, exit=True)
        results = []
        delay = self.random.uniform(1e-6, self.longest)
        count = self.random.randint(1, most)
        try:
            try:
                self.armed = count
                signal.setitimer(signal.ITIMER_REAL, delay)
                results.append(action())
            finally:
                self.armed = 0
        except KeyboardInterrupt as error:
            self.kept = error
        signal.setitimer(signal.ITIMER_REAL, 0)
        self.longest *= 0.85 if results else 1.04
        return bool(results), results[0] if results else None


def tagged(tag):
    return {"observations": np.full((4, 2), tag), "actions": np.full(3, tag)}


def tags(data):
    found = []
    for episode in data:
        [tag] = {*episode["observations"].ravel().tolist(), *episode["actions"].tolist()}
        found.append(tag)
    return found


def writer(storm, folder, sync=False):
    writer = rs.create(f"{folder}/store", sync=sync, compression={"observations": "zstd"})
    promised = {}
    tag = 0
    while storm.left > 0:
        tag += 2
        if tag % 8:
            returned, first = storm.hit(partial(writer.add_episode, **tagged(tag)))
            promised |= {first: tag} if returned else {}
        else:
            returned, ids = storm.hit(partial(writer.add_episodes, map(tagged, [tag, tag + 1])))
            promised |= dict(zip(ids, [tag, tag + 1], strict=True)) if returned else {}
        assert not is_locked(writer.path)
    writer.close()
    stored = tags(rs.open(writer.path))
    assert stored == sorted(set(stored))
    assert promised
    assert all(stored[episode_id] == tag for episode_id, tag in promised.items())


def recorder(storm, folder):
    """Every step that `step` returned from is stored, once. So is a last step, with its flag, or else it is absent."""
    writer = rs.create(f"{folder}/store", sync=False, val_fraction=0.5)
    recorder = rs.Recorder(writer, flush_every=3)
    taken = set()
    run = 0
    while storm.left > 0:
        run += 1
        recorder.reset(10 * run)
        for now in range(10 * run + 1, 10 * run + 6):
            step = partial(recorder.step, now, 0, now, terminated=now % 10 == 5)
            if now % 10 not in (3 + 2 * (run % 2), 5):
                step()
            elif not storm.hit(step)[0]:
                break
            taken.add(now)
        while not storm.hit(recorder.close)[0]:
            assert not is_locked(writer.path)
    writer.close()
    steps = []
    splits = {}
    for episode in rs.open(writer.path):
        states = episode["observations"].tolist()
        assert states == list(range(states[0], states[-1] + 1))
        assert episode["actions"].tolist() == states[1:]
        assert (episode["resumed"], episode["terminated"]) == (states[0] % 10 > 0, states[-1] % 10 == 5)
        assert splits.setdefault(states[0] // 10, episode["split"]) == episode["split"]
        steps += states[1:]
    assert steps == sorted(set(steps))
    assert taken <= set(steps)


def pool(storm, folder):
    pool = Pool("storm", 3)
    running = set()

    def square(item):
        running.add(item)
        try:
            time.sleep(0)
            raise_if_abandoned()
            return item * item
        finally:
            running.discard(item)

    while storm.left > 0:
        items = range(first := storm.left * 8, first + 6)
        most = 1 + storm.left % 2
        wait = storm.left % 3 > 0
        returned, squares = storm.hit(partial(pool.map, square, items, wait=wait), most)
        assert not returned or squares == [item * item for item in items]
        if wait and most == 1:
            assert not running & set(items)
    assert pool.map(abs, [-1, -2, -3]) == [1, 2, 3]


def sharing(storm, folder):
    pool = Pool("storm", 2)
    running = set()  # in the pool's threads

    def square(item):
        if threading.current_thread() is not threading.main_thread():
            running.add(item)
        time.sleep(0)
        running.discard(item)
        return item * item

    while storm.left > 0:
        items = range(first := storm.left * 8, first + 6)
        most = 1 + storm.left % 2
        returned, squares = storm.hit(partial(pool.share, square, items), most)
        assert not returned or squares == [item * item for item in items]
        assert most > 1 or not running & set(items)
    assert pool.share(abs, [-1, -2, -3]) == [1, 2, 3]


def tasks(storm, folder):
    def run():
        return list(run_tasks(partial(abs, -item) for item in range(5)))

    assert run() == list(range(5))  # which imports dask
    while storm.left > 0:
        returned, results = storm.hit(run)
        assert not returned or results == list(range(5))


def sampler(storm, folder):
    """An interrupt may cost the batch that was being handed over, but any batch is the right one for its position."""
    writer = rs.create(None)
    writer.add_episodes({"observations": np.arange(41.0) + 40 * k, "actions": np.arange(40)} for k in range(8))
    for options in ({}, {"shuffle": "blocks", "block_items": 8, "pool_blocks": 4}):
        kind = "blocks" if options else "uniform"
        sampler, twin = (rs.Transitions(writer.dataset(), seed=0) for _ in range(2))
        stream = sampler.batches(8, **options)
        reference = twin.batches(8, ahead_bytes=0, **options)
        expected = [next(reference)["observations"]]
        stop = 0 if options else storm.left // 2
        while storm.left > stop:
            position = sampler.state_dict()["positions"][kind] // 8
            batches = []
            storm.hit(lambda: [batches.append(next(stream)) for _ in range(5)])  # noqa: B023
            while len(expected) < position + len(batches):
                expected.append(next(reference)["observations"])
            for offset, batch in enumerate(batches):
                assert np.array_equal(batch["observations"], expected[position + offset])
            assert sampler.state_dict()["positions"][kind] // 8 - position - len(batches) in (0, 1)
        next(stream)


def decoding(storm, folder):
    """Another thread shares the decoders. The pool helps the caller when it takes several frames."""
    writer = rs.create(None, compression=rs.Video(keyframe_every=4))
    writer.add_episodes({"observations": videos.frames(9, 16, 32, start=9 * k)} for k in range(3))
    column = view_of(writer.dataset()).column("observations")
    expected = column.read(0, 27)
    rng = np.random.default_rng(0)

    def read_alongside():
        for row in itertools.takewhile(lambda _: storm.left > 0, itertools.cycle(range(27))):
            assert np.array_equal(column.read(row, row + 1)[0], expected[row])

    other = Pool("storm", 1)
    task = other.submit(read_alongside)
    while storm.left > 0:
        rows = rng.integers(27, size=rng.choice([1, 6]))
        returned, frames = storm.hit(partial(column.take, rows))
        assert np.array_equal(frames if returned else column.take(rows), expected[rows])
    task.result()


def deferring(storm, folder):
    counts = [0, 0]

    def count_twice():
        with deferred():
            counts[0] += 1
            time.sleep(0)
            counts[1] += 1

    while storm.left > 0:
        signal.signal(signal.SIGALRM, storm._handle)
        storm.hit(count_twice)
        assert counts[0] == counts[1]
        storm.armed = 1
        with suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGALRM)
        assert not storm.armed  # the handler is in force again
        storm.left += 1


SCENARIOS = {run.__name__: run for run in (writer, recorder, pool, sharing, tasks, sampler, decoding, deferring)}
SCENARIOS["synced_writer"] = partial(writer, sync=True)

if __name__ == "__main__":
    # An interrupt just after `open` leaks that descriptor, as in any Python program.
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 10_000),) * 2)
    faulthandler.dump_traceback_later(60, exit=True)
    SCENARIOS[sys.argv[1]](Storm(int(sys.argv[2])), sys.argv[3])
    assert threading.active_count() < 100
