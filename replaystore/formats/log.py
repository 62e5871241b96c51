"""What a conversion read, found, assumed and left out.

How a reader reports:

1. Count first. Call `notes.read(rows=N, keys=[...])` with what the source holds, before anything is dropped or renamed.
   Take the count from the file's index, header or shapes, and not from the arrays that you hand over. Calls add up:
   make one for the whole source, or one for every file or episode. The keys of `Rows.arrays` count as read anyway.
2. Account for whatever you counted and do not hand over in a `Rows`:
   - `notes.left_out(text, advice, rows=N, keys=[...])` for what is not stored.
   - `notes.used(keys)` for keys that you turned into something else: borders, metadata, an array of another name.
3. Report each guess with `notes.assumed(text, advice)`. The advice names the flag that settles it.
4. Report data that contradicts itself with `notes.warn`, and plain facts with `notes.found`.

`assumed` and `left_out` are warnings too. Pass `quiet=True` only if the user asked for it, if nothing is lost (a row
counter, padding), or if the format's specification or the data confirms the assumption. A clean source gives no
warning. Before the store appears, `Ledger.totals` refuses a conversion whose rows or keys do not add up.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from replaystore._messages import counted
from replaystore.formats.ledger import Ledger

KINDS = ("found", "assumed", "left_out", "warnings")
_MOST = 100  # notes of one kind, which a source with other names in every episode would multiply


class _Note(NamedTuple):
    kind: str
    text: str
    advice: str
    is_warning: bool


class ConversionLog:
    """Sentences for the user. One that is said again is kept once, and its counts add up.

    >>> notes = ConversionLog()
    >>> notes.left_out("Empty runs", episodes=1); notes.left_out("Empty runs", episodes=2)
    >>> notes.left_out("The videos, as asked", quiet=True)
    >>> notes.to_json()["left_out"], notes.to_json()["warnings"]
    (['Empty runs (3 episodes).', 'The videos, as asked.'], ['Left out: Empty runs (3 episodes).'])
    """

    def __init__(self) -> None:
        self._said: dict[_Note, Counter[str]] = {}
        self.ledger = Ledger()
        self.column_names: dict[str, list[str]] = {}
        self.lengths: Counter[int] = Counter()  # how many episodes have each length
        self.assumed_terminated: Counter[int] = Counter()  # likewise, of those that are only assumed to be terminated
        self.assumed_truncated: Counter[int] = Counter()  # and of those with rewards that are assumed to be truncated
        self.file_ids: list[tuple[Any, Any]] = []  # each file's first episode id, and its last if that has no end
        self.unsplit = False  # whether the source left the split of any episode open

    def read(self, *, rows: int | None = None, keys: Iterable[str] = ()) -> None:
        """The source holds these rows and keys, in addition to those of earlier calls."""
        self.ledger.merge(Ledger(rows_declared=None if rows is None else int(rows), keys_read=set(keys)))

    def used(self, keys: Iterable[str]) -> None:
        """These keys are stored in another form."""
        self.ledger.keys_used.update(keys)

    def found(self, text: str, advice: str = "", **counts: int) -> None:
        self._say(_Note("found", text, advice, False), counts)

    def assumed(self, text: str, advice: str = "", *, quiet: bool = False, **counts: int) -> None:
        """A guess about what the data means. It is a warning unless `quiet`."""
        self._say(_Note("assumed", text, advice, not quiet), counts)

    def left_out(
        self, text: str, advice: str = "", *, keys: Iterable[str] = (), quiet: bool = False, **counts: int
    ) -> None:
        """Data that is not stored. It is a warning unless `quiet`. `keys`, and whole `rows`, go into the totals."""
        self.ledger.keys_left_out.update(keys)
        self.ledger.rows_left_out += int(counts.get("rows", 0))
        self._say(_Note("left_out", text, advice, not quiet), counts)

    def warn(self, text: str, advice: str = "", **counts: int) -> None:
        """The data contradicts what was assumed, or itself."""
        self._say(_Note("warnings", text, advice, True), counts)

    def warn_of_blanks(self, field: str, rows: Any) -> None:
        """A field has NaN in these rows, which are in order."""
        text = f"{field} has cells without a number, the first in row {rows[0]:,} of the data. They are NaN"
        self.warn(text, rows=len(rows))

    def merge(self, other: "ConversionLog") -> None:
        for note, counts in other._said.items():
            self._say(note, counts)
        self.ledger.merge(other.ledger)
        self.column_names |= other.column_names
        self.lengths += other.lengths
        self.assumed_terminated += other.assumed_terminated
        self.assumed_truncated += other.assumed_truncated
        self.file_ids += other.file_ids
        self.unsplit |= other.unsplit

    def to_json(self) -> dict[str, Any]:
        """The sentences of each kind. "warnings" repeats those of other kinds that are warnings too."""
        said: dict[str, list[str]] = {kind: [] for kind in KINDS}
        for note, counts in self._said.items():
            amounts = ", ".join(counted(count, unit.removesuffix("s")) for unit, count in counts.items())
            sentence = f"{note.text}{f' ({amounts})' if amounts else ''}. {note.advice}".strip()
            if note.kind != "warnings":
                said[note.kind].append(sentence)
            if note.is_warning:
                said["warnings"].append(as_warning(note.kind, sentence))
        for sentences in said.values():
            if len(sentences) > _MOST:
                sentences[_MOST - 1 :] = [f"And {len(sentences) - _MOST + 1:,} more."]
        return said

    def _say(self, note: _Note, counts: dict[str, int]) -> None:
        self._said.setdefault(note, Counter()).update(counts)


def as_warning(kind: str, sentence: str) -> str:
    """A note as it reads without its heading."""
    return {"assumed": "Assumed: ", "left_out": "Left out: "}.get(kind, "") + sentence


def listed(names: Iterable[object], most: int = 8) -> str:
    """Names from a source, quoted so that they stay text, and cut short.

    >>> listed("abcd", most=2)
    "'a', 'b' and 2 more"
    """
    quoted = [f"{name!r:.80}" for name in names]
    return ", ".join(quoted[:most]) + (f" and {len(quoted) - most:,} more" if len(quoted) > most else "")
