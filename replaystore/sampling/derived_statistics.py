"""Statistics of the keys that `derive=` adds or replaces. They exist only in batches, so batches are made for them."""

from collections.abc import Collection, Iterable
from dataclasses import replace

import numpy as np

from replaystore import _arguments as check
from replaystore import _progress
from replaystore._arrays import Array, Ints
from replaystore._nesting import is_under, stored_name
from replaystore.dataset import train_episodes
from replaystore.errors import InvalidValueError
from replaystore.sampling import rng
from replaystore.sampling.batch.builder import BatchBuilder
from replaystore.sampling.batch.config import SamplerConfig
from replaystore.sampling.batch.deriving import PendingBatch
from replaystore.sampling.batch.gather import Gatherer
from replaystore.sampling.batch.raw_batch import RawBatch
from replaystore.schema import Field
from replaystore.stats import FieldStats, Moments, quantiles_of

MAX_ITEMS = 100_000
MIN_ITEMS = 1000  # however large they are
MAX_BYTES = 256 << 20
_BLOCK_ITEMS = 1024
_BLOCK_BYTES = 8 << 20
_STREAM = rng.stream("derived statistics")


class DerivedField(Field):
    """The shape and dtype of a derived key's rows."""


def derived_fields(builder: BatchBuilder) -> dict[str, Field]:
    """The derived keys that have statistics. This makes a small batch."""
    if not builder.config.derive:
        return {}
    is_fixed = type(builder) is BatchBuilder  # a live one may have no items
    batch = _first_items(builder if is_fixed else _train_builder(builder))
    described = {key: batch.values[key] for key, has_statistics in batch.derived.items() if has_statistics}
    return {
        key: DerivedField(key, "step", own.shape[batch.axes(key) :], own.dtype, "raw") for key, own in described.items()
    }


def derived_statistics(
    builder: BatchBuilder, keys: Collection[str], quantiles: Iterable[float]
) -> dict[str, FieldStats]:
    """Over all train items, or a seeded sample of `MAX_ITEMS`, or of as many as fill `MAX_BYTES`."""
    levels = [check.real("A quantile", level, 0, 1) for level in quantiles]
    train = _train_builder(builder)
    first = _first_items(train)
    item_bytes = sum(values[:1].nbytes for values in first.values.values())
    count = min(len(train), MAX_ITEMS, max(MAX_BYTES // item_bytes, MIN_ITEMS))
    indices = np.arange(count) if count == len(train) else np.sort(rng.permuted(_STREAM, np.arange(count), len(train)))
    moments: dict[str, Moments] = {}
    kept: dict[str, list[Array]] = {key: [] for key in keys}
    size = min(max(_BLOCK_BYTES // item_bytes, 8), _BLOCK_ITEMS)
    gatherer = Gatherer()
    with _progress.task("Statistics of derived keys", count) as advance:
        for start in range(0, count, size):
            batch = _derived(train, indices[start : start + size], start, gatherer)
            for key in keys:
                rows = _real_rows(batch, key, first)
                moments[key] = moments[key] + Moments.of(rows) if key in moments else Moments.of(rows)
                if levels:
                    kept[key].append(rows)
            advance(len(batch.values["index"]))
    return {key: _field_stats(first, key, moments[key], kept.pop(key), levels, len(train) / count) for key in keys}


def _train_builder(builder: BatchBuilder) -> BatchBuilder:
    len(builder)  # a live builder learns its fields when it catches up
    config = _reading_less(builder.config)
    goal_fields = [path for key, path in builder.key_paths.items() if key.partition("/")[0] in config.goals]
    train = train_episodes(builder.data, [*config.paths, *goal_fields])
    if not len(train):
        raise InvalidValueError(
            "The statistics of derived keys come from train episodes with the fields that are read, and there is none "
            "here. Pass the train sampler's: normalize=train_sampler.normalizer."
        )
    return BatchBuilder(config, train)


def _reading_less(config: SamplerConfig) -> SamplerConfig:
    """Without the fields that no function reads, so that no video is decoded for them."""
    if any(derivation._inputs is None for derivation in config.derive):
        return config
    names = [name for derivation in config.derive for name in derivation._inputs or ()]
    goals = {key: goal for key, goal in config.goals.items() if any(is_under(name, key) for name in names)}
    names = [stored_name(name) for name in names]
    paths = [path for path in config.paths if any(is_under(path, name) for name in names)]
    return replace(config, paths=paths, goals=goals, metadata=())


def _first_items(builder: BatchBuilder) -> RawBatch:
    return _derived(builder, np.arange(3) % len(builder), 0, Gatherer(prefetch=False))


def _derived(builder: BatchBuilder, indices: Ints, position: int, gatherer: Gatherer) -> RawBatch:
    _, pending = builder.read(indices, rng.uniform(_STREAM, position, len(indices), 1)[1], gatherer)
    assert isinstance(pending, PendingBatch)
    return pending.for_statistics()


def _real_rows(batch: RawBatch, key: str, first: RawBatch) -> Array:
    """[rows, *features], without padding of either kind."""
    if (
        key not in batch.derived
        or key not in first.derived
        or batch.values[key].shape[1:] != first.values[key].shape[1:]
    ):
        raise InvalidValueError(
            f"derive must return {key!r} for every batch, with one shape, for it to have statistics."
        )
    rows: Array = batch.values[key][batch.is_real(key)]
    return rows[..., : batch.widths[key]] if key in batch.widths else rows


def _field_stats(
    first: RawBatch, key: str, moments: Moments, kept: list[Array], levels: list[float], factor: float
) -> FieldStats:
    """The counts of a sample are scaled to all items, so that pooling weighs them rightly."""
    values = first.values[key]
    quantiles = {}
    if levels:
        rows = np.concatenate(kept)
        quantiles = quantiles_of(rows.__getitem__, len(rows), rows.shape[1:], rows.dtype, levels, moments)
    if factor > 1:
        count = np.rint(moments.count * factor)
        m2 = moments.m2 * count / np.maximum(moments.count, 1)
        moments = replace(moments, count=count, nonfinite=np.rint(moments.nonfinite * factor), m2=m2)
    if key in first.widths:  # padded features have no values
        extra = values.shape[-1] - first.widths[key]
        empty = vars(Moments.of(np.empty((0, extra))))
        moments = Moments(**{name: np.append(own, empty[name]) for name, own in vars(moments).items()})
        quantiles = {level: np.append(own, np.full(extra, np.nan)) for level, own in quantiles.items()}
    return FieldStats(moments, values.dtype, quantiles, sampled=factor > 1, relative=key in first.relative)
