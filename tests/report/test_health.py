import itertools
import json

import gymnasium
import numpy as np
import pytest
from click.testing import CliRunner

import replaystore as rs
from replaystore.cli import main
from replaystore.dataset import view_of
from replaystore.report import reading
from replaystore.report.health import check
from replaystore.report.health.repeats import longest_repeats
from tests.report.recordings import filmed, recorded, stored

ENVS = ["Pendulum-v1", "CartPole-v1", "FetchReach-v4"]


def problems(data):
    """Which must not depend on where the blocks that are read begin and end."""
    health = check(data)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reading, "BLOCK_BYTES", 600)
        assert check(data) == health
    return [(f.check, f.field, f.ids) for f in health.findings if f.severity != "note"]


def planted(env_id, plant):
    episodes = list(recorded(env_id))
    plant(episodes)
    return stored(episodes, attrs=recorded(env_id).attrs)


@pytest.mark.parametrize("env_id", [*ENVS, "Acrobot-v1", "Blackjack-v1", "FrozenLake-v1"])
def test_clean_recordings_raise_no_alarm(env_id):
    data = recorded(env_id, 3 if env_id == "Acrobot-v1" else 20)
    for some in (data, data[:1], data[:3], data.partition({"a": 0.5, "b": 0.5}, along="time")["b"]):
        assert problems(some) == []


def test_the_only_note_on_clean_recordings_is_true():
    notes = [(env_id, f.field, f.message) for env_id in ENVS for f in check(recorded(env_id)).findings]
    assert notes == [("CartPole-v1", "rewards", "It is always 1.")]


def test_non_finite_values():
    def plant(episodes):
        episodes[3]["observations"][[0, -1], 1] = np.nan
        episodes[19]["observations"][7, 2] = -np.inf
        episodes[4]["actions"][-1] = np.inf

    data = planted("Pendulum-v1", plant)
    assert problems(data) == [("non_finite", "actions", [4]), ("non_finite", "observations", [3, 19])]
    assert check(data).findings[1].message == "3 values NaN or infinite in [1], [2]."
    assert problems(data.select([19, 2])) == [("non_finite", "observations", [19])]


def test_constant_features_are_named():
    episodes = [{"observations": np.stack([np.arange(5.0) + k, np.ones(5), np.full(5, k)], axis=1)} for k in range(2)]
    [finding] = check(stored(episodes, attrs={"column_names": {"observations": ["x", "dead", "run"]}})).findings
    assert (finding.check, finding.severity, finding.ids) == ("constant", "note", [])
    assert finding.message == "No change in dead: 1 of 3 features."


def test_many_constant_fields_make_one_note():
    [finding] = check(stored([{"observations": np.arange(5.0), "infos": dict.fromkeys("abcde", np.zeros(4))}])).findings
    assert finding.message.endswith("infos/a, infos/b, infos/c, infos/d, infos/e.")


def test_outliers_in_one_value_and_in_a_whole_episode():
    def plant(episodes):
        episodes[5]["observations"][100, 0] = -999
        episodes[11]["rewards"] *= 1e4

    assert problems(planted("Pendulum-v1", plant)) == [("outliers", "observations", [5]), ("outliers", "rewards", [11])]


def test_sparse_rewards_and_a_usual_bonus_are_no_problem():
    def plant(episodes):
        for k, episode in enumerate(episodes):
            episode["rewards"][-1] = 1e5
            episode["sparse"] = (np.arange(200) == 150) * 100.0 * (k % 7 == 0)

    assert problems(planted("Pendulum-v1", plant)) == []


def test_deleting_the_listed_duplicates_leaves_one_of_each_in_train():
    def plant(episodes):
        episodes[1] = episodes[15] | {"split": "val", "metadata": {}}
        episodes[15]["split"] = episodes[0]["split"] = "train"
        episodes[17] = episodes[18] = episodes[0]

    findings = check(planted("CartPole-v1", plant)).findings[:2]
    assert [(f.check, f.severity, f.ids) for f in findings] == [
        ("duplicates", "error", [1]),
        ("duplicates", "warning", [17, 18]),
    ]
    assert "1 in val equals 15 in train" in findings[0].message


@pytest.mark.parametrize(("env_id", "value"), [("Pendulum-v1", -2.1), ("CartPole-v1", 2), ("FetchReach-v4", 1.01)])
def test_actions_outside_their_space(env_id, value):
    def plant(episodes):
        episodes[6]["actions"][-1] = value

    assert problems(planted(env_id, plant)) == [("actions_outside", "actions", [6])]


def test_actions_of_nested_spaces():
    box = {"type": "Box", "shape": [2], "dtype": "float32", "low": ["-inf", 0], "high": "inf"}
    parts = [box, {"type": "MultiDiscrete", "nvec": [2, 5], "start": 0}, {"type": "MultiBinary"}]
    attrs = {"env": {"action_space": {"type": "Dict", "spaces": {"arm": {"type": "Tuple", "spaces": parts}}}}}
    good = {"0": [[-9.0, 0.0]], "1": [[1, 4]], "2": [[0, 1]]}
    actions = [good, good | {"0": [[0.0, -1.0]]}, good | {"1": [[2, 4]]}, good | {"2": [[2, 0]]}]
    data = stored([{"observations": [0, 1], "actions": {"arm": arm}} for arm in actions], attrs=attrs)
    assert problems(data) == [("actions_outside", f"actions/arm/{k}", [k + 1]) for k in range(3)]


@pytest.mark.parametrize("env", [None, "Arm-v0", {"action_space": []}, {"action_space": {"type": "Box", "low": {}}}])
def test_without_a_usable_space_actions_are_said_to_be_unchecked(env):
    assert "actions_outside" in check(stored([filmed(0)], attrs={"env": env})).not_checked


def test_actions_stuck_at_a_bound_but_not_bang_bang():
    def plant(episodes):
        episodes[2]["actions"][1:, 1] = -1
        episodes[3]["actions"] = np.sign(episodes[3]["actions"])

    assert problems(planted("FetchReach-v4", plant)) == [("actions_stuck", "actions", [2])]


def test_frozen_frames():
    episodes = [filmed(seed) for seed in range(6)]
    episodes[1]["observations"]["camera"][10:20] = episodes[1]["observations"]["camera"][10]
    episodes[2]["observations"]["camera"][10:13] = 0  # a dropped frame or two is no stall
    episodes[4]["observations"]["camera"][:] = 0
    assert problems(stored(episodes)) == [("frozen_frames", "observations/camera", [1, 4])]
    assert problems(stored(episodes[4:5])) == [("frozen_frames", "observations/camera", [0])]


def test_a_game_that_waits_is_not_frozen():
    rng = np.random.default_rng(0)
    with rs.create(None) as writer, gymnasium.make("ALE/Breakout-v5") as env:  # the ball comes only on action 1
        data = rs.gym.collect(env, writer, policy=lambda _: int(rng.random() < 0.1), episodes=3, seed=0)
    assert longest_repeats(reading.FieldReader(view_of(data), data.fields["observations"])).max() >= 8
    assert problems(data) == []


def test_runs_of_equal_frames_are_counted_as_a_loop_would(monkeypatch):
    monkeypatch.setattr(reading, "BLOCK_BYTES", 200)
    rng = np.random.default_rng(0)
    shades = [np.cumsum(rng.random(rows) < 0.1).astype(np.uint8) for rows in rng.integers(2, 70, 30)]
    data = stored({"observations": shade[:, None, None] * np.ones((8, 8), np.uint8)} for shade in shades)
    expected = [max(len(list(run)) for _, run in itertools.groupby(shade)) - 1 for shade in shades]
    assert longest_repeats(reading.FieldReader(view_of(data), data.fields["observations"])).tolist() == expected


def store_the_reset(episodes, positions):
    for k in positions:
        here, following = episodes[k]["observations"], episodes[(k + 1) % len(episodes)]["observations"]
        for rows, others in zip(*(o.values() if isinstance(o, dict) else [o] for o in (here, following)), strict=True):
            rows[-1] = others[0]


@pytest.mark.parametrize("env_id", ENVS)
def test_a_reset_stored_as_the_last_observation(env_id):
    [(name, _, ids)] = problems(planted(env_id, lambda episodes: store_the_reset(episodes, range(20))))
    assert name == "last_step_jump" and set(ids) >= set(range(19))
    one = planted(env_id, lambda episodes: store_the_reset(episodes, [4]))  # alone, it has to land far enough away
    assert problems(one) == [("last_step_jump", "observations", [4])]


def test_a_reset_stored_as_the_last_frame():
    episodes = list(recorded("ALE/Breakout-v5", 3))
    store_the_reset(episodes, range(3))
    assert problems(stored(episodes)) == [("last_step_jump", "observations", [0, 1, 2])]


def test_a_crash_and_a_run_cut_in_pieces_are_no_resets():
    def crash(episodes):
        for episode in episodes:
            episode["observations"][-1, 0] += 1

    assert problems(planted("CartPole-v1", crash)) == []
    walk = np.cumsum(np.random.default_rng(0).normal(size=(1001, 3)), axis=0)
    assert problems(stored({"observations": walk[at : at + 51]} for at in range(0, 1000, 50))) == []


def test_a_time_limit_stored_as_termination():
    def plant(episodes):
        for episode in episodes:
            episode["terminated"] = True

    assert problems(planted("Pendulum-v1", plant)) == [("time_limit", None, list(range(20)))]
    with_falls = [filmed(seed, steps) | {"terminated": True} for seed, steps in enumerate([50, 12, 50, 50, 50, 31, 50])]
    assert problems(stored(with_falls)) == [("time_limit", None, [0, 2, 3, 4, 6])]


def test_a_budget_limits_the_large_fields_and_says_so():
    episodes = [filmed(seed) for seed in range(20)]
    episodes[13]["rewards"][0] = np.nan
    health = check(stored(episodes), max_bytes=150_000)
    assert health.sampled == {"observations/camera": 0.25} and health.findings[0].ids == [13]
    assert check(stored([filmed(0, 400)]), max_bytes=70_000).sampled == {
        "observations/camera": pytest.approx(0.26, 0.1)
    }


def test_the_command_exits_with_1_and_lists_ids_to_delete(tmp_path):
    episodes = list(recorded("CartPole-v1"))
    episodes[9]["observations"][2, 0] = np.nan
    path = str(tmp_path / "store")
    stored(episodes, path, attrs={"column_names": {"observations": ["\x1b[2J[red]x", "b", "c", "d"]}})
    shown = CliRunner().invoke(main, ["info", path, "--check"])
    assert shown.exit_code == 1 and "\x1b" not in shown.stdout
    assert "error: Non-finite values in observations" in shown.stdout and "1 episode: 9." in shown.stdout
    listed = CliRunner().invoke(main, ["info", path, "--check", "--json"])
    assert listed.exit_code == 1
    with rs.append(path) as writer:
        writer.delete([number for finding in json.loads(listed.stdout)["findings"] for number in finding["ids"]])
    mended = CliRunner().invoke(main, ["info", path, "--check"])
    assert mended.exit_code == 0 and "No problems found, 1 note." in mended.stdout and len(rs.open(path)) == 19


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_sample_files(sample_files, tmp_path):
    pushball = rs.convert(sample_files / "d4rl" / "pushball-sim", tmp_path / "pushball", terminals="terminated")
    assert problems(pushball) == [("time_limit", None, list(range(20)))]
    assert problems(rs.convert(sample_files / "minari" / "door-human-v2", tmp_path / "door")) == []
