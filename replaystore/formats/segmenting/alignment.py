"""Decides which of an episode's rows belong to each field.

For an episode with observations o, actions a and rewards r, where "-" means nothing:

    steps        closing-row     opening-row     late-rewards
    o0 a0 r0     o0 a0 r0        o0 -  -         o0 a0 -
    o1 a1 r1     o1 a1 r1        o1 a0 r0        o1 a1 r0
                 o2 -  -         o2 a1 r1        o2 -  r1
"""

from dataclasses import dataclass
from functools import reduce

import numpy as np
from numpy.typing import NDArray

from replaystore._arrays import Ints
from replaystore._nesting import is_under
from replaystore.errors import InvalidValueError
from replaystore.formats.containers import lazy
from replaystore.formats.log import ConversionLog
from replaystore.formats.options import ReadOptions
from replaystore.formats.segmenting.boundaries import flagged_rows
from replaystore.formats.segmenting.columns import NO_ROWS, Columns
from replaystore.formats.segmenting.names import is_step_field
from replaystore.formats.source import SourceRows


@dataclass
class Alignment:
    name: str
    closing: Ints  # rows without an action. If an episode ends on one, that row holds its last observation

    @classmethod
    def choose(cls, rows: SourceRows, columns: Columns, options: ReadOptions) -> "Alignment":
        """Use the user's option, or else the format's alignment, or else infer it from the blank cells."""
        actions = [columns.blanks.get(path, NO_ROWS) for path in columns.fields if is_under(path, "actions")]
        no_reward = columns.blanks.get("rewards", NO_ROWS)
        no_action = reduce(np.intersect1d, actions) if actions else no_reward
        name = options.alignment or rows.alignment
        if name is None and options.rate and max(len(no_action), len(no_reward)) > _most_episodes(columns, options):
            return cls("steps", NO_ROWS)  # the blanks lie between the values of a slower column
        if name is None and 0 in no_action[:1]:
            name = "opening-row"
        elif name is None and 0 in no_reward[:1] and columns.count - 1 in no_action[-1:]:
            name = "late-rewards"
        if name not in (None, "steps") and columns.successors:
            raise InvalidValueError(
                f"The alignment {name!r} takes an episode's last observation from a row of its own, but the source "
                "has next observations. Leave --alignment out, or add --column next_observations="
            )
        return cls(name or "steps", no_action if name in (None, "closing-row") and not columns.successors else NO_ROWS)

    def confirm(self, columns: Columns, stops: list[int]) -> None:
        """Check an inferred alignment: unless every episode starts with blanks, they may be just missing values."""
        path = next((p for p in columns.blanks if self.skips_first(p) and p.startswith(("actions", "rewards"))), None)
        if path is not None and not np.isin([0, *stops[:-1]], columns.blanks[path]).all():
            raise InvalidValueError(
                f"{path} is blank in the first row, but not in that of every episode. If the value is just missing, "
                f"use --alignment steps or --alignment closing-row. Otherwise, use --alignment {self.name}."
            )

    def extra_rows(self, stops: list[int]) -> NDArray[np.bool_]:
        """For each episode, whether it has one row more than it has steps."""
        return np.isin(np.array(stops, np.int64) - 1, self.closing) | (self.name != "steps")

    def skips_first(self, path: str) -> bool:
        """Whether a field with one value per step skips the first row of an episode, rather than the last."""
        return self.name == "opening-row" or (self.name == "late-rewards" and path == "rewards")


def _most_episodes(columns: Columns, options: ReadOptions) -> int:
    flagged = sum(len(flagged_rows(role, flag)) for role, flag in columns.flags.items())
    return max(len(columns.cuts), 1) + flagged + columns.count // (options.episode_steps or columns.count + 1)


def state_fields(
    rows: SourceRows, columns: Columns, alignment: Alignment, stops: list[int], log: ConversionLog
) -> set[str]:
    """Return the fields that have a value in an episode's extra row too. Replace the fields' blank cells with NaN."""
    has_extra = alignment.extra_rows(stops)
    bounds = np.array([0, *stops], np.int64)
    states = set()
    for path, array in columns.fields.items():
        extra_rows = (bounds[:-1] if alignment.skips_first(path) else bounds[1:] - 1)[has_extra]
        blank = columns.blanks.get(path, NO_ROWS)
        may_be_state = not (is_step_field(path) or rows.step_fields)
        has_extra_value = may_be_state and has_extra.all() and not np.isin(extra_rows, blank).all()
        if is_under(path, "observations") or has_extra_value:
            states.add(path)
        else:
            if may_be_state and len(extra_rows) and (lost := len(np.setdiff1d(extra_rows, blank))):
                text = f"The value of {path!r:.80} beside a last observation, since other episodes have none there"
                log.left_out(text, episodes=lost)
            blank = np.setdiff1d(blank, extra_rows) if len(blank) else blank
        if len(blank) and not lazy.is_text(array):
            log.warn_of_blanks(path, blank)
            columns.fields[path] = lazy.with_nan(array, blank)
    return states
