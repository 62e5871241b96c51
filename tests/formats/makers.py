"""Small files in other people's formats, written as their documentation and their writers' source describe them."""

import io
import json
import re
import shlex
import struct

import av
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zarr
from click.testing import CliRunner
from PIL import Image

import replaystore as rs
from replaystore._nesting import flatten
from replaystore.cli import main
from replaystore.formats.containers.tfrecord import checksum


def said(data, kind):
    return " ".join(data.attrs["source"][kind])


def column(data, path):
    """A field's values, as a list for each episode."""
    return [flatten({key: episode[key] for key in episode if key != "metadata"})[path].tolist() for episode in data]


def ends(data):
    return data.table()["terminated"].tolist()


def hdf5(path, arrays, attrs=None):
    with h5py.File(path, "w") as file:
        for key, value in arrays.items():
            file[key] = value
        for key, values in (attrs or {}).items():
            file[key].attrs.update(values)
    return path


def npz(path, **arrays):
    path.parent.mkdir(exist_ok=True)
    np.savez_compressed(path, **arrays)
    return path


def replay_buffer(path, arrays, episode_ends, zarr_format=2, **options):
    root = zarr.create_group(path, zarr_format=zarr_format)
    options = {"config": {"write_empty_chunks": True}} | options
    for key, value in arrays.items():
        layout = {"shape": value.shape, "dtype": value.dtype, "chunks": (2, *value.shape[1:])}
        root.create_array(f"data/{key}", **layout, **options)[:] = value
    root.create_array("meta/episode_ends", data=np.array(episode_ends))
    return path


def encoded(picture, format="PNG"):
    buffer = io.BytesIO()
    Image.fromarray(picture).save(buffer, format)
    return buffer.getvalue()


def video(path, levels, fps=10):
    """A grey frame for each level, with a key frame only now and then."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", fps, options={"g": "4", "bf": "1", "qmax": "2", "threads": "1"})
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt = 48, 32, "yuv420p"
        for level in levels:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((32, 48, 3), level % 256, np.uint8))))
        container.mux(stream.encode())


def lerobot(folder, version, lengths=(3, 5, 4), task_column="task", **info):
    """Row n of the whole dataset has state [n, -n], action [n + 0.5], reward n, and frames of level 20 n."""
    starts, camera = np.cumsum([0, *lengths]).tolist(), "observation.images.top"
    n, episode = np.arange(starts[-1]), np.repeat(range(len(lengths)), lengths)
    frame = n - np.repeat(starts[:-1], lengths)
    table = pa.table(
        {
            "observation.state": pa.array(np.c_[n, -n].tolist(), pa.list_(pa.float32(), 2)),
            "observation.wrist": [{"bytes": encoded(np.full((16, 16, 3), k, np.uint8)), "path": "x.png"} for k in n],
            "action": pa.array((n[:, None] + 0.5).tolist(), pa.list_(pa.float32())),
            "next.reward": n.astype(np.float32),
            "next.done": (episode == 1) & (frame >= lengths[1] - 2),
            "timestamp": (frame / 10).astype(np.float32),
            **{"frame_index": frame, "episode_index": episode, "index": n, "task_index": episode % 2},
        }
    )
    features = {
        "observation.state": {"dtype": "float32", "shape": [2], "names": {"motors": ["x", "y"]}},
        "observation.wrist": {"dtype": "image", "shape": [16, 16, 3]},
        camera: {"dtype": "video", "shape": [3, 32, 48], "names": ["channel", "height", "width"]},
    }
    tasks = ["push", "pull"]
    entries = [{"episode_index": k, "tasks": [tasks[k % 2]], "length": length} for k, length in enumerate(lengths)]

    def parquet(name, rows):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(rows, folder / name)

    (folder / "meta").mkdir(parents=True)
    if version == "v3.0":
        data_path = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
        video_path = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
        parquet("data/chunk-000/file-000.parquet", table[: starts[2]])
        parquet("data/chunk-000/file-001.parquet", table[starts[2] :])
        video(folder / f"videos/{camera}/chunk-000/file-000.mp4", 20 * n)
        for k, entry in enumerate(entries):
            entry |= {"data/chunk_index": 0, "data/file_index": int(k >= 2), "stats/action/mean": [0.0]}
            entry |= {"dataset_from_index": starts[k], "dataset_to_index": starts[k + 1]}
            at = {"chunk_index": 0, "file_index": 0, "from_timestamp": starts[k] / 10}
            entry |= {f"videos/{camera}/{key}": value for key, value in at.items()}
        parquet("meta/episodes/chunk-000/file-000.parquet", pa.Table.from_pylist(entries))
        parquet("meta/tasks.parquet", pa.table({"task_index": [0, 1], task_column: tasks}))
    else:
        data_path = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
        video_path = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
        for k in range(len(lengths)):
            parquet(f"data/chunk-{k // 2:03}/episode_{k:06}.parquet", table[starts[k] : starts[k + 1]])
            video(folder / f"videos/chunk-{k // 2:03}/{camera}/episode_{k:06}.mp4", 20 * n[episode == k])
        (folder / "meta/episodes.jsonl").write_text("\n".join(map(json.dumps, entries)))
        lines = [json.dumps({"task_index": k, "task": task}) for k, task in enumerate(tasks)]
        (folder / "meta/tasks.jsonl").write_text("\n".join(lines))
    about = {"codebase_version": version, "fps": 10, "chunks_size": 2, "total_episodes": len(lengths)}
    about |= {"splits": {"train": f"0:{len(lengths)}"}, "data_path": data_path, "video_path": video_path}
    (folder / "meta/info.json").write_text(json.dumps(about | {"features": features} | info))
    return folder


def _varint(number):
    number %= 1 << 64
    return bytes([number & 127 | 128]) + _varint(number >> 7) if number > 127 else bytes([number])


def _message(number, payload):
    return _varint(number << 3 | 2) + _varint(len(payload)) + payload


def _example(features):
    """A tf.train.Example, in Protocol Buffers' wire format."""
    entries = b""
    for key, values in features.items():
        if isinstance(values[0], bytes):
            feature = _message(1, b"".join(_message(1, value) for value in values))
        elif (flat := np.ravel(values)).dtype.kind == "f":
            feature = _message(2, _message(1, flat.astype("<f4").tobytes()))
        else:
            feature = _message(3, _message(1, b"".join(_varint(int(value)) for value in flat)))
        entries += _message(1, _message(1, key.encode()) + _message(2, feature))
    return _message(1, entries)


def tensor(dtype, *shape, encoding="none"):
    return {"tensor": {"shape": {"dimensions": list(map(str, shape))}, "dtype": dtype, "encoding": encoding}}


def features_dict(**features):
    return {"featuresDict": {"features": features}}


def rlds(folder, steps, splits, **episode_features):
    """`splits` maps a name to shards, each a list of episodes, each a dict of flat keys."""
    folder.mkdir()
    tree = features_dict(steps={"sequence": {"feature": features_dict(**steps), "length": "-1"}}, **episode_features)
    (folder / "features.json").write_text(json.dumps(tree))
    listed = [{"name": name, "shardLengths": [str(len(shard)) for shard in shards]} for name, shards in splits.items()]
    (folder / "dataset_info.json").write_text(json.dumps({"name": "toy", "splits": listed}))
    for name, shards in splits.items():
        for number, shard in enumerate(shards):
            with (folder / f"toy-{name}.tfrecord-{number:05}-of-{len(shards):05}").open("wb") as file:
                for payload in map(_example, shard):
                    length = struct.pack("<Q", len(payload))
                    file.write(length + checksum(length) + payload + checksum(payload))
    return folder


def suggested(source, store, *flags):
    """Run a conversion that is refused, then each command that it suggests. Returns their stores."""
    result = CliRunner().invoke(main, ["convert", str(source), str(store), *flags])
    assert result.exit_code == 1, result.output
    stores = []
    for number, line in enumerate(re.findall(r"^ +replaystore (convert .*)$", result.output, re.MULTILINE)):
        followed = CliRunner().invoke(main, shlex.split(line))
        assert followed.exit_code == 0, followed.output
        stores.append(rs.open(store.rename(store.with_name(f"{number}-{store.name}"))))
    return stores
