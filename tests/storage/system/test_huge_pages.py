"""Huge pages change no value, and are asked for only where they pay."""

import numpy as np

import replaystore as rs
from replaystore.sampling.batch import gather
from replaystore.storage.system import huge_pages


def write(writer, first):
    states = np.arange(first, first + 100_001, dtype=np.float64).repeat(16).reshape(-1, 16)
    writer.add_episode(observations=states, split="train")


def requested(monkeypatch):
    """The bytes of each request, which is carried out at once."""
    sizes = []

    def request(views):
        sizes.append(sum(map(len, views)))
        huge_pages.collapse(views)

    monkeypatch.setattr(gather, "request_huge_pages", request)
    monkeypatch.setattr(gather, "major_page_faults", lambda: 0)
    monkeypatch.setattr(gather, "_MIN_WARM_ROWS", 0)
    return sizes


def test_rows_stay_right_while_the_store_grows(tmp_path, monkeypatch):
    sizes = requested(monkeypatch)
    with rs.create(tmp_path / "a.zarr") as writer:
        write(writer, 0)
        sampler = rs.Transitions(writer.dataset())
        for count in (1, 2):
            for _ in range(30):
                batch = sampler.sample(8192)
                assert (batch["observations"] == (batch["episode_id"] * 10**6 + batch["t"])[:, None]).all()
            write(writer, count * 10**6)
            sampler.refresh()
    assert sizes == [100_001 * 128, 100_001 * 128, 200_002 * 128]  # after 1, 2 and 4 times 100,000 rows
    assert rs.verify(tmp_path / "a.zarr").ok


def test_a_ring_buffer_and_a_cold_store_are_left_alone(tmp_path, monkeypatch):
    sizes = requested(monkeypatch)
    for name, options in {"ring": {"keep_steps": 200_000}, "cold": {}}.items():
        with rs.create(tmp_path / name, **options) as writer:
            write(writer, 0)
            sampler = rs.Transitions(writer.dataset())
            for _ in range(30):
                sampler.sample(8192)
        assert sizes == [0, 0]
        monkeypatch.setattr(gather, "major_page_faults", iter(range(0, 10**9, 1000)).__next__)
