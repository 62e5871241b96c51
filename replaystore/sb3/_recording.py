"""A buffer's store: opening it, joining transitions into episodes, saving it, and closing it at exit."""

import atexit
import os
import weakref
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaystore._arrays import Array
from replaystore._caller import warn
from replaystore._nesting import is_under
from replaystore.dataset import Writer, append, core_of, create
from replaystore.errors import InvalidValueError, NotFoundError
from replaystore.recording import Recorder
from replaystore.sb3._values import StepValues
from replaystore.storage.sources.folder import Folder
from replaystore.storage.sources.locations import read_root
from replaystore.storage.system.threads import after_fork

# The recordings that have a path, each with its buffer. One whose buffer is gone is closed when the next one opens,
# or at exit. A finalizer could not do that, since the garbage collector may run during a commit to the same store.
_unclosed: dict["Recording", weakref.ref[Any]] = {}
after_fork(_unclosed.clear)


@atexit.register
def _close_all() -> None:
    with ExitStack() as steps:  # all of them run, even if one fails
        for recording in list(_unclosed):
            steps.callback(recording.close)


def _settle_others(path: str) -> None:
    """Close the recordings that nobody uses, and commit what the others hold for the store at `path`."""
    for recording, buffer in list(_unclosed.items()):
        if buffer() is None:
            recording.close()
        elif recording.is_in_place() and os.path.realpath(recording.writer.path) == os.path.realpath(path):
            recording.recorder.flush()


class Recording:
    def __init__(
        self, buffer: object, path: str | None, values: StepValues, capacity: int, n_envs: int, flush_every: int
    ) -> None:
        self._path = path
        self._n_envs = n_envs
        self._flush_every = flush_every
        if path is not None:
            _settle_others(path)
        self.writer = _open_writer(path, values, capacity)
        self._store_id = core_of(self.writer).store.root.id
        self._start_recorder()
        if path is not None:
            _unclosed[self] = weakref.ref(buffer)

    def _start_recorder(self) -> None:
        self._reached: dict[str, Array] | None = None  # the last observations, unless new episodes must start
        self.recorder = Recorder(self.writer, num_envs=self._n_envs, flush_every=self._flush_every)
        self.live = self.recorder.live("train")

    def add(
        self,
        observations: dict[str, Array],
        actions: Array,
        rewards: Array,
        reached: dict[str, Array],
        terminated: NDArray[np.bool_],
        done: NDArray[np.bool_],
        infos: dict[str, Array],
    ) -> None:
        """An episode's first observation arrives only with its first step, and `learn` restarts without a `done`.

        So after a `done` the recorder opens an episode at the last observation. Like any other episode, that one is
        replaced if the next step starts elsewhere, and with no steps it is not stored.
        """
        before = self._reached
        self._reached = None  # until the step is in, in case of an interrupt
        if before is None or any(rows.tobytes() != observations[path].tobytes() for path, rows in before.items()):
            restarted = np.full(self._n_envs, before is None)
            for path, rows in (before or {}).items():
                restarted |= (_bytes(rows) != _bytes(observations[path])).any(axis=1)
            self.recorder.reset(_grouped(observations), split="train", reset_mask=restarted)
        last = _grouped(reached)
        fields = infos | {"final_observations": last} if np.count_nonzero(done) else infos
        self.recorder.step(actions, rewards, last, terminated, done, **fields)  # type: ignore[arg-type]
        self._reached = reached

    def end_episodes(self) -> None:
        self._reached = None
        self.recorder.close()

    def clear(self) -> None:
        self.end_episodes()
        self.writer.delete(self.writer.dataset().ids)
        self._start_recorder()

    def is_in_place(self) -> bool:
        """False if the user has removed the store, or made another one at its path."""
        try:
            return read_root(Folder(self.writer.path)).id == self._store_id
        except NotFoundError:
            return False

    def close(self) -> None:
        """A temporary store stays open, since it could not be opened again."""
        if self.is_in_place():
            self.end_episodes()
            if self._path is not None:
                self.writer.close()
        _unclosed.pop(self, None)

    def saved(self) -> dict[str, Any]:
        """What a pickle holds: the episodes of a temporary store, and otherwise which store this is."""
        self.recorder.flush()
        data = self.writer.dataset()
        if self._path is None:
            return {"episodes": list(data)}
        return {"id": self._store_id, "fingerprint": data.fingerprint}

    @staticmethod
    def check_saved(path: str | None, saved: dict[str, Any]) -> None:
        """Refuse a pickle whose store is gone, before an empty one is made in its place."""
        if path is not None and not (os.path.isdir(path) and read_root(Folder(path)).id == saved["id"]):
            raise NotFoundError(
                f"This saved buffer refers to a store at {path}, which is no longer there. If you moved it, give the "
                "model its new path in replay_buffer_kwargs, and leave out load_replay_buffer."
            )

    def restore(self, saved: dict[str, Any]) -> None:
        if self._path is None:
            self.writer.add_episodes(saved["episodes"])
            self._start_recorder()
        elif self.writer.dataset().fingerprint != saved["fingerprint"]:
            warn(f"{self._path} has changed since this buffer was saved. The buffer holds the store as it is now.")


def _bytes(rows: Array) -> Array:
    """So that a NaN equals itself."""
    return rows.reshape(len(rows), -1).view(np.uint8)


def _grouped(observations: dict[str, Array]) -> Any:
    if "observations" in observations:
        return observations["observations"]
    return {path.removeprefix("observations/"): rows for path, rows in observations.items()}


def _open_writer(path: str | None, values: StepValues, capacity: int) -> Writer:
    options: dict[str, Any] = {"keep_steps": capacity, "val_fraction": 0, "attrs": {"env": values.description}}
    if path is None:
        return create(None, **options)
    if not os.path.exists(os.path.join(path, "zarr.json")):
        return append(path, **options)
    root = read_root(Folder(path))
    stored = {
        name: (field.shape, field.dtype)
        for name, field in root.fields.items()
        if is_under(name, "observations") or is_under(name, "actions")
    }
    if root.fields and stored != values.fields:
        raise InvalidValueError(
            f"{path} holds {_listed(stored)}, but this model has {_listed(values.fields)}. Give it another path."
        )
    writer = append(path)
    if not root.options.is_ring:
        warn(f"{path} is not a ring buffer, so it keeps every step, and buffer_size={capacity} has no effect.")
    elif root.options.keep_steps != capacity:
        try:
            writer.set_capacity(keep_steps=capacity, keep_episodes=root.options.keep_episodes)
        except InvalidValueError as error:
            writer.close()
            raise InvalidValueError(
                f"{path} was made for {root.options.keep_steps} steps, and buffer_size is {capacity}. "
                f"rs.append(path).set_capacity(keep_steps={capacity}) was refused: {error}"
            ) from error
    return writer


def _listed(fields: dict[str, Any]) -> str:
    return ", ".join(f"{name} of {dtype}{list(shape)}" for name, (shape, dtype) in sorted(fields.items()))
