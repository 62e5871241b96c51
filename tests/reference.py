"""The slow, obvious model: samplers as plain loops over a list of episodes in memory."""

import numpy as np

from replaystore._nesting import flatten

BOOKKEEPING = ("terminated", "resumed", "split", "metadata")


class Episode:
    """An episode as `add_episode` takes it, with the last observation doubled if it was never seen."""

    def __init__(self, given, episode_id, first_t=0):
        arrays = {
            name: np.asarray(rows) for name, rows in flatten(given).items() if name.split("/")[0] not in BOOKKEEPING
        }
        self.id, self.first_t, self.T = episode_id, first_t, len(arrays["actions"])
        self.terminated, self.resumed = given.get("terminated", False), given.get("resumed", False)
        self.states = {name: rows for name, rows in arrays.items() if name.startswith(("observations", "hidden"))}
        self.steps = {name: rows for name, rows in arrays.items() if name not in self.states}
        self.last = len(next(iter(self.states.values()))) - 1
        if self.last < self.T:
            self.states = {name: np.concatenate([rows, rows[-1:]]) for name, rows in self.states.items()}

    def info(self, t):
        return {name[6:]: rows[t : t + 1] for name, rows in self.steps.items() if name.startswith("infos/")}


def stack(rows):
    return {key: np.stack([row[key] for row in rows]) for key in rows[0]}


def transition_starts(episodes, history=1):
    return [
        (episode, t)
        for episode in episodes
        for t in range(history - 1 if episode.resumed else 0, episode.T if episode.terminated else episode.last)
    ]


def window_starts(episodes, steps, stride=1, per_episode=None, frameskip=1, pad=(0, 0)):
    starts = []
    for episode in episodes:
        end = episode.T if episode.terminated or pad[1] else episode.last
        first, last = -pad[0] * frameskip, end - (steps - pad[1]) * frameskip
        times = range(first, last + 1, stride)
        if per_episode and times:
            times = sorted({first + j * (last - first) // max(per_episode - 1, 1) for j in range(per_episode)})
        starts += [(episode, t) for t in times]
    return starts


def outcome(episode, t, horizon, end, goal=None, reward_fn=None, terminated_fn=None):
    """Where a row's episode ends, whether it terminates there, and the rewards of all its steps."""
    terminated, rewards = episode.terminated, np.array(episode.steps["rewards"], float)
    if goal is None:
        return end, terminated, rewards
    achieved, desired = (episode.states[f"observations/{name}_goal"] for name in ("achieved", "desired"))
    if episode.last < end:
        end, terminated = episode.last, False
    if terminated and terminated_fn:
        terminated = not terminated_fn(achieved[end : end + 1], desired[end : end + 1], episode.info(end - 1))[0]
    for step in range(t, min(t + horizon, end)):
        arguments = achieved[step + 1 : step + 2], goal[None], episode.info(step)
        rewards[step] = reward_fn(*arguments)[0]
        if terminated_fn and terminated_fn(*arguments)[0]:
            return step + 1, True, rewards
    return end, terminated, rewards


def states_of(episode, goal):
    states = dict(episode.states)
    if goal is not None:
        states["observations/desired_goal"] = np.broadcast_to(goal, states["observations/desired_goal"].shape)
    return states


def transition(episode, t, n_step=1, gamma=0.99, history=1, summed=(), transform=None, affines=None, **hindsight):
    affines = affines or {}
    end = episode.T if episode.terminated else episode.last
    end, terminated, rewards = outcome(episode, t, n_step, end, **hindsight)
    m = min(n_step, end - t)
    row = {name: affines.get(name, np.asarray)(rows[t]) for name, rows in episode.steps.items()}
    terms = {name: episode.steps[name] for name in summed} | {"rewards": transform(rewards) if transform else rewards}
    for name, rows in terms.items():
        row[name] = np.float32(sum(gamma**i * np.float64(rows[t + i]) for i in range(m)))
    for name, rows in states_of(episode, hindsight.get("goal")).items():
        rows = affines.get(name, np.asarray)(rows)
        for key, now in [(name, t), *([("next_" + name, t + m)] if name.startswith("observations") else [])]:
            frames = [rows[s] if s >= 0 else np.zeros_like(rows[0]) for s in range(now - history + 1, now + 1)]
            row[key] = np.stack(frames) if history > 1 else frames[0]
    row["terminations"] = np.bool_(t + m == end and terminated)
    row["truncations"] = np.bool_(t + m == end and not terminated)
    row["discounts"] = np.float32(0 if row["terminations"] else gamma**m)
    return row | {"episode_id": np.int64(episode.id), "t": np.int64(episode.first_t + t)}


def window(episode, t, steps, frameskip=1, pad=(0, 0), transform=None, affines=None, **hindsight):
    affines = affines or {}
    end = episode.T if episode.terminated or pad[1] else episode.last
    end, terminated, rewards = outcome(episode, t, steps, end, **hindsight)
    rewards = transform(rewards) if transform else rewards
    times = [t + j * frameskip for j in range(steps + 1)]
    groups = [list(range(time, time + frameskip)) for time in times[:-1]]
    valid = np.array([group[0] >= 0 and group[-1] < end for group in groups])
    row = {name: rows[np.clip(times, 0, end)] for name, rows in states_of(episode, hindsight.get("goal")).items()}
    for name, rows in episode.steps.items():
        row[name] = rows[np.clip(groups if frameskip > 1 else times[:-1], 0, end - 1)]
    row = {name: affines.get(name, np.asarray)(rows) for name, rows in row.items()}
    row["rewards"] = np.float32(
        [rewards[group].sum() if real else 0 for group, real in zip(groups, valid, strict=True)]
    )
    over = valid & (np.array(times[1:]) == end)
    return row | {
        "valid": valid,
        "valid_states": np.array([0 <= time <= min(end, episode.last) for time in times]),
        "terminations": over & terminated,
        "truncations": over & (not terminated),
        "episode_id": np.int64(episode.id),
        "t": np.int64(episode.first_t + t),
    }


def step_starts(episodes):
    return [(episode, t) for episode in episodes for t in range(episode.T)]


def float_rewards(episode, transform):
    rewards = np.array(episode.steps["rewards"], float)
    return np.float32(transform(rewards) if transform else rewards)


def step(episode, t, offsets, transform=None, affines=None):
    affines = affines or {}
    observed = {path: rows[: episode.last + 1] for path, rows in episode.states.items()}
    row = {}
    for path, rows in (observed | episode.steps | {"rewards": float_rewards(episode, transform)}).items():
        rows = affines.get(path, np.asarray)(rows)
        row[path] = rows[t]
        for name in offsets:
            if f"{path}/".startswith(f"{name}/"):
                times = [t + offset for offset in offsets[name]]
                row[path] = rows[np.clip(times, 0, len(rows) - 1)]
                row[f"valid/{name}"] = np.array([0 <= time < len(rows) for time in times])
    return row | {
        "terminations": np.bool_(t == episode.T - 1 and episode.terminated),
        "truncations": np.bool_(t == episode.T - 1 and not episode.terminated),
        "episode_id": np.int64(episode.id),
        "t": np.int64(episode.first_t + t),
    }


def sequence_rows(episode, transform=None, affines=None):
    affines = affines or {}
    fields = {path: affines.get(path, np.asarray)(rows) for path, rows in (episode.states | episode.steps).items()}
    rewards = float_rewards(episode, transform)
    final = episode.T if episode.terminated else episode.last
    return [
        {path: fields[path][t] for path in episode.states}
        | {path: fields[path][t] if t < final else np.zeros_like(fields[path][0]) for path in episode.steps}
        | {
            "rewards": rewards[t - 1] if t else np.float32(0),
            "is_first": np.bool_(t == 0),
            "is_last": np.bool_(t == final),
            "is_terminal": np.bool_(t == final and episode.terminated),
            "valid_states": np.bool_(t <= episode.last),
            "episode_id": np.int64(episode.id),
            "t": np.int64(episode.first_t + t),
        }
        for t in range(final + 1)
    ]


def runs_of(rows, steps):
    return [stack(rows[start : start + steps]) for start in range(len(rows) - steps + 1)]


def sequences(episodes, steps, **options):
    return runs_of([row for episode in episodes for row in sequence_rows(episode, **options)], steps)
