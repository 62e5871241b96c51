"""Checking the arguments that the samplers over one dataset share."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from replaystore._caller import warn
from replaystore._nesting import expand, is_under, stored_name
from replaystore.dataset import Dataset
from replaystore.errors import InvalidTypeError, InvalidValueError, UnknownNameError
from replaystore.recording.live import LiveEpisodes
from replaystore.sampling.batch.builder import NO_EPISODES
from replaystore.sampling.batch.config import SamplerConfig
from replaystore.sampling.batch.goals import Goals, checked_goals
from replaystore.sampling.batch.plan import Items
from replaystore.schema import ITEM_KEYS, Field, is_text
from replaystore.stats import Normalizer, Stats
from replaystore.views.resizing import Size, picture_sizes
from replaystore.views.statistics import numeric_paths

Normalize = bool | Iterable[str] | Stats | Normalizer | None
Resize = Sequence[int] | Mapping[str, Any] | None
# From the data's fields: those to read, and a function that completes `Items` with the arguments that name fields.
Select = Callable[[Mapping[str, Field]], tuple[list[str], Callable[[Items], Items]]]


def check_data(data: Any) -> None:
    """It must be live, or a dataset with episodes."""
    if not isinstance(data, Dataset | LiveEpisodes):
        raise InvalidTypeError(
            f"A sampler takes a Dataset, from rs.open(path) or writer.dataset(), or recorder.live(), not {data!r:.80}."
        )
    if isinstance(data, Dataset) and not len(data):
        raise InvalidValueError(NO_EPISODES)


def listed(names: Any) -> Any:
    """An iterator as a list, since a live sampler may read it later, and more than once."""
    return list(names) if isinstance(names, Iterator) else names


def resolve_paths(names: Any, fields: Mapping[str, Field]) -> list[str]:
    """The stored fields behind the batch keys or groups in `names`. None means all. Text must be named itself."""
    if names is None:
        observed = [path for path in fields if is_under(path, "observations")]
        if observed and all(is_text(fields[path]) for path in observed):
            warn(f"Batches have no observations, since text is read only if fields= names it: {observed!s:.200}.")
        return numeric_paths(None, fields)
    given = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    stored = [stored_name(name) for name in given if not (isinstance(name, str) and name in ITEM_KEYS)]
    if "task" in map(str, stored) and not any(is_under(path, "task") for path in fields):
        raise UnknownNameError("There is no field 'task'. If the episodes' metadata has it, pass metadata=['task'].")
    paths = [path for path in expand(stored, fields) if path in stored or not is_text(fields[path])]
    for name in stored:
        if not any(is_under(path, name) for path in paths):
            raise InvalidValueError(
                f"{name!r} holds only text, which is read only if fields= names it: {expand(name, fields)!s:.200}."
            )
    return paths


def _checked_sizes(
    resize: Resize, fields: Mapping[str, Field], paths: list[str], goals: Mapping[str, Goals]
) -> dict[str, Size]:
    """The new size of each picture field that batches hold."""
    held = {*paths, *(path for name, goal in goals.items() for path in goal._paths(name, fields, paths).values())}
    sizes = picture_sizes(fields, resize)
    if sizes and held.isdisjoint(sizes):
        raise InvalidValueError(
            f"resize is for {', '.join(sizes)}, which this sampler does not read. Add it to fields=."
        )
    return {path: size for path, size in sizes.items() if path in held}


def configured(
    select: Select, goals: Any, resize: Resize, config: SamplerConfig, fields: Mapping[str, Field]
) -> SamplerConfig:
    """`config` with the arguments that name fields."""
    paths, for_fields = select(fields)
    if config.hindsight is not None:
        config.hindsight._check(fields)
    goals = checked_goals(goals, fields)
    sizes = _checked_sizes(resize, fields, paths, goals)
    items, initial_items = for_fields(config.items), for_fields(config.initial_items)
    return replace(config, items=items, paths=paths, goals=goals, sizes=sizes, initial_items=initial_items)
