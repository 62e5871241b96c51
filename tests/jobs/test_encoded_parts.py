"""Building a store from parts that hold video and text."""

from functools import partial

import numpy as np
import pytest

from replaystore.jobs import build
from tests.storage.media import stored, videos


def part(rows, count):
    for _ in range(count):
        seen = {"top": rows, "state": np.zeros(len(rows))}
        yield {"observations": seen, "actions": np.zeros(6), "subtask": ["reach"] * 4 + ["grasp"] * 2, "resumed": True}


@pytest.mark.parametrize("frames", [6, 7])
def test_parts_move_clips_and_keep_text(tmp_path, frames):
    rows = videos.cut(videos.foreign_video("h264 with B-frames", videos.frames(frames)), 0, frames)
    with stored.decoded_frames() as counts:
        data, _ = build(tmp_path / "new", [partial(part, rows, 2)] * 3, description="Building")
    assert not counts
    assert stored.files(data, "observations/top") == [rows.file(0)] * 6
    np.testing.assert_array_equal(data[5]["observations"]["top"], np.asarray(rows))
    assert data[5]["subtask"].tolist() == ["reach"] * 4 + ["grasp"] * 2


def test_the_clips_of_every_part_play_at_the_frame_rate_of_the_store(tmp_path):
    parts = [partial(part, videos.frames(7), 1)] * 2
    data, _ = build(tmp_path / "new", parts, description="Building", compression="video", attrs={"fps": 12})
    assert [stored.rate_of(file) for file in stored.files(data, "observations/top")] == [12, 12]
