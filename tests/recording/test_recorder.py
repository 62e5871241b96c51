import gc
import signal
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import replaystore as rs


@pytest.fixture
def writer():
    with rs.create(None) as writer:
        yield writer


def play(recorder, steps, end=True):
    recorder.reset(0.0)
    return [recorder.step(t, 1, t + 1.0, truncated=end and t == steps - 1) for t in range(steps)]


def test_an_episode_is_committed_at_its_end(writer):
    recorder = rs.Recorder(writer)
    recorder.reset({"arm": [0.0, 0.0]}, metadata={"task": "reach"}, split="test", values=5.0, infos={"depth": 1})
    assert recorder.step(1, 0, {"arm": [1, 1]}, values=6.0, cost=0.25, infos={"depth": 2, "hit": False}) is None
    assert len(writer.dataset()) == 0
    assert recorder.step(2, 0.5, {"arm": [2, 2]}, True, True, values=7, cost=1, infos={"depth": 3, "hit": True}) == 0
    expected = {
        "observations": {"arm": [[0, 0], [1, 1], [2, 2]]},
        "actions": [1, 2],
        "rewards": [0, 0.5],
        "values": [5, 6, 7],
        "cost": [0.25, 1],
        "infos": {"depth": [1, 2, 3], "hit": [False, True]},
        "terminated": True,
        "resumed": False,
        "split": "test",
        "metadata": {"task": "reach"},
    }
    np.testing.assert_equal(writer.dataset()[0], expected)


def test_values_are_copied_when_given(writer):
    recorder = rs.Recorder(writer)
    for _ in range(2):  # before the store has its fields, and after
        array, metadata = np.zeros(1), {"tries": [0]}
        observation = {"x": array}
        recorder.reset(observation, metadata=metadata)
        for t in (1, 2):
            array[0] = metadata["tries"][0] = t
            recorder.step(array, array[0, ...], observation, t == 2, extra=observation)
    for episode in writer.dataset():
        assert episode["observations"]["x"].tolist() == [[0], [1], [2]]
        assert episode["actions"].tolist() == episode["extra"]["x"].tolist() == [[1], [2]]
        assert episode["rewards"].tolist() == [1, 2]
        assert episode["metadata"] == {"tries": [0]}


def test_a_first_whole_number_does_not_fix_the_dtype(writer):
    recorder = rs.Recorder(writer)
    recorder.reset(0)
    recorder.step(0, 0, 1, cost=0)
    recorder.step(0.5, 0, 1.5, True, cost=0.5)
    recorder.reset(0)
    recorder.step(0.25, 0.5, 1, True, cost=1)
    first, second = writer.dataset()
    assert first["actions"].tolist() == first["cost"].tolist() == [0, 0.5]
    assert first["observations"].tolist() == [0, 1, 1.5]
    assert second["rewards"].tolist() == [0.5]


def test_floats_are_rounded_only_to_a_declared_dtype():
    writer = rs.create(None, dtypes={"observations": "float32", "actions": "int8"})
    recorder = rs.Recorder(writer)
    for _ in range(2):
        recorder.reset(np.array([0.1]))
        with pytest.raises(rs.ReplayStoreError, match="actions"):
            recorder.step(300, 0, np.array([0.2]), cost=np.float32(1))
        recorder.step(3, 0, np.array([0.2]), True, cost=np.float32(1))
    assert np.array_equal(writer.dataset()[1]["observations"], np.float32([[0.1], [0.2]]))
    recorder.reset(np.array([0.1]))
    with pytest.raises(rs.ReplayStoreError, match="cost"):
        recorder.step(3, 0, np.array([0.2]), cost=0.1)
    with pytest.raises(rs.ReplayStoreError, match="observations"):
        recorder.step(3, 0, np.array([1e300]), cost=0.5)


def test_data_without_actions_or_rewards(writer):
    with rs.Recorder(writer) as recorder:
        recorder.reset(0)
        recorder.step(None, None, 1)
        with pytest.raises(rs.ReplayStoreError, match="actions"):
            recorder.step(1, None, 2)
    assert list(writer.dataset().fields) == ["observations"]
    assert writer.dataset().lengths.tolist() == [1]


GOOD = {"action": np.int64([1, 2]), "reward": 1.0, "observation": {"x": np.zeros(3)}, "cost": 0.5}


@pytest.mark.parametrize("is_new", [True, False])
@pytest.mark.parametrize(
    ("step", "message"),
    [
        (GOOD | {"action": np.int64([[1, 2]])}, r"actions.*\(2,\).*\(1, 2\)"),
        (GOOD | {"action": 1}, r"actions.*\(2,\).*\(\)"),
        (GOOD | {"action": None}, "actions"),
        (GOOD | {"action": [[1], [1, 2]]}, "actions"),
        (GOOD | {"reward": "high"}, "rewards"),
        (GOOD | {"reward": np.ones(2)}, "rewards"),
        (GOOD | {"observation": np.zeros(3)}, "observations"),
        (GOOD | {"observation": {"y": np.zeros(3)}}, "observations/x"),
        (GOOD | {"observation": {"x": np.zeros(3), "y": 1}}, "observations/y"),
        (GOOD | {"observation": {"x": np.zeros(3, complex)}}, "observations/x"),
        (GOOD | {"cost": 2**70}, "cost"),
        (GOOD | {"surprise": 1}, "surprise"),
        ({name: value for name, value in GOOD.items() if name != "cost"}, "cost"),
        (GOOD | {"terminated": {"an": "info"}}, "terminated must be one bool"),
        (GOOD | {"truncated": np.array([True, False])}, "truncated must be one bool"),
    ],
)
def test_a_bad_step_is_refused_and_changes_nothing(writer, is_new, step, message):
    recorder = rs.Recorder(writer)
    if not is_new:
        recorder.reset(GOOD["observation"])
        recorder.step(**GOOD, truncated=True)
    recorder.reset(GOOD["observation"])
    recorder.step(**GOOD)
    with pytest.raises(rs.ReplayStoreError, match=message):
        recorder.step(**step)
    recorder.step(**GOOD, terminated=True)
    assert writer.dataset()[-1]["actions"].tolist() == [[1, 2]] * 2


@pytest.mark.parametrize(
    ("reset", "step", "message"),
    [
        ({}, {"discounts": 1}, "discounts"),
        ({}, {"rewards": 1}, "rewards"),
        ({}, {"split": 1}, "split"),
        ({}, {"cost": 1, "Cost": 1}, "ost"),
        ({"battery": 1}, {}, "battery"),
        ({"battery": [1, 2]}, {"battery": 1}, "battery"),
    ],
)
def test_bad_fields_are_refused_at_the_first_step(writer, reset, step, message):
    recorder = rs.Recorder(writer)
    recorder.reset(0, **reset)
    with pytest.raises(rs.ReplayStoreError, match=message):
        recorder.step(0, 0, 1, **step)
    assert recorder.step(0, 0, 1, True, **reset) == 0


def test_what_does_not_fit_an_existing_store_is_refused_before_the_episode_is_played(writer):
    writer.add_episode(observations=[0, 1], actions=[0], rewards=[0], values=[0, 1])
    recorder = rs.Recorder(writer)
    for _ in range(2):  # a new recorder, and one that has recorded an episode
        with pytest.raises(rs.ReplayStoreError, match="values"):
            recorder.reset(0)
            recorder.step(0, 0, 1, values=1)
        with pytest.raises(rs.ReplayStoreError, match="observations"):
            recorder.reset(0.5, values=0)
            recorder.step(0, 0, 1, values=1)
        recorder.reset(0, values=0)
        with pytest.raises(rs.ReplayStoreError, match="actions"):
            recorder.step(0.5, 0, 1, values=1)
        recorder.step(0, 0, 1, True, values=1)
    assert len(writer.dataset()) == 3


@pytest.mark.parametrize("options", [{"metadata": {"when": object()}}, {"metadata": [1]}, {"split": 3}])
def test_bad_metadata_is_refused_at_the_reset(writer, options):
    with pytest.raises(rs.ReplayStoreError, match=next(iter(options))):
        rs.Recorder(writer).reset(0, **options)


def test_a_step_needs_an_episode_and_an_open_writer(writer):
    recorder = rs.Recorder(writer)
    for _ in range(2):
        with pytest.raises(rs.ReplayStoreError, match=r"reset\(\)"):
            recorder.step(0, 0, 1.0)
        play(recorder, 1)
    play(recorder, 1, end=False)
    writer.close()
    for call in (lambda: recorder.step(0, 0, 1.0), lambda: recorder.reset(0.0)):
        with pytest.raises(rs.ReplayStoreError, match="closed"):
            call()


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from(["step"] * 4 + ["terminate", "truncate", "reset", "flush"]), max_size=25),
    st.none() | st.integers(1, 4),
)
def test_any_sequence_of_calls_against_a_list(calls, flush_every):
    expected, states, resumed = [], [0], False
    with rs.create(None) as writer, rs.Recorder(writer, flush_every=flush_every) as recorder:
        recorder.reset(0, metadata={"run": 1})
        for now, call in enumerate([*calls, "close"], 1):
            if call in ("step", "terminate", "truncate"):
                recorder.step(-now, 0, now, call == "terminate", call == "truncate")
                states.append(now)
            elif call != "reset":
                getattr(recorder, call)()
            if len(states) > 1 and (call != "step" or len(states) - 1 == flush_every):
                expected.append((states, call == "terminate", resumed))
                states, resumed = states[-1:], True
            if call in ("terminate", "truncate", "reset"):
                recorder.reset(100 + now, metadata={"run": 1})
                states, resumed = [100 + now], False
        data = writer.dataset()
        assert [(e["observations"].tolist(), e["terminated"], e["resumed"]) for e in data] == expected
        assert all(np.array_equal(e["actions"], -e["observations"][1:]) and e["metadata"] == {"run": 1} for e in data)


def test_closing_the_writer_stores_what_a_forgotten_recorder_holds(tmp_path):
    with rs.create(tmp_path / "s") as writer:
        play(rs.Recorder(writer), 3, end=False)
        gc.collect()
    assert rs.open(tmp_path / "s").lengths.tolist() == [3]
    assert rs.open(tmp_path / "s").stored_stats()["observations"].count == 4


def assert_two_whole_episodes(path):
    data = rs.open(path)
    assert data.lengths.tolist() == [2, 2]
    stats = data.stored_stats()["observations"]
    assert (stats.count, stats.mean) == (6, 1)
    with rs.append(path) as writer:
        assert play(rs.Recorder(writer), 1) == [2]


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("has_own_block", [True, False])
def test_an_exception_leaves_whole_episodes_and_says_so(tmp_path, error, has_own_block):
    def run(recorder):
        play(recorder, 2)
        play(recorder, 2)
        play(recorder, 5, end=False)
        raise error

    with pytest.raises(error) as caught, rs.create(tmp_path / "s", val_fraction=0) as writer:
        if has_own_block:
            with rs.Recorder(writer) as recorder:
                run(recorder)
        run(rs.Recorder(writer))
    assert ["left out" in note for note in caught.value.__notes__] == [True]
    assert_two_whole_episodes(tmp_path / "s")


def test_a_kill_leaves_whole_episodes(tmp_path):
    code = (
        "import signal, sys, replaystore as rs\n"
        "recorder = rs.Recorder(rs.create(sys.argv[1], val_fraction=0))\n"
        "for last in (1, 1, None):\n"
        "    recorder.reset(0.0)\n"
        "    for t in range(2): recorder.step(t, 1, t + 1.0, t == last)\n"
        "signal.raise_signal(signal.SIGKILL)"
    )
    assert subprocess.run([sys.executable, "-c", code, tmp_path / "s"]).returncode == -signal.SIGKILL
    assert_two_whole_episodes(tmp_path / "s")


def test_a_refusal_that_leaves_the_block_costs_no_earlier_step(tmp_path):
    with pytest.raises(rs.ReplayStoreError), rs.create(tmp_path / "s") as writer, rs.Recorder(writer) as recorder:
        play(recorder, 3, end=False)
        recorder.step(0, 0, "not a number")
    assert rs.open(tmp_path / "s").lengths.tolist() == [3]


def test_repr(writer):
    recorder = rs.Recorder(writer)
    assert "no episode" in repr(recorder)
    play(recorder, 2, end=False)
    assert "2 steps" in repr(recorder)


@pytest.mark.parametrize("way", ["plain", "background", "live"])
def test_finishing_an_episode_that_has_ended_says_how_to_label_it(way, tmp_path):
    with (
        rs.create(tmp_path / "a", sync=False) as writer,
        rs.Recorder(writer, background=way == "background") as recorder,
    ):
        if way == "live":
            recorder.live()
        recorder.reset(0.0)
        recorder.step(0.0, 0.0, 1.0, terminated=True)
        with pytest.raises(rs.ReplayStoreError, match=r"writer\.update"):
            recorder.finish(metadata={"success": True})


@pytest.mark.parametrize("background", [False, True])
def test_the_next_episode_has_the_fields_as_they_were_edited(background):
    with rs.create(None) as writer:
        writer.add_episode(observations=[0.0, 1.0], cost=[1.0])
        with rs.Recorder(writer, background=background) as recorder:
            writer.rename_field("cost", "price")
            with pytest.raises(ValueError, match=r"describe a state, but it adds price\."):
                recorder.reset(0.0, price=2.0)
            recorder.reset(0.0)
            with pytest.raises(ValueError, match=r"but this one lacks price and adds cost\."):
                recorder.step(None, None, 1.0, cost=2.0)
            recorder.step(None, None, 1.0, price=2.0)
        assert [episode["price"].item() for episode in writer.dataset()] == [1, 2]
