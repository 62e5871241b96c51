"""The checks of time, of stale streams, and of idle starts and ends."""

import itertools
import shlex

import numpy as np
import pytest
from click.testing import CliRunner

import replaystore as rs
from replaystore.cli import main
from replaystore.dataset import view_of
from replaystore.report import reading
from replaystore.report.health import check, stale
from tests.helpers import dataset_of

CHECKS = ("time_gaps", "time_backwards", "time_jitter", "stale", "idle")
ATTRS = {"time_field": "time", "fps": 50}


def logs(count=6, steps=120):
    """An arm that keeps moving, with a noisy joint that does not, and a sensor at a third of the rate."""
    rng = np.random.default_rng(0)
    episodes = []
    for _ in range(count):
        angles = np.arange(steps + 1) / 8 + rng.uniform(0, 6)
        slow = np.repeat(rng.normal(size=steps), 3)[: steps + 1]
        joints = np.stack([np.sin(angles), np.cos(angles), 0.3 + 0 * angles], axis=1)
        joints += rng.normal(0, 5e-4, joints.shape)
        times = 1.7e9 + np.cumsum(rng.uniform(0.019, 0.021, steps + 1))
        episodes.append(
            {"observations": {"joints": joints, "slow": slow}, "actions": joints[1:, :2] * 2, "time": times}
        )
    return episodes


def found(data):
    """Which must not depend on where the blocks that are read begin and end."""
    health = check(data)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reading, "BLOCK_BYTES", 200)
        assert check(data) == health
    return [(f.check, f.field, f.ids) for f in health.findings if f.check in CHECKS]


def test_a_sound_log_passes():
    assert set(CHECKS) <= set(check(dataset_of(logs(), attrs=ATTRS)).passed)


@pytest.mark.parametrize("attrs", [ATTRS, {}])
def test_faults_of_the_clock(attrs):
    episodes = logs()
    episodes[1]["time"][60:] += 3600
    episodes[2]["time"][30:] -= 1
    episodes[4]["time"][::3] += 0.01
    data = dataset_of(episodes, attrs=attrs)
    assert found(data) == [("time_gaps", "time", [1]), ("time_backwards", "time", [2]), ("time_jitter", "time", [4])]
    [gaps] = [finding for finding in check(data).findings if finding.check == "time_gaps"]
    assert ("60 min" if attrs else "3600") in gaps.message


def test_a_time_that_counts_down_is_no_clock():
    data = dataset_of([episode | {"time": episode["time"][::-1]} for episode in logs()])
    assert found(data) == [] and "time_gaps" in check(data).not_checked


@pytest.mark.parametrize(
    ("name", "rows"), [("joints", slice(40, 70)), ("joints", slice(90, None)), ("slow", slice(50, 110))]
)
def test_a_stream_that_stops(name, rows):
    episodes = logs()
    values = episodes[3]["observations"][name]
    values[rows] = values[rows.start]
    assert found(dataset_of(episodes, attrs=ATTRS)) == [("stale", f"observations/{name}", [3])]


def test_a_stream_that_stops_though_it_always_holds_its_values_for_long():
    values = np.repeat(np.random.default_rng(0).normal(size=200), 30)
    values[3000:3600] = 0.1
    assert found(dataset_of([{"observations": values}])) == [("stale", "observations", [0])]


@pytest.mark.filterwarnings("ignore:.*has gaps")
@pytest.mark.parametrize("episodes", [1, 3])
def test_a_row_that_resampling_held_through_a_gap(tmp_path, episodes):
    rng = np.random.default_rng(0)
    times = np.tile(np.arange(120) + 300 * (np.arange(120) > 70), episodes)
    source = {"t": times, "obs": rng.normal(size=(len(times), 2)), "action": rng.normal(size=len(times))}
    source["episode"] = np.repeat(np.arange(episodes), 120)
    data = rs.convert(source, tmp_path / "held", rate=1)
    [finding] = [finding for finding in check(data).findings if finding.check == "stale"]
    assert finding.ids == list(range(episodes)) and "300 steps" in finding.message and "--max-gap" in finding.advice
    assert found(rs.convert(source, tmp_path / "cut", rate=1, max_gap=5)) == []


def test_rest_and_saturation_are_not_stale():
    episodes = logs()
    episodes[0]["observations"]["joints"][40:80, 0] = 0
    episodes[1]["observations"]["joints"][40:80, 0] = 2
    episodes[2]["observations"]["joints"][:40, 1] = 0.5
    episodes[4]["observations"]["joints"][20:80, 2] = 0.3 + 1e-3 * 0.1 ** np.arange(60)
    episodes[5]["observations"]["joints"][20:50, 1] = episodes[5]["observations"]["joints"][70:100, 1] = 0.1
    episodes[3]["observations"]["joints"][40:80] = episodes[3]["actions"][40:80] = 0.3
    assert found(dataset_of(episodes, attrs=ATTRS)) == []


@pytest.mark.parametrize("block_bytes", [40, 300, 10**6])
def test_repeats_are_counted_as_groupby_does(monkeypatch, block_bytes):
    monkeypatch.setattr(reading, "BLOCK_BYTES", block_bytes)
    rng = np.random.default_rng(0)
    columns = [np.repeat(rng.integers(1, 4, 300), rng.choice([1, 1, 2, 25], 300))[:300] for _ in range(2)]
    tables = np.split(np.stack([*columns, np.arange(300)], axis=1).astype(float), [2, 130, 170])
    view = view_of(dataset_of({"observations": table} for table in tables))
    counts, runs, _, _ = stale._repeats(reading.FieldReader(view, view.fields["observations"]))
    for feature in range(3):
        repeats = [[len(list(run)) - 1 for _, run in itertools.groupby(table[:, feature])] for table in tables]
        assert counts[feature].tolist() == np.bincount(np.concatenate(repeats), minlength=129).tolist()
        long = [count for some in repeats for count in some[1:] if count >= 20]
        assert [run.last - run.first for run in runs.get(feature, [])] == sorted(long, reverse=True)


def test_the_command_trims_idle_starts_and_ends(tmp_path):
    rng = np.random.default_rng(1)
    episodes = logs()
    for number, waits in {0: (30, 0), 1: (30, 0), 2: (25, 40), 3: (5, 0), 4: (0, 40), 5: (0, 40)}.items():
        episode = episodes[number]
        joints = np.pad(episode["observations"]["joints"], (waits, (0, 0)), "edge")
        slow = np.pad(episode["observations"]["slow"], waits, "edge")
        episode["observations"] = {"joints": joints + rng.normal(0, 5e-4, joints.shape), "slow": slow}
        episode["actions"] = np.pad(episode["actions"], (waits, (0, 0)))
        episode["time"] = np.arange(len(slow)) / 50
    episodes[5]["terminated"] = True
    data = dataset_of(episodes, tmp_path / "my logs", attrs=ATTRS)
    assert found(data) == [("idle", None, [0, 1, 2, 4])]
    [finding] = [finding for finding in check(data).findings if finding.check == "idle"]
    assert finding.keep == [[30, 150], [30, 150], [25, 145], [0, 120]]
    assert finding.command in CliRunner().invoke(main, ["info", str(tmp_path / "my logs"), "--check"]).output
    for command in finding.command.split(" && "):
        assert CliRunner().invoke(main, shlex.split(command)[1:]).exit_code == 0
    trimmed = rs.open(tmp_path / "my logs")
    assert trimmed.lengths.tolist() == [120, 120, 120, 125, 120, 160] and found(trimmed) == []


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("d4rl/pushball-sim", {}),
        ("minari/door-human-v2", {}),
        ("d4rl/maze2d-umaze", {}),
        ("diffusion_policy/made-here-zip", {}),
        ("lerobot/v20-groot", {"videos": False}),
        ("csv/tclab-mimo/data.txt", {"time": "0", "columns": {"actions": "1,2", "observations": "3:7"}}),
    ],
)
def test_sample_files_raise_no_alarm(sample_files, tmp_path, name, options):
    health = check(rs.convert(sample_files / name, tmp_path / "store", **options))
    assert [f.message for f in health.findings if f.check in CHECKS] == []
