"""Episodes in plain Zarr, sampled from disk at training speed.

The names in `__all__` are the public interface. Each loads on first use, so importing the package is quick.
`sb3` is public too. It is not listed, so that `import *` needs no Stable-Baselines3.
"""

import importlib.util
from typing import TYPE_CHECKING, Any

from replaystore.errors import ReplayStoreError

if TYPE_CHECKING:
    from replaystore import gym, torch
    from replaystore import sb3 as sb3
    from replaystore.alignment import align
    from replaystore.dataset import Dataset, Writer, append, concat, create, open
    from replaystore.formats import convert, export
    from replaystore.jobs import merge, transform
    from replaystore.recording import Recorder
    from replaystore.returns import gae, lambda_returns, returns_to_go
    from replaystore.sampling import (
        Goals,
        Hindsight,
        Mix,
        Prioritized,
        Sequences,
        Steps,
        Transitions,
        Windows,
        deltas,
        pad_features,
        relative,
    )
    from replaystore.stats import Normalizer, Stats
    from replaystore.storage.format.lossy import Jpeg, Video
    from replaystore.transfer.verification import verify

__version__ = "0.2.0"

__all__ = [
    "Dataset",
    "Goals",
    "Hindsight",
    "Jpeg",
    "Mix",
    "Normalizer",
    "Prioritized",
    "Recorder",
    "ReplayStoreError",
    "Sequences",
    "Stats",
    "Steps",
    "Transitions",
    "Video",
    "Windows",
    "Writer",
    "align",
    "append",
    "concat",
    "convert",
    "create",
    "deltas",
    "export",
    "gae",
    "gym",
    "lambda_returns",
    "merge",
    "open",
    "pad_features",
    "relative",
    "returns_to_go",
    "torch",
    "transform",
    "verify",
]

_NAMES_BY_MODULE = {
    "alignment": ("align",),
    "jobs": ("merge", "transform"),
    "dataset": ("Dataset", "Writer", "append", "concat", "create", "open"),
    "formats": ("convert", "export"),
    "recording": ("Recorder",),
    "returns": ("gae", "lambda_returns", "returns_to_go"),
    "sampling": (
        "Goals",
        "Hindsight",
        "Mix",
        "Prioritized",
        "Sequences",
        "Steps",
        "Transitions",
        "Windows",
        "deltas",
        "pad_features",
        "relative",
    ),
    "stats": ("Normalizer", "Stats"),
    "storage.format.lossy": ("Jpeg", "Video"),
    "transfer.verification": ("verify",),
}

if not TYPE_CHECKING:  # type checkers would otherwise accept any misspelled name

    def __getattr__(name: str) -> Any:
        if name in ("gym", "sb3", "torch"):
            return importlib.import_module(f"replaystore.{name}")
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"replaystore.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module 'replaystore' has no attribute {name!r}")


def __dir__() -> list[str]:
    """Only the names that can be imported here, since `help` loads all of them."""
    return [name for name in __all__ if name != "gym" or importlib.util.find_spec("gymnasium")]
