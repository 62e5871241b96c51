"""An S3 server, SeaweedFS if `weed` is on PATH and else moto's, behind a relay that logs and fails."""

import http.client
import json
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tests.servers.base import Reply, Server

BUCKET, KEY_ID, SECRET = "datasets", "loopback-key-id", "loopback-secret-key"
_PORTS = ("master.port", "volume.port", "filer.port", "s3.port")


class S3Server(Server):
    def __init__(self, port, checks_signatures):
        self._port, self.checks_signatures = port, checks_signatures
        super().__init__()
        self.client = boto3.Session(KEY_ID, SECRET, region_name="us-east-1").client(
            "s3", endpoint_url=f"http://127.0.0.1:{port}", config=Config(retries={"total_max_attempts": 1})
        )
        self.environment = {"AWS_ENDPOINT_URL": self.url, "AWS_ACCESS_KEY_ID": KEY_ID, "AWS_SECRET_ACCESS_KEY": SECRET}

    def answer(self, request):
        with closing(http.client.HTTPConnection("127.0.0.1", self._port, timeout=60)) as connection:
            connection.request(request.method, request.target, request.body or None, request.headers)
            response = connection.getresponse()
            dropped = ("connection", "transfer-encoding")
            headers = {name.title(): value for name, value in response.getheaders() if name.lower() not in dropped}
            return Reply(response.status, response.read(), headers)

    def keys(self, prefix):
        found = self.client.list_objects_v2(Bucket=BUCKET, Prefix=prefix + "/").get("Contents", [])
        return sorted(entry["Key"].removeprefix(prefix + "/") for entry in found)


def _free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def _seaweed(folder, port, others):
    owner = {"name": "owner", "credentials": [{"accessKey": KEY_ID, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [owner, {"name": "anonymous", "actions": ["Read"]}]}))
    names = [*(name + ".grpc" for name in _PORTS), *_PORTS]
    return [
        *("weed", "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
        *("-master.volumeSizeLimitMB=1024", "-volume.max=32", f"-filer.localSocket={folder}/filer.sock"),
        *("-s3", "-s3.ip.bind=127.0.0.1", f"-s3.config={folder}/s3.json", f"-s3.localSocket={folder}/s3.sock"),
        "-s3.port.iceberg=0",
        *(f"-{name}={number}" for name, number in zip(names, [*others, port], strict=True)),
    ]


@contextmanager
def s3_server():
    (port, *others), seaweed = _free_ports(2 * len(_PORTS)), shutil.which("weed") is not None
    with tempfile.TemporaryDirectory() as name, open(f"{name}/log", "wb") as log:
        moto = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
        command = _seaweed(Path(name), port, others) if seaweed else moto
        with subprocess.Popen(command, cwd=name, stdout=log, stderr=log) as process, S3Server(port, seaweed) as server:
            try:
                _wait_until_writable(server, process, Path(name, "log"))
                yield server
            finally:
                process.kill()


def _wait_until_writable(server, process, log):
    deadline, made = time.monotonic() + 120, False
    while process.poll() is None and time.monotonic() < deadline:
        try:
            made = made or server.client.create_bucket(Bucket=BUCKET)
            server.client.put_object(Bucket=BUCKET, Key="ready", Body=b"ready")
            return
        except (BotoCoreError, ClientError):
            time.sleep(0.2)
    raise RuntimeError(f"The S3 server did not start:\n{log.read_text()[-3000:]}")
