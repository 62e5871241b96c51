import numpy as np

from replaystore.storage.system import buffers


def test_memory_is_used_again_only_when_no_view_of_it_is_left():
    def batch():
        return buffers.empty((10 << 20,), np.dtype(np.float32))

    first = batch()
    address, view = first.ctypes.data, first[5:]
    view[0] = 7
    del first
    second = batch()
    second[:] = 1
    assert view[0] == 7
    del view
    assert batch().ctypes.data == address
