"""`LiveBuilder` makes batches of the episodes as they are at that moment."""

from collections.abc import Callable, Iterator, Mapping
from typing import NoReturn

import numpy as np
import xxhash

from replaystore._arrays import Array, Ints
from replaystore._nesting import nest
from replaystore.dataset import Dataset
from replaystore.errors import InvalidValueError
from replaystore.recording.lanes import ID, SPLIT, STEPS
from replaystore.recording.live import LiveEpisodes
from replaystore.sampling import rng
from replaystore.sampling.batch import durations
from replaystore.sampling.batch.builder import BatchBuilder, Pending
from replaystore.sampling.batch.config import SamplerConfig
from replaystore.sampling.batch.gather import Gatherer
from replaystore.sampling.batch.plan import OpenRule
from replaystore.sampling.iteration.batch_sources import Batch, BatchSource, keep_freed_memory
from replaystore.sampling.live.index import LiveIndex
from replaystore.sampling.live.metadata import LiveMetadata
from replaystore.schema import Field
from replaystore.stats import Normalizer
from replaystore.views.selections import checked_positions

Configure = Callable[[SamplerConfig, Mapping[str, Field]], SamplerConfig]
_STATES = OpenRule(needed=0)


class LiveBuilder(BatchBuilder):
    """Unlike its base it changes, in `catch_up`. Hold `table.reading()` from then on, to `locate` or to `build`.

    `configure` completes the config once the fields are known, which on an empty store is after the first step.
    """

    def __init__(self, config: SamplerConfig, live: LiveEpisodes, configure: Configure) -> None:
        self.config = config
        self.live = live
        self.table = self.reader = live.table
        self._configure: Configure | None = configure
        self.index = LiveIndex(live, config.items.counts, config.items.overhang)
        self._locator = self.index
        self._live_states: LiveIndex | None = None
        self._state_index = None
        self._metadata = LiveMetadata(config.metadata, live) if config.metadata else None
        self._layouts = -1
        self._columns = {}
        self.uses_keys = True  # its goals are not known before its fields are
        self.goal_paths = {}
        self.read_bytes = 0
        self.normalizer = None
        self._affines = {}
        len(self)

    def __reduce__(self) -> NoReturn:
        self.live.__reduce__()

    @property
    def data(self) -> Dataset:  # type: ignore[override]
        return self.live.dataset()

    def __len__(self) -> int:
        with self.table.reading():
            return self.catch_up()

    def catch_up(self) -> int:
        """Follow the recorder, and return the number of items."""
        self.table.catch_up()
        if self.table.lanes.layouts != self._layouts and self.table.fields:
            self._bind()
        self.index.catch_up(self.config.items.open_rule)
        if self._live_states is not None:
            self._live_states.catch_up(_STATES)
        if self._metadata is not None:
            self._metadata.catch_up()
        return self.index.size

    def _bind(self) -> None:
        if self._configure is not None:
            config = self._configure(self.config, self.table.fields)
            if config.items.time is not None:
                durations.check_spans(self.table.fields[config.items.time], None)
            if config.has_random_goals:
                self._state_index = self._live_states = LiveIndex(self.live, lambda spans: spans.counts("state"))
            self.config = config
        self._describe_reads(self.table.fields)  # each time, since the lanes may have taken on other dtypes
        self._open_columns()
        if self._configure is not None:
            self._check_normalizer()
            self._configure = None
        self._fuse()
        self._layouts = self.table.lanes.layouts

    def with_normalizer(self, normalizer: Normalizer | None) -> BatchBuilder:
        len(self)
        return super().with_normalizer(normalizer)

    def count_unused(self) -> tuple[int, int]:
        return 0, 0  # an episode that is too short now may grow

    def count_episodes(self) -> int:
        with self.table.reading():
            self.catch_up()
            return int(np.count_nonzero(np.diff(self.index.episodes()[1])))

    def fingerprint(self) -> str:
        """That of the finished episodes, followed by a hash of the ids and lengths of any open ones."""
        lanes, split = self.table.lanes, self.live.split_code
        with self.table.reading():
            self.catch_up()
            steps = lanes.steps()
            envs = (steps > 0) & ((split < 0) | (lanes.open[SPLIT] == split))
            opened = np.append(lanes.open[ID, envs], steps[envs])
            return self.data.fingerprint + ("+" + xxhash.xxh3_64_hexdigest(opened.data) if len(opened) else "")

    def make(self, indices: Ints, keys: Ints, gatherer: Gatherer) -> dict[str, Array]:
        with self.table.reading():
            return self.build(checked_positions("item", indices, self.catch_up(), negative=False), keys, gatherer)

    def draw(self, stream_id: int, start: int, count: int, gatherer: Gatherer) -> dict[str, Array]:
        with self.table.reading():
            indices, keys = rng.uniform(stream_id, start, count, self.catch_up() or self.refuse_empty())
            return self.build(indices, keys, gatherer)

    def build(self, indices: Ints, keys: Ints, gatherer: Gatherer) -> dict[str, Array]:
        return BatchBuilder.make(self, indices, keys, gatherer)

    def read_in_steps(self, indices: Ints, keys: Ints, gatherer: Gatherer) -> tuple[dict[str, Array], Pending | None]:
        batch, pending = super().read_in_steps(indices, keys, gatherer)
        if "truncations" in batch:
            batch["truncations"][indices >= self.index.finished] = False  # an open episode goes on
        return batch, pending

    def refuse_empty(self) -> NoReturn:
        items, log = self.config.items, self.table.lanes.log
        longest = max(self.table.lanes.steps().max(), log.table[STEPS, log.first : log.count].max(initial=0))
        where = "" if self.live.split is None else f" in the split {self.live.split!r}"
        raise InvalidValueError(
            f"There is no {items.noun} to sample{where} yet: the longest episode has {longest} steps so far. "
            "Record more steps first, until len(sampler) is above 0."
        )


class LiveBatchSource(BatchSource):
    is_live = one_batch_at_a_time = True

    def __init__(self, builder: LiveBuilder, gatherer: Gatherer, stream_id: int) -> None:
        keep_freed_memory()
        self._builder = builder
        self._gatherer = gatherer
        self._stream_id = stream_id
        self.runs_user_code = builder.config.runs_user_code

    def rows(self, start: int, count: int) -> dict[str, Array]:
        return self._builder.draw(self._stream_id, start, count, self._gatherer)

    def batches(self, start: int, stop: int, batch_size: int) -> Iterator[Batch]:
        return (nest(self.rows(at, min(batch_size, stop - at))) for at in range(start, stop, batch_size))
