"""Batches drawn from several samplers in fixed shares, such as demonstrations and a live buffer."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np

from replaystore import _arguments as check
from replaystore._arrays import Array
from replaystore._attributes import FixedAttributeError, setting
from replaystore._caller import warn
from replaystore._interrupts import deferred
from replaystore.dataset import can_refresh, is_partition, train_episodes, view_of
from replaystore.errors import InvalidTypeError, InvalidValueError
from replaystore.sampling import normalizing, rng
from replaystore.sampling.base import BaseSampler, Settings, TransitionSettings
from replaystore.sampling.batch.builder import BatchBuilder
from replaystore.sampling.conflicts import refusal
from replaystore.sampling.iteration.batch_sources import BatchSource, IterationSpec
from replaystore.sampling.iteration.iterators import Cursor, MixState
from replaystore.sampling.prioritized import Prioritized
from replaystore.sampling.sampler import Sampler
from replaystore.schema import TEXT, dtype_name, is_encoded
from replaystore.stats import Normalizer, Stats

_SHARE_SCALE = 1 << 24  # a share is an integer fraction with this denominator


class Mix(BaseSampler, TransitionSettings):
    """Rows from each of `samplers` in proportion to `weights`. `batch["source"]` is the sampler that each came from.

    The sources take turns, so every batch holds each one's share, to within a row or two. The draws within a source
    come from this `seed`; without one, from the samplers' own seeds.
    """

    def __init__(self, samplers: Iterable[Sampler], weights: Iterable[float], *, seed: int | None = None) -> None:
        if not isinstance(samplers, Iterable) or not isinstance(weights, Iterable):
            raise InvalidTypeError("Mix takes a list of samplers and a list of weights: rs.Mix([a, b], [0.5, 0.5]).")
        self._samplers = list(samplers)
        if any(isinstance(sampler, Prioritized) for sampler in self._samplers):
            raise refusal("Prioritized", "Mix")
        if not all(isinstance(sampler, Sampler) for sampler in self._samplers):
            raise InvalidTypeError(f"Mix takes Transitions, Windows, Steps or Sequences, not {self._samplers!r:.120}.")
        self._weights = self._initial_weights = self._checked_weights(weights)
        fitted = [sampler for sampler in self._samplers if sampler._uses_store_statistics]
        if len({view_of(sampler.data).store_id for sampler in fitted}) > 1:
            raise refusal("Mix", "normalize=True on different stores")
        if self._normalizes_different_fields():
            raise refusal("Mix", "samplers that normalise different fields")
        if not all(each.normalizer == fitted[0].normalizer or _stands_for(fitted[0], each) for each in fitted):
            raise refusal("Mix", "unlike scales of one store")
        in_order = IterationSpec(shuffle=False)
        self._is_live = any(sampler._is_live for sampler in self._samplers)
        rows = [sampler._batch_source(0, in_order, Cursor()).rows(0, 1) for sampler in self._samplers if len(sampler)]
        if rows:  # a live sampler that is still empty is checked with the first batch
            _check_compatible(rows, self._samplers[0]._builder.key_paths)
        if seed is None and all(sampler._seeded for sampler in self._samplers):
            seed = rng.stream(*(sampler._seed for sampler in self._samplers)) % 2**53
        super().__init__(seed)
        self._warned_stale: set[int] = set()
        self._had_one_scale = self._has_one_scale()
        self._end_construction()

    def _checked_weights(self, weights: Any) -> tuple[float, ...]:
        if not isinstance(weights, Iterable) or isinstance(weights, Mapping):
            raise InvalidTypeError(f"weights must be a list with a number for each sampler, not {weights!r:.80}.")
        checked = tuple(check.real("A weight", weight, 0, 1e300) for weight in weights)
        if len(checked) != len(self._samplers) or not sum(checked):
            raise InvalidValueError(f"Mix needs one weight for each of {len(self._samplers)} samplers, not all zero.")
        return checked

    def __len__(self) -> int:
        return sum(map(len, self._samplers))

    @setting
    def weights(self) -> tuple[float, ...]:
        """New weights take effect with the next batch. Each source continues from its own position."""
        return self._weights

    @weights.setter
    def weights(self, weights: Iterable[float]) -> None:
        self._weights = self._checked_weights(weights)

    def _setting(self, name: str) -> Any:
        values = [sampler._setting(name) for sampler in self._samplers]
        if len(set(values)) > 1:
            raise FixedAttributeError(f"The samplers of this Mix differ in {name}: {values}. Read each one's own.")
        return values[0]

    def _set(self, settings: Settings) -> None:
        with deferred():  # the samplers are of one kind, so only the first can raise
            for sampler in self._samplers:
                sampler._set(settings)

    @property
    def normalizer(self) -> Normalizer | None:
        """The first sampler's normalizer. Setting it sets every sampler's."""
        first, *others = (sampler.normalizer for sampler in self._samplers)
        if any(other is not first and other != first for other in others):
            warn(
                "The samplers of this Mix have different normalizers, and this is only the first one's. It does not "
                "fit the rows of the others. Use each sampler's own normalizer."
            )
        return first

    @normalizer.setter
    def normalizer(self, normalizer: Normalizer | None) -> None:
        for sampler in self._samplers:
            normalizing.checked_paths(sampler._builder, normalizer)  # it must fit all before any is changed
        with deferred():
            for sampler in self._samplers:
                sampler.normalizer = normalizer
            self._had_one_scale = self._has_one_scale()

    def _normalizes_different_fields(self) -> bool:
        return len({frozenset(s.normalizer._affines if s.normalizer else ()) for s in self._samplers}) > 1

    def _has_one_scale(self) -> bool:
        first, *others = (sampler.normalizer for sampler in self._samplers)
        return first is not None and all(other is first or other == first for other in others)

    def _warn_if_scales_parted(self) -> None:
        """A sampler's normalizer can be set or refitted without the mix, which learns of it only at the next batch."""
        has_one_scale = self._has_one_scale()
        if self._normalizes_different_fields():
            warn(
                "The samplers of this Mix now normalise different fields, so raw and normalised rows share a batch. "
                "Set mix.normalizer, and not that of one sampler."
            )
        elif self._had_one_scale and not has_one_scale and self._samplers[0].normalizer is not None:
            warn(
                "The samplers of this Mix no longer share one normalizer, so the rows of a batch have different "
                "scales. To keep one, set mix.normalizer or call mix.refresh(renormalize=True)."
            )
        self._had_one_scale = has_one_scale

    def stats(self, *, quantiles: Iterable[float] = ()) -> Stats:
        """The train statistics of the samplers' stores, pooled. Quantiles carry over only from a single store."""
        levels = [check.real("A quantile", level, 0, 1) for level in quantiles]
        if levels and len({view_of(sampler.data).store_id for sampler in self._samplers}) > 1:
            warn(
                "Quantiles of several stores cannot be pooled, so the fields that they share have none. Use each "
                "sampler's own stats(quantiles=), or one sampler of rs.concat of the stores."
            )
        return self._pooled(lambda sampler: sampler.stats(quantiles=levels))

    def _pooled(self, stats_of: Callable[[Sampler], Stats]) -> Stats:
        stores: dict[str, Sampler] = {}
        for sampler in self._samplers:  # for each store, keep the sampler with the newest snapshot
            store_id = view_of(sampler.data).store_id
            if store_id not in stores or sampler.data.version >= stores[store_id].data.version:
                stores[store_id] = sampler
        if not all(_stands_for(stores[view_of(sampler.data).store_id], sampler) for sampler in self._samplers):
            raise refusal("Mix", "unlike statistics of one store")
        store_ids = [own for sampler in stores.values() for own in view_of(sampler.data).store_ids]
        if len(set(store_ids)) < len(store_ids):
            raise refusal("Mix", "pooled statistics of overlapping concats")
        first, *others = self._without_unread_mismatches([stats_of(sampler) for sampler in stores.values()])
        return sum(others, first)

    def _without_unread_mismatches(self, parts: list[Stats]) -> list[Stats]:
        """Different robots may have unlike fields of one name. Those that no batch holds are left out."""
        shapes: dict[str, set[tuple[int, ...]]] = {}
        for path, field in (item for part in parts for item in part.items()):
            shapes.setdefault(path, set()).add(field.count.shape)
        read = {path for sampler in self._samplers for path in sampler._builder.key_paths.values()}
        unread = {path for sampler in self._samplers for path in sampler.data.fields} - read
        return [Stats({p: part[p] for p in part if len(shapes[p]) == 1 or p not in unread}) for part in parts]

    def refresh(self, renormalize: bool = False) -> None:
        """Refresh each sampler that allows it. `renormalize` refits one shared normalizer to the pooled statistics."""
        before = [sampler.normalizer for sampler in self._samplers]
        normalizer = before[0] if check.flag("renormalize", renormalize) else None
        if renormalize and normalizer is None:
            normalizing.warn_of_nothing_to_refit("this Mix")
        stores = {view_of(sampler.data).store_id for sampler in self._samplers}
        if normalizer is not None and normalizer._quantiles_needed and len(stores) > 1:
            raise InvalidValueError('Quantiles of several stores cannot be pooled. Use method="standard" or "minmax".')
        if normalizer is not None and len(stores) > 1 and any(other != normalizer for other in before[1:]):
            warn(
                "The samplers of this Mix have different normalizers, and renormalize gives them one, fitted to all "
                "stores. To keep a scale for each, call each sampler's own refresh(renormalize=True)."
            )
        fixed = [k for k, sampler in enumerate(self._samplers) if not (sampler._is_live or can_refresh(sampler.data))]
        for k, sampler in enumerate(self._samplers):
            if k not in fixed:
                sampler.refresh()
        if normalizer is not None:
            self._replace_normalizers(before, normalizer._refit(self._pooled(partial(_stats_to_refit, normalizer))))
        self._warn_if_stale(fixed)

    def _replace_normalizers(self, before: list[Normalizer | None], refitted: Normalizer) -> None:
        """Give each sampler `refitted`, unless another thread has changed its normalizer since `before` was read."""

        def replace_normalizer(old: Normalizer | None, builder: BatchBuilder) -> BatchBuilder:
            return builder.with_normalizer(refitted) if builder.normalizer is old else builder

        with deferred():
            for sampler, old in zip(self._samplers, before, strict=True):
                sampler._update_builder(partial(replace_normalizer, old))
                sampler._uses_store_statistics = False
            self._had_one_scale = self._has_one_scale()

    def _warn_if_stale(self, fixed: list[int]) -> None:
        """Warn once about each sampler that cannot be refreshed, if its store has grown or no sampler can be."""
        stale = [k for k in fixed if k not in self._warned_stale]
        if len(fixed) == len(self._samplers):
            problem = "No sampler of this Mix can be refreshed, so its episodes never change"
        else:
            stale = [k for k in stale if view_of(self._samplers[k].data).has_grown()]
            problem = f"The samplers {stale} of this Mix cannot be refreshed, although their stores have new episodes"
        if stale:
            self._warned_stale.update(stale)
            warn(
                f"{problem}. Selections by position or id, partitions, assigned fields, zips and URLs are fixed. "
                "To follow a store, build the sampler on rs.open(folder) or writer.dataset()."
            )

    def epoch(self, *args: Any, **options: Any) -> NoReturn:
        raise refusal("Mix", "epoch")

    def take(self, indices: Any) -> NoReturn:
        raise refusal("Mix", "take")

    def __getitem__(self, index: Any) -> NoReturn:
        raise refusal("Mix", "indexing")

    def _revision(self) -> object:
        return [self._loads, self._weights, *(sampler._revision() for sampler in self._samplers)]

    def _batch_source(self, stream_id: int, spec: IterationSpec, cursor: Cursor) -> BatchSource:
        self._warn_if_scales_parted()
        weights = self._weights
        mixing = cursor.mixing or MixState(self._initial_weights, (0,) * len(weights))
        if mixing.weights != weights:
            mixing = cursor.mixing = _reweighted(mixing, weights, cursor.position)
        sources = [s._batch_source(rng.stream(stream_id, k), spec, cursor) for k, s in enumerate(self._samplers)]
        return _MixBatchSource(sources, mixing, self._samplers[0]._builder.key_paths)

    def _settings(self) -> tuple[Settings, Settings]:
        initial, current = zip(*(sampler._settings() for sampler in self._samplers), strict=True)
        return (
            {"weights": list(self._initial_weights), "samplers": list(initial)},
            {"weights": list(self._weights), "samplers": list(current)},
        )

    def _identity(self, settings: Settings) -> dict[str, Any]:
        parts = [sampler._identity(own) for sampler, own in zip(self._samplers, settings["samplers"], strict=True)]
        return {"weights": settings["weights"], **{label: [part[label] for part in parts] for label in parts[0]}}

    def _normalizers(self) -> Any:
        return [sampler._normalizers() for sampler in self._samplers]

    def _prepare_load(self, normalizers: Any, initial: Settings, current: Settings) -> Callable[[], None]:
        initial_weights, weights = self._checked_weights(initial["weights"]), self._checked_weights(current["weights"])
        parts = zip(self._samplers, normalizers, initial["samplers"], current["samplers"], strict=True)
        loaders = [sampler._prepare_load(*saved) for sampler, *saved in parts]

        def load() -> None:
            self._initial_weights, self._weights = initial_weights, weights
            for load_part in loaders:
                load_part()
            self._had_one_scale = self._has_one_scale()

        return load

    def _checked_mixing(self, saved: Any) -> MixState:
        weights, offsets = saved
        checked = tuple(check.integer("An offset", offsets[k], -(2**62)) for k in range(len(self._samplers)))
        return MixState(self._checked_weights(weights), checked)

    def __repr__(self) -> str:
        parts = (f"{weight:g} x {sampler!r}" for sampler, weight in zip(self._samplers, self._weights, strict=True))
        return f"<Mix of {', '.join(parts)}>"


def _stands_for(kept: Sampler, other: Sampler) -> bool:
    """Whether the statistics of `kept` also describe `other`, which samples the same store."""
    ours, theirs = kept._builder.config, other._builder.config
    if ours.derive != theirs.derive or (ours.derive and ours.items != theirs.items):
        return False
    if kept is other or not (is_partition(kept.data) or is_partition(other.data)):
        return True
    a, b = (view_of(train_episodes(sampler.data)).spans for sampler in (kept, other))
    return np.array_equal([a.ids, a.first_t, a.steps], [b.ids, b.first_t, b.steps])


def _stats_to_refit(normalizer: Normalizer, sampler: Sampler) -> Stats:
    """`sampler.stats()`, without the fields that would be decoded for nothing."""
    fields = normalizing.fields_of(sampler._builder)
    paths = [path for path in fields if path in normalizer._affines or not is_encoded(fields[path])]
    return normalizing.default_stats(sampler._builder, fields, paths, normalizer._quantiles_needed)


def _shares(weights: Sequence[float]) -> list[int]:
    return [round(_SHARE_SCALE * weight / sum(weights[k:])) if weight else 0 for k, weight in enumerate(weights)]


def _counts(weights: Sequence[float], positions: int) -> list[int]:
    """How many of the first `positions` go to each source."""
    counts = []
    for share in _shares(weights):
        counts.append(positions * share // _SHARE_SCALE)
        positions -= counts[-1]
    return counts


def _reweighted(mixing: MixState, weights: tuple[float, ...], position: int) -> MixState:
    """Switch to `weights` at `position`. The offsets keep each source in place, so none repeats or skips a draw."""
    parts = zip(mixing.offsets, _counts(mixing.weights, position), _counts(weights, position), strict=True)
    return MixState(weights, tuple(offset + old - new for offset, old, new in parts))


def _check_compatible(batches: Sequence[dict[str, Array]], key_paths: Mapping[str, str]) -> None:
    """Refuse batches whose keys, shapes or dtypes differ. `key_paths` gives the stored field behind each key."""
    first, *others = batches
    for other in others:
        for key in sorted(first.keys() | other.keys()):
            ours, theirs = (list(batch[key].shape[1:]) if key in batch else "absent" for batch in (first, other))
            if ours != theirs:
                raise refusal("Mix", "unlike batches", f" ({key} is {ours} in one and {theirs} in another)")
    if keys := [key for key in first if any(other[key].dtype != first[key].dtype for other in others)]:
        uncastable = [key for key in keys if key not in key_paths or any(b[key].dtype == TEXT for b in batches)]
        key = (uncastable or keys)[0]
        dtypes = " and ".join(sorted({dtype_name(batch[key].dtype) for batch in batches}))
        if uncastable:
            raise refusal("Mix", "different types", f" ({key} is {dtypes})")
        unscaled = {key_paths[key]: (0, 1) for key in keys}
        advice = f" To cast them to float32 without scaling, use normalize=rs.Normalizer.from_values({unscaled})"
        raise refusal("Mix", "different dtypes", f" ({key} is {dtypes})", advice)


class _MixBatchSource(BatchSource):
    """Of the first p positions, source 0 gets floor(p * its share), source 1 its share of the rest, and so on."""

    def __init__(self, sources: list[BatchSource], mixing: MixState, key_paths: Mapping[str, str]) -> None:
        self._sources, self._key_paths = sources, key_paths
        self.is_live = any(source.is_live for source in sources)
        self.runs_user_code = any(source.runs_user_code for source in sources)
        self.one_batch_at_a_time = self.is_live or self.runs_user_code
        self.read_bytes = max(source.read_bytes for source in sources)
        self._shares, self._offsets = _shares(mixing.weights), mixing.offsets

    def rows(self, start: int, count: int) -> dict[str, Array]:
        unassigned = np.arange(count)  # the rows of the batch that no source has taken yet
        source_numbers = np.empty(count, np.int64)
        parts = []
        for k, (source, share) in enumerate(zip(self._sources, self._shares, strict=True)):
            positions = start % _SHARE_SCALE + np.arange(len(unassigned) + 1)
            taken = np.diff(positions * share // _SHARE_SCALE).astype(bool)
            position = start * share // _SHARE_SCALE  # of this source
            slots = unassigned[taken]
            if len(slots):
                source_numbers[slots] = k
                parts.append((slots, source.rows(position + self._offsets[k], len(slots))))
            unassigned = unassigned[~taken]
            start -= position
        _check_compatible([rows for _, rows in parts], self._key_paths)  # a new normalizer may change a dtype
        batch = {key: np.empty((count, *values.shape[1:]), values.dtype) for key, values in parts[0][1].items()}
        for slots, rows in parts:
            for key, values in rows.items():
                batch[key][slots] = values
        return batch | {"source": source_numbers}
