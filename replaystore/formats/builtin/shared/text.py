"""Text fields, for the writers of formats that must declare a text's length or end it with a zero byte."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from replaystore.dataset import Dataset
from replaystore.errors import InvalidValueError
from replaystore.formats.builtin.shared.writing import export_episodes
from replaystore.formats.containers.lazy import ArrayLike, LazyArray
from replaystore.formats.log import ConversionLog
from replaystore.schema import is_text


@dataclass
class TextRange:
    """What the texts of one field have in them."""

    max_length: int = 1
    characters: set[str] = field(default_factory=set)


def survey_text(data: Dataset) -> dict[str, TextRange]:
    """Read the text fields once. Refuses the character NUL, at which HDF5 and NumPy would cut a text."""
    found = {path: TextRange() for path, known in data.fields.items() if is_text(known)}
    for episode in export_episodes(data, ConversionLog(), list(found)) if found else ():
        for path, seen in found.items():
            for text in set(episode.fields[path][:]):
                seen.max_length = max(seen.max_length, len(text))
                seen.characters.update(text)
            if "\0" in seen.characters:
                raise InvalidValueError(
                    f"This format cannot hold the character NUL, which {path!r} has in episode {episode.id}. "
                    "Export to parquet."
                )
    return found


def with_fixed_width(data: Dataset, episodes: Iterable[Mapping[str, ArrayLike]]) -> Iterator[dict[str, ArrayLike]]:
    """The episodes, with text as NumPy strings as wide as the longest. Objects would have to be pickled."""
    width = max((seen.max_length for seen in survey_text(data).values()), default=1)

    def widened(rows: ArrayLike) -> ArrayLike:
        return LazyArray(rows.shape, f"<U{width}", lambda start, stop: rows[start:stop])

    for arrays in episodes:
        yield {key: widened(rows) if rows.dtype == object else rows for key, rows in arrays.items()}
