"""Finds the bags in a folder, and reads the messages of one."""

import itertools
import os
import re
import tempfile
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import zstandard

from replaystore._extras import require
from replaystore.errors import InvalidValueError, NotFoundError, ReplayStoreError
from replaystore.formats.builtin.shared import folders
from replaystore.formats.builtin.shared.probe import Probe
from replaystore.formats.containers import files
from replaystore.formats.containers.bags import mcap, ros1, sqlite
from replaystore.formats.containers.bags.records import ZSTD_START, Channel, Extra, Message, Record
from replaystore.formats.log import ConversionLog, listed
from replaystore.formats.options import ReadOptions
from replaystore.formats.source import naturally
from replaystore.times import SECOND

METADATA = "metadata.yaml"
_CONTAINERS = (ros1, mcap, sqlite)
_ALWAYS_DECOMPRESSED_BYTES = 1 << 30
_MAX_COMPRESSION_RATIO = 1000
_ENDINGS = (".bag", ".bag.active", ".mcap", ".db3", ".mcap.zstd", ".db3.zstd")
_OTHER_DATA = tuple(suffix for kind in ("hdf5", "npz", "parquet", "csv") for suffix in folders.SUFFIXES[kind])
_MAX_FOLDERS = 2000  # that detection looks at
_MAX_METADATA_BYTES = 16 << 20
_SPLIT_NAME = re.compile(r"(.*?)_?(?:\d{4}(?:-\d\d){5})?_(\d+)\.bag(?:\.active)?")  # each file may have its own date
_MAX_SPLIT_GAP = SECOND // 4  # between two files of one recording


@dataclass
class Bag:
    """One recording. `declared` is how many messages its metadata.yaml counts."""

    name: str
    paths: list[Path]
    declared: int | None = None


@dataclass
class Contents:
    """What a bag turned out to hold."""

    types: dict[str, str] = field(default_factory=dict)  # by topic
    counts: Counter[str] = field(default_factory=Counter)
    records: dict[str, dict[Hashable, dict[str, str]]] = field(default_factory=dict)  # of metadata, without repeats

    def metadata(self) -> dict[str, Any]:
        """Each MCAP metadata record under its name. Different records of one name make a list."""
        by_name = {name: list(some.values()) for name, some in self.records.items()}
        return {name: some if len(some) > 1 else some[0] for name, some in by_name.items()}


def detect(probe: Probe) -> bool:
    """A bag's file, a ROS 2 bag's folder, or a folder that holds bags and no arrays or tables."""
    if not probe.path.is_dir():
        is_compressed = probe.start.startswith(ZSTD_START) and _is_bag_file(probe.path.name)
        return is_compressed or any(probe.start.startswith(container.START) for container in _CONTAINERS)
    has_bags = False
    for _, names in itertools.islice(_walk(probe.path), _MAX_FOLDERS):
        has_own = any(map(_is_bag_file, names))
        if not (has_own and METADATA in names) and any(name.lower().endswith(_OTHER_DATA) for name in names):
            return False
        has_bags |= has_own
    return has_bags


def find_bags(path: Path, options: ReadOptions, log: ConversionLog) -> list[Bag]:
    if not path.is_dir():
        return [Bag(path.name, [path])]
    bags = []
    for folder, names in _walk(path):
        if links := [entry.name for entry in folder.iterdir() if entry.is_symlink() and entry.is_dir()]:
            log.left_out(f"The links to folders {listed(sorted(links))}", "Convert a copy made with: cp -rL")
        paths = [files.path_inside(folder, name) for name in names if _is_bag_file(name)]
        name = path.name if folder == path else folder.relative_to(path).as_posix()
        if paths and METADATA in names and (bag := _described_bag(name, folder, options, log)):
            bags.append(bag)
            if unlisted := [other.name for other in paths if other not in bag.paths]:
                log.left_out(f"{listed(unlisted)}, which {METADATA} does not list", "Convert those separately.")
        elif paths and all(re.fullmatch(rf"{re.escape(folder.name)}_\d+\.(db3|mcap).*", one.name) for one in paths):
            bags.append(Bag(name, paths))
            if len(paths) > 1:
                text = f"The files in {name!r:.80} are one bag, as their names suggest, though it has no {METADATA}"
                log.assumed(text, "If each is an episode, give the folder another name.")
        else:
            for run in _recordings(paths):
                bags.append(Bag(run[0].relative_to(path).as_posix(), run))
                if len(run) > 1:
                    text = "Numbered .bag files that follow each other without a pause are one bag, as --split writes"
                    log.assumed(text, "If each is an episode, put each in a folder of its own.", files=len(run))
    if not bags:
        raise NotFoundError(f"{path} holds no file that ends in .bag, .db3 or .mcap.")
    return sorted(bags, key=lambda bag: naturally(bag.name))


def messages(bag: Bag, contents: Contents, options: ReadOptions, log: ConversionLog) -> Iterator[Message]:
    """The messages in the order of the files. `contents` is complete when they have ended."""
    for path in bag.paths:
        for record in _records(path, path, options, log):
            if isinstance(record, Message):
                contents.counts[record.channel.topic] += 1
                yield record
            elif isinstance(record, Channel):
                contents.types[record.topic] = record.type or record.encoding
            elif isinstance(record, Extra) and record.values is not None:
                contents.records.setdefault(record.name, {})[frozenset(record.values.items())] = record.values
            else:
                log.left_out(f"The attached file {record.name!r:.80}")
    if bag.declared not in (None, found := contents.counts.total()):
        log.warn(f"The {METADATA} of {bag.name!r:.80} counts {bag.declared:,} messages, but its files have {found:,}")


def _decompress(path: Path, target: Path) -> None:
    limit = max(_ALWAYS_DECOMPRESSED_BYTES, _MAX_COMPRESSION_RATIO * path.stat().st_size)
    with zstandard.open(path, "rb") as compressed, target.open("wb") as plain:
        while block := compressed.read(1 << 20):
            if plain.tell() + len(block) > limit:
                raise InvalidValueError(
                    f"{path} expands to over {_MAX_COMPRESSION_RATIO:,} times its size, and could fill the disk. "
                    "If you trust it, decompress it with `zstd -d`, and convert that file."
                )
            plain.write(block)


def _records(path: Path, source: Path, options: ReadOptions, log: ConversionLog) -> Iterator[Record]:
    """`path` is `source`, or a decompressed copy of it."""
    with files.reading(source):
        start = Probe(path).start
        if start.startswith(ZSTD_START) and path == source:
            with tempfile.TemporaryDirectory() as folder:
                copy = Path(folder, "bag")
                _decompress(path, copy)
                yield from _records(copy, source, options, log)
            return
        container = next((one for one in _CONTAINERS if start.startswith(one.START)), None)
        if container is None and start:
            raise files.damaged_error(source, "it does not start as a ROS bag or an MCAP file does")
        is_cut = container is None or container.is_cut(path)
        if is_cut and not options.partial:
            raise InvalidValueError(
                f"{source} is cut short, as by a crash of the recorder. Convert what it has with --partial."
            )
        count = 0
        try:
            for record in container.records(path) if container else ():
                count += isinstance(record, Message)
                yield record
        except Exception as error:  # what a cut raises depends on where it is
            if not is_cut or isinstance(error, ReplayStoreError | MemoryError) or getattr(error, "errno", None):
                raise
        if is_cut:
            log.left_out(f"The end of {source.name!r:.80}, which is cut short after {count:,} messages", quiet=True)


def _described_bag(name: str, folder: Path, options: ReadOptions, log: ConversionLog) -> Bag | None:
    """The bag that a folder's metadata.yaml describes, unless that is some other file of this name."""
    path = files.path_inside(folder, METADATA)
    with files.reading(path):
        with path.open("rb") as file:
            text = file.read(_MAX_METADATA_BYTES)
        if b"rosbag2_bagfile_information" not in text:
            return None
        about = require("ruamel.yaml", "ros").YAML(typ="safe").load(text)["rosbag2_bagfile_information"]
        names = [re.split(r"[/\\]", entry)[-1] for entry in about["relative_file_paths"]]  # some have a folder in front
        paths = [files.path_inside(folder, name) for name in dict.fromkeys(names)]
        missing = [path.name for path in paths if not path.is_file()]
        files.allow_missing(folder, missing, options, log, bags=1)
        return Bag(name, [path for path in paths if path.is_file()], None if missing else int(about["message_count"]))


def _recordings(paths: list[Path]) -> list[list[Path]]:
    """The files of each recording. ROS 1 keeps no list of those that it split one into."""
    runs: list[list[Path]] = []
    for path in paths:
        if runs and _continues(runs[-1][-1], path):
            runs[-1].append(path)
        else:
            runs.append([path])
    return runs


def _continues(earlier: Path, later: Path) -> bool:
    """Names are not enough, since episodes are numbered in the same way."""
    one = _SPLIT_NAME.fullmatch(earlier.name)
    other = _SPLIT_NAME.fullmatch(later.name)
    if not one or not other or (one[1], int(one[2]) + 1) != (other[1], int(other[2])):
        return False
    try:
        start, end = ros1.span(earlier)
        next_start, _ = ros1.span(later)
    except Exception:  # an empty or damaged file, which is reported when it is read
        return False
    return abs(next_start - end) <= _MAX_SPLIT_GAP and next_start > (start + end) // 2


def _walk(top: Path) -> Iterator[tuple[Path, list[str]]]:
    for folder, subfolders, names in os.walk(top):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        yield Path(folder), sorted((name for name in names if not name.startswith(".")), key=naturally)


def _is_bag_file(name: str) -> bool:
    return name.lower().endswith(_ENDINGS)
