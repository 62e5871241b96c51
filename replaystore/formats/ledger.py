"""Checks that every row and key of a source is in the store, or was named as left out.

The counts come from different places, so that a mistake in one of them shows: the reader counts what the source holds,
the log counts what was left out, and the new store says how many steps and which fields it has.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from replaystore.errors import InvalidValueError


@dataclass
class Ledger:
    """The rows and keys of a conversion, or of one of its parts. Readers write to it through `ConversionLog`."""

    rows_declared: int | None = None  # what the source holds, if its reader counted
    rows_received: int = 0  # the rows that the reader yielded
    rows_left_out: int = 0
    rows_without_step: int = 0  # received, and then left out because their episode has no step
    observation_rows: int = 0  # stored rows that are not steps: an episode's closing or opening row
    rows_resampled: int = 0  # the rows that resampling took values from, less the rows that it made of them
    keys_read: set[str] = field(default_factory=set)
    keys_used: set[str] = field(default_factory=set)  # as flags, ids or metadata, or to build other arrays
    keys_left_out: set[str] = field(default_factory=set)
    keys_of_fields: dict[str, set[str]] = field(default_factory=dict)

    def merge(self, other: "Ledger") -> None:
        if other.rows_declared is not None:
            self.rows_declared = (self.rows_declared or 0) + other.rows_declared
        self.rows_received += other.rows_received
        self.rows_left_out += other.rows_left_out
        self.rows_without_step += other.rows_without_step
        self.observation_rows += other.observation_rows
        self.rows_resampled += other.rows_resampled
        self.keys_read |= other.keys_read
        self.keys_used |= other.keys_used
        self.keys_left_out |= other.keys_left_out
        for path, keys in other.keys_of_fields.items():
            self.keys_of_fields.setdefault(path, set()).update(keys)

    def totals(self, name: str, steps: int, fields: Collection[str]) -> dict[str, Any]:
        """The totals for a store with these `steps` and `fields`. Raises if they do not add up."""
        rows_read = self.rows_declared
        if rows_read is None:
            rows_read = self.rows_received + self.rows_left_out - self.rows_without_step
        rows_stored = steps + self.observation_rows + self.rows_resampled
        if rows_read != rows_stored + self.rows_left_out:
            counts = f"{rows_read:,} rows were read, but {rows_stored:,} stored and {self.rows_left_out:,} left out"
            raise _mismatch_error(name, counts)

        in_fields = {key for path in fields for key in self.keys_of_fields.get(path, ())}
        keys_stored = self.keys_read & (self.keys_used | in_fields)
        keys_left_out = self.keys_left_out - keys_stored
        if lost := sorted(self.keys_read - keys_stored - keys_left_out):
            raise _mismatch_error(name, f"the key {lost[0]!r:.80} was read, but neither stored nor named as left out")
        keys_read = self.keys_read | keys_left_out
        return {
            "rows": {"read": rows_read, "stored": rows_stored, "left_out": self.rows_left_out},
            "keys": {"read": len(keys_read), "stored": len(keys_stored), "left_out": len(keys_left_out)},
        }


def _mismatch_error(name: str, problem: str) -> InvalidValueError:
    return InvalidValueError(
        f"{name} was not converted, because data would be lost: {problem}. Either the source does not hold what its "
        "own index says, or this is a bug in replaystore. If other tools read the source, please report it."
    )
