"""The sampler over one dataset that `Transitions` and `Windows` both are."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from replaystore import _arguments as check
from replaystore._arrays import Ints
from replaystore._attributes import FixedAttributeError
from replaystore._caller import warn
from replaystore._interrupts import refuse_reentry
from replaystore._nesting import expand, is_under, nest
from replaystore.dataset import Dataset
from replaystore.errors import InvalidTypeError, InvalidValueError, StaleSnapshotError
from replaystore.sampling import normalizing, rng
from replaystore.sampling.base import MAX_BATCH, BaseSampler, Settings, Shuffle, runner
from replaystore.sampling.batch.builder import EMPTY, BatchBuilder, SamplerConfig
from replaystore.sampling.batch.gather import Reader
from replaystore.sampling.batch.goals import Goals, checked_goals
from replaystore.sampling.batch.hindsight import Hindsight
from replaystore.sampling.batch.plan import Items, RewardTransform
from replaystore.sampling.iteration.batch_sources import Batch, BatchSource, ItemBatchSource, IterationSpec
from replaystore.sampling.iteration.iterators import Cursor, EpochIterator, Runner
from replaystore.sampling.iteration.read_ahead import DEFAULT_BYTES
from replaystore.schema import ITEM_KEYS, Field
from replaystore.stats import Normalizer, Stats
from replaystore.storage.snapshot import ATTEMPTS
from replaystore.views.selections import checked_positions

Normalize = bool | Iterable[str] | Stats | Normalizer | None


def fields_of(data: Any) -> dict[str, Field]:
    if not isinstance(data, Dataset):
        raise InvalidTypeError(f"A sampler takes a Dataset, from rs.open(path) or writer.dataset(), not {data!r:.80}.")
    if not len(data):
        raise InvalidValueError(EMPTY)
    return data.fields


def paths_named(names: Any, fields: Mapping[str, Field]) -> list[str]:
    """The stored fields behind some keys of a batch."""
    if names is None:
        return list(fields)
    listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    stored = [n.removeprefix("next_") if isinstance(n, str) and is_under(n, "next_observations") else n for n in listed]
    return expand([name for name in stored if not (isinstance(name, str) and name in ITEM_KEYS)], fields)


class Sampler(BaseSampler):
    _ITEM = "transition"  # what messages call an item

    def __init__(
        self,
        data: Dataset,
        items: Items,
        paths: list[str],
        normalize: Normalize,
        reward_transform: RewardTransform | None,
        hindsight: Hindsight | None,
        goals: Mapping[str, Goals] | None,
        seed: int | None,
    ) -> None:
        super().__init__(seed)
        if not (reward_transform is None or callable(reward_transform)):
            raise InvalidTypeError(f"reward_transform must be a function such as np.sign, not {reward_transform!r}.")
        if not isinstance(hindsight, Hindsight | None):
            raise InvalidTypeError(f"hindsight must be an rs.Hindsight(reward_fn), not {hindsight!r}.")
        if hindsight is not None:
            hindsight._check(data.fields)
        recipe = SamplerConfig(items, paths, reward_transform, hindsight, checked_goals(goals, data.fields), items)
        batcher = BatchBuilder(recipe, data)
        self._batcher = batcher.normalized(normalizing.normalizer_for(normalize, data, hindsight))
        self._uses_store_statistics = self.normalizer is not None and not isinstance(normalize, Stats | Normalizer)
        self._reader = Reader()
        self._end_construction()
        self._warn_if_most_is_unused()
        normalizing.warn_if_idle(self.normalizer, batcher.sources.values())

    def _warn_if_most_is_unused(self) -> None:
        episodes, steps = self._batcher.unused()
        if steps and 2 * steps > self.data.num_steps:
            warn(
                f"Most steps are in no {self._ITEM}: {episodes:,} of {len(self.data):,} episodes are too short for "
                f"one, and they hold {steps / self.data.num_steps:.0%} of the steps. "
                + self._batcher.recipe.items.how_to_use_more()
            )

    def _change(self, change: Callable[[BatchBuilder], BatchBuilder]) -> None:
        """Replace the batcher by `change` of it. If another thread or a signal handler was faster, try again.

        It takes no lock, so a refresh never waits for a batch that is being made.
        """
        attributes = vars(self)
        while True:
            older = self._batcher
            newer = change(older)
            changes: dict[str, Any] = {"_batcher": newer}
            if newer.data is not older.data:  # a state cannot resume an epoch of other episodes
                changes["_passes"] = {kind: begun for kind, begun in self._passes.items() if kind != "epoch"}
                changes["_resuming"] = self._resuming - {"epoch"}
            if attributes["_batcher"] is older:
                attributes |= changes  # no call lies between this and the test, so no thread or handler runs there
                return

    def _setting(self, name: str) -> Any:
        settings = self._batcher.recipe.items.settings()
        if name not in settings:
            raise FixedAttributeError(f"Only Transitions have {name}, and this is not one.")
        return settings[name]

    def _set(self, settings: Settings) -> None:
        self._change(lambda batcher: batcher.with_items(batcher.recipe.items.with_settings(settings)))

    def __len__(self) -> int:
        """How many distinct items there are."""
        return len(self._batcher)

    @property
    def data(self) -> Dataset:
        """The episodes that it samples now."""
        return self._batcher.data

    @property
    def normalizer(self) -> Normalizer | None:
        """What batches are normalised with. Use it on observations while acting. Setting it takes effect at once."""
        return self._batcher.normalizer

    @normalizer.setter
    def normalizer(self, normalizer: Normalizer | None) -> None:
        self._change(lambda batcher: batcher.normalized(normalizer))
        self._uses_store_statistics = False
        normalizing.warn_if_idle(normalizer, self._batcher.sources.values())

    def stats(self, *, quantiles: Iterable[float] = ()) -> Stats:
        """What `normalize=True` would use: those of the snapshot's train split.

        With hindsight, achieved and desired goals share those of the mixture of goals that batches hold.
        """
        return normalizing.default_stats(self.data, self._batcher.recipe.hindsight, self.data.fields, quantiles)

    def refresh(self, renormalize: bool = False) -> None:
        """Sample the store's newest version from now on. An epoch that is under way finishes on its own snapshot.

        The normalizer stays, unless `renormalize` refits it to the new train statistics with the same options.
        """
        renormalize = check.flag("renormalize", renormalize)
        for attempts_left in reversed(range(ATTEMPTS)):
            older = self._batcher
            data, normalizer = older.data.refresh(), older.normalizer
            try:
                newer = older if data is older.data else BatchBuilder(older.recipe, data, older)
                if renormalize and normalizer is not None:
                    normalizer = normalizing.refitted(normalizer, data, older.recipe.hindsight)
                break
            except StaleSnapshotError:
                if not attempts_left:
                    raise

        def refreshed(current: BatchBuilder) -> BatchBuilder:
            """Whatever was set meanwhile stays, and so does a newer snapshot from another thread's refresh."""
            base = newer if newer.data.version > current.data.version else current
            kept = normalizer if current.normalizer is older.normalizer else current.normalizer
            base = base.with_items(current.recipe.items, current.recipe.first_items)
            return base if kept is base.normalizer else base.normalized(kept)

        self._change(refreshed)

    def take(self, indices: Iterable[int]) -> Batch:
        """These items, numbered in episode order and then in time order. Goals are drawn anew at each call."""
        batcher = self._batcher  # another thread may refresh meanwhile
        checked = checked_positions("item", indices, len(batcher), negative=False)
        if not len(checked):
            raise InvalidValueError("take needs at least one index.")
        return nest(batcher.make(checked, self._next_keys(len(checked)), self._reader))

    def _next_keys(self, count: int, rank: int = 0) -> Ints:
        refuse_reentry(self._lock, "This sampler")
        with self._lock:
            cursor = self._cursors["taken"]
            start, cursor.position = cursor.position, cursor.position + count
        return rng.uniform(rng.stream(self._seed, "taken", rank), start, count, 1)[1]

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

        Ranks share the epoch in equal numbers of whole batches, and drop the rest. Other arguments are as in `batches`.
        """
        way = self._way(shuffle, self._epochs, rank, world_size, block_items, pool_blocks)
        return self._epoch(batch_size, way, drop_last, runner(ahead_bytes))

    def _epoch_stop(self, batch_size: int, drop_last: bool, world_size: int) -> int:
        share = len(self) // world_size
        return share - share % batch_size if check.flag("drop_last", drop_last) or world_size > 1 else share

    def _epoch(self, batch_size: int, way: IterationSpec, drop_last: bool, run: Runner) -> EpochIterator:
        size, batcher = check.integer("batch_size", batch_size, 1, MAX_BATCH), self._batcher
        stop = self._epoch_stop(size, drop_last, way.world_size)
        if not stop and way.world_size > 1:
            raise InvalidValueError(
                f"{len(batcher)} items do not make a batch of {size} for each of {way.world_size} ranks. "
                "Lower batch_size."
            )
        way, cursor = self._begin("epoch", way)
        name = self._name(way)

        def feed() -> BatchSource:
            current = self._batcher
            return ItemBatchSource(
                batcher.with_items(current.recipe.items).normalized(current.normalizer), self._reader, name, way
            )

        def edition() -> object:
            current = self._batcher
            return current.normalizer, current.recipe.items

        return EpochIterator(self, cursor, edition, feed, run, size, stop)

    def _edition(self) -> object:
        return self._batcher, self._loads

    def _feed(self, name: int, way: IterationSpec, cursor: Cursor) -> BatchSource:
        return ItemBatchSource(self._batcher, self._reader, name, way)

    def _settings(self) -> tuple[Settings, Settings]:
        recipe = self._batcher.recipe
        return recipe.first_items.settings(), recipe.items.settings()

    def _arguments(self, settings: Settings) -> str:
        recipe = self._batcher.recipe
        extras = {
            "hindsight": recipe.hindsight,
            "goals": recipe.goals,
            "reward_transform": bool(recipe.reward_transform),
        }
        items = recipe.items.with_settings(settings)
        return f"{items!r}, fields={recipe.paths}" + "".join(f", {k}={v!r}" for k, v in extras.items() if v)

    def _identity(self, settings: Settings) -> dict[str, Any]:
        arguments = f"{type(self).__name__}({self._arguments(settings)})"
        return {"arguments": arguments, "fingerprint": self.data.fingerprint}

    def _normalizers(self) -> Any:
        normalizer = self.normalizer
        return None if normalizer is None else normalizer.to_dict()

    def _loader(self, normalizers: Any, first: Settings, now: Settings) -> Callable[[], None]:
        normalizer = None if normalizers is None else Normalizer.from_dict(normalizers)

        def loaded(batcher: BatchBuilder) -> BatchBuilder:
            items = batcher.recipe.items
            return batcher.with_items(items.with_settings(now), items.with_settings(first)).normalized(normalizer)

        loaded(self._batcher)  # raises if they do not fit
        return lambda: self._change(loaded)

    def __repr__(self) -> str:
        normalised = ", normalised" * (self.normalizer is not None)
        episodes, unused = len(self.data), self._batcher.unused()[0]
        size = f"{len(self):,} items in {episodes - unused:,} episodes"
        if unused:
            size += f" ({unused:,} more are too short)"
        return f"<{type(self).__name__}: {size}, {self._arguments({})}{normalised}>"
