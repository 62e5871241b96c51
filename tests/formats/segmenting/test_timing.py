"""`time=`, `rate=`, `max_gap=` and `missing=`."""

import datetime
import itertools
import re
import shlex
import tracemalloc
import warnings

import numpy as np
import openpyxl
import pandas as pd
import pytest
import scipy.io
from click.testing import CliRunner

import replaystore as rs
from replaystore.cli import main
from replaystore.formats.containers import lazy
from replaystore.formats.log import ConversionLog
from replaystore.formats.options import ReadOptions
from replaystore.formats.segmenting.episodes import episodes
from replaystore.formats.source import SourceRows

NAN = np.nan
GAPPED = np.array([0, 1, 2, 3, 4, 3600, 3601, 3602.0])
NOON = 1709294400  # 2024-03-01 12:00 UTC


@pytest.fixture
def convert(tmp_path):
    """Converts to a new store, and checks that there is a warning for each of `warns`, and no other."""
    numbers = itertools.count()

    def convert(source, warns=(), **options):
        with warnings.catch_warnings(action="ignore"):
            data = rs.convert(source, tmp_path / f"{next(numbers)}.zarr", **options)
        found = data.attrs["source"]["warnings"]
        assert len(found) == len(warns) and all(map(re.search, warns, found)), found
        return data

    return convert


def log(times, key="stamp", **more):
    count = len(times)
    return {key: times, "obs": np.arange(float(count)), "action": np.arange(count) + 100} | more


def values(data, path):
    return [np.asarray(episode[path]).tolist() for episode in data]


@pytest.mark.parametrize(
    ("key", "cells"),
    [
        ("stamp", [NOON, NOON + 1.5, NOON + 2]),
        ("stamp", [NOON * 1000, NOON * 1000 + 1500, NOON * 1000 + 2000]),
        ("stamp", [NOON * 10**9, NOON * 10**9 + 15 * 10**8, (NOON + 2) * 10**9]),
        ("Time (ms)", [NOON * 1e3, NOON * 1e3 + 1500, NOON * 1e3 + 2000]),
        ("when", ["2024-03-01T12:00:00", "2024-03-01 12:00:01.5", "2024-03-01 12:00:02"]),
        ("when", ["2024-03-01T12:00:00Z", "2024-03-01T13:00:01,5+01:00", "2024-03-01 07:00:02-0500"]),
        ("when", ["01.03.2024 12:00:00.0", "01.03.2024 12:00:01.5", "01.03.2024 12:00:02.0"]),
        ("when", ["1 Mar 2024 12:00:00.0", "1 Mar 2024 12:00:01.5", "1 Mar 2024 12:00:02.0"]),
        ("when", pd.to_datetime(np.array([0, 1500, 2000]) + NOON * 1000, unit="ms")),
        ("when", pd.to_datetime(np.array([0, 1500, 2000]) + NOON * 1000, unit="ms", utc=True).tz_convert("Asia/Tokyo")),
    ],
)
def test_numbers_and_dates_become_seconds_in_every_container(convert, tmp_path, key, cells):
    frame = pd.DataFrame(log(cells, key))
    frame.to_csv(tmp_path / "log.csv", index=False)
    frame.to_parquet(tmp_path / "log.parquet")
    sources = [frame, tmp_path / "log.csv", tmp_path / "log.parquet"]
    if not getattr(cells, "tz", None):
        np.savez(tmp_path / "log.npz", **log(np.asarray(cells), key))
        sources.append(tmp_path / "log.npz")
    for source in sources:
        data = convert(source, time=key)
        assert sorted(data.fields) == ["actions", "observations", "time"] and data.fields["time"].kind == "state"
        assert values(data, "time") == [[NOON, NOON + 1.5, NOON + 2]]
    assert rs.Transitions(data).take([0, 1])["dt"].tolist() == [1.5, 0.5]


def test_durations_and_units(convert):
    for cells in (pd.to_timedelta([0, 20, 40], unit="ms"), ["0:00:00.00", "0:00:00.02", "0:00:00.04"]):
        assert values(convert(pd.DataFrame(log(cells)), time="stamp"), "time") == [[0, 0.02, 0.04]]
    assert values(convert(log([0, 20, 40]), ["unit of 'stamp' is 's'"], time="stamp"), "time") == [[0, 20, 40]]
    assert values(convert(log([0, 20, 40]), time="stamp:ms"), "time") == [[0, 0.02, 0.04]]
    assert values(convert(log([0, 1 / 3, 2 / 3]), time="stamp"), "time") == [[0, 1 / 3, 2 / 3]]


def test_dates_with_two_readings_are_refused_with_a_flag_for_each(convert, tmp_path):
    pd.DataFrame(log(["01/03/2024 12:00", "01/03/2024 12:01"])).to_csv(tmp_path / "log.csv", index=False)
    command = ["convert", str(tmp_path / "log.csv")]
    output = CliRunner().invoke(main, [*command, str(tmp_path / "no.zarr"), "--time", "stamp"]).output
    starts = []
    for number, flag in enumerate(re.findall(r"--time '[^']*'", output)):
        assert CliRunner().invoke(main, [*command, str(tmp_path / f"{number}"), *shlex.split(flag)]).exit_code == 0
        starts.append(rs.open(tmp_path / f"{number}")[0]["time"][0])
    assert starts == [NOON, NOON - 58 * 86400]
    settled = convert(log(["12/03/2024 12:00", "13/03/2024 12:00"]), time="stamp")
    assert values(settled, "time") == [[NOON + 11 * 86400, NOON + 12 * 86400]]


@pytest.mark.parametrize("cells", [GAPPED, pd.to_datetime(GAPPED + NOON, unit="s")], ids=["numbers", "dates"])
def test_a_gap_is_a_warning_whose_advice_cuts_there(tmp_path, cells):
    pd.DataFrame(log(cells)).to_csv(tmp_path / "log.csv", index=False)
    command = ["convert", str(tmp_path / "log.csv")]
    assert CliRunner().invoke(main, [*command, str(tmp_path / "whole")]).exit_code == 0
    [warning] = [text for text in rs.open(tmp_path / "whole").attrs["source"]["warnings"] if "gaps" in text]
    assert "up to 59.9 min, where 1 s is usual" in warning
    for name, flags, lengths in [
        ("cut", re.search(r"--time \S+ --max-gap \S+", warning)[0], [5, 3]),
        ("accepted", "--max-gap inf", [8]),
    ]:
        assert CliRunner().invoke(main, [*command, str(tmp_path / name), *flags.split()]).exit_code == 0
        data = rs.open(tmp_path / name)
        assert data.lengths.tolist() == lengths and data.attrs["source"]["warnings"] == []


def test_time_between_episodes_and_a_duration_are_no_gaps(convert):
    latency = np.array([0.1, 0.11, 0.1, 0.11, 0.1, 0.11, 0.12, 9])
    convert(log(GAPPED, episode=GAPPED > 99, response_time=latency))


def test_pieces_are_truncated_and_stay_in_the_split_of_their_episode(convert, tmp_path):
    ends = np.tile(GAPPED == 3602, 10)
    source = log(np.tile(GAPPED, 10), reward=np.ones(80), terminated=ends, truncated=np.zeros(80))
    np.savez(tmp_path / "log.npz", **source)
    whole = convert(source, ["gaps"], val_fraction=0.3).table()["split"].tolist()
    for given in (source, tmp_path / "log.npz"):
        table = convert(given, max_gap=2, val_fraction=0.3).table()
        assert table["split"].tolist() == np.repeat(whole, 2).tolist() and "val" in whole
        assert table["terminated"].tolist() == table["resumed"].tolist() == [False, True] * 10


@pytest.mark.parametrize("layout", ["next_obs", "closing-row", "opening-row", "longer"])
def test_a_step_across_a_gap_is_cut_out_wherever_the_last_observation_lies(convert, layout):
    states = np.arange(8.0)
    actions = np.arange(100.0, 107)
    source = {
        "next_obs": log(GAPPED[:7], next_obs=states[1:]),
        "closing-row": pd.DataFrame(log(GAPPED, action=np.append(actions, NAN))),
        "opening-row": pd.DataFrame(log(GAPPED, action=np.append(NAN, actions))),
        "longer": log(GAPPED, action=actions),
    }[layout]
    data = convert(source, max_gap=1, alignment=layout if layout.endswith("row") else None)
    assert values(data, "observations") == [[0, 1, 2, 3, 4], [5, 6, 7]]
    assert values(data, "actions") == [[100, 101, 102, 103], [105, 106]]
    assert values(data, "time") == [GAPPED[:5].tolist(), GAPPED[5:].tolist()]
    assert data.attrs["source"]["rows"]["left_out"] == (0 if layout.endswith("row") else 1)


def test_missing_values_cut_an_episode(convert):
    frame = pd.DataFrame(log([0, 1, 2, 3, 4, 5, NAN, 7, 8, 9], action=pd.array([1, 2, 3, 4, None, 6, 7, 8, 9, 0])))
    frame["obs_1"] = [0, 0, NAN, 0, 0, 0, 0, 0, 0, 0]
    columns = {"observations": ["obs", "obs_1"]}
    data = convert(frame, missing="cut", time="stamp", columns=columns)
    assert values(data, "actions") == [[1, 2], [4], [6], [8, 9, 0]] and data.fields["actions"].dtype == np.int64
    assert data.attrs["source"]["rows"] == {"read": 10, "stored": 7, "left_out": 3}
    assert convert(frame, missing="cut", columns=columns | {"stamp": None}).lengths.tolist() == [2, 1, 5]
    with pytest.raises(rs.ReplayStoreError, match=r"no time in row 6.*--missing cut"):
        convert(frame, time="stamp", columns=columns)


@pytest.mark.parametrize("seed", range(4))
def test_columns_of_several_rates_are_resampled_as_align_does(convert, monkeypatch, seed):
    if seed % 2:
        monkeypatch.setattr("replaystore.formats.containers.lazy.BLOCK_BYTES", 128)
    rng = np.random.default_rng(seed)
    streams = {
        name: (np.cumsum(rng.integers(period // 2, period, 2000 // period)), rng.integers(99, size=2000 // period))
        for name, period in {"obs_0": 20, "obs_1": 90, "action": 50}.items()
    }
    frame = pd.concat({name: pd.Series(cells, times) for name, (times, cells) in streams.items()}, axis=1, sort=True)
    data = convert(frame.rename_axis("time_ms"), rate=30)
    wanted = rs.align({name: (times.astype("m8[ms]"), cells) for name, (times, cells) in streams.items()}, rate=30)
    assert values(data, "observations") == [np.stack([wanted["obs_0"], wanted["obs_1"]], axis=1).tolist()]
    assert values(data, "actions") == [wanted["action"].tolist()] and data.fields["actions"].dtype == np.int64
    assert values(data, "time") == [wanted["time"].tolist()] and data.attrs["fps"] == 30
    assert f"'obs_1' {wanted.ages['obs_1'].max() * 1000:.3g} ms" in data.attrs["source"]["found"][-1]


@pytest.mark.parametrize(
    ("rate", "observations", "rewards"),
    [(1, [0, 1, 2, 3], [1, 2, 4]), (0.5, [0, 2, 3], [3, 4]), (2, [0, 0, 1, 1, 2, 2, 3], [0, 1, 0, 2, 0, 4])],
)
def test_resampling_keeps_the_return_and_the_terminal_state(convert, rate, observations, rewards):
    source = log(np.arange(3.0), next_obs=np.arange(1.0, 4), reward=[1, 2, 4], terminated=[0, 0, 1], truncated=[0] * 3)
    data = convert(source, rate=rate)
    assert (values(data, "observations"), values(data, "rewards")) == ([observations], [rewards])
    assert data.table()["terminated"].tolist() == [True]


def test_a_column_that_falls_silent_is_a_warning_or_a_cut(convert):
    slow = np.where((np.arange(40) % 2 == 0) & ((np.arange(40) < 11) | (np.arange(40) > 29)), np.arange(40), NAN)
    frame = pd.DataFrame(log(np.arange(40.0), action=slow + 0.5, note=["go", None, "stop"] + [None] * 37))
    held = convert(frame, ["'action' has gaps"], rate=1)
    assert values(held, "note")[0][:4] == ["go", "go", "stop", "stop"]
    assert values(convert(frame, rate=1, max_gap=3), "time") == [list(range(11)), list(range(30, 39))]
    frame.loc[11:, "action"] = NAN
    assert convert(frame, ["first to end: 'action'"], rate=1).lengths.tolist() == [11]


def test_cuts_between_most_rows_are_a_warning_that_names_the_cause(convert):
    rows = np.arange(62)
    seconds = rows * 10.0 + 3600 * (rows > 30)
    frame = pd.DataFrame(log(seconds, "time_s", action=np.where(rows % 31 % 6 == 0, 0.5, NAN)))
    convert(frame, ["most rows.*'action' has a value about every 60 s, so use --max-gap 300"], rate=0.1, max_gap=50)
    assert convert(frame, rate=0.1, max_gap=300).lengths.tolist() == [31, 31]
    convert(frame, ["most rows.*slower rate"], missing="cut", max_gap=50, alignment="steps")
    convert(log(seconds), ["most rows.*every 10 s, so use --max-gap 50"], time="stamp:s", max_gap=1)
    convert(log(seconds[::-1]), ["most rows.*newest row comes first"], time="stamp:s", max_gap=50)


def test_interleaved_episodes_are_resampled_apart(convert):
    frame = pd.DataFrame(log(np.repeat([0.0, 1, 2], 2), episode=[0, 1] * 3, obs=[1, 10, NAN, NAN, 3, 30], done=[0] * 6))
    assert values(convert(frame, rate=1), "observations") == [[1, 1, 3], [10, 10, 30]]


def test_time_that_goes_backwards_is_a_warning_a_cut_or_an_error(convert):
    source = log([0.0, 1, 2, 0, 1])
    convert(source, ["goes backwards"], time="stamp")
    assert convert(source, max_gap=5, rate=1).lengths.tolist() == [3, 2]
    with pytest.raises(rs.ReplayStoreError, match="cannot be resampled"):
        convert(source, rate=1)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (log([0, 1], "x"), {"rate": 1}, "Use --time KEY, from 'x'"),
        (log([0, 1], time=[0, 1]), {"max_gap": 1}, "--time stamp or --time time"),
        (log([0, 1]), {"time": "stmp"}, "Did you mean 'stamp'"),
        (log(["soon", "late"]), {"time": "stamp"}, "neither numbers nor dates"),
        (log(["2024-03-01 12:00Z", "2024-03-01 12:01"]), {"time": "stamp"}, "all or none a time zone"),
        (log(["2024-03-01", "2024-03-32"]), {"time": "stamp"}, "'2024-03-32'"),
        (log(["1", "2", "x"]), {"time": "stamp:%Q"}, "not a format"),
        (log(np.zeros((2, 3))), {"time": "stamp"}, "one entry for each"),
        (log([0.0, 1.7e9]), {"rate": 1}, "No stream has a value"),
        (log([0, 1], obs=[NAN, NAN]), {"missing": "cut"}, "no episode"),
        (log([0, 1]), {"time": "stamp", "columns": {"time": "obs"}}, "another name"),
        (log([0, 1]), {"rate": -1}, "more than 0"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(convert, source, options, message):
    with pytest.raises(rs.ReplayStoreError, match=message):
        convert(source, **options)


def test_a_real_log_with_jitter(convert, sample_files):
    path = sample_files / "csv/tclab-mimo/data.txt"
    frame = np.loadtxt(path, delimiter=",", skiprows=1)
    data = convert(path, rate=0.5, columns={"actions": "1,2", "observations": "3:7"})
    latest = [np.flatnonzero(frame[:, 0] <= tick)[-1] for tick in np.arange(0, frame[-1, 0], 2)]
    assert values(data, "observations") == [frame[latest, 3:].tolist()]


def test_video_is_resampled_without_recoding(convert, sample_files):
    path = sample_files / "lerobot/made-here-v3"
    whole = convert(path)
    [camera] = [name for name, field in whole.fields.items() if field.compression == "video"]
    half = convert(path, rate=whole.attrs["fps"] / 2)
    assert half.lengths.tolist() == [35, 26, 50] and half.fields[camera].compression == "video"
    found = rs.Steps(half, fields=[camera]).take([40])["observations"]
    np.testing.assert_equal(found, rs.Steps(whole, fields=[camera]).take([80])["observations"])


def test_float32_times_take_nothing_from_the_future(convert):
    coarse = (2**23 + np.arange(6)).astype(np.float32)  # each is exact, and the next float
    data = convert(log(coarse), ["cannot tell moments less than 1 s apart"], rate=0.5)
    assert values(data, "observations") == [[0, 2, 4]]
    slow = np.array([20000, 20001], np.float32)  # with steps of 2 ms between floats
    fast = np.arange(20_000_000, 20_001_002)
    fields = rs.align({"slow": (slow, [0, 1]), "fast": (fast.astype("m8[ms]"), fast)}, rate=1)
    assert fields["fast"].tolist() == [20_000_000, 20_001_000]
    with pytest.warns(UserWarning, match="cannot tell moments less than 2.13 min apart"):
        rs.align({"x": ((NOON + np.arange(300)).astype(np.float32), np.arange(300))}, rate=1)


@pytest.mark.parametrize(("unit", "noon"), [("excel", 45352.5), ("datenum", 739312.5)])
def test_numbers_that_may_be_days_or_seconds_are_refused(convert, unit, noon):
    days = noon + np.arange(3) / 1440
    with pytest.raises(rs.ReplayStoreError, match=f"--time stamp:s or --time stamp:{unit}"):
        convert(log(days), time="stamp")
    assert values(convert(log(days), time=f"stamp:{unit}"), "time") == [[NOON, NOON + 60, NOON + 120]]
    assert values(convert(log(days), time="stamp:s"), "time") == [days.tolist()]


def test_a_gap_is_found_in_seconds_that_begin_like_days(convert):
    convert(log(np.append(40_000 + np.arange(1000.0), 90_000)), ["gaps.*stamp:s "])


def test_a_last_observation_in_json_needs_no_time(convert, tmp_path):
    (tmp_path / "log.jsonl").write_text('{"obs": [0, 1, 2], "action": [5, 6], "reward": [1, 1], "t": [0, 0.5]}\n' * 2)
    for missing in ("keep", "cut"):
        assert values(convert(tmp_path / "log.jsonl", time="t", missing=missing), "time") == [[0, 0.5, 1]] * 2


def test_one_step_of_1_does_not_confirm_seconds(convert):
    convert(log([0, 20, 21, 40, 60]), ["unit of 'stamp' is 's'"], time="stamp")


@pytest.mark.parametrize("kind", ["jsonl", "mat", "dates.xlsx", "durations.xlsx"])
def test_json_matlab_and_excel_are_cut_and_resampled(convert, tmp_path, kind):
    start = {"durations.xlsx": 86398}.get(kind, NOON + 43198)  # 2 s before midnight
    source = log(start + GAPPED + (GAPPED == 1) / 2)
    path = tmp_path / f"log.{kind}"
    if kind == "jsonl":
        pd.DataFrame(source).to_json(path, orient="records", lines=True)
    elif kind == "mat":
        scipy.io.savemat(path, source)
    else:
        origin = datetime.datetime(1970, 1, 1) if kind == "dates.xlsx" else datetime.timedelta()
        book = openpyxl.Workbook()
        book.active.append(list(source))
        for seconds, *others in zip(*(cells.tolist() for cells in source.values()), strict=True):
            book.active.append([origin + datetime.timedelta(seconds=seconds), *others])
        book.save(path)
    assert values(convert(path, ["gaps"], time="stamp"), "time") == [source["stamp"].tolist()]
    data = convert(path, rate=1, max_gap=10)
    assert values(data, "observations") == [[0, 0, 2, 3, 4], [5, 6, 7]]
    assert values(data, "time") == [(start + GAPPED[:5]).tolist(), (start + GAPPED[5:]).tolist()]


@pytest.mark.parametrize("options", [{"max_gap": 20, "missing": "cut"}, {"rate": 0.7, "max_gap": 20}, {"rate": 3}])
def test_the_size_of_blocks_changes_nothing(convert, monkeypatch, options):
    rng = np.random.default_rng(0)
    times = np.cumsum(rng.integers(2, 5, 120) / 2) + 30 * (np.arange(120) > 70) * ("max_gap" in options)
    source = log(times, reward=rng.integers(9, size=120), next_obs=np.arange(1.0, 121), terminated=times == times[-1])
    source |= {"truncated": np.zeros(120), "action": np.where(np.arange(120) % 30 == 29, NAN, times)}
    source["next_stamp"] = np.append(times[1:], times[-1] + 1)
    warns = ["rows are uneven", "'action' are uneven"] if options.get("rate") == 0.7 else []
    whole = convert(source, warns, **options)
    monkeypatch.setattr("replaystore.formats.containers.lazy.BLOCK_BYTES", 64)
    in_blocks = convert(source, warns, **options)
    assert in_blocks.attrs["source"]["warnings"] == whole.attrs["source"]["warnings"]
    for path in whole.fields:
        assert values(in_blocks, path) == values(whole, path)


@pytest.mark.parametrize("options", [{"max_gap": 5, "missing": "cut"}, {"rate": 2, "max_gap": 5}])
def test_memory_grows_only_by_the_times(monkeypatch, options):
    monkeypatch.setattr("replaystore.formats.containers.lazy.BLOCK_BYTES", 1 << 14)

    def peak(count):
        arrays = log(np.arange(count) / 2, reward=np.ones(count))
        rows = SourceRows(arrays, {"observations": "obs", "actions": "action", "rewards": "reward"})
        tracemalloc.start()
        try:
            [episode] = episodes(rows, ReadOptions(**options), ConversionLog())
            for path in ("observations", "actions", "rewards", "time"):
                assert sum(len(block) for _, block in lazy.blocks(episode[path])) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert (peak(200_000) - peak(20_000)) / 180_000 < 11


def test_an_error_does_not_say_that_episodes_were_committed(convert):
    with pytest.raises(rs.ReplayStoreError, match="no time in row 3") as caught:
        convert(log([0, 1, 0, NAN], episode=[0, 0, 1, 1]), time="stamp")
    assert not caught.value.__notes__


@pytest.mark.parametrize("shape", [(8, 2), (9,)], ids=["a vector", "with a value in the last state"])
def test_costs_of_any_shape_are_summed(convert, shape):
    source = {"time": np.arange(9.0), "obs": np.arange(9.0), "action": np.zeros(8), "costs": np.ones(shape)}
    costs = convert(source, rate=0.5)[0]["costs"]
    assert (costs[:4] == 2).all() and costs.sum() == source["costs"].sum()


JITTERING = np.arange(41.0) + np.resize([0, 0.01, -0.01, -0.01], 41)  # every fourth row misses its tick


@pytest.mark.parametrize("block_bytes", [64, 1 << 20])
def test_times_that_jitter_about_the_ticks(convert, monkeypatch, block_bytes):
    monkeypatch.setattr("replaystore.formats.containers.lazy.BLOCK_BYTES", block_bytes)
    data = convert(log(JITTERING), [r"times of the rows are uneven.*\(10 times\)"], rate=1)
    assert np.bincount(np.diff(data[0]["observations"]).astype(int)).tolist() == [10, 20, 10]
    for rate in (0.5, 2):  # values are only skipped, or only repeated
        convert(log(JITTERING), rate=rate)
    convert(log(np.arange(400) * 0.99), rate=1)  # clocks that drift


@pytest.mark.parametrize(("times", "warns"), [(JITTERING, ["times of 'obs' are uneven"]), (np.arange(41.0), [])])
def test_sensors_in_separate_tables(convert, times, warns):
    sensor = pd.DataFrame({"stamp": times, "obs": np.arange(41.0)})
    valve = pd.DataFrame({"stamp": np.arange(0, 41.0, 2), "action": np.arange(21.0)})
    data = convert(pd.concat([sensor, valve]).sort_values("stamp"), warns, rate=1)
    assert values(data, "observations") == [(np.searchsorted(times, np.arange(41), side="right") - 1).tolist()]
    assert values(data, "actions") == [(np.arange(41) // 2).tolist()]


def test_times_that_lost_their_seconds(convert):
    source = log([f"13.04.2024 10:0{row // 6}" for row in range(18)])
    convert(source, [r"same 'stamp', so their `dt` is 0 \(15 rows\)"], time="stamp")
    convert(source, ["same 'stamp', so only the last"], rate=0.1)


def test_seconds_with_a_decimal_comma(convert):
    data = convert(log(["01.03.2024 12:00:00,5", "01.03.2024 12:00:01,25"]), time="stamp")
    assert values(data, "time") == [[NOON + 0.5, NOON + 1.25]]


def test_a_time_of_day_that_passes_midnight(convert):
    with pytest.raises(ValueError, match=r"passes midnight.*--time DATE,TIME"):
        convert(log(["23:59:58", "23:59:59", "00:00:00"]), time="stamp", rate=1)


def test_one_log_cannot_fill_val(convert):
    data = convert(log(np.arange(9.0)), ['left val empty.*along="time"'], time="stamp", val_fraction=0.2)
    assert len(data.split("train")) == 1
