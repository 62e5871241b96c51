"""Turning a sampler's `normalize` argument into a `Normalizer`, with the right statistics."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from replaystore._caller import warn
from replaystore._nesting import is_under
from replaystore.dataset import Dataset, is_partition, view_of
from replaystore.errors import InvalidTypeError, InvalidValueError
from replaystore.sampling.batch.hindsight import Hindsight
from replaystore.schema import is_encoded
from replaystore.stats import Normalizer, Stats
from replaystore.stats.mixture import MIXING_LEVELS
from replaystore.views.selections import InSplit
from replaystore.views.statistics import numeric_paths, summarize
from replaystore.views.train_statistics import train_statistics


def default_stats(
    data: Dataset, hindsight: Hindsight | None, paths: Iterable[str], quantiles: Iterable[float] = ()
) -> Stats:
    """Statistics of the whole snapshot's train split, whatever `data` selects.

    Assigned fields exist only for the selection, so their statistics come from its train episodes.
    """
    if is_partition(data):
        raise InvalidValueError(
            "The store's train statistics would leak this partition's validation episodes into training. "
            'Pass those of its own train part: normalize=parts["train"].stats().'
        )
    view, quantiles = view_of(data), tuple(quantiles)
    goals = {hindsight._achieved, hindsight._desired} if hindsight else set()
    paths = set(paths)
    if paths.isdisjoint(goals) and any(is_encoded(view.fields[path]) for path in goals):
        hindsight = None  # nothing is decoded unless it is asked for
    else:
        paths |= goals
    stored, assigned = sorted(paths - view.assigned.keys()), sorted(paths & view.assigned.keys())
    if quantiles:
        whole = view.whole_store()
        store_train = replace(whole, spans=InSplit(0)(whole.spans))
        found = dict(summarize(store_train, stored, quantiles))
        if hindsight:
            found |= summarize(store_train, sorted(goals), quantiles + MIXING_LEVELS)
    else:
        found = dict(train_statistics(view, stored))
    if assigned and len(train := data.split("train")):
        found |= train.stats(assigned, quantiles=quantiles)
    if hindsight is None:
        return Stats(found)
    return Stats(found)._with_mixture(hindsight._desired, hindsight._achieved, hindsight._chance, quantiles)


def normalizer_for(normalize: Any, data: Dataset, hindsight: Hindsight | None) -> Normalizer | None:
    fields = view_of(data).fields
    if isinstance(normalize, np.bool_):
        normalize = bool(normalize)
    if normalize is None or normalize is False:
        return None
    if isinstance(normalize, Normalizer):
        return normalize
    if isinstance(normalize, Stats):
        return Normalizer(normalize)
    if normalize is True:
        observed = [path for path in fields if is_under(path, "observations")]
        floats = [path for path in observed if fields[path].dtype.kind == "f"]
        if not floats and any(is_encoded(fields[path]) for path in observed):
            return Normalizer(Stats({}), fields=[])  # it warns that nothing is normalised
        return Normalizer(default_stats(data, hindsight, floats or observed))
    if isinstance(normalize, str | list | tuple | set):
        paths = numeric_paths(normalize, fields)
        if not view_of(data).assigned.keys().isdisjoint(paths) and not len(data.split("train")):
            raise InvalidValueError(
                "Assigned fields have train statistics only where there are train episodes. "
                "Pass the train sampler's: normalize=train_sampler.normalizer."
            )
        return Normalizer(default_stats(data, hindsight, paths), fields=paths)
    raise InvalidTypeError(
        f"normalize must be a bool, a list of fields, a Stats or a Normalizer, not {normalize!r:.80}."
    )


def live_normalizer_for(normalize: Any, finished: Dataset, hindsight: Hindsight | None) -> Normalizer | None:
    needs_statistics = isinstance(normalize, bool | np.bool_ | str | list | tuple | set) and normalize
    if needs_statistics and not len(view_of(finished).whole_store().spans):
        raise InvalidValueError(
            "Statistics are of finished episodes, and there is none yet. Leave out normalize=, and after the first "
            "episodes set sampler.normalizer = rs.Normalizer(sampler.stats())."
        )
    return normalizer_for(normalize, finished, hindsight)


def warn_if_unused(normalizer: Normalizer | None, paths: Iterable[str]) -> None:
    """Warn if the normalizer covers none of `paths`. An empty normalizer already warned when it was made."""
    if normalizer is not None and normalizer._affines and normalizer._affines.keys().isdisjoint(paths):
        warn(
            f"Nothing is normalised: the normalizer is for {', '.join(normalizer._affines)}, which this sampler does "
            "not read. Add that to fields=, or name other fields in normalize=."
        )


def refitted(normalizer: Normalizer, data: Dataset, hindsight: Hindsight | None) -> Normalizer:
    paths = [path for path in normalizer._affines if path in view_of(data).fields]
    if not paths:
        return normalizer
    return normalizer._refit(default_stats(data, hindsight, paths, normalizer._quantiles_needed))
