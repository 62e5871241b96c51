"""`BaseSampler`: what every `Sampler` and `Mix` share. That is `sample`, `batches` and the saved state."""

import secrets
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace
from threading import RLock
from typing import Any, Literal

from replaystore import _arguments as check
from replaystore._attributes import Guarded, setting
from replaystore._interrupts import deferred, is_held_by_this_thread, reentry_error
from replaystore._nesting import nest
from replaystore.errors import InvalidValueError
from replaystore.sampling import rng
from replaystore.sampling.conflicts import refusal
from replaystore.sampling.iteration.batch_sources import Batch, BatchSource, IterationSpec
from replaystore.sampling.iteration.iterators import (
    ENDLESS,
    NO_BATCHES,
    BatchIterator,
    Cursor,
    MixState,
    Prefetched,
    Runner,
)
from replaystore.sampling.iteration.read_ahead import DEFAULT_BYTES, thread_runner
from replaystore.sampling.saved_arguments import same_arguments
from replaystore.storage.system.threads import after_fork

Shuffle = bool | Literal["blocks"]
Settings = dict[str, Any]  # the arguments that can be changed later, as JSON
MAX_BATCH = 1 << 30
_samplers: "weakref.WeakSet[BaseSampler]" = weakref.WeakSet()


def _reset_held_locks() -> None:
    """Replace each lock that was held at the fork. The thread that would release it may not exist in the child."""
    for sampler in list(_samplers):
        if not is_held_by_this_thread(sampler._lock) and sampler._lock.acquire(blocking=False):
            sampler._lock.release()
        else:
            sampler._reset_transient_state()


after_fork(_reset_held_locks)


class TransitionSettings(Guarded):
    """`gamma` and `n_step`, for `Transitions` and for the samplers that wrap it."""

    @abstractmethod
    def _setting(self, name: str) -> Any: ...

    @abstractmethod
    def _set(self, settings: Settings) -> None: ...

    @setting
    def gamma(self) -> float:
        """A new value takes effect with the next batch, also in a running iterator and in all wrapped samplers."""
        return float(self._setting("gamma"))

    @gamma.setter
    def gamma(self, gamma: float) -> None:
        self._set({"gamma": gamma})

    @setting
    def n_step(self) -> int:
        """A new value takes effect with the next batch, also in a running iterator and in all wrapped samplers."""
        return int(self._setting("n_step"))

    @n_step.setter
    def n_step(self, n_step: int) -> None:
        self._set({"n_step": n_step})


class BaseSampler(Guarded, ABC):
    """Threads may share a sampler. Changing a setting drops the batches made ahead, and restarts a loader's workers."""

    _is_live = False  # whether it reads a recorder's open episodes

    def __init__(self, seed: int | None) -> None:
        self._seeded = seed is not None
        self._seed = secrets.randbits(53) if seed is None else check.integer("seed", seed, 0, 2**128)
        # These cursors continue from call to call. "taken" numbers the random keys of `take` and of `Prioritized`.
        self._cursors = {"uniform": Cursor(), "blocks": Cursor(), "taken": Cursor()}
        self._passes: dict[str, tuple[IterationSpec, Cursor]] = {}  # the latest "epoch" pass and "stored" order pass
        self._resuming: set[str] = set()  # the passes that `load_state_dict` restored, until they are resumed
        self._epochs = self._loads = 0  # how many epochs were started, and states loaded
        self._reset_transient_state()

    @abstractmethod
    def _revision(self) -> object:
        """A value that stays equal for as long as the same positions give the same batches."""

    @abstractmethod
    def _batch_source(self, stream_id: int, spec: IterationSpec, cursor: Cursor) -> BatchSource:
        """The batches of a pass from the cursor's position on. The caller holds the lock."""

    @abstractmethod
    def _settings(self) -> tuple[Settings, Settings]:
        """The settings at construction, and the current settings."""

    @abstractmethod
    def _identity(self, settings: Settings) -> dict[str, Any]:
        """Values that must match on `load_state_dict`, keyed by the label used in errors."""

    @abstractmethod
    def _normalizers(self) -> Any:
        """The normalizer, or that of each inner sampler, as JSON."""

    @abstractmethod
    def _prepare_load(self, normalizers: Any, initial: Settings, current: Settings) -> Callable[[], None]:
        """Check these parts of a saved state, and return a function that applies them."""

    def _checked_mixing(self, saved: Any) -> MixState:
        raise InvalidValueError("This state was saved by a Mix.")

    def _reset_transient_state(self) -> None:
        self._lock = RLock()
        self._prefetched = Prefetched()
        _samplers.add(self)

    def _checked_lock(self) -> RLock:
        lock = self._lock
        if lock._is_owned():  # type: ignore[attr-defined]  # `refuse_reentry`, without the cost of its calls
            raise reentry_error("This sampler")
        return lock

    def _stream_id(self, spec: IterationSpec) -> int:
        return rng.stream(self._seed, str(spec.shuffle), -1 if spec.epoch is None else spec.epoch)

    def sample(self, batch_size: int) -> Batch:
        """A batch drawn uniformly over the items, with replacement."""
        if type(batch_size) is not int or not 0 < batch_size <= MAX_BATCH:
            batch_size = check.integer("batch_size", batch_size, 1, MAX_BATCH)
        with self._checked_lock():
            cursor, prefetched = self._cursors["uniform"], self._prefetched
            revision = self._revision()
            position = cursor.position
            is_valid = prefetched.key == (position, batch_size, revision)
            prefetched.key = None  # after an error, the next call tries the same batch again
            if is_valid:
                batch = next(prefetched.batches, None)
            else:
                prefetched.source, prefetched.batches = None, NO_BATCHES
                batch = self._draw_alone(position, batch_size)
            if batch is None:
                batch = self._start_group(prefetched, cursor, batch_size)
            cursor.position += batch_size
            prefetched.key = cursor.position, batch_size, revision
            return batch

    def _draw_alone(self, position: int, batch_size: int) -> Batch | None:
        """The batch of `sample` at this position, if it can be made without first setting up a `BatchSource`."""
        return None

    def _start_group(self, prefetched: Prefetched, cursor: Cursor, batch_size: int) -> Batch:
        """The next draws are known, so repeated calls make groups of batches, each twice as large as the last."""
        source, start = prefetched.source, cursor.position
        if source is None:
            spec = IterationSpec()
            source = prefetched.source = self._batch_source(self._stream_id(spec), spec, cursor)
            prefetched.group_size = 1
        if source.one_batch_at_a_time:
            return nest(source.rows(start, batch_size))
        prefetched.batches = source.batches(start, start + prefetched.group_size * batch_size, batch_size)
        prefetched.group_size = min(2 * prefetched.group_size, source.group_size(batch_size))
        return next(prefetched.batches)

    def batches(
        self,
        batch_size: int,
        *,
        shuffle: Shuffle = True,
        rank: int = 0,
        world_size: int = 1,
        block_items: int | None = None,
        pool_blocks: int | None = None,
        ahead_bytes: int = DEFAULT_BYTES,
    ) -> BatchIterator:
        """Batches without end, made ahead in background threads. They follow `refresh` and changed settings.

        Args:
            shuffle: True draws as `sample` does. False cycles in stored order. "blocks" cycles through all items,
                reading runs of `block_items` and shuffling `pool_blocks` of them together. A dataset that fits in one
                pool is shuffled exactly.
            rank, world_size: which of several processes this is. All need the same seed, and none repeats another.
            ahead_bytes: the memory limit for batches that are made ahead. 0 uses no thread.
        """
        spec = self._iteration_spec(shuffle, block_items, pool_blocks, rank, world_size)
        return self._batches(batch_size, spec, thread_runner(ahead_bytes))

    def _batches(self, batch_size: int, spec: IterationSpec, run: Runner) -> BatchIterator:
        size = check.integer("batch_size", batch_size, 1, MAX_BATCH)
        if spec.shuffle:
            cursor = self._cursors["blocks" if spec.shuffle == "blocks" else "uniform"]
        else:
            cursor = self._start_pass("stored", spec)[1]

        def make_source() -> BatchSource:
            return self._batch_source(self._stream_id(spec), spec, cursor)

        return BatchIterator(self, cursor, self._revision, make_source, run, size, ENDLESS)

    def _iteration_spec(
        self, shuffle: Any, block_items: Any, pool_blocks: Any, rank: int, world_size: int, epoch: int | None = None
    ) -> IterationSpec:
        world_size = check.integer("world_size", world_size)
        if world_size > 1 and not self._seeded:
            raise InvalidValueError("Ranks must agree on the order, so give the sampler the same seed= in each.")
        shuffle = check.flag_or("shuffle", shuffle, "blocks")
        if self._is_live and epoch is not None:
            raise refusal("A live sampler", "epoch")
        if self._is_live and shuffle is not True:
            raise refusal("A live sampler", "shuffle", f"={shuffle!r}")
        if shuffle != "blocks" and (block_items is not None or pool_blocks is not None):
            raise InvalidValueError('block_items and pool_blocks are for shuffle="blocks". Add that, or omit them.')
        rank = check.integer("rank", rank, 0, world_size - 1)
        block_items = None if block_items is None else check.integer("block_items", block_items)
        pool_blocks = None if pool_blocks is None else check.integer("pool_blocks", pool_blocks)
        return IterationSpec(shuffle, epoch, rank, world_size, block_items, pool_blocks)

    def _start_pass(self, kind: str, spec: IterationSpec) -> tuple[IterationSpec, Cursor]:
        """Start a new pass. The first call after `load_state_dict` resumes the saved pass instead."""
        epochs = self._epochs
        if kind in self._resuming:
            saved, cursor = self._passes[kind]
            spec = replace(spec, epoch=saved.epoch)
            if spec != replace(saved, rank=spec.rank):
                used = ", ".join(f"{k}={v!r}" for k, v in vars(saved).items() if k not in ("epoch", "rank"))
                raise InvalidValueError(f"The state was saved in mid-pass with {used}. Resume with those arguments.")
        else:
            cursor = Cursor()
            epochs += spec.epoch is not None
        started = spec, cursor
        # One call, so that a signal handler sees all of the change or none.
        vars(self).update(_passes=self._passes | {kind: started}, _resuming=self._resuming - {kind}, _epochs=epochs)
        return started

    def state_dict(self) -> dict[str, Any]:
        """Small JSON from which `load_state_dict` resumes with exactly the batch that would come next."""
        initial, current = self._settings()
        cursors, passes = dict(self._cursors), {}
        for kind, (spec, cursor) in self._passes.items():
            if not cursor.finished:
                cursors[kind] = cursor
                passes[kind] = {"position": cursor.position} | {k: v for k, v in vars(spec).items() if k != "rank"}
        state = {
            **self._identity(initial),
            "seed": self._seed,
            "normalizer": self._normalizers(),
            "epochs": self._epochs,
            "positions": {name: cursor.position for name, cursor in self._cursors.items()},
            "passes": passes,
        }
        if current != initial:
            state["settings"] = {"first": initial, "now": current}
        if mixing := {name: list(map(list, cursor.mixing)) for name, cursor in cursors.items() if cursor.mixing}:
            state["mixing"] = mixing
        return state

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Restore the seed, normalizer, settings and position. The arguments and the data's fingerprint must match.

        If the state was saved in mid-epoch, the next call of `epoch` gives the rest of that epoch.

        With `strict=False` the episodes may differ, as when a store has moved on. The sampler then goes on as after a
        `refresh`, and the next `epoch` is a whole new one. A live sampler has no fields until its store or recorder has
        a step. If that is so now, or was when the state was saved, arguments that name fields are not compared.
        """
        with self._checked_lock():
            load = self._checked_state(state, strict)
            with deferred():
                load()

    def _checked_state(self, state: Mapping[str, Any], strict: bool = True) -> Callable[[], None]:
        """Validate all of `state` without changing anything, and return a function that loads it."""

        def cursor_at(name: str, position: Any) -> Cursor:
            mixing = state.get("mixing", {}).get(name)
            return Cursor(check.integer("A position", position, 0), False, mixing and self._checked_mixing(mixing))

        strict = check.flag("strict", strict)
        try:
            initial, current = self._saved_settings(state, strict)
            seed = check.integer("seed", state["seed"], 0, 2**128)
            epochs = check.integer("epochs", state["epochs"], 0)
            cursors = {name: cursor_at(name, state["positions"][name]) for name in self._cursors}
            passes = {}
            for kind, saved in state["passes"].items():
                spec = IterationSpec(**{key: value for key, value in saved.items() if key != "position"})
                passes[kind] = spec, cursor_at(kind, saved["position"])
            if not strict and not self._has_episodes_of(state):
                passes.pop("epoch", None)
            load_parts = self._prepare_load(state["normalizer"], initial, current)
        except InvalidValueError:
            raise
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise InvalidValueError(f"This is not what state_dict of such a sampler returns: {error!r}.") from error

        def load() -> None:
            load_parts()
            self._seed, self._seeded = seed, True
            self._epochs = epochs
            self._loads += 1
            self._passes, self._resuming = passes, set(passes)
            for name, cursor in self._cursors.items():  # running iterators keep these objects
                cursor.position, cursor.mixing = cursors[name].position, cursors[name].mixing

        return load

    def _has_episodes_of(self, state: Mapping[str, Any]) -> bool:
        return bool(state["fingerprint"] == self._identity(self._settings()[0])["fingerprint"])

    def _saved_settings(self, state: Mapping[str, Any], strict: bool) -> tuple[Settings, Settings]:
        """The state's initial and current settings. Either must equal this sampler's initial or current settings."""
        ours = self._settings()
        saved = (state["settings"]["first"], state["settings"]["now"]) if "settings" in state else None
        # The state's identity was computed from its initial settings.
        candidates = saved[:1] if saved and any(settings in ours for settings in saved) else ours
        for settings in candidates:
            identity = self._identity(settings)
            labels = [label for label in identity if strict or label != "fingerprint"]
            different = [label for label in labels if state[label] != identity[label]]
            if self._is_live and "arguments" in different and same_arguments(state["arguments"], identity["arguments"]):
                different.remove("arguments")
            if not different:
                return saved or (settings, settings)
        label = different[-1]
        advice = "Build it as before."
        if label == "fingerprint":
            advice = (
                "Build it as before, on the same episodes: rs.open(path, version=...) gives an earlier snapshot. "
                "To resume on a store that has moved on, pass strict=False."
            )
        raise InvalidValueError(
            f"The state was saved with {label} {state[label]}, but this sampler has {identity[label]}. {advice}"
        )

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if not key.startswith(("_prefetched", "_lock"))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset_transient_state()
