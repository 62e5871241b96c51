"""What sampling from a URL costs, against a web server on loopback. Run: python -m benchmarks.sharing [STORE]"""

import json
import os
import statistics
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import replaystore as rs
from tests.servers.static import StaticServer

STORE = Path(__file__).parent / "data" / "half_cheetah.zarr"
BATCH = 256


@contextmanager
def served(store, cache_bytes=None):
    """The server and the store's URL, with an empty cache."""
    store = Path(store).resolve()
    with StaticServer(store.parent) as server, tempfile.TemporaryDirectory() as cache:
        settings = {"REPLAYSTORE_CACHE": cache, "REPLAYSTORE_CACHE_SIZE": str(cache_bytes or "")}
        with mock.patch.dict(os.environ, settings):
            yield server, f"{server.url}/{store.name}"


def stored_bytes(store):
    return sum(path.stat().st_size for path in Path(store).rglob("*") if path.is_file())


def traffic(case, server, store, **more):
    """All requests since the server started, those for opening the store included."""
    share = round(server.sent() / stored_bytes(store), 4)
    return {"case": case, "requests": len(server.log), "bytes": server.sent(), "share_of_store": share, **more}


def first_batch(store=STORE) -> list[dict]:
    with served(store) as (server, url):
        data = rs.open(url)
        rows = [traffic("open", server, store)]
        rs.Transitions(data, seed=0).sample(BATCH)
        return [*rows, traffic("first batch, uniform", server, store)]


def one_epoch(store=STORE) -> list[dict]:
    """Pools are a sixteenth of the store, as the default ones would be of a store of 4 GiB."""
    size = stored_bytes(store)
    with served(store) as (server, url):
        for _ in rs.Transitions(rs.open(url), seed=0).epoch(BATCH):
            pass
        rows = [traffic("epoch, uniform, store fits the cache", server, store)]
    with served(store, size // 4) as (server, url):
        sampler = rs.Transitions(rs.open(url), seed=0)
        for _ in sampler.epoch(BATCH, shuffle="blocks", pool_blocks=max(size // 16 >> 20, 1)):
            pass
        return [*rows, traffic("epoch, blocks, cache a quarter of the store", server, store, cache_bytes=size // 4)]


def cached_against_local(store=STORE, rounds=31, batches=500) -> list[dict]:
    """The sources take turns, so that a busy machine slows all alike."""

    def microseconds(sampler):
        start = time.perf_counter()
        for _ in range(batches):
            sampler.sample(BATCH)
        return (time.perf_counter() - start) / batches * 1e6

    with served(store) as (_, url), tempfile.TemporaryDirectory() as scratch:
        rs.open(store).save(packed := Path(scratch, "store.zip"))
        places = {"local folder": store, "local zip": packed, "cached URL": url}
        samplers = {name: rs.Transitions(rs.open(place), seed=0) for name, place in places.items()}
        for sampler in samplers.values():
            for _ in sampler.epoch(16 * BATCH):
                pass
        times = [{name: microseconds(sampler) for name, sampler in samplers.items()} for _ in range(rounds)]
    return [
        {
            "case": f"sample {BATCH} transitions, {name}",
            "microseconds": round(statistics.median(turn[name] for turn in times), 1),
            "times_local": round(statistics.median(turn[name] / turn["local folder"] for turn in times), 2),
        }
        for name in places
    ]


def run(store=STORE) -> list[dict]:
    return [*first_batch(store), *one_epoch(store), *cached_against_local(store)]


if __name__ == "__main__":
    for row in run(*sys.argv[1:2]):
        print(json.dumps(row))
