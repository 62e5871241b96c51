"""Encoding a take's rows, and appending them to its spool."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from replaystore._arrays import Array
from replaystore.schema import DTYPES, Field, dtype_name, is_encoded, is_text
from replaystore.storage.columns.zstd import codec
from replaystore.storage.format.field_edits import entry_of
from replaystore.storage.format.lossy import Jpeg, Video
from replaystore.storage.format.root import Root
from replaystore.storage.media import pictures
from replaystore.storage.media.clips import frame_rate
from replaystore.storage.media.encoding import as_rgb, encoder_errors, is_video
from replaystore.storage.media.packet_stream import PacketEncoder
from replaystore.storage.spool.files import FILE_ENTRY, Kind, Record, SpoolFile
from replaystore.storage.system.threads import Pool

FORMAT = 1


class SpoolWriter:
    """Writes one take. `start` has its `field_edits`, `split` and `metadata`. `pool` encodes cameras side by side."""

    def __init__(
        self, spool: SpoolFile, root: Root, fields: Mapping[str, Field], start: Mapping[str, Any], pool: Pool
    ) -> None:
        self.steps = 0
        self._spool = spool
        self._pool = pool
        self._encoders = [_FieldEncoder(number, field, root) for number, field in enumerate(fields.values())]
        entries = [entry_of(field) for field in fields.values()]
        spool.append([_json_record(Kind.START, {"format": FORMAT, "store": root.id, "fields": entries, **start})])

    def write(self, columns: Mapping[str, Array], steps: int, ending: Mapping[str, Any] | None) -> None:
        """Append `steps` steps, whose rows are `columns`. `ending` holds `terminated` and the final `metadata`."""
        records = []
        if ending is not None:  # first, so that a kill never leaves a terminal step that looks like any other
            records.append(_json_record(Kind.END, {"steps": self.steps + steps, **ending}))

        def encode(encoder: _FieldEncoder) -> list[Record]:
            found = encoder.encode(columns[encoder.field.name]) if steps else []
            return found if ending is None else found + encoder.finish()

        quick = [encode(encoder) for encoder in self._encoders if not encoder.is_slow]
        slow = self._pool.map(encode, [encoder for encoder in self._encoders if encoder.is_slow])
        self._spool.append(records + [record for found in quick + slow for record in found])
        self.steps += steps


def _json_record(kind: Kind, content: Mapping[str, Any]) -> Record:
    return Record(kind, json.dumps(content, separators=(",", ":")).encode())


class _FieldEncoder:
    def __init__(self, number: int, field: Field, root: Root) -> None:
        self.field = field
        self.is_slow = field.compression not in ("raw", "text")
        self._number = number
        self._settings = root.options.lossy_settings(field)
        self._fps = frame_rate(root.attrs.get("fps"))
        self._video: PacketEncoder | None = None
        self._has_stream_record = False

    def encode(self, rows: Array) -> list[Record]:
        if not is_encoded(self.field):
            body = codec.compress(rows.reshape(-1).view(np.uint8)) if self.is_slow else rows.tobytes()
            return [Record(Kind.ROWS, body, self._number, len(rows), DTYPES.index(dtype_name(rows.dtype)))]
        if is_text(self.field):
            return self._files([(text.encode(), True) for text in rows.tolist()])
        if not is_video(self.field, self._settings):
            assert isinstance(self._settings, Jpeg | None)
            return self._files([(pictures.encode(row, self._settings), True) for row in rows])
        assert isinstance(self._settings, Video | None)
        with encoder_errors(self.field):
            height, width = self.field.shape[:2]
            self._video = self._video or PacketEncoder(self._settings, height, width, self._fps)
            return self._files([packet for row in rows for packet in self._video.encode(as_rgb(row))])

    def finish(self) -> list[Record]:
        with encoder_errors(self.field):
            return self._files(self._video.encode(None)) if self._video else []

    def _files(self, files: list[tuple[bytes, bool]]) -> list[Record]:
        if not files:
            return []
        entries = np.array([(len(data), is_key) for data, is_key in files], FILE_ENTRY)
        body = b"".join([entries.tobytes(), *(data for data, _ in files)])
        records = [Record(Kind.FILES, body, self._number, len(files))]
        if self._video and not self._has_stream_record:
            records.insert(0, Record(Kind.STREAM, self._video.description, self._number))
            self._has_stream_record = True
        return records
