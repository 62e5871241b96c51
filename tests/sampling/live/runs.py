"""A random run of a live recorder, beside the same episodes as plain lists."""

import itertools

import numpy as np

import replaystore as rs
from replaystore._nesting import flatten, nest
from replaystore.views.splits import split_of
from tests import reference

STATES = ("observations/achieved_goal", "observations/desired_goal", "observations/joints", "hidden")


class Played:
    def __init__(self, episode_id, split, state, resumed=False):
        self.id, self.split, self.resumed = episode_id, split, resumed
        self.states, self.steps = [state], []
        self.terminated, self.is_open = False, True

    def given(self):
        """As `add_episode` takes it."""
        arrays = {name: np.stack([row[name] for row in rows]) for rows in (self.states, self.steps) for name in rows[0]}
        return nest(arrays) | {"terminated": self.terminated, "resumed": self.resumed}

    def model(self):
        episode = reference.Episode(self.given(), self.id)
        episode.is_open = self.is_open
        return episode


class Run:
    """`num_envs=None` is a recorder of one environment."""

    def __init__(self, seed, num_envs=None, path=None, end_chance=0.2, flush_every=None, **options):
        self.rng = np.random.default_rng(seed)
        self.options = {"val_fraction": 0} | options
        self.writer = rs.create(path, sync=False, **self.options)
        self.recorder = rs.Recorder(self.writer, num_envs=num_envs, flush_every=flush_every)
        self.recorder.live()
        self.is_vector, self.count = num_envs is not None, num_envs or 1
        self.end_chance, self.flush_every = end_chance, flush_every
        self.ids = itertools.count()
        self.finished, self.open = [], [None] * self.count

    def episodes(self, split=None):
        played = [*self.finished, *filter(None, self.open)]
        return [episode.model() for episode in played if episode.steps and split in (None, episode.split)]

    def state(self):
        goals = self.rng.integers(0, 3, (2, 1)).astype(np.float64)
        values = *goals, self.rng.normal(size=3).astype(np.float32), self.rng.normal(size=2).astype(np.float16)
        return dict(zip(STATES, values, strict=True))

    def batch(self, rows):
        return nest({name: np.stack([row[name] for row in rows]) for name in rows[0]} if self.is_vector else rows[0])

    def begin(self, env, state, before=None):
        episode_id = next(self.ids)
        split = before.split if before else split_of(episode_id, self.options["val_fraction"], 0)
        self.open[env] = Played(episode_id, split, state, resumed=before is not None)

    def end(self, env):
        episode, self.open[env] = self.open[env], None
        if episode and episode.steps:
            episode.is_open = False
            self.finished.append(episode)
        while len(self.finished) > 1 and (
            len(self.finished) > self.options.get("keep_episodes", np.inf)
            or sum(len(each.steps) for each in self.finished) > self.options.get("keep_steps", np.inf)
        ):
            del self.finished[0]
        return episode

    def cut(self, envs, ended=()):
        pieces = {env: self.end(env) for env in sorted([*envs, *ended])}
        for env in envs:
            self.begin(env, pieces[env].states[-1], pieces[env])

    def reset(self, envs):
        states = [self.state() for _ in range(self.count)]
        given = self.batch(states)
        mask = {"reset_mask": np.isin(np.arange(self.count), envs)} if self.is_vector else {}
        self.recorder.reset(given.pop("observations"), **given, **mask)
        for env in envs:
            self.end(env)
        for env in envs:
            self.begin(env, states[env])

    def act(self):
        """Make a random call, which is mostly a step."""
        choice = self.rng.random()
        if not all(self.open):
            self.reset(range(self.count))
        elif choice < 0.04:
            self.reset(np.flatnonzero(self.rng.random(self.count) < 0.5).tolist() or [0])
        elif choice < 0.08:
            self.recorder.flush()
            self.cut([env for env, episode in enumerate(self.open) if episode.steps])
        else:
            self.step()

    def step(self):
        rng, count = self.rng, self.count
        states, finals = ([self.state() for _ in range(count)] for _ in range(2))
        steps = [
            {"actions": rng.integers(-5, 5, 2, np.int16), "rewards": np.float64(rng.normal())}
            | {"costs": rng.random(2, np.float32), "infos/effort": np.float64(rng.random())}
            for _ in range(count)
        ]
        terminated, truncated = rng.random((2, count)) < self.end_chance / 2
        has_finals = self.is_vector and rng.random() < 0.7
        given = self.batch(states) | self.batch(steps)
        if has_finals:
            given |= {"final_" + name: value for name, value in self.batch(finals).items()}
        flags = (terminated, truncated) if self.is_vector else (terminated[0], truncated[0])
        self.recorder.step(given.pop("actions"), given.pop("rewards"), given.pop("observations"), *flags, **given)
        ended = np.flatnonzero(terminated | truncated).tolist()
        for env, episode in enumerate(self.open):
            episode.steps.append(steps[env])
            episode.terminated = bool(terminated[env])
            if env not in ended or not self.is_vector:
                episode.states.append(states[env])
            elif has_finals:
                episode.states.append(finals[env])
        self.cut(
            [env for env, e in enumerate(self.open) if len(e.steps) == self.flush_every and env not in ended], ended
        )
        for env in ended if self.is_vector else ():
            self.begin(env, states[env])


def transition_starts(episodes, n_step=1, history=1):
    starts = reference.transition_starts(episodes, history)
    return [(episode, t) for episode, t in starts if not episode.is_open or t + n_step <= episode.T]


def window_starts(episodes, steps, frameskip=1, per_episode=None, **options):
    starts = reference.window_starts(episodes, steps, frameskip=frameskip, per_episode=per_episode, **options)
    return [(e, t) for e, t in starts if not e.is_open or (t + steps * frameskip <= e.T and not per_episode)]


def names(batch):
    return list(zip(batch["episode_id"].tolist(), batch["t"].tolist(), strict=True))


def everything(sampler):
    return flatten(sampler.take(np.arange(len(sampler))))
