"""RLDS datasets in a TensorFlow Datasets folder."""

from replaystore.formats.builtin.rlds.reader import read
from replaystore.formats.builtin.shared.probe import Probe

__all__ = ["detect", "read"]


def detect(probe: Probe) -> bool:
    return probe.has("dataset_info.json", "features.json") and not probe.is_hugging_face_dataset
