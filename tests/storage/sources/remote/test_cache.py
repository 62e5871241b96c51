"""The cache: right at every border, within its cap, and shared."""

import multiprocessing
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import replaystore as rs
from replaystore import errors
from replaystore.storage.format import root as roots
from replaystore.storage.format.layout import choose_layout
from replaystore.storage.sources.base import Extent
from replaystore.storage.sources.locations import open_source
from replaystore.storage.sources.remote import downloader, source
from replaystore.transfer import resumable
from tests.servers.static import StaticServer
from tests.servers.stores import assert_fetched_once, assert_same, batches, cache_bytes, folder_bytes

SHARD = "observations.joint=20angles/c.0.0"


@pytest.fixture
def small_segments(monkeypatch):
    monkeypatch.setattr(downloader, "SEGMENT_BYTES", 256 << 10)


@pytest.fixture(scope="module")
def large_folder(tmp_path_factory):
    """48 MB in shards of 4,096 rows. Row k of the observations is all k."""
    folder = tmp_path_factory.mktemp("large")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(roots, "choose_layout", lambda *layout: choose_layout(*layout[:4], 4096))
        with rs.create(folder / "large.zarr", sync=False) as writer:
            for first in range(0, 48_000, 1000):
                rows = np.arange(first, first + 1000, dtype=np.float32)
                writer.add_episode(observations=np.repeat(rows[:, None], 250, 1), rewards=rows[:-1])
    return folder


@pytest.fixture
def large(large_folder):
    with StaticServer(large_folder) as server:
        server.store = f"{server.url}/large.zarr"
        yield server


@pytest.mark.parametrize("cap", ["1MB", "1GB"])
def test_any_extent_equals_the_file(url, original, small_segments, monkeypatch, cap):
    monkeypatch.setenv("REPLAYSTORE_CACHE_SIZE", cap)
    remote, random = rs.open(url)._view.snapshot.source, np.random.default_rng(0)
    whole, views = np.fromfile(original / SHARD, np.uint8), []
    borders = [0, 1, (16 << 10) - 1, 16 << 10, (256 << 10) - 1, 256 << 10, (512 << 10) + 1, len(whole) - 1, len(whole)]
    for _ in range(12):
        places = np.concatenate([borders, random.integers(0, len(whole), 9)])
        ends = np.sort([random.choice(places, 2, replace=False) for _ in range(3)]).tolist()
        start, stop = ends.pop()
        assert remote.read(SHARD, start, stop - start).tobytes() == whole[start:stop].tobytes()
        views += zip(remote.views([Extent(SHARD, start, stop - start) for start, stop in ends]), ends, strict=True)
    for view, (start, stop) in views:  # evicted or not
        assert view.tobytes() == whole[start:stop].tobytes()
    assert 0 < cache_bytes() <= (10**6 if cap == "1MB" else 1.1 * len(whole))


def test_a_store_larger_than_the_cache_gives_the_same_batches(url, local, small_segments, monkeypatch):
    monkeypatch.setenv("REPLAYSTORE_CACHE_SIZE", "1 MiB")
    assert_same(rs.open(url), local)
    assert cache_bytes() <= 1 << 20


def test_what_was_streamed_can_be_sampled_offline_across_segments(web, local, small_segments):
    local.save(web.folder / "compact.zarr")
    list(rs.open(url := f"{web.url}/compact.zarr"))
    web.stop()
    with pytest.warns(UserWarning, match="cached version"):
        np.testing.assert_equal(batches(rs.open(url)), batches(local))


def test_a_first_batch_asks_for_many_things_at_once(large):
    data = rs.open(large.store)
    large.latency = 0.1
    rs.Transitions(data, fields=["observations"], seed=0).sample(16)
    assert large.busiest >= 4
    assert large.sent("observations") < folder_bytes(large.folder) / 4


def test_streaming_makes_large_requests(large, large_folder):
    assert sum(len(episode["rewards"]) for episode in rs.open(large.store)) == 48 * 999
    requests = [request for request in large.log if "observations" in request.path]
    assert large.sent("observations") / len(requests) > 1 << 20


def test_a_blocks_epoch_streams_each_byte_about_once(large, large_folder, monkeypatch):
    monkeypatch.setenv("REPLAYSTORE_CACHE_SIZE", "16MB")
    options = {"shuffle": "blocks", "pool_blocks": 4}
    expected = rs.Transitions(rs.open(large_folder / "large.zarr"), seed=0).epoch(2000, **options)
    most = 0
    for found, batch in zip(rs.Transitions(rs.open(large.store), seed=0).epoch(2000, **options), expected, strict=True):
        np.testing.assert_equal(found, batch)
        most = max(most, cache_bytes())
    size = folder_bytes(large_folder)
    assert 0.95 * size < large.sent() < 1.2 * size
    assert most < 16e6 * 1.3 and cache_bytes() <= 16e6  # a fetch is counted when it is done


def test_evicted_segments_are_let_go(large, monkeypatch):
    """Or the disk would never get their space back."""
    monkeypatch.setenv("REPLAYSTORE_CACHE_SIZE", "8MB")
    column = rs.open(large.store)._view.column("observations")
    for first in range(0, 48_000, 1000):
        assert column.take(np.arange(first, first + 1000))[:, 0].tolist() == list(range(first, first + 1000))
    assert (
        sum(len(page.view) for page in column._resident.pages.values()) < 2.5 * 8e6
    )  # what is cached, and as much again in use


def test_maps_stay_few(large, small_segments, monkeypatch):
    monkeypatch.setattr(source, "_MAX_MAPS", 20)
    column = rs.open(large.store)._view.column("observations")
    for row in range(0, 24_000, 300):
        assert column.take(np.array([row]))[0, 0] == row
    assert len(column.source._maps) <= 22


def test_a_compressed_store_fits_by_its_stored_size(url, local, monkeypatch):
    monkeypatch.setenv("REPLAYSTORE_CACHE_SIZE", "5MB")  # its rows come to 8 MB
    assert rs.open(url)._view.snapshot.source._fits_cache
    monkeypatch.setenv("REPLAYSTORE_CACHE_SIZE", "3MB")
    assert not rs.open(url)._view.snapshot.source._fits_cache


def _read_all(data, expected):
    np.testing.assert_equal(batches(data), batches(expected))
    np.testing.assert_equal(list(data), list(expected))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("cap", ["1MB", "1GB"])
def test_processes_and_threads_share_the_cache(web, url, local, small_segments, monkeypatch, cap):
    monkeypatch.setenv("REPLAYSTORE_CACHE_SIZE", cap)
    data, _ = rs.open(url), batches(local)
    workers = [multiprocessing.get_context("fork").Process(target=_read_all, args=(data, local)) for _ in range(3)]
    for worker in workers:
        worker.start()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(_read_all, [data, data], [local, local]))
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [0, 0, 0]
    if cap == "1GB":
        assert_fetched_once(web)
    else:
        assert cache_bytes() <= 10**6


def test_the_cache_may_be_deleted_at_any_time(url, local, tmp_path):
    data = rs.open(url)
    batches(data)
    shutil.rmtree(tmp_path / "cache")
    assert_same(data, local)


def test_a_cut_cache_file_is_fetched_again(url, local, tmp_path):
    list(rs.open(url))
    largest = max((tmp_path / "cache" / "segments").iterdir(), key=lambda path: path.stat().st_size)
    os.truncate(largest, 1_500_000)
    assert_same(rs.open(url), local)


def test_eviction_leaves_other_files_alone(url, tmp_path, monkeypatch):
    monkeypatch.setenv("REPLAYSTORE_CACHE_SIZE", "1MB")
    (mine := tmp_path / "cache" / "segments" / "mine.txt").parent.mkdir(parents=True)
    mine.write_text("keep")
    list(rs.open(url))
    assert mine.read_text() == "keep"


@pytest.mark.parametrize("size", ["lots", "-5GB", "20"])
def test_a_bad_cap_is_refused(url, monkeypatch, size):
    monkeypatch.setenv("REPLAYSTORE_CACHE_SIZE", size)
    with pytest.raises(errors.InvalidValueError, match="such as 50GB"):
        open_source(url)


def test_an_unusable_cache_names_its_variable(url):
    Path(os.environ["REPLAYSTORE_CACHE"]).write_text("a file")
    with pytest.raises(errors.StorageError, match="REPLAYSTORE_CACHE moves it"):
        rs.open(url)


@pytest.mark.parametrize("name", ["copy.zarr", "copy.zip"])
def test_an_interrupted_download_goes_on_even_without_the_cache(large, large_folder, tmp_path, monkeypatch, name):
    monkeypatch.setattr(resumable, "COMMIT_BYTES", 4 << 20)
    target = tmp_path / "out" / name
    large.fail(503, r"observations/c\.9\.", times=np.inf)
    with pytest.raises(errors.StorageError, match="503"):
        rs.open(large.store).save(target)
    assert not target.exists()
    shutil.rmtree(tmp_path / "cache")
    large.reset()
    rs.open(large.store).save(target)
    assert large.sent() < folder_bytes(large_folder) / 2
    assert rs.open(target).fingerprint == rs.open(large_folder / "large.zarr").fingerprint and rs.verify(target).ok
    assert os.listdir(target.parent) == [name]


def test_an_unfinished_download_of_other_episodes_is_not_continued(large, tmp_path, monkeypatch):
    monkeypatch.setattr(resumable, "COMMIT_BYTES", 2 << 20)
    data = rs.open(large.store)
    large.fail(503, r"observations/c\.2\.", times=np.inf)
    with pytest.raises(errors.StorageError):
        data.save(tmp_path / "copy.zarr")
    data[40:].save(tmp_path / "copy.zarr")
    assert rs.open(tmp_path / "copy.zarr").fingerprint == data[40:].fingerprint


def test_a_download_is_verified(web, url, tmp_path):
    with (web.folder / "walk.zarr" / SHARD).open("r+b") as file:
        file.seek(1_000_000)
        file.write(b"wrong")
    with pytest.raises(errors.DamagedStoreError, match="checksum"):
        rs.open(url).save(tmp_path / "out" / "copy.zarr")
    assert os.listdir(tmp_path / "out") == []
