"""Building a store from independent parts, which are written in parallel and joined in order."""

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any

from replaystore import _progress
from replaystore.dataset import Dataset, Writer, append, open
from replaystore.dataset.runs import OpenRuns, Run, choose_split
from replaystore.jobs.parts import Job, Link, Part, WrittenPart, require_totals
from replaystore.schema import Field
from replaystore.storage.format.options import StoreOptions
from replaystore.storage.sources.locations import Location, writable_path
from replaystore.storage.store import staged
from replaystore.storage.tasks import run_task, run_tasks
from replaystore.views.view import checked_attrs


def build(
    path: Location,
    parts: Sequence[Part],
    *,
    description: str,
    finish: Callable[[Writer, list[Any]], None] | None = None,
    next_id: int | None = None,
    like: dict[str, Field] | None = None,
    **create_options: Any,
) -> tuple[Dataset, list[Any]]:
    """Write the episodes of all parts, in order, to a new store. Return it, and each part's return value.

    The store is created atomically. Each part is deleted once it is joined, so few are on the disk at a time.

    Args:
        parts: picklable functions that yield episode dicts. A part may be called more than once.
        description: for the progress bar.
        finish: called in this process with a writer and the results, before the store appears. It may set attrs
            or raise, and must add no episodes.
        next_id: if it is given, parts yield `NumberedEpisode`s with ids below it, and new ids start from it.
        like: fields to take kinds and compressions from, where the first episode and the options do not decide them.
        create_options: those of `rs.create`.
    """
    create_options.pop("sync", None)  # the store is synced once, when it is complete
    attrs = checked_attrs(create_options.pop("attrs", None))
    options = StoreOptions.checked(create_options)
    path = writable_path(path)
    with staged(path) as target:
        job = Job(target + ".parts", target, options, attrs, next_id, like or {})
        joined = []
        os.mkdir(job.scratch)
        try:
            with _progress.task(description, len(parts)) as advance:
                for written in _write_and_join(job, list(parts) or [tuple]):  # `tuple` is a part without episodes
                    joined.append(written)
                    advance(1)
        finally:
            os.rename(job.scratch, job.scratch + ".done")  # tasks that still run lose their folder, and so stop
            shutil.rmtree(job.scratch + ".done")
        results = [written.result for written in joined[: len(parts)]]
        totals = sum(written.episodes for written in joined), sum(written.steps for written in joined)
        require_totals(target, *totals)
        with append(target, sync=False) as writer:
            if finish is not None:
                finish(writer, results)
        require_totals(target, *totals)  # again, since that writer may have started from an old root
    return open(path), results


def _write_and_join(job: Job, parts: list[Part]) -> Iterator[WrittenPart]:
    """The job's first episode fixes the fields. A part that started earlier and inferred other fields is run again."""
    fields: dict[str, Field] = {}
    count = 0
    new_ids = 0
    runs = OpenRuns()
    attempts = (partial(job.attempt, part, k == 0, dict(fields)) for k, part in enumerate(parts))
    with closing(run_tasks(attempts)) as outcomes:
        for k, written in enumerate(outcomes):
            if written is None or (fields and written.episodes and written.fields != fields):
                written = run_task(partial(job.write, parts[k], False, fields))
            inherited = _inherited_splits(runs, written.links, job, new_ids)
            written = written._replace(links=[])
            if k == 0:
                os.rename(written.path, job.target)
            else:
                if written.episodes:
                    run_task(partial(job.join, written._replace(result=None), count, new_ids, inherited))
                shutil.rmtree(written.path)
            fields.update(written.fields)
            count += written.episodes
            new_ids += written.new_ids
            yield written


def _inherited_splits(runs: OpenRuns, links: list[Link], job: Job, given_before: int) -> dict[int, str]:
    """The splits of the next part's resumed episodes and pieces, by id, as one writer would choose them.

    Runs can span parts.
    """
    splits = {}
    run = Run()
    for link in links:
        episode_id = job.final_id(link.episode_id, given_before)
        follows = link.is_piece or link.first is not None
        run = run if link.is_piece else runs.find(link.first)
        split = choose_split(run, link.given, follows, episode_id, job.options)
        runs.leave_open(link.last, run)
        if follows:
            splits[episode_id] = split
    return splits
