"""The compiled copies around zstd's decoder."""

from replaystore._arrays import Ints
from replaystore._jit import kernel
from replaystore.storage.columns.kernels import _memcpy


@kernel
def copy_pieces(pieces: Ints, source_shift: int, target_shift: int) -> None:
    """Copy each piece: a source address, a target address and a size. The shifts are added to the addresses."""
    for i in range(len(pieces)):
        _memcpy(pieces[i, 1] + target_shift, pieces[i, 0] + source_shift, pieces[i, 2])
