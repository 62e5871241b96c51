"""Calls into obstore from a forked child, such as a loader's worker.

obstore's threads do not survive `fork` and cannot restart, so in a child every request would hang. The child starts a
fresh Python process, the proxy, to make its requests. The proxy ends when the child does.
"""

import os
import pickle
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from replaystore.errors import StorageError
from replaystore.storage.system.threads import after_fork

R = TypeVar("R")


class _State:
    def __init__(self, needs_proxy: bool) -> None:
        self.needs_proxy = needs_proxy
        self.lock = threading.RLock()
        self.proxy: subprocess.Popen[bytes] | None = None
        self.control: socket.socket  # each call sends the proxy a new socket through this one


_state = _State(needs_proxy=False)


def _reset_after_fork() -> None:
    global _state
    _state = _State(needs_proxy="obstore" in sys.modules)


after_fork(_reset_after_fork)


def is_needed() -> bool:
    return _state.needs_proxy


def call(function: Callable[..., R], *arguments: Any) -> R:
    """Return `function(*arguments)`, run in the proxy if one is needed. Both must be picklable, as must the result."""
    if not is_needed():
        return function(*arguments)
    ours, theirs = socket.socketpair()
    try:
        with ours, ours.makefile("rwb") as channel:
            with theirs:
                socket.send_fds(_control_socket(), [b"."], [theirs.fileno()])
            pickle.dump((function, arguments), channel)
            channel.flush()
            result: R
            result, error = pickle.load(channel)
    except (OSError, EOFError, pickle.UnpicklingError) as broken:
        raise StorageError("The process that makes a forked worker's requests has ended. Try again.") from broken
    if error is not None:
        raise error
    return result


def _control_socket() -> socket.socket:
    with _state.lock:
        if _state.proxy is None or _state.proxy.poll() is not None:
            ours, theirs = socket.socketpair()
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
            with theirs:  # in a session of its own, so that Ctrl-C does not kill the proxy
                command = [sys.executable, "-P", "-m", __name__]
                process = subprocess.Popen(command, stdin=theirs.fileno(), env=environment, start_new_session=True)
            _state.proxy, _state.control = process, ours
        return _state.control


def _serve_call(descriptor: int) -> None:
    with suppress(OSError, EOFError), socket.socket(fileno=descriptor) as peer, peer.makefile("rwb") as channel:
        function, arguments = pickle.load(channel)
        try:
            outcome: tuple[Any, Exception | None] = function(*arguments), None
        except Exception as error:
            outcome = None, error
        pickle.dump(outcome, channel)
        channel.flush()


if __name__ == "__main__":
    control = socket.socket(fileno=0)
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        threading.Thread(target=_serve_call, args=descriptors, daemon=True).start()
    os._exit(0)
