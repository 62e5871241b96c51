"""Fixtures for tests that read from or publish to a server. A conftest.py imports them."""

import os
import shutil
import uuid

import pytest

import replaystore as rs
from replaystore.storage.sources.remote import retry
from tests.servers.hub import TOKEN, HubServer
from tests.servers.s3 import BUCKET, s3_server
from tests.servers.static import StaticServer
from tests.servers.stores import write_store


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    """An empty cache, short waits, and no way for a client to find real credentials or a metadata service."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "AZURE_", "GOOGLE_", "REPLAYSTORE_CACHE")):
            monkeypatch.delenv(name)
    settings = {
        "REPLAYSTORE_CACHE": tmp_path / "cache",
        "NETRC": tmp_path / "netrc",
        "AWS_CONFIG_FILE": tmp_path / "aws-config",
        "AWS_SHARED_CREDENTIALS_FILE": tmp_path / "aws-credentials",
        "AWS_EC2_METADATA_DISABLED": "true",
        "BOTO_CONFIG": tmp_path / "boto",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(retry, "FIRST_WAIT", 0.0002)


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    return write_store(tmp_path_factory.mktemp("original") / "walk.zarr")


@pytest.fixture
def local(original):
    return rs.open(original)


@pytest.fixture
def web(tmp_path, original):
    """A server with a copy of the store at /walk.zarr."""
    shutil.copytree(original, tmp_path / "www" / "walk.zarr")
    with StaticServer(tmp_path / "www") as server:
        yield server


@pytest.fixture
def url(web):
    return f"{web.url}/walk.zarr"


@pytest.fixture(scope="session")
def running_s3():
    with s3_server() as server:
        yield server


@pytest.fixture
def s3(running_s3, monkeypatch):
    """The server, with a new `prefix` and the `address` of that."""
    for name, value in running_s3.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", running_s3.url)
    running_s3.reset()
    running_s3.prefix = uuid.uuid4().hex
    running_s3.address = f"s3://{BUCKET}/{running_s3.prefix}"
    return running_s3


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """huggingface_hub reads its environment once, on import, so its constants are set too."""
    with HubServer() as server:
        home = tmp_path / "huggingface"
        for name, value in {"HF_ENDPOINT": server.url, "HF_HOME": str(home), "HF_TOKEN": TOKEN}.items():
            monkeypatch.setenv(name, value)
        from huggingface_hub import constants

        settings = {"ENDPOINT": server.url, "HF_HOME": str(home), "HF_TOKEN_PATH": str(home / "token")}
        settings |= {"HF_HUB_DISABLE_XET": True, "HF_HUB_DISABLE_TELEMETRY": True, "HF_HUB_OFFLINE": False}
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        yield server
