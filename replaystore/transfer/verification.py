"""Checking a store against all its checksums."""

from dataclasses import asdict, dataclass, field
from typing import Any

from replaystore.errors import StaleSnapshotError
from replaystore.storage.integrity.scan import IntegrityScan, inspect
from replaystore.storage.sources.base import ByteSource, DamagedFileError
from replaystore.storage.sources.locations import Location, read_root
from replaystore.storage.sources.uncached import open_uncached


@dataclass(frozen=True, repr=False)
class Verification:
    """What `verify` found. It is true if the store is whole.

    Attributes:
        location: the store.
        damaged_files: what is wrong with each, by its path in the store.
        sound_episodes: how many episodes match all their checksums, and so can be rescued.
        damaged_episodes: the ids of those that do not. Deleted episodes are not listed.
        unnamed_episodes: how many more are lost, along with the record of their ids.
        lost_deletions: how many deletions cannot be read. As many of the sound episodes may be deleted ones.
        damaged_statistics: the names of the saved statistics that cannot be read.
    """

    location: str
    damaged_files: dict[str, str]
    sound_episodes: int = 0
    damaged_episodes: list[int] = field(default_factory=list)
    unnamed_episodes: int = 0
    lost_deletions: int = 0
    damaged_statistics: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not (self.damaged_files or self.damaged_episodes or self.unnamed_episodes or self.lost_deletions)

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON."""
        return {"ok": self.ok, **asdict(self)}

    def __repr__(self) -> str:
        lost = len(self.damaged_episodes) + self.unnamed_episodes
        found = "ok" if self.ok else f"damaged files: {len(self.damaged_files):,}, damaged episodes: {lost:,}"
        return f"<Verification of {self.location!r}: {found}, sound episodes: {self.sound_episodes:,}>"


def findings(inspection: IntegrityScan) -> Verification:
    return Verification(
        inspection.source.location,
        dict(sorted(inspection.faults.items())),
        inspection.sound,
        sorted(inspection.damaged),
        inspection.unnamed,
        inspection.lost_deletions,
        inspection.lost_statistics,
    )


def verify(path_or_url: Location) -> Verification:
    """Read a whole store, also one that `open` refuses, and compare it with its checksums. Nothing is changed.

    Damage is reported, not raised. What an unfinished commit left behind is no damage. Writers may go on meanwhile,
    but not so fast that a ring buffer frees rows before they are checked. A URL is read from the server, never
    from the cache.
    """
    with open_uncached(path_or_url) as source:
        return _verify(source)


def _verify(source: ByteSource) -> Verification:
    try:
        inspection = inspect(source)
        for _ in inspection.sound_episodes():
            pass
    except DamagedFileError as error:  # the root, with no stand-in
        return Verification(source.location, {error.key: error.fault})
    except StaleSnapshotError as error:
        raise _moved_on(source) from error
    confirm_findings(inspection)
    return findings(inspection)


def confirm_findings(inspection: IntegrityScan) -> None:
    """Files that a ring buffer freed meanwhile, or that went with a replaced store, must not pass for damage."""
    source = inspection.source
    if source.live and inspection.faults:
        source.confirm(inspection.root.id)
        if read_root(source).first != inspection.root.first:
            raise _moved_on(source)


def _moved_on(source: ByteSource) -> StaleSnapshotError:
    return StaleSnapshotError(
        f"{source.location} let episodes go, or was replaced, while it was checked. Pause its writers, and try again."
    )
