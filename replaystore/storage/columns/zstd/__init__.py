"""The "zstd" encoding: each chunk is one zstd frame, with zstd's own checksum."""

from replaystore.storage.columns.encoding import Encoding
from replaystore.storage.columns.zstd.appender import ZstdAppender
from replaystore.storage.columns.zstd.codec import LEVEL
from replaystore.storage.columns.zstd.column import ZstdColumn
from replaystore.storage.format.layout import power_of_two_within


def _choose_rows(row_bytes: int) -> tuple[float, float]:
    """Reading one row decodes its whole chunk, so chunks are small. But four frames compress twice as well as one.

    More frames gain little for a camera, and take longer to decode. There is no filter, because Zarr's transpose and
    byte shuffle made no chunk smaller. `python -m benchmarks pixels.chunking` measures both.
    """
    chunk_rows = power_of_two_within(max((32 << 10) / row_bytes, min(4, (1 << 20) / row_bytes)))
    return chunk_rows, min((512 << 20) / row_bytes, 8192 * chunk_rows)


_CODEC = {"name": "zstd", "configuration": {"level": LEVEL, "checksum": True}}
ENCODING = Encoding("zstd", [_CODEC], _choose_rows, ZstdColumn, ZstdAppender)
