"""Gives each episode its split and its metadata, from the labels and texts in its rows."""

import json
from contextlib import suppress
from typing import Any

import numpy as np

from replaystore.formats.containers.lazy import ArrayLike
from replaystore.formats.json_values import plain
from replaystore.formats.log import ConversionLog
from replaystore.formats.segmenting import boundaries, facts, texts
from replaystore.formats.segmenting.columns import Columns, drop_options
from replaystore.formats.segmenting.meaning import END_FLAGS
from replaystore.formats.source import SourceRows, split_name

_MAX_METADATA_BYTES = 1 << 19  # of one value, so that an episode's metadata stays within the store's limit


class Labels:
    """The labels of one `SourceRows`. An episode is named by `start`, its first row."""

    def __init__(self, rows: SourceRows, columns: Columns, log: ConversionLog) -> None:
        self.rows = rows
        self.columns = columns
        self.log = log
        self.file_names = list(rows.files)

    def split(self, start: int) -> str | None:
        for array in self.columns.labels.get("split", {}).values():
            if (name := _json_value(array, start)) not in ("", None):
                return split_name(str(name))
        return self.rows.split

    def metadata(self, start: int, cells: dict[str, texts.Cells]) -> dict[str, Any]:
        metadata: dict[str, Any] = plain(self.rows.metadata)
        labels = self.columns.labels
        if self.file_names:
            metadata["file"] = self.file_names[_json_value(labels["file"]["file"], start)]
            metadata = self.rows.file_metadata.get(metadata["file"], {}) | metadata
        for key, array in labels.get("metadata", {}).items():
            metadata |= _metadata_entries(key, _json_value(array, start))
        if list(labels.get("metadata", ())) != ["metadata"]:  # an export's "metadata" column is complete
            ids = [_json_value(array, start) for array in labels.get("episode", {}).values()]
            metadata |= {"episode": ids[0] if len(ids) == 1 else ids} if ids else {}
        first_texts = {name: next(filter(None, some), "") for name, some in cells.items()}
        for name, (key, path, _) in self.columns.text_columns.items():
            text = texts.constant_text(cells[name])
            if text is None and path is None:
                advice = f"{drop_options([key])} leaves it out without a warning."
                self.log.left_out(f"{name!r:.80}, where it holds something other than text", advice, keys=[key])
                del first_texts[name]
            elif not self.rows.is_export:
                self.log.used([key])
                if text:
                    self.log.found(f"The text in {name!r:.80} is in each episode's metadata")
                    metadata[name] = text
        if not self.rows.is_export:
            self._add_facts(metadata, first_texts | metadata)
        for key in [key for key, value in metadata.items() if len(json.dumps(value)) > _MAX_METADATA_BYTES]:
            self.log.left_out(f"The metadata {key!r:.80}, where it is over {_MAX_METADATA_BYTES >> 10} KiB", episodes=1)
            del metadata[key]
        return metadata

    def _add_facts(self, metadata: dict[str, Any], known: dict[str, Any]) -> None:
        """Put the episode's instruction under "task" too, and note its frame rate."""
        instruction, rate = facts.search(self.rows.attributes | known)
        if instruction:
            metadata.setdefault("task", instruction)
        if rate:
            self.log.frame_rates.add(rate)

    def check_splits(self, stops: list[int]) -> None:
        for key, array in self.columns.labels.get("split", {}).items():
            changes = np.setdiff1d(boundaries.changes(array), stops).tolist()
            if count := sum(_json_value(array, row) not in ("", None) for row in changes):
                text = f"{key!r:.80} changes within episodes, and each is in the split of its first row"
                self.log.warn(text, "If it does not name splits, use --column split=", rows=count)

    def record_ids(self, found: boundaries.Boundaries) -> None:
        """Record the first and last episode id of a file that is read separately, for `check_file_ends`."""
        labels = self.columns.labels.get("episode", {}).values()
        if labels and "file" in self.rows.metadata and self.columns.count:
            last_row = self.columns.count - 1
            has_ended = any(last_row in found.flagged.get(role, ()) for role in END_FLAGS)
            last = None if has_ended else [_json_value(label, last_row) for label in labels]
            self.log.file_ids.append(([_json_value(label, 0) for label in labels], last))


def _json_value(array: ArrayLike, row: int) -> Any:
    return plain(np.asarray(array[row : row + 1])[0])


def _metadata_entries(key: str, value: Any) -> dict[str, Any]:
    """A column named "metadata" may hold a JSON object. Any other column gives one entry."""
    if key == "metadata":
        with suppress(ValueError, TypeError, RecursionError):
            return dict(plain(json.loads(value or "{}")))
    return {key: value}
