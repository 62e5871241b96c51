"""The real huggingface_hub client against a stand-in for the Hub."""

import numpy as np
import pytest

import replaystore as rs
from replaystore import errors
from replaystore.storage.sources.remote import retry
from replaystore.storage.sources.remote.hub import Hub
from replaystore.storage.sources.remote.urls import backend_at
from tests.servers.base import Reply
from tests.servers.hub import TOKEN, Repository
from tests.servers.stores import assert_same, printed

pytestmark = pytest.mark.filterwarnings("ignore:Use .content=:DeprecationWarning")  # within huggingface_hub
ADDRESS = "hf://datasets/lab/walk"


def test_published_with_a_card_and_read_by_anyone(hub, local, monkeypatch, capfd):
    local.save(ADDRESS)
    assert capfd.readouterr() == ("", "")
    repository = hub.repositories["lab/walk"]
    assert [added for added in repository.commits if added][-1] == ["zarr.json"]
    assert not any("unfinished" in path for path in repository.files)
    assert not any("/resolve/" in request.path for request in hub.log)  # the Hub's digests were proof enough
    card = repository.files["README.md"].decode()
    assert local.fingerprint in card and "A walk." in card
    with pytest.raises(FileExistsError):
        local.save(ADDRESS)

    monkeypatch.delenv("HF_TOKEN")
    assert_same(rs.open(ADDRESS), local)
    exec(card.split("```python\n")[1].split("```")[0], names := {})
    assert names["batch"]["rewards"].shape == (8,)
    hub.stop()
    with pytest.warns(UserWarning, match="cached version"):
        assert_same(rs.open(ADDRESS), local)


def test_a_private_dataset_needs_the_token_which_goes_to_the_hub_alone(hub, local, monkeypatch):
    hub.repositories["lab/walk"] = Repository(private=True)
    local[:3].save(ADDRESS)
    np.testing.assert_equal(list(rs.open(ADDRESS + "@main")), list(local[:3]))
    assert hub.storage.sent() and not any(TOKEN in str(request.headers) for request in hub.storage.log)
    assert not any(TOKEN.encode() in data for data in hub.repositories["lab/walk"].files.values())
    monkeypatch.setenv("HF_TOKEN", "hf_wrongtoken")
    for action in (rs.open, local.save):
        with pytest.raises(PermissionError, match="hf auth login") as caught:
            action(ADDRESS)
        assert "wrongtoken" not in printed(caught)


def test_paths_zips_and_an_owners_card(hub, local):
    files = hub.repositories.setdefault("lab/walk", Repository()).files
    files["easy/README.md"] = b"Mine."
    for path in ("easy", "a walk.zip"):
        local[:3].save(f"{ADDRESS}/{path}")
        assert rs.open(f"{ADDRESS}/{path}").fingerprint == local[:3].fingerprint
        with pytest.raises(FileExistsError):
            local.save(f"{ADDRESS}/{path}")
    assert files["easy/README.md"] == b"Mine."
    with pytest.raises(FileExistsError, match="other files"):
        local.save(ADDRESS)
    with pytest.raises(FileNotFoundError):
        rs.open(f"{ADDRESS}@absent/easy")


def test_an_interrupted_upload_sends_no_large_file_again(hub, local):
    hub.fail(503, "/commit/", skip=1, times=np.inf)
    with pytest.raises(errors.StorageError, match="503"):
        local.save(ADDRESS)
    with pytest.raises(FileNotFoundError):
        rs.open(ADDRESS)
    assert hub.storage.objects
    hub.reset(), hub.storage.reset()
    local.save(ADDRESS)
    assert not hub.storage.log
    assert_same(rs.open(ADDRESS), local)


def test_a_failed_upload_shows_no_signature(hub, local):
    hub.storage.fail(403, times=np.inf)
    with pytest.raises(PermissionError) as caught:
        local.save(ADDRESS)
    assert "secret-signature" not in printed(caught)


def test_the_rate_limit_is_waited_out(hub, local, monkeypatch):
    hub.fail("drop", "/commit/")
    local[:1].save(ADDRESS)
    waits = []
    monkeypatch.setattr(retry, "pause", waits.append)
    hub.fail(Reply(429, headers={"RateLimit": '"resolvers";r=0;t=280'}), "/resolve/")
    assert len(rs.open(ADDRESS)) == 1 and 280 < waits[0] < 281


@pytest.mark.parametrize("headers", [{}, {"RateLimit": '"resolvers";r=0;t=900'}])
def test_a_lasting_rate_limit_says_what_to_do(hub, headers):
    hub.fail(Reply(429, headers=headers), times=np.inf)
    with pytest.raises(errors.StorageError, match=r"429.*rate limit was hit.*hf auth login") as caught:
        rs.open(ADDRESS)
    assert "address" not in str(caught.value)


def test_too_many_files_for_a_folder_are_refused_before_any_is_sent(hub, local, monkeypatch):
    monkeypatch.setattr(Hub, "max_files_in_folder", 1)
    with pytest.raises(errors.InvalidValueError, match="several paths"):
        local[:1].save(ADDRESS)
    assert not hub.repositories["lab/walk"].commits


@pytest.mark.parametrize(
    ("page", "address"), [("", ""), ("/tree/v1/easy", "@v1/easy"), ("/blob/main/a.zip", "@main/a.zip")]
)
def test_the_address_of_a_page_names_its_dataset(hub, page, address):
    assert backend_at("https://huggingface.co/datasets/lab/walk" + page).location == ADDRESS + address
