"""Times from a date and a time of day, times from a frame rate, and the `--max-gap` that the gap warning advises."""

import re
import shlex

import numpy as np
import openpyxl
import pandas as pd
import pytest
import scipy.io
from click.testing import CliRunner

import replaystore as rs
from replaystore.cli import main
from tests.formats.makers import column

pytestmark = pytest.mark.usefixtures("no_other_warnings")
STAMPS = pd.Timestamp("2024-03-13 23:59:30") + pd.to_timedelta([0, 10, 20, 30, 40, 3600, 3610, 3620], unit="s")
SECONDS = [stamp.timestamp() for stamp in STAMPS]


def dated(dates=STAMPS.date, times=STAMPS.time):
    return pd.DataFrame({"Date": dates, "Time": times, "obs": np.arange(8.0), "action": 0.5})


def advised(convert, source):
    """The gap warning, and its flags."""
    with pytest.warns(UserWarning, match="has gaps|They are NaN|Left out: 't'"):
        [warning] = [text for text in convert(source).attrs["source"]["warnings"] if "has gaps" in text]
    return warning, shlex.split(re.search(r"--time .*? --max-gap \S+", warning)[0])


def run(source, store, *flags):
    result = CliRunner().invoke(main, ["convert", str(source), str(store), *flags])
    assert result.exit_code == 0, result.output
    return rs.open(store)


@pytest.mark.parametrize("name", ["iso.csv", "local.csv", "log.xlsx", "log.parquet"])
def test_the_gap_warning_advises_joining_a_date_and_a_time(tmp_path, convert, name):
    frame = dated(STAMPS.strftime("%m/%d/%Y"), STAMPS.strftime("%I:%M:%S %p")) if name == "local.csv" else dated()
    source = tmp_path / name
    if name == "log.xlsx":
        book = openpyxl.Workbook()
        for row in [list(frame), *frame.to_numpy().tolist()]:
            book.active.append(row)
        book.save(source)
    else:
        getattr(frame, f"to_{source.suffix[1:]}")(source, index=False)
    _, flags = advised(convert, source)
    assert flags == ["--time", "Date,Time", "--max-gap", "50"]
    data = run(source, tmp_path / "cut", *flags)
    assert column(data, "time") == [SECONDS[:5], SECONDS[5:]]
    assert sorted(data.fields) == ["actions", "observations", "time"] and data.attrs["source"]["warnings"] == []


@pytest.mark.parametrize("time", [None, "Time,Date", "Date,Time:%Y-%m-%d %H:%M:%S.%f"])
def test_other_ways_to_ask_for_the_pair(convert, time):
    data = convert(dated(STAMPS.normalize()), time=time, max_gap=50, columns={"observations": 2})
    assert column(data, "time") == [SECONDS[:5], SECONDS[5:]] and data[1]["observations"].tolist() == [5, 6, 7]


def test_the_date_may_mark_episodes_too(convert):
    data = convert(dated(), time="Date,Time", max_gap=50, columns={"episode": "Date"})
    assert data.lengths.tolist() == [3, 2, 3]


def test_half_of_the_pair_is_a_warning_and_a_blank_half_is_no_time(convert, refused):
    with pytest.warns(UserWarning, match="goes back at midnight. --time Date,Time joins"):
        convert(dated(), time="Time", max_gap=50)
    refused(dated(times=[*STAMPS.time[:2], None, *STAMPS.time[3:]]), "no time in row 2", time="Date,Time")


@pytest.mark.parametrize(("gap", "max_gap"), [(3600, "20"), (8, "5")])
def test_the_advised_gap_allows_for_a_slower_column(tmp_path, convert, gap, max_gap):
    rows = np.arange(82)
    slow = np.where(rows % 41 % 10 == 0, rows, np.nan)
    frame = pd.DataFrame({"t": rows + gap * (rows > 40), "obs_0": rows, "obs_1": slow, "action": 0.5})
    frame.to_csv(source := tmp_path / "log.csv", index=False)
    warning, flags = advised(convert, source)
    assert flags[-1] == max_gap and re.search(r"--rate.* 10 s", warning)
    resampling = ["--rate", "1"] if gap > 10 else []
    assert run(source, tmp_path / "cut", *flags, *resampling).lengths.tolist() == [41, 41]


def test_a_stated_rate_gives_the_times_to_resample(tmp_path, convert, refused):
    rows = np.arange(12.0)
    scipy.io.savemat(tmp_path / "plant.mat", {"y": rows, "u": -rows, "Ts": 0.1})
    data = convert(tmp_path / "plant.mat", rate=5)
    assert (column(data, "observations"), data.attrs["fps"]) == ([rows[::2].tolist()], 5)
    assert column(data, "time") == [[0, 0.2, 0.4, 0.6, 0.8, 1]]
    source = {"obs": rows, "action": -rows, "next_obs": rows + 1, "episode": rows // 6}
    data = convert(source | {"fps": np.array(30)}, rate=10)
    assert column(data, "observations") == [[0, 3, 6], [6, 9, 12]] and column(data, "time") == [[0, 0.1, 0.2]] * 2
    refused(source, "which key holds the times", rate=10)
