"""The main facts about a dataset, shared by its card, `replaystore info` and the HTML report."""

import math
import os
from collections import Counter
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from replaystore._arrays import Array
from replaystore.schema import Field, dtype_name, is_encoded, is_text, row_bytes
from replaystore.storage.columns.encoded.column import EncodedColumn
from replaystore.storage.format import lossy, records
from replaystore.storage.format.root import bytes_array
from replaystore.views.spans import RowIndex
from replaystore.views.statistics import tally
from replaystore.views.train_statistics import train_statistics
from replaystore.views.view import View

_INDEX_BLOCK_ROWS = 1 << 18
METADATA_EPISODES = 1000


@dataclass(frozen=True)
class Spread:
    """Summary statistics of one number per episode, such as its return. Non-finite numbers are left out."""

    mean: float
    std: float
    min: float
    median: float
    max: float


@dataclass(frozen=True)
class SplitOverview:
    episodes: int
    steps: int
    returns: Spread | None

    @property
    def mean_return(self) -> float | None:
        return self.returns.mean if self.returns else None


class Overview:
    """A fact that needs more than the episode table is computed on first use. None means unknown.

    Text comes from the store unchanged, so escape it wherever it is shown. `scan` says whether a fact may take a pass
    over a field; by default it may for a local store only. No video, picture or text is ever decoded.
    """

    def __init__(self, view: View, *, scan: bool | None = None) -> None:
        self.view = view
        self._scan = not view.is_remote if scan is None else scan
        self.episodes = len(view.spans)
        self.steps = view.spans.total_steps
        self.terminated = int(view.spans.terminated.sum())
        self.truncated = self.episodes - self.terminated
        self.without_last_observation = int(view.spans.lacks_last.sum())
        self.lengths = _spread(view.spans.steps)
        self.description = _text(view.attrs.get("description"))
        self.license = _text(view.attrs.get("license"))
        self.citation = _text(view.attrs.get("citation"))
        env = view.attrs.get("env")
        self.environment = _text(env.get("id") if isinstance(env, dict) else env)
        self.fps = stated_fps(view)

    @cached_property
    def episode_returns(self) -> Array:
        return self.view.returns()

    @cached_property
    def returns(self) -> Spread | None:
        return _spread(self.episode_returns)

    @cached_property
    def splits(self) -> dict[str, SplitOverview]:
        codes, lengths = self.view.spans.splits, self.view.spans.steps
        splits = {}
        for code, name in enumerate(self.view.split_names):
            members = codes == code
            returns = _spread(self.episode_returns[members])
            splits[name] = SplitOverview(int(members.sum()), int(lengths[members].sum()), returns)
        return splits

    @cached_property
    def _first_metadata(self) -> list[dict[str, Any]]:
        return replace(self.view, spans=self.view.spans[:METADATA_EPISODES]).metadata()

    @property
    def metadata_keys(self) -> list[str]:
        """Of the first `METADATA_EPISODES` episodes."""
        return sorted({key for metadata in self._first_metadata for key in metadata})

    @property
    def tasks(self) -> dict[str, int]:
        """How many of the first `METADATA_EPISODES` episodes have each instruction, the most common first."""
        return dict(Counter(filter(None, map(instruction, self._first_metadata))).most_common())

    @cached_property
    def nonfinite(self) -> dict[str, int | None]:
        """The number of NaN and infinite values in each field."""
        floats = [name for name, field in self.view.fields.items() if field.dtype.kind == "f"]
        counts = _count_nonfinite(self.view, floats) if self._scan else dict.fromkeys(floats)
        return {name: counts.get(name, 0) for name in self.view.fields}

    @cached_property
    def _folder_bytes(self) -> list[dict[str, int]]:
        """For each store."""
        return [{} if self.view.is_remote else _bytes_by_folder(location) for location in self.view.locations]

    @property
    def bytes_on_disk(self) -> int | None:
        """The size of the whole store, whichever episodes are selected."""
        return sum(sum(sizes.values()) for sizes in self._folder_bytes) if all(self._folder_bytes) else None

    def field_bytes(self, name: str) -> int | None:
        """The size of one field in the whole store."""
        if name not in self.view.stored_fields:
            return None
        total = 0
        for store, sizes in zip(self.view.snapshot.stores, self._folder_bytes, strict=True):
            layouts = store.root.layouts
            folders = [layouts[array].name for array in (name, bytes_array(name)) if array in layouts]
            if folders and sizes.keys().isdisjoint(folders):  # a zip or a URL
                return None
            total += sum(sizes.get(folder, 0) for folder in folders)
        return total

    def decoded_bytes(self, name: str) -> int | None:
        """The size of one field in the whole store once it is decoded. Text is counted as UTF-8."""
        if name not in self.view.stored_fields:
            return None
        field, column = self.view.fields[name], self.view.column(name)
        rows = self._store_rows[field.kind]
        if not is_text(field):
            return rows.total * row_bytes(field)
        if not self._scan:
            return None
        runs = (
            rows.runs(at, min(at + _INDEX_BLOCK_ROWS, rows.total)) for at in range(0, rows.total, _INDEX_BLOCK_ROWS)
        )
        return sum(
            int(part.index.read_runs(own, counts[places])[:, records.SIZE].sum())
            for starts, counts in runs
            for part, places, own in column.by_part(starts)
            if isinstance(part, EncodedColumn)
        )

    @cached_property
    def _store_rows(self) -> dict[str, RowIndex]:
        spans = self.view.whole_store().spans
        return {kind: RowIndex(spans, kind) for kind in ("state", "step")}

    def to_dict(self) -> dict[str, Any]:
        """Return every fact, as strict JSON."""
        view = self.view
        facts: dict[str, Any] = {"store": view.location, "version": view.version, "fingerprint": view.fingerprint}
        attributes = ("description", "license", "citation", "environment", "fps")
        counts = ("episodes", "steps", "terminated", "truncated", "without_last_observation")
        facts |= {name: getattr(self, name) for name in attributes + counts}
        facts["lengths"] = asdict(self.lengths) if self.lengths else None
        facts["returns"] = asdict(self.returns) if self.returns else None
        facts["splits"] = {
            name: {"episodes": split.episodes, "steps": split.steps, "mean_return": split.mean_return}
            for name, split in self.splits.items()
        }
        facts["fields"] = {
            name: {
                "kind": field.kind,
                "shape": list(field.shape),
                "dtype": dtype_name(field.dtype),
                "compression": field.compression,
                "lossy": lossy_settings(view, field),
                "column_names": column_names(view.attrs, field),
                "bytes_on_disk": self.field_bytes(name),
                "bytes_decoded": self.decoded_bytes(name),
                "nonfinite": self.nonfinite[name],
            }
            for name, field in view.fields.items()
        }
        return facts | {"bytes_on_disk": self.bytes_on_disk, "saved_stats": view.statistics_names}


def stated_fps(view: View) -> float | None:
    """The steps a second, if the store's attributes give a usable number."""
    fps = view.attrs.get("fps")
    return fps if isinstance(fps, int | float) and not isinstance(fps, bool) and 0 < fps < 1e12 else None


def instruction(metadata: dict[str, Any]) -> str | None:
    """What the episode was meant to do, if its metadata says so in words."""
    return _text(metadata.get("task"))


def episode_shape(field: Field, separator: str = ", ") -> str:
    """The shape of a field in an episode of T steps, such as "T+1, 3"."""
    return separator.join(["T+1" if field.kind == "state" else "T", *map(str, field.shape)])


def lossy_settings(view: View, field: Field) -> str | None:
    """The lossy coding that the user asked for, as `compression=` spells it. None for bytes kept from a source."""
    settings = view.options.lossy_settings(field) if is_encoded(field) else None
    return None if settings is None else lossy.to_text(settings)


def storage_label(view: View, field: Field) -> str:
    """How a field is stored, such as "zstd" or "video (lossy)"."""
    if field.name in view.assigned:
        return "assigned"
    return f"{field.compression} (lossy)" if lossy_settings(view, field) else field.compression


def column_names(attrs: dict[str, Any], field: Field) -> list[str] | None:
    """The name of each value in a row, if the store's attributes give one for each."""
    by_field = attrs.get("column_names")
    names = by_field.get(field.name) if isinstance(by_field, dict) else None
    return list(map(str, names)) if isinstance(names, list) and len(names) == math.prod(field.shape) else None


def _text(value: Any) -> str | None:
    return value if isinstance(value, str) and value else None


def _spread(values: Array) -> Spread | None:
    finite = values[np.isfinite(values)].astype(np.float64)
    if not len(finite):
        return None
    unit = 2.0 ** (math.frexp(np.abs(finite).max())[1] - 1)  # keeps the squares of huge values finite
    return Spread(*(float(summary(finite / unit)) * unit for summary in (np.mean, np.std, np.min, np.median, np.max)))


def _count_nonfinite(view: View, names: list[str]) -> dict[str, int]:
    """For a whole store, the train statistics already hold the counts of that split, so only the rest is read."""
    counts = dict.fromkeys(names, 0)
    in_train = view.spans.splits == 0
    if view.has_stored_checksums and in_train.any() and np.array_equal(view.spans.rows, view.snapshot.live_rows()):
        counts = {name: int(field.nonfinite.sum()) for name, field in train_statistics(view, names).items()}
        view = replace(view, spans=view.spans[~in_train])
    if len(view.spans):
        for name in names:
            counts[name] += int(tally(view, name).total.nonfinite.sum())
    return counts


def _bytes_by_folder(path: str) -> dict[str, int]:
    """The bytes in each top-level folder of a store, and under "." the rest or the zip. Links are not followed."""
    if os.path.isfile(path):
        return {".": os.path.getsize(path)}
    sizes: dict[str, int] = {}
    for folder, _, files in os.walk(path):
        top = os.path.relpath(folder, path).partition(os.sep)[0]
        for file in files:
            with suppress(FileNotFoundError):  # a writer removed the file meanwhile
                sizes[top] = sizes.get(top, 0) + os.lstat(os.path.join(folder, file)).st_size
    return sizes
