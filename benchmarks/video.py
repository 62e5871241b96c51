"""Video beside LeRobot, which runs in the Python that LEROBOT_PYTHON names. BENCHMARK_VIDEO gives the frames."""

import os
import statistics
import subprocess
import tempfile
import time
import warnings
from functools import cache, partial
from pathlib import Path

import av
import numpy as np

import replaystore as rs
from benchmarks import sharing
from benchmarks.recordings import DATA, kept, rendered
from benchmarks.timing import seconds_per_call, seconds_to_write

CAMERA = "observations/images/top"
BATCH = 32
LARGE_BYTES = 500e6


def _peer(*arguments, **options):
    command = [os.environ["LEROBOT_PYTHON"], Path(__file__).with_name("lerobot_peer.py"), *map(str, arguments)]
    return subprocess.Popen(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}, text=True, **options)


def _run_peer(*arguments):
    if _peer(*arguments).wait():
        raise RuntimeError(f"LeRobot failed at {arguments}")


@cache
def _frames():
    if "BENCHMARK_VIDEO" not in os.environ:
        return rendered()[0]["observations"]
    with av.open(os.environ["BENCHMARK_VIDEO"]) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def _written_by_lerobot(name, frames, episodes):
    if not (DATA / name).exists():
        with tempfile.NamedTemporaryFile(suffix=".npy") as file:
            np.save(file.name, frames)
            _run_peer("write", file.name, episodes, DATA / name)
    return DATA / name


def _small_source():
    return _written_by_lerobot("lerobot_small", _frames(), 3)


def _large_source():
    """Episodes of a usual length: the frames forwards and then backwards."""
    root = DATA / "lerobot_large"
    if not root.exists():
        one = _written_by_lerobot("lerobot_episode", np.concatenate([_frames(), _frames()[::-1]]), 1)
        _run_peer("repeat", one, round(LARGE_BYTES / sharing.stored_bytes(one)), root)
    return root


def _recorded(path):
    """The same frames as LeRobot was given, with `rs.Video()`."""
    with rs.create(path, compression=rs.Video()) as writer:
        for frames in np.array_split(_frames(), 3):
            joints = np.zeros((len(frames), 6), np.float32)
            writer.add_episode(observations={"images": {"top": frames}, "state": joints}, actions=joints)


def _psnr(data):
    found = np.concatenate([episode["observations"]["images"]["top"] for episode in data])
    errors = [np.mean((frame.astype(np.float32) - given) ** 2) for frame, given in zip(found, _frames(), strict=True)]
    return float(10 * np.log10(255**2 / np.mean(errors)))


def _items(data, **options):
    """Two frames and states, and 16 actions."""
    offsets = {"observations": [-1, 0], "actions": range(16)}
    return partial(rs.Steps(data, offsets=offsets, fields=list(offsets), seed=0, **options).sample, BATCH)


def sampling(rounds=5, turn=1.5):
    source = _small_source()
    converted = kept("video_kept", lambda path: rs.convert(source, path))
    recorded = kept("video_recorded", _recorded)
    ours = {"kept": _items(converted), "recorded": _items(recorded), "resized": _items(recorded, resize=(224, 224))}
    rates = {name: [] for name in ("LeRobot", *ours)}
    with _peer("load", source, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as peer:
        for _ in range(rounds):
            print(turn, file=peer.stdin, flush=True)
            rates["LeRobot"].append(float(peer.stdout.readline()))
            time.sleep(1.5)  # its workers go on reading ahead
            for name, seconds in seconds_per_call(ours, rounds=1, turn=turn / 3).items():
                rates[name].append(BATCH / seconds)
    return {
        "items a second": {name: statistics.median(values) for name, values in rates.items()},
        "PSNR": {"LeRobot": _psnr(converted), "recorded": _psnr(recorded)},
        "size": _size_ratio(DATA / "video_recorded.zarr", source),
    }


def moving(rounds=5):
    warnings.simplefilter("ignore")  # `merge` finds that the episodes repeat
    source = _large_source()
    data = kept("video_large", lambda path: rs.convert(source, path))
    store = DATA / "video_large.zarr"
    for name, half in (("a", data[::2]), ("b", data[1::2])):
        kept(f"video_half_{name}", half.save)
    target = DATA / "video_target"
    jobs = {
        "cp": lambda: subprocess.run(["cp", "-r", source, target], check=True),
        "cp and sync": lambda: (jobs["cp"](), os.sync()),
        "convert": lambda: rs.convert(source, target),
        "save": lambda: rs.open(store).save(target),
        "merge": lambda: rs.merge([DATA / "video_half_a.zarr", DATA / "video_half_b.zarr"], target),
    }
    seconds = seconds_to_write(jobs, target, rounds)
    return {"seconds": seconds, "size": _size_ratio(store, source), "frame": _fetching(store, data)}


def _size_ratio(folder, other):
    return sharing.stored_bytes(folder) / sharing.stored_bytes(other)


def _fetching(store, local, count=200):
    """Random frames of 20 episodes, once the first frame of each has been read."""
    with sharing.served(store) as (server, url):
        data = rs.open(url)[:: len(local) // 20]
        sampler = rs.Steps(data, fields=[CAMERA], seed=0)
        sampler.take(np.cumsum(data.lengths) - data.lengths)
        requests, sent = len(server.log), server.sent()
        for item in np.random.default_rng(0).choice(len(sampler), count, replace=False):
            sampler.take([item])
        requests, sent = len(server.log) - requests, server.sent() - sent
    return {
        "stored kB": sharing.stored_bytes(store) / local.num_steps / 1e3,
        "fetched kB": sent / count / 1e3,
        "requests": requests / count,
    }
