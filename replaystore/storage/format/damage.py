"""The error that names a damaged file of a store."""

from replaystore.errors import DamagedStoreError

_ADVICE = "`replaystore verify` lists the damage, and `replaystore copy --skip-damaged` rescues the other episodes."


class DamagedFileError(DamagedStoreError):
    """One file of a store is missing or wrong."""

    key = ""
    fault = ""  # what is wrong with the file, as the rest of a sentence that starts with `key`


def damaged_file(location: str, key: str, fault: str, advice: str = _ADVICE) -> DamagedFileError:
    path = f"{location}/{key}" if key else location
    error = DamagedFileError(f"{path} {fault}. {advice}")
    error.key, error.fault = key, fault
    return error
