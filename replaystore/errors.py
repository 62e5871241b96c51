"""Every refusal is a `ReplayStoreError`, and also the built-in that a Python user would catch."""


class ReplayStoreError(Exception):
    """Base of everything that replaystore raises on purpose."""


class InvalidValueError(ReplayStoreError, ValueError):
    """An argument or an input has a value that cannot be used."""


class InvalidTypeError(InvalidValueError, TypeError):
    """An argument or an input is of the wrong type."""


class UnknownNameError(InvalidValueError, KeyError):
    """There is no field, split, episode id or saved statistic of that name."""

    __str__ = Exception.__str__  # KeyError would print the message in quotes


class OutOfRangeError(InvalidValueError, IndexError):
    """A position lies outside the episodes or items."""


class NotFoundError(ReplayStoreError, FileNotFoundError):
    """Nothing is at the path or URL."""


class AlreadyExistsError(ReplayStoreError, FileExistsError):
    """The path already holds something."""


class StorageError(ReplayStoreError, OSError):
    """The disk or the network failed."""


class AccessDeniedError(StorageError, PermissionError):
    """The file system or the server refused access."""


class DamagedStoreError(StorageError, ValueError):
    """A store's files are missing, cut short or contradict each other."""


class StaleSnapshotError(StorageError):
    """The store has moved on, and no longer holds what this snapshot asks for."""


class MissingExtraError(ReplayStoreError, ImportError):
    """An optional package is not installed."""
