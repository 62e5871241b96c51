"""The `derive=` argument of samplers: running its functions on a raw batch, and then normalising."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from replaystore._arrays import Array
from replaystore._nesting import flatten, nest
from replaystore.errors import InvalidTypeError, InvalidValueError
from replaystore.sampling.batch.index import ItemLocations
from replaystore.sampling.batch.plan import Plan
from replaystore.sampling.batch.raw_batch import MASKS, RawBatch, overlap
from replaystore.sampling.batch.rewards import PendingSums
from replaystore.schema import RESERVED, TEXT, Field
from replaystore.stats import Affine
from replaystore.stats.features import as_numeric_array


class Derivation(ABC):
    """One function of `derive=`. Its `repr` is written into saved states, so it must not change."""

    @property
    @abstractmethod
    def _inputs(self) -> Sequence[str] | None:
        """The keys or groups that it reads. None for the user's function, which must get one batch at a time."""

    @abstractmethod
    def _apply(self, batch: RawBatch) -> None: ...


DeriveFunction = Callable[[dict[str, Any]], Mapping[str, Any]]
Derive = Derivation | DeriveFunction | Sequence[Derivation | DeriveFunction] | None


def checked_derive(derive: Any) -> tuple[Derivation, ...]:
    given = [] if derive is None else derive if isinstance(derive, list | tuple) else [derive]
    if not all(isinstance(each, Derivation) or callable(each) for each in given):
        raise InvalidTypeError(
            f'derive must be a function of a batch, such as rs.deltas("observations"), or a list, not {derive!r:.80}.'
        )
    return tuple(each if isinstance(each, Derivation) else _UserFunction(each) for each in given)


def is_reserved(batch: RawBatch, key: str) -> bool:
    """Whether the key belongs to the sampler: it says which items these are, or how they end or are padded."""
    group = key.partition("/")[0]
    if group in RESERVED:
        return group != "next_observations"
    if key in batch.paths or key in batch.derived:
        return False
    return any(overlap(key, other) for other in batch.values if other not in batch.paths and other not in batch.derived)


@dataclass(frozen=True)
class _UserFunction(Derivation):
    function: DeriveFunction

    @property
    def _inputs(self) -> None:
        return None

    def _apply(self, batch: RawBatch) -> None:
        count = len(batch.values["index"])
        result = self.function(nest({key: _read_only(values) for key, values in batch.values.items()}))
        name = f"The derive function {getattr(self.function, '__name__', None) or repr(self.function):.80}"
        if not isinstance(result, Mapping):
            raise InvalidTypeError(f"{name} must return a dict of the keys to add or replace, not {result!r:.80}.")
        for key, given in flatten(result).items():
            if is_reserved(batch, key):
                raise InvalidValueError(
                    f"{name} returned {key!r}, which is reserved for the sampler. Choose another name, and return "
                    "only the keys to add or replace."
                )
            is_text = isinstance(given, np.ndarray) and given.dtype.kind in "TU"
            values = given.astype(TEXT) if is_text else as_numeric_array(f"{name} returned {key!r}, which", given)
            if values.shape[:1] != (count,):
                raise InvalidValueError(
                    f"{name} returned {key!r} with shape {values.shape} for a batch of {count}. "
                    "The first axis must have a row for each item."
                )
            batch.put(key, np.require(values, requirements=("C", "W")))

    def __repr__(self) -> str:
        return "function"  # its name may differ when training resumes


def _read_only(values: Array) -> Array:
    """A change in place would go unnoticed, and the key would keep the statistics of the stored field."""
    view = values.view()
    view.flags.writeable = False
    return view


class PendingBatch:
    """Items that are read, but not yet derived or normalised. Any range of them can be finished, once."""

    def __init__(
        self,
        read: RawBatch,
        sums: Mapping[str, PendingSums],
        derive: Sequence[Derivation],
        affines: Mapping[str, Affine],
        planned: "Planned",
    ) -> None:
        self._read = read
        self._sums = sums
        self._raw_sums = {
            key: own if own.affine is None else own._replace(values=own.values.copy(), affine=None)
            for key, own in sums.items()
        }
        self._derive = derive
        self._affines = affines
        self._planned = planned

    def _derived(self, start: int, stop: int, valid: dict[str, Array] | None = None) -> RawBatch:
        read = self._read
        values = {key: array[start:stop] for key, array in read.values.items()}
        values |= {key: sums.compute(start, stop) for key, sums in self._raw_sums.items()}
        rows = {key: array[start:stop] for key, array in read.rows.items()}
        batch = RawBatch(read.items, values, read.paths, rows, valid)
        for derivation in self._derive:
            derivation._apply(batch)
        return batch

    def finish(self, start: int, stop: int) -> dict[str, Array]:
        """The flat batch of items [start, stop)."""
        batch = self._derived(start, stop)
        finished = dict(batch.values)
        may_overwrite = all(each._inputs is not None for each in self._derive)  # the user may keep or share arrays
        for key in batch.values if self._affines else ():
            affine = batch.affine_of(key, self._affines)
            if affine is None:
                continue
            if key in self._sums and key not in batch.derived:  # single steps are normalised, and then summed
                finished[key] = self._sums[key].compute(start, stop)
            else:
                finished[key] = batch.normalized(key, affine, may_overwrite)
        return finished

    def for_statistics(self) -> RawBatch:
        """All items, derived but not normalised, with their padding marked."""
        read = self._read
        fields, plan, locs = self._planned
        valid = {name: read.values[name] for name in MASKS if name in read.values}
        for key, rows in read.rows.items():
            path = read.paths[key]
            valid[key] = rows >= 0
            if key in (path, "next_" + path):  # a goal is never padding
                mask = read.items.valid_rows(path, fields[path].kind == "state", rows, plan, locs)
                valid[key] &= mask.reshape(mask.shape + (1,) * (rows.ndim - mask.ndim))
        return self._derived(0, len(read.values["index"]), valid)


class Planned(NamedTuple):
    """What tells padding from real rows."""

    fields: Mapping[str, Field]
    plan: Plan
    locs: ItemLocations
