"""Prioritised replay (Schaul et al. 2016)."""

from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from typing import Any, NoReturn

import numpy as np

from replaystore import _arguments as check
from replaystore._arrays import Array, Floats
from replaystore._attributes import setting
from replaystore._interrupts import deferred, is_held_by_this_thread, reentry_error
from replaystore._jit import kernel
from replaystore._nesting import nest
from replaystore.dataset import Dataset, view_of
from replaystore.errors import InvalidTypeError, InvalidValueError
from replaystore.sampling import rng
from replaystore.sampling.base import MAX_BATCH, BaseSampler, Settings, TransitionSettings
from replaystore.sampling.conflicts import refusal
from replaystore.sampling.item_names import ItemNames
from replaystore.sampling.iteration.batch_sources import Batch
from replaystore.sampling.live.builder import LiveBuilder
from replaystore.sampling.live.priorities import LivePriorities
from replaystore.sampling.priorities import (
    MaxPriority,
    PriorityTree,
    PriorityValues,
    as_bytes,
    carried_over,
    item_names,
)
from replaystore.sampling.sampler import NO_KEYS, Sampler
from replaystore.stats import Normalizer, Stats

_EPSILON = 1e-6
_MAX_PRIORITY = 1e28  # so that a priority's power, summed over all items, is finite


class Prioritized(TransitionSettings):
    """Draws a sampler's items in proportion to (|priority| + 1e-6)^alpha.

    `batch["weights"]` is (N P)^-beta divided by its maximum in the batch. Multiply the loss by it. Priorities belong to
    (episode_id, t), so they survive `refresh`. New items start at the largest priority so far, which is at first 1.
    """

    def __init__(self, sampler: Sampler, *, alpha: float = 0.6, beta: float = 0.4) -> None:
        if isinstance(sampler, BaseSampler) and not isinstance(sampler, Sampler):
            raise refusal("Prioritized", "Mix")
        if not isinstance(sampler, Sampler):
            raise InvalidTypeError(f"Prioritized takes Transitions, Windows, Steps or Sequences, not {sampler!r:.80}.")
        self._sampler, self.beta = sampler, beta
        self._initial_alpha = alpha = check.real("alpha", alpha, 0, 10)
        builder = sampler._builder
        largest = MaxPriority(1 + _EPSILON, (1 + _EPSILON) ** alpha)
        self._priorities: PriorityTree | LivePriorities
        if isinstance(builder, LiveBuilder):
            self._priorities = LivePriorities(builder, alpha, largest, None)
        else:
            values = PriorityValues(*(np.full(len(builder), value) for value in largest))
            self._priorities = PriorityTree(builder, alpha, values, largest)
        self._end_construction()

    def _current(self) -> PriorityTree | LivePriorities:
        """The priorities, caught up with the inner sampler, which any thread may refresh. Its lock must be held."""
        current = self._priorities.refreshed(self._sampler._builder)
        if current is not self._priorities:
            self._priorities = current
        return current

    @setting
    def alpha(self) -> float:
        """A new value takes effect with the next batch. It recomputes all weights, which is slow on a large store."""
        return self._priorities.alpha

    @alpha.setter
    def alpha(self, alpha: float) -> None:
        alpha = check.real("alpha", alpha, 0, 10)
        with self._sampler._checked_lock():
            if alpha != self._priorities.alpha:
                self._priorities = self._current().with_alpha(alpha)

    def _setting(self, name: str) -> Any:
        return self._sampler._setting(name)

    def _set(self, settings: Settings) -> None:
        self._sampler._set(settings)

    @property
    def beta(self) -> float:
        """Set it while training to anneal it."""
        return self._beta

    @beta.setter
    def beta(self, beta: float) -> None:
        self._beta = check.real("beta", beta, 0, 10)

    def sample(self, batch_size: int) -> Batch:
        return self._sample(check.integer("batch_size", batch_size, 1, MAX_BATCH), 0)

    def _sample(self, size: int, rank: int) -> Batch:
        sampler = self._sampler
        with sampler._checked_lock():
            stream_id, start = sampler._key_stream(rank), sampler._skip_keys(size)
            priorities = self._current()
            builder = priorities.builder
            units = rng.units(stream_id, start, size)
            keys = rng.uniform(stream_id, start, size, 1)[1] if builder.uses_keys else NO_KEYS
            if isinstance(priorities, LivePriorities):
                batch, ratios = priorities.sample(units, keys, sampler._gatherer)
            else:
                indices, ratios = priorities.draw(units)
        if isinstance(priorities, PriorityTree):  # its items never change, so other threads need not wait
            batch = builder.make(indices, keys, sampler._gatherer)
            priorities.drawn = builder.item_index, as_bytes(indices, batch["episode_id"], batch["t"])
        batch["weights"] = (ratios**self._beta).astype(np.float32)
        return nest(batch)

    def batches(self, batch_size: int, *, shuffle: Any = True, rank: int = 0, world_size: int = 1) -> Iterator[Batch]:
        """`sample` without end. Nothing is read ahead, so each batch follows the latest `update`."""
        if check.flag_or("shuffle", shuffle, "blocks") is not True:
            raise refusal("Prioritized", "shuffle", f"={shuffle!r}")
        size = check.integer("batch_size", batch_size, 1, MAX_BATCH)
        spec = self._sampler._iteration_spec(True, None, None, rank, world_size)
        return iter(lambda: self._sample(size, spec.rank), None)

    def update(self, batch: Mapping[str, Any], priorities: Any) -> None:
        """Set the priorities of a batch's items, usually to their TD errors. Items removed since are ignored."""
        try:
            indices = _to_numpy(batch["index"]).astype(np.int64)
            ids = _to_numpy(batch["episode_id"]).astype(np.int64, copy=False)
            times = _to_numpy(batch["t"]).astype(np.int64, copy=False)
            values = _to_numpy(priorities).astype(np.float64)
        except (KeyError, TypeError, ValueError, IndexError, RuntimeError) as error:
            raise InvalidTypeError(
                f"update takes a batch from this sampler, and one array or tensor with a number per row: {error!r}."
            ) from error
        if ids.ndim == times.ndim == indices.ndim + 1:  # a sequence is named by its first row
            ids, times = ids[..., 0], times[..., 0]
        if values.shape not in (indices.shape, (*indices.shape, 1)) or not indices.shape == ids.shape == times.shape:
            raise InvalidValueError(f"update needs one priority for each row of {indices.shape}, not {values.shape}.")
        values = values.ravel()
        if not _to_priorities(values):
            raise InvalidValueError("Priorities must be finite, and below 1e28. Has training diverged?")
        with self._sampler._checked_lock():
            self._current().set(indices.ravel(), ids.ravel(), times.ravel(), values)

    def __len__(self) -> int:
        return len(self._sampler)

    @property
    def data(self) -> Dataset:
        return self._sampler.data

    @property
    def normalizer(self) -> Normalizer | None:
        return self._sampler.normalizer

    @normalizer.setter
    def normalizer(self, normalizer: Normalizer | None) -> None:
        self._sampler.normalizer = normalizer

    def stats(self, *, quantiles: Iterable[float] = ()) -> Stats:
        return self._sampler.stats(quantiles=quantiles)

    def refresh(self, renormalize: bool = False) -> None:
        self._sampler.refresh(renormalize)
        if not is_held_by_this_thread(self._sampler._lock):  # in a signal handler, leave this to the next call
            with self._sampler._checked_lock():
                self._current()  # releases the old snapshot

    def take(self, indices: Iterable[Any]) -> Batch:
        """These items. They were not drawn by priority, so their weights are 1."""
        batch = self._sampler.take(indices)
        return batch | {"weights": np.ones(batch["index"].shape, np.float32)}

    def __getitem__(self, index: Any) -> NoReturn:
        raise refusal("Prioritized", "indexing")

    def epoch(self, *args: Any, **options: Any) -> NoReturn:
        raise refusal("Prioritized", "epoch")

    def state_dict(self) -> dict[str, Any]:
        """JSON, as for any sampler, but with two numbers for each item, and three for each episode."""
        # A signal handler works on a copy, so that the interrupted call finds the priorities unchanged.
        in_handler = is_held_by_this_thread(self._sampler._lock)
        if in_handler and self._sampler._is_live:
            raise reentry_error("A live sampler")
        with self._sampler._lock:
            while True:
                current = copy(self._priorities).refreshed(self._sampler._builder) if in_handler else self._current()
                inner = self._sampler.state_dict()
                if current.builder.reader is self._sampler._builder.reader:  # otherwise a refresh came in between
                    break
            names, values = current.saved()
            ring = (
                (current.capacity, current.first_leaf) if isinstance(current, PriorityTree) else (len(names.t) + 1, 0)
            )
            trimmed = view_of(current.builder.data).trimmed_starts()
            return ({"trimmed": [list(entry) for entry in trimmed.items()]} if trimmed else {}) | {
                "sampler": inner,
                "alpha": current.alpha,
                "first_alpha": self._initial_alpha,
                "beta": self._beta,
                "priorities": values.weights.tolist(),
                "largest": current.largest.weight,
                "raw_priorities": values.priorities.tolist(),
                "raw_largest": current.largest.priority,
                "capacity": ring[0],
                "first_leaf": ring[1],
                "items": names.to_json(),
            }

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """As for any sampler. With `strict=False`, priorities go by (episode_id, t), and new items get the largest."""
        try:
            alpha, beta = check.real("alpha", state["alpha"], 0, 10), check.real("beta", state["beta"], 0, 10)
            initial_alpha = check.real("first_alpha", state.get("first_alpha", alpha), 0, 10)
            inner = state["sampler"]
            values, largest = _saved_priorities(state, alpha)
            capacity = check.integer("capacity", state["capacity"], len(values.weights))
            first_leaf = check.integer("first_leaf", state["first_leaf"], 0, capacity - 1)
            names = ItemNames.from_json(state["items"], len(values.weights)) if "items" in state else None
            trimmed = {episode: check.integer("trimmed", steps, 1) for episode, steps in state.get("trimmed", ())}
        except (KeyError, TypeError, ValueError) as error:
            raise InvalidValueError(f"This is not what state_dict of a Prioritized returns: {error!r}.") from error
        if {initial_alpha, alpha}.isdisjoint([self._initial_alpha, self._priorities.alpha]):
            raise InvalidValueError(
                f"The state was saved with alpha={initial_alpha}, but this sampler has alpha={self._priorities.alpha}."
            )
        with self._sampler._checked_lock():
            builder = self._sampler._builder
            load_inner = self._sampler._checked_state(inner, strict)  # first: it explains a wrong count better
            _, settings = self._sampler._saved_settings(inner, strict)
            builder = builder.with_items(builder.config.items.with_settings(settings))  # live items depend on n_step
            has_moved = not strict and not self._sampler._has_episodes_of(inner)
            count = len(values.weights) if has_moved else len(builder)
            for part, maximum in zip(values, largest, strict=True):
                if part.shape != (count,) or not ((part > 0) & (part <= maximum)).all():
                    raise InvalidValueError(
                        f"The state is damaged: it needs a priority above 0 for each of {count} items."
                    )
            if has_moved and names is not None:  # a trim since then has given the same `t` to other steps
                starts = view_of(builder.data).trimmed_starts()
                names = names.without_episodes([i for i, steps in starts.items() if steps > trimmed.get(i, 0)])
            priorities: PriorityTree | LivePriorities
            if isinstance(builder, LiveBuilder) and (names is not None or not has_moved):
                priorities = LivePriorities(builder, alpha, largest, (names or self._current().saved()[0], values))
            elif not has_moved:
                priorities = PriorityTree(builder, alpha, values, largest, capacity, first_leaf)
            elif names is not None:
                values = carried_over(values, largest, item_names(builder).positions_in(names))
                priorities = PriorityTree(builder, alpha, values, largest)
            else:
                raise InvalidValueError(
                    "This state is from an earlier release and does not name its items, so its priorities fit only the "
                    'episodes that it was saved with. To go on without them, load state["sampler"] into the inner '
                    "sampler, with strict=False."
                )
            with deferred():
                load_inner()
                self._initial_alpha, self._beta, self._priorities = initial_alpha, beta, priorities

    def __repr__(self) -> str:
        return f"<Prioritized, alpha={self._priorities.alpha}, beta={self._beta}, of {self._sampler!r}>"


def _saved_priorities(state: Mapping[str, Any], alpha: float) -> tuple[PriorityValues, MaxPriority]:
    """States of the first release have only the weights. The priorities are then their roots, or 1 if alpha is 0."""
    weights = np.array(state["priorities"], np.float64)
    weight = check.real("largest", state["largest"], 0, 1e290)
    if "raw_priorities" in state:
        priorities = np.array(state["raw_priorities"], np.float64)
        priority = check.real("raw_largest", state["raw_largest"], 0, _MAX_PRIORITY)
    else:
        with np.errstate(all="ignore"):
            roots = (np.append(weights, weight) ** (1 / alpha if alpha else 0)).clip(_EPSILON, _MAX_PRIORITY)
        priorities, priority = roots[:-1], float(roots.max())
    return PriorityValues(priorities, weights), MaxPriority(priority, weight)


@kernel
def _to_priorities(values: Floats) -> bool:
    """Turn errors into priorities, in place. False if one is too large, or NaN."""
    are_valid = True
    for i in range(len(values)):
        are_valid &= abs(values[i]) < _MAX_PRIORITY
        values[i] = abs(values[i]) + _EPSILON
    return are_valid


def _to_numpy(values: Any) -> Array:
    if type(values) is np.ndarray:
        return values
    if hasattr(values, "detach"):  # a torch tensor, which may be on any device, and bfloat16
        values = values.detach().cpu()
        values = values.double() if values.is_floating_point() else values
    return np.asarray(values)
