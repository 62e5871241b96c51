"""A static file server."""

import os
from pathlib import Path

from tests.servers.base import Reply, Server, ranged


class StaticServer(Server):
    def __init__(self, folder):
        self.folder = Path(folder).resolve()
        self.ranges = True
        self.admits = lambda request: True
        super().__init__()

    def answer(self, request):
        path = (self.folder / request.path.lstrip("/")).resolve()
        if not self.admits(request):
            return Reply(401)
        if request.method not in ("GET", "HEAD") or not path.is_relative_to(self.folder) or not path.is_file():
            return Reply(404, b"<html>Not found</html>")
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            if self.ranges:
                reply = ranged(
                    request, status.st_size, lambda start, stop: os.pread(file.fileno(), stop - start, start)
                )
            else:
                reply = Reply(200, file.read())
        reply.headers["ETag"] = f'"{status.st_mtime_ns:x}-{status.st_size:x}"'
        return reply
