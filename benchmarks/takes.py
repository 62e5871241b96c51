"""Recording in the background: a long take in real time, and takes that are killed.

python -m benchmarks.takes long_take SECONDS
python -m benchmarks.takes kills COUNT
"""

import itertools
import mmap
import os
import random
import resource
import signal
import sys
import tempfile
import time
import warnings
from pathlib import Path

import av
import numpy as np

import replaystore as rs
from benchmarks.recordings import DATA

FPS = 30
CAMERAS = ("top", "wrist")
BITS = 16


def _scenes(count=30):
    """Frames of 480 x 640: those of BENCHMARK_VIDEO, or a moving pattern with a sensor's noise."""
    if "BENCHMARK_VIDEO" in os.environ:
        with av.open(os.environ["BENCHMARK_VIDEO"]) as container:
            frames = itertools.islice(container.decode(video=0), count)
            return [frame.to_ndarray(format="rgb24", width=640, height=480) for frame in frames]
    rng = np.random.default_rng(0)
    pattern = rng.integers(0, 240, (30, 48, 3), np.uint8).repeat(16, 0).repeat(16, 1)
    return [pattern[:, 3 * k : 3 * k + 640] + rng.integers(0, 8, (480, 640, 3), np.uint8) for k in range(count)]


def _stamp(frame, t):
    """Write `t` into the top of the frame, as black and white squares that survive lossy coding."""
    side = frame.shape[1] // BITS
    frame[:side] = (255 * (t >> np.arange(BITS) & 1)).repeat(side)[:, None]
    return frame


def _stamps(frames):
    side = frames.shape[2] // BITS
    return (frames[:, side // 2, side // 2 :: side, 1] > 127) @ (1 << np.arange(BITS))


def long_take(seconds=600):
    scenes = _scenes()
    steps = round(seconds * FPS)

    def observe(t):
        cameras = {name: _stamp(scenes[(t + 15 * k) % len(scenes)], t) for k, name in enumerate(CAMERAS)}
        return cameras | {"joints": np.full(14, t, np.float32)}

    with tempfile.TemporaryDirectory(dir=DATA) as folder, warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        path = Path(folder, "take.zarr")
        times = []
        with rs.create(path, compression=rs.Video(), attrs={"fps": FPS}) as writer:
            recorder = rs.Recorder(writer, background=True)
            recorder.reset(observe(0))
            began = time.perf_counter()
            cpu = time.process_time()
            for t in range(1, steps + 1):
                observation = observe(t)
                time.sleep(max(began + t / FPS - time.perf_counter(), 0))
                start = time.perf_counter()
                future = recorder.step(np.zeros(14), 0.0, observation, terminated=t == steps, task="fold the towel")
                times.append(time.perf_counter() - start)
            cores = (time.process_time() - cpu) / (time.perf_counter() - began)
            future.result()
            committed = time.perf_counter() - start
        megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
        data = rs.open(path)
        assert data.lengths.tolist() == [steps]
        wrong = 0
        sampler = rs.Transitions(data)
        for at in range(0, steps, 16):
            batch = sampler.take(np.arange(at, min(at + 16, steps)))
            for name in CAMERAS:
                wrong += int((_stamps(batch["next_observations"][name]) != (batch["t"] + 1) % 2**BITS).sum())
    milliseconds = 1000 * np.array(times)
    return {
        "median ms": float(np.median(milliseconds)),
        "99th percentile ms": float(np.percentile(milliseconds, 99)),
        "slowest ms": float(milliseconds.max()),
        "last ms": float(milliseconds[-1]),
        "peak MB": megabytes,
        "wrong frames": wrong,
        "waits": sum("step() waits" in str(w.message) for w in warned),
        "cores": cores,
        "seconds to commit": committed,
    }


def _tiny_observation(t):
    return {"camera": _stamp(np.zeros((16, 128, 3), np.uint8), t), "t": t}


def _record_takes(path, lengths, returned):
    """`returned[take, t]` gets the time at which that step returned."""
    with rs.append(path) as writer, rs.Recorder(writer, background=True) as recorder:
        for take, length in enumerate(lengths):
            recorder.reset(_tiny_observation(0), metadata={"take": take})
            for t in range(1, length + 1):
                time.sleep(1 / FPS)
                recorder.step(t, t / 2, _tiny_observation(t), terminated=t == length, task=f"step {t}")
                returned[take, t] = time.monotonic()


def _is_right(episode, take, length):
    t = np.arange(len(episode["actions"]) + 1)
    is_whole = t[-1] == length
    return (
        np.array_equal(_stamps(episode["observations"]["camera"]), t)
        and np.array_equal(episode["observations"]["t"], t)
        and np.array_equal(episode["actions"], t[1:])
        and np.array_equal(episode["rewards"], t[1:] / 2)
        and episode["task"].tolist() == [f"step {k}" for k in t[1:]]
        and episode["terminated"] == is_whole
        and episode["metadata"] == {"take": take} | ({} if is_whole else {"recovered": True})
    )


def _kill_once(path, rng, delay):
    """The age of the oldest step that was lost, in seconds, and whether all that is stored is right."""
    lengths = [rng.choice([2, 5, 20, 60]) for _ in range(100)]
    returned = np.frombuffer(mmap.mmap(-1, 100 * 61 * 8)).reshape(100, 61)
    rs.create(path, compression=rs.Video()).close()
    if (child := os.fork()) == 0:
        try:
            _record_takes(path, lengths, returned)
        finally:
            os._exit(1)
    time.sleep(delay)
    os.kill(child, signal.SIGKILL)
    killed = time.monotonic()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    with warnings.catch_warnings(action="ignore"), rs.append(path) as writer:
        writer.recover()
    is_right = rs.verify(path).ok and not list(path.parent.glob(path.name + ".*"))
    for take, episode in enumerate(rs.open(path)):
        is_right = is_right and _is_right(episode, take, lengths[take])
        returned[take, : len(episode["actions"]) + 1] = 0
    return killed - returned[returned > 0].min(initial=killed), is_right


def kills(count=200):
    rng = random.Random(0)
    with tempfile.TemporaryDirectory(dir=DATA) as folder:
        rs.create(Path(folder, "warm.zarr"), compression=rs.Video()).close()
        _record_takes(Path(folder, "warm.zarr"), [2], np.zeros((1, 3)))  # so that the children need import nothing
        found = [_kill_once(Path(folder, f"{k}.zarr"), rng, rng.uniform(0.1, 3)) for k in range(int(count))]
    return {"seconds lost": max(lost for lost, _ in found), "wrong stores": sum(not is_right for _, is_right in found)}


if __name__ == "__main__":
    DATA.mkdir(exist_ok=True)
    print({"long_take": long_take, "kills": kills}[sys.argv[1]](float(sys.argv[2])))
