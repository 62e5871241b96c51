"""OGBench's npz files. `NAME.npz` is the train split, and `NAME-val.npz` beside it is the val split."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from replaystore.formats.builtin.shared.folders import list_files
from replaystore.formats.builtin.shared.probe import Probe
from replaystore.formats.containers import files, lazy, npz
from replaystore.formats.log import ConversionLog
from replaystore.formats.options import ReadOptions
from replaystore.formats.source import SourceDataset, SourceRows

_REQUIRED_KEYS = {"observations", "actions", "terminals"}


def detect(probe: Probe) -> bool:
    has_keys = _REQUIRED_KEYS <= probe.npz_keys <= _REQUIRED_KEYS | {"valids", "qpos", "qvel", "button_states"}
    return has_keys and npz.shape_of(probe.path, "terminals")[1:] in ((), (1,))  # else the axes are episodes and steps


def read(path: Path, options: ReadOptions, log: ConversionLog) -> SourceDataset:
    paths = list_files(path, "npz", log)
    if path.is_file() and (val := files.path_inside(path.parent, f"{path.stem}-val.npz")).is_file():
        log.found(f"The val split in {val.name!r}")
        paths.append(val)
    paths.sort(key=lambda path: path.stem.endswith("-val"))
    has_val = paths[-1].stem.endswith("-val") and len(paths) > 1
    splits = [("val" if path.stem.endswith("-val") else "train") if has_val else None for path in paths]
    return SourceDataset([partial(_read_file, path, split) for path, split in zip(paths, splits, strict=True)])


def _read_file(path: Path, split: str | None, options: ReadOptions, log: ConversionLog) -> Iterator[SourceRows]:
    """An episode takes T+1 rows, and `terminals` marks the last. The flag does not mean that the task ended."""
    with npz.opened(path, log) as arrays:
        log.read(rows=arrays["actions"].shape[0], keys=arrays)
        is_certain = split is not None or len(arrays) > len(_REQUIRED_KEYS)  # other datasets use the same three names
        if (valids := arrays.pop("valids", None)) is not None:  # saved after compact loading, which doubles the flags
            arrays["terminals"] = lazy.LazyArray(valids.shape, bool, lambda start, stop: valids[start:stop] == 0)
            log.used(["valids"])
        if options.alignment is None:
            text = "As in OGBench, a flagged row holds the last observation, and its action leads nowhere"
            advice = "If it is a step like the others, use --alignment steps. --alignment closing-row confirms it."
            log.assumed(text, advice, quiet=is_certain)
        meaning = {"observations": "observations", "actions": "actions", "done": "terminals"}
        yield SourceRows(arrays, meaning, alignment="closing-row", terminals="truncated", split=split)
