"""The `metadata=` argument of a live sampler."""

import numpy as np

from replaystore._arrays import Array
from replaystore.recording.lanes import ID, SPLIT, EpisodeLog
from replaystore.recording.live import LiveEpisodes
from replaystore.sampling.batch.index import ItemLocations
from replaystore.sampling.batch.metadata import MetadataKey, as_array, checked_values
from replaystore.schema import TEXT
from replaystore.views.view import parse_metadata


class LiveMetadata:
    """Each key's value for each episode, by its id. The table's lock must be held."""

    def __init__(self, keys: tuple[MetadataKey, ...], live: LiveEpisodes) -> None:
        self.keys = keys
        self._live = live
        self._values: dict[int, tuple[object, ...]] = {}
        self._log = EpisodeLog()
        self._seen = 0  # entries of that log, the dropped ones included
        self._open = np.full(len(live.table.lanes.heads), None, object)  # the metadata that each lane had last time
        self._open_ids = np.full(len(self._open), -1)

    def catch_up(self) -> None:
        table, split = self._live.table, self._live.split_code
        lanes, log = table.lanes, table.lanes.log
        is_new = log is not self._log or len(self._values) > 2 * (log.count - log.first + len(self._open)) + 1024
        entries = np.arange(log.first if is_new else max(self._seen - log.dropped, log.first), log.count)
        has_changed = is_new | (lanes.open[ID] != self._open_ids) | (lanes.metadata != self._open)
        envs = np.flatnonzero(has_changed & (lanes.steps() >= 0))
        if split >= 0:
            entries = entries[log.table[SPLIT, entries] == split]
            envs = envs[lanes.open[SPLIT, envs] == split]
        values = {} if is_new else self._values
        if len(entries) or len(envs):
            ids = np.append(log.table[ID, entries], lanes.open[ID, envs]).tolist()
            episodes = [*table.metadata(entries), *map(parse_metadata, lanes.metadata[envs])]
            keys, columns = zip(*(checked_values(key, ids, episodes) for key in self.keys), strict=True)
            self.keys = keys
            values.update(zip(ids, zip(*columns, strict=True), strict=True))
        self._values = values
        self._log = log
        self._seen = log.dropped + log.count
        self._open[:] = lanes.metadata
        self._open_ids[:] = lanes.open[ID]

    def of(self, locs: ItemLocations) -> dict[str, Array]:
        columns = zip(*map(self._values.__getitem__, locs.episode_id.tolist()), strict=True)
        batch = {}
        for key, column in zip(self.keys, columns, strict=True):
            values = as_array(key, list(column))
            batch["metadata/" + key.name] = values.astype(TEXT) if key.type is str else values
        return batch
