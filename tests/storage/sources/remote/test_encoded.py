"""Reading frames from a server fetches their packets and little more, in few rounds."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

import replaystore as rs
from replaystore.dataset import view_of
from replaystore.storage.format import root
from replaystore.storage.media import decoding
from replaystore.storage.sources.remote.cache import BLOCK
from replaystore.storage.sources.remote.downloader import Downloader
from tests.storage.media import videos

EPISODES, FRAMES = 8, 48


@pytest.fixture(scope="module")
def cameras(tmp_path_factory):
    """Noise, so that a clip spans many blocks of the cache. It has B-frames, and the clips lie in several shards."""
    folder = tmp_path_factory.mktemp("cameras")
    noise = np.random.default_rng(0).integers(256, size=(FRAMES, 96, 128, 3), dtype=np.uint8)
    clip = videos.cut(videos.foreign_video("h264 with B-frames", noise), 0, FRAMES)
    choose = root.choose_layout

    def small(name, *arguments):
        layout = choose(name, *arguments)
        return replace(layout, shard_rows=512 << 10) if name.endswith("=bytes") else layout

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(root, "choose_layout", small)
        with rs.create(folder / "a.zarr") as writer:
            for k in range(EPISODES):
                writer.add_episode(observations={"camera": clip, "words": [f"{k} {t}" for t in range(FRAMES)]})
        rs.open(folder / "a.zarr").save(folder / "a.zip")
    return folder, np.asarray(clip)


@pytest.fixture
def served(cameras, web):
    shutil.copytree(cameras[0], web.folder, dirs_exist_ok=True)
    return web


@pytest.fixture
def rounds(monkeypatch):
    """The number of requests in each round. Those of a round go out together."""
    fetch, counts = Downloader._fetch, []
    monkeypatch.setattr(Downloader, "_fetch", lambda self, wanted: counts.append(len(wanted)) or fetch(self, wanted))
    return counts


def check_batch(address, frames):
    batch = rs.Transitions(rs.open(address), fields=["observations/camera", "observations/words"], seed=0).sample(8)
    np.testing.assert_array_equal(batch["observations"]["camera"], frames[batch["t"]])
    assert batch["observations"]["words"].tolist() == [
        f"{k} {t}" for k, t in zip(batch["episode_id"], batch["t"], strict=True)
    ]
    assert rs.verify(address).sound_episodes == EPISODES


@pytest.mark.parametrize("name", ["a.zarr", "a.zip"])
def test_the_right_frames_over_http(name, served, cameras):
    check_batch(f"{served.url}/{name}", cameras[1])


def test_the_right_frames_from_a_zip_and_from_a_bucket(s3, cameras):
    check_batch(cameras[0] / "a.zip", cameras[1])
    rs.open(cameras[0] / "a.zarr").save(s3.address)
    check_batch(s3.address, cameras[1])


@pytest.mark.parametrize("name", ["a.zarr", "a.zip"])
def test_one_frame_costs_its_packets_and_two_blocks(name, served, cameras, rounds):
    column = view_of(rs.open(f"{served.url}/{name}")).column("observations/camera")
    column.take(np.arange(EPISODES) * FRAMES + FRAMES - 1)  # the index, and each clip's table
    for episode, frame in enumerate([0, 1, 4, 12, 14, 16, 20, 28]):
        row = episode * FRAMES + frame
        rows = column.read_encoded(row, row + 1)
        table = decoding.load_table(rows.data, decoding.File(*rows.index[0, :3].tolist()))
        needed = table.offsets[frame + table.delay + 1] - table.offsets[table.start_of[frame]]
        served.reset()
        rounds.clear()
        np.testing.assert_array_equal(column.take(np.array([row]))[0], cameras[1][frame])
        assert served.sent() < needed + 2 * BLOCK + 4096 < rows.index[0, 2] / 2  # a round also checks the version
        assert len(rounds) <= 1


@pytest.mark.parametrize("name", ["a.zarr", "a.zip"])
def test_the_requests_of_a_batch_go_out_together(name, served, cameras, rounds):
    column = view_of(rs.open(f"{served.url}/{name}")).column("observations/camera")
    rows = np.arange(EPISODES) * FRAMES + np.array([4, 16, 28, 7] * 2)
    column.index.take(rows)
    rounds.clear()
    served.reset()
    np.testing.assert_array_equal(column.take(rows), cameras[1][rows % FRAMES])
    assert len(rounds) <= 4  # the shards' indexes, the ends of the clips, the rest of their tables, and the packets
    assert rounds[-1] >= EPISODES
