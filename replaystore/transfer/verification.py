"""Checking a store against all its checksums."""

from dataclasses import asdict, dataclass, field
from typing import Any

from replaystore.errors import StaleSnapshotError
from replaystore.stats import Stats
from replaystore.storage.format.damage import DamagedFileError
from replaystore.storage.integrity.scan import IntegrityScan, start_scan
from replaystore.storage.sources.base import ByteSource
from replaystore.storage.sources.locations import Location, open_uncached, read_root


@dataclass(frozen=True, repr=False)
class Verification:
    """What `verify` found. It is true if the store is undamaged.

    Attributes:
        location: the store.
        damaged_files: what is wrong with each damaged file, by its path in the store.
        sound_episodes: how many episodes match all their checksums, and so can be rescued.
        damaged_episodes: the ids of the episodes that do not match. Deleted episodes are not listed.
        unnamed_episodes: how many more episodes are lost, whose ids cannot be read either.
        lost_deletions: how many deletions cannot be read. Up to that many sound episodes may be deleted ones.
        damaged_statistics: the names of the saved statistics that cannot be read.
        lost_amendments: how many updates or trims cannot be read, nor traced to an episode. Up to that many sound
            episodes may be as they were before one.
    """

    location: str
    damaged_files: dict[str, str]
    sound_episodes: int = 0
    damaged_episodes: list[int] = field(default_factory=list)
    unnamed_episodes: int = 0
    lost_deletions: int = 0
    damaged_statistics: list[str] = field(default_factory=list)
    lost_amendments: int = 0

    @property
    def ok(self) -> bool:
        lost = self.unnamed_episodes or self.lost_deletions or self.lost_amendments
        return not (self.damaged_files or self.damaged_episodes or lost)

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        """The attributes and `ok`, as JSON values."""
        return {"ok": self.ok, **asdict(self)}

    def __repr__(self) -> str:
        lost = len(self.damaged_episodes) + self.unnamed_episodes
        found = "ok" if self.ok else f"damaged files: {len(self.damaged_files):,}, damaged episodes: {lost:,}"
        return f"<Verification of {self.location!r}: {found}, sound episodes: {self.sound_episodes:,}>"


def verification_of(scan: IntegrityScan) -> Verification:
    return Verification(
        scan.source.location,
        dict(sorted(scan.faults.items())),
        scan.sound,
        sorted(scan.damaged),
        scan.unnamed,
        scan.lost_deletions,
        scan.lost_statistics,
        scan.lost_amendments,
    )


def verify(path_or_url: Location) -> Verification:
    """Read a whole store, also one that `open` refuses, and compare it with its checksums. Nothing is changed.

    Damage is reported, not raised. Leftovers of an unfinished commit are not damage. Writers may keep writing, unless
    a ring buffer frees rows before they are checked. A URL is read from the server, never from the cache.

    Bytes of no committed row, such as the padding of a last chunk, are not checked, and video and pictures are not
    decoded. A damaged `zarr.json` of one array or of `_cache` costs no episode, and the next writer replaces it.
    """
    with open_uncached(path_or_url) as source:
        try:
            scan = start_scan(source, Stats.from_dict)
            for _ in scan.sound_episodes():
                pass
        except DamagedFileError as error:  # the root is damaged, and there is no copy to read instead
            return Verification(source.location, {error.key: error.fault})
        except StaleSnapshotError as error:
            raise _changed_error(source) from error
        refuse_changed_store(scan)
        return verification_of(scan)


def refuse_changed_store(scan: IntegrityScan) -> None:
    """Raise if files may be missing only because a ring buffer freed them, or because the store was replaced."""
    source = scan.source
    if source.live and scan.faults:
        source.confirm(scan.root.id)
        if read_root(source).first != scan.root.first:
            raise _changed_error(source)


def _changed_error(source: ByteSource) -> StaleSnapshotError:
    return StaleSnapshotError(
        f"{source.location} evicted episodes or was replaced while it was checked. Pause its writers, and try again."
    )
