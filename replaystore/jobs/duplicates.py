"""Finding episodes with the same values, from the checksums that stores hold already."""

from collections.abc import Sequence

import numpy as np

from replaystore._arrays import Ints
from replaystore.storage.format import records
from replaystore.views.view import View


def first_copies(views: Sequence[View], names: Sequence[str]) -> Ints:
    """For each episode of these views, concatenated, the position of the first episode equal to it in these fields.

    Flags, splits and metadata may differ. Only pieces and assigned fields have to be read.
    """
    checksums = (row for view in views for block in view.field_checksums(names) for row in block)
    hashes = np.fromiter((records.checksum([row.tobytes()]) for row in checksums), np.int64)
    _, first, which = np.unique(hashes, return_index=True, return_inverse=True)
    return first[which]
