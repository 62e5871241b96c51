"""A server's bad answer is never kept, and the cache never speaks for the server."""

import errno
import fcntl
import os
import shutil

import numpy as np
import pytest
from click.testing import CliRunner

import replaystore as rs
from replaystore import errors
from replaystore.cli import main
from replaystore.storage.sources.remote.cache import DATA_OFFSET, Segment
from replaystore.transfer.rescue import rescue
from tests.servers.base import Reply
from tests.servers.stores import batches, cache_bytes

SHARD = "observations.joint=20angles/c.0.0"
PAGE = Reply(200, b"<html>Please try later</html>")


def assert_reads(address, local):
    np.testing.assert_equal(list(rs.open(address)), list(local))


@pytest.mark.parametrize("key", [SHARD, "observations.camera/c.0.0.0", "_episodes/c.0.0", "zarr.json", "../walk.zip"])
@pytest.mark.parametrize(("spoil", "ranges"), [("page", True), ("half", False), ("zeros", True)])
def test_a_store_is_fine_once_the_server_is(web, url, local, tmp_path, key, spoil, ranges):
    web.ranges, path = ranges, web.folder / "walk.zarr" / key
    if key.endswith(".zip"):
        local.save(path)
        url = f"{web.url}/walk.zip"
    good = path.read_bytes()
    kept = len(good) // 2 if key != "_episodes/c.0.0" else len(good.rstrip(b"\0")) - 500
    path.write_bytes({"page": PAGE.body, "half": good[:kept], "zeros": good[:kept].ljust(len(good), b"\0")}[spoil])
    with pytest.raises(rs.ReplayStoreError):
        rs.open(url).save(tmp_path / "copy.zarr")
    path.write_bytes(good)
    assert_reads(url, local)


@pytest.mark.parametrize(("key", "skip"), [(SHARD, 0), (SHARD, 1), ("zarr.json", 1), ("_episodes", 0)])
def test_one_error_page_is_not_even_an_error(web, url, local, key, skip):
    web.fail(PAGE, key, skip=skip)
    assert_reads(url, local)
    assert not web.faults[0].times


def test_a_size_cached_during_an_upload_is_asked_for_again(web, url, local):
    path = web.folder / "walk.zarr" / SHARD
    good = path.read_bytes()
    path.write_bytes(good[: len(good) // 2])
    assert rs.open(url)._view.snapshot.source.size(SHARD) == len(good) // 2
    path.write_bytes(good)
    assert_reads(url, local)


@pytest.mark.parametrize("name", ["walk.zarr", "walk.zip"])
@pytest.mark.parametrize("misses", [1, 3])
def test_a_cdn_that_streams_a_file_until_it_holds_it(web, local, name, misses):
    local.save(web.folder / "walk.zip")
    answer = web.answer

    def cdn(request):
        if sum(earlier.path == request.path for earlier in web.log) > misses:
            return answer(request)
        del request.headers["range"]
        whole = answer(request).body
        return Reply(200, b"%x\r\n%s\r\n0\r\n\r\n" % (len(whole), whole), {"Transfer-Encoding": "chunked"})

    web.answer = cdn
    assert_reads(f"{web.url}/{name}", local)


def test_verify_and_rescue_read_the_server_and_leave_the_cache_alone(web, url, local, tmp_path):
    assert_reads(url, local)
    cached = cache_bytes()
    assert rs.verify(url).ok
    (web.folder / "walk.zarr" / SHARD).unlink()
    assert rs.verify(url).damaged_files == {SHARD: "is missing"}
    assert rescue(url, tmp_path / "rescued").damaged_files == {SHARD: "is missing"}
    assert cache_bytes() == cached
    assert_reads(url, local)


@pytest.mark.parametrize("name", ["walk.zarr", "walk.zip"])
def test_verify_drops_cached_bytes_that_differ_from_the_servers(web, local, name):
    """Sampling checks no checksum of uncompressed rows, so it caches the zeros of a half-uploaded file."""
    local.save(web.folder / "walk.zip")
    address, path = f"{web.url}/{name}", web.folder / name / (SHARD if name == "walk.zarr" else "")
    good = path.read_bytes()
    middle = len(good) // 2
    path.write_bytes(good[:middle] + bytes(50_000) + good[middle + 50_000 :])

    def angles(data):
        batch = rs.Transitions(data, fields=["observations/joint angles"]).take(np.arange(data.num_steps))
        return batch["observations"]["joint angles"]

    assert not np.array_equal(angles(rs.open(address)), angles(local))
    assert not rs.verify(address).ok
    path.write_bytes(good)
    assert rs.verify(address).ok
    np.testing.assert_array_equal(angles(rs.open(address)), angles(local))


@pytest.mark.parametrize("kept", [0, 0.5], ids=["index", "chunks"])
@pytest.mark.parametrize("read", [list, batches])
def test_a_half_uploaded_compressed_shard_is_fetched_again(web, local, kept, read):
    local.save(web.folder / "compact.zarr")
    address, path = f"{web.url}/compact.zarr", web.folder / "compact.zarr/observations.camera/c.0.0.0"
    data, good = rs.open(address), path.read_bytes()
    shutil.rmtree(os.environ["REPLAYSTORE_CACHE"])
    path.write_bytes(good[: int(kept * len(good))].ljust(len(good), b"\0"))
    with pytest.raises(errors.DamagedStoreError):
        read(data)
    path.write_bytes(good)
    np.testing.assert_equal(read(rs.open(address)), read(local))
    np.testing.assert_equal(read(data), read(local))


def test_verify_reads_a_zip_from_the_server(web, local):
    local.save(path := web.folder / "walk.zip")
    assert_reads(f"{web.url}/walk.zip", local)
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(b"wrong")
    assert rs.verify(f"{web.url}/walk.zip").damaged_episodes == rs.verify(path).damaged_episodes != []


def test_a_failing_server_gives_the_cached_version_with_a_warning_but_no_verdict(web, url, local):
    assert_reads(url, local)
    web.fail(503, times=np.inf)
    with pytest.warns(UserWarning, match="cached version.*503") as caught:
        assert rs.open(url).fingerprint == local.fingerprint
    assert caught[0].filename == __file__
    assert CliRunner().invoke(main, ["info", url]).stderr.startswith("Warning: Using the cached version")
    with pytest.raises(errors.StorageError, match="503"):
        rs.verify(url)


@pytest.mark.parametrize("body", [b'{"error": "busy"}', b"Service unavailable"])
def test_an_error_text_in_place_of_the_root_does_not_replace_the_cached_version(web, url, local, body):
    assert_reads(url, local)
    web.fail(Reply(200, body), times=np.inf)
    with pytest.raises(rs.ReplayStoreError):
        rs.open(url)
    web.reset()
    web.fail(503, times=np.inf)
    with pytest.warns(UserWarning, match="cached version"):
        assert_reads(url, local)


def test_a_cache_file_cut_during_a_read_is_an_error(url, local, monkeypatch):
    data, read_into = rs.open(url), Segment.read_into

    def cut_and_read(segment, start, out):
        os.truncate(segment.path, DATA_OFFSET + start + len(out) // 2)
        read_into(segment, start, out)

    with monkeypatch.context() as patch:
        patch.setattr(Segment, "read_into", cut_and_read)
        with pytest.raises(errors.StorageError, match=r"cache file .* cut short"):
            data[0]
    np.testing.assert_equal(data[0], local[0])


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP])
def test_a_cache_without_locks(s3, local, tmp_path, monkeypatch, code):
    flock = fcntl.flock

    def unsupported_in_the_cache(descriptor, operation):
        if any(os.path.samestat(os.fstat(descriptor), path.stat()) for path in (tmp_path / "cache").glob("**/*")):
            raise OSError(code, os.strerror(code))
        flock(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", unsupported_in_the_cache)
    local[:2].save(s3.address)
    assert_reads(s3.address, local[:2])
    shutil.rmtree(tmp_path / "cache")
    assert rs.verify(s3.address).ok
