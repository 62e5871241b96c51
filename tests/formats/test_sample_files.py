"""Real files, against totals that were measured with each format's own tools."""

import json
import shlex

import numpy as np
import pytest
from click.testing import CliRunner

import replaystore as rs
from replaystore._nesting import flatten
from replaystore.cli import main
from tests.formats.makers import ends, said

LAB = {"columns": {"observations": "Temperature*", "actions": [1, 2]}}
LAB_FLAGS = "--column 'observations=Temperature*' --column actions=1,2"
COACH_FLAGS = "--column 'observations=state_feature_*'"
UNKNOWN_ENDS = "does not say why they end"
NO_TIMEOUTS = "Episodes end only where"
# folder and flags, format, episodes, steps, terminated, sum of rewards, sum of actions, has last observations, warnings
SAMPLES = [
    ("minari/door-human-v2", "minari", 25, 6729, 0, 20070.330800, -18479.722264, True, []),
    ("minari/made-here-arrow", "minari", 12, 215, 7, 215, 117, True, []),
    ("minari/made-here-parquet", "minari", 12, 215, 7, 215, 117, True, []),
    ("minari/made-here-jpeg", "minari", 12, 215, 7, 215, 117, True, []),
    ("minari/made-here-043", "minari", 12, 215, 7, 215, 117, True, []),
    ("minari/made-here-tuple", "minari", 12, 18, 12, -6, 12, True, []),
    ("d4rl/maze2d-umaze", "d4rl", 137, 10000, 136, 0, 32.920103, False, [NO_TIMEOUTS, "nothing was reset"]),
    ("d4rl/maze2d-umaze --terminals truncated", "d4rl", 137, 10000, 0, 0, 32.920103, False, []),
    ("d4rl/pushball-sim", "d4rl", 20, 10000, 20, 3623.546849, 2923.509644, True, ["--episode-steps 500"]),
    ("d4rl/pushball-sim --episode-steps 500", "d4rl", 20, 10000, 0, 3623.546849, 2923.509644, True, []),
    ("d4rl/fetchpush", "d4rl", 3, 150, 3, -35, 3.014024, True, ["--episode-steps 50"]),
    ("diffusion_policy/pusht-cchi-noimg", "diffusion_policy", 206, 25650, 0, None, 13395167, False, []),
    ("diffusion_policy/made-here-zip", "diffusion_policy", 206, 25650, 0, None, 13395167, False, []),
    ("lerobot/v21-g1-subset --partial --no-videos", "lerobot", 3, 1093, 0, None, 8959.99892, False, []),
    ("lerobot/v20-groot --no-videos", "lerobot", 5, 2096, 5, 5, -17347.796541, False, ["--episode-steps 470"]),
    ("lerobot/made-here-v3", "lerobot", 3, 221, 0, None, 124.547416, False, []),
    ("npz/sb-expert-cartpole", "stable_baselines", 100, 49527, 0, 49527, 24748, False, [UNKNOWN_ENDS]),
    ("npz/imitation-2019", "npz", 5, 2000, 0, 2000, 1002, True, ["differs from the next row's"]),
    ("npz/imitation-2019 --episode-steps 499", "npz", 5, 2000, 0, 2000, 1002, True, []),
    ("npz/made-here-crafter", "dreamer", 3, 501, 3, 4.3, 1273 + 1253 + 1278, True, []),
    (f"csv/coach-acrobot {COACH_FLAGS}", "csv", 30, 9804, 0, -9787, 8998, True, ["Left out", UNKNOWN_ENDS]),
    (f"csv/tclab-mimo {LAB_FLAGS}", "csv", 1, 599, 0, None, 33930 + 26990, False, ["Left out: 'Time (sec)'"]),
    ("rlds/octo-bridge --partial", "rlds", 25, 250, 0, 0, 179.191858, False, ["'is_last'"]),
    ("d3rlpy/pendulum-v1", "d3rlpy", 500, 99500, 0, -90240.396063, 23933.772376, False, []),
    ("rllib/parquet-cartpole", "parquet", 21, 4137, 21, 4137, 2063, True, ["'prev_actions'", "--episode-steps 200"]),
    ("rllib/jsonl", "json", 3, 102, 3, 102, 53, True, ["'prev_actions'"]),
    ("rllib/json-batches", "json", 3, 102, 3, 102, 53, True, ["'prev_actions'"]),
]

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # `test_totals` checks them


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample[0])
def test_totals(sample_files, tmp_path, sample):
    line, format, episodes, steps, terminated, rewards, actions, has_last, warnings = sample
    folder, *flags = shlex.split(line)
    result = CliRunner().invoke(
        main, ["convert", str(sample_files / folder), str(tmp_path / "s.zarr"), "--json", *flags]
    )
    assert result.exit_code == 0, result.output
    summary = json.loads(result.stdout)
    assert len(summary["warnings"]) == len(warnings), summary["warnings"]
    assert all(part in text for part, text in zip(warnings, summary["warnings"], strict=True)), summary["warnings"]
    assert [summary[key] for key in ("format", "episodes", "steps", "terminated")] == [
        format,
        episodes,
        steps,
        terminated,
    ]
    assert summary["reward"] == pytest.approx(rewards, abs=1e-5)
    assert summary["splits"] == {"train": episodes}
    assert summary["rows"]["stored"] in (steps, steps + episodes)

    data = rs.open(tmp_path / "s.zarr")
    assert str(sample_files) not in str(data.attrs)
    assert sum(episode["actions"].sum(dtype=np.float64) for episode in data) == pytest.approx(actions, abs=1e-5)
    seen = flatten({"observations": data[0]["observations"]})
    assert {len(rows) for rows in seen.values()} == {data.lengths[0] + has_last}
    batch = rs.Transitions(data, seed=0).sample(4)
    for row, (episode_id, t) in enumerate(zip(batch["episode_id"].tolist(), batch["t"].tolist(), strict=True)):
        np.testing.assert_array_equal(batch["actions"][row], data[episode_id]["actions"][t])


def test_push_t_windows(sample_files, convert):
    data = convert(sample_files / "diffusion_policy/pusht-cchi-noimg")
    assert len(rs.Windows(data, steps=16, pad=(1, 7))) == 24208 == (data.lengths - 7).sum()


def test_minari_layouts_agree(sample_files, convert):
    arrow, parquet, old = (convert(sample_files / f"minari/made-here-{name}") for name in ("arrow", "parquet", "043"))
    assert arrow.fingerprint == parquet.fingerprint
    for new, earlier in zip(arrow, old, strict=True):
        np.testing.assert_array_equal(new["observations"], earlier["observations"])
    assert old.attrs["env"]["id"] == "CartPole-v1"


def test_minari_keeps_seeds_options_and_infos(sample_files, convert):
    data = convert(sample_files / "minari/door-human-v2")
    metadata = data[0]["metadata"]
    assert metadata["seed"] == 8186877464689992278
    assert metadata["options"]["initial_state_dict"]["door_body_pos"] == pytest.approx([-0.149568, 0.243598, 0.381253])
    assert data.fields["infos/success"].kind == "state"
    assert data.attrs["env"]["observation_space"]["low"] == "-inf"


def test_pendulum_rewards_belong_to_their_row(sample_files, convert):
    episode = convert(sample_files / "d3rlpy/pendulum-v1")[7]
    (cos, sin, speed), torque = episode["observations"].T, episode["actions"][:, 0].clip(-2, 2)
    cost = np.arctan2(sin, cos) ** 2 + 0.1 * speed**2 + 0.001 * torque**2
    np.testing.assert_allclose(episode["rewards"], -cost, atol=1e-4)


def test_time_limit_tells_a_fall(sample_files, convert):
    data = convert(sample_files / "npz/sb-expert-cartpole", terminals="terminated", episode_steps=500)
    assert data.lengths[ends(data)].tolist() == [27]


def test_lerobot_video(sample_files, convert, refused):
    refused(sample_files / "lerobot/v21-g1-subset", "episode_000000.mp4.*99 episodes.*--partial")
    data = convert(sample_files / "lerobot/v21-g1-subset", partial=True)
    assert (data.lengths.tolist(), data.fields["observations/images/cam_high"].shape) == ([221], (480, 640, 3))
    assert data.table()["metadata"][0] == {"episode": 29, "task": "Pick up the yellow bottle on the table."}
    assert data.attrs["column_names"]["actions"][:2] == ["kLeftShoulderPitch", "kLeftShoulderRoll"]
    assert "--no-videos" in said(data, "left_out")


def test_rlds_lacks_its_val_shard(sample_files, refused):
    refused(sample_files / "rlds/octo-bridge", "bridge_dataset-val.tfrecord.*25 episodes")


def test_column_names_reach_xarray(sample_files, convert):
    data = convert(sample_files / "csv/tclab-mimo", **LAB)
    assert data.to_xarray()["actions:1"].values.tolist() == ["Heater 1 (%)", "Heater 2 (%)"]
