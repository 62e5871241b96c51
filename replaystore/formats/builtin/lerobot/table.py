"""The rows of LeRobot's Parquet files. Episodes may share one, so its columns are examined once for all of them."""

from pathlib import Path

import numpy as np

from replaystore._arrays import Ints
from replaystore.formats.containers import arrow, lazy
from replaystore.formats.containers.arrow import pa
from replaystore.formats.containers.lazy import ArrayLike
from replaystore.formats.log import ConversionLog


class SharedTable:
    """The rows that some `episodes` have in these files, without the `unwanted` columns."""

    def __init__(self, paths: list[Path], episodes: list[int], unwanted: list[str], log: ConversionLog) -> None:
        table = pa.concat_tables(arrow.parquet(path, ("episode_index", episodes)) for path in paths)
        self.columns: list[str] = table.column_names
        owners = table["episode_index"].to_numpy()
        self._order = np.argsort(owners, kind="stable")
        self._owners = owners[self._order]
        found = arrow.arrays(table.drop_columns([key for key in unwanted if key in self.columns]), log)
        self._complaints = found.complaints
        self._arrays = {key: lazy.read_ahead(a) if lazy.is_numeric(a) else a for key, a in found.arrays.items()}

    def rows_of(self, episode: int) -> Ints:
        return self._order[self._owners.searchsorted(episode) : self._owners.searchsorted(episode, "right")]

    def slice(self, start: int, stop: int) -> arrow.Arrays:
        """Text and picture files are read on demand, since their sizes are unknown."""

        def part(array: ArrayLike) -> ArrayLike:
            return lazy.lazy_slice(array, start, stop) if lazy.is_text(array) else lazy.slice_rows(array, start, stop)

        return arrow.Arrays({key: part(array) for key, array in self._arrays.items()}, {}, dict(self._complaints))
