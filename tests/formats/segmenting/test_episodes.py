"""From flat rows to episodes, which all formats share."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from replaystore.formats.containers import lazy
from replaystore.formats.log import ConversionLog
from replaystore.formats.options import ReadOptions
from replaystore.formats.segmenting import successors
from replaystore.formats.segmenting.columns import Columns
from replaystore.formats.segmenting.episodes import episodes
from replaystore.formats.segmenting.names import usual_meaning
from replaystore.formats.source import SourceRows
from tests.formats.makers import column, ends, said

pytestmark = pytest.mark.usefixtures("no_other_warnings")


def flat(count, **more):
    n = np.arange(count)
    return {"observations": n * 1.0, "actions": n + 10, "rewards": n + 100.0} | more


def test_flags_and_an_unflagged_tail(convert):
    data = convert(flat(7, terminals=[0, 1, 0, 0, 1, 0, 0], timeouts=[0, 0, 0, 1, 1, 0, 0]))
    assert column(data, "observations") == [[0, 1], [2, 3], [4], [5, 6]]
    assert column(data, "rewards") == [[100, 101], [102, 103], [104], [105, 106]]
    assert ends(data) == [True, False, True, False]
    assert "no end flag, and are a truncated episode (2 rows)" in said(data, "assumed")


def test_last_observation_comes_from_next_observations(convert):
    data = convert(flat(4, next_observations=[1, 1.5, 3, 3.5], terminals=[0, 1, 0, 0], timeouts=[0, 0, 0, 1]))
    assert column(data, "observations") == [[0, 1, 1.5], [2, 3, 3.5]]


def test_a_jump_without_a_flag_is_never_stored_as_a_transition(convert):
    with pytest.warns(UserWarning, match=r"differs from the next row's.*\(1 row\)"):
        data = convert(flat(4, next_observations=[1, 1.5, 3, 3.5], terminals=[0, 0, 0, 1]))
    assert (column(data, "observations"), ends(data)) == ([[0, 1, 1.5], [2, 3, 3.5]], [False, True])


def test_time_limit_counts_from_each_episodes_start(convert):
    data = convert(flat(11, terminals=[0, 1, 0, 0, 0, 0, 0, 1, 0, 1, 0]), episode_steps=3)
    assert (data.lengths.tolist(), ends(data)) == ([2, 3, 3, 2, 1], [True, False, False, True, False])


def test_done_with_truncated_tells_both_ends(convert):
    assert ends(convert(flat(4, done=[0, 1, 0, 1], truncated=[0, 1, 0, 0]))) == [False, True]


@pytest.mark.filterwarnings("ignore:.*Episodes end only where")
def test_flags_at_a_fixed_period_are_doubted(convert):
    source = flat(9, terminals=[0, 0, 1] * 3)
    with pytest.warns(UserWarning, match="3 of 3 episodes terminate after exactly 3 steps.*--episode-steps 3"):
        assert ends(convert(source)) == [True] * 3
    assert ends(convert(source, terminals="truncated")) == ends(convert(source, episode_steps=3)) == [False] * 3
    assert ends(convert(source, terminals="terminated")) == [True] * 3


def test_flags_that_mark_success_are_doubted(convert):
    source = flat(8, terminals=[0, 0, 1, 1, 1, 1, 1, 0], timeouts=[0] * 7 + [1])
    with pytest.warns(UserWarning, match="rows in succession"):
        convert(source)
    data = convert(source, columns={"success": "terminals"})
    assert column(data, "success") == [[0, 0, 1, 1, 1, 1, 1, 0]]


@pytest.mark.parametrize(
    ("alignment", "actions", "rewards"),
    [
        ("closing-row", [[10, 11], [13]], [[1, 2], [4]]),
        ("opening-row", [[11, 12], [14]], [[2, 0], [0]]),
        ("late-rewards", [[10, 11], [13]], [[2, 0], [0]]),
    ],
)
@pytest.mark.filterwarnings("ignore:.*Episodes end only where")
def test_alignments(convert, alignment, actions, rewards):
    data = convert(flat(5, rewards=[1, 2, 0, 4, 0], terminals=[0, 0, 1, 0, 0], qpos=np.arange(5)), alignment=alignment)
    assert column(data, "observations") == column(data, "qpos") == [[0, 1, 2], [3, 4]]
    assert (column(data, "actions"), column(data, "rewards"), ends(data)) == (actions, rewards, [True, False])


@pytest.mark.filterwarnings("ignore:.*Nothing marks an episode's end")
def test_a_dropped_reward_is_a_warning(convert):
    with pytest.warns(UserWarning, match="has a reward, which was left out"):
        convert(flat(3), alignment="closing-row")


def test_late_rewards_are_noticed(convert):
    with pytest.warns(UserWarning, match="--alignment late-rewards"):
        convert(flat(9, rewards=[0, 1, 1] * 3, timeouts=[0, 0, 1] * 3))


def test_interleaved_environments(convert):
    data = convert(flat(7, env=[0, 1, 0, 1, 0, 1, 0], done=[0, 0, 1, 0, 0, 1, 0]), columns={"episode": "env"})
    assert (column(data, "observations"), ends(data)) == ([[0, 2], [4, 6], [1, 3, 5]], [True, False, True])


@pytest.mark.filterwarnings("ignore:.*shorter than the longest")
def test_ids_that_start_again(convert):
    source = flat(6, run=[0, 0, 0, 1, 1, 1], episode=[0, 0, 1, 0, 0, 1])
    with pytest.warns(UserWarning, match="ids come back"):
        convert(source)
    data = convert(source, columns={"episode": ["run", "episode"]})
    assert [episode["metadata"]["episode"] for episode in data] == [[0, 0], [0, 1], [1, 0], [1, 1]]


@pytest.mark.filterwarnings("ignore:.*Episodes without a step")
def test_observations_alone(convert):
    data = convert({"obs": np.arange(6.0), "clock": np.arange(6), "episode": [0, 0, 0, 1, 2, 2]})
    assert (data.lengths.tolist(), column(data, "clock")) == ([2, 1], [[0, 1, 2], [4, 5]])
    assert "without a step (1 episode, 1 row)" in said(data, "left_out")


def test_one_episode_with_its_last_observation(convert, refused):
    assert column(convert(flat(2, observations=[0.0, 1, 2])), "observations") == [[0, 1, 2]]
    refused(flat(2, observations=[0.0, 1, 2], done=[1, 1]), "one row more than the 2 steps")


@pytest.mark.filterwarnings(
    "ignore:.*does not have a row per step", "ignore:.*Nothing marks an episode's end", "ignore:.*other than text"
)
def test_further_keys(convert):
    more = {"infos": {"goal": np.eye(2)}, "costs": [[1], [2]], "index": [5, 6], "task": ["a", "a"], "note": ["a", "b"]}
    data = convert(flat(2, version=3, objects=[{}, {}], **more))
    assert set(data.fields) == {"observations", "actions", "rewards", "infos/goal", "costs", "note", "source_index"}
    assert (data.fields["costs"].shape, data[0]["metadata"]) == ((), {"task": "a"})
    assert "'objects'" in said(data, "left_out")
    assert "'version'" in said(data, "left_out")


@pytest.mark.filterwarnings("ignore:.*Nothing marks an episode's end")
def test_columns_choose_rename_and_drop(convert):
    source = {"a": [1, 2], "b": [[3, 4], [5, 6]], "g": {"x": [7, 8]}, "rewards": [0, 1], "junk": [0, 0]}
    data = convert(source, columns={"observations": {"both": ["a", "b"], "goal": "g"}, "junk": None})
    assert set(data.fields) == {"observations/both", "observations/goal/x", "rewards"}
    assert column(data, "observations/both") == [[[1, 3, 4], [2, 5, 6]]]
    assert data.attrs["column_names"] == {"observations/both": ["a", "b[0]", "b[1]"]}


def test_splits(convert):
    source = flat(40, timeouts=[0, 1] * 20)
    assert set(convert(source).table()["split"]) == {"train"}
    assert len(convert(source, val_fraction=0.25).split("val")) == 5
    with pytest.warns(UserWarning, match="changed nothing"):
        data = convert(source | {"split": ["valid"] * 4 + ["test"] * 36}, val_fraction=0.25)
    assert data.table()["split"].tolist() == ["val"] * 2 + ["test"] * 18


@pytest.mark.parametrize(
    ("source", "options", "match"),
    [
        (flat(3, terminals=[0, 2, 1]), {}, "must be 0 or 1.*is 2 in row 1"),
        (flat(3, rewards=[1, 2]), {}, "rewards should have one entry for each of the 3 steps"),
        (flat(3, observations=np.zeros(7)), {}, r"observations should have.*\(7,\)"),
        (flat(3, next_observations=np.zeros((3, 2))), {}, "must be the same"),
        (flat(3, next_observations=np.arange(3)), {"alignment": "closing-row"}, "has next observations"),
        (flat(3, observations=[[1], [2, 3], [4]]), {}, "must be one array"),
        (flat(3, actions=["1", "b", "3"]), {}, "actions must be numbers"),
        (flat(3, actions=[b"\xff", b"b", b"c"]), {}, "actions must be numbers"),
        (flat(0), {}, "has no episode"),
        ({"x": [1, 2]}, {}, "Nothing says which"),
        (flat(3), {"columns": {"actions": "actoins"}}, "Did you mean 'actions'"),
        (flat(3), {"columns": {"actions": 9}}, "numbered 0 to 2"),
        (flat(3), {"columns": {"actions": 1.5}}, "names, patterns or positions"),
        (flat(3), {"columns": "obs"}, "columns must be a dict"),
        (flat(3), {"terminals": "yes"}, "terminals must be one of"),
        (flat(3), {"episode_steps": 0}, "at least 1"),
        (flat(3), {"episode_step": 5}, "no option 'episode_step'"),
        (flat(3), {"format": "hdf"}, "format must be one of"),
        ([flat(3)], {}, "add_episodes"),
    ],
)
def test_refusals(refused, source, options, match):
    refused(source, match, **options)


def slowly(terminals, timeouts, limit):
    """(first row, stop, terminated) of each episode, row by row."""
    found, start = [], 0
    for row, (terminal, timeout) in enumerate(zip(terminals, timeouts, strict=True)):
        if terminal or timeout or row + 1 - start == limit or row + 1 == len(terminals):
            found.append((start, row + 1, terminal))
            start = row + 1
    return found


@settings(max_examples=150)
@given(
    st.lists(st.tuples(*[st.sampled_from([False, False, False, True])] * 2), min_size=1, max_size=30),
    st.none() | st.integers(1, 6),
    st.sampled_from([1, 24, 100, 1 << 20]),
)
def test_any_flags_in_blocks_of_any_size(flags, limit, block_bytes):
    terminals, timeouts = np.array(flags).T
    expected = slowly(terminals, timeouts, limit)
    seen = np.arange(2.0 * len(flags)).reshape(-1, 2)
    later = seen + 2
    later[[stop - 1 for _, stop, _ in expected]] *= -1
    arrays = {"obs": seen, "next_obs": later, "actions": seen[:, 0], "terminals": terminals, "timeouts": timeouts}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lazy, "BLOCK_BYTES", block_bytes)
        found = episodes(SourceRows(arrays, usual_meaning(arrays)), ReadOptions(episode_steps=limit), ConversionLog())
        for episode, (start, stop, terminated) in zip(found, expected, strict=True):
            rows = [episode["observations"][row : row + 1][0].tolist() for row in range(stop - start + 1)]
            assert rows == [*seen[start:stop].tolist(), later[stop - 1].tolist()]
            assert episode["actions"][:].tolist() == seen[start:stop, 0].tolist()
            assert episode["terminated"] == terminated


def test_a_long_episode_is_never_read_whole(convert):
    asked = []

    def frames(start, stop):
        asked.append(stop - start)
        return np.broadcast_to((np.arange(start, stop) % 256).astype(np.uint8)[:, None, None], (stop - start, 512, 512))

    data = convert({"observations": lazy.LazyArray((400, 512, 512), np.uint8, frames), "actions": np.zeros(400)})
    assert (sum(asked), max(asked) <= 128) == (400, True)
    assert data[0]["observations"][:, 5, 5].tolist() == [row % 256 for row in range(400)]


def test_comparing_with_successors_never_goes_back_in_the_source(monkeypatch):
    """A compressed member of an npz file would be read again from its start at every step back."""
    monkeypatch.setattr(lazy, "BLOCK_BYTES", 24)  # three rows
    now = np.array([0, 1, 2, 9, 10, 20, 21, 22.0])
    read = []

    def recorded(start, stop):
        read.extend(range(start, stop))
        return now[start:stop]

    columns = Columns(8, {"x": lazy.LazyArray(now.shape, now.dtype, recorded)}, {"x": now + 1})
    assert successors.jumps(columns, "x").tolist() == [3, 5]
    assert read == list(range(8))
