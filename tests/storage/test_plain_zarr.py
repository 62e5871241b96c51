"""Other Zarr readers see exactly what was written, and our own fast paths see what zarr-python sees."""

import numpy as np
import pytest
import tensorstore
import xarray as xr
import zarr
from numpy.testing import assert_array_equal

import replaystore as rs
from replaystore._nesting import flatten
from replaystore.schema import DTYPES, array_name
from tests.helpers import random_episode


def episode(rng, steps):
    more = {f"as {dtype}": rng.integers(0, 3, (steps, 2)).astype(dtype) for dtype in DTYPES}
    odd = {"step": rng.random(steps), "state": rng.random((steps + 1, 2)), "mask": np.full(steps, 7, "u1").view(bool)}
    return random_episode(rng, steps) | more | odd


@pytest.fixture(scope="module", params=["raw", "zstd"])
def written(request, tmp_path_factory):
    """A store of many small shards, as a ring that never fills has, and the rows of each field."""
    path, rng = tmp_path_factory.mktemp("plain") / "s.zarr", np.random.default_rng(0)
    episodes = [episode(rng, int(steps)) for steps in [1, 300, *rng.integers(1, 60, 15)]]
    with rs.create(path, compression=request.param, keep_steps=1000, sync=False) as writer:
        for one in episodes:
            writer.add_episode(**one, metadata={"a": 1})
    names = rs.open(path).fields
    assert len(list((path / "observations.camera").iterdir())) > 5
    return path, {name: np.concatenate([flatten(one)[name] for one in episodes]) for name in names}


@pytest.mark.parametrize("consolidated", [True, False])
def test_zarr_python(written, consolidated):
    path, expected = written
    group = zarr.open_group(path, mode="r", use_consolidated=consolidated)
    for name, rows in expected.items():
        assert_array_equal(group[array_name(name)][:], rows, strict=True)
        assert group[array_name(name)].attrs["name"] == name


@pytest.mark.filterwarnings("error")
def test_xarray(written):
    path, expected = written
    opened = xr.open_zarr(path, chunks={"state": 1000, "step": 1000})
    for name, rows in expected.items():
        assert_array_equal(opened[array_name(name)].values, rows, strict=True)


def test_tensorstore(written):
    path, expected = written
    for name, rows in expected.items():
        spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path / array_name(name))}}
        assert_array_equal(tensorstore.open(spec).result().read().result(), rows, strict=True)


@pytest.mark.parametrize("max_views", [1, 32768])
def test_columns_against_zarr_python(written, monkeypatch, max_views):
    monkeypatch.setattr("replaystore.storage.sources.folder.Folder.max_views", max_views)
    path, rng = written[0], np.random.default_rng(0)
    view, group = rs.open(path)._view, zarr.open_group(path, mode="r")
    for name in ("observations/camera", "observations/joints", "actions", "rewards", "mask"):
        column, truth = view.column(name), group[array_name(name)][:]
        padded = np.concatenate([truth, np.zeros_like(truth[:1])])
        scattered, starts = rng.integers(-1, len(truth), (2, 40, 3)), rng.integers(0, len(truth) - 150, 9)
        for rows in (scattered[:, :2], scattered, (starts[:, None] + np.arange(-1, 150))[None], scattered[:, :0]):
            column.prefetch(rows)
            assert_array_equal(column.gather(rows), padded[rows], strict=True)
        for order in (starts, np.sort(starts)):
            counts = rng.integers(0, 150, 9)
            column.prefetch_runs(order, order + counts + 1)
            runs = [truth[start : start + count] for start, count in zip(order, counts, strict=True)]
            assert_array_equal(column.read_runs(order, counts), np.concatenate(runs), strict=True)
        for row in (-2, len(truth), 2**62):
            with pytest.raises(IndexError, match="outside"):
                column.take(np.array([0, row]))


def test_full_size_shards_and_an_open_writer(tmp_path):
    """The default layout, across a shard's end, read while the writer has not yet closed."""
    rows = np.random.default_rng(0).integers(0, 2**62, (140, 1 << 17))
    writer = rs.create(tmp_path, sync=False)
    writer.add_episode(observations=rows[:125])
    writer.add_episode(observations=rows[125:])
    assert (tmp_path / "observations" / "c.1.0").exists()
    assert_array_equal(zarr.open_group(tmp_path, mode="r")["observations"][124:], rows[124:])
    assert_array_equal(rs.Windows(writer.dataset()[1:], steps=14).take([0])["observations"][0], rows[125:])
