"""Whether the last row of an RLDS dataset's episodes is a step, or holds only the last observation.

The specification says that it is not a step. But many datasets put a real action or the reward for success there, so
the data decides, once for the whole dataset.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from replaystore._nesting import is_under
from replaystore.formats.containers import lazy
from replaystore.formats.containers.lazy import ArrayLike
from replaystore.formats.log import ConversionLog

DROP_CLOSING_ROWS = "--column next_observations="
STEP_ADVICE = "If it only holds the last observation, use --alignment closing-row. --alignment steps confirms it."


@dataclass
class Ending:
    """What the last rows of one episode show."""

    is_marked: bool  # `is_last` is set on the last row
    is_idle: bool  # the last row's action and reward are all zero
    is_terminal: bool
    follows_zero_discount: bool  # the last row is terminal, and the discount first falls to 0 on the row before

    @classmethod
    def of(cls, arrays: dict[str, ArrayLike]) -> "Ending":
        def is_set(key: str) -> bool:
            return key in arrays and lazy.is_numeric(arrays[key]) and bool(np.any(arrays[key][-1:]))

        is_idle = not any(is_set(key) for key in arrays if is_under(key, "action") or key == "reward")
        discounts = np.ravel(arrays["discount"][:]) if "discount" in arrays else np.empty(0)
        has_ended = len(discounts) > 1 and discounts[-2] == 0 and discounts[:-2].all()
        return cls(is_set("is_last"), is_idle, is_set("is_terminal"), is_set("is_terminal") and bool(has_ended))


@dataclass
class SampledEpisode:
    ending: Ending
    split: str | None
    observations: tuple[bytes, bytes]  # hashes of the last two observations


def have_closing_rows(samples: Sequence[SampledEpisode], log: ConversionLog) -> bool:
    endings = [sample.ending for sample in samples if sample.ending.is_marked]
    terminal = [ending for ending in endings if ending.is_terminal]
    idle = sum(ending.is_idle for ending in endings)
    if idle == len(endings):
        return True
    if terminal and all(ending.follows_zero_discount for ending in terminal):
        log.found("The discount is 0 before a terminal last row, so last rows hold only the last observation")
        return True
    text = "An episode's last step has an action or a reward, so it is a step like the others"
    if idle:
        text += f". That goes for all episodes, though it is all zero in {idle:,} of the first {len(endings):,}"
    log.assumed(text, STEP_ADVICE)
    return False


def check_last_observations(samples: Sequence[SampledEpisode], log: ConversionLog) -> None:
    """Warn if episodes that differ all close with one observation, as those of TFDS's D4RL datasets do."""
    by_split = defaultdict(set)
    for sample in samples:
        if sample.ending.is_marked:
            by_split[sample.split].add(sample.observations)
    if any(len(pairs) > 1 and len({last for _, last in pairs}) == 1 for pairs in by_split.values()):
        log.warn(
            "Different episodes all close with one and the same observation, which looks like a placeholder",
            f"To leave the closing rows out, use {DROP_CLOSING_ROWS} and no --alignment.",
        )
