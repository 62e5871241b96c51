"""Statistics of video and pictures come from a sample of frames, and text has none."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

import replaystore as rs
from replaystore import errors
from replaystore.cli.stats import command
from replaystore.storage.media import pictures
from replaystore.views import statistics
from tests.helpers import dataset_of

CAMERA = "observations/camera"


@pytest.fixture(autouse=True)
def small_sample(monkeypatch):
    monkeypatch.setattr(statistics, "SAMPLE_FRAMES", 20)


def episode(start, states=20):
    """All pixels of state t are start + t."""
    camera = np.broadcast_to(np.arange(start, start + states, dtype=np.uint8)[:, None, None, None], (states, 8, 8, 3))
    return {"observations": {"camera": camera, "words": ["a"] * states}, "actions": np.ones(states - 1)}


@pytest.fixture
def data(tmp_path):
    episodes = [*map(episode, range(0, 100, 20)), episode(200) | {"split": "val"}]
    return dataset_of(episodes, tmp_path / "a.zarr", compression={CAMERA: "png"})


def test_the_sample_is_spread_evenly_and_the_same_every_time(data, monkeypatch):
    seen = []
    decode = pictures.decode
    monkeypatch.setattr(pictures, "decode", lambda *arguments: seen.append(decode(*arguments)) or decode(*arguments))
    found = data.stored_stats()[CAMERA]
    assert data.stored_stats()[CAMERA] == found
    levels = np.sort([frame[0, 0, 0] for frame in seen])
    assert (levels // 5).tolist() == list(range(20))  # one of each five train frames, decoded once
    assert found.sampled
    assert found.count.tolist() == [100 * 64] * 3
    np.testing.assert_allclose(found.mean, levels.mean())
    np.testing.assert_allclose(found.std, levels.std())
    assert data.split("train").stats()[CAMERA] == rs.Transitions(data).stats()[CAMERA] == found
    median = data.split("train").stats(CAMERA, quantiles=[0.5])[CAMERA].quantile(0.5)
    np.testing.assert_allclose(median, np.median(levels))


def test_few_frames_are_read_whole_and_pooling_weighs_all_frames(data):
    exact, sampled = data.split("val").stats(), data.stored_stats()
    assert not exact[CAMERA].sampled
    assert exact == dataset_of([episode(200)]).stats()
    pooled = exact + sampled
    assert pooled[CAMERA].sampled
    assert sum([sampled])[CAMERA].sampled
    assert not pooled["actions"].sampled
    np.testing.assert_allclose(pooled[CAMERA].mean, (209.5 + 5 * sampled[CAMERA].mean) / 6)
    assert rs.Stats.from_dict(json.loads(json.dumps(pooled.to_dict())))[CAMERA].sampled
    assert "sampled" in repr(pooled)
    assert "sampled" not in repr(exact)


def test_text_has_no_statistics(data):
    for stats in (data.stats(), data.stored_stats(), rs.Transitions(data).stats(quantiles=[0.5]), rs.Stats.of(data[0])):
        assert sorted(stats) == ["actions", CAMERA]
    assert list(data.stats("observations")) == [CAMERA]
    with pytest.raises(errors.InvalidValueError, match="'observations/words' is text"):
        data.stats(["observations", "observations/words"])


def test_cameras_without_train_episodes_have_no_train_statistics():
    data = dataset_of([{"observations": np.zeros((2, 8, 8), np.uint8), "split": "val"}], compression="png")
    with pytest.raises(errors.InvalidValueError, match="no episodes in its train split"):
        data.stored_stats()


def test_the_command_says_what_is_sampled(data, tmp_path):
    path = str(tmp_path / "a.zarr")
    assert f"Estimated from a sample of 20 frames: {CAMERA}." in CliRunner().invoke(command, [path]).output
    fields = json.loads(CliRunner().invoke(command, [path, "--json", "--save", "v1"]).output)["fields"]
    assert {name: field.get("sampled") for name, field in fields.items()} == {"actions": None, CAMERA: True}
    assert rs.open(path).stored_stats("v1") == data.stats()
