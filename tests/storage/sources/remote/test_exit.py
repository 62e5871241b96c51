"""Python exits promptly after Ctrl-C, whatever the server is doing."""

import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from tests.servers.base import Reply

SAMPLE = """
import signal, sys, replaystore as rs
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIGINT as ignored
next(rs.Transitions(rs.open(sys.argv[1])).epoch(64, shuffle="blocks"))
"""
SLOW_TASK = """
import queue, time
from replaystore.storage.system.threads import Pool
started, pool = queue.SimpleQueue(), Pool("test", 1)
pool.submit(lambda: (started.put(None), time.sleep(2), print("finished")))
started.get()
"""


def assert_ctrl_c_ends_sampling(server, address, fault):
    server.fail(fault, "camera", times=np.inf)
    with subprocess.Popen([sys.executable, "-c", SAMPLE, address], stderr=subprocess.PIPE, text=True) as process:
        try:
            server.log.clear()
            while process.poll() is None and not any("camera" in request.path for request in server.log):
                time.sleep(0.05)
            process.send_signal(signal.SIGINT)
            _, printed = process.communicate(timeout=20)  # the requests alone would take 30 s or more
        finally:
            process.kill()
    assert process.returncode == -signal.SIGINT and printed.endswith("KeyboardInterrupt\n")


@pytest.mark.parametrize("fault", ["stall", Reply(429, headers={"Retry-After": "300"})], ids=["stall", "retry"])
def test_exit_does_not_wait_for_a_web_server(web, url, fault):
    assert_ctrl_c_ends_sampling(web, url, fault)


def test_exit_does_not_wait_for_a_bucket(s3, local):
    local[:2].save(s3.address)
    assert_ctrl_c_ends_sampling(s3, s3.address, "stall")


def test_exit_waits_for_other_tasks():
    assert subprocess.check_output([sys.executable, "-c", SLOW_TASK], text=True) == "finished\n"
