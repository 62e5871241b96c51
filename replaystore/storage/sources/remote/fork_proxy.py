"""Calls into obstore from a forked child, such as a loader's worker.

obstore's threads do not survive `fork` and cannot be started again, so there every request would hang. The child has a
fresh Python process make them instead, which ends when the child does.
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
    def __init__(self, forked: bool) -> None:
        self.forked, self.lock = forked, threading.RLock()
        self.server: tuple[subprocess.Popen[bytes], socket.socket] | None = None


_state = _State(forked=False)


def _after_fork() -> None:
    global _state
    _state = _State(forked="obstore" in sys.modules)


after_fork(_after_fork)


def in_this_process() -> bool:
    return not _state.forked


def call(function: Callable[..., R], *arguments: Any) -> R:
    """`function(*arguments)`, all of which can be pickled."""
    if in_this_process():
        return function(*arguments)
    ours, theirs = socket.socketpair()
    try:
        with ours, ours.makefile("rwb") as channel:
            with theirs:
                socket.send_fds(_control(), [b"."], [theirs.fileno()])
            pickle.dump((function, arguments), channel)
            channel.flush()
            result: R
            result, error = pickle.load(channel)
    except (OSError, EOFError, pickle.UnpicklingError) as broken:
        raise StorageError("The process that makes a forked worker's requests has ended. Try again.") from broken
    if error is not None:
        raise error
    return result


def _control() -> socket.socket:
    with _state.lock:
        if _state.server is None or _state.server[0].poll() is not None:
            ours, theirs = socket.socketpair()
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
            with theirs:  # in a session of its own, so that Ctrl-C reaches only those who wait for it
                command = [sys.executable, "-P", "-m", __name__]
                process = subprocess.Popen(command, stdin=theirs.fileno(), env=environment, start_new_session=True)
            _state.server = process, ours
        return _state.server[1]


def _answer(descriptor: int) -> None:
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
        threading.Thread(target=_answer, args=descriptors, daemon=True).start()
    os._exit(0)
