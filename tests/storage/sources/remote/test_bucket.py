"""Publishing to a real S3 server, and reading from it."""

import multiprocessing
import os

import numpy as np
import pytest
import zarr
from obstore.store import from_url

import replaystore as rs
from replaystore import errors
from replaystore.storage.sources.remote import bucket
from tests.servers.base import Reply
from tests.servers.s3 import BUCKET, KEY_ID, SECRET
from tests.servers.stores import assert_same, batches, printed

SHARD = "observations.joint=20angles/c.0.0"


def uploads(s3):
    return [request.path.split(s3.prefix + "/")[1] for request in s3.log if request.method == "PUT"]


def flip_a_byte(request):
    request.body = request.body[:-1] + bytes([request.body[-1] ^ 1])


def test_there_and_back(s3, local, tmp_path):
    local.save(s3.address)
    assert uploads(s3)[-1] == "zarr.json" and len(uploads(s3)) == len(set(uploads(s3)))
    assert not any("/c." in request.path for request in s3.log if request.method == "GET")  # ETags were proof enough
    assert not any("unfinished" in key for key in s3.keys(s3.prefix)) and not os.listdir(tmp_path / "cache" / "uploads")
    assert_same(rs.open(s3.address), local)
    rs.open(s3.address).save(tmp_path / "back.zarr")
    assert_same(rs.open(tmp_path / "back.zarr"), local)
    with pytest.raises(FileExistsError, match="already holds a store"):
        local.save(s3.address)

    plain = zarr.storage.ObjectStore(from_url(s3.address, client_options={"allow_http": True}), read_only=True)
    rewards = np.concatenate([episode["rewards"] for episode in local])
    np.testing.assert_array_equal(zarr.open_group(plain, mode="r")["rewards"][:], rewards)


def test_a_live_store_goes_up_as_a_compact_copy(s3, local, tmp_path):
    with rs.create(tmp_path / "ring.zarr", keep_episodes=3, sync=False) as writer:
        writer.add_episodes(local[:5])
        data = writer.dataset()
        writer.add_episode(**local[5] | {"metadata": {"late": True}})
        data[1:].save(s3.address)
    assert rs.open(s3.address).ids.tolist() == [3, 4] and rs.verify(s3.address).ok


def test_a_zip_in_parts(s3, tmp_path, monkeypatch):
    monkeypatch.setattr(bucket, "PART_BYTES", 5 << 20)
    with rs.create(None) as writer:
        writer.add_episode(observations=np.arange(1_000_000.0))
        writer.dataset().save(address := f"{s3.address}/a.zip")
    assert len(uploads(s3)) == 2 and not any(request.method == "GET" for request in s3.log)
    assert s3.keys(s3.prefix) == ["a.zip"]
    assert rs.Transitions(rs.open(address)).take([654_321])["observations"].tolist() == [654_321]
    with pytest.raises(FileExistsError):
        writer.dataset().save(address)


def test_a_large_file_reports_progress_part_by_part(s3, tmp_path, monkeypatch):
    monkeypatch.setattr(bucket, "PART_BYTES", 5 << 20)
    (tmp_path / "file").write_bytes(bytes(6 << 20))
    steps = []
    bucket.Bucket(s3.address).send({"file": tmp_path / "file"}, steps.append)
    assert steps == [5 << 20, 1 << 20, 0]


def test_half_an_upload_is_no_store_and_is_finished_by_the_next(s3, local):
    s3.fail(503, "/zarr.json$", method="PUT", skip=5, times=np.inf)
    with pytest.raises(errors.StorageError, match="503"):
        local.save(s3.address)
    with pytest.raises(FileNotFoundError, match="run it again"):
        rs.open(s3.address)
    with pytest.raises(FileExistsError, match="unfinished upload of other episodes"):
        local[:3].save(s3.address)
    there = set(s3.keys(s3.prefix)) - {"actions/c.0.0"}
    s3.client.put_object(Bucket=BUCKET, Key=f"{s3.prefix}/actions/c.0.0", Body=b"spoilt meanwhile")
    s3.reset()
    local.save(s3.address)
    assert len(there) > 5 and not there & set(uploads(s3))
    assert_same(rs.open(s3.address), local)


def test_a_path_that_holds_anything_else_is_refused(s3, local):
    s3.client.put_object(Bucket=BUCKET, Key=f"{s3.prefix}/notes/mine.txt", Body=b"mine")
    with pytest.raises(FileExistsError, match=r"notes/mine\.txt"):
        local.save(s3.address)
    assert not uploads(s3)
    local[:1].save(f"{s3.address}/note")  # a name that merely starts alike
    assert len(rs.open(f"{s3.address}/note")) == 1


def test_bytes_changed_on_the_way_are_sent_again_or_never_published(s3, local):
    s3.fail(flip_a_byte, "rewards/c", method="PUT")
    local[:2].save(f"{s3.address}/once")
    assert uploads(s3).count("once/rewards/c.0") == 2
    s3.fail(flip_a_byte, "rewards/c", method="PUT", times=np.inf)
    with pytest.raises(errors.StorageError, match="Nothing was published"):
        local[:2].save(f"{s3.address}/always")
    assert "zarr.json" not in s3.keys(f"{s3.prefix}/always")


def test_files_are_read_back_where_etags_are_no_digests(s3, local, monkeypatch):
    monkeypatch.setattr(bucket.Bucket, "digest_matches", lambda *arguments: False)
    s3.fail(flip_a_byte, "rewards/c", method="PUT")
    local[:2].save(s3.address)
    assert uploads(s3).count("rewards/c.0") == 2 and len(uploads(s3)) == len(set(uploads(s3))) + 1


def test_passing_faults_are_retried(s3, local):
    for method in ("PUT", "GET"):
        for fault in (429, 500, 503, "drop"):
            s3.fail(fault, "camera/c", method=method)
    s3.fail("cut", "actions/c", method="GET")
    s3.fail(Reply(400, b"<Error><Code>RequestTimeout</Code></Error>"), "rewards/c", method="PUT")
    local.save(s3.address)
    assert_same(rs.open(s3.address), local)
    assert not any(fault.times for fault in s3.faults)


def test_refusals_are_clear_and_show_no_credentials(s3, local):
    with pytest.raises(FileNotFoundError, match="no store"):
        rs.open(s3.address)
    with pytest.raises(FileNotFoundError, match="NoSuchBucket"):
        local.save("s3://no-such-bucket/a")
    s3.fail(301)
    with pytest.raises(errors.StorageError, match="AWS_REGION"):
        rs.open(s3.address)
    s3.fail(Reply(403, f"<Error><Code>InvalidAccessKeyId</Code><AWSAccessKeyId>{KEY_ID}</AWSAccessKeyId>".encode()))
    with pytest.raises(PermissionError, match=r"InvalidAccessKeyId.*AWS_ACCESS_KEY_ID") as denied:
        local.save(s3.address)
    with pytest.raises(errors.InvalidValueError, match="no password") as inline:
        rs.open(f"s3://{KEY_ID}:{SECRET}@{BUCKET}/a")
    assert KEY_ID not in printed(denied) + printed(inline) and SECRET not in printed(inline)


def test_credentials_come_from_a_profile_or_are_left_out(s3, local, tmp_path, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    (tmp_path / "aws-credentials").write_text(f"[lab]\naws_access_key_id={KEY_ID}\naws_secret_access_key={SECRET}\n")
    (tmp_path / "aws-config").write_text("[profile lab]\nregion=eu-north-1\n")
    monkeypatch.setenv("AWS_PROFILE", "lab")
    local[:1].save(s3.address)
    assert all(
        f"{KEY_ID}/" in r.headers["authorization"] and "eu-north-1" in r.headers["authorization"] for r in s3.log
    )
    monkeypatch.setenv("AWS_PROFILE", "absent")
    with pytest.raises(PermissionError, match="ProfileNotFound"):
        rs.open(s3.address)

    for key in s3.keys(s3.prefix) if not s3.checks_signatures else ():  # SeaweedFS lets anyone read already
        s3.client.put_object_acl(Bucket=BUCKET, Key=f"{s3.prefix}/{key}", ACL="public-read")
    monkeypatch.delenv("AWS_PROFILE")
    s3.reset()
    np.testing.assert_equal(rs.open(s3.address)[0], local[0])
    assert s3.log and not any("authorization" in request.headers for request in s3.log)


def _work(data, expected, address):
    np.testing.assert_equal(batches(data), expected)
    with pytest.raises(FileNotFoundError, match="no store"):
        rs.open(address + "/absent")


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_worker_can_fetch(s3, local):
    local.save(s3.address)
    data = rs.open(s3.address)
    worker = multiprocessing.get_context("fork").Process(target=_work, args=(data, batches(local), s3.address))
    worker.start()
    worker.join(60)
    worker.kill()
    assert worker.exitcode == 0 and s3.sent(SHARD) > 10**6
