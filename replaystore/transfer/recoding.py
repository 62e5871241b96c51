"""`CopyPlan`: what a saved copy holds, given the `compression=` and `resize=` of `save`."""

import copy
import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from replaystore._arrays import Array
from replaystore._caller import warn
from replaystore._nesting import is_under
from replaystore.schema import Field, check_field, is_encoded, is_text
from replaystore.storage.columns.base import Column
from replaystore.storage.columns.encoded.episode import checked
from replaystore.storage.format import lossy
from replaystore.storage.format.descriptions import SPACES
from replaystore.storage.format.documents import parse_object
from replaystore.storage.format.options import StoreOptions
from replaystore.storage.media.rows import EncodedRows
from replaystore.views.resizing import picture_sizes
from replaystore.views.spans import Spans
from replaystore.views.view import EpisodeEntry, View


@dataclass(frozen=True)
class CopyPlan:
    """The fields, options and attrs of a copy of `view`.

    Attributes:
        decoded: the columns of the fields that are resized, or decoded to be coded anew. All others are copied.
        resized: those of them whose shape changes.
    """

    view: View
    fields: dict[str, Field]
    options: StoreOptions
    attrs: dict[str, Any]
    decoded: dict[str, Column] = field(default_factory=dict)
    resized: frozenset[str] = frozenset()

    def episodes(self, spans: Spans) -> Iterator[EpisodeEntry]:
        """These spans of the view, as the copy gets them."""
        kinds = {self.fields[name].kind for name in self.decoded}
        runs = {kind: (spans.starts(kind), spans.counts(kind, with_copy=True)) for kind in kinds}
        for k, (episode, episode_id, split) in enumerate(replace(self.view, spans=spans).stored_episodes()):
            blocks = dict(episode.blocks)
            for name, column in self.decoded.items():
                start, count = (int(numbers[k]) for numbers in runs[self.fields[name].kind])
                blocks[name] = _after_checking(blocks[name], column.blocks(start, start + count))
            yield episode._replace(blocks=blocks), episode_id, split

    def statistics(self, name: str) -> bytes:
        """The statistics that were saved under this name, without those of resized fields."""
        data = self.view.snapshot.saved_statistics(name)
        saved = (parse_object(data) or {}) if self.resized else {}
        by_field = saved.get("fields")
        if not isinstance(by_field, dict) or self.resized.isdisjoint(by_field):
            return data
        warn(
            f"The saved statistics {name!r:.80} no longer hold for {sorted(self.resized & by_field.keys())!r:.300}, "
            "so the copy leaves those fields out of them. Compute them again from the copy."
        )
        kept = {path: stats for path, stats in by_field.items() if path not in self.resized}
        return json.dumps(saved | {"fields": kept}, separators=(",", ":")).encode()


def _after_checking(stored: Iterable[Array | EncodedRows], blocks: Iterator[Array]) -> Iterator[Array]:
    """Yield `blocks`, once the `stored` blocks that they are made from were read and matched their checksum."""
    for block in stored:
        if isinstance(block, EncodedRows):
            checked(block)
    yield from blocks


def plan_copy(view: View, attrs: dict[str, Any], compression: Any, resize: Any) -> CopyPlan:
    """Check the arguments of `save`. `attrs` are set over the view's."""
    if compression is None and resize is None:
        return CopyPlan(view, view.fields, view.options, view.attrs | attrs)
    asked = StoreOptions.checked({"compression": {} if compression is None else compression})
    asked.check_names(view.fields)
    columns = {name: view.column(name).resized(size) for name, size in picture_sizes(view.fields, resize).items()}
    resized = frozenset(name for name, column in columns.items() if column.shape != view.fields[name].shape)
    fields = {}
    decoded = {}
    lossy_choices = {}
    for name, old in view.fields.items():
        new = replace(old, shape=columns[name].shape) if name in resized else old
        settings = old_settings = view.options.lossy_settings(old) if is_encoded(old) else None
        if _is_named(new, asked):
            new = replace(new, compression=asked.compression_of(name, new.shape, new.dtype))
            settings = asked.lossy_settings(new)
        elif name in resized:
            new = replace(new, compression="png" if old.compression == "jpeg" else old.compression)
            settings = None
        check_field(new)
        fields[name] = new
        if settings is not None:
            lossy_choices[name] = lossy.to_text(settings)
        if name in resized:
            decoded[name] = columns[name]
        elif is_encoded(old) and (new, settings) != (old, old_settings):
            decoded[name] = view.column(name)
    asked.check_lossy_choices(fields.values())
    options = replace(view.options, compression=(lossy_choices or "auto") if fields else asked.compression)
    return CopyPlan(view, fields, options, _valid_attrs(view, resized, attrs) | attrs, decoded, resized)


def _is_named(known: Field, asked: StoreOptions) -> bool:
    """Whether `compression=` covers a field. A choice for many fields skips those that it does not suit."""
    choices = {"": asked.compression} if isinstance(asked.compression, str) else asked.compression
    groups = [group for group in choices if not group or is_under(known.name, group)]
    is_auto = bool(groups) and choices[max(groups, key=len)] == "auto"
    return asked.chooses_for(known) or (is_auto and not is_text(known))


def _valid_attrs(view: View, resized: frozenset[str], replaced: Iterable[str]) -> dict[str, Any]:
    """The view's attrs, without those that state the old size of a resized field."""
    attrs = {key: copy.deepcopy(value) for key, value in view.attrs.items() if key not in replaced}
    env, names = (value if isinstance(value := attrs.get(key), dict) else {} for key in ("env", "column_names"))
    dropped = []
    for name in sorted(resized):
        space = SPACES.get(name.partition("/")[0])
        if env.pop(space, None) is not None:
            dropped.append(f"env/{space}")
        if isinstance(names.get(name), list) and len(names[name]) == math.prod(view.fields[name].shape):
            del names[name]
            dropped.append(f"column_names/{name}")
    if dropped:
        warn(f"These attrs describe the pictures at their old size, so the copy leaves them out: {dropped!r:.300}.")
    return attrs
