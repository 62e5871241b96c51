"""`convert` makes a store from a dataset in another format, and `export` does the reverse.

`containers` opens files as named arrays, `builtin` says what each format's names mean, and `segmenting` cuts the rows
into episodes.
"""

from replaystore.formats.conversion import convert
from replaystore.formats.exporting import export

__all__ = ["convert", "export"]
