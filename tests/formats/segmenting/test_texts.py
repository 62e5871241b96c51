"""Text that changes within an episode, the instruction and the frame rate."""

import json

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import replaystore as rs
from tests.formats import makers
from tests.formats.makers import column, features_dict, said, tensor

pytestmark = pytest.mark.usefixtures("no_other_warnings")
N = np.arange(6)
FLAT = {"observations": N * 1.0, "actions": N, "timeouts": N % 3 == 2}
WORDS = ["go", "go", "go", "lift", "lift", "löse"]


def metadata(data, key):
    return [entry.get(key) for entry in data.table()["metadata"]]


@pytest.mark.parametrize("container", ["dict", "npz", "hdf5", "frame", "csv", "parquet"])
def test_text_that_changes_in_a_later_episode(tmp_path, convert, container):
    arrays = FLAT | {"instruction": np.array(WORDS), "robot": np.array(["arm"] * 6)}
    source = tmp_path / f"a.{container}"
    if container == "npz":
        makers.npz(source, **arrays)
    elif container == "hdf5":
        makers.hdf5(source, FLAT | {key: arrays[key].tolist() for key in ("instruction", "robot")})
    elif container in ("csv", "parquet"):
        getattr(pd.DataFrame(arrays), f"to_{container}")(source, index=False)
    else:
        source = arrays if container == "dict" else pd.DataFrame(arrays)
    data = convert(source)
    assert set(data.fields) == {"observations", "actions", "instruction"}
    assert column(data, "instruction") == [WORDS[:3], WORDS[3:]]
    assert metadata(data, "instruction") == ["go", None]
    assert (metadata(data, "task"), metadata(data, "robot")) == (["go", "lift"], ["arm", "arm"])
    assert data.attrs["source"]["keys"] == {"read": 5, "stored": 5, "left_out": 0}


def test_constant_text_is_a_field_only_if_asked_for(convert):
    arrays = FLAT | {"note": ["a", "", "", "b", "b", "b"]}
    assert "note" not in convert(arrays).fields
    assert column(convert(arrays, columns={"said": "note"}), "said") == [["a", "", ""], ["b"] * 3]
    assert "note" not in convert(FLAT | {"note": WORDS}, columns={"note": None}).fields


def test_a_word_among_numbers_is_no_text_field(tmp_path, refused):
    (tmp_path / "a.csv").write_text("obs,action,speed\n1,1,0.5\n2,2,oops\n3,3,0.7\n")
    refused(tmp_path / "a.csv", "must be numbers.*line 3", columns={"speed": "speed"})


@pytest.mark.parametrize("key", ["valid", "Speed", "a//b", "speed/x"])
def test_names_that_a_field_cannot_have(convert, key):
    data = convert(pd.DataFrame(FLAT | {key: WORDS, "v": N}), columns={"speed": "v"})
    [name] = data.fields.keys() - {*FLAT, "speed"}
    assert column(data, name) == [WORDS[:3], WORDS[3:]]


@pytest.mark.parametrize("has_successor", [True, False])
def test_observed_text_keeps_the_last_observation(convert, has_successor):
    arrays = {"obs": {"x": N, "sign": WORDS}, "next_obs": {"x": N + 1}, "actions": N, "timeouts": FLAT["timeouts"]}
    if has_successor:
        arrays["next_obs"]["sign"] = ["go", "go", "stop", "lift", "löse", "end"]
    data = convert(arrays)
    assert column(data, "observations/x") == [[0, 1, 2, 3], [3, 4, 5, 6]]
    last = ["stop", "end"] if has_successor else ["", ""]
    assert column(data, "observations/sign") == [[*WORDS[:3], last[0]], [*WORDS[3:], last[1]]]


@pytest.mark.parametrize("dtype", ["U", "S", "O", "T"])
def test_observations_and_actions_that_are_only_text(convert, dtype):
    seen, later = np.array([[*"abcxyz"], [*"bcdyzz"]], dtype)
    said = np.array(["go"] * 6, dtype)
    data = convert(FLAT | {"observations": seen, "next_observations": later, "actions": said})
    assert column(data, "observations") == [[*"abcd"], [*"xyzz"]]
    assert column(data, "actions") == [["go"] * 3] * 2
    data = convert(FLAT | {"observations": {"mission": said}})
    assert (column(data, "observations/mission"), metadata(data, "task")) == ([["go"] * 3] * 2, ["go"] * 2)


@pytest.mark.parametrize("name", ["a.hdf5", "a.npz", "a.parquet", "a.csv", "minari-v0"])
def test_a_text_game_comes_back_from_an_export(tmp_path, convert, name):
    seen = [["a hall", "", "a cave"], ["a hall", "a well"]]
    said = [["north", ""], ["down"]]
    with rs.create(None) as writer:
        for observations, actions in zip(seen, said, strict=True):
            writer.add_episode(observations=observations, actions=actions, rewards=np.ones(len(actions)))
        rs.export(writer.dataset(), tmp_path / name, format=None if "." in name else "minari")
    data = convert(tmp_path / name)
    assert (column(data, "observations"), column(data, "actions")) == (seen, said)


def test_a_row_without_a_word_for_its_action_closes_the_episode(tmp_path, convert):
    (tmp_path / "a.csv").write_text("episode,obs,action\n0,hall,north\n0,cave,\n1,hall,down\n1,well,\n")
    data = convert(tmp_path / "a.csv")
    assert column(data, "observations") == [["hall", "cave"], ["hall", "well"]]
    assert column(data, "actions") == [["north"], ["down"]]


def test_text_follows_the_alignment(convert):
    arrays = FLAT | {"actions": {"move": N, "say": ["", "a", "b", "", "c", "d"]}, "phase": WORDS}
    data = convert(arrays, alignment="opening-row")
    assert column(data, "actions/say") == [["a", "b"], ["c", "d"]]
    assert column(data, "phase") == [WORDS[:3], WORDS[3:]]


def test_cells_that_are_no_text(convert):
    cells = np.array(["a", "b", "b", b"\0\1", "c", "c"], object)
    with pytest.warns(UserWarning, match=r"not text.*\(1 cell\)"):
        assert column(convert(FLAT | {"note": cells}), "note") == [["a", "b", "b"], ["", "c", "c"]]


@pytest.mark.filterwarnings("ignore:.*where it ends nothing")
def test_lerobot_tasks(tmp_path, convert):
    folder = makers.lerobot(tmp_path / "robot", "v2.1")
    assert "task" not in convert(folder).fields
    table = folder / "data/chunk-000/episode_000001.parquet"
    pq.write_table(pa.table(pq.read_table(table).to_pydict() | {"task_index": [1, 1, 0, 0, 1]}), table)
    data = convert(folder)
    assert column(data, "task") == [["push"] * 3, ["pull", "pull", "push", "push", "pull"], ["push"] * 4]
    assert column(data, "task_index")[1] == [1, 1, 0, 0, 1]
    assert data[1]["metadata"] == {"episode": 1, "task": "pull", "tasks": {"0": "push", "1": "pull"}}


def test_rlds_instructions(tmp_path, convert):
    seen = features_dict(x=tensor("int64"), natural_language_instruction={"text": {}})
    steps = {"observation": seen, "action": tensor("int64"), "is_last": tensor("bool")}
    episode = {"observation/x": [1, 2, 3], "action": [1, 1, 0], "is_last": [0, 0, 1]}
    episodes = [
        {f"steps/{key}": value for key, value in (episode | {"observation/natural_language_instruction": text}).items()}
        for text in ([b"go"] * 3, [b"go", b"lift", b"rest"])
    ]
    data = convert(makers.rlds(tmp_path / "toy", steps, {"train": [episodes]}))
    assert column(data, "observations/natural_language_instruction") == [["go"] * 3, ["go", "lift", "rest"]]
    assert metadata(data, "task") == ["go", "go"]


def test_facts_in_attributes_and_single_values(tmp_path, convert):
    attributes = {"/": {"language_instruction": "go", "fps": 50.0}}
    from_hdf5 = convert(makers.hdf5(tmp_path / "a.hdf5", FLAT, attributes))
    from_npz = convert(makers.npz(tmp_path / "a.npz", **FLAT, prompt="go", frame_rate=50))
    details = {"env_args": json.dumps({"env_kwargs": {"control_freq": 50}})}
    details["problem_info"] = json.dumps({"language_instruction": "go"})
    demos = {f"data/demo_{number}/{key}": N for number in range(2) for key in ("actions", "states")}
    from_demos = convert(makers.hdf5(tmp_path / "b.hdf5", demos, {"data": details}))
    for data in (from_hdf5, from_npz, from_demos):
        assert (metadata(data, "task"), data.attrs["fps"]) == (["go", "go"], 50)
    assert metadata(from_npz, "prompt") == metadata(from_hdf5, "language_instruction") == ["go", "go"]
    assert "fps" not in convert(FLAT).attrs


def test_files_that_differ_in_their_frame_rate(tmp_path, convert):
    (tmp_path / "logs").mkdir()
    for rate in (10, 20):
        with h5py.File(makers.hdf5(tmp_path / f"logs/{rate}.hdf5", FLAT), "a") as file:
            file.attrs["fps"] = rate
    with pytest.warns(UserWarning, match="different frame rates, from 10 to 20"):
        data = convert(tmp_path / "logs")
    assert ("fps" in data.attrs, metadata(data, "fps")) == (False, [10, 10, 20, 20])
    assert not said(data, "left_out")
