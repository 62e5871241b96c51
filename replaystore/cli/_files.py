"""Write a command's output file atomically."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and move it to `path` on success. Unlike `storage.store.staged`, this overwrites."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".replaystore-") as folder:
        yield Path(folder, path.name)
        os.replace(Path(folder, path.name), path)
