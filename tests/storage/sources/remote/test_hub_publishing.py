"""New repositories and branches on the stand-in for the Hub, and its refusals."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

import replaystore as rs
from replaystore import errors
from replaystore.cli import main
from replaystore.storage.sources.remote import retry
from replaystore.storage.sources.remote.urls import target_at
from tests.servers.base import Reply
from tests.servers.hub import Repository

pytestmark = pytest.mark.filterwarnings("ignore:Use .content=:DeprecationWarning")  # within huggingface_hub
ADDRESS = "hf://datasets/lab/walk"
QUOTA = "Private repository storage limit reached, please upgrade your plan"


@pytest.fixture
def small(tmp_path):
    with rs.create(tmp_path / "small.zarr", sync=False) as writer:
        writer.add_episode(observations=np.arange(5.0))
    return str(tmp_path / "small.zarr")


@pytest.fixture
def xet(hub, monkeypatch):
    """Uploads go through the real hf_xet, which knows only loopback servers and gives up soon."""
    from huggingface_hub import constants
    from huggingface_hub.utils._xet import abort_xet_session

    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    settings = {"TELEMETRY_ENABLED": "0", "DATA_DEFAULT_CAS_ENDPOINT": hub.storage.url}
    settings |= {"CLIENT_RETRY_BASE_DELAY": "1ms", "CLIENT_RETRY_MAX_ATTEMPTS": "1"}
    for name, value in settings.items():
        monkeypatch.setenv(f"HF_XET_{name}", value)
    yield hub
    abort_xet_session()


@pytest.mark.parametrize("flags", [[], ["--private"], ["--private", "--skip-damaged"]])
def test_the_command_says_what_it_creates(hub, small, flags):
    result = CliRunner().invoke(main, ["copy", small, ADDRESS, "--json", *flags])
    assert json.loads(result.stdout)["episodes"] == 1
    assert f"Creating a {'private' if flags else 'public'} repository" in result.stderr
    assert hub.repositories["lab/walk"].private == bool(flags)
    again = CliRunner().invoke(main, ["copy", small, ADDRESS + "/more", *flags])
    assert (again.exit_code, again.stderr) == (0, "")


@pytest.mark.parametrize("private", [True, False])
def test_an_existing_repository_must_have_the_visibility_asked_for(hub, small, private):
    repository = hub.repositories["lab/walk"] = Repository(private=not private)
    with pytest.raises(errors.InvalidValueError, match=f"is {'public' if private else 'private'}, so nothing"):
        rs.open(small).save(ADDRESS + "@v2", private=private)
    assert repository == Repository(private=not private)


def test_private_is_refused_where_it_has_no_effect(small, tmp_path, s3):
    for target in (tmp_path / "new.zarr", tmp_path / "new.zip", s3.address):
        with pytest.raises(errors.InvalidValueError, match="private= is only for hf://"):
            rs.open(small).save(target, private=True)
        result = CliRunner().invoke(main, ["copy", small, str(target), "--private", "--skip-damaged"])
        assert "--private is only for hf://" in result.stderr
    assert not list(tmp_path.glob("new*")) and not s3.log
    with pytest.raises(errors.InvalidValueError, match="private"):
        rs.open(small).save(tmp_path / "new.zarr", private="no")


def test_a_revision_that_cannot_be_made_creates_no_repository(hub, small):
    with pytest.raises(FileNotFoundError, match="no revision refs/pr/7"):
        rs.open(small).save(ADDRESS + "@refs/pr/7")
    assert not hub.repositories


def test_listing_creates_nothing(hub):
    assert target_at(ADDRESS).list_files() == target_at(ADDRESS + "/a.zip").list_own_file() == {}
    assert not hub.repositories


def test_a_missing_branch_is_made_without_the_store_on_main(hub, small, local):
    rs.open(small).save(ADDRESS + "@v1")
    local[:1].save(ADDRESS)
    local[:2].save(ADDRESS + "@v2")
    found = [rs.open(ADDRESS + revision).fingerprint for revision in ("@v1", "", "@v2")]
    assert found == [rs.open(small).fingerprint, local[:1].fingerprint, local[:2].fingerprint]
    with pytest.raises(FileNotFoundError, match="no revision refs/pr/7"):
        local.save(ADDRESS + "@refs/pr/7")


@pytest.mark.parametrize(
    ("reply", "kind", "message"),
    [
        (Reply(401), errors.AccessDeniedError, "401.*hf auth login"),
        (Reply(403, headers={"X-Error-Message": QUOTA}), errors.AccessDeniedError, rf"403.*{QUOTA}\)\.$"),
        (Reply(429, headers={"RateLimit": '"api";r=0;t=900'}), errors.StorageError, "429.*wait of 900 s"),
    ],
)
def test_a_refusal_over_xet_gives_the_hubs_reason(xet, small, reply, kind, message):
    xet.fail(reply, "xet-write-token", times=np.inf)
    with pytest.raises(kind, match=message):
        rs.open(small).save(ADDRESS + "/a.zip")


def test_a_refusal_by_the_xet_storage_gives_its_status(xet, small, monkeypatch):
    monkeypatch.setattr(retry, "pause", lambda seconds: None)
    xet.storage.fail(403, times=np.inf)
    with pytest.raises(errors.AccessDeniedError, match=r"403.*Xet"):
        rs.open(small).save(ADDRESS + "/a.zip")


def test_a_reason_in_the_body_is_given(hub, small):
    body = json.dumps({"error": QUOTA}).encode()
    hub.fail(Reply(403, body, {"Content-Type": "application/json"}), "objects/batch", times=np.inf)
    with pytest.raises(PermissionError, match=rf"{QUOTA}\)\.$"):
        rs.open(small).save(ADDRESS)


def test_a_gated_dataset_says_so(hub):
    hub.fail(Reply(403, headers={"X-Error-Code": "GatedRepo", "X-Error-Message": "You are not on the list."}))
    with pytest.raises(PermissionError, match=r"not on the list.*Ask for access"):
        rs.open(ADDRESS)


def test_offline_mode_makes_no_request(hub, small, monkeypatch):
    rs.open(small).save(ADDRESS)
    expected = rs.open(ADDRESS)[0]
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    hub.reset()
    with pytest.warns(UserWarning, match="cached version.*HF_HUB_OFFLINE"):
        np.testing.assert_equal(rs.open(ADDRESS)[0], expected)
    for action, address in [(rs.verify, ADDRESS), (rs.open, ADDRESS + "2"), (rs.open(small).save, ADDRESS + "2")]:
        with pytest.raises(errors.StorageError, match="HF_HUB_OFFLINE"):
            action(address)
    assert not hub.log
