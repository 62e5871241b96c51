"""Safe access to untrusted files: paths stay inside the dataset's folder, sizes are limited, errors name the file."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from numpy.typing import DTypeLike

from replaystore._messages import counted
from replaystore._progress import printable
from replaystore.errors import AccessDeniedError, InvalidValueError, NotFoundError, ReplayStoreError
from replaystore.formats.containers.lazy import LazyArray, row_bytes
from replaystore.formats.log import ConversionLog, listed
from replaystore.formats.options import ReadOptions

MAX_BYTES = 1 << 30  # of anything that must be in memory at once: a row, a chunk, a record
_MAX_JSON_BYTES = 1 << 28
_LFS_POINTER_START = b"version https://git-lfs"


@contextmanager
def reading(path: Path | str) -> Iterator[None]:
    """Turn any exception that a library raises for a malformed file into an error that names the file."""
    try:
        yield
    except (ReplayStoreError, Warning, MemoryError):
        raise
    except FileNotFoundError as error:
        raise NotFoundError(f"{error.filename or path} is missing. Download or copy the source again.") from error
    except PermissionError as error:
        raise AccessDeniedError(f"There is no permission to read {error.filename or path}.") from error
    except Exception as error:  # libraries have their own types, and bad metadata can cause any built-in type
        cause = str(error.args[0] if isinstance(error, KeyError) and error.args else error) or type(error).__name__
        cause = f"it has no {cause!r}" if isinstance(error, KeyError) and " " not in cause else " ".join(cause.split())
        raise damaged_error(path, printable(cause[:300])) from error


def damaged_error(path: Path | str, cause: str) -> InvalidValueError:
    return InvalidValueError(
        f"{path} is cut short, damaged or not laid out as expected: {cause.rstrip('.')}. Download or copy it again."
    )


def on_demand(path: Path | str, shape: Sequence[int], dtype: DTypeLike, read: Callable[[int, int], Any]) -> LazyArray:
    """A lazy array in the file `path`, whose read errors name that file."""

    def guarded(start: int, stop: int) -> Any:
        with reading(path):
            return array[start:stop]

    array = LazyArray(shape, dtype, read)
    check_size(path, "a row", row_bytes(array))
    return LazyArray(shape, dtype, guarded)


def check_size(path: Path | str, what: str, size: int) -> None:
    if size > MAX_BYTES:
        raise InvalidValueError(f"{path} declares {what} of {size:,} bytes, and the limit is {MAX_BYTES:,}.")


def path_inside(folder: Path, name: str | Path) -> Path:
    """Return `folder / name`, which need not exist. Raise if "..", an absolute path or a link leads out of `folder`."""
    path = folder / name
    if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder)):
        raise InvalidValueError(
            f"{str(name)!r} leads out of {folder}, and a dataset may only name its own files. If it is a link that you "
            "trust, as in a download cache, convert a copy made with: cp -rL"
        )
    if path.is_file():
        refuse_pointer(path)
    elif path.exists() and not path.is_dir():
        raise InvalidValueError(f"{path} is neither a file nor a folder.")
    return path


def refuse_pointer(path: Path) -> None:
    if path.stat().st_size < 1024 and path.read_bytes().startswith(_LFS_POINTER_START):
        raise InvalidValueError(f"{path} is a Git LFS pointer, not the data. Fetch that with: git lfs pull")


def read_json(folder: Path, name: str, lines: bool = False) -> Any:
    with reading(folder / name):
        path = path_inside(folder, name)
        if path.stat().st_size > _MAX_JSON_BYTES:
            raise InvalidValueError(f"{path} is over {_MAX_JSON_BYTES >> 20} MiB, the limit for JSON.")
        text = path.read_bytes()
        return [json.loads(line) for line in text.splitlines() if line.strip()] if lines else json.loads(text)


def allow_missing(path: Path, missing: Sequence[object], options: ReadOptions, log: ConversionLog, **lost: int) -> None:
    """Raise if files are `missing`. With --partial, log what needs them as left out, such as `episodes=2, rows=90`."""
    if missing and not options.partial:
        amounts = ", ".join(counted(count, unit.removesuffix("s")) for unit, count in lost.items())
        raise NotFoundError(
            f"{path} is incomplete: it lacks {listed(missing, 2)}, needed for {amounts}. "
            "Finish the download, or convert what is there with --partial."
        )
    if missing:
        log.left_out(f"What needs the missing {listed(missing, 2)}", "", keys=(), quiet=True, **lost)
