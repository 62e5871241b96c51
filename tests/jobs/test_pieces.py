"""`transform` with a function that returns several episodes."""

import itertools
import warnings

import numpy as np
import pytest

import replaystore as rs
from replaystore.errors import InvalidTypeError, InvalidValueError
from replaystore.jobs import transforming
from replaystore.storage.media.video_encoder import VideoEncoder
from tests.helpers import counting, dataset_of
from tests.storage.media.videos import frames


@pytest.fixture(scope="module")
def data():
    episodes = [counting(1 + k % 7, 100 * k, terminated=k % 2 == 0, metadata={"k": k}) for k in range(16)]
    return dataset_of(episodes, val_fraction=0.4)


def threes(episode, **labels):
    for at in range(0, len(episode["actions"]), 3):
        steps = {name: episode[name][at : at + 3] for name in ("actions", "rewards")}
        yield {"observations": episode["observations"][at : at + 4], **steps, **labels}


@pytest.mark.parametrize("parts", [1, 5])
def test_pieces_follow_in_order_with_new_ids_after_the_first(data, tmp_path, monkeypatch, parts):
    monkeypatch.setattr(transforming, "_PARTS_PER_THREAD", parts)
    monkeypatch.setattr(transforming, "thread_count", lambda: 1)
    new = rs.transform(data[1:], threes, tmp_path / "new")
    ids, expected, unused = [], [], itertools.count(16)
    for number, old in enumerate(data[1:], 1):
        pieces = list(threes(old))
        ids += [number, *itertools.islice(unused, len(pieces) - 1)]
        for piece in pieces:
            flags = {"terminated": old["terminated"] and piece is pieces[-1], "resumed": piece is not pieces[0]}
            expected.append(piece | flags | {"split": old["split"], "metadata": {"k": number, "cut_from": number}})
    assert new.ids.tolist() == ids
    np.testing.assert_equal(list(new), expected)
    assert rs.append(tmp_path / "new").add_episode(**data[0]) == next(unused)


def test_pieces_without_a_split_go_where_the_first_goes(data, tmp_path):
    new = rs.transform(data, lambda one: list(threes(one, split=None, resumed=False)), tmp_path / "new", split_seed=5)
    uncut = rs.transform(data, lambda one: one | {"split": None}, tmp_path / "uncut", split_seed=5).table()
    table = new.table("cut_from")
    assert table["split"].tolist() == uncut["split"][table["cut_from"]].tolist()
    assert set(table["split"][table["id"] >= 16]) == {"train", "val"}


def test_a_function_may_mix_pieces_with_single_episodes_and_none(data, tmp_path):
    new = rs.transform(data[:4], lambda one, k: [one, None, [], (one, one)][k], tmp_path / "new", with_id=True)
    assert new.ids.tolist() == [0, 3, 16]
    assert new.table()["metadata"].tolist() == [{"k": 0}, *[{"k": 3, "cut_from": 3}] * 2]


def test_a_generator_may_reuse_its_dict_and_arrays(data, tmp_path):
    def scaled(episode):
        for copy in range(3):
            episode["metadata"]["copy"] = copy
            yield episode
            episode["rewards"] *= 2

    new = rs.transform(data[1:2], scaled, tmp_path / "new")
    assert new.table("copy")[["copy", "return"]].values.tolist() == [[0, 201], [1, 402], [2, 804]]


def test_pieces_that_all_copy_the_ending_are_warned_of(data, tmp_path):
    with pytest.warns(UserWarning, match="Every piece of episode 4 is terminated"):
        rs.transform(data, lambda one: [one | piece for piece in threes(one)], tmp_path / "new")
    with warnings.catch_warnings(action="error"):  # whole copies, as for augmentation, do all end as the episode does
        rs.transform(data, lambda one: [one, one | {"actions": -one["actions"]}], tmp_path / "mirrored")


def failing(episode):
    yield episode
    raise KeyError("late")


@pytest.mark.parametrize(
    ("fn", "kind", "message"),
    [
        (lambda one: [one, one | {"split": "test"}], InvalidValueError, "episode 5 are in the splits .* 'test'"),
        (lambda one: [one, None], InvalidTypeError, "piece of episode 5 must be a dict"),
        (lambda one: [one, one | {"x": one["rewards"]}], InvalidValueError, "made of episode 5: .*adds x"),
        (failing, KeyError, "episode with id 5"),
    ],
)
def test_a_bad_piece_names_its_episode_and_leaves_nothing(data, tmp_path, fn, kind, message):
    with pytest.raises(kind, match=message):
        rs.transform(data[5:6], fn, tmp_path / "new")
    assert not list(tmp_path.iterdir())


def test_pieces_of_video_are_not_coded_again(tmp_path, monkeypatch):
    data = dataset_of([counting(8) | {"observations": frames(9)}], compression="video")
    monkeypatch.delattr(VideoEncoder, "add")
    new = rs.transform(data, threes, tmp_path / "new")
    assert new.fields["observations"].compression == "video"
    np.testing.assert_equal([one["observations"] for one in new], [one["observations"] for one in threes(data[0])])
