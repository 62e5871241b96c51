"""An online agent's loop: add a step of each environment, then sample 256 with that step among the candidates."""

import itertools
import time
from functools import partial

import numpy as np
from gymnasium import spaces

import replaystore as rs
from benchmarks import peers

CAPACITY = 1 << 20
BATCH = 256
ENVS = 1024
LENGTHS = (20, 1000)  # of episodes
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


def stable_baselines_buffers():
    """Pairs of contestants for `add` and for `sample`. Each buffer holds 2^16 steps, in episodes of 1,000."""
    from stable_baselines3.common.buffers import ReplayBuffer

    observations, actions, rewards = _steps(1)
    rewards = rewards.astype(np.float32)
    adds, samples = {}, {}
    for name, kind in ("replaystore", rs.sb3.ReplayBuffer), ("Stable-Baselines3", ReplayBuffer):
        buffer = kind(1 << 16, peers.box(observations), spaces.Box(-1, 1, actions.shape[1:]), device="cpu")
        ends = itertools.cycle((np.arange(1000) == 999)[:, None])

        def add(buffer=buffer, ends=ends):
            buffer.add(observations, observations, actions, rewards, next(ends), [{}])

        for _ in range(1 << 16):
            add()
        adds[name] = add
        samples[name] = partial(buffer.sample, BATCH)
    return {"add": adds, "sample": samples}


def microseconds(contestants, calls, rounds):
    """The mean CPU time of a call, so that rare commits count in full. The time of all other threads counts as ours."""

    def take_turns(count):
        seconds = dict.fromkeys(contestants, 0.0)
        before = time.process_time()
        for _, (name, function) in itertools.product(range(count), contestants.items()):
            start = time.thread_time()
            for _ in range(calls):
                function()
            seconds[name] += time.thread_time() - start
        time.sleep(0.7)  # our last episodes are committed in the background
        seconds["replaystore"] += time.process_time() - before - sum(seconds.values())
        return seconds

    take_turns(rounds // 4)  # to warm up
    return {name: 1e6 * total / (calls * rounds) for name, total in take_turns(rounds).items()}


def _one_environment(prioritized, calls):
    flat = _transitions()
    return {length: microseconds(one_environment(flat, length, prioritized), calls, rounds=40) for length in LENGTHS}


def newest_step():
    return _one_environment(False, 500)


def priorities():
    return _one_environment(True, 250)


def many():
    flat = _transitions()
    return {length: microseconds(many_environments(flat, length), 250, rounds=20) for length in LENGTHS}


def stable_baselines():
    return {call: microseconds(contestants, 500, rounds=12) for call, contestants in stable_baselines_buffers().items()}
