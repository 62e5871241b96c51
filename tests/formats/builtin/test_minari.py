"""Reading Minari datasets."""

import json

import gymnasium as gym
import minari
import numpy as np
import pytest

from replaystore._spaces import from_json
from tests.formats import makers
from tests.formats.makers import column

pytestmark = pytest.mark.usefixtures("no_other_warnings")
N = np.arange(6)


class Rich(gym.Env):
    """Has every kind of space that Minari stores differently."""

    observation_space = gym.spaces.Dict(
        grid=gym.spaces.Box(-1, 1, (2, 3)),
        pair=gym.spaces.Tuple([gym.spaces.Discrete(3), gym.spaces.MultiBinary(2)]),
        camera=gym.spaces.Box(0, 255, (32, 32, 3), np.uint8),
    )
    action_space = gym.spaces.MultiDiscrete([2, 5])

    def reset(self, *, seed=None, options=None):
        self.t, self.last = 0, 2 + seed % 3
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {"pose": np.full((2, 2), 0.0)}

    def step(self, action):
        self.t += 1
        over, info = self.t == self.last, {"pose": np.full((2, 2), self.t * 1.0)}
        return self.observation_space.sample(), self.t / 2, over and self.last < 4, over and self.last == 4, info


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
@pytest.mark.parametrize("jpeg", [True, False])
def test_minari_as_its_own_reader_sees_it(tmp_path, monkeypatch, convert, data_format, jpeg):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    env = minari.DataCollector(Rich(), record_infos=True, data_format=data_format, jpeg_encoding=jpeg)
    for seed in range(11):
        env.reset(seed=seed)
        while not any(env.step(np.array([seed % 2, 3]))[2:4]):
            pass
    theirs = env.create_dataset("rich-v0", description="Random.")
    env.close()
    data = convert(tmp_path / "minari" / "rich-v0")
    for seed, (ours, episode) in enumerate(zip(data, theirs, strict=True)):
        seen = episode.observations | {"pair": dict(zip("01", episode.observations["pair"], strict=True))}
        np.testing.assert_equal(ours["observations"], seen)
        np.testing.assert_equal([ours["actions"], ours["rewards"]], [episode.actions, episode.rewards])
        np.testing.assert_equal(ours["infos"], episode.infos)
        assert (ours["terminated"], ours["metadata"]["seed"]) == (episode.terminations[-1], seed)
    assert from_json(data.attrs["env"]["observation_space"]) == Rich.observation_space
    assert from_json(data.attrs["env"]["action_space"]) == Rich.action_space
    assert data.attrs["description"] == "Random."


def minari_04(path, episodes=2):
    spaces = {
        "image": {"type": "Box", "dtype": "uint8", "shape": [1], "low": [0], "high": [9]},
        "mission": {"type": "Text", "max_length": 9, "min_length": 1, "charset": "go"},
    }
    episode = {"observations/image": N[:3, None].astype(np.uint8), "observations/mission": ["go"] * 3}
    episode |= {"actions": N[:2], "rewards": N[:2], "terminations": [False, True], "truncations": [False, False]}
    about = {"total_episodes": episodes, "observation_space": json.dumps({"type": "Dict", "subspaces": spaces})}
    arrays = {f"episode_{k}/{key}": value for k in (0, 1) for key, value in episode.items()}
    return makers.hdf5(path / "main_data.hdf5", arrays, {"/": about, "episode_0": {"seed": "None"}})


def test_minari_04_with_text(tmp_path, convert):
    data = convert(minari_04(tmp_path))
    assert (column(data, "observations/image")[0], data[0]["metadata"]) == (
        [[0], [1], [2]],
        {"mission": "go", "task": "go"},
    )


def test_minari_with_missing_episodes(tmp_path, convert, refused):
    refused(minari_04(tmp_path, episodes=10**12), "lacks 'episode 2'.*--partial")
    assert len(convert(minari_04(tmp_path, episodes=5), partial=True)) == 2
