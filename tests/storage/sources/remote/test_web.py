"""Reading from a static server, in good times and bad."""

import base64
import functools
import gzip
import http.server
import pickle
import shutil
import ssl
import subprocess
import threading

import numpy as np
import pytest
import zarr

import replaystore as rs
from replaystore import errors
from replaystore.storage.sources.remote import backend, retry
from replaystore.storage.sources.remote import web as web_module
from replaystore.storage.sources.remote.urls import backend_at
from tests.servers.base import Reply
from tests.servers.stores import assert_fetched_once, assert_same, batches, folder_bytes, printed, write_store

ANGLES = "observations.joint=20angles"


def test_a_url_gives_the_very_same_batches(url, local):
    data = rs.open(url)
    assert_same(data, local)
    assert data.stored_stats().to_dict() == local.stored_stats().to_dict()
    assert data.table().equals(local.table())
    assert rs.verify(url).ok
    with pytest.raises(errors.InvalidValueError, match="do not grow"):
        data.refresh()


def test_an_earlier_version_opens(url, original):
    np.testing.assert_equal(list(rs.open(url, version=5)), list(rs.open(original, version=5)))


@pytest.mark.parametrize("typed", ["{}/", " {}\n", "{}/zarr.json", "{}#readme"])
def test_a_url_as_people_paste_it(url, local, typed):
    assert rs.open(typed.format(url)).fingerprint == local.fingerprint


def test_only_the_fields_and_ranges_in_use_are_fetched(web, url, original):
    data = rs.open(url)
    assert not web.sent("observations|actions|rewards")
    rs.Transitions(data, fields=["observations/joint angles"]).take([2000])
    assert not web.sent("camera|actions")
    assert 0 < web.sent(ANGLES) < folder_bytes(original / ANGLES) / 4


def test_nothing_is_fetched_twice_by_any_way_of_reading(web, url, tmp_path):
    data = rs.open(url)
    data[5], batches(data), data.stats(), data.save(tmp_path / "copy.zarr")
    assert_fetched_once(web)


def test_a_cached_store_needs_one_request_and_then_none(web, url, local):
    assert_same(rs.open(url), local)
    web.reset()
    data = rs.open(url)
    assert_same(pickle.loads(pickle.dumps(data)), local)
    assert [request.path for request in web.log] == ["/walk.zarr/zarr.json"]


def test_a_cached_store_opens_with_the_server_gone(web, url, local):
    assert_same(rs.open(url), local)
    web.stop()
    with pytest.warns(UserWarning, match="cached version.*could not be reached"):
        data = rs.open(url)
    assert_same(data, local)
    assert data.stored_stats().to_dict() == local.stored_stats().to_dict()
    with pytest.raises(errors.StorageError, match="could not be reached"):
        rs.open(url + "2")


def test_rows_that_are_not_cached_wait_for_the_server(web, url, local):
    rs.open(url)
    web.fail("drop", times=np.inf)
    with pytest.warns(UserWarning, match="cached version"):
        data = rs.open(url)
    with pytest.raises(errors.StorageError, match="could not be reached"):
        data[0]
    web.reset()
    np.testing.assert_equal(data[0], local[0])


@pytest.mark.parametrize("fault", [429, 500, 503, "drop", "cut"])
def test_passing_faults_are_retried(web, url, local, fault):
    for path in ("zarr.json", "_episodes", ANGLES, "camera"):
        web.fail(fault, path, times=2)
    assert_same(rs.open(url), local)
    assert not any(fault.times for fault in web.faults)


def test_a_silent_server_is_asked_again(web, url, local, monkeypatch):
    monkeypatch.setattr(backend, "READ_SECONDS", 0.5)
    web.fail("stall", "rewards")
    assert rs.open(url).table().equals(local.table())
    assert not web.faults[0].times


def test_waits_grow_and_heed_the_server(web, url, monkeypatch):
    waits = []
    monkeypatch.setattr(retry, "FIRST_WAIT", 0.25)
    monkeypatch.setattr(retry, "pause", waits.append)
    web.fail(Reply(429, headers={"Retry-After": "100"}))
    web.fail(503, times=np.inf)
    with pytest.raises(errors.StorageError, match="503 Service Unavailable, in 9 attempts"):
        rs.open(url)
    assert 100 < waits[0] < 101 and waits[1] < 1 and waits[-1] >= 16
    web.reset()
    web.fail(Reply(429, headers={"Retry-After": "3600"}))
    with pytest.raises(errors.StorageError, match="wait of 3600 s"):
        rs.open(url)


def test_a_refusal_is_not_retried_nor_hidden_by_the_cache(web, url):
    rs.open(url)
    web.reset()
    web.fail(403, times=np.inf)
    with pytest.raises(PermissionError, match=r"403 Forbidden.*netrc"):
        rs.open(url)
    assert len(web.log) == 1


def test_what_is_not_a_store(web):
    with pytest.raises(FileNotFoundError, match=r"no store at .*/absent.*404"):
        rs.open(f"{web.url}/absent")
    for version in (2, 3):
        zarr.open_group(web.folder / f"v{version}", mode="w", zarr_format=version)
        with pytest.raises(errors.InvalidValueError, match="replaystore convert"):
            rs.open(f"{web.url}/v{version}")
    web.fail(Reply(200, b"\n<!doctype html><title>Log in</title>"))
    with pytest.raises(FileNotFoundError, match="web page"):
        rs.open(f"{web.url}/walk.zarr")


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("size", [None, 0, 100, 500_000])
def test_a_missing_or_short_shard_is_named(web, url, size, ranges):
    web.ranges, shard = ranges, web.folder / "walk.zarr" / ANGLES / "c.0.0"
    shard.unlink() if size is None else shard.write_bytes(shard.read_bytes()[:size])
    with pytest.raises(errors.DamagedStoreError, match=f"{ANGLES}/c.0.0 is (missing|cut short)"):
        batches(rs.open(url))
    assert f"{ANGLES}/c.0.0" in rs.verify(url).damaged_files


def test_a_store_without_its_cached_statistics(web, url, local):
    web.fail(403, "_cache", times=np.inf)
    assert rs.open(url).stored_stats().to_dict() == local.stored_stats().to_dict()


def test_pythons_own_server_which_ignores_ranges(original, local, tmp_path):
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            asked.append(self.path)

    shutil.copytree(original, tmp_path / "www" / "walk.zarr")
    local.save(tmp_path / "www" / "walk.zip")
    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path / "www")
    ) as server:
        server.handle_error = lambda *arguments: None  # the client hangs up when it has seen the start of a root
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            for name in ("walk.zarr", "walk.zip"):
                assert_same(rs.open(f"http://127.0.0.1:{server.server_port}/{name}"), local)
        finally:
            server.shutdown()
    shards = [path for path in asked if "/c." in path]
    assert len(shards) == len(set(shards)) > 4


def test_https_checks_the_certificate(web, url, local, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    made = "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=loopback -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*made.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    web.socket = context.wrap_socket(web.socket, server_side=True)
    with pytest.raises(errors.StorageError, match=r"not trusted.*REQUESTS_CA_BUNDLE"):
        rs.open(url.replace("http", "https"))
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
    np.testing.assert_equal(rs.open(url.replace("http", "https"))[3], local[3])


def test_without_ranges_a_file_must_fit_the_cache(web, url, monkeypatch):
    monkeypatch.setenv("REPLAYSTORE_CACHE_SIZE", "1MB")
    web.ranges = False
    with pytest.raises(errors.StorageError, match=r"ignores ranges.*REPLAYSTORE_CACHE_SIZE"):
        batches(rs.open(url))


def test_a_server_that_drops_ranges_for_some_files(web, url, local):
    """As a content network does while it has not cached a file yet."""
    web.fail(lambda request: request.headers.pop("range"), "/c\\.", times=np.inf)
    assert_same(rs.open(url), local)


def test_a_server_that_compresses_whole_files(web, url, local):
    web.ranges, plain = False, web.answer

    def compressed(request):
        reply = plain(request)
        return Reply(reply.status, gzip.compress(reply.body, 1), {"Content-Encoding": "gzip"})

    web.answer = compressed
    assert_same(rs.open(url), local)


def test_other_bytes_than_were_asked_for_are_refused(web, url):
    data = rs.open(url)
    web.fail(Reply(206, bytes(100), {"Content-Range": "bytes 5-104/999999"}), "rewards")
    with pytest.raises(errors.StorageError, match="other bytes"):
        data.table()


def test_a_replaced_store_is_an_error_and_leaves_the_cache_clean(web, url, local, original):
    data, served = rs.open(url), web.folder / "walk.zarr"
    shutil.rmtree(served)
    with pytest.raises(errors.StaleSnapshotError, match="changed or removed"):
        data[0]
    other = rs.open(write_store(served, seed=1))
    with pytest.raises(errors.StaleSnapshotError, match="Open it again"):
        batches(data)
    assert_same(rs.open(url), other)
    shutil.rmtree(served)
    shutil.copytree(original, served)
    assert_same(data, local)


def test_a_store_that_grew_is_a_new_one(web, url, local):
    data = rs.open(url)
    with rs.append(web.folder / "walk.zarr", sync=False) as writer:
        writer.add_episode(**local[0])
    with pytest.raises(errors.StaleSnapshotError):
        data[1]
    assert_same(rs.open(url), writer.dataset())


def test_a_store_with_anothers_root_cannot_put_bytes_in_its_cache(web, url, local, original):
    forged = write_store(web.folder / "forged.zarr", seed=1)
    for key in ("zarr.json", "_episodes/c.0.0"):
        shutil.copy(original / key, forged / key)
    rs.Transitions(rs.open(f"{web.url}/forged.zarr"), fields=["actions"]).sample(500)
    assert_same(rs.open(url), local)


def test_credentials_are_sent_but_never_shown_or_kept(web, url, local, tmp_path):
    basic = "Basic " + base64.b64encode(b"ada:hunter/2").decode()
    web.admits = lambda request: request.headers.get("authorization") == basic and request.target.endswith("sig=s3cr3t")
    secret = url.replace("://", "://ada:hunter%2F2@") + "?sig=s3cr3t"
    data = rs.open(secret)
    data.save(tmp_path / "copy.zarr")
    shown = repr(data)
    for fault in (403, 404, 503, "drop"):
        web.faults.clear()
        web.fail(fault, times=np.inf)
        with pytest.raises(rs.ReplayStoreError) as caught:
            rs.open(secret.replace("walk", "other"))
        shown += printed(caught)
    with pytest.raises(errors.InvalidValueError, match="%2F") as caught:
        rs.open(secret.replace("%2F", "/"))
    kept = b"".join(
        path.read_bytes() for name in ("cache", "copy.zarr") for path in (tmp_path / name).rglob("*") if path.is_file()
    )
    for word in ("hunter", "s3cr3t"):
        assert word not in shown + printed(caught) and word.encode() not in kept

    web.reset()
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login ada password hunter/2\n")
    assert rs.open(url + "?sig=s3cr3t").fingerprint == local.fingerprint


def test_addresses_that_cannot_be_used(url, local):
    with pytest.raises(errors.InvalidValueError, match="can only be read"):
        local.save(url + "2")
    for address, message in [("ftp://127.0.0.1/a", "not supported"), ("s3://", "no valid host"), ("hf://a/b", "OWNER")]:
        with pytest.raises(errors.InvalidValueError, match=message):
            backend_at(address)


def test_a_date_may_say_how_long_to_wait():
    assert web_module.requested_wait({"Retry-After": "Fri, 31 Dec 2100 23:59:59 GMT"}) > retry.MAX_WAIT
    assert web_module.requested_wait({"Retry-After": "soon"}) == 0
