"""`replaystore stats`."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import click

import replaystore as rs
from replaystore._messages import counted
from replaystore.cli._options import open_stores, scheduler, stores
from replaystore.cli._output import console, number, table, text
from replaystore.errors import InvalidValueError

if TYPE_CHECKING:
    from replaystore._arrays import Array
    from replaystore.stats import FieldStats

_MAX_FEATURES = 64  # shown for each field, unless --field is given


@click.command("stats")
@stores()
@click.option("--split", metavar="NAME", help="Only the episodes of this split.  [default: all episodes]")
@click.option("--field", "fields", metavar="NAME", multiple=True, help="Only this field or group. May be repeated.")
@click.option(
    "--quantile", "levels", metavar="Q", type=click.FloatRange(0, 1), multiple=True, help="Add this quantile, 0 to 1."
)
@click.option("--save", metavar="NAME", help="Keep the result in the store, for data.stored_stats(NAME).")
@click.option("--json", "as_json", is_flag=True, help="Print the statistics as JSON.")
@scheduler
def command(
    store: Sequence[str],
    split: str | None,
    fields: Sequence[str],
    levels: Sequence[float],
    save: str | None,
    as_json: bool,
) -> None:
    """Show the mean, spread and range of each feature.

    Images are summarised by channel; video, JPEG and PNG from a sample of 1,000 frames. Text is skipped. NaN and
    infinite values are counted and left out. Several stores are pooled.

    \b
    Examples:
      replaystore stats cheetah.zarr --field observations
      replaystore stats cheetah.zarr --split train --quantile 0.01 --quantile 0.99 --save v1
    """
    from replaystore.dataset import view_of

    if save is not None and len(store) > 1:
        raise click.UsageError("--save keeps statistics in the one store that they describe. Use --json instead.")
    data = open_stores(store)
    view = view_of(data)
    if save is not None and not view.is_live:  # refused now, since the statistics may take long
        raise InvalidValueError("--save needs a store in a local folder. Use `replaystore copy` first.")
    if save in ("train", *view.statistics_names):
        raise InvalidValueError(f"The store already has statistics named {save!r}. Choose another name.")
    if split is not None:
        data = data.split(split)
    levels = sorted(set(levels))
    stats = data.stats(fields or None, quantiles=levels)
    if save is not None:
        with rs.append(store[0]) as writer:
            writer.save_stats(save, stats)
    if as_json:
        by_field = {name: _to_json(field, levels) for name, field in stats.items()}
        summary = {"split": split, "episodes": len(data), "steps": data.num_steps, "saved_as": save}
        click.echo(json.dumps(summary | {"fields": by_field}, allow_nan=False))
    else:
        _show(data, stats, levels, split, show_all=bool(fields))
        if save is not None:
            click.echo(f"\nSaved as {save!r}.")


def _to_json(field: "FieldStats", levels: Sequence[float]) -> dict[str, Any]:
    import numpy as np

    def to_list(values: "Array") -> Any:
        return np.where(np.isfinite(values), values.astype(object), np.array(None)).tolist()

    entries = {name: to_list(getattr(field, name)) for name in ("count", "nonfinite", "mean", "std", "min", "max")}
    entries["quantiles"] = {str(q): to_list(field.quantile(q)) for q in levels}
    return entries | ({"sampled": True} if field.sampled else {})


def _show(data: "rs.Dataset", stats: "rs.Stats", levels: Sequence[float], split: str | None, show_all: bool) -> None:
    from replaystore.views.statistics import SAMPLE_FRAMES

    any_nonfinite = any(field.nonfinite.any() for field in stats.values())
    headings = ["mean", "std", "min", *(f"{100 * q:g}%" for q in levels), "max"]
    if any_nonfinite:
        headings.append("non-finite")
    rows = []
    truncated = False
    for name, field in stats.items():
        columns = [field.mean, field.std, field.min, *map(field.quantile, levels), field.max]
        shown = field.count.size if show_all else min(field.count.size, _MAX_FEATURES)
        for k, label in zip(range(shown), _feature_labels(data, name, field.count.shape), strict=False):
            nonfinite = [f"{field.nonfinite.flat[k]:,}"] if any_nonfinite else []
            rows.append([name if k == 0 else "", label, *(number(column.flat[k]) for column in columns), *nonfinite])
        if shown < field.count.size:
            rows.append(["", f"{field.count.size - shown:,} more"])
            truncated = True
    screen = console()
    scope = "All splits" if split is None else f"Split {split}"
    screen.print(text(f"{scope}: {counted(len(data), 'episode')}, {counted(data.num_steps, 'step')}", "bold"))
    screen.print("", table(["field", "feature"], headings, rows))
    if sampled := [name for name, field in stats.items() if field.sampled]:
        screen.print(text(f"\nEstimated from a sample of {SAMPLE_FRAMES:,} frames: {', '.join(sampled)}."))
    if truncated:
        screen.print("\n--field NAME shows every feature of a field.")


def _feature_labels(data: "rs.Dataset", name: str, shape: tuple[int, ...]) -> Iterator[str]:
    """A name for each of a field's features."""
    import numpy as np

    from replaystore.views.overview import column_names

    field = data.fields[name]
    if shape != field.shape:
        return (f"channel {k}" for k in range(math.prod(shape)))
    return iter(column_names(data.attrs, field) or (",".join(map(str, index)) for index in np.ndindex(shape)))
