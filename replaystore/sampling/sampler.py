"""`Sampler`, the base of the samplers over one dataset. Each subclass supplies its kind of `Items`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from replaystore import _arguments as check
from replaystore._arrays import Array, Ints
from replaystore._attributes import FixedAttributeError
from replaystore._caller import warn
from replaystore._messages import counted
from replaystore._nesting import nest
from replaystore.dataset import Dataset
from replaystore.errors import InvalidTypeError, InvalidValueError, StaleSnapshotError
from replaystore.recording.live import LiveEpisodes
from replaystore.sampling import indexing, normalizing, rng
from replaystore.sampling.arguments import Normalize, Resize, Select, configured
from replaystore.sampling.base import MAX_BATCH, BaseSampler, Settings, Shuffle
from replaystore.sampling.batch.builder import BatchBuilder
from replaystore.sampling.batch.config import SamplerConfig
from replaystore.sampling.batch.deriving import Derive, checked_derive
from replaystore.sampling.batch.gather import Gatherer
from replaystore.sampling.batch.goals import Goals
from replaystore.sampling.batch.hindsight import Hindsight
from replaystore.sampling.batch.metadata import Metadata, checked_keys
from replaystore.sampling.batch.plan import Items, RewardTransform
from replaystore.sampling.conflicts import refusal
from replaystore.sampling.iteration.batch_sources import (
    Batch,
    BatchSource,
    ItemBatchSource,
    IterationSpec,
    keep_freed_memory,
)
from replaystore.sampling.iteration.iterators import Cursor, EpochIterator, Prefetched, Runner
from replaystore.sampling.iteration.read_ahead import DEFAULT_BYTES, thread_runner
from replaystore.sampling.live.builder import LiveBatchSource, LiveBuilder
from replaystore.stats import Normalizer, Stats
from replaystore.storage.snapshot import ATTEMPTS
from replaystore.views.statistics import numeric_paths

_UNIFORM = IterationSpec()
NO_KEYS = np.empty(0, np.int64)


class Sampler(BaseSampler):
    def __init__(
        self,
        data: Dataset | LiveEpisodes,
        items: Items,
        select: Select,
        normalize: Normalize,
        reward_transform: RewardTransform | None,
        hindsight: Hindsight | None,
        goals: Mapping[str, Goals] | None,
        seed: int | None,
        resize: Resize = None,
        metadata: Metadata = None,
        derive: Derive = None,
    ) -> None:
        super().__init__(seed)
        if not (reward_transform is None or callable(reward_transform)):
            raise InvalidTypeError(f"reward_transform must be a function such as np.sign, not {reward_transform!r}.")
        if not isinstance(hindsight, Hindsight | None):
            raise InvalidTypeError(f"hindsight must be an rs.Hindsight(reward_fn), not {hindsight!r}.")
        config = SamplerConfig(
            items, [], reward_transform, hindsight, {}, {}, checked_keys(metadata), items, checked_derive(derive)
        )
        configure = partial(configured, select, goals, resize)
        builder: BatchBuilder
        if isinstance(data, LiveEpisodes):
            builder = LiveBuilder(config, data, configure)
            self._is_live = True
            normalizer = normalizing.live_normalizer_for(normalize, builder)
        else:
            builder = BatchBuilder(configure(config, data.fields), data)
            normalizer = normalizing.normalizer_for(normalize, builder)
        self._builder = builder.with_normalizer(normalizer)
        self._uses_store_statistics = self.normalizer is not None and not isinstance(normalize, Stats | Normalizer)
        self._gatherer = Gatherer()
        keep_freed_memory()
        self._end_construction()
        self._warn_if_mostly_unused()
        normalizing.warn_if_unsuited(normalizer, builder, normalizing.checked_paths(builder, normalizer))

    def _warn_if_mostly_unused(self) -> None:
        items = self._builder.config.items
        episodes, steps = self._builder.count_unused()
        if steps and 2 * steps > self.data.num_steps:
            warn(
                f"Most steps are in no {items.noun}: {episodes:,} of {len(self.data):,} episodes are too short for "
                f"one, and they hold {steps / self.data.num_steps:.0%} of the steps. {items.short_episode_advice()}"
            )

    def _update_builder(self, change: Callable[[BatchBuilder], BatchBuilder]) -> None:
        """Replace the builder by `change(builder)`. Retry if another thread or a signal handler replaced it first.

        This compare-and-swap takes no lock, so a refresh never waits for a batch that is being made.
        """
        attributes = vars(self)
        while True:
            older = self._builder
            newer = change(older)
            changes: dict[str, Any] = {"_builder": newer}
            if newer.reader is not older.reader:
                changes["_prefetched"] = Prefetched()  # which releases the old snapshot
                if "epoch" in self._passes:
                    changes |= self._without_epoch()
            if attributes["_builder"] is older:
                attributes |= changes  # no call since the test above, so no thread or handler ran in between
                return

    def _without_epoch(self) -> dict[str, Any]:
        """The attributes that forget the latest epoch, since a state cannot resume an epoch of other episodes."""
        passes = {kind: started for kind, started in self._passes.items() if kind != "epoch"}
        return {"_passes": passes, "_resuming": self._resuming - {"epoch"}}

    def _setting(self, name: str) -> Any:
        settings = self._builder.config.items.settings()
        if name not in settings:
            raise FixedAttributeError(f"Only Transitions have {name}, and this is not one.")
        return settings[name]

    def _set(self, settings: Settings) -> None:
        self._update_builder(lambda builder: builder.with_items(builder.config.items.with_settings(settings)))

    def __len__(self) -> int:
        """How many distinct items there are."""
        return len(self._builder)

    @property
    def data(self) -> Dataset:
        """The dataset that is being sampled. A live sampler commits its finished episodes, and gives those."""
        return self._builder.data

    @property
    def normalizer(self) -> Normalizer | None:
        """What batches are normalised with. Use it on observations while acting. Setting it takes effect at once."""
        return self._builder.normalizer

    @normalizer.setter
    def normalizer(self, normalizer: Normalizer | None) -> None:
        paths = normalizing.checked_paths(self._builder, normalizer)
        self._update_builder(lambda builder: builder.with_normalizer(normalizer))
        self._uses_store_statistics = False
        normalizing.warn_if_unsuited(normalizer, self._builder, paths)

    def stats(self, *, quantiles: Iterable[float] = ()) -> Stats:
        """The statistics that `normalize=True` would use, which are those of the snapshot's train split.

        For a partition or a fold, they are of its train part. Keys from `derive` are described over the train items,
        without padding: all up to 100,000, or as many as fill 256 MiB but at least 1,000, and beyond that a sample.

        With hindsight, achieved and desired goals share the statistics of the mixture of goals that batches hold.
        """
        builder = self._builder
        if self._is_live:
            normalizing.require_finished_episodes(builder.data, "Ask again once an episode has ended.")
        fields = normalizing.fields_of(builder)
        return normalizing.default_stats(builder, fields, numeric_paths(None, fields), quantiles)

    def refresh(self, renormalize: bool = False) -> None:
        """Sample the store's newest version from now on. An epoch that is under way finishes on its own snapshot.

        The normalizer stays, unless `renormalize` refits it to the new train statistics with the same options.
        A live sampler needs this only to refit, or to see at once what other writers have added.
        """
        renormalize = check.flag("renormalize", renormalize)
        if renormalize and self.normalizer is None:
            normalizing.warn_of_nothing_to_refit("this sampler")
        if isinstance(live := self._builder, LiveBuilder):
            with live.table.reading():
                live.table.compact()
            if renormalize and live.normalizer is not None:
                refitted = normalizing.refitted(live.normalizer, live)
                self._update_builder(lambda builder: builder.with_normalizer(refitted))
            return
        for attempts_left in reversed(range(ATTEMPTS)):
            older = self._builder
            data, normalizer = older.data.refresh(), older.normalizer
            try:
                newer = older if data is older.data else older.refreshed(data)
                if renormalize and normalizer is not None:
                    normalizer = normalizing.refitted(normalizer, newer)
                break
            except StaleSnapshotError:
                if not attempts_left:
                    raise

        def refreshed(current: BatchBuilder) -> BatchBuilder:
            """Keep what other threads did meanwhile: their settings, their normalizer and any newer snapshot."""
            if current is older and newer.normalizer is normalizer:
                return newer
            base = newer if newer.data.version > current.data.version else current
            kept = normalizer if current.normalizer is older.normalizer else current.normalizer
            base = base.with_items(current.config.items, current.config.initial_items)
            return base if kept is base.normalizer else base.with_normalizer(kept)

        self._update_builder(refreshed)

    def take(self, indices: Iterable[Any]) -> Batch:
        """These items, numbered in episode order and then in time order. Goals are drawn anew at each call.

        The shape of `indices`, such as [ensemble, B], takes the place of the batch's first axis.
        """
        builder = self._builder  # another thread may refresh meanwhile
        checked = indexing.checked_indices(indices, len(builder), negative=False)
        batch = builder.make(checked.ravel(), self._next_keys(checked.size, 0, builder), self._gatherer)
        return nest(batch if checked.ndim < 2 else indexing.reshaped(batch, checked.shape))

    def __getitem__(self, index: Any) -> Batch:
        """One item without a batch axis, as torch's `DataLoader` wants it. A list or a slice gives a batch.

        Text is a string, or lists of strings. In a worker, goals also depend on the seed that torch drew for it.
        """
        batch, shape = self._indexed(range(len(self))[index] if isinstance(index, slice) else index)
        return nest(indexing.collatable(indexing.reshaped(batch, shape)))

    def __getitems__(self, indices: Sequence[int]) -> list[Batch]:
        """`[self[i] for i in indices]`, read as one batch. torch's `DataLoader` calls this."""
        batch, _ = self._indexed(indices)
        items = ({key: values[i : i + 1] for key, values in batch.items()} for i in range(len(batch["index"])))
        return [nest(indexing.collatable(indexing.reshaped(item, ()))) for item in items]

    def _indexed(self, indices: Any) -> tuple[dict[str, Array], tuple[int, ...]]:
        """A flat batch, and the shape of the indices. Workers are copies, so each needs random keys of its own."""
        worker_seed = indexing.worker_seed()
        if self._is_live and worker_seed is not None:
            raise refusal("A live sampler", "loader workers")
        builder = self._builder
        checked = indexing.checked_indices(indices, len(builder), negative=True)
        keys = self._next_keys(checked.size, worker_seed or 0, builder)
        return builder.make(checked.ravel(), keys, self._gatherer), checked.shape

    def _next_keys(self, count: int, rank: int, builder: BatchBuilder) -> Ints:
        """The next `count` random keys for items that no order chose."""
        with self._checked_lock():
            start = self._skip_keys(count)
        return rng.uniform(self._key_stream(rank), start, count, 1)[1] if builder.uses_keys else NO_KEYS

    def _skip_keys(self, count: int) -> int:
        """Use up `count` positions of the `_key_stream`, and return the first. The lock must be held."""
        cursor = self._cursors["taken"]
        start, cursor.position = cursor.position, cursor.position + count
        return start

    def _key_stream(self, rank: int) -> int:
        return rng.stream(self._seed, "taken", rank)

    def epoch(
        self,
        batch_size: int,
        *,
        shuffle: Shuffle = True,
        drop_last: bool = False,
        rank: int = 0,
        world_size: int = 1,
        block_items: int | None = None,
        pool_blocks: int | None = None,
        ahead_bytes: int = DEFAULT_BYTES,
    ) -> EpochIterator:
        """Each item once, in a new order at each call. The result has a `len`.

        Ranks share the epoch in equal numbers of full batches, and drop the rest. Other arguments are as in `batches`.
        """
        spec = self._iteration_spec(shuffle, block_items, pool_blocks, rank, world_size, self._epochs)
        return self._epoch(batch_size, spec, drop_last, thread_runner(ahead_bytes))

    def _epoch_stop(self, items: int, batch_size: int, drop_last: bool, world_size: int) -> int:
        """The position at which an epoch of so many items ends, for each rank."""
        share = items // world_size
        return share - share % batch_size if check.flag("drop_last", drop_last) or world_size > 1 else share

    def _epoch(self, batch_size: int, spec: IterationSpec, drop_last: bool, run: Runner) -> EpochIterator:
        size = check.integer("batch_size", batch_size, 1, MAX_BATCH)
        builder = self._builder  # the epoch keeps these episodes, but follows new settings and normalizers
        stop = self._epoch_stop(len(builder), size, drop_last, spec.world_size)
        if not stop and spec.world_size > 1:
            raise InvalidValueError(
                f"{len(builder)} items do not make a batch of {size} for each of {spec.world_size} ranks. "
                "Lower batch_size."
            )
        spec, cursor = self._start_pass("epoch", spec)
        if self._builder.reader is not builder.reader:  # another thread has refreshed meanwhile
            vars(self).update(self._without_epoch())
        stream_id = self._stream_id(spec)

        def make_source() -> BatchSource:
            current = self._builder
            updated = builder.with_items(current.config.items).with_normalizer(current.normalizer)
            return ItemBatchSource(updated, self._gatherer, stream_id, spec)

        def revision() -> object:
            current = self._builder
            return current.normalizer, current.config.items

        return EpochIterator(self, cursor, revision, make_source, run, size, stop)

    def _revision(self) -> object:
        return self._builder, self._loads

    def _draw_alone(self, position: int, batch_size: int) -> Batch:
        return nest(self._builder.draw(self._stream_id(_UNIFORM), position, batch_size, self._gatherer))

    def _batch_source(self, stream_id: int, spec: IterationSpec, cursor: Cursor) -> BatchSource:
        builder = self._builder
        if isinstance(builder, LiveBuilder):
            return LiveBatchSource(builder, self._gatherer, stream_id ^ spec.rank)
        return ItemBatchSource(builder, self._gatherer, stream_id, spec)

    def _settings(self) -> tuple[Settings, Settings]:
        config = self._builder.config
        return config.initial_items.settings(), config.items.settings()

    def _describe_arguments(self, settings: Settings) -> str:
        """The constructor's arguments as text. Saved states hold this text, so it must not change."""
        config = self._builder.config
        extras = {
            "hindsight": config.hindsight,
            "goals": config.goals,
            "reward_transform": bool(config.reward_transform),
            "resize": config.sizes,
            "metadata": [key.name if key.default is None else {key.name: key.default} for key in config.metadata],
            "derive": list(config.derive),
        }
        items = config.items.with_settings(settings)
        return f"{items!r}, fields={config.paths}" + "".join(f", {k}={v!r}" for k, v in extras.items() if v)

    def _identity(self, settings: Settings) -> dict[str, Any]:
        fingerprint = self._builder.fingerprint()
        return {"arguments": f"{type(self).__name__}({self._describe_arguments(settings)})", "fingerprint": fingerprint}

    def _normalizers(self) -> Any:
        normalizer = self.normalizer
        return None if normalizer is None else normalizer.to_dict()

    def _prepare_load(self, normalizers: Any, initial: Settings, current: Settings) -> Callable[[], None]:
        normalizer = None if normalizers is None else Normalizer.from_dict(normalizers)

        def restore(builder: BatchBuilder) -> BatchBuilder:
            items = builder.config.items
            builder = builder.with_items(items.with_settings(current), items.with_settings(initial))
            return builder.with_normalizer(normalizer)

        restore(self._builder)  # raises if they do not fit
        return lambda: self._update_builder(restore)

    def __repr__(self) -> str:
        normalised = ", normalised" * (self.normalizer is not None) + ", live" * self._is_live
        unused, _ = self._builder.count_unused()
        size = f"{counted(len(self), 'item')} in {counted(self._builder.count_episodes(), 'episode')}"
        if unused:
            size += f" ({unused:,} more {'is' if unused == 1 else 'are'} too short)"
        return f"<{type(self).__name__}: {size}, {self._describe_arguments({})}{normalised}>"
