"""Each format, on files that the test makes: with the format's own library where that is a test dependency."""

import json
import shutil
import zlib

import gymnasium as gym
import minari
import numpy as np
import pytest

from replaystore._nesting import flatten
from replaystore._spaces import from_json
from replaystore.formats.containers import lazy
from replaystore.formats.containers import npz as npz_container
from tests.formats import makers
from tests.formats.makers import column, ends, features_dict, said, tensor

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
    assert (column(data, "observations/image")[0], data[0]["metadata"]) == ([[0], [1], [2]], {"mission": "go"})


def test_minari_with_missing_episodes(tmp_path, convert, refused):
    refused(minari_04(tmp_path, episodes=10**12), "lacks 'episode 2'.*--partial")
    assert len(convert(minari_04(tmp_path, episodes=5), partial=True)) == 2


def test_dsrl(tmp_path, convert):
    arrays = {"observations": N[:, None] * 1.0, "next_observations": N[:, None] + 1.0, "actions": N[:, None]}
    arrays |= {"rewards": N[:, None], "costs": N[:, None] * 2, "terminals": N[:, None] == 1, "timeouts": N == 5}
    data = convert(makers.hdf5(tmp_path / "safe.hdf5", arrays | {"metadata/policy/weight": np.ones((6, 2))}))
    assert set(data.fields) == {"observations", "actions", "rewards", "costs"}
    assert (column(data, "costs"), ends(data)) == ([[0, 2], [4, 6, 8, 10]], [True, False])
    assert column(data, "observations")[1] == [[2], [3], [4], [5], [6]]


def test_a_folder_with_a_file_for_each_episode(tmp_path, convert, refused):
    (folder := tmp_path / "aloha").mkdir()
    for k in (10, 2):
        makers.hdf5(folder / f"episode_{k}.hdf5", {"observations/qpos": N + k, "action": N})
    data = convert(folder)
    assert [episode["metadata"]["file"] for episode in data] == ["episode_2.hdf5", "episode_10.hdf5"]
    makers.hdf5(folder / "episode_11.hdf5", {"observations/qpos": N, "action": N, "effort": N})
    refused(folder, "episode_11.hdf5.*differs.*'effort'")


def robomimic(path, **more):
    arrays, attrs = {}, {"data": {"env_args": json.dumps({"env_name": "Lift"}), "total": 18}}
    for k, steps in ((0, 3), (2, 4), (10, 2)):
        n = np.arange(steps) + 10.0 * k
        demo = {"actions": n[:, None], "rewards": n, "dones": (np.arange(steps) >= 1) * (k == 0), "states": np.empty(0)}
        demo |= {"obs/pos": n[:, None], "next_obs/pos": n[:, None] + 1, "obs/grip": -n, "next_obs/grip": -n - 1}
        arrays |= {f"data/demo_{k}/{key}": value for key, value in demo.items()}
        attrs[f"data/demo_{k}"] = {"num_samples": steps, "model_file": "<mujoco/>"}
    return makers.hdf5(path, arrays | more, attrs)


def test_robomimic(tmp_path, convert):
    masks = {"mask/train": [b"demo_0"], "mask/valid": [b"demo_10"], "mask/better": [b"demo_0", b"demo_2"]}
    data = convert(robomimic(tmp_path / "lift.hdf5", **masks))
    assert column(data, "observations/grip") == [[0, -1, -2, -3], [-20, -21, -22, -23, -24], [-100, -101, -102]]
    assert (column(data, "dones")[0], ends(data)) == ([0, 1, 1], [True, False, False])
    assert data.table()["split"].tolist() == ["train", "unused", "val"]
    assert data[0]["metadata"] == {"demo": "demo_0", "model_file": "<mujoco/>", "masks": ["better", "train"]}
    assert data.attrs["source"]["details"]["env_args"] == {"env_name": "Lift"}


def test_chosen_observations_keep_their_last(tmp_path, convert):
    data = convert(robomimic(tmp_path / "lift.hdf5"), columns={"observations": ["obs/pos", "obs/grip"]})
    assert column(data, "observations")[2] == [[100, -100], [101, -101], [102, -102]]
    assert set(data.fields) == {"observations", "actions", "rewards", "dones"}


def test_robomimic_splits_that_overlap(tmp_path, convert):
    with pytest.warns(UserWarning, match="both train and val"):
        convert(robomimic(tmp_path / "lift.hdf5", **{"mask/train": [b"demo_0"], "mask/valid": [b"demo_0"]}))


def test_raw_robomimic_has_only_states(tmp_path, convert):
    data = convert(makers.hdf5(tmp_path / "demo.hdf5", {"data/demo_1/actions": N, "data/demo_1/states": N + 1}))
    assert column(data, "observations") == [(N + 1).tolist()]
    assert "'states' are the observations" in said(data, "assumed")


@pytest.mark.filterwarnings("ignore:.*after an episode's last action")
def test_isaac_lab_states_are_moved_in_line_with_observations(tmp_path, convert):
    demo = {"actions": N[:3], "obs/joint": N[:3], "states/robot/joint": N[1:4], "initial_state/robot/joint": N[:1]}
    arrays = {f"data/demo_0/{key}": value for key, value in demo.items()}
    data = convert(makers.hdf5(tmp_path / "lab.hdf5", arrays, {"data/demo_0": {"success": True, "seed": 4}}))
    assert column(data, "observations/joint") == column(data, "states/robot/joint") == [[0, 1, 2]]
    assert data[0]["metadata"] == {"demo": "demo_0", "seed": 4, "success": True}


@pytest.mark.filterwarnings("ignore:.*Episodes without a step")
def test_old_d3rlpy_ends_only_at_episode_terminals(tmp_path, convert):
    arrays = {"observations": N[:, None], "actions": N * 1.0, "rewards": N, "discrete_action": True, "version": "1.0"}
    arrays |= {"terminals": [0.0, 1, 1, 0, 0, 0], "episode_terminals": [0.0, 0, 1, 0, 1, 0]}
    data = convert(path := makers.hdf5(tmp_path / "old.h5", arrays))
    assert (column(data, "actions"), ends(data)) == ([[0, 1, 2], [3, 4], [5]], [True, False, False])
    assert data.fields["actions"].dtype == np.int64
    assert column(convert(path, alignment="late-rewards"), "rewards") == [[1, 2], [4]]


def test_new_d3rlpy(tmp_path, convert):
    arrays = {"columns": [b"observations", b"actions", b"rewards", b"terminated"], "num_episodes": 2, "version": "2.1"}
    for k, n in enumerate((N[:2, None], N[2:, None])):
        arrays |= {f"observations_{k}_0": n, f"observations_{k}_1": -n, f"actions_{k}": n, f"rewards_{k}": n * 0.5}
        arrays[f"terminated_{k}"] = k == 1
    data = convert(makers.hdf5(tmp_path / "new.h5", arrays))
    assert (column(data, "actions"), ends(data)) == ([[0, 1], [2, 3, 4, 5]], [False, True])
    assert column(data, "observations/1")[0] == [[0], [-1]]


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.filterwarnings("ignore:.*What follows the last episode")
def test_diffusion_policy_trusts_episode_ends(tmp_path, convert, zarr_format):
    arrays = {"state": N[:, None] * 1.0, "action": N + 1, "img": np.ones((6, 16, 16, 3), np.float32)}
    path = makers.replay_buffer(tmp_path / "buffer.zarr", arrays, [2, 5], zarr_format)
    data = convert(path)
    assert column(data, "actions") == [[1, 2], [3, 4, 5]]
    assert set(data.fields) == {"observations/state", "observations/img", "actions"}
    assert "(1 row)" in said(data, "left_out")
    wrapped = shutil.make_archive(tmp_path / "download", "zip", tmp_path, "buffer.zarr")
    assert convert(wrapped).fingerprint == data.fingerprint
    assert "observations/img" not in convert(path, videos=False).fields


def test_diffusion_policy_with_a_missing_chunk(tmp_path, convert, refused):
    path = makers.replay_buffer(tmp_path / "buffer.zarr", {"state": N + 1, "action": N}, [2, 3, 4, 6])
    (path / "data/state/1").unlink()
    refused(path, "lacks chunks of 'data/state', needed for 2 episodes")
    assert column(convert(path, partial=True), "observations/state") == [[1, 2], [5, 6]]
    assert column(convert(path, fill_chunks=True), "observations/state") == [[1, 2], [0], [0], [5, 6]]
    (path / "meta/episode_ends/0").unlink()
    refused(path, "a chunk of 'meta/episode_ends' is missing", partial=True)


def test_diffusion_policy_with_jpeg_2000(tmp_path, convert, refused):
    path = makers.replay_buffer(tmp_path / "buffer.zarr", {"state": N, "action": N}, [6])
    frames = np.random.default_rng(0).integers(0, 256, (6, 16, 16, 3), np.uint8)
    (folder := path / "data/camera").mkdir()
    about = {"zarr_format": 2, "shape": frames.shape, "chunks": (1, 16, 16, 3), "dtype": "|u1", "filters": None}
    (folder / ".zarray").write_text(json.dumps(about | {"compressor": {"id": "imagecodecs_jpeg2k"}}))
    for row, frame in enumerate(frames):
        (folder / f"{row}.0.0.0").write_bytes(makers.encoded(frame, "JPEG2000"))
    assert column(convert(path), "observations/camera") == [frames.tolist()]
    (folder / ".zarray").write_text(json.dumps(about | {"compressor": {"id": "imagecodecs_jpegxl"}}))
    refused(path, "imagecodecs_jpegxl.*--no-videos")
    assert set(convert(path, videos=False).fields) == {"observations/state", "actions"}


@pytest.mark.parametrize(
    ("version", "task_column"), [("v2.0", ""), ("v2.1", ""), ("v3.0", "task"), ("v3.0", "__index_level_0__")]
)
@pytest.mark.filterwarnings("ignore:.*where it ends nothing")
def test_lerobot(tmp_path, convert, version, task_column):
    splits = {"train": "0:2", "validation": "2:3"}
    data = convert(makers.lerobot(tmp_path / "robot", version, task_column=task_column, splits=splits))
    rows = [[0, 1, 2], [3, 4, 5, 6, 7], [8, 9, 10, 11]]
    assert column(data, "rewards") == rows
    for episode, n in zip(data, map(np.array, rows), strict=True):
        np.testing.assert_array_equal(episode["observations"]["state"], np.c_[n, -n])
        np.testing.assert_array_equal(episode["actions"], n[:, None] + 0.5)
        np.testing.assert_array_equal(episode["observations"]["wrist"][:, 0, 0, 0], n)
        np.testing.assert_allclose(episode["observations"]["images"]["top"].mean((1, 2, 3)), 20 * n, atol=4)
    assert [episode["metadata"]["task"] for episode in data] == ["push", "pull", "push"]
    assert (ends(data), data.table()["split"].tolist()) == ([False, True, False], ["train", "train", "val"])
    assert "'next.done' before an episode's last row, where it ends nothing (1 flag)" in said(data, "left_out")
    assert (data.attrs["fps"], data.attrs["column_names"]) == (10, {"observations/state": ["x", "y"]})


@pytest.mark.filterwarnings("ignore:.*where it ends nothing")
def test_lerobot_that_is_incomplete(tmp_path, convert, refused):
    folder = makers.lerobot(tmp_path / "robot", "v2.1")
    video = folder / "videos/chunk-000/observation.images.top/episode_000001.mp4"
    makers.video(video, [0, 20])
    refused(folder, "episode_000001.mp4.*no frame at 0.200 s")
    video.write_bytes(video.read_bytes()[:300])
    refused(folder, "episode_000001.mp4 is cut short")
    video.unlink()
    refused(folder, "lacks.*episode_000001.mp4.*1 episode.*--partial")
    assert convert(folder, partial=True).lengths.tolist() == [3, 4]
    assert set(convert(folder, videos=False)[0]["observations"]) == {"state"}
    table = folder / "data/chunk-001/episode_000002.parquet"
    table.write_bytes(table.read_bytes()[:-8])  # as a writer that was never finalised leaves it
    refused(folder, "episode_000002.parquet is cut short", videos=False)


def test_ogbench(tmp_path, convert):
    arrays = {"observations": N * 1.0, "actions": N + 10, "terminals": N % 3 == 2, "qpos": -N}
    path = makers.npz(tmp_path / "og" / "maze-v0.npz", **arrays)
    makers.npz(tmp_path / "og" / "maze-v0-val.npz", **{key: value[:3] for key, value in arrays.items()})
    data = convert(path)
    assert column(data, "observations") == [[0, 1, 2], [3, 4, 5], [0, 1, 2]]
    assert (column(data, "actions")[1], column(data, "qpos")[1], ends(data)) == ([13, 14], [-3, -4, -5], [False] * 3)
    assert data.table()["split"].tolist() == ["train", "train", "val"]
    assert convert(path.parent).fingerprint == data.fingerprint
    compact = makers.npz(tmp_path / "compact.npz", **arrays | {"terminals": N % 3 > 0, "valids": N % 3 < 2})
    assert convert(compact).fingerprint == data[:2].fingerprint


def test_exorl(tmp_path, convert):
    for k, last in ((0, 1), (1, 0)):
        arrays = {"observation": N[:3, None], "action": N[:3, None], "reward": N[:3, None] * 1.0, "physics": N[:3]}
        makers.npz(tmp_path / "buffer" / f"episode_{k:06}_2.npz", **arrays, discount=[[1], [1], [last]])
    data = convert(tmp_path / "buffer")
    assert (column(data, "actions")[0], column(data, "rewards")[0], ends(data)) == ([[1], [2]], [1, 2], [False, True])
    assert column(data, "infos/physics")[0] == [0, 1, 2]


def test_dreamer(tmp_path, convert, refused):
    arrays = {"image": N, "velocity": N, "log_x": N, "action": N, "reward": N, "is_last": N == 5, "is_terminal": N == 5}
    data = convert(makers.npz(tmp_path / "episode.npz", **arrays, is_first=N == 0))
    assert set(data.fields) == {"observations/image", "observations/velocity", "infos/log_x", "actions", "rewards"}
    assert (column(data, "actions"), ends(data)) == ([[1, 2, 3, 4, 5]], [True])
    refused(makers.npz(tmp_path / "chunk.npz", **arrays, is_first=N % 3 == 0), "DreamerV3")


@pytest.mark.filterwarnings("ignore:.*shorter than the longest")
def test_stable_baselines(tmp_path, convert, refused):
    arrays = {"actions": N[:, None], "rewards": N, "episode_starts": N % 4 == 0, "episode_returns": [6, 9]}
    assert column(convert(makers.npz(tmp_path / "a.npz", obs=N, **arrays)), "actions") == [[0, 1, 2, 3], [4, 5]]
    refused(makers.npz(tmp_path / "b.npz", obs=["a.jpg"] * 6, **arrays), "names of image files")


@pytest.mark.filterwarnings("ignore:.*is a pickle", "ignore:.*shorter than the longest")
def test_imitation(tmp_path, convert, refused):
    arrays = {"obs": np.arange(9), "acts": N, "rews": N, "terminal": [True, False, True], "infos": [{}] * 6}
    data = convert(path := makers.npz(tmp_path / "a.npz", **arrays, indices=[1, 4]))
    assert column(data, "observations") == [[0, 1], [2, 3, 4, 5], [6, 7, 8]]
    assert (column(data, "actions"), ends(data)) == ([[0], [1, 2, 3], [4, 5]], [False] * 3)
    assert "'infos', which is a pickle" in said(data, "left_out")
    assert ends(convert(path, terminals="terminated")) == [True, False, True]
    refused(makers.npz(tmp_path / "b.npz", **arrays, indices=[1]), "'indices' do not fit")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_members_are_streamed_right(tmp_path, convert, monkeypatch, save):
    seen = np.random.default_rng(0).normal(size=(51, 3))
    arrays = {"obs": seen[:-1].astype(">f8"), "next_obs": seen[1:], "timeouts": np.arange(50) % 7 == 6}
    save(tmp_path / "a.npz", **arrays, actions=np.asfortranarray(seen[1:]))
    expected = convert(arrays | {"actions": seen[1:]}).fingerprint
    monkeypatch.setattr(lazy, "BLOCK_BYTES", 100)
    monkeypatch.setattr(npz_container, "BLOCK_BYTES", 100)
    assert convert(tmp_path / "a.npz").fingerprint == expected


def rlds(folder):
    depth = np.linspace(0, 1, 16 * 16, dtype=np.float32).reshape(16, 16, 1)
    seen = features_dict(
        state=tensor("float64", 2),
        packed=tensor("int16", 2, encoding="zlib"),
        rgb={"image": {"shape": {"dimensions": ["-1", "-1", "3"]}, "dtype": "uint8"}},
        depth={"image": {"shape": {"dimensions": ["16", "16", "1"]}, "dtype": "float32"}},
        points=tensor("float32", -1),
    )
    steps = {"observation": seen, "action": features_dict(move=tensor("int64")), "instruction": {"text": {}}}
    steps |= {"reward": tensor("float32"), "discount": tensor("float32"), "is_first": tensor("bool")}
    steps |= {"is_last": tensor("bool"), "is_terminal": tensor("bool")}

    def episode(last_reward, is_terminal):
        n = np.arange(3)
        seen = {"state": np.c_[n, n] + 0.5, "packed": [zlib.compress(np.int16([k, -k]).tobytes()) for k in n]}
        seen |= {"rgb": [makers.encoded(np.full((16, 16, 3), k, np.uint8)) for k in n]}
        seen |= {"depth": [makers.encoded(depth.view(np.uint8))] * 3}
        flags = {"is_first": n == 0, "is_last": n == 2, "is_terminal": (n == 2) & is_terminal}
        rest = {"action/move": [-1, 2, 0], "reward": [1.0, 2, last_reward], "discount": [1.0] * 3}
        tree = {"steps": {"observation": seen, "instruction": [b"go"] * 3, **flags, **rest}}
        return flatten(tree) | {"episode_metadata/path": [b"a/b"]}

    splits = {"train": [[episode(0, True), episode(0, False)], [episode(5, True)]], "val": [[episode(0, True)]]}
    return makers.rlds(folder, steps, splits, episode_metadata=features_dict(path={"text": {}})), depth


@pytest.mark.filterwarnings("ignore:.*no fixed shape", "ignore:.*has an action or a reward")
def test_rlds(tmp_path, convert):
    folder, depth = rlds(tmp_path / "toy")
    data = convert(folder)
    assert column(data, "rewards") == [[1, 2, 0], [1, 2, 0], [1, 2, 5], [1, 2, 0]]  # one last reward makes all steps
    assert (ends(data), data.table()["split"].tolist()) == ([True, False, True, True], ["train"] * 3 + ["val"])
    seen = data[0]["observations"]
    assert (seen["state"][:, 0].tolist(), seen["packed"][:, 1].tolist()) == ([0.5, 1.5, 2.5], [0, -1, -2])
    assert (seen["rgb"][:, 0, 0, 0].tolist(), seen["depth"][1].tolist()) == ([0, 1, 2], depth.tolist())
    assert (column(data, "actions/move")[0], data[0]["metadata"]) == ([-1, 2, 0], {"path": "a/b", "instruction": "go"})
    assert "has an action or a reward" in said(data, "assumed")
    assert "points" in said(data, "left_out")


@pytest.mark.filterwarnings("ignore:.*no fixed shape", "ignore:.*has an action or a reward")
def test_rlds_that_is_damaged(tmp_path, convert, refused):
    folder, _ = rlds(tmp_path / "toy")
    shard = folder / "toy-train.tfrecord-00000-of-00002"
    whole = shard.read_bytes()
    shard.write_bytes(whole[:-20])
    refused(folder, "the end of toy-train.tfrecord-00000.*1 episode")
    assert len(convert(folder, partial=True)) == 3
    shard.write_bytes(whole[:50] + bytes([whole[50] ^ 1]) + whole[51:])
    refused(folder, "checksum is wrong", partial=True)
