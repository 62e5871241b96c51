"""Optional packages, imported when they are used."""

import importlib
from typing import Any

from replaystore.errors import MissingExtraError


def require(module: str, extra: str) -> Any:
    """Import `module`, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"This needs the package {error.name!r}, which is not installed. "
            f'In a clone of replaystore, run: pip install ".[{extra}]"'
        ) from error
