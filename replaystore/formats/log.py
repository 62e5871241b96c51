"""What a conversion read, found, assumed and left out.

How a reader reports:

1. Count first. Call `log.read(rows=N, keys=[...])` with what the source holds, before anything is dropped or renamed.
   Take the count from the file's index, header or shapes, and not from the arrays that you yield. Calls add up:
   make one for the whole source, or one for every file or episode. The keys of `SourceRows.arrays` count anyway.
2. Account for whatever you counted and do not yield in a `SourceRows`:
   - `log.left_out(text, advice, rows=N, keys=[...])` for what is not stored.
   - `log.used(keys)` for keys that you turned into something else: episode ends, metadata, an array of another name.
3. Report each guess with `log.assumed(text, advice)`. The advice names the flag that settles it.
4. Report data that contradicts itself with `log.warn`, and plain facts with `log.found`.

`assumed` and `left_out` are warnings too. Pass `quiet=True` only if the user asked for it, if nothing is lost (a row
counter, padding), or if the format's specification or the data confirms the assumption. A clean source gives no
warning. Before the store appears, `Ledger.totals` refuses a conversion whose rows or keys do not add up.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from replaystore._messages import counted
from replaystore.formats.ledger import Ledger

_KINDS = ("found", "assumed", "left_out", "warnings")
_MAX_MESSAGES = 100  # of one kind. A source with other keys in every episode would give a message for each.


class _Message(NamedTuple):
    kind: str
    text: str
    advice: str
    is_warning: bool


class ConversionLog:
    """Messages for the user. A repeated message is kept once, and its counts add up.

    >>> log = ConversionLog()
    >>> log.left_out("Empty runs", episodes=1)
    >>> log.left_out("Empty runs", episodes=2)
    >>> log.left_out("The videos, as asked", quiet=True)
    >>> log.to_json()["left_out"], log.to_json()["warnings"]
    (['Empty runs (3 episodes).', 'The videos, as asked.'], ['Left out: Empty runs (3 episodes).'])
    """

    def __init__(self) -> None:
        self._messages: dict[_Message, Counter[str]] = {}
        self.ledger = Ledger()
        self.column_names: dict[str, list[str]] = {}
        self.lengths: Counter[int] = Counter()  # how many episodes have each length
        self.assumed_terminated: Counter[int] = Counter()  # the lengths of episodes assumed to be terminated
        self.assumed_truncated: Counter[int] = Counter()  # the same for truncated episodes with rewards
        self.file_ids: list[tuple[Any, Any]] = []  # each file's first episode id, and its last if that has no end
        self.frame_rates: set[float] = set()  # those that the source's episodes or files state
        self.ages: dict[str, float] = {}  # for each resampled stream, its oldest value at a tick, in seconds
        self.fills_blanks = False  # whether missing values are replaced or cut out, and so need no warning
        self.unsplit = False  # whether the source gives no split for some episode

    @property
    def total_steps(self) -> int:
        return sum(length * count for length, count in self.lengths.items())

    def read(self, *, rows: int | None = None, keys: Iterable[str] = ()) -> None:
        """The source holds these rows and keys, in addition to those of earlier calls."""
        self.ledger.merge(Ledger(rows_declared=None if rows is None else int(rows), keys_read=set(keys)))

    def used(self, keys: Iterable[str]) -> None:
        """These keys are stored in another form."""
        self.ledger.keys_used.update(keys)

    def found(self, text: str, advice: str = "", **counts: int) -> None:
        self._add(_Message("found", text, advice, False), counts)

    def assumed(self, text: str, advice: str = "", *, quiet: bool = False, **counts: int) -> None:
        """A guess about what the data means. It is a warning unless `quiet`."""
        self._add(_Message("assumed", text, advice, not quiet), counts)

    def left_out(
        self, text: str, advice: str = "", *, keys: Iterable[str] = (), quiet: bool = False, **counts: int
    ) -> None:
        """Data that is not stored. It is a warning unless `quiet`. `keys` and `rows` go into the ledger."""
        self.ledger.keys_left_out.update(keys)
        self.ledger.rows_left_out += int(counts.get("rows", 0))
        self._add(_Message("left_out", text, advice, not quiet), counts)

    def warn(self, text: str, advice: str = "", **counts: int) -> None:
        """The data contradicts what was assumed, or itself."""
        self._add(_Message("warnings", text, advice, True), counts)

    def warn_of_blanks(self, field: str, rows: Any) -> None:
        """Warn that a field has NaN in `rows`, a sorted array of row numbers."""
        if self.fills_blanks:
            return
        text = f"{field} has cells without a number, the first in row {rows[0]:,} of the data. They are NaN"
        self.warn(text, "--rate HZ repeats a column's last value there, and --missing cut cuts there.", rows=len(rows))

    def name_columns(self, path: str, names: list[str]) -> None:
        """These are the columns of a field in one file or episode. Warn if they were others before."""
        if (before := self.column_names.setdefault(path, names)) != names:
            text = f"{path!r:.80} is made of {listed(before)} in some files, but of {listed(names)} in others"
            self.warn(text, f"Name its columns in order, with --column {path}=NAME,NAME.")

    def note_age(self, stream: str, seconds: float) -> None:
        self.ages[stream] = max(self.ages.get(stream, 0.0), seconds)

    def merge(self, other: "ConversionLog") -> None:
        for message, counts in other._messages.items():
            self._add(message, counts)
        self.ledger.merge(other.ledger)
        for path, names in other.column_names.items():
            self.name_columns(path, names)
        self.lengths += other.lengths
        self.assumed_terminated += other.assumed_terminated
        self.assumed_truncated += other.assumed_truncated
        self.file_ids += other.file_ids
        self.frame_rates |= other.frame_rates
        for stream, seconds in other.ages.items():
            self.note_age(stream, seconds)
        self.unsplit |= other.unsplit

    def to_json(self) -> dict[str, Any]:
        """The sentences of each kind. "warnings" repeats those of other kinds that are warnings too."""
        by_kind: dict[str, list[str]] = {kind: [] for kind in _KINDS}
        for message, counts in self._messages.items():
            amounts = ", ".join(counted(count, unit.removesuffix("s")) for unit, count in counts.items())
            sentence = f"{message.text}{f' ({amounts})' if amounts else ''}. {message.advice}".strip()
            if message.kind != "warnings":
                by_kind[message.kind].append(sentence)
            if message.is_warning:
                by_kind["warnings"].append(as_warning(message.kind, sentence))
        for sentences in by_kind.values():
            if len(sentences) > _MAX_MESSAGES:
                sentences[_MAX_MESSAGES - 1 :] = [f"And {len(sentences) - _MAX_MESSAGES + 1:,} more."]
        return by_kind

    def _add(self, message: _Message, counts: dict[str, int]) -> None:
        self._messages.setdefault(message, Counter()).update(counts)


def as_warning(kind: str, sentence: str) -> str:
    """A message with its kind in front, for the list of warnings."""
    return {"assumed": "Assumed: ", "left_out": "Left out: "}.get(kind, "") + sentence


def listed(names: Iterable[object], most: int = 8) -> str:
    """Names from a source, quoted and escaped, with at most `most` shown.

    >>> listed("abcd", most=2)
    "'a', 'b' and 2 more"
    """
    quoted = [f"{name!r:.80}" for name in names]
    return ", ".join(quoted[:most]) + (f" and {len(quoted) - most:,} more" if len(quoted) > most else "")
