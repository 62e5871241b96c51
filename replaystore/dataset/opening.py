"""The functions that open a writer: `create`, `append`, `reopen` and `staged_writer`."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from replaystore import _arguments as check
from replaystore._interrupts import contextmanager
from replaystore._nesting import expand
from replaystore.dataset.dataset import open as open_dataset
from replaystore.dataset.takes import warn_of_abandoned_takes
from replaystore.dataset.writer import Writer
from replaystore.errors import InvalidValueError
from replaystore.schema import is_encoded
from replaystore.storage.format.lossy import Jpeg, Video
from replaystore.storage.format.options import StoreOptions
from replaystore.storage.format.root import Root
from replaystore.storage.sources.folder import Folder
from replaystore.storage.sources.locations import Location, writable_path
from replaystore.storage.sources.temporary import temporary_folder
from replaystore.storage.store import Store, staged
from replaystore.views.view import checked_attrs


def create(
    path: Location | None,
    *,
    val_fraction: float = 0.1,
    split_seed: int = 0,
    keep_episodes: int | None = None,
    keep_steps: int | None = None,
    state_fields: Iterable[str] = (),
    dtypes: Mapping[str, Any] | None = None,
    compression: str | Video | Jpeg | Mapping[str, Any] | None = "auto",
    attrs: Mapping[str, Any] | None = None,
    sync: bool = True,
) -> Writer:
    """Create a new store. With `path=None` it is temporary: unsynced, and removed when unused.

    A temporary store whose process was killed is removed by the next one that is made on that machine.

    Args:
        val_fraction, split_seed: decide each episode's split from its id.
        keep_episodes, keep_steps: make a ring buffer, which evicts its oldest episodes when it holds more than this.
        state_fields: fields that describe states, where their row count cannot tell.
        dtypes: by field or group, instead of the first episode's. Floats are rounded only to these.
        compression: "raw", "zstd", "png", or "auto" for zstd on images alone, which are all lossless; `rs.Video()` or
            `rs.Jpeg()`, which are lossy; or a dict of these by field or group. For a group or for the whole store,
            the lossy ones apply only to RGB images.
        attrs: a JSON object that describes the dataset.
        sync: whether commits wait for the disk. Without it they survive a killed process, but not a power cut.
    """
    options: dict[str, Any] = {"val_fraction": val_fraction, "split_seed": split_seed}
    options |= {"compression": compression, "dtypes": dtypes}
    options |= {"keep_episodes": keep_episodes, "keep_steps": keep_steps, "state_fields": state_fields}
    root = Root(StoreOptions.checked(options), checked_attrs(attrs))
    durable = check.flag("sync", sync) and path is not None
    folder = temporary_folder() if path is None else Folder(writable_path(path))
    return Writer(Store(folder, durable, root, exist_ok=False), {})


def append(path: Location, *, sync: bool = True, **create_options: Any) -> Writer:
    """Open a store for writing, or `create` it if there is none. Options that contradict the store are refused."""
    attrs = checked_attrs(create_options.pop("attrs", None))
    options = StoreOptions.checked(create_options)
    store = Store(Folder(writable_path(path)), check.flag("sync", sync), Root(options, attrs), exist_ok=True)
    root = store.root
    conflicts = {name: getattr(root.options, name) for name in create_options if not _agrees(root, options, name)}
    conflicts |= {f"attrs[{key!r}]": root.attrs[key] for key in attrs if root.attrs.get(key, attrs[key]) != attrs[key]}
    if conflicts:
        name, value = next(iter(conflicts.items()))
        otherwise = "or make a new store"
        if name in ("keep_episodes", "keep_steps") and root.options.is_ring:
            otherwise = f"or give {name}={value}. Only writer.set_capacity changes a ring buffer's capacity"
        raise InvalidValueError(
            f"The {name} given contradicts {store.folder.location}, which has {name}={value!r:.200}. "
            f"Leave it out, {otherwise}."
        )
    writer = Writer(store, options.dtypes)
    writer.dataset()  # refuses a damaged store before anything is added to it
    store.tidy()
    if attrs:
        writer.update_attrs(attrs)
    warn_of_abandoned_takes(store.folder.location, store.root)
    return writer


def reopen(path: Location) -> Writer:
    """`append` for a store that must exist, with no warning about its takes."""
    folder = Folder(writable_path(path))
    open_dataset(path)  # refuses a missing or damaged store
    store = Store(folder, True, Root(StoreOptions(), {}), exist_ok=True)
    store.tidy()
    return Writer(store, {})


def _agrees(root: Root, given: StoreOptions, name: str) -> bool:
    """Whether the option `name` equals the store's, or correctly describes the store's existing fields."""
    fields = root.fields
    if getattr(given, name) == getattr(root.options, name):
        return True
    if fields and name == "dtypes":
        return all(given.declared_dtype(path) == fields[path].dtype.name for path in expand(given.dtypes, fields))
    if fields and name == "state_fields":
        return all(fields[path].kind == "state" for path in expand(given.state_fields, fields))
    if fields and name == "compression":
        return all(
            given.compression_of(f.name, f.shape, f.dtype, f.compression if is_encoded(f) else None) == f.compression
            and given.lossy_settings(f) == root.options.lossy_settings(f)
            for f in fields.values()
        )
    return False


@contextmanager
def staged_writer(path: Location, **create_options: Any) -> Iterator[Writer]:
    """A writer on a new store. The store appears at `path`, synced, only if the block ends without an error."""
    create_options["sync"] = False  # `staged` syncs everything at the end
    with staged(writable_path(path)) as scratch, create(scratch, **create_options) as writer:
        yield writer
