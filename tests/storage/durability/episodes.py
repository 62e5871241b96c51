"""Episodes whose every byte follows from a tag, and what a store of them must read as."""

import io
from dataclasses import replace

import numpy as np
import zarr
from PIL import Image

import replaystore as rs
from replaystore.storage.format import root

OPTIONS = {"compression": {"observations/image": "zstd"}}
ENCODED_OPTIONS = {"compression": {"observations/image": "png", "observations/camera": rs.Video(crf=1)}}
_FILE_BYTES = {"observations.camera=bytes": 256, "observations.image=bytes": 64, "words=bytes": 2}  # by row, roughly


def shrink_shards(monkeypatch):
    """New stores get chunks of 4 rows in shards of 16, so that a few steps cross every kind of border."""
    choose = root.choose_layout

    def small(name, *arguments):
        if name.startswith("_amendment"):  # the root makes their chunks eight times as small
            rows = 64 if name.endswith("bytes") else 2
            return replace(choose(name, *arguments), chunk_rows=4 * rows, shard_rows=2 * rows)
        scale = {root.METADATA: 4, root.STATISTICS: 64}.get("/" + name, _FILE_BYTES.get(name, 1))
        chunk, shard = (2, 4) if "/" + name in (root.EPISODES, root.DELETED) else (4 * scale, 16 * scale)
        return replace(choose(name, *arguments), chunk_rows=chunk, shard_rows=shard)

    monkeypatch.setattr(root, "choose_layout", small)


def episode(tag, steps=None):
    """No value is zero, so a hole in a file never passes for data."""
    steps = steps or 1 + tag * 3 % 7
    t = np.arange(steps + 1)
    image = (1 + (tag * 31 + t[:, None] * 7 + np.arange(24)) % 255).astype(np.uint8).reshape(-1, 4, 6)
    return {
        "observations": {"image": image, "state": np.stack([np.full(steps + 1, tag + 1), t + 1], axis=1).astype("f4")},
        "rewards": tag + 1 + t[:-1] / 64,
        "terminated": tag % 2 == 1,
        "metadata": {"tag": tag},
    }


def rollouts(tags, lengths):
    """The arguments of `add_rollouts` for these episodes."""
    padded = [episode(tag, max(lengths)) for tag in tags]
    return {
        "observations": {name: np.stack([e["observations"][name] for e in padded]) for name in ("image", "state")},
        "lengths": lengths,
    } | {name: [e[name] for e in padded] for name in ("rewards", "terminated", "metadata")}


def encoded_episode(tag, steps=None):
    """For ENCODED_OPTIONS: with a video of flat frames, and text that repeats or is empty."""
    plain = episode(tag, steps)
    t = np.arange(len(plain["rewards"]) + 1)
    camera = np.broadcast_to(_brightness(tag, t).astype(np.uint8)[:, None, None, None], (len(t), 16, 16, 3))
    plain["observations"]["camera"] = camera
    return plain | {"words": _words(np.full_like(t, tag), t)[:-1]}


def _brightness(tag, t):
    return 16 + (tag * 5 + t) % 29 * 8


def _words(tags, times):
    return [f"抓 {tag}.{t // 2}" if (tag + t) % 5 else "" for tag, t in zip(tags.tolist(), times.tolist(), strict=True)]


def _check_camera(frames, tag, t):
    assert np.abs(frames - _brightness(tag, t)[:, None, None, None]).max() < 4


def tag_of(found):
    """The tag of an episode that was read, having checked all of it."""
    tag = found["metadata"]["tag"]
    expected = episode(tag, len(found["rewards"]))
    for name in ("image", "state"):
        assert np.array_equal(found["observations"][name], expected["observations"][name]), (tag, name)
    assert np.array_equal(found["rewards"], expected["rewards"])
    assert found["terminated"] == expected["terminated"]
    if "words" in found:
        assert found["words"].tolist() == encoded_episode(tag, len(found["rewards"]))["words"]
        _check_camera(found["observations"]["camera"], tag, np.arange(len(found["rewards"]) + 1))
    return tag


def contents(data):
    """{id: tag} of a dataset, or of the store at a path."""
    data = data if isinstance(data, rs.Dataset) else rs.open(data)
    return dict(zip(data.ids.tolist(), map(tag_of, data), strict=True))


def transitions(data):
    """A sampler of every field, which reads text only if it is named."""
    return rs.Transitions(data, fields=list(data.fields), seed=0)


def check_batch(batch, tags):
    """A batch of one-step transitions holds just what the episodes `tags`, by id, hold."""
    tag, t = np.array([tags[i] for i in batch["episode_id"].tolist()]), batch["t"]
    for key, at in (("observations", t), ("next_observations", t + 1)):
        assert np.array_equal(batch[key]["state"], np.stack([tag + 1, at + 1], axis=1))
        image = 1 + (tag[:, None] * 31 + at[:, None] * 7 + np.arange(24)) % 255
        assert np.array_equal(batch[key]["image"].reshape(-1, 24), image)
        if "camera" in batch[key]:
            assert batch["words"].tolist() == _words(tag, t)
            _check_camera(batch[key]["camera"], tag, at)
    assert np.array_equal(batch["rewards"], (tag + 1 + t / 64).astype("f4"))


class _Pictures:
    """The encoded field of images, read with zarr-python and Pillow."""

    def __init__(self, group):
        self.index, self.data = (group[f"observations.image={part}"][:] for part in ("index", "bytes"))

    def __getitem__(self, rows):
        return [np.asarray(Image.open(io.BytesIO(self.data[at : at + size]))) for _, at, size, _ in self.index[rows]]


def check_with_zarr(path, tags):
    """zarr-python finds these episodes, by id, in the store."""
    group = zarr.open_group(path, mode="r")
    if not tags:
        return
    table, state, rewards = (group[name][:] for name in ("_episodes", "observations.state", "rewards"))
    image = group["observations.image"][:] if "observations.image" in group else _Pictures(group)
    listed = {row[1]: (number, row[2], row[3]) for number, row in enumerate(table.tolist()) if row[3]}
    assert len(rewards) == table[-1, 2] + table[-1, 3]
    for episode_id, tag in tags.items():
        number, start, steps = listed[episode_id]
        expected, states = episode(tag, steps), slice(start + number, start + number + steps + 1)
        assert np.array_equal(image[states], expected["observations"]["image"])
        assert np.array_equal(state[states], expected["observations"]["state"])
        assert np.array_equal(rewards[start : start + steps], expected["rewards"])


def files_of(path):
    return sorted(str(file.relative_to(path)) for file in path.rglob("*") if file.is_file())
