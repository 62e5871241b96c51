"""A worker on a network file system may read a root that is a commit old. No store may come of that."""

import os
from pathlib import Path

import numpy as np
import pytest

import replaystore as rs
from replaystore.errors import StorageError
from replaystore.jobs import merging, parts
from tests.jobs.episodes import episode, store


def merge(tmp_path, target):
    rs.merge([store(tmp_path / f"source {k}", [episode(k)]) for k in range(3)], target)


def transform(tmp_path, target):
    rs.transform(store(tmp_path / "source", [episode(k, 4) for k in range(3)]), dict, target)


def convert(tmp_path, target):
    (tmp_path / "source").mkdir()
    for k in range(3):
        np.savez(tmp_path / "source" / f"{k}.npz", observations=np.arange(5.0) + k, actions=np.arange(4.0))
    rs.convert(tmp_path / "source", target)


@pytest.mark.parametrize("job", [merge, transform, convert])
@pytest.mark.parametrize("lost", [1, 2], ids=["the next worker sees it", "only the totals show it"])
def test_an_old_root_is_an_error_and_leaves_nothing(tmp_path, monkeypatch, job, lost):
    add_once = parts.add_once

    def add_then_serve_the_old_root(target, start, fields, episodes):
        root = Path(target, "zarr.json")
        before = root.read_bytes()
        add_once(target, start, fields, episodes)
        if start == lost:
            root.write_bytes(before)

    monkeypatch.setattr(parts, "add_once", add_then_serve_the_old_root)
    monkeypatch.setattr(merging, "add_once", add_then_serve_the_old_root)
    monkeypatch.setattr("replaystore.formats.source.PART_BYTES", 1)
    with pytest.raises(StorageError, match="sees 1 episodes where 2" if lost == 1 else "has 2 episodes.*but 3"):
        job(tmp_path, tmp_path / "out" / "new")
    assert os.listdir(tmp_path / "out") == []
