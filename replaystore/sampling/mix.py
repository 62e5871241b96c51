"""Batches drawn from several samplers in fixed shares, such as demonstrations and a live buffer."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NoReturn

from replaystore import _arguments as check
from replaystore._attributes import FixedAttributeError, setting
from replaystore._caller import warn
from replaystore._interrupts import deferred
from replaystore.dataset import can_refresh, view_of
from replaystore.errors import InvalidTypeError, InvalidValueError
from replaystore.sampling import rng
from replaystore.sampling.base import BaseSampler, Settings
from replaystore.sampling.batch.builder import BatchBuilder
from replaystore.sampling.conflicts import refusal
from replaystore.sampling.iteration.batch_sources import BatchSource, IterationSpec
from replaystore.sampling.iteration.iterators import Cursor, Mixing
from replaystore.sampling.iteration.mixing import MixBatchSource, check_alike, rebased
from replaystore.sampling.prioritized import Prioritized
from replaystore.sampling.sampler import Sampler
from replaystore.stats import Normalizer, Stats


class Mix(BaseSampler):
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
            raise InvalidTypeError(f"Mix takes Transitions or Windows, not {self._samplers!r:.120}.")
        self._weights = self._first_weights = self._checked_weights(weights)
        if len({view_of(s.data).store_id for s in self._samplers if s._uses_store_statistics}) > 1:
            raise refusal("Mix", "normalize=True on different stores")
        if len({frozenset(s.normalizer._affines if s.normalizer else ()) for s in self._samplers}) > 1:
            raise refusal("Mix", "samplers that normalise different fields")
        rows = [sampler._feed(0, IterationSpec(shuffle=False), Cursor()).rows(0, 1) for sampler in self._samplers]
        check_alike(rows, self._samplers[0]._batcher.sources)
        if seed is None and all(sampler._seeded for sampler in self._samplers):
            seed = rng.stream(*(sampler._seed for sampler in self._samplers)) % 2**53
        super().__init__(seed)
        self._warned_stale: set[int] = set()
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
        """Setting them takes effect with the next batch. Each source goes on from where it was."""
        return self._weights

    @weights.setter
    def weights(self, weights: Iterable[float]) -> None:
        self._weights = self._checked_weights(weights)

    @setting
    def gamma(self) -> float:
        """That of the samplers. Setting it sets every sampler's."""
        return float(self._setting("gamma"))

    @gamma.setter
    def gamma(self, gamma: float) -> None:
        self._set({"gamma": gamma})

    @setting
    def n_step(self) -> int:
        """That of the samplers. Setting it sets every sampler's."""
        return int(self._setting("n_step"))

    @n_step.setter
    def n_step(self, n_step: int) -> None:
        self._set({"n_step": n_step})

    def _setting(self, name: str) -> Any:
        values = [sampler._setting(name) for sampler in self._samplers]
        if len(set(values)) > 1:
            raise FixedAttributeError(f"The samplers of this Mix differ in {name}: {values}. Read each one's own.")
        return values[0]

    def _set(self, settings: Settings) -> None:
        with deferred():  # the samplers are of one kind, so the first refuses whatever any would
            for sampler in self._samplers:
                sampler._set(settings)

    @property
    def normalizer(self) -> Normalizer | None:
        """That of the first sampler. Setting it sets every sampler's."""
        return self._samplers[0].normalizer

    @normalizer.setter
    def normalizer(self, normalizer: Normalizer | None) -> None:
        for sampler in self._samplers:
            sampler._batcher.normalized(normalizer)  # if it does not fit one, none is changed
        with deferred():
            for sampler in self._samplers:
                sampler.normalizer = normalizer

    def stats(self, *, quantiles: Iterable[float] = ()) -> Stats:
        """The train statistics of the samplers' stores, pooled. Quantiles carry over only from a single store."""
        stores: dict[str, Sampler] = {}
        for sampler in self._samplers:  # of several on one store, the one with the newest snapshot
            store_id = view_of(sampler.data).store_id
            if store_id not in stores or sampler.data.version >= stores[store_id].data.version:
                stores[store_id] = sampler
        first, *others = (sampler.stats(quantiles=quantiles) for sampler in stores.values())
        return sum(others, first)

    def refresh(self, renormalize: bool = False) -> None:
        """Refresh the samplers that can be. `renormalize` refits one normalizer for all, to the pooled statistics."""
        before = [sampler.normalizer for sampler in self._samplers]
        normalizer = before[0] if check.flag("renormalize", renormalize) else None
        stores = {view_of(sampler.data).store_id for sampler in self._samplers}
        if normalizer is not None and normalizer._quantiles_needed and len(stores) > 1:
            raise InvalidValueError('Quantiles of several stores cannot be pooled. Use method="standard" or "minmax".')
        fixed = [k for k, sampler in enumerate(self._samplers) if not can_refresh(sampler.data)]
        for k, sampler in enumerate(self._samplers):
            if k not in fixed:
                sampler.refresh()
        if normalizer is not None:
            self._replace_normalizers(before, normalizer._refitted(self.stats(quantiles=normalizer._quantiles_needed)))
        self._warn_if_stale(fixed)

    def _replace_normalizers(self, before: list[Normalizer | None], refitted: Normalizer) -> None:
        """A normalizer that another thread has set since `before` stays."""

        def replaced(old: Normalizer | None, batcher: BatchBuilder) -> BatchBuilder:
            return batcher.normalized(refitted) if batcher.normalizer is old else batcher

        with deferred():
            for sampler, old in zip(self._samplers, before, strict=True):
                sampler._change(partial(replaced, old))
                sampler._uses_store_statistics = False

    def _warn_if_stale(self, fixed: list[int]) -> None:
        """Once for each of the samplers that cannot be refreshed, if that may be a surprise."""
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

    def _edition(self) -> object:
        return [self._loads, self._weights, *(sampler._edition() for sampler in self._samplers)]

    def _feed(self, name: int, way: IterationSpec, cursor: Cursor) -> BatchSource:
        weights = self._weights
        mixing = cursor.mixing or Mixing(self._first_weights, (0,) * len(weights))
        if mixing.weights != weights:
            mixing = cursor.mixing = rebased(mixing, weights, cursor.position)
        feeds = [s._feed(rng.stream(name, k), way, cursor) for k, s in enumerate(self._samplers)]
        return MixBatchSource(feeds, mixing, self._samplers[0]._batcher.sources)

    def _settings(self) -> tuple[Settings, Settings]:
        first, now = zip(*(sampler._settings() for sampler in self._samplers), strict=True)
        return (
            {"weights": list(self._first_weights), "samplers": list(first)},
            {"weights": list(self._weights), "samplers": list(now)},
        )

    def _identity(self, settings: Settings) -> dict[str, Any]:
        parts = [sampler._identity(own) for sampler, own in zip(self._samplers, settings["samplers"], strict=True)]
        return {"weights": settings["weights"], **{what: [part[what] for part in parts] for what in parts[0]}}

    def _normalizers(self) -> Any:
        return [sampler._normalizers() for sampler in self._samplers]

    def _loader(self, normalizers: Any, first: Settings, now: Settings) -> Callable[[], None]:
        first_weights, weights = self._checked_weights(first["weights"]), self._checked_weights(now["weights"])
        parts = zip(self._samplers, normalizers, first["samplers"], now["samplers"], strict=True)
        loaders = [sampler._loader(*saved) for sampler, *saved in parts]

        def load() -> None:
            self._first_weights, self._weights = first_weights, weights
            for load_part in loaders:
                load_part()

        return load

    def _checked_mixing(self, saved: Any) -> Mixing:
        weights, offsets = saved
        checked = tuple(check.integer("An offset", offsets[k], -(2**62)) for k in range(len(self._samplers)))
        return Mixing(self._checked_weights(weights), checked)

    def __repr__(self) -> str:
        return (
            "<Mix of " + ", ".join(f"{w:g} x {s!r}" for s, w in zip(self._samplers, self._weights, strict=True)) + ">"
        )
