"""A new format needs its three functions and one entry in the registry, and nothing else."""

import json
import pickle
from functools import partial

import numpy as np
import pytest
from click.testing import CliRunner

import replaystore as rs
from replaystore.cli import main
from replaystore.formats.builtin.shared.writing import export_episodes, log_lost_labels
from replaystore.formats.containers import lazy
from replaystore.formats.log import ConversionLog, listed
from replaystore.formats.options import ReadOptions
from replaystore.formats.registry import Format
from replaystore.formats.source import SourceDataset, SourceRows


# The toy format is JSON, which is read as a table unless a format claims it.
def detect(probe):
    return probe.start.startswith(b'{"toy"')


def read(path, options, log):
    # A part may run in another process, so it is a partial of a top-level function, and not a closure.
    return SourceDataset([partial(read_part, path)])


def read_part(path, options, log):
    document = json.loads(path.read_text())
    log.read(rows=document["steps"])  # the file's own count, so that a row which is lost below is noticed
    for episode in document["toy"]:
        arrays = {key: np.array(values) for key, values in episode.items()}
        yield SourceRows(arrays, {"observations": "x", "actions": "u"}, ends=[len(arrays["u"])])


def write(data, target, log):
    keys = {"observations": "x", "actions": "u"}
    log_lost_labels(data, log)
    if others := [path for path in data.fields if path not in keys]:
        log.left_out(f"The fields {listed(others)}")
    episodes = []
    for episode in export_episodes(data, log):
        if episode.terminated:
            log.left_out("That an episode terminated", episodes=1)
        # A large field is a lazy array, which `[:]` reads.
        episodes.append({key: episode.fields[path][:].tolist() for path, key in keys.items()})
    target.path.write_text(json.dumps({"toy": episodes, "steps": log.total_steps}))


TOY = Format("toy", detect, read, write, suffixes=(".toy",))
TEXT = json.dumps({"toy": [{"x": [0.5, 1.5, 2.5], "u": [1, 0]}, {"x": [7.5, 8.5], "u": [1]}], "steps": 3})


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
    refused(source, "Nothing says which")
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


def test_a_part_can_be_sent_to_another_process(source):
    [part] = pickle.loads(pickle.dumps(read(source, ReadOptions(), ConversionLog()).parts))
    assert [rows.ends for rows in part(ReadOptions(), ConversionLog())] == [[2], [1]]


def test_rows_that_the_source_declares_but_lacks_are_noticed(source, register, refused):
    register(TOY)
    source.write_text(TEXT.replace('"steps": 3', '"steps": 4'))
    refused(source, "4 rows were read, but 3 stored")


def test_the_writer_reads_lazy_fields_and_names_what_it_leaves_out(register, tmp_path, monkeypatch):
    register(TOY)
    with rs.create(None) as writer:
        writer.add_episode(observations=[0.5, 1.5], actions=[1], rewards=[2.0], terminated=True, metadata={"seed": 1})
        data = writer.dataset()
    monkeypatch.setattr(lazy, "BLOCK_BYTES", 1)
    result = rs.export(data, tmp_path / "a.toy")
    assert json.loads((tmp_path / "a.toy").read_text()) == {"toy": [{"x": [0.5, 1.5], "u": [1]}], "steps": 1}
    assert result.left_out[-3:] == [
        "The episodes' metadata: 'seed'.",
        "The fields 'rewards'.",
        "That an episode terminated (1 episode).",
    ]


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
