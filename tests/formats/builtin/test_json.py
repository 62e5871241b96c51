"""JSON Lines and JSON documents."""

import base64
import json
import pickle

import numpy as np
import pandas as pd
import pytest

from replaystore.formats.containers import arrow, json_lines
from tests.formats.makers import column, ends

pytestmark = pytest.mark.usefixtures("no_other_warnings")
OBS = [[[0, 0.1], [1, 1.1], [2, 2.1]], [[5, 5.1], [6, 6.1], [7, 7.1], [8, 8.1]]]
ACTIONS = [[0, 1], [1, 0, 1]]
EPISODES = [
    [{"obs": obs[t], "new_obs": obs[t + 1], "actions": action, "rewards": t} for t, action in enumerate(actions)]
    for obs, actions in zip(OBS, ACTIONS, strict=True)
]
STEPS = [
    step | {"eps_id": 2**63 + n, "terminateds": (n, t) == (0, 1), "truncateds": (n, t) == (1, 2), "infos": {}}
    for n, steps in enumerate(EPISODES)
    for t, step in enumerate(steps)
]
WHOLE = [
    {"obs": OBS[n], "actions": ACTIONS[n], "rewards": list(range(n + 2)), "terminated": not n, "truncated": bool(n)}
    for n in range(2)
]


def lines(path, values):
    path.write_text("".join(json.dumps(value) + "\n" for value in values))
    return path


def batch(steps):
    return {"type": "SampleBatch"} | {key: [step[key] for step in steps] for key in steps[0]}


LAYOUTS = {
    "steps": STEPS,
    "array": [STEPS],
    "batches": [batch(STEPS[:1]), batch(STEPS[1:3]), batch(STEPS[3:])],
    "one policy": [{"type": "MultiAgentBatch", "policy_batches": {"p": {k: [s[k] for s in STEPS] for k in STEPS[0]}}}],
    "episodes": WHOLE,
    "document": [{"env": "Walk", "episodes": WHOLE}],
    "numbered": [{f"episode_{n}": episode for n, episode in enumerate(WHOLE)}],
    "lists of steps": [{"steps": steps, "terminated": not n, "truncated": bool(n)} for n, steps in enumerate(EPISODES)],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_episodes(tmp_path, convert, layout):
    paths = [lines(tmp_path / "a.json", LAYOUTS[layout])]
    if len(LAYOUTS[layout]) == 1:
        paths.append(tmp_path / "indented.json")
        paths[1].write_text(json.dumps(*LAYOUTS[layout], indent=1))
    for data in map(convert, paths):
        assert (column(data, "observations"), column(data, "actions")) == (OBS, ACTIONS)
        assert (column(data, "rewards"), ends(data)) == ([[0, 1], [0, 1, 2]], [True, False])
        assert data[1]["metadata"].get("env") == ("Walk" if layout == "document" else None)


def test_episodes_run_across_files_that_are_spooled(tmp_path, convert, monkeypatch):
    monkeypatch.setattr(arrow, "MEMORY_BYTES", 200)
    monkeypatch.setattr(json_lines, "_BATCH_ROWS", 1)
    (folder := tmp_path / "out").mkdir()
    (folder / "params.json").write_text("{}")
    lines(folder / "output-2.json", STEPS[:3])
    lines(folder / "output-10.json", [STEPS[3], STEPS[4] | {"rewards": 0.5}])
    data = convert(folder)
    assert (column(data, "observations"), column(data, "rewards")) == (OBS, [[0, 1], [0, 1, 0.5]])
    assert data[1]["metadata"]["episode"] == 2**63 + 1


def test_lists_that_may_be_agents_are_a_warning(tmp_path, convert):
    path = lines(tmp_path / "a.jsonl", [{"obs": [[n], [-n]], "act": [[1], [2]]} for n in range(3)])
    with pytest.warns(UserWarning, match="--axes steps"):
        assert convert(path).lengths.tolist() == [2, 2, 2]
    assert convert(path, axes="steps").fields["observations"].shape == (2, 1)


def test_nested_keys_a_header_and_a_line_that_is_cut(tmp_path, convert, refused):
    path = lines(tmp_path / "a.jsonl", [{"robot": "arm"}, *({"s": {"q": [n, n]}, "u": n} for n in range(3))])
    refused(path, "Nothing says which.*\n.*'s/q'")
    path.write_text(path.read_text()[:-5])
    columns = {"observations": "s", "actions": "u"}
    refused(path, "Line 4 .*--partial", columns=columns)
    with pytest.warns(UserWarning, match="such as a header|incomplete last line"):
        data = convert(path, columns=columns, partial=True)
    assert data[0]["observations"]["q"].tolist() == [[0, 0], [1, 1]]
    refused(lines(path, [{"obs": 1, "act": 1}, {"obs": 2, "act": "left"}, {"obs": 3, "act": 2}]), "must be numbers")


@pytest.mark.parametrize("start", [b"", b"\x04\x22\x4d\x18"])  # without LZ4, and with it
def test_packed_pickles_are_refused_by_name(tmp_path, convert, refused, start):
    packed = base64.b64encode(start + pickle.dumps(np.zeros(4))).decode()
    steps = [step | {"obs": packed} for step in STEPS]
    pd.DataFrame(steps).drop(columns="infos").to_parquet(tmp_path / "a.parquet")
    batches = lines(tmp_path / "b.json", [batch(STEPS) | {"obs": packed}])
    for path in (lines(tmp_path / "a.json", steps), tmp_path / "a.parquet", batches):
        refused(path, "'obs' are pickles that RLlib packed")
    lines(batches, [batch(STEPS) | {"infos": packed}])
    refused(batches, "--column infos=$")
    assert column(convert(batches, columns={"infos": ""}), "actions") == ACTIONS
