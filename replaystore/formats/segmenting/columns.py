"""A source's arrays by purpose, and how messages name their keys. `resolving` sorts them."""

import shlex
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np

from replaystore._arrays import Ints
from replaystore.formats.containers.lazy import ArrayLike
from replaystore.formats.log import listed
from replaystore.formats.segmenting.meaning import ROLES
from replaystore.formats.segmenting.names import USUAL_NAMES
from replaystore.formats.segmenting.texts import TextColumn

NO_ROWS: Ints = np.empty(0, np.int64)
MAIN_FIELDS = ("observations", "actions", "rewards")


@dataclass
class Columns:
    """A source's arrays by purpose. All have `count` rows, but in a single episode, a field may have one more."""

    count: int
    fields: dict[str, ArrayLike] = field(default_factory=dict)
    successors: dict[str, ArrayLike] = field(default_factory=dict)  # field -> its values one step later
    texts: dict[str, ArrayLike] = field(default_factory=dict)  # by their names in the episodes' metadata
    text_successors: dict[str, ArrayLike] = field(default_factory=dict)
    flags: dict[str, ArrayLike] = field(default_factory=dict)
    labels: dict[str, dict[str, ArrayLike]] = field(default_factory=dict)  # role -> key -> array
    blanks: dict[str, Ints] = field(default_factory=dict)  # field -> the rows in which it has no value
    keys: dict[str, list[str]] = field(default_factory=dict)  # field or role -> the keys it came from
    successor_keys: dict[str, list[str]] = field(default_factory=dict)  # likewise, for `successors`
    text_columns: dict[str, TextColumn] = field(default_factory=dict)  # for each of `texts`
    successor_blanks: dict[str, Ints] = field(default_factory=dict)
    stated_successors: set[str] = field(default_factory=set)  # fields whose successor the user or the format names
    time_notation: str | None = None  # the unit or format that the user stated for the label "time"
    stated_rate: float | None = None  # the steps a second that give the times, where there is no such label
    cuts: list[int] = field(default_factory=list)  # the rows at which an episode id or a file starts a new episode

    def wrap_arrays(self, wrap: Callable[[ArrayLike], ArrayLike]) -> None:
        for arrays in (
            self.fields,
            self.successors,
            self.texts,
            self.text_successors,
            self.flags,
            *self.labels.values(),
        ):
            arrays.update({name: wrap(array) for name, array in arrays.items()})


def drop_options(keys: Iterable[str]) -> str:
    """The command-line options that leave `keys` out.

    >>> drop_options(["speed", "lap time"])
    "--column speed= --column 'lap time='"
    """
    return " ".join(f"--column {shlex.quote(f'{key}=')}" for key in keys)


def describe_mapping(columns: Columns, is_table: bool) -> str:
    """Say which keys became each main field and role. Usual names are omitted, unless they are a table's columns."""
    keys_by_name: dict[str, list[str]] = {name: [] for name in MAIN_FIELDS + ROLES}
    notable = set()
    for target, keys in columns.keys.items():
        if (name := target.partition("/")[0]) in keys_by_name:
            keys_by_name[name] += keys
            usual = () if is_table else USUAL_NAMES.get(name, ())
            if len(keys) > 1 or keys[0].partition("/")[0] not in (name, *usual):
                notable.add(name)
    return "; ".join(f"{name} from {listed(keys, 4)}" for name, keys in keys_by_name.items() if name in notable)
