"""A requests session for each thread, whose connection pools an interrupt cannot leave locked."""

import os
import threading
from functools import cache
from queue import SimpleQueue
from typing import Any

from replaystore._extras import require

_local = threading.local()  # a session must not be shared between threads, nor with a forked child


class _ConnectionQueue(SimpleQueue[Any]):
    """Replaces urllib3's `LifoQueue`, which takes its lock in Python code: see `_interrupts`."""

    def __new__(cls, max_size: int) -> "_ConnectionQueue":
        return super().__new__(cls)

    def __init__(self, max_size: int) -> None:
        pass


@cache
def _adapter_class() -> Any:
    """An `HTTPAdapter` whose pools use `_ConnectionQueue`. It is defined here because requests is optional."""
    urllib3 = require("urllib3", "remote")
    usual = {"http": urllib3.HTTPConnectionPool, "https": urllib3.HTTPSConnectionPool}
    safe = {scheme: type(pool.__name__, (pool,), {"QueueCls": _ConnectionQueue}) for scheme, pool in usual.items()}

    def with_safe_pools(manager: Any) -> Any:
        if manager.pool_classes_by_scheme == usual:  # a SOCKS proxy has its own
            manager.pool_classes_by_scheme = safe
        return manager

    class Adapter(require("requests.adapters", "remote").HTTPAdapter):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__(pool_maxsize=1)
            with_safe_pools(self.poolmanager)

        def proxy_manager_for(self, proxy: str, **options: Any) -> Any:
            return with_safe_pools(super().proxy_manager_for(proxy, **options))

    return Adapter


def session() -> Any:
    if getattr(_local, "process", None) != os.getpid():
        new = require("requests", "remote").Session()
        for scheme in ("http://", "https://"):
            new.mount(scheme, _adapter_class()())
        _local.session = new
        _local.process = os.getpid()
    return _local.session
