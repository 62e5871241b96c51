"""What a health check reports."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from replaystore._messages import counted

Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")
CHECKS = {
    "non_finite": "Non-finite values",
    "constant": "Constant features",
    "outliers": "Wild outliers",
    "duplicates": "Duplicate episodes",
    "actions_outside": "Actions outside their space",
    "actions_stuck": "Actions stuck at a bound",
    "frozen_frames": "Frozen camera frames",
    "last_step_jump": "Jump on the last step",
    "time_limit": "Time limit stored as termination",
    "time_gaps": "Gaps in time",
    "time_backwards": "Time going backwards",
    "time_jitter": "Uneven time steps",
    "stale": "Stale streams",
    "idle": "Idle starts and ends",
}


@dataclass(frozen=True)
class Finding:
    """An error is certainly a fault, a warning probably is, and a note is also true of many good datasets.

    `ids` are the episodes to look at or to delete. A finding about the dataset as a whole has none.
    `command` is the edit that mends it or, unless it is a note, one that shows it.
    `keep` has a [start, stop) of steps for each id, to trim it to.
    `edits` has the options of `replaystore edit` for each id, or None where no edit helps. `command` is made from them.
    """

    check: str
    severity: Severity
    field: str | None
    message: str
    advice: str
    ids: list[int]
    command: str | None = None
    keep: list[list[int]] | None = None
    edits: Sequence[str | None] = ()

    @property
    def title(self) -> str:
        return CHECKS[self.check]

    @property
    def episodes(self) -> str:
        return f"{counted(len(self.ids), 'episode')}: {join_first(self.ids, 12)}" if self.ids else "Every episode"


@dataclass(frozen=True)
class Health:
    findings: list[Finding]
    not_checked: dict[str, str]  # check -> why it does not apply
    sampled: dict[str, float]  # field -> the share of its rows that was read, if not all

    @property
    def ok(self) -> bool:
        return all(finding.severity == "note" for finding in self.findings)

    @property
    def passed(self) -> list[str]:
        found = {finding.check for finding in self.findings}
        return [check for check in CHECKS if check not in found and check not in self.not_checked]

    @property
    def verdict(self) -> str:
        counts = {severity: sum(f.severity == severity for f in self.findings) for severity in SEVERITIES}
        parts = [counted(count, severity) for severity, count in counts.items() if count]
        return ", ".join(["No problems found", *parts] if self.ok else parts)

    def to_dict(self) -> dict[str, Any]:
        findings = [{key: value for key, value in vars(f).items() if key != "edits"} for f in self.findings]
        return {"ok": self.ok, "findings": findings, "not_checked": self.not_checked, "sampled": self.sampled}


def join_first(items: Sequence[object], limit: int = 8) -> str:
    """
    >>> join_first([1, 2, 3], limit=2)
    '1, 2 and 1 more'
    """
    return ", ".join(map(str, items[:limit])) + (f" and {len(items) - limit:,} more" if len(items) > limit else "")
