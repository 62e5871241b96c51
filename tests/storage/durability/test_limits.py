"""Every limit in docs/limits.md: what is just inside is stored and read back, and what is just past it is refused."""

import os
from functools import reduce

import numpy as np
import pytest

import replaystore as rs
from replaystore.errors import DamagedStoreError, InvalidValueError
from replaystore.schema import Field, check_field
from replaystore.storage.format import root as roots
from tests.storage.durability import forging
from tests.storage.durability.episodes import episode

TWO = np.ones(2)


def nested(depth, leaf):
    return reduce(lambda inner, _: {"a": inner}, range(depth), leaf)


def json_of(size):
    return {"a": "x" * (size - len('{"a":""}'))}


EPISODES = {  # the limit, and an episode that comes to a given amount
    "fields": (1024, lambda n: {"observations": {str(k): TWO for k in range(n)}}),
    "nesting": (16, lambda n: {"observations": nested(n - 1, TWO)}),
    "name": (240, lambda n: {"observations": TWO, "x" * n: TWO}),
    "escaped name": (40, lambda n: {"observations": TWO, "é" * n: TWO}),
    "axes": (8, lambda n: {"observations": np.ones((2, *[1] * n))}),
    "metadata size": (1 << 20, lambda n: {"observations": TWO, "metadata": json_of(n)}),
    "metadata depth": (64, lambda n: {"observations": TWO, "metadata": nested(n, 1)}),
    "metadata depth in an array": (64, lambda n: {"observations": TWO, "metadata": nested(n - 2, np.ones((1, 1)))}),
    "split name": (200, lambda n: {"observations": TWO, "split": "s" * n}),
}


@pytest.mark.parametrize("name", EPISODES)
def test_of_an_episode(name, tmp_path):
    limit, make = EPISODES[name]
    writer = rs.create(tmp_path / "store", sync=False)
    with pytest.raises(InvalidValueError):
        writer.add_episode(**make(limit + 1))
    assert os.listdir(tmp_path / "store") == ["zarr.json"]
    writer.add_episode(**make(limit))
    assert rs.open(writer.path)[0].keys() >= make(limit).keys()


def test_of_a_row():
    check_field(Field("observations", "state", (256 << 20,), np.dtype(np.uint8), "raw"))
    with pytest.raises(InvalidValueError, match="256 MiB"):
        rs.create(None).add_episode(observations=np.broadcast_to(np.uint8(1), (2, (256 << 20) + 1)))
    with pytest.raises(InvalidValueError, match="1 byte"):
        rs.create(None).add_episode(observations=np.ones((2, 0)))


@pytest.mark.parametrize(("limit", "make"), [(1 << 20, json_of), (64, lambda n: nested(n - 2, np.ones((1, 1))))])
def test_of_attrs(limit, make):
    writer = rs.create(None)
    with pytest.raises(InvalidValueError):
        writer.update_attrs(make(limit + 1))
    writer.update_attrs(make(limit))
    assert list(rs.open(writer.path).attrs) == ["a"]


def test_of_splits():
    writer = rs.create(None)
    writer.add_episodes({"observations": TWO, "split": str(k)} for k in range(4096 - 2))
    with pytest.raises(InvalidValueError, match="4096 splits"):
        writer.add_episode(observations=TWO, split="one more")
    assert rs.open(writer.path).split("4093").ids.tolist() == [4093]


def test_of_saved_statistics(store):
    stats = rs.open(store).stats("rewards")
    forging.edit_root(
        store, lambda s: s["statistics"].update({str(k): s["statistics"]["rewards"] for k in range(1022)})
    )
    writer = rs.append(store, sync=False)
    with pytest.raises(InvalidValueError, match="200 characters"):
        writer.save_stats("s" * 201, stats)
    writer.save_stats("s" * 200, stats)
    with pytest.raises(InvalidValueError, match="1024 saved statistics"):
        writer.save_stats("one more", stats)


def test_of_a_batch(store):
    with pytest.raises(InvalidValueError, match=str(2**30)):
        rs.Transitions(rs.open(store)).sample(2**30 + 1)


def test_of_ids(store):
    forging.edit_root(store, lambda state: state.update(next_id=2**56 - 1))
    writer = rs.append(store, sync=False)
    assert writer.add_episode(**episode(9)) == 2**56 - 1
    with pytest.raises(InvalidValueError, match=r"2\^56"):
        writer.add_episode(**episode(10))
    assert rs.open(store).ids[-1] == 2**56 - 1


def test_of_the_root(store, tmp_path):
    with pytest.raises(InvalidValueError, match="16 MiB"):
        rs.create(tmp_path / "wordy", state_fields=["x" * roots.MAX_BYTES])
    os.truncate(store / "zarr.json", 1 << 34)
    with pytest.raises(DamagedStoreError, match="past the limit"):
        rs.open(store)


def huge_array(state):
    state["rows"] |= {name: [2**20, 2**36] for name in ("rewards", "observations.state", "observations.image")}
    state["end"]["steps"] = 2**45


CLAIMS = {
    "16,777,216 shards": lambda state: state["end"].update(steps=2**29),
    "256 TiB": huge_array,
    "chunks of up to 256 MiB": lambda state: state["rows"].update(rewards=[2**26, 2**26]),
    "65536 chunks": lambda state: state["rows"].update(rewards=[1, 2**17]),
    "256 MiB, but": lambda state: state["fields"][0].update(shape=[2**20, 2**20]),
    "1024 fields": lambda state: state["fields"].extend([state["fields"][0]] * 1024),
    "at most 1073741824": lambda state: (
        state["end"].update(statistics=2**31),
        state["statistics"].update(rewards=[0, 2**30 + 1, 0]),
    ),
}


@pytest.mark.parametrize("words", CLAIMS)
def test_a_root_that_claims_more_is_refused(words, store):
    forging.edit_root(store, CLAIMS[words])
    with pytest.raises(DamagedStoreError, match=words):
        rs.open(store)
