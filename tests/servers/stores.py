"""A store with a bit of everything, and ways to compare it with its copies."""

import os
import traceback
from contextlib import suppress
from pathlib import Path

import numpy as np

import replaystore as rs


def write_store(path, seed=0, episodes=24):
    random = np.random.default_rng(seed)
    with rs.create(path, sync=False, val_fraction=0.25, attrs={"description": "A walk."}) as writer:
        for number in range(episodes):
            steps = 150 + 7 * number
            camera = np.zeros((steps + 1, 32, 32), np.uint8)
            camera[:, :4] = random.integers(0, 256, (steps + 1, 4, 32))
            writer.add_episode(
                observations={"joint angles": random.normal(size=(steps + 1, 50)), "camera": camera},
                actions=random.normal(size=(steps, 3)).astype(np.float32),
                rewards=random.normal(size=steps),
                terminated=number % 3 == 0,
                metadata={"seed": number},
            )
        writer.delete([2])
        writer.save_stats("early", writer.dataset()[:3].stats())
    return path


def batches(data):
    windows = rs.Windows(data, steps=9, seed=2)
    return [rs.Transitions(data.split("train"), n_step=3, seed=1).sample(300), windows.sample(40)]


def assert_same(found, expected):
    assert (found.fingerprint, found.attrs) == (expected.fingerprint, expected.attrs)
    np.testing.assert_array_equal(found.ids, expected.ids)
    np.testing.assert_equal(batches(found), batches(expected))
    np.testing.assert_equal(list(found), list(expected))
    assert found.stored_stats("early").to_dict() == expected.stored_stats("early").to_dict()


def assert_fetched_once(server):
    """No byte of a shard was sent twice."""
    ends, sent = {}, []
    for request in server.log:
        if "/c." in request.path:
            sent.append((request.path, int(request.headers["range"][6:].partition("-")[0]), request.sent))
    for path, start, size in sorted(sent):
        assert start >= ends.get(path, 0), path
        ends[path] = start + size
    assert len(ends) >= 4


def folder_bytes(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def cache_bytes():
    total = 0
    for path in Path(os.environ["REPLAYSTORE_CACHE"]).glob("segments/*"):
        with suppress(FileNotFoundError):  # a thread that reads ahead may evict it
            total += path.stat().st_blocks * 512
    return total


def printed(caught):
    """All that Python would print of an exception, without the lines of code."""
    error, lines = caught.value, []
    while error is not None:
        lines += traceback.format_exception_only(error)
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return "".join(lines)
