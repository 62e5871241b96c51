"""The public names, signatures and flags. Programs rely on them, so interface.txt only ever gains or widens lines.

After adding to the interface, run `python -m tests.test_interface > tests/interface.txt`.
"""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import click
import pytest

import replaystore as rs
from replaystore import cli

PROTOCOL = {"__call__", "__len__", "__iter__", "__getitem__", "__add__", "__enter__"}


def signature(function):
    given = inspect.signature(function)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in given.parameters.values()]
    return str(given.replace(parameters=bare, return_annotation=given.empty))


def describe(name, thing):
    if inspect.ismodule(thing):
        for member in thing.__all__:
            yield from describe(f"{name}.{member}", getattr(thing, member))
    elif not inspect.isclass(thing):
        yield name + signature(thing)
    elif issubclass(thing, Exception):
        yield name
    else:
        yield name + ("" if thing in (rs.Dataset, rs.Writer, rs.Stats) else signature(thing))  # users never call those
        ours = {key for base in thing.__mro__ if base.__module__.startswith("replaystore") for key in vars(base)}
        for key in sorted(key for key in ours if not key.startswith("_") or key in PROTOCOL):
            member = getattr(thing, key)
            yield f"{name}.{key}" + (signature(member) if callable(member) else "")


def interface():
    yield from describe("rs", rs)
    yield from describe("rs.sb3", rs.sb3)
    for name in cli.main.list_commands(None):
        for parameter in cli.main.get_command(None, name).params:
            spelt = [parameter.name.upper()] if isinstance(parameter, click.Argument) else parameter.opts
            yield " ".join(["replaystore", name, *spelt, *parameter.secondary_opts])


def test_the_interface_is_the_pinned_one():
    assert list(interface()) == Path(__file__).with_name("interface.txt").read_text().splitlines()


def test_the_reference_names_all_of_it():
    page = (Path(__file__).parents[1] / "docs" / "reference.md").read_text()
    names = {re.sub(r"\(.*", "", line).split(".")[-1] for line in interface() if line.startswith("rs")}
    assert not {name for name in names - PROTOCOL if not re.search(rf"[.` ]{name}\b", page)}


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        ("import replaystore", "numpy"),
        ("from replaystore.cli import main; main(['--help'], standalone_mode=False)", "numpy"),
        ("import replaystore as rs; rs.create(None).add_episode(observations=[0, 1])", "numba zarr pandas dask"),
        (
            "import replaystore as rs; w = rs.create(None); w.add_episode(observations=[0., 1.]);"
            "rs.Transitions(w.dataset(), normalize=True).sample(1)",
            "zarr pandas dask xarray torch gymnasium h5py obstore",
        ),
    ],
)
def test_only_what_is_used_is_imported(code, unwanted):
    loaded = subprocess.check_output([sys.executable, "-c", code + "; import sys; print(*sys.modules)"], text=True)
    assert not set(unwanted.split()) & set(loaded.splitlines()[-1].split())


def test_help_needs_no_extra():
    code = "import sys; sys.modules.update(gymnasium=None, torch=None); import replaystore; help(replaystore)"
    assert "class Transitions" in subprocess.check_output([sys.executable, "-c", code], text=True)


if __name__ == "__main__":
    print(*interface(), sep="\n")
