"""Reads the chosen topics of each bag, and accounts for all its messages."""

import difflib
import fnmatch
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from replaystore._messages import counted
from replaystore._nesting import is_under
from replaystore.errors import InvalidTypeError, InvalidValueError, UnknownNameError
from replaystore.formats.builtin.ros import bags, clocks
from replaystore.formats.builtin.ros.bags import Bag, Contents
from replaystore.formats.builtin.ros.members import member_paths
from replaystore.formats.builtin.ros.survey import no_columns_error
from replaystore.formats.builtin.ros.ticks import Ticks
from replaystore.formats.builtin.ros.tracks import Track, explaining
from replaystore.formats.containers.bags.decoding import decoder
from replaystore.formats.json_values import with_label
from replaystore.formats.log import ConversionLog, listed
from replaystore.formats.options import ReadOptions
from replaystore.formats.segmenting.columns import drop_options
from replaystore.formats.segmenting.meaning import FLAGS, keys_of
from replaystore.formats.segmenting.names import as_list
from replaystore.formats.source import SourceDataset, SourceRows, with_progress
from replaystore.times import TIME_FIELD_ATTRIBUTE


def read(path: Path, options: ReadOptions, log: ConversionLog) -> SourceDataset:
    if options.time not in (None, *clocks.CHOICES):
        raise InvalidValueError(f"A bag's time is 'stamp' or 'received', not {options.time!r:.80}.")
    if any(is_under(target, "time") for target in options.columns):
        raise InvalidValueError("A bag's field 'time' is always the time of its rows. Give --column another name.")
    found = bags.find_bags(path, options, log)
    if not any(is_under(target, "observations") for target in _wanted(options)):
        raise no_columns_error(found, options)
    if len(found) > 1:
        log.found(f"{counted(len(found), 'bag')}, taken in the order of their names")
    return SourceDataset([partial(_read_bags, found)], attrs={TIME_FIELD_ATTRIBUTE: "time"}, state_fields=["time"])


def _wanted(options: ReadOptions) -> dict[str, str | list[str]]:
    """Each field's key, or the keys to put side by side."""
    wanted: dict[str, str | list[str]] = {}
    for target, keys in options.columns.items():
        if isinstance(keys, str) and "," in keys:
            keys = [key.strip() for key in keys.split(",")]
        if keys and not (isinstance(keys, Sequence) and all(isinstance(key, str) for key in keys)):
            raise InvalidTypeError(f"columns[{target!r}] must be topics or their members, not {keys!r:.80}.")
        if keys:
            wanted[target] = keys if isinstance(keys, str) else list(keys)
    return wanted


def _read_bags(found: Sequence[Bag], options: ReadOptions, log: ConversionLog) -> Iterator[SourceRows]:
    """All bags are one part, since the first decides the order of the joints."""
    order = _NameOrder()
    for bag in with_progress(found):
        yield from _read_bag(bag, order, len(found) == 1, options, log)


def _read_bag(
    bag: Bag, order: "_NameOrder", is_alone: bool, options: ReadOptions, log: ConversionLog
) -> Iterator[SourceRows]:
    wanted = _wanted(options)
    keys = list(dict.fromkeys(key for some in wanted.values() for key in as_list(some)))
    contents = Contents()
    tracks, samples = _read_tracks(bag, keys, contents, options, log)
    log.read(keys=contents.types.keys() - samples.keys(), rows=contents.counts.total())  # the rest count by member
    if lacking := [key for key in keys if key not in tracks or not tracks[key].series]:
        if is_alone or not options.partial:
            raise _lacking_error(lacking[0], bag, is_alone, contents, samples)
        text = f"The bag {bag.name!r:.80}, which has no value of {listed(lacking)}"
        log.left_out(text, keys=contents.types, rows=contents.counts.total())
        return
    chosen = [tracks[key] for key in keys]
    for track in chosen:
        _report(track, options, log)
    clocks.choose(chosen, options.time, log)
    ticks = Ticks(chosen, bag.name, options, log)
    _account(bag, contents, chosen, ticks, options, log)
    names = {track.key: order.of(track, bag) for track in chosen}
    has_own_ends = options.episode_steps is not None or not wanted.keys().isdisjoint((*FLAGS, "episode"))
    for piece in ticks.pieces:
        arrays = {track.key: ticks.values(track, names[track.key], piece) for track in chosen}
        log.ledger.rows_resampled -= len(piece)
        yield SourceRows(
            arrays | {"time": ticks.time(piece)},
            {"time": "time"},
            others=None,
            ends=None if has_own_ends else [len(piece)],
            sure=True,
            names=_column_names(names, wanted),
            metadata=with_label(contents.metadata(), "file", bag.name),
            is_timed=True,
            resumed=piece is not ticks.pieces[0],
        )


def _read_tracks(
    bag: Bag, keys: list[str], contents: Contents, options: ReadOptions, log: ConversionLog
) -> tuple[dict[str, Track], dict[str, Any]]:
    """The track of each key whose topic has messages, and the first message of each such topic."""
    tracks: dict[str, Track] = {}
    by_topic: dict[str, list[Track]] = {}
    samples: dict[str, Any] = {}
    for channel, received, data in bags.messages(bag, contents, options, log):
        topic = channel.topic
        if topic not in by_topic:
            by_topic[topic] = []
            for key in [key for key in keys if _is_in_topic(key, topic)]:
                with explaining(key, bag.name):
                    if key in tracks:
                        raise ValueError(f"it may mean the topics {listed([tracks[key].topic, topic])}")
                    tracks[key] = Track(key, topic, channel.encoding == "json")
                by_topic[topic].append(tracks[key])
        if by_topic[topic]:
            with explaining(topic, bag.name):
                message = decoder(channel)(data)
            samples.setdefault(topic, message)
            for track in by_topic[topic]:
                with explaining(track.key, bag.name):
                    track.add(message, contents.counts[topic] - 1, received)
    return tracks, samples


def _is_in_topic(key: str, topic: str) -> bool:
    return key == topic or key.startswith((f"{topic}.", f"{topic}["))


def _lacking_error(key: str, bag: Bag, is_alone: bool, contents: Contents, samples: dict[str, Any]) -> Exception:
    topic = next((topic for topic in contents.types if _is_in_topic(key, topic)), None)
    if topic is None:
        close = difflib.get_close_matches(re.split(r"[.\[]", key)[0], list(contents.types), n=1)
        hint = f"Did you mean {close[0]!r:.80}? " if close else ""
        cause = f"It has no such topic. {hint}There are: {listed(sorted(contents.types), 60)}."
    elif topic not in samples:
        cause = "That topic has no messages."
    else:
        paths = listed((topic + path for path in member_paths(samples[topic])), 40)
        cause = f"That member is missing or empty in every message. The first has: {paths}."
    skipping = "" if is_alone else " --partial leaves out such bags."
    return UnknownNameError(f"{bag.name!r:.80} has no value of {key!r:.120}. {cause}{skipping}")


def _report(track: Track, options: ReadOptions, log: ConversionLog) -> None:
    key = f"{track.key!r:.80}"
    if track.first and track.first.is_picture and not options.videos:
        raise InvalidValueError(f"--column asks for the pictures in {key}. Leave out either that or --no-videos.")
    for doubt in sorted(track.member.doubts):
        log.warn(f"{key} {doubt}")
    if track.lacking:
        log.found(f"{key} is missing or empty in some messages, which are passed over", messages=track.lacking)
    if len(track.series) > 1:
        log.found(f"The messages of {key} have different sets of names. Each name takes its own latest value")


def _account(
    bag: Bag, contents: Contents, tracks: list[Track], ticks: Ticks, options: ReadOptions, log: ConversionLog
) -> None:
    """Tell the ledger what became of each topic and message. A message counts as a row."""
    counts = contents.counts
    chosen = dict.fromkeys(track.topic for track in tracks)
    if not ticks.pieces:
        text = f"The bag {bag.name!r:.80}, in which the topics never all have a value"
        log.left_out(text, keys=contents.types, rows=counts.total())
        return
    for topic in chosen:
        used = ticks.count_used(topic, counts[topic])
        log.ledger.rows_resampled += used
        if unused := counts[topic] - used:
            log.left_out(f"The messages of {topic!r:.80} that no row takes", quiet=True, rows=unused)
    if len(ticks.pieces) > 1:
        log.found("Gaps longer than --max-gap cut a bag into several episodes", cuts=len(ticks.pieces) - 1)
    patterns = [name for name, keys in options.columns.items() if not keys]
    others = sorted(contents.types.keys() - chosen.keys())
    empty = [topic for topic in others if not counts[topic]]
    unwanted = [topic for topic in others if counts[topic] and any(fnmatch.fnmatchcase(topic, p) for p in patterns)]
    lost = [topic for topic in others if topic not in empty and topic not in unwanted]
    if empty:
        log.left_out(f"{listed(empty)}, without messages", keys=empty, quiet=True)
    if unwanted:
        total = sum(counts[topic] for topic in unwanted)
        log.left_out(f"{listed(unwanted)}, as asked", keys=unwanted, quiet=True, rows=total)
    if lost:
        flags = drop_options(["/*"] if all(topic.startswith("/") for topic in lost) else lost[:8])
        advice = f"--column NAME=TOPIC keeps a topic, and {flags} leaves out the others without a warning."
        log.left_out(listed(lost), advice, keys=lost, rows=sum(counts[topic] for topic in lost))


class _NameOrder:
    """The order in which a set of names first came. It then holds for every key and bag, so actions match states."""

    def __init__(self) -> None:
        self._by_set: dict[frozenset[str], list[str]] = {}
        self._by_key: dict[str, list[str]] = {}

    def of(self, track: Track, bag: Bag) -> list[str]:
        names = self._by_set.setdefault(frozenset(track.names), track.names)
        if differing := set(names) ^ set(self._by_key.setdefault(track.key, names)):
            raise InvalidValueError(
                f"{track.key!r:.80} has other names in {bag.name!r:.80} than in the bags before it: "
                f"{listed(sorted(differing))}. Choose those that all have, as in /topic.position[a],/topic.position[b]"
            )
        return names


def _column_names(names: dict[str, list[str]], wanted: dict[str, str | list[str]]) -> dict[str, list[str]]:
    """Where keys are put side by side, each name starts with its key, since "x" may come twice."""
    joined = keys_of({target: keys for target, keys in wanted.items() if isinstance(keys, list)})
    return {key: [f"{key}.{name}" for name in some] if key in joined else some for key, some in names.items()}
