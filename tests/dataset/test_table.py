import numpy as np
import pytest

import replaystore as rs
from replaystore.errors import InvalidTypeError, UnknownNameError
from tests.helpers import counting, dataset_of

METADATA = [
    {"task": "wipe", "success": True, "seed": 2**60 + 1, "arm": {"side": "left"}, "split": "a", "score": 1},
    {"task": "pour", "success": False, "seed": 3, "tags": [1, 2], "score": 0.5},
    {"success": True, "tags": [3, 4]},
]


@pytest.fixture(scope="module")
def data():
    return dataset_of(counting(2, metadata=metadata) for metadata in METADATA)


def test_filtering_by_metadata_is_one_line(data):
    assert data[data.table("task")["task"] == "wipe"].ids.tolist() == [0]
    assert data[data.table(["success"])["success"]].ids.tolist() == [0, 2]
    assert data[data.table("arm/side")["arm/side"] == "left"].ids.tolist() == [0]
    assert data.table({"task": "rest", "absent": 0})[["task", "absent"]].values.tolist()[2] == ["rest", 0]


def test_all_keys_keep_their_values_and_hide_no_column(data):
    plain, table = data.table(), data.table(metadata=True)
    assert list(plain) == ["id", "length", "return", "terminated", "split", "metadata", "resumed"]
    assert table[list(plain)].equals(plain)
    assert list(table)[7:] == ["arm", "score", "seed", "metadata/split", "success", "tags", "task"]
    assert table["seed"].tolist() == [2**60 + 1, 3, None]
    assert table["tags"].tolist() == [None, [1, 2], [3, 4]]
    np.testing.assert_array_equal(table["score"], [1, 0.5, np.nan])
    assert data[:2].table("seed")["seed"].dtype == np.int64


def test_an_unknown_key_is_refused_unless_there_are_no_episodes(data):
    with pytest.raises(UnknownNameError, match=r"'tsak'.*'task'"):
        data.table("tsak")
    with pytest.raises(InvalidTypeError, match="list of keys"):
        data.table([3])
    assert data[:0].table("task")["task"].tolist() == []


def test_columns_that_are_misused_to_select_say_what_works():
    with rs.create(None) as writer:
        for metadata in ({"success": True}, {}, {"success": False}):
            writer.add_episode(observations=np.zeros(2), metadata=metadata)
        data = writer.dataset()
        with pytest.raises(rs.ReplayStoreError, match="missing values"):
            data[data.table("success")["success"]]
        with pytest.raises(rs.ReplayStoreError, match=r"data\[mask\]\.ids"):
            writer.update(data.table()["length"] > 0, split="test")
    ids = data.table()["id"][1:2]
    assert data[ids].ids.tolist() == [1]
    with pytest.warns(UserWarning, match="data.select"):
        assert data[1:][ids].ids.tolist() == [2]
