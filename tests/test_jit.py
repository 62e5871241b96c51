"""Numba's switch for debuggers and coverage tools."""

import os
import subprocess
import sys

CODE = """
import replaystore as rs
writer = rs.create(None)
writer.add_episode(observations=[1.0, 3.0])
print(float(writer.dataset().stats()["observations"].mean))
"""


def test_statistics_work_with_compilation_turned_off():
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    assert subprocess.check_output([sys.executable, "-c", CODE], env=environment, text=True) == "2.0\n"
