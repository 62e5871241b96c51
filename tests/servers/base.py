"""An HTTP server on a thread that logs what it answers, and fails on request."""

import re
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


@dataclass
class Request:
    method: str
    target: str
    headers: dict
    body: bytes
    status: int = 0
    sent: int = 0

    @property
    def path(self):
        return unquote(urlsplit(self.target).path)


@dataclass
class Reply:
    status: int
    body: bytes = b""
    headers: dict = field(default_factory=dict)


@dataclass
class Fault:
    """`what` is a status, a `Reply`, "drop" (no answer), "stall" (none in time), "cut" (half of one), or a function
    that changes the request. It strikes `times` of the requests that match, after the first `skip`."""

    what: int | str | Reply | Callable
    path: str = ""
    method: str | None = None
    times: float = 1
    skip: int = 0

    def strikes(self, request):
        if self.method not in (None, request.method) or not re.search(self.path, request.path) or self.times <= 0:
            return False
        self.skip -= 1
        self.times -= self.skip < 0
        return self.skip < 0


def ranged(request, size, read):
    """The answer to a GET of a file whose bytes `read(start, stop)` gives."""
    match = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("range", ""))
    if not match:
        return Reply(200, read(0, size))
    start, stop = int(match[1]), min(int(match[2] or size) + 1, size)
    if start >= size:
        return Reply(416, headers={"Content-Range": f"bytes */{size}"})
    return Reply(206, read(start, stop), {"Content-Range": f"bytes {start}-{stop - 1}/{size}"})


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        server, headers = self.server, {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, self.path, headers, self.rfile.read(int(headers.get("content-length", 0))))
        with server.lock:
            server.log.append(request)
            fault = next((fault.what for fault in server.faults if fault.strikes(request)), None)
            server.busy += 1
            server.busiest = max(server.busiest, server.busy)
        server.stopped.wait(30 if fault == "stall" else server.latency)
        with server.lock:
            server.busy -= 1
        self.close_connection = isinstance(fault, str) or server.stopped.is_set()
        if fault in ("drop", "stall") or server.stopped.is_set():
            return
        if callable(fault):
            fault(request)
        reply = Reply(fault) if isinstance(fault, int) else fault
        reply = reply if isinstance(reply, Reply) else server.answer(request)
        body = reply.body[: len(reply.body) // 2] if fault == "cut" else reply.body
        request.status, request.sent = reply.status, len(body)
        self.send_response_only(reply.status)
        length = {} if "Transfer-Encoding" in reply.headers else {"Content-Length": len(reply.body)}
        for name, value in (length | reply.headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.lock, self.stopped = threading.Lock(), threading.Event()
        self.busy = 0
        self.reset()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def answer(self, request):
        raise NotImplementedError

    def reset(self):
        self.log, self.faults = [], []
        self.latency = 0
        self.busiest = 0  # the most requests that were waiting at one time

    def fail(self, what, path="", **when):
        self.faults.append(Fault(what, path, **when))

    def sent(self, path=""):
        return sum(request.sent for request in self.log if re.search(path, request.path))

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), OSError):  # clients may hang up
            super().handle_error(request, client_address)

    def stop(self):
        if not self.stopped.is_set():
            self.stopped.set()
            self.shutdown()
            self.server_close()

    def __exit__(self, *details):
        self.stop()
