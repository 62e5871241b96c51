"""`rs.transform`: a new store made by applying a function to each episode."""

import inspect
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from replaystore import _arguments as check
from replaystore._nesting import is_under
from replaystore.dataset import Dataset, Writer, core_of, view_of
from replaystore.errors import InvalidTypeError, InvalidValueError
from replaystore.jobs.building import build
from replaystore.jobs.column_names import ColumnTrace, carried_names, copy_columns, named_columns, update_trace
from replaystore.jobs.lazy_pictures import DecodingRows, LazyEpisode
from replaystore.jobs.parts import NumberedEpisode, split_into_parts
from replaystore.jobs.pieces import all_copy_the_ending, detached, labelled, state_count
from replaystore.schema import Field
from replaystore.storage.format.options import StoreOptions
from replaystore.storage.media.rows import EncodedRows
from replaystore.storage.sources.locations import Location
from replaystore.storage.tasks import thread_count
from replaystore.views.selections import refuse_repeated_ids
from replaystore.views.view import checked_attrs

EpisodeFunction = Callable[..., Mapping[str, Any] | Iterable[Mapping[str, Any]] | None]
_INHERITED = ("terminated", "resumed", "split", "metadata")
_PARTS_PER_THREAD = 4


class _PartResult(NamedTuple):
    trace: ColumnTrace
    all_terminated: int | None  # the id of a terminated episode whose pieces are all terminated


def transform(
    data: Dataset, fn: EpisodeFunction, path: Location, *, with_id: bool = False, **create_options: Any
) -> Dataset:
    """Write `fn(episode)` for each episode to a new store, which is created atomically.

    `fn` gets a dict such as `data[i]`, which it may change, and returns one, or None to leave the episode out. It runs
    on the current `distributed.Client`, or else on local threads, and may be called more than once for an episode.

    Episodes keep their order and ids. They also keep `terminated`, `resumed`, `split` and `metadata`, unless `fn`
    returns those keys. `attrs` carry over, except the spaces of fields whose shape, dtype or column order has changed.
    Column names follow their values to a renamed field or another position. Saved statistics do not carry over.

    If `fn` returns `split=None`, the id decides, and a `resumed` episode follows the one that it continues. Beside
    video or pictures, that needs a floating-point observation that keeps its name.

    To cut an episode up, return a list of pieces, or yield them. The first keeps the id, and the others get new ones.
    All share one split, and their metadata gains `cut_from`, the id. Unless they have those keys, only the last piece
    can be `terminated`, and all after the first are `resumed`.

    Video and pictures are decoded when `fn` looks them up. A field whose frames are all unchanged keeps its bytes, and
    any other is coded without loss, unless `compression=` says otherwise. If JAX, optree or PyTorch is imported, all
    are decoded at once, since their `tree_map` needs plain dicts.

    Args:
        with_id: call `fn(episode, id)`, with the episode's id.
        create_options: those of `rs.create`, such as `dtypes` or `compression`. `attrs` are set over those of `data`.
    """
    if not isinstance(data, Dataset):
        raise InvalidTypeError(f"transform takes a dataset, such as rs.open(path), not {data!r:.80}.")
    if not callable(fn):
        raise InvalidTypeError(f"transform takes a function from an episode to an episode or None, not {fn!r:.80}.")
    _check_parameters(fn, check.flag("with_id", with_id))
    view = view_of(data)
    refuse_repeated_ids(view.spans, "transform")
    messages: list[str] = []

    def finish(writer: Writer, results: list[_PartResult]) -> None:
        new = writer.dataset()
        if len(data) and not len(new):
            raise InvalidValueError("The function returned None for every episode. Return each that is to be kept.")
        attrs = data.attrs
        names = carried_names(attrs, data.fields, new.fields, (result.trace for result in results))
        if isinstance(attrs.get("column_names"), dict):
            attrs["column_names"] = names.kept
        _drop_outdated_spaces(attrs, data.fields, new.fields, names.reordered)
        if names.lost and "column_names" not in new.attrs:
            messages.append(
                f"The column names of {names.lost!r:.300} were left out, because the function changed these fields and "
                'the names may no longer be true. To name the new columns, pass attrs={"column_names": {FIELD: NAMES}}.'
            )
        if suspects := [result.all_terminated for result in results if result.all_terminated is not None]:
            messages.append(
                f"Every piece of episode {suspects[0]} is terminated, as `episode | {{...}}` makes them. Unless the "
                'task ends in each, leave "terminated" and "resumed" out of the pieces, and they are set for you.'
            )
        with core_of(writer).open_store().commit() as commit:
            commit.next_id = max(commit.next_id, view.next_id)  # the id of an episode that was left out is not reused
            commit.set_attrs(attrs | new.attrs)

    options: dict[str, Any] = {"val_fraction": view.options.val_fraction, "split_seed": view.options.split_seed}
    options |= create_options
    fps = {key: value for key, value in view.attrs.items() if key == "fps"}  # at once, since new clips play at it
    options["attrs"] = fps | checked_attrs(options.get("attrs"))
    asked = StoreOptions.checked({"compression": options.get("compression", "auto")})
    selections = split_into_parts(data, _PARTS_PER_THREAD * thread_count())
    parts = [partial(_transform_part, selection, fn, with_id, asked) for selection in selections]
    new, _ = build(
        path, parts, description="Transforming", finish=finish, next_id=view.next_id, like=data.fields, **options
    )
    for message in messages:
        warnings.warn(message, stacklevel=2)
    return new


def _check_parameters(fn: EpisodeFunction, with_id: bool) -> None:
    try:
        signature = inspect.signature(fn, follow_wrapped=False)
    except (TypeError, ValueError):  # some built-in functions have none
        return
    try:
        signature.bind(*["episode", "id"] if with_id else ["episode"])
    except TypeError as error:
        raise InvalidTypeError(
            f"transform calls fn(episode), or fn(episode, id) if you pass with_id=True. Here with_id={with_id}, "
            f"which does not fit the function: {error}."
        ) from None


def _transform_part(
    data: Dataset, fn: EpisodeFunction, with_id: bool, asked: StoreOptions
) -> Generator[NumberedEpisode, None, _PartResult]:
    view = view_of(data)
    named = list(named_columns(view.attrs, data.fields))
    trace: ColumnTrace = {}
    all_terminated = None
    for k, (episode_id, episode) in enumerate(zip(data.ids.tolist(), view.episodes(decode=False), strict=True)):
        before = copy_columns(episode, named)
        is_terminated = episode["terminated"]
        states = state_count(episode)
        lazy = LazyEpisode(episode)
        try:
            results = _apply(fn, lazy, episode_id, with_id)
        except Exception:
            if not lazy.is_outdated:
                raise
            results = []
        if lazy.is_outdated:  # read it again, since `fn` may have changed it in place
            [episode] = view_of(data[k : k + 1]).episodes(decode=False)
            results = _apply(fn, LazyEpisode(episode), episode_id, with_id)
        for result in results:
            result = _decoded_where_asked(result, asked)
            yield episode_id, result
            update_trace(trace, before, result)  # after the writer has accepted the result
        if all_terminated is None and is_terminated and all_copy_the_ending(results, states):
            all_terminated = episode_id
    return _PartResult(trace, all_terminated)


def _apply(fn: EpisodeFunction, lazy: LazyEpisode, episode_id: int, with_id: bool) -> list[Any]:
    """The episodes that `fn` makes of one, with the labels that they inherit."""
    inherited = {key: lazy.given[key] for key in _INHERITED}
    try:
        result = fn(lazy.given, episode_id) if with_id else fn(lazy.given)
        if isinstance(result, Iterator):
            result = [detached(lazy.with_files(piece)) for piece in result]
        elif isinstance(result, list | tuple):
            result = list(map(lazy.with_files, result))
    except Exception as error:
        error.add_note(f"The function raised this for the episode with id {episode_id}.")
        raise
    if isinstance(result, list):
        return labelled(result, inherited, episode_id)
    if isinstance(result, Mapping):
        return [{**inherited, **lazy.with_files(result)}]
    return [] if result is None else [result]  # the writer refuses it


def _decoded_where_asked(value: Any, asked: StoreOptions, path: str = "") -> Any:
    """A result in which the fields that `compression=` covers are decoded, so that they are coded as it says."""
    if isinstance(value, EncodedRows):
        is_asked = asked.chooses_for(Field(path, "step", value.row_shape, value.dtype, value.encoding))
        return DecodingRows(value) if is_asked else value
    if isinstance(value, dict) and asked.compression != "auto":
        prefix = path and f"{path}/"
        return {key: _decoded_where_asked(item, asked, f"{prefix}{key}") for key, item in value.items()}
    return value


def _drop_outdated_spaces(
    attrs: dict[str, Any], old: dict[str, Field], new: dict[str, Field], reordered: list[str]
) -> None:
    def shapes_and_dtypes(fields: dict[str, Field], group: str) -> dict[str, Any]:
        return {name: (field.shape, field.dtype) for name, field in fields.items() if is_under(name, group)}

    if isinstance(attrs.get("env"), dict):
        for group, space in (("observations", "observation_space"), ("actions", "action_space")):
            is_reordered = any(is_under(name, group) for name in reordered)
            if is_reordered or shapes_and_dtypes(old, group) != shapes_and_dtypes(new, group):
                attrs["env"].pop(space, None)
