"""The statistics that users get: `FieldStats` for one field, and `Stats` for many."""

import html
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from replaystore import _arguments, _nesting
from replaystore._attributes import Guarded
from replaystore.errors import InvalidTypeError, InvalidValueError, UnknownNameError
from replaystore.stats import _json
from replaystore.stats.batches import Rows, rows_in
from replaystore.stats.mixture import mixed_moments, mixed_quantiles
from replaystore.stats.moments import Moments

_DTYPES = {np.dtype(code).name for code in "?" + np.typecodes["AllInteger"] + np.typecodes["Float"]}


class FieldStats(Guarded):
    """One field's statistics: read-only arrays with a value per feature, or per channel for images.

    Non-finite values are left out. A feature without a finite value has NaN for all but its counts.

    An image is a row of uint8 or uint16 with three or more axes, or with two of at least 8, which is one grey channel.
    Channels come last if that axis is at most 4, or no longer than the two before it: (84, 84, 12) has statistics of
    shape (12,). Any other image is a stack of planes: (4, 84, 84) has (4, 1, 1). So they broadcast against a row.
    """

    def __init__(
        self,
        moments: Moments,
        dtype: DTypeLike,
        quantiles: Mapping[float, ArrayLike] | None = None,
        sampled: bool = False,
        relative: bool | None = False,
    ) -> None:
        self._moments = moments
        self._sampled = sampled
        self._relative = relative  # whether they are of values from `rs.relative`; None for a pool of both kinds
        self._dtype = np.dtype(np.dtype(dtype).name)
        self._quantiles = {float(q): _json.read_only_copy(values) for q, values in sorted((quantiles or {}).items())}

    def __reduce__(self) -> tuple[Any, ...]:
        return FieldStats, (self._moments, self._dtype, self._quantiles, self._sampled, self._relative)

    def _nan_if_empty(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        return _json.read_only_copy(np.where(self.count > 0, values, np.nan))

    @property
    def count(self) -> NDArray[np.int64]:
        """How many finite values there were: rows, or pixels for images."""
        return self._moments.count

    @property
    def nonfinite(self) -> NDArray[np.int64]:
        """How many values were NaN or infinite."""
        return self._moments.nonfinite

    @property
    def sampled(self) -> bool:
        """Whether these are estimates from a sample: of frames, or of items for a derived key. `count` is of all."""
        return self._sampled

    @property
    def mean(self) -> NDArray[np.float64]:
        return self._nan_if_empty(self._moments.mean)

    @property
    def std(self) -> NDArray[np.float64]:
        """The population standard deviation."""
        return self._nan_if_empty(np.sqrt(self._moments.m2 / np.maximum(self.count, 1)))

    @property
    def min(self) -> NDArray[np.float64]:
        return self._nan_if_empty(self._moments.min)

    @property
    def max(self) -> NDArray[np.float64]:
        return self._nan_if_empty(self._moments.max)

    def quantile(self, q: float) -> NDArray[np.float64]:
        """The quantile `q`, which must have been asked for with `data.stats(quantiles=...)`."""
        q = _arguments.real("q", q, 0, 1)
        for level, values in self._quantiles.items():
            if abs(level - q) < 1e-12:  # 1 - 0.99 is not quite 0.01
                return values
        raise UnknownNameError(
            f"The quantile {q} was not computed; these statistics have {list(self._quantiles) or 'none'}. "
            f"Ask for it with data.stats(quantiles=[{q}])."
        )

    def __add__(self, other: "FieldStats") -> "FieldStats":
        if not isinstance(other, FieldStats):
            return NotImplemented
        dtype = np.result_type(self._dtype, other._dtype)
        relative = self._relative if self._relative == other._relative else None
        return FieldStats(self._moments + other._moments, dtype, None, self._sampled or other._sampled, relative)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, FieldStats):
            return NotImplemented
        return self._to_dict() == other._to_dict()

    def _to_dict(self) -> dict[str, Any]:
        quantiles = [{"q": q, "values": _json.to_list(values)} for q, values in self._quantiles.items()]
        plain = {"dtype": self._dtype.name, **self._moments.to_dict(), "quantiles": quantiles}
        return plain | ({"sampled": True} if self._sampled else {}) | _json.relative_entry(self._relative)

    @classmethod
    def _from_dict(cls, plain: Any) -> "FieldStats":
        moments = Moments.from_dict(plain)
        dtype = _json.read_entry(plain, "dtype", str)
        if dtype not in _DTYPES:
            raise _json.malformed_error("dtype", "the name of a bool, integer or float dtype", dtype)
        quantiles = {}
        for quantile in _json.read_entry(plain, "quantiles", list):
            q = _json.read_entry(quantile, "q", float, int)
            if not 0 <= q <= 1:
                raise _json.malformed_error("q", "a number between 0 and 1", q)
            quantiles[q] = _json.read_floats(quantile, "values", moments.shape, np.nan)
        sampled = "sampled" in plain and _json.read_entry(plain, "sampled", bool)
        return cls(moments, dtype, quantiles, sampled, _json.read_relative(plain))

    def _cells(self) -> dict[str, str]:
        """Format each statistic as a short table cell."""
        cells = {"shape": str(self._moments.shape), "count": _format_range(self.count)}
        cells |= {name: _format_range(getattr(self, name)) for name in ("mean", "std", "min", "max")}
        cells |= {f"q{q:g}": _format_range(values) for q, values in self._quantiles.items()}
        cells |= {"sampled": "yes"} if self._sampled else {}
        return cells | ({"nonfinite": str(self.nonfinite.sum())} if self.nonfinite.any() else {})

    def __repr__(self) -> str:
        return f"FieldStats({', '.join(f'{name}={cell}' for name, cell in self._cells().items())})"


def _format_range(values: NDArray[Any]) -> str:
    """One number, or the range over the features."""
    known = values[~np.isnan(values)]
    if not known.size:
        return "nan"
    low, high = (format(value, ".4g" if values.dtype.kind == "f" else "d") for value in (known.min(), known.max()))
    return low if low == high else f"{low} .. {high}"


class Stats(Guarded, Mapping[str, Any]):
    """A read-only mapping from each field's path to its statistics. A group's name gives a `Stats` of that group.

    >>> stats = Stats.of({"observations": {"arm": np.array([[0.0, 1.0], [4.0, 1.0]])}})
    >>> stats["observations/arm"].mean, stats["observations"]["arm"].std
    (array([2., 1.]), array([2., 0.]))
    """

    def __init__(self, fields: Mapping[str, FieldStats]) -> None:
        if not isinstance(fields, Mapping) or not all(isinstance(field, FieldStats) for field in fields.values()):
            raise InvalidTypeError(f"Statistics come from data.stats() or Stats.of(batch), not from {fields!r:.80}.")
        self._fields = dict(fields)

    @classmethod
    def of(cls, batch: Any, *, leading: int | Mapping[str, int] | None = None) -> "Stats":
        """Compute the statistics of a batch, an episode or any dict of arrays. A bare array counts as observations.

        The first axis counts rows, or in a sampler's batch the axes of `index`. In windows, sequences and fields with
        offsets the time axis does too. `leading` gives another number of such axes, for all fields or by name:
        `{"observations": 2}` for a batch with history, 0 for a single row.

        Flags, ids, discounts, weights, metadata and text are skipped, and padding in time and in features is left out.
        Step fields of sequences, other than actions and rewards, keep the zeros of last rows. A padded batch is refused
        if a field has only some positions of the window, since the batch does not say which. That is detected by the
        field's length, so it is missed if the length is unchanged, or if a custom field gets that of the other mask.
        """
        return cls({path: _field_stats(rows) for path, rows in rows_in(batch, leading).items()})

    def __getitem__(self, name: str) -> Any:
        if isinstance(name, str) and name in self._fields:
            return self._fields[name]
        return Stats({path[len(name) + 1 :]: self._fields[path] for path in _nesting.expand([name], self._fields)})

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __add__(self, other: "Stats") -> "Stats":
        """Pool the rows of both. A field that is in only one keeps its moments. Quantiles are dropped."""
        if not isinstance(other, Stats):
            return NotImplemented
        pooled: dict[str, FieldStats] = {}
        for path, field in (*self._fields.items(), *other._fields.items()):
            without_quantiles = FieldStats(field._moments, field._dtype, None, field._sampled, field._relative)
            try:
                pooled[path] = pooled[path] + field if path in pooled else without_quantiles
            except InvalidValueError as error:
                raise InvalidValueError(f"{path!r}: {error} For batches, see leading= in Stats.of.") from None
        return Stats(pooled)

    def __radd__(self, other: int) -> "Stats":
        """Lets `sum` start from 0."""
        return Stats({}) + self if isinstance(other, int) and other == 0 else NotImplemented

    def _with_mixture(self, a: str, b: str, weight_of_b: float, keep: Collection[float] | None = None) -> "Stats":
        """These statistics, with the fields `a` and `b` both described as their mixture. Groups are paired by name.

        The quantiles are as precise as the levels that both fields have (see `MIXING_LEVELS`). `keep` selects levels.
        """
        fields = dict(self._fields)
        for path in _nesting.expand(a, fields):
            partner = b + path[len(a) :]
            first, second = self[path], self[partner]
            moments = mixed_moments(first._moments, second._moments, weight_of_b)
            levels = sorted(first._quantiles.keys() & second._quantiles.keys())
            curves = [np.stack([field.min, *map(field.quantile, levels), field.max]) for field in (first, second)]
            quantiles = mixed_quantiles(levels, curves[0], curves[1], weight_of_b)
            quantiles = {q: values for q, values in quantiles.items() if keep is None or q in keep}
            sampled = first._sampled or second._sampled
            fields[path] = FieldStats(moments, first._dtype, quantiles, sampled)
            fields[partner] = FieldStats(moments, second._dtype, quantiles, sampled)
        return Stats(fields)

    def to_dict(self) -> dict[str, Any]:
        """Strict JSON, from which `from_dict` restores every bit."""
        return {"fields": {path: field._to_dict() for path, field in self._fields.items()}}

    @classmethod
    def from_dict(cls, plain: Mapping[str, Any]) -> "Stats":
        """The statistics that `to_dict` described."""
        return cls({path: FieldStats._from_dict(field) for path, field in _json.read_dict(plain, "fields").items()})

    def _table(self) -> list[list[str]]:
        rows = [{"field": repr(path)[1:-1], **field._cells()} for path, field in self._fields.items()]
        header = list(dict.fromkeys(name for row in rows for name in row))
        return [header, *([row.get(name, "") for name in header] for row in rows)]

    def __repr__(self) -> str:
        table = self._table()
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        return "\n".join(["Stats (a .. b is the range over a field's features)", *lines]) if self else "Stats({})"

    def _repr_html_(self) -> str:
        header, *body = self._table()
        rows = ["".join(f"<th>{html.escape(cell)}</th>" for cell in header)]
        rows += ["".join(f"<td>{html.escape(cell)}</td>" for cell in row) for row in body]
        caption = "<caption>a .. b is the range over a field's features</caption>"
        return f"<table>{caption}{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"


def _field_stats(rows: Rows) -> FieldStats:
    if rows.is_real is None:
        return FieldStats(Moments.of(rows.values), rows.values.dtype)
    moments = Moments.of(np.where(rows.is_real, rows.values, np.nan))
    nonfinite = moments.nonfinite - np.count_nonzero(~rows.is_real, axis=0)
    return FieldStats(replace(moments, nonfinite=nonfinite), rows.values.dtype)
