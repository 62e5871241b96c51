"""How everything is timed: contestants take turns, so that a busy moment falls on all alike."""

import os
import shutil
import statistics
import time


def _turn(function, seconds):
    calls, step, start = 0, 1, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        for _ in range(step):
            function()
        calls += step
        step = 1 + calls // 8
    return elapsed / calls


def seconds_per_call(contestants, rounds=15, turn=0.12, before=None):
    """For each function, the median over `rounds` turns of about `turn` seconds, after two turns to warm up.

    Each turn starts with calls that are not timed, which use up whatever was read ahead during the others' turns.
    """
    times = {name: [] for name in contestants}
    for _ in range(rounds + 2):
        for name, function in contestants.items():
            if before:
                before()
            _turn(function, turn / 6)
            times[name].append(_turn(function, turn))
    return {name: statistics.median(values[2:]) for name, values in times.items()}


def microseconds(contestants, **options):
    return {name: seconds * 1e6 for name, seconds in seconds_per_call(contestants, **options).items()}


def timed(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def seconds_to_write(jobs, target, rounds):
    """The median time of each job. Each writes the folder `target`, which is removed in between."""
    times = {name: [] for name in jobs}
    for _ in range(rounds):
        for name, job in jobs.items():
            times[name].append(timed(job))
            shutil.rmtree(target)
            os.sync()
    return {name: statistics.median(values) for name, values in times.items()}
