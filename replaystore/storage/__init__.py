"""The files of a store: committing to them, and reading rows from them. docs/format.md describes the bytes."""

from replaystore.storage.columns import raw, zstd
from replaystore.storage.columns.encoding import register

register(raw.ENCODING)
register(zstd.ENCODING)
