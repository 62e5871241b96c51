"""Numba's switch for debuggers and coverage tools, and Ctrl-C while a kernel compiles or loads."""

import os
import subprocess
import sys

CODE = """
import replaystore as rs
writer = rs.create(None)
writer.add_episode(observations=[1.0, 3.0])
print(float(writer.dataset().stats()["observations"].mean))
"""

INTERRUPTED = """
import signal, threading
from numba.core import event
from replaystore.sampling import rng

class Interrupter(event.Listener):
    def on_start(self, _):
        signal.raise_signal(signal.SIGINT)

    def on_end(self, _):
        pass

signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    with event.install_listener("numba:llvm_lock", Interrupter()):
        rng.units(0, 0, 1)
except KeyboardInterrupt:
    print("interrupted")
other = threading.Thread(target=lambda: print(len(rng.uniform(0, 0, 3, 5)[0])), daemon=True)
other.start()
other.join(60)
"""


def test_statistics_work_with_compilation_turned_off():
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    assert subprocess.check_output([sys.executable, "-c", CODE], env=environment, text=True) == "2.0\n"


def test_ctrl_c_while_a_kernel_loads_leaves_other_threads_able_to_load_theirs():
    done = subprocess.run([sys.executable, "-c", INTERRUPTED], capture_output=True, text=True, timeout=120)
    assert done.stdout.split() == ["interrupted", "3"], done.stderr
