"""Resampling episodes: the folds of cross-validation, and the bootstrap."""

import itertools
from collections.abc import Sequence

import numpy as np

from replaystore._messages import counted
from replaystore.errors import InvalidValueError
from replaystore.views import splits
from replaystore.views.runs import Runs, find_runs
from replaystore.views.spans import Spans
from replaystore.views.view import View

Fold = tuple[Spans, Spans]  # train and val


def of_episodes(view: View, count: int, seed: int, by: str | None) -> list[Fold]:
    spans = view.spans
    ties: list[Sequence[object]] = [spans.ids.tolist(), find_runs(view).first.tolist()]
    if by is not None:
        ties.append(splits.group_labels(spans, view.metadata(), by))
    groups = _groups(spans.ids.tolist(), ties)
    if len(set(groups)) < count:
        kept = "one run" if by is None else f"one run, or of one {by!r},"
        raise InvalidValueError(
            f"There {'is' if len(set(groups)) == 1 else 'are'} only {counted(len(set(groups)), 'group')} for {count} "
            f'folds, since the episodes of {kept} stay together. Ask for fewer folds, or use along="run".'
        )
    vals = splits.along_episodes(spans, np.linspace(0, 1, count + 1), seed, list(map(str, groups)))
    return [(spans[~np.isin(spans.rows, val.rows)], val) for val in vals]


def _groups(ids: list[int], ties: Sequence[Sequence[object]]) -> list[int]:
    """The lowest id in each span's group. Two spans are in one group if any of `ties` has equal values for them."""
    parents = {episode_id: episode_id for episode_id in ids}

    def root(episode_id: int) -> int:
        while parents[episode_id] != episode_id:
            parents[episode_id] = parents[parents[episode_id]]
            episode_id = parents[episode_id]
        return episode_id

    for labels in ties:
        first_with: dict[object, int] = {}
        for episode_id, label in zip(ids, labels, strict=True):
            low, high = sorted([root(episode_id), root(first_with.setdefault(label, episode_id))])
            parents[high] = low
    return list(map(root, ids))


def of_stretches(view: View, count: int, along: str) -> list[Fold]:
    """Val is a stretch of each run or, along "time", of each span. Train is what lies before and after it."""
    spans = view.spans
    runs = find_runs(view) if along == "run" else Runs(np.arange(len(spans)), np.zeros_like(spans.rows), spans.steps)
    edges = splits.edges_in_runs(spans, runs, np.linspace(0, 1, count + 1))
    if not np.diff(edges, axis=0).any(axis=1).all():
        longest = "run" if along == "run" else "episode"
        raise InvalidValueError(
            f"Some of {count} folds would be empty, since the longest {longest} has {runs.steps.max(initial=0)} steps. "
            "Ask for fewer folds."
        )
    twice = spans[np.repeat(np.arange(len(spans)), 2)]
    folds = []
    for low, high in itertools.pairwise(edges):
        is_cut = high > low  # any other span stays whole
        starts = np.stack([edges[0], np.where(is_cut, high, edges[-1])], axis=1)
        stops = np.stack([np.where(is_cut, low, edges[-1]), edges[-1]], axis=1)
        folds.append((splits.pieces(twice, starts.ravel(), stops.ravel()), splits.pieces(spans, low, high)))
    return folds


def bootstrap(spans: Spans, seed: int) -> Spans:
    bits = np.random.PCG64(seed).random_raw(len(spans))  # unlike a Generator's methods, it is the same in every NumPy
    return spans[np.sort(bits % np.uint64(max(len(spans), 1))).astype(np.int64)]
