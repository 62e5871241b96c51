"""Small stores with cameras and text, and ways to see whether their bytes were moved or decoded."""

import io
from contextlib import contextmanager
from unittest import mock

import av
import numpy as np

import replaystore as rs
from replaystore.dataset import view_of
from replaystore.storage.media.decoding import Decoding
from tests.storage.media import videos

TOP, WRIST = "observations/top", "observations/wrist"
LOSSY = {TOP: rs.Video(), WRIST: rs.Jpeg()}


def episode(k, steps=8, lacks_last=False):
    states = steps + (not lacks_last)
    cameras = {"top": videos.frames(states, 32, 48, 7 * k), "wrist": videos.frames(states, 16, 24, 7 * k)}
    return {
        "observations": cameras | {"arm": np.arange(states * 2.0).reshape(states, 2) + k},
        "actions": np.arange(steps, dtype=np.float32) + k,
        "subtask": ["reach"] * (steps - 2) + [f"grasp № {k}"] * 2,
    }


def store(path, compression=LOSSY, first=0, lacks_last=False, **options):
    with rs.create(path, compression=compression, **options) as writer:
        writer.add_episodes(episode(k, lacks_last=lacks_last) for k in range(first, first + 3))
    return rs.open(path)


def files(data, name):
    """The file that holds the first row of each episode of an encoded field."""
    return [next(iter(episode.blocks[name])).file(0) for episode, _, _ in view_of(data).stored_episodes()]


def rate_of(clip):
    with av.open(io.BytesIO(clip)) as container:
        return container.streams.video[0].average_rate


def damage(path, data, name):
    """Change a byte in the middle of episode 1's first file. Opening a store checks only its last episode."""
    file = files(data, name)[1]
    [shard] = [item for item in (path / f"{name.replace('/', '.')}=bytes").rglob("*[0-9]") if item.is_file()]
    content = bytearray(shard.read_bytes())
    content[content.rindex(file) + len(file) // 2] ^= 1
    shard.write_bytes(content)


@contextmanager
def decoded_frames():
    """Yield a list that gets the shape of every array of pictures that is decoded in the block."""
    shapes = []
    run = Decoding.run

    def counting(self):
        if self._out.ndim > 1:
            shapes.append(self._out.shape)
        run(self)

    with mock.patch.object(Decoding, "run", counting):
        yield shapes
