"""Edits done the slow way, on a dict of episodes, and a comparison of that with a dataset."""

import copy

import numpy as np

from replaystore._nesting import flatten, is_under, nest

LABELS = ("terminated", "resumed", "split", "metadata")


def flat(episode):
    arrays = flatten({key: value for key, value in episode.items() if key not in LABELS})
    return {name: np.asarray(rows) for name, rows in arrays.items()}


class Model:
    """It has the methods of a writer. Every episode needs rewards and a split."""

    def __init__(self, keep_episodes=None):
        self.rows, self.labels, self.next_id = {}, {}, 0
        self.keep_episodes = keep_episodes

    def after(self, edit):
        new = copy.deepcopy(self)
        edit(new)
        return new

    def add_episode(self, **episode):
        self.rows[self.next_id] = flat(episode)
        given = {key: episode[key] for key in LABELS if key in episode}
        self.labels[self.next_id] = {"terminated": False, "resumed": False, "metadata": {}} | given
        self.next_id += 1
        self.delete([i for i in self.rows if i < self.next_id - (self.keep_episodes or self.next_id)])

    def delete(self, ids):
        for i in np.ravel(ids).tolist():
            del self.rows[i], self.labels[i]

    def update(self, ids, metadata=None, **labels):
        for i in np.ravel(ids).tolist():
            self.labels[i] |= {key: value for key, value in labels.items() if value is not None}
            self.labels[i]["metadata"] = self.labels[i]["metadata"] | (metadata or {})

    def trim(self, ids, start=0, stop=None):
        for i in np.ravel(ids).tolist():
            steps = len(self.rows[i]["rewards"])
            low, high, _ = slice(start, stop).indices(steps)
            seen = max(map(len, self.rows[i].values())) > steps or high < steps
            for name, rows in self.rows[i].items():
                is_state = len(rows) > steps or name.startswith("observations")
                self.rows[i][name] = rows[low : high + (is_state and seen)]
            self.labels[i]["terminated"] &= high == steps

    def add_field(self, name, values, **options):
        for i, rows in self.rows.items():
            rows[name] = np.asarray(values(nest(rows) | self.labels[i]))

    def drop_field(self, name):
        self.rows = {i: {k: v for k, v in rows.items() if not is_under(k, name)} for i, rows in self.rows.items()}

    def rename_field(self, old, new):
        for i, rows in self.rows.items():
            self.rows[i] = {new + k.removeprefix(old) if is_under(k, old) else k: v for k, v in rows.items()}

    def episodes(self):
        return [nest(self.rows[i]) | self.labels[i] for i in self.rows]

    def contents(self):
        return _comparable(self.rows, self.episodes())


def _comparable(ids, episodes):
    return {
        i: ({name: rows.tolist() for name, rows in flat(episode).items()}, [episode[key] for key in LABELS])
        for i, episode in zip(ids, episodes, strict=True)
    }


def contents_of(data):
    """What `Model.contents` gives."""
    return _comparable(data.ids.tolist(), data)


def check_transitions(sampler, model):
    """Every item of a sampler of one-step transitions is the model's."""
    batch = flatten(sampler.take(range(len(sampler))))
    counts = {i: len(rows["observations/state"]) - 1 for i, rows in model.rows.items()}
    for k, (i, t) in enumerate(zip(batch["episode_id"].tolist(), batch["t"].tolist(), strict=True)):
        rows = model.rows[i]
        for name in rows.keys() & batch.keys():
            assert np.array_equal(batch[name][k], rows[name][t].astype(batch[name].dtype)), (name, i, t)
        is_last = t == len(rows["rewards"]) - 1
        assert batch["terminations"][k] == (is_last and model.labels[i]["terminated"])
        if t < counts[i]:
            assert np.array_equal(batch["next_observations/state"][k], rows["observations/state"][t + 1])
    assert len(sampler) >= sum(counts.values())
