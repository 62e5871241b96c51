"""What every sampler with a fixed order shares: `sample`, `batches`, and the position that they have reached."""

import os
import secrets
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from replaystore import _arguments as check
from replaystore._attributes import Guarded
from replaystore._interrupts import deferred, held_here, reentry_error, refuse_reentry
from replaystore.errors import InvalidValueError
from replaystore.sampling import rng
from replaystore.sampling.iteration.batch_sources import Batch, BatchSource, IterationSpec
from replaystore.sampling.iteration.iterators import ENDLESS, Ahead, BatchIterator, Cursor, Mixing, Runner
from replaystore.sampling.iteration.read_ahead import DEFAULT_BYTES, read_ahead

Shuffle = bool | Literal["blocks"]
Settings = dict[str, Any]  # the arguments that can be changed later, as JSON
MAX_BATCH = 1 << 30
_alive: "weakref.WeakSet[BaseSampler]" = weakref.WeakSet()


def _after_fork() -> None:
    """A thread that was in the middle of `sample` does not exist in the child, and will never free its lock."""
    for drawing in list(_alive):
        if not held_here(drawing._lock) and drawing._lock.acquire(blocking=False):
            drawing._lock.release()
        else:
            drawing._forget_ready()


os.register_at_fork(after_in_child=_after_fork)


class BaseSampler(Guarded, ABC):
    def __init__(self, seed: int | None) -> None:
        self._seeded = seed is not None
        self._seed = secrets.randbits(53) if seed is None else check.integer("seed", seed, 0, 2**128)
        self._cursors = {"uniform": Cursor(), "blocks": Cursor(), "taken": Cursor()}  # these go on from call to call
        self._passes: dict[str, tuple[IterationSpec, Cursor]] = {}  # the latest of those that start anew at each call
        self._resuming: set[str] = set()
        self._epochs = self._loads = 0
        self._forget_ready()

    @abstractmethod
    def _edition(self) -> object:
        """Equal for as long as the same positions give the same batches."""

    @abstractmethod
    def _feed(self, name: int, way: IterationSpec, cursor: Cursor) -> BatchSource:
        """The batches of a pass from the cursor's position on. The caller holds the lock."""

    @abstractmethod
    def _settings(self) -> tuple[Settings, Settings]:
        """As they were when the sampler was built, and as they are now."""

    @abstractmethod
    def _identity(self, settings: Settings) -> dict[str, Any]:
        """Values that must match on `load_state_dict`, keyed by the label used in errors."""

    @abstractmethod
    def _normalizers(self) -> Any:
        """As JSON."""

    @abstractmethod
    def _loader(self, normalizers: Any, first: Settings, now: Settings) -> Callable[[], None]:
        """Check these parts of a saved state, and return a function that applies them."""

    def _checked_mixing(self, saved: Any) -> Mixing:
        raise InvalidValueError("This state was saved by a Mix.")

    def _forget_ready(self) -> None:
        self._lock = threading.RLock()
        self._ready = Ahead()
        _alive.add(self)

    def _name(self, way: IterationSpec) -> int:
        return rng.stream(self._seed, str(way.shuffle), -1 if way.epoch is None else way.epoch)

    def sample(self, batch_size: int) -> Batch:
        """A batch drawn uniformly over the items, with replacement."""
        if type(batch_size) is not int or not 0 < batch_size <= MAX_BATCH:
            batch_size = check.integer("batch_size", batch_size, 1, MAX_BATCH)
        lock = self._lock
        if lock._is_owned():  # type: ignore[attr-defined]  # `held_here`, without the cost of a call
            raise reentry_error("This sampler")
        with lock:
            cursor, ready, edition = self._cursors["uniform"], self._ready, self._edition()
            # The next draws are known, so a caller who keeps asking gets ever more batches made at once.
            feed, position = ready.feed, cursor.position
            is_next = ready.key == (position, batch_size, edition)
            ready.key = None  # after an error, the next call tries the same batch again
            if feed is None or not is_next:
                feed = ready.feed = self._feed(self._name(IterationSpec()), IterationSpec(), cursor)
                ready.batches, ready.group = iter(()), 1
            if (batch := next(ready.batches, None)) is None:
                ready.batches = feed.batches(position, position + ready.group * batch_size, batch_size)
                ready.group = 1 if feed.singly else min(2 * ready.group, feed.group_size(batch_size))
                batch = next(ready.batches)
            cursor.position += batch_size
            ready.key = cursor.position, batch_size, edition
            return batch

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
            shuffle: True draws as `sample` does. False goes round in order. "blocks" goes through all items again and
                again, reading runs of `block_items` and shuffling `pool_blocks` of them together.
            rank, world_size: which of several processes this is. All need the same seed, and none repeats another.
            ahead_bytes: the most that is made ahead. 0 uses no thread.
        """
        way = self._way(shuffle, None, rank, world_size, block_items, pool_blocks)
        return self._batches(batch_size, way, runner(ahead_bytes))

    def _batches(self, batch_size: int, way: IterationSpec, run: Runner) -> BatchIterator:
        size = check.integer("batch_size", batch_size, 1, MAX_BATCH)
        if way.shuffle:
            cursor = self._cursors["blocks" if way.shuffle == "blocks" else "uniform"]
        else:
            cursor = self._begin("stored", way)[1]
        return BatchIterator(
            self, cursor, self._edition, lambda: self._feed(self._name(way), way, cursor), run, size, ENDLESS
        )

    def _way(
        self,
        shuffle: Any,
        epoch: int | None,
        rank: int,
        world_size: int,
        block_items: int | None,
        pool_blocks: int | None,
    ) -> IterationSpec:
        world_size = check.integer("world_size", world_size)
        if world_size > 1 and not self._seeded:
            raise InvalidValueError("Ranks must agree on the order, so give the sampler the same seed= in each.")
        sizes = {"block_items": block_items, "pool_blocks": pool_blocks}
        if (shuffle := check.flag_or("shuffle", shuffle, "blocks")) != "blocks" and sizes != dict.fromkeys(sizes):
            raise InvalidValueError(
                'block_items and pool_blocks are for shuffle="blocks". Add that, or leave them out.'
            )
        checked = (None if size is None else check.integer(name, size) for name, size in sizes.items())
        return IterationSpec(shuffle, epoch, check.integer("rank", rank, 0, world_size - 1), world_size, *checked)

    def _begin(self, kind: str, way: IterationSpec) -> tuple[IterationSpec, Cursor]:
        """A new pass or, at the first call after `load_state_dict`, the one that was under way."""
        if kind in self._resuming:
            saved, cursor = self._passes[kind]
            if (resumed := replace(way, epoch=saved.epoch)) != replace(saved, rank=way.rank):
                used = ", ".join(f"{k}={v!r}" for k, v in vars(saved).items() if k not in ("epoch", "rank"))
                raise InvalidValueError(f"The state was saved in mid-pass with {used}. Resume with those arguments.")
            begun, epochs = (resumed, cursor), self._epochs
        else:
            begun, epochs = (way, Cursor()), self._epochs + (way.epoch is not None)
        # One call, so that a signal handler sees all of the change or none.
        vars(self).update(_passes=self._passes | {kind: begun}, _resuming=self._resuming - {kind}, _epochs=epochs)
        return begun

    def state_dict(self) -> dict[str, Any]:
        """Small JSON from which `load_state_dict` goes on with exactly the batch that would come next."""
        first, now = self._settings()
        passes = {kind: (way, cursor) for kind, (way, cursor) in self._passes.items() if not cursor.finished}
        state = {
            **self._identity(first),
            "seed": self._seed,
            "normalizer": self._normalizers(),
            "epochs": self._epochs,
            "positions": {name: cursor.position for name, cursor in self._cursors.items()},
            "passes": {
                kind: {"position": cursor.position, **{key: value for key, value in vars(way).items() if key != "rank"}}
                for kind, (way, cursor) in passes.items()
            },
        }
        if now != first:
            state["settings"] = {"first": first, "now": now}
        cursors = self._cursors | {kind: cursor for kind, (_, cursor) in passes.items()}
        if mixing := {name: list(map(list, cursor.mixing)) for name, cursor in cursors.items() if cursor.mixing}:
            state["mixing"] = mixing
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take the seed, normalizer, settings and position of a sampler like this, on data with the same fingerprint.

        If it was in mid-epoch, the next call of `epoch` gives the rest of that epoch.
        """
        refuse_reentry(self._lock, "This sampler")
        with self._lock:
            load = self._checked_state(state)
            with deferred():
                load()

    def _checked_state(self, state: Mapping[str, Any]) -> Callable[[], None]:
        """A function that loads `state`. Nothing changes unless all of it is valid."""

        def cursor_at(name: str, position: Any) -> Cursor:
            mixing = state.get("mixing", {}).get(name)
            return Cursor(check.integer("A position", position, 0), False, mixing and self._checked_mixing(mixing))

        try:
            first, now = self._saved_settings(state)
            seed, epochs = check.integer("seed", state["seed"], 0, 2**128), check.integer("epochs", state["epochs"], 0)
            cursors = {name: cursor_at(name, state["positions"][name]) for name in self._cursors}
            passes = {
                kind: (
                    IterationSpec(**{key: value for key, value in saved.items() if key != "position"}),
                    cursor_at(kind, saved["position"]),
                )
                for kind, saved in state["passes"].items()
            }
            load_parts = self._loader(state["normalizer"], first, now)
        except InvalidValueError:
            raise
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise InvalidValueError(f"This is not what state_dict of such a sampler returns: {error!r}.") from error

        def load() -> None:
            load_parts()
            self._seed, self._seeded, self._epochs, self._loads = seed, True, epochs, self._loads + 1
            self._passes, self._resuming = passes, set(passes)
            for name, cursor in self._cursors.items():  # running iterators keep these objects
                cursor.position, cursor.mixing = cursors[name].position, cursors[name].mixing

        return load

    def _saved_settings(self, state: Mapping[str, Any]) -> tuple[Settings, Settings]:
        """The state's first and current settings. One of them must be this sampler's first or current ones."""
        ours = self._settings()
        saved = (state["settings"]["first"], state["settings"]["now"]) if "settings" in state else None
        for settings in saved[:1] if saved and any(one in ours for one in saved) else ours:
            identity = self._identity(settings)
            different = [what for what in identity if state[what] != identity[what]]
            if not different:
                return saved or (settings, settings)
        what = different[-1]
        raise InvalidValueError(
            f"The state was saved with {what} {state[what]}, but this sampler has {identity[what]}. Build it as "
            "before, on the same episodes: rs.open(path, version=...) gives an earlier snapshot."
        )

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if not key.startswith(("_ready", "_lock"))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forget_ready()


def runner(ahead_bytes: int) -> Runner:
    return partial(read_ahead, most_bytes=check.integer("ahead_bytes", ahead_bytes, 0))
