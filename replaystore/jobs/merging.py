"""`rs.merge`: one new store from several datasets with the same fields."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from replaystore import _arguments as check
from replaystore import _progress
from replaystore._arrays import Ints
from replaystore.dataset import Dataset, create, open, view_of
from replaystore.errors import InvalidTypeError, InvalidValueError
from replaystore.jobs import task_indices
from replaystore.jobs.duplicates import Sources, describe_duplicates, first_copies
from replaystore.jobs.parts import add_once, require_totals, split_into_parts
from replaystore.schema import Field
from replaystore.storage.sources.locations import Location, writable_path
from replaystore.storage.store import staged
from replaystore.storage.tasks import run_task
from replaystore.views.common_attrs import common_attrs
from replaystore.views.joining import common_fields, common_options, short_names
from replaystore.views.tasks import FIELD as TASK_FIELD
from replaystore.views.view import EpisodeEntry, encode_metadata, parse_metadata

Input = Dataset | Location


class MergeWarning(UserWarning):
    """The merged store is complete, but something about it deserves a look."""


def merge(datasets: Iterable[Input] | Mapping[str, Input], path: Location, *, duplicates: str = "keep") -> Dataset:
    """Join datasets with the same fields, in order, into a new store that is created atomically.

    Episodes get new ids and keep their splits. Their metadata gains `origin_store` and `origin_id`, unless an
    earlier merge has set those. Of `attrs`, what all datasets agree on is kept. If one `task_index` stands for
    different tasks, that field is renumbered by each episode's `metadata["task"]`. Duplicates, attrs that differ and
    renumbered tasks are reported in warnings and in `attrs["merged"]`. Video and pictures are moved, not decoded.
    Compression follows the first dataset, unless another holds the field as video or pictures. The frames of the
    others are then coded without loss. Duplicates of such fields are found by their bytes, not their pixels.

    Args:
        datasets: datasets or their paths; or a dict of these by the name that `origin_store` is to have.
        duplicates: "keep" or "drop" each episode that equals an earlier one in every field.
    """
    drop = check.one_of("duplicates", duplicates, ("keep", "drop")) == "drop"
    sources = _open_named(datasets)
    fields = common_fields([(name, data.fields) for name, data in sources], "merge")
    renumberings, task_warnings = task_indices.reconcile(sources, fields)
    first = _first_copies(sources, fields, renumberings)
    kept = first == np.arange(len(first)) if drop else np.ones(len(first), bool)
    repeats, repeat_warnings = describe_duplicates(sources, first, kept)
    described = [(name, data) for name, data in sources if len(data)] or sources
    origin = "Each episode's metadata has its origin_store."
    attrs, differing, mixed = common_attrs([(n, d.attrs) for n, d in described], fields.keys(), "The new store", origin)
    messages = ["\n".join(mixed)] if mixed else []
    messages += task_warnings + repeat_warnings
    attrs["merged"] = {
        "sources": [
            {"name": name, "episodes": len(data), "fingerprint": data.fingerprint}
            | ({"task_index": {str(old): new for old, new in renumbering.items()}} if renumbering else {})
            for (name, data), renumbering in zip(sources, renumberings, strict=True)
        ],
        "duplicates": repeats,
        "differing_attrs": differing,
        "warnings": messages,
    }
    options = vars(common_options([view_of(data) for _, data in sources], fields))
    masks = np.split(kept, np.cumsum([len(data) for _, data in sources])[:-1])
    count, steps = 0, 0
    with staged(writable_path(path)) as target, _progress.task("Merging episodes", int(kept.sum())) as advance:
        with create(target, attrs=attrs, sync=False, **options):
            for (name, data), mask, renumbering in zip(sources, masks, renumberings, strict=True):
                for part in split_into_parts(data[mask]):
                    run_task(partial(_add_part, part, name, target, count, fields, renumbering))
                    count += len(part)
                    steps += part.num_steps
                    advance(len(part))
        require_totals(target, count, steps)
    for message in messages:
        warnings.warn(message, MergeWarning, stacklevel=2)
    return open(path)


def _first_copies(sources: Sources, fields: dict[str, Field], renumbering: list[dict[int, int]]) -> Ints:
    """`first_copies` by the values that the new store will hold, which for task indices are the new numbers."""
    views = [view_of(data) for _, data in sources]
    if not any(renumbering):
        return first_copies(views, list(fields))
    others = first_copies(views, [name for name in fields if name != TASK_FIELD])
    tasks = [key for view, new in zip(views, renumbering, strict=True) for key in task_indices.checksums(view, new)]
    _, first, which = np.unique(np.stack([others, tasks], axis=1), axis=0, return_index=True, return_inverse=True)
    return first[which.ravel()]


def _add_part(
    data: Dataset, name: str, target: str, start: int, fields: dict[str, Field], tasks: dict[int, int]
) -> None:
    def renumbered() -> Iterator[EpisodeEntry]:
        for new, (episode, old, split) in enumerate(view_of(data).stored_episodes(), start):
            metadata = {"origin_store": name, "origin_id": old} | parse_metadata(episode.metadata)
            if tasks:
                blocks = (task_indices.renumber(np.asarray(block), tasks) for block in episode.blocks[TASK_FIELD])
                episode = episode._replace(blocks={**episode.blocks, TASK_FIELD: blocks})
                metadata = task_indices.renumber_metadata(metadata, tasks)
            yield episode._replace(metadata=encode_metadata(metadata)), new, split

    add_once(target, start, fields, renumbered())


def _open_named(datasets: Any) -> Sources:
    if isinstance(datasets, Dataset | str) or not isinstance(datasets, Iterable):
        raise InvalidTypeError(f"merge takes a list of datasets or of their paths, not {datasets!r:.80}.")
    given = datasets.values() if isinstance(datasets, Mapping) else datasets
    opened = [item if isinstance(item, Dataset) else open(item) for item in given]
    if not opened:
        raise InvalidValueError("merge needs at least one dataset.")
    locations = [view_of(data).location for data in opened]
    names = map(str, datasets) if isinstance(datasets, Mapping) else short_names(locations)
    return list(zip(names, opened, strict=True))
