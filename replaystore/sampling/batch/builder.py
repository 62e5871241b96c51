"""From item numbers and random keys to a batch. A batcher never changes, so any thread may use it at any time."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from replaystore._arrays import Array, Ints
from replaystore._nesting import is_under
from replaystore.dataset import Dataset, view_of
from replaystore.errors import InvalidTypeError, InvalidValueError
from replaystore.sampling import rng
from replaystore.sampling.batch import goals
from replaystore.sampling.batch.gather import Read, Reader
from replaystore.sampling.batch.goals import Goals
from replaystore.sampling.batch.hindsight import Hindsight
from replaystore.sampling.batch.index import ItemIndex, ItemLocations
from replaystore.sampling.batch.plan import Items, RewardTransform
from replaystore.sampling.batch.rewards import Sums
from replaystore.stats import Affine, Normalizer
from replaystore.views.spans import Spans


@dataclass(frozen=True)
class SamplerConfig:
    """A sampler's checked arguments."""

    items: Items
    paths: list[str]
    reward_transform: RewardTransform | None
    hindsight: Hindsight | None
    goals: Mapping[str, Goals]
    first_items: Items  # `items` as they were before any setting was changed

    @property
    def calls_back(self) -> bool:
        """Whether making a batch runs the user's code."""
        return self.hindsight is not None or self.reward_transform is not None

    @property
    def plans_by_calling_back(self) -> bool:
        """Whether the user's code decides which rows are read."""
        return self.hindsight is not None and self.hindsight._terminated_fn is not None


def _state_counts(spans: Spans) -> Ints:
    return spans.counts("state")


class BatchBuilder:
    def __init__(self, recipe: SamplerConfig, data: Dataset, older: "BatchBuilder | None" = None) -> None:
        """`older` is on an earlier snapshot of the same selection, and what it has counted is not counted again."""
        self.recipe, self.data, self.view = recipe, data, view_of(data)
        fields, spans = self.view.fields, self.view.spans
        if older is not None and older.view.totals.deleted != self.view.totals.deleted:
            older = None
        self.numbering: ItemIndex = older.numbering.following(spans) if older else ItemIndex(spans, recipe.items.counts)
        if not len(self.numbering):
            raise InvalidValueError(recipe.items.why_none(int(spans.steps.max())) if len(spans) else EMPTY)
        self._states: ItemIndex | None = None
        choosers: list[Goals | Hindsight] = [*recipe.goals.values(), *([recipe.hindsight] if recipe.hindsight else [])]
        if any("random" in chooser._strategy.weights for chooser in choosers):
            self._states = (
                older._states.following(spans) if older and older._states else ItemIndex(spans, _state_counts)
            )
        self.goal_paths = {name: item._paths(name, fields) for name, item in recipe.goals.items()}
        self._goal_streams = {name: rng.stream("goals", name) for name in recipe.goals}
        self.paths_read = {*recipe.paths, *(path for paths in self.goal_paths.values() for path in paths.values())}
        self.paths_read |= set(recipe.hindsight._paths(fields) if recipe.hindsight else ())
        for path in self.paths_read:
            self.view.column(path).prepare()
        if self.view.options.is_ring:
            self.view.map_episode_table()
        self._outputs = [(path, self.view.column(path), self._role(path)) for path in recipe.paths]
        self.normalizer: Normalizer | None = None
        self._affines: Mapping[str, Affine] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.recipe, self.data, self.normalizer)

    @property
    def sources(self) -> dict[str, str]:
        """The stored field behind each key of a batch that is read from one."""
        sources = {path: path for path in self.recipe.paths}
        sources |= {"next_" + path: path for path in self.recipe.paths if is_under(path, "observations")}
        return sources | {key: path for paths in self.goal_paths.values() for key, path in paths.items()}

    def __len__(self) -> int:
        return len(self.numbering)

    def _role(self, path: str) -> str:
        field = self.view.fields[path]
        return (
            "summed"
            if self.recipe.items.is_summed(field)
            else "observed"
            if is_under(path, "observations")
            else field.kind
        )

    def _copy(self) -> "BatchBuilder":
        new = object.__new__(BatchBuilder)
        vars(new).update(vars(self))
        return new

    def with_items(self, items: Items, first_items: Items | None = None) -> "BatchBuilder":
        """With items that differ only in their settings, and so are numbered the same."""
        recipe = replace(self.recipe, items=items, first_items=first_items or self.recipe.first_items)
        if recipe == self.recipe:
            return self
        new = self._copy()
        new.recipe = recipe
        return new

    def unused(self) -> tuple[int, int]:
        """How many episodes give no item, and how many steps they have."""
        totals = self.numbering.totals
        empty = self.view.spans[np.flatnonzero(totals[1:] == totals[:-1])]
        return len(empty), empty.total_steps

    def normalized(self, normalizer: Normalizer | None) -> "BatchBuilder":
        if not isinstance(normalizer, Normalizer | None):
            raise InvalidTypeError(f"normalizer must be a Normalizer or None, not {type(normalizer).__name__}.")
        fields, new = self.view.fields, self._copy()
        new.normalizer, new._affines = normalizer, {} if normalizer is None else normalizer._affines
        if new._affines and fields.keys().isdisjoint(new._affines):
            raise InvalidValueError(
                f"The normalizer is for {', '.join(new._affines)}, but the data has {', '.join(fields)}."
            )
        for path, affine in new._affines.items():
            if path in fields and not affine.fits(fields[path].shape):
                raise InvalidValueError(
                    f"The normalizer has values of shape {affine.shift.shape} for {path!r}, whose rows have shape "
                    f"{fields[path].shape}. Use statistics of data like this."
                )
        return new

    def locate(self, indices: Ints) -> ItemLocations:
        places = self.numbering.locate(indices)
        self.recipe.items.start(places)
        return places

    def make(self, indices: Ints, keys: Ints, reader: Reader) -> dict[str, Array]:
        """A flat batch. Each row depends on its own index and key alone, so several batches can be made as one."""
        batch, rewards = self.read(indices, keys, reader)
        if rewards is not None:
            batch["rewards"] = rewards.of(0, len(indices))
        return batch

    def read(self, indices: Ints, keys: Ints, reader: Reader) -> tuple[dict[str, Array], Sums | None]:
        """`make`, but rewards that need the user's functions are left to finish."""
        recipe, places, affines = self.recipe, self.locate(indices), self._affines
        items, hindsight, relabelled, unfinished = recipe.items, recipe.hindsight, None, None
        reader.begin()
        if hindsight is not None:
            relabelled = hindsight._relabel(self.view, reader, places, keys, items.horizon, self._states)
        plan = items.plan(places)
        rows = {"observed": plan.states, "state": plan.states[:1], "step": plan.steps, "summed": plan.terms[None]}
        reads = [
            Read(column, items.narrow(path, rows[role], 2), None if role == "summed" else affines.get(path))
            for path, column, role in self._outputs
        ]
        batch: dict[str, Array] = {}
        for (path, _, role), read, values in zip(self._outputs, reads, reader.gather(reads), strict=True):
            if role == "summed":
                sums = Sums(values[0], read.rows[0], plan.weights, affines.get(path))
                if path == "rewards" and recipe.calls_back:
                    unfinished = sums._replace(relabelled=relabelled, transform=recipe.reward_transform)
                else:
                    batch[path] = sums.of(0, len(indices))
                continue
            if relabelled is not None and hindsight is not None and path == hindsight._desired:
                relabelled.write_goals(values, read.rows, self.view.fields[path].dtype, read.affine)
            batch[path] = values[0]
            if len(values) > 1:
                batch["next_" + path] = values[1]
        batch |= plan.flags | {"index": indices, "episode_id": places.episode_id.copy(), "t": places.first_t + places.t}
        if relabelled is not None:
            batch["relabeled"] = relabelled.rows
        for name, item in recipe.goals.items():
            chosen = item._strategy.choose(self._goal_streams[name], keys, places, self._states)
            paths = self.goal_paths[name]
            reads = [Read(self.view.column(path), chosen[None], affines.get(path)) for path in paths.values()]
            batch |= {key: values[0] for key, values in zip(paths, reader.gather(reads), strict=True)}
            batch[name + "_offset"] = goals.offsets(chosen, places)
        return batch, unfinished


EMPTY = (
    "There are no episodes to sample: the store or the split is empty. "
    "Add episodes first; at val_fraction=0.1 it takes up to 10 for one to fall in val."
)


def _restore(recipe: SamplerConfig, data: Dataset, normalizer: Normalizer | None) -> BatchBuilder:
    return BatchBuilder(recipe, data).normalized(normalizer)
