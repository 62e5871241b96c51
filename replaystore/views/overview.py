"""The main facts about a dataset, gathered once for the command line, reports and dataset cards."""

import math
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaystore.schema import Field
from replaystore.storage.sources.base import ByteSource
from replaystore.views.statistics import tally
from replaystore.views.train_statistics import train_statistics
from replaystore.views.view import View


@dataclass(frozen=True)
class Spread:
    """Of one finite number per episode."""

    mean: float
    std: float
    min: float
    median: float
    max: float


@dataclass(frozen=True)
class SplitOverview:
    episodes: int
    steps: int
    mean_return: float | None


@dataclass(frozen=True)
class FieldOverview:
    kind: str
    shape: list[int]
    dtype: str
    compression: str
    column_names: list[str] | None
    bytes_on_disk: int | None
    nonfinite: int | None  # None if they were not counted


@dataclass(frozen=True)
class Overview:
    """None stands for what is unknown. All text comes from the store as it is: escape it wherever it is shown."""

    store: str
    version: int
    fingerprint: str
    description: str | None
    license: str | None
    citation: str | None
    environment: str | None
    fps: float | None
    episodes: int
    steps: int
    terminated: int
    truncated: int
    without_last_observation: int
    lengths: Spread | None
    returns: Spread | None
    splits: dict[str, SplitOverview]
    fields: dict[str, FieldOverview]
    bytes_on_disk: int | None  # of the whole store's files, whatever is selected
    saved_stats: list[str]

    def to_dict(self) -> dict[str, Any]:
        """Strict JSON."""
        return asdict(self)


def overview(view: View, *, scan: bool | None = None) -> Overview:
    """Reads the episode table and the rewards. With `scan` it counts non-finite values too: by default, if local."""
    attrs = view.attrs
    spans, root, source = view.spans, view.snapshot.root, view.snapshot.source
    lengths, returns, sizes = spans.steps, view.returns(), _sizes(source)
    nonfinite = _nonfinite(view) if (not source.remote if scan is None else scan) else {}
    splits = {}
    for number, name in enumerate(root.splits):
        members = spans.splits == number
        spread = _spread(returns[members])
        splits[name] = SplitOverview(int(members.sum()), int(lengths[members].sum()), spread.mean if spread else None)
    fields = {
        name: FieldOverview(
            kind=field.kind,
            shape=list(field.shape),
            dtype=field.dtype.name,
            compression=field.compression,
            column_names=column_names(attrs, field),
            bytes_on_disk=sizes.get(root.layouts[name].name) if name in root.fields else None,
            nonfinite=nonfinite.get(name) if field.dtype.kind == "f" else 0,
        )
        for name, field in view.fields.items()
    }
    env = attrs.get("env")
    return Overview(
        store=source.location,
        version=view.version,
        fingerprint=view.fingerprint,
        description=_text(attrs.get("description")),
        license=_text(attrs.get("license")),
        citation=_text(attrs.get("citation")),
        environment=_text(env.get("id") if isinstance(env, dict) else env),
        fps=frames_per_second(attrs),
        episodes=len(spans),
        steps=spans.total_steps,
        terminated=int(spans.terminated.sum()),
        truncated=int((~spans.terminated).sum()),
        without_last_observation=int(spans.lacks_last.sum()),
        lengths=_spread(lengths),
        returns=_spread(returns),
        splits=splits,
        fields=fields,
        bytes_on_disk=sum(sizes.values()) if sizes else None,
        saved_stats=list(root.statistics),
    )


def column_names(attrs: dict[str, Any], field: Field) -> list[str] | None:
    """The name of each value in a row, if the store's attributes give one for each."""
    by_field = attrs.get("column_names")
    names = by_field.get(field.name) if isinstance(by_field, dict) else None
    return list(map(str, names)) if isinstance(names, list) and len(names) == math.prod(field.shape) else None


def frames_per_second(attrs: dict[str, Any]) -> float | None:
    fps = attrs.get("fps")
    return fps if isinstance(fps, int | float) and not isinstance(fps, bool) and 0 < fps < 1e12 else None


def _text(value: Any) -> str | None:
    return value if isinstance(value, str) and value else None


def _spread(values: NDArray[Any]) -> Spread | None:
    finite = values[np.isfinite(values)].astype(np.float64)
    if not len(finite):
        return None
    unit = 2.0 ** (math.frexp(np.abs(finite).max())[1] - 1)  # keeps the squares of huge values finite
    return Spread(*(float(summary(finite / unit)) * unit for summary in (np.mean, np.std, np.min, np.median, np.max)))


def _nonfinite(view: View) -> dict[str, int]:
    """For a whole store, its statistics already hold the counts of the train split, and only the rest is read."""
    names = [name for name, field in view.fields.items() if field.dtype.kind == "f"]
    counts, in_train = dict.fromkeys(names, 0), view.spans.splits == 0
    whole = view.spans.cuts is None and not view.assigned and np.array_equal(view.spans.rows, view.snapshot.live_rows())
    if whole and in_train.any():
        counts = {name: int(field.nonfinite.sum()) for name, field in train_statistics(view, names).items()}
        view = replace(view, spans=view.spans[~in_train])
    for name in names if len(view.spans) else ():
        counts[name] += int(tally(view, name).total.nonfinite.sum())
    return counts


def _sizes(source: ByteSource) -> dict[str, int]:
    """The bytes under each folder at the store's top, and under "." of the other files. Links are not followed."""
    if source.remote:
        return {}
    if os.path.isfile(source.location):
        return {".": os.path.getsize(source.location)}
    sizes: dict[str, int] = {}
    for folder, _, files in os.walk(source.location):
        top = os.path.relpath(folder, source.location).partition(os.sep)[0]
        for file in files:
            with suppress(FileNotFoundError):  # a writer is at work
                sizes[top] = sizes.get(top, 0) + os.lstat(os.path.join(folder, file)).st_size
    return sizes
