"""Finds the steps in JSON. A record is a step, or holds lists with a value for each step, or holds records.

The steps of one list or record are a *run*. Unless they have episode ids, as RLlib's batches do, a run is an episode,
and the record's other entries describe it.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from replaystore._nesting import flatten, is_under
from replaystore.errors import InvalidValueError, ReplayStoreError
from replaystore.formats.builtin.shared.numbered import EPISODE_WORD
from replaystore.formats.builtin.shared.one_episode import is_dropped
from replaystore.formats.builtin.tables.packed import refuse_packed
from replaystore.formats.containers import json_lines
from replaystore.formats.json_values import plain
from replaystore.formats.log import ConversionLog, listed
from replaystore.formats.options import ReadOptions
from replaystore.formats.segmenting import names
from replaystore.formats.segmenting.meaning import END_FLAGS

Record = dict[str, Any]
_MAIN_FIELDS = ("actions", "rewards", "observations")
_BATCH_TYPES = ("SampleBatch", "MultiAgentBatch")


@dataclass
class Run:
    stop: int  # the number of the file's rows up to its end
    metadata: Record


class JsonSteps:
    """Iterating yields a flat record for each step in one file, and fills `runs`."""

    def __init__(self, path: Path, options: ReadOptions, log: ConversionLog) -> None:
        self.path = path
        self.options = options
        self.log = log
        self.runs: list[Run] = []
        self.count = 0
        self._holds_lists = None if options.axes is None else options.axes != "steps"
        self._is_confirmed = options.axes is not None  # whether records surely hold lists of steps
        self._skipped: Record = {}  # the last record that is no step
        self._lengths: set[int] = set()
        self._known_keys: dict[tuple[str, ...], dict[str, list[str]]] = {}

    def __iter__(self) -> Iterator[Record]:
        if self.options.axes == "steps,episodes":
            raise InvalidValueError("A record of JSON is a step or an episode: use --axes steps or episodes,steps.")
        values = json_lines.values(self.path, self.options, self.log)
        head = list(islice(values, 2))
        for value in chain(head, values):
            yield from self._steps(value, {}, is_alone=len(head) == 1)
        if self._skipped and not self.count:
            for target, wanted in self.options.columns.items():
                names.select(target, wanted, list(self._skipped))  # raises for a name that is not there
            raise names.no_observations_error(list(self._skipped))
        self.log.read(rows=self.count)
        if self._lengths:
            text = "The lists in a record have a value for each step"
            advice = "If a record is one step, as of several agents, use --axes steps."
            self.log.assumed(text, advice, quiet=self._is_confirmed or len(self._lengths) > 1)

    def _steps(self, value: Any, metadata: Record, is_alone: bool = False) -> Iterator[Record]:
        if isinstance(value, list):
            yield from self._steps_in_list(value, metadata)
            return
        if not isinstance(value, dict):
            raise InvalidValueError(f'{self.path} has {value!r:.60} where a record such as {{"obs": ...}} should be.')
        if value.get("type") in _BATCH_TYPES:
            value = self._batch(value)
        if value and all(re.fullmatch(f"({EPISODE_WORD})?[0-9]+", key) for key in value):
            for name, member in value.items():
                yield from self._steps(member, metadata | {"episode": name})
            return
        record = flatten(value)
        keys = self._keys(record)
        nested = [key for key, item in record.items() if _is_list_of_records(item) or (key, item) == ("steps", [])]
        if len(nested) == 1 and not keys["observations"] and not keys["actions"]:
            yield from self._steps_in_list(record.pop(nested[0]), metadata | record)
            return
        if not any(keys[field] for field in _MAIN_FIELDS):
            self._skip(record)
            return
        if self._holds_lists is None:
            self._holds_lists = self._has_lists_of_steps(record, keys, is_alone)
            self._is_confirmed |= is_alone
        if self._holds_lists:
            yield from self._steps_in_columns(record, keys, metadata)
        elif is_alone and keys["observations"] and self.options.axes is None:
            raise InvalidValueError(
                f"{self.path} is JSON with one record, whose keys do not hold lists of equally many steps. "
                "Save it with a step on each line, or if it is one step, use --axes steps."
            )
        else:
            self.count += 1
            yield record

    def _skip(self, record: Record) -> None:
        self._skipped = record
        self.log.read(rows=1)
        self.log.left_out("Records with no observation, action or reward, such as a header", rows=1)

    def _batch(self, batch: Record) -> Record:
        """The columns of one of RLlib's batches."""
        self._holds_lists = True
        self._is_confirmed = True
        if batch["type"] == "SampleBatch":
            return {key: value for key, value in batch.items() if key != "type"}
        policies = batch["policy_batches"]
        if len(policies) != 1:
            raise InvalidValueError(
                f"{self.path} has batches of the policies {listed(policies)}, and only those of one policy are read."
            )
        return dict(*policies.values())

    def _steps_in_list(self, members: list[Any], metadata: Record) -> Iterator[Record]:
        """A list holds the steps of one run, or else records that are runs themselves."""
        start = self.count
        runs = len(self.runs)
        flags = self._end_flags(metadata)
        for number, member in enumerate(members, 1):
            for step in self._steps(member, metadata):
                is_step = isinstance(member, dict) and len(self.runs) == runs and not self._holds_lists
                defaults = flags if number == len(members) else dict.fromkeys(flags, False)
                yield defaults | step if is_step else step
        if len(self.runs) == runs and not (members and self._holds_lists):
            self._end_run(start, metadata)

    def _steps_in_columns(self, record: Record, keys: dict[str, list[str]], metadata: Record) -> Iterator[Record]:
        refuse_packed(record, self.options)
        lists = {key: item for key, item in record.items() if isinstance(item, list)}
        main = [key for field in _MAIN_FIELDS for key in keys[field]]
        if not keys["observations"]:
            raise names.no_observations_error(list(record))
        steps = len(lists.get(main[0], ()))
        if wrong := [key for key in main if key not in lists or len(lists[key]) - steps not in (0, 1)]:
            raise InvalidValueError(
                f"In {self.path}, the record after {self.count:,} steps has no list of {steps:,} values for "
                f"{wrong[0]!r:.80}. If a record is one step, use --axes steps."
            )
        columns = {key: item for key, item in lists.items() if len(item) - steps in (0, 1)}
        others = metadata | {key: item for key, item in record.items() if key not in columns}
        columns |= {key: [False] * (steps - 1) + [flag] for key, flag in self._end_flags(others).items()}
        rows = max(len(lists[key]) for key in main)
        if longer := [key for key in columns if len(columns[key]) > rows]:
            others |= {key: columns.pop(key) for key in longer}
        self._lengths.add(steps)
        self._is_confirmed |= rows > steps
        start = self.count
        for row in range(rows):
            self.count += 1
            yield flatten({key: column[row] for key, column in columns.items() if row < len(column)})
        has_ids = any(key in columns for key in keys["episode"])
        if not has_ids:
            self._end_run(start, others)
        elif others:
            is_asked = all(is_dropped(key, self.options) for key in others)
            self.log.left_out(f"{listed(others)}, which has no value for each step", keys=others, quiet=is_asked)

    def _end_flags(self, record: Record) -> Record:
        """The flags that a record gives once for its whole episode."""
        keys = self._keys(record)
        return {key: record[key] for role in END_FLAGS for key in keys[role] if isinstance(record[key], int)}

    def _end_run(self, start: int, metadata: Record) -> None:
        kept = {key: value for key, value in metadata.items() if not is_dropped(key, self.options)}
        self.log.read(keys=metadata)
        self.log.used(kept)
        if dropped := [key for key in metadata if key not in kept]:
            self.log.left_out(f"{listed(dropped)}, as asked", keys=dropped, quiet=True)
        if kept:
            self.log.found(f"{listed(kept)} has one value for an episode, and is in its metadata")
        if self.count > start:
            self.runs.append(Run(self.count, plain(kept)))
        else:
            self.log.left_out("Episodes without a step", quiet=True, episodes=1)

    def _has_lists_of_steps(self, record: Record, keys: dict[str, list[str]], is_alone: bool) -> bool:
        """A reward is one number, so a list of them shows it. Without rewards, it takes lists of observations."""
        if keys["rewards"] and all(isinstance(record[key], list) for key in keys["rewards"]):
            refuse_packed(record, self.options)
        main = [record[key] for field in _MAIN_FIELDS for key in keys[field]]
        if not keys["observations"] or not all(isinstance(item, list) for item in main):
            return False
        if any(len(item) - len(main[0]) not in (0, 1) for item in main):
            return False
        has_vectors = all(isinstance(cell, list | dict) for key in keys["observations"] for cell in record[key][:1])
        if keys["rewards"]:
            return has_vectors or len(main[0]) > 1
        is_flag = [isinstance(record[key], list) for role in END_FLAGS for key in keys[role]]
        return is_alone or any(is_flag) or (has_vectors and bool(keys["actions"]))

    def _keys(self, record: Record) -> dict[str, list[str]]:
        """The record's keys for each main field and role, by their usual names or by the user's `columns`."""
        known = tuple(record)
        if known not in self._known_keys:
            vectors = names.numbered_columns(known)
            meaning: dict[str, str | list[str]] = {
                target: vectors[stem] for target, stem in names.usual_meaning(vectors).items()
            } | names.usual_meaning(known)
            for target, wanted in self.options.columns.items():
                meaning = {path: keys for path, keys in meaning.items() if not is_under(path, target)}
                with suppress(ReplayStoreError):  # it may name a key further in. If not, that is reported later
                    meaning |= names.select(target, wanted, known)
            self._known_keys = dict(list(self._known_keys.items())[-64:])
            self._known_keys[known] = {
                name: [key for path, keys in meaning.items() if is_under(path, name) for key in names.as_list(keys)]
                for name in (*_MAIN_FIELDS, *END_FLAGS, "episode")
            }
        return self._known_keys[known]


def _is_list_of_records(value: Any) -> bool:
    """Whether `value` is a list of records, or of lists of them."""
    return isinstance(value, list) and bool(value) and (isinstance(value[0], dict) or _is_list_of_records(value[0]))
