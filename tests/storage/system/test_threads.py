"""Work that a caller shares with a pool."""

import gc
import threading
import weakref

import numpy as np
import pytest

from replaystore.storage.system.threads import Pool


@pytest.mark.parametrize("threads", [0, 1, 3])
def test_results_are_in_order_and_calls_may_nest(threads):
    pool = Pool("test", threads)
    assert pool.share(lambda count: sum(pool.share(abs, range(count))), range(6)) == [0, 0, 1, 3, 6, 10]


def test_the_earliest_error_is_raised_and_cancels_the_rest():
    second_has_failed = threading.Event()
    called = []

    def fail(item):
        called.append(item)
        if item == 0:
            assert second_has_failed.wait(60)  # so the other thread must take the second item
        second_has_failed.set()
        raise KeyError(item)

    with pytest.raises(KeyError, match="0"):
        Pool("test", 1).share(fail, range(9))
    assert sorted(called) == [0, 1]


def test_a_busy_pool_neither_delays_the_caller_nor_keeps_its_arrays():
    pool = Pool("test", 1)
    release = threading.Event()
    blocked = pool.submit(release.wait, 60)
    array = np.arange(3)
    reference = weakref.ref(array)
    gc.disable()
    try:
        assert pool.share(array.item, range(3)) == [0, 1, 2]
        with pytest.raises(IndexError):
            pool.share(array.item, range(9))
        del array
        assert reference() is None
    finally:
        gc.enable()
        release.set()
    assert blocked.result()
