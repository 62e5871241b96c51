import os

import pytest

import replaystore as rs
from tests.storage.durability.episodes import ENCODED_OPTIONS, OPTIONS, encoded_episode, episode, shrink_shards


@pytest.fixture
def small_shards(monkeypatch):
    shrink_shards(monkeypatch)


@pytest.fixture
def store(tmp_path, small_shards):
    """Episodes 0 to 8, each tagged with its id, in several shards of every array. Episode 2 is deleted."""
    with rs.create(tmp_path / "store", sync=False, attrs={"robot": "arm"}, **OPTIONS) as writer:
        for tag in range(9):
            writer.add_episode(**episode(tag), split="test" if tag == 4 else None)
        writer.delete(2)
        writer.save_stats("rewards", writer.dataset().stats("rewards"))
    return tmp_path / "store"


@pytest.fixture
def encoded_store(tmp_path, small_shards):
    """Episodes 0 to 4 with video, pictures and text, in several shards. Episode 2 is deleted."""
    with rs.create(tmp_path / "store", sync=False, **ENCODED_OPTIONS) as writer:
        writer.add_episodes(map(encoded_episode, range(5)))
        writer.delete(2)
    return tmp_path / "store"


@pytest.fixture
def thorough():
    """Whether to try every case, which takes minutes, rather than a fixed part of them."""
    return os.environ.get("REPLAYSTORE_THOROUGH") == "1"
