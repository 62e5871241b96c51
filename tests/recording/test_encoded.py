"""Recording text and cameras."""

import numpy as np
import pytest

import replaystore as rs
from tests.storage.media import videos


def test_text_and_video_are_recorded_across_flushes():
    frames = videos.frames(6, 32, 48)
    with rs.create(None, compression=rs.Video(), dtypes={"observations": "uint8"}) as writer:
        with rs.Recorder(writer, flush_every=3) as recorder:
            recorder.reset({"top": frames[0], "room": "hall"}, goal="")
            for t in range(1, 6):
                observation = {"top": frames[t], "room": np.str_(f"room {t}")}
                recorder.step(f"go {t}", 1, observation, terminated=t == 5, goal="out\0", subtask="つかむ")
        first, second = data = writer.dataset()
    assert data.fields["observations/top"].compression == "video"
    assert first["observations"]["room"].tolist() == ["hall", "room 1", "room 2", "room 3"]
    assert second["observations"]["room"].tolist() == ["room 3", "room 4", "room 5"]
    assert first["goal"].tolist() == ["", "out\0", "out\0", "out\0"]
    assert (second["actions"].tolist(), second["subtask"].tolist()) == (["go 4", "go 5"], ["つかむ"] * 2)
    assert videos.psnr(second["observations"]["top"], frames[3:]) > 25


@pytest.mark.parametrize("is_first_episode", [True, False])
def test_a_step_with_bad_text_is_refused_at_once(is_first_episode):
    with rs.create(None) as writer, rs.Recorder(writer) as recorder:
        recorder.reset(0.0)
        recorder.step(0, 0, 1.0, subtask="reach")
        if not is_first_episode:
            recorder.flush()
        for value in (3, b"grasp", ["grasp"], "\ud800", "x" * (2**20 + 1)):
            with pytest.raises(rs.ReplayStoreError, match="subtask"):
                recorder.step(0, 0, 2.0, subtask=value)
        with pytest.raises(rs.ReplayStoreError, match="actions"):
            recorder.step("left", 0, 2.0, subtask="grasp")
        recorder.step(0, 0, 2.0, terminated=True, subtask="grasp")
        assert [text for episode in writer.dataset() for text in episode["subtask"]] == ["reach", "grasp"]
