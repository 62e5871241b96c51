"""What a format's `detect` can ask about a file or folder."""

import zipfile
from functools import cached_property
from pathlib import Path

from replaystore.formats.containers import files, hdf5, npz


class Probe:
    """A file or folder of unknown format. A question that does not apply to it gets an empty or false answer."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.start = b""  # the first bytes of a file
        if path.is_file():
            with files.reading(path), path.open("rb") as file:
                self.start = file.read(1024)

    @property
    def container(self) -> str | None:
        """The kind of file that the first bytes show: "hdf5", "zip", "parquet", or None for any other."""
        if b"\x89HDF\r\n\x1a\n" in (self.start[:8], self.start[512:520]):
            return "hdf5"
        return {b"PK\x03\x04": "zip", b"PAR1": "parquet"}.get(self.start[:4])

    def has(self, *names: str) -> bool:
        """Whether this is a folder that holds any of `names`."""
        return any((self.path / name).exists() for name in names)

    @property
    def is_store(self) -> bool:
        return self.has("zarr.json") and b'"replaystore"' in files.path_inside(self.path, "zarr.json").read_bytes()

    @property
    def is_hugging_face_dataset(self) -> bool:
        return self.has("dataset_info.json") and self.has("state.json")

    def hdf5_names(self, group: str | None = None) -> set[str]:
        """The names at the top of an HDF5 file, or in one of its top-level groups."""
        if self.container != "hdf5":
            return set()
        with hdf5.opened(self.path) as file:
            if group is not None and group not in file:
                return set()
            node = file if group is None else hdf5.member(file, group)
            return set(node) if hdf5.is_group(node) else set()

    @cached_property
    def zip_names(self) -> list[str]:
        if self.container != "zip":
            return []
        if not zipfile.is_zipfile(self.path):
            problem = "it starts as a zip or npz file, but lacks the list of contents at the end"
            raise files.damaged_error(self.path, problem)
        with files.reading(self.path), zipfile.ZipFile(self.path) as archive:
            return archive.namelist()

    @cached_property
    def npz_keys(self) -> set[str]:
        return set(npz.keys(self.path)) if self.zip_names else set()
