"""Turning a sampler's `normalize` argument into a `Normalizer`, with the right statistics."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from replaystore._caller import warn
from replaystore._nesting import is_under
from replaystore.dataset import Dataset, is_partition, train_episodes, view_of
from replaystore.errors import InvalidTypeError, InvalidValueError
from replaystore.sampling.batch.builder import BatchBuilder
from replaystore.sampling.batch.gather import Gatherer
from replaystore.sampling.batch.hindsight import Hindsight
from replaystore.sampling.batch.raw_batch import overlap
from replaystore.sampling.derivations import Relative
from replaystore.sampling.derived_statistics import DerivedField, derived_fields, derived_statistics
from replaystore.schema import Field, is_encoded
from replaystore.stats import Normalizer, Stats
from replaystore.stats.mixture import MIXING_LEVELS
from replaystore.views.statistics import numeric_paths, summarize
from replaystore.views.train_statistics import train_statistics


def fields_of(builder: BatchBuilder) -> dict[str, Field]:
    """The data's fields, and the keys that `derive` adds or puts in their place."""
    derived = derived_fields(builder)
    stored = builder.data.fields
    return {path: stored[path] for path in stored if not any(overlap(path, key) for key in derived)} | derived


def default_stats(
    builder: BatchBuilder, fields: Mapping[str, Field], paths: list[str], quantiles: Iterable[float] | float = ()
) -> Stats:
    """Statistics of `train_episodes`, whatever the builder's data selects. `fields` are from `fields_of`."""
    quantiles = tuple(quantiles) if isinstance(quantiles, Iterable) else (quantiles,)
    derived = [path for path in paths if isinstance(fields[path], DerivedField)]
    stored = [path for path in paths if path not in derived]
    found = _stored_stats(builder.data, builder.config.hindsight, stored, quantiles)
    return Stats({**found, **derived_statistics(builder, derived, quantiles)}) if derived else found


def _stored_stats(data: Dataset, hindsight: Hindsight | None, names: list[str], quantiles: tuple[float, ...]) -> Stats:
    view = view_of(data)
    goals = {hindsight._achieved, hindsight._desired} if hindsight else set()
    paths = set(names)
    if paths.isdisjoint(goals) and any(is_encoded(view.fields[path]) for path in goals):
        hindsight = None  # nothing is decoded unless it is asked for
    else:
        paths |= goals
    stored, assigned = sorted(paths - view.assigned.keys()), sorted(paths & view.assigned.keys())
    if quantiles or is_partition(data):
        train = view_of(train_episodes(data))
        found = dict(summarize(train, stored, quantiles))
        if hindsight and quantiles:
            found |= summarize(train, sorted(goals), quantiles + MIXING_LEVELS)
    else:
        found = dict(train_statistics(view, stored))
    if assigned and len(own_train := train_episodes(data, assigned)):
        found |= own_train.stats(assigned, quantiles=quantiles)
    if hindsight is None:
        return Stats(found)
    return Stats(found)._with_mixture(hindsight._desired, hindsight._achieved, hindsight._chance, quantiles)


def normalizer_for(normalize: Any, builder: BatchBuilder) -> Normalizer | None:
    if isinstance(normalize, np.bool_):
        normalize = bool(normalize)
    if normalize is None or normalize is False:
        return None
    if isinstance(normalize, Normalizer):
        return normalize
    if isinstance(normalize, Stats):
        return Normalizer(normalize)
    if normalize is True:
        fields = fields_of(builder)
        observed = [path for path in fields if is_under(path, "observations")]
        floats = [path for path in observed if fields[path].dtype.kind == "f"]
        if not floats and any(is_encoded(fields[path]) for path in observed):
            return Normalizer(Stats({}), fields=[])  # it warns that nothing is normalised
        return Normalizer(default_stats(builder, fields, floats or observed))
    if isinstance(normalize, str | list | tuple | set):
        fields = fields_of(builder)
        paths = numeric_paths(normalize, fields)
        data = builder.data
        if not view_of(data).assigned.keys().isdisjoint(paths) and not len(train_episodes(data, paths)):
            raise InvalidValueError(
                "Assigned fields have train statistics only where there are train episodes. "
                "Pass the train sampler's: normalize=train_sampler.normalizer."
            )
        return Normalizer(default_stats(builder, fields, paths), fields=paths)
    raise InvalidTypeError(
        f"normalize must be a bool, a list of fields, a Stats or a Normalizer, not {normalize!r:.80}."
    )


def live_normalizer_for(normalize: Any, builder: BatchBuilder) -> Normalizer | None:
    finished = builder.data
    if isinstance(normalize, bool | np.bool_ | str | list | tuple | set) and normalize:
        require_finished_episodes(
            finished,
            "Leave out normalize=, and after the first episodes set "
            "sampler.normalizer = rs.Normalizer(sampler.stats()).",
        )
    return normalizer_for(normalize, builder)


def require_finished_episodes(data: Dataset, advice: str) -> None:
    """For a live sampler, whose store may still be empty."""
    if not len(view_of(data).whole_store().spans):
        raise InvalidValueError(f"Statistics are of finished episodes, and there is none yet. {advice}")


def checked_paths(builder: BatchBuilder, normalizer: Normalizer | None) -> list[str] | None:
    """Check that the normalizer fits, and return the fields and keys that batches hold; None if that is not yet known.

    With `derive`, this makes a small batch.
    """
    builder = builder.with_normalizer(normalizer)
    if not builder.reader.fields or (builder.config.derive and not len(builder)):
        return None
    paths = list(builder.key_paths.values())
    if builder.config.derive:
        paths += builder.make(np.arange(3) % len(builder), np.arange(3), Gatherer(prefetch=False))
    return paths


def warn_if_unsuited(normalizer: Normalizer | None, builder: BatchBuilder, paths: list[str] | None) -> None:
    """Warn if the normalizer covers none of `paths`, which are from `checked_paths`, or describes other values."""
    if normalizer is None or not normalizer._affines:  # an empty one already warned when it was made
        return
    if paths is not None and normalizer._affines.keys().isdisjoint(paths):
        warn(
            f"Nothing is normalised: the normalizer is for {', '.join(normalizer._affines)}, which this sampler does "
            "not read. Add that to fields=, or name other fields in normalize=."
        )
    if normalizer._options is None:  # only the user knows what their own values describe
        return
    made_relative = {each._field for each in builder.config.derive if isinstance(each, Relative)}
    for path, relative in normalizer._relative.items():
        if relative is False and path in made_relative:
            warn(
                f"rs.relative changes {path!r}, but the normalizer's statistics are not from stats() of a sampler with "
                f"it. Those of the stored values scale relative ones wrongly. Use normalize=[{path!r}], or make the "
                "normalizer from sampler.stats()."
            )
        elif relative and path not in made_relative and (paths is None or path in paths):
            warn(
                f"The normalizer's statistics of {path!r} are of relative values, but this sampler has no rs.relative "
                "for it. Give it the same derive=, or make the normalizer from its own stats()."
            )


def warn_of_nothing_to_refit(owner: str) -> None:
    warn(
        f"renormalize=True did nothing: {owner} has no normalizer to refit. "
        "Set one with sampler.normalizer = rs.Normalizer(sampler.stats())."
    )


def refitted(normalizer: Normalizer, builder: BatchBuilder) -> Normalizer:
    fields = fields_of(builder)
    paths = [path for path in fields if path in normalizer._affines]
    if not paths:
        return normalizer
    return normalizer._refit(default_stats(builder, fields, paths, normalizer._quantiles_needed))
