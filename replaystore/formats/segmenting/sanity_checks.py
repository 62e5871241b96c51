"""Warns when the data suggests that an assumption about it is wrong."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from replaystore._nesting import flatten
from replaystore.formats.log import ConversionLog
from replaystore.formats.segmenting import clocks
from replaystore.formats.segmenting.columns import Columns

_MIN_EPISODES = 3  # a pattern in fewer episodes may be chance
_ROUND_LIMIT = 50  # a length that is a multiple of this looks like a time limit, even in one episode


def check_episodes(
    episodes: Iterable[dict[str, Any]], columns: Columns, rewards_may_be_late: bool, log: ConversionLog
) -> Iterator[dict[str, Any]]:
    """Yield the consecutive `episodes` of one source, then warn of patterns that suggest misread flags or rewards."""
    last_state: bytes | None = None  # the last observation of the previous episode, if that terminated
    restarts = 0  # episodes that follow a termination
    without_reset = 0  # restarts from the observation that the previous episode ended on
    repeats = 0  # restarts that terminate after one step
    looks_late = []  # for each episode with two rewards or more, whether the first is 0 and the second is not
    for episode in episodes:
        observed = flatten({"observations": episode["observations"]}).values()
        vectors = [array for array in observed if isinstance(array, np.ndarray) and array.dtype.kind == "f"]
        rewards = episode.get("rewards", np.empty(0))
        if last_state is not None:
            restarts += 1
            without_reset += bool(vectors) and last_state == b"".join(array[0].tobytes() for array in vectors)
            repeats += episode["terminated"] and len(rewards) == 1
        last_state = b"".join(array[-1].tobytes() for array in vectors) if episode["terminated"] else None
        if len(rewards) > 1:
            looks_late.append(bool(rewards[:2][0] == 0 and rewards[:2][1] != 0))
        yield episode

    flag = next((columns.keys[role][0] for role in ("terminated", "done") if role in columns.flags), "")
    if without_reset >= max(_MIN_EPISODES, 0.9 * restarts):
        text = f"The observation after {flag!r:.80} is the same as before it, so nothing was reset"
        log.warn(text, "If the flag only marks a new goal or a cut, use --terminals truncated.", flags=without_reset)
    elif flag and repeats >= max(_MIN_EPISODES, 0.5 * restarts):
        text = f"{flag!r:.80} is set on rows in succession, which made episodes of one step"
        advice = "If it marks success and not an end, keep it as a field: --column success=KEY."
        log.warn(text, advice, episodes=repeats)
    if rewards_may_be_late and len(looks_late) >= _MIN_EPISODES and all(looks_late):
        text = "Every episode's first reward is 0 and its second is not, as if rewards were stored a row late"
        log.warn(text, "If so, use --alignment late-rewards, or opening-row if the actions are late too.")


def check_order(columns: Columns, stops: list[int], log: ConversionLog) -> None:
    """Warn if a count of steps or time runs backwards within an episode, as in a log that was sorted or shuffled."""
    for key, clock in columns.labels.get("clock", {}).items():
        if key in columns.labels.get("time", {}):  # `Timing` checks that one
            continue
        if within := len(set(clocks.backward_rows(clock)).difference(stops)):
            log.warn(
                f"{key!r:.80} goes backwards within an episode, but rows were taken in the order of the source",
                "Sort the source by it. If it starts again with each episode, mark those with --column episode=KEY, "
                "--column first=KEY or --episode-steps N.",
                rows=within,
            )
            return


def check_file_ends(log: ConversionLog) -> None:
    """Warn if an episode id continues from one file into the next, when files are read separately."""
    if len({repr(first) for first, _ in log.file_ids}) < 2:  # ids start again in each file
        return
    if cuts := sum(last == first for (_, last), (first, _) in pairwise(log.file_ids)):
        text = "A file's end cuts an episode whose id continues in the next file. Each piece is stored as an episode"
        log.warn(text, "To keep it in one piece, join the files' arrays, and convert those as a dict.", cuts=cuts)


def check_end_causes(log: ConversionLog) -> None:
    """Warn where the episodes' lengths do not support the assumed cause of their ends.

    A time limit ends episodes at the greatest length. So an end at that length may not be a termination, and an
    earlier end is not the time limit.
    """
    longest = max(log.lengths, default=0)
    total = log.lengths.total()
    at_longest = log.assumed_terminated[longest]
    if longest > 1 and (at_longest > 1 or (at_longest and longest % _ROUND_LIMIT == 0)):
        log.warn(
            f"{at_longest:,} of {total:,} episodes terminate after exactly {longest:,} steps and none is longer, which "
            "looks like a time limit",
            f"If it is, use --episode-steps {longest}. If not, use --terminals terminated.",
        )
    if early := log.assumed_truncated.total() - log.assumed_truncated[longest]:
        log.warn(
            f"{early:,} of {total:,} episodes are shorter than the longest, and the source does not say why they end. "
            "They are stored as truncated",
            "If that is right, use --terminals truncated. If the task was over, use --terminals terminated, with "
            "--episode-steps N if there is a time limit too.",
        )
