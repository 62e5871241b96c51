"""An online agent's loop: add a step of each environment, then sample 256 with that step among the candidates."""

import itertools
import time

import numpy as np

import replaystore as rs
from benchmarks import peers
from benchmarks.goals import at_least, at_most, figure

CAPACITY = 1 << 20
BATCH = 256
ENVS = 1024
_rng = np.random.default_rng(0)
ERRORS = _rng.random(BATCH)


def _steps(*leading):
    """Of HalfCheetah's shapes."""
    return _rng.random((*leading, 17), np.float32), _rng.random((*leading, 6), np.float32), _rng.random(leading)


def _transitions():
    observations, actions, rewards = _steps(CAPACITY)
    flags = np.zeros(CAPACITY, np.float32)
    return dict(zip(peers.FIVE, (observations, actions, rewards, observations, flags), strict=True))


def _full_writer(length):
    writer = rs.create(None, keep_steps=CAPACITY, val_fraction=0)
    observations, actions, rewards = _steps(CAPACITY // length, length + 1)
    writer.add_rollouts(observations=observations, actions=actions[:, 1:], rewards=rewards[:, 1:])
    return writer


def _learner(recorder, prioritized):
    replay = rs.Transitions(recorder.live(), seed=0)
    if not prioritized:
        return lambda: replay.sample(BATCH)
    replay = rs.Prioritized(replay)
    return lambda: replay.update(replay.sample(BATCH), ERRORS)


def _cpprb_learner(buffer, prioritized):
    if prioritized:
        return lambda: buffer.update_priorities(buffer.sample(BATCH, beta=0.4)["indexes"], ERRORS)
    return lambda: buffer.sample(BATCH)


def one_environment(flat, length, prioritized):
    observation, action, reward = _steps()
    reward = float(reward)
    recorder = rs.Recorder(_full_writer(length))
    learn, ends = _learner(recorder, prioritized), itertools.cycle([False] * (length - 1) + [True])
    recorder.reset(observation)
    buffer = peers.cpprb_buffer(flat, prioritized)
    learn_cpprb, cpprb_ends = _cpprb_learner(buffer, prioritized), itertools.cycle([False] * (length - 1) + [True])

    def ours():
        ended = next(ends)
        recorder.step(action, reward, observation, ended)
        if ended:
            recorder.reset(observation)
        learn()

    def theirs():
        ended = next(cpprb_ends)
        buffer.add(
            observations=observation, actions=action, rewards=reward, next_observations=observation, terminations=ended
        )
        if ended:
            buffer.on_episode_end()
        learn_cpprb()

    return {"replaystore": ours, "cpprb": theirs}


def many_environments(flat, length):
    from stable_baselines3.common.buffers import ReplayBuffer

    observations, actions, rewards = _steps(ENVS)
    masks = [(np.arange(ENVS) + t) % length == 0 for t in range(length)]  # the environments end in turn
    ends = {name: itertools.cycle(masks) for name in ("replaystore", "cpprb", "Stable-Baselines3")}
    recorder = rs.Recorder(_full_writer(length), num_envs=ENVS)
    learn, never = _learner(recorder, False), np.zeros(ENVS, bool)
    recorder.reset(observations)
    buffer = peers.cpprb_buffer(flat)
    baseline = ReplayBuffer(CAPACITY, peers.box(observations), peers.box(actions), device="cpu", n_envs=ENVS)
    infos = [{} for _ in range(ENVS)]

    def ours():
        recorder.step(actions, rewards, observations, next(ends["replaystore"]), never, final_observations=observations)
        learn()

    def cpprb():
        ended = next(ends["cpprb"])
        buffer.add(
            observations=observations,
            actions=actions,
            rewards=rewards,
            next_observations=observations,
            terminations=ended,
        )
        buffer.sample(BATCH)

    def stable_baselines():
        baseline.add(observations, observations, actions, rewards, next(ends["Stable-Baselines3"]), infos)
        baseline.sample(BATCH)

    return {"replaystore": ours, "cpprb": cpprb, "Stable-Baselines3": stable_baselines}


def microseconds(contestants, calls, rounds=8):
    """The mean CPU time of all threads, so that rare commits count in full. Two turns of each warm up."""
    seconds = dict.fromkeys(contestants, 0.0)
    for turn in range(-2, rounds):
        for name, function in contestants.items():
            start = time.process_time()
            for _ in range(calls):
                function()
            if name == "replaystore":
                time.sleep(0.6)  # its last episodes are committed in the background
            seconds[name] += (time.process_time() - start) * (turn >= 0)
    return {name: 1e6 * total / (calls * rounds) for name, total in seconds.items()}


def newest_step():
    flat, rows = _transitions(), []
    for prioritized, length in itertools.product((False, True), (20, 1000)):
        label = f"Episodes of {length:,}" + ", with priorities" * prioritized
        times = microseconds(one_environment(flat, length, prioritized), 2000 if prioritized else 5000, rounds=6)
        rows += [figure(f"{label}: {name}, µs", value) for name, value in times.items()]
        rows.append(at_least(f"{label}: cpprb / replaystore", times["cpprb"] / times["replaystore"], 1.5))
    return rows


def many():
    flat, rows = _transitions(), []
    for length in (20, 1000):
        label = f"{ENVS:,} environments, episodes of {length:,}"
        times = microseconds(many_environments(flat, length), 1500, rounds=5)
        rows += [figure(f"{label}: {name}, µs", value) for name, value in times.items()]
        for peer, goal in ("cpprb", 1.5), ("Stable-Baselines3", 1):
            rows.append(at_most(f"{label}: replaystore / {peer}", times["replaystore"] / times[peer], goal))
    return rows
