"""`rs.align` and `Resampler`, against a version that looks at every message for every tick."""

import itertools
import tracemalloc
from fractions import Fraction

import h5py
import numpy as np
import pandas as pd
import pytest

import replaystore as rs
from replaystore.alignment import Resampler

EPOCH = 1_700_000_000_123_456_789
MS = 10**6


def slow_pieces(times, rate, max_gap=float("inf")):
    """For each piece, its ticks and the index of each stream's latest message."""
    runs = []
    for stamps in times.values():
        starts = [b for a, b in zip([None, *stamps], stamps, strict=False) if a is None or b - a > max_gap * 1e9]
        ends = [a for a, b in zip(stamps, [*stamps[1:], None], strict=True) if b is None or b - a > max_gap * 1e9]
        runs.append(list(zip(starts, ends, strict=True)))
    pieces = []
    for together in itertools.product(*runs):
        start, end = max(run[0] for run in together), min(run[1] for run in together)
        ticks = (start + round(k * 10**9 / Fraction(rate)) for k in itertools.count())
        piece = [
            (tick, {name: sum(stamp <= tick for stamp in stamps) - 1 for name, stamps in times.items()})
            for tick in itertools.takewhile(lambda tick, end=end: tick <= end, ticks)
        ]
        pieces += [piece] if piece else []
    return sorted(pieces)


def random_times(rng):
    steps = [0, 10 * MS, 20 * MS, 33 * MS + 1, 100 * MS, 400 * MS]
    return {
        name: (EPOCH + np.cumsum(rng.choice(steps, 40, p=[0.1, 0.3, 0.3, 0.2, 0.05, 0.05]))).tolist() for name in "abc"
    }


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.filterwarnings("ignore:The times of .* are uneven")
def test_align_takes_the_latest_values(seed):
    times = random_times(np.random.default_rng(seed))
    rate = [30, 50][seed % 2]
    [wanted] = slow_pieces(times, rate)
    streams = {name: (stamps, np.arange(40)) for name, stamps in times.items()}
    fields = rs.align(streams, rate=rate, max_age=1, samples={"c": 3})
    np.testing.assert_allclose(fields["time"], [tick / 10**9 for tick, _ in wanted], rtol=0, atol=3e-7)
    assert fields["a"].tolist() == [latest["a"] for _, latest in wanted]
    assert fields["c"].tolist() == [[max(latest["c"] - back, 0) for back in (2, 1, 0)] for _, latest in wanted]
    assert fields.ages["b"].tolist() == [(tick - times["b"][latest["b"]]) / 1e9 for tick, latest in wanted]


@pytest.mark.parametrize("max_gap", [None, 0.05, 0.2])
@pytest.mark.parametrize("seed", range(10))
def test_the_resampler_takes_the_latest_values_of_messages_out_of_order(seed, max_gap):
    rng = np.random.default_rng(seed)
    times = random_times(rng)
    delays = {stamp: int(rng.integers(150 * MS)) for stamps in times.values() for stamp in stamps}
    messages = [(name, stamp, index) for name, stamps in times.items() for index, stamp in enumerate(stamps)]
    messages.sort(key=lambda message: message[1] + delays[message[1]])
    resampler = Resampler(times, 30, max_gap=max_gap, lateness=0.15)
    ticks = list(resampler.ticks(messages))
    wanted = slow_pieces(times, 30, max_gap or float("inf"))
    assert [ticks[piece.start : piece.stop] for piece in resampler.pieces] == wanted
    for name, summary in resampler.streams.items():
        ages = [tick - times[name][latest[name]] for piece in wanted for tick, latest in piece]
        assert (summary.late, summary.oldest) == (0, max(ages, default=0))


def test_the_resampler_counts_a_message_that_is_too_late():
    resampler = Resampler(["a"], 10, lateness=0)
    ticks = resampler.ticks(("a", stamp * MS, stamp) for stamp in (0, 100, 200, 50, 300))
    assert [tick.values["a"] for tick in ticks] == [0, 100, 200, 300]
    assert resampler.streams["a"].late == 1


def test_the_resampler_needs_no_more_memory_for_more_messages_even_if_a_stream_has_ended():
    peaks = []
    for count in (200, 2000):
        messages = itertools.chain([("b", 0, 0)], (("a", k * 100 * MS, bytes(1000)) for k in range(count)))
        tracemalloc.start()
        assert sum(1 for _ in Resampler("ab", 10).ticks(messages)) == count - 1
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


@pytest.mark.parametrize(
    ("times", "rate"),
    [
        (np.arange(500) / 30, 30),
        (np.arange(500, dtype=np.float32) / 30 + 7, 30),
        (1.7e9 + 0.123 + np.arange(500) / 30, 30),
        (EPOCH + np.arange(500) * MS, 1000),
        (np.datetime64("2020-01-01") + np.arange(500), 1 / 86400),
        (pd.Series(pd.date_range("2024-03-31", periods=500, freq="min", tz="Europe/Berlin")), 1 / 60),
    ],
)
def test_a_stream_at_the_rate_is_unchanged_whatever_its_times_were_rounded_to(times, rate):
    assert rs.align({"x": (times, np.arange(500))}, rate=rate)["x"].tolist() == list(range(500))


def test_a_value_one_nanosecond_after_a_tick_is_not_taken():
    assert rs.align({"x": ([EPOCH, EPOCH + 10**9 + 1], [0, 1])}, rate=1)["x"].tolist() == [0, 0]


def test_the_result_is_an_episode_and_values_may_be_lazy_or_text(tmp_path):
    with h5py.File(tmp_path / "log.h5", "w") as file:
        file["x"] = np.arange(6.0).reshape(3, 2)
        streams = {"observations": {"x": ([0, 1, 2], file["x"])}, "actions": ([0, 2], [5, 6])}
        fields = rs.align(streams | {"said": ([0, 1.2, 2], ["a", "b", "c"])}, rate=2)
    writer = rs.create(None)
    writer.add_episode(**fields)
    episode = writer.dataset()[0]
    assert episode["observations"]["x"][:, 0].tolist() == [0, 0, 2, 2, 4]
    assert episode["said"].tolist() == ["a", "a", "a", "b", "c"]
    assert episode["time"].tolist() == [0, 0.5, 1, 1.5, 2]


def test_an_old_value_is_a_warning_or_with_max_age_an_error():
    streams = {"x": ([0, 1, 2, 3, 60], np.arange(5))}
    with pytest.warns(UserWarning, match="'x' is 56 s old, 59 s into the episode, though .* every 1 s"):
        rs.align(streams, rate=1)
    with pytest.raises(rs.ReplayStoreError, match=r"56 s old.*max_age is 2"):
        rs.align(streams, rate=1, max_age=2)


@pytest.mark.parametrize(
    ("streams", "options", "message"),
    [
        ({"x": ([0, 2, 1], [1, 2, 3])}, {}, "backwards at index 2"),
        ({"x": ([0, np.nan], [1, 2])}, {}, "nan at index 1"),
        ({"x": ([0, 1], [1])}, {}, "a value for each"),
        ({"x": ([], [])}, {}, "one or more times"),
        ({"x": ([0, 1], [1, 2]), "u": ([5, 6], [1, 2])}, {}, "'x' ends 4 s before 'u' starts"),
        ({"x": ([1.7e12, 1.8e12], [1, 2])}, {}, "say the unit"),
        ({"x": ([0, 1.7e9], [1, 2])}, {}, "No stream has a value for"),
        ({"x": ([0, 1], [1, 2])}, {"rate": 0}, "more than 0"),
        ({"x": ([0, 1], [1, 2])}, {"samples": {"y": 2}}, "no stream"),
        ({"time": ([0, 1], [1, 2])}, {}, "another name"),
        ({"time": {"gps": ([0, 1], [1, 2])}}, {}, "another name"),
        ({"x/y": ([0, 1], [1, 2]), "x": ([0, 1], [1, 2])}, {}, "both a stream and a group"),
        ({"x": (np.array(["3000", "3001"], "datetime64[D]"), [1, 2])}, {}, "within 146 years"),
        ({"x": np.zeros(3)}, {}, "a pair"),
    ],
)
def test_bad_streams_are_refused(streams, options, message):
    with pytest.raises(rs.ReplayStoreError, match=message):
        rs.align(streams, **{"rate": 1} | options)


def test_rewards_that_are_not_counted_once_are_a_warning():
    times = np.arange(7.0)
    assert rs.align({"rewards": (times, times)}, rate=1)["rewards"].sum() == 21
    with pytest.warns(UserWarning, match="running total"):
        rs.align({"rewards": (times, times)}, rate=0.5)
    assert np.diff(rs.align({"total": (times, times.cumsum())}, rate=0.5)["total"]).tolist() == [3, 7, 11]


def test_times_that_jitter_about_the_ticks():
    times = np.arange(41.0) + np.resize([0, 0.01, -0.01, -0.01], 41)
    with pytest.warns(UserWarning, match="'x' are uneven.*10 times in 41 ticks"):
        fields = rs.align({"x": (times, np.arange(41))}, rate=1)
    assert (np.diff(fields["x"]) == 0).sum() == 10
