"""`BatchBuilder` makes a batch from item numbers and random keys. It is immutable, so threads may share it."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from replaystore._arrays import Array, Ints
from replaystore._nesting import is_under
from replaystore.dataset import Dataset, view_of
from replaystore.errors import InvalidTypeError, InvalidValueError
from replaystore.sampling import rng
from replaystore.sampling.batch import durations, goals
from replaystore.sampling.batch.config import SamplerConfig
from replaystore.sampling.batch.deriving import PendingBatch, Planned
from replaystore.sampling.batch.fused import MAX_ITEMS, FusedTransitions, fusable_shape
from replaystore.sampling.batch.gather import ColumnRead, FieldReader, Gatherer
from replaystore.sampling.batch.hindsight import Hindsight, Relabelled, Relabeller
from replaystore.sampling.batch.index import ItemIndex, ItemLocations, Locator
from replaystore.sampling.batch.metadata import EpisodeMetadata
from replaystore.sampling.batch.plan import Items, Plan, RunPlan
from replaystore.sampling.batch.raw_batch import RawBatch
from replaystore.sampling.batch.rewards import PendingRewards, PendingSums
from replaystore.sampling.conflicts import refusal
from replaystore.schema import Field, is_encoded, is_text
from replaystore.stats import Affine, Normalizer
from replaystore.storage.columns.base import Column

Pending = PendingRewards | PendingBatch
NO_EPISODES = (
    "There are no episodes to sample: the store or the split is empty. "
    "Add episodes first; at val_fraction=0.1 it takes up to 10 for one to fall in val. "
    "A converted source without splits is all train, unless convert is given val_fraction. data.partition splits anew."
)


class BatchBuilder:
    def __init__(self, config: SamplerConfig, data: Dataset) -> None:
        self.config = config
        self.normalizer: Normalizer | None = None
        self._affines: Mapping[str, Affine] = {}
        self._states: ItemIndex | None = None
        self._metadata: Any = None  # has `of(locs)`
        view = view_of(data)
        if config.has_random_goals:
            self._states = ItemIndex(view.spans, lambda part: part.counts("state"))
        self._describe_reads(view.fields)
        self._open(data, ItemIndex(view.spans, config.items.counts, config.items.overhang))
        self._fuse()

    def refreshed(self, data: Dataset) -> "BatchBuilder":
        """A builder on a later snapshot of the same selection. After an edit, it has no normalizer yet."""
        view = view_of(data)
        if view.edits != self.view.edits:
            _refuse_edited_fields(self, view.fields)
            return BatchBuilder(self.config, data)
        new = self._copy()
        if self._states is not None:
            new._states = self._states.refreshed(view.spans)
        new._open(data, self.item_index.refreshed(view.spans))
        return new

    def _describe_reads(self, fields: Mapping[str, Field]) -> None:
        """Set what depends on the fields alone."""
        config = self.config
        self.goal_paths = {name: goal._paths(name, fields, config.paths) for name, goal in config.goals.items()}
        self._goal_streams = {name: rng.stream("goals", name) for name in config.goals}
        goal_fields = [path for paths in self.goal_paths.values() for path in paths.values()]
        self._shared_paths = [path for path in goal_fields if is_encoded(fields[path])]
        self.paths_read = {*config.paths, *goal_fields, *(config.hindsight._paths(fields) if config.hindsight else ())}
        if config.items.time is not None:
            self.paths_read.add(config.items.time)
        self._roles = {path: _role(fields[path], config.items) for path in config.paths}
        self.uses_keys = config.hindsight is not None or bool(config.goals)
        self._fused: FusedTransitions | None = None

    def _open(self, data: Dataset, item_index: ItemIndex) -> None:
        """Set what depends on the snapshot."""
        config, view = self.config, view_of(data)
        if not item_index.size:
            raise InvalidValueError(config.items.why_no_items(view.spans) if len(view.spans) else NO_EPISODES)
        self.data = data
        self.view = view
        self.reader: FieldReader = view
        self.item_index = item_index
        self._locator: Locator = item_index
        self._state_index: Locator | None = self._states
        self._open_columns()
        if config.items.time is not None:
            durations.check_spans(view.fields[config.items.time], view.spans)
        if view.has_ring:
            view.map_episode_table()
        if config.metadata:
            self._metadata = EpisodeMetadata(config.metadata, view, self._metadata)
            self.config = replace(config, metadata=self._metadata.keys)

    def _open_columns(self) -> None:
        config = self.config
        columns = {}
        read_bytes = 0
        for path in self.paths_read:
            column = self.reader.column(path)
            column.prepare()
            read_bytes += column.row_bytes
            columns[path] = column.resized(config.sizes[path]) if path in config.sizes else column
        self._columns: Mapping[str, Column] = columns
        self.read_bytes = read_bytes
        hindsight = config.hindsight
        self._relabeller = None if hindsight is None else Relabeller(hindsight, self.reader, self._state_index)
        if self._fused is not None:
            self._fused = self._fused.with_columns(columns)

    def _fuse(self) -> None:
        """Choose the way in which batches are made. Call it when the config or the normalizer has changed."""
        config = self.config
        shape = fusable_shape(config) if self._columns and self._roles else None  # a live one may have no fields yet
        self._fused = (
            None if shape is None else FusedTransitions(config, shape, self._roles, self._columns, self._affines)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.config, self.data, self.normalizer)

    @property
    def key_paths(self) -> dict[str, str]:
        """The stored field behind each key of a batch that is read from one."""
        key_paths = {path: path for path in self.config.paths}
        key_paths |= {"next_" + path: path for path in self.config.paths if is_under(path, "observations")}
        return key_paths | {key: path for paths in self.goal_paths.values() for key, path in paths.items()}

    def __len__(self) -> int:
        return self.item_index.size

    def _copy(self) -> "BatchBuilder":
        new = object.__new__(type(self))
        new.__dict__ = self.__dict__.copy()
        return new

    def with_items(self, items: Items, initial_items: Items | None = None) -> "BatchBuilder":
        """A builder for `items`, which differ from the current ones only in settings and so have the same numbers."""
        config = replace(self.config, items=items, initial_items=initial_items or self.config.initial_items)
        if config == self.config:
            return self
        new = self._copy()
        new.config = config
        new._fuse()
        return new

    def count_unused(self) -> tuple[int, int]:
        """The number of episodes that are too short for an item, and their total steps."""
        totals = self.item_index.totals
        empty = self.view.spans[np.flatnonzero(totals[1:] == totals[:-1])]
        return len(empty), empty.total_steps

    def count_episodes(self) -> int:
        """How many have an item."""
        return len(self.data) - self.count_unused()[0]

    def fingerprint(self) -> str:
        return self.data.fingerprint

    def with_normalizer(self, normalizer: Normalizer | None) -> "BatchBuilder":
        if not isinstance(normalizer, Normalizer | None):
            raise InvalidTypeError(f"normalizer must be a Normalizer or None, not {type(normalizer).__name__}.")
        new = self._copy()
        new.normalizer = normalizer
        new._affines = {} if normalizer is None else normalizer._affines
        new._check_normalizer()
        new._fuse()
        return new

    def _check_normalizer(self) -> None:
        if self.config.derive:  # only a batch shows its keys and their shapes, so each is checked as it is made
            return
        fields = self.reader.fields
        if self._affines and fields and fields.keys().isdisjoint(self._affines):
            raise InvalidValueError(
                f"The normalizer is for {', '.join(self._affines)}, but the data has {', '.join(fields)}."
            )
        for path, affine in self._affines.items():
            if path in fields:
                self._check_affine(path, affine)

    def _check_affine(self, path: str, affine: Affine) -> None:
        field = self.reader.fields[path]
        if is_text(field):
            raise InvalidValueError(f"{path!r} is text, which cannot be normalised. Leave it out of the normalizer.")
        shape = self._columns[path].shape if path in self._columns else field.shape
        if affine.broadcasts_to(shape):
            return
        if affine.broadcasts_to(field.shape):
            raise refusal("resize", "statistics for each pixel", f" (of {path!r})")
        raise InvalidValueError(
            f"The normalizer has values of shape {affine.shift.shape} for {path!r}, whose rows have shape "
            f"{shape}. Use statistics of data like this."
        )

    def locate(self, indices: Ints) -> ItemLocations:
        locs = ItemLocations(*self._locator.find(indices))
        self.config.items.set_times(locs)
        return locs

    def draw(self, stream_id: int, start: int, count: int, gatherer: Gatherer) -> dict[str, Array]:
        """A uniform batch, of these positions of a random stream."""
        indices, keys = rng.uniform(stream_id, start, count, self.item_index.size)
        return self.make(indices, keys, gatherer)

    def make(self, indices: Ints, keys: Ints, gatherer: Gatherer) -> dict[str, Array]:
        """A flat batch. Each row depends on its own index and key alone, so several batches can be made as one.

        `keys` are read only if the builder `uses_keys`.
        """
        batch, pending = self.read(indices, keys, gatherer)
        return batch if pending is None else finished(batch, pending)

    def read(self, indices: Ints, keys: Ints, gatherer: Gatherer) -> tuple[dict[str, Array], Pending | None]:
        """As `make`, but what needs the user's functions is left pending, unless it decides which rows are read.

        With `derive`, the batch is raw and lacks all sums, and the `PendingBatch` finishes it.
        """
        fused, size = self._fused, len(indices)
        gatherer.begin_batch()
        if fused is None or size > MAX_ITEMS or not gatherer.skips(size * len(self._roles)):
            return self.read_in_steps(indices, keys, gatherer)
        found = self._locator.find(indices)
        relabelled = None
        if self._relabeller is not None:
            locs = ItemLocations(*found)
            self.config.items.set_times(locs)
            relabelled = self._relabel(self._relabeller, gatherer, locs, keys)
        batch, sums = fused.read(indices, found, self._locator.finished, relabelled)
        return batch, self._pending_rewards(batch, sums, relabelled) if sums or relabelled else None

    def _relabel(self, relabeller: Relabeller, gatherer: Gatherer, locs: ItemLocations, keys: Ints) -> Relabelled:
        config = self.config
        return relabeller.relabel(gatherer, locs, keys, config.items.horizon, config.terminates_before_planning)

    def read_in_steps(self, indices: Ints, keys: Ints, gatherer: Gatherer) -> tuple[dict[str, Array], Pending | None]:
        """`read` in the general way, for any items and options."""
        config = self.config
        affines = {} if config.derive else self._affines
        pending_sums = {}
        items, hindsight = config.items, config.hindsight
        relabelled = None
        locs = self._locator.locate_parts(indices) if items.overhang else self.locate(indices)
        is_plain = not (config.derive or config.goals or config.runs_user_code or "rewards" in affines)
        if is_plain and (run_plan := items.plan_runs(locs)) is not None:
            labels = self._labels(run_plan, indices, locs) | self._metadata_of(run_plan, indices, locs)
            return self._read_runs(run_plan, gatherer) | labels, None
        if self._relabeller is not None:
            relabelled = self._relabel(self._relabeller, gatherer, locs, keys)
        plan = items.plan(locs)
        rows = {"observed": plan.states, "state": plan.states[:1], "step": plan.steps, "summed": plan.terms[None]}
        reads = []
        for path, role in self._roles.items():
            affine = None if role == "summed" else affines.get(path)  # `PendingSums` normalises those
            wanted = plan.own_rows[path] if path in plan.own_rows else items.select_positions(path, rows[role])
            reads.append(ColumnRead(self._columns[path], wanted, affine))
        batch: dict[str, Array] = {}
        goal_rows = {}
        for name, goal in config.goals.items():
            chosen = goal_rows[name] = goal._strategy.choose(self._goal_streams[name], keys, locs, self._state_index)
            reads += [
                ColumnRead(self._columns[p], chosen[None], affines.get(p)) for p in self.goal_paths[name].values()
            ]
        if items.time is not None:
            time_rows = durations.rows(self.reader.fields[items.time], locs, items.horizon)
            reads.append(ColumnRead(self._columns[items.time], time_rows))
        shared = {self._columns[path] for path in self._shared_paths}
        gathered = iter(gatherer.gather_once(reads, shared) if shared else gatherer.gather(reads))
        for (path, role), read, values in zip(self._roles.items(), reads, gathered, strict=False):  # goals are left
            if role == "summed":
                sums = PendingSums(values[0], read.rows[0], plan.weights, self._affines.get(path))
                if path == "rewards" and config.runs_user_code:
                    pending_sums[path] = sums._replace(relabelled=relabelled, transform=config.reward_transform)
                elif config.derive:
                    pending_sums[path] = sums
                else:
                    batch[path] = sums.compute(0, len(indices))
                continue
            if relabelled is not None and hindsight is not None and path == hindsight._desired:
                written = self._with_resized_goals(relabelled, hindsight)
                written.write_goals(values, read.rows, self.reader.fields[path].dtype, read.affine)
            batch[path] = values[0]
            if len(values) > 1:
                batch["next_" + path] = values[1]
        batch |= self._labels(plan, indices, locs)
        if relabelled is not None:
            batch["relabeled"] = relabelled.mask
        for name, chosen in goal_rows.items():
            batch |= {key: next(gathered)[0] for key in self.goal_paths[name]}
            batch[name + "_offset"] = goals.offsets(chosen, locs)
        if items.time is not None:
            batch[durations.KEY] = durations.between(next(gathered))
        batch |= self._metadata_of(plan, indices, locs)
        if not config.derive:
            return batch, self._pending_rewards(batch, pending_sums.get("rewards"), relabelled)
        raw = self._raw_batch(batch, reads)
        return batch, PendingBatch(
            raw, pending_sums, config.derive, self._affines, Planned(self.reader.fields, plan, locs)
        )

    def _pending_rewards(
        self, batch: dict[str, Array], sums: PendingSums | None, relabelled: Relabelled | None
    ) -> PendingRewards | None:
        terminate = None
        shape = self.config.items.transition_shape()
        if self._relabeller and relabelled and shape and not self.config.terminates_before_planning:
            terminate = partial(self._relabeller.terminate_planned, relabelled, batch, shape.gamma)
        return PendingRewards(sums, terminate) if sums or terminate else None

    def _read_runs(self, plan: RunPlan, gatherer: Gatherer) -> dict[str, Array]:
        """The fields of a batch whose rewards are used as they are stored."""
        runs = {"observed": plan.states, "state": plan.states, "step": plan.steps, "summed": plan.rewards}
        reads = [(self._columns[path], runs[role], self._affines.get(path)) for path, role in self._roles.items()]
        batch = dict(zip(self.config.paths, gatherer.gather_runs(reads), strict=True))
        if "rewards" in batch:
            batch["rewards"] = batch["rewards"].astype(np.float32)
        return batch

    @staticmethod
    def _labels(plan: Plan | RunPlan, indices: Ints, locs: ItemLocations) -> dict[str, Array]:
        """The flags and ids of a batch."""
        labels = plan.flags | {"index": indices}
        if plan.lengths is None:
            labels |= {"episode_id": locs.episode_id.copy(), "t": locs.first_t + locs.t}
        return labels

    def _metadata_of(self, plan: Plan | RunPlan, indices: Ints, locs: ItemLocations) -> dict[str, Array]:
        if self._metadata is None:
            return {}
        return {key: _for_rows(values, plan, len(indices)) for key, values in self._metadata.of(locs).items()}

    def _raw_batch(self, batch: dict[str, Array], reads: list[ColumnRead]) -> RawBatch:
        rows = {}
        for (path, role), read in zip(self._roles.items(), reads, strict=False):  # goals are left
            rows[path] = read.rows[0, ..., 0] if role == "summed" else read.rows[0]
            if len(read.rows) > 1:
                rows["next_" + path] = read.rows[1]
        goal_keys = [key for paths in self.goal_paths.values() for key in paths]
        goal_reads = reads[len(self._roles) :][: len(goal_keys)]  # the times for "dt" may follow
        rows |= {key: read.rows[0] for key, read in zip(goal_keys, goal_reads, strict=True)}
        return RawBatch(
            self.config.items, batch, {key: path for key, path in self.key_paths.items() if key in rows}, rows
        )

    def _with_resized_goals(self, relabelled: Relabelled, hindsight: Hindsight) -> Relabelled:
        """The new goals are read again at the desired goal's size, so that they are scaled as stored ones are."""
        size = self.config.sizes.get(hindsight._desired)
        if size is None:
            return relabelled
        return relabelled._replace(goals=self.reader.column(hindsight._achieved).resized(size).take(relabelled.rows[1]))


def finished(batch: dict[str, Array], pending: Pending) -> dict[str, Array]:
    """The whole batch of what `read` returned."""
    keys = pending.finish(0, len(batch["index"]))
    return keys if isinstance(pending, PendingBatch) else batch | keys


def _refuse_edited_fields(older: BatchBuilder, fields: Mapping[str, Field]) -> None:
    for path in sorted(older.paths_read):
        old = older.view.fields[path]
        if path not in fields or replace(fields[path], compression=old.compression) != old:
            raise InvalidValueError(
                f"This sampler reads {path!r}, which has since been renamed, dropped or replaced. It goes on with the "
                "version that it has. Make a new sampler for the edited store."
            )


def _for_rows(values: Array, plan: Plan | RunPlan, count: int) -> Array:
    """A new array of the values of `locs`: one for each of `count` items, or for each row of those sequences."""
    if plan.lengths is None:
        return values.copy()
    return values.repeat(plan.lengths).reshape(count, -1)


def _role(field: Field, items: Items) -> str:
    """Which rows of a `Plan` the field reads: "summed", "observed" (with a next_ key), "state" or "step"."""
    if field.name == "rewards" or field.name in items.summed:
        return "summed"
    return "observed" if is_under(field.name, "observations") else field.kind


def _restore(config: SamplerConfig, data: Dataset, normalizer: Normalizer | None) -> BatchBuilder:
    return BatchBuilder(config, data).with_normalizer(normalizer)
