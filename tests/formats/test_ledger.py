"""Every row and key of a source is stored or accounted for."""

import re
import warnings

import numpy as np
import pandas as pd
import pytest

from replaystore.formats import registry
from replaystore.formats.options import ALIGNMENTS
from replaystore.formats.segmenting import episodes
from replaystore.formats.source import SourceDataset, SourceRows
from tests.formats import makers
from tests.formats.makers import column, said


def random_source(rng):
    """Flat arrays in which every value names its row, and options for them."""
    count = int(rng.integers(4, 25))
    row = np.arange(count)
    source = {"obs": row * 1.0, "actions": row + 100, "rewards": row + 200.0}
    optional = {
        "terminals": rng.random(count) < 0.2,
        "timeouts": rng.random(count) < 0.1,
        "is_first": rng.random(count) < 0.1,
        "episode": rng.integers(0, 3, count) if rng.random() < 0.5 else row // 5,
        "speed": row + 300.0,
        "next_speed": row + 301.0 + (rng.random(count) < 0.1),
        "task": np.array(["push"] * count),
        "remark": row.astype(str),
    }
    for key in ("terminals", "timeouts", "is_first", "episode"):
        optional[key][:2] = 0  # so that one episode has a step under any alignment
    source |= {key: array for key, array in optional.items() if rng.random() < 0.5}
    options = {
        "alignment": rng.choice([None, *ALIGNMENTS]),
        "episode_steps": rng.choice([None, None, 1, 4]),
        "terminals": rng.choice([None, "terminated", "truncated"]),
        "columns": {key: None for key in ("speed", "remark", "rewards") if rng.random() < 0.2},
    }
    if options["alignment"] in (None, "steps") and rng.random() < 0.5:
        source["next_obs"] = row + 1.0 + 0.5 * (rng.random(count) < 0.1)
    return source, options


@pytest.mark.parametrize("seed", range(40))
def test_any_flat_source_adds_up(convert, seed):
    rng = np.random.default_rng(seed)
    source, options = random_source(rng)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        data = convert(pd.DataFrame(source) if seed % 3 == 0 else source, **options)
    about = data.attrs["source"]
    assert [str(w.message) for w in caught if w.category is UserWarning] == about["warnings"]

    # Which rows the store holds is read from its values, without the ledger.
    observations = column(data, "observations")
    rows = [row for seen in observations for row in (seen[:-1] if "next_obs" in source else seen)]
    count = len(source["obs"])
    assert len(set(rows)) == len(rows)
    assert about["rows"] == {"read": count, "stored": len(rows), "left_out": count - len(rows)}
    if len(rows) < count:
        assert re.search(rf"without a step \(.*, {count - len(rows)} rows?\)", said(data, "warnings"))
    shift = 101 if options["alignment"] == "opening-row" else 100
    for seen, actions in zip(observations, column(data, "actions"), strict=True):
        own_rows = seen[1:] if shift == 101 else seen[: len(actions)]
        assert actions == [row + 100 for row in own_rows]

    assert about["keys"]["read"] == about["keys"]["stored"] + about["keys"]["left_out"] == len(source)
    for key in {"speed", "rewards", "task", "remark"} & source.keys():
        is_stored = key in data.fields or all(key in metadata for metadata in data.table()["metadata"])
        assert is_stored or repr(key) in said(data, "left_out" if key in options["columns"] else "warnings")
    if {"speed", "next_speed"} <= source.keys() and "speed" in data.fields and "next_speed" not in data.fields:
        for seen, speeds in zip(observations, column(data, "speed"), strict=True):
            assert speeds[1:] == [source["next_speed"][int(row)] for row in seen[: len(speeds) - 1]]


@pytest.fixture
def reader(register, tmp_path):
    """Makes a file whose format is read by a function of the test."""

    def install(read):
        format = registry.Format("test", lambda probe: bool(probe.npz_keys), lambda *args: SourceDataset([read]))
        register(format)
        return makers.npz(tmp_path / "source.npz", obs=np.zeros(1))

    return install


def four_rows():
    return SourceRows({"obs": np.arange(4.0), "act": np.arange(4)}, {"observations": "obs", "actions": "act"})


def test_a_reader_that_loses_a_row_is_caught(reader, refused):
    def read(options, log):
        log.read(rows=5)
        yield four_rows()

    refused(reader(read), "5 rows were read, but 4 stored and 0 left out")


def test_a_reader_that_loses_a_key_is_caught(reader, refused):
    def read(options, log):
        log.read(rows=4, keys=["obs", "act", "cost"])
        yield four_rows()

    refused(reader(read), "'cost' was read, but neither stored nor named")


def test_a_reader_that_names_its_losses_passes(reader, convert):
    def read(options, log):
        log.read(rows=5, keys=["obs", "act", "cost"])
        log.left_out("A broken row and key", rows=1, keys=["cost"])
        yield four_rows()

    with pytest.warns(UserWarning, match=r"Left out: A broken row and key \(1 row\)"):
        about = convert(reader(read)).attrs["source"]
    assert about["rows"] == {"read": 5, "stored": 4, "left_out": 1}
    assert about["keys"] == {"read": 3, "stored": 2, "left_out": 1}


@pytest.mark.parametrize(("loss", "match"), [("episode", "4 rows were read, but 2 stored"), ("field", "'cost'")])
def test_a_loss_after_the_reader_is_caught(monkeypatch, refused, loss, match):
    cut = episodes._Segmenter.episode

    def faulty(self, start, stop, extra_row):
        episode = cut(self, start, stop, extra_row)
        if loss == "field":
            del episode["cost"]
        return None if loss == "episode" and start else episode

    monkeypatch.setattr(episodes._Segmenter, "episode", faulty)
    refused({"obs": np.arange(4.0), "act": np.arange(4), "cost": np.ones(4), "timeouts": [0, 1, 0, 1]}, match)


def test_observations_alone_keep_their_last_row(tmp_path, convert):
    path = makers.npz(tmp_path / "a.npz", obs=np.arange(7.0), acts=np.zeros(5), indices=[2], terminal=[True, True])
    data = convert(path, columns={"actions": None})
    assert column(data, "observations") == [[0, 1, 2], [3, 4, 5, 6]]
    assert data.attrs["source"]["rows"] == {"read": 5, "stored": 5, "left_out": 0}
