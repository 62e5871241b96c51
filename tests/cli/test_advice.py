"""A command's advice is a flag or a command, and the library's is Python."""

import re
import shlex

import numpy as np
import pytest
from click.testing import CliRunner

import replaystore as rs
from replaystore.cli import main


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with rs.create("a.zarr", sync=False) as writer:
        for steps in (3, 4):
            writer.add_episode(observations=np.arange(steps + 1.0), actions=np.ones(steps), rewards=np.ones(steps))
    (tmp_path / "a.csv").write_text("episode,observation,action\n0,1.5,0\n0,2.5,1\n0,3.5,1\n")
    (tmp_path / "empty").mkdir()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("convert a.csv new.zip", "replaystore copy FOLDER TARGET"),
        ("merge a.zarr new.zip", "replaystore copy FOLDER TARGET"),
        ("record CartPole-v1 new.zip", "replaystore copy FOLDER TARGET"),
        ("view a.zarr --episode 9 --save 9.rrd", "from 0 to 1"),
        ("report a.zarr --episodes 9", "from 0 to 1"),
        ("convert a.csv a.zarr", "remove what is there"),
        ("copy a.zarr a.zarr", "remove what is there"),
        ("convert a.csv new.zarr --val-fraction 1", "--val-fraction must"),
        ("info empty", "replaystore record"),
    ],
)
def test_a_refusal_gives_no_python(line, expected):
    result = CliRunner().invoke(main, shlex.split(line))
    assert result.exit_code == 1 and expected in result.stderr
    assert not re.search(r"\b(rs|data)\.\w|\w=", result.stderr)


def test_the_advice_for_a_zip_works_and_python_keeps_its_own():
    for line in ("convert a.csv folder", "copy folder new.zip"):
        assert CliRunner().invoke(main, line.split()).exit_code == 0
    assert len(rs.open("new.zip")) == 1
    with pytest.raises(ValueError, match=r"data\.save"):
        rs.create("other.zip")
