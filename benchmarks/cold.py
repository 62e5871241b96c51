"""Sampling when nothing is in the page cache, and statistics of a large store."""

import gc
import os
import statistics
import time
from pathlib import Path

import dask
import dask.array as da
import numpy as np

import replaystore as rs
from benchmarks import recordings
from benchmarks.timing import timed
from replaystore.schema import row_bytes

ROUNDS = 3


def shards_of(path):
    return sorted(file for file in Path(path).glob("[!_]*/c.*"))


def forget(path):
    """Drop a store from the page cache. That works only for pages that nothing maps."""
    time.sleep(0.5)  # for threads that were reading ahead
    gc.collect()
    os.sync()
    for file in shards_of(path):
        with open(file, "rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _rate(draw, seconds):
    start, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        count += draw()
    return count / elapsed


def _medians(path, contestants):
    rates = {name: [] for name in contestants}
    for _ in range(ROUNDS):
        for name, contestant in contestants.items():
            forget(path)
            rates[name].append(contestant())
    return {name: statistics.median(values) for name, values in rates.items()}


def _path_of(data):
    return data._view.snapshot.source.location


def exact():
    """Transitions per second over the first second. `np.memmap` reads the very same files."""
    path = _path_of(recordings.tiled())
    rs.Transitions(recordings.half_cheetah()).sample(256)

    def ours(method):
        sampler = rs.Transitions(rs.open(path))
        draw = sampler.batches(256).__next__ if method == "batches" else lambda: sampler.sample(256)
        return _rate(lambda: len(draw()["t"]), 1)

    def memmap():
        rng, fields = np.random.default_rng(), []
        for name in ("observations", "actions", "rewards"):
            layout = rs.open(path)._view.snapshot.root.layouts[name]
            files = [Path(path, layout.key(k)) for k in range(len(list(Path(path, name).glob("c.*"))))]
            maps = [np.memmap(file, layout.dtype, "r", layout.index_bytes).reshape(-1, *layout.shape) for file in files]
            fields.append((name, layout.shard_rows, maps))
        steps = len(rs.open(path)) * 1000

        def draw():
            index = rng.integers(steps, size=256)
            for name, size, maps in fields:
                rows = np.concatenate([index, index + 1]) if name == "observations" else index
                np.concatenate([shard[rows[rows // size == k] % size] for k, shard in enumerate(maps)])
            return 256

        return _rate(draw, 1)

    contestants = {"replaystore sample": lambda: ours("sample"), "replaystore batches": lambda: ours("batches")}
    return _medians(path, contestants | {"np.memmap": memmap})


def _blocks(data):
    path, size = _path_of(data), sum(map(row_bytes, data.fields.values()))

    def ours():
        sampler = rs.Transitions(rs.open(path))
        return len(sampler) * size / timed(lambda: sum(1 for _ in sampler.epoch(256, shuffle="blocks"))) / 1e6

    def plain():
        files, buffer = [os.open(file, os.O_RDONLY) for file in shards_of(path)], bytearray(1 << 20)
        blocks = [(file, at) for file in files for at in range(0, os.fstat(file).st_size, len(buffer))]
        start = time.perf_counter()
        total = sum(
            os.preadv(blocks[k][0], [buffer], blocks[k][1]) for k in np.random.default_rng().permutation(len(blocks))
        )
        rate = total / (time.perf_counter() - start) / 1e6
        for file in files:
            os.close(file)
        return rate

    del data
    return _medians(path, {"replaystore": ours, "plain 1 MiB reads": plain})


def blocks():
    """Megabytes of stored rows per second, over a whole epoch of transitions in batches of 256.

    Narrow rows are bound by the cores, since each 100 stored bytes of HalfCheetah become a transition of 194.
    """
    next(rs.Transitions(recordings.half_cheetah()).epoch(256, shuffle="blocks"))
    return {"states": _blocks(recordings.tiled()), "frames": _blocks(recordings.raw_frames())}


def mixing():
    """Distinct episodes in a batch of 256, and in 100 batches running, of the 40,000 episodes."""
    sampler, results = rs.Transitions(recordings.tiled(), seed=0), {}
    small = {"shuffle": "blocks", "block_items": 1024}
    for name, options in {"exact": {}, "blocks": {"shuffle": "blocks"}, "blocks of 1,024": small}.items():
        epoch = sampler.epoch(256, **options)
        ids = np.stack([next(epoch)["episode_id"] for _ in range(100)])
        results[name] = {"one batch": np.mean([len(set(row)) for row in ids]), "100 batches": len(np.unique(ids))}
    return results


def moments():
    """Seconds for the mean and standard deviation of every field of 4 GB, warm. dask reads the same Zarr arrays."""
    data = recordings.tiled()
    arrays = [da.from_zarr(_path_of(data), name, chunks=(1 << 20, *f.shape)) for name, f in data.fields.items()]
    data.stats()
    ours = statistics.median(timed(data.stats) for _ in range(ROUNDS))
    theirs = timed(lambda: dask.compute([(a.mean(0, dtype="f8"), a.std(0, dtype="f8")) for a in arrays]))
    return {"replaystore": ours, "dask": theirs}
