"""HDF5 and Minari jobs under limits: little memory, a full disk, Ctrl-C. And the layouts that need care."""

import json
import signal
import subprocess
import sys
import tracemalloc
import weakref

import h5py
import minari
import numpy as np
import pytest

import replaystore as rs
from replaystore.formats.builtin import npz
from replaystore.formats.builtin.shared import writing
from replaystore.formats.containers import lazy
from tests.formats import makers
from tests.formats.makers import column

N = np.arange(6)
FLAT = {"observations": N * 1.0, "actions": N, "rewards": N, "timeouts": N == 5}
FORMATS = ["d4rl", "minari", "npz", "diffusion_policy"]


def store(path, episodes, steps, width=8):
    random = np.random.default_rng(0)
    with rs.create(path, sync=False) as writer:
        for _ in range(episodes):
            writer.add_episode(observations=random.random((steps + 1, width)), actions=random.random(steps))
    return rs.open(path)


@pytest.mark.parametrize(
    ("shape", "dtype", "count"), [((6, 1 << 19), "f4", 30), ((), "S15000000", 30), ((), "S900000000", 1)]
)
def test_the_limit_on_unwritten_data_holds_for_the_file(tmp_path, refused, shape, dtype, count):
    with h5py.File(makers.hdf5(tmp_path / "data.hdf5", FLAT), "a") as file:
        for number in range(count):
            file.create_dataset(f"infos/{number}", shape, dtype)
    refused(tmp_path / "data.hdf5", "not all was written.*limit for this file")


def test_the_limit_holds_across_episodes_and_hard_links(tmp_path, refused):
    with h5py.File(tmp_path / "demos.hdf5", "w") as file:
        for number in range(30):
            file[f"data/demo_{number}/actions"] = N
            file.create_dataset(f"data/demo_{number}/obs/x", (6, 1 << 19), "f4")
    refused(tmp_path / "demos.hdf5", "not all was written")
    with h5py.File(makers.hdf5(tmp_path / "links.hdf5", FLAT), "a") as file:
        zeros = file.create_dataset("zeros", data=np.zeros((6, 1 << 17)), compression="gzip")
        file.update({f"copy{number}": zeros for number in range(30)})
    refused(tmp_path / "links.hdf5", "under many names")


FULL_DISK = """
import os, resource, sys, replaystore as rs
data = rs.open(sys.argv[1])
rs.export(data[:1], sys.argv[1] + ".hdf5")
for limit in (50, 3000, 200_000):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    for format in ("d4rl", "minari", "npz"):
        try:
            rs.export(data, sys.argv[2] + "/out-v0", format=format)
        except rs.ReplayStoreError as error:
            print(str(error).split(": ")[-1], os.listdir(sys.argv[2]))
"""


def test_exports_on_a_full_disk(tmp_path):
    store(tmp_path / "store", 10, 2000)
    (tmp_path / "out").mkdir()
    command = [sys.executable, "-B", "-c", FULL_DISK, tmp_path / "store", tmp_path / "out"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert (done.returncode, done.stderr, done.stdout.splitlines()) == (0, "", ["File too large. []"] * 9)


@pytest.mark.parametrize("job", ["export minari", "export d4rl", "convert minari", "convert d4rl"])
def test_ctrl_c_inside_a_finalizer(tmp_path, monkeypatch, job):
    """A real signal arrives inside a weak reference's callback, where Python ignores exceptions."""
    verb, format = job.split()
    data = store(tmp_path / "store", 3, 2)
    rs.export(data, tmp_path / "source", format=format)
    construct = h5py.Dataset.__init__

    def interrupted(self, *args, **options):
        construct(self, *args, **options)
        weakref.finalize(set(), signal.raise_signal, signal.SIGINT)

    monkeypatch.setattr(h5py.Dataset, "__init__", interrupted)
    run, source = (rs.export, data) if verb == "export" else (rs.convert, tmp_path / "source")
    with pytest.raises(KeyboardInterrupt):
        run(source, tmp_path / "result", format=format)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["source", "store"]


@pytest.mark.parametrize("format", FORMATS)
def test_a_long_episode_is_exported_in_blocks(tmp_path, convert, monkeypatch, format):
    data = store(tmp_path / "store", 2, 2000, width=512)[1:]
    rs.export(store(tmp_path / "small", 1, 1), tmp_path / "imports", format=format)
    for module in (lazy, writing, npz, sys.modules["replaystore.storage.columns.base"]):
        monkeypatch.setattr(module, "BLOCK_BYTES", 100_000)
    monkeypatch.setattr("replaystore.formats.builtin.diffusion_policy._CHUNK_BYTES", 200_000)
    tracemalloc.start()
    try:
        rs.export(data, tmp_path / "out", format=format)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < data[0]["observations"].nbytes / 2
    back = convert(tmp_path / "out", format=format)[0]
    rows = 2000 if format == "diffusion_policy" else 2001
    np.testing.assert_array_equal(back["observations"], data[0]["observations"][:rows])
    np.testing.assert_array_equal(back["actions"], data[0]["actions"])


@pytest.mark.parametrize(("root", "is_set"), [("datasets", False), ("anywhere", True)])
def test_minari_lists_an_export_under_its_namespace(tmp_path, monkeypatch, root, is_set):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / (root if is_set else "elsewhere")))
    rs.export(store(tmp_path / "store", 1, 2), tmp_path / root / "lab/carts/cart-v1", format="minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / root))
    assert list(minari.list_local_datasets()) == ["lab/carts/cart-v1"]
    assert minari.load_dataset("lab/carts/cart-v1").id == "lab/carts/cart-v1"


@pytest.mark.parametrize("text_at", [0, 1])
def test_a_minari_tuple_loses_only_its_text(tmp_path, convert, text_at):
    number = {"type": "Discrete", "dtype": "int64", "n": 9, "start": 0}
    members = [number]
    members.insert(text_at, {"type": "Text", "max_length": 9, "min_length": 1, "charset": "go"})
    episode = {f"observations/_index_{text_at}": ["go"] * 3, f"observations/_index_{1 - text_at}": N[:3]}
    episode |= {"actions": N[:2], "rewards": N[:2], "terminations": [False, True], "truncations": [False, False]}
    about = {"total_episodes": 1, "observation_space": json.dumps({"type": "Tuple", "subspaces": members})}
    arrays = {f"episode_0/{key}": value for key, value in episode.items()}
    data = convert(makers.hdf5(tmp_path / "main_data.hdf5", arrays, {"/": about}))
    expected = {"type": "Tuple", "spaces": [number]} if text_at else {"type": "Dict", "spaces": {"1": number}}
    assert data.attrs["env"]["observation_space"] == expected
    assert column(data, f"observations/{1 - text_at}") == [[0, 1, 2]]


def test_libero_records_observations_after_the_step(tmp_path, convert):
    after = np.cumsum(N)
    demo = {
        "actions": N,
        "obs/x": after,
        "robot_states": after,
        "states": after - N,
        "rewards": N == 5,
        "dones": N == 5,
    }
    arrays = {f"data/demo_0/{key}": value for key, value in demo.items()}
    path = makers.hdf5(tmp_path / "libero.hdf5", arrays, {"data": {"bddl_file_name": "x.bddl"}})
    with pytest.warns(UserWarning, match="LIBERO.*--alignment opening-row"):
        convert(path)
    data = convert(path, alignment="opening-row")
    episode = data[0]
    seen = episode["observations"]["x"]
    assert np.diff(seen).tolist() == episode["actions"].tolist()
    assert episode["states"].tolist() == episode["robot_states"].tolist() == seen[:-1].tolist()
    assert not [warning for warning in data.attrs["source"]["warnings"] if "LIBERO" in warning]
