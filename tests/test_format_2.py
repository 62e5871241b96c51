"""A store of format 2 opens whole, and gives the same seeded batches, in every later release.

`write` shows how format_2.zarr was made. Neither that store nor the values pinned here may ever change. Video and JPEG
are compared within a tolerance, since decoders may round colours differently.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
import zarr

import replaystore as rs
from replaystore.dataset import view_of
from replaystore.storage.log import changes
from tests.edits import LABELS, Model, flat
from tests.test_format_1 import digest

STORE = Path(__file__).with_name("format_2.zarr")
LOSSY = {"observations/video": rs.Video(crf=1), "observations/jpeg": rs.Jpeg()}
LOSSY_NAMES = {*LOSSY, "observations/top"}


def episode(k):
    steps = 3 + k % 3
    t = np.arange(steps + (k != 4))
    frames = np.broadcast_to((20 + 24 * k + 8 * t).astype(np.uint8)[:, None, None, None], (len(t), 16, 16, 3))
    observations = {"video": frames, "jpeg": frames, "png": frames[:, :8, :8, 0] + np.arange(8, dtype=np.uint8)}
    return {
        "observations": observations | {"state": np.stack([t, t * k], axis=1).astype(np.float32)},
        "rewards": np.arange(steps) / 4 - k,
        "task": [f"töö {k}.{step // 2}" for step in range(steps)],
        "spare": np.ones(steps),
        "terminated": k % 2 == 0,
        "split": "val" if k == 3 else "train",
        "metadata": {"k": k},
    }


def add_last(writer):
    new = episode(6)
    new["observations"]["top"] = new["observations"].pop("video")
    new["observations"]["total"] = total(new)
    writer.add_episode(**new | {"spare": notes(new)})


def total(found):
    return found["observations"]["state"].sum(axis=1)


def notes(found):
    return [f"{reward}" for reward in found["rewards"]]


COMMITS = [
    *(lambda writer, k=k: writer.add_episode(**episode(k)) for k in range(6)),  # the ring evicts the first
    lambda writer: writer.update([1, 5], {"task": "wipe"}, split="test"),
    lambda writer: writer.trim(2, 1, 4),
    lambda writer: writer.delete(3),
    lambda writer: writer.add_field("observations/total", total),
    lambda writer: writer.trim(4, 1),
    lambda writer: writer.rename_field("observations/video", "observations/top"),
    lambda writer: writer.drop_field("spare"),
    lambda writer: writer.add_field("spare", notes),
    lambda writer: writer.update(2, terminated=True),
    add_last,
]


def write(path):
    compression = LOSSY | {"observations/png": "png"}
    attrs = {"fps": 10, "column_names": {"observations/state": ["t", "kt"], "spare": ["one"]}}
    with rs.create(path, keep_steps=21, compression=compression, attrs=attrs) as writer:
        for commit in COMMITS[:-1]:
            commit(writer)
        writer.set_capacity(keep_steps=40)
        add_last(writer)


def model_at(version):
    model = Model()
    for commit in COMMITS[:version]:
        commit(model)
    model.delete(0)
    return model


def check(data, model):
    assert data.ids.tolist() == list(model.rows)
    for found, expected in zip(data, model.episodes(), strict=True):
        assert [found[key] for key in LABELS] == [expected[key] for key in LABELS]
        assert flat(found).keys() == flat(expected).keys()
        for name, rows in flat(expected).items():
            if name in LOSSY_NAMES:
                assert np.abs(flat(found)[name] - rows.astype(int)).max() < 4
            else:
                assert flat(found)[name].tolist() == rows.tolist()


def test_it_opens_whole():
    data = rs.open(STORE)
    check(data, model_at(len(COMMITS)))
    assert (data.version, data.fingerprint) == (17, "ff70603ae12265ef95a6b4b0583ace13")
    assert data.attrs == {"fps": 10, "column_names": {"observations/state": ["t", "kt"]}}
    assert data.stored_stats()["rewards"] == data.split("train").stats("rewards")["rewards"]
    assert rs.verify(STORE).ok
    assert zarr.open_group(STORE, mode="r")["rewards"][-3:].tolist() == episode(6)["rewards"].tolist()


def test_its_versions_open_whole():
    for version in range(6, 16):
        check(rs.open(STORE, version=version), model_at(version))
    assert rs.open(STORE, version=12).attrs["column_names"]["spare"] == ["one"]
    assert [change.first for change in changes(view_of(rs.open(STORE)).snapshot)] == list(range(6, 18))


def test_it_takes_more_episodes_and_edits(tmp_path):
    model = model_at(len(COMMITS))
    with rs.append(shutil.copytree(STORE, tmp_path / "copy"), sync=False) as writer:
        for each in (writer, model):
            add_last(each)
            each.trim(2, 1)
    check(rs.open(tmp_path / "copy"), model)
    assert rs.verify(tmp_path / "copy").ok


def lossless(data):
    return [name for name in data.fields if name not in LOSSY_NAMES]


DRAWS = {
    "transitions": lambda data: rs.Transitions(data, n_step=2, fields=lossless(data), metadata="k", seed=0).sample(32),
    "windows": lambda data: next(rs.Windows(data, steps=2, pad=(1, 1), fields=lossless(data), seed=1).epoch(8)),
}
DIGESTS = {"transitions": "0d1c739b029f2ce2", "windows": "d164f91742070f5f"}


@pytest.mark.parametrize("name", DRAWS)
def test_it_gives_the_same_seeded_batches(name):
    assert digest(DRAWS[name](rs.open(STORE))) == DIGESTS[name]
