"""The SQLite files of ROS 2 bags. Nothing is written to them or beside them."""

import os
import shutil
import sqlite3
import struct
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from replaystore.errors import InvalidValueError
from replaystore.formats.containers import files
from replaystore.formats.containers.bags.records import Channel, Message, Record

START = b"SQLite format 3\x00"


def is_cut(path: Path) -> bool:
    page_size, pages = _pages(path)
    return path.stat().st_size < page_size * pages or bool(_journals(path))


def records(path: Path) -> Iterator[Record]:
    if not is_cut(path):
        yield from _records(path, f"{path.absolute().as_uri()}?mode=ro&immutable=1")
        return
    with tempfile.TemporaryDirectory() as folder:  # SQLite must write to apply a journal
        for source in (path, *_journals(path)):
            shutil.copyfile(source, Path(folder, source.name))
        copy = Path(folder, path.name)
        size = copy.stat().st_size
        os.truncate(copy, size - size % _pages(path)[0])  # or SQLite would fill the last page with zeros
        yield from _records(path, copy.absolute().as_uri())


def _records(path: Path, uri: str) -> Iterator[Record]:
    with closing(sqlite3.connect(uri, uri=True)) as database:
        database.execute("PRAGMA trusted_schema = OFF")
        database.execute("PRAGMA writable_schema = ON")  # lets it open a file that is shorter than its header says
        entries = database.execute("SELECT type, name FROM sqlite_master").fetchall()
        tables = {name for kind, name in entries if kind == "table"}
        if not tables >= {"topics", "messages"} or any(kind == "view" for kind, _ in entries):  # a view is a program
            raise InvalidValueError(f"{path} is an SQLite file, but not a ROS 2 bag. Export its rows as CSV.")
        definitions = {}
        if "message_definitions" in tables:
            query = "SELECT topic_type, encoding, encoded_message_definition FROM message_definitions"
            definitions = {name: (language, text) for name, language, text in database.execute(query)}
        channels = {}
        for key, topic, name, encoding in database.execute("SELECT id, name, type, serialization_format FROM topics"):
            channels[key] = Channel(topic, name, encoding, *definitions.get(name, ("", "")))
        yield from channels.values()
        for key, received, data in database.execute("SELECT topic_id, timestamp, data FROM messages ORDER BY id"):
            yield Message(channels[key], received, data)


def _pages(path: Path) -> tuple[int, int]:
    """The size of a page and their number, as the header states them."""
    with path.open("rb") as file:
        size, count = struct.unpack(">16xH10xI", file.read(32))
    return 1 << 16 if size == 1 else size, count


def _journals(path: Path) -> list[Path]:
    """The files with changes that a recorder did not finish."""
    paths = [files.path_inside(path.parent, path.name + ending) for ending in ("-wal", "-journal")]
    return [journal for journal in paths if journal.is_file() and journal.stat().st_size]
