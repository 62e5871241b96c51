"""Runs every Python block in the README and the docs: a page's blocks in order, in one empty folder.

A block marked `py` rather than `python` is a script of its own. JAX needs that, since later tests fork.
"""

import signal
import subprocess
import sys

import pytest
from sybil import Sybil
from sybil.parsers.markdown import CodeBlockParser, PythonCodeBlockParser

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores Ctrl-C, which tests send


@pytest.fixture(scope="module")
def empty_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("page"))
        yield


def run_as_script(example):
    subprocess.run([sys.executable, "-c", example.parsed], check=True)


parsers = [PythonCodeBlockParser(), CodeBlockParser("py", run_as_script)]
pytest_collect_file = Sybil(parsers, patterns=["*.md"], fixtures=["empty_folder"]).pytest()
