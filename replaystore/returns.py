"""Advantages and returns, with one row per step of a dataset, ready for `data.assign`.

An episode has rewards r[0..T-1] and values V[0..T]. V[T] is 0 if the episode terminated. If it was truncated, or cut
short by a partition, V[T] is the value of its last observation. Nothing crosses an episode's end.
Sums are taken in float64, and rounded to `dtype` last. Below, N is `data.num_steps` and E is `len(data)`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from replaystore import _arguments as check
from replaystore import _progress
from replaystore._arrays import Floats, Ints
from replaystore._jit import kernel
from replaystore._nesting import expand, nest
from replaystore.dataset import Dataset, view_of
from replaystore.errors import InvalidTypeError, InvalidValueError, UnknownNameError
from replaystore.schema import is_text
from replaystore.stats import Moments
from replaystore.stats.features import as_numeric_array
from replaystore.storage.columns.base import BLOCK_BYTES
from replaystore.views.spans import RowIndex
from replaystore.views.view import View

Critic = Callable[[Any], ArrayLike]

_CRITIC_ROWS = 4096  # the most observations that a function is given at once


def gae(
    data: Dataset,
    *,
    gamma: float,
    lam: float | str | ArrayLike,
    rewards: str | ArrayLike = "rewards",
    values: str | ArrayLike | Critic = "values",
    last_values: ArrayLike | Critic | None = None,
    scale: str | None = None,
    returns: str = "to_go",
    dtype: DTypeLike = np.float32,
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Generalised advantage estimates (Schulman et al. 2016), and returns for the critic to learn.

        delta[t] = r[t] + gamma V[t+1] - V[t]
        A[t] = delta[t] + gamma lam A[t+1],  A[T] = 0
        R[t] = r[t] + gamma R[t+1],  R[T] = V[T]      or, with returns="lambda",  R[t] = A[t] + V[t]

    Args:
        lam: a number, or one per step as in `lambda_returns`.
        rewards: a step field's name, or an array [N]. For a cost stream, call again with its name, gamma and lam.
        values: a field's name, an array with a value per step [N] or per observation [N + E], or a function from a
            batch of B raw observations, with any text among them, to [B] values.
        last_values: V[T] of the truncated episodes, where `values` does not give it: an array [E], one number for all
            episodes, or a function as for `values`.
        scale: "standardize" or "center" the advantages, over the finite ones of the whole dataset. Returns stay as is.

    Returns:
        The advantages A and the returns R, each of shape [N].

    >>> import replaystore as rs
    >>> writer = rs.create(None)
    >>> _ = writer.add_episode(observations=np.zeros(4), rewards=[1, 2, 3], values=[0.5, 1, 1.5, 4], terminated=True)
    >>> gae(writer.dataset(), gamma=0.9, lam=0.8, dtype=float)
    (array([3.8696, 3.43  , 1.5   ]), array([5.23, 4.7 , 3.  ]))
    """
    view, gamma, dtype = _checked(data, gamma, dtype)
    check.one_of("scale", scale, (None, "standardize", "center"))
    check.one_of("returns", returns, ("to_go", "lambda"))
    lam_next = _next_lam(view, lam)
    r = _per_step(view, "rewards", rewards)
    v, v_next = _values(view, values, last_values)
    advantages = _sum_backwards(r + gamma * v_next - v, gamma * lam_next)
    targets = advantages + v if returns == "lambda" else _lambda_returns(r, v_next, gamma, _next_lam(view, 1.0))
    if scale is not None:
        moments = Moments.of(advantages)
        advantages -= moments.mean
        if scale == "standardize" and moments.m2 > 0:
            advantages /= np.sqrt(moments.m2 / moments.count) + 1e-8  # does not amplify rounding noise
    return advantages.astype(dtype), targets.astype(dtype)


def lambda_returns(
    data: Dataset,
    *,
    gamma: float,
    lam: float | str | ArrayLike,
    rewards: str | ArrayLike = "rewards",
    values: str | ArrayLike | Critic = "values",
    last_values: ArrayLike | Critic | None = None,
    dtype: DTypeLike = np.float32,
) -> NDArray[Any]:
    """G[t] = r[t] + gamma ((1 - lam[t+1]) V[t+1] + lam[t+1] G[t+1]), with G[T] = V[T].

    `lam` is one number (Peng), or one per step as an array [N] or a step field's name (Watkins, with 0 where the
    action was not greedy). The other arguments are as for `gae`. Returns G, of shape [N].

    >>> import replaystore as rs
    >>> writer = rs.create(None)
    >>> _ = writer.add_episode(observations=[100, 200, 300, 400], rewards=[10, -10, 20], terminated=True)
    >>> lambda_returns(writer.dataset(), gamma=0.9, lam=0.8, values=lambda observations: observations)
    array([88.048, 58.4  , 20.   ], dtype=float32)
    """
    view, gamma, dtype = _checked(data, gamma, dtype)
    lam_next = _next_lam(view, lam)
    r = _per_step(view, "rewards", rewards)
    return _lambda_returns(r, _values(view, values, last_values)[1], gamma, lam_next).astype(dtype)


def returns_to_go(
    data: Dataset, *, gamma: float = 1.0, rewards: str | ArrayLike = "rewards", dtype: DTypeLike = np.float32
) -> NDArray[Any]:
    """R[t] = r[t] + gamma R[t+1], with R[T] = 0 however the episode ended.

    `rewards` is a step field's name, or an array [N]. Returns R, of shape [N].

    >>> import replaystore as rs
    >>> writer = rs.create(None)
    >>> _ = writer.add_episode(observations=np.zeros(4), rewards=[1, 2, 3])
    >>> returns_to_go(writer.dataset(), gamma=0.5)
    array([2.75, 3.5 , 3.  ], dtype=float32)
    """
    view, gamma, dtype = _checked(data, gamma, dtype)
    return _sum_backwards(_per_step(view, "rewards", rewards), gamma * _next_lam(view, 1.0)).astype(dtype)


def _lambda_returns(r: Floats, v_next: Floats, gamma: float, lam_next: Floats) -> Floats:
    bootstrap = (1 - lam_next) * np.where(lam_next < 1, v_next, 0)  # a value with weight 0 may be NaN
    return _sum_backwards(r + gamma * bootstrap, gamma * lam_next)


@kernel
def _sum_backwards(terms: Floats, factors: Floats) -> Floats:
    """y[t] = terms[t] + factors[t] y[t+1]. A factor of 0 restarts the sum, so that not even a NaN crosses it."""
    sums, following = np.empty(len(terms)), 0.0
    for t in range(len(terms) - 1, -1, -1):
        following = sums[t] = terms[t] + factors[t] * following if factors[t] else terms[t]
    return sums


def _checked(data: Any, gamma: float, dtype: DTypeLike) -> tuple[View, float, np.dtype[Any]]:
    if not isinstance(data, Dataset):
        raise InvalidTypeError(
            f"data must be a Dataset, from rs.open or writer.dataset(), not a {type(data).__name__}. "
            "For one episode, use a slice such as data[3:4]."
        )
    if dtype not in ("float32", "float64", np.float32, np.float64, float):
        raise InvalidValueError(f"dtype must be 'float32' or 'float64', not {dtype!r}.")
    return view_of(data), check.real("gamma", gamma, 0, 1), np.dtype(dtype)


def _next_lam(view: View, lam: Any) -> Floats:
    """lam[t+1] for each step, and 0 for an episode's last."""
    steps = view.spans.steps
    if isinstance(lam, str) or as_numeric_array("lam", lam).ndim:
        given = _per_step(view, "lam", lam)
        if (outside := ~((given >= 0) & (given <= 1))).any():
            raise InvalidValueError(
                f"lam must be between 0 and 1, but is {given[outside][0]} at step {outside.argmax()}."
            )
        following = np.roll(given, -1)
    else:
        following = np.full(steps.sum(), check.real("lam", np.asarray(lam).item(), 0, 1))
    following[np.cumsum(steps) - 1] = 0
    return following


def _per_step(view: View, argument: str, given: Any) -> Floats:
    array = _field_or_array(view, argument, given)
    total = int(view.spans.steps.sum())
    if isinstance(given, str) and view.fields[given].kind != "step":
        raise InvalidValueError(f"{argument} must name a step field, but {given!r} has a row per observation.")
    if len(array) != total:
        raise InvalidValueError(f"{argument} needs a number for each of the {total} steps, but has {len(array)}.")
    return array


def _field_or_array(view: View, argument: str, given: Any) -> Floats:
    if not isinstance(given, str):
        return _as_vector(argument, given)
    if given not in view.fields:
        usable = [name for name, field in view.fields.items() if field.shape in ((), (1,)) and not is_text(field)]
        raise UnknownNameError(
            f"There is no field {given!r} for {argument}=. Pass an array, or one of: {', '.join(usable) or '(none)'}."
        )
    field = view.fields[given]
    if is_text(field):
        raise InvalidValueError(f"{argument} needs one number per row, but {given!r} is text.")
    if field.shape not in ((), (1,)):
        raise InvalidValueError(f"{argument} needs one number per row, but {given!r} has rows of shape {field.shape}.")
    rows = view.column(given).read_runs(view.spans.starts(field.kind), view.spans.counts(field.kind))
    return _as_vector(argument, rows)


def _as_vector(name: str, given: Any) -> Floats:
    array = as_numeric_array(name, given)
    if not array.ndim or array.shape[1:] not in ((), (1,)):
        raise InvalidValueError(f"{name} must have shape [N] or [N, 1], not {list(array.shape)}.")
    return array.astype(np.float64).reshape(-1)


def _values(view: View, values: Any, last_values: Any) -> tuple[Floats, Floats]:
    """V[t] and V[t+1] for each step."""
    spans = view.spans
    steps, observed, truncated = spans.steps, spans.counts("state"), ~spans.terminated
    if callable(values):
        rows = RowIndex(spans, "state")
        given = _evaluate(view, "values", values, rows.stored_rows(np.arange(rows.total)))
    else:
        given = _field_or_array(view, "values", values)
    # A value per step; per observation; or per stored state, as in to_xarray. Equal totals mean equal layouts.
    counts = next((counts for counts in (steps, observed, steps + 1) if counts.sum() == len(given)), None)
    if counts is None:
        raise InvalidValueError(
            f"values needs a number for each of the {steps.sum()} steps, or for each of the {observed.sum()} "
            f"observations, but has {len(given)}."
        )
    ends = np.cumsum(counts) - 1
    has_last = counts > steps  # whether an episode's values include V[T]
    if last_values is not None:
        last = _last_values(view, last_values)
    else:
        _require_last_observations(view)
        if (unknown := truncated & ~has_last).any():
            raise InvalidValueError(
                f"Episode {spans.ids[unknown][0]} was truncated, and one value per step leaves that of its last "
                "observation unknown. Pass last_values: a value for each episode, or a function of a batch of "
                "observations."
            )
        last = given[ends]
    v = np.delete(given, ends[has_last])
    v_next = np.roll(v, -1)
    v_next[np.cumsum(steps) - 1] = np.where(truncated, last, 0)
    return v, v_next


def _last_values(view: View, given: Any) -> Floats:
    spans = view.spans
    if callable(given):
        _require_last_observations(view)
        last, truncated = np.zeros(len(spans)), ~spans.terminated
        last[truncated] = _evaluate(view, "last_values", given, (spans.starts("state") + spans.steps)[truncated])
        return last
    array = as_numeric_array("last_values", given)
    last = _as_vector("last_values", array if array.ndim else np.full(len(spans), array))
    if len(last) != len(spans):
        raise InvalidValueError(
            f"last_values needs a number for each of the {len(spans)} episodes, terminated or not, not {len(last)}."
        )
    return last


def _require_last_observations(view: View) -> None:
    if (unseen := view.spans.lacks_last & ~view.spans.terminated).any():
        raise InvalidValueError(
            f"Episode {view.spans.ids[unseen][0]} was truncated and lacks its last observation, so the value there is "
            "unknown. Pass last_values as an array, with a value for each episode."
        )


def _evaluate(view: View, argument: str, critic: Critic, rows: Ints) -> Floats:
    """The critic's value of the observations in these stored rows."""
    if not len(rows):
        return np.empty(0)
    columns = {name: view.column(name) for name in expand("observations", view.fields)}
    size = min(max(BLOCK_BYTES // sum(column.row_bytes for column in columns.values()), 1), _CRITIC_ROWS)
    values = np.empty(len(rows))
    with _progress.task("Values", len(rows)) as advance:
        for at in range(0, len(rows), size):
            part = rows[at : at + size]
            batch = nest({name: column.read_runs(part, np.ones_like(part)) for name, column in columns.items()})
            label = f"The result of {argument}"
            result = as_numeric_array(label, critic(batch["observations"]))
            found = _as_vector(label, np.atleast_1d(result))  # a critic may squeeze a batch of one
            if len(found) != len(part):
                raise InvalidValueError(
                    f"{argument} was given {len(part)} observations and must return a value for each, not {len(found)}."
                )
            values[at : at + size] = found
            advance(len(part))
    return values
