"""Other people's formats, in and out.

`containers` open files as named arrays, `readers` say what a format's names mean, and `episodes` cuts the rows of any
of them into episodes. `exports` go the other way.
"""

from replaystore.formats.conversion import convert
from replaystore.formats.exports import export

__all__ = ["convert", "export"]
