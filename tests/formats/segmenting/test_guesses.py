"""A guess that may change the data's meaning is a warning, and its advice settles it. A clean source is quiet."""

import io
import json
import re
import shlex

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from PIL import Image

from replaystore.cli import main
from tests.formats import makers
from tests.formats.makers import column, ends, said

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def flat(count=6, **more):
    n = np.arange(count)
    return {"obs": n * 1.0, "act": n + 10, "rew": n + 100.0} | more


CLEAN = {"terminated": [0, 1, 0, 0, 0, 0], "truncated": [0, 0, 0, 0, 0, 1]}
WAYPOINTS = {"waypoint": np.zeros(6), "next_waypoint": np.arange(100.0, 106)}


def command(source, store, flags=""):
    return CliRunner().invoke(main, ["convert", str(source), str(store), "--json", *shlex.split(flags)])


@pytest.mark.parametrize(
    ("more", "warning", "flags"),
    [
        ({}, "all the rows are one episode", "--terminals truncated"),
        ({"terminals": [0, 1, 0, 0, 0, 1]}, "Episodes end only where", "--terminals terminated"),
        ({"episode": [0, 0, 1, 1, 1, 1]}, "does not say why they end", "--terminals truncated"),
        ({"done": [0, 0, 1, 0, 0, 1]}, "looks like a time limit", "--episode-steps 3"),
        (CLEAN | {"gains": [1, 2]}, "'gains', which does not have a row per step", "--column gains="),
        (CLEAN | {"a note": [b"\0\1"] * 6}, "other than text", "--column 'a note='"),
        (CLEAN | {"next_obs": np.full(6, 9.0)}, "next observation differs", "--column next_observations="),
        (CLEAN | {"split": list("aaabbb")}, "'split' changes within episodes", "--column split="),
    ],
)
def test_a_warning_names_the_flag_that_settles_it(tmp_path, convert, more, warning, flags):
    path = makers.npz(tmp_path / "log.npz", **flat(**more))
    with pytest.warns(UserWarning, match=f"{warning}.*{flags}"):
        convert(path)
    assert json.loads(command(path, tmp_path / "settled.zarr", flags).output)["warnings"] == []


def test_columns_of_a_table_that_are_not_mapped(convert):
    frame = pd.DataFrame(flat(**CLEAN, step=[0, 1, 0, 1, 2, 3], cost_a=1.0, cost_b=2.0))
    with pytest.warns(UserWarning, match="Left out: 'cost_a', 'cost_b'"):
        convert(frame)
    assert convert(frame, columns={"cost_*": None}).attrs["source"]["keys"] == {"read": 8, "stored": 5, "left_out": 3}


@pytest.mark.parametrize("options", [{}, {"alignment": "opening-row"}])
def test_a_name_alone_makes_no_successor(convert, options):
    data = convert(flat(**WAYPOINTS), terminals="truncated", **options)
    assert column(data, "waypoint") == [[0] * 6]
    assert column(data, "next_waypoint") == [list(range(100, 106))]


def test_a_true_successor_is_the_last_row(convert):
    data = convert(flat(**CLEAN, next_obs=[1, 1.5, 3, 4, 5, 6], goal=np.arange(6), next_goal=[1, 9, 3, 4, 5, 8]))
    assert column(data, "goal") == [[0, 1, 9], [2, 3, 4, 5, 8]]
    assert "next_goal" not in data.fields


def test_episodes_of_one_step_confirm_no_successor(tmp_path, convert):
    source = flat(next_obs=np.full(6, 9.0), truncated=[1] * 6, **WAYPOINTS)
    with pytest.warns(UserWarning, match=r"'next_waypoint' is 'waypoint' one step later.*\(6 episodes\)") as caught:
        assert column(convert(source), "waypoint") == [[0, 100 + n] for n in range(6)]
    assert "--column next_waypoint=next_waypoint keeps" in str(caught[0].message)
    data = convert(source, columns={"next_waypoint": "next_waypoint"})
    assert column(data, "waypoint") == [[0]] * 6
    assert column(data, "next_waypoint") == [[100 + n] for n in range(6)]

    path = makers.replay_buffer(tmp_path / "b.zarr", {"action": np.zeros(6), **WAYPOINTS}, [1, 2, 3, 4, 5, 6])
    with pytest.warns(UserWarning, match="--column observations/next_waypoint=next_waypoint keeps"):
        convert(path)
    data = convert(path, columns={"observations/next_waypoint": "next_waypoint"})
    assert column(data, "observations/next_waypoint") == [[100 + n] for n in range(6)]


def test_one_file_decides_a_successor_for_all(tmp_path, convert):
    makers.npz(tmp_path / "runs/0.npz", **flat(waypoint=np.zeros(6), next_waypoint=np.zeros(6)))
    makers.npz(tmp_path / "runs/1.npz", **flat(**WAYPOINTS))
    assert column(convert(tmp_path / "runs"), "next_waypoint") == [[0] * 6, list(range(100, 106))]


def test_successors_among_free_keys(tmp_path, convert):
    data = convert(makers.replay_buffer(tmp_path / "b.zarr", {"action": np.zeros(6), **WAYPOINTS}, [6]))
    assert column(data, "observations/waypoint") == [[0] * 6]
    assert column(data, "observations/next_waypoint") == [list(range(100, 106))]


def test_a_jump_in_large_coordinates(convert):
    seen = 5e6 + np.array([0, 0.1, 2, 2.1])
    with pytest.warns(UserWarning, match="next observation differs"):
        assert convert(flat(4, obs=seen, next_obs=seen + 0.1)).lengths.tolist() == [2, 2]


def test_next_pictures_are_checked_too(convert):
    frames = np.zeros((6, 8, 8), np.uint8)
    source = flat(obs={"x": np.arange(6), "eye": frames}, next_obs={"x": np.arange(1, 7), "eye": frames + 1})
    with pytest.warns(UserWarning, match=r"'next_obs/eye' differs.*\(5 rows\)"):
        convert(source)


def test_a_blank_next_observation_is_no_observation(convert):
    later = pd.array([1, None, 3, 4, 5, None], "Int64")
    data = convert(pd.DataFrame(flat(**CLEAN, obs=np.arange(6), next_obs=later)))
    assert column(data, "observations") == [[0, 1], [2, 3, 4, 5]]


@pytest.mark.parametrize("key", ["done", "terminated", "truncated", "is_first"])
@pytest.mark.parametrize("dtype", ["Int64", "boolean", "float64"])
def test_a_blank_flag_is_false_with_a_warning(tmp_path, convert, key, dtype):
    flags = pd.Series([1, None, 0, 1, None, 0] if key == "is_first" else [0, None, 1, None, 0, 1]).astype(dtype)
    frame = pd.DataFrame(flat(**{key: flags}))
    frame.to_csv(tmp_path / "log.csv", index=False)
    for source in (frame, tmp_path / "log.csv", flat(**{key: flags.to_numpy(float, na_value=np.nan)})):
        with pytest.warns(UserWarning, match=rf"A blank or NaN in '{key}' means false \(2 rows\)"):
            assert convert(source, terminals="terminated").lengths.tolist() == [3, 3]


@pytest.mark.parametrize("rows", ["1,5,1,1\n2,,,", "1,,,\n2,5,1,1", "1,5,,\n2,,1,1"])
def test_the_extra_row_of_an_episode_needs_no_flag(convert, rows):
    frame = pd.read_csv(io.StringIO(f"obs,action,reward,done\n{rows}\n{rows}"))
    assert ends(convert(frame)) == [True, True]


def in_files(folder, source, stops, suffix="csv"):
    folder.mkdir()
    frame = pd.DataFrame(source)
    for number, (start, stop) in enumerate(zip([0, *stops], stops, strict=False)):
        if suffix == "csv":
            frame[start:stop].to_csv(folder / f"{number}.csv", index=False)
        else:
            makers.npz(folder / f"{number}.npz", **frame[start:stop].to_dict("list"))
    return folder


@pytest.mark.parametrize(
    ("more", "lengths"),
    [
        ({"episode": [7, 7, 8, 8, 8, 9]}, [2, 3, 1]),
        ({"episode": [0] * 6}, [3, 3]),
        ({"episode": [0, 0, 1, 0, 0, 1]}, [2, 1, 2, 1]),
        ({"episode": [0] * 6, "step": range(6)}, [6]),
        ({"episode": [0] * 6, "next_obs": np.arange(1.0, 7)}, [6]),
        ({"episode": [7, 7, 8, 8, 8, 9], "step": [0, 1, 0, 0, 1, 0]}, [2, 1, 2, 1]),
    ],
)
def test_episodes_run_across_files_where_ids_say_so(tmp_path, convert, more, lengths):
    data = convert(in_files(tmp_path / "log", flat(**more), [3, 6]), terminals="truncated")
    assert data.lengths.tolist() == lengths
    assert data[0]["metadata"]["file"] == "0.csv"


@pytest.mark.parametrize(
    ("more", "suffix"),
    [
        (CLEAN, "csv"),
        (CLEAN, "npz"),
        ({"next_obs": np.arange(1.0, 7)}, "csv"),
        ({"episode": [7, 7, 8, 8, 8, 9]}, "npz"),
    ],
)
def test_a_cut_at_a_files_end_is_a_warning(tmp_path, convert, more, suffix):
    with pytest.warns(UserWarning, match="A file's end cuts an episode"):
        convert(in_files(tmp_path / "log", flat(**more), [3, 6], suffix), terminals="truncated")


def test_files_that_are_not_read_are_named(tmp_path, convert):
    folder = in_files(tmp_path / "log", flat(), [3, 6])
    in_files(folder / "more", flat(), [6])
    with pytest.warns(UserWarning, match="other data files.*'more/0.csv'"):
        convert(folder)


def numbered(*stems):
    return {f"{stem}_{n}": np.full((10, 7), n, np.float32) for stem in stems for n in range(5)}


def test_numbered_keys_are_episodes(tmp_path, convert):
    path = makers.hdf5(tmp_path / "runs.h5", numbered("states", "actions"))
    with pytest.warns(UserWarning, match=r"is an episode \(5 episodes\)"):
        data = convert(path)
    assert [episode["observations"].tolist() for episode in data] == [[[n] * 7] * 10 for n in range(5)]
    with pytest.warns(UserWarning, match="features of the same steps.*'states'"):
        data = convert(path, columns={"observations": "states_*", "actions": "actions_*"})
    assert data.fields["observations"].shape == (35,)


def test_numbered_groups_are_episodes(tmp_path, convert):
    arrays = {f"traj_{n}/{key}": np.arange(n + rows) for n in (2, 10) for key, rows in (("obs", 1), ("actions", 0))}
    data = convert(makers.hdf5(tmp_path / "runs.h5", arrays))
    assert column(data, "observations") == [list(range(3)), list(range(11))]


@pytest.mark.parametrize(
    ("arrays", "episodes", "width"),
    [
        (numbered("x", "u"), 5, 7),
        (numbered("x", "u") | {"time": np.arange(10.0)}, 5, 7),
        ({f"{stem}_{n}": np.zeros(10) for stem in "xu" for n in range(3)}, 1, 3),
        (numbered("x", "u") | {"reward": np.zeros(10)}, 1, 35),
    ],
)
def test_the_command_in_a_refusal_reads_right(tmp_path, arrays, episodes, width):
    path = makers.hdf5(tmp_path / "runs.h5", arrays)
    [flags] = re.findall(r"replaystore convert \S+ \S+ (.*)", command(path, tmp_path / "runs.zarr").output)
    flags = flags.replace("observations=NAME,NAME", "observations=x").replace("actions=NAME,NAME", "actions=u")
    summary = json.loads(command(path, tmp_path / "runs.zarr", flags).output)
    assert (summary["episodes"], summary["fields"]["observations"]["shape"]) == (episodes, [width])


def test_padded_jpeg_bytes_are_no_vector(tmp_path, convert):
    file = io.BytesIO()
    Image.new("RGB", (16, 16), (250, 120, 10)).save(file, "JPEG")
    padded = np.tile(np.frombuffer(file.getvalue() + bytes(20), np.uint8), (4, 1))
    arrays = {"observations/qpos": np.zeros((4, 2)), "observations/images/top": padded, "action": np.zeros((4, 2))}
    path = makers.hdf5(tmp_path / "episode_0.hdf5", arrays)
    frames = convert(path)[0]["observations"]["images"]["top"]
    np.testing.assert_allclose(frames, np.broadcast_to([250, 120, 10], (4, 16, 16, 3)), atol=3)
    aloha = makers.hdf5(tmp_path / "episode_1.hdf5", arrays | {"compress_len": np.full((1, 4), file.tell())})
    with pytest.warns(UserWarning, match="cv2.imdecode"):
        np.testing.assert_equal(convert(aloha)[0]["observations"]["images"]["top"], frames[..., ::-1])
    np.testing.assert_equal(convert(arrays)[0]["observations"]["images"]["top"], frames)
    assert (
        set(convert(arrays, videos=False).fields)
        == set(convert(aloha, videos=False).fields)
        == {"observations/qpos", "actions"}
    )


def test_no_videos_leaves_out_every_kind_of_frame(convert):
    frames = {"grey": ((84, 84), "uint8"), "stack": ((2, 32, 32, 3), "uint8"), "depth": ((48, 64), "float32")}
    others = {"points": ((256, 3), "float32"), "tokens": ((32, 512), "float32"), "ram": ((128,), "uint8")}
    seen = {key: np.zeros((2, *shape), dtype) for key, (shape, dtype) in (frames | others).items()}
    data = convert({"obs": seen, "act": np.zeros((2, 32, 32))}, videos=False)
    assert set(data.fields) == {"actions", *(f"observations/{key}" for key in others)}


@pytest.mark.parametrize("style", ["%Y-%m-%d %H:%M:%S", "%d/%m/%Y", "%m/%d/%Y %I:%M %p", "%d %b %Y", "%H:%M:%S", None])
def test_dates_that_go_backwards(convert, style):
    dates = pd.date_range("2024-01-29 20:00", periods=8, freq="25h")
    frame = pd.DataFrame({"when": dates.strftime(style) if style else dates, "obs": np.arange(8.0)})
    convert(frame, columns={"when": None})
    with pytest.warns(UserWarning, match="'when' goes backwards"):
        convert(frame[::-1], columns={"when": None})


def test_integers_are_not_rounded_beside_floats(refused):
    source = {"stamp": [2**53 + 1, 0], "x": [0.5, 1.5]}
    refused(source, "9007199254740993 cannot be stored exactly", columns={"observations": ["stamp", "x"]})


def test_layouts_that_are_only_guessed_from_names(tmp_path, convert):
    path = makers.npz(tmp_path / "a.npz", observations=np.arange(4.0), actions=np.ones(4), terminals=[0, 1, 0, 1])
    with pytest.warns(UserWarning, match="As in OGBench"):
        convert(path)
    assert convert(path, alignment="closing-row").lengths.tolist() == [1, 1]
    path = makers.npz(
        tmp_path / "b.npz", image=np.arange(3.0), action=np.ones(3), reward=np.ones(3), discount=[1, 1, 0]
    )
    with pytest.warns(UserWarning, match="As in Dreamer.*--alignment steps"):
        convert(path)
    data = convert(path, alignment="steps")
    assert (column(data, "rewards"), ends(data)) == ([[1, 1, 1]], [True])


def test_a_termination_without_done_is_named(convert):
    with pytest.warns(UserWarning, match="'terminated' before an episode's last row"):
        data = convert(flat(terminated=[0, 1, 0, 0, 0, 0], done=[0, 0, 0, 0, 0, 1]))
    assert "(1 flag)" in said(data, "left_out")
