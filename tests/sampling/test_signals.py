"""Real signals at any moment of a sampler's work. They run in a child process, in case it hangs."""

import faulthandler
import json
import random
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np

import replaystore as rs
from tests.helpers import assert_same, counting, dataset_of

SIGNALS = 800  # in each scenario
_random = random.Random(0)


def interrupted(work, most_seconds):
    """Repeat `work` until Ctrl-C's handler stops it."""
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, _random.uniform(1e-6, most_seconds))
        while signal.getitimer(signal.ITIMER_REAL)[0]:  # Python drops an interrupt that lands in a finalizer
            work()
        signal.setitimer(signal.ITIMER_REAL, 0)
    except KeyboardInterrupt:
        pass


def episode(number):
    return counting(5 + number % 7, start=1000 * number)


def assert_right(batch):
    assert (batch["observations"] == 1000 * batch["episode_id"] + batch["t"]).all()


def assert_consistent(state):
    assert len(state["priorities"]) == len(state["raw_priorities"])
    np.testing.assert_allclose(state["priorities"], np.array(state["raw_priorities"]) ** state["alpha"])
    assert 0 < min(state["priorities"]) <= max(state["priorities"]) <= state["largest"]


def ctrl_c_in_draws():
    """The next batch is always the one that the saved position names."""
    data = dataset_of(map(episode, range(5)))
    for build in (lambda: rs.Transitions(data, seed=0), lambda: rs.Mix([rs.Transitions(data, seed=0)] * 2, [1, 2])):
        sampler, twin = build(), build()
        batches = sampler.batches(4, ahead_bytes=0)

        def work(sampler=sampler, batches=batches):
            sampler.sample(4), sampler.sample(4), next(batches)
            sampler.gamma = _random.random()
            if isinstance(sampler, rs.Mix):
                sampler.weights = [1, _random.random()]

        work()
        for count in range(SIGNALS // 2):
            interrupted(work, 0.001)
            twin.load_state_dict(sampler.state_dict())
            assert_same(next(batches) if count % 2 else sampler.sample(4), twin.sample(4))


def ring():
    writer = rs.create(None, keep_steps=100)
    writer.add_episodes(map(episode, range(20)))
    sampler = rs.Prioritized(rs.Transitions(writer.dataset(), seed=0))

    batch = sampler.sample(16)
    steps = [
        sampler.refresh,
        lambda: assert_right(sampler.sample(16)),
        lambda: sampler.update(batch, batch["observations"]),
        lambda: sampler.update(new := sampler.sample(16), new["observations"]),
    ]

    def work():
        for step in _random.sample(steps, len(steps)):  # so that an early signal can land in any of them
            step()

    for number in range(20, 40):  # compiles every kernel
        writer.add_episode(**episode(number))
        work()
    return writer, sampler, work


def ctrl_c_in_refresh_and_update():
    """Each item keeps its own priority, or the largest of the time at which it came."""
    writer, sampler, work = ring()
    for count in range(SIGNALS):
        if count % 3 == 0:
            writer.add_episode(**episode(40 + count // 3))
        interrupted(work, 0.002)
        state = sampler.state_dict()
        assert_consistent(state)
        items = sampler.take(range(len(sampler)))
        priorities = np.round(state["raw_priorities"])
        assert ((priorities == items["observations"]) | (priorities < 1000 * items["episode_id"])).all()
    sampler.refresh()
    assert sampler.data.fingerprint == rs.open(writer.path).fingerprint


def calls_from_a_handler():
    """A state is always given. A draw is right, or is refused."""
    writer, sampler, work = ring()
    states, refusals = [], []

    def handler(*_):
        states.append(json.loads(json.dumps(sampler.state_dict())))
        sampler.gamma = 0.5
        try:
            assert_right(sampler.sample(4))
        except rs.ReplayStoreError as error:
            refusals.append(str(error))

    signal.signal(signal.SIGALRM, handler)
    for count in range(SIGNALS):
        if count % 10 == 0:
            writer.add_episode(**episode(40 + count // 10))
        signal.setitimer(signal.ITIMER_REAL, _random.uniform(1e-6, 0.001))
        while len(states) == count:
            work()
        assert_consistent(states[-1])
    assert refusals
    assert all("signal handler" in refusal for refusal in refusals)


def test_samplers_under_thousands_of_signals():
    subprocess.run([sys.executable, "-m", "tests.sampling.test_signals"], check=True, cwd=Path(__file__).parents[2])


if __name__ == "__main__":
    faulthandler.dump_traceback_later(300, exit=True)
    ctrl_c_in_draws()
    ctrl_c_in_refresh_and_update()
    calls_from_a_handler()
