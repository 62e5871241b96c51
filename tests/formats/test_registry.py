"""A new format needs its three functions and one entry in the registry, and nothing else."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

import replaystore as rs
from replaystore.cli import main
from replaystore.formats.builtin.shared.writing import export_episodes
from replaystore.formats.registry import Format
from replaystore.formats.source import SourceDataset, SourceRows


# The toy format is JSON, which is refused unless a format claims it.
def detect(probe):
    return probe.start.startswith(b'{"toy"')


def read(path, options, log):
    def read_part(options, log):
        for episode in json.loads(path.read_text())["toy"]:
            arrays = {key: np.array(values) for key, values in episode.items()}
            log.read(rows=len(arrays["u"]))
            yield SourceRows(arrays, {"observations": "x", "actions": "u"}, ends=[len(arrays["u"])])

    return SourceDataset([read_part])


def write(data, target, log):
    fields = [episode.fields for episode in export_episodes(data, log)]
    episodes = [{"x": arrays["observations"].tolist(), "u": arrays["actions"].tolist()} for arrays in fields]
    target.path.write_text(json.dumps({"toy": episodes}))


TOY = Format("toy", detect, read, write, suffixes=(".toy",))
TEXT = json.dumps({"toy": [{"x": [0.5, 1.5, 2.5], "u": [1, 0]}, {"x": [7.5, 8.5], "u": [1]}]})


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "download").mkdir()
    path = tmp_path / "download" / "runs"
    path.write_text(TEXT)
    return path


def run(line):
    return CliRunner().invoke(main, line.split(), catch_exceptions=False)


def test_a_new_format_in_python(source, register, convert, refused, tmp_path):
    refused(source, "is JSON")
    register(TOY)
    for given in (source, source.parent):
        data = convert(given)
        assert (data.attrs["source"]["format"], data.lengths.tolist()) == ("toy", [2, 1])
    result = rs.export(data, "again.toy")
    assert (result.format, result.episodes, result.steps) == ("toy", 2, 3)
    assert (tmp_path / "again.toy").read_text() == TEXT
    refused(source, "must be one of.*'toy'", format="other")
    with pytest.raises(rs.ReplayStoreError, match=r"Give one: .*toy"):
        rs.export(data, "no-ending")


def test_a_new_format_on_the_command_line(source, register, tmp_path):
    assert run("convert download/runs a.zarr --format toy").exit_code == 2
    register(TOY)
    assert "2 episodes, 3 steps from toy" in run("convert download/runs a.zarr").output
    assert run("convert download/runs b.zarr --format toy").exit_code == 0
    assert run("export a.zarr again --format toy").exit_code == 0
    assert (tmp_path / "again").read_text() == TEXT
    assert "toy" in run("convert --help").output
    assert "toy" in run("export --help").output


def test_a_format_without_a_writer_is_not_offered_for_export(source, register, convert):
    register(Format("toy", detect, read))
    assert "toy" not in run("export --help").output
    with pytest.raises(rs.ReplayStoreError, match="not 'toy'"):
        rs.export(convert(source), "again", format="toy")
