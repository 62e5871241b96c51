"""The episodes in progress in an environment's sub-environments."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from replaystore._interrupts import contextmanager
from replaystore._nesting import flatten, is_under
from replaystore.dataset import Writer
from replaystore.errors import InvalidValueError
from replaystore.gym import _inspection, _values
from replaystore.gym._infos import Choice, Infos
from replaystore.gym._making import AnyEnv
from replaystore.recording import Recorder
from replaystore.recording.outbox import Finished, Outbox
from replaystore.recording.slots import numbers

_TAKEN = ("self", "action", "reward", "observation", "terminated", "truncated")


class _Outbox(Outbox):
    """Keeps the ids of what it commits, and describes the environment once its episodes are in the store."""

    def __init__(self, writer: Writer) -> None:
        super().__init__(writer)
        self.ids: set[int] = set()
        self.description: dict[str, Any] | None = None

    def _committed(self, episodes: list[Finished]) -> None:
        self.ids.update(episode.receipt.planned_id for episode in episodes)
        if self.description:
            self.writer.update_attrs({"env": self.description})
            self.description = None


class _Lane(Recorder):
    """One sub-environment's recorder. All share an outbox."""

    def __init__(self, outbox: Outbox, flush_every: int | None) -> None:
        super().__init__(outbox.writer, flush_every=flush_every)
        self._outbox = outbox


class Recording:
    """A lane for each sub-environment; a single environment has one.

    Once `episodes_left` have been started, or `steps_left` taken, what further ones do is not recorded.
    """

    def __init__(self, env: AnyEnv, lanes: int, writer: Writer, infos: Choice, flush_every: int | None) -> None:
        self.writer = writer
        self.infos = Infos(infos)
        self.observation_space, self.action_space = _inspection.single_spaces(env)
        self.episodes_left = self.steps_left = math.inf
        self.episodes_ended = 0
        self._outbox = _Outbox(writer)
        self._lanes = [_Lane(self._outbox, flush_every) for _ in range(lanes)]
        self._live: set[int] = set()

        description = _inspection.describe(env)
        root = writer._open_store().root
        known = root.attrs.get("env")
        self._outbox.description = None if known and root.fields else description
        is_other = not self._outbox.description and isinstance(known, dict) and known.get("id") != description["id"]
        if root.fields:
            held = {path: field.shape for path, field in root.fields.items()}
            self._refuse_misfit(held, known.get("id") if isinstance(known, dict) else None, description["id"])
        self._metadata = {"env_id": description["id"]} if is_other else {}
        writer._declare(
            _values.dtypes(self.observation_space, "observations") | _values.dtypes(self.action_space, "actions")
        )

    def _refuse_misfit(self, held: Mapping[str, tuple[int, ...]], held_id: Any, own_id: str | None) -> None:
        """Refuse, before anything is played, spaces whose values cannot go into the fields that the store has."""
        for name, space in (("observations", self.observation_space), ("actions", self.action_space)):
            ours = {path: leaf.shape for path, leaf in _values.leaves(space, name).items()}
            theirs = {path: shape for path, shape in held.items() if is_under(path, name)}
            if ours != theirs:
                other = f"another environment, {held_id!r:.80}" if held_id and held_id != own_id else "another kind"
                raise InvalidValueError(
                    f"The store holds episodes of {other}. Its shapes are {theirs!r:.300}, but "
                    f"{own_id or 'this environment'} has {ours!r:.300}. Record into a new store."
                )

    @property
    def ids(self) -> list[int]:
        return sorted(self._outbox.ids)

    @property
    def finished(self) -> bool:
        return not self.steps_left or not (self.episodes_left or self._live)

    def observations(self, value: Any) -> Any:
        return _values.as_fields(self.observation_space, value, "observations")

    def inputs(self, action: Any, fields: Mapping[str, Any], batch: tuple[int, ...]) -> tuple[Any, dict[str, Any]]:
        """Checked copies of an action and its step fields, made before the environment can change them in place."""
        action = _values.as_action(self.action_space, action, batch, cast=False)
        copies = {path: numbers(path, value) for path, value in flatten(fields).items()}
        for path, copy in copies.items():
            if path in _TAKEN or (self.infos and path.partition("/")[0] == "infos"):
                raise InvalidValueError(f"A step field cannot be called {path!r}. Choose another name.")
            if copy.shape[: len(batch)] != batch:
                raise InvalidValueError(
                    f"{path} must have one row for each of {batch[0]} environments, but has the shape {copy.shape}."
                )
        return _values.as_fields(self.action_space, action, "actions"), copies

    def begin(self, lane: int, observation: Any, metadata: Mapping[str, Any]) -> None:
        if self.episodes_left:
            self._lanes[lane].reset(observation, metadata={**self._metadata, **metadata})
            self._live.add(lane)
            self.episodes_left -= 1

    def step(
        self,
        lane: int,
        action: Any,
        fields: dict[str, Any],
        observation: Any,
        reward: Any,
        terminated: Any,
        truncated: Any,
        info: Mapping[str, Any],
    ) -> None:
        if lane not in self._live or not self.steps_left:
            return
        self._lanes[lane].step(action, reward, observation, terminated, truncated, **fields, **self.infos.fields(info))
        self.steps_left -= 1
        if terminated or truncated:
            self._live.remove(lane)
            self.episodes_ended += 1

    def flush(self) -> None:
        with self.together():
            for lane in self._lanes:
                lane.flush()

    def close(self, error: BaseException | None = None) -> None:
        with self._holding():
            for lane in self._lanes:
                lane._finish(error)
        self._outbox.finish(error)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Commit the episodes that end inside as one group, which costs one sync. After an interrupt they wait."""
        try:
            with self._holding():
                yield
        except Exception:
            self._outbox.commit()
            raise
        self._outbox.commit()

    @contextmanager
    def _holding(self) -> Iterator[None]:
        was_holding = self._outbox.holding
        try:
            self._outbox.holding = True
            yield
        finally:
            self._outbox.holding = was_holding
