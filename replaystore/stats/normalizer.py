"""Shifting and scaling the fields of a batch."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaystore import _arguments, _nesting
from replaystore._attributes import Guarded
from replaystore._caller import warn
from replaystore.errors import InvalidTypeError, InvalidValueError, UnknownNameError
from replaystore.stats import _json, tensors
from replaystore.stats.affine import METHODS, QUANTILES, Affine, fit
from replaystore.stats.features import as_numeric_array
from replaystore.stats.summary import Stats


class Normalizer(Guarded):
    """Maps fields to float32 `(x - shift) / scale`, and back. It does not change once made.

    `fields` names fields or whole groups; by default they are the floating-point observations. `next_observations` is
    always treated like `observations`. `method` is one of these, or a dict of them by field, which also selects the
    fields that it names:

    - "standard": mean and std. The scale is 1 where std < 1e-6, or max(std, `min_std`) if that is given.
    - "minmax": min and max go to -1 and 1, and a constant feature to 0.
    - "quantile": likewise the 1% and 99% quantiles, which `stats` must have.

    Values are clipped to +-`clip_raw` before, and to +-`clip` after. DDPG with hindsight uses `clip_raw=200,
    min_std=0.01, clip=5`. It computes in float64, and NaN stays NaN.

    A torch tensor gives a tensor on the same device, through which gradients flow. So does a JAX array under `jit`,
    `grad` or `vmap`, at JAX's precision. Anything else gives a NumPy array.

    >>> normalizer = Normalizer(Stats.of({"observations": np.array([[0.0, 5.0], [4.0, 5.0]])}))
    >>> normalizer({"observations": [6.0, 5.0], "rewards": 3})
    {'observations': array([2., 0.], dtype=float32), 'rewards': 3}
    >>> normalizer.inverse([2.0, 0.0])
    array([6., 5.], dtype=float32)
    """

    def __init__(
        self,
        stats: Stats,
        *,
        fields: str | Iterable[str] | None = None,
        method: str | Mapping[str, str] = "standard",
        clip: float | None = None,
        clip_raw: float | None = None,
        min_std: float | None = None,
    ) -> None:
        if not isinstance(stats, Stats):
            raise InvalidTypeError(
                f"stats must be a Stats, such as data.stats() or data.stored_stats(), not a {type(stats).__name__}. "
                "For your own shifts and scales, use Normalizer.from_values."
            )
        options = _check_options(fields, method, min_std)
        values = {}
        for path, chosen in _method_by_field(stats, options["fields"], options["method"]).items():
            if stats[path].count.size and not (stats[path].count + stats[path].nonfinite).any():
                raise InvalidValueError(f"The statistics of {path!r} cover no rows. Use those of at least one episode.")
            try:
                values[path] = fit(stats[path], chosen, options["min_std"])
            except UnknownNameError:
                raise InvalidValueError(
                    f"method='quantile' needs the 1% and 99% quantiles of {path!r}, and these statistics lack them. "
                    f"Use data.split('train').stats(quantiles={QUANTILES})."
                ) from None
        self._set(values, clip, clip_raw, options, {path: stats[path]._relative for path in values})
        if not values:
            warn(
                "Nothing is normalised: no field is selected, and by default only floating-point observations are. "
                'Name the fields, as in normalize=["observations"] or Normalizer(stats, fields=["observations"]).'
            )

    def _set(
        self,
        values: Mapping[str, Any],
        clip: Any,
        clip_raw: Any,
        options: dict[str, Any] | None,
        relative: dict[str, bool | None],
    ) -> None:
        self._options = options  # None for the user's own values
        self._relative = relative  # as in each field's statistics
        self._clips: dict[str, Any] = {"clip_raw": _limit("clip_raw", clip_raw), "clip": _limit("clip", clip)}
        limits = {name: math.inf if limit is None else limit for name, limit in self._clips.items()}
        self._affines = {path: Affine(*_check_shift_and_scale(path, pair), **limits) for path, pair in values.items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle of release 0.1, as in a model's checkpoint, lacks `_relative`."""
        vars(self).update({"_relative": dict.fromkeys(state["_affines"], False)} | state)

    @classmethod
    def from_values(
        cls, values: Mapping[str, Any], *, clip: float | None = None, clip_raw: float | None = None
    ) -> "Normalizer":
        """Build from `{field: (shift, scale)}`, flat or nested. Each is a number or broadcasts against a row."""
        if not isinstance(values, Mapping):
            raise InvalidTypeError(f"Expected a dict like {{'observations': (shift, scale)}}, not {values!r:.80}.")
        flat = _nesting.flatten(values)
        if any(_nesting.is_under(path, "next_observations") for path in flat):
            raise InvalidValueError("next_observations is normalised like observations. Give values for those only.")
        normalizer = cls.__new__(cls)
        normalizer._set(flat, clip, clip_raw, None, dict.fromkeys(flat, False))
        return normalizer

    def __call__(self, batch: Any, *, field: str | None = None) -> Any:
        """A normalised copy of `batch`, in which any other key keeps its value.

        `batch` is a dict, nested or flat, with any of the fields under any leading axes. It may also be one dict
        observation, or a bare array if there is only one field. `field` says which field or group `batch` is.
        """
        return self._apply(batch, field, inverse=False)

    def inverse(self, batch: Any, *, field: str | None = None) -> Any:
        """Convert back to the stored units, as float32. Clipping is not undone."""
        return self._apply(batch, field, inverse=True)

    def _apply(self, batch: Any, field: str | None, inverse: bool) -> Any:
        matched: list[str] = []
        result = self._walk_batch(partial(self._walk, inverse, matched), batch, field)
        if not matched:
            keys = f", and no key of {list(batch)!r:.200} leads to one" if isinstance(batch, Mapping) else ""
            warn(
                f"Nothing is normalised: this normalizer has the fields {list(self._affines)}{keys}. "
                "Use those names as keys, or pass one array and name its field with field=."
            )
        return result

    def _walk_batch(self, walk: Callable[[Any, str], Any], batch: Any, field: str | None) -> Any:
        if field is not None:
            _nesting.expand([_nesting.stored_name(field)], self._affines)
            return walk(batch, _nesting.stored_name(field))
        if isinstance(batch, Mapping):
            is_batch = "observations" in batch or any(self._has_field_under(_nesting.stored_name(key)) for key in batch)
            is_observation = not is_batch and any(self._has_field_under(f"observations/{key}") for key in batch)
            if is_observation:
                return walk(batch, "observations")
            return {key: walk(value, _nesting.stored_name(key)) for key, value in batch.items()}
        if len(self._affines) > 1:
            raise InvalidValueError(
                f"A bare array could be any of {', '.join(self._affines)}. Pass a dict, or say which with field=."
            )
        return walk(batch, next(iter(self._affines), ""))

    def _has_field_under(self, name: Any) -> bool:
        return isinstance(name, str) and any(_nesting.is_under(path, name) for path in self._affines)

    def _walk(self, inverse: bool, matched: list[str], value: Any, path: str) -> Any:
        """Map the fields at or under `path`, and add their paths to `matched`."""
        if path in self._affines:
            affine = self._affines[path]
            is_foreign = tensors.is_tensor(value) or tensors.is_traced(value)
            array = value if is_foreign else as_numeric_array(repr(path), value)
            if not affine.broadcasts_to(array.shape):
                raise InvalidValueError(
                    f"{path!r} has shape {tuple(array.shape)}, but its last axes must match {affine.shift.shape}, "
                    "the shape of its statistics."
                )
            matched.append(path)
            if is_foreign:
                return tensors.apply(affine, repr(path), array, inverse)
            return affine.inverse(array) if inverse else affine(array)
        if not self._has_field_under(path):
            return value
        if isinstance(value, tuple):  # an observation of a Tuple space
            return tuple(self._walk(inverse, matched, item, f"{path}/{i}") for i, item in enumerate(value))
        if not isinstance(value, Mapping):
            inner = ", ".join(_nesting.expand(path, self._affines))
            raise InvalidTypeError(f"{path!r} must be a dict, since it holds {inner}, not a {type(value).__name__}.")
        return {key: self._walk(inverse, matched, item, f"{path}/{key}") for key, item in value.items()}

    @property
    def _quantiles_needed(self) -> tuple[float, ...]:
        """The quantiles that the statistics given to `_refit` must have."""
        method = self._options["method"] if self._options else "standard"
        return QUANTILES if "quantile" in (method.values() if isinstance(method, dict) else [method]) else ()

    def _refit(self, stats: Stats) -> "Normalizer":
        """Return a normalizer with the same options, fitted to other statistics."""
        if self._options is None:
            raise InvalidValueError(
                "This normalizer was made by from_values, so there is no method to refit it with. "
                "Keep it as it is, or make one with Normalizer(stats)."
            )
        return Normalizer(stats, **self._options, **self._clips)

    def to_dict(self) -> dict[str, Any]:
        """Strict JSON, from which `from_dict` restores every bit."""
        fields = {
            path: {"shape": list(a.shift.shape), "shift": _json.to_list(a.shift), "scale": _json.to_list(a.scale)}
            | _json.relative_entry(self._relative[path])
            for path, a in self._affines.items()
        }
        return {"fields": fields, **self._clips, "options": self._options and _check_options(**self._options)}

    @classmethod
    def from_dict(cls, plain: Mapping[str, Any]) -> "Normalizer":
        """The normalizer that `to_dict` described."""
        fields = _json.read_dict(plain, "fields")
        values = {
            path: tuple(_json.read_floats(field, key, _json.read_shape(field)) for key in ("shift", "scale"))
            for path, field in fields.items()
        }
        relative = {path: _json.read_relative(field) for path, field in fields.items()}
        options = _json.read_entry(plain, "options", Mapping, type(None))
        if options is not None:
            options = _check_options(*(_json.read_entry(options, key) for key in ("fields", "method", "min_std")))
        normalizer = cls.__new__(cls)
        normalizer._set(values, _json.read_entry(plain, "clip"), _json.read_entry(plain, "clip_raw"), options, relative)
        return normalizer

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Normalizer):
            return NotImplemented
        return self.to_dict() == other.to_dict()

    def __hash__(self) -> int:
        return hash(frozenset(self._affines))  # `jax.jit` hashes the function that it is given

    def __repr__(self) -> str:
        settings = {**(self._options or {}), **self._clips, "fields": list(self._affines)}
        return f"Normalizer({', '.join(f'{name}={value!r}' for name, value in settings.items() if value is not None)})"


def _limit(name: str, value: Any) -> float | None:
    """A positive number, or None for no limit."""
    if value is None or _arguments.real(name, value) == math.inf:
        return None
    if value <= 0:
        raise InvalidValueError(f"{name} must be above 0, or None, not {value}.")
    return float(value)


def _check_options(fields: Any, method: Any, min_std: Any) -> dict[str, Any]:
    """The options, checked and copied into plain JSON."""
    if fields is not None:
        fields = [fields] if isinstance(fields, str) or not isinstance(fields, Iterable) else list(fields)
        if not all(isinstance(name, str) for name in fields):
            raise InvalidTypeError(f"fields must be names of fields, not {fields!r:.80}.")
    if isinstance(method, Mapping):
        method = {name: _arguments.one_of("method", item, METHODS) for name, item in _nesting.flatten(method).items()}
    else:
        _arguments.one_of("method", method, METHODS)
    if min_std is not None:
        min_std = _limit("min_std", _arguments.real("min_std", min_std, 0, 1e300))
    return {"fields": fields, "method": method, "min_std": min_std}


def _method_by_field(stats: Stats, fields: list[str] | None, method: str | dict[str, str]) -> dict[str, str]:
    """The fields to normalise, each with its method. In `method`, a field's entry overrides its group's."""
    paths = [path for path in stats if path == _nesting.stored_name(path)]
    by_name = method if isinstance(method, dict) else {}
    if fields is None:
        _nesting.expand(by_name or ["observations"], paths)
        groups = ["observations", *by_name]
        floats = [path for path in paths if stats[path]._dtype.kind == "f"]
        fields = [path for path in floats if any(_nesting.is_under(path, group) for group in groups)]
        fields += [name for name in by_name if name in paths]
    default = method if isinstance(method, str) else "standard"
    methods = dict.fromkeys(_nesting.expand(map(_nesting.stored_name, fields), paths), default)
    for name in sorted(by_name, key=len):
        named = [path for path in _nesting.expand(name, paths) if path in methods]
        if not named:
            raise InvalidValueError(f"method names {name!r}, which is not being normalised. Add it to fields=.")
        methods |= dict.fromkeys(named, by_name[name])
    return methods


def _check_shift_and_scale(path: str, pair: Any) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise InvalidTypeError(f"Expected (shift, scale) for {path!r}, but found {pair!r:.80}.")
    shift, scale = (as_numeric_array(f"The shift and scale of {path!r}", part).astype(np.float64) for part in pair)
    if not all(a == b or 1 in (a, b) for a, b in zip(shift.shape[::-1], scale.shape[::-1], strict=False)):
        raise InvalidValueError(f"The shift of {path!r} has shape {shift.shape}, but its scale {scale.shape}.")
    if not (np.isfinite(shift).all() and np.isfinite(scale).all() and (scale >= np.finfo(float).tiny).all()):
        raise InvalidValueError(
            f"{path!r} needs a finite shift and a finite scale above 0, but has {shift!s:.80} and {scale!s:.80}."
        )
    return shift, scale
